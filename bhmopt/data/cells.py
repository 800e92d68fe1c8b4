"""What the cells of a column hold: numbers however they are typed, labels, blanks or a logger's code."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from bhmopt.errors import DataError, listing

#: What loggers and historians write when they have no reading.
_CODES = (99, 99.9, 99.99, 999, 999.25, 999.9, 999.99, 9999, 9999.9, 32767, 32768, 99999, 999999)
_DECIMAL_COMMA = r"[+-]?\d*,\d+([eE][+-]?\d+)?"
_GROUPED_THOUSANDS = r"[+-]?[1-9]\d{0,2},\d{3}"
# Digits and no letters, however mistyped, or a number with an exponent.
_NUMBER_LIKE = re.compile(r"[\W_]*\d[\W\d_]*([eE][+-]?\d+)?")
_NUMBER_AND_UNIT = re.compile(r"\W*\d[\d.,]*(.*)")
#: A cell such as "<0.2", as its sign and its number.
BEYOND_A_LIMIT = r"^([<>≤≥])=?\s*([-+−]?[.,]?\d.*)"
_AS_TIME = "If they say when each row was measured, name the column in time=."
_TRUTH = {"true": "1", "false": "0"}
MAX_LEVELS = 50  # each level is an input of its own, and a column with more is a name or a note
#: The levels of each categorical column, by its name.
Levels = Mapping[str, Sequence[str]]


def as_text(column: pd.Series) -> pd.Series:
    """Python's own strings, without padding. Those of pyarrow take other regular expressions."""
    return column.astype(str).astype(object).str.strip()


def holds_text(column: pd.Series) -> bool:
    return column.dtype.kind in "OU"


def is_blank(column: pd.Series) -> np.ndarray:
    blank = column.isna().to_numpy()
    return blank | (as_text(column) == "").to_numpy() if holds_text(column) else blank


def logger_codes(values: np.ndarray) -> np.ndarray:
    """Where a column holds a code: a candidate that outnumbers the readings near it, or alone is below 0."""
    # One just under 100 is more likely a percentage.
    codes = np.isin(np.abs(values), _CODES) & ((values < 0) | (values > 100))
    others = values[~codes & ~np.isnan(values)]
    for code in np.unique(values[codes]) if len(others) else ():
        near = np.abs(others - code) <= np.ptp(np.quantile(others, [0.25, 0.75])) / 2
        if near.sum() >= np.sum(values == code) and not code < 0 <= others.min():
            codes &= values != code
    return codes & (len(others) > 0)


def label_text(label: Any) -> str:
    """A run's label or a level as text, so that `" A"` is `"A"`, and 2.0 is 2."""
    whole = isinstance(label, float | np.floating) and float(label).is_integer()
    return " ".join(str(int(label) if whole else label).split())


def as_labels(column: pd.Series) -> pd.Series:
    codes, distinct = pd.factorize(column)
    texts = np.array([*(label_text(label) or np.nan for label in distinct), np.nan], dtype=object)
    return pd.Series(texts[codes], index=column.index, dtype=object)


def labelled(x: pd.DataFrame, levels: Levels) -> pd.DataFrame:
    """The clean table `x` with its levels by name again, as a predictor or a fit takes them."""
    named = x.copy()
    for name in x.columns.intersection(list(levels)):
        named[name] = pd.Categorical.from_codes(x[name].to_numpy(dtype=int), list(levels[name]))
    return named


def column_levels(column: pd.Series, where: str) -> tuple[str, ...]:
    """A categorical column's levels, sorted. Numbers have none, however badly they are typed."""
    if not holds_text(column):
        return ()
    labels = as_labels(column).dropna()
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


def as_numbers(frame: pd.DataFrame, role: str, levels: Levels) -> pd.DataFrame:
    values = np.empty(frame.shape)
    for position, name in enumerate(frame.columns):
        column = frame[name]
        where = f"Column {name!r} of {role}"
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


def _level_positions(column: pd.Series, levels: Sequence[str], where: str) -> np.ndarray:
    labels = as_labels(column)
    positions = pd.Index(levels).get_indexer(pd.Index(labels))
    if len(unseen := labels[(positions < 0) & labels.notna().to_numpy()]):
        raise DataError(
            f"{where} has {unseen.iloc[0]!r} in row {unseen.index[0]}, a level that the model has not seen. "
            f"It knows {listing(levels)}."
        )
    return np.where(positions < 0, np.nan, positions)


def _column_numbers(column: pd.Series, where: str) -> np.ndarray:
    if column.dtype.kind in "biuf":
        return column.to_numpy(dtype=float, na_value=np.nan)
    if column.dtype.kind in "mMc":
        advice = "" if column.dtype.kind == "c" else f" {_AS_TIME}"
        raise DataError(
            f"{where} holds {column.dtype} values. Convert them to real numbers, such as seconds.{advice}"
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
        advice = "Correct it"
        if re.match(BEYOND_A_LIMIT, text.iloc[row]):
            advice = "Only calibrate, fit_gp and identify learn from readings beyond a limit. Give a number"
        elif text.iloc[row].startswith(tuple("<>≤≥")):
            advice = 'Write the limit as a number, as in "<0.2",'
        raise DataError(
            f"{where} has {column[~blank].iloc[row]!r} in row {text.index[row]}, which is not a number. "
            f'{advice} or, if this input holds labels, convert it with astype("category").'
        )
    values = np.full(len(column), np.nan)
    values[~blank] = text.to_numpy(dtype=object).astype(float)
    return values
