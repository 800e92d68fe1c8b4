"""Follow a solution as its parameters change, by Newton's method on the optimality conditions.

Each inequality c(x) ≥ 0 has a slack s and a multiplier z, with s z = μ. While the same inequalities stay
active, μ stays at its floor, and two steps or so reach the new solution. If a step is cut short, the active
set is changing, and the steps begin again from a larger μ. There is no line search, so they may fail. A point
counts only if it passes Ipopt's test of optimality, and is a minimum.
"""

import math
import time
from typing import Any, NamedTuple

import casadi as ca
import numpy as np

from bhmopt.solver.derivatives.calls import BufferedFunction
from bhmopt.solver.derivatives.nlp import NlpFunctions
from bhmopt.solver.ipopt.bundled import SUCCESS, Run

_TOLERANCE, _LEAST_MU = 5e-9, 1e-9  # within Ipopt's tolerance of 1e-8
# Slow steps are those along directions in which the cost is all but flat. After so many, Ipopt's acceptable
# level will do.
_PATIENCE, _ACCEPTABLE = 8, 1e-6
_DIVERGED = 1e4  # in a problem that is scaled to be of order one
_TO_BOUNDARY = 0.995  # the usual fraction of an interior-point method
# Shifts let the multipliers be eliminated, leaving a matrix that is positive definite at a minimum.
_DUAL_SHIFT, _PRIMAL_SHIFT, _ROUNDING = 1e-7, 1e-8, 1e-15
# Elsewhere its diagonal is raised, in few and large steps since each takes a factorisation.
_FIRST_CORRECTION, _CORRECTION_GROWTH, _LAST_CORRECTION = 1e-5, 30.0, 1e6
# Eliminating a constraint couples all of its variables, so this bounds the size of that matrix.
_MOST_COUPLINGS = 2_000_000


class _Phase(NamedTuple):
    """One way from the last solution to the new one."""

    mu: float
    iterations: int
    #: Steps are at least this long, and any slack or multiplier that crosses zero changes sides.
    least_step: float
    #: It gives up at a step shorter than this.
    short_step: float


_PHASES = (
    _Phase(_LEAST_MU, 15, 0.0, 0.1),
    # Many constraints switch at once. This often saves a few steps on the next; longer ones diverged.
    _Phase(1e-4, 20, 0.5, 0.0),
    # An interior-point method, for about as long as a short solve by Ipopt would take.
    _Phase(1e-3, 80, 0.0, 0.0),
)


