"""A predictor's columns, with their ranges, links and units."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd

from bhmopt.errors import ModelError
from bhmopt.expressions.units import unit_text
from bhmopt.storage import stored
from bhmopt.tables import listing, positive_outputs


@stored("Signature", "inputs outputs data_bounds log_outputs units")
@dataclass(frozen=True)
class Signature:
    """A predictor's columns, and what is known of them."""

    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    #: The least and greatest training value of each input; empty if there were no data.
    data_bounds: dict[str, tuple[float, float]] = field(default_factory=dict)
    #: Outputs whose logarithm is what the Gaussians describe.
    log_outputs: tuple[str, ...] = ()
    #: Pyomo units of the columns that have them, as text.
    units: dict[str, str] = field(default_factory=dict)

    @classmethod
    def of(
        cls,
        X: pd.DataFrame,
        outputs: Sequence[str],
        *,
        log_outputs: Sequence[str] = (),
        units: Mapping[str, Any] | None = None,
    ) -> "Signature":
        """The signature of a model trained on the clean table `X`."""
        bounds = {name: (float(X[name].min()), float(X[name].max())) for name in X.columns}
        return cls(tuple(X.columns), tuple(outputs), bounds, tuple(log_outputs)).with_units(units or {})

    def with_units(self, units: Mapping[str, Any]) -> "Signature":
        columns = self.inputs + self.outputs
        if unknown := [name for name in units if name not in columns]:
            raise ModelError(f"units names {listing(unknown)}, but the columns are {listing(columns)}.")
        return replace(self, units={name: unit_text(unit) for name, unit in units.items()})

    def covering(self, X: pd.DataFrame) -> "Signature":
        """The signature once the clean table `X` has been learned as well."""
        seen = {name: np.r_[X[name], bounds] for name, bounds in self.data_bounds.items()}
        return replace(self, data_bounds={name: (float(x.min()), float(x.max())) for name, x in seen.items()})

    def linked(self, Y: pd.DataFrame) -> np.ndarray:
        """The clean outputs `Y` on the scale that the Gaussians describe."""
        logarithms = {name: np.log(Y[name]) for name in positive_outputs(self.log_outputs, Y)}
        return Y.assign(**logarithms).to_numpy()

    @property
    def logarithmic(self) -> np.ndarray:
        return np.array([name in self.log_outputs for name in self.outputs])
