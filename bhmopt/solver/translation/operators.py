"""The operators of a shape, as CasADi operations."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import casadi as ca
import numpy as np

Step = tuple[str, tuple[int, ...]]

_CIRCULAR = ("sin", "cos", "tan", "asin", "acos", "atan")
_SAME_NAME = ("exp", "log", "sqrt", "ceil", "floor", *_CIRCULAR, *(f"{name}h" for name in _CIRCULAR))
UNARY_FUNCTIONS = {*_SAME_NAME, "abs", "log10"}
EXTERNAL_FUNCTIONS = ("cbrt",)
# Exponents that are part of a shape, because they have a cheaper form than pow().
POWERS = {2: "square", 3: "cube", 0.5: "sqrt", -1: "inverse"}

_UNARY_CODES = {name: name for name in (*_SAME_NAME, "neg", "not", "sign")}
_UNARY_CODES |= {"abs": "fabs", "square": "sq", "inverse": "inv"}
_BINARY_CODES = {
    name: name for name in ("add", "sub", "mul", "div", "pow", "lt", "le", "eq", "ne", "and", "or")
}
_BINARY_CODES |= {"max": "fmax", "min": "fmin", "where": "if_else_zero"}


def operators(kind: Any) -> dict[str, Callable[..., Any]]:
    """The operators for `casadi.MX` or `casadi.SX`. These calls cost a tenth of Python's `+` and `*`."""
    table: dict[str, Callable[..., Any]] = {
        name: partial(method, getattr(ca, f"OP_{code.upper()}"))
        for method, codes in ((kind.unary, _UNARY_CODES), (kind.binary, _BINARY_CODES))
        for name, code in codes.items()
    }
    mul, where = table["mul"], table["where"]
    return table | {
        "log10": lambda a: mul(kind(1 / np.log(10)), table["log"](a)),
        "cube": lambda a: mul(a, table["square"](a)),
        "cbrt": lambda a: mul(table["sign"](a), table["pow"](table["abs"](a), kind(1 / 3))),
        # Masks, not products, so that a NaN in the branch not taken does no harm.
        "if": lambda test, a, b: table["add"](where(test, a), where(table["not"](test), b)),
    }


MX = ca.MX
ONE = MX(1.0)
OPERATORS = operators(MX)
add, sub, mul, div, power, where = (OPERATORS[name] for name in ("add", "sub", "mul", "div", "pow", "where"))
neg, square, inverse, sign, negate = (OPERATORS[name] for name in ("neg", "square", "inverse", "sign", "not"))


def steps(shape: Sequence[str | int]) -> list[Step]:
    """Turn a shape into (operator, arguments), each argument the place of an earlier step.

    The argument of "slot" and "number" is the column to read. The last step is the result.
    """
    result: list[Step] = []
    stack: list[int] = []
    step_at: list[int] = []
    columns = {"slot": 0, "number": 0}
    for token in shape:
        if isinstance(token, int):
            stack.append(step_at[token])
        else:
            if token in columns:
                arguments: tuple[int, ...] = (columns[token],)
                columns[token] += 1
            else:
                count = 2 if token in _BINARY_CODES else 3 if token == "if" else 1
                arguments = tuple(stack[-count:])
                del stack[-count:]
            stack.append(len(result))
            result.append((token, arguments))
        step_at.append(stack[-1])
    return result
