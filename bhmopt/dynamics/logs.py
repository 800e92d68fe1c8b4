"""A plant's log: its rows, run by run and in time order. Every call that takes a log comes through here."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from bhmopt.dynamics.stamps import DAY, holds_times, read_stamps
from bhmopt.errors import DataError
from bhmopt.tables import listing, number_runs, numeric_table, split_column, split_runs

#: A second, a minute, an hour and a day.
_UNITS = np.array([1.0, 60.0, 3600.0, DAY])
# An interval this near the period is one sample: loggers jitter by less, and a lost sample adds a whole one.
_JITTER = 0.25
# A period that is off by this share puts the same error into every gain, which is less than a fit's own.
_PERIOD_TOLERANCE = 0.02
# Half of a shuffled table's labels fall from one row to the next, and few of those of joined runs do.
_LEAST_DISORDER = 0.3
_TIME_NAME = r"(?i)time(stamp)?([ _]*[(\[]?(s|sec|seconds|min|minutes|h|hr|hours|d|days)[)\]]?)?"


@dataclass(frozen=True, eq=False)
class Log:
    """The `table` has the user's row labels, and NaN where there is no value."""

    table: pd.DataFrame
    #: The position of each row in the user's table.
    rows: np.ndarray
    #: The number of each row's run, and the label of each run.
    run: np.ndarray
    labels: tuple[str, ...]
    #: Since the run's first row, in the units of the model's `dt`.
    time: np.ndarray
    #: The usual interval between rows in those units, and whether it is `dt`.
    period: float
    matches: bool

    def steps(self, dt: float) -> np.ndarray:
        """Whether each row but the last is followed, in its run, by the row one sample later."""
        return (np.diff(self.run) == 0) & (np.abs(np.diff(self.time) - dt) <= _JITTER * dt)

    def check_period(self, dt: float, role: str = "log") -> None:
        if not self.matches:
            raise DataError(
                f"The rows of {role} are {self.period / dt:.3g} times dt = {dt:g} apart, and no choice of "
                "seconds, minutes, hours or days makes the two equal. Resample it to one row every dt, or "
                "give the system this dt. If it holds several runs, name them with runs=."
            )


def read_log(
    log: Any, columns: Sequence[str], *, dt: float, time: Any = None, runs: Any = None, role: str = "log"
) -> Log:
    """Read the `columns` of `log`. `time` and `runs` each name a column or the index, or hold a value a row.

    By default the time is an index or a column that holds dates, or that is called time. With no time, rows
    are `dt` apart.
    """
    table = numeric_table(log, role, columns=columns, allow_missing=True, keep_empty_rows=True)
    if unnamed := time is None:
        time = _evident_times(log, table.index, columns, role)
    stamps, labels = split_column(log, time, "time", role)[1], split_runs(log, runs, role)[1]
    blank = _blank_lines(log, table, [values for values in (stamps, labels) if values is not None])
    rows = np.flatnonzero(~blank)
    codes, names = (np.zeros(len(rows), int), ()) if labels is None else number_runs(labels.iloc[rows])
    if stamps is None:
        return _untimed(table.iloc[rows], rows, codes, names, dt, role)

    numbers, in_seconds = read_stamps(stamps.iloc[rows], role)
    if unnamed and not in_seconds and labels is None:
        codes = _restarts(numbers)
        names = tuple(map(str, range(codes[-1] + 1)))
    order = np.lexsort([numbers, codes])
    rows, codes, numbers = rows[order], codes[order], numbers[order]
    first = np.append(True, (np.diff(codes) != 0) | (np.diff(numbers) != 0))
    table = _merged(table.iloc[rows], first, stamps.iloc[rows], role)
    rows, codes, numbers = rows[first], codes[first], numbers[first]
    intervals = np.diff(numbers)[np.diff(codes) == 0]
    unit, period, matches = _unit(intervals, dt, in_seconds) if len(intervals) else (1.0, dt, True)
    return Log(table, rows, codes, names or ("0",), _since_start(numbers, codes) / unit, period, matches)


