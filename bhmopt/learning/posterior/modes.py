"""The peaks of a posterior, by damped Newton steps from many starts at once."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from bhmopt.display import at_most
from bhmopt.learning.posterior.density import Posterior
from bhmopt.learning.posterior.likelihood import Derivatives
from bhmopt.learning.posterior.mixture import Mixture
from bhmopt.predictors.kernels import diagonal

_LONGEST_STEP = 2.0  # in prior standard deviations; further, a quadratic model says nothing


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


def find_modes(posterior: Posterior, starts: np.ndarray, *, tolerance: float = 1e-3) -> Modes:
    """The distinct peaks that `starts` lead to."""
    z, (value, _, curvature) = ascend(
        lambda z, _: posterior.derivatives(z), starts, tolerance=tolerance, steps=100
    )
    kept: list[int] = []
    for i in np.argsort(-value)[: np.isfinite(value).sum()]:
        if all((z[i] - z[j]) @ curvature[j] @ (z[i] - z[j]) > 1 for j in kept):
            kept.append(i)
    return Modes(z[kept], value[kept], curvature[kept])


def ascend(
    derivatives: Callable[[np.ndarray, np.ndarray], Derivatives],
    starts: np.ndarray,
    *,
    tolerance: float,
    steps: int,
) -> tuple[np.ndarray, Derivatives]:
    """Levenberg–Marquardt, until Newton's step promises less than `tolerance`.

    `derivatives(z, rows)` is also told which of the starts each point came from.
    """
    z = starts.copy()
    value, gradient, curvature = reached = derivatives(z, np.arange(len(z)))
    # Unlike `curvature`, this is corrected by how the gradient changed in the last step.
    model, damping = curvature.copy(), np.zeros((len(z), 1))
    moving = np.flatnonzero(np.isfinite(value))
    for _ in at_most(range(steps), "Finding modes"):
        step = _solve(model[moving], gradient[moving], damping[moving])
        promising = np.sum(step * gradient[moving], axis=1) > 2 * tolerance
        # Heavy damping hides what a full step would gain, and means a kink or a wall only if it persists.
        promising |= (damping[moving, 0] > 1) & (np.sum(step * gradient[moving], axis=1) > tolerance / 100)
        moving, step = moving[promising], step[promising]
        if not len(moving):
            break
        step /= np.maximum(1, np.abs(step).max(axis=1, keepdims=True) / _LONGEST_STEP)
        trial = derivatives(z[moving] + step, moving)
        better = trial.value > value[moving]
        # This much damping about halves a rejected step.
        halving = np.sum(step * gradient[moving], axis=1) / np.sum(step**2, axis=1)
        damping[moving, 0] = np.where(better, damping[moving, 0] / 5, 2 * damping[moving, 0] + 2 * halving)
        improved = moving[better]
        model[improved] = _secant(
            trial.curvature[better], step[better], gradient[improved] - trial.gradient[better]
        )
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


def _secant(curvature: np.ndarray, step: np.ndarray, change: np.ndarray) -> np.ndarray:
    """The BFGS update, where the gradient's `change` shows a curvature not far from the predicted one."""
    predicted = (curvature @ step[..., None])[..., 0]
    expected, found = np.sum(step * predicted, axis=1), np.sum(step * change, axis=1)
    near = (expected / 4 < found) & (found < 4 * expected) & (expected < 20)
    updated = curvature.copy()
    for vector, size, sign in ((change, found, 1), (predicted, expected, -1)):
        updated[near] += sign * vector[near, :, None] * vector[near, None, :] / size[near, None, None]
    return updated


def _solve(curvature: np.ndarray, gradient: np.ndarray, damping: np.ndarray) -> np.ndarray:
    damped = curvature.copy()
    diagonal(damped)[...] = diagonal(damped) * (1 + 1e-14) + damping
    return np.linalg.solve(damped, gradient[..., None])[..., 0]
