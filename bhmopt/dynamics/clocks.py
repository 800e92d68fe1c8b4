"""Which column of a log is its clock, if nobody named one."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from bhmopt.dynamics.stamps import holds_times, read_stamps
from bhmopt.dynamics.units import SECONDS
from bhmopt.errors import DataError
from bhmopt.tables import is_blank, listing

#: An interval this near the period is one sample: loggers jitter by less, and a lost sample adds a whole one.
JITTER = 0.25
# Half of a shuffled table's labels fall from one row to the next, and few of those of joined runs do.
LEAST_DISORDER = 0.3
_UNITS = {"ms": "ms", "s": "s|secs?|seconds?", "min": "mins?|minutes?", "h": "h|hrs?|hours?", "d": "d|days?"}
_ANY_UNIT = "|".join(_UNITS.values())
_TIME_NAME = rf"(?i)time(?:stamp)?(?:[ _/]*[(\[]?({_ANY_UNIT})[)\]]?)?"
_TIME_WORDS = r"(?i)(?<![a-z])(t|time|elapsed|(sec|second|minute|hour|day|week|month|year)s?)(?![a-z])"


def evident_times(frame: pd.DataFrame, read: Sequence[str], role: str) -> pd.Series | None:
    """The index's dates; or dates that mostly differ, unlike a batch's; or numbers that are called time."""
    index, *others = _unread(frame, read)
    if holds_times(pd.Index(index)):
        return index
    dated = [column for column in others if holds_times(pd.Index(column))]
    named = [c for c in (index, *others) if re.fullmatch(_TIME_NAME, str(c.name).strip()) and c.nunique() > 1]
    clocks = [column for column in dated if 2 * column.nunique() > column.count()] or named
    if len(clocks) > 1:
        filled = ~np.any([is_blank(column) for column in clocks], axis=0)
        shapes = [np.diff(read_stamps(column[filled], role)[0]) for column in clocks]
        shapes = [shape / np.abs(shape).sum() for shape in shapes]
        if not all(np.allclose(shape, shapes[0], rtol=JITTER, atol=0) for shape in shapes):
            raise DataError(f"{role} has times in {listing(c.name for c in clocks)}. Name one with time=.")
    return clocks[0] if clocks else None


def refuse_unnamed_clock(
    frame: pd.DataFrame, read: Sequence[str], run: np.ndarray, time: np.ndarray, dt: float, role: str
) -> None:
    """Rows with no times are `dt` apart, so no unread column may look like a clock that says otherwise."""
    for column in _unread(frame, read):
        is_row_number = column.name is None and column.dtype.kind != "f"
        if is_row_number or str(column.name).startswith("Unnamed: "):
            continue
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
    # A temperature is called T too.
    if re.search(_TIME_WORDS, str(column.name)) and column.name != "T":
        return max(np.mean(steps >= 0), np.mean(steps <= 0)) > 1 - LEAST_DISORDER
    # Under any other name, a clock rises in round or equal steps, and does not just count the rows.
    is_round = np.all(steps % 0.25 == 0) or np.mean(np.isclose(steps, np.median(steps), 1e-3, 0)) > 0.5
    counts_rows = np.all((steps < 0) | np.isclose(steps, intervals / dt))
    return np.mean(steps > 0) > 1 - LEAST_DISORDER and is_round and not counts_rows


def refuse_other_unit(name: Any, unit_seconds: float | None, role: str) -> None:
    """Numbers are in the unit of `dt`, so their heading must not say otherwise."""
    heading = re.search(rf"(?i)[ _/(\[]({_ANY_UNIT})[)\]]?$", str(name).strip())
    for unit, spellings in _UNITS.items() if heading and unit_seconds else ():
        if re.fullmatch(spellings, heading[1].lower()) and SECONDS[unit] != unit_seconds:
            raise DataError(
                f"The times of {role} are headed {name!r}, but numbers are read in the system's time_unit. "
                f"Multiply them by {SECONDS[unit] / unit_seconds:g}, and rename the column."
            )


def _unread(frame: pd.DataFrame, read: Sequence[str]) -> list[pd.Series]:
    """The index, and each column that is not `read`."""
    index = pd.Series(frame.index.get_level_values(-1), frame.index)
    return [index, *(column for name, column in frame.items() if str(name).strip() not in read)]
