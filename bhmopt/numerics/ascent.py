"""Levenberg and Marquardt's ascent of a log density, from many starts at once."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from bhmopt.display import at_most

_LONGEST_STEP = 2.0  # in prior standard deviations; further, a quadratic model says nothing


class Derivatives(NamedTuple):
    """A log density at several points, its gradients, and positive definite stand-ins for −Hessian."""

    value: np.ndarray
    gradient: np.ndarray
    curvature: np.ndarray

    @classmethod
    def checked(cls, value: np.ndarray, gradient: np.ndarray, curvature: np.ndarray) -> "Derivatives":
        """With zero density, and harmless derivatives, wherever any of them is not finite."""
        failed = ~np.isfinite(value + gradient.sum(axis=1) + curvature.sum(axis=(1, 2)))
        value[failed], gradient[failed], curvature[failed] = -np.inf, 0, np.eye(gradient.shape[1])
        return cls(value, gradient, curvature)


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
    model = curvature.copy()
    damping = np.zeros((len(z), 1))
    moving = np.flatnonzero(np.isfinite(value))
    for _ in at_most(range(steps), "Finding modes"):
        step = _solve(model[moving], gradient[moving], damping[moving])
        promised = np.sum(step * gradient[moving], axis=1)
        # Heavy damping hides what a full step would gain, and means a kink or a wall only if it persists.
        promising = promised > np.where(damping[moving, 0] > 1, tolerance / 100, 2 * tolerance)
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


def _secant(curvature: np.ndarray, step: np.ndarray, change: np.ndarray) -> np.ndarray:
    """The BFGS update, where the gradient's `change` shows a curvature not far from the predicted one."""
    predicted = (curvature @ step[..., None])[..., 0]
    expected = np.sum(step * predicted, axis=1)
    actual = np.sum(step * change, axis=1)
    near = (expected / 4 < actual) & (actual < 4 * expected) & (expected < 20)
    updated = curvature.copy()
    for vector, size, sign in ((change, actual, 1), (predicted, expected, -1)):
        updated[near] += sign * vector[near, :, None] * vector[near, None, :] / size[near, None, None]
    return updated


def _solve(curvature: np.ndarray, gradient: np.ndarray, damping: np.ndarray) -> np.ndarray:
    identity = np.eye(gradient.shape[1])
    damped = curvature * (1 + 1e-14 * identity) + damping[..., None] * identity
    return np.linalg.solve(damped, gradient[..., None])[..., 0]
