"""Users' tables, checked and turned into floats. Every call that takes a table comes through here."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from bhmopt.errors import DataError, ModelError

#: What loggers and historians write when they have no reading.
_CODES = (99, 99.9, 99.99, 999, 999.25, 999.9, 999.99, 9999, 9999.9, 32767, 32768, 99999, 999999)
_DECIMAL_COMMA = r"[+-]?\d*,\d+([eE][+-]?\d+)?"
_GROUPED_THOUSANDS = r"[+-]?[1-9]\d{0,2},\d{3}"
# Digits and no letters, however mistyped, or a number with an exponent.
_NUMBER_LIKE = re.compile(r"[\W_]*\d[\W\d_]*([eE][+-]?\d+)?")
_NUMBER_AND_UNIT = re.compile(r"\W*\d[\d.,]*(.*)")
_TRUTH = {"true": "1", "false": "0"}
MAX_LEVELS = 50  # each level is an input of its own, and a column with more is a name or a note

#: The levels of each categorical column, by its name.
Levels = Mapping[str, Sequence[str]]


@dataclass(frozen=True, eq=False)
class TrainingRows:
    """Clean inputs and outputs, with each row's run. `training_rows` reads them."""

    #: Floats. A categorical column holds the position of each row's level in `levels`.
    x: pd.DataFrame
    y: pd.DataFrame
    levels: dict[str, tuple[str, ...]]
    #: Each row's position in `run_labels`, or None if no runs were declared.
    runs: np.ndarray | None
    run_labels: tuple[str, ...]
    #: Where each row stood in the user's `X`, which may have had empty rows.
    positions: np.ndarray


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
    numbers = _numbers(frame, role, levels or {})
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
    x, y = x[used], y[used]
    _refuse_gaps(x, "X")
    if not allow_missing_outputs:
        _refuse_gaps(y, "Y")
    if unmeasured := list(y.columns[y.isna().all()]):
        raise DataError(f"Y has no values in the column {listing(unmeasured)}.")
    measured = y.notna().any(axis=1).to_numpy()
    return x[measured], y[measured]


def training_rows(X: Any, Y: Any, *, runs: Any = None, allow_missing_outputs: bool = False) -> TrainingRows:
    """Read the tables that a model learns from. Text columns of `X` are categorical inputs."""
    frame, labels = split_runs(X, runs, "X")
    frame = named_table(frame, "X")
    levels = {name: found for name in frame if (found := _levels(frame[name], f"Column {name!r} of X"))}
    x = numeric_table(frame, "X", keep_empty_rows=True, levels=levels)
    # As a column, the positions lose the same empty rows as the inputs.
    position = max(x.columns, key=len) + " position"
    x[position] = np.where(x.notna().any(axis=1), np.arange(len(x)), np.nan)
    x, y = paired_tables(x, Y, allow_missing_outputs=allow_missing_outputs)
    positions = x.pop(position).to_numpy(dtype=int)
    if labels is None:
        return TrainingRows(x, y, levels, None, (), positions)
    return TrainingRows(x, y, levels, *number_runs(labels.iloc[positions]), positions)


def split_runs(table: Any, runs: Any, role: str) -> tuple[pd.DataFrame, pd.Series | None]:
    """Read `runs=`, which names a column of `table` or holds a label for each of its rows.

    Returns the table without that column, and each row's label as text, or NaN where it has none.
    """
    # As an input too, text labels would leave no new run to predict. Numbers may well be both.
    is_text = isinstance(runs, pd.Series) and isinstance(runs.name, str) and _holds_text(runs)
    if is_text and runs.equals(as_frame(table, role).get(runs.name)):
        runs = runs.name
    frame, labels = split_column(table, runs, "runs", role)
    return frame, None if labels is None else _labels(labels)


def number_runs(labels: pd.Series) -> tuple[np.ndarray, tuple[str, ...]]:
    """Each row's run, numbered from 0 in order of appearance, and the runs' labels."""
    numbers, distinct = pd.factorize(labels)
    if (numbers < 0).any():
        raise DataError(
            f"runs has no label for row {labels.index[numbers.argmin()]}. Fill it or drop the row."
        )
    return numbers, tuple(distinct)


def split_column(table: Any, given: Any, option: str, role: str) -> tuple[pd.DataFrame, pd.Series | None]:
    """Read an `option` that names a column or index level of `table`, or holds a value for each row."""
    frame = as_frame(table, role)
    if given is None:
        return frame, None
    if isinstance(given, str):
        name, names = given.strip(), [_original_name(frame, label) for label in frame.columns]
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


def label_text(label: Any) -> str:
    """A run's label or a level as text, so that `" A"` is `"A"`, and 2.0 is 2."""
    whole = isinstance(label, float | np.floating) and float(label).is_integer()
    return " ".join(str(int(label) if whole else label).split())


def labelled(x: pd.DataFrame, levels: Levels) -> pd.DataFrame:
    """The clean table `x` with its levels by name again, as a predictor or a fit takes them."""
    named = x.copy()
    for name in x.columns.intersection(list(levels)):
        named[name] = pd.Categorical.from_codes(x[name].to_numpy(dtype=int), list(levels[name]))
    return named


