"""Measure a point against the model's own, unscaled functions."""

from functools import cached_property

import numpy as np

from bhmopt.solver.derivatives.calls import BufferedFunction
from bhmopt.solver.derivatives.nlp import NlpFunctions
from bhmopt.solver.ipopt.solution import ArraySolution, excess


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
        sizes = np.bincount(self._source.rows, terms, len(self.g))
        return np.where(np.isfinite(sizes), sizes, 0.0)

    def objective_size(self, *, enough: float) -> float:
        """The scale of the objective's changes: its largest slope, or curvature if no slope is `enough`."""
        size = float(np.max(np.abs(self.gradient) * self._reach))
        if size >= enough:
            return size
        hessian = self._source.hessian
        rows, columns = (np.array(i, dtype=int) for i in hessian.function.sparsity_out(0).get_triplet())
        curvatures = hessian(self._x, self._p, 1.0, 0.0)[0] * self._reach[rows] * self._reach[columns]
        return float(np.abs(curvatures).max(initial=size))

    def idle_variables(self) -> np.ndarray:
        """Which variables have no first-order effect on the objective or on any constraint."""
        idle = self.gradient == 0
        idle[self._source.columns[self.entries != 0]] = False
        return idle

    def broken_rows(self) -> list[int]:
        """The constraints whose value or derivative is NaN or infinite."""
        return sorted({*np.flatnonzero(~np.isfinite(self.g)), *self._source.rows[~np.isfinite(self.entries)]})

    def primal_error(self, violations: np.ndarray, x_bounds: tuple[np.ndarray, np.ndarray]) -> float:
        """The largest violation of a constraint or a bound, relative to its size."""
        sized = self.constraint_sizes > 0
        of_constraints = (violations[sized] / self.constraint_sizes[sized]).max(initial=0.0)
        return float((excess(self._x, *x_bounds) / self._reach).max(initial=of_constraints))

    def dual_error(self, solution: ArraySolution, x_bounds: np.ndarray, g_bounds: np.ndarray) -> float:
        """The largest relative residual of stationarity, ∇f + Jᵀλg + λx = 0, and of complementarity."""
        terms = self.entries * solution.g_multipliers[self._source.rows]
        total, size = (np.bincount(self._source.columns, t, len(self._x)) for t in (terms, np.abs(terms)))
        residuals = np.abs(self.gradient + total + solution.x_multipliers) / (
            1 + np.abs(self.gradient) + size
        )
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
