"""Prove a model infeasible from its linear equations and its bounds, as a linear presolve would."""

import casadi as ca
import numpy as np

from bhmopt.solver.problem import CompiledProblem

_INFEASIBLE = 2  # linprog's status


def linear_equations_contradict(problem: CompiledProblem) -> bool:
    """Whether no point within the variables' bounds meets the linear equality constraints."""
    from scipy.optimize import linprog

    p, origin = problem.parameter_values(), np.zeros(len(problem.variables))
    lower, upper = problem.bounds(p)[1]
    rows = np.flatnonzero((lower == upper) & _is_affine(problem))
    g, jacobian = problem.functions.jacobian(origin, p)
    matrix, right_side = jacobian.sparse().tocsr()[rows], upper[rows] - g.full()[rows, 0]
    # HiGHS reads tiny coefficients as zero and huge ones as infinite.
    sizes = np.abs(matrix.data[matrix.data != 0])
    if not (len(rows) and np.isfinite(right_side).all() and ((sizes > 1e-8) & (sizes < 1e12)).all()):
        return False
    bounds = np.transpose(problem.variable_bounds())
    return linprog(origin, A_eq=matrix, b_eq=right_side, bounds=bounds).status == _INFEASIBLE


def _is_affine(problem: CompiledProblem) -> np.ndarray:
    function = problem.functions.g.expand()
    x, p = function.sx_in()
    nonlinear_part = ca.separate_linear(function(x, p), x, p)[2]
    return np.array([entry.is_zero() for entry in ca.vertsplit(nonlinear_part)], dtype=bool)
