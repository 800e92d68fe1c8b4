"""A normal distribution given data: its factorisation, its likelihood, and the rows of a low rank."""

from typing import NamedTuple

import numpy as np
from scipy.linalg import cho_solve, solve_triangular
from scipy.linalg.lapack import dpotrf, dpotri, dpstrf, dtrtri


class Conditioning:
    """K = LLᵀ, for the data's covariance K. It reads only K's lower triangle, and may overwrite K."""

    def __init__(self, covariance: np.ndarray) -> None:
        # LAPACK takes columns, so it sees the transpose without a copy.
        self._upper, failed = dpotrf(covariance.T, overwrite_a=True)
        if failed:
            raise np.linalg.LinAlgError("The covariance is singular.")

    def solved(self, columns: np.ndarray) -> np.ndarray:
        """K⁻¹ times `columns`."""
        return cho_solve((self._upper, False), columns)

    def whitened(self, columns: np.ndarray) -> np.ndarray:
        """L⁻¹ times `columns`. For covariances with the data, its squares are what the data explain."""
        return solve_triangular(self._upper, columns, trans="T")

    def whitener(self) -> np.ndarray:
        """L⁻¹"""
        return dtrtri(self._upper)[0].T

    def precision(self) -> np.ndarray:
        """K⁻¹"""
        triangle = dpotri(self._upper)[0]
        return triangle + np.triu(triangle, 1).T

    def log_determinant(self) -> float:
        return 2 * np.log(np.diag(self._upper)).sum()


class Misfit(NamedTuple):
    """Minus the log likelihood, less a constant."""

    value: float
    #: Its slope in the residuals.
    by_residual: np.ndarray
    #: It changes by Σ by_entry ∘ dK.
    by_entry: np.ndarray


def misfit(covariance: np.ndarray, residuals: np.ndarray, *, any_scale: bool = False) -> Misfit:
    """Of `residuals` with that `covariance` or, if `any_scale`, with the likeliest multiple of it."""
    given = Conditioning(covariance)
    precision = given.precision()
    weights = given.solved(residuals)
    squares = residuals @ weights
    scale = max(squares / len(residuals), 1e-300) if any_scale else 1.0
    value = (len(residuals) * np.log(scale) if any_scale else squares) + given.log_determinant()
    return Misfit(value / 2, weights / scale, (precision - np.outer(weights, weights / scale)) / 2)


def by_position(rates: np.ndarray, u: np.ndarray) -> np.ndarray:
    """A misfit's slope in each scaled input of each row. `rates` is `by_entry` times −2 ∂K/∂r²."""
    return 2 * (rates @ u - rates.sum(axis=1)[:, None] * u)


def pivots(kernel: np.ndarray, tolerance: float = 0.0) -> tuple[np.ndarray, int]:
    """The order of the rows for a low rank, and how many leave no variance above `tolerance` unexplained.

    Cholesky with pivoting takes, at each step, the row that those before it explain least.
    """
    _, order, rank, _ = dpstrf(kernel, tol=tolerance)
    return order - 1, rank
