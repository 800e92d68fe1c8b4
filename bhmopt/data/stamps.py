"""Time stamps as people save them, turned into numbers."""

import warnings
from contextlib import suppress
from typing import Any

import numpy as np
import pandas as pd
from pandas.tseries.api import guess_datetime_format

from bhmopt.data.cells import as_text, is_blank
from bhmopt.data.tables import numeric_table
from bhmopt.errors import DataError

DAY = 86_400.0
_NUMBER = r"[-+\N{MINUS SIGN}]?\d*[.,]?\d*([eE][-+]?\d+)?"
_HALF_DAY = r" ?[AaPp][Mm]"
_CLOCK = rf"\d+:\d\d(:\d\d)?([.,]\d+)?({_HALF_DAY})?"
_MONTH_NAME = r"(?i:(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*)"
_MONTH = rf"([-/.][0-3]?\d[-/.]|[-/. ]{_MONTH_NAME}[-/. ])"
_DAY = rf"(\d{{4}}{_MONTH}[0-3]?\d|([0-3]?\d{_MONTH}|{_MONTH_NAME} [0-3]?\d,? )(19|20)?\d\d)"
_DATE = rf"{_DAY}([ T,].*)?"
_DURATION = r"-?\d+ days? .*"


def holds_times(index: pd.Index) -> bool:
    """Whether an index is made of dates, clock times or durations, parsed or still text."""
    if index.dtype.kind in "mM" or isinstance(index, pd.PeriodIndex):
        return True
    if isinstance(index, pd.MultiIndex) or pd.api.types.is_numeric_dtype(index):
        return False
    return _mostly(index, f"{_CLOCK}|{_DATE}|{_DURATION}")


def is_clock(stamps: pd.Series) -> bool:
    """Whether the stamps are times of day with no date, which cannot show on which day they were taken."""
    return stamps.dtype.kind not in "iufmM" and _mostly(stamps, _CLOCK)


def is_day(stamps: pd.Series) -> bool:
    """Whether the stamps are dates with no time of day."""
    return not pd.api.types.is_numeric_dtype(stamps) and _mostly(stamps, _DAY)


def _mostly(values: pd.Index | pd.Series, pattern: str) -> bool:
    """Most, and not all, so that one mistyped stamp is reported and does not hide the others."""
    filled = pd.Series(values).dropna()
    text = as_text(filled.iloc[:: 1 + len(filled) // 1000])
    return bool(text.str.fullmatch(pattern).mean() > 0.5)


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
        return stamps.astype(object).infer_objects() if isinstance(stamps.dtype, pd.ArrowDtype) else stamps
    if stamps.dtype.kind in "iu":
        return stamps.astype(np.int64)
    if stamps.dtype.kind == "f" or _mostly(stamps, _NUMBER):
        _refuse_unread(stamps, pd.Series(is_blank(stamps)), role)
        return numeric_table(stamps.to_frame("time"), role)["time"]
    text = as_text(stamps)
    _refuse_unread(stamps, text == "", role)
    run = np.zeros(len(text), int) if run is None else run
    if _mostly(text, f"{_CLOCK}|{_DURATION}"):
        return _durations(text, role, run, only_order)
    return _dates(text, role, run, only_order)


def read_stamps(stamps: pd.Series, role: str, *, only_order: bool = False) -> np.ndarray:
    """The stamps as numbers since the earliest."""
    times = parse_stamps(stamps, role, only_order=only_order)
    return elapsed(times, times.min())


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
    if _mostly(text, f".*{_HALF_DAY}"):
        text = _read_dates("2000-01-01 " + text, role, utc=False, dayfirst=False).dt.strftime("%H:%M:%S.%f")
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
    if clock.is_monotonic_increasing or (len(clock) > 2 and clock.is_monotonic_decreasing):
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
    utc = _mostly(text, r".*:\d\d([.,]\d+)? ?(Z|UTC|GMT|[-+]\d\d:?(\d\d)?)")
    with suppress(ValueError):
        return pd.to_datetime(text, format="ISO8601", utc=utc)
    fields = text.str.extract(r"^(\d\d?)([-/.])(\d\d?)[-/.]")
    may_be_month = fields[[0, 2]].astype(float).max() <= 12
    if not may_be_month.all() or (fields[1] == ".").all():
        # Points separate only dates that start with the day.
        return _read_dates(text, role, utc, dayfirst=bool(may_be_month[2]))
    readings = [_read_dates(text, role, utc, dayfirst=dayfirst) for dayfirst in (False, True)]
    shapes = [
        dates.groupby(run).rank() if only_order else dates - dates.groupby(run).transform("min")
        for dates in readings
    ]
    if shapes[0].equals(shapes[1]):
        return readings[0]
    settled = [dates for dates in readings if _crosses_midnight(dates, run)]
    if len(settled) != 1:
        raise DataError(
            f"{role} has dates such as {text.iloc[-1]!r}, which may start with the day or with the month. "
            "Convert them with pd.to_datetime(..., dayfirst=True) or dayfirst=False."
        )
    return settled[0]


def _read_dates(text: pd.Series, role: str, utc: bool, *, dayfirst: bool) -> pd.Series:
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # pandas' advice on dayfirst
        # One format for all rows is a hundred times quicker, where there is one.
        for form in (guess_datetime_format(text.iloc[0], dayfirst), "mixed"):
            dates = pd.to_datetime(text, format=form, dayfirst=dayfirst, utc=utc, errors="coerce")
            if dates.notna().all():
                break
    _refuse_unread(text, dates.isna(), role)
    return dates


def _crosses_midnight(dates: pd.Series, run: np.ndarray) -> bool:
    """Whether rows run on into the next day, which they cannot do if day and month are swapped."""
    order = np.lexsort([elapsed(dates, dates.min()), run])
    ordered = dates.iloc[order]
    within = np.diff(run[order]) == 0
    intervals = np.diff(elapsed(ordered, ordered.min()))[within]
    new_day = (np.diff(ordered.dt.day_of_year) != 0)[within]
    return bool(np.any(intervals[new_day] < DAY))


def _refuse_unread(stamps: pd.Series, unread: pd.Series, role: str) -> None:
    if unread.any():
        row = int(unread.to_numpy().argmax())
        raise DataError(
            f"Row {stamps.index[row]} of {role} has '{stamps.iloc[row]}' for its time, which is not a "
            "number, a date or a clock time. Correct it or drop the row."
        )
