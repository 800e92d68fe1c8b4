"""Variables that only abbreviate an expression.

Each has an equation, so the model is right for whatever reads it. But a solver that moves such variables
freely takes many more steps. So our translation and the NL writer put the expression back, as a named one.
"""

import math
from typing import Any

from pyomo.common.autoslots import AutoSlots
from pyomo.core.base.constraint import ConstraintData, IndexedConstraint
from pyomo.core.base.expression import ExpressionData
from pyomo.core.base.var import VarData
from pyomo.core.expr import EqualityExpression, MonomialTermExpression

from bhmopt.compile.pyomo_internals import members, nl_constant, nl_variable, teach_nl_writer


class _OrdinaryVariable(VarData):
    """What an abbreviation turns into. Python changes the class only between those with the same slots."""

    __slots__ = ("definition", "group", "version")
    definition: Any


class Abbreviation(_OrdinaryVariable):
    """It stands for its `definition`, unless it is fixed. A subclass adds no slots."""

    __slots__ = ()

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        teach_nl_writer(cls, _before_abbreviation)  # it looks up each exact class

    @property
    def args(self) -> tuple[Any]:
        return (self.value if self.fixed else self.definition,)

    def arg(self, position: int) -> Any:
        return self.args[position]


class Definition(ConstraintData):
    """The equation of an abbreviation."""

    __slots__ = ("variable",)

    @classmethod
    def of(cls, variable: Abbreviation, component: Any) -> "Definition":
        right = _RightSide(variable.definition)
        # The NL writer takes the variable of a monomial as it is.
        equation = cls(EqualityExpression((MonomialTermExpression((1, variable)), right)), component)
        equation.variable = right.variable = variable
        return equation

    def set_value(self, expr: Any) -> None:
        super().set_value(expr)
        # Once a transformation has rewritten the equation, only that says what the variable is.
        if hasattr(self, "variable"):
            self.variable.__class__ = _OrdinaryVariable


class Definitions(IndexedConstraint):
    """They can number thousands, so a solver passes over them together."""

    def are_implied(self) -> bool:
        return all(map(is_implied, members(self)))


class _RightSide(ExpressionData):
    __slots__ = ("variable",)
    # It belongs to its equation. As a component of no block, clones of the model would share it.
    __deepcopy__ = AutoSlots.Mixin.__deepcopy__

    def create_node_with_local_data(self, values: Any, classtype: Any = None) -> Any:
        return ExpressionData(*values)


def is_implied(constraint: Any) -> bool:
    """Whether it holds by itself once the abbreviations are written out."""
    return constraint.__class__ is Definition and _stands_for_definition(constraint.variable)


def _stands_for_definition(variable: Any) -> bool:
    return isinstance(variable, Abbreviation) and not variable.fixed


def _is_written_out(visitor: Any, variable: Abbreviation) -> bool:
    # Without named expressions, as in Pyomo's incidence analysis, every mention would be a copy.
    return visitor.use_named_exprs and _stands_for_definition(variable)


def _before_abbreviation(visitor: Any, variable: Abbreviation) -> tuple[bool, Any]:
    return (True, None) if _is_written_out(visitor, variable) else nl_variable(visitor, variable)


def _before_right_side(visitor: Any, right: _RightSide) -> tuple[bool, Any]:
    if not _is_written_out(visitor, right.variable):
        return True, None
    # Nothing else in the file uses the variable, so its equation need only hold it in place.
    value = right.variable.value
    return nl_constant(value if isinstance(value, float) and math.isfinite(value) else 0.0)


teach_nl_writer(_RightSide, _before_right_side)
