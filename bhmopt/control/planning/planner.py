"""One plan from one state: the solver's first guess, the scales that it works in, and the solves."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from operator import lt
from typing import Any

import numpy as np

from bhmopt.control.actuators import largest_moves
from bhmopt.control.features import Features, record_depth
from bhmopt.control.goals import Goals
from bhmopt.control.memory import Plan
from bhmopt.control.planning.block import TreeBlock
from bhmopt.control.planning.optimizer import Optimizer, OutOfTime
from bhmopt.control.planning.survey import Situation, Survey, survey
from bhmopt.control.planning.treatments import Fixed
from bhmopt.control.planning.tree import Tree
from bhmopt.dynamics.scales import input_box
from bhmopt.dynamics.system import System
from bhmopt.errors import SolveError

#: The default price of a move across an input's whole range, as a share of what it can do to the cost.
_MOVE_SHARE = 3e-3
# The scales are measured again at once if the cost or the state has moved this much.
_SURVEY_COST_RATIO, _SURVEY_JUMP = 4.0, 3.0
# That costs as much as hundreds of steps. So after this many, it is done only if a state has drifted by this
# share of its scale, or a parameter has changed.
_SURVEY_STEPS, _SURVEY_DRIFT = 100, 0.25
# A state that is in no cost or constraint, and far from its limits, may be integrated this much more loosely.
_LOOSEST = 100.0
_NO_RATE_LIMIT = 1e6  # times an input's scale, for a first move from an unknown input


class Planner:
    """`move_penalty` has an entry for each input, which is NaN where the default is wanted."""

    #: The scales in use, the root and the size of the cost when they were found, and the steps since.
    scales: Survey
    _surveyed_root: np.ndarray
    _surveyed_cost: float
    _survey_age: int

    def __init__(
        self, goals: Goals, tree: Tree, treatment: Fixed, solver: Any, move_penalty: np.ndarray
    ) -> None:
        system = goals.system
        self.goals, self.tree, self.treatment, self._solver = goals, tree, treatment, solver
        self.depth = record_depth(system, treatment.features)
        self._penalties = move_penalty / np.ptp(input_box(system, system.defaults), axis=0) ** 2
        #: Whether the user has had the Pyomo model, and so may have changed it.
        self.shared = False
        self._build(system)

    def plan(
        self,
        state: np.ndarray,
        schedule: np.ndarray,
        record: np.ndarray,
        last: Plan | None,
        free_move: bool,
        remaining: int | None,
    ) -> tuple[Plan, bool]:
        """The plan, and whether the predictor confirms its first step.

        `record` holds the steps before this one, and `last` is the plan of the step before, if it made one.
        """
        situation = Situation(self.goals, self.block.system, self.treatment, state, schedule, record[1:])
        with self._users_model() if self.shared else nullcontext():
            self.block.end_after(remaining)
            return self._plan(situation, record, last, free_move)

    def share(self) -> Any:
        """The Pyomo model, which from now on is kept up to date and searched for changes."""
        if not self.shared:
            self.block.values.to_model()
        self.shared = True
        return self.block.model

    @contextmanager
    def _users_model(self) -> Iterator[None]:
        """Take up what the user has changed in the model, and leave the results in it."""
        if self.shared:
            self.block.values.from_model()
            self.optimizer.solver.refresh()
        try:
            yield
        finally:
            self.block.values.to_model()

    def _plan(
        self, situation: Situation, record: np.ndarray, last: Plan | None, free_move: bool
    ) -> tuple[Plan, bool]:
        if last is not None:
            try:
                plan, settled = self._solve(self._continued(last, situation), situation, record, free_move)
            except OutOfTime:
                raise
            except SolveError:
                pass
            else:
                # An input with loose limits, or none, can outgrow the scale that it was given.
                if not self._leapt(plan.values[0] - last.values[0], self.block.system.input_columns):
                    return plan, settled
        return self._solve(self._started(situation), situation, record, free_move)

    def read(self, past: np.ndarray) -> Plan:
        """What the block holds."""
        values, probabilities = self.block.read(), self.block.probabilities.read()
        return Plan(
            values, probabilities, past, self.block.expected_cost(values, probabilities), self.block.steps
        )

    def resume(self, plan: Plan, scales: Survey) -> None:
        """Carry on from another planner's `plan` and `scales`."""
        schedule = plan.values[self.tree.paths()[0], self.block.system.input_columns.stop :]
        with self._users_model():
            self._adopt(scales, plan.values, plan.values[0], abs(plan.cost))
            self.block.end_after(plan.steps)
            self._set_stages(schedule, plan.past)
            self._start_from(plan.values)

    def _build(self, system: System) -> None:
        self.block = TreeBlock(system, self.tree, self.goals, self.treatment.uncertain, self.depth)
        self.treatment.build(self.block)
        self.optimizer = Optimizer(self.block, self._solver)

    def _set_stages(self, schedule: np.ndarray, past: np.ndarray) -> None:
        self.block.parameters.write(schedule)
        self.block.past.write(past)

    def _solve(
        self, guess: np.ndarray, situation: Situation, record: np.ndarray, free_move: bool
    ) -> tuple[Plan, bool]:
        block, system, past = self.block, self.block.system, situation.past
        previous = record[-1, system.input_columns]
        self._set_stages(situation.parameters, past)
        block.previous_inputs.write(previous)
        block.move_weights.write(self._move_weights * [[0], [1]] if free_move else self._move_weights)
        if system.rate_limits:
            first = free_move * _NO_RATE_LIMIT * self.scales.inputs
            block.largest_moves.write(largest_moves(self.goals, previous, situation.parameters, first))
        settled = self.treatment.solve(self.optimizer, guess, past, self.scales)
        return self.read(past), settled

    def _started(self, situation: Situation) -> np.ndarray:
        """A guess that owes nothing to earlier plans."""
        scales, trials = survey(situation, None)
        self._refine(np.vstack([situation.past, scales.best]), scales.states)
        guess = scales.best[self.tree.stage]
        cost = self.goals.expected_cost(guess, self.block.probabilities.read(), self.tree.decisions)
        self._adopt(scales, trials, guess[0], abs(cost))
        self._set_stages(situation.parameters, situation.past)
        self._start_from(guess)
        return guess

    def _start_from(self, guess: np.ndarray) -> None:
        self.block.scenarios.write(guess[:, self.block.uncertain])
        self.block.start_from(guess)
        self.optimizer.solver.restart()
        self.treatment.restart()

    def _refine(self, record: np.ndarray, scales: np.ndarray) -> None:
        """Give an ODE the elements that the first steps of `record` need."""
        system, goals, size = self.block.system, self.goals, len(scales)
        if not system.continuous:
            return
        windows = np.array([record[first : first + self.depth + 1] for first in (0, 1)])
        rows = Features.acting(system).latest(windows)
        formulas = [
            goals.stage_cost,
            goals.terminal_cost,
            *(s.formula for s in goals.sides if s.limit.name not in system.states),
        ]
        used = {name for formula in formulas for name in formula.arguments}
        watched = [not used.isdisjoint([name, *system.algebraic]) for name in system.states]
        limits = system.bounds(system.states, rows[0, system.input_columns.stop :])
        room = np.abs(rows[:, None, :size] - limits).min(axis=(0, 1)) / scales
        scales = scales * np.where(watched, 1.0, (_LOOSEST * room).clip(1, _LOOSEST))
        if not self.shared and (finer := system.refined(rows, scales)) is not system:
            attempts, deadline = self.optimizer.attempts, self.optimizer.deadline
            remaining = self.block.remaining
            self._build(finer)
            self.block.end_after(remaining)
            self.treatment.tracker.estimator.system = finer
            self.optimizer.attempts, self.optimizer.deadline = attempts, deadline
        if (error := self.block.system.step_error(rows, scales)) > 0.01:
            warnings.warn(
                f"Collocation errs by {error:.0%} of a state's range in a step. Raise System's elements=.",
                stacklevel=8,
            )

    def _continued(self, last: Plan, situation: Situation) -> np.ndarray:
        """The last plan, with its root moved one step on."""
        block, state, schedule = self.block, situation.state, situation.parameters
        size, first, scales = len(state), block.system.input_columns.stop, self.scales
        guess = self.optimizer.carried(last.values, schedule)
        miss = guess[0, :size] - state
        leapt = self._leapt(miss * (_SURVEY_JUMP / _SURVEY_DRIFT), slice(size)) and (
            self._leapt(miss, slice(size)) or self._came_back(state, schedule[0])
        )
        guess[0, :size] = state
        block.set_root(state)
        cost = abs(last.cost)
        if schedule.size:
            guess[:, first:] = schedule[self.tree.stage]
            cost = abs(self.goals.expected_cost(guess, last.probabilities, self.tree.decisions))
        ratio = (cost + scales.cost) / self._surveyed_cost
        self._survey_age += 1
        steady = 1 / _SURVEY_COST_RATIO < ratio < _SURVEY_COST_RATIO and not leapt
        if steady and self._survey_age >= _SURVEY_STEPS and not scales.steep:
            drift = np.abs(guess[0] - self._surveyed_root)
            if (drift[:size] < _SURVEY_DRIFT * scales.states).all() and not drift[first:].any():
                self._survey_age = 0
        if not steady or self._survey_age >= _SURVEY_STEPS:
            path = self.tree.paths()[last.probabilities[self.tree.decisions :].argmax()]
            self._adopt(*survey(situation, guess[path, block.system.input_columns]), guess[0], cost)
            if self.scales.cost > scales.cost / _SURVEY_COST_RATIO:
                self._survey_age = 0
        return guess

    def _leapt(self, change: np.ndarray, columns: slice) -> bool:
        """Whether a state or input in `columns` has changed by so much that its scale is in doubt."""
        return not all(map(lt, map(abs, change[columns].tolist()), self._leaps[columns]))

    def _came_back(self, state: np.ndarray, parameters: np.ndarray) -> bool:
        """Whether the scales were found ten times as far from zero, or beyond a limit, as `state` is.

        They are then about that distance themselves, so the way back does not look like a leap.
        """
        states = np.array([self._surveyed_root[: len(state)], state])
        limits = self.block.system.bounds(self.block.system.states, parameters)
        then, now = np.abs([states, states - states.clip(*limits)]).swapaxes(0, 1)
        return bool((then > np.maximum(10 * now, _SURVEY_DRIFT * self.scales.states)).any())

    def _adopt(self, scales: Survey, trials: np.ndarray, root: np.ndarray, cost: float) -> None:
        self.scales, self._surveyed_root, self._surveyed_cost = scales, root.copy(), cost + scales.cost
        self._leaps = (_SURVEY_JUMP * np.append(scales.states, scales.inputs)).tolist()
        # A steep cost is measured again near each better plan, until its scale stops falling.
        self._survey_age = _SURVEY_STEPS * scales.steep
        default = _MOVE_SHARE * scales.cost_by_input / scales.inputs**2
        self._move_weights = np.where(np.isnan(self._penalties), default, self._penalties)
        self.optimizer.rescale(scales)
        self.block.roots.rescale(trials)
