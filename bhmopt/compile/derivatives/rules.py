"""The derivatives of the functions of one argument, for CasADi's symbols and for arrays alike."""

from collections.abc import Callable, Mapping
from math import log
from types import SimpleNamespace
from typing import Any

from bhmopt.compile.functions.native import CBRT_SLOPE_AT_ZERO

#: For v = φ(a): φ′ from (a, v), and φ″ from (a, v, φ′), or None where it is zero.
Rule = tuple[Callable[..., Any], Callable[..., Any] | None]


def unary_rules(operators: Mapping[str, Any], number: Callable[[float], Any]) -> dict[str, Rule]:
    """In terms of these `operators`, whose constants `number` makes."""
    xp = SimpleNamespace(**operators)
    add, sub, mul, div, neg = xp.add, xp.subtract, xp.multiply, xp.divide, xp.negative
    sqrt, square, inverse = xp.sqrt, xp.square, xp.inverse
    one, minus_one, two = map(number, (1.0, -1.0, 2.0))

    def times(factor: float, a: Any) -> Any:
        return mul(number(factor), a)

    def cubed_times(a: Any, slope: Any) -> Any:
        return mul(a, mul(slope, square(slope)))

    return {
        "negative": (lambda a, v: minus_one, None),
        "abs": (lambda a, v: xp.sign(a), None),
        "square": (lambda a, v: mul(two, a), lambda a, v, d: two),
        "cube": (lambda a, v: times(3, square(a)), lambda a, v, d: times(6, a)),
        "inverse": (lambda a, v: neg(square(v)), lambda a, v, d: times(-2, mul(v, d))),
        "sqrt": (lambda a, v: div(number(0.5), v), lambda a, v, d: times(-0.5, div(d, a))),
        "cbrt": (
            lambda a, v: xp.where(a, div(number(1 / 3), square(v)), number(CBRT_SLOPE_AT_ZERO)),
            lambda a, v, d: xp.mask(a, times(-2 / 3, div(d, a))),
        ),
        "exp": (lambda a, v: v, lambda a, v, d: v),
        "log": (lambda a, v: inverse(a), lambda a, v, d: neg(square(d))),
        "log10": (lambda a, v: div(number(1 / log(10)), a), lambda a, v, d: neg(div(d, a))),
        "sin": (lambda a, v: xp.cos(a), lambda a, v, d: neg(v)),
        "cos": (lambda a, v: neg(xp.sin(a)), lambda a, v, d: neg(v)),
        "tan": (lambda a, v: add(one, square(v)), lambda a, v, d: times(2, mul(v, d))),
        "sinh": (lambda a, v: xp.cosh(a), lambda a, v, d: v),
        "cosh": (lambda a, v: xp.sinh(a), lambda a, v, d: v),
        "tanh": (lambda a, v: sub(one, square(v)), lambda a, v, d: times(-2, mul(v, d))),
        "arcsin": (lambda a, v: inverse(sqrt(sub(one, square(a)))), lambda a, v, d: cubed_times(a, d)),
        "arccos": (lambda a, v: div(minus_one, sqrt(sub(one, square(a)))), lambda a, v, d: cubed_times(a, d)),
        "arctan": (lambda a, v: inverse(add(one, square(a))), lambda a, v, d: times(-2, mul(a, square(d)))),
        "arcsinh": (lambda a, v: inverse(sqrt(add(square(a), one))), lambda a, v, d: neg(cubed_times(a, d))),
        "arccosh": (lambda a, v: inverse(sqrt(sub(square(a), one))), lambda a, v, d: neg(cubed_times(a, d))),
        "arctanh": (lambda a, v: inverse(sub(one, square(a))), lambda a, v, d: times(2, mul(a, square(d)))),
    }
