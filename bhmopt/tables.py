"""Users' tables, checked and turned into floats. Every call that takes a table comes through here."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from bhmopt.errors import DataError, ModelError

_DECIMAL_COMMA = r"[+-]?\d*,\d+([eE][+-]?\d+)?"
_GROUPED_THOUSANDS = r"[+-]?[1-9]\d{0,2},\d{3}"


def listing(names: Iterable[Any]) -> str:
    """Names as they appear in error messages."""
    return ", ".join(repr(name) for name in names) or "none"


def numeric_table(
    table: Any,
    role: str,
    *,
    columns: Sequence[str] | None = None,
    allow_missing: bool = False,
    keep_empty_rows: bool = False,
) -> pd.DataFrame:
    """Return a float copy of `table`, which error messages call `role`.

    With `columns`, only those are read, in that order. Wholly empty rows are dropped unless
    `keep_empty_rows`, which leaves them as NaN. Any other gap is an error unless `allow_missing`.
    """
    frame = named_table(table, role, columns=columns)
    # Emptiness is judged on every column, so that a gap in the wanted ones is not taken for a blank line.
    empty = _empty_rows(_as_frame(table, role))
    numbers = _numbers(frame, role)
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
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return inputs and outputs as float tables with the same rows."""
    x = numeric_table(X, "X", columns=inputs, keep_empty_rows=True)
    y = numeric_table(Y, "Y", columns=outputs, allow_missing=True, keep_empty_rows=True)
    if not x.index.equals(y.index):
        x, y = _without_blank_lines(x, y), _without_blank_lines(y, x)
        _refuse_different_rows(x, y)
    used = x.notna().any(axis=1).to_numpy() | y.notna().any(axis=1).to_numpy()
    x, y = x[used], y[used]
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


def named_table(table: Any, role: str, *, columns: Sequence[str] | None = None) -> pd.DataFrame:
    """Return `table` with clean, distinct column names, and its values as they are."""
    frame = _as_frame(table, role)
    kept: dict[str, pd.Series] = {}
    for position, label in enumerate(frame.columns):
        name, column = str(label).strip(), frame.iloc[:, position]
        if columns is None and re.fullmatch(r"(Unnamed: \d+)?", name):
            _refuse_nameless_data(column, position, role)
            continue
        # pandas reads a second column "T" as "T.1".
        stem = re.sub(r"\s*\.\d+$", "", name)
        original = stem if stem in kept and name not in (columns or ()) else name
        if original not in kept:
            kept[name] = column
        elif (columns is None or original in columns) and not kept[original].equals(column):
            raise DataError(
                f"{role} has the column {original!r} twice (the second as {name!r}), with different values. "
                "Drop or rename one."
            )
    if absent := [name for name in columns or () if name not in kept]:
        raise DataError(f"{role} lacks the column {listing(absent)}. It has {listing(kept)}.")
    if not kept:
        raise DataError(f"{role} has no columns.")
    wanted = kept if columns is None else columns
    return pd.DataFrame({name: kept[name].array for name in wanted}, index=frame.index)


def _as_frame(table: Any, role: str) -> pd.DataFrame:
    if isinstance(table, pd.DataFrame):
        return table
    if isinstance(table, pd.Series) and table.name is not None:
        return table.to_frame()
    if isinstance(table, Mapping):
        try:
            return pd.DataFrame(table, index=[0] if all(map(np.isscalar, table.values())) else None)
        except ValueError as error:
            raise DataError(f"{role} is not a table: {error}.") from error
    raise DataError(
        f"{role} must be a pandas DataFrame with named columns, not {type(table).__name__}: "
        "columns are matched by name."
    )


def _blank(column: pd.Series) -> np.ndarray:
    blank = column.isna().to_numpy()
    if pd.api.types.is_numeric_dtype(column):
        return blank
    return blank | (column.astype(str).str.strip() == "").to_numpy()


def _is_saved_index(column: pd.Series) -> bool:
    values = pd.to_numeric(column[~_blank(column)], errors="coerce")
    return bool(values.is_unique and (values % 1 == 0).all())


def _refuse_nameless_data(column: pd.Series, position: int, role: str) -> None:
    if not (_blank(column).all() or (position == 0 and _is_saved_index(column))):
        raise DataError(f"Column {position + 1} of {role} ({column.name!r}) has no name. Name it or drop it.")


def _empty_rows(frame: pd.DataFrame) -> np.ndarray:
    return np.all([_blank(frame.iloc[:, position]) for position in range(frame.shape[1])], axis=0)


def _numbers(frame: pd.DataFrame, role: str) -> pd.DataFrame:
    values = np.empty(frame.shape)
    for position, name in enumerate(frame.columns):
        values[:, position] = _column_numbers(frame[name], f"Column {name!r} of {role}")
    if np.isinf(values).any():
        row, position = np.argwhere(np.isinf(values))[0]
        raise DataError(
            f"Column {frame.columns[position]!r} of {role} is infinite in row {frame.index[row]}."
        )
    return pd.DataFrame(values, index=frame.index, columns=frame.columns)


def _column_numbers(column: pd.Series, where: str) -> np.ndarray:
    if column.dtype.kind in "biuf":
        return column.to_numpy(dtype=float, na_value=np.nan)
    if column.dtype.kind in "mMc":
        raise DataError(
            f"{where} holds {column.dtype} values. Convert them to real numbers, such as seconds."
        )
    blank = _blank(column)
    text = column[~blank].astype(str).str.strip().str.replace("\N{MINUS SIGN}", "-")
    with_comma = text[text.str.fullmatch(_DECIMAL_COMMA)]
    if len(with_comma):
        if with_comma.str.fullmatch(_GROUPED_THOUSANDS).all() or text.str.contains(".", regex=False).any():
            raise DataError(
                f"{where} has {with_comma.iloc[0]!r} in row {with_comma.index[0]}, and it is unclear what "
                "commas and points mean there. Read the file with pandas' decimal= or thousands=."
            )
        text = text.str.replace(",", ".")
    unreadable = pd.to_numeric(text, errors="coerce").isna().to_numpy()
    if unreadable.any():
        row = unreadable.argmax()
        raise DataError(
            f"{where} has {column[~blank].iloc[row]!r} in row {text.index[row]}, which is not a number."
        )
    values = np.full(len(column), np.nan)
    values[~blank] = text.to_numpy(dtype=object).astype(float)
    return values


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
