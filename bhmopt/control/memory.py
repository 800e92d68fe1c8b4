"""What the controller remembers of a run: estimates, latest steps, parameters ahead and last plan."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from bhmopt.checks import by_name
from bhmopt.control.estimation.belief import Belief
from bhmopt.control.goals import Goals
from bhmopt.control.planning.survey import Survey
from bhmopt.dynamics.delays import refuse_varying
from bhmopt.dynamics.system import System
from bhmopt.errors import DataError, listing
from bhmopt.expressions import Formula
from bhmopt.predictors.base import Predictor
from bhmopt.storage import Saveable, stored


@stored("Plan", "values probabilities past cost steps")
@dataclass(frozen=True, eq=False)
class Plan:
    """The `values` (nodes, names) and `probabilities` of the tree's nodes, and the steps that came before."""

    values: np.ndarray
    probabilities: np.ndarray
    past: np.ndarray
    cost: float
    #: How many steps count, where a batch may end before the horizon.
    steps: int | None = None


@stored("ControllerMemory", "belief parameters samples record commanded plan age predictor given improvised")
@dataclass(frozen=True, eq=False)
class Memory:
    """A step ends by replacing this, so one that raises leaves it as it was."""

    belief: Belief
    #: (stages, parameters), from the next step on.
    parameters: np.ndarray
    #: The steps (steps, names) since the predictor was last updated, with the states as they were read.
    samples: np.ndarray
    #: The latest steps (steps, names), oldest first, and whether their inputs are known or only assumed.
    record: np.ndarray | None = None
    commanded: bool = False
    #: The last good plan, and how many steps ago it was made.
    plan: Plan | None = None
    age: int = 0
    #: The predictor, once it has been updated.
    predictor: Predictor | None = None
    #: The parameters that `step` has been given.
    given: tuple[str, ...] = ()
    #: The inputs (horizon, inputs) from the next step on, if a step since the last good plan ran out of time.
    improvised: np.ndarray | None = None

    def schedule(
        self, system: System, changes: Mapping[str, Any] | None, uncertain: Collection[str]
    ) -> np.ndarray:
        """The parameters (stages, parameters) with the user's `changes`."""
        if changes is None:
            return self.parameters
        schedule, names = self.parameters.copy(), list(system.parameters)
        horizon = len(schedule) - 1
        for name, given in by_name(changes, "parameters", names).items():
            if name in uncertain:
                raise DataError(
                    f"{listing([name])} takes its values from the scenarios, so it cannot be set."
                )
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
        refuse_varying(system, schedule, "parameters")
        return schedule

    def corrected(self, applied: np.ndarray, columns: slice) -> Self:
        """With the inputs that were really sent in the last step, where they are known."""
        if self.record is None:
            return self
        record, samples = self.record.copy(), self.samples.copy()
        for table in (record, samples):
            np.copyto(table[-1:, columns], applied, where=np.isfinite(applied))
        return replace(self, record=record, samples=samples)


@stored("ControllerState", "layout memory scales defaults limits")
@dataclass(frozen=True, eq=False)
class Checkpoint(Saveable):
    """A running controller in a file. Its `layout` describes the controllers that can take it up."""

    layout: dict[str, str]
    memory: Memory
    scales: Survey | None
    #: The parameters' defaults, and the limits that the plan was made for. Files of 0.2 have neither.
    defaults: np.ndarray | None = None
    limits: tuple[Formula, ...] | None = None

    def memory_for(self, goals: Goals, source: str) -> Memory:
        """What the run has learned and been told, under what `goals` declares."""
        memory, system = self.memory, goals.system
        names = np.array(list(system.parameters), dtype=str)
        differs = (memory.parameters != system.defaults).any(axis=0)
        if self.defaults is None:
            # Any value may be an old default, which must not stand in for a new limit.
            given = differs
            doubtful = np.isin(names, [name for limit in goals.formulas for name in limit.arguments])
            doubtful |= np.isin(names, [str(bound) for pair in system.inputs.values() for bound in pair])
        else:
            given = np.isin(names, memory.given)
            doubtful = given & (self.defaults != system.defaults)
        if clash := names[doubtful & differs].tolist():
            raise DataError(
                f"{source} holds a value of {listing(clash)} that would override this controller's. Make "
                "the two agree, or start afresh with reset(history=)."
            )
        parameters = np.where(given, memory.parameters, system.defaults)
        same_goals = np.array_equal(parameters, memory.parameters) and self.limits in (None, goals.formulas)
        usable = same_goals and self.scales is not None and len(self.scales.limits) == len(goals.limits)
        # The rest of the plan is the fallback, so one that was made for other limits has to go.
        return replace(
            memory,
            parameters=parameters,
            plan=memory.plan if usable else None,
            given=tuple(names[given].tolist()),
            improvised=memory.improvised if same_goals else None,
        )
