"""Read Pyomo expressions into sums of terms, with terms of the same shape kept together.

Every value has a *slot*. A slot is a leaf (a Var or a Param) or a *row*:

    row = constant + Σ coefficient · slot + Σ coefficient · shape(slots, numbers)

The outputs are rows. So is every named Expression and every long inner sum, each read once however
often it is used. A *shape* is a term's operators in postfix order. An integer in it repeats the
value at that place in the shape.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from pyomo.common.numeric_types import check_if_numeric_type, native_numeric_types
from pyomo.core import expr as nodes
from pyomo.core.expr import MonomialTermExpression, numeric_expr, relational_expr

from bhmopt.compile.errors import UnsupportedModelError
from bhmopt.compile.functions.calls import read_call
from bhmopt.compile.pyomo_internals import PyomoUnit
from bhmopt.compile.threads import paused_gc
from bhmopt.compile.translation.defined import Abbreviation
from bhmopt.compile.translation.operators import POWERS, UNARY_FUNCTIONS

Shape = tuple[Any, ...]

# Beyond these a subexpression becomes a row, which bounds recursion and the number of shapes.
_LONGEST_INNER_SUM = 4
_DEEPEST_TERM = 30
_DEEPEST_SUM = 4

_KIND_OF_BASE = (
    (numeric_expr.SumExpression, "add"),
    (numeric_expr.ProductExpression, "multiply"),
    (numeric_expr.DivisionExpression, "divide"),
    (numeric_expr.PowExpression, "power"),
    (numeric_expr.NegationExpression, "negative"),
    (numeric_expr.UnaryFunctionExpression, "function"),
    (numeric_expr.ExternalFunctionExpression, "external"),
    (numeric_expr.Expr_ifExpression, "where"),
    (numeric_expr.MaxExpression, "max"),
    (numeric_expr.MinExpression, "min"),
    (relational_expr.InequalityExpression, "inequality"),
    (relational_expr.RangedExpression, "range"),
    (relational_expr.EqualityExpression, "equal"),
    (relational_expr.NotEqualExpression, "not_equal"),
    (nodes.AndExpression, "logical_and"),
    (nodes.OrExpression, "logical_or"),
    (nodes.NotExpression, "logical_not"),
    (PyomoUnit, "constant"),
)
_BILINEAR = ("slot", "slot", "multiply")
_OF_MANY = frozenset(("add", "max", "min", "logical_and", "logical_or"))
_FUNCTIONS = {given: name for name in UNARY_FUNCTIONS for given in (name, name.replace("arc", "a"))}
KINDS: dict[type, str] = {float: "number", int: "number", bool: "number"}


def kind_of(node: Any) -> str:
    """Classify a node by its base class, and remember the answer for its class."""
    kind = KINDS.get(node.__class__) or next((k for base, k in _KIND_OF_BASE if isinstance(node, base)), None)
    if kind is None:
        if node is None:
            raise UnsupportedModelError("it uses a named Expression that has no body")
        if not hasattr(node, "is_expression_type"):
            if node.__class__ not in native_numeric_types and not check_if_numeric_type(node):
                raise UnsupportedModelError(f"it holds {node!r}, which is not a number")
            kind = "number"
        elif node.is_named_expression_type() or isinstance(node, Abbreviation):
            kind = "named"
        elif node.is_numeric_type() and (node.is_variable_type() or node.is_parameter_type()):
            kind = "leaf"
        elif not node.is_expression_type() and node.is_constant():
            kind = "constant"
        else:
            raise UnsupportedModelError(f"it holds {node}, a {type(node).__name__}, which Ipopt cannot use")
    KINDS[node.__class__] = kind
    return kind


@dataclass
class Terms:
    """All terms of one shape. `slots` and `numbers` hold their arguments, term after term."""

    rows: list[int] = field(default_factory=list)
    coefficients: list[float] = field(default_factory=list)
    slots: list[int] = field(default_factory=list)
    numbers: list[float] = field(default_factory=list)


class Tape:
    """The record of some expressions. Output i has slot i.

    `owners`, one for each expression, are the components to name in an error.
    """

    def __init__(self, expressions: Sequence[Any], owners: Sequence[Any] | None = None) -> None:
        self.n_outputs = len(expressions)
        self.nodes: list[Any] = list(expressions)  # by slot
        self.leaf_slots: list[int] = []
        self.named: list[tuple[Any, Any]] = []  # each named Expression with the body that was read
        self.reads: dict[int, list[int]] = {}  # the rows that each row reads
        self.constants: dict[int, float] = {}
        self.linear = Terms()
        self.terms: dict[Shape, Terms] = defaultdict(Terms)
        with paused_gc():
            self._record(owners)
        self.leaves: list[Any] = [self.nodes[slot] for slot in self.leaf_slots]

    def _record(self, owners: Sequence[Any] | None) -> None:
        # This loop sets the speed of a first solve, hence the closures over local names.
        kinds, all_nodes, terms = KINDS, self.nodes, self.terms
        slot_of: dict[int, int] = {}
        pending: list[int] = []
        reads: list[int] = []
        shape: list[Any] = []
        slots: list[int] = []
        numbers: list[float] = []
        seen: dict[int, int] = {}
        linear_rows, linear_slots = self.linear.rows, self.linear.slots
        linear_coefficients = self.linear.coefficients

        def new_slot(node: Any, listing: list[int]) -> int:
            slot = slot_of[id(node)] = len(all_nodes)
            all_nodes.append(node)
            listing.append(slot)
            return slot

        def row_slot(node: Any) -> int:
            slot = slot_of.get(id(node)) or new_slot(node, pending)
            reads.append(slot)
            return slot

        def visit(operands: Sequence[Any], depth: int) -> None:
            for node in operands:
                kind = kinds.get(type(node)) or kind_of(node)
                if kind == "leaf":
                    slots.append(slot_of.get(id(node)) or new_slot(node, self.leaf_slots))
                    shape.append("slot")
                elif kind == "number" or kind == "constant":
                    numbers.append(node if kind == "number" else node())
                    shape.append("number")
                elif (key := id(node)) in seen:
                    shape.append(seen[key])
                # A deep recurrence is cut at its sums where it has any, so that the cuts do not multiply.
                elif (
                    kind == "named"
                    or depth > 2 * _DEEPEST_TERM
                    or (kind == "add" and (depth > _DEEPEST_TERM or key in slot_of or _is_long(node)))
                ):
                    slots.append(row_slot(node))
                    shape.append("slot")
                else:
                    args = node.args
                    if kind == "multiply" or kind == "divide" or kind == "negative":
                        visit(args, depth + 1)
                        shape.append(kind)
                    elif kind == "power" and kinds.get(type(args[1])) == "number" and args[1] in POWERS:
                        visit(args[:1], depth + 1)
                        shape.append(POWERS[args[1]])
                    elif kind in _OF_MANY:
                        visit(args[:2] or (0,), depth + 1)
                        for arg in args[2:]:
                            shape.append(kind)
                            visit((arg,), depth + 1)
                        if len(args) > 1:
                            shape.append(kind)
                    elif kind == "range":
                        for side in (0, 1):
                            visit(args[side : side + 2], depth + 1)
                            shape.append("less" if node.strict[side] else "less_equal")
                        shape.append("logical_and")
                    else:
                        operator, args = read_call(node) if kind == "external" else (operator_of(node), args)
                        visit(args, depth + 1)
                        shape.append(operator)
                    seen[key] = len(shape) - 1

        def add_terms(row: int, args: Sequence[Any], factor: float, depth: int) -> None:
            for node in args:
                coefficient = factor
                kind = kinds.get(type(node)) or kind_of(node)
                while kind == "multiply" or kind == "negative" or kind == "divide":
                    parts = node.args
                    if kind == "negative":
                        coefficient, node = -coefficient, parts[0]
                    elif kind == "multiply" and type(parts[0]) in native_numeric_types:
                        coefficient, node = coefficient * float(parts[0]), parts[1]
                    elif type(parts[1]) in native_numeric_types and (kind == "multiply" or parts[1]):
                        coefficient *= float(parts[1]) if kind == "multiply" else 1 / float(parts[1])
                        node = parts[0]
                    else:
                        if kind == "multiply" and kinds.get(type(parts[1])) == "leaf":
                            # A product of two leaves, as in a quadratic form or a flow times a fraction.
                            first, scale = parts[0], 1.0
                            if type(first) is MonomialTermExpression:
                                scale, first = first.args
                            if type(scale) in native_numeric_types and kinds.get(type(first)) == "leaf":
                                kind, coefficient = "bilinear", coefficient * float(scale)
                        break
                    kind = kinds.get(type(node)) or kind_of(node)
                if not coefficient:
                    continue
                if kind == "leaf":
                    slot = slot_of.get(id(node)) or new_slot(node, self.leaf_slots)
                elif kind == "bilinear":
                    group, second = terms[_BILINEAR], parts[1]
                    group.rows.append(row)
                    group.coefficients.append(coefficient)
                    group.slots += (
                        slot_of.get(id(first)) or new_slot(first, self.leaf_slots),
                        slot_of.get(id(second)) or new_slot(second, self.leaf_slots),
                    )
                    continue
                elif kind == "named" or (kind == "add" and depth > (1 if _is_long(node) else _DEEPEST_SUM)):
                    slot = row_slot(node)
                elif kind == "add":
                    add_terms(row, node.args, coefficient, depth + 1)
                    continue
                elif kind == "number":
                    self.constants[row] = self.constants.get(row, 0.0) + coefficient * float(node)
                    continue
                else:
                    visit((node,), 0)
                    group = terms[tuple(shape)]
                    group.rows.append(row)
                    group.coefficients.append(coefficient)
                    group.slots += slots
                    group.numbers += numbers
                    shape.clear()
                    slots.clear()
                    numbers.clear()
                    seen.clear()
                    continue
                linear_rows.append(row)
                linear_slots.append(slot)
                linear_coefficients.append(coefficient)

        for output in range(self.n_outputs):
            pending.append(output)
            try:
                while pending:
                    row = pending.pop()
                    node = all_nodes[row]
                    if row != output and kinds[node.__class__] == "named":
                        self.named.append((node, node.arg(0)))
                        node = node.arg(0)
                    add_terms(row, (node,), 1.0, 0)
                    if row != output:
                        self.reads[row] = reads[:]
                    reads.clear()
            except UnsupportedModelError as error:
                owner = f"'{owners[output].name}'" if owners else f"expression {output}"
                raise UnsupportedModelError(f"Cannot translate {owner}: {error}.") from None


def _is_long(total: Any) -> bool:
    return total.nargs() > _LONGEST_INNER_SUM


def operator_of(node: Any) -> str:
    """What an inner node computes, under NumPy's name for it where there is one."""
    kind = KINDS.get(node.__class__) or kind_of(node)
    if kind == "inequality":
        return "less" if node.strict else "less_equal"
    if kind == "function":
        if not (function := _FUNCTIONS.get(node.getname())):
            raise UnsupportedModelError(f"it calls the unknown function '{node.getname()}'")
        return function
    return kind
