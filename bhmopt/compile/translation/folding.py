"""Put the present values of Params and fixed Vars into expressions, and simplify as the NL writer does.

With p = 0, p · log(x) is 0 for every x, while the same product with p as a symbol is NaN for x < 0.
"""

from collections.abc import Sequence
from typing import Any

from pyomo.core.kernel.expression import expression as named_expression

from bhmopt.compile.functions.calls import read_call
from bhmopt.compile.pyomo_internals import operate
from bhmopt.compile.translation.tape import kind_of


def fold(expressions: Sequence[Any]) -> list[Any] | None:
    """The simplified expressions, or None if no variable part drops out of any of them."""
    folded: dict[int, Any] = {}
    dropped = False
    stack = list(expressions)
    while stack:
        node = stack[-1]
        kind = kind_of(node)
        if id(node) in folded:
            stack.pop()
        elif kind == "number":
            folded[id(node)] = float(node)
        elif kind in ("leaf", "constant"):
            folded[id(node)] = float(node()) if node.is_fixed() else node
        elif waiting := [arg for arg in _operands(node, kind) if id(arg) not in folded]:
            stack += waiting
        else:
            args = [folded[id(arg)] for arg in _operands(node, kind)]
            shortcut = _shortcut(kind, args)
            dropped |= shortcut is not None and not _all_numbers(args)
            folded[id(node)] = _rebuilt(node, kind, args) if shortcut is None else shortcut
    return [folded[id(node)] for node in expressions] if dropped else None


def _operands(node: Any, kind: str) -> Any:
    return read_call(node)[1] if kind == "external" else node.args


def _all_numbers(args: list[Any]) -> bool:
    return all(isinstance(arg, float) for arg in args)


def _shortcut(kind: str, args: list[Any]) -> Any:
    numbers = [arg if isinstance(arg, float) else None for arg in args]
    if (kind == "multiply" and 0 in numbers) or (kind == "divide" and numbers[0] == 0 and numbers[1] != 0):
        return 0.0
    if kind == "power" and numbers[1] in (0, 1):
        return args[0] if numbers[1] else 1.0
    if kind == "where" and numbers[0] is not None:
        return args[1] if numbers[0] else args[2]
    return None


def _rebuilt(node: Any, kind: str, args: list[Any]) -> Any:
    if kind == "named":
        return args[0] if _all_numbers(args) else named_expression(args[0])
    if kind == "external":
        changed = {id(old): new for old, new in zip(_operands(node, kind), args, strict=True)}
        args = [arg if isinstance(arg, int) else changed.get(id(arg), arg) for arg in node.args]
    elif _all_numbers(args):
        try:
            return float(operate(node, args))
        except (ArithmeticError, TypeError, ValueError):
            return float("nan")
    return node.create_node_with_local_data(tuple(args))
