"""A plant's log: its rows, run by run and in time order. Every call that takes a log comes through here."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import Any, Self

import numpy as np
import pandas as pd

from bhmopt.data.cells import is_blank
from bhmopt.data.censoring import split_sides, with_side_columns
from bhmopt.data.clocks import JITTER, LEAST_DISORDER, log_stamps, refuse_unnamed_clock
from bhmopt.data.columns import as_frame, named_table
from bhmopt.data.dataset import Dataset, number_runs, split_runs
from bhmopt.data.replicates import refuse_mixed_runs
from bhmopt.data.stamps import elapsed, is_clock, parse_stamps, read_start
from bhmopt.data.tables import numeric_table
from bhmopt.errors import DataError

# A period that is off by this share puts the same error into every gain, which is less than a fit's own.
_PERIOD_TOLERANCE = 0.02


@dataclass(frozen=True, eq=False, kw_only=True)
class Log(Dataset):
    """A `Dataset` run by run and in time order, with no copy of a row. `x` may have gaps too."""

    #: Since the run's start, in the unit of the model's `dt`. Replicates have the same time.
    time: np.ndarray
    #: What each run's clock shows at its start, in that unit. A date counts as 0.
    clock: np.ndarray
    dt: float
    #: The labels of the user's rows, in their order and without blank lines, and the row of `table` for each.
    index: pd.Index
    order: np.ndarray

    @classmethod
    def from_table(
        cls,
        table: pd.DataFrame,
        readings: Sequence[str],
        *,
        run: np.ndarray,
        labels: tuple[str, ...],
        time: np.ndarray,
        dt: float,
    ) -> Self:
        """The rows of a clean `table`, sorted. Its `readings` are the outputs. Every clock starts at 0."""
        measured = table.columns.isin(readings)
        order = np.lexsort([time, run])
        return cls(
            x=table.loc[:, ~measured],
            y=table.loc[:, measured],
            run=run,
            labels=labels,
            time=time,
            positions=np.arange(len(table)),
            noise_sd=np.full((len(table), measured.sum()), np.nan),
            censored=np.zeros((len(table), measured.sum()), dtype=int),
            clock=np.zeros(len(labels)),
            dt=dt,
            index=table.index,
            order=order.argsort(),
        ).take(order)

    @cached_property
    def table(self) -> pd.DataFrame:
        """The inputs beside the readings."""
        return pd.DataFrame(np.hstack([self.x, self.y]), self.x.index, [*self.x, *self.y])

    @property
    def sides(self) -> pd.DataFrame:
        """`censored`, labelled like the readings."""
        return pd.DataFrame(self.censored, self.y.index, self.y.columns)

    def with_table(self, table: pd.DataFrame) -> Self:
        return replace(self, x=table[self.x.columns], y=table[self.y.columns])

    @property
    def period(self) -> float:
        """The usual interval between times."""
        return float(self._usual_intervals().mean())

    def steps(self) -> np.ndarray:
        """Whether each row but the last is followed, in its run, by the row one sample later."""
        return (np.diff(self.run) == 0) & (np.abs(np.diff(self.time) - self.dt) <= JITTER * self.dt)

    def check_period(self, role: str = "log") -> None:
        dt = self.dt
        usual = self._usual_intervals()
        if abs(usual.mean() - dt) > _PERIOD_TOLERANCE * dt + 2 * usual.std() / np.sqrt(len(usual)):
            raise DataError(
                f"The rows of {role} are {usual.mean() / dt:.3g} times dt = {dt:g} apart. Times that are "
                "numbers must be in the unit of dt. Convert them, resample it to one row every dt, or give "
                "the system this dt. If it holds several runs, name them with runs=."
            )

    def _usual_intervals(self) -> np.ndarray:
        intervals = np.diff(self.time)[np.diff(self.run) == 0]
        ordered = np.sort(intervals[intervals > 0])
        if not len(ordered):
            return np.array([self.dt])
        above, below = (np.searchsorted(ordered, ordered * (1 + side * JITTER)) for side in (1, -1))
        commonest = np.argmax(above - below)
        usual = ordered[below[commonest] : above[commonest]]
        # That window may sit to one side of the jitter, so take another about its middle.
        return ordered[np.abs(ordered / usual[len(usual) // 2] - 1) <= JITTER]

    def without_copies(self, original: np.ndarray) -> Self:
        """`original` holds the row that stands for each row, which is itself unless it is a copy."""
        kept, position = np.unique(original, return_inverse=True)
        runs, run = np.unique(self.run[kept], return_inverse=True)
        return replace(
            self.take(kept),
            order=position[self.order],
            run=run,
            labels=tuple(self.labels[number] for number in runs),
            clock=self.clock[runs],
        )


def read_log(
    log: Any,
    columns: Sequence[str],
    *,
    dt: float,
    unit_seconds: float | None = None,
    time: Any = None,
    runs: Any = None,
    start: float | str | None = None,
    readings: Sequence[str] = (),
    replicates: bool = True,
    known: Sequence[str] = (),
    role: str = "log",
    allow_censored: bool = False,
    detection_limits: Any = None,
) -> Log:
    """Read the `columns` of `log`. `time` and `runs` each name a column or the index, or hold a value a row.

    By default the time is an index or a column that holds dates, or that is called time. With no time, rows
    are `dt` apart. Runs begin at `start`, or else at their first row. With `replicates`, the columns in
    `readings` may have several values at one time. A column whose name is `known` is not taken for a clock.
    """
    frame = as_frame(log, role)
    signed = [name for name in readings if name in columns and allow_censored]
    cells = with_side_columns(named_table(frame, role, columns=columns), signed)
    sides = list(cells.columns.difference(list(columns)))
    readings = [*readings, *sides]
    table = numeric_table(
        cells if sides else frame, role, columns=list(cells), allow_missing=True, keep_empty_rows=True
    )
    stamps = log_stamps(frame, time, columns, unit_seconds, role)
    labels = split_runs(log, runs, role)[1]
    keys = [values for values in (stamps, labels) if values is not None]
    rows = np.flatnonzero(~_blank_lines(frame, table, keys, readings))
    table = table.iloc[rows]
    run, names = number_runs(labels, rows)
    if stamps is None:
        run, run_labels, times = _untimed(table, rows, run, names, dt, role)
        refuse_unnamed_clock(frame.iloc[rows], [*columns, *known], run, times, dt, role)
        origin = 0.0 if start is None else read_start(start, pd.Series([0.0]), 1.0)
        read = Log.from_table(table, readings, run=run, labels=run_labels, time=times - origin, dt=dt)
        read = _without_repeated_runs(replace(read, clock=read.clock + origin), bool(names), role)
    else:
        stamps = stamps.iloc[rows]
        times, clock = _run_times(stamps, run, start, unit_seconds, role)
        if (dateless := is_clock(stamps)) or time is None:
            _refuse_restart(table, run, times, dateless, role)
        read = Log.from_table(table, readings, run=run, labels=names or ("0",), time=times, dt=dt)
        read = _one_setting_a_time(replace(read, clock=clock), replicates, stamps.iloc[read.positions], role)
    for row in np.flatnonzero(read.time < 0)[:1]:
        raise DataError(
            f"Row {read.table.index[row]} of {role} is before start={start!r}, where the states are first "
            "known. Drop the earlier rows, or give an earlier start=."
        )
    y, censored = split_sides(read.y, detection_limits)
    noise_sd = read.noise_sd[:, : y.shape[1]]
    return replace(read, y=y, censored=censored, noise_sd=noise_sd, positions=rows[read.positions])


def _blank_lines(
    frame: pd.DataFrame, table: pd.DataFrame, keys: list[pd.Series], readings: Sequence[str]
) -> np.ndarray:
    """Rows with no value, and with no time or run either. With neither given, the wholly empty rows."""
    empty = table.isna().all(axis=1).to_numpy()
    if keys and empty.any():
        return empty & np.any([is_blank(key) for key in keys], axis=0)
    # With no input to be missing too, an empty row is one in which nothing was sampled.
    if not empty.any() or table.columns.isin(readings).all():
        return np.zeros(len(table), dtype=bool)
    return np.all([is_blank(column) for _, column in frame.items()], axis=0)


def _run_times(
    stamps: pd.Series, run: np.ndarray, start: float | str | None, unit_seconds: float | None, role: str
) -> tuple[np.ndarray, np.ndarray]:
    """Each row's time since its run's start, and each run's clock then, in the unit of `dt`."""
    times = parse_stamps(stamps, role, run).reset_index(drop=True)
    if times.dtype.kind not in "mM":
        unit_seconds = 1.0
    elif unit_seconds is None:
        raise DataError(
            f"{role} is stamped with dates or durations, such as {stamps.iloc[-1]}, and the system does not "
            "say what unit dt is in. Give it time_unit=, as in bo.System(..., time_unit='min'), or "
            "give time= a column of numbers in the unit of dt."
        )
    origins = times.groupby(run).transform("min")
    if start is not None:
        origins = pd.Series(read_start(start, times, unit_seconds), times.index)
    first = origins.groupby(run).first()
    clock = np.zeros(len(first)) if times.dtype.kind == "M" else elapsed(first, 0 * first)
    return elapsed(times, origins) / unit_seconds, clock / unit_seconds


