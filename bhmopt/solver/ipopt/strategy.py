"""Solve a model as it now stands: run Ipopt, check its verdict, and try again where that can help."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from bhmopt.compile.functions.calls import wide_differences
from bhmopt.compile.translation.components import integer_variables, leaf_values, variable_bounds
from bhmopt.solver.attempts import AttemptLog, SolveAttempt, optimal_only
from bhmopt.solver.ipopt.diagnostics import FirstDerivatives
from bhmopt.solver.ipopt.linear import consistent_start
from bhmopt.solver.ipopt.options import BACKENDS, TIME_LIMITS, warm_start
from bhmopt.solver.ipopt.problem import CompiledProblem
from bhmopt.solver.ipopt.scaling import TINY_VARIABLE, Scaling, scale_factors
from bhmopt.solver.ipopt.solution import (
    CONTRADICTION,
    NEARLY_CONVERGED,
    NODE_LIMIT,
    ROUNDED,
    SUCCESS,
    VISIBLY_OFF,
    ArraySolution,
    fixed_values_miss,
)

_BROKE_DOWN = ("Restoration_Failed", "Error_In_Step_Computation")
_LOST = ("Infeasible_Problem_Detected", *_BROKE_DOWN)
_TOO_LONG = "Maximum_Iterations_Exceeded"
_STALLED = (*NEARLY_CONVERGED, "Search_Direction_Becomes_Too_Small")
_FINAL = (CONTRADICTION, NODE_LIMIT, "Maximum_WallTime_Exceeded", "Maximum_CpuTime_Exceeded")
_NOT_FINITE = "Invalid_Number_Detected"
_INACCURATE = 1e-5  # the relative error at which a point is solved again: 1000 times Ipopt's tolerance
_TINY_OBJECTIVE = 1e-4  # under this, Ipopt's absolute tolerance of 1e-8 leaves fewer than four digits
# A barrier this small keeps the first iterates near the start.
_UNPUSHED = {"bound_push": 1e-10, "bound_frac": 1e-10, "mu_init": 1e-6}
# Newton's method converges within a few dozen steps, or not at all.
_NEWTON_STEPS, _FULL_STEPS = 30, 50
_NEWTON = {"max_iter": _NEWTON_STEPS, "max_resto_iter": 0}
_STAY_CLOSE = warm_start(1e-9) | {"mu_init": 1e-6}

Multipliers = tuple[np.ndarray | None, np.ndarray | None]


@dataclass(frozen=True)
class Request:
    """How to solve. The functions read the model's suffixes in the order of a compiled problem."""

    options: dict[str, Any]
    backend: str
    scaling: Callable[[CompiledProblem], Scaling | None]
    multipliers: Callable[[CompiledProblem], Multipliers]
    typical_sizes: Any
    log: AttemptLog = field(default_factory=AttemptLog)
    began: float = field(default_factory=time.perf_counter)


def solve_model(problem: CompiledProblem, request: Request) -> tuple[CompiledProblem, ArraySolution]:
    """The best solution found, with the problem whose ordering it follows."""
    first = _Solve(problem, request)
    solution = first.result("first solve")
    if not _is_open(solution):
        return problem, solution
    # A parameter that is zero can leave a NaN, an empty equation or a loose variable in the symbolic problem.
    suspect = solution.status == _NOT_FINITE or not problem.parameter_values().all()
    if suspect and (folded := problem.folded()):
        second = _Solve(folded, request).result("with the parameters' values put in", first.ending)
        if second.optimal or solution.iterations == 0:
            return folded, second
    return problem, solution


def _strict_pivots(last: ArraySolution) -> dict[str, Any]:
    """The usual threshold of sparse factorisations, in place of Ipopt's 1e-6 or less."""
    name = last.linear_solver
    return {f"{name}_pivtol": 1e-2, f"{name}_pivtolmax": 0.1} if name in ("mumps", "ma27", "ma57") else {}


def _is_open(solution: ArraySolution) -> bool:
    return not (solution.optimal or solution.status in _FINAL)


