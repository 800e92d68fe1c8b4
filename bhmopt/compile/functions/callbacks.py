"""A Python function of a few numbers, with its derivatives, inside CasADi's expressions."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import casadi as ca
import numpy as np

from bhmopt.compile.derivatives.calls import PENDING


class Derivative(ca.Callback):
    """`evaluate(order, x)` as a CasADi function: the value, or the gradient or the Hessian as one column."""

    def __init__(self, evaluate: Callable[[int, np.ndarray], np.ndarray], size: int, order: int = 0) -> None:
        super().__init__()
        self._evaluate, self._size, self._order = evaluate, size, order
        self.construct(f"external{order}", {})

    @cached_property
    def next(self) -> "Derivative":
        return Derivative(self._evaluate, self._size, self._order + 1)

    def get_sparsity_in(self, _: int) -> ca.Sparsity:
        return ca.Sparsity.dense(self._size)

    def get_sparsity_out(self, _: int) -> ca.Sparsity:
        return ca.Sparsity.dense(self._size**self._order)

    def has_eval_buffer(self) -> bool:
        return True

    def eval_buffer(self, arguments: Any, results: Any) -> int:
        if results[0] is not None:
            result = np.frombuffer(results[0])
            result[:] = np.nan
            x = np.zeros(self._size) if arguments[0] is None else np.frombuffer(arguments[0])
            try:
                if not PENDING.errors:
                    result[:] = self._evaluate(self._order, x)
            # CasADi would print it and go on. The NaNs end the solve, and `BufferedFunction` then raises it.
            except BaseException as error:
                PENDING.errors.append(error)
        return 0

    def has_jacobian(self) -> bool:
        return self._order < 2

    def get_jacobian(self, name: str, inputs: list[str], outputs: list[str], options: Any) -> ca.Function:
        x, rows = ca.MX.sym("x", self._size), self._size**self._order
        unused = ca.MX.sym("value", ca.Sparsity(rows, 1))
        jacobian = ca.reshape(self.next(x), rows, self._size)
        return ca.Function(name, [x, unused], [jacobian], inputs, outputs, options)
