"""The named Expression that a user gets for a risk measure."""

from typing import Any

import pyomo.environ as pyo
from pyomo.core.base.expression import ScalarExpression
from pyomo.core.base.units_container import UnitsError

from bhmopt.expressions.algebra import is_expression
from bhmopt.expressions.shared import EvaluatedOnce
from bhmopt.expressions.units import difference_unit, magnitude, pint_unit, unit_text, units_of


class MeasureExpression(EvaluatedOnce, ScalarExpression):
    """It knows its measure and its units, and converts a limit that it is compared with."""

    risk: Any

    # Pyomo's own in-place operators copy the formula out, where refinement would no longer reach it.
    __iadd__, __imul__ = ScalarExpression.__add__, ScalarExpression.__mul__
    __itruediv__, __ipow__ = ScalarExpression.__truediv__, ScalarExpression.__pow__
    __hash__ = ScalarExpression.__hash__

    @property
    def is_probability(self) -> bool:
        return self.risk.measure.is_probability

    def __call__(self, exception: Any = True) -> Any:
        value = self.risk.value_in_arrays()
        return super().__call__(exception) if value is None else value

    def get_units(self) -> Any:
        return units_of(self.risk.factor)

    def __le__(self, limit: Any) -> Any:
        return super().__le__(self._converted(limit))

    def __ge__(self, limit: Any) -> Any:
        return super().__ge__(self._converted(limit))

    def __eq__(self, limit: Any) -> Any:
        return super().__eq__(self._converted(limit))

    def _converted(self, limit: Any) -> Any:
        """What cannot be converted with certainty stays as it is, for `bo.solve` to judge."""
        if not is_expression(limit) or not (self.is_probability or self.get_units() is not None):
            return limit
        try:
            given = units_of(limit)
        except UnitsError:
            return limit
        if given is None:
            return limit
        units = pyo.units.dimensionless if self.is_probability else self.get_units()
        own, other = pint_unit(units), pint_unit(given)
        if own == other or own.dimensionality != other.dimensionality:
            return limit
        if (difference_unit(own) != own and not self._is_an_output()) or difference_unit(other) != other:
            return limit
        return magnitude(limit, unit_text(units), role=f"the limit on '{self.name}'") * units

    def _is_an_output(self) -> bool:
        """In °C, anything else may as well be a difference of temperatures."""
        if self.risk.recourse is not None:
            return False
        formula = self.risk.measure.formula
        (coefficient, position), *others = formula.summands()
        return not others and abs(coefficient) == 1 and formula.steps[position][0] == "argument"
