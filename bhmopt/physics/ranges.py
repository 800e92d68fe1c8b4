"""The ranges beyond which a glass box that interpolates has no value."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
import pyomo.environ as pyo

from bhmopt.errors import DataError
from bhmopt.expressions import Algebra
from bhmopt.expressions.algebra import is_number
from bhmopt.storage import stored

#: As a share of the range. Solvers end slightly outside a bound, and finite differences step across it.
SLACK = 1e-4


@stored("InputRanges", "names lower upper")
@dataclass(frozen=True, eq=False)
class InputRanges:
    names: tuple[str, ...]
    lower: np.ndarray
    upper: np.ndarray

    def scaled(self, values: np.ndarray) -> np.ndarray:
        """`values`, whose last axis follows `names`, as shares of their ranges."""
        return (values - self.lower) / (self.upper - self.lower)

    def outside(self, values: np.ndarray) -> np.ndarray:
        return ~(np.abs(self.scaled(values) - 0.5) <= 0.5 + SLACK)

    def breach(self, row: np.ndarray) -> str:
        """What is outside its range in one row of values, if anything."""
        for i in np.flatnonzero(self.outside(row))[:1]:
            return f"{self.names[i]!r} is {row[i]:.6g}, outside [{self.lower[i]:.6g}, {self.upper[i]:.6g}]"
        return ""

    def check(self, X: pd.DataFrame, origin: str) -> None:
        """Refuse the first row of the clean table `X` that is outside. `origin` says what set the ranges."""
        x = X[list(self.names)].to_numpy()
        for row in np.flatnonzero(self.outside(x).any(axis=1))[:1]:
            raise DataError(
                f"In row {X.index[row]} of X, {self.breach(x[row])}, the range over which {origin}. Check "
                "its units, or widen that range."
            )

    def constrain(self, x: np.ndarray, xp: Algebra) -> None:
        """Keep the Pyomo expressions among `x`, of shape (points, names), within their ranges."""
        limits = {
            (point, self.names[i]): (float(self.lower[i]), value, float(self.upper[i]))
            for (point, i), value in np.ndenumerate(x)
            if not is_number(value) and np.isfinite([self.lower[i], self.upper[i]]).any()
        }
        if limits:
            xp.add("glass_box_range", pyo.Constraint(list(limits), rule=limits))
