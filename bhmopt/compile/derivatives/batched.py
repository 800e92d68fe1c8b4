"""Evaluate a scalar CasADi function at many points at once."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import casadi as ca
import numpy as np

from bhmopt.compile.derivatives.calls import BufferedFunction

# NumPy pays half a microsecond for each operation, and is then several times quicker for each point.
_FEWEST_FOR_NUMPY = 256
_MOST_KEPT_MAPS = 32  # each holds buffers; a sampler reuses only a few sizes


def _copy(source: Any, out: np.ndarray) -> None:
    out[...] = source


def _if_else_zero(condition: Any, value: Any, out: np.ndarray) -> None:
    out[...] = np.where(condition, value, 0.0)


_SAME_NAME = (
    "exp log sqrt sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh "
    "ceil floor sign fabs fmin fmax pow log1p expm1 copysign"
)
_UFUNCS: dict[int, Callable[..., Any]] = {
    **{getattr(ca, f"OP_{name.upper()}"): getattr(np, name) for name in _SAME_NAME.split()},
    ca.OP_ADD: np.add,
    ca.OP_SUB: np.subtract,
    ca.OP_MUL: np.multiply,
    ca.OP_DIV: np.divide,
    ca.OP_NEG: np.negative,
    ca.OP_SQ: np.square,
    ca.OP_INV: np.reciprocal,
    ca.OP_TWICE: lambda a, out: np.add(a, a, out),
    ca.OP_CONSTPOW: np.power,
    ca.OP_LT: np.less,
    ca.OP_LE: np.less_equal,
    ca.OP_EQ: np.equal,
    ca.OP_NE: np.not_equal,
    ca.OP_NOT: np.logical_not,
    ca.OP_AND: np.logical_and,
    ca.OP_OR: np.logical_or,
    ca.OP_IF_ELSE_ZERO: _if_else_zero,
}


class BatchedFunction:
    """`outputs` as a function of `inputs`. Each is an array with a row an entry and a column a point."""

    def __init__(self, inputs: list[ca.SX], outputs: list[ca.SX]) -> None:
        self.function = ca.Function(
            "batched", inputs, [ca.densify(ca.vec(o)) for o in outputs], {"cse": True}
        )
        self._sizes = [output.numel() for output in outputs]
        self._maps: dict[int, BufferedFunction] = {}

    def __call__(self, *arguments: np.ndarray) -> list[np.ndarray]:
        points = arguments[0].shape[1]
        if points >= _FEWEST_FOR_NUMPY and not self._has_calls:
            return self._with_numpy(arguments, points)
        if points not in self._maps:
            if len(self._maps) == _MOST_KEPT_MAPS:
                del self._maps[next(iter(self._maps))]
            self._maps[points] = BufferedFunction(self.function.map(points))
        outputs = self._maps[points](*(argument.T.ravel() for argument in arguments))
        return [output.reshape(points, size).T for output, size in zip(outputs, self._sizes, strict=True)]

    @cached_property
    def _has_calls(self) -> bool:
        """Whether it calls an external function, which NumPy cannot stand in for."""
        return bool(self.function.find_functions())

    def _with_numpy(self, arguments: tuple[np.ndarray, ...], points: int) -> list[np.ndarray]:
        constants, instructions = self._program
        outputs = [np.empty((size, points)) for size in self._sizes]
        inputs = (a if a.strides[1] in (0, a.itemsize) else np.ascontiguousarray(a) for a in arguments)
        arrays = (*inputs, *outputs, np.empty((self.function.sz_w(), points)))
        rows = [row for array in arrays for row in array] + constants
        with np.errstate(all="ignore"):
            for ufunc, first, second, result in instructions:
                if second is None:
                    ufunc(rows[first], out=rows[result])
                else:
                    ufunc(rows[first], rows[second], out=rows[result])
        return outputs

    @cached_property
    def _program(self) -> tuple[list[np.ndarray], list[tuple[Any, ...]]]:
        """CasADi's instructions as NumPy calls on the rows of [inputs, outputs, work, constants]."""
        function = self.function
        inputs = function.n_in()
        starts = np.cumsum([0, *map(function.nnz_in, range(inputs)), *self._sizes, function.sz_w()]).tolist()
        constants: list[np.ndarray] = []
        instructions: list[tuple[Any, ...]] = []
        row_of: dict[int, int] = {}
        for k in range(function.n_instructions()):
            code, reads = function.instruction_id(k), function.instruction_input(k)
            writes = function.instruction_output(k)
            if code == ca.OP_CONST:
                row_of[writes[0]] = starts[-1] + len(constants)
                constants.append(np.array(function.instruction_constant(k)))
            elif code == ca.OP_INPUT:
                row_of[writes[0]] = starts[reads[0]] + reads[1]
            elif code == ca.OP_OUTPUT:
                source, output = row_of[reads[0]], starts[inputs + writes[0]] + writes[1]
                if instructions and instructions[-1][-1] == source >= starts[-2]:
                    instructions[-1], row_of[reads[0]] = (*instructions[-1][:-1], output), output
                else:
                    instructions.append((_copy, source, None, output))
            else:
                first, second, *_ = (*(row_of[read] for read in reads), None)
                row_of[writes[0]] = starts[-2] + writes[0]
                instructions.append((_UFUNCS[code], first, second, row_of[writes[0]]))
        return constants, instructions
