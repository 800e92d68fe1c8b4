"""The operators of a shape, applied to whole columns of CasADi values."""

from collections.abc import Callable, Sequence
from functools import partial

import casadi as ca
import numpy as np

MX = ca.MX
ONE = MX(1.0)

add, sub, mul, div, power, where = (
    partial(MX.binary, code)
    for code in (ca.OP_ADD, ca.OP_SUB, ca.OP_MUL, ca.OP_DIV, ca.OP_POW, ca.OP_IF_ELSE_ZERO)
)
neg, square, inverse, sign, negate = (
    partial(MX.unary, code) for code in (ca.OP_NEG, ca.OP_SQ, ca.OP_INV, ca.OP_SIGN, ca.OP_NOT)
)

UNARY_FUNCTIONS: dict[str, Callable[..., MX]] = {
    name: partial(MX.unary, getattr(ca, f"OP_{name.upper()}"))
    for name in [
        "exp",
        "log",
        "sqrt",
        "sin",
        "cos",
        "tan",
        "asin",
        "acos",
        "atan",
        "sinh",
        "cosh",
        "tanh",
        "asinh",
        "acosh",
        "atanh",
        "ceil",
        "floor",
    ]
} | {
    "abs": partial(MX.unary, ca.OP_FABS),
    "log10": lambda a: mul(MX(1 / np.log(10)), MX.unary(ca.OP_LOG, a)),
}
EXTERNAL_FUNCTIONS: dict[str, Callable[..., MX]] = {
    "cbrt": lambda a: mul(sign(a), power(MX.unary(ca.OP_FABS, a), MX(1 / 3)))
}
# Exponents that are part of a shape, because they have a cheaper form than pow().
POWERS = {2: "square", 3: "cube", 0.5: "sqrt", -1: "inverse"}

UNARY: dict[str, Callable[..., MX]] = (
    UNARY_FUNCTIONS
    | EXTERNAL_FUNCTIONS
    | {"neg": neg, "not": negate, "square": square, "inverse": inverse, "cube": lambda a: mul(a, square(a))}
)
BINARY: dict[str, Callable[..., MX]] = {
    name: partial(MX.binary, getattr(ca, f"OP_{name.upper()}"))
    for name in ("add", "mul", "div", "pow", "lt", "le", "eq", "ne", "and", "or")
} | {"max": partial(MX.binary, ca.OP_FMAX), "min": partial(MX.binary, ca.OP_FMIN)}


def choose(condition: MX, then: MX, otherwise: MX) -> MX:
    """Expr_if. A NaN in the branch that is not taken does no harm."""
    return add(where(condition, then), where(negate(condition), otherwise))


def steps(shape: Sequence[str | int]) -> list[tuple[str, tuple[int, ...]]]:
    """Turn a shape into (operator, arguments), each argument the place of an earlier step.

    The argument of "slot" and "number" is the column to read. The last step is the result.
    """
    result: list[tuple[str, tuple[int, ...]]] = []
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
                count = 1 if token in UNARY else 2 if token in BINARY else 3
                arguments = tuple(stack[-count:])
                del stack[-count:]
            stack.append(len(result))
            result.append((token, arguments))
        step_at.append(stack[-1])
    return result


def apply(operator: str, arguments: Sequence[MX]) -> MX:
    """Apply one operator to its arguments."""
    return (UNARY.get(operator) or BINARY.get(operator) or choose)(*arguments)
