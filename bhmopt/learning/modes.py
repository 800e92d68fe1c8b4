"""The peaks of a posterior, by damped Newton steps from many starts at once."""

from dataclasses import dataclass

import numpy as np

from bhmopt.learning.likelihood import Derivatives
from bhmopt.learning.mixture import Mixture
from bhmopt.learning.posterior import Posterior
from bhmopt.predictors.kernels import diagonal

_LONGEST_STEP = 2.0


@dataclass(frozen=True)
class Modes:
    """Distinct peaks, highest first."""

    points: np.ndarray
    values: np.ndarray
    curvatures: np.ndarray

    def mixture(self) -> Mixture:
        """Laplace's approximation, without the peaks that hold next to no probability."""
        factors = covariance_factors(self.curvatures)
        masses = self.values + np.linalg.slogdet(factors)[1]
        masses = np.exp(masses - masses.max())
        kept = masses > 1e-6
        return Mixture(masses[kept] / masses[kept].sum(), self.points[kept], factors[kept])


def climb(posterior: Posterior, starts: np.ndarray, *, tolerance: float = 1e-3) -> Modes:
    """The distinct peaks that `starts` lead to."""
    z, (value, _, curvature) = ascend(
        posterior, starts, np.zeros(starts.shape), tolerance=tolerance, steps=100
    )
    kept: list[int] = []
    for i in np.argsort(-value)[: np.isfinite(value).sum()]:
        if all((z[i] - z[j]) @ curvature[j] @ (z[i] - z[j]) > 1 for j in kept):
            kept.append(i)
    return Modes(z[kept], value[kept], curvature[kept])


def ascend(
    posterior: Posterior, starts: np.ndarray, tilts: np.ndarray, *, tolerance: float, steps: int
) -> tuple[np.ndarray, Derivatives]:
    """Levenberg–Marquardt on log density + tilt · z, until Newton's step promises less than `tolerance`."""

    def tilted(z: np.ndarray, tilt: np.ndarray) -> Derivatives:
        value, gradient, curvature = posterior.derivatives(z)
        return Derivatives(value + np.sum(tilt * z, axis=1), gradient + tilt, curvature)

    z = starts.copy()
    value, gradient, curvature = reached = tilted(z, tilts)
    damping = np.full(len(z), 1e-3)
    moving = np.flatnonzero(np.isfinite(value))
    for _ in range(steps):
        promise = np.sum(_solve(curvature[moving], gradient[moving], 1e-14) * gradient[moving], axis=1) / 2
        moving = moving[(promise > tolerance) & (damping[moving] < 1e6)]
        if not len(moving):
            break
        step = _solve(curvature[moving], gradient[moving], damping[moving, None])
        step /= np.maximum(1, np.abs(step).max(axis=1, keepdims=True) / _LONGEST_STEP)
        trial = tilted(z[moving] + step, tilts[moving])
        better = trial.value > value[moving]
        damping[moving] = np.where(better, np.maximum(damping[moving] / 10, 1e-14), damping[moving] * 20)
        improved = moving[better]
        z[improved] += step[better]
        value[improved], gradient[improved], curvature[improved] = (part[better] for part in trial)
    return z, reached


def covariance_factors(curvatures: np.ndarray) -> np.ndarray:
    """F with FFᵀ the inverse of each curvature, however badly it is scaled."""
    scale = np.sqrt(diagonal(curvatures))
    levels, directions = np.linalg.eigh(curvatures / scale[:, :, None] / scale[:, None, :])
    # The symmetric root keeps each column close to one coordinate, and so keeps the covariance's zeros.
    root = directions / np.sqrt(np.maximum(levels, 1e-15))[:, None, :] @ directions.transpose(0, 2, 1)
    return root / scale[:, :, None]


def _solve(curvature: np.ndarray, gradient: np.ndarray, damping: float | np.ndarray) -> np.ndarray:
    damped = curvature.copy()
    diagonal(damped)[...] *= 1 + damping
    return np.linalg.solve(damped, gradient[..., None])[..., 0]