def is_code(values: Any) -> Any:
    """Where `values` may be a code for no reading. One just under 100 is more likely a percentage."""
    return np.isin(np.abs(values), _CODES) & ((values < 0) | (values > 100))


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
    frame = as_frame(table, role)
    kept: dict[str, pd.Series] = {}
    for position, label in enumerate(frame.columns):
        name, column = str(label).strip(), frame.iloc[:, position]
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


def _original_name(frame: pd.DataFrame, label: Any) -> str:
    """pandas reads a second column "T" as "T.1", and a third as "T.2". Alone, "PM2.5" is no fifth "PM2"."""
    name = str(label).strip()
    if not (copy := re.fullmatch(r"(.*?)\s*\.([1-9]\d?)", name)):
        return name
    earlier = {copy[1], *(f"{copy[1]}.{number}" for number in range(1, int(copy[2])))}
    present = {re.sub(r"\s*(?=\.\d+$)", "", str(each).strip()) for each in frame.columns}
    return copy[1] if earlier <= present else name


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


def as_text(column: pd.Series) -> pd.Series:
    """Python's own strings, without padding. Those of pyarrow take other regular expressions."""
    return column.astype(str).astype(object).str.strip()


def _holds_text(column: pd.Series) -> bool:
    return column.dtype.kind in "OU"


def is_blank(column: pd.Series) -> np.ndarray:
    blank = column.isna().to_numpy()
    return blank | (as_text(column) == "").to_numpy() if _holds_text(column) else blank


def _is_saved_index(column: pd.Series) -> bool:
    values = pd.to_numeric(column[~is_blank(column)], errors="coerce")
    return bool(values.is_unique and (values % 1 == 0).all())


def _refuse_nameless_data(column: pd.Series, position: int, role: str) -> None:
    if not (is_blank(column).all() or (position == 0 and _is_saved_index(column))):
        raise DataError(f"Column {position + 1} of {role} ({column.name!r}) has no name. Name it or drop it.")


def _empty_rows(frame: pd.DataFrame) -> np.ndarray:
    return np.all([is_blank(frame.iloc[:, position]) for position in range(frame.shape[1])], axis=0)


def _labels(column: pd.Series) -> pd.Series:
    codes, distinct = pd.factorize(column)
    texts = np.array([*(label_text(label) or np.nan for label in distinct), np.nan], dtype=object)
    return pd.Series(texts[codes], index=column.index, dtype=object)


def _levels(column: pd.Series, where: str) -> tuple[str, ...]:
    """A categorical column's levels, sorted. Numbers have none, however badly they are typed."""
    if not _holds_text(column):
        return ()
    labels = _labels(column).dropna()
    levels = tuple(sorted(set(labels)))
    if not isinstance(column.dtype, pd.CategoricalDtype):
        if _are_numbers(levels):
            return ()
        folded = pd.Series(levels).str.casefold()
        if len(twins := pd.Series(levels)[folded.duplicated(keep=False)]):
            raise DataError(
                f"{where} has the levels {listing(twins)}, which differ only in their capitals. Spell each "
                'one way or, if they are distinct, convert the column with astype("category").'
            )
    if len(levels) > MAX_LEVELS or len(levels) == len(labels) > 3:
        raise DataError(
            f"{where} holds {len(levels)} different texts in {len(labels)} rows, such as {levels[0]!r}. A "
            f"categorical input needs levels that recur, and at most {MAX_LEVELS}. Drop the column, or "
            "convert it to numbers."
        )
    return levels


def _are_numbers(texts: Sequence[str]) -> bool:
    """Whether any text is a number or a truth value, or all are numbers with units, as in "12 kg"."""
    if any(_NUMBER_LIKE.fullmatch(text) or text.lower() in _TRUTH for text in texts):
        return True
    units = [match[1] for text in texts if (match := _NUMBER_AND_UNIT.fullmatch(text))]
    return len(units) == len(texts) and (len(set(units)) < 2 or any(unit[:1] == " " for unit in units))


def _level_positions(column: pd.Series, levels: Sequence[str], where: str) -> np.ndarray:
    labels = _labels(column)
    positions = pd.Index(levels).get_indexer(pd.Index(labels))
    if len(unseen := labels[(positions < 0) & labels.notna().to_numpy()]):
        raise DataError(
            f"{where} has {unseen.iloc[0]!r} in row {unseen.index[0]}, a level that the model has not seen. "
            f"It knows {listing(levels)}."
        )
    return np.where(positions < 0, np.nan, positions)


def _numbers(frame: pd.DataFrame, role: str, levels: Levels) -> pd.DataFrame:
    values = np.empty(frame.shape)
    for position, name in enumerate(frame.columns):
        column, where = frame[name], f"Column {name!r} of {role}"
        values[:, position] = (
            _level_positions(column, levels[name], where)
            if name in levels
            else _column_numbers(column, where)
        )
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
    blank = is_blank(column)
    text = as_text(column[~blank]).str.replace("\N{MINUS SIGN}", "-")
    if text.str.lower().isin(_TRUTH).any():
        text = text.str.lower().replace(_TRUTH)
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
            f"{where} has {column[~blank].iloc[row]!r} in row {text.index[row]}, which is not a number. "
            'Correct it or, if this input holds labels, convert it with astype("category").'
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
