"""Solve the tree so that limits come first and the cost second, whatever the cost's units."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pyomo.environ as pyo
from pyomo.contrib.solver.common.base import LegacySolverWrapper, SolverBase
from pyomo.contrib.solver.common.results import SolutionStatus

from bhmopt.control.block import PERCENT, TreeBlock
from bhmopt.control.survey import Survey
from bhmopt.errors import ModelError, SolveError
from bhmopt.solver.parametric import SUCCESS, ParametricSolver

#: The solver sees the cost's range as this much.
COST_RANGE = 10.0
#: Slack below this, in percent of the limit's scale, is rounding.
_SLACK_TOLERANCE = 1e-4
_CONCESSION, _CONCESSIONS = 1e-3, 4


@dataclass(frozen=True)
class Violation:
    """The limit `name` is exceeded at `stage` by `amount`, in its own units, on the worst branch."""

    name: str
    stage: int
    amount: float

    def __str__(self) -> str:
        return f"{self.name!r} is beyond its limit by {self.amount:.4g} at stage {self.stage}"


class Optimizer:
    """An exact penalty: a solution with no slack solves the problem with hard limits.

    If there is slack, the cost's weight is lowered until the slack stops falling.
    """

    def __init__(self, block: TreeBlock, solver: Any) -> None:
        self.block = block
        self.solver = ParametricSolver(block.model) if solver is None else _PyomoSolver(block.model, solver)
        self.solves = 0
        self._weight = 1.0

    def rescale(self, scales: Survey) -> None:
        self.block.scale_variables(scales.states, scales.inputs)
        self.block.limit_scales.write(scales.limits)
        self.solver.rescale()
        self._weight = COST_RANGE / scales.cost

    def solve(self) -> None:
        """Leave the solution in the block, or raise `SolveError`."""
        weight = self._weight
        if (status := self._solve(weight)) != SUCCESS:
            raise SolveError(f"The solver stopped with the status {status}.")
        for _ in range(_CONCESSIONS):
            if not (before := self._penalty()) or self._solve(weight * _CONCESSION) != SUCCESS:
                break
            if self._penalty() > before * (1 - 1e-6):
                break
            weight *= _CONCESSION
        if not self._penalty():
            self._weight = weight

    def violations(self) -> tuple[Violation, ...]:
        """The limits that the solution breaks, earliest stage first."""
        block, worst = self.block, dict[tuple[int, str], float]()
        slacks = block.slacks.read()
        for position in np.flatnonzero(slacks > _SLACK_TOLERANCE):
            node, name = block.places[position]
            key = int(block.tree.stage[node]), name
            amount = float(slacks[position]) / PERCENT * block.model.limit_scale[name].value
            worst[key] = max(worst.get(key, 0.0), amount)
        return tuple(Violation(name, stage, amount) for (stage, name), amount in sorted(worst.items()))

    def _solve(self, weight: float) -> str:
        self.solves += 1
        self.block.cost_weight.write(weight)
        return self.solver.solve()

    def _penalty(self) -> float:
        slacks = self.block.slacks.read()
        return float(self.block.slack_weights @ (slacks * (slacks > _SLACK_TOLERANCE)))


class _PyomoSolver:
    """Any solver of Pyomo's, by name or as an object, behind the calls of `ParametricSolver`."""

    def __init__(self, model: Any, solver: Any) -> None:
        self.model = model
        if isinstance(solver, str) and solver not in pyo.SolverFactory:
            raise ModelError(f"Pyomo knows no solver called {solver!r}.")
        self.solver = pyo.SolverFactory(solver) if isinstance(solver, str) else solver
        if not hasattr(self.solver, "solve"):
            raise ModelError(f"solver must be a Pyomo solver or its name, not {type(solver).__name__}.")
        if isinstance(solver, str) and not self.solver.available(exception_flag=False):
            raise ModelError(
                f"The solver {solver!r} is not installed. Leave solver= out to use bhmopt's own."
            )

    def restart(self) -> None:
        """Such a solver keeps nothing between solves."""

    def rescale(self) -> None:
        """It reads the model's scaling factors at each solve, if at all."""

    def solve(self) -> str:
        try:
            return self._solve()
        # A solver that crashes has failed like any other, and the plant still needs its input.
        except Exception as error:
            return f"{type(error).__name__}: {error}"

    def _solve(self) -> str:
        if isinstance(self.solver, SolverBase) and not isinstance(self.solver, LegacySolverWrapper):
            results = self.solver.solve(
                self.model, load_solutions=False, raise_exception_on_nonoptimal_result=False
            )
            if results.solution_status != SolutionStatus.optimal:
                return results.termination_condition.name
            results.solution_loader.load_vars()
        else:
            results = self.solver.solve(self.model, load_solutions=False)
            if not pyo.check_optimal_termination(results):
                return str(results.solver.termination_condition)
            self.model.solutions.load_from(results)
        return SUCCESS
