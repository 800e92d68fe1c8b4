"""The parts of a block's formulas, kept short for whatever walks them.

Solvers compute a named Expression once. Most of Pyomo's walkers enter it again at every mention, which for
a network or a GP comes to millions of nodes. So a part whose mentions add up becomes a variable with an
equation. That variable follows the inputs by itself, and `bhmopt_ipopt` writes it out again.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import pyomo.environ as pyo
from pyomo.common.numeric_types import native_types
from pyomo.core.base.expression import ExpressionData, IndexedExpression
from pyomo.core.base.var import IndexedVar
from pyomo.core.expr import Expr_ifExpression, ProductExpression, SumExpression

from bhmopt.compile.pyomo_internals import add_member, exempt_from_unit_checks, held_values, operate
from bhmopt.compile.threads import paused_gc
from bhmopt.compile.translation.defined import Abbreviation, Definition, Definitions

#: Levels of an expression that are entered at once. With two frames each, far below Python's limit.
_DEEPEST = 150
#: The nodes that walkers may visit again on account of one part. Fewer would take more variables.
_MOST_REPEATED = 300
#: The size of a part that holds only a variable.
_SHORTEST = 2


class EvaluatedOnce:
    """For a named Expression whose value takes one pass, however its parts are shared."""

    __slots__ = ()

    def __call__(self, exception: Any = True) -> Any:
        try:
            return value_of(self)
        except (TypeError, ValueError):
            if exception:
                raise
            return None


class SharedPart(EvaluatedOnce, ExpressionData):
    """A pure number in a block's formulas."""

    __slots__ = ("mentions", "size")

    def __init__(self, body: Any = None, component: Any = None, size: int = 1) -> None:
        super().__init__(body, component)
        #: The nodes that a walk from here visits, at most.
        self.size = size
        self.mentions = 0


class PartVariable(Abbreviation):
    """Unless it is fixed, it has its definition's value, whatever it was set to."""

    __slots__ = ()

    def __init__(self, component: Any = None) -> None:
        super().__init__(component)
        # Pyomo's own reference is a weak one, and an expression may outlive its block.
        self.group = component
        #: The group's version when the value was computed.
        self.version: int | None = None

    def __call__(self, exception: Any = True) -> Any:
        return self.value

    @property
    def value(self) -> Any:
        if self.is_outdated():
            try:
                value_of(self, remember=True)
            except (ArithmeticError, TypeError, ValueError):
                self.set_value(None)
        return super().value

    @value.setter
    def value(self, value: Any) -> None:
        self.set_value(value)

    def set_value(self, val: Any, skip_validation: bool = False) -> None:
        super().set_value(val, skip_validation)
        self.version = None

    def fix(self, *value: Any, **options: Any) -> None:
        self()  # with no value given, the present one is held
        super().fix(*value, **options)

    def is_outdated(self) -> bool:
        return not self.fixed and self.version != self.group.present_version()

    def remember(self, value: Any) -> None:
        super().set_value(value, skip_validation=True)
        self.version = self.group.version


class PartVariables(IndexedVar):
    """They keep their values until something changes that any of them is made of."""

    _ComponentDataClass = PartVariable

    def __init__(self) -> None:
        super().__init__(pyo.Any, dense=False)
        self.version = 0
        #: Vars and Params, and the user's named Expressions with their bodies. None until they are needed.
        self.sources: tuple[list[Any], list[tuple[Any, Any]]] | None = None
        self.source_values: list[Any] = []

    def present_version(self) -> int:
        if (values := held_values(self._sources()[0])) != self.source_values:
            self.source_values = values
            self.version += 1
        return self.version

    def _sources(self) -> tuple[list[Any], list[tuple[Any, Any]]]:
        if self.sources is None or any(named.arg(0) is not body for named, body in self.sources[1]):
            self.version += 1
            self.sources = self._search()
        return self.sources

    def _search(self) -> tuple[list[Any], list[tuple[Any, Any]]]:
        leaves, bodies, seen = [], [], {id(self)}
        waiting = [variable.definition for variable in self.values()]
        for node in waiting:
            node = node.group if node.__class__ is PartVariable else node
            if node.__class__ in native_types or id(node) in seen:
                continue
            seen.add(id(node))
            if node.__class__ is PartVariables:
                earlier_leaves, earlier_bodies = node._sources()
                waiting += earlier_leaves
                bodies += earlier_bodies
            elif node.is_expression_type():
                waiting += node.args
                if node.is_named_expression_type() and node.__class__ is not SharedPart:
                    bodies.append((node, node.arg(0)))
            elif node.is_variable_type() or node.is_parameter_type():
                leaves.append(node)
        return leaves, list({id(pair[0]): pair for pair in bodies}.values())


