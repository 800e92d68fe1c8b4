"""The scenario-tree controller."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from bhmopt.checks import by_name, not_finite, real_number, vector, whole_number
from bhmopt.control.fallback import blind_inputs, checked_fallback, predicted_state
from bhmopt.control.goals import Function, Goals
from bhmopt.control.memory import Memory
from bhmopt.control.options import TREATMENT_OPTIONS, choose_treatment
from bhmopt.control.planning.block import TreeBlock
from bhmopt.control.planning.optimizer import LIMIT_TOLERANCE
from bhmopt.control.planning.planner import Planner
from bhmopt.control.planning.survey import FAILURES, holding_inputs
from bhmopt.control.planning.treatments import FixedScenarios
from bhmopt.control.planning.tree import Tree
from bhmopt.control.risk import RiskCalibration
from bhmopt.control.step import Status, Step
from bhmopt.display import Report
from bhmopt.dynamics.system import System
from bhmopt.errors import DataError, ModelError, SolveError
from bhmopt.predictors.base import Predictor
from bhmopt.solver.attempts import AttemptLog
from bhmopt.tables import listing, numeric_table


class ScenarioTreeMPC(Report):
    """Model predictive control on a tree of scenarios for the `system`'s `mismatch`.

    Args:
        mismatch: A predictor, `FixedScenarios`, or None for nominal MPC.
        horizon, robust_horizon: The steps planned, and how many of them branch. Later steps stay on their
            last branch.
        stage_cost, terminal_cost: Functions of states, parameters and (for `stage_cost`) inputs, by name.
            `stage_cost` is summed over stages 0 to horizon − 1.
        constraints, terminal_constraints: Such functions that return an inequality, or a dict of them.
        move_penalty: Adds this times Σ(Δu / input range)² to the cost. By default, a small weight that suits
            the cost.
        parameters: Default values of parameters that only the costs and constraints use.
        fallback: The inputs to apply after a failure. By default, the rest of the last good plan.
        solver: Any Pyomo solver or its name. By default, Ipopt in process with warm starts.
        treatment: `"linearized"` gives the solver the predictor's slopes along the plan, and iterates until
            they hold. `"embedded"` puts the predictor's algebra in every node. `"frozen"` is the paper's
            scheme, which holds the present mismatch over the horizon and so can break limits.
        branches: An odd number (3), or `"corners"`. One branch gives one scenario with tightened limits.
        multiplier: The outermost branch's distance in standard deviations (3): a number, a dict by output,
            or a list with one for each pair of branches. 0 gives the mean alone.
        risk: Chooses the multipliers for this risk per step: a number, or the result of `calibrate_risk`.
        noise: False leaves the predictor's noise out of the branches, as the paper does.
        mismatch_bounds: For `"frozen"`, the largest size, or (lower, upper), of each output.
        bias_gain: The share of each prediction error that is added to later predictions (0.1, or 0.02 with
            the filter).
        widen: Whether errors that are too large widen the tree (True).
        sensor_noise: Standard deviations by state. Turns on a filter, so that the branches need not span
            sensor noise.
        update_every: Update the network from the controller's own measurements after every so many steps.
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
        options = {name: value for name, value in locals().items() if name in TREATMENT_OPTIONS}
        self._treatment, self.risk = choose_treatment(system, mismatch, treatment, options)
        self.tree = Tree.grow(len(self._treatment.probabilities), horizon, robust_horizon)
        if move_penalty is not None:
            move_penalty = real_number(move_penalty, "move_penalty", least=0)
        self._fallback = None if fallback is None else checked_fallback(system, fallback)
        goals = Goals.trace(system, horizon, stage_cost, terminal_cost, constraints, terminal_constraints)
        self._block = TreeBlock(system, self.tree, goals)
        self._planner = Planner(self._block, self._treatment, solver, move_penalty)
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
        inputs = self.system.input_columns
        values = plan.values[:, : inputs.stop].copy()
        values[self.tree.decisions :, inputs] = np.nan
        shape = {"parent": self.tree.parent, "stage": self.tree.stage, "probability": plan.probabilities}
        return pd.DataFrame(shape | dict(zip(self.system.names, values.T, strict=False))).rename_axis("node")

    def excess(self, log: Any) -> pd.DataFrame:
        """How far each row of `log` is beyond each state limit and path constraint; zero if it is within.

        `log` has a column for each state, input and parameter, as the result of `simulate` has. A limit
        on a missing value gets NaN.
        """
        table = numeric_table(log, "log", columns=self.system.names, allow_missing=True)
        goals, excess = self._block.goals, {}
        for limit, scale in zip(goals.limits, self._block.limit_scales.read(), strict=True):
            if not limit.terminal:
                worst = np.max([goals.evaluate(side, table.to_numpy()) for side in limit.sides.values()], 0)
                excess[limit.name] = np.where(worst <= LIMIT_TOLERANCE * scale, 0.0, worst)
        return pd.DataFrame(excess, index=table.index)

    def reset(self, *, history: Any = None) -> None:
        """Forget the plan, the estimates and changed parameters, ready for a new run.

        `history` is a log of the latest states, inputs and any parameters, for a mismatch with lags or for
        the first move's penalty. Without it, that move is free and the plant is taken to have been at rest.
        """
        self._memory = Memory.start(self.system, self.tree.horizon, self._treatment.features.depth, history)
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
        schedule = memory.schedule(parameters)
        acted = None if applied is None else vector(applied, list(system.inputs), "applied")
        measured, fault = self._read(by_name(state, "The state"))
        gaps = not_finite(measured, list(system.states)) + not_finite(schedule, list(system.parameters))
        if acted is not None:
            gaps += not_finite(acted, list(system.inputs))
            unrecorded = memory.record is None and not gaps
            memory = memory.at_rest(measured, acted, schedule) if unrecorded else memory.corrected(acted)
        self._planner.optimizer.attempts = AttemptLog()
        # A wild reading may overflow on its way to a failed solve, which is then reported.
        with np.errstate(all="ignore"):
            if gaps:
                known = np.where(np.isfinite(schedule), schedule, memory.parameters)
                message = fault or f"{listing(gaps)} has no finite value."
                return self._fall_back(memory, measured, known, "bad measurement", message)
            try:
                return self._optimize(memory, self._estimate(memory, measured), schedule)
            except FAILURES as error:
                return self._fall_back(memory, measured, schedule, "solve failed", str(error))

    def _read(self, state: dict[str, Any]) -> tuple[np.ndarray, str]:
        """The measured states; or NaN and the reason, if one is absent or is no number."""
        try:
            return vector(state, list(self.system.states), "The state"), ""
        except DataError as error:
            if self._fallback is None and self._memory.plan is None:
                raise
            return np.full(len(self.system.states), np.nan), str(error)

    def _estimate(self, memory: Memory, measured: np.ndarray) -> np.ndarray:
        tracker = self._treatment.tracker
        if tracker and memory.measured and memory.record is not None:
            return tracker.observe(memory.record, measured)
        if tracker:
            tracker.lose_track()
        return measured

    def _optimize(self, memory: Memory, state: np.ndarray, schedule: np.ndarray) -> Step:
        if free_move := memory.record is None:
            held = holding_inputs(self.system, self._treatment, state, schedule[0])
            memory = memory.at_rest(state, held, schedule)
        record: Any = memory.record
        last = memory.plan if memory.age == 1 else None
        plan, settled = self._planner.plan(state, schedule, record, last, free_move)
        violations = self._planner.optimizer.violations()
        return self._finish(
            replace(memory, plan=plan, age=0),
            state,
            plan.values[0, self.system.input_columns],
            schedule,
            status="limit violated" if violations else "optimal" if settled else "unsettled",
            message=f"No plan holds every limit: {'; '.join(map(str, violations))}." if violations else "",
            violations=violations,
            cost=self._planner.cost(plan.values),
        )

    def _fall_back(
        self, memory: Memory, state: np.ndarray, schedule: np.ndarray, status: Status, message: str
    ) -> Step:
        if self._fallback is not None:
            inputs = self._fallback
        elif memory.plan is not None:
            planned = blind_inputs(self._block, self._treatment, memory.plan)
            inputs = planned[min(memory.age, len(planned) - 1)]
        else:
            raise SolveError(
                f"{message} There is no earlier plan to fall back on: give the controller fallback=."
            )
        return self._finish(memory, state, inputs, schedule, status=status, message=message)

    def _finish(
        self, memory: Memory, state: np.ndarray, inputs: np.ndarray, schedule: np.ndarray, **details: Any
    ) -> Step:
        """Remember this step, and report it with its inputs within their limits."""
        system, measured = self.system, bool(np.isfinite(state).all())
        inputs = inputs.clip(*system.bounds(system.inputs, schedule[0]))
        if not measured and memory.record is not None:
            state = np.where(
                np.isfinite(state), state, predicted_state(system, self._treatment, memory.record)
            )
        self._memory = memory = memory.after(state, inputs, schedule, measured=measured)
        if (tracker := self._treatment.tracker) and memory.record is not None:
            details |= {
                "coverage": tracker.coverage,
                "widening": float(tracker.widening.max()),
                "distance": tracker.distance(tracker.features.latest(memory.record)),
            }
        return Step(
            inputs=dict(zip(system.inputs, inputs.tolist(), strict=True)),
            parameters=dict(zip(system.parameters, schedule[0].tolist(), strict=True)),
            attempts=self._planner.optimizer.attempts,
            **details,
        )

    def _report(self) -> list[str | pd.DataFrame]:
        tree = self.tree
        line = (
            f"ScenarioTreeMPC ({type(self._treatment).__name__.lower()}): horizon {tree.horizon}, "
            f"robust horizon {tree.robust_horizon}, {len(tree) - tree.decisions} scenarios, {len(tree)} nodes"
        )
        return [line, *(self.risk._report() if self.risk else [])]
