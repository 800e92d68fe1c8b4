"""Which column of a log is its clock."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from bhmopt.data.cells import as_text, is_blank
from bhmopt.data.columns import split_column
from bhmopt.data.stamps import holds_times, is_clock, is_day, read_stamps
from bhmopt.data.time_units import SECONDS, SPELLINGS
from bhmopt.errors import DataError, listing

#: An interval this near the period is one sample: loggers jitter by less, and a lost sample adds a whole one.
JITTER = 0.25
# Half of a shuffled table's labels fall from one row to the next, and few of those of joined runs do.
LEAST_DISORDER = 0.3
_UNIT = "|".join(SPELLINGS.values())
_WITH_UNIT = rf"([ _/]*[(\[]?({_UNIT})[)\]]?)?"
_TIME_NAME = rf"(?i)time(stamp)?{_WITH_UNIT}"
_TIME_WORDS = "time|elapsed|duration|date|stamp|clock|zeit|dauer|tiempo|tempo|tijd"
_PERIODS = "sec|second|min|minute|hour|day|week|month|year"
#: Headings that say time, and those that may: a capital T is more often a temperature.
_SAYS_TIME = rf"(t|(?i:{_TIME_WORDS}|elapsed.?time|({_PERIODS})s?)){_WITH_UNIT}"
_HINTS_AT_TIME = rf"^T$|(?i:{_TIME_WORDS}|[ _(\[]({_UNIT})[)\]]?$)"


def log_stamps(
    frame: pd.DataFrame, time: Any, read: Sequence[str], unit_seconds: float | None, role: str
) -> pd.Series | None:
    """The stamps that `time` names or holds, or else the evident ones. Times of day get their dates."""
    unread = _unread(frame, read)
    stamps = _evident_times(unread, role) if time is None else split_column(frame, time, "time", role)[1]
    if stamps is None or not (time is None or isinstance(time, str)):
        return stamps
    if is_clock(stamps):
        days = _changing_days(unread)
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
    named = [column for column in unread if re.fullmatch(_TIME_NAME, str(column.name).strip())]
    if len(named) == 1 and is_clock(named[0]) and len(_changing_days(dated)) == 1:
        return named[0]  # the two columns make one stamp
    clocks = [column for column in dated if 2 * column.nunique() > column.count()]
    if clocks and clocks[0] is unread[0]:
        return clocks[0]
    if not clocks:
        clocks = [column for column in named if column.nunique() > 1]
    if len(clocks) > 1:
        filled = ~np.any([is_blank(column) for column in clocks], axis=0)
        intervals = [np.diff(read_stamps(column[filled], role)) for column in clocks]
        if not all(np.allclose(each, intervals[0], rtol=JITTER, atol=0) for each in intervals):
            raise DataError(f"{role} has times in {listing(c.name for c in clocks)}. Name one with time=.")
    if not clocks and dated and dated[0] is unread[0]:
        return dated[0]
    return clocks[0] if clocks else None


def _changing_days(columns: list[pd.Series]) -> list[pd.Series]:
    return [column for column in columns if is_day(column) and column.nunique() > 1]


def refuse_unnamed_clock(
    frame: pd.DataFrame, read: Sequence[str], run: np.ndarray, time: np.ndarray, dt: float, role: str
) -> None:
    """Rows with no times are `dt` apart, so no unread column may look like a clock that says otherwise."""
    for column in _unread(frame, read):
        heading = str(column.name).strip()
        if column.dtype.kind in "iu" and re.fullmatch(r"None|index|Unnamed: \d+", heading):
            continue  # row numbers
        leads = column.name in (frame.index.names[-1], *frame.columns[:1])
        hinted = leads or bool(re.search(f"^{_SAYS_TIME}$|{_HINTS_AT_TIME}", heading))
        if holds_times(pd.Index(column)):
            # A date that stays the same in each run only says when that run was made. A date or a time of
            # day that recurs may be a label too: the last cleaning, or a ratio of 1:10.
            changes = column.groupby(run).nunique().max() > 1
            differs = changes and (hinted or not (is_day(column) or is_clock(column)))
        else:
            differs = _counts_other_time(column, hinted, run, time, dt)
        if differs:
            where = "its index" if column.name is None else f"the column {column.name!r}"
            raise DataError(
                f"{role} has no column of times that was named, but {where} looks like one. If it is, name "
                f"it with time=. If the rows are dt = {dt:g} apart, drop it."
            )


def _counts_other_time(column: pd.Series, hinted: bool, run: np.ndarray, time: np.ndarray, dt: float) -> bool:
    """Totals, counters and ramps rise as a clock does, so rising is not enough.

    The column must also be `hinted` at by its heading or place, or have the steps of a sampling plan.
    """
    steps = np.diff(pd.to_numeric(column, errors="coerce").to_numpy(float, na_value=np.nan))
    within = (np.diff(run) == 0) & np.isfinite(steps)
    steps = steps[within]
    intervals = np.diff(time)[within]
    agrees = np.abs(steps - intervals) <= JITTER * dt
    if len(steps) < 2 or not steps.any() or agrees.all():
        return False
    if re.fullmatch(_SAYS_TIME, str(column.name).strip()):
        moves = np.sign(steps[steps != 0])
        return len(moves) > 1 and abs(moves.mean()) > 1 - 2 * LEAST_DISORDER
    counts_rows = np.all((steps < 0) | np.isclose(steps, intervals / dt))
    if counts_rows or np.mean(steps > 0) <= 1 - LEAST_DISORDER:
        return False
    is_round = np.all(steps % 0.25 == 0)
    is_even = np.mean(np.isclose(steps, np.median(steps), 1e-3, 0)) > 0.5
    thins_out = is_round and np.all(np.diff(steps) >= 0) and steps[-1] > steps[0]
    return bool((hinted or agrees.mean() > 0.5 or thins_out) and (is_round or is_even or steps.min() > 0))


def _refuse_other_unit(heading: str, unit_seconds: float, role: str) -> None:
    """Numbers are in the unit of `dt`, so their heading must not say otherwise."""
    for unit, spellings in SPELLINGS.items():
        if re.search(rf"(?i)[ _/(\[]({spellings})[)\]]?$", heading) and SECONDS[unit] != unit_seconds:
            raise DataError(
                f"The times of {role} are headed {heading!r}, but numbers are read in the system's "
                f"time_unit. Multiply them by {SECONDS[unit] / unit_seconds:g}, and rename the column."
            )


def _unread(frame: pd.DataFrame, read: Sequence[str]) -> list[pd.Series]:
    """The index, and each column that is not `read`."""
    index = pd.Series(frame.index.get_level_values(-1), frame.index)
    return [index, *(column for name, column in frame.items() if str(name).strip() not in read)]
