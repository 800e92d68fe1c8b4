"""Scale a problem for Ipopt. CasADi's interface has no user scaling, so the functions are wrapped."""

from typing import Any, NamedTuple

import casadi as ca
import numpy as np

from bhmopt.compile.derivatives.nlp import NlpFunctions
from bhmopt.compile.translation.graph import take
from bhmopt.compile.translation.operators import MX
from bhmopt.solver.ipopt.solution import Run

#: Ipopt moves a start 0.01 inside its bounds, and relaxes them by 1e-8: too far for a smaller variable.
TINY_VARIABLE = 1e-2


def scale_factors(sizes: Any, *, below: float = 1.0) -> np.ndarray:
    """The factors that bring each size under `below` up to 1. Ipopt scales down what is large by itself."""
    # Nothing physical is under 1e-30: that is a zero.
    return 1 / np.where((np.asarray(sizes) > 1e-30) & (np.asarray(sizes) < below), sizes, 1.0)


class Scaling(NamedTuple):
    """Positive factors. Ipopt sees factor · value, for the objective, each variable and each constraint."""

    objective: float
    x: np.ndarray
    g: np.ndarray

    def apply(self, *arrays: np.ndarray) -> tuple[np.ndarray, ...]:
        """The arguments of a backend, for `scaled_functions`."""
        x, p, x_lower, x_upper, g_lower, g_upper, x_multipliers, g_multipliers = arrays
        return (
            x * self.x,
            np.concatenate([p, [self.objective], 1 / self.x, self.g]),
            *(_scaled_bound(bound, self.x) for bound in (x_lower, x_upper)),
            *(_scaled_bound(bound, self.g) for bound in (g_lower, g_upper)),
            x_multipliers * self.objective / self.x,
            g_multipliers * self.objective / self.g,
        )

    def undo(self, run: Run) -> Run:
        """A backend's result, in the model's own units."""
        return run._replace(
            x=run.x / self.x,
            x_multipliers=run.x_multipliers * self.x / self.objective,
            g_multipliers=run.g_multipliers * self.g / self.objective,
        )


def _scaled_bound(bound: np.ndarray, factors: np.ndarray) -> np.ndarray:
    # Ipopt reads 1e19 and beyond as no bound.
    return np.where(np.abs(bound) < 1e19, bound * factors, bound)


def scaled_functions(functions: NlpFunctions) -> NlpFunctions:
    """The same problem in scaled variables, with the factors as further parameters."""
    n, n_parameters, m = functions.g.nnz_in(0), functions.g.nnz_in(1), functions.g.nnz_out(0)
    x, extended = MX.sym("x", n), MX.sym("p", n_parameters + 1 + n + m)
    p, f_factor, x_unit, g_factor = ca.vertsplit(extended, np.cumsum([0, n_parameters, 1, n, m]).tolist())
    sigma, lam = MX.sym("sigma"), MX.sym("lam", m)
    at = x * x_unit, p

    def scaled(matrix: MX, row_factors: MX) -> MX:
        if not matrix.nnz():
            return matrix
        rows, columns = map(np.array, matrix.sparsity().get_triplet())
        return matrix * ca.sparsity_cast(take(row_factors, rows) * take(x_unit, columns), matrix.sparsity())

    f, g = f_factor * functions.f(*at), g_factor * functions.g(*at)
    f_again, gradient = functions.gradient(*at)
    g_again, jacobian = functions.jacobian(*at)
    return NlpFunctions.from_symbols(
        [x, extended, sigma, lam],
        f,
        g,
        (f_factor * f_again, f_factor * x_unit * gradient),
        (g_factor * g_again, scaled(jacobian, g_factor)),
        scaled(functions.hessian(*at, sigma * f_factor, lam * g_factor), x_unit),
    )
