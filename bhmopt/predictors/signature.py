"""A predictor's columns, with their ranges, links and units."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd

from bhmopt.data.cells import Levels, label_text
from bhmopt.data.tables import numeric_table, positive_outputs
from bhmopt.errors import ModelError, listing
from bhmopt.expressions import NUMBERS, Algebra
from bhmopt.expressions.units import unit_text
from bhmopt.storage import stored


@stored("Signature", "inputs outputs data_bounds log_outputs units categories knees")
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
    #: Each categorical input with its levels. In an array of inputs it holds the position of a level.
    categories: tuple[tuple[str, tuple[str, ...]], ...] = ()
    #: Each input that spans decades, with the value above which a Gaussian process takes it as a logarithm.
    knees: tuple[tuple[str, float], ...] = ()

    @classmethod
    def of(
        cls,
        X: pd.DataFrame,
        outputs: Sequence[str],
        *,
        log_outputs: Sequence[str] = (),
        units: Mapping[str, Any] | None = None,
        levels: Levels | None = None,
    ) -> "Signature":
        """The signature of a model trained on the clean table `X`."""
        bounds = {name: (float(X[name].min()), float(X[name].max())) for name in X.columns}
        categories = tuple((name, tuple(each)) for name, each in (levels or {}).items())
        signature = cls(tuple(X.columns), tuple(outputs), bounds, tuple(log_outputs), categories=categories)
        return signature.with_units(units or {})

    @property
    def levels(self) -> dict[str, tuple[str, ...]]:
        """The levels of each categorical input, by its name."""
        return dict(self.categories)

    def read(self, X: Any) -> pd.DataFrame:
        """The inputs in the user's table `X`, as floats."""
        return numeric_table(X, "X", columns=self.inputs, levels=self.levels)

    def encode(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """`values` by input name, with each level replaced by its position. The others are left alone."""
        encoded = dict(values)
        for name, levels in self.categories:
            if name in values:
                if not np.isscalar(values[name]) or label_text(values[name]) not in levels:
                    shown = repr(values[name]) if np.isscalar(values[name]) else type(values[name]).__name__
                    raise ModelError(
                        f"The input {name!r} is categorical, and takes one of the levels that the model has "
                        f"seen, {listing(levels)}, not {shown}. To choose between levels, solve for each."
                    )
                encoded[name] = float(levels.index(label_text(values[name])))
        return encoded

    @property
    def indicator_columns(self) -> list[tuple[str, int, int | None]]:
        """For each column of `with_indicators`: its name, its input's position, and its level's or None."""
        columns: list[tuple[str, int, int | None]] = []
        for position, name in enumerate(self.inputs):
            levels = list(enumerate(self.levels.get(name, ())))
            # Of two levels, one indicator says all.
            indicators = [(f"{name}={level}", position, k) for k, level in levels[len(levels) == 2 :]]
            columns += indicators or [(name, position, None)]
        return columns

    def with_indicators(self, x: np.ndarray, xp: Algebra = NUMBERS) -> np.ndarray:
        """`x` (points, inputs) with a 0/1 column for each level, so that levels have no order.

        An input with a knee k becomes k asinh(x / k).
        """
        if not self.categories and not self.knees:
            return x
        knees = dict(self.knees)

        def column(name: str, position: int, level: int | None) -> np.ndarray:
            values = x[:, position]
            if level is not None:
                return xp.where(xp.less(xp.abs(values - level), 0.5), 1.0, 0.0)
            return knees[name] * xp.arcsinh(values / knees[name]) if name in knees else values

        return np.stack([column(*each) for each in self.indicator_columns], axis=1)

    def with_units(self, units: Mapping[str, Any]) -> "Signature":
        columns = self.inputs + self.outputs
        if unknown := [name for name in units if name not in columns]:
            raise ModelError(f"units names {listing(unknown)}, but the columns are {listing(columns)}.")
        return replace(self, units={name: unit_text(unit) for name, unit in units.items()})

    def without(self, inputs: Collection[str]) -> "Signature":
        return replace(
            self,
            inputs=tuple(name for name in self.inputs if name not in inputs),
            data_bounds={name: bounds for name, bounds in self.data_bounds.items() if name not in inputs},
            units={
                name: unit for name, unit in self.units.items() if name not in inputs or name in self.outputs
            },
            categories=tuple(each for each in self.categories if each[0] not in inputs),
            knees=tuple(each for each in self.knees if each[0] not in inputs),
        )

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
