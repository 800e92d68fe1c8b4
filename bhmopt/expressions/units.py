"""Pyomo units, kept as text in predictors and converted at the edge of a block."""

from typing import Any

import pyomo.environ as pyo
from pyomo.core.base.units_container import UnitsError

from bhmopt.errors import ModelError
from bhmopt.expressions.algebra import is_number
from bhmopt.solver.pyomo_internals import PyomoUnit


def unit_text(unit: Any) -> str:
    """The text that `pyomo_unit` reads back, from a Pyomo unit, a product of units, or such text."""
    found = pyomo_unit(unit) if isinstance(unit, str) else unit
    if not hasattr(found, "is_expression_type") or pyo.value(found, exception=False) != 1:
        raise ModelError(f"{unit!r} is not a Pyomo unit, such as pyo.units.K or pyo.units.m / pyo.units.s.")
    return format(pyo.units.get_units(found)._get_pint_unit(), "C")


def pyomo_unit(text: str) -> Any:
    registry = pyo.units.pint_registry
    try:
        return PyomoUnit(registry.parse_units(text), registry)
    except (AttributeError, ValueError) as error:
        raise ModelError(f"{text!r} is not a unit that Pyomo knows.") from error


def units_of(expression: Any) -> Any | None:
    """The units of `expression`, or None if it has none."""
    # Asking a component itself spares a model with no units the half second that loading them takes.
    if is_number(expression) or (hasattr(expression, "get_units") and expression.get_units() is None):
        return None
    units = pyo.units.get_units(expression)
    return None if units is None or units._get_pint_unit() == pyo.units.pint_registry.dimensionless else units


def magnitude(expression: Any, unit: str | None = None, *, role: str = "the value") -> Any:
    """`expression` as a pure number of `unit`, or of its own units.

    A value with no units is taken to be in `unit` already.
    """
    try:
        own = units_of(expression)
        if own is None:
            return expression
        if unit is None:
            return expression / own
        # Pyomo converts by a factor alone, which would misread a temperature in °C as one in K.
        quantity = pyo.units.pint_registry.Quantity
        offset, one = (quantity(value, own._get_pint_unit()).m_as(unit) for value in (0.0, 1.0))
    except (UnitsError, TypeError) as error:
        raise ModelError(f"The units of {role} do not fit: {error}") from error
    return (one - offset) * (expression / own) + offset
