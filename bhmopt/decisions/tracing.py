"""Traces a user's function of the outputs, and works out the units of its result."""

import math
from collections.abc import Callable
from typing import Any

import pyomo.environ as pyo

from bhmopt.errors import ModelError
from bhmopt.expressions import Formula
from bhmopt.expressions.formula import call_by_name
from bhmopt.expressions.units import magnitude, pyomo_unit, units_of
from bhmopt.predictors.signature import Signature
from bhmopt.solver.pyomo_internals import PyomoUnit
from bhmopt.tables import listing


def trace_outputs(function: Callable[..., Any] | str, signature: Signature, role: str) -> tuple[Formula, Any]:
    """The function, or the output of that name, as a formula of pure numbers; and the result's units or 1."""
    units = {name: pyomo_unit(signature.units[name]) for name in signature.outputs if name in signature.units}
    symbols = {name: pyo.Var(name=name, units=units.get(name)) for name in signature.outputs}
    for symbol in symbols.values():
        symbol.construct()
    if isinstance(function, str) and function not in symbols:
        raise ModelError(f"{function!r} is not an output. The outputs are {listing(symbols)}.")
    result = symbols[function] if isinstance(function, str) else call_by_name(function, symbols, role=role)
    formula = Formula.record(result, symbols, role=role, allow_leaves=True)
    if "" not in formula.results or not formula.arguments:
        raise ModelError(f"{role.capitalize()} must return one expression of the outputs {listing(symbols)}.")
    leaf_units = [units_of(leaf) for leaf in formula.leaves]
    if not units and all(unit is None for unit in leaf_units):
        return formula, 1
    result_units = _result_units(formula, units, leaf_units, role)
    steps = tuple(
        ("constant", 1.0) if step[0] == "leaf" and isinstance(formula.leaves[step[1]], PyomoUnit) else step
        for step in formula.steps
    )
    leaves = tuple(1.0 if isinstance(leaf, PyomoUnit) else magnitude(leaf) for leaf in formula.leaves)
    return Formula(steps, formula.results, leaves), result_units


def _result_units(formula: Formula, outputs: dict[str, Any], leaves: list[Any], role: str) -> Any:
    """Plain numbers take the units of what they are added to or compared with. Two real units must agree."""
    registry = pyo.units.pint_registry

    def common(candidates: list[Any]) -> Any:
        first, *others = [unit for unit in candidates if unit is not None] or [None]
        for other in others:
            same_kind = first.dimensionality == other.dimensionality
            if not (same_kind and math.isclose(registry.Quantity(1.0, first).m_as(other), 1)):
                raise ModelError(f"{role.capitalize()} mixes {first} with {other}. Use pyo.units.convert.")
        return first

    found: list[Any] = []
    for operation, *operands in formula.steps:
        unit = None
        if operation in ("argument", "leaf"):
            given = outputs.get(operands[0]) if operation == "argument" else leaves[operands[0]]
            unit = None if given is None else given._get_pint_unit()
        elif operation != "constant":
            own = [found[operand] for operand in operands]
            left, right = (registry.dimensionless if unit is None else unit for unit in (own[0], own[-1]))
            exponent = formula.steps[operands[-1]]
            if operation in ("add", "negative", "abs", "where"):
                unit = common(own)
            elif operation in ("less", "less_equal", "equal"):
                common(own)
            elif operation in ("multiply", "divide"):
                unit = left * right if operation == "multiply" else left / right
            elif operation == "sqrt" or (operation == "power" and exponent[0] == "constant"):
                unit = left ** (0.5 if operation == "sqrt" else exponent[1])
        found.append(None if unit is None or unit == registry.dimensionless else unit)
    result = found[formula.results[""]]
    return 1 if result is None else PyomoUnit(result, registry)