def _evident_times(log: Any, index: pd.Index, columns: Sequence[str], role: str) -> pd.Series | None:
    """The index's dates; or dates that mostly differ, unlike a batch's; or numbers that are called time."""
    if holds_times(innermost := index.get_level_values(-1)):
        return pd.Series(innermost, index)
    frame = log if isinstance(log, pd.DataFrame) else pd.DataFrame(log, index)
    others = [column for name, column in frame.items() if str(name).strip() not in columns]
    found = [c for c in others if holds_times(pd.Index(c)) and 2 * c.nunique() > c.count()]
    if not found:
        named = [pd.Series(innermost, index), *others]
        found = [c for c in named if re.fullmatch(_TIME_NAME, str(c.name).strip()) and c.nunique() > 1]
    if len(found) > 1:
        filled = ~np.any([_is_blank(column) for column in found], axis=0)
        shapes = [np.diff(read_stamps(column[filled], role)[0]) for column in found]
        shapes = [shape / np.abs(shape).sum() for shape in shapes]
        if not all(np.allclose(shape, shapes[0], rtol=_JITTER, atol=0) for shape in shapes):
            raise DataError(f"{role} has times in {listing(c.name for c in found)}. Name one with time=.")
    return found[0] if found else None


def _restarts(numbers: np.ndarray) -> np.ndarray:
    """Each row's run, where a clock that nobody named mostly rises but starts again."""
    falls = np.diff(numbers) < 0
    repeats = len(np.unique(numbers)) < len(numbers)
    return np.append(0, np.cumsum(falls & repeats & (falls.sum() < _LEAST_DISORDER * len(falls))))


def _blank_lines(log: Any, table: pd.DataFrame, keys: list[pd.Series]) -> np.ndarray:
    """Rows with no value, and with no time or run either. With neither given, the wholly empty rows."""
    empty = table.isna().all(axis=1).to_numpy()
    if not empty.any():
        return empty
    if keys:
        return empty & np.any([_is_blank(key) for key in keys], axis=0)
    return np.all([_is_blank(column) for _, column in pd.DataFrame(log).items()], axis=0)


def _is_blank(values: pd.Series) -> np.ndarray:
    return (values.isna() | (values.astype(str).str.strip() == "")).to_numpy()


def _untimed(
    table: pd.DataFrame, rows: np.ndarray, codes: np.ndarray, names: tuple[str, ...], dt: float, role: str
) -> Log:
    """A blank line or another label starts a run. Row numbers that skip show that rows were dropped."""
    samples = np.ones(len(rows) - 1)
    if table.index.dtype.kind in "iu":
        skips = np.diff(table.index.to_numpy(dtype=np.int64))
        within = skips[np.diff(codes) == 0]
        if (
            len(within) > 3
            and table.index.is_unique
            and abs(np.mean(within < 0) - 0.5) < 0.5 - _LEAST_DISORDER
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
    return Log(table, rows, run, labels, dt * _since_start(np.append(0, samples.cumsum()), run), dt, True)


def _since_start(numbers: np.ndarray, run: np.ndarray) -> np.ndarray:
    return numbers - numbers[np.searchsorted(run, run)]


def _merged(table: pd.DataFrame, first: np.ndarray, stamps: pd.Series, role: str) -> pd.DataFrame:
    """One row for each stamp. Exports that overlap repeat rows, and some give each sensor its own row."""
    if first.all():
        return table
    groups = table.groupby(first.cumsum())
    for group, column in np.argwhere((groups.max() > groups.min()).to_numpy())[:1]:
        raise DataError(
            f"{role} has different values of {table.columns[column]!r} at the time "
            f"{stamps[first].iloc[group]}. If it holds several runs, give runs=. If the clock was "
            "put back, give the stamps their time zone. Otherwise drop one of the rows."
        )
    return groups.first().set_axis(table.index[first])


def _unit(intervals: np.ndarray, dt: float, in_seconds: bool) -> tuple[float, float, bool]:
    """How many of the stamps' units make one of `dt`'s; the period in those; and whether it is `dt`."""
    ordered = np.sort(intervals)
    above, below = (np.searchsorted(ordered, ordered * (1 + side * _JITTER)) for side in (1, -1))
    commonest = np.argmax(above - below)
    usual = ordered[below[commonest] : above[commonest]]
    # That window may sit to one side of the jitter, so take another about its middle.
    usual = ordered[np.abs(ordered / usual[len(usual) // 2] - 1) <= _JITTER]
    period = float(usual.mean())
    units = _UNITS if in_seconds else np.divide.outer(_UNITS, _UNITS).ravel()
    unit = float(units[np.abs(np.log(period / dt / units)).argmin()])
    standard_error = usual.std() / np.sqrt(len(usual))
    matches = bool(abs(period - dt * unit) <= _PERIOD_TOLERANCE * dt * unit + 2 * standard_error)
    unit = unit if matches or in_seconds else 1.0
    return unit, period / unit, matches
