"""A block that is solved again and again while only its parameters change."""

import math
import time
from collections.abc import Callable, Iterator
from copy import copy
from functools import partial
from operator import is_
from typing import Any

import numpy as np

from bhmopt.compile.pyomo_internals import fingerprint
from bhmopt.solver.attempts import AttemptLog, SolveAttempt, WarmThenCold
from bhmopt.solver.ipopt.bundled import BundledIpopt, Run
from bhmopt.solver.ipopt.convexity import seems_convex
from bhmopt.solver.ipopt.diagnostics import OptimalityCheck
from bhmopt.solver.ipopt.options import QUIET, warm_start
from bhmopt.solver.ipopt.problem import CompiledProblem
from bhmopt.solver.ipopt.scaling import Scaling
from bhmopt.solver.repeated.sensitivity import PathFollower
from bhmopt.solver.repeated.values import Values

OUT_OF_TIME = "Maximum_WallTime_Exceeded"
# Inputs must stay within their bounds, and a point that is only acceptable may break a limit.
_CAREFUL = QUIET | {"max_iter": 500, "acceptable_iter": 0, "bound_relax_factor": 0.0}
# The block is scaled already and starts near its solution, so it needs no more scaling and little barrier.
_COLD = _CAREFUL | {"max_iter": 200, "mu_strategy": "adaptive", "nlp_scaling_method": "none"}
_COLD |= {"mu_max": 1e-3, "mu_init": 1e-3, "bound_push": 1e-3, "bound_mult_init_method": "mu-based"}
_COLD |= {"mumps_permuting_scaling": 0, "mumps_scaling": 0}
_WARM = _COLD | warm_start(1e-6) | {"max_iter": 60}  # any longer, and a cold start is quicker
_STARTS = WarmThenCold(_WARM, _COLD, _CAREFUL)
_FOLLOWED = "Newton steps"
_NUDGE = 1e-4  # of each variable's scale


