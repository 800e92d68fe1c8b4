"""Run a CasADi function over the rows of NumPy arrays, with no Python between rows."""

from functools import cache, lru_cache

import casadi as ca
import numpy as np

from bhmopt.compile.derivatives.calls import BufferedFunction

#: Rows in one call: enough to hide Python's overhead, and few enough to build quickly.
_BLOCK = 32


class Scan:
    """Repeats `function(carry, row, constants) -> (next carry, results)`, feeding each carry to the next."""

    def __init__(self, function: ca.Function) -> None:
        self.function = function
        self._block = cache(self._repeated)

    def __call__(
        self, starts: np.ndarray, bounds: np.ndarray, rows: np.ndarray, constants: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """The carry after each row, and its results. Run r has `starts[r]` and rows bounds[r]:bounds[r+1]."""
        carries, results = (np.empty((len(rows), self.function.nnz_out(i))) for i in range(2))
        # Buffers belong to one call, so that threads can share a scan.
        calls: dict[int, BufferedFunction] = {}
        for carry, first, end in zip(starts, bounds[:-1], bounds[1:], strict=True):
            for at in range(first, end, _BLOCK):
                size = min(_BLOCK, end - at)
                if size not in calls:
                    calls[size] = BufferedFunction(self._block(size))
                after, found = calls[size](carry, rows[at : at + size].ravel(), constants)
                carries[at : at + size] = after.reshape(size, -1)
                results[at : at + size] = found.reshape(size, -1)
                carry = carries[at + size - 1]
        return carries, results

    def _repeated(self, size: int) -> ca.Function:
        start, constants = (ca.MX.sym("given", self.function.nnz_in(i)) for i in (0, 2))
        rows = ca.MX.sym("rows", self.function.nnz_in(1), size)
        return ca.Function(
            "scan",
            [start, rows, constants],
            self.function.mapaccum(size, {"base": -1})(start, rows, constants),
        )


class RowMap:
    """Applies `function` to each row of its arguments. A one-dimensional argument serves every row."""

    def __init__(self, function: ca.Function) -> None:
        self.function = function
        # Building a map takes as long as calling it, and a search repeats the same few sizes.
        self._mapped = lru_cache(4)(lambda count, *shared: function.map("rows", "serial", count, shared, []))

    def __call__(self, *arguments: np.ndarray) -> list[np.ndarray]:
        """Each dense output, as (rows, height, width)."""
        function, count = self.function, len(arguments[0])
        shared = [i for i, argument in enumerate(arguments) if argument.ndim == 1]
        outputs = BufferedFunction(self._mapped(count, *shared))(*(each.ravel() for each in arguments))
        return [
            output.reshape(count, function.size2_out(i), function.size1_out(i)).swapaxes(1, 2)
            for i, output in enumerate(outputs)
        ]
