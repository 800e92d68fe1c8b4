"""Solve a model as it now stands: run Ipopt, doubt its verdict, and try again where that can help."""

import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from bhmopt.solver.ipopt.diagnostics import FirstDerivatives
from bhmopt.solver.ipopt.linear import consistent_start
from bhmopt.solver.ipopt.options import TIME_LIMITS
from bhmopt.solver.ipopt.problem import CompiledProblem
from bhmopt.solver.ipopt.scaling import Scaling
from bhmopt.solver.ipopt.solution import CONTRADICTION, ArraySolution, fixed_values_miss
from bhmopt.solver.translation.components import leaf_values, require_continuous, variable_bounds

NEARLY_CONVERGED = ("Solved_To_Acceptable_Level", "Feasible_Point_Found")
_LOST = (
    "Infeasible_Problem_Detected",
    "Restoration_Failed",
    "Error_In_Step_Computation",
    "Invalid_Number_Detected",
)
_STALLED = (*NEARLY_CONVERGED, "Search_Direction_Becomes_Too_Small")
# Relative errors at which a point is solved again, and at which it is rejected.
_DOUBTFUL, _WRONG = 1e-5, 1e-2
_TINY = 1e-4  # an objective's size
_TINY_BOUNDS = 1e-3
_FINAL = (CONTRADICTION, "Maximum_WallTime_Exceeded", "Maximum_CpuTime_Exceeded")
_UNPUSHED = {"bound_push": 1e-10, "bound_frac": 1e-10, "mu_init": 1e-6}
_STAY_CLOSE = {
    "warm_start_init_point": "yes",
    "mu_init": 1e-6,
    **{f"warm_start_{name}": 1e-9 for name in ("bound_push", "bound_frac", "mult_bound_push")},
}

Multipliers = tuple[np.ndarray | None, np.ndarray | None]


@dataclass(frozen=True)
class Request:
    """How to solve. The functions read the model's suffixes in the order of a compiled problem."""

    options: dict[str, Any]
    backend: str
    scaling: Callable[[CompiledProblem], Scaling | None]
    multipliers: Callable[[CompiledProblem], Multipliers]


def solve_model(problem: CompiledProblem, request: Request) -> tuple[CompiledProblem, ArraySolution]:
    """The best solution found, with the problem whose ordering it follows."""
    began = time.perf_counter()
    solution = _Attempts(problem, request).solve()
    if solution.optimal or solution.status in _FINAL:
        return problem, solution
    # A parameter that is zero can leave a NaN, an empty equation or a loose variable in the symbolic problem.
    if solution.status == "Invalid_Number_Detected" or not problem.parameter_values().all():
        structure = problem.structure.folded()
        if structure is not None:
            folded = CompiledProblem(structure)
            rest = replace(request, options=_with_time_left(request.options, began))
            second = _Attempts(folded, rest).solve()
            if second.optimal or solution.iterations == 0:
                return folded, second
    return problem, solution


def _with_time_left(options: dict[str, Any], began: float) -> dict[str, Any]:
    spent = time.perf_counter() - began
    return options | {name: max(options[name] - spent, 0.0) for name in TIME_LIMITS if name in options}


def misfixed_variables(problem: CompiledProblem) -> list[Any]:
    """The variables that are fixed outside their own bounds."""
    fixed = [leaf for leaf in problem.parameters if leaf.is_variable_type()]
    return [fixed[i] for i in np.flatnonzero(fixed_values_miss(leaf_values(fixed), *variable_bounds(fixed)))]


class _Attempt(NamedTuple):
    solution: ArraySolution
    slopes: FirstDerivatives
    error: float  # relative, in the model's own units


