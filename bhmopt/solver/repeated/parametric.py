"""A block that is solved again and again while only its parameters change."""

from functools import partial
from operator import is_
from typing import Any

import numpy as np

from bhmopt.solver.attempts import AttemptLog, SolveAttempt
from bhmopt.solver.ipopt.bundled import SUCCESS, BundledIpopt, Run
from bhmopt.solver.ipopt.options import QUIET, warm_start
from bhmopt.solver.ipopt.problem import CompiledProblem
from bhmopt.solver.ipopt.scaling import Scaling
from bhmopt.solver.pyomo_internals import fingerprint, read_values, write_values
from bhmopt.solver.repeated.sensitivity import NewtonPredictor, Point

__all__ = ["SUCCESS", "ParametricSolver", "read_values", "write_values"]

# Inputs must stay within their bounds, and a point that is only acceptable may break a limit.
_CAREFUL = QUIET | {"max_iter": 500, "acceptable_iter": 0, "bound_relax_factor": 0.0}
# The block is scaled already and starts near its solution, so it needs no more scaling and little barrier.
_COLD = _CAREFUL | {"max_iter": 200, "mu_strategy": "adaptive", "nlp_scaling_method": "none"}
_COLD |= {"mu_max": 1e-3, "mu_init": 1e-3, "bound_push": 1e-3, "bound_mult_init_method": "mu-based"}
_COLD |= {"mumps_permuting_scaling": 0, "mumps_scaling": 0}
_OPTIONS = {
    # Ipopt must test the predicted point as it is, so it may not push it away from the bounds.
    "sensitivity step": _COLD | warm_start(1e-14) | {"max_iter": 0, "mu_strategy": "monotone"},
    "warm start": _COLD | warm_start(1e-6) | {"max_iter": 60},  # any longer, and a cold start is quicker
    "cold start": _COLD,
    "cold start with Ipopt's scaling": _CAREFUL,
}


class ParametricSolver:
    """Solves `block` from its present values, and writes the solution into it.

    Newton's method on the optimality conditions predicts the new solution from the last one, and Ipopt
    tests the prediction. If it fails the test, Ipopt solves from a warm start, and then from a cold one.
    A change to the block's constraints, bounds or fixed variables is noticed and compiled.
    `attempts` is the log of the last solve.
    """

    def __init__(self, block: Any) -> None:
        self.block, self.attempts = block, AttemptLog()
        self._compile()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.block,)

    def restart(self) -> None:
        """Forget the last solution's multipliers."""
        self._multipliers: np.ndarray | None = None

    def rescale(self) -> None:
        """Read the variables' factors from the block's `scaling_factor` suffix."""
        problem, factors = self._problem, self.block.scaling_factor
        of_variables = np.array([factors.get(variable, 1.0) for variable in problem.variables])
        self._scaling = Scaling(1.0, of_variables, np.ones(len(problem.constraints)))

    def solve(self) -> str:
        """Ipopt's status. Unless it is `SUCCESS`, the block is left as it was."""
        found = fingerprint(self.block)
        if len(found) != len(self._fingerprint) or not all(map(is_, found, self._fingerprint)):
            self._compile()
        p, factors = read_values(self._problem.parameters), self._scaling.x
        bounds = np.hstack(self._problem.bounds(p))
        bounds[:, : len(factors)] *= factors
        p, x = self._scaling.parameters(p), read_values(self._problem.variables) * factors
        x[np.isnan(x)] = 0.0
        self.attempts = AttemptLog()
        run = self.attempts.run(
            SolveAttempt(name, partial(self._run, name, x, p, bounds)) for name in _OPTIONS
        )
        if run.optimal:
            self._multipliers = np.concatenate([run.x_multipliers, run.g_multipliers])
            if self._newton and self.attempts[-1].name != "sensitivity step":
                self._newton.adopt(Point(run.x, self._multipliers), p, bounds)
            write_values(self._problem.variables, run.x / factors)
        return str(run.status)

    def _run(self, name: str, x: np.ndarray, p: np.ndarray, bounds: np.ndarray, _: Any) -> Run | None:
        y, size = np.zeros(bounds.shape[1]) if name.startswith("cold") else self._multipliers, len(x)
        if y is None:
            return None
        if name == "sensitivity step":
            with np.errstate(all="ignore"):
                if not (predicted := self._newton and self._newton.predict(x, p, bounds)):
                    return None
            x, y = predicted
        return self._solvers[name](x, p, *bounds[:, :size], *bounds[:, size:], y[:size], y[size:])

    def _compile(self) -> None:
        self._problem = CompiledProblem(self.block)
        functions = self._problem.scaled_functions
        self._solvers = {name: BundledIpopt(functions, options) for name, options in _OPTIONS.items()}
        self._newton = NewtonPredictor(functions) if NewtonPredictor.suits(functions) else None
        self._fingerprint = fingerprint(self.block)
        self.restart()
        self.rescale()
