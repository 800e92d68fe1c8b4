"""A user's function, traced once through Pyomo into plain data."""

import inspect
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any

import numpy as np
import pyomo.environ as pyo
from pyomo.common.errors import PyomoException
from pyomo.core.expr import ExternalFunctionExpression

from bhmopt.compile.errors import UnsupportedModelError
from bhmopt.compile.functions.calls import ExternalCall, elementwise, read_call
from bhmopt.compile.functions.native import CUBIC_ROOTS, native_call
from bhmopt.compile.pyomo_internals import PyomoUnit
from bhmopt.compile.translation.operators import CONDITIONS, UNARY_FUNCTIONS
from bhmopt.compile.translation.tape import operator_of
from bhmopt.errors import ModelError, listing
from bhmopt.expressions.algebra import NUMBERS, Algebra, is_expression, is_number, symbol
from bhmopt.storage import stored

#: An operation, then the positions of the earlier steps that are its operands. The three SOURCES
#: hold a name, a number, and a position in `Formula.leaves` instead.
#: An operation is a name or an `ExternalCall`.
Step = tuple[Any, ...]
SOURCES = ("argument", "constant", "leaf")
ARITHMETIC: dict[str, Callable[..., Any]] = {
    "add": lambda *terms: reduce(operator.add, terms),
    "multiply": operator.mul,
    "divide": operator.truediv,
    "power": operator.pow,
    "negative": operator.neg,
}
_KINKED = (*CONDITIONS, "abs", "ceil", "floor")
#: Every other operation is the function of this name in the algebra.
FUNCTIONS = (*UNARY_FUNCTIONS, "where", *CONDITIONS)


