"""Predict a solution from a nearby one, by Newton's method on the optimality conditions.

Each inequality c(x) ≥ 0 has a slack s and a multiplier z, with s z = μ. While the same inequalities stay
active, μ stays at its floor, and two steps or so reach the new solution. If a step is cut short, the active
set is changing: μ is raised, and lowered again as in an interior-point method. There is no line search, so
the result is only a prediction, which Ipopt must confirm.
"""

from typing import NamedTuple

import casadi as ca
import numpy as np

from bhmopt.solver.derivatives.calls import BufferedFunction
from bhmopt.solver.derivatives.nlp import NlpFunctions

_ITERATIONS, _TOLERANCE = 40, 5e-9  # about the cost of a warm Ipopt solve; half Ipopt's tolerance
_LEAST_MU, _RAISED_MUS = 1e-9, (1e-6, 1e-3)  # under that tolerance; the warm and cold starts' barriers
_SHORT_STEP, _TO_BOUNDARY = 0.1, 0.995  # cut tenfold, a step has met a bound; the usual fraction
# Shifts let the multipliers be eliminated, leaving a matrix that is positive definite at a minimum.
_DUAL_SHIFT, _PRIMAL_SHIFT, _ROUNDING = 1e-7, 1e-8, 1e-15
_FIRST_CORRECTION, _CORRECTION_GROWTH, _LAST_CORRECTION = 1e-5, 30.0, 1e6  # eight factorisations at most
# Eliminating a constraint couples all of its variables, so this bounds the size of that matrix.
_MOST_COUPLINGS = 2_000_000


class Point(NamedTuple):
    x: np.ndarray
    #: Of the variables' bounds and then of the constraints: positive at an upper bound.
    multipliers: np.ndarray


class _Sides:
    """The bounds (2, entries) on [x, g], as equalities and as one-sided inequalities."""

    def __init__(self, bounds: np.ndarray) -> None:
        self.equal = bounds[0] == bounds[1]
        side, self.at = np.nonzero(np.isfinite(bounds) & ~self.equal)
        self.sign, self.bound = 2.0 * side - 1, bounds[side, self.at]
        self.target, self.weights = np.where(self.equal, bounds[0], 0.0), self.equal / _DUAL_SHIFT

    def slack(self, values: np.ndarray) -> np.ndarray:
        return self.sign * (self.bound - values[self.at])

    def total(self, by_side: np.ndarray) -> np.ndarray:
        return np.bincount(self.at, by_side, len(self.equal))


