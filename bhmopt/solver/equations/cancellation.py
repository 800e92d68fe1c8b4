"""The size of what cancels inside each equation, which sets its rounding error.

Derivatives can miss it. In the smooth minimum (a + b − √((a − b)² + ε²)) / 2 with a ≪ b, the derivative in b
vanishes, yet the result is only as exact as b is.
"""

import casadi as ca
import numpy as np
from scipy import sparse
from scipy.sparse.linalg import spsolve_triangular

from bhmopt.compile.derivatives.calls import BufferedFunction

_SUMS = (ca.OP_ADD, ca.OP_SUB)
_CARRYING = (*_SUMS, ca.OP_MUL, ca.OP_DIV, ca.OP_NEG, ca.OP_TWICE)


class Cancellation:
    """For each residual, the smaller operand of each sum, carried through the sums and products above it."""

    def __init__(self, arguments: ca.SX, residuals: ca.SX) -> None:
        function, count = ca.Function("residuals", [arguments], [residuals]), arguments.nnz()
        # Values are numbered as [arguments, CasADi's instructions].
        self._values = BufferedFunction(
            ca.Function("values", [arguments], [ca.vertcat(arguments, function.instructions_sx())])
        )
        value_in: dict[int, int] = {}  # by place in CasADi's work vector
        carrying, self._outputs = [], np.zeros(residuals.nnz(), dtype=int)
        for step in range(function.n_instructions()):
            code = function.instruction_id(step)
            read, written = function.instruction_input(step), function.instruction_output(step)
            if code in _CARRYING:
                carrying.append((count + step, code, value_in[read[0]], value_in[read[-1]]))
            if code == ca.OP_OUTPUT:
                self._outputs[written[1]] = value_in[read[0]]
            else:
                value_in[written[0]] = read[1] if code == ca.OP_INPUT else count + step
        self._carrying = np.array(carrying, dtype=int).reshape(-1, 4).T

    def __call__(self, arguments: np.ndarray) -> np.ndarray:
        values = np.abs(self._values(arguments)[0])
        steps, codes, first, second = self._carrying
        a, b, own = values[first], values[second], np.zeros(len(values))
        own[steps] = np.where(np.isin(codes, _SUMS), np.minimum(a, b), 0.0)
        kinds = [codes == ca.OP_MUL, codes == ca.OP_DIV, codes == ca.OP_NEG]
        with np.errstate(all="ignore"):
            slopes = [
                np.select(kinds, [b, 1 / b, 1.0], 1.0),
                np.select(kinds, [a, values[steps] / b, 0.0], 1.0),
            ]
        # Before SciPy 1.17.1, the triangular solver takes only 32-bit indices.
        places = np.array([np.tile(steps, 2), np.concatenate([first, second])], dtype=np.int32)
        links = sparse.csc_array((-np.concatenate(slopes), places), shape=(len(values),) * 2)
        total = spsolve_triangular(links, own, unit_diagonal=True)
        return np.nan_to_num(total[self._outputs], posinf=0.0)
