"""Predictors that tell a new run from one in their data."""

from typing import Any, Self

import pandas as pd

from bhmopt.data.cells import label_text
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

    def predict(self, X: Any, *, noise: bool = True, run: Any = None) -> Prediction:
        """Predict the next observation at each row of `X` or, with `noise=False`, the underlying response.

        If the model has runs, that is for a new one. `run` is the label of one in the data, to continue it.
        """
        return super().predict(X, noise=noise) if run is None else self.for_run(run).predict(X, noise=noise)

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