@stored("Formula", "steps results leaves")
@dataclass(frozen=True)
class Formula:
    """A straight-line program with named arguments and named results.

    A function that returns a single value has the one result `""`. `leaves` are the components of
    the user's own model that the function mentions; without any, a formula is plain data.
    """

    steps: tuple[Step, ...]
    results: dict[str, int]
    leaves: tuple[Any, ...] = ()

    def check_loaded(self) -> None:
        """A step's operation is looked up in NumPy by name, so only arithmetic may pass."""
        for position, (operation, *operands) in enumerate(self.steps):
            if operation in ("argument", "constant"):
                valid = len(operands) == 1 and isinstance(operands[0], str) == (operation == "argument")
            else:
                valid = operation in (*ARITHMETIC, *FUNCTIONS, *CUBIC_ROOTS) and all(
                    each in range(position) for each in operands
                )
            if not valid:
                raise ValueError(f"step {position} of its formula, {operation!r}, is not arithmetic")

    @classmethod
    def trace(
        cls, function: Callable[..., Any], names: Iterable[str], *, role: str = "the function"
    ) -> "Formula":
        """Call `function` on a symbol for each of `names` that it asks for, and record what it computes.

        It may return an expression, a number, a comparison, or a dict of those. `role` is its name in errors.
        """
        symbols = {name: symbol(name) for name in names}
        result = call_by_name(function, symbols, role=role)
        return cls.record(result, symbols, role=role)

    @classmethod
    def record(
        cls, result: Any, symbols: Mapping[str, Any], *, role: str, allow_leaves: bool = False
    ) -> "Formula":
        """Record Pyomo expressions that are already built on `symbols`."""
        recorder = _Recorder(symbols, role, allow_leaves)
        named = result if isinstance(result, Mapping) else {"": result}
        results = {str(name).strip(): recorder.record(value) for name, value in named.items()}
        return cls(tuple(recorder.steps), results, tuple(recorder.leaves))

    @property
    def arguments(self) -> tuple[str, ...]:
        """The names that the results depend on."""
        return tuple(step[1] for step in self.steps if step[0] == "argument")

    def is_condition(self, result: str = "") -> bool:
        return self.steps[self.results[result]][0] in CONDITIONS

    def is_smooth(self) -> bool:
        return not any(step[0] in _KINKED for step in self.steps)

    def evaluate(
        self, values: Mapping[str, Any], xp: Algebra = NUMBERS, leaves: Sequence[Any] | None = None
    ) -> dict[str, Any]:
        """Compute every result by broadcasting. One that depends on no argument comes back as a scalar.

        `xp` is an algebra, or any namespace with NumPy's names, such as `pytensor.tensor`.
        """
        computed = self.evaluate_steps(values, xp, leaves)
        return {name: computed[position] for name, position in self.results.items()}

    def evaluate_steps(
        self, values: Mapping[str, Any], xp: Algebra = NUMBERS, leaves: Sequence[Any] | None = None
    ) -> list[Any]:
        leaves = self.leaves if leaves is None else leaves
        computed: list[Any] = []
        # The branch of a `where` that is not taken may overflow; callers check what they get.
        with np.errstate(all="ignore"):
            for operation, *operands in self.steps:
                if operation == "argument":
                    computed.append(values[operands[0]])
                elif operation == "constant":
                    computed.append(operands[0])
                elif operation == "leaf":
                    computed.append(leaves[operands[0]])
                else:
                    computed.append(apply(operation, [computed[operand] for operand in operands], xp))
        return computed

    def margin(self, *, role: str = "the condition") -> "Formula":
        """Turn each result, a comparison, into a number that is at most zero where the comparison holds."""
        steps = list(self.steps)

        def add(*step: Any) -> int:
            steps.append(step)
            return len(steps) - 1

        def convert(position: int) -> int:
            operation, *operands = steps[position]
            if operation in ("less", "less_equal"):
                return add("add", operands[0], add("negative", operands[1]))
            if operation == "logical_not":
                return add("negative", convert(operands[0]))
            if operation in ("logical_and", "logical_or"):
                a, b = map(convert, operands)
                larger_first = (a, b) if operation == "logical_and" else (b, a)
                return add("where", add("less_equal", b, a), *larger_first)
            raise ModelError(
                f"{_sentence(role)} must return an inequality, such as y <= 9 or pyo.inequality(1, y, 9)."
            )

        results = {name: convert(position) for name, position in self.results.items()}
        return Formula(tuple(steps), results, self.leaves).pruned()

    def part(self, position: int) -> "Formula":
        """The formula of one step."""
        return Formula(self.steps, {"": position}, self.leaves).pruned()

    def then(self, operation: str, number: float) -> "Formula":
        """The `operation` on a `number` and the single result."""
        end = len(self.steps)
        steps = (*self.steps, ("constant", number), (operation, end, self.results[""]))
        return Formula(steps, {"": end + 1}, self.leaves)

    def summands(self) -> Iterator[tuple[float, int]]:
        """The single result as Σ coefficient · step, split through sums and constant factors."""
        stack = [(1.0, self.results[""])]
        while stack:
            factor, position = stack.pop()
            operation, *operands = self.steps[position]
            parts = [self.steps[operand] for operand in operands if operation in ("multiply", "divide")]
            if operation in ("add", "negative"):
                stack += [(factor if operation == "add" else -factor, each) for each in reversed(operands)]
            elif operation == "multiply" and parts[0][0] == "constant":
                stack.append((factor * parts[0][1], operands[1]))
            elif parts and parts[1][0] == "constant" and parts[1][1]:
                stack.append((ARITHMETIC[operation](factor, parts[1][1]), operands[0]))
            else:
                yield factor, position

    def compositions(self) -> list[tuple["Formula", "Formula"]]:
        """Each way to write the single result as outer(inner) with a smooth inner, innermost first.

        The outer formula's only argument is `""`.
        """
        found = []
        for position in range(len(self.steps)):
            steps = (*self.steps[:position], ("argument", ""), *self.steps[position + 1 :])
            outer = Formula(steps, self.results, self.leaves).pruned()
            if outer.arguments == ("",) and (inner := self.part(position)).is_smooth():
                found.append((outer, inner))
        return found

    def pruned(self) -> "Formula":
        """The same formula without the steps that no result needs."""
        needed = set(self.results.values())
        for position in reversed(range(len(self.steps))):
            if position in needed and self.steps[position][0] not in SOURCES:
                needed.update(self.steps[position][1:])
        moved = {old: new for new, old in enumerate(sorted(needed))}
        steps = tuple(
            step if step[0] in SOURCES else (step[0], *(moved[operand] for operand in step[1:]))
            for step in (self.steps[old] for old in moved)
        )
        return Formula(steps, {name: moved[old] for name, old in self.results.items()}, self.leaves)


def apply(operation: str | ExternalCall, operands: Sequence[Any], xp: Algebra) -> Any:
    """Carry out one step."""
    if isinstance(operation, ExternalCall):
        return operation(*operands)
    if operation in CUBIC_ROOTS and not hasattr(xp, operation):
        return elementwise(partial(native_call, operation), partial(CUBIC_ROOTS[operation], xp=np), operands)
    return (ARITHMETIC.get(operation) or getattr(xp, operation))(*operands)


