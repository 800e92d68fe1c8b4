"""A log, read in a model's unit of time and checked against its names and limits."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from bhmopt.data.cells import logger_codes
from bhmopt.data.logs import Log, read_log
from bhmopt.dynamics.model import DynamicModel, column_names
from bhmopt.errors import DataError

#: A test may well go beyond an input's limits, but not by this many times their width.
_FAR_OUTSIDE = 2


def model_log(
    model: DynamicModel, log: Any, columns: Sequence[str], *, unwanted: Sequence[str] = (), **options: Any
) -> Log:
    """`read_log` for a `model`. No column is looked for under the `unwanted` names, such as learned ones."""
    known = (*model.names, *model.measurements)
    columns = list(dict.fromkeys(columns))
    read = read_log(log, columns, dt=model.dt, unit_seconds=model.unit_seconds, known=known, **options)
    used = [options.get("time"), options.get("runs"), *unwanted]
    _refuse_misspelt(model, log, read, used, options.get("role", "log"))
    return read


def _refuse_misspelt(model: DynamicModel, log: Any, read: Log, used: Sequence[Any], role: str) -> None:
    """Refuse a column that misses the name of a parameter or a measurement only by its capitals.

    `used` holds what else names columns of `log`, and the names for which no column is wanted.
    """
    present = column_names(log)
    known = {*model.names, *model.measurements, *read.table}
    headings = (each.name if isinstance(each, pd.Series | pd.Index) else each for each in used)
    spoken_for = {name.strip() for name in headings if isinstance(name, str)}
    absent = {
        name.casefold(): name for name in (*model.parameters, *model.measurements) if name not in present
    }
    for column in present:
        name = absent.get(column.casefold())
        if name and column not in known and spoken_for.isdisjoint([column, name]):
            raise DataError(
                f"{role} has the column {column!r}, and the system has {name!r}. Rename the column to "
                f"{name!r} if it records that, and otherwise drop it."
            )


def refuse_impossible_inputs(model: DynamicModel, read: Log) -> None:
    """Refuse an input far outside its limits. Where it has none, its other values stand in for them."""
    for name, lower, upper in zip(model.inputs, *model.bounds(model.inputs, model.defaults), strict=True):
        values = read.table[name].to_numpy()
        if any(isinstance(limit, str) and limit in read.table for limit in model.inputs[name]):
            lower, upper = -np.inf, np.inf
        code = logger_codes(values) & ((values < 0) | (values > upper))
        usual = np.append(values[np.isfinite(values) & ~code], [lower, upper])
        usual = np.clip(usual[np.isfinite(usual)], lower, upper)
        if not len(usual) or not (np.ptp(usual) or code.any()):
            continue
        beyond = np.maximum(usual.min() - values, values - usual.max())
        forbidden = code & ((values < lower) | (values > upper))
        for row in np.flatnonzero(forbidden | (beyond > _FAR_OUTSIDE * np.ptp(usual)))[:1]:
            raise DataError(
                f"Column {name!r} of log is {values[row]:g} in row {read.table.index[row]}, far outside "
                f"{usual.min():g} to {usual.max():g}. If that is a code for no value, make it NaN. Otherwise "
                "check the column's unit, or give the system limits that include it."
            )
