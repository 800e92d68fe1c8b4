"""Checks of the options and values that users pass."""

import math
from collections.abc import Iterable, Mapping, Sequence
from numbers import Integral, Real
from typing import Any

import numpy as np
import pandas as pd

from bhmopt.errors import DataError, ModelError, listing


def whole_number(value: Any, name: str, *, least: int, most: float = math.inf) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or not least <= int(value) <= most:
        span = f"of at least {least}" if most == math.inf else f"from {least} to {most}"
        raise ModelError(f"{name} must be a whole number {span}, not {value!r}.")
    return int(value)


def real_number(value: Any, name: str, *, least: float = -math.inf, most: float = math.inf) -> float:
    if not isinstance(value, Real) or not math.isfinite(value) or not least <= float(value) <= most:
        floor = f" of at least {least:g}" if least > -math.inf else ""
        span = floor if most == math.inf else f" from {least:g} to {most:g}"
        raise ModelError(f"{name} must be a finite number{span}, not {value!r}.")
    return float(value)


def one_of(value: Any, name: str, choices: Sequence[Any]) -> None:
    if value not in choices:
        raise ModelError(f"{name} must be one of {listing(choices)}, not {value!r}.")


def by_name(values: Any, role: str, known: Iterable[str] | None = None) -> dict[str, Any]:
    """A dict or a table's row as a dict. With `known`, it may hold no other names."""
    if not isinstance(values, Mapping | pd.Series):
        raise DataError(f"{role} must be a dict of values by name, not {type(values).__name__}.")
    named = {str(name).strip(): value for name, value in values.items()}
    if known is not None and (unknown := [name for name in named if name not in known]):
        raise DataError(f"{role} names {listing(unknown)}, which is none of {listing(known)}.")
    return named


def vector(values: Any, names: Sequence[str], role: str) -> np.ndarray:
    """The entries `names` of `values`, in order. A gap is NaN, and other entries are ignored."""
    named = by_name(values, role)
    if absent := [name for name in names if name not in named]:
        raise DataError(f"{role} lacks {listing(absent)}. It has {listing(named)}.")
    result = np.empty(len(names))
    for position, name in enumerate(names):
        value = named[name]
        try:
            result[position] = math.nan if value is None or value is pd.NA else float(value)
        except (TypeError, ValueError):
            raise DataError(f"{name!r} in {role} is {value!r}, which is not a number.") from None
    return result


def finite_vector(values: Any, names: Sequence[str], role: str) -> np.ndarray:
    result = vector(values, names, role)
    if gaps := not_finite(result, names):
        raise DataError(f"{role} has no finite value for {listing(gaps)}.")
    return result


def not_finite(values: np.ndarray, names: Sequence[str]) -> list[str]:
    """The names of the columns of `values` that hold a NaN or an infinity."""
    finite = np.isfinite(np.atleast_2d(values)).all(axis=0)
    return [name for name, good in zip(names, finite, strict=True) if not good]


def deviations(values: Any, names: Sequence[str], role: str) -> np.ndarray:
    """Standard deviations for some of `names`; the others get zero."""
    given = by_name(values, role, names)
    return np.array([real_number(given.get(name, 0), f"{role}[{name!r}]", least=0) for name in names])


def numbers_by_name(
    given: Any, names: Sequence[str], role: str, *, above: float = -math.inf, at_least: float = -math.inf
) -> np.ndarray:
    """A finite number for each of `names`, from one number or a mapping."""
    numbers = dict(given) if isinstance(given, Mapping | pd.Series) else dict.fromkeys(names, given)
    if unknown := [name for name in numbers if name not in names]:
        raise ModelError(f"{role} names {listing(unknown)}, which is none of {listing(names)}.")
    if absent := [name for name in names if name not in numbers]:
        raise ModelError(f"{role} lacks {listing(absent)}.")
    for name, value in numbers.items():
        if not isinstance(value, int | float | np.integer | np.floating) or not math.isfinite(value):
            raise ModelError(f"{role} for {name!r} must be a finite number, not {value!r}.")
        if value <= above or value < at_least:
            limit = f"above {above}" if value <= above else f"at least {at_least}"
            raise ModelError(f"{role} for {name!r} must be {limit}, not {value}.")
    return np.array([numbers[name] for name in names], dtype=float)
