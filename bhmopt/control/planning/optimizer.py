"""Solve the tree so that limits come first and the cost second, whatever the cost's units."""

import math
import time
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import pyomo.environ as pyo

from bhmopt.compile.pyomo_internals import read_values, write_values
from bhmopt.control.planning.block import LIMIT_TOLERANCE, PERCENT, TreeBlock
from bhmopt.control.planning.levels import MOST_SOLVES, LevelSearch
from bhmopt.control.planning.survey import Survey
from bhmopt.errors import SolveError
from bhmopt.solver.attempts import AttemptLog, AttemptRecord
from bhmopt.solver.ipopt.bundled import SUCCESS
from bhmopt.solver.plugin.any_solver import SolverStatus, available_solver, run_solver
from bhmopt.solver.repeated.parametric import OUT_OF_TIME, ParametricSolver
from bhmopt.solver.repeated.values import Values

#: The solver sees the cost's range as this much.
COST_RANGE = 10.0
# Each percent of slack costs as much as ten times the cost's own range. Every stage pays the same, or a plan
# would buy relief now with a larger violation later.
_SLACK_WEIGHT = 100.0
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
    #: Of the slacks of each rank, and then of the cost.
    weights: tuple[float, ...]
    #: The sum of each rank's slacks.
    penalties: list[float]
    status: str


class Optimizer:
    """An exact penalty: a solution with no slack solves the problem with hard limits.

    If a rank of limits has slack, later ranks and the cost lose weight until that slack stops falling.
    """

    def __init__(self, block: TreeBlock, solver: Any) -> None:
        self.block, self._weight = block, 1.0
        self.solver = (
            ParametricSolver(block.model, block.values, block.inputs.places)
            if solver is None
            else _PyomoSolver(block.model, block.values, solver)
        )
        self._slack_weights = (_SLACK_WEIGHT,) * block.goals.ranks
        self.begin(math.inf)

    def begin(self, deadline: float) -> None:
        """Start a step that must end by `deadline`."""
        self.attempts, self.deadline = AttemptLog(), deadline
        #: With a deadline, the last plan of this step that the solver finished.
        self.finished: np.ndarray | None = None
        #: Whether a search over levels was stopped while a better plan might remain.
        self.cut_short = False
        self._solves_left = MOST_SOLVES

    def rescale(self, scales: Survey) -> None:
        self.block.scale_variables(scales.states, scales.inputs)
        self.block.limit_scales.write(scales.limits)
        self.solver.rescale()
        self._weight = COST_RANGE / scales.cost

    def carried(self, plan: np.ndarray, schedule: np.ndarray) -> np.ndarray:
        """The last `plan` as a start for this step, whose parameters are `schedule`.

        If a forecast has moved on, or inputs switch between levels, the plan and its multipliers move on too.
        At a steady state that would be slower, since the plan's last stages differ from the others.
        """
        if self.block.moved_on(schedule) or self.block.system.levels:
            self.solver.carry(self.block.successor)
            return plan[self.block.following]
        return np.concatenate([plan[1:2], plan[1:]])

    def violations(self, branches: Sequence[Hashable]) -> tuple[Violation, ...]:
        """The limits that the solution breaks, earliest stage first. `branches` names the tree's."""
        block, tree, slacks = self.block, self.block.tree, self.block.slacks.read()
        if not (count := np.count_nonzero(slacks > PERCENT * LIMIT_TOLERANCE)):
            return ()
        worst: dict[tuple[int, str], Violation] = {}
        scales = dict(zip(block.model.limit_scale, block.limit_scales.read(), strict=True))
        for position in np.argsort(slacks, kind="stable")[-count:]:
            node, name = block.places[position]
            stage, amount = min(int(tree.stage[node]), block.steps), slacks[position] / PERCENT * scales[name]
            while tree.stage[node] > stage:
                node = int(tree.parent[node])
            branched = node and tree.robust_horizon and len(branches) > 1
            worst[stage, name] = Violation(
                name, stage, float(amount), branches[tree.branch[node]] if branched else None, node
            )
        return tuple(worst[key] for key in sorted(worst))

    def solve(self) -> None:
        """Leave the solution in the block, or raise `SolveError`."""
        usual = (*self._slack_weights, self._weight)
        kept = self._attempt("plan", usual)
        if not kept.optimal:
            # Far outside the limits the cost can be too steep to solve for. The way back to them comes first.
            kept = self._attempt("limits first", (*self._slack_weights, self._weight * _CONCESSION**2))
            if kept.optimal and not any(kept.penalties):
                kept = self._attempt("plan again", usual)
        if not kept.optimal:
            raise SolveError(f"The solver stopped with the status {kept.status}.")
        rank, tries = 0, [_CONCESSIONS] * len(kept.penalties)
        while rank < len(tries):
            if not (kept.penalties[rank] and tries[rank]) or (better := self._conceded(kept, rank)) is None:
                rank += 1
                continue
            tries[rank] -= 1
            # An earlier limit may have held only with the help of those that have now lost weight.
            harmed = (k for k in range(rank) if better.penalties[k] > kept.penalties[k] * (1 + 1e-6))
            rank = next(harmed, rank)
            kept = better
        if not any(kept.penalties):
            self._weight = kept.weights[-1]
        if self.deadline < math.inf:
            self.finished = self.block.read()

    def _conceded(self, kept: _Solved, rank: int) -> _Solved | None:
        """A solution with less slack in `rank`, for which everything after it gives way; if there is one."""
        last = rank == len(kept.penalties) - 1
        before, better = self.solver.snapshot(), None
        try:
            # The ranks' concessions multiply, and blur the cost. So a smaller one is tried first.
            for factor in [_CONCESSION] if last else [math.sqrt(_CONCESSION), _CONCESSION]:
                weights = tuple(weight * factor ** (k > rank) for k, weight in enumerate(kept.weights))
                new = self._attempt("lower cost weight" if last else "lower later limits' weight", weights)
                if new.optimal and new.penalties[rank] <= kept.penalties[rank] * (1 - 1e-6):
                    better = new
                    break
        finally:
            if better is None:
                self.solver.restore(before)
        return better

    def _attempt(self, name: str, weights: tuple[float, ...]) -> _Solved:
        block, began = self.block, time.perf_counter()
        block.weights.write(weights)
        if block.system.levels:
            search = LevelSearch(block, self.solver, self.deadline, self._solves_left)
            status, attempts = search.run(), search.attempts
            self._solves_left -= search.solves
            self.cut_short |= search.cut_short
        else:
            status, attempts = self.solver.solve(self.deadline), self.solver.attempts
        iterations = sum([attempt.iterations for attempt in attempts])
        seconds = time.perf_counter() - began
        self.attempts.append(AttemptRecord(name, status, status == SUCCESS, iterations, seconds))
        if status == OUT_OF_TIME:
            raise OutOfTime("The solver did not finish within the time limit.")
        return _Solved(status == SUCCESS, weights, block.penalties(), status)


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

    def snapshot(self) -> Any:
        return self.values.array.copy()

    def restore(self, snapshot: Any) -> None:
        self.values.array = snapshot.copy()

    def objective(self) -> float:
        self.values.to_model()
        return float(pyo.value(next(self.model.component_data_objects(pyo.Objective, active=True))))

    def seems_convex(self) -> bool:
        """Nothing is known of it."""
        return False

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
