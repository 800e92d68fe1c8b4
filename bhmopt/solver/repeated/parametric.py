"""A block that is solved again and again while only its parameters change."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from itertools import repeat
from operator import attrgetter, is_
from typing import Any

import casadi as ca
import numpy as np
from pyomo.core import Constraint, Expression, Objective, Var

from bhmopt.solver.derivatives.nlp import NlpFunctions
from bhmopt.solver.ipopt.bundled import BundledIpopt
from bhmopt.solver.ipopt.options import QUIET
from bhmopt.solver.ipopt.problem import CompiledProblem
from bhmopt.solver.repeated.sensitivity import NewtonPredictor, Point

SUCCESS = "Solve_Succeeded"
_PUSHES = ("bound_push", "bound_frac", "slack_bound_push", "slack_bound_frac", "mult_bound_push")
# The block is scaled already. Only the last attempt lets Ipopt and MUMPS scale it again.
_CAREFUL = QUIET | {"max_iter": 500, "acceptable_iter": 0, "bound_relax_factor": 0.0}
_COLD = _CAREFUL | {"max_iter": 200, "mu_strategy": "adaptive", "nlp_scaling_method": "none"}
_COLD |= {"mu_max": 1e-3, "mu_init": 1e-3, "bound_push": 1e-3, "bound_mult_init_method": "mu-based"}
_COLD |= {"mumps_permuting_scaling": 0, "mumps_scaling": 0}
_WARM = (
    _COLD
    | {"warm_start_init_point": "yes", "max_iter": 60}
    | {f"warm_start_{name}": 1e-6 for name in _PUSHES}
)
# Ipopt must test the predicted point as it is, so it may not push it away from the bounds.
_JUDGE = (
    _WARM | {"max_iter": 0, "mu_strategy": "monotone"} | {f"warm_start_{name}": 1e-14 for name in _PUSHES}
)
_VALUE = attrgetter("_value")
_FIELDS = {
    kind: [attrgetter(name) for name in names]
    for kind, names in (
        (Var, ("_lb", "_ub", "_fixed", "_domain")),
        (Constraint, ("_expr", "_active")),
        (Objective, ("expr", "active", "sense")),
        (Expression, ("expr",)),
    )
}


def read_values(components: Sequence[Any]) -> np.ndarray:
    """The values of Vars or mutable Params. Pyomo's own accessors would take longer than a solve."""
    return np.array(list(map(_VALUE, components)), dtype=float)


def write_values(components: Iterable[Any], values: np.ndarray) -> None:
    deque(map(setattr, components, repeat("_value"), values.ravel().tolist()), maxlen=0)


class ParametricSolver:
    """Solves `block` from its present values, and writes the solution into it.

    Newton's method on the optimality conditions predicts the new solution from the last one, and Ipopt
    tests the prediction. If it fails the test, Ipopt solves from a warm start, and then from a cold one.
    A change to the block's constraints, bounds or fixed variables is noticed and compiled.
    """

    def __init__(self, block: Any) -> None:
        self.block = block
        self._compile()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.block,)

    def restart(self) -> None:
        """Forget the last solution's multipliers."""
        self._multipliers: np.ndarray | None = None

    def rescale(self) -> None:
        """Read the variables' factors from the block's `scaling_factor` suffix."""
        factors = self.block.scaling_factor
        self._scales = 1 / np.array([factors.get(variable, 1.0) for variable in self._problem.variables])

    def solve(self) -> str:
        """Ipopt's status. Unless it is `SUCCESS`, the block is left as it was."""
        found = _fingerprint(self.block)
        if len(found) != len(self._fingerprint) or not all(map(is_, found, self._fingerprint)):
            self._compile()
        p, size = read_values(self._problem.parameters), len(self._scales)
        bounds = np.hstack(self._problem.bounds(p))
        bounds[:, :size] /= self._scales
        p = np.concatenate([p, self._scales])
        x = read_values(self._problem.variables) / self._scales
        x[np.isnan(x)] = 0.0
        for solver, (start, y) in self._attempts(x, p, bounds):
            status, _, end, *multipliers = solver(
                start, p, *bounds[:, :size], *bounds[:, size:], y[:size], y[size:]
            )
            if status == SUCCESS:
                self._multipliers = np.concatenate(multipliers)
                if self._newton and solver is not self._judge:
                    self._newton.adopt(Point(end, self._multipliers), p, bounds)
                write_values(self._problem.variables, end * self._scales)
                break
        return status

    def _attempts(
        self, x: np.ndarray, p: np.ndarray, bounds: np.ndarray
    ) -> Iterator[tuple[BundledIpopt, Point]]:
        if self._multipliers is not None:
            with np.errstate(all="ignore"):
                predicted = self._newton and self._newton.predict(x, p, bounds)
            if predicted:
                yield self._judge, predicted
            yield self._warm, Point(x, self._multipliers)
        for solver in self._cold:
            yield solver, Point(x, np.zeros(bounds.shape[1]))

    def _compile(self) -> None:
        self._problem = CompiledProblem(self.block)
        functions = _scaled(self._problem.functions)
        self._judge, self._warm, *self._cold = (
            BundledIpopt(functions, options) for options in (_JUDGE, _WARM, _COLD, _CAREFUL)
        )
        self._newton = NewtonPredictor(functions) if NewtonPredictor.suits(functions) else None
        self._fingerprint = _fingerprint(self.block)
        self.restart()
        self.rescale()


def _fingerprint(block: Any) -> list[Any]:
    """Objects of which one is replaced by any change to `block`, other than to its values."""
    found = list(block.component_objects(active=True))
    for component in tuple(found):
        for field in _FIELDS.get(component.ctype, ()):
            found += map(field, component._data.values())
    return found


def _scaled(functions: NlpFunctions) -> NlpFunctions:
    """The same problem in z = x / scales, with the scales appended to p."""
    size, count = functions.f.size1_in(0), functions.f.size1_in(1)
    z, joined = ca.MX.sym("z", size), ca.MX.sym("p", count + size)
    sigma, multipliers = ca.MX.sym("sigma"), ca.MX.sym("multipliers", functions.g.size1_out(0))
    p, scales = ca.vertsplit(joined, [0, count, count + size])
    x, stretch = scales * z, ca.diag(scales)
    f, gradient = functions.gradient(x, p)
    g, jacobian = functions.jacobian(x, p)
    hessian = stretch @ functions.hessian(x, p, sigma, multipliers) @ stretch
    return NlpFunctions(
        ca.Function("nlp", [z, joined], functions.nlp(x, p), ["x", "p"], ["f", "g"]),
        ca.Function("nlp_f", [z, joined], [functions.f(x, p)]),
        ca.Function("nlp_g", [z, joined], [functions.g(x, p)]),
        ca.Function("nlp_grad_f", [z, joined], [f, scales * gradient]),
        ca.Function("nlp_jac_g", [z, joined], [g, jacobian @ stretch]),
        ca.Function("nlp_hess_l", [z, joined, sigma, multipliers], [hessian]),
    )
