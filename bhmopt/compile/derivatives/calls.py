"""Call a CasADi function on NumPy arrays, without the cost of converting them."""

import threading
from typing import Any

import casadi as ca
import numpy as np


class _Pending(threading.local):
    """What a callback raised while this thread was inside CasADi."""

    def __init__(self) -> None:
        self.errors: list[BaseException] = []


PENDING = _Pending()


class BufferedFunction:
    """A CasADi function bound to arrays that hold the nonzeros of its inputs and outputs.

    A call takes a few microseconds, where a plain CasADi call takes about a hundred.
    """

    def __init__(self, function: ca.Function) -> None:
        self.function = function
        self.inputs = [np.zeros(function.nnz_in(i)) for i in range(function.n_in())]
        self.outputs = [np.zeros(function.nnz_out(i)) for i in range(function.n_out())]
        self.buffer, self._evaluate = function.buffer()
        for i, array in enumerate(self.inputs):
            self.buffer.set_arg(i, array.data)
        for i, array in enumerate(self.outputs):
            self.buffer.set_res(i, array.data)

    def __reduce__(self) -> tuple[type, tuple[ca.Function]]:
        return BufferedFunction, (self.function,)

    def __call__(self, *arguments: Any) -> list[np.ndarray]:
        """The nonzeros of each output, column by column, as new arrays."""
        for array, argument in zip(self.inputs, arguments, strict=True):
            array[:] = argument
        try:
            self._evaluate()
        except SystemError as error:
            # This is how Ctrl-C, or any exception from a signal handler, comes out of CasADi.
            raise (error.__cause__ or error) from None
        finally:
            if PENDING.errors:
                raise PENDING.errors.pop()
        return [array.copy() for array in self.outputs]
