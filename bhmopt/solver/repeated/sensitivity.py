"""Follow a solution as its parameters change, by Newton's method on the optimality conditions.

Each inequality c(x) ≥ 0 has a slack s and a multiplier z, with s z = μ. While the same inequalities stay
active, μ stays at its floor, and two steps or so reach the new solution. If a step is cut short, the active
set is changing, and the steps begin again from a larger μ. There is no line search, so they may fail. A point
counts only if it passes Ipopt's test of optimality, and is a minimum.
"""

import math
import time
from typing import NamedTuple

import numpy as np

from bhmopt.compile.derivatives.nlp import NlpFunctions
from bhmopt.solver.ipopt.bundled import SUCCESS, Run
from bhmopt.solver.repeated.newton import NewtonSteps

_TOLERANCE, _LEAST_MU = 5e-9, 1e-9  # within Ipopt's tolerance of 1e-8
# Slow steps are those along directions in which the cost is all but flat. After so many, Ipopt's acceptable
# level will do.
_PATIENCE, _ACCEPTABLE = 8, 1e-6
_DIVERGED = 1e6  # the problem is scaled to be of order one, but a broken limit has a multiplier of 1e4
_PRIMAL_SHIFT = 1e-8  # keeps the matrix positive definite at a minimum that is flat
_UNCORRECTED = np.array([_LEAST_MU, 0.0, _PRIMAL_SHIFT])
# Elsewhere its diagonal is raised, in few and large steps since each takes a factorisation.
_FIRST_CORRECTION, _CORRECTION_GROWTH, _LAST_CORRECTION = 1e-5, 30.0, 1e6
# Eliminating a constraint couples all of its variables, so this bounds the size of that matrix.
_MOST_COUPLINGS = 2_000_000


class _Phase(NamedTuple):
    """One way from the last solution to the new one."""

    mu: float
    iterations: int
    #: Steps are at least this long, and any slack or multiplier that crosses zero changes sides.
    least_step: float
    #: It gives up at a step shorter than this.
    short_step: float


_PHASES = (
    _Phase(_LEAST_MU, 15, 0.0, 0.1),
    # Many constraints switch at once. This often saves a few steps on the next; longer ones diverged.
    _Phase(1e-4, 20, 0.5, 0.0),
    # An interior-point method, for about as long as a short solve by Ipopt would take.
    _Phase(1e-3, 80, 0.0, 0.0),
)