class PathFollower:
    """For `bounds` (2, entries) on [x, g], and any others with the same entries finite and equal.

    A whole iteration is one CasADi call, since NumPy's overhead would exceed a small problem's arithmetic.
    """

    def __init__(self, functions: NlpFunctions, bounds: np.ndarray) -> None:
        self._pattern, equal = _pattern(bounds), bounds[0] == bounds[1]
        self._equal = np.flatnonzero(equal)
        self._side, self._at = np.nonzero(np.isfinite(bounds) & ~equal)
        self._sign, self._size = 2.0 * self._side - 1, functions.g.nnz_in(0)
        self._build(functions, bounds.shape[1])
        self._gaps = self._of_equalities = np.zeros(0)

    @staticmethod
    def suits(functions: NlpFunctions) -> bool:
        lengths = np.bincount(functions.jacobian.sparsity_out(1).row(), minlength=1)
        return bool(lengths @ lengths <= _MOST_COUPLINGS)

    def fits(self, bounds: np.ndarray) -> bool:
        return _pattern(bounds) == self._pattern

    def adopt(self, run: Run, p: np.ndarray, bounds: np.ndarray) -> None:
        """Start the next solve from this solution's multipliers."""
        multipliers = np.concatenate([run.x_multipliers, run.g_multipliers])
        z, self._of_equalities = (self._sign * multipliers[self._at]).clip(0), multipliers[self._equal]
        point = np.concatenate([run.x, z, z, self._of_equalities])
        self._gaps = z - self._evaluate(point, self._data(p, bounds))[0][: len(z)].clip(0)

    def solve(self, x: np.ndarray, p: np.ndarray, bounds: np.ndarray, deadline: float) -> Run:
        """A local minimum near `x`, unless the status says otherwise."""
        data, total = self._data(p, bounds), 0
        for phase in _PHASES:
            iterations, solution = self._follow(phase, x, data, deadline)
            total += iterations
            if solution:
                return Run(SUCCESS, total, *solution)
        return Run("Maximum_Iterations_Exceeded", total, x, np.zeros(0), np.zeros(0))

    def _follow(
        self, phase: _Phase, x: np.ndarray, data: np.ndarray, deadline: float
    ) -> tuple[int, tuple | None]:
        size, count, mu, correction = self._size, len(self._at), phase.mu, 0.0
        point = np.concatenate([x, *_centred(self._gaps, mu), self._of_equalities])
        (conditions,) = self._evaluate(point, data)
        for iteration in range(1, phase.iterations + 1):
            if time.perf_counter() > deadline:
                break
            results, correction = self._corrected_step(
                (point, data, conditions, mu, phase.least_step), correction
            )
            if results is None:
                break
            point, conditions, multipliers, figures = results
            error, length, complementarity, total = figures.tolist()
            if length < phase.short_step or error > _DIVERGED or not math.isfinite(total):
                break
            # A matrix that needed no correction shows that this is a minimum, which Ipopt does not test.
            if (
                error < (_TOLERANCE if iteration < _PATIENCE else _ACCEPTABLE)
                and correction <= _FIRST_CORRECTION
            ):
                s, z = point[size : size + 2 * count].reshape(2, count)
                self._gaps, self._of_equalities = z - s, point[size + 2 * count :]
                return iteration, (point[:size], multipliers[:size], multipliers[size:])
            mu = max(
                _LEAST_MU, mu / 10 if phase.least_step else max(0.01, (1 - length) ** 2) * complementarity
            )
        return iteration, None

    def _data(self, p: np.ndarray, bounds: np.ndarray) -> np.ndarray:
        return np.concatenate([p, self._sign * bounds[self._side, self._at], bounds[0, self._equal]])

    def _corrected_step(self, arguments: tuple, last: float) -> tuple[list[np.ndarray] | None, float]:
        """The step's results, and what the diagonal needed to make the matrix positive definite."""
        correction = last / _CORRECTION_GROWTH if last > _FIRST_CORRECTION else 0.0
        while correction < _LAST_CORRECTION:
            try:
                return self._step(*arguments, _PRIMAL_SHIFT + correction), correction
            except RuntimeError:
                correction = max(_FIRST_CORRECTION, _CORRECTION_GROWTH * correction)
        return None, correction

    def _build(self, functions: NlpFunctions, entries: int) -> None:
        size, count, equalities = self._size, len(self._at), len(self._equal)
        sides, equal = _selection(self._at, self._sign, entries), _selection(self._equal, 1.0, entries)
        pattern = functions.jacobian.sparsity_out(1)
        point, (x, s, z, y) = _stacked("point", size, count, count, equalities)
        data, (p, edges, targets) = _stacked("data", functions.g.nnz_in(1), count, equalities)
        conditions, (room, gap, residual, nonzeros) = _stacked("held", count, equalities, size, pattern.nnz())

        def evaluated(x: ca.MX, z: ca.MX, y: ca.MX) -> tuple[ca.MX, ca.MX, ca.MX]:
            (g, J), multipliers = functions.jacobian(x, p), ca.densify(sides.T @ z + equal.T @ y)
            room, gap = edges - sides @ ca.vertcat(x, g), targets - equal @ ca.vertcat(x, g)
            residual = functions.gradient(x, p)[1] + multipliers[:size] + J.T @ multipliers[size:, 0]
            errors = ca.fabs(ca.vertcat(residual, gap, room * z, ca.fmin(room, 0)))
            nonzeros = ca.sparsity_cast(J, ca.Sparsity.dense(pattern.nnz(), 1))
            return ca.densify(ca.vertcat(room, gap, residual, nonzeros)), multipliers, errors

        self._evaluate = BufferedFunction(ca.Function("evaluate", [point, data], [evaluated(x, z, y)[0]]))

        mu, least, shift = (ca.MX.sym(name) for name in ("mu", "least", "shift"))
        J = ca.sparsity_cast(nonzeros, pattern)
        weights = 1 / (s / z + _DUAL_SHIFT)
        excess = weights * (room - mu / z)
        diagonal = ca.densify(ca.fabs(sides.T) @ weights + ca.sum2(equal.T) / _DUAL_SHIFT)
        force = ca.densify(sides.T @ excess + equal.T @ gap / _DUAL_SHIFT)
        hessian = functions.hessian(x, p, 1, ca.densify(sides.T @ z + equal.T @ y)[size:, 0])
        right = force[:size] + J.T @ force[size:, 0] - residual
        dx = _solved(ca.triu2symm(hessian), diagonal[:size] + shift, J, diagonal[size:, 0], right)
        change = ca.vertcat(dx, J @ dx)
        dz = weights * (sides @ change) - excess
        ds = room - s - sides @ change + _DUAL_SHIFT * dz
        primal, dual = (1 / ca.mmax(ca.vertcat(1, -d / v / _TO_BOUNDARY)) for v, d in ((s, ds), (z, dz)))
        length, primal, dual = ca.fmin(primal, dual), ca.fmax(primal, least), ca.fmax(dual, least)
        x, moved = x + primal * dx, (s + primal * ds, z + dual * dz)
        crossed = ca.fmin(moved[0] / s, moved[1] / z) < 0.99 * (1 - _TO_BOUNDARY)
        s, z = (
            ca.if_else(crossed, *both)
            for both in zip(_centred(moved[1] - moved[0], mu, ca), moved, strict=True)
        )
        y = y + primal * (equal @ change - gap) / _DUAL_SHIFT
        following, multipliers, errors = evaluated(x, z, y)
        # The largest error ignores a NaN, and the sum does not.
        figures = ca.mmax(errors), length, ca.dot(s, z) / max(count, 1), ca.sum1(errors)
        results = [ca.vertcat(x, s, z, y), following, multipliers, ca.vertcat(*figures)]
        arguments = [point, data, conditions, mu, least, shift]
        self._step = BufferedFunction(ca.Function("step", arguments, list(map(ca.densify, results))))


