"""Every use of Pyomo's private names: where it has no public one, or that is slower than a small solve."""

from collections import deque
from collections.abc import Callable, Iterable, Sequence
from itertools import repeat
from operator import attrgetter
from typing import Any

import numpy as np
from pyomo.core import Constraint, Expression, Objective, Var
from pyomo.core.base.block import BlockData
from pyomo.core.base.external import _AMPLEXPORTS, _ARGLIST, AMPLExternalFunction, PythonCallbackFunction
from pyomo.core.base.units_container import _PyomoUnit
from pyomo.repn import ampl
from pyomo.util.check_units import _component_data_handlers

PyomoUnit = _PyomoUnit
#: AMPL's records for one call of a compiled function, and for the services that a library may use.
AmplCall, AmplServices = _ARGLIST, _AMPLEXPORTS
#: A Var's bounds as they were given (None, a number or an expression), and its domain.
given_lower, given_upper, domain_of = map(attrgetter, ("_lb", "_ub", "_domain"))
#: The rule that a Var's bounds were declared with, or None; and a component's entries by index.
declared_bounds = attrgetter("_rule_bounds")
entries_of = attrgetter("_data")
_VALUE = attrgetter("_value")
_FIELDS = {
    Var: [given_lower, given_upper, domain_of, attrgetter("_fixed")],
    Constraint: [attrgetter("_expr"), attrgetter("_active")],
    Objective: [attrgetter(name) for name in ("expr", "active", "sense")],
    Expression: [attrgetter("expr")],
}


def read_values(components: Sequence[Any]) -> np.ndarray:
    """The values of Vars or mutable Params, with NaN for a Var that has none."""
    return np.array(held_values(components), dtype=float)


def held_values(components: Sequence[Any]) -> list[Any]:
    """The same as they are held, with Pyomo's own mark for one that has none."""
    return list(map(_VALUE, components))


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


def external_definition(node: Any) -> tuple[str, dict[str, Any], Sequence[Any]]:
    """The name of the `ExternalFunction` that `node` calls, the keywords that made it, and its arguments."""
    called = node._fcn
    if not isinstance(called, PythonCallbackFunction):
        return called.name, {"library": called._library, "function": called._function}, node.args
    given = {"function": called._fcn, "gradient": called._grad, "hessian": called._hess, "fgh": called._fgh}
    # Pyomo adds a last argument of its own.
    return called.name, {key: each for key, each in given.items() if each is not None}, node.args[:-1]


class OwnEvaluation(AMPLExternalFunction):
    """A library's function whose (value, gradient, Hessian) come from `compute(name, arguments)` instead."""

    def _evaluate(self, args: Sequence[float], fixed: Any, fgh: int) -> Any:
        return self.compute(self._function, args)


def add_member(component: Any, index: Any, entry: Any) -> None:
    """Make `entry` the component's member at `index`, unchecked."""
    component._data[index], entry._index = entry, index


def teach_nl_writer(kind: type, before: Callable[[Any, Any], tuple[bool, Any]]) -> None:
    """For a class of ours with one argument. `before(visitor, node)` says to enter it, or gives a result."""
    ampl._before_child_handlers[kind] = before
    ampl._operator_handles[kind] = lambda visitor, node, argument: argument


def nl_variable(visitor: Any, variable: Any) -> tuple[bool, Any]:
    return ampl._before_child_handlers._before_var(visitor, variable)


def nl_constant(value: float) -> tuple[bool, Any]:
    return False, (ampl._CONSTANT, value)


def exempt_from_unit_checks(ctype: type, kind: type) -> None:
    """Have `assert_units_consistent` pass over the entries of our class `kind`, which are pure numbers."""
    check = _component_data_handlers[ctype]
    _component_data_handlers[ctype] = lambda entry: None if entry.__class__ is kind else check(entry)


def operate(node: Any, numbers: Sequence[float]) -> Any:
    """The operation of `node` on `numbers`."""
    return node._apply_operation(numbers)


def pint_unit_of(unit: Any) -> Any:
    """Pint's unit behind one of Pyomo's."""
    return unit._get_pint_unit()


def init_scalar_block(block: Any, init_component: Callable[[], None]) -> None:
    """What `ScalarBlock.__init__` does, with `init_component` in place of `Block.__init__`."""
    block._suppress_ctypes = set()
    BlockData.__init__(block, component=block)
    init_component()
    add_member(block, None, block)


def drop_rule(block: Any) -> None:
    block._rule = None


def set_capabilities(solver: Any, capabilities: Any) -> None:
    """Before `LegacySolverWrapper.__init__`, which otherwise claims them all."""
    solver._capabilities = capabilities


def set_symbol_map(results: Any, symbols: Any) -> None:
    """Tell `model.solutions.load_from` which components the names in `results` stand for."""
    results._smap, results._smap_id = symbols, None
