"""A controller whose learned system is fitted again, every so many steps, to its log and the run so far."""

import os
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from bhmopt.checks import vector
from bhmopt.control.loop import ControlLoop
from bhmopt.control.memory import Checkpoint
from bhmopt.control.step import Step
from bhmopt.errors import BhmoptError, DataError, ModelError
from bhmopt.identification.system import HybridSystem
from bhmopt.storage import Saveable, load, stored


@stored("RelearningState", "checkpoint run fitted")
@dataclass(frozen=True, eq=False)
class RelearningState(Saveable):
    """The model is not in the file. It is the one that the first `fitted` rows of the `run` give."""

    checkpoint: Checkpoint
    run: pd.DataFrame
    fitted: int


class Relearner:
    """Stands in for the `loop` that `build` makes from a model, and replaces it after each fit."""

    def __init__(self, model: HybridSystem, every: int, build: Callable[[HybridSystem], ControlLoop]) -> None:
        if model.recipe is None:
            raise ModelError(
                "update_every needs the model's log, which bhmopt 0.2 did not save. Fit it again."
            )
        self._model, self._every, self._build = model, every, build
        self.loop = self._first_loop = build(model)
        self.reset(None, None)

    def reset(self, history: Any, state: Mapping[str, float] | None) -> None:
        self._first_loop.reset(history, state)
        self.loop, self._fitted = self._first_loop, 0
        self._rows: list[dict[str, float]] = []

    def step(self, measured: Any, parameters: Any, applied: Any, remaining: int | None, began: float) -> Step:
        arguments, system, step = (measured, parameters, applied, remaining, began), self.loop.system, None
        if applied is not None and self._rows:
            sent = zip(system.inputs, vector(applied, list(system.inputs), "applied"), strict=True)
            self._rows[-1] |= {name: value for name, value in sent if np.isfinite(value)}
        if self._rows and len(self._rows) % self._every == 0:
            run = pd.DataFrame(self._rows)
            try:
                loop = self._refitted(run)
                loop.take_over(self.loop, run)
                step = loop.step(*arguments)
                self.loop, self._fitted = loop, len(self._rows)
            except BhmoptError as error:
                warnings.warn(
                    f"The controller keeps its model, since the update failed: {error}", stacklevel=3
                )
        step = step or self.loop.step(*arguments)
        readings = dict(zip(system.measurements, self.loop.readings.tolist(), strict=True))
        self._rows.append(readings | step.inputs | step.parameters)
        return step

    def checkpoint(self) -> RelearningState:
        return RelearningState(self.loop.checkpoint(), pd.DataFrame(self._rows), self._fitted)

    def restore(self, path: str | os.PathLike[str]) -> None:
        if not isinstance(saved := load(path), RelearningState):
            raise DataError(f"{os.fspath(path)!r} is not from a controller that updates a learned system.")
        loop = self._refitted(saved.run[: saved.fitted]) if saved.fitted else self._first_loop
        loop.resume(saved.checkpoint, path)
        self.loop, self._fitted, self._rows = loop, saved.fitted, saved.run.to_dict("records")

    def _refitted(self, run: pd.DataFrame) -> ControlLoop:
        physics, learned = self._model.physics, self._model.equations.learned
        # A set point or a price does not act on the plant, so the learned error must not depend on it.
        formulas = physics.formula, physics.equations, physics.measurement_formula
        used = {name for formula in formulas for name in formula.arguments}
        acting = [name for name in physics.parameters if name in used and name in run and name not in learned]
        changed = [name for name in acting if (run[name] != physics.parameters[name]).any()]
        return self._build(self._model.update(run[[*physics.measurements, *physics.inputs, *changed]]))
