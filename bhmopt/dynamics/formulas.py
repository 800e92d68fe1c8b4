"""Rewriting a dynamic model's formulas."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from bhmopt.expressions import Algebra, Formula
from bhmopt.expressions.formula import SOURCES, Step

NO_FORMULA = Formula((), {})
# Far below any physical quantity, yet its root's first and second slopes stay finite.
_TINY = 1e-60


class _Steps:
    """A formula being written, with each distinct step once."""

    def __init__(self) -> None:
        self.steps: dict[Step, int] = {}

    def __call__(self, *step: Any) -> int:
        return self.steps.setdefault(step, len(self.steps))

    def copy(self, formula: Formula, write: Callable[..., int]) -> dict[str, int]:
        """Pass each step of `formula` to `write`, and return where its results went."""
        moved: list[int] = []
        for operation, *operands in formula.steps:
            moved.append(
                write(operation, *(operands if operation in SOURCES else (moved[o] for o in operands)))
            )
        return {name: moved[position] for name, position in formula.results.items()}

    def formula(self, results: dict[str, int]) -> Formula:
        return Formula(tuple(self.steps), results).pruned()


def selected(formula: Formula, results: Mapping[str, str] | Sequence[str]) -> Formula:
    """Only some `results`, in their order. A dict gives the old name of each."""
    names = results if isinstance(results, Mapping) else {name: name for name in results}
    return Formula(formula.steps, {new: formula.results[old] for new, old in names.items()}).pruned()


def passed_through(names: Sequence[str]) -> Formula:
    """Each argument as the result of the same name."""
    return Formula(tuple(("argument", name) for name in names), {name: k for k, name in enumerate(names)})


def substituted(formula: Formula, definitions: Formula) -> Formula:
    """`formula` with each argument that is a result of `definitions` replaced by it."""
    add = _Steps()
    defined = add.copy(definitions, add)

    def write(*step: Any) -> int:
        return defined[step[1]] if step[0] == "argument" and step[1] in defined else add(*step)

    return add.formula(add.copy(formula, write))


def merged(formula: Formula, changes: Formula) -> Formula:
    """`formula` with the results of `changes` in place of its own."""
    add = _Steps()
    return add.formula(add.copy(formula, add) | add.copy(changes, add))


def as_residuals(formula: Formula) -> Formula:
    """`formula` with each result a == b turned into a − b."""
    add = _Steps()
    results = add.copy(formula, add)
    for name, position in results.items():
        operation, *sides = list(add.steps)[position]
        if operation == "equal":
            results[name] = add("add", sides[0], add("negative", sides[1]))
    return add.formula(results)


def as_conditions(formula: Formula) -> Formula:
    """`formula` with each result a turned into a ≤ 0."""
    add = _Steps()
    results = add.copy(formula, add)
    return add.formula({name: add("less_equal", a, add("constant", 0.0)) for name, a in results.items()})


def guarded(formula: Formula) -> Formula:
    """`formula` with √x and xᵖ continued below zero as odd functions, and with finite slopes at zero.

    An empty tank's level is zero, and a reading or a Newton iterate of it may be slightly less.
    """
    add, constants = _Steps(), {}

    def write(operation: str, *operands: Any) -> int:
        if operation == "constant":
            constants[add(operation, *operands)] = operands[0]
        if operation not in ("sqrt", "power") or operands[0] in constants:
            return add(operation, *operands)
        base, *exponent = operands
        known = constants.get(exponent[0]) if exponent else 0.5
        if known is not None and (known < 0 or known % 1 == 0):
            return add(operation, *operands)
        zero, one, two, tiny = (add("constant", value) for value in (0.0, 1.0, 2.0, _TINY))
        positive = add("where", add("less", zero, base), one, zero)
        sign = add("where", add("less", base, zero), add("negative", one), positive)
        if known is None:
            half = add("divide", exponent[0], two)
            sign = add("where", add("equal", half, add("floor", half)), one, sign)
        return add("multiply", sign, add(operation, add("add", add("abs", base), tiny), *exponent))

    return add.formula(add.copy(formula, write))


def positional(formula: Formula, algebraic: Sequence[str], names: Sequence[str]) -> Callable[..., list[Any]]:
    """`formula` as the solver takes it: a function of lists of the `algebraic` variables and the `names`."""

    def function(z: Sequence[Any], values: Sequence[Any], xp: Algebra) -> list[Any]:
        arguments = dict(zip([*algebraic, *names], [*z, *values], strict=True))
        return list(formula.evaluate(arguments, xp).values())

    return function
