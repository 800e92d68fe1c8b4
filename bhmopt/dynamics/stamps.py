"""Time stamps as people save them, turned into numbers."""

import warnings
from contextlib import suppress
from typing import Any

import numpy as np
import pandas as pd
from pandas.tseries.api import guess_datetime_format

from bhmopt.errors import DataError
from bhmopt.tables import as_text, numeric_table

DAY = 86_400.0
_NUMBER = r"[-+\N{MINUS SIGN}]?\d*[.,]?\d*([eE][-+]?\d+)?"
_CLOCK = r"\d+:\d\d(:\d\d)?([.,]\d+)?"
_MONTH = r"[-/.]([0-3]?\d|(?i:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec))[-/.]"
_DATE = rf"(\d{{4}}{_MONTH}[0-3]?\d|[0-3]?\d{_MONTH}(19|20)?\d\d)([ T,].*)?"
_DURATION = r"-?\d+ days? .*"


def holds_times(index: pd.Index) -> bool:
    """Whether an index is made of dates, clock times or durations, parsed or still text."""
    if index.dtype.kind in "mM" or isinstance(index, pd.PeriodIndex):
        return True
    return not pd.api.types.is_numeric_dtype(index) and _mostly(index, f"{_CLOCK}|{_DATE}|{_DURATION}")


def is_clock(stamps: pd.Series) -> bool:
    """Whether the stamps are times of day with no date, which cannot show on which day they were taken."""
    return stamps.dtype.kind not in "iufmM" and _mostly(stamps, _CLOCK)


def _mostly(values: pd.Index | pd.Series, pattern: str) -> bool:
    """Most, and not all, so that one mistyped stamp is reported and does not hide the others."""
    text = as_text(pd.Series(values).dropna())
    return len(text) > 0 and text.str.fullmatch(pattern).mean() > 0.5


def parse_stamps(
    stamps: pd.Series, role: str, run: np.ndarray | None = None, *, only_order: bool = False
) -> pd.Series:
    """The stamps as numbers, datetimes or durations.

    Text that can be read in two ways is refused, unless both give the same intervals within each `run` or,
    with `only_order`, the same order.
    """
    if isinstance(stamps.dtype, pd.PeriodDtype):
        stamps = stamps.dt.to_timestamp()
    _refuse_unread(stamps, stamps.isna(), role)
    if stamps.dtype.kind in "mM":
        return (pd.to_datetime if stamps.dtype.kind == "M" else pd.to_timedelta)(stamps.astype(object))
    if stamps.dtype.kind in "iu":
        return stamps.astype(np.int64)
    text = as_text(stamps)
    _refuse_unread(stamps, text == "", role)
    if stamps.dtype.kind == "f" or _mostly(text, _NUMBER):
        numbers = stamps if stamps.dtype.kind == "f" else text
        return numeric_table(numbers.to_frame("time"), role)["time"]
    run = np.zeros(len(text), int) if run is None else run
    if _mostly(text, f"{_CLOCK}|{_DURATION}"):
        return _durations(text, role, run, only_order)
    return _dates(text, role, run, only_order)


def read_stamps(stamps: pd.Series, role: str, *, only_order: bool = False) -> tuple[np.ndarray, bool]:
    """The stamps as numbers since the earliest, and whether these are known to be seconds."""
    times = parse_stamps(stamps, role, only_order=only_order)
    return elapsed(times, times.min()), times.dtype.kind in "mM"


def elapsed(times: pd.Series, origin: Any) -> np.ndarray:
    """Parsed stamps since `origin`: in seconds, unless they are plain numbers."""
    since = times - origin
    return (since.dt.total_seconds() if times.dtype.kind in "mM" else since).to_numpy(dtype=float)


def read_start(start: float | str, times: pd.Series, unit_seconds: float) -> Any:
    """`start` on the clock of the parsed `times`."""
    with suppress(ValueError, TypeError):
        if times.dtype.kind == "m":
            return pd.Timedelta(start) if isinstance(start, str) else pd.Timedelta(start * unit_seconds, "s")
        if times.dtype.kind != "M":
            return float(start)
        moment = pd.to_datetime(start, format="ISO8601") if isinstance(start, str) else None
        if moment is not None and (moment.tz is None) == (times.dt.tz is None):
            return moment
    raise DataError(
        f"start={start!r} is not on the clock of the log, whose first time is {times.min()}. Give start= in "
        "that form. For runs that start on different dates, give each row's time since its run started."
    )


