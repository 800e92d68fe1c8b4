"""Call an external function, compiled for AMPL or written in Python, with its own derivatives."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cached_property, partial
from types import NoneType
from typing import Any

import casadi as ca
import numpy as np
from pyomo.core import ExternalFunction
from pyomo.core.expr.numvalue import NonNumericValue

from bhmopt.compile.errors import UnsupportedModelError
from bhmopt.compile.functions.callbacks import Derivative
from bhmopt.compile.functions.libraries import load_library
from bhmopt.compile.functions.native import NATIVE
from bhmopt.compile.functions.rounding import resolution
from bhmopt.compile.pyomo_internals import external_definition
from bhmopt.compile.threads import SOLVER_LOCK

# A central difference is most accurate at the cube root of the rounding error, relative to the argument.
# Near zero an argument does not show its scale, so the step stops shrinking.
_STEP, _LEAST_SIZE = 6e-6, 1e-3
_ROUNDED: ContextVar[dict[str, float] | None] = ContextVar("rounded", default=None)


@contextmanager
def wide_differences() -> Iterator[dict[str, float]]:
    """Meanwhile, differences span many of a rounded function's jumps. Yields those jumps, by function."""
    rounded: dict[str, float] = {}
    token = _ROUNDED.set(rounded)
    try:
        yield rounded
    finally:
        _ROUNDED.reset(token)


def read_call(node: Any) -> tuple["str | ExternalCall", Sequence[Any]]:
    """The operator that a node calls, and its numeric arguments. One of `NATIVE` is just its name."""
    name, definition, arguments = external_definition(node)
    is_python = "library" not in definition
    if not is_python and NATIVE.get(definition["function"]) == len(arguments):
        return definition["function"], arguments
    constants = {}
    for place, argument in enumerate(arguments):
        if isinstance(argument, NonNumericValue):
            constants[place] = argument.value
        # A Python function may index with a whole number, so it must not become a float.
        elif isinstance(argument, str | bytes | NoneType) or (is_python and isinstance(argument, int)):
            constants[place] = argument
    operands = [argument for place, argument in enumerate(arguments) if place not in constants]
    if not operands:  # CasADi has no use for a function of nothing
        return ExternalCall(name, definition, constants, 0), [0.0]
    return ExternalCall(name, definition, constants, len(operands)), operands


