"""The rows that a model learns from, with their runs and times."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from bhmopt.data.cells import as_labels, column_levels, holds_text
from bhmopt.data.columns import as_frame, named_table, split_column
from bhmopt.data.tables import numeric_table, paired_tables
from bhmopt.errors import DataError


@dataclass(frozen=True, eq=False)
class TrainingRows:
    """Clean inputs and outputs, with each row's run. `training_rows` reads them."""

    #: Floats. A categorical column holds the position of each row's level in `levels`.
    x: pd.DataFrame
    y: pd.DataFrame
    levels: dict[str, tuple[str, ...]]
    #: Each row's position in `run_labels`, or None if no runs were declared.
    runs: np.ndarray | None
    run_labels: tuple[str, ...]
    #: Where each row stood in the user's `X`, which may have had empty rows.
    positions: np.ndarray


def training_rows(X: Any, Y: Any, *, runs: Any = None, allow_missing_outputs: bool = False) -> TrainingRows:
    """Read the tables that a model learns from. Text columns of `X` are categorical inputs."""
    frame, labels = split_runs(X, runs, "X")
    frame = named_table(frame, "X")
    levels = {name: found for name in frame if (found := column_levels(frame[name], f"Column {name!r} of X"))}
    x = numeric_table(frame, "X", keep_empty_rows=True, levels=levels)
    # As a column, the positions lose the same empty rows as the inputs.
    position = max(x.columns, key=len) + " position"
    x[position] = np.where(x.notna().any(axis=1), np.arange(len(x)), np.nan)
    x, y = paired_tables(x, Y, allow_missing_outputs=allow_missing_outputs)
    positions = x.pop(position).to_numpy(dtype=int)
    if labels is None:
        return TrainingRows(x, y, levels, None, (), positions)
    return TrainingRows(x, y, levels, *number_runs(labels.iloc[positions]), positions)


def split_runs(table: Any, runs: Any, role: str) -> tuple[pd.DataFrame, pd.Series | None]:
    """Read `runs=`, which names a column of `table` or holds a label for each of its rows.

    Returns the table without that column, and each row's label as text, or NaN where it has none.
    """
    # As an input too, text labels would leave no new run to predict. Numbers may well be both.
    is_text = isinstance(runs, pd.Series) and isinstance(runs.name, str) and holds_text(runs)
    if is_text and runs.equals(as_frame(table, role).get(runs.name)):
        runs = runs.name
    frame, labels = split_column(table, runs, "runs", role)
    return frame, None if labels is None else as_labels(labels)


def number_runs(labels: pd.Series) -> tuple[np.ndarray, tuple[str, ...]]:
    """Each row's run, numbered from 0 in order of appearance, and the runs' labels."""
    numbers, distinct = pd.factorize(labels)
    if (numbers < 0).any():
        raise DataError(
            f"runs has no label for row {labels.index[numbers.argmin()]}. Fill it or drop the row."
        )
    return numbers, tuple(distinct)
