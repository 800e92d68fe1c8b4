"""A block that is solved again and again while only its parameters change."""

import math
import time
from functools import partial
from operator import is_
from typing import Any

import numpy as np

from bhmopt.solver.attempts import AttemptLog, SolveAttempt
from bhmopt.solver.ipopt.bundled import BundledIpopt, Run
from bhmopt.solver.ipopt.options import QUIET, warm_start
from bhmopt.solver.ipopt.problem import CompiledProblem
from bhmopt.solver.ipopt.scaling import Scaling
from bhmopt.solver.pyomo_internals import fingerprint, read_values, write_values
from bhmopt.solver.repeated.sensitivity import PathFollower

OUT_OF_TIME = "Maximum_WallTime_Exceeded"
# Inputs must stay within their bounds, and a point that is only acceptable may break a limit.
_CAREFUL = QUIET | {"max_iter": 500, "acceptable_iter": 0, "bound_relax_factor": 0.0}
# The block is scaled already and starts near its solution, so it needs no more scaling and little barrier.
_COLD = _CAREFUL | {"max_iter": 200, "mu_strategy": "adaptive", "nlp_scaling_method": "none"}
_COLD |= {"mu_max": 1e-3, "mu_init": 1e-3, "bound_push": 1e-3, "bound_mult_init_method": "mu-based"}
_COLD |= {"mumps_permuting_scaling": 0, "mumps_scaling": 0}
_OPTIONS = {
    "warm start": _COLD | warm_start(1e-6) | {"max_iter": 60},  # any longer, and a cold start is quicker
    "cold start": _COLD,
    "cold start with Ipopt's scaling": _CAREFUL,
}


class ParametricSolver:
    """Solves `block` from its present values, and writes the solution into it.

    Newton's method on the optimality conditions follows the last solution to the new one. If it fails, Ipopt
    solves from a warm start, and then from a cold one. `attempts` is the log of the last solve.
    """

    _follower: PathFollower | None
    _follows: bool

    def __init__(self, block: Any) -> None:
        self.block, self.attempts = block, AttemptLog()
        self._compile()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.block,)

    def restart(self) -> None:
        """Forget the last solution's multipliers."""
        self._last: Run | None = None

    def rescale(self) -> None:
        """Read the variables' factors from the block's `scaling_factor` suffix."""
        problem, factors = self._problem, self.block.scaling_factor
        of_variables = np.array([factors.get(variable, 1.0) for variable in problem.variables])
        self._scaling = Scaling(1.0, of_variables, np.ones(len(problem.constraints)))

    def refresh(self) -> None:
        """Compile again if the block's constraints, bounds or fixed variables have changed."""
        found = fingerprint(self.block)
        if len(found) != len(self._fingerprint) or not all(map(is_, found, self._fingerprint)):
            self._compile()

    def solve(self, deadline: float = math.inf) -> str:
        """Ipopt's status. After a failure the block is left as it was.

        At the `deadline`, by `time.perf_counter`, the status is `OUT_OF_TIME`. The block then holds Ipopt's
        last iterate, and the next solve carries on from there.
        """
        p, factors = read_values(self._problem.parameters), self._scaling.x
        bounds: np.ndarray = np.concatenate(self._problem.bounds(p), axis=1)
        bounds[:, : len(factors)] *= factors
        p, x = self._scaling.parameters(p), read_values(self._problem.variables) * factors
        x[np.isnan(x)] = 0.0
        self.attempts = AttemptLog()
        run = self.attempts.run(
            SolveAttempt(name, partial(self._run, name, x, p, bounds, deadline))
            for name in ("Newton steps", *_OPTIONS)
        )
        if run is not None and (run.optimal or run.status == OUT_OF_TIME) and np.isfinite(run.x).all():
            self._last = run
            if self.attempts[-1].name in _OPTIONS and self._follows:
                if not (self._follower and self._follower.fits(bounds)):
                    self._follower = PathFollower(self._problem.scaled_functions, bounds)
                self._follower.adopt(run, p, bounds)
            write_values(self._problem.variables, run.x / factors)
        late = run is None or (not run.optimal and time.perf_counter() >= deadline)
        return OUT_OF_TIME if late else str(run.status)

    def _run(
        self, name: str, x: np.ndarray, p: np.ndarray, bounds: np.ndarray, deadline: float, _: Any
    ) -> Run | None:
        last, size, left = self._last, len(x), deadline - time.perf_counter()
        if left <= 0 or (last is None and not name.startswith("cold")):
            return None
        if name not in _OPTIONS:
            follower = self._follower
            # Half of the time is kept for Ipopt, whose iterates are of use even if it does not finish.
            until = time.perf_counter() + left / 2
            return follower.solve(x, p, bounds, until) if follower and follower.fits(bounds) else None
        # Ipopt takes its time limit only when it is set up.
        if name not in self._solvers or left < math.inf:
            limit = {"max_wall_time": left} if left < math.inf else {}
            self._solvers[name] = BundledIpopt(self._problem.scaled_functions, _OPTIONS[name] | limit)
        solver = self._solvers.pop(name) if left < math.inf else self._solvers[name]
        multipliers = (last.x_multipliers, last.g_multipliers) if last and name == "warm start" else (0, 0)
        return solver(x, p, *bounds[:, :size], *bounds[:, size:], *multipliers)

    def _compile(self) -> None:
        self._problem = CompiledProblem(self.block)
        self._solvers: dict[str, BundledIpopt] = {}
        self._follower = None
        self._follows = PathFollower.suits(self._problem.scaled_functions)
        self._fingerprint = fingerprint(self.block)
        self.restart()
        self.rescale()