def call_by_name(function: Callable[..., Any], values: Mapping[str, Any], *, role: str) -> Any:
    """Call `function` with the entries of `values` that its signature asks for."""
    if not callable(function):
        raise ModelError(f"{_sentence(role)} must be a function, not {type(function).__name__}.")
    parameters = inspect.signature(function).parameters.values()
    explicit = [p for p in parameters if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)]
    if unknown := [p.name for p in explicit if p.name not in values and p.default is p.empty]:
        raise ModelError(
            f"{_sentence(role)} has the argument {listing(unknown)}, which is none of {listing(values)}. "
            "Arguments are matched by name; take **values for names that Python does not allow."
        )
    takes_all = any(p.kind is p.VAR_KEYWORD for p in parameters)
    passed = values if takes_all else {p.name: values[p.name] for p in explicit if p.name in values}
    try:
        return function(**passed)
    except KeyError as error:
        raise ModelError(f"{_sentence(role)} looks up {error}. It was given {listing(passed)}.") from error
    except PyomoException as error:
        raise ModelError(
            f"{_sentence(role)} branches on a value that is not known yet, as Python's max, min, if, and, or "
            "and 90 <= y <= 110 do. Use bo.maximum, bo.minimum, pyo.Expr_if, pyo.land and pyo.inequality."
        ) from error
    except (TypeError, AttributeError) as error:
        raise ModelError(
            f"{_sentence(role)} cannot be traced ({str(error).splitlines()[0]}). Write it with Pyomo's "
            "functions: pyo.sin and pyo.exp in place of math.sin or np.exp, and no float()."
        ) from error


def _sentence(text: str) -> str:
    return text[:1].upper() + text[1:]


class _Recorder:
    """Walks Pyomo expressions without recursion, and records equal subexpressions once."""

    def __init__(self, symbols: Mapping[str, Any], role: str, allow_leaves: bool) -> None:
        self.names = {id(variable): name for name, variable in symbols.items()}
        self.role, self.allow_leaves = _sentence(role), allow_leaves
        self.steps: dict[Step, int] = {}
        self.leaves: list[Any] = []
        self.seen: dict[int, tuple[int, Any]] = {}

    def record(self, root: Any) -> int:
        stack = [root]
        while stack:
            node = stack[-1]
            if id(node) not in self.seen:
                children = self._children(node)
                if waiting := [child for child in children if id(child) not in self.seen]:
                    stack.extend(reversed(waiting))
                    continue
                operands = [self.seen[id(child)][0] for child in children]
                # Holding the node keeps its id from being reused.
                self.seen[id(node)] = (self._branch(node, operands) if children else self._source(node), node)
            stack.pop()
        return self.seen[id(root)][0]

    def _add(self, *step: Any) -> int:
        return self.steps.setdefault(step, len(self.steps))

    def _children(self, node: Any) -> Sequence[Any]:
        if not hasattr(node, "is_expression_type") or not node.is_expression_type():
            return ()
        if isinstance(node, ExternalFunctionExpression):
            return read_call(node)[1]
        return () if self.allow_leaves and node.is_named_expression_type() else node.args

    def _source(self, node: Any) -> int:
        if id(node) in self.names:
            return self._add("argument", self.names[id(node)])
        if isinstance(node, PyomoUnit) and not self.allow_leaves:
            return self._add("constant", 1.0)
        if is_number(node):
            return self._add("constant", float(node))
        if not is_expression(node):
            raise ModelError(
                f"{self.role} must return a number or a Pyomo expression (or a dict of them by name), "
                f"not {type(node).__name__}."
            )
        if node.is_constant() and not isinstance(node, PyomoUnit):
            return self._add("constant", float(pyo.value(node)))
        if not self.allow_leaves:
            raise ModelError(
                f"{self.role} uses the Pyomo component {node.name!r}, whose value can change. "
                "Make it an argument, or use pyo.value of it."
            )
        self.leaves.append(node)
        return self._add("leaf", len(self.leaves) - 1)

    def _branch(self, node: Any, operands: list[int]) -> int:
        try:
            operation = operator_of(node)
        except UnsupportedModelError:
            operation = "unknown"
        if operation == "named":
            return operands[0]
        if operation == "external":
            if (call := read_call(node)[0]) != "cbrt":
                return self._add(call, *operands)
            size = self._add("power", self._add("abs", operands[0]), self._add("constant", 1 / 3))
            negative = self._add("less", operands[0], self._add("constant", 0.0))
            return self._add("where", negative, self._add("negative", size), size)
        if operation == "range":
            sides = (("less" if node.strict[i] else "less_equal", *operands[i : i + 2]) for i in (0, 1))
            return self._add("logical_and", *(self._add(*side) for side in sides))
        if operation in ("logical_and", "logical_or"):
            return reduce(lambda a, b: self._add(operation, a, b), operands)
        if operation in ARITHMETIC or operation in FUNCTIONS:
            return self._add(operation, *operands)
        raise ModelError(
            f"{self.role} uses {node.getname()!r}, which is not one of Pyomo's algebraic functions."
        )
