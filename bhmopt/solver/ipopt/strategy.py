"""Solve a model as it now stands: run Ipopt, check its verdict, and try again where that can help."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from bhmopt.solver.attempts import AttemptLog, SolveAttempt
from bhmopt.solver.ipopt.backends import BACKENDS
from bhmopt.solver.ipopt.bundled import SUCCESS
from bhmopt.solver.ipopt.diagnostics import FirstDerivatives
from bhmopt.solver.ipopt.linear import consistent_start
from bhmopt.solver.ipopt.options import TIME_LIMITS, warm_start
from bhmopt.solver.ipopt.problem import CompiledProblem
from bhmopt.solver.ipopt.scaling import TINY_VARIABLE, Scaling, scale_factors
from bhmopt.solver.ipopt.solution import (
    CONTRADICTION,
    NODE_FAILED,
    NODE_LIMIT,
    ArraySolution,
    fixed_values_miss,
)
from bhmopt.solver.translation.components import integer_variables, leaf_values, variable_bounds

NEARLY_CONVERGED = ("Solved_To_Acceptable_Level", "Feasible_Point_Found")
_LOST = ("Infeasible_Problem_Detected", "Restoration_Failed", "Error_In_Step_Computation")
_STALLED = (*NEARLY_CONVERGED, "Search_Direction_Becomes_Too_Small")
_FINAL = (CONTRADICTION, NODE_LIMIT, "Maximum_WallTime_Exceeded", "Maximum_CpuTime_Exceeded")
_NOT_FINITE = "Invalid_Number_Detected"
# Relative errors at which a point is solved again (1000 times Ipopt's tolerance), and rejected (visibly off).
_INACCURATE, _WRONG = 1e-5, 1e-2
_TINY_OBJECTIVE = 1e-4  # under this, Ipopt's absolute tolerance of 1e-8 leaves fewer than four digits
# A barrier this small keeps the first iterates near the start.
_UNPUSHED = {"bound_push": 1e-10, "bound_frac": 1e-10, "mu_init": 1e-6}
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
    solution = _Solve(problem, request).result("first solve")
    if solution.optimal or solution.status in _FINAL:
        return problem, solution
    # A parameter that is zero can leave a NaN, an empty equation or a loose variable in the symbolic problem.
    suspect = solution.status == _NOT_FINITE or not problem.parameter_values().all()
    if suspect and (structure := problem.structure.folded()):
        folded = CompiledProblem(structure, relax=True)
        second = _Solve(folded, request).result("with the parameters' values put in")
        if second.optimal or solution.iterations == 0:
            return folded, second
    return problem, solution


def _full_steps(options: dict[str, Any]) -> dict[str, Any]:
    # Newton's method converges within a few dozen steps, or not at all.
    return {"accept_every_trial_step": "yes", "max_iter": min(options.get("max_iter", 50), 50)}


def misfixed_variables(problem: CompiledProblem) -> list[Any]:
    """The variables that are fixed outside their own bounds."""
    fixed = [leaf for leaf in problem.parameters if leaf.is_variable_type()]
    return [fixed[i] for i in np.flatnonzero(fixed_values_miss(leaf_values(fixed), *variable_bounds(fixed)))]


@dataclass(frozen=True)
class _Checked(ArraySolution):
    slopes: FirstDerivatives
    error: float  # relative, in the model's own units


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
        self.inaccurate, self.wrong = max(_INACCURATE, loosest), max(_WRONG, loosest)

    def result(self, name: str) -> ArraySolution:
        problem, options, start, scaling = self.problem, self.request.options, self.start, self.scaling
        if misfixed_variables(problem):
            return problem.unsolved(start, self.p, CONTRADICTION)
        if not problem.variables:
            return problem.solve(start, self.p)
        stop_early = any(option.startswith("acceptable_") for option in options)
        attempts = [
            SolveAttempt(name, lambda _: self._run(start, scaling, {}, self.request.multipliers(problem))),
            # Some equations may only repeat others. Those left out are checked like the rest.
            SolveAttempt(
                "without dependent equations",
                lambda _: self._run(start, scaling, {"dependency_detector": "mumps"}),
                when=lambda kept: kept.status in ("Not_Enough_Degrees_Of_Freedom", NODE_FAILED),
                overrides=lambda kept: False,
            ),
            SolveAttempt("from a second start", self._restart, self._is_lost, overrides=lambda kept: False),
            # A line search can stall on the near-kinks of phase equilibrium, which a full step jumps over.
            SolveAttempt(
                "with full Newton steps",
                lambda _: self._run(start, scaling, _UNPUSHED | options | _full_steps(options)),
                when=lambda kept: self._is_lost(kept) and not (problem.has_objective or self.integers.any()),
                overrides=lambda kept: False,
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
        return self._without_drift(kept) if kept.optimal else kept

    def _is_lost(self, solution: ArraySolution) -> bool:
        """Whether another start might help. A low limit on iterations is taken as a wish to stop."""
        if solution.status == "Maximum_Iterations_Exceeded":
            return solution.iterations >= 100 and not solution.feasible
        return solution.status in (*_LOST, _NOT_FINITE)

    def _restart(self, _: _Checked) -> _Checked | None:
        start, (lower, upper) = consistent_start(self.problem, self.start), self.bounds
        # Ipopt moves a start inside its bounds, which ruins a simulation with trace flows.
        pushed = (np.minimum(self.start - lower, upper - self.start) < TINY_VARIABLE).any()
        if start is None and (self.problem.has_objective or not pushed):
            return None
        return self._run(
            self.start if start is None else start, self.scaling, _UNPUSHED | self.request.options
        )

    def _rescale(self, last: _Checked) -> _Checked | None:
        """Solve at factors that let Ipopt see what its absolute tolerances let through, if anything."""
        objective = 1.0
        if (
            self.problem.has_objective
            and last.slopes.objective_size(enough=_TINY_OBJECTIVE) < _TINY_OBJECTIVE
        ):
            # An objective that is flat only at its optimum is not in tiny units.
            at_start = self.problem.slopes(np.clip(self.start, *self.bounds), self.p)
            sizes = [slopes.objective_size(enough=_TINY_OBJECTIVE) for slopes in (last.slopes, at_start)]
            objective = float(scale_factors(np.max(sizes), below=_TINY_OBJECTIVE))
        if last.optimal and last.error <= self.inaccurate and objective == 1:
            return None
        scaling = Scaling(objective, self.factors, scale_factors(last.slopes.constraint_sizes))
        return self._continue(last, scaling, {"nlp_scaling_method": "gradient-based"})

    def _continue(self, last: _Checked, scaling: Scaling | None, extra: dict[str, Any]) -> _Checked:
        if last.error <= self.wrong and (scaling is None or scaling.objective <= 1 / _TINY_OBJECTIVE):
            return self._run(last.x, scaling, extra | _STAY_CLOSE, (last.x_multipliers, last.g_multipliers))
        return self._run(last.x, scaling, extra | {"warm_start_init_point": "no"})

    def _run(
        self, x: np.ndarray, scaling: Scaling | None, extra: dict[str, Any], duals: Multipliers = (None, None)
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
        )
        slopes = problem.slopes(solution.x, self.p)
        violations, sizes = solution.violations[problem.rows], slopes.constraint_sizes
        error = slopes.primal_error(violations, self.bounds) if solution.feasible else np.inf
        optimal, feasible = solution.optimal and error <= self.wrong, error <= self.wrong
        if optimal and problem.has_objective:
            g_bounds = np.array(problem.bounds(self.p)[1])
            error = max(
                error, slopes.dual_error(solution, np.where(self.integers, solution.x, self.bounds), g_bounds)
            )
            optimal = scaling is None or error <= self.wrong
        elif feasible and solution.status in _STALLED and not problem.has_objective:
            # With nothing to optimise, a point that meets the equations to rounding is the answer.
            allowed = np.maximum(options.get("tol", 1e-8) * np.minimum(sizes, 1.0), 1e-12 * sizes)
            optimal = bool((violations <= allowed).all())
        verdict = replace(solution, optimal=optimal, feasible=feasible)
        return _Checked(**vars(verdict), slopes=slopes, error=error)

    def _without_drift(self, solution: _Checked) -> ArraySolution:
        """Put back variables that have no effect, such as those multiplied by a parameter that is zero."""
        lower, upper = self.bounds
        idle = (
            solution.slopes.idle_variables() & ~self.integers & (lower <= self.start) & (self.start <= upper)
        )
        if not idle.any():
            return solution
        idle &= self.problem.slopes(self.start, self.p).idle_variables()
        x = np.where(idle, self.start, solution.x)
        objective, g = self.problem.evaluate(x, self.p)
        if objective != solution.objective or (g != solution.g).any():
            return solution
        return replace(solution, x=x, x_multipliers=np.where(idle, 0.0, solution.x_multipliers))
