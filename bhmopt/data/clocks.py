"""Which column of a log is its clock."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from bhmopt.data.cells import as_text, is_blank
from bhmopt.data.columns import split_column
from bhmopt.data.stamps import holds_times, is_clock, is_day, read_stamps
from bhmopt.data.time_units import SECONDS
from bhmopt.errors import DataError, listing

#: An interval this near the period is one sample: loggers jitter by less, and a lost sample adds a whole one.
JITTER = 0.25
# Half of a shuffled table's labels fall from one row to the next, and few of those of joined runs do.
LEAST_DISORDER = 0.3
_UNITS = {"ms": "ms", "s": "s|secs?|seconds?", "min": "mins?|minutes?", "h": "h|hrs?|hours?", "d": "d|days?"}
_WITH_UNIT = rf"([ _/]*[(\[]?({'|'.join(_UNITS.values())})[)\]]?)?"
_TIME_NAME = rf"(?i)time(stamp)?{_WITH_UNIT}"
# A capital T is more often a temperature.
_TIME_WORDS = rf"^t{_WITH_UNIT}$|(?i:time|elapsed|^(sec|second|min|minute|hour|day|week|month|year)s?$)"


def log_stamps(
    frame: pd.DataFrame, time: Any, read: Sequence[str], unit_seconds: float | None, role: str
) -> pd.Series | None:
    """The stamps that `time` names or holds, or else the evident ones. Times of day get their dates."""
    unread = _unread(frame, read)
    stamps = _evident_times(unread, role) if time is None else split_column(frame, time, "time", role)[1]
    if stamps is None or not (time is None or isinstance(time, str)):
        return stamps
    if is_clock(stamps):
        days = [column for column in unread if is_day(column) and column.nunique() > 1]
        if len(days) > 1:
            raise DataError(f"{role} has dates in {listing(c.name for c in days)}. Join one to its times.")
        if days:
            return (as_text(days[0]) + " " + as_text(stamps).to_numpy()).mask(is_blank(stamps))
    elif unit_seconds and not holds_times(pd.Index(stamps)):
        _refuse_other_unit(str(stamps.name).strip(), unit_seconds, role)
    return stamps


def _evident_times(unread: list[pd.Series], role: str) -> pd.Series | None:
    """Dates that mostly differ, unlike a batch's, with the index's first; or numbers that are called time."""
    dated = [column for column in unread if holds_times(pd.Index(column))]
    clocks = [column for column in dated if 2 * column.nunique() > column.count()]
    if clocks and clocks[0] is unread[0]:
        return clocks[0]
    if not clocks:
        clocks = [c for c in unread if re.fullmatch(_TIME_NAME, str(c.name).strip()) and c.nunique() > 1]
    if len(clocks) > 1:
        filled = ~np.any([is_blank(column) for column in clocks], axis=0)
        intervals = [np.diff(read_stamps(column[filled], role)) for column in clocks]
        if not all(np.allclose(each, intervals[0], rtol=JITTER, atol=0) for each in intervals):
            raise DataError(f"{role} has times in {listing(c.name for c in clocks)}. Name one with time=.")
    if not clocks and dated and dated[0] is unread[0]:
        return dated[0]
    return clocks[0] if clocks else None


def refuse_unnamed_clock(
    frame: pd.DataFrame, read: Sequence[str], run: np.ndarray, time: np.ndarray, dt: float, role: str
) -> None:
    """Rows with no times are `dt` apart, so no unread column may look like a clock that says otherwise."""
    for column in _unread(frame, read):
        if column.dtype.kind in "iu" and re.fullmatch(r"None|index|Unnamed: \d+", str(column.name)):
            continue  # row numbers
        if holds_times(pd.Index(column)):
            # A date that stays the same in each run only says when that run was made.
            differs = column.groupby(run).nunique().max() > 1
        else:
            differs = _counts_other_time(column, run, time, dt)
        if differs:
            where = "its index" if column.name is None else f"the column {column.name!r}"
            raise DataError(
                f"{role} has no column of times that was named, but {where} looks like one. If it is, name "
                f"it with time=. If the rows are dt = {dt:g} apart, drop it."
            )


def _counts_other_time(column: pd.Series, run: np.ndarray, time: np.ndarray, dt: float) -> bool:
    steps = np.diff(pd.to_numeric(column, errors="coerce").to_numpy(float, na_value=np.nan))
    within = (np.diff(run) == 0) & np.isfinite(steps)
    steps, intervals = steps[within], np.diff(time)[within]
    if len(steps) < 2 or not steps.any() or np.all(np.abs(steps - intervals) <= JITTER * dt):
        return False
    if re.search(_TIME_WORDS, str(column.name).strip()):
        rises, falls = np.sum(steps > 0), np.sum(steps < 0)
        return rises + falls > 1 and min(rises, falls) < LEAST_DISORDER * (rises + falls)
    # Under any other name, a clock rises in round or equal steps, and does not just count the rows.
    is_round = np.all(steps % 0.25 == 0) or np.mean(np.isclose(steps, np.median(steps), 1e-3, 0)) > 0.5
    counts_rows = np.all((steps < 0) | np.isclose(steps, intervals / dt))
    return np.mean(steps > 0) > 1 - LEAST_DISORDER and is_round and not counts_rows


def _refuse_other_unit(heading: str, unit_seconds: float, role: str) -> None:
    """Numbers are in the unit of `dt`, so their heading must not say otherwise."""
    for unit, spellings in _UNITS.items():
        if re.search(rf"(?i)[ _/(\[]({spellings})[)\]]?$", heading) and SECONDS[unit] != unit_seconds:
            raise DataError(
                f"The times of {role} are headed {heading!r}, but numbers are read in the system's "
                f"time_unit. Multiply them by {SECONDS[unit] / unit_seconds:g}, and rename the column."
            )


def _unread(frame: pd.DataFrame, read: Sequence[str]) -> list[pd.Series]:
    """The index, and each column that is not `read`."""
    index = pd.Series(frame.index.get_level_values(-1), frame.index)
    return [index, *(column for name, column in frame.items() if str(name).strip() not in read)]
