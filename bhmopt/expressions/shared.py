"""Named Expressions that stay quick in `pyo.value` and in unit checks, however often they are mentioned.

Solvers compute a named Expression once. Pyomo's evaluation and its unit check walk it again at every mention,
which for a network or a GP comes to millions of nodes. Both take these classes for leaves instead.
"""

import sys
from collections.abc import Sequence
from typing import Any

import pyomo.environ as pyo
from pyomo.common.numeric_types import native_types
from pyomo.core.base.expression import ExpressionData, IndexedExpression
from pyomo.core.expr import Expr_ifExpression, ProductExpression, SumExpression

from bhmopt.solver.pyomo_internals import REPEATING_WALKERS, operate, set_members
from bhmopt.solver.threads import paused_gc

#: Levels of an expression that are entered at once. With two frames each, far below Python's limit.
_DEEPEST = 150


class EvaluatedOnce:
    """For a named Expression that works out its own value, and whose class says what its units are."""

    __slots__ = ()

    def is_expression_type(self, expression_system: Any = None) -> bool:
        # Every walker asks through this one method, so only the caller tells them apart.
        if sys._getframe(1).f_code.co_qualname in REPEATING_WALKERS:
            return False
        return expression_system is None or expression_system == ExpressionData.EXPRESSION_SYSTEM

    def __call__(self, exception: Any = True) -> Any:
        try:
            return value_of(self)
        except (TypeError, ValueError):
            if exception:
                raise
            return None


class SharedPart(EvaluatedOnce, ExpressionData):
    """A pure number in a block's formulas."""

    __slots__ = ()

    def get_units(self) -> None:
        return None


class SharedParts(IndexedExpression):
    _ComponentDataClass = SharedPart

    @classmethod
    def of(cls, bodies: Sequence[Any]) -> "SharedParts":
        """Several times quicker than a rule, which checks each index and each body."""
        parts = cls(pyo.RangeSet(0, len(bodies) - 1), initialize={})
        parts.construct()
        set_members(parts, (SharedPart(body, parts) for body in bodies))
        return parts

    @property
    def active(self) -> bool:
        """Has a unit check of the whole block pass them over. Expressions work whether active or not."""
        return False


class _TooDeep(Exception):
    """Holds a node to evaluate first."""


# Nothing in it is garbage, and a collection can take longer than the evaluation.
@paused_gc()
def value_of(root: Any) -> Any:
    """As `pyo.value`, but with each node computed once, and only the branch of an `Expr_if` that is taken."""
    known: dict[int, Any] = {}

    def visit(node: Any, depth: int) -> Any:
        kind = node.__class__
        if kind in native_types:
            return node
        if (value := known.get(id(node))) is not None:
            return value
        if depth > _DEEPEST:
            raise _TooDeep(node)
        depth += 1
        if kind is SumExpression:
            value = 0.0
            for term in node.args:
                # Nearly all nodes are a number times a shared part.
                if term.__class__ is ProductExpression and (pair := term.args)[0].__class__ is float:
                    value += pair[0] * (known.get(id(pair[1])) or visit(pair[1], depth))
                else:
                    value += visit(term, depth)
        elif kind is ProductExpression:
            left, right = node.args
            value = visit(left, depth) * visit(right, depth)
        elif kind is SharedPart:
            value = visit(node.args[0], depth)
        elif kind is Expr_ifExpression:
            value = visit(node.args[1 if visit(node.args[0], depth) else 2], depth)
        elif node.is_expression_type():
            value = operate(node, [visit(part, depth) for part in node.args])
        elif (value := node(exception=False)) is None:
            raise ValueError(f"No value for uninitialized {type(node).__name__} object {node.name}")
        known[id(node)] = value
        return value

    waiting = [root]
    while True:
        try:
            value = visit(waiting[-1], 0)
        except _TooDeep as deep:
            waiting.append(deep.args[0])
        else:
            if waiting.pop() is root:
                return value
