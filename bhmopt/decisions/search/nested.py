"""Local solves of a model that holds large equation models, where every iteration is dear.

The equations are solved inside external functions, and the decisions move within a box that follows them. A
solver that is free to leap lands where a probability is flat, and spends hundreds of iterations coming back.
"""

from collections.abc import Mapping
from concurrent.futures import Executor
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pyomo.environ as pyo

from bhmopt.decisions.search.multistart import LocalSolution, LocalSolver
from bhmopt.decisions.search.program import State, StochasticProgram
from bhmopt.decisions.search.slopes import ProbabilitySlopes
from bhmopt.predictors.glass_boxes.copies import large_copies, solve_nested
from bhmopt.scenarios.quadrature import stretched_points
from bhmopt.solver.attempts import SolveAttempt
from bhmopt.solver.plugin.any_solver import run_solver
from bhmopt.solver.plugin.interface import Ipopt

# The box's half-width as a share of each range, which doubles after a step that succeeds.
_FIRST_BOX, _WIDEST_BOX = 0.06, 0.25
_MOST_STEPS, _MOST_FAILURES = 20, 3  # enough to cross the ranges twice, and to get back from a leap
# Judging a point costs as much as one iteration, so the few starts are the best of many.
_SURVEYED, _STARTS = 48, 3


def suits_nesting(program: StochasticProgram, solver: Any) -> bool:
    """Only the bundled Ipopt can call back into Python, and a box would pin an integer."""
    if not (isinstance(solver, Ipopt) and program.decisions and large_copies(program.model)):
        return False
    return all(v.fixed or v.is_continuous() for v in program.model.component_data_objects(pyo.Var))


def promising_points(
    program: StochasticProgram, points: list[np.ndarray], ranges: np.ndarray
) -> list[np.ndarray]:
    """The best few of `points` and of a survey of the ranges: feasible ones first, and those by objective."""

    def merit(point: np.ndarray) -> tuple[float, ...]:
        program.state_at(point).restore()
        values = {risk: risk.value() for risk in program.risks}
        broken = sum(amount for amount, _ in program.violations(values))
        if not np.isfinite([*values.values()]).all():
            broken = np.inf
        return broken, float(np.nan_to_num(program.sense * program.objective_value(values)))

    before, survey = program.state(), stretched_points(_SURVEYED, ranges.shape[1])
    best = sorted([*points, *(ranges[0] + np.ptp(ranges, axis=0) * survey)], key=merit)[:_STARTS]
    before.restore()
    return best


@dataclass(frozen=True)
class NestedSolver(LocalSolver):
    def from_starts(self, starts: Mapping[str, State], executor: Executor | None) -> list[LocalSolution]:
        found = super().from_starts(starts, None)
        if any(solution.optimal for solution in found):
            return found
        plain = LocalSolver(**vars(self))
        return plain.from_starts({f"{name}, whole equations": own for name, own in starts.items()}, executor)

    def _from_start(self, name: str, start: State, slopes: ProbabilitySlopes) -> LocalSolution:
        return self.log.run([SolveAttempt(name, lambda _: self._in_boxes(start, slopes))])

    def _in_boxes(self, start: State, slopes: ProbabilitySlopes) -> LocalSolution:
        program, width, failures, iterations = self.program, _FIRST_BOX, 0, 0
        spans = np.ptp(program.ranges(), axis=0)
        try:
            for _ in range(_MOST_STEPS):
                start.restore()
                program.confine(centre := program.decision(), width * spans)
                found = self._solve(start, slopes.stand_ins)
                if found.optimal and not slopes.are_exact():
                    found = self._solve(found.state, {})
                iterations, failures = iterations + found.iterations, failures + (not found.optimal)
                inside = (np.abs(found.decision - centre) <= 0.999 * width * spans).all()
                if (found.optimal and inside) or failures == _MOST_FAILURES:
                    return replace(found, iterations=iterations)
                # A solve that fails still ends as near to feasible as it could get.
                start, width = found.state, min(2 * width, _WIDEST_BOX) if found.optimal else _FIRST_BOX
            return replace(found, optimal=False, status="no optimum in small steps", iterations=iterations)
        finally:
            program.release()

    def _solve(self, start: State, bodies: Mapping[Any, Any]) -> LocalSolution:
        program = self.program
        start.restore()
        program.initialize()
        with program.substituted(bodies):
            end = solve_nested(program.model, partial(run_solver, self.solver, program.model))
        if end is None:
            return super()._solve(start, bodies)
        return LocalSolution(end.optimal, end.status, end.iterations, program.state(), program.decision())
