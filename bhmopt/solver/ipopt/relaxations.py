"""The continuous problems of a search over integers: solve one, and say whether its result is a bound."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from bhmopt.solver.ipopt.convexity import seems_convex
from bhmopt.solver.ipopt.diagnostics import FirstDerivatives, OptimalityCheck
from bhmopt.solver.ipopt.external import LIBRARIES
from bhmopt.solver.ipopt.options import TIME_LIMITS, warm_start
from bhmopt.solver.ipopt.propagation import Propagation
from bhmopt.solver.ipopt.solution import (
    DIVERGED,
    INFEASIBLE,
    NEARLY_CONVERGED,
    NODE_FAILED,
    NODE_LIMIT,
    SUCCESS,
    VISIBLY_OFF,
    Run,
    excess,
)

# The user's other options are for the last solve alone: a loose tolerance would spoil the bounds.
_AT_EACH_NODE = {"linear_solver", "hessian_approximation", "nlp_scaling_method", "obj_scaling_factor"}
_AT_EACH_NODE |= {*LIBRARIES, *TIME_LIMITS}
# Variables stay inside their bounds, beyond which a cost such as size ** 0.6 has no value.
_INSIDE = {"bound_relax_factor": 0.0}
_COLD = _INSIDE | {"max_iter": 300}
_WARM = _INSIDE | warm_start(1e-3) | {"max_iter": 100}
_WARM |= {"mu_strategy": "adaptive", "expect_infeasible_problem": "yes"}
# A constraint such as max(x, 1) <= x leaves no room for a barrier.
_NO_BARRIER = _COLD | {"mu_init": 1e-9}
_LAST = _INSIDE | warm_start(1e-9) | {"mu_init": 1e-8}
_CLOCKS = {
    "max_wall_time": (time.perf_counter, "Maximum_WallTime_Exceeded"),
    "max_cpu_time": (time.process_time, "Maximum_CpuTime_Exceeded"),
}
_GIVE = 1e-8  # by which an inequality is relaxed, as Ipopt itself would
_MISS = 1e-6  # by which a constraint may be missed
_WHOLE = 1e-5  # the distance from a whole number, and the share of the objective, that rounding may cost
#: An integer that Ipopt takes this far, without reaching an optimum, has run off.
FAR = 1e9
_SAMPLES = 20  # at which the first node is tested for convexity
_HAIR = 1e-100  # no other number notices it, and its powers down to −3 are finite


@dataclass(eq=False)
class Node:
    """A box of (lower, upper) bounds, and what Ipopt found in it."""

    box: np.ndarray
    run: Run
    #: The objective. It is infinite if Ipopt found the box infeasible, and the parent's if Ipopt failed.
    value: float
    depth: int = 0
    failed: bool = False
    #: Whether the value holds for any model, as that of a single point does.
    exact: bool = False
    starts: int = 1


class Relaxations:
    """One problem at one value of its parameters.

    `ipopt(options, *arrays)` runs in the model's units, and sees a change of `unit` in the objective as 1.
    `linear` marks the objective and then each constraint, and `integers` marks variables.
    """

    def __init__(
        self,
        ipopt: Callable[..., Run],
        options: dict[str, Any],
        arrays: tuple[np.ndarray, ...],
        check: OptimalityCheck,
        *,
        linear: np.ndarray,
        integers: np.ndarray,
        unit: float,
    ) -> None:
        self._ipopt = ipopt
        self._options = options
        self._node_options = {name: value for name, value in options.items() if name in _AT_EACH_NODE}
        self._deadlines = [
            (clock, clock() + options[name], status)
            for name, (clock, status) in _CLOCKS.items()
            if name in options
        ]
        self._check = check
        self._is_linear = linear.all()
        self._linear = linear = linear[1:]
        self.integers = integers
        self.unit = unit
        start, self._p, *bounds = arrays[:6]
        # Ipopt reads 1e19 and beyond as no bound.
        bounds = [np.where(np.abs(bound) < 1e19, bound, np.copysign(np.inf, bound)) for bound in bounds]
        self.box = np.array(bounds[:2])
        self._limits = np.array(bounds[2:])
        self.start = Run("", 0, np.clip(start, *self.box), np.zeros(len(start)), np.zeros(len(linear)))
        self.iterations = self.solves = self._tested = 0
        self.rng = np.random.default_rng(0)

        origin = np.clip(0.0, *self.box)
        slopes = self._slopes(origin)
        matrix = slopes.matrix()[linear]
        with np.errstate(invalid="ignore"):
            offsets = slopes.g[linear] - matrix @ origin
            lower, upper = self._limits[:, linear] - offsets
        self.narrowed = Propagation(matrix, lower, upper, integers).narrowed

    @property
    def has_sampled(self) -> bool:
        """Whether any verdict of `is_bound` has rested on samples."""
        return self._tested > 0

    def limit_reached(self) -> str | None:
        """The status for a limit of the user's that has been reached."""
        if self.solves >= self._options.get("node_limit", np.inf):
            return NODE_LIMIT
        return next((status for clock, deadline, status in self._deadlines if clock() >= deadline), None)

    def solve(self, box: np.ndarray, parent: Node, *, afresh: bool = False) -> Node:
        """Solve in `box`, from the parent's solution or `afresh` from a random point."""
        self.solves += 1
        depth = parent.depth + 1
        pinned = self._pinned(box)
        if pinned.all():
            slopes = self._slopes(box[0])
            holds = np.isfinite(slopes.f) and not self._missed(slopes).any()
            run = self.start._replace(status=SUCCESS if holds else INFEASIBLE, x=box[0])
            return Node(box, run, slopes.f if holds else np.inf, depth, exact=True)
        # The other bounds that constraints imply would only repeat those constraints.
        bounds = np.where(self.integers, box, np.where(pinned, box[0], self.box))
        near = np.clip(parent.run.x, *box)
        attempts = [(_COLD, self.start._replace(x=self._random_point(box, near)))]
        if not afresh:
            warm = [(_WARM, parent.run._replace(x=near))] if parent.run.optimal else []
            cold = [(options, self.start._replace(x=near)) for options in (_COLD, _NO_BARRIER)]
            attempts = warm + cold + attempts
        for options, start in attempts:
            run = self._run(options | self._node_options, start, bounds)
            if run.status not in (SUCCESS, INFEASIBLE, DIVERGED):
                run = self._on_singular_bounds(run, bounds)
            slopes = self._slopes(run.x)
            if run.status == DIVERGED:
                break
            missed = self._missed(slopes)
            if run.optimal or (run.status in NEARLY_CONVERGED and not missed.any()):
                return Node(box, run, slopes.f, depth)
            if run.status == INFEASIBLE and missed.any():
                movable = np.bincount(self._check.rows, ~pinned[self._check.columns], len(slopes.g)) > 0
                return Node(box, run, np.inf, depth, exact=bool((missed & ~movable).any()))
            if self.limit_reached():
                break
        return Node(box, run, parent.value, depth, failed=True)

    def last_solve(self, design: Node) -> Run:
        """Solve with the user's options and only the integers fixed, so that the duals are the model's."""
        x = design.run.x
        held = self.integers | ((x == design.box).any(axis=0) & self._slopes(x).singular_variables())
        run = self._run(_LAST | self._options, design.run, np.where(held, x, self.box))
        as_good = self._slopes(run.x).f <= design.value + _MISS * (self.unit + abs(design.value))
        return run if run.optimal and as_good else design.run

    def fractional(self, node: Node) -> np.ndarray:
        """The places of the integers that are not whole. A tiny fraction counts if much hangs on it."""
        x = node.run.x
        pulls = self._slopes(x).pulls(node.run.g_multipliers)
        weights = np.maximum(pulls / (self.unit + abs(node.value)), 1.0)
        return np.flatnonzero(self.integers & (np.abs(x - x.round()) * weights > _WHOLE))

    def is_bound(self, node: Node) -> bool:
        """Whether nothing in the node's box can beat its value, as far as a sample of curvatures shows.

        That holds for an optimum whose Lagrangian is convex, and for infeasibility if the constraints are.
        """
        if node.exact or node.failed or self._is_linear or (node.value == np.inf and self._linear.all()):
            return not node.failed
        # Most hangs on the first nodes, which in a small search are all that there are.
        self._tested += 1
        x = np.clip(node.run.x, *node.box)
        points = [x, *(self._random_point(node.box, x) for _ in range(max(_SAMPLES // self._tested, 1)))]
        if node.value < np.inf:
            size = self.unit + abs(node.value)
            return seems_convex(self._check, self._p, points, 1 / size, node.run.g_multipliers / size)
        has_lower, has_upper = np.isfinite(self._limits) & ~self._linear
        if (has_lower & has_upper).any():
            return False
        # Weights of all sizes, so that one constraint's curvature does not always hide another's.
        weights = np.where(has_upper, 1.0, -1.0 * has_lower) * self.rng.lognormal(0, 3, len(has_lower))
        return seems_convex(self._check, self._p, points, 0.0, weights)

    def _on_singular_bounds(self, failure: Run, bounds: np.ndarray) -> Run:
        """Try again with the variables pinned that have run into a bound where their slope is infinite."""
        touching = np.abs(failure.x - bounds) < _MISS
        x = np.select(list(touching), list(bounds), failure.x)
        stuck = touching.any(axis=0) & (bounds[0] < bounds[1]) & self._slopes(x).singular_variables()
        if not stuck.any():
            return failure
        run = self._run(_COLD | self._node_options, failure, np.where(stuck, x, bounds))
        return run if run.optimal else failure

    def _run(self, options: dict[str, Any], start: Run, bounds: np.ndarray) -> Run:
        """Run Ipopt, on a problem that is cleared of what pinned variables do to it."""
        free = bounds[0] < bounds[1]
        x = np.clip(start.x, *bounds)
        nearby = x + 0.01 * (self._random_point(bounds, x) - x)
        here, there = self._slopes(x), self._slopes(nearby)
        empty = self._empty_rows(here, there, free)
        if (empty & self._missed(here)).any():
            return start._replace(status=INFEASIBLE, x=x)
        limits = np.where(empty, [[-np.inf], [np.inf]], self._limits)
        # Given as many equations as variables, Ipopt ignores the objective, even if some repeat others.
        loose = (limits[0] < limits[1]) | (np.sum(limits[0] == limits[1]) >= free.sum())
        limits += np.outer([-_GIVE, _GIVE], loose) * np.clip(np.abs(limits), 1.0, 1e3)
        given = bounds
        if not there.is_smooth():
            # At a size of 0, (size / t) ** 0.6 has no slope even in t. A hair inside, all slopes are right.
            hairs = np.maximum(np.spacing(np.abs(x)), _HAIR)
            at_top = (x == self.box[1]) & (x > self.box[0])
            given = np.where(free, bounds, np.where(at_top, x - hairs, x + hairs))
        multipliers = start.x_multipliers * free, start.g_multipliers * ~empty
        run = self._ipopt(options, x, self._p, *given, *limits, *multipliers)
        self.iterations += run.iterations
        x = np.clip(np.where(np.isfinite(run.x), run.x, x), *bounds)
        end = self._slopes(x)
        if run.optimal and end.gains(run, bounds, limits, self.unit).max() > VISIBLY_OFF:
            run = run._replace(status=NODE_FAILED)
        if run.status == DIVERGED or (not run.optimal and (np.abs(x[self.integers & free]) > FAR).any()):
            holds = (excess(end.g, *self._limits) <= _MISS * (1 + end.constraint_sizes)).all()
            return run._replace(x=x, status=DIVERGED if holds else NODE_FAILED)
        return run._replace(x=x, status=NODE_FAILED if (empty & self._missed(end)).any() else run.status)

    def _empty_rows(self, here: FirstDerivatives, there: FirstDerivatives, free: np.ndarray) -> np.ndarray:
        """The constraints that no free variable moves."""
        rows = self._check.rows
        # An inequality that is flat here, as one with a maximum can be, may not be flat everywhere.
        may_move = (~self._linear & np.less(*self._limits))[rows] | (here.entries != 0) | (there.entries != 0)
        return np.bincount(rows[may_move & free[self._check.columns]], minlength=len(here.g)) == 0

    def _pinned(self, box: np.ndarray) -> np.ndarray:
        """The variables whose bounds meet, but for rounding. Ipopt could find no room between them."""
        sizes = np.maximum(np.abs(box).min(axis=0), np.minimum(self.box[1] - self.box[0], 1.0))
        return (box[0] == box[1]) | (~self.integers & (box[1] - box[0] < 1e-12 * sizes))

    def _slopes(self, x: np.ndarray) -> FirstDerivatives:
        return FirstDerivatives(self._check, x, self._p)

    def _missed(self, slopes: FirstDerivatives) -> np.ndarray:
        sizes = slopes.constraint_sizes
        allowed = _MISS * np.where(sizes > 0, np.minimum(sizes, 1.0), 1.0)
        rounding = _GIVE * np.where(np.isfinite(slopes.g), np.abs(slopes.g), 0.0)
        return excess(slopes.g, *self._limits) > allowed + rounding

    def _random_point(self, box: np.ndarray, near: np.ndarray) -> np.ndarray:
        reach = 10 * np.maximum(np.abs(near), 1.0)
        lower, upper = np.where(np.isfinite(box), box, [near - reach, near + reach])
        return lower + (upper - lower) * self.rng.random(len(near))
