"""Every use of Pyomo's private names: where it has no public one, or that is slower than a small solve."""

from collections import deque
from collections.abc import Iterable, Sequence
from itertools import repeat
from operator import attrgetter
from typing import Any

import numpy as np
from pyomo.core import Constraint, Expression, Objective, Var
from pyomo.core.base.external import PythonCallbackFunction
from pyomo.core.base.units_container import _PyomoUnit

PyomoUnit = _PyomoUnit
#: A Var's bounds as they were given (None, a number or an expression), and its domain.
given_lower, given_upper, domain_of = map(attrgetter, ("_lb", "_ub", "_domain"))
_VALUE = attrgetter("_value")
_FIELDS = {
    Var: [given_lower, given_upper, domain_of, attrgetter("_fixed")],
    Constraint: [attrgetter("_expr"), attrgetter("_active")],
    Objective: [attrgetter(name) for name in ("expr", "active", "sense")],
    Expression: [attrgetter("expr")],
}


def read_values(components: Sequence[Any]) -> np.ndarray:
    """The values of Vars or mutable Params, with NaN for a Var that has none."""
    return np.array(list(map(_VALUE, components)), dtype=float)


def write_values(components: Iterable[Any], values: np.ndarray) -> None:
    deque(map(setattr, components, repeat("_value"), values.ravel().tolist()), maxlen=0)


def members(component: Any) -> Any:
    """The component's entries, in no particular order."""
    return component._data.values()


def fingerprint(block: Any) -> list[Any]:
    """Objects of which one is replaced by any change to `block`, other than to its values."""
    found = list(block.component_objects(active=True))
    for component in tuple(found):
        for field in _FIELDS.get(component.ctype, ()):
            try:
                found += map(field, members(component))
            except AttributeError:  # a matrix constraint, whose arrays can change in place
                found.append(object())
    return found


def external_function(node: Any) -> tuple[str, str | None]:
    """The component that `node` calls, and the function's name in its library (None if it is Python's)."""
    return node._fcn.name, None if isinstance(node._fcn, PythonCallbackFunction) else node._fcn._function


def operate(node: Any, numbers: Sequence[float]) -> Any:
    """The operation of `node` on `numbers`."""
    return node._apply_operation(numbers)


def set_symbol_map(results: Any, symbols: Any) -> None:
    """Tell `model.solutions.load_from` which components the names in `results` stand for."""
    results._smap, results._smap_id = symbols, None