def _is_lost(solution: ArraySolution) -> bool:
    """Whether another start might help. A low limit on iterations is taken as a wish to stop."""
    if solution.status == _TOO_LONG:
        return solution.iterations >= 100 and not solution.feasible
    return solution.status in (*_LOST, _NOT_FINITE)


def misfixed_variables(problem: CompiledProblem) -> list[Any]:
    """The variables that are fixed outside their own bounds."""
    fixed = [leaf for leaf in problem.parameters if leaf.is_variable_type()]
    return [fixed[i] for i in np.flatnonzero(fixed_values_miss(leaf_values(fixed), *variable_bounds(fixed)))]


@dataclass(frozen=True)
class _Checked(ArraySolution):
    slopes: FirstDerivatives
    error: float  # relative, in the model's own units
    gains: np.ndarray


class _Solve:
    def __init__(self, problem: CompiledProblem, request: Request) -> None:
        self.integers = integer_variables(problem.variables)
        self.problem, self.request = problem, request
        self.start, self.p = problem.start(), problem.parameter_values()
        self.bounds = problem.variable_bounds()
        sizes = np.abs(self.bounds).max(axis=0)
        for variable, size in request.typical_sizes.items():
            sizes[np.arange(len(sizes)) == problem.variable_positions([variable])] = size
        self.factors = scale_factors(sizes, below=TINY_VARIABLE)
        tiny = Scaling(1.0, self.factors, np.ones(len(problem.constraints)))
        self.scaling = request.scaling(problem) or (tiny if (self.factors != 1).any() else None)
        # Whoever loosens Ipopt's tolerances means it.
        asked = [request.options.get(name) for name in ("tol", "mu_target")]
        loosest = 100 * max((value for value in asked if isinstance(value, float)), default=0.0)
        self.inaccurate, self.wrong = max(_INACCURATE, loosest), max(VISIBLY_OFF, loosest)
        self.ending: tuple[str, int] | None = None  # the status and iterations of the run from the start

    def result(self, name: str, known_failure: tuple[str, int] | None = None) -> ArraySolution:
        """Make the attempts. A first run that ends as a `known_failure` did is not followed up."""
        problem, options, start, scaling = self.problem, self.request.options, self.start, self.scaling
        if misfixed_variables(problem):
            return problem.unsolved(start, self.p, CONTRADICTION)
        if not problem.variables:
            return problem.solve(start, self.p)
        stop_early = any(option.startswith("acceptable_") for option in options)

        def is_lost(kept: ArraySolution) -> bool:
            return _is_lost(kept) and (self.ending != known_failure or not kept.iterations)

        def with_full_steps(kept: ArraySolution) -> _Checked:
            steps = min(options.get("max_iter", _FULL_STEPS), _FULL_STEPS)
            full = {"accept_every_trial_step": "yes", "max_iter": steps}
            return self._run(start, scaling, _UNPUSHED | _strict_pivots(kept) | options | full)

        attempts = [
            *(self._newton_attempts() if known_failure is None else ()),
            SolveAttempt(name, self._first, _is_open),
            # Some equations may only repeat others. Those left out are checked like the rest.
            optimal_only(
                "without dependent equations",
                lambda _: self._run(start, scaling, {"dependency_detector": "mumps"}),
                lambda kept: kept.status == "Not_Enough_Degrees_Of_Freedom",
            ),
            optimal_only("from a second start", self._restart, is_lost),
            # A line search can stall on the near-kinks of phase equilibrium, which a full step jumps over.
            optimal_only(
                "with full Newton steps",
                with_full_steps,
                lambda kept: is_lost(kept) and not (problem.has_objective or self.integers.any()),
            ),
            # Inexact pivots misjudge the curvature, and Ipopt then takes ever shorter steps.
            optimal_only(
                "with stricter pivoting",
                lambda kept: self._run(start, scaling, _strict_pivots(kept) | options),
                lambda k: is_lost(k) and problem.has_objective and k.status in (*_BROKE_DOWN, _TOO_LONG),
            ),
            SolveAttempt(
                "on to the full tolerance",
                lambda kept: self._continue(kept, scaling, {"acceptable_iter": 0}),
                when=lambda kept: kept.status in NEARLY_CONVERGED and not (kept.optimal or stop_early),
                overrides=lambda kept: not kept.feasible,
            ),
            SolveAttempt("rescaled", self._rescale, lambda k: k.status == SUCCESS, lambda k: not k.feasible),
        ]
        kept: _Checked = self.request.log.run(attempts)
        if not kept.optimal:
            return kept
        solution = self._without_drift(kept)
        return self._despite_rounding(solution) if problem.has_objective and problem.has_calls else solution

    def _newton_attempts(self) -> list[SolveAttempt]:
        """Short runs for a system of equations, whose steps need no Hessian outside the restoration phase.

        A restoration can take hundreds of iterations where the second start needs a few, so it comes later.
        """
        problem, options = self.problem, self.request.options
        is_short = options.get("max_iter", np.inf) <= _NEWTON_STEPS
        is_system = problem.is_square and np.equal(*problem.bounds(self.p)[1]).all()
        if is_short or not is_system or self.integers.any():
            return []
        run = partial(self._run, scaling=self.scaling, curvature=False)

        def again(_: _Checked) -> _Checked | None:
            start = self._second_start
            return None if start is None else run(start, extra=_UNPUSHED | options | _NEWTON)

        duals = self.request.multipliers(problem)
        return [
            SolveAttempt("Newton's method", lambda _: run(self.start, extra=_NEWTON, duals=duals)),
            SolveAttempt("Newton's method from a second start", again, _is_open),
        ]

    def _first(self, _: _Checked | None) -> _Checked:
        solution = self._run(self.start, self.scaling, {}, self.request.multipliers(self.problem))
        self.ending = solution.status, solution.iterations
        return solution

    @cached_property
    def _consistent_start(self) -> np.ndarray | None:
        return consistent_start(self.problem, self.start)

    @property
    def _second_start(self) -> np.ndarray | None:
        """Where to start without Ipopt's push into the bounds, if that makes any difference."""
        if self._consistent_start is not None:
            return self._consistent_start
        # The push ruins a start with trace flows.
        room = np.minimum(self.start - self.bounds[0], self.bounds[1] - self.start)
        return self.start if (room < TINY_VARIABLE).any() else None

    def _restart(self, last: _Checked) -> _Checked | None:
        start = self._consistent_start if self.problem.has_objective else self._second_start
        if start is None and self.problem.has_objective and last.status in _BROKE_DOWN:
            start = self.start  # the smaller barrier alone gives another path
        return None if start is None else self._run(start, self.scaling, _UNPUSHED | self.request.options)

    def _rescale(self, last: _Checked) -> _Checked | None:
        """Solve at factors that let Ipopt see what its absolute tolerances let through, if anything."""
        objective = 1.0
        size = last.slopes.objective_size(enough=_TINY_OBJECTIVE) if self.problem.has_objective else np.inf
        if size < _TINY_OBJECTIVE:
            # An objective that is flat only at its optimum is not in tiny units.
            at_start = self.problem.slopes(np.clip(self.start, *self.bounds), self.p)
            size = np.maximum(size, at_start.objective_size(enough=_TINY_OBJECTIVE))
            objective = float(scale_factors(size, below=_TINY_OBJECTIVE))
        if last.optimal and last.error <= self.inaccurate and objective == 1:
            return None
        huge = (last.gains > self.inaccurate) & (np.abs(last.x) > 1)
        factors = np.where(huge, 1 / np.maximum(np.abs(last.x), 1.0), self.factors)
        scaling = Scaling(objective, factors, scale_factors(last.slopes.constraint_sizes))
        extra: dict[str, Any] = {"nlp_scaling_method": "gradient-based"}
        if not last.optimal:
            # Ipopt divides the error in the slopes by its multipliers, so huge ones hide it.
            extra["s_max"] = 1e20
        return self._continue(last, scaling, extra)

    def _continue(self, last: _Checked, scaling: Scaling | None, extra: dict[str, Any]) -> _Checked:
        if last.error <= self.wrong and (scaling is None or scaling.objective <= 1 / _TINY_OBJECTIVE):
            return self._run(last.x, scaling, extra | _STAY_CLOSE, (last.x_multipliers, last.g_multipliers))
        return self._run(last.x, scaling, extra | {"warm_start_init_point": "no"})

    def _run(
        self,
        x: np.ndarray,
        scaling: Scaling | None,
        extra: dict[str, Any],
        duals: Multipliers = (None, None),
        *,
        curvature: bool = True,
    ) -> _Checked:
        problem, options = self.problem, self.request.options | extra
        if self.request.log:  # the first keeps its limits as given, so that its set-up serves later solves
            spent = time.perf_counter() - self.request.began
            options |= {name: max(options[name] - spent, 0.0) for name in TIME_LIMITS if name in options}
            if "output_file" in options and BACKENDS[self.request.backend].version() >= (3, 14, 13):
                options["file_append"] = "yes"
        solution = problem.solve(
            x,
            self.p,
            x_bounds=self.bounds,
            x_multipliers=duals[0],
            g_multipliers=duals[1],
            options=options,
            scaling=scaling,
            backend=self.request.backend,
            integers=self.integers,
            curvature=curvature,
        )
        slopes = problem.slopes(solution.x, self.p)
        violations, sizes = solution.violations[problem.rows], slopes.constraint_sizes
        error = slopes.primal_error(violations, self.bounds) if solution.feasible else np.inf
        optimal, feasible = solution.optimal and error <= self.wrong, error <= self.wrong
        gains = np.zeros(len(x))
        if optimal and problem.has_objective:
            bounds = self._final_bounds(solution)
            gains = slopes.gains(solution, *bounds)
            error = max(error, slopes.dual_error(solution, *bounds), gains.max())
            optimal = (gains.max() if scaling is None else error) <= self.wrong
        elif feasible and solution.status in _STALLED and not problem.has_objective:
            # With nothing to optimise, a point that meets the equations to rounding is the answer.
            allowed = np.maximum(options.get("tol", 1e-8) * np.minimum(sizes, 1.0), 1e-12 * sizes)
            optimal = bool((violations <= allowed).all())
        verdict = replace(solution, optimal=optimal, feasible=feasible)
        return _Checked(**vars(verdict), slopes=slopes, error=error, gains=gains)

    def _final_bounds(self, solution: ArraySolution) -> tuple[np.ndarray, np.ndarray]:
        """The bounds of x, with the integers held, and of g."""
        return np.where(self.integers, solution.x, self.bounds), np.array(self.problem.bounds(self.p)[1])

    def _despite_rounding(self, solution: ArraySolution) -> ArraySolution:
        """Reject an optimum that rests on differences too fine for the digits of an external function."""
        with wide_differences() as rounded:
            slopes = self.problem.slopes(solution.x, self.p)
        if not rounded:
            return solution
        at_start = self.problem.evaluate(np.clip(self.start, *self.bounds), self.p)[0]
        unit = np.fmin(abs(at_start) or 1.0, 1.0)
        if slopes.gains(solution, *self._final_bounds(solution), unit).max() <= self.wrong:
            return solution
        note = " ".join(f"'{name}' changes in steps of {jump:.2g}." for name, jump in rounded.items())
        return replace(solution, optimal=False, status=ROUNDED, note=note)

    def _without_drift(self, solution: _Checked) -> ArraySolution:
        """Put back variables that have no effect, such as those multiplied by a parameter that is zero."""
        is_inside = (self.bounds[0] <= self.start) & (self.start <= self.bounds[1])
        idle = solution.slopes.idle_variables() & ~self.integers & is_inside
        if not idle.any():
            return solution
        idle &= self.problem.slopes(self.start, self.p).idle_variables()
        x = np.where(idle, self.start, solution.x)
        objective, g = self.problem.evaluate(x, self.p)
        if objective != solution.objective or (g != solution.g).any():
            return solution
        return replace(solution, x=x, x_multipliers=np.where(idle, 0.0, solution.x_multipliers))