class NewtonPredictor:
    def __init__(self, functions: NlpFunctions) -> None:
        x, p, _, _ = functions.hessian.mx_in()
        g, jacobian = functions.jacobian(x, p)
        self._size = size = x.numel()
        y, weights, right_side = (ca.MX.sym(name, size + g.numel()) for name in ("y", "weights", "right"))
        residual = functions.gradient(x, p)[1] + y[:size] + jacobian.T @ y[size:, 0]
        self._evaluate = BufferedFunction(
            ca.Function("state", [x, p, y], [residual, ca.vertcat(x, g), jacobian])
        )

        J, r, shift = ca.MX.sym("J", jacobian.sparsity()), ca.MX.sym("r", size), ca.MX.sym("shift")
        matrix = ca.triu2symm(functions.hessian(x, p, 1, y[size:, 0])) + ca.diag(weights[:size] + shift)
        matrix += J.T @ (ca.diag(weights[size:, 0]) @ J)
        matrix += _ROUNDING * ca.diag(ca.diag(matrix))
        order = matrix.sparsity().amd()
        reduced = right_side[:size] + J.T @ right_side[size:, 0] - r
        dx = ca.solve(matrix[order, order], reduced[order], "csparsecholesky")[np.argsort(order).tolist()]
        arguments = [x, p, y, J, r, weights, right_side, shift]
        self._step = BufferedFunction(ca.Function("step", arguments, [ca.vertcat(dx, J @ dx)]))
        self._multipliers = self._z_minus_s = np.zeros(0)

    @staticmethod
    def suits(functions: NlpFunctions) -> bool:
        lengths = np.bincount(functions.jacobian.sparsity_out(1).row(), minlength=1)
        return bool(lengths @ lengths <= _MOST_COUPLINGS)

    def adopt(self, point: Point, p: np.ndarray, bounds: np.ndarray) -> None:
        """Start the next prediction from this solution's multipliers."""
        sides = _Sides(bounds)
        slack = sides.slack(self._evaluate(point.x, p, point.multipliers)[1])
        self._multipliers = point.multipliers
        self._z_minus_s = (sides.sign * point.multipliers[sides.at]).clip(0) - slack.clip(0)

    def predict(self, x: np.ndarray, p: np.ndarray, bounds: np.ndarray) -> Point | None:
        """A local minimum near `x`, or None if the steps do not reach one."""
        sides = _Sides(bounds)
        if (len(sides.at), len(sides.equal)) != (len(self._z_minus_s), len(self._multipliers)):
            return None
        mu, raises, correction = _LEAST_MU, list(_RAISED_MUS), 0.0
        s, z = _centred(self._z_minus_s, mu)
        of_equalities = self._multipliers * sides.equal
        for iteration in range(_ITERATIONS):
            y = of_equalities + sides.total(sides.sign * z)
            residual, values, jacobian = self._evaluate(x, p, y)
            slack, gap = sides.slack(values), (sides.target - values) * sides.equal
            error = np.abs(np.concatenate([residual, gap, slack * z, np.minimum(slack, 0)])).max()
            if not np.isfinite(error):
                return None
            # A matrix that needed no correction shows that this is a minimum, which Ipopt does not test.
            if error < _TOLERANCE and iteration and correction <= _FIRST_CORRECTION:
                self._multipliers, self._z_minus_s = y, z - s
                return Point(x, y)

            weights = 1 / (s / z + _DUAL_SHIFT)
            right_side = weights * (slack - mu / z)
            barrier = (
                sides.weights + sides.total(weights),
                sides.weights * gap + sides.total(sides.sign * right_side),
            )
            change, correction = self._corrected_step((x, p, y, jacobian, residual, *barrier), correction)
            if change is None:
                return None
            move = sides.sign * change[sides.at]
            dz = weights * move - right_side
            ds = slack - s - move + _DUAL_SHIFT * dz
            primal, dual = _step_length(s, ds), _step_length(z, dz)
            length = min(primal, dual)
            if length < _SHORT_STEP and raises:
                mu = max(mu, raises.pop(0))
                s, z = _centred(z - s, mu)
                continue
            x, s, z = x + primal * change[: self._size], s + primal * ds, z + dual * dz
            of_equalities = of_equalities + primal * sides.weights * (change - gap)
            mu = max(_LEAST_MU, max(0.01, (1 - length) ** 2) * (s @ z) / max(len(s), 1))
        return None

    def _corrected_step(
        self, arguments: tuple[np.ndarray, ...], last: float
    ) -> tuple[np.ndarray | None, float]:
        """The change in [x, g], and what the diagonal needed to make the matrix positive definite."""
        correction = last / _CORRECTION_GROWTH if last > _FIRST_CORRECTION else 0.0
        while correction < _LAST_CORRECTION:
            try:
                return self._step(*arguments, _PRIMAL_SHIFT + correction)[0], correction
            except RuntimeError:
                correction = max(_FIRST_CORRECTION, _CORRECTION_GROWTH * correction)
        return None, correction


def _centred(difference: np.ndarray, mu: float) -> tuple[np.ndarray, np.ndarray]:
    """The positive s and z with z − s = `difference` and s z = `mu`."""
    larger = (np.abs(difference) + np.sqrt(difference**2 + 4 * mu)) / 2
    return np.where(difference > 0, mu / larger, larger), np.where(difference > 0, larger, mu / larger)


def _step_length(positive: np.ndarray, change: np.ndarray) -> float:
    return 1 / max(1.0, -(change / positive).min(initial=0.0) / _TO_BOUNDARY)
