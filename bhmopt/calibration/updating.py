"""Predictors that can be fitted again with more rows."""

from abc import ABC, abstractmethod
from typing import Any, Self

import pandas as pd

from bhmopt.calibration.runs import WithRuns
from bhmopt.errors import ModelError


class Refit(ABC):
    """How a model was fitted. The fitting code, which predictors never import, supplies the subclasses."""

    #: The inputs and outputs that it was fitted to, as numbers.
    x: pd.DataFrame
    y: pd.DataFrame
    #: The fit's keywords, as far as they are plain data.
    options: dict[str, Any]

    @abstractmethod
    def with_rows(self, model: Any, X: Any, Y: Any, runs: Any, noise_sd: Any, options: dict[str, Any]) -> Any:
        """`model`, fitted to its own rows and these."""


class Updatable(WithRuns):
    recipe: Refit | None

    @property
    def can_update(self) -> bool:
        return self.recipe is not None

    @property
    def input_ranges(self) -> dict[str, tuple[float, float]]:
        stated = self.recipe.options.get("input_bounds") if self.recipe else None
        return super().input_ranges | {name.strip(): tuple(ends) for name, ends in (stated or {}).items()}

    def update(self, X: Any, Y: Any, *, runs: Any = None, noise_sd: Any = None, **options: Any) -> Self:
        """A new model, fitted to this one's data and the rows `X` and `Y`. This one stays as it is.

        The result is that of a fresh fit to all rows, with the same priors and options. An emulator keeps the
        simulator's runs that it already has. A GP whose hyperparameters were given, or saved by bhmopt 0.1,
        keeps them.

        Args:
            X: The new inputs. Whole-number row labels that are already in use are continued from the last.
            Y: The new outputs, with NaN where one was not measured.
            runs: The new rows' runs, if the model has runs. By default, the column that held them before.
            noise_sd: The new rows' known noise. It is needed only if the fit had a value for each row.
            **options: Options of the fit to change, such as `priors=` or `input_bounds=`.
        """
        if self.recipe is None:
            return self._conditioned(X, Y, {"runs": runs, "noise_sd": noise_sd, **options})
        model = self.recipe.with_rows(self, X, Y, runs, noise_sd, options)
        return model if self.run is None else model.for_run(self.run_labels[self.run])

    def _conditioned(self, X: Any, Y: Any, options: dict[str, Any]) -> Self:
        """`update` for a model that does not know how it was fitted."""
        raise ModelError(
            "This model cannot be updated, since it holds neither its priors nor its data: it was made from "
            "given draws, or saved by bhmopt 0.1. Fit all rows with bo.calibrate, whose models "
            "can be updated."
        )
