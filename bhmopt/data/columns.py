"""A table's columns, found by name."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from bhmopt.data.cells import is_blank
from bhmopt.errors import DataError, listing


def as_frame(table: Any, role: str) -> pd.DataFrame:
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


def named_table(table: Any, role: str, *, columns: Sequence[str] | None = None) -> pd.DataFrame:
    """Return `table` with clean, distinct column names, and its values as they are."""
    frame = as_frame(table, role)
    kept: dict[str, pd.Series] = {}
    for position, label in enumerate(frame.columns):
        name = str(label).strip()
        column = frame.iloc[:, position]
        if columns is None and re.fullmatch(r"(Unnamed: \d+)?", name):
            _refuse_nameless_data(column, position, role)
            continue
        original = name if name in (columns or ()) else _original_name(frame, label)
        if original not in kept:
            kept[name] = column
        elif (columns is None or original in columns) and not kept[original].equals(column):
            raise DataError(
                f"{role} has the column {original!r} twice (the second as {name!r}), with different values. "
                "Drop or rename one."
            )
    if absent := [name for name in columns or () if name not in kept]:
        raise DataError(f"{role} lacks the column {listing(absent)}. It has {listing(kept)}.")
    if not kept and columns is None:
        raise DataError(f"{role} has no columns.")
    wanted = kept if columns is None else columns
    return pd.DataFrame({name: kept[name].array for name in wanted}, index=frame.index)


def split_column(table: Any, given: Any, option: str, role: str) -> tuple[pd.DataFrame, pd.Series | None]:
    """Read an `option` that names a column or index level of `table`, or holds a value for each row."""
    frame = as_frame(table, role)
    if given is None:
        return frame, None
    if isinstance(given, str):
        name = given.strip()
        names = [_original_name(frame, label) for label in frame.columns]
        if name in names:
            column = named_table(frame, role, columns=[name])[name]
            return frame.loc[:, [each != name for each in names]], column
        if name not in frame.index.names:
            raise DataError(f"{option} names the column {given!r}, but {role} has {listing(names)}.")
        given = frame.index.get_level_values(name)
    if np.shape(given) != (len(frame),) or (
        isinstance(given, pd.Series) and not given.index.equals(frame.index)
    ):
        raise DataError(
            f"{option} must be a column of {role}, or hold a label for each of its {len(frame)} rows, "
            "in order."
        )
    return frame, pd.Series(given).set_axis(frame.index)


def _original_name(frame: pd.DataFrame, label: Any) -> str:
    """pandas reads a second column "T" as "T.1", and a third as "T.2". Alone, "PM2.5" is no fifth "PM2"."""
    name = str(label).strip()
    if not (copy := re.fullmatch(r"(.*?)\s*\.([1-9]\d?)", name)):
        return name
    earlier = {copy[1], *(f"{copy[1]}.{number}" for number in range(1, int(copy[2])))}
    present = {re.sub(r"\s*(?=\.\d+$)", "", str(each).strip()) for each in frame.columns}
    return copy[1] if earlier <= present else name


def _is_saved_index(column: pd.Series) -> bool:
    values = pd.to_numeric(column[~is_blank(column)], errors="coerce")
    return bool(values.is_unique and (values % 1 == 0).all())


def _refuse_nameless_data(column: pd.Series, position: int, role: str) -> None:
    if not (is_blank(column).all() or (position == 0 and _is_saved_index(column))):
        raise DataError(f"Column {position + 1} of {role} ({column.name!r}) has no name. Name it or drop it.")