class ExternalCall:
    """An external function of its numeric arguments, with its `constants`, such as text, filled in.

    It can be called on numbers, arrays, Pyomo's expressions and CasADi's symbols. Where the function is not
    defined it gives NaN. Derivatives that it does not provide are taken by differences.
    """

    def __init__(
        self, name: str, definition: dict[str, Any], constants: dict[int, Any], numbers: int
    ) -> None:
        self.name, self.definition, self.constants, self._numbers = name, definition, constants, numbers
        self.arity = max(numbers, 1)
        parts = (*definition.values(), *constants.values())
        self._key = (numbers, *constants, *(v if isinstance(v, str | int) else (id(v),) for v in parts))
        self._places = [place for place in range(numbers + len(constants)) if place not in constants]
        # CasADi does not keep a callback alive, so whatever uses one must keep this object.
        self._callbacks: dict[tuple[bool, ...], Derivative] = {}

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ExternalCall) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)

    def __repr__(self) -> str:
        return self.name

    def __reduce__(self) -> tuple[Any, ...]:
        return ExternalCall, (self.name, self.definition, self.constants, self._numbers)

    def __call__(self, *operands: Any) -> Any:
        if any(isinstance(operand, ca.SX) for operand in operands):
            varying = tuple(not ca.SX(operand).is_constant() for operand in operands)
            return self.callback(varying)(ca.vertcat(*operands))
        return elementwise(self._expression, self._value, operands)

    def _value(self, *operands: Any) -> np.ndarray:
        return self.on_arrays(0, operands, (False,) * self.arity)[..., 0]

    def _expression(self, *operands: Any) -> Any:
        return self._component(*self._arguments(operands))

    @cached_property
    def _component(self) -> Any:
        return ExternalFunction(**self.definition, name=self.name)

    def callback(self, varying: tuple[bool, ...]) -> Derivative:
        """The function for CasADi, to be differentiated in the `varying` arguments."""
        if varying not in self._callbacks:
            self._compiled()
            self._callbacks[varying] = Derivative(partial(self.derivative, varying=varying), self.arity)
        return self._callbacks[varying]

    def on_arrays(self, order: int, operands: Sequence[Any], varying: tuple[bool, ...]) -> np.ndarray:
        """`derivative` at each point of the broadcast `operands`, along a last axis."""
        points = np.stack(np.broadcast_arrays(*operands), axis=-1).astype(float)
        rows = [self.derivative(order, x, varying) for x in points.reshape(-1, self.arity)]
        return np.reshape(rows, (*points.shape[:-1], self.arity**order))

    def derivative(self, order: int, x: np.ndarray, varying: tuple[bool, ...]) -> np.ndarray:
        """The value, gradient or Hessian at `x`, flattened, with zeros for arguments that do not vary."""
        if not np.isfinite(x).all():
            return np.full(self.arity**order, np.nan)
        given = self._provided(order, x, varying)
        if given is None:
            given = np.zeros((self.arity ** (order - 1), self.arity))
            for i in np.flatnonzero(varying).tolist():
                given[:, i] = self._difference(order - 1, x, i, varying)
        if order == 0:
            return given
        mask = np.array(varying) if order == 1 else np.outer(varying, varying).ravel()
        return np.where(mask, given.ravel(), 0.0)

    def _difference(self, order: int, x: np.ndarray, i: int, varying: tuple[bool, ...]) -> np.ndarray:
        step = _STEP * max(abs(x[i]), _LEAST_SIZE)

        def shifted(shift: float) -> np.ndarray:
            return self.derivative(order, x + shift * (np.arange(len(x)) == i), varying)

        if (rounded := _ROUNDED.get()) is not None and order == 0:
            jump, wide = resolution(lambda shift: shifted(shift)[0], step, max(abs(x[i]), 1.0))
            if wide > step:
                rounded[self.name], step = jump, wide
        above, below = shifted(step), shifted(-step)
        if np.isfinite(above - below).all():
            return (above - below) / (2 * step)
        # At the edge of the function's domain.
        return (above - shifted(0) if np.isfinite(above).all() else shifted(0) - below) / step

    def _provided(self, order: int, x: np.ndarray, varying: tuple[bool, ...]) -> np.ndarray | None:
        """What the function itself gives, or None if it has no derivative of this order."""
        arguments, fixed = self._arguments(x.tolist()), self._arguments([not each for each in varying])
        fixed = [True if place in self.constants else each for place, each in enumerate(fixed)]
        places = self._places
        if compiled := self._compiled():
            with SOLVER_LOCK:  # libraries keep caches
                found = compiled(arguments, order, fixed)
            # A library that has no derivatives leaves them at zero. Its own are of its numbers alone.
            found, places = found if order == 0 or any(found) else None, list(range(self._numbers))
        else:
            try:
                found = self._from_python(order, arguments, fixed)
            except (ArithmeticError, ValueError):  # how `math` says that a point is outside a domain
                return np.full(self.arity**order, np.nan)
        if found is None:
            if order == 0:
                raise UnsupportedModelError(f"The external function '{self.name}' returned None.")
            return None
        if order:
            pairs = (sorted((i, j)) for i in places for j in places)
            found = [found[k] for k in (places if order == 1 else (i + j * (j + 1) // 2 for i, j in pairs))]
        numbers = np.array(found, dtype=complex, ndmin=1)
        return np.where(numbers.imag == 0, numbers.real, np.nan)

    def _from_python(self, order: int, arguments: list[Any], fixed: list[bool]) -> Any:
        if fgh := self.definition.get("fgh"):
            return fgh(arguments, order, fixed)[order]
        if order == 0:
            return self.definition["function"](*arguments)
        derivative = self.definition.get("gradient" if order == 1 else "hessian")
        return derivative and derivative(arguments, fixed)

    def _arguments(self, operands: Sequence[Any]) -> list[Any]:
        filled = self.constants | dict(zip(self._places, operands, strict=False))
        return [filled[place] for place in range(len(filled))]

    def _compiled(self) -> Any:
        if "library" not in self.definition:
            return None
        library, function = self.definition["library"], self.definition["function"]
        try:
            return load_library(library).function(function)
        except (OSError, AttributeError, LookupError) as error:
            raise UnsupportedModelError(
                f"The external function '{self.name}' needs '{function}' from the library {library!r}, which "
                f"does not load or does not provide it ({error}). IDAES's come with `idaes get-extensions`."
            ) from None


def elementwise(on_expressions: Any, on_numbers: Any, operands: Sequence[Any]) -> Any:
    """Apply a function to Pyomo's expressions or arrays of them, or else to numbers or arrays of those."""
    arrays = [as_array(each) for each in operands]
    if any(array.dtype == object for array in arrays):
        return np.frompyfunc(on_expressions, len(arrays), 1)(*arrays)
    with np.errstate(all="ignore"):
        return on_numbers(*arrays)[()]


def as_array(value: Any) -> np.ndarray:
    """`np.asarray` would look inside a Pyomo component."""
    is_pyomo = hasattr(value, "is_expression_type")
    return np.fromiter([value], dtype=object).reshape(()) if is_pyomo else np.asarray(value)