exempt_from_unit_checks(pyo.Expression, SharedPart)
exempt_from_unit_checks(pyo.Var, PartVariable)
exempt_from_unit_checks(pyo.Constraint, Definition)


class SharedParts(IndexedExpression):
    _ComponentDataClass = SharedPart

    @classmethod
    def of(cls, bodies: Sequence[Any]) -> "SharedParts":
        """Several times quicker than a rule, which checks each index and each body."""
        parts = cls(pyo.RangeSet(0, len(bodies) - 1), initialize={})
        parts.construct()
        for position, (body, size) in enumerate(zip(bodies, shortened(bodies), strict=True)):
            add_member(parts, position, SharedPart(body, parts, size))
        return parts

    def abbreviate(self, part: SharedPart) -> None:
        """Move the part's body to an equation, beside these parts, and leave a variable in its place."""
        block, name = self.parent_block(), self.local_name
        if block.component(f"{name}_value") is None:
            block.add_component(f"{name}_value", PartVariables())
            block.add_component(f"{name}_value_definition", Definitions(pyo.Any))
        variables = block.component(f"{name}_value")
        equations = block.component(f"{name}_value_definition")
        variable = PartVariable(variables)
        variable.definition = part.arg(0)
        variables.sources = None
        add_member(variables, part.index(), variable)
        add_member(equations, part.index(), Definition.of(variable, equations))
        variable.domain = pyo.Reals
        part.set_value(variable)
        part.size = _SHORTEST


def shortened(bodies: Iterable[Any]) -> list[int]:
    """Abbreviate the parts that these new expressions mention too often. Returns the expressions' sizes."""
    outlines = [_outline(body) for body in bodies]
    mentioned = [part for _, parts in outlines for part in parts]
    counts = Counter(map(id, mentioned))
    for key, part in dict(zip(map(id, mentioned), mentioned, strict=True)).items():
        part.mentions += counts[key]
        # A part of a block that was deleted has nowhere to put an equation.
        if part.mentions * (part.size - _SHORTEST) > _MOST_REPEATED and part.parent_block() is not None:
            part.parent_component().abbreviate(part)
    return [size + sum(part.size for part in parts) for size, parts in outlines]


def _outline(body: Any) -> tuple[int, list[SharedPart]]:
    """The number of nodes above the shared parts, and each mention of one of those."""
    nodes, parts = [body], []
    for node in nodes:
        kind = node.__class__
        if kind is SharedPart:
            parts.append(node)
        elif kind is ProductExpression or (kind not in native_types and node.is_expression_type()):
            nodes += node.args
    return len(nodes) - len(parts) + 1, parts


class _TooDeep(Exception):
    """Holds a node to evaluate first."""


# Nothing in it is garbage, and a collection can take longer than the evaluation.
@paused_gc()
def value_of(root: Any, *, remember: bool = False) -> Any:
    """As `pyo.value`, but with each node computed once, and only the branch of an `Expr_if` that is taken.

    To `remember` is to use the values that parts' variables hold, and to bring them up to date.
    """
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
        elif kind is PartVariable and (node.is_outdated() if remember else not node.fixed):
            value = visit(node.definition, depth)
            if remember:
                node.remember(value)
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
