"""Pyomo units, kept as text in predictors and converted at the edge of a block."""

import math
import re
from typing import Any

import pyomo.environ as pyo
from pyomo.core.base.units_container import UnitsError

from bhmopt.compile.pyomo_internals import PyomoUnit, pint_unit_of
from bhmopt.errors import ModelError
from bhmopt.expressions.algebra import is_number, leaves_of


def unit_text(unit: Any) -> str:
    """The text that `pyomo_unit` reads back, from a Pyomo unit, a product of units, or such text."""
    found = pyomo_unit(unit) if isinstance(unit, str) else unit
    if not hasattr(found, "is_expression_type") or pyo.value(found, exception=False) != 1:
        raise ModelError(f"{unit!r} is not a Pyomo unit, such as pyo.units.K or pyo.units.m / pyo.units.s.")
    return format(pint_unit(found), "C")


def pyomo_unit(unit: Any) -> Any:
    """From text, or from one of Pint's units."""
    registry = pyo.units.pint_registry
    try:
        return PyomoUnit(registry.parse_units(unit) if isinstance(unit, str) else unit, registry)
    except (AttributeError, ValueError) as error:
        raise ModelError(f"{unit!r} is not a unit that Pyomo knows.") from error


def pint_unit(expression: Any) -> Any:
    return pint_unit_of(pyo.units.get_units(expression))


def has_units(leaf: Any) -> bool:
    """Whether a Var, Param or measure was declared with units, if only with `dimensionless`, or is a unit."""
    return isinstance(leaf, PyomoUnit) or (hasattr(leaf, "get_units") and leaf.get_units() is not None)


def units_of(expression: Any) -> Any | None:
    """The units of `expression`, or None if nothing in it has any. A fraction has units: `dimensionless`."""
    # Asking the components first spares a model with no units the half second that loading them takes.
    if not any(map(has_units, leaves_of(expression))):
        return None
    return pyo.units.get_units(expression.get_units() if hasattr(expression, "get_units") else expression)


def difference_unit(unit: Any) -> Any:
    """Pint's unit for a difference of two values in `unit`. It is another only for the likes of °C."""
    text = re.sub(r"\bdegree_(?=Celsius|Fahrenheit|Reaumur)", "delta_degree_", format(unit, "C"))
    return pyo.units.pint_registry.parse_units(text)


def conversion(own: Any, unit: Any, role: str) -> tuple[float, float]:
    """Slope and offset that take a number in Pint's unit `own` to `unit`."""
    # Pyomo converts by a factor alone, which would misread a temperature in °C as one in K.
    registry = pyo.units.pint_registry
    try:
        offset, one = (registry.Quantity(value, own).m_as(unit) for value in (0.0, 1.0))
    except TypeError as error:
        raise ModelError(f"The units of {role} do not fit: {error}") from error
    if one != 1 and own == registry.dimensionless and registry.get_root_units(unit)[1] != own:
        raise ModelError(f"The units of {role} do not fit: it is dimensionless, and must be in {unit}.")
    return one - offset, offset


def magnitude(expression: Any, unit: str | None = None, *, role: str = "the value") -> Any:
    """`expression` as a pure number of `unit`, or of its own units.

    A value with no units, or one that was divided by them, is taken to be in `unit` already.
    """
    try:
        own = units_of(expression)
    except UnitsError as error:
        raise ModelError(f"The units of {role} do not fit: {error}") from error
    if own is None:
        return expression
    is_fraction = pint_unit(own) == pyo.units.pint_registry.dimensionless
    number = expression if is_fraction else expression / own
    if unit is None or (is_fraction and _is_divided_by_units(expression, unit)):
        return number
    slope, offset = conversion(pint_unit(own), unit, role)
    constants = filter(is_number, leaves_of(expression))
    if is_fraction and slope != 1 and any(math.isclose(constant, slope) for constant in constants):
        raise ModelError(
            f"The units of {role} are dimensionless, and would be converted to {unit}, but it already has "
            f"the factor {slope:g}. Leave that out, or multiply by the unit to say that it is converted."
        )
    return slope * number + offset


def _is_divided_by_units(expression: Any, unit: str) -> bool:
    wanted = pint_unit(pyomo_unit(unit))
    written = [pint_unit(leaf) for leaf in leaves_of(expression) if isinstance(leaf, PyomoUnit)]
    return wanted in written if wanted.dimensionless else any(not each.dimensionless for each in written)
