"""Solve the tree so that limits come first and the cost second, whatever the cost's units."""

import math
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import pyomo.environ as pyo

from bhmopt.compile.pyomo_internals import read_values, write_values
from bhmopt.control.planning.block import PERCENT, TreeBlock
from bhmopt.control.planning.survey import Survey
from bhmopt.errors import SolveError
from bhmopt.solver.attempts import AttemptLog, SolveAttempt
from bhmopt.solver.ipopt.bundled import SUCCESS
from bhmopt.solver.plugin.any_solver import SolverStatus, available_solver, run_solver
from bhmopt.solver.repeated.parametric import OUT_OF_TIME, ParametricSolver
from bhmopt.solver.repeated.values import Values

#: The solver sees the cost's range as this much.
COST_RANGE = 10.0
#: An excess below this share of the limit's scale is rounding.
LIMIT_TOLERANCE = 1e-6
_SLACK_TOLERANCE = PERCENT * LIMIT_TOLERANCE
_CONCESSION, _CONCESSIONS = 1e-3, 4  # together, as far as double precision can resolve the cost


class OutOfTime(SolveError):
    """The block holds the solver's last iterate."""


@dataclass(frozen=True)
class Violation:
    """The limit `name` is exceeded at `stage` by `amount`, in its own units, at worst.

    That is at `node` of the plan, on `branch`: a row's label in a table of scenarios, words such as "+3 sd",
    or None if the tree has not branched.
    """

    name: str
    stage: int
    amount: float
    branch: Hashable = field(default=None, compare=False)
    node: int = field(default=0, compare=False)

    def __str__(self) -> str:
        where = "" if self.branch is None else f" on branch {self.branch!r}"
        return f"{self.name!r} is beyond its limit by {self.amount:.4g} at stage {self.stage}{where}"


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
        self.block, self._weight = block, 1.0
        self.solver = (
            ParametricSolver(block.model, block.values)
            if solver is None
            else _PyomoSolver(block.model, block.values, solver)
        )
        self.begin(math.inf)

    def begin(self, deadline: float) -> None:
        """Start a step that must end by `deadline`."""
        self.attempts, self.deadline = AttemptLog(), deadline
        #: With a deadline, the last plan of this step that the solver finished.
        self.finished: np.ndarray | None = None

    def rescale(self, scales: Survey) -> None:
        self.block.scale_variables(scales.states, scales.inputs)
        self.block.limit_scales.write(scales.limits)
        self.solver.rescale()
        self._weight = COST_RANGE / scales.cost

    def carried(self, plan: np.ndarray, schedule: np.ndarray) -> np.ndarray:
        """The last `plan` as a start for this step, whose parameters are `schedule`.

        If a forecast has moved on, so do the plan and the solver's multipliers. At a steady state that would
        be slower, since the plan's last stages differ from the others.
        """
        if self.block.moved_on(schedule):
            self.solver.carry(self.block.successor)
            return plan[self.block.following]
        return np.concatenate([plan[1:2], plan[1:]])

    def solve(self) -> None:
        """Leave the solution in the block, or raise `SolveError`."""
        kept = self.attempts.run(self._ladder())
        if self.attempts[-1].status == OUT_OF_TIME:
            raise OutOfTime("The solver did not finish within the time limit.")
        if not kept.optimal:
            raise SolveError(f"The solver stopped with the status {kept.status}.")
        if kept.falling and not kept.penalty:
            self._weight = kept.weight

    def violations(self, branches: Sequence[Hashable]) -> tuple[Violation, ...]:
        """The limits that the solution breaks, earliest stage first. `branches` names the tree's."""
        if not self._penalty:
            return ()
        block, tree, slacks = self.block, self.block.tree, self._slacks
        worst: dict[tuple[int, str], Violation] = {}
        scales = dict(zip(block.model.limit_scale, block.limit_scales.read(), strict=True))
        for position in np.argsort(slacks, kind="stable")[-np.count_nonzero(slacks) :]:
            node, name = block.places[position]
            stage, amount = int(tree.stage[node]), slacks[position] / PERCENT * scales[name]
            branched = node and tree.robust_horizon and len(branches) > 1
            worst[stage, name] = Violation(
                name, stage, float(amount), branches[tree.branch[node]] if branched else None, node
            )
        return tuple(worst[key] for key in sorted(worst))

    def _ladder(self) -> Iterator[SolveAttempt]:
        full = self._weight
        yield SolveAttempt("plan", lambda _: self._solve(full))
        if self.attempts[-1].optimal and not self._penalty:
            return
        # Far outside the limits the cost can be too steep to solve for. The way back to them comes first.
        yield SolveAttempt(
            "limits first",
            lambda _: self._solve(full * _CONCESSION**2)._replace(falling=False),
            lambda kept: not kept.optimal and kept.status != OUT_OF_TIME,
        )
        yield SolveAttempt(
            "plan again",
            lambda _: self._solve(full),
            lambda kept: kept.optimal and not (kept.falling or kept.penalty),
            lambda _: True,
        )
        for _ in range(_CONCESSIONS):
            if self.attempts[-1].optimal:
                yield SolveAttempt(
                    "lower cost weight", self._concede, lambda kept: kept.falling and kept.penalty > 0
                )

    def _solve(self, weight: float) -> _Solved:
        self.block.cost_weight.write(weight)
        status, slacks = self.solver.solve(self.deadline), self.block.slacks.read()
        self._penalty = 0.0
        if np.count_nonzero(used := slacks > _SLACK_TOLERANCE):
            self._slacks, self._penalty = slacks * used, float(slacks @ used)
        if status == SUCCESS and self.deadline < math.inf:
            self.finished = self.block.read()
        iterations = sum([attempt.iterations for attempt in self.solver.attempts])
        return _Solved(status == SUCCESS, status, iterations, weight, self._penalty)

    def _concede(self, kept: _Solved) -> _Solved:
        new = self._solve(kept.weight * _CONCESSION)
        return new._replace(falling=new.penalty <= kept.penalty * (1 - 1e-6))


class _PyomoSolver:
    """Any solver of Pyomo's, by name or as an object, behind the calls of `ParametricSolver`."""

    def __init__(self, model: Any, values: Values, solver: Any) -> None:
        self.model, self.values, self.given, self.attempts = model, values, solver, AttemptLog()
        self.solver = (
            solver
            if hasattr(solver, "solve") and not hasattr(solver, "available")
            else available_solver(solver)
        )

    def __reduce__(self) -> tuple[Any, ...]:
        # Some of Pyomo's solvers cannot be pickled, but their names can.
        return type(self), (self.model, self.values, self.given)

    def restart(self) -> None:
        """Such a solver keeps nothing between solves."""

    def carry(self, successor: Any) -> None:
        """It starts from the last plan as it is."""

    def rescale(self) -> None:
        """It reads the model's scaling factors at each solve, if at all."""

    def refresh(self) -> None:
        """It reads the whole model at each solve."""

    def solve(self, deadline: float) -> str:
        self.values.to_model()
        variables = list(self.model.component_data_objects(pyo.Var))
        before = read_values(variables)
        try:
            outcome = run_solver(self.solver, self.model)
        # A solver that crashes has failed like any other, and the plant still needs its input.
        except Exception as error:
            outcome = SolverStatus(False, f"{type(error).__name__}: {error}")
        if outcome.optimal:
            self.values.from_model()
            return SUCCESS
        write_values(variables, np.nan_to_num(before))
        return outcome.status
