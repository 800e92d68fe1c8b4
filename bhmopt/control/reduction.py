"""A few of a posterior's draws, weighted to stand for all. A controller asks its predictor at every step."""

from dataclasses import dataclass

import numpy as np
from scipy.stats import qmc

from bhmopt.predictors.base import Predictor, Wrapper
from bhmopt.predictors.gaussians import Gaussians
from bhmopt.predictors.signature import Signature
from bhmopt.scenarios.compression import compress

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
    with np.errstate(all="ignore"):
        x = np.vstack(
            [
                low + part * (high - low)
                for (low, high), part in zip(regions, np.split(fractions, [3 * _PROBES // 4]), strict=True)
            ]
        )
        errors = _moment_errors(predictor.gaussians(x), weights)
    errors = errors[:, np.isfinite(errors).all(axis=0)]
    if not errors.size:
        return predictor
    kept, probabilities = compress(
        errors, errors[:, :0], enough=lambda _, error: error < _TOLERANCE, limit=_MOST_MEMBERS
    )
    return ReducedPosterior(predictor.signature, predictor, kept, probabilities, limits)


def _moment_errors(gaussians: Gaussians, weights: np.ndarray) -> np.ndarray:
    """What each member (members, moments) adds to the relative errors of means and standard deviations."""
    centred = gaussians.mean - np.tensordot(weights, gaussians.mean, 1)
    model = centred[..., None] * centred[..., None, :] + gaussians.model_covariance
    errors, (rows, columns) = [], np.triu_indices(centred.shape[-1])
    for second in (model + gaussians.noise_covariance, model):
        average = np.tensordot(weights, second, 1)
        std = np.sqrt(np.diagonal(average, axis1=1, axis2=2))
        errors.append((second - average)[..., rows, columns] / (2 * std[:, rows] * std[:, columns]))
    return np.hstack([part.reshape(len(weights), -1) for part in (centred / std, *errors)])
