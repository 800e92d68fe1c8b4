"""Predictors that tell a new run from one in their data, and one time from another."""

from dataclasses import replace
from typing import Any, Self

import numpy as np
import pandas as pd

from bhmopt.calibration.clock import Clock
from bhmopt.data.cells import label_text
from bhmopt.data.columns import as_frame
from bhmopt.errors import DataError, ModelError, listing
from bhmopt.gp.model import AVERAGE_RUN, ResidualModel
from bhmopt.predictors.base import Predictor
from bhmopt.predictors.prediction import Prediction
from bhmopt.storage import changed


class WithRuns(Predictor):
    residual_model: ResidualModel | None
    #: The runs in the data, and the position of the one that predictions continue; None for a new one.
    run_labels: tuple[str, ...]
    run: int | None
    #: The times of the data, if they have any.
    clock: Clock | None

    def predict(self, X: Any, *, noise: bool = True, run: Any = None) -> Prediction:
        """Predict the next observation at each row of `X` or, with `noise=False`, the underlying response.

        If the model has runs, that is for a new one. `run` is the label of one in the data, to continue it.
        If it has time, each row is predicted at its own, and a row without one at the latest of the data.
        """
        return super().predict(X, noise=noise) if run is None else self.for_run(run).predict(X, noise=noise)

    @property
    def doubted_inputs(self) -> np.ndarray | None:
        edges = self.residual_model and self.residual_model.edges
        return edges.inputs if edges else None

    def for_run(self, run: Any) -> Self:
        """This model for the run with that label in the data, as a predictor that a block can take."""
        if not self.run_labels:
            raise ModelError(f"This model has no runs, so it cannot continue {run!r}. Fit it with runs=.")
        if not pd.api.types.is_scalar(run) or label_text(run) not in self.run_labels:
            shown = repr(run) if pd.api.types.is_scalar(run) else f"a {type(run).__name__}"
            raise DataError(
                f"run must be one of {listing(self.run_labels)}, not {shown}. Leave it out for a new run."
            )
        return self.in_run(self.run_labels.index(label_text(run)))

    def in_run(self, run: int) -> Self:
        """The same, by its position in `run_labels`."""
        if not self.run_labels:
            return self
        model = self.residual_model and self.residual_model.continuing(int(run))
        return changed(self, run=int(run), residual_model=model)

    def average_run(self) -> Self:
        """This model for what all new runs share, without the scatter of one about it."""
        if not self.run_labels or self.run is not None:
            return self
        model = self.residual_model
        return changed(self, residual_model=model and model.with_changes(run=AVERAGE_RUN))

    def at(self, time: Any) -> Self:
        """This model for one time, such as `"2027-03-01"`, as a predictor that a block can take."""
        if self.clock is None or self.residual_model is None:
            raise ModelError(f"This model has no time, so it has nothing for {time!r}. Fit it with time=.")
        if not pd.api.types.is_scalar(time) or pd.isna(time):
            raise DataError(f"at takes one time, not {time!r}. For many, give predict rows that have times.")
        chosen = self.clock.read(pd.Series([time]), "at").item()
        model = self.residual_model.with_changes(time=float(self.clock.scaled(chosen)))
        return changed(self, clock=replace(self.clock, chosen=chosen), residual_model=model)

    def timed(self, X: Any, times: np.ndarray | None = None) -> tuple[Self, Any]:
        """`times`, on the scale of the model's rows, take the place of any that `X` has."""
        model = self.residual_model
        if model is None or model.time is None or model.rows[0].times is None:
            return self, X
        frame = as_frame(X, "X")
        if times is None and self.clock is not None and self.clock.chosen is None:
            times = np.nan_to_num(self.clock.scaled(self.clock.of_rows(frame)))
        if times is None or (times == model.time).all():
            return self, X
        name = max(self.inputs, key=len) + " time"
        signature = replace(self.signature, inputs=(*self.inputs, name))
        twin = changed(self, signature=signature, residual_model=model.with_changes(time=None))
        # A blank line stays blank.
        return twin, frame.assign(**{name: np.where(frame.notna().any(axis=1), times, np.nan)})

    def on_own_rows(self, x: pd.DataFrame) -> tuple[Self, pd.DataFrame]:
        """`timed`, for the inputs that the model was fitted to."""
        return self.timed(x, None if self.clock is None else self.clock.scaled(self.clock.times))

    @property
    def occasion(self) -> str:
        """Which run and time the predictions are for, in words. It is empty if the model has neither."""
        parts = []
        if self.run_labels:
            parts.append("a new run" if self.run is None else f"the run {self.run_labels[self.run]!r}")
        if self.clock is not None:
            parts.append(f"the time {self.clock.stamps(self.clock.now)[0]}")
        return " at ".join(parts)
