"""What the controller remembers of a run: estimates, latest steps, parameters ahead and last plan."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from bhmopt.checks import by_name
from bhmopt.control.estimation.belief import Belief
from bhmopt.control.planning.survey import Survey
from bhmopt.dynamics.system import System
from bhmopt.errors import DataError
from bhmopt.predictors.base import Predictor
from bhmopt.storage import Saveable, stored
from bhmopt.tables import listing


@stored("Plan", "values probabilities past cost")
@dataclass(frozen=True, eq=False)
class Plan:
    """The `values` (nodes, names) and `probabilities` of the tree's nodes, and the steps that came before."""

    values: np.ndarray
    probabilities: np.ndarray
    past: np.ndarray
    cost: float


@stored("ControllerMemory", "belief parameters samples record commanded plan age predictor")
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
        return schedule

    def corrected(self, applied: np.ndarray, columns: slice) -> Self:
        """With the inputs that were really sent in the last step, where they are known."""
        if self.record is None:
            return self
        record, samples = self.record.copy(), self.samples.copy()
        for table in (record, samples):
            np.copyto(table[-1:, columns], applied, where=np.isfinite(applied))
        return replace(self, record=record, samples=samples)


@stored("ControllerState", "layout memory scales")
@dataclass(frozen=True, eq=False)
class Checkpoint(Saveable):
    """A running controller in a file. Its `layout` describes the controllers that can take it up."""

    layout: dict[str, str]
    memory: Memory
    scales: Survey | None
