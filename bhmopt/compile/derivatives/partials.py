"""First and second derivatives of a group's terms with respect to their own arguments.

Derivatives are carried forward through the steps of the shape, for all terms at once. For
v = φ(a, b):  ∇v = Σ φₐ ∇a  and  ∇²v = Σ φₐ ∇²a + ΣΣ φₐᵦ ∇a ∇bᵀ. Only structural nonzeros are kept.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from bhmopt.compile.derivatives.rules import unary_rules
from bhmopt.compile.functions.native import CUBIC_ROOTS, cubic_root_derivatives
from bhmopt.compile.translation.graph import at_each_row
from bhmopt.compile.translation.operators import CONDITIONS, MX, OPERATORS, add, mask, mul, neg, sub
from bhmopt.compile.translation.program import Group

Gradient = dict[int, MX]  # by argument column
Hessian = dict[tuple[int, int], MX]  # by pair of columns, the smaller first

ONE, _TWO = MX(1.0), MX(2.0)
power, square, inverse = (OPERATORS[name] for name in ("power", "square", "inverse"))
_RULES = unary_rules(OPERATORS, MX)
_PIECEWISE_CONSTANT = {"ceil", "floor", "not_equal", *CONDITIONS}


def partials(
    group: Group, values: Sequence[MX], varies: np.ndarray, *, curvature: bool
) -> tuple[Gradient, Hessian]:
    """Differentiate by the columns of `group.positions` that hold a position marked in `varies`.

    Without `curvature`, the Hessian is left empty.
    """
    varying_columns = varies[group.positions].any(axis=0).tolist()
    results: list[tuple[Gradient, Hessian]] = []
    for (operator, arguments), value in zip(group.steps, values, strict=True):
        result: tuple[Gradient, Hessian] = ({}, {})
        if operator == "slot":
            if varying_columns[column := arguments[0]]:
                result[0][column] = ONE
        elif operator != "number" and operator not in _PIECEWISE_CONSTANT:
            inner = [results[i] for i in arguments]
            if any(gradient for gradient, _ in inner):
                result = _step(operator, [values[i] for i in arguments], value, inner, curvature)
        results.append(result)
    return results[-1]


def _step(
    operator: Any, arguments: list[MX], value: MX, inner: list[tuple[Gradient, Hessian]], curved: bool
) -> tuple[Gradient, Hessian]:
    gradient: Gradient = {}
    hessian: Hessian = {}

    def carry(source: tuple[Gradient, Hessian], combine: Callable[[MX, MX], MX], factor: MX) -> None:
        for column, first in source[0].items():
            _add(gradient, column, combine(factor, first))
        for pair, second in source[1].items():
            _add(hessian, pair, combine(factor, second))

    if operator in ("where", "max", "min"):
        condition = arguments[0]
        if operator != "where":
            condition = OPERATORS["less_equal"](*(arguments if operator == "min" else arguments[::-1]))
        for taken, branch in zip((condition, OPERATORS["logical_not"](condition)), inner[-2:], strict=True):
            carry(branch, mask, taken)
        return gradient, hessian
    slopes, curvatures = _local(operator, arguments, value, [bool(part) for part, _ in inner])
    for k, slope in slopes.items():
        carry(inner[k], _product, slope)
    for (k, m), curvature in curvatures.items() if curved else ():
        for i, left in inner[k][0].items():
            scaled = _product(curvature, left)
            for j, right in inner[m][0].items():
                if k != m or i <= j:
                    term = _product(scaled, right)
                    _add(hessian, (i, j) if i < j else (j, i), mul(_TWO, term) if k != m and i == j else term)
    return gradient, hessian


def _local(
    operator: Any, arguments: list[MX], value: MX, varies: list[bool]
) -> tuple[dict[int, MX], dict[tuple[int, int], MX]]:
    """The first and second derivatives of one operator by its own arguments."""
    if not isinstance(operator, str):
        gradient, count = operator.callback(tuple(varies)).next, len(arguments)
        by_one, by_two = at_each_row(gradient, arguments), at_each_row(gradient.next, arguments)
        places = np.flatnonzero(varies).tolist()
        pairs = [(i, j) for i in places for j in places if i <= j]
        return {i: by_one[i] for i in places}, {(i, j): by_two[count * i + j] for i, j in pairs}
    if operator in CUBIC_ROOTS:
        by_one, by_pair = cubic_root_derivatives(value, *arguments[:2])
        return dict(enumerate(by_one)), by_pair
    if operator in _RULES:
        first, second = _RULES[operator]
        slope = first(arguments[0], value)
        return {0: slope}, {(0, 0): second(arguments[0], value, slope)} if second else {}
    a, b = arguments
    if operator == "add":
        return {0: ONE, 1: ONE}, {}
    if operator == "multiply":
        return {0: b, 1: a}, {(0, 1): ONE}
    if operator == "divide":
        by_a = inverse(b)
        if not varies[1]:
            return {0: by_a}, {}
        by_b = neg(mul(value, by_a))
        return {0: by_a, 1: by_b}, {(0, 1): neg(square(by_a)), (1, 1): mul(MX(-2), mul(by_b, by_a))}
    # a**b. The masks keep the derivatives finite at a = 0 when b is 0 or 1.
    slopes, curvatures = {}, {}
    if varies[0]:
        lowered = power(a, sub(b, ONE))
        falling = mul(b, sub(b, ONE))
        slopes[0] = mask(b, mul(b, lowered))
        curvatures[0, 0] = mask(falling, mul(falling, power(a, sub(b, _TWO))))
    if varies[1]:
        log = mask(value, OPERATORS["log"](a))
        slopes[1] = mul(value, log)
        curvatures[1, 1] = mul(slopes[1], log)
        if varies[0]:
            curvatures[0, 1] = mul(lowered, add(ONE, mul(b, log)))
    return slopes, curvatures


def _product(a: MX, b: MX) -> MX:
    return b if a is ONE else a if b is ONE else mul(a, b)


def _add(total: dict[Any, MX], key: Any, term: MX) -> None:
    total[key] = add(total[key], term) if key in total else term
