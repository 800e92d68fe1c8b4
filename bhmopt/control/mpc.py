"""The scenario-tree controller."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from bhmopt.control.block import TreeBlock
from bhmopt.control.checks import by_name, finite_vector, not_finite, real_number, vector, whole_number
from bhmopt.control.goals import Function, Goals
from bhmopt.control.optimizer import LIMIT_TOLERANCE, Optimizer
from bhmopt.control.options import choose_treatment
from bhmopt.control.risk import RiskCalibration
from bhmopt.control.step import Status, Step
from bhmopt.control.survey import Survey, holding_inputs, survey
from bhmopt.control.system import System
from bhmopt.control.treatments import FixedScenarios
from bhmopt.control.tree import Tree
from bhmopt.display import Report
from bhmopt.errors import DataError, ModelError, SolveError
from bhmopt.predictors.base import Predictor
from bhmopt.tables import listing, numeric_table

#: The default price of a move across an input's whole range, as a share of what it can do to the cost.
_MOVE_SHARE = 3e-3
# The scales are measured again after this many steps, or once the cost or the state has moved this much.
_SURVEY_STEPS, _SURVEY_COST_RATIO, _SURVEY_JUMP = 100, 4.0, 3.0


@dataclass
class _Memory:
    """All that `reset` forgets."""

    #: (stages, parameters), from the next step on.
    parameters: np.ndarray
    #: The latest steps (steps, names), oldest first, and whether the last of them was measured.
    record: np.ndarray | None = None
    measured: bool = False
    #: The last good plan (nodes, names), its nodes' probabilities, and how many steps ago it was made.
    plan: np.ndarray | None = None
    probabilities: np.ndarray = field(default_factory=lambda: np.zeros(0))
    age: int = 0
    #: The scales in use, the size of the cost when they were found, and the steps since.
    scales: Survey | None = None
    cost: float = 0.0
    surveyed: int = 0


class ScenarioTreeMPC(Report):
    """Model predictive control on a tree of scenarios for the `system`'s `mismatch`.

    Parameters
    ----------
    mismatch
        A predictor, `FixedScenarios`, or None for nominal MPC.
    horizon, robust_horizon
        The steps planned, and how many of them branch. Later steps stay on their last branch.
    stage_cost, terminal_cost
        Functions of states, parameters and (for `stage_cost`) inputs, by name. `stage_cost` is summed over
        stages 0 to horizon − 1.
    constraints, terminal_constraints
        Such functions that return an inequality, or a dict of them by name.
    move_penalty
        Adds this times Σ(Δu / input range)² to the cost. By default, a small weight that suits the cost.
    parameters
        Default values of parameters that only the costs and constraints use.
    fallback
        The inputs to apply after a failure. By default, the rest of the last good plan.
    solver
        Any Pyomo solver or its name. By default, Ipopt in process with warm starts.
    treatment
        "linearized" gives the solver the predictor's slopes along the plan, and iterates until they hold.
        "embedded" puts the predictor's algebra in every node. "frozen" is the paper's scheme, which holds
        the present mismatch over the horizon and so can break limits.
    branches, multiplier
        An odd number of branches (3) or "corners", and the outermost one's distance in standard deviations
        (3): a number, a dict by output, or a list with one for each pair of branches. One branch gives one
        scenario with tightened limits, and a multiplier of 0 the mean alone.
    risk
        Chooses the multipliers for this risk per step: a number, or the result of `calibrate_risk`.
    noise
        False leaves the predictor's noise out of the branches, as the paper does.
    mismatch_bounds
        For "frozen": the largest size, or (lower, upper), of each output.
    bias_gain, widen
        The share of each prediction error that is added to later predictions (0.1, or 0.02 with the filter),
        and whether errors that are too large widen the tree (True).
    sensor_noise
        Standard deviations by state. Turns on a filter, so that the branches need not span sensor noise.
    update_every
        Update the network from the controller's own measurements after every so many steps.
    """

    def __init__(
        self,
        system: System,
        mismatch: Predictor | FixedScenarios | None = None,
        *,
        horizon: int,
        robust_horizon: int = 1,
        stage_cost: Function = None,
        terminal_cost: Function = None,
        constraints: Function = None,
        terminal_constraints: Function = None,
        move_penalty: float | None = None,
        parameters: Mapping[str, float] | None = None,
        fallback: Mapping[str, float] | None = None,
        solver: Any = None,
        treatment: str = "linearized",
        branches: int | str | None = None,
        multiplier: float | Sequence[float] | Mapping[str, float] | None = None,
        risk: float | RiskCalibration | None = None,
        noise: bool | None = None,
        mismatch_bounds: Mapping[str, Any] | None = None,
        bias_gain: float | None = None,
        widen: bool | None = None,
        sensor_noise: Mapping[str, float] | None = None,
        update_every: int | None = None,
    ) -> None:
        if not isinstance(system, System):
            raise ModelError(f"system must be a bo.System, not {type(system).__name__}.")
        self.system = system = system.with_parameters(parameters)
        horizon = whole_number(horizon, "horizon", least=1)
        if whole_number(robust_horizon, "robust_horizon", least=0) > horizon:
            raise ModelError(f"robust_horizon ({robust_horizon}) cannot exceed horizon ({horizon}).")
        options = {
            "branches": branches,
            "multiplier": multiplier,
            "risk": risk,
            "noise": noise,
            "mismatch_bounds": mismatch_bounds,
            "bias_gain": bias_gain,
            "widen": widen,
            "sensor_noise": sensor_noise,
            "update_every": update_every,
        }
        self._treatment, self.risk = choose_treatment(system, mismatch, treatment, options)
        self.tree = Tree.grow(len(self._treatment.probabilities), horizon, robust_horizon)
        self._move_penalty = (
            None if move_penalty is None else real_number(move_penalty, "move_penalty", least=0)
        )
        self._fallback = None if fallback is None else self._checked_fallback(fallback)
        self._goals = Goals.trace(
            system, horizon, stage_cost, terminal_cost, constraints, terminal_constraints
        )
        self._block = TreeBlock(system, self.tree, self._goals)
        self._treatment.build(self._block)
        self._optimizer = Optimizer(self._block, solver)
        self._states, self._inputs = slice(len(system.states)), system.input_columns
        self.reset()

    @property
    def model(self) -> Any:
        """The Pyomo model, with `state[node, name]` and `input[node, name]`. It holds the last solution."""
        return self._block.model

    @property
    def plan(self) -> pd.DataFrame:
        """The last good plan: a row a node, with its parent, stage, probability, states and inputs."""
        if (plan := self._memory.plan) is None:
            raise ModelError("There is no plan yet. Call step first.")
        values = plan[:, : self._inputs.stop].copy()
        values[self.tree.decisions :, self._inputs] = np.nan
        shape = {
            "parent": self.tree.parent,
            "stage": self.tree.stage,
            "probability": self._memory.probabilities,
        }
        return pd.DataFrame(shape | dict(zip(self.system.names, values.T, strict=False))).rename_axis("node")

    def excess(self, log: Any) -> pd.DataFrame:
        """How far each row of `log` is beyond each state limit and path constraint; zero if it is within.

        `log` has a column for each state, input and parameter, as the result of `simulate` has.
        """
        table = numeric_table(log, "log", columns=self.system.names, allow_missing=True)
        excess = {}
        for limit, scale in zip(self._goals.limits, self._block.limit_scales.read(), strict=True):
            if not limit.terminal:
                worst = np.max(
                    [self._goals.evaluate(side, table.to_numpy()) for side in limit.sides.values()], axis=0
                )
                excess[limit.name] = np.where(worst <= LIMIT_TOLERANCE * scale, 0.0, worst)
        return pd.DataFrame(excess, index=table.index)

    def reset(self, *, history: Any = None) -> None:
        """Forget the plan, the estimates and changed parameters, ready for a new run.

        `history` is a log of the latest states and inputs, for a mismatch with lags or for the first move's
        penalty. Without it, the first move is free and the plant is taken to have been at rest.
        """
        defaults = np.array(list(self.system.parameters.values()))
        memory = _Memory(np.tile(defaults, (self.tree.horizon + 1, 1)))
        if history is not None:
            logged = numeric_table(
                history, "history", columns=self.system.names[: self._inputs.stop]
            ).to_numpy()
            rows = np.arange(len(logged) - self._treatment.features.depth - 1, len(logged)).clip(0)
            memory.record = np.hstack([logged[rows], np.tile(defaults, (len(rows), 1))])
        self._memory = memory
        if self._treatment.tracker:
            self._treatment.tracker.reset()

    def step(
        self,
        state: Mapping[str, float],
        *,
        parameters: Mapping[str, Any] | None = None,
        applied: Mapping[str, float] | None = None,
    ) -> Step:
        """Plan from the measured `state`, and return the inputs to apply until the next step.

        `parameters` gives one value, or one a stage, for any parameter; they stay in force until changed.
        `applied` gives the inputs that really acted since the last step, if not those that it returned.
        A failure returns the fallback with `ok=False`, and raises only if there is nothing to fall back on.
        """
        memory, system = self._memory, self.system
        measured = vector(state, list(system.states), "The state")
        schedule = memory.parameters if parameters is None else self._schedule(parameters)
        acted = None if applied is None else finite_vector(applied, list(system.inputs), "applied")
        gaps = not_finite(measured, list(system.states)) + not_finite(schedule, list(system.parameters))
        if acted is not None and memory.record is not None:
            memory.record[-1, self._inputs] = acted
        elif acted is not None and not gaps:
            memory.record = self._at_rest(measured, acted, schedule)
        self._optimizer.solves = 0
        if gaps:
            known = np.where(np.isfinite(schedule), schedule, memory.parameters)
            return self._fall_back(
                "bad measurement", f"{listing(gaps)} has no finite value.", measured, known
            )
        try:
            # A wild reading may overflow on its way to a failed solve, which is then reported.
            with np.errstate(all="ignore"):
                return self._optimize(self._estimate(measured), schedule)
        except (SolveError, DataError, np.linalg.LinAlgError) as error:
            return self._fall_back("solve failed", str(error), measured, schedule)

    def _estimate(self, measured: np.ndarray) -> np.ndarray:
        tracker, memory = self._treatment.tracker, self._memory
        if tracker and memory.measured and memory.record is not None:
            return tracker.observe(memory.record, measured)
        if tracker:
            tracker.lose_track()
        return measured

    def _optimize(self, state: np.ndarray, schedule: np.ndarray) -> Step:
        memory, block = self._memory, self._block
        known = memory.record is not None
        past = self._past(state, schedule)
        block.parameters.write(schedule)
        block.previous_inputs.write(past[-1, self._inputs])
        settled = None
        if memory.plan is not None and memory.age == 1:
            try:
                settled = self._solve(self._continued(state, schedule, past[1:]), past[1:], known)
            except SolveError:
                settled = None
        if settled is None:
            settled = self._solve(self._started(state, schedule, past[1:]), past[1:], known)

        memory.plan, memory.probabilities, memory.age = block.read(), block.probabilities.read(), 0
        inputs = self._advance(past, state, memory.plan[0, self._inputs], schedule)
        violations = self._optimizer.violations()
        status: Status = "limit violated" if violations else "optimal" if settled else "unsettled"
        message = f"No plan holds every limit: {'; '.join(map(str, violations))}." if violations else ""
        return self._step(
            inputs, status, schedule, message=message, violations=violations, cost=self._cost(memory.plan)
        )

    def _solve(self, guess: np.ndarray, past: np.ndarray, previous_known: bool) -> bool:
        scales: Any = self._memory.scales
        weights = _MOVE_SHARE * scales.cost_by_input if self._move_penalty is None else self._move_penalty
        self._block.move_weights.write(np.outer([previous_known, 1], weights / scales.inputs**2))
        return self._treatment.solve(self._optimizer, guess, past, scales)

    def _started(self, state: np.ndarray, schedule: np.ndarray, past: np.ndarray) -> np.ndarray:
        """A guess that owes nothing to earlier plans."""
        scales = self._survey(state, schedule, past)
        guess = scales.best[self.tree.stage]
        self._block.start_from(guess)
        self._optimizer.solver.restart()
        self._treatment.restart()
        self._memory.cost = abs(self._cost(guess)) + scales.cost
        if (error := self.system.step_error(guess[0], scales.states)) > 0.01:
            warnings.warn(
                f"Collocation errs by {error:.0%} of a state's range in a step. Raise System's elements=.",
                stacklevel=4,
            )
        return guess

    def _continued(self, state: np.ndarray, schedule: np.ndarray, past: np.ndarray) -> np.ndarray:
        """The last plan with its root moved one step on. The other nodes change little from step to step."""
        memory: Any = self._memory
        guess = memory.plan.copy()
        guess[0] = guess[1]
        jump = np.abs(state - guess[0, self._states]) / memory.scales.states
        guess[0, self._states], guess[:, self._inputs.stop :] = state, schedule[self.tree.stage]
        self._block.set_root(state)
        cost = abs(self._cost(guess))
        ratio = (cost + memory.scales.cost) / memory.cost
        memory.surveyed += 1
        steady = 1 / _SURVEY_COST_RATIO < ratio < _SURVEY_COST_RATIO and jump.max() < _SURVEY_JUMP
        if not steady or memory.surveyed >= _SURVEY_STEPS:
            memory.cost = cost + self._survey(state, schedule, past).cost
        return guess

    def _survey(self, state: np.ndarray, schedule: np.ndarray, past: np.ndarray) -> Survey:
        scales = survey(self._goals, self.system, self._treatment, state, schedule, past)
        self._memory.scales, self._memory.surveyed = scales, 0
        self._optimizer.rescale(scales)
        return scales

    def _cost(self, values: np.ndarray) -> float:
        return self._goals.expected_cost(values, self._block.probabilities.read(), self.tree.decisions)

    def _past(self, state: np.ndarray, schedule: np.ndarray) -> np.ndarray:
        if (record := self._memory.record) is not None:
            return record
        inputs = holding_inputs(self.system, self._treatment, state, schedule[0])
        return self._at_rest(state, inputs, schedule)

    def _at_rest(self, state: np.ndarray, inputs: np.ndarray, schedule: np.ndarray) -> np.ndarray:
        return np.tile(np.concatenate([state, inputs, schedule[0]]), (self._treatment.features.depth + 1, 1))

    def _advance(
        self, past: np.ndarray | None, state: np.ndarray, inputs: np.ndarray, schedule: np.ndarray
    ) -> np.ndarray:
        """Record this step, and return its inputs within their limits."""
        memory = self._memory
        inputs = inputs.clip(*self.system.bounds(self.system.inputs, schedule[0]))
        memory.measured = bool(np.isfinite(state).all())
        if past is not None:
            state = np.where(np.isfinite(state), state, past[-1, self._states])
            memory.record = np.vstack([past[1:], np.concatenate([state, inputs, schedule[0]])])
        memory.parameters = np.vstack([schedule[1:], schedule[-1:]])
        memory.age += 1
        return inputs

    def _fall_back(self, status: Status, message: str, state: np.ndarray, schedule: np.ndarray) -> Step:
        memory = self._memory
        if self._fallback is not None:
            inputs = self._fallback
        elif memory.plan is not None:
            path = self.tree.likeliest_path(memory.probabilities)
            inputs = memory.plan[path[min(memory.age, len(path) - 1)], self._inputs]
        else:
            raise SolveError(
                f"{message} There is no earlier plan to fall back on: give the controller fallback=."
            )
        return self._step(
            self._advance(memory.record, state, inputs, schedule), status, schedule, message=message
        )

    def _step(self, inputs: np.ndarray, status: Status, schedule: np.ndarray, **details: Any) -> Step:
        if (tracker := self._treatment.tracker) and (record := self._memory.record) is not None:
            distance = tracker.distance(tracker.features.latest(record))
            details |= {
                "coverage": tracker.coverage,
                "widening": float(tracker.widening.max()),
                "distance": distance,
            }
        named = dict(zip(self.system.inputs, inputs.tolist(), strict=True))
        parameters = dict(zip(self.system.parameters, schedule[0].tolist(), strict=True))
        return Step(named, status, parameters, solves=self._optimizer.solves, **details)

    def _schedule(self, parameters: Mapping[str, Any]) -> np.ndarray:
        schedule, names, horizon = (
            self._memory.parameters.copy(),
            list(self.system.parameters),
            self.tree.horizon,
        )
        for name, given in by_name(parameters, "parameters", names).items():
            try:
                values = np.array(given, dtype=float, ndmin=1)
            except (TypeError, ValueError):
                raise DataError(f"The parameter {name!r} is {given!r}, which is not numbers.") from None
            if values.shape not in ((1,), (horizon,), (horizon + 1,)):
                raise DataError(
                    f"{name!r} has {values.size} values. Give one, or one for each stage from "
                    f"0 to {horizon} (the last may be left out)."
                )
            schedule[:, names.index(name)] = values[np.arange(horizon + 1).clip(max=len(values) - 1)]
        return schedule

    def _checked_fallback(self, fallback: Mapping[str, float]) -> np.ndarray:
        system = self.system
        inputs = finite_vector(by_name(fallback, "fallback", system.inputs), list(system.inputs), "fallback")
        lower, upper = system.bounds(system.inputs, np.array(list(system.parameters.values())))
        if outside := [
            name for name, bad in zip(system.inputs, (inputs < lower) | (inputs > upper), strict=True) if bad
        ]:
            raise ModelError(f"The fallback value of {listing(outside)} is outside its limits.")
        return inputs

    def _report(self) -> list[str | pd.DataFrame]:
        tree = self.tree
        line = (
            f"ScenarioTreeMPC ({type(self._treatment).__name__.lower()}): horizon {tree.horizon}, "
            f"robust horizon {tree.robust_horizon}, {len(tree) - tree.decisions} scenarios, {len(tree)} nodes"
        )
        return [line, *(self.risk._report() if self.risk else [])]
