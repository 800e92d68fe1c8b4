"""The order of the rows: by run and time where those are known, and otherwise by their values alone."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from scipy.constants import golden

from bhmopt.data.columns import split_column
from bhmopt.data.dataset import training_rows
from bhmopt.data.stamps import holds_times, read_stamps


@dataclass(frozen=True, eq=False)
class OrderedRows:
    """Clean tables, in an order that does not depend on the one that they came in."""

    x: pd.DataFrame
    y: pd.DataFrame
    levels: dict[str, tuple[str, ...]]
    #: Each row's run, numbered from 0 and rising. All are 0 if none were declared.
    runs: np.ndarray
    #: Whether the rows of a run are in time order.
    timed: bool
    #: Where each row stood in the user's table.
    positions: np.ndarray
    declared_runs: int

    @property
    def sequential(self) -> bool:
        """Whether neighbouring rows may share their errors."""
        return self.timed or bool(self.runs.any())


def ordered_rows(X: Any, Y: Any, runs: Any, time: Any) -> OrderedRows:
    frame, stamps = split_column(X, time, "time", "X")
    if stamps is None:
        stamps, runs = _own_time(frame, runs)
    rows = training_rows(frame, Y, runs=runs)
    run = np.zeros(len(rows.x), dtype=int)
    if rows.runs is not None:
        run = np.argsort(np.argsort(rows.run_labels))[rows.runs]
    order = np.lexsort([*rows.y.to_numpy().T[::-1], *rows.x.to_numpy().T[::-1]])
    # Golden-ratio steps spread each stretch of the result evenly over the sorted rows, even on a grid.
    order = order[np.argsort(np.arange(len(order)) * golden % 1)]
    keys = (
        [run] if stamps is None else [read_stamps(stamps.iloc[rows.positions], "X", only_order=True)[0], run]
    )
    order = order[np.lexsort([key[order] for key in keys])]
    x, y = rows.x.iloc[order], rows.y.iloc[order]
    return OrderedRows(
        x, y, rows.levels, run[order], stamps is not None, rows.positions[order], len(rows.run_labels)
    )


def _own_time(frame: pd.DataFrame, runs: Any) -> tuple[pd.Series | None, Any]:
    """The time and runs that a table carries itself: from `System.mismatch`, or in an index of dates."""
    index, marks = frame.index, frame.attrs
    if "time_order" not in marks:
        return pd.Series(index, index=index) if holds_times(index) else None, runs
    by_index = marks["time_order"] == "index" and index.is_unique
    rank = np.argsort(index.argsort()) if by_index else np.arange(len(index))
    lengths = marks.get("run_lengths", [])
    if runs is None and sum(lengths) == len(index):
        runs = np.repeat(np.arange(len(lengths)), lengths)[rank]
    return pd.Series(rank, index=index), runs
