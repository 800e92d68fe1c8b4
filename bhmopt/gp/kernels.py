"""Stationary kernels, as correlations of r² = Σ((x − x′) / length scale)²."""

from typing import Any, Protocol

import numpy as np

from bhmopt.checks import one_of
from bhmopt.expressions import NUMBERS, Algebra

# Keeps the derivatives of sqrt(r²) finite at a training point, and moves the kernel by under 1e-14.
_SOFTENING = 1e-14


class Kernel(Protocol):
    def correlation(self, r2: Any, xp: Algebra) -> Any:
        """As numbers or as Pyomo expressions, with finite derivatives at r² = 0."""

    def correlation_and_decay(self, r2: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The correlation and −2 ∂correlation/∂r², for fitting. To be quick, it may overwrite `r2`."""


class Matern52:
    """(1 + s + s²/3) exp(−s), with s = √5 r."""

    def correlation(self, r2: Any, xp: Algebra) -> Any:
        s = xp.named("distance", xp.sqrt(5 * r2 + _SOFTENING))
        return (1 + s * (1 + s * (1 / 3))) * xp.exp(-s)

    def correlation_and_decay(self, r2: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        s = np.sqrt(np.multiply(r2, 5, out=r2), out=r2)
        slope = np.negative(s)
        np.exp(slope, out=slope)
        linear = s * slope
        slope += linear
        s *= linear
        s *= 1 / 3
        s += slope
        slope *= 5 / 3
        return s, slope


class SquaredExponential:
    """exp(−r²/2)"""

    def correlation(self, r2: Any, xp: Algebra) -> Any:
        return xp.exp(-0.5 * r2)

    def correlation_and_decay(self, r2: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        correlations = np.exp(np.multiply(r2, -0.5, out=r2), out=r2)
        return correlations, correlations.copy()


#: By the name that users give and files hold. `bo.emulate` tries each.
KERNELS: dict[str, Kernel] = {"matern52": Matern52(), "squared_exponential": SquaredExponential()}


def check_kernel(kernel: str) -> None:
    one_of(kernel, "kernel", list(KERNELS))


def correlation(kernel: str, r2: Any, xp: Algebra = NUMBERS) -> Any:
    return KERNELS[kernel].correlation(r2, xp)


def correlation_and_decay(kernel: str, r2: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return KERNELS[kernel].correlation_and_decay(r2)


def correlations_between(kernel: str, a: np.ndarray, b: np.ndarray, lengths: np.ndarray, xp: Algebra) -> Any:
    """(sets, groups, a's points, b's points), for (groups or 1, points, inputs) and each row of `lengths`."""
    gaps = xp.named("squared_gap", (a[:, :, None] - b[:, None]) ** 2)
    r2 = xp.matmul(lengths**-2.0, gaps.reshape(-1, gaps.shape[-1]).T)
    return correlation(kernel, r2.reshape(-1, *gaps.shape[:3]), xp)


def squared_distances(x: np.ndarray, length_scales: np.ndarray) -> np.ndarray:
    """r² between the rows of `x`, for each row of `length_scales`: shape (sets, rows, rows)."""
    scaled = (x - x.mean(axis=0)) / length_scales[:, None, :]
    norms = np.einsum("sni,sni->sn", scaled, scaled)[..., None]
    ones = np.ones_like(norms)
    left = np.concatenate([-2 * scaled, norms, ones], axis=2)
    right = np.concatenate([scaled, ones, norms], axis=2)
    r2 = left @ right.transpose(0, 2, 1)
    diagonal(r2)[...] = 0
    return np.abs(r2, out=r2)


def diagonal(matrices: np.ndarray) -> np.ndarray:
    """A writable view of the diagonals of a stack of matrices."""
    return np.einsum("...ii->...i", matrices)