class ParametricSolver:
    """Solves `block` from its present values, and writes the solution into it.

    Newton's method on the optimality conditions follows the last solution to the new one. If it fails, Ipopt
    solves from a warm start, and then from a cold one. `attempts` is the log of the last solve.

    Given `values`, it reads and writes those, and leaves the Pyomo components alone. Ipopt starts a little
    to one side in the entries `nudged` of them: on a line of symmetry, no slope says which way to turn.
    """

    _follower: PathFollower | None
    _follows: bool
    #: For each entry of [x, g], that of its successor.
    _sources: np.ndarray | None

    def __init__(self, block: Any, values: Values | None = None, nudged: Any = ()) -> None:
        self.block, self.attempts, self._given = block, AttemptLog(), values
        self._values, self._nudged = values or Values(), nudged
        self._compile()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.block, self._given, self._nudged)

    def restart(self) -> None:
        """Forget the last solution's multipliers."""
        self._last: Run | None = None

    def carry(self, successor: Callable[[Any], Any]) -> None:
        """Start each variable and each constraint from the value and multipliers of its `successor`."""
        if self._sources is None:
            items = [*self._problem.variables, *self._problem.constraints]
            places = {id(item): place for place, item in enumerate(items)}
            self._sources = np.array([places.get(id(successor(item)), k) for k, item in enumerate(items)])
        size, array = len(self._x_places), self._values.array
        array[self._x_places] = x = array[self._x_places[self._sources[:size]]]
        if last := self._last:
            moved = np.concatenate([last.x_multipliers, last.g_multipliers])[self._sources]
            self._last = Run(last.status, last.iterations, x, moved[:size], moved[size:])
            if self._follower:
                self._follower.carry(self._sources)

    def snapshot(self) -> Any:
        """The values and multipliers as they are now, for `restore`."""
        return self._values.array.copy(), self._last, copy(self._follower)

    def restore(self, snapshot: Any) -> None:
        array, self._last, follower = snapshot
        self._values.array, self._follower = array.copy(), copy(follower)

    def objective(self) -> float:
        """At the present values."""
        array = self._values.array
        return self._problem.evaluate(array[self._x_places], array[self._p_places])[0]

    def seems_convex(self) -> bool:
        """Whether every local optimum is global, as far as a few points between the bounds show."""
        problem, x, p = self._problem, self._values.array[self._x_places], self._values.array[self._p_places]
        (lower, upper), (least, most) = problem.bounds(p)
        if (np.isfinite(most - least) & ~problem.linear[1:]).any():
            return False
        reach = 1 / self._scaling.x
        box = np.maximum(lower, x - reach), np.minimum(upper, x + reach)
        points = [x, *np.random.default_rng(0).uniform(*box, (3, len(x)))]
        sides = np.isfinite(most) * 1.0 - np.isfinite(least)
        return seems_convex(OptimalityCheck(problem.functions), p, points, 1.0, sides)

    def rescale(self) -> None:
        """Read the variables' factors from the block's `scaling_factor` suffix."""
        problem, factors = self._problem, self.block.scaling_factor
        of_variables = np.array([factors.get(variable, 1.0) for variable in problem.variables])
        self._scaling = Scaling(1.0, of_variables, np.ones(len(problem.constraints)))
        self._bounds: np.ndarray | None = None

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
        values = self._values
        if self._given is None:
            values.from_model()
        x, p = values.array[self._x_places], values.array[self._p_places]
        x[np.isnan(x)] = 0.0
        if self._bounds is None or not self._problem.has_constant_bounds:
            self._set_bounds(np.concatenate(self._problem.bounds(p), axis=1))
        self.attempts = AttemptLog()
        run = self.attempts.run(self._ways(x, p, deadline))
        late = run is None or (not run.optimal and time.perf_counter() >= deadline)
        if run is not None and (run.optimal or run.status == OUT_OF_TIME):
            if self.attempts[-1].name != _FOLLOWED:
                if not np.isfinite(run.x).all():
                    return OUT_OF_TIME if late else str(run.status)
                self._follow_from(run, p)
            self._last, values.array[self._x_places] = run, run.x
            if self._given is None:
                values.to_model()
        return OUT_OF_TIME if late else str(run.status)

    def _set_bounds(self, bounds: np.ndarray) -> None:
        self._bounds = bounds
        if self._follower and self._follower.fits(bounds):
            self._follower.set_bounds(bounds, np.concatenate([self._scaling.x, self._scaling.g]))
        else:
            self._follower = None

    def _follow_from(self, run: Run, p: np.ndarray) -> None:
        if self._follows and self._bounds is not None:
            self._follower = follower = self._follower or PathFollower(self._problem.functions, self._bounds)
            self._set_bounds(self._bounds)
            follower.adopt(run, p)

    def _ways(self, x: np.ndarray, p: np.ndarray, deadline: float) -> Iterator[SolveAttempt]:
        follower, now = self._follower, time.perf_counter()
        if follower and self._last and now < deadline:
            # Half of the time is kept for Ipopt, whose iterates are of use even if it does not finish.
            yield SolveAttempt(_FOLLOWED, lambda _: follower.solve(x, p, (now + deadline) / 2))
            if self.attempts[-1].optimal:
                return
        nudge = _NUDGE * np.random.default_rng(0).standard_normal(len(x)) / self._scaling.x
        nudge *= np.isin(self._x_places, self._nudged)
        yield from _STARTS.attempts(partial(self._ipopt, x + nudge, p, deadline), self._last)

    def _ipopt(
        self, x: np.ndarray, p: np.ndarray, deadline: float, options: dict[str, Any], last: Run | None
    ) -> Run | None:
        if (left := deadline - time.perf_counter()) <= 0:
            return None
        # Ipopt takes its time limit only when it is set up, so a solver that has one serves once.
        limit = {"max_wall_time": left} if left < math.inf else {}
        key = tuple(options.items())
        if limit or key not in self._solvers:
            self._solvers[key] = BundledIpopt(self._problem.scaled_functions, options | limit)
        solver = self._solvers.pop(key) if limit else self._solvers[key]
        multipliers = (last.x_multipliers, last.g_multipliers) if last else (0, 0)
        of_x, of_g = np.hsplit(np.asarray(self._bounds), [len(x)])
        return self._scaling.undo(solver(*self._scaling.apply(x, p, *of_x, *of_g, *multipliers)))

    def _compile(self) -> None:
        self._problem = problem = CompiledProblem(self.block)
        self._x_places, self._p_places = map(self._values.positions, (problem.variables, problem.parameters))
        self._solvers: dict[tuple[Any, ...], BundledIpopt] = {}
        self._follower = self._sources = None
        self._follows = PathFollower.suits(problem.functions)
        self._fingerprint = fingerprint(self.block)
        self.restart()
        self.rescale()