class _Attempts:
    def __init__(self, problem: CompiledProblem, request: Request) -> None:
        require_continuous(problem.variables)
        self.problem, self.request, self.began = problem, request, time.perf_counter()
        self.start, self.p = problem.start(), problem.parameter_values()
        self.bounds = problem.variable_bounds()
        # Whoever loosens Ipopt's tolerances means it.
        asked = [request.options.get(name) for name in ("tol", "mu_target")]
        loosest = 100 * max((value for value in asked if isinstance(value, float)), default=0.0)
        self.doubtful, self.wrong = max(_DOUBTFUL, loosest), max(_WRONG, loosest)

    def solve(self) -> ArraySolution:
        problem, options = self.problem, self.request.options
        if misfixed_variables(problem):
            return problem.unsolved(self.start, self.p, CONTRADICTION)
        if not problem.variables:
            return problem.solve(self.start, self.p)
        scaling = self.request.scaling(problem) or self._in_own_units()
        attempt = self._run(self.start, scaling, options, self.request.multipliers(problem))
        solution = attempt.solution
        if solution.status == "Not_Enough_Degrees_Of_Freedom":
            # Some equations may only repeat others. Those left out are checked like the rest.
            second = self._run(self.start, scaling, options | {"dependency_detector": "mumps"}, (None, None))
            attempt = second if second.solution.optimal else attempt
        elif self._is_lost(solution) and (start := self._second_start()) is not None:
            second = self._run(start, scaling, _UNPUSHED | _with_time_left(options, self.began), (None, None))
            attempt = second if second.solution.optimal else attempt
        asked_to_stop_early = any(name.startswith("acceptable_") for name in options)
        if solution.status in NEARLY_CONVERGED and not solution.optimal and not asked_to_stop_early:
            attempt = self._continue(attempt, scaling, {"acceptable_iter": 0})
        if attempt.solution.status == "Solve_Succeeded" and (rescaling := self._rescaling(attempt)):
            attempt = self._continue(attempt, rescaling, {"nlp_scaling_method": "gradient-based"})
        return self._without_drift(attempt) if attempt.solution.optimal else attempt.solution

    def _in_own_units(self) -> Scaling | None:
        """Factors for variables with tiny bounds, which Ipopt would relax and push beyond recognition."""
        factors = self._variable_factors()
        return Scaling(1.0, factors, np.ones(len(self.problem.constraints))) if (factors != 1).any() else None

    def _variable_factors(self) -> np.ndarray:
        sizes = np.abs(self.bounds).max(axis=0)
        return 1 / np.where((sizes > 1e-30) & (sizes < _TINY_BOUNDS), sizes, 1)

    def _is_lost(self, solution: ArraySolution) -> bool:
        """Whether another start might help. A low limit on iterations is taken as a wish to stop."""
        if solution.status == "Maximum_Iterations_Exceeded":
            return solution.iterations >= 100 and not solution.feasible
        return solution.status in _LOST

    def _second_start(self) -> np.ndarray | None:
        start = consistent_start(self.problem, self.start)
        if start is not None or self.problem.has_objective:
            return start
        # Ipopt moves a start 0.01 inside its bounds, which ruins a simulation with trace flows.
        lower, upper = self.bounds
        return self.start if (np.minimum(self.start - lower, upper - self.start) < 0.01).any() else None

    def _rescaling(self, attempt: _Attempt) -> Scaling | None:
        """Factors at which Ipopt would see what its absolute tolerances let through, if there is any."""
        objective = 1.0
        if self.problem.has_objective and attempt.slopes.objective_size(enough=_TINY) < _TINY:
            # An objective that is flat only at its optimum is not in tiny units.
            at_start = self.problem.slopes(np.clip(self.start, *self.bounds), self.p)
            size = np.max([slopes.objective_size(enough=_TINY) for slopes in (attempt.slopes, at_start)])
            objective = 1 / size if 1e-30 < size < _TINY else 1.0
        if attempt.solution.optimal and attempt.error <= self.doubtful and objective == 1:
            return None
        sizes = attempt.slopes.constraint_sizes
        return Scaling(
            objective, self._variable_factors(), 1 / np.where(sizes > 1e-30, np.minimum(sizes, 1), 1)
        )

    def _run(
        self, x: np.ndarray, scaling: Scaling | None, options: dict[str, Any], multipliers: Multipliers
    ) -> _Attempt:
        problem = self.problem
        solution = problem.solve(
            x,
            self.p,
            x_bounds=self.bounds,
            x_multipliers=multipliers[0],
            g_multipliers=multipliers[1],
            options=options,
            scaling=scaling,
            backend=self.request.backend,
        )
        slopes = problem.slopes(solution.x, self.p)
        if not solution.feasible:
            return _Attempt(solution, slopes, np.inf)
        violations, sizes = solution.violations[problem.rows], slopes.constraint_sizes
        error = slopes.primal_error(violations, self.bounds)
        if error > self.wrong:
            return _Attempt(replace(solution, optimal=False, feasible=False), slopes, error)
        if solution.optimal and problem.has_objective:
            g_bounds = np.array(problem.bounds(self.p)[1])
            error = max(error, slopes.dual_error(solution, np.array(self.bounds), g_bounds))
            solution = replace(solution, optimal=scaling is None or error <= self.wrong)
        elif solution.status in _STALLED and not problem.has_objective:
            # With nothing to optimise, a point that meets the equations to rounding is the answer.
            allowed = np.maximum(options.get("tol", 1e-8) * np.minimum(sizes, 1.0), 1e-12 * sizes)
            solution = replace(solution, optimal=bool((violations <= allowed).all()))
        return _Attempt(solution, slopes, error)

    def _continue(self, last: _Attempt, scaling: Scaling | None, extra: dict[str, Any]) -> _Attempt:
        """Go on from `last`, and keep it if that does no better."""
        options = _with_time_left(self.request.options, self.began) | extra
        point = last.solution
        if last.error <= self.wrong and (scaling is None or scaling.objective <= 1 / _TINY):
            new = self._run(
                point.x, scaling, options | _STAY_CLOSE, (point.x_multipliers, point.g_multipliers)
            )
        else:
            new = self._run(point.x, scaling, options | {"warm_start_init_point": "no"}, (None, None))
        best = new if new.solution.optimal or not point.feasible else last
        iterations = point.iterations + new.solution.iterations
        return best._replace(solution=replace(best.solution, iterations=iterations))

    def _without_drift(self, attempt: _Attempt) -> ArraySolution:
        """Put back variables that have no effect, such as those multiplied by a parameter that is zero."""
        solution, (lower, upper) = attempt.solution, self.bounds
        idle = attempt.slopes.idle_variables() & (lower <= self.start) & (self.start <= upper)
        if not idle.any():
            return solution
        idle &= self.problem.slopes(self.start, self.p).idle_variables()
        x = np.where(idle, self.start, solution.x)
        objective, g = self.problem.evaluate(x, self.p)
        if objective != solution.objective or (g != solution.g).any():
            return solution
        return replace(solution, x=x, x_multipliers=np.where(idle, 0.0, solution.x_multipliers))
