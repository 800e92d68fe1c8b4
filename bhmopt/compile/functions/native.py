"""IDAES's cube root and the roots of its cubic equations of state, without its compiled libraries.

Each formula takes a namespace `xp` with NumPy's names, so it serves numbers, arrays and CasADi's symbols.
"""

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import numpy as np
from pyomo.common.fileutils import find_library

from bhmopt.compile.pyomo_internals import OwnEvaluation

_TINY = 1e-150  # keeps a denominator off zero without overflow
_FLAT = 1e-20  # (slope)² at which a Newton step is damped: that of a double root, found to 1e-10
#: In place of infinity, so that a solve can start there. Ipopt loosens a constraint that is steeper.
CBRT_SLOPE_AT_ZERO = 100.0
_GRID = 2.0**80  # finer than any root's last digit


def cubic_root(b: Any, c: Any, d: Any, *, xp: Any, highest: bool) -> Any:
    """The lowest or the highest real root of z³ + b z² + c z + d."""
    # With z = t − b/3 this is t³ − 3 r t + 2 q. The discriminant is in b, c and d, where small roots survive.
    r, q = b * b / 9 - c / 3, b * (b * b / 27 - c / 6) + d / 2
    discriminant = c * c * (b * b - 4 * c) + d * (b * (18 * c - 4 * b * b) - 27 * d)
    gap = xp.sqrt(xp.abs(discriminant) / 108) + _TINY
    angle = np.pi / 2 + xp.arctan(q / gap) + (0.0 if highest else 2 * np.pi)
    one_of_three = 2 * xp.sqrt(xp.abs(r)) * xp.cos(angle / 3)
    u = (xp.abs(q) + gap) ** (1 / 3)
    only = xp.where(xp.less(q, 0.0), u + r / u, -u - r / u)
    z = xp.where(xp.less(0.0, discriminant), one_of_three, only) - b / 3
    # Rounding cuts off the derivatives of that formula, which are singular where the other two roots meet.
    # Two Newton steps bring back exact first and second derivatives.
    z = xp.floor(z * _GRID) / _GRID
    for _ in range(2):
        slope = (3 * z + 2 * b) * z + c
        z = z - (((z + b) * z + c) * z + d) * slope / (slope * slope + _FLAT)
    return z


def cubic_root_derivatives(z: Any, b: Any, c: Any) -> tuple[list[Any], dict[tuple[int, int], Any]]:
    """A root's gradient in (b, c, d) and its Hessian's upper triangle, by implicit differentiation."""
    factor = -1 / ((3 * z + 2 * b) * z + c)
    first, mixed = [factor * z * z, factor * z, factor], [2 * z, 1.0, 0.0]
    bend = 6 * z + 2 * b
    pairs = [(i, j) for j in range(3) for i in range(j + 1)]
    return first, {
        (i, j): factor * (bend * first[i] * first[j] + mixed[i] * first[j] + mixed[j] * first[i])
        for i, j in pairs
    }


CUBIC_ROOTS: dict[str, Callable[..., Any]] = {
    "cubic_root_l": partial(cubic_root, highest=False),
    "cubic_root_h": partial(cubic_root, highest=True),
}
#: The number of arguments of each function that needs no library.
NATIVE = {"cbrt": 1, **dict.fromkeys(CUBIC_ROOTS, 3)}


def native_values(name: str, arguments: Sequence[float]) -> tuple[float, list[float], list[float]]:
    """The value, the gradient and the Hessian's upper triangle by columns, as Pyomo's `evaluate_fgh`."""
    numbers = np.array(arguments, dtype=float)
    with np.errstate(all="ignore"):
        if name == "cbrt":
            z = np.cbrt(numbers[0])
            if z == 0:
                return 0.0, [CBRT_SLOPE_AT_ZERO], [0.0]
            return float(z), [float(1 / (3 * z**2))], [float(-2 / (9 * z**5))]
        z = CUBIC_ROOTS[name](*numbers, xp=np)
        first, second = cubic_root_derivatives(z, *numbers[:2])
    return float(z), [*map(float, first)], [*map(float, second.values())]


class NativeFunction(OwnEvaluation):
    """One of `NATIVE` as a Pyomo component, which `pyo.value` evaluates without the library."""

    compute = staticmethod(native_values)


def native_call(name: str, *arguments: Any) -> Any:
    """A cubic root as a Pyomo expression."""
    return _component(name)(*arguments)


@cache
def _component(name: str) -> NativeFunction:
    # With IDAES's library, if there is one, other solvers can take it too.
    return NativeFunction(library=find_library("cubic_roots"), function=name, name=name)
