"""Rewriting formulas."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from bhmopt.expressions import Algebra, Formula
from bhmopt.expressions.formula import SOURCES, Step

NO_FORMULA = Formula((), {})
# Far below any physical quantity, yet its root's first and second slopes stay finite.
_TINY = 1e-60


class Writer:
    """A formula being written, with each distinct step once. A call adds a step and gives its position."""

    def __init__(self) -> None:
        self.steps: dict[Step, int] = {}

    def __call__(self, *step: Any) -> int:
        return self.steps.setdefault(step, len(self.steps))

    def copy(self, formula: Formula, rule: Callable[..., int | None] = lambda *_: None) -> dict[str, int]:
        """Write the steps of `formula`, and return where its results went.

        `rule(step, operands)` gets each step as it was, and its operands as they are here. It may write
        something else and return that position.
        """
        moved: list[int] = []
        for step in formula.steps:
            operands = step[1:] if step[0] in SOURCES else [moved[operand] for operand in step[1:]]
            position = rule(step, operands)
            moved.append(self(step[0], *operands) if position is None else position)
        return {name: moved[position] for name, position in formula.results.items()}

    def formula(self, results: dict[str, int], leaves: Sequence[Any] = ()) -> Formula:
        return Formula(tuple(self.steps), results, tuple(leaves)).pruned()


def constant_at(formula: Formula, position: int) -> float | None:
    """The value of that step, if it is a number."""
    operation, value, *_ = formula.steps[position]
    return value if operation == "constant" else None


def selected(formula: Formula, results: Mapping[str, str] | Sequence[str]) -> Formula:
    """Only some `results`, in their order. A dict gives the old name of each."""
    names = results if isinstance(results, Mapping) else {name: name for name in results}
    return Formula(formula.steps, {new: formula.results[old] for new, old in names.items()}).pruned()


def passed_through(names: Sequence[str]) -> Formula:
    """Each argument as the result of the same name."""
    return Formula(tuple(("argument", name) for name in names), {name: k for k, name in enumerate(names)})


def substituted(formula: Formula, definitions: Formula) -> Formula:
    """`formula` with each argument that is a result of `definitions` replaced by it."""
    add = Writer()
    defined = {("argument", name): position for name, position in add.copy(definitions).items()}
    return add.formula(add.copy(formula, lambda step, _: defined.get(step)))


def merged(formula: Formula, changes: Formula) -> Formula:
    """`formula` with the results of `changes` in place of its own."""
    add = Writer()
    return add.formula(add.copy(formula) | add.copy(changes))


def as_residuals(formula: Formula) -> Formula:
    """`formula` with each result a == b turned into a − b."""
    add = Writer()
    results = add.copy(formula)
    for name, position in results.items():
        operation, *sides = list(add.steps)[position]
        if operation == "equal":
            results[name] = add("add", sides[0], add("negative", sides[1]))
    return add.formula(results)


def as_conditions(formula: Formula) -> Formula:
    """`formula` with each result a turned into a ≤ 0."""
    add = Writer()
    results = add.copy(formula)
    return add.formula({name: add("less_equal", a, add("constant", 0.0)) for name, a in results.items()})


def guarded(formula: Formula) -> Formula:
    """`formula` with √x and xᵖ continued below zero as odd functions, and with finite slopes at zero.

    An empty tank's level is zero, and a reading or a Newton iterate of it may be slightly less.
    """
    add = Writer()

    def odd_root(step: Step, operands: Sequence[int]) -> int | None:
        operation = step[0]
        if operation not in ("sqrt", "power") or constant_at(formula, step[1]) is not None:
            return None
        base, *exponent = operands
        known = constant_at(formula, step[2]) if exponent else 0.5
        if known is not None and (known < 0 or known % 1 == 0):
            return None
        zero, one, two, tiny = (add("constant", value) for value in (0.0, 1.0, 2.0, _TINY))
        positive = add("where", add("less", zero, base), one, zero)
        sign = add("where", add("less", base, zero), add("negative", one), positive)
        if known is None:
            half = add("divide", exponent[0], two)
            sign = add("where", add("equal", half, add("floor", half)), one, sign)
        return add("multiply", sign, add(operation, add("add", add("abs", base), tiny), *exponent))

    return add.formula(add.copy(formula, odd_root))


def positional(formula: Formula, algebraic: Sequence[str], names: Sequence[str]) -> Callable[..., list[Any]]:
    """`formula` as the solver takes it: a function of lists of the `algebraic` variables and the `names`."""

    def function(z: Sequence[Any], values: Sequence[Any], xp: Algebra) -> list[Any]:
        arguments = dict(zip([*algebraic, *names], [*z, *values], strict=True))
        return list(formula.evaluate(arguments, xp).values())

    return function
