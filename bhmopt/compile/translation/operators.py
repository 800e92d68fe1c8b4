"""The operators of a shape, under NumPy's names, as CasADi operations."""

from collections.abc import Callable, Sequence
from functools import partial
from types import SimpleNamespace
from typing import Any

import casadi as ca
import numpy as np

from bhmopt.compile.functions.native import CBRT_SLOPE_AT_ZERO, CUBIC_ROOTS

#: An operator's name or an `ExternalCall`, and its arguments.
Step = tuple[Any, tuple[int, ...]]

_CIRCULAR = [f"{arc}{name}{h}" for arc in ("", "arc") for name in ("sin", "cos", "tan") for h in ("", "h")]
UNARY_FUNCTIONS = ("exp", "log", "log10", "sqrt", "abs", "ceil", "floor", *_CIRCULAR)
CONDITIONS = ("less", "less_equal", "equal", "logical_and", "logical_or", "logical_not")
# Exponents that are part of a shape, because they have a cheaper form than pow().
POWERS = {2: "square", 3: "cube", 0.5: "sqrt", -1: "inverse"}

_UNARY_CODES = {name: name.replace("arc", "a") for name in (*UNARY_FUNCTIONS, "sign") if name != "log10"}
_UNARY_CODES |= {"abs": "fabs", "square": "sq", "inverse": "inv", "negative": "neg", "logical_not": "not"}
_BINARY_CODES = {name: name[:3] for name in ("add", "subtract", "multiply", "divide", "power")}
_BINARY_CODES |= {"less": "lt", "less_equal": "le", "equal": "eq", "not_equal": "ne", "mask": "if_else_zero"}
_BINARY_CODES |= {"logical_and": "and", "logical_or": "or", "max": "fmax", "min": "fmin"}
_ARITY = dict.fromkeys(_BINARY_CODES, 2) | dict.fromkeys(("where", *CUBIC_ROOTS), 3)


def operators(kind: Any) -> dict[str, Callable[..., Any]]:
    """The operators for `casadi.MX` or `casadi.SX`. These calls cost a tenth of Python's `+` and `*`."""
    table: dict[str, Callable[..., Any]] = {
        name: partial(method, getattr(ca, f"OP_{code.upper()}"))
        for method, codes in ((kind.unary, _UNARY_CODES), (kind.binary, _BINARY_CODES))
        for name, code in codes.items()
    }
    mul, mask = table["multiply"], table["mask"]

    def cbrt(a: Any) -> Any:
        # At zero the root is taken of 1, where its derivatives are finite, and is then masked.
        is_zero = table["equal"](a, kind(0))
        root = mul(table["sign"](a), table["power"](table["add"](table["abs"](a), is_zero), kind(1 / 3)))
        return table["where"](is_zero, mul(kind(CBRT_SLOPE_AT_ZERO), a), root)

    table |= {
        "log10": lambda a: mul(kind(1 / np.log(10)), table["log"](a)),
        "cube": lambda a: mul(a, table["square"](a)),
        "cbrt": cbrt,
        # Masks, not products, so that a NaN in the branch not taken does no harm.
        "where": lambda test, a, b: table["add"](mask(test, a), mask(table["logical_not"](test), b)),
    }
    xp = SimpleNamespace(**table)
    return table | {name: partial(root, xp=xp) for name, root in CUBIC_ROOTS.items()}


MX = ca.MX
OPERATORS = operators(MX)
add, sub, mul, div = (OPERATORS[name] for name in ("add", "subtract", "multiply", "divide"))
neg, mask = OPERATORS["negative"], OPERATORS["mask"]


def arity(operator: Any) -> int:
    """The number of an operator's arguments."""
    return _ARITY.get(operator, 1) if isinstance(operator, str) else operator.arity


def steps(shape: Sequence[Any]) -> list[Step]:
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
                count = arity(token)
                arguments = tuple(stack[-count:])
                del stack[-count:]
            stack.append(len(result))
            result.append((token, arguments))
        step_at.append(stack[-1])
    return result
