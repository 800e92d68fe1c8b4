"""A few of a posterior's draws, weighted to stand for all. A controller asks its predictor at every step."""

from dataclasses import dataclass

import numpy as np
from scipy.stats import qmc

from bhmopt.numerics.compression import keeping_moments
from bhmopt.predictors.base import Predictor, Wrapper
from bhmopt.predictors.signature import Signature

# The mean may err by this share of a standard deviation, and a standard deviation by this share of itself.
_TOLERANCE = 0.03
_MOST_MEMBERS, _PROBES = 64, 64  # enough for the moments of some ten parameters
_BEYOND = 0.1  # how far the probes reach past the data on each side, as a share of its range


@dataclass(frozen=True, repr=False, eq=False)
class ReducedPosterior(Wrapper):
    signature: Signature
    predictor: Predictor
    kept: np.ndarray
    probabilities: np.ndarray
    limits: np.ndarray

    # So few members fit in larger chunks than the whole posterior's.
    chunks = Predictor.chunks

    @property
    def weights(self) -> np.ndarray:
        return self.probabilities

    def around(self, predictor: Predictor) -> Predictor:
        return reduced(predictor, self.limits)

    def selected(self, members: np.ndarray | None) -> np.ndarray:
        return self.kept if members is None else self.kept[members]


def reduced(predictor: Predictor, limits: np.ndarray) -> Predictor:
    """Draws with the same mean and covariance over the data's range, and within finite `limits`."""
    weights, known = predictor.weights, predictor.signature.data_bounds
    if not predictor.members_are_draws or len(weights) <= 2:
        return predictor
    data = np.array([known.get(name, box) for name, box in zip(predictor.inputs, limits.T, strict=True)]).T
    if not np.isfinite(data).all():
        return predictor
    near = (data + _BEYOND * np.outer([-1, 1], np.ptp(data, axis=0))).clip(*limits)
    fractions = qmc.Halton(len(predictor.inputs), seed=0).random(_PROBES)
    regions = near, np.where(np.isfinite(limits), limits, near)
    parts = np.split(fractions, [3 * _PROBES // 4])
    with np.errstate(all="ignore"):
        x = np.vstack([low + part * (high - low) for (low, high), part in zip(regions, parts, strict=True)])
        normals = predictor.gaussians(x)
        spreads = [normals.model_covariance + normals.noise_covariance, normals.model_covariance]
    few = keeping_moments(normals.mean, spreads, weights, tolerance=_TOLERANCE, limit=_MOST_MEMBERS)
    return predictor if few is None else ReducedPosterior(predictor.signature, predictor, *few, limits)
