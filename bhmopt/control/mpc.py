"""The scenario-tree controller."""

import math
import os
import time
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from bhmopt.checks import real_number, whole_number
from bhmopt.control.actuators import checked_fallback
from bhmopt.control.goals import Function, Goals
from bhmopt.control.loop import ControlLoop
from bhmopt.control.options import Options, choose_treatment, move_penalties, with_scenario_means
from bhmopt.control.planning.block import LIMIT_TOLERANCE
from bhmopt.control.planning.planner import Planner
from bhmopt.control.planning.tree import Tree
from bhmopt.control.relearning import Relearner
from bhmopt.control.risk import RiskCalibration
from bhmopt.control.scenarios import FixedScenarios
from bhmopt.control.step import Step
from bhmopt.data.tables import numeric_table
from bhmopt.display import Report
from bhmopt.dynamics.system import System
from bhmopt.errors import ModelError, listing
from bhmopt.identification.system import HybridSystem
from bhmopt.predictors.base import Predictor


class ScenarioTreeMPC(Report):
    """Model predictive control on a tree of scenarios for the `system`'s `mismatch`.

    Args:
        system: A `System`, or a `HybridSystem`, which brings its own scenarios and noise.
        mismatch: A predictor, `FixedScenarios`, or None.
        horizon: The number of steps that are planned.
        robust_horizon: How many of them branch. Later steps stay on their last branch.
        stage_cost: A function of states, inputs and parameters, by name. It is summed over stages 0 to
            horizon − 1.
        terminal_cost: A function of the states and parameters at the end of the horizon.
        constraints: A function like `stage_cost` that returns an inequality, or a dict of them.
        terminal_constraints: The same, for the end of the horizon.
        priorities: A whole number for any limit, by the name of its constraint or state. When limits
            conflict, the higher number gives way first. A limit with none comes between 1 and 2.
        move_penalty: Adds this times Σ(Δu / input range)² to the cost: a number, or a dict by input. By
            default, a small weight that suits the cost, and none on a stepped input.
        parameters: Default values of parameters that only the costs and constraints use.
        fallback: The inputs to apply after a failure. By default, the rest of the last good plan.
        time_limit: The seconds after which a step returns the best safe inputs that it has found.
        solver: Any Pyomo solver or its name. By default, Ipopt in process with warm starts.
        treatment: `"linearized"` gives the solver the predictor's slopes along the plan, and iterates until
            they hold. `"embedded"` puts the predictor's algebra in every node. `"frozen"` is the paper's
            scheme, which holds the present mismatch over the horizon and so can break limits.
        branches: An odd number (3 with a predictor, else 1), or `"corners"`. One gives tightened limits.
        multiplier: The outermost branch's distance in standard deviations (3): a number, a dict by output,
            or a list with one for each pair of branches. 0 gives the mean alone.
        risk: Chooses the multipliers for this risk per step: a number, or the result of `calibrate_risk`.
            For a learned system, it is the chance that a reading passes a limit at which the plant dwells.
        noise: False leaves the predictor's noise out of the branches, as the paper does.
        mismatch_bounds: For `"frozen"`, the largest size, or (lower, upper), of each output.
        estimator: `"ekf"`, an extended Kalman filter, or `"mhe"`, a moving horizon that respects the limits.
        sensor_noise: Standard deviations by measurement. By default they are those that were learned; with
            nothing learned, readings are exact.
        process_noise: Standard deviations, by state, of what each step adds unforeseen.
        bias_gain: The share of each prediction error that is added to later predictions (0.1).
        offset_free: Whether there is such a bias. By default there is with a predictor, and with stated noise
            once the errors show a lasting disturbance.
        widen: Whether errors that are too large widen the tree (True).
        update_every: Update the predictor or the learned system from the run, after every so many steps.
    """

    def __init__(
        self,
        system: System | HybridSystem,
        mismatch: Predictor | FixedScenarios | None = None,
        *,
        horizon: int,
        robust_horizon: int = 1,
        stage_cost: Function = None,
        terminal_cost: Function = None,
        constraints: Function = None,
        terminal_constraints: Function = None,
        priorities: Mapping[str, int] | None = None,
        move_penalty: float | Mapping[str, float] | None = None,
        parameters: Mapping[str, float] | None = None,
        fallback: Mapping[str, float] | None = None,
        time_limit: float | None = None,
        solver: Any = None,
        treatment: str = "linearized",
        branches: int | str | None = None,
        multiplier: float | Sequence[float] | Mapping[str, float] | None = None,
        risk: float | RiskCalibration | None = None,
        noise: bool | None = None,
        mismatch_bounds: Mapping[str, Any] | None = None,
        bias_gain: float | None = None,
        offset_free: bool | None = None,
        widen: bool | None = None,
        estimator: str | None = None,
        sensor_noise: Mapping[str, float] | None = None,
        process_noise: Mapping[str, float] | None = None,
        update_every: int | None = None,
    ) -> None:
        options = Options.of(
            branches=branches,
            multiplier=multiplier,
            risk=risk,
            noise=noise,
            mismatch_bounds=mismatch_bounds,
            bias_gain=bias_gain,
            offset_free=offset_free,
            widen=widen,
            estimator=estimator,
            sensor_noise=sensor_noise,
            process_noise=process_noise,
            update_every=update_every,
        )
        plain = system.system if isinstance(system, HybridSystem) else system
        if not isinstance(plain, System):
            raise ModelError(f"system must be a bo.System or a bo.HybridSystem, not {type(system).__name__}.")
        if not plain.inputs:
            raise ModelError("The system has no input, so there is nothing to control. Give it inputs=.")
        horizon = whole_number(horizon, "horizon", least=1)
        if whole_number(robust_horizon, "robust_horizon", least=0) > horizon:
            raise ModelError(f"robust_horizon ({robust_horizon}) cannot exceed horizon ({horizon}).")
        _refuse_late_inputs(plain.with_parameters(parameters), horizon - (terminal_cost is None), horizon)
        at_end = [name for name, about in plain.left_out.items() if about == "end"]
        if at_end and terminal_constraints is None:
            warnings.warn(
                f"The controller does not hold {listing(at_end)}, at the last time of the Pyomo model, since "
                "its own horizon moves on. Give it terminal_constraints=, or remove them in build.",
                stacklevel=2,
            )
        if time_limit is not None and solver is not None:
            raise ModelError(
                "time_limit needs the default solver, which can be stopped with its plan so far."
            )
        if time_limit is not None and not real_number(time_limit, "time_limit", least=0):
            raise ModelError("time_limit must be positive.")

        def goals_of(plant: System) -> Goals:
            return Goals.trace(
                plant, horizon, stage_cost, terminal_cost, constraints, terminal_constraints, priorities
            )

        def build(model: System | HybridSystem) -> ControlLoop:
            if isinstance(model, HybridSystem):
                limits = goals_of(model.system.with_parameters(parameters)).formulas
                plant, noise = model._for_limits(name for limit in limits for name in limit.arguments)
            else:
                plant, noise = model, None
            plant = with_scenario_means(plant.with_parameters(parameters), mismatch)
            chosen, self.risk = choose_treatment(plant, noise, mismatch, treatment, options)
            self.tree = Tree.grow(len(chosen.probabilities), horizon, robust_horizon)
            goals = goals_of(plant)
            safe = None if fallback is None else checked_fallback(plant, fallback)
            planner = Planner(goals, self.tree, chosen, solver, move_penalties(plant, move_penalty))
            return ControlLoop(
                planner, safe, time_limit or math.inf, plans_unread=bool(noise or process_noise)
            )

        self._runner: ControlLoop | Relearner
        if update_every is None or not isinstance(system, HybridSystem):
            self._runner = build(system)
        elif time_limit is None:
            self._runner = Relearner(system, whole_number(update_every, "update_every", least=1), build)
        else:
            raise ModelError(
                "update_every fits a learned system within a step, which time_limit cannot stop."
            )

    @property
    def system(self) -> System:
        """The model that the plans are made with."""
        return self._loop.system

    @property
    def _loop(self) -> ControlLoop:
        return self._runner.loop if isinstance(self._runner, Relearner) else self._runner

    @property
    def _planner(self) -> Planner:
        return self._loop.planner

    @property
    def model(self) -> Any:
        """The Pyomo model, with `state[node, name]` and `input[node, name]`. It holds the last solution."""
        if isinstance(self._runner, Relearner):
            raise ModelError(
                "update_every replaces a learned system's Pyomo model, so changes would be lost."
            )
        return self._planner.share()

    @property
    def plan(self) -> pd.DataFrame:
        """The last good plan: a row a node, with its parent, stage, probability, states and inputs, and the
        parameters that a table of scenarios gives."""
        if (plan := self._loop.memory.plan) is None:
            raise ModelError("There is no plan yet. Call step first.")
        inputs, listed = self.system.input_columns, self._planner.treatment.table.shape[1]
        values, steps = plan.values.copy(), plan.steps or self.tree.horizon
        values[self.tree.stage >= steps, inputs] = np.nan
        columns = [*range(inputs.stop), *self._planner.block.uncertain[:listed]]
        shape = {"parent": self.tree.parent, "stage": self.tree.stage, "probability": plan.probabilities}
        table = pd.DataFrame(shape | {self.system.names[k]: values[:, k] for k in columns})
        return table[: np.sum(self.tree.stage <= steps)].rename_axis("node")

    def excess(self, log: Any) -> pd.DataFrame:
        """How far each row of `log` is beyond each state limit and path constraint; zero if it is within.

        `log` has a column for each state and input, as the result of `simulate` has. A parameter that it
        lacks has its default. A limit on a missing value gets NaN.
        """
        system, goals = self.system, self._planner.goals
        columns = [*system.states, *system.inputs, *system.logged_parameters(log)]
        table = numeric_table(log, "log", columns=columns, allow_missing=True)
        sides, excess = goals.excesses(system.values(table)), {}
        for limit, scale in zip(goals.limits, self._planner.block.limit_scales.read(), strict=True):
            if not limit.terminal:
                worst = sides[:, [side.limit is limit for side in goals.sides]].max(axis=1)
                excess[limit.name] = np.where(worst <= LIMIT_TOLERANCE * scale, 0.0, worst)
        return pd.DataFrame(excess, index=table.index)

    def reset(self, *, history: Any = None, state: Mapping[str, float] | None = None) -> None:
        """Forget the plan, the estimates and changed parameters, ready for a new run.

        `history` is a log of the latest measurements, inputs and any parameters, which the estimator goes
        through as if it had been running. Without it, the first move is free and the plant is taken to have
        been at rest. `state` gives any states that are known at the start of the run, or of `history`.
        """
        self._runner.reset(history, state)

    def step(
        self,
        state: Mapping[str, float],
        *,
        parameters: Mapping[str, Any] | None = None,
        applied: Mapping[str, float] | None = None,
        remaining: int | None = None,
    ) -> Step:
        """Plan from the measurements in `state`, and return the inputs to apply until the next step.

        NaN means that a measurement was not sampled. `parameters` gives one value, or one a stage, for any
        parameter; they stay in force until changed. So does a parameter that `state` names. `applied` gives
        the inputs that were really sent in the last step, if not those that it returned. `remaining` is the
        number of steps until a batch ends, when the terminal cost and constraints apply. A failure returns
        the fallback with `ok=False`, and raises only if there is nothing to fall back on.
        """
        began = time.perf_counter()
        if remaining is not None:
            remaining = whole_number(remaining, "remaining", least=1)
        # A wild reading may overflow on its way to a failed solve, which is then reported.
        with np.errstate(all="ignore"):
            return self._runner.step(state, parameters, applied, remaining, began)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the run's estimates, latest steps and plan to a file, which holds no code."""
        self._runner.checkpoint().save(path)

    def restore(self, path: str | os.PathLike[str]) -> None:
        """Carry on from where `save` left a controller that was made in the same way.

        Limits, costs and the defaults of parameters are this controller's own.
        """
        self._runner.restore(path)

    def _report(self) -> list[str | pd.DataFrame]:
        tree = self.tree
        line = (
            f"ScenarioTreeMPC ({type(self._planner.treatment).__name__.lower()}): horizon {tree.horizon}, "
            f"robust horizon {tree.robust_horizon}, {len(tree) - tree.decisions} scenarios, {len(tree)} nodes"
        )
        trained = self._planner.treatment.tracker.trained
        findings = () if trained is None else trained.findings
        return [line, *(self.risk._report() if self.risk else []), *map(str, findings)]


def _refuse_late_inputs(system: System, costed: int, horizon: int) -> None:
    """Every input must reach the plant within the steps that lead to a cost."""
    used = {*system.formula.arguments, *system.equations.arguments}
    for name in system.inputs:
        ways = [
            steps for column, (source, steps) in system.arrivals.items() if source == name and column in used
        ]
        if (soonest := min(ways, default=system.dead_time(name))) and soonest >= costed:
            raise ModelError(
                f"With a dead time of {soonest:g} steps, {name!r} has no effect on the cost within a horizon "
                f"of {horizon}. Make the horizon longer."
            )
