"""When a table's rows were measured, and where other times lie among them."""

from dataclasses import dataclass, replace
from datetime import timedelta, timezone
from typing import Any, Self

import numpy as np
import pandas as pd

from bhmopt.calibration.decades import with_knees
from bhmopt.calibration.readings import Readings, time_span
from bhmopt.data.columns import as_frame, split_column
from bhmopt.data.stamps import elapsed, holds_times, parse_stamps
from bhmopt.errors import DataError, ModelError
from bhmopt.gp.limits import MAX_ROWS
from bhmopt.storage import stored

_KINDS = {"M": "dates", "m": "durations"}
_STRAY = 3  # spans of the data


@stored("Clock", "times kind offset column required chosen")
@dataclass(frozen=True, eq=False)
class Clock:
    #: Of the data's rows. Dates are in seconds since 1970, and durations in seconds.
    times: np.ndarray
    #: "dates", "durations" or "numbers".
    kind: str
    #: The seconds by which the dates' time zone is ahead of UTC, if they have one.
    offset: float | None
    #: The column that held the times, and so holds those of new rows.
    column: str | None
    #: Whether the user gave `time=`, so that new data must have times too.
    required: bool
    #: The time that `at` has fixed.
    chosen: float | None = None

    @classmethod
    def of(cls, stamps: pd.Series, *, required: bool) -> Self:
        parsed = _parsed(stamps, "X")
        kind = _KINDS.get(parsed.dtype.kind, "numbers")
        ahead = parsed.max().utcoffset() if kind == "dates" else None
        offset = None if ahead is None else ahead.total_seconds()
        column = stamps.name if isinstance(stamps.name, str) else None
        return cls(elapsed(parsed, _origin(kind, offset)), kind, offset, column, required)

    @property
    def now(self) -> float:
        """The time of a row that has none."""
        return self.times.max() if self.chosen is None else self.chosen

    def scaled(self, times: Any) -> Any:
        """In spans of the data, from 0 at the latest row. Rows of one moment show no drift."""
        return (times - self.times.max()) / time_span(self.times)

    @property
    def strays(self) -> np.ndarray:
        """Which rows lie so far from the others in time that a typo is likely."""
        return np.abs(self.times - np.median(self.times)) > _STRAY * time_span(self.times)

    def stamps(self, times: Any) -> pd.Series:
        """`times` in the form that the user gave."""
        series = pd.Series(times, name=self.column)
        if self.kind == "numbers":
            return series
        return pd.to_timedelta(series, unit="s") + _origin(self.kind, self.offset)

    def read(self, stamps: pd.Series, role: str) -> np.ndarray:
        """`stamps` on this clock. A date with no time zone is in that of the data."""
        parsed = _parsed(stamps, role)
        origin = _origin(self.kind, self.offset)
        kind = _KINDS.get(parsed.dtype.kind, "numbers")
        has_zone = kind == "dates" and parsed.dt.tz is not None
        if kind != self.kind or (has_zone and self.offset is None):
            raise DataError(
                f"{role} gives the time {stamps.iloc[0]}, but the model's times are {self.kind} such as "
                f"{self.stamps(self.now)[0]}. Give it in that form."
            )
        if kind == "dates" and not has_zone:
            parsed = parsed.dt.tz_localize(origin.tz)
        return elapsed(parsed, origin)

    def of_rows(self, X: Any, time: Any = None) -> np.ndarray:
        """Each row's time, or NaN: from `time`, the column that held the times before, or the index."""
        frame = as_frame(X, "X")
        names = [str(name).strip() for name in (*frame.columns, *frame.index.names)]
        if time is None and self.column in names:
            time = self.column
        elif time is None and self.kind != "numbers" and holds_times(frame.index):
            time = frame.index
        times = np.full(len(frame), np.nan)
        stamps = split_column(frame, time, "time", "X")[1]
        if stamps is not None and stamps.notna().any():
            times[stamps.notna()] = self.read(stamps.dropna(), "X")
        return times


def timed_readings(
    X: Any, Y: Any, *, time: Any, may_drift: bool = True, **options: Any
) -> tuple[Readings, Clock | None]:
    """`Readings.of`, with each row's time if it has one and the method `may_drift`."""
    if time is not None and not may_drift:
        raise ModelError('The sequential scheme has no time. Use method="joint".')
    X, stamps = split_time(X, time) if may_drift else (X, None)
    readings = Readings.of(X, Y, **options)
    readings = with_knees(readings) if may_drift else readings
    if stamps is None or (time is None and len(readings.x) > MAX_ROWS):
        return readings, None
    clock = Clock.of(stamps.iloc[readings.tables.positions], required=time is not None)
    if np.ptp(clock.times):
        readings = replace(readings, tables=replace(readings.tables, time=clock.times - clock.times.min()))
    return readings, clock


def split_time(X: Any, time: Any) -> tuple[pd.DataFrame, pd.Series | None]:
    """`X` without a column that `time` names, and the stamps: from `time`, or else an index of dates."""
    frame = as_frame(X, "X")
    # A table of a system's one-step errors is a log, whose states say what has changed.
    if time is None and "time_order" not in frame.attrs and holds_dates(frame.index):
        time = frame.index
    # Dates cannot be an input too. Numbers may well be both.
    is_column = isinstance(time, pd.Series) and time.equals(frame.get(time.name))
    if is_column and not pd.api.types.is_numeric_dtype(time):
        time = time.name
    return split_column(frame, time, "time", "X")


def holds_dates(index: pd.Index) -> bool:
    """Clock times and durations are no calendar: they often start again in each run."""
    if index.dtype.kind == "m" or not holds_times(index):
        return False
    return parse_stamps(index.dropna().to_series(), "X", only_order=True).dtype.kind == "M"


def _parsed(stamps: pd.Series, role: str) -> pd.Series:
    parsed = parse_stamps(stamps, role)
    # A log needs only its intervals, and so may leave open which day it was.
    if parsed.dtype.kind == "M" and (parsed.dt.day <= 12).all() and parsed.dt.date.nunique() == 1:
        may_swap = stamps.astype(str).str.match(r"\d\d?[-/]\d\d?[-/]") & (parsed.dt.day != parsed.dt.month)
        if may_swap.any():
            raise DataError(
                f"{role} has the date {stamps.iloc[0]!r}, which may start with the day or with the month. "
                "Write it as year-month-day."
            )
    return parsed


def _origin(kind: str, offset: float | None) -> Any:
    if kind == "dates":
        return pd.Timestamp(0, unit="s", tz=None if offset is None else timezone(timedelta(seconds=offset)))
    return pd.Timedelta(0) if kind == "durations" else 0
