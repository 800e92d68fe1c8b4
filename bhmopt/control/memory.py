"""What the controller remembers of a run: the latest steps, the parameters ahead and the last plan."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np

from bhmopt.checks import by_name
from bhmopt.dynamics.system import System
from bhmopt.errors import DataError
from bhmopt.tables import numeric_table


class Plan(NamedTuple):
    """The `values` (nodes, names) and `probabilities` of the tree's nodes, and the steps that came before."""

    values: np.ndarray
    probabilities: np.ndarray
    past: np.ndarray


@dataclass(frozen=True, eq=False)
class Memory:
    """A step ends by replacing this, so one that raises leaves it as it was."""

    system: System
    #: How many earlier steps the mismatch depends on.
    depth: int
    #: (stages, parameters), from the next step on.
    parameters: np.ndarray
    #: The latest steps (depth + 1, names), oldest first, and whether the last of them was measured.
    record: np.ndarray | None = None
    measured: bool = False
    #: The last good plan, and how many steps ago it was made.
    plan: Plan | None = None
    age: int = 0

    @classmethod
    def start(cls, system: System, horizon: int, depth: int, history: Any) -> Self:
        parameters = np.tile(system.defaults, (horizon + 1, 1))
        if history is None:
            return cls(system, depth, parameters)
        columns = [*system.states, *system.inputs, *system.logged_parameters(history)]
        logged = system.values(numeric_table(history, "history", columns=columns))
        return cls(system, depth, parameters, logged[np.arange(len(logged) - depth - 1, len(logged)).clip(0)])

    def schedule(self, changes: Mapping[str, Any] | None) -> np.ndarray:
        """The parameters (stages, parameters) with the user's `changes`."""
        if changes is None:
            return self.parameters
        schedule, names = self.parameters.copy(), list(self.system.parameters)
        horizon = len(schedule) - 1
        for name, given in by_name(changes, "parameters", names).items():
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

    def at_rest(self, state: np.ndarray, inputs: np.ndarray, schedule: np.ndarray) -> Self:
        """With a past in which these values never changed."""
        return replace(
            self, record=np.tile(np.concatenate([state, inputs, schedule[0]]), (self.depth + 1, 1))
        )

    def corrected(self, applied: np.ndarray) -> Self:
        """With the inputs that really acted in the last step, where they are known."""
        if self.record is None:
            return self
        record = self.record.copy()
        np.copyto(record[-1, self.system.input_columns], applied, where=np.isfinite(applied))
        return replace(self, record=record)

    def after(self, state: np.ndarray, inputs: np.ndarray, schedule: np.ndarray, *, measured: bool) -> Self:
        """One step later."""
        row = np.concatenate([state, inputs, schedule[0]])
        return replace(
            self,
            parameters=np.vstack([schedule[1:], schedule[-1:]]),
            record=None if self.record is None else np.vstack([self.record[1:], row]),
            measured=measured,
            age=self.age + 1,
        )