def _solved(hessian: ca.MX, diagonal: ca.MX, J: ca.MX, weights: ca.MX, right: ca.MX) -> ca.MX:
    """(H + diagonal + Jᵀ weights J)⁻¹ right. Its parts are reordered, since they are far sparser than it."""
    hessian += ca.diag(diagonal + _ROUNDING * (diagonal + (J * J).T @ weights))
    order = (hessian + J.T @ J).sparsity().amd()
    hessian, J = hessian[order, order], J[:, order]
    matrix = ca.mac(J.T, ca.diag(weights) @ J, ca.project(hessian, (hessian + J.T @ J).sparsity()))
    return ca.solve(matrix, right[order], "csparsecholesky")[np.argsort(order).tolist()]


def _pattern(bounds: np.ndarray) -> bytes:
    return np.isfinite(bounds).tobytes() + (bounds[0] == bounds[1]).tobytes()


def _stacked(name: str, *sizes: int) -> tuple[ca.MX, list[ca.MX]]:
    whole = ca.MX.sym(name, sum(sizes))
    return whole, ca.vertsplit(whole, np.cumsum([0, *sizes]).tolist())


def _selection(positions: np.ndarray, signs: np.ndarray | float, entries: int) -> ca.DM:
    """The matrix whose row k takes the entry `positions[k]`, with its sign."""
    count = len(positions)
    pattern = ca.Sparsity(entries, count, list(range(count + 1)), positions.tolist())
    return ca.DM(pattern, ca.DM(np.broadcast_to(signs, count).tolist())).T if count else ca.DM(0, entries)


def _centred(gaps: Any, mu: Any, xp: Any = np) -> tuple[Any, Any]:
    """The positive s and z with z − s = `gaps` and s z = `mu`, as numbers or as CasADi's symbols."""
    smaller = 2 * mu / (xp.fabs(gaps) + xp.sqrt(gaps * gaps + 4 * mu))
    return smaller + xp.fmax(-gaps, 0), smaller + xp.fmax(gaps, 0)