class PathFollower:
    """For `bounds` (2, entries) on [x, g], and any others with the same entries finite and equal.

    Points and multipliers are in the problem's own units.
    """

    def __init__(self, functions: NlpFunctions, bounds: np.ndarray) -> None:
        self._pattern, equal = _pattern(bounds), bounds[0] == bounds[1]
        sides, at = np.nonzero(np.isfinite(bounds) & ~equal)
        self._count, self._at = len(at), np.append(at, np.flatnonzero(equal))
        self._sides = np.append(sides, np.ones(equal.sum(), dtype=int))
        self._steps = NewtonSteps(functions, self._at, self._count)
        self._data = self._last = self._factors = np.zeros(0)
        #: The linear system of the last solve's last step, while it may still serve.
        self._system: np.ndarray | None = None

    @staticmethod
    def suits(functions: NlpFunctions) -> bool:
        lengths = np.bincount(functions.jacobian.sparsity_out(1).row(), minlength=1)
        return bool(lengths @ lengths <= _MOST_COUPLINGS)

    def fits(self, bounds: np.ndarray) -> bool:
        return _pattern(bounds) == self._pattern

    def set_bounds(self, bounds: np.ndarray, factors: np.ndarray) -> None:
        """`factors` scale [x, g] to be of order one."""
        self._data = self._steps.row_data(bounds[self._sides, self._at], 2.0 * self._sides - 1, factors)
        if not np.array_equal(factors, self._factors):
            self._factors, self._system = factors, None

    def adopt(self, run: Run, p: np.ndarray) -> None:
        """Start the next solve from this solution's multipliers."""
        parts, count = self._steps.parts, self._count
        multipliers = np.concatenate([run.x_multipliers, run.g_multipliers]) / self._factors
        duals = (2.0 * self._sides - 1) * multipliers[self._at]
        duals[:count] = duals[:count].clip(0)
        (last,) = self._steps.start(run.x, 0.0, p, self._data, _LEAST_MU)
        last[parts.slacks], last[parts.duals] = last[parts.room][:count].clip(0), duals
        self._last, self._system = last, None

    def carry(self, sources: np.ndarray) -> None:
        """Give each entry of [x, g] the slacks and multipliers of its entry in `sources`."""
        parts, count, rows = self._steps.parts, self._count, np.arange(len(self._at))
        by_entry = np.full((2, len(sources)), -1)
        by_entry[self._sides, self._at] = rows
        taken = by_entry[self._sides, sources[self._at]]
        alike = (taken >= 0) & ((taken < count) == (rows < count))
        taken = np.where(alike, taken, rows)
        last = self._last.copy()
        last[parts.duals] = last[parts.duals][taken]
        last[parts.slacks] = last[parts.slacks][taken[:count]]
        self._last, self._system = last, None

    def solve(self, x: np.ndarray, p: np.ndarray, deadline: float) -> Run:
        """A local minimum near `x`, unless the status says otherwise."""
        total, parts = 0, self._steps.parts
        for phase in _PHASES:
            iterations, solved = self._follow(phase, x, p, deadline)
            total += iterations
            if solved:
                multipliers = self._last[parts.multipliers]
                return Run(SUCCESS, total, self._last[parts.x], multipliers[: len(x)], multipliers[len(x) :])
        return Run("Maximum_Iterations_Exceeded", total, x, np.zeros(0), np.zeros(0))

    def _follow(self, phase: _Phase, x: np.ndarray, p: np.ndarray, deadline: float) -> tuple[int, bool]:
        mu, correction, iteration = phase.mu, 0.0, 0
        results = self._resumed(x, p) if mu == _LEAST_MU else None
        if results is None:
            (iterate,) = self._steps.start(x, self._last, p, self._data, mu)
        while iteration < phase.iterations and time.perf_counter() <= deadline:
            if results and not iteration:
                iteration = 2
            else:
                results, correction = self._corrected_step(iterate, p, mu, phase.least_step, correction)
                iteration += 1
            if results is None:
                break
            iterate, figures, system = results
            error, length, complementarity, total = figures.tolist()
            if length < phase.short_step or error > _DIVERGED or not math.isfinite(total):
                break
            # A matrix that needed no correction shows that this is a minimum, which Ipopt does not test.
            tolerance = _TOLERANCE if iteration < _PATIENCE else _ACCEPTABLE
            if error < tolerance and correction <= _FIRST_CORRECTION:
                self._last, self._system = iterate, None if correction else system
                return iteration, True
            mu = max(
                _LEAST_MU, mu / 10 if phase.least_step else max(0.01, (1 - length) ** 2) * complementarity
            )
        return iteration, False

    def _resumed(self, x: np.ndarray, p: np.ndarray) -> list[np.ndarray] | None:
        """Two steps, if the last linear system is at hand and the next is positive definite."""
        if self._system is None:
            return None
        try:
            return self._steps.resume(x, self._last, p, self._data, _UNCORRECTED, self._system)
        except RuntimeError:
            return None

    def _corrected_step(
        self, iterate: np.ndarray, p: np.ndarray, mu: float, least: float, last: float
    ) -> tuple[list[np.ndarray] | None, float]:
        """The step's results, and what the diagonal needed to make the matrix positive definite."""
        step = self._steps.step(least > 0)
        correction = last / _CORRECTION_GROWTH if last > _FIRST_CORRECTION else 0.0
        while correction < _LAST_CORRECTION:
            try:
                return step(iterate, p, self._data, (mu, least, _PRIMAL_SHIFT + correction)), correction
            except RuntimeError:
                correction = max(_FIRST_CORRECTION, _CORRECTION_GROWTH * correction)
        return None, correction


def _pattern(bounds: np.ndarray) -> bytes:
    return np.isfinite(bounds).tobytes() + (bounds[0] == bounds[1]).tobytes()
