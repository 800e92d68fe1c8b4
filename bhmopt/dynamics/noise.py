"""What is uncertain about a plant while it runs, and for how long."""

from dataclasses import dataclass

import numpy as np

from bhmopt.storage import stored


@stored("NoiseModel", "sensor process estimated persistence drift start covariance partial readings unseen")
@dataclass(frozen=True, eq=False)
class NoiseModel:
    """x⁺ = f(x, u, p) + w and y = h(x, u, p) + ε, where each estimated parameter follows
    p⁺ − p̄ = persistence · (p − p̄) + η about its default p̄.
    """

    #: The standard deviation of ε, by measurement.
    sensor: np.ndarray
    #: The covariance of w.
    process: np.ndarray
    #: The parameters that a filter goes on estimating, with the factor and the variance of η for each.
    estimated: tuple[str, ...]
    persistence: np.ndarray
    drift: np.ndarray
    #: Before any reading: the mean of the states, and the covariance of the states and those parameters.
    start: np.ndarray
    covariance: np.ndarray
    #: Estimated constants that stand for only part of a model's error. What one operating point says of them
    #: does not hold at the next, so a filter lets it fade.
    partial: tuple[str, ...] = ()
    #: By measurement: how many readings its noise was learned from.
    readings: np.ndarray | float = np.inf
    #: By state: a variance that no reading can narrow, and that the rest of this model leaves out.
    unseen: np.ndarray | float = 0.0
