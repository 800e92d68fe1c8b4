"""Traces a user's function of the outputs, and works out the units of expressions that hold outputs.

Pyomo's own check takes °C for K, and refuses the plain numbers that most limits are written as.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any

import pyomo.environ as pyo

from bhmopt.compile.pyomo_internals import PyomoUnit
from bhmopt.errors import ModelError, listing
from bhmopt.expressions import Formula
from bhmopt.expressions.algebra import leaves_of, symbol
from bhmopt.expressions.formula import SOURCES, call_by_name
from bhmopt.expressions.units import difference_unit, has_units, magnitude, pint_unit, pyomo_unit, units_of
from bhmopt.predictors.signature import Signature


def trace_outputs(function: Callable[..., Any] | str, signature: Signature, role: str) -> tuple[Formula, Any]:
    """The function, or the output of that name, as a formula of pure numbers; and the result's units or 1."""
    symbols = output_symbols(signature)
    if isinstance(function, str) and function not in symbols:
        raise ModelError(f"{function!r} is not an output. The outputs are {listing(symbols)}.")
    result = symbols[function] if isinstance(function, str) else call_by_name(function, symbols, role=role)
    formula, units = pure_formula(result, symbols, role)
    if not formula.arguments:
        raise ModelError(f"{role.capitalize()} must return one expression of the outputs {listing(symbols)}.")
    return formula, units


def output_symbols(signature: Signature) -> dict[str, Any]:
    units = {name: pyomo_unit(unit) for name, unit in signature.units.items()}
    return {name: symbol(name, units.get(name)) for name in signature.outputs}


def pure_formula(expression: Any, symbols: Mapping[str, Any], role: str) -> tuple[Formula, Any]:
    """`expression` as a formula of pure numbers, whose arguments are `symbols`; and its units or 1."""
    formula = Formula.record(expression, symbols, role=role, allow_leaves=True)
    if "" not in formula.results:
        raise ModelError(f"{role.capitalize()} must return one expression of the outputs {listing(symbols)}.")
    units = {name: output for name, output in symbols.items() if has_units(output)}
    if not units and all(units_of(leaf) is None for leaf in formula.leaves):
        return formula, 1
    unit = _result_unit(formula, units, role.capitalize(), strict=True)
    steps = tuple(
        ("constant", 1.0) if step[0] == "leaf" and isinstance(formula.leaves[step[1]], PyomoUnit) else step
        for step in formula.steps
    )
    leaves = tuple(1.0 if isinstance(leaf, PyomoUnit) else magnitude(leaf) for leaf in formula.leaves)
    return Formula(steps, formula.results, leaves), 1 if unit is None else pyomo_unit(unit)


def require_matching_units(expression: Any, role: str) -> Any:
    """Refuse a sum or comparison of one kind of quantity in two units. Returns Pint's unit of it, or None."""
    if not any(map(has_units, leaves_of(expression))):
        return None
    try:
        formula = Formula.record(expression, {}, role=role, allow_leaves=True)
    except ModelError:
        # An external function has units of its own, which only Pyomo's check can follow.
        return None
    return _result_unit(formula, {}, role, strict=False)


def _leaf_unit(leaf: Any, role: str) -> Any:
    if getattr(leaf, "is_probability", False):
        return pyo.units.pint_registry.dimensionless
    if leaf.is_named_expression_type() and not hasattr(leaf, "get_units"):
        return require_matching_units(leaf.expr, role)
    units = units_of(leaf)
    return None if units is None else pint_unit(units)


def _result_unit(formula: Formula, outputs: Mapping[str, Any], role: str, *, strict: bool) -> Any:
    """Plain numbers, whose unit is None, take the units of what they are added to or compared with."""
    found: list[Any] = []
    varies: list[bool] = []
    for operation, *operands in formula.steps:
        unit = None
        if operation in SOURCES:
            is_unit = operation == "leaf" and isinstance(formula.leaves[operands[0]], PyomoUnit)
            varies.append(not is_unit and operation != "constant")
        else:
            varies.append(any(varies[i] for i in operands))
        if operation == "argument":
            unit = pint_unit(outputs[operands[0]]) if operands[0] in outputs else None
        elif operation == "leaf":
            unit = _leaf_unit(formula.leaves[operands[0]], role)
        elif operation != "constant" and (own := [found[i] for i in operands if found[i] is not None]):
            exponent = formula.steps[operands[-1]]
            if operation in ("add", "negative", "abs", "where"):
                unit = _common(own, role, strict)
                signs = [formula.steps[i][0] == "negative" for i in operands if _has_offset(found[i])]
                if operation == "abs" or (operation == "add" and 2 * sum(signs) == len(signs)):
                    unit = difference_unit(unit)
            elif operation in ("less", "less_equal", "equal"):
                _common(own, role, strict)
            elif operation in ("multiply", "divide"):
                # A ratio of kPa to bar would pass for a plain number. One of bare units is a mere factor.
                if operation == "divide" and varies[-1] and not any(each.dimensionless for each in own):
                    _common(own, role, strict=False)
                unit = _product(
                    found[operands[0]], found[operands[1]], 1 if operation == "multiply" else -1, role
                )
            elif operation == "sqrt" or (operation == "power" and exponent[0] == "constant"):
                unit = own[0] ** (0.5 if operation == "sqrt" else exponent[1])
        found.append(unit)
    return found[formula.results[""]]


def _has_offset(unit: Any) -> bool:
    return unit is not None and unit.dimensionality == {"[temperature]": 1} and difference_unit(unit) != unit


def _product(left: Any, right: Any, power: int, role: str) -> Any:
    if left is None or right is None:
        return left if right is None else right**power
    unit = left * right**power
    if _has_offset(left) != _has_offset(right):
        reading = left if _has_offset(left) else right
        # This is what pyo.units.convert makes of °C: the number stays, and only the label changes.
        if unit != reading and unit.dimensionality == reading.dimensionality:
            raise _mixture(role, reading, unit)
    return unit


def _common(units: list[Any], role: str, strict: bool) -> Any:
    """The unit that all have. Unless `strict`, different kinds of quantity are left to Pyomo's check."""
    registry = pyo.units.pint_registry
    if any(not unit.dimensionless for unit in units):
        # Beside a dimension, a dimensionless value is one that was divided by its units.
        units = [unit for unit in units if unit != registry.dimensionless]
    first, *others = sorted(units, key=_has_offset, reverse=True)
    for other in others:
        if first.dimensionality == other.dimensionality:
            size = registry.Quantity(1.0, difference_unit(first)).m_as(difference_unit(other))
            same_zero = not _has_offset(first) or other in (first, difference_unit(first))
            if not (math.isclose(size, 1) and same_zero):
                raise _mixture(role, first, other)
        elif strict:
            raise _mixture(role, first, other)
    return first


def _mixture(role: str, first: Any, second: Any) -> ModelError:
    advice = "Use pyo.units.convert."
    if _has_offset(first):
        advice = (
            f"Pyomo cannot convert between them. Write the other value as a plain number in {first}, or "
            "convert by hand, as in (T / pyo.units.get_units(T) + 273.15) * pyo.units.K."
        )
    return ModelError(f"{role} mixes {first} with {second}. {advice}")
