"""Radau collocation: the same equations advance an ODE on numbers and inside the Pyomo block."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

_ITERATIONS = 30


@functools.cache
def radau_matrix(points: int) -> np.ndarray:
    """A of Radau IIA: the states at the points solve Xᵢ = x + h Σⱼ Aᵢⱼ f(Xⱼ). The last ends the step."""
    legendre = np.polynomial.Legendre
    times = np.sort((legendre.basis(points) - legendre.basis(points - 1)).roots().real + 1) / 2
    powers = np.arange(1, points + 1)
    return (times[:, None] ** powers / powers) @ np.linalg.inv(times[:, None] ** (powers - 1))


def collocate(
    rates: Callable[[np.ndarray], np.ndarray], start: np.ndarray, length: float, points: int
) -> np.ndarray:
    """The states (rows, points, states) within one element, by Newton's method; NaN where that fails.

    `rates` maps states (..., rows, points, states) to their derivatives.
    """
    rows, size = start.shape
    matrix = length * radau_matrix(points)
    inner = np.repeat(start[:, None], points, axis=1)
    probes = np.vstack([np.zeros(size), np.eye(size)])[:, None, None]
    settled: Any = np.zeros(rows, dtype=bool)
    with np.errstate(all="ignore"):
        for _ in range(_ITERATIONS):
            magnitude = np.abs(inner).max(axis=1, keepdims=True)
            magnitude = np.where(magnitude > 0, magnitude, 1.0)
            values = rates(inner + 1e-7 * magnitude * probes)
            slopes = np.moveaxis(values[1:] - values[0], 0, -1) / (1e-7 * magnitude[:, :, None])
            residual = (inner - start[:, None] - matrix @ values[0]).reshape(rows, -1, 1)
            coupling = np.einsum("ij,rjab->riajb", matrix, slopes).reshape(rows, points * size, -1)
            lost = ~np.isfinite(coupling).all(axis=(1, 2))
            coupling[lost] = 0
            change = np.linalg.solve(np.eye(points * size) - coupling, residual).reshape(inner.shape)
            inner = inner - change
            settled = (np.abs(change) <= 1e-8 * magnitude).all(axis=(1, 2))
            if (settled | lost).all():
                break
    return np.where(settled[:, None, None], inner, np.nan)
