"""Local solves of a model that holds large equation models, where every iteration is dear.

The equations are solved inside external functions, and the decisions move within a box that follows them. A
solver that is free to leap lands where a probability is flat, and spends hundreds of iterations coming back.
"""

from collections.abc import Mapping
from concurrent.futures import Executor
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pyomo.environ as pyo

from bhmopt.decisions.search.multistart import LocalSolution, LocalSolver, any_optimal
from bhmopt.decisions.search.program import State, StochasticProgram
from bhmopt.decisions.search.slopes import ProbabilitySlopes
from bhmopt.numerics.quadrature import stretched_points
from bhmopt.physics.copies import large_copies, solve_nested
from bhmopt.solver.attempts import SolveAttempt
from bhmopt.solver.plugin.interface import Ipopt

# Judging a point costs as much as one iteration, so the few starts are the best of many.
_SURVEYED, _STARTS = 48, 3


def suits_nesting(program: StochasticProgram, solver: Any) -> bool:
    """Only the bundled Ipopt can call back into Python, and a box would pin an integer."""
    if not (isinstance(solver, Ipopt) and program.decisions and large_copies(program.model)):
        return False
    return all(v.fixed or v.is_continuous() for v in program.model.component_data_objects(pyo.Var))


@dataclass(frozen=True)
class NestedSolver(LocalSolver):
    def screened(self, points: list[np.ndarray], ranges: np.ndarray) -> list[np.ndarray]:
        """The best few of `points` and of a survey of the ranges."""
        program = self.program
        before = program.state()
        survey = ranges[0] + np.ptp(ranges, axis=0) * stretched_points(_SURVEYED, ranges.shape[1])
        ranked = sorted([*points, *survey], key=lambda point: program.merit(program.state_at(point)))
        before.restore()
        return ranked[:_STARTS]

    def from_starts(self, starts: Mapping[str, State], executor: Executor | None) -> list[LocalSolution]:
        found = super().from_starts(starts, None)
        if any_optimal(found):
            return found
        plain = LocalSolver(**vars(self))
        return plain.from_starts({f"{name}, whole equations": own for name, own in starts.items()}, executor)

    def _from_start(self, name: str, start: State, slopes: ProbabilitySlopes) -> LocalSolution:
        def solve(state: State, _: int) -> LocalSolution:
            ramped = self._solve(state, slopes.stand_ins)
            return ramped if not ramped.optimal or slopes.are_exact() else self._solve(ramped.state, {})

        spans = np.ptp(self.program.ranges(), axis=0)
        return self.log.run([SolveAttempt(name, lambda _: self._walk(start, spans, solve, is_rescue=False))])

    def _runs(self) -> list[Any]:
        (whole,) = super()._runs()
        return [partial(solve_nested, self.program.model, whole), whole]