def _durations(text: pd.Series, role: str, run: np.ndarray, only_order: bool) -> pd.Series:
    unclear = text.str.fullmatch(r"\d+:\d\d")
    # A stopwatch that passes an hour, or that shows fractions of a second, says what its short stamps are.
    if unclear.all() and not only_order:
        raise DataError(
            f"{role} has times such as {text.iloc[-1]!r}, which may be hours and minutes, or minutes and "
            "seconds. Write all three: add ':00' after each stamp for the first, or '00:' before it for the "
            "second."
        )
    whole = text + ":00" if unclear.all() else text.str.replace(",", ".")
    durations = pd.to_timedelta(
        whole.str.replace(r"^(\d+:\d\d(\.\d+)?)$", r"0:\1", regex=True), errors="coerce"
    )
    _refuse_unread(text, durations.isna(), role)
    seconds = durations.dt.total_seconds()
    if is_clock(text) and seconds.max() < DAY:
        seconds = seconds.groupby(run).transform(_past_midnight, role)
    return pd.to_timedelta(seconds, unit="s")


def _past_midnight(clock: pd.Series, role: str) -> np.ndarray:
    """One run's times of day, in the order of its rows, as seconds since the start of its first day."""
    if clock.is_monotonic_increasing:
        return clock.to_numpy()
    seconds = np.unwrap(clock, period=DAY)
    steps = np.diff(pd.unique(seconds))
    if np.ptp(seconds) > DAY / 2 and steps.min() < 0 < steps.max():
        raise DataError(
            f"The clock times of {role} are out of order and have no date, so their days are unknown. Add "
            "the date to each, or name the runs with runs=."
        )
    return seconds - DAY * (seconds.min() // DAY)


def _dates(text: pd.Series, role: str, run: np.ndarray, only_order: bool) -> pd.Series:
    # Stamps with an offset from UTC may have two, for summer and winter.
    utc = bool(text.str.fullmatch(r".*:\d\d([.,]\d+)? ?(Z|UTC|GMT|[-+]\d\d:?(\d\d)?)").any())
    with suppress(ValueError):
        return pd.to_datetime(text, format="ISO8601", utc=utc)
    readings = []
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # pandas' advice on dayfirst
        for dayfirst in (False, True):
            form = guess_datetime_format(text.iloc[0], dayfirst)
            dates = pd.to_datetime(text, format=form, utc=utc, errors="coerce") if form else None
            if dates is not None and dates.notna().all():
                readings.append(dates)
        # One format for all rows is a hundred times quicker, where there is one.
        for dayfirst in () if readings else (False, True):
            readings.append(pd.to_datetime(text, format="mixed", dayfirst=dayfirst, utc=utc, errors="coerce"))
            _refuse_unread(text, readings[-1].isna(), role)
    month_first, day_first = readings[0], readings[-1]
    first, second = (dates.groupby(run) for dates in (month_first, day_first))
    if only_order:
        alike = first.rank().equals(second.rank())
    else:
        alike = (month_first - first.transform("min")).equals(day_first - second.transform("min"))
    # Points separate only dates that start with the day.
    if text.str.match(r"\d\d?\.\d").all():
        return day_first
    if alike:
        return month_first
    settled = [dates for dates in readings if _crosses_midnight(dates, run)]
    if len(settled) != 1:
        raise DataError(
            f"{role} has dates such as {text.iloc[-1]!r}, which may start with the day or with the month. "
            "Convert them with pd.to_datetime(..., dayfirst=True) or dayfirst=False."
        )
    return settled[0]


def _crosses_midnight(dates: pd.Series, run: np.ndarray) -> bool:
    """Whether rows run on into the next day, which they cannot do if day and month are swapped."""
    order = np.lexsort([elapsed(dates, dates.min()), run])
    ordered, within = dates.iloc[order], np.diff(run[order]) == 0
    intervals = np.diff(elapsed(ordered, ordered.min()))[within]
    new_day = (np.diff(ordered.dt.day_of_year) != 0)[within]
    return bool(np.any(intervals[new_day] < DAY))


def _refuse_unread(stamps: pd.Series, unread: pd.Series, role: str) -> None:
    if unread.any():
        row = int(unread.to_numpy().argmax())
        raise DataError(
            f"Row {stamps.index[row]} of {role} has {stamps.iloc[row]!r} for its time, which is not a "
            "number, a date or a clock time. Correct it or drop the row."
        )
