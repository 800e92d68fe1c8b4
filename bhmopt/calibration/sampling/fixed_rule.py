"""A few points that stand for a posterior, chosen with no random numbers.

A Gaussian is fitted by natural gradients (Khan and Rue, 2023), whose averages are taken over one fixed
pattern of points. Every step is continuous in the data, so like data give like points.
"""

import math
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import numpy as np

from bhmopt.errors import FitError
from bhmopt.numerics.ascent import Derivatives
from bhmopt.numerics.matrices import covariance_factors

# The rate of learning falls to zero over this many whole steps. Long, curved ridges need them all.
_STEPS = 16
# A log density that is still rising after moves of so many prior standard deviations has no peak.
_MOST_STEPS = 3 * _STEPS


class Gaussian(NamedTuple):
    mean: np.ndarray
    precision: np.ndarray

    @property
    def root(self) -> np.ndarray:
        """The covariance's symmetric root. Eigenvectors would flip and cross as the data change."""
        return covariance_factors(self.precision[None])[0]

    def at(self, standard: np.ndarray) -> np.ndarray:
        """Its points that correspond to those of a standard normal."""
        return self.mean + standard @ self.root.T


def pattern(pairs: float, dimension: int) -> tuple[np.ndarray, np.ndarray]:
    """Opposite pairs of points that stand for a standard normal, and their weights.

    A part of a pair has that part of the weight, so the pattern changes smoothly with the number of `pairs`.
    """
    if pairs < 1 or not dimension:
        return np.zeros((1, dimension)), np.ones(1)
    whole, part = math.floor(pairs), pairs % 1
    half = _uncorrelated(math.ceil(pairs), dimension).copy()
    half[:whole] = part * half[:whole] + (1 - part) * _uncorrelated(whole, dimension)
    weights = np.minimum(pairs - np.arange(len(half)), 1) / pairs
    half /= np.sqrt(weights @ half**2)
    return np.vstack([half, -half]), np.tile(weights / 2, 2)


@cache
def _uncorrelated(count: int, dimension: int) -> np.ndarray:
    """`count` rows, whose columns have a mean square of 1 and are as near orthogonal as can be."""
    # A row keeps its start whatever the count and the dimension, so matrices of like size are alike.
    rows = np.array([np.random.default_rng(row).standard_normal(dimension) for row in range(count)])
    for _ in range(50):
        left, _, right = np.linalg.svd(rows, full_matrices=False)
        rows = left @ right
        rows /= np.sqrt(np.mean(rows**2, axis=0))
    return rows


def fit_gaussian(
    derivatives: Callable[[np.ndarray], Derivatives],
    standard: np.ndarray,
    weights: np.ndarray,
    halfway: Callable[[np.ndarray], None],
) -> Gaussian:
    """The Gaussian nearest a posterior whose prior is standard normal, as judged on a `pattern`.

    `halfway` is called once with the mean, and may refine the posterior around it.
    """
    size = standard.shape[1]
    fitted = Gaussian(np.zeros(size), 4 * np.eye(size))
    if not size:
        halfway(fitted.mean)
        return fitted
    progress = 0.0
    for _ in range(_MOST_STEPS):
        value, gradient, curvature = derivatives(fitted.at(standard))
        finite = np.isfinite(value)
        if not finite.any():
            raise FitError("The data have no finite likelihood. Check the outputs for extreme values.")
        rate = 1 - progress / _STEPS
        precision = (1 - rate) * fitted.precision + rate * np.average(curvature, 0, weights * finite)
        move = np.linalg.solve(precision, np.average(gradient, 0, weights * finite))
        # No step is longer than the prior's standard deviation, and a part of a step counts as that part.
        share = 1 / max(1, np.abs(move).max())
        fitted = Gaussian(fitted.mean + rate * share * move, precision)
        if progress < _STEPS / 2 <= progress + share:
            halfway(fitted.mean)
        progress += share
        if progress >= _STEPS:
            break
    return fitted
