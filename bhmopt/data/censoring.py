"""Readings beyond a detection limit, which say only on which side of it the value lies."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import pandas as pd

from bhmopt.data.cells import BEYOND_A_LIMIT, as_text, holds_text, logger_codes
from bhmopt.errors import ModelError, listing

_SIDE = " (side of its limit)"


def with_side_columns(table: pd.DataFrame, readings: Iterable[str] | None = None) -> pd.DataFrame:
    """`table` with "0.2" for "<0.2" among its `readings`, and a further column that holds −1 for "<".

    As columns, the sides follow their rows through any cleaning. `split_sides` takes them off again.
    """
    table = table.copy()
    for name in list(table if readings is None else readings):
        if not holds_text(table[name]):
            continue
        sign, number = as_text(table[name]).str.extract(BEYOND_A_LIMIT).T.to_numpy()
        signed = pd.notna(sign)
        if signed.any():
            table[name] = np.where(signed, number, table[name].to_numpy(dtype=object))
            table[name + _SIDE] = np.where(signed, np.where(np.isin(sign, ["<", "≤"]), -1, 1), np.nan)
    return table


def split_sides(table: pd.DataFrame, detection_limits: Any) -> tuple[pd.DataFrame, np.ndarray]:
    """The readings and their sides, as in `Dataset`. One at or beyond its limit is moved to that limit."""
    y = table.loc[:, [not name.endswith(_SIDE) for name in table]].copy()
    sides = table.reindex(columns=[name + _SIDE for name in y]).fillna(0).to_numpy(dtype=int, copy=True)
    if not isinstance(detection_limits, Mapping | None):
        raise ModelError('detection_limits must give (low, high) by name, such as {"c": (0.2, None)}.')
    for name, given in (detection_limits or {}).items():
        if name not in y:
            raise ModelError(f"detection_limits names {name!r}, which is none of {listing(y)}.")
        low, high = _limits(name, given)
        values = y[name].to_numpy()
        side = sides[:, y.columns.get_loc(name)]
        plain = (side == 0) & ~(logger_codes(values) & (values != high))
        side[plain & (values <= low)] = -1
        side[plain & (values >= high)] = 1
        y[name] = np.where(plain, values.clip(low, high), values)
    return y, sides


def with_signs(y: pd.DataFrame, sides: np.ndarray | None) -> pd.DataFrame:
    """The table that would be read as `y` and its `sides`."""
    if sides is None or not sides.any():
        return y
    return y.mask(sides != 0, np.where(sides < 0, "<", ">") + y.map(str))


def _limits(name: str, given: Any) -> tuple[float, float]:
    try:
        low, high = given
        low = -np.inf if low is None else float(low)
        high = np.inf if high is None else float(high)
    except (TypeError, ValueError):
        low = high = np.nan
    if not low < high:
        raise ModelError(
            f"detection_limits of {name!r} must be (low, high), low first and None for none, not {given!r}."
        )
    return low, high
