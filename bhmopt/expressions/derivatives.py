"""Exact first derivatives of a formula on arrays, by forward accumulation."""

from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np

from bhmopt.compile.derivatives.rules import unary_rules
from bhmopt.compile.functions.calls import ExternalCall
from bhmopt.compile.functions.native import CUBIC_ROOTS, cubic_root_derivatives
from bhmopt.expressions.formula import SOURCES, Formula

_UNARY = unary_rules(vars(np) | {"inverse": lambda a: np.divide(1.0, a)}, float)
#: An operation's partial derivative in its operand number `i`, given its result `f` and its operands.
#: Operations that are in neither table are piecewise constant.
_PARTIALS: dict[str, Callable[..., Any]] = {
    "add": lambda i, f, *terms: 1.0,
    "multiply": lambda i, f, a, b: a if i else b,
    "divide": lambda i, f, a, b: np.divide(-f if i else 1.0, b),
    "power": lambda i, f, a, b: np.where(f == 0, 0.0, f * np.log(a)) if i else b * np.power(a, b - 1.0),
    "where": lambda i, f, test, a, b: np.where(test, float(i == 1), float(i == 2)),
    **dict.fromkeys(CUBIC_ROOTS, lambda i, f, b, c, d: cubic_root_derivatives(f, b, c)[0][i]),
}


def values_and_gradients(
    formula: Formula, values: Mapping[str, Any], names: Collection[str]
) -> dict[str, tuple[Any, dict[str, Any]]]:
    """Each result, with its derivative in each of the arguments `names` that it depends on."""
    computed = formula.evaluate_steps(values)
    gradients: list[dict[str, Any]] = []
    with np.errstate(all="ignore"):
        for result, (operation, *operands) in zip(computed, formula.steps, strict=True):
            gradient: dict[str, Any] = {}
            if operation in SOURCES:
                gradient = {operands[0]: 1.0} if operation == "argument" and operands[0] in names else {}
            elif rule := _rule(operation):
                arguments = [computed[operand] for operand in operands]
                for i, operand in enumerate(operands):
                    partial = rule(i, result, *arguments) if gradients[operand] else None
                    for name, slope in gradients[operand].items():
                        term = _product(partial, slope, operation)
                        gradient[name] = gradient[name] + term if name in gradient else term
            gradients.append(gradient)
    return {name: (computed[step], gradients[step]) for name, step in formula.results.items()}


def _rule(operation: Any) -> Callable[..., Any] | None:
    if isinstance(operation, ExternalCall):
        only = [tuple(j == i for j in range(operation.arity)) for i in range(operation.arity)]
        return lambda i, f, *operands: operation.on_arrays(1, operands, only[i])[..., i]
    if operation in _UNARY:
        return lambda i, f, a: _UNARY[operation][0](a, f)
    return _PARTIALS.get(operation)


def _product(partial: Any, slope: Any, operation: str) -> Any:
    """Zero times infinity is zero here: in a branch that is not taken, and in sqrt(k t) at t = 0."""
    if operation in ("where", "sqrt", "power"):
        return np.where((partial == 0) | (slope == 0), 0.0, partial * slope)
    return partial * slope
