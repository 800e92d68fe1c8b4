"""The rows that a model learns from, with their runs and times."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
import pandas as pd
from scipy.constants import golden

from bhmopt.checks import real_number
from bhmopt.data.cells import as_labels, column_levels, holds_text
from bhmopt.data.censoring import split_sides, with_side_columns
from bhmopt.data.columns import as_frame, named_table, split_column
from bhmopt.data.stamps import holds_times, read_stamps
from bhmopt.data.tables import numeric_table, paired_tables
from bhmopt.errors import DataError, ModelError, listing


@dataclass(frozen=True, eq=False, kw_only=True)
class Dataset:
    """What was set and what was measured, as floats with the user's row labels. Every learner reads one."""

    #: A categorical column holds the position of each row's level in `levels`.
    x: pd.DataFrame
    #: NaN where an output was not measured.
    y: pd.DataFrame
    levels: dict[str, tuple[str, ...]] = field(default_factory=dict)
    #: Each row's position among the runs' `labels`. With no labels, all are 0.
    run: np.ndarray
    labels: tuple[str, ...]
    #: Numbers that put the rows of a run in time order, if that is known.
    time: np.ndarray | None
    #: Where each row stood in the user's table, which may have had empty rows.
    positions: np.ndarray
    #: The known standard deviation of each entry of `y`, or NaN.
    noise_sd: np.ndarray
    #: −1 where the value is only known to be at most that in `y`, 1 where at least, and otherwise 0.
    censored: np.ndarray

    @staticmethod
    def of(
        X: Any,
        Y: Any,
        *,
        runs: Any = None,
        time: Any = None,
        noise_sd: Any = None,
        allow_missing_outputs: bool = False,
        allow_censored: bool = False,
        detection_limits: Any = None,
    ) -> "Dataset":
        """`runs` and `time` each name a column of `X` or hold a value a row. Text inputs are categorical."""
        frame, stamps = split_column(X, time, "time", "X")
        frame, row_labels = split_runs(frame, runs, "X")
        frame = named_table(frame, "X")
        levels = {name: column_levels(frame[name], f"Column {name!r} of X") for name in frame}
        levels = {name: texts for name, texts in levels.items() if texts}
        x = numeric_table(frame, "X", keep_empty_rows=True, levels=levels)
        # As a column, the positions lose the same empty rows as the inputs.
        position = max(x.columns, key=len) + " position"
        x[position] = np.where(x.notna().any(axis=1), np.arange(len(x)), np.nan)
        if allow_censored:
            Y = with_side_columns(named_table(Y, "Y"))
        x, y = paired_tables(x, Y, allow_missing_outputs=allow_missing_outputs)
        y, censored = split_sides(y, detection_limits)
        positions = x.pop(position).to_numpy(dtype=int)
        run, labels = number_runs(row_labels, positions, sort=True)
        times = None if stamps is None else read_stamps(stamps.iloc[positions], "X", only_order=True)
        return Dataset(
            x=x,
            y=y,
            levels=levels,
            run=run,
            labels=labels,
            time=times,
            positions=positions,
            noise_sd=_known_noise(noise_sd, X, y, positions),
            censored=censored,
        )

    @property
    def sequential(self) -> bool:
        """Whether neighbouring rows may share their errors."""
        return self.time is not None or bool(self.run.any())

    def take(self, rows: np.ndarray) -> Self:
        """The `rows`, given by position or as a mask."""
        return replace(
            self,
            x=self.x.iloc[rows],
            y=self.y.iloc[rows],
            run=self.run[rows],
            time=None if self.time is None else self.time[rows],
            positions=self.positions[rows],
            noise_sd=self.noise_sd[rows],
            censored=self.censored[rows],
        )

    def in_fixed_order(self) -> Self:
        """By run and time where those are known, and otherwise by the rows' values alone."""
        order = np.lexsort([*self.y.to_numpy().T[::-1], *self.x.to_numpy().T[::-1]])
        # Golden-ratio steps spread each stretch of the result evenly over the sorted rows, even on a grid.
        order = order[np.argsort(np.arange(len(order)) * golden % 1)]
        keys = [self.run] if self.time is None else [self.time, self.run]
        return self.take(order[np.lexsort([key[order] for key in keys])])


def mark_time(X: pd.DataFrame, run: np.ndarray | None = None) -> None:
    """Note on a plain table that its rows are in time order, `run` by run, for `carried_time` to find."""
    X.attrs = {"time_order": "index" if X.index.is_unique and X.index.is_monotonic_increasing else "rows"}
    if run is not None and np.ptp(run):
        X.attrs["run_lengths"] = np.unique(run, return_counts=True)[1].tolist()


def carried_time(X: Any, runs: Any) -> tuple[pd.Series | None, Any]:
    """The time and runs that a table carries itself: from `mark_time`, or in an index of dates."""
    frame = as_frame(X, "X")
    index = frame.index
    if "time_order" not in frame.attrs:
        return pd.Series(index, index=index) if holds_times(index) else None, runs
    by_index = frame.attrs["time_order"] == "index" and index.is_unique
    rank = np.argsort(index.argsort()) if by_index else np.arange(len(index))
    lengths = frame.attrs.get("run_lengths", [])
    if runs is None and sum(lengths) == len(index):
        runs = np.repeat(np.arange(len(lengths)), lengths)[rank]
    return pd.Series(rank, index=index), runs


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


def number_runs(
    labels: pd.Series | None, rows: np.ndarray, *, sort: bool = False
) -> tuple[np.ndarray, tuple[str, ...]]:
    """The run of each of some `rows`, from 0, and the runs' labels: sorted, or in order of appearance."""
    if labels is None:
        return np.zeros(len(rows), dtype=int), ()
    labels = labels.iloc[rows]
    numbers, distinct = pd.factorize(labels, sort=sort)
    if (numbers < 0).any():
        raise DataError(
            f"runs has no label for row {labels.index[numbers.argmin()]}. Fill it or drop the row."
        )
    return numbers, tuple(distinct)


def _known_noise(noise_sd: Any, X: Any, y: pd.DataFrame, positions: np.ndarray) -> np.ndarray:
    """Read `noise_sd`: a number or a value for each row of `X`, or a dict or table of either by output."""
    known = pd.DataFrame(np.nan, y.index, y.columns)
    if isinstance(noise_sd, pd.DataFrame):
        noise_sd = named_table(noise_sd, "noise_sd")
    elif not isinstance(noise_sd, Mapping) and not (
        isinstance(noise_sd, pd.Series) and noise_sd.index.isin(y.columns).any()
    ):
        noise_sd = {} if noise_sd is None else dict.fromkeys(y, noise_sd)
    for name, value in noise_sd.items():
        if name not in y:
            raise ModelError(f"noise_sd names {name!r}, which is none of {listing(y)}.")
        if np.ndim(value) == 0:
            known[name] = real_number(value, f"noise_sd for {name!r}", least=0)
            continue
        column = pd.Series(split_column(X, value, "noise_sd", "X")[1]).to_frame(name)
        sd = numeric_table(column, "noise_sd", allow_missing=True, keep_empty_rows=True)[name].iloc[positions]
        if len(bad := sd[~(sd > 0) & y[name].notna().to_numpy()]):
            raise DataError(
                f"noise_sd of {name!r} must be above 0, but is {bad.iloc[0]} in row {bad.index[0]}."
            )
        known[name] = sd.to_numpy()
    return known.to_numpy(copy=True)
