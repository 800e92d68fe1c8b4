"""Time stamps as people save them, turned into numbers."""

import warnings
from contextlib import suppress

import numpy as np
import pandas as pd
from pandas.tseries.api import guess_datetime_format

from bhmopt.errors import DataError
from bhmopt.tables import numeric_table

DAY = 86_400.0
_CLOCK = r"\d+:\d\d(:\d\d)?([.,]\d+)?"
_MONTH = r"[-/.]([0-3]?\d|(?i:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec))[-/.]"
_DATE = rf"(\d{{4}}{_MONTH}[0-3]?\d|[0-3]?\d{_MONTH}(19|20)?\d\d)([ T,].*)?"
_DURATION = r"-?\d+ days? .*"


def holds_times(index: pd.Index) -> bool:
    """Whether an index is made of dates, clock times or durations, parsed or still text."""
    if isinstance(index, pd.DatetimeIndex | pd.TimedeltaIndex | pd.PeriodIndex):
        return True
    if pd.api.types.is_numeric_dtype(index):
        return False
    text = index.dropna().astype(str).str.strip()
    # Most, and not all, so that one mistyped stamp is reported and does not hide the others.
    return len(text) > 0 and np.mean(text.str.fullmatch(f"{_CLOCK}|{_DATE}|{_DURATION}")) > 0.5


def read_stamps(stamps: pd.Series, role: str) -> tuple[np.ndarray, bool]:
    """The stamps as numbers, and whether these are known to be seconds."""
    if isinstance(stamps.dtype, pd.PeriodDtype):
        stamps = stamps.dt.to_timestamp()
    _refuse_unread(stamps, stamps.isna(), role)
    if stamps.dtype.kind in "mM":
        return _seconds(stamps), True
    if stamps.dtype.kind in "iu":
        # Nanoseconds since 1970 do not fit a float.
        return (stamps - stamps.min()).to_numpy(dtype=float), False
    if stamps.dtype.kind == "f":
        return numeric_table(stamps.to_frame("time"), role).to_numpy()[:, 0], False
    text = stamps.astype(str).str.strip()
    _refuse_unread(stamps, text == "", role)
    if text.str.fullmatch(r"[-+\N{MINUS SIGN}]?[\d]*[.,]?\d*([eE][-+]?\d+)?").mean() > 0.5:
        return numeric_table(text.to_frame("time"), role).to_numpy()[:, 0], False
    if text.str.fullmatch(f"{_CLOCK}|{_DURATION}").mean() > 0.5:
        # Hours and minutes, or minutes and seconds: the period tells which, as it tells every unit.
        whole = text.str.replace(",", ".").str.replace(r"^(\d+:\d\d(\.\d+)?)$", r"0:\1", regex=True)
        durations = pd.to_timedelta(whole, errors="coerce")
        _refuse_unread(stamps, durations.isna(), role)
        return _past_midnight(durations.dt.total_seconds().to_numpy()), True
    return _dates(text, role), True


def _seconds(times: pd.Series) -> np.ndarray:
    return (times - times.min()).dt.total_seconds().to_numpy()


def _past_midnight(seconds: np.ndarray) -> np.ndarray:
    """Clock times with no date. If they run on through midnight, the log starts after their longest pause."""
    ordered = np.unique(seconds)
    pauses, at_midnight = np.diff(ordered), ordered[0] + DAY - ordered[-1]
    if not len(pauses) or not 0 < at_midnight < pauses.max():
        return seconds
    if pauses.max() > DAY / 2 or at_midnight <= 2 * np.median(pauses) < pauses.max():
        return np.where(seconds <= ordered[pauses.argmax()], seconds + DAY, seconds)
    return seconds


def _dates(text: pd.Series, role: str) -> np.ndarray:
    """Of day first and month first, the reading that makes the shorter log: the other leaps by months."""
    with suppress(ValueError):
        return _seconds(pd.to_datetime(text, format="ISO8601", utc=True))
    readings = []
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # pandas' advice on dayfirst
        for dayfirst in (False, True):
            # One format for all rows is a hundred times quicker, where there is one.
            for form in (guess_datetime_format(text.iloc[0], dayfirst), "mixed"):
                dates = pd.to_datetime(text, format=form, dayfirst=dayfirst, utc=True, errors="coerce")
                if dates.notna().all():
                    readings.append(_seconds(dates))
                    break
    if not readings:
        _refuse_unread(text, dates.isna(), role)
    return min(readings, key=np.max)


def _refuse_unread(stamps: pd.Series, unread: pd.Series, role: str) -> None:
    if unread.any():
        row = int(unread.to_numpy().argmax())
        raise DataError(
            f"Row {stamps.index[row]} of {role} has {stamps.iloc[row]!r} for its time, which is not a "
            "number, a date or a clock time. Correct it or drop the row."
        )
