"""Read the present values and bounds of Pyomo's Vars and Params into arrays."""

from collections.abc import Iterable, Sequence
from numbers import Real
from typing import Any

import numpy as np
from pyomo.common.numeric_types import native_numeric_types, value

from bhmopt.compile.errors import UnsupportedModelError
from bhmopt.compile.pyomo_internals import domain_of, given_lower, given_upper


def leaf_values(leaves: Sequence[Any]) -> np.ndarray:
    """The values of Params and fixed Vars, each of which must have one."""
    values = [leaf(exception=False) for leaf in leaves]
    for leaf, number in zip(leaves, values, strict=True):
        is_real = number.__class__ in native_numeric_types or isinstance(number, Real)
        if not is_real or number != number:
            raise UnsupportedModelError(
                f"'{leaf.name}' is a parameter or is fixed, but its value is {number!r}. Give it a number."
            )
    return np.array(values, dtype=float)


def variable_bounds(variables: Sequence[Any]) -> tuple[np.ndarray, np.ndarray]:
    """The (lower, upper) bounds. This is `Var.bounds`, at a fifth of its cost."""
    lower, upper = _bounds(variables, required=True)
    for i in np.flatnonzero(np.isnan(lower) | np.isnan(upper)).tolist():
        raise UnsupportedModelError(f"Variable '{variables[i].name}' has a bound that is NaN.")
    return lower, upper


def crossed_variables(variables: Sequence[Any]) -> list[Any]:
    """The free variables whose lower bound is above their upper. A bound with no value counts as none."""
    variables = [v for v in variables if not (v.fixed or (given_lower(v) is None and given_upper(v) is None))]
    if not variables:
        return []
    lower, upper = _bounds(variables, required=False)
    return [variables[i] for i in np.flatnonzero(lower > upper).tolist()]


def integer_variables(variables: Sequence[Any]) -> np.ndarray:
    """Which variables take whole numbers. Other discrete ones are refused, since they would be relaxed."""
    integers = np.zeros(len(variables), dtype=bool)
    for example, members in _by_domain(variables):
        if not example.is_continuous():
            if not example.is_integer() or any(end and end % 1 for end in example.domain.bounds()):
                raise UnsupportedModelError(
                    f"Variable '{example.name}' is discrete ({example.domain}), but not over a range of "
                    "whole numbers. Choose among its values with binary variables."
                )
            integers[members] = True
    return integers


def _bounds(variables: Sequence[Any], *, required: bool) -> tuple[np.ndarray, np.ndarray]:
    lower = _numbers(map(given_lower, variables), -np.inf, required)
    upper = _numbers(map(given_upper, variables), np.inf, required)
    for example, members in _by_domain(variables):
        low, high = example.domain.bounds()
        lower[members] = np.maximum(lower[members], -np.inf if low is None else low)
        upper[members] = np.minimum(upper[members], np.inf if high is None else high)
    return lower, upper


def _numbers(bounds: Iterable[Any], missing: float, required: bool) -> np.ndarray:
    numbers = [b if b is None or b.__class__ in native_numeric_types else value(b, required) for b in bounds]
    return np.array([missing if number is None else number for number in numbers], dtype=float)


def _by_domain(variables: Sequence[Any]) -> list[tuple[Any, Any]]:
    """One variable with each domain, and which variables share that domain."""
    ids = [*map(id, map(domain_of, variables))]
    if len(set(ids)) == 1:
        return [(variables[0], slice(None))]
    domains = np.array(ids, dtype=np.uint64)
    order = np.argsort(domains, kind="stable")
    groups = np.split(order, np.flatnonzero(np.diff(domains[order])) + 1)
    return [(variables[members[0]], members) for members in groups if len(members)]
