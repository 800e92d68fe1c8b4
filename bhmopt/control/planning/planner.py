"""One plan from one state: the solver's first guess, the scales that it works in, and the solves."""

import warnings
from contextlib import suppress
from typing import Any

import numpy as np

from bhmopt.control.memory import Plan
from bhmopt.control.planning.block import TreeBlock
from bhmopt.control.planning.optimizer import Optimizer
from bhmopt.control.planning.survey import Situation, Survey, input_box, survey
from bhmopt.control.planning.treatments import Fixed
from bhmopt.errors import SolveError

#: The default price of a move across an input's whole range, as a share of what it can do to the cost.
_MOVE_SHARE = 3e-3
# The scales are measured again after this many steps, or once the cost or the state has moved this much.
_SURVEY_STEPS, _SURVEY_COST_RATIO, _SURVEY_JUMP = 100, 4.0, 3.0


class Planner:
    #: The scales in use, the size of the cost when they were found, and the steps since.
    _scales: Survey
    _surveyed_cost: float
    _survey_age: int

    def __init__(self, block: TreeBlock, treatment: Fixed, solver: Any, move_penalty: float | None) -> None:
        self.block, self.treatment, self.move_penalty = block, treatment, move_penalty
        treatment.build(block)
        self.optimizer = Optimizer(block, solver)
        self._ranges = np.ptp(input_box(block.system, block.system.defaults), axis=0)

    def plan(
        self, state: np.ndarray, schedule: np.ndarray, record: np.ndarray, last: Plan | None, free_move: bool
    ) -> tuple[Plan, bool]:
        """The plan, and whether the predictor confirms its first step.

        `record` holds the steps before this one, and `last` is the plan of the step before, if it made one.
        """
        block, past = self.block, record[1:]
        block.parameters.write(schedule)
        block.previous_inputs.write(record[-1, block.system.input_columns])
        if last is not None:
            with suppress(SolveError):
                plan, settled = self._solve(self._continued(last, state, schedule, past), past, free_move)
                # An input with loose limits, or none, can outgrow the scale that it was given.
                moves = np.abs(plan.values[0] - last.values[0])[block.system.input_columns]
                if np.all(moves < _SURVEY_JUMP * self._scales.inputs):
                    return plan, settled
        return self._solve(self._started(state, schedule, past), past, free_move)

    def cost(self, values: np.ndarray) -> float:
        block = self.block
        return block.goals.expected_cost(values, block.probabilities.read(), block.tree.decisions)

    def _solve(self, guess: np.ndarray, past: np.ndarray, free_move: bool) -> tuple[Plan, bool]:
        block, scales = self.block, self._scales
        if self.move_penalty is None:
            weights = _MOVE_SHARE * scales.cost_by_input / scales.inputs**2
        else:
            weights = self.move_penalty / self._ranges**2
        block.move_weights.write(np.outer([not free_move, 1], weights))
        settled = self.treatment.solve(self.optimizer, guess, past, scales)
        return Plan(block.read(), block.probabilities.read(), past), settled

    def _started(self, state: np.ndarray, schedule: np.ndarray, past: np.ndarray) -> np.ndarray:
        """A guess that owes nothing to earlier plans."""
        scales = self._survey(state, schedule, past)
        guess = scales.best[self.block.tree.stage]
        self.block.start_from(guess)
        self.optimizer.solver.restart()
        self.treatment.restart()
        self._surveyed_cost = abs(self.cost(guess)) + scales.cost
        if (error := self.block.system.step_error(guess[0], scales.states)) > 0.01:
            warnings.warn(
                f"Collocation errs by {error:.0%} of a state's range in a step. Raise System's elements=.",
                stacklevel=5,
            )
        return guess

    def _continued(self, last: Plan, state: np.ndarray, schedule: np.ndarray, past: np.ndarray) -> np.ndarray:
        """The last plan with its root moved one step on. The other nodes change little from step to step."""
        block, size = self.block, len(state)
        guess = last.values.copy()
        guess[0] = guess[1]
        jump = np.abs(state - guess[0, :size]) / self._scales.states
        guess[0, :size], guess[:, block.system.input_columns.stop :] = state, schedule[block.tree.stage]
        block.set_root(state)
        cost = abs(self.cost(guess))
        ratio = (cost + self._scales.cost) / self._surveyed_cost
        self._survey_age += 1
        steady = 1 / _SURVEY_COST_RATIO < ratio < _SURVEY_COST_RATIO and jump.max() < _SURVEY_JUMP
        if not steady or self._survey_age >= _SURVEY_STEPS:
            self._surveyed_cost = cost + self._survey(state, schedule, past).cost
        return guess

    def _survey(self, state: np.ndarray, schedule: np.ndarray, past: np.ndarray) -> Survey:
        block = self.block
        self._scales = survey(Situation(block.goals, block.system, self.treatment, state, schedule, past))
        self._survey_age = 0
        self.optimizer.rescale(self._scales)
        return self._scales
