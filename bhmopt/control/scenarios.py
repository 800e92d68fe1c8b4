"""Scenarios that the user lists in a table."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from bhmopt.data.tables import numeric_table
from bhmopt.display import Report
from bhmopt.errors import DataError, listing


class FixedScenarios(Report):
    """Branches that never change: a row of `table` a branch.

    A column that names a parameter gives its value along the whole branch. One that names a state (or a
    column of B_d) is added to it at every step. `probabilities` has one entry a row, and is uniform by
    default.
    """

    def __init__(self, table: Any, *, probabilities: Sequence[float] | None = None) -> None:
        self.table = numeric_table(table, "the table of scenarios")
        count = len(self.table)
        given = np.full(count, 1 / count) if probabilities is None else probabilities
        if isinstance(given, pd.Series) and not given.dropna().index.equals(self.table.index):
            raise DataError(
                f"The probabilities are labelled {listing(given.index)}, but the scenarios "
                f"{listing(self.table.index)}. Put them in one order, or pass a list."
            )
        column = numeric_table({"probability": np.ravel(given)}, "probabilities")
        self.probabilities = column.to_numpy().ravel()
        if len(self.probabilities) != count:
            raise DataError(f"There are {count} scenarios but {len(self.probabilities)} probabilities.")
        if self.probabilities.min() < 0 or abs(self.probabilities.sum() - 1) > 1e-6:
            raise DataError(
                f"The probabilities must be at least 0 and add up to 1, unlike {self.probabilities}."
            )

    def _report(self) -> list[str | pd.DataFrame]:
        return ["FixedScenarios", self.table.assign(probability=self.probabilities)]