def _refuse_restart(
    table: pd.DataFrame, run: np.ndarray, times: np.ndarray, dateless: bool, role: str
) -> None:
    """A clock that mostly rises but starts again may mark new runs, new days or replicates."""
    rows = pd.DataFrame(np.column_stack([run, times, table]), table.index)
    if not (dateless or rows.duplicated([0, 1]).any()):
        return
    rows = rows.drop_duplicates()
    steps = rows.groupby(0)[1].diff()
    falls = (steps < 0).to_numpy()
    if 0 < falls.sum() < LEAST_DISORDER * steps.count():
        raise DataError(
            f"The time of {role} starts again in row {rows.index[falls.argmax()]}. If a new run begins "
            f"there, name the runs with runs=. {'If a new day does, add the dates. ' * dateless}If the rows "
            "belong to one run, sort them by time."
        )


def _one_setting_a_time(log: Log, replicates: bool, stamps: pd.Series, role: str) -> Log:
    """Exports that overlap repeat rows, and some give each sensor its own row. Both make one row.

    With `replicates`, rows whose readings differ stay. If all of them are there twice, half are copies.
    """
    first = np.append(True, (np.diff(log.run) != 0) | (np.diff(log.time) != 0))
    if first.all():
        return log
    table = log.table
    moment = first.cumsum() - 1
    groups = table.groupby(moment)
    differs = (groups.max() > groups.min()).to_numpy(dtype=bool)
    is_reading = table.columns.isin(log.y.columns) & replicates
    for group, column in np.argwhere(differs & ~is_reading)[:1]:
        raise DataError(
            f"{role} has different values of {table.columns[column]!r} at the time "
            f"{stamps[first].iloc[group]}. If it holds several runs, give runs=. If the clock was "
            "put back, give the stamps their time zone. Otherwise keep one row for that time."
        )
    replicated = differs.any(axis=1)[moment]
    if len(log.labels) == 1:
        for name in table.columns[is_reading]:
            refuse_mixed_runs(table[name][replicated], log.time[replicated], role)
    table = table.where(np.outer(replicated, is_reading), groups.transform("first"))
    rows = pd.Series(np.arange(len(table)))
    alike = rows.groupby([moment, *table.to_numpy().T], dropna=False).ngroup().to_numpy()
    copies = np.gcd.reduceat(np.bincount(alike)[alike], np.flatnonzero(first))[moment]
    reading = rows.groupby(alike).cumcount() % (np.bincount(alike)[alike] // copies)
    original = rows.groupby([alike, reading]).transform("first").to_numpy()
    return log.with_table(table).without_copies(original)


def _untimed(
    table: pd.DataFrame, rows: np.ndarray, codes: np.ndarray, names: tuple[str, ...], dt: float, role: str
) -> tuple[np.ndarray, tuple[str, ...], np.ndarray]:
    """Each row's run, the runs' labels, and each row's time.

    A blank line or another label starts a run. Row numbers that skip show that rows were dropped.
    """
    samples = np.ones(len(rows) - 1)
    if table.index.dtype.kind in "iu":
        skips = np.diff(table.index.to_numpy(dtype=np.int64))
        within = skips[np.diff(codes) == 0]
        if (
            len(within) > 3
            and table.index.is_unique
            and abs(np.mean(within < 0) - 0.5) < 0.5 - LEAST_DISORDER
        ):
            raise DataError(
                f"{role} has no times, and its row numbers are shuffled. Name its times with time=, or use "
                "sort_index(); or, if the rows are in time order, reset_index(drop=True)."
            )
        for direction in (1, -1):
            if 2 * np.sum(skips == direction) > len(skips):
                samples = direction * skips
    starts = np.append(True, (np.diff(rows) > 1) | (np.diff(codes) != 0) | (samples <= 0))
    run = starts.cumsum() - 1
    labels = tuple(names[code] if names else str(number) for number, code in enumerate(codes[starts]))
    steps = np.append(0, samples.cumsum())
    return run, labels, dt * (steps - steps[starts][run])


def _without_repeated_runs(log: Log, labelled: bool, role: str) -> Log:
    """With no times, a log that was appended to itself shows only in readings that recur exactly."""
    values = np.column_stack([log.time, log.table])
    original = np.arange(len(values))
    firsts: dict[tuple[str, bytes], int] = {}
    for run, (first, end) in enumerate(pairwise(np.searchsorted(log.run, np.arange(len(log.labels) + 1)))):
        if (log.y.iloc[first:end].nunique() <= 2).all():
            continue
        key = (log.labels[run] * labelled, values[first:end].tobytes())
        original[first:end] += firsts.setdefault(key, first) - first
        if period := _repeat_length(values[first:end, 1:]):
            raise DataError(
                f"From row {log.table.index[first + period]} on, {role} repeats its earlier rows exactly. "
                "Drop the copy or, if the plant did repeat itself, give the rows' times with time=."
            )
    return log.without_copies(original)


def _repeat_length(rows: np.ndarray) -> int:
    """After how many `rows` they start again, to recur at least once in full. Otherwise 0."""
    period = rows.tobytes().find(rows[: len(rows) // 2].tobytes(), 1) // rows[0].nbytes
    repeats = 0 < period <= len(rows) // 2 and np.array_equal(rows[period:], rows[:-period], equal_nan=True)
    return period if repeats else 0
