"""Parameters that take a value of their own in each run, or at each input."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from bhmopt.expressions import NUMBERS, Algebra
from bhmopt.gp.kernels import correlation
from bhmopt.storage import stored


@stored("InputBasis", "kernel centre spans knots lengths columns")
@dataclass(frozen=True, eq=False)
class InputBasis:
    """Functions of the inputs: each scaled input, then for each length a kernel at each knot."""

    kernel: str
    centre: np.ndarray
    spans: np.ndarray
    knots: np.ndarray
    lengths: np.ndarray
    #: The inputs that it depends on, if not all.
    columns: np.ndarray | None = None

    def values(self, x: np.ndarray, xp: Algebra = NUMBERS) -> np.ndarray:
        """(points, functions)"""
        x = x[:, : len(self.centre)] if self.columns is None else x[:, self.columns]
        u = xp.named("scaled_input", (x - self.centre) / self.spans)
        r2 = xp.named("squared_gap", xp.sum((u[:, None, :] - self.knots) ** 2, axis=2))
        kernels = [correlation(self.kernel, r2 / length**2, xp) for length in self.lengths.tolist()]
        return xp.named("basis", np.hstack([u, *kernels]))


@stored("ParameterVariation", "positions low high run_shifts basis weights")
@dataclass(frozen=True, eq=False)
class ParameterVariation:
    """Each member shifts some of its parameters, on a scale on which they cannot leave their bounds.

    That scale is logistic between two bounds, logarithmic from one, and plain with none.
    """

    #: Of the parameters that vary, among the glass box's, and their bounds.
    positions: np.ndarray
    low: np.ndarray
    high: np.ndarray
    #: (members, runs, varying parameters). The last run is one that the data do not hold.
    run_shifts: np.ndarray
    basis: InputBasis | None
    #: (members, varying parameters, basis functions)
    weights: np.ndarray

    def values(
        self,
        glass_box: Callable[[slice | np.ndarray, np.ndarray], np.ndarray],
        x: np.ndarray,
        theta: np.ndarray,
        members: Any,
        run: int | None,
        xp: Algebra = NUMBERS,
    ) -> np.ndarray:
        """`glass_box(points, parameters)` at the inputs `x`, for `members`, whose parameters are `theta`."""
        shifts = self.run_shifts[members, -1 if run is None else run]
        if self.basis is None:
            return glass_box(slice(None), self.shifted(theta, shifts)[0])
        basis, weights, parts = self.basis.values(x, xp), self.weights[members], []
        # Points with the same parameters take one call.
        alike = np.arange(len(x)) if xp.symbolic else np.unique(basis, axis=0, return_inverse=True)[1].ravel()
        groups = [np.flatnonzero(alike == own) for own in np.unique(alike)]
        for points in groups:
            own = shifts + xp.matmul(weights, basis[None, points[0], :, None])[..., 0]
            parts.append(glass_box(points, xp.named("local_parameter", self.shifted(theta, own, xp)[0])))
        return np.concatenate(parts, axis=1)[:, np.argsort(np.concatenate(groups))]

    def shifted(
        self, theta: np.ndarray, shifts: np.ndarray, xp: Algebra = NUMBERS
    ) -> tuple[np.ndarray, np.ndarray]:
        """`theta` (draws, parameters) after `shifts`, and the slope of each shifted value in its shift."""
        result, slopes = theta.astype(shifts.dtype), np.ones_like(shifts)
        for i, (position, low, high) in enumerate(zip(self.positions, self.low, self.high, strict=True)):
            value, shift = theta[:, position], shifts[:, i]
            if np.isfinite(high - low):
                share = 1 / (1 + (high - value) / np.maximum(value - low, 1e-300) * xp.exp(-shift))
                result[:, position], slopes[:, i] = (
                    low + (high - low) * share,
                    (high - low) * share * (1 - share),
                )
            elif np.isfinite(low) or np.isfinite(high):
                bound, sign = (low, 1) if np.isfinite(low) else (high, -1)
                gap = (value - bound) * xp.exp(sign * shift)
                result[:, position], slopes[:, i] = bound + gap, sign * gap
            else:
                result[:, position] = value + shift
        return result, slopes
