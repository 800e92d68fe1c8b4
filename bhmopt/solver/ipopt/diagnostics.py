"""Measure a point against the model's own, unscaled functions."""

from functools import cached_property
from typing import Any

import numpy as np
from scipy.sparse import csr_array

from bhmopt.compile.derivatives.calls import BufferedFunction
from bhmopt.compile.derivatives.nlp import NlpFunctions
from bhmopt.solver.ipopt.solution import ArraySolution, Run, excess


class FirstDerivatives:
    """The gradient and the Jacobian's entries at one point."""

    def __init__(self, source: "OptimalityCheck", x: np.ndarray, p: np.ndarray) -> None:
        self._source, self._x, self._p = source, x, p
        (self.f,), self.gradient = source.gradient(x, p)
        self.g, self.entries = source.jacobian(x, p)
        self._reach = np.maximum(np.abs(x), 1.0)

    @cached_property
    def constraint_sizes(self) -> np.ndarray:
        """The scale of each constraint's terms, Σ |∂g/∂x| · max(|x|, 1), or 0 if that is not finite."""
        with np.errstate(all="ignore"):
            terms = np.abs(self.entries) * self._reach[self._source.columns]
        return np.nan_to_num(np.bincount(self._source.rows, terms, len(self.g)), posinf=0.0)

    def objective_size(self, *, enough: float) -> float:
        """The scale of the objective's changes: its largest slope, or curvature if no slope is `enough`."""
        size = float(np.max(np.abs(self.gradient) * self._reach))
        if size >= enough:
            return size
        hessian = self._source.hessian
        rows, columns = self._source.hessian_entries
        curvatures = hessian(self._x, self._p, 1.0, 0.0)[0] * self._reach[rows] * self._reach[columns]
        return float(np.abs(curvatures).max(initial=size))

    def idle_variables(self) -> np.ndarray:
        """Which variables have no first-order effect on the objective or on any constraint."""
        idle = self.gradient == 0
        idle[self._source.columns[self.entries != 0]] = False
        return idle

    def singular_variables(self) -> np.ndarray:
        """The variables in which a derivative is NaN or infinite."""
        singular = ~np.isfinite(self.gradient)
        singular[self._source.columns[~np.isfinite(self.entries)]] = True
        return singular

    def is_smooth(self) -> bool:
        """Whether all first and second derivatives are finite."""
        curvatures = self._source.hessian(self._x, self._p, 1.0, 1.0)[0]
        return bool(np.isfinite(curvatures).all() and not self.singular_variables().any())

    def matrix(self) -> Any:
        """The Jacobian, as a sparse array."""
        source = self._source
        matrix = csr_array((self.entries, (source.rows, source.columns)), (len(self.g), len(self._x)))
        matrix.eliminate_zeros()
        return matrix

    def pulls(self, multipliers: np.ndarray) -> np.ndarray:
        """For each variable, the sum of the sizes of the terms in ∇f + Jᵀλ, or 0 if that is not finite."""
        with np.errstate(all="ignore"):
            terms = np.abs(self.entries * multipliers[self._source.rows])
        sizes = np.abs(self.gradient) + np.bincount(self._source.columns, terms, len(self._x))
        return np.where(np.isfinite(sizes), sizes, 0.0)

    def broken_rows(self) -> list[int]:
        """The constraints whose value or derivative is NaN or infinite."""
        return sorted({*np.flatnonzero(~np.isfinite(self.g)), *self._source.rows[~np.isfinite(self.entries)]})

    def primal_error(self, violations: np.ndarray, x_bounds: tuple[np.ndarray, np.ndarray]) -> float:
        """The largest violation of a constraint or a bound, relative to its size."""
        sized = self.constraint_sizes > 0
        of_constraints = (violations[sized] / self.constraint_sizes[sized]).max(initial=0.0)
        return float((excess(self._x, *x_bounds) / self._reach).max(initial=of_constraints))

    def gains(
        self, end: ArraySolution | Run, x_bounds: np.ndarray, g_bounds: np.ndarray, unit: float = 1.0
    ) -> np.ndarray:
        """The share of the objective, or of `unit`, that each variable could gain by a step of its own size.

        Ipopt's absolute tolerance overlooks that in a huge variable. It also lets a tiny multiplier hold a
        steep constraint from the side that has no bound, so such multipliers do not count here.
        """
        x_multipliers, g_multipliers = (
            np.where(np.abs(np.where(multipliers > 0, upper, lower)) < 1e19, multipliers, 0.0)
            for multipliers, (lower, upper) in ((end.x_multipliers, x_bounds), (end.g_multipliers, g_bounds))
        )
        floor = (unit + abs(self.f)) / self._reach
        return self._residuals(x_multipliers, g_multipliers, x_bounds) / (floor + self.pulls(g_multipliers))

    def _residuals(self, x_multipliers: np.ndarray, g_multipliers: np.ndarray, x_bounds: Any) -> np.ndarray:
        """|∇f + Jᵀλg + λx|. A variable that is held has no such condition, and may sit on a singularity."""
        with np.errstate(invalid="ignore"):
            terms = self.entries * g_multipliers[self._source.rows]
            total = self.gradient + np.bincount(self._source.columns, terms, len(self._x)) + x_multipliers
        return np.where((x_bounds[0] == x_bounds[1]) | self.singular_variables(), 0.0, np.abs(total))

    def dual_error(self, solution: ArraySolution, x_bounds: np.ndarray, g_bounds: np.ndarray) -> float:
        """The largest relative residual of stationarity, ∇f + Jᵀλg + λx = 0, and of complementarity."""
        residuals = self._residuals(solution.x_multipliers, solution.g_multipliers, x_bounds)
        residuals /= 1 + self.pulls(solution.g_multipliers)
        multipliers = np.concatenate([solution.x_multipliers, solution.g_multipliers])
        lower, upper = np.concatenate([x_bounds, g_bounds], axis=1)
        values = np.concatenate([self._x, self.g])
        room = np.where(multipliers > 0, upper - values, values - lower)
        gaps = np.abs(multipliers) * np.where((room > 0) & (room < 1e18) & (lower < upper), room, 0.0)
        return float(max(residuals.max(), gaps.max() / (1 + abs(self.f))))


class OptimalityCheck:
    """A problem's derivatives, ready to be called on arrays."""

    def __init__(self, functions: NlpFunctions) -> None:
        self._functions = functions
        self.gradient, self.jacobian = map(BufferedFunction, (functions.gradient, functions.jacobian))
        pattern = functions.jacobian.sparsity_out(1)
        self.rows = np.fromiter(pattern.row(), int, pattern.nnz())
        self.columns = np.repeat(np.arange(pattern.size2()), np.diff(pattern.colind()))

    @cached_property
    def hessian(self) -> BufferedFunction:
        return BufferedFunction(self._functions.hessian)

    @cached_property
    def hessian_entries(self) -> np.ndarray:
        """The rows and the columns of the entries that `hessian` returns."""
        return np.array(self._functions.hessian.sparsity_out(0).get_triplet(), dtype=int)
