"""Users' tables, checked and turned into floats. Every call that takes a table comes through here."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from bhmopt.data.cells import Levels, as_numbers, is_blank
from bhmopt.data.columns import as_frame, named_table
from bhmopt.errors import DataError, ModelError, listing


def numeric_table(
    table: Any,
    role: str,
    *,
    columns: Sequence[str] | None = None,
    allow_missing: bool = False,
    keep_empty_rows: bool = False,
    levels: Levels | None = None,
) -> pd.DataFrame:
    """Return a float copy of `table`, which error messages call `role`.

    With `columns`, only those are read, in that order. Wholly empty rows are dropped unless
    `keep_empty_rows`, which leaves them as NaN. Any other gap is an error unless `allow_missing`.
    A column that has `levels` is read as the position of each row's level.
    """
    frame = named_table(table, role, columns=columns)
    # Emptiness is judged on every column, so that a gap in the wanted ones is not taken for a blank line.
    empty = _empty_rows(as_frame(table, role)) if len(frame.columns) else np.zeros(len(frame), dtype=bool)
    numbers = as_numbers(frame, role, levels or {})
    if empty.all():
        raise DataError(f"{role} has no rows.")
    if not allow_missing:
        _refuse_gaps(numbers[~empty], role)
    return numbers if keep_empty_rows else numbers[~empty]


def paired_tables(
    X: Any,
    Y: Any,
    *,
    inputs: Sequence[str] | None = None,
    outputs: Sequence[str] | None = None,
    allow_missing_outputs: bool = False,
    levels: Levels | None = None,
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return inputs and outputs as float tables with the same rows."""
    x = numeric_table(X, "X", columns=inputs, keep_empty_rows=True, levels=levels)
    y = numeric_table(Y, "Y", columns=outputs, allow_missing=True, keep_empty_rows=True)
    if not x.index.equals(y.index):
        x, y = _without_blank_lines(x, y), _without_blank_lines(y, x)
        _refuse_different_rows(x, y)
    used = x.notna().any(axis=1).to_numpy() | y.notna().any(axis=1).to_numpy()
    x = x[used]
    y = y[used]
    _refuse_gaps(x, "X")
    if not allow_missing_outputs:
        _refuse_gaps(y, "Y")
    if unmeasured := list(y.columns[y.isna().all()]):
        raise DataError(f"Y has no values in the column {listing(unmeasured)}.")
    measured = y.notna().any(axis=1).to_numpy()
    return x[measured], y[measured]


def positive_outputs(positive: bool | str | Sequence[str], y: pd.DataFrame) -> tuple[str, ...]:
    if isinstance(positive, bool):
        positive = list(y) if positive else []
    names = (positive,) if isinstance(positive, str) else tuple(positive)
    if unknown := [name for name in names if name not in y]:
        raise ModelError(f"positive names {listing(unknown)}, but Y has the columns {listing(y)}.")
    for name in names:
        if len(bad := y[name][y[name] <= 0]):
            raise DataError(
                f"Column {name!r} of Y is declared positive, but is {bad.iloc[0]} in row {bad.index[0]}."
            )
    return names


def standardised(values: np.ndarray, rows: np.ndarray | slice = slice(None)) -> tuple[np.ndarray, ...]:
    """`values` measured from the centre of its `rows` in their standard deviations, and those two."""
    centre = values[rows].mean(axis=0)
    scale = values[rows].std(axis=0)
    # A column that never moved is measured against its own size, which follows its units.
    constant = scale <= 1e-12 * abs(centre)
    centre = np.where(constant, values[rows][0], centre)
    scale = np.where(constant, np.where(centre == 0, 1.0, abs(centre)), scale)
    return (values - centre) / scale, centre, scale


def _empty_rows(frame: pd.DataFrame) -> np.ndarray:
    return np.all([is_blank(frame.iloc[:, position]) for position in range(frame.shape[1])], axis=0)


def _refuse_gaps(table: pd.DataFrame, role: str) -> None:
    gaps = np.argwhere(np.isnan(table.to_numpy()))
    if len(gaps):
        row, position = gaps[0]
        more = f" ({len(gaps)} gaps in all)" if len(gaps) > 1 else ""
        raise DataError(
            f"Column {table.columns[position]!r} of {role} has no value (NaN) in row {table.index[row]}"
            f"{more}. Fill it or drop the row."
        )


def _without_blank_lines(table: pd.DataFrame, other: pd.DataFrame) -> pd.DataFrame:
    """An empty row whose label has values in `other` is a gap, and stays."""
    return table[table.notna().any(axis=1).to_numpy() | table.index.isin(other.dropna(how="all").index)]


def _refuse_different_rows(x: pd.DataFrame, y: pd.DataFrame) -> None:
    if x.index.equals(y.index):
        return
    if len(x) != len(y):
        alone = x.index.symmetric_difference(y.index, sort=False)
        which = f" Row {alone[0]} is in only one of them." if len(alone) else ""
        raise DataError(f"X has {len(x)} rows and Y has {len(y)}.{which}")
    left, right = next(pair for pair in zip(x.index, y.index, strict=True) if pair[0] != pair[1])
    raise DataError(
        f"X and Y have different indexes: row {left} of X stands beside row {right} of Y. Pair them by "
        "label with Y.loc[X.index], or by position with Y.set_axis(X.index)."
    )
