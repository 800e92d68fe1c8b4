"""The Gaussians of a predictor's members, and the moments of their mixture."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from bhmopt.expressions import NUMBERS, Algebra


@dataclass(frozen=True)
class Gaussians:
    """Members' Gaussians at some points, on the log scale for outputs with a log link.

    `mean` has the shape (members, points, outputs). Both covariances have the shape (members, points,
    outputs, outputs), where either of the first two axes may be 1 for what is shared.
    """

    mean: np.ndarray
    model_covariance: np.ndarray
    noise_covariance: np.ndarray

    @classmethod
    def independent(cls, mean: np.ndarray, model_variance: np.ndarray, noise_variance: np.ndarray) -> Self:
        """Gaussians with uncorrelated outputs, from variances with three axes."""
        return cls(mean, _diagonal_matrices(model_variance), _diagonal_matrices(noise_variance))

    def plus(self, other: "Gaussians", outputs: list[int]) -> "Gaussians":
        """With the independent `other` added to the outputs at those positions."""
        mean, covariances = self.mean.copy(), []
        mean[..., outputs] += other.mean
        for own, added in (
            (self.model_covariance, other.model_covariance),
            (self.noise_covariance, other.noise_covariance),
        ):
            whole = np.zeros(added.shape[:2] + own.shape[2:], dtype=added.dtype)
            whole[..., np.array(outputs)[:, None], outputs] = added
            covariances.append(own + whole)
        return Gaussians(mean, *covariances)

    def covariance(self, noise: bool) -> np.ndarray:
        return self.model_covariance + self.noise_covariance if noise else self.model_covariance


@dataclass(frozen=True)
class Moments:
    """Mean (points, outputs) and covariances (points, outputs, outputs) of the mixture, in physical units."""

    mean: np.ndarray
    #: From disagreement between members: posterior draws, or the networks of an ensemble.
    between_members: np.ndarray
    #: From each member's own variance: the discrepancy, or the last layer's weights.
    within_members: np.ndarray
    noise: np.ndarray

    @property
    def model_covariance(self) -> np.ndarray:
        return self.between_members + self.within_members


@dataclass(frozen=True)
class Linearization:
    """The mixture's moments at some points, and the mean's Jacobian (points, outputs, inputs)."""

    mean: np.ndarray
    jacobian: np.ndarray
    model_covariance: np.ndarray
    noise_covariance: np.ndarray


def mixture_moments(
    gaussians: Gaussians, weights: np.ndarray, logarithmic: np.ndarray, noise: bool, xp: Algebra = NUMBERS
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """The fields of `Moments`, by the law of total covariance, as numbers or as Pyomo expressions."""
    mean, within = gaussians.mean, gaussians.model_covariance
    extra = gaussians.noise_covariance if noise else np.zeros((1, 1, *within.shape[2:]))
    if logarithmic.any():
        total = within + extra
        mean = mean.copy()
        variance = np.diagonal(total, axis1=2, axis2=3)
        mean[..., logarithmic] = xp.exp(mean[..., logarithmic] + variance[..., logarithmic] / 2)
        mean = xp.named("member_mean", mean)
        within = _lognormal_covariance(mean, within, logarithmic, xp)
        extra = _lognormal_covariance(mean, total, logarithmic, xp) - within

    def average(values: np.ndarray) -> np.ndarray:
        if len(values) == 1:
            return values[0]
        return xp.matmul(weights[None, :], values.reshape(len(values), -1)).reshape(values.shape[1:])

    def outer(values: np.ndarray) -> np.ndarray:
        return values[..., :, None] * values[..., None, :]

    centre = xp.named("mixture_mean", average(mean))
    # Measured from the first member: with the mean in every term, Pyomo's walkers would take members² steps.
    deviation = mean - mean[0] if len(mean) > 1 else np.zeros(mean.shape)
    between = average(outer(deviation)) - outer(average(deviation))
    return centre, between, *(np.broadcast_to(average(part), between.shape) for part in (within, extra))  # type: ignore[return-value]


def _lognormal_covariance(
    mean: np.ndarray, covariance: np.ndarray, logarithmic: np.ndarray, xp: Algebra
) -> np.ndarray:
    """Cov(yᵢ, yⱼ) is mᵢmⱼ(exp Σᵢⱼ − 1) when both have a log link, and mᵢΣᵢⱼ when only yᵢ has."""
    both = logarithmic[:, None] & logarithmic
    core = covariance.astype(mean.dtype)
    core[..., both] = xp.exp(core[..., both]) - 1
    factor = np.where(logarithmic, mean, 1.0)
    return factor[..., :, None] * factor[..., None, :] * core


def _diagonal_matrices(variance: np.ndarray) -> np.ndarray:
    outputs = np.arange(variance.shape[-1])
    matrices = np.zeros((*variance.shape, len(outputs)), dtype=variance.dtype)
    matrices[..., outputs, outputs] = variance
    return matrices
