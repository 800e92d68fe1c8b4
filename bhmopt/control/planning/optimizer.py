"""Solve the tree so that limits come first and the cost second, whatever the cost's units."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pyomo.environ as pyo

from bhmopt.control.planning.block import PERCENT, TreeBlock
from bhmopt.control.planning.survey import Survey
from bhmopt.errors import SolveError
from bhmopt.solver.attempts import AttemptLog, SolveAttempt
from bhmopt.solver.ipopt.bundled import SUCCESS
from bhmopt.solver.plugin.any_solver import SolverStatus, available_solver, run_solver
from bhmopt.solver.pyomo_internals import read_values, write_values
from bhmopt.solver.repeated.parametric import ParametricSolver

#: The solver sees the cost's range as this much.
COST_RANGE = 10.0
#: An excess below this share of the limit's scale is rounding.
LIMIT_TOLERANCE = 1e-6
_SLACK_TOLERANCE = PERCENT * LIMIT_TOLERANCE
_CONCESSION, _CONCESSIONS = 1e-3, 4  # together, as far as double precision can resolve the cost


@dataclass(frozen=True)
class Violation:
    """The limit `name` is exceeded at `stage` by `amount`, in its own units, on the worst branch."""

    name: str
    stage: int
    amount: float

    def __str__(self) -> str:
        return f"{self.name!r} is beyond its limit by {self.amount:.4g} at stage {self.stage}"


class _Solved(NamedTuple):
    optimal: bool
    status: str
    iterations: int
    weight: float
    penalty: float
    #: Whether a lower weight on the cost may yet lower the slacks' `penalty`.
    falling: bool = True


class Optimizer:
    """An exact penalty: a solution with no slack solves the problem with hard limits.

    If there is slack, the cost's weight is lowered until the slack stops falling.
    """

    def __init__(self, block: TreeBlock, solver: Any) -> None:
        self.block = block
        self.solver = ParametricSolver(block.model) if solver is None else _PyomoSolver(block.model, solver)
        self.attempts, self._weight = AttemptLog(), 1.0

    def rescale(self, scales: Survey) -> None:
        self.block.scale_variables(scales.states, scales.inputs)
        self.block.limit_scales.write(scales.limits)
        self.solver.rescale()
        self._weight = COST_RANGE / scales.cost

    def solve(self) -> None:
        """Leave the solution in the block, or raise `SolveError`."""
        # Far outside the limits the cost can be too steep to solve for. The way back to them comes first.
        full, least = self._weight, self._weight * _CONCESSION**2
        ladder = [
            SolveAttempt("plan", lambda _: self._solve(full)),
            SolveAttempt("limits first", lambda _: self._solve(least)._replace(falling=False)),
            SolveAttempt(
                "plan again",
                lambda _: self._solve(full),
                lambda k: k.optimal and not (k.falling or k.penalty),
                bool,
            ),
            *[
                SolveAttempt(
                    "lower cost weight", self._concede, lambda k: k.optimal and k.falling and k.penalty > 0
                )
            ]
            * _CONCESSIONS,
        ]
        if not (kept := self.attempts.run(ladder)).optimal:
            raise SolveError(f"The solver stopped with the status {kept.status}.")
        if kept.falling and not kept.penalty:
            self._weight = kept.weight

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

    def _solve(self, weight: float) -> _Solved:
        self.block.cost_weight.write(weight)
        status, slacks = self.solver.solve(), self.block.slacks.read()
        penalty = float(self.block.slack_weights @ (slacks * (slacks > _SLACK_TOLERANCE)))
        iterations = sum(attempt.iterations for attempt in self.solver.attempts)
        return _Solved(status == SUCCESS, status, iterations, weight, penalty)

    def _concede(self, kept: _Solved) -> _Solved:
        new = self._solve(kept.weight * _CONCESSION)
        return new._replace(falling=new.optimal and new.penalty <= kept.penalty * (1 - 1e-6))


class _PyomoSolver:
    """Any solver of Pyomo's, by name or as an object, behind the calls of `ParametricSolver`."""

    def __init__(self, model: Any, solver: Any) -> None:
        self.model, self.given, self.attempts = model, solver, AttemptLog()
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
        return outcome.status
