"""One step of a run: read, estimate, plan or fall back, and remember."""

import math
import os
import time
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from bhmopt.checks import by_name, not_finite, vector
from bhmopt.control.actuators import admissible, conflict
from bhmopt.control.estimation.belief import Belief
from bhmopt.control.estimation.history import replay
from bhmopt.control.estimation.late import observed
from bhmopt.control.memory import Checkpoint, Memory, Plan
from bhmopt.control.planning.fallback import best_so_far, blind_inputs
from bhmopt.control.planning.optimizer import OutOfTime
from bhmopt.control.planning.planner import Planner
from bhmopt.control.planning.survey import FAILURES, holding_inputs
from bhmopt.control.step import Status, Step
from bhmopt.errors import DataError, SolveError, listing
from bhmopt.storage import load

# Of the time limit: kept back from the solver, which stops only between iterations, and to choose the inputs.
_LEAST_RESERVE, _MOST_RESERVE = 0.25, 0.75


class ControlLoop:
    """`plans_unread`: whether a sample with no reading at all is part of the plant's routine, or a fault."""

    memory: Memory
    #: Those of the latest step, with NaN for any that were absent.
    readings: np.ndarray

    def __init__(
        self, planner: Planner, fallback: np.ndarray | None, time_limit: float, *, plans_unread: bool
    ) -> None:
        self.planner, self.fallback, self.time_limit = planner, fallback, time_limit
        self.system, self.tracker = planner.goals.system, planner.treatment.tracker
        self.plans_unread = plans_unread or set(self.system.measured_states.values()) != set(
            self.system.states
        )
        self._sensors, self._inputs = dict.fromkeys(self.system.measurements), self.system.input_columns
        self._reserve = _LEAST_RESERVE
        self.reset(None, None)

    def reset(self, history: Any, state: Mapping[str, float] | None) -> None:
        system, estimator, depth = self.system, self.tracker.estimator, self.planner.depth
        estimator.predictor = self.tracker.trained
        parameters = np.tile(system.defaults, (self.planner.tree.horizon + 1, 1))
        memory = Memory(estimator.start(state), parameters, np.zeros((0, len(system.names))))
        if history is not None:
            belief, record = replay(estimator, history, memory.belief, depth)
            memory = replace(memory, belief=belief, record=record, commanded=True)
        self.memory, self._restarted = memory, True
        #: What the solver had reached when the last step ran out of time.
        self._unfinished: Plan | None = None

    def take_over(self, other: "ControlLoop", run: Any) -> None:
        """Carry on the `run` of a loop that has another model of the same plant."""
        self.reset(run[[*self.system.measurements, *self.system.inputs, *other.memory.given]], None)
        parameters, names = self.memory.parameters.copy(), list(other.system.parameters)
        for column, name in enumerate(self.system.parameters):
            if name in other.memory.given:
                parameters[:, column] = other.memory.parameters[:, names.index(name)]
        self.memory = replace(self.memory, parameters=parameters, given=other.memory.given)
        self._restarted = False

    def checkpoint(self) -> Checkpoint:
        scales = self.planner.scales if self.memory.plan else None
        return Checkpoint(
            self._layout(), self.memory, scales, self.system.defaults, self.planner.goals.formulas
        )

    def restore(self, path: str | os.PathLike[str]) -> None:
        self.resume(load(path), path)

    def resume(self, saved: Any, path: str | os.PathLike[str]) -> None:
        if not isinstance(saved, Checkpoint):
            raise DataError(f"{os.fspath(path)!r} holds a {type(saved).__name__}, not a controller's state.")
        for name, own in self._layout().items():
            if (other := saved.layout.get(name, own)) != own:
                raise DataError(
                    f"{os.fspath(path)!r} is from a controller with the {name} {other}, not {own}."
                )
        self.memory = saved.memory_for(self.planner.goals, repr(os.fspath(path)))
        if self.memory.plan and len(self.memory.plan.values) != len(self.planner.tree):
            self.memory = replace(self.memory, plan=None)  # the estimates hold for a tree of any shape
        self._unfinished = None
        self._restarted = True
        if self.memory.plan and saved.scales:
            self.planner.resume(self.memory.plan, saved.scales)

    def step(self, measured: Any, parameters: Any, applied: Any, remaining: int | None, began: float) -> Step:
        memory, system, tracker = self.memory, self.system, self.tracker
        if type(measured) is not dict or measured.keys() != self._sensors.keys():
            measured = by_name(measured, "The state")
            parameters = self._with_recorded(measured, parameters)
        schedule = memory.schedule(system, parameters, self.planner.treatment.uncertain)
        if parameters is not None:
            memory = replace(memory, given=tuple({*memory.given, *by_name(parameters, "parameters")}))
        sent = None if applied is None else vector(applied, list(system.inputs), "applied")
        readings, count, fault = self._read(measured)
        self.readings = readings
        gaps = [] if parameters is None else not_finite(schedule, list(system.parameters))
        if gaps:
            schedule = np.where(np.isfinite(schedule), schedule, memory.parameters)
        if sent is not None:
            gaps += not_finite(sent, list(system.inputs))
            memory = memory.corrected(sent, system.input_columns)
        if not count and not self.plans_unread:
            gaps += system.measurements
        self.planner.optimizer.begin(began + self.time_limit * (1 - self._reserve))
        tracker.estimator.predictor = memory.predictor or tracker.trained
        try:
            if tracker.estimator.only_reads and count == len(readings) and memory.belief.started:
                tracker.belief = tracker.estimator.as_read(memory.belief, readings)
                memory = replace(memory, belief=tracker.belief)
            else:
                memory = self._observe(memory, readings, schedule, None if gaps else sent)
            schedule = tracker.with_estimates(schedule)
            if not gaps:
                return self._optimize(memory, schedule, remaining, fault)
        except OutOfTime:
            return self._cut_short(memory, schedule)
        except FAILURES as error:
            cause = conflict(self.planner.goals, self._previous(memory), schedule[0])
            return self._fall_back(memory, schedule, "solve failed", f"{error} {cause}".strip())
        return self._fall_back(
            memory, schedule, "bad measurement", fault or f"{listing(gaps)} has no finite value."
        )

    def _with_recorded(self, row: dict[str, Any], parameters: Any) -> Any:
        """`parameters`, and those to which a `row` of readings gives a new value, as a log's columns do."""
        fixed = (*self._internal, *self.planner.treatment.uncertain)
        present = dict(zip(self.system.parameters, self.memory.parameters[0], strict=True))
        names = [name for name in present if name in row and name not in fixed]
        values = zip(names, vector(row, names, "The state"), strict=True)
        recorded = {name: value for name, value in values if value != present[name] and not math.isnan(value)}
        return recorded | by_name({} if parameters is None else parameters, "parameters") or None

    def _read(self, measured: Any) -> tuple[np.ndarray, int, str]:
        """The readings, how many are finite, and the reason for any that is absent, infinite or no number."""
        readings: list[float] = []
        faults: list[str] = []
        aliases = self.system.prompt_states
        for name in self._sensors:
            key = name if name in measured or aliases.get(name) not in measured else aliases[name]
            value = measured.get(key)
            try:
                value = value if isinstance(value, float) else vector(measured, [key], "The state")[0]
            except DataError as error:
                if self.fallback is None and self._rest_of_plan(self.memory) is None:
                    raise
                value, faults = math.nan, [*faults, str(error)]
            if math.isinf(value):
                value, faults = math.nan, [*faults, f"{name!r} has no finite value."]
            readings.append(value)
        return np.array(readings), sum(map(math.isfinite, readings)), " ".join(faults)

    def _observe(
        self, memory: Memory, readings: np.ndarray, schedule: np.ndarray, sent: np.ndarray | None
    ) -> Memory:
        """`memory` with the belief after `readings`. If it has no past, it gets one at rest."""
        system, tracker, estimator = self.system, self.tracker, self.tracker.estimator
        first = system.input_columns.stop
        if memory.record is None:
            values = np.concatenate([system.typical[:first], schedule[0]])
            values[system.input_columns] = values[system.input_columns] if sent is None else sent
            tracker.belief = belief = observed(estimator, memory.belief, values[None], readings, values)
            if not belief.started and not self.plans_unread:
                return memory
            now = tracker.with_estimates(schedule)[0]
            held = holding_inputs(system, self.planner.treatment, belief.state, now) if sent is None else sent
            record = np.tile(np.concatenate([belief.state, held, now]), (self.planner.depth + 1, 1))
            memory = replace(memory, belief=belief, record=record, commanded=sent is not None)
        else:
            values = np.append(estimator.acting(memory.record)[:first], schedule[0])
            belief = observed(estimator, memory.belief, memory.record, readings, values)
            if belief.rejected and self._restarted:
                # The plant ran on while the controller was away, so it is the prediction that is stale.
                fresh = observed(estimator, estimator.start(), memory.record, readings, values)
                fresh.mean[estimator.biases] = belief.mean[estimator.biases]
                belief = fresh
            record = memory.record
            if not memory.belief.started:
                record = np.hstack([np.tile(belief.state, (len(record), 1)), record[:, belief.states :]])
            memory = replace(memory, belief=belief, record=record)
        if tracker.tuning.update_every:
            memory = self._sampled(memory, readings, schedule[0])
        tracker.belief = memory.belief
        return memory

    def _sampled(self, memory: Memory, readings: np.ndarray, parameters: np.ndarray) -> Memory:
        """Keep this sample, and update the predictor if there are enough."""
        system, estimator, belief = self.system, self.tracker.estimator, memory.belief
        row = np.concatenate([belief.state, np.zeros(len(system.inputs)), parameters])
        believed = np.where(np.isin(system.measurements, belief.rejected), np.nan, readings)
        direct = estimator.sensed >= 0
        row[estimator.sensed[direct]] = believed[direct]
        samples, depth = np.vstack([memory.samples, row]), self.planner.depth
        if len(samples) - depth - 1 != self.tracker.tuning.update_every:
            return replace(memory, samples=samples)
        belief, estimator.predictor = self.tracker.retrained(belief, samples, depth)
        return replace(memory, belief=belief, predictor=estimator.predictor, samples=samples[-depth - 1 :])

    def _optimize(self, memory: Memory, schedule: np.ndarray, remaining: int | None, fault: str) -> Step:
        planner, record = self.planner, memory.record
        if record is None or not memory.belief.started:
            return self._fall_back(
                memory, schedule, "bad measurement", fault or "Nothing has been measured yet."
            )
        last, self._unfinished = memory.plan if memory.age == 1 else self._unfinished, None
        plan, settled = planner.plan(
            memory.belief.state, _until(schedule, remaining), record, last, not memory.commanded, remaining
        )
        violations = planner.optimizer.violations(planner.treatment.labels)
        status: Status = "bad measurement" if fault else "optimal" if settled else "unsettled"
        if violations:
            status = "limit violated"
            fault = f"No plan holds every limit: {'; '.join(map(str, violations))}. {fault}".strip()
        if planner.optimizer.cut_short:
            fault += " The search over the inputs' levels was stopped, so a better plan may exist."
        inputs = plan.values[0, self._inputs]
        return self._finish(
            memory, plan, inputs, schedule, status, fault.strip(), violations=violations, cost=plan.cost
        )

    def _cut_short(self, memory: Memory, schedule: np.ndarray) -> Step:
        planner, record = self.planner, np.asarray(memory.record)
        candidates = [] if (rest := self._rest_of_plan(memory)) is None else [rest]
        if self.fallback is not None:
            candidates.append(np.tile(self.fallback, (planner.tree.horizon, 1)))
        inputs, safe = best_so_far(
            planner,
            candidates,
            memory.belief.state,
            _until(schedule, planner.block.remaining),
            record[1:],
            self._previous(memory),
        )
        self._unfinished = planner.read(record[1:])
        overrun = (time.perf_counter() - planner.optimizer.deadline) / self.time_limit
        self._reserve = min(max(1.5 * overrun, 0.9 * self._reserve, _LEAST_RESERVE), _MOST_RESERVE)
        verdict = "hold every limit in a simulation" if safe else "come closest to holding the limits"
        message = f"The solver did not finish within {self.time_limit:g} s. These inputs {verdict}."
        return self._finish(
            replace(memory, improvised=inputs), None, inputs[0], schedule, "time limit", message
        )

    def _fall_back(self, memory: Memory, schedule: np.ndarray, status: Status, message: str) -> Step:
        self._unfinished = None
        if self.fallback is not None:
            inputs = self.fallback
        elif (rest := self._rest_of_plan(memory)) is not None:
            inputs = rest[0]
        else:
            raise SolveError(
                f"{message} There is no earlier plan to fall back on: give the controller fallback=."
            )
        return self._finish(memory, None, inputs, schedule, status, message)

    def _rest_of_plan(self, memory: Memory) -> np.ndarray | None:
        if memory.improvised is not None or memory.plan is None:
            return memory.improvised
        return blind_inputs(self.planner, memory.plan, memory.age)

    def _previous(self, memory: Memory) -> np.ndarray | None:
        return memory.record[-1, self._inputs] if memory.commanded and memory.record is not None else None

    def _finish(
        self,
        memory: Memory,
        plan: Plan | None,
        inputs: np.ndarray,
        schedule: np.ndarray,
        status: Status,
        message: str,
        **details: Any,
    ) -> Step:
        """Remember this step, and report it with inputs that the actuators can give."""
        system, tracker, belief = self.system, self.tracker, memory.belief
        state, now, samples = belief.state, schedule[0], memory.samples
        inputs = admissible(self.planner.goals, inputs, self._previous(memory), now)
        record = np.empty((self.planner.depth + 1, len(system.names)))
        record[:] = np.concatenate([state, inputs, now])
        if memory.record is not None and self.planner.depth:
            record[:-1] = memory.record[1:]
        if len(samples):
            samples = samples.copy()
            samples[-1, self._inputs] = inputs
        ahead = _moved_on(schedule) if len(now) else schedule
        rest = None if plan or memory.improvised is None else _moved_on(memory.improvised)
        age, self._restarted = 1 if plan else memory.age + 1, False
        self.memory = Memory(
            belief,
            ahead,
            samples,
            record,
            True,
            plan or memory.plan,
            age,
            memory.predictor,
            memory.given,
            rest,
        )
        if not tracker.estimator.exact:
            details |= {
                "coverage": belief.coverage,
                "widening": belief.widening,
                "distance": tracker.distance(record),
            }
        parameters = dict(zip(system.parameters, now.tolist(), strict=True))
        return Step(
            inputs=dict(zip(system.inputs, inputs.tolist(), strict=True)),
            status=status,
            parameters={name: value for name, value in parameters.items() if name not in self._internal},
            state=dict(zip(system.states, state.tolist(), strict=True)),
            state_std=dict(zip(system.states, self._state_std(belief), strict=True)),
            rejected=belief.rejected,
            message=message,
            attempts=self.planner.optimizer.attempts,
            **details,
        )

    @cached_property
    def _internal(self) -> tuple[str, ...]:
        """The parameters that a learned system uses for its own terms, and those that hold earlier inputs."""
        return (*self.tracker.estimated, *self.system.held.results, *self.system.paths, *self.system.taps)

    def _state_std(self, belief: Belief) -> list[float]:
        estimator = self.tracker.estimator
        if not estimator.exact:
            unseen = estimator.noise.unseen if estimator.noise else 0.0
            return np.hypot(belief.state_std, np.sqrt(unseen)).tolist()
        # With no noise stated, variances are only proportions. A state that was read has next to none.
        variances, noise = belief.error_covariance.diagonal().tolist(), belief.noise.diagonal().tolist()
        return [0.0 if variances[k] <= 1e-3 * noise[k] else math.nan for k in range(belief.states)]

    def _layout(self) -> dict[str, str]:
        system, planner, estimator = self.system, self.planner, self.tracker.estimator
        facts = {
            "states, inputs and parameters": listing(system.names),
            "measurements": listing(system.measurements),
            "dt": system.dt,
            "dead times of the measurements": system.reading_delays.tolist(),
            "horizon": planner.tree.horizon,
            "number of remembered steps": planner.depth,
            "treatment": type(planner.treatment).__name__.lower(),
            "estimator": (type(estimator).__name__, estimator.size, estimator.has_bias, estimator.exact),
        }
        # The belief holds what each step adds to its covariance, so a file would bring back the old noise.
        process = () if estimator.process is None else np.diagonal(estimator.process)
        facts["process noise"] = [float(f"{math.sqrt(variance):.6g}") for variance in process]
        if self.tracker.trained is not None and self.tracker.tuning.update_every:
            # So would it bring back an old predictor, updated, in place of a new one.
            centre = np.mean(list(self.tracker.trained.signature.data_bounds.values()), axis=1)
            mean = self.tracker.trained.moments(centre[None]).mean[0]
            facts["predictor, whose mean amid its data is"] = [float(f"{value:.4g}") for value in mean]
        return {name: str(fact) for name, fact in facts.items()}


def _moved_on(stages: np.ndarray) -> np.ndarray:
    return np.concatenate([stages[1:], stages[-1:]])


def _until(schedule: np.ndarray, remaining: int | None) -> np.ndarray:
    """With a batch's last step repeated up to the last stage, which stands for the batch's end."""
    if remaining is None or remaining >= len(schedule):
        return schedule
    return schedule[[*np.arange(len(schedule) - 1).clip(max=remaining - 1), remaining]]
