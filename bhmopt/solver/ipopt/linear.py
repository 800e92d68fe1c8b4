"""Two uses of a model's linear equations after a failed solve, in place of a linear presolve."""

from typing import Any

import numpy as np
from scipy.optimize import linprog
from scipy.sparse.linalg import lsqr

from bhmopt.solver.ipopt.problem import CompiledProblem

_INFEASIBLE = 2  # linprog's status


def consistent_start(problem: CompiledProblem, x: np.ndarray) -> np.ndarray | None:
    """The point nearest `x` that meets the linear equations in one or two variables; None if `x` does.

    Newton's steps keep such equations satisfied, much as if their variables had been eliminated.
    """
    matrix, right_side = _linear_equations(problem)
    short = np.isin(np.diff(matrix.indptr), (1, 2))
    matrix, right_side = matrix[short], right_side[short]
    lengths = np.sqrt(matrix.power(2) @ np.ones(len(x)))
    residuals = (right_side - matrix @ x) / lengths
    if not np.abs(residuals).max(initial=0.0) > 1e-6:
        return None
    unit_rows = matrix.multiply(1 / lengths[:, None])
    return x + lsqr(unit_rows, residuals, atol=1e-12, btol=1e-12, iter_lim=1000)[0]


def linear_equations_contradict(problem: CompiledProblem) -> bool:
    """Whether no point within the variables' bounds meets the linear equations."""
    matrix, right_side = _linear_equations(problem)
    # HiGHS reads tiny coefficients as zero and huge ones as infinite.
    sizes = np.abs(matrix.data)
    if not (len(right_side) and ((sizes > 1e-8) & (sizes < 1e12)).all()):
        return False
    bounds = np.transpose(problem.variable_bounds())
    return linprog(np.zeros(len(bounds)), A_eq=matrix, b_eq=right_side, bounds=bounds).status == _INFEASIBLE


def _linear_equations(problem: CompiledProblem) -> tuple[Any, np.ndarray]:
    """(A, b) of the equality constraints that are A x = b at the present values of the parameters."""
    values = problem.parameter_values()
    lower, upper = problem.bounds(values)[1]
    at_zero = problem.slopes(np.zeros(len(problem.variables)), values)
    right_side = np.where(lower == upper, upper, np.nan) - at_zero.g
    linear = np.isfinite(right_side) & problem.linear[1:]
    return at_zero.matrix()[linear], right_side[linear]
