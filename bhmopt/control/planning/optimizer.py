"""Solve the tree so that limits come first and the cost second, whatever the cost's units."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pyomo.environ as pyo

from bhmopt.control.planning.block import PERCENT, TreeBlock
from bhmopt.control.planning.survey import Survey
from bhmopt.errors import SolveError
from bhmopt.solver.plugin.any_solver import SolverStatus, available_solver, run_solver
from bhmopt.solver.repeated.parametric import SUCCESS, ParametricSolver, read_values, write_values

#: The solver sees the cost's range as this much.
COST_RANGE = 10.0
#: An excess below this share of the limit's scale is rounding.
LIMIT_TOLERANCE = 1e-6
_SLACK_TOLERANCE = PERCENT * LIMIT_TOLERANCE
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
        status = self._solve(weight)
        # Far outside the limits the cost can be too steep to solve for. The way back to them comes first.
        if status != SUCCESS and self._solve(weight * _CONCESSION**2) == SUCCESS:
            if self._penalty():
                return
            status = self._solve(weight)
        if status != SUCCESS:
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
        self.model, self.given = model, solver
        self.solver = (
            solver
            if hasattr(solver, "solve") and not hasattr(solver, "available")
            else available_solver(solver)
        )

    def __reduce__(self) -> tuple[Any, ...]:
        # Some of Pyomo's solvers cannot be pickled, but their names can.
        return type(self), (self.model, self.given)

    def restart(self) -> None:
        """Such a solver keeps nothing between solves."""

    def rescale(self) -> None:
        """It reads the model's scaling factors at each solve, if at all."""

    def solve(self) -> str:
        variables = list(self.model.component_data_objects(pyo.Var))
        before = read_values(variables)
        try:
            outcome = run_solver(self.solver, self.model)
        # A solver that crashes has failed like any other, and the plant still needs its input.
        except Exception as error:
            outcome = SolverStatus(False, f"{type(error).__name__}: {error}")
        if outcome.optimal:
            return SUCCESS
        write_values(variables, np.nan_to_num(before))
        return outcome.reason
