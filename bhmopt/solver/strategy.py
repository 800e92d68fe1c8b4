"""Solve a model as it now stands: run Ipopt, doubt its verdict, and try again where that can help."""

import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from bhmopt.solver.components import leaf_values, require_continuous, variable_bounds
from bhmopt.solver.options import TIME_LIMITS
from bhmopt.solver.problem import CompiledProblem
from bhmopt.solver.scaling import Scaling
from bhmopt.solver.solution import CONTRADICTION, ArraySolution, fixed_values_miss

NEARLY_CONVERGED = ("Solved_To_Acceptable_Level", "Feasible_Point_Found")
_FINAL = (CONTRADICTION, "Maximum_WallTime_Exceeded", "Maximum_CpuTime_Exceeded")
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
    solution = _Attempts(problem, request, began).solve()
    if solution.optimal or solution.status in _FINAL:
        return problem, solution
    # A parameter that is zero can leave a NaN, an empty equation or a loose variable in the symbolic problem.
    if solution.status == "Invalid_Number_Detected" or not problem.parameter_values().all():
        structure = problem.structure.folded()
        if structure is not None:
            folded = CompiledProblem(structure)
            second = _Attempts(folded, request, began).solve()
            if second.optimal or solution.iterations == 0:
                return folded, second
    return problem, solution


def misfixed_variables(problem: CompiledProblem) -> list[Any]:
    """The variables that are fixed outside their own bounds."""
    fixed = [leaf for leaf in problem.parameters if leaf.is_variable_type()]
    return [fixed[i] for i in np.flatnonzero(fixed_values_miss(leaf_values(fixed), *variable_bounds(fixed)))]


class _Attempts:
    def __init__(self, problem: CompiledProblem, request: Request, began: float) -> None:
        require_continuous(problem.variables)
        self.problem, self.request, self.began = problem, request, began
        self.start, self.p = problem.start(), problem.parameter_values()
        self.bounds = problem.variable_bounds()

    def solve(self) -> ArraySolution:
        problem, options = self.problem, self.request.options
        if misfixed_variables(problem):
            return problem.unsolved(self.start, self.p, CONTRADICTION)
        scaling = self.request.scaling(problem)
        solution = self._run(self.start, scaling, options, self.request.multipliers(problem))
        if not problem.variables:
            return solution
        asked_to_stop_early = any(name.startswith("acceptable_") for name in options)
        if solution.status == "Solve_Succeeded" and not solution.optimal:
            # The scaling hid a violation. Give each constraint a weight at which Ipopt can see it.
            sizes = problem.constraint_sizes(solution.x, self.p)
            factors = 1 / np.clip(np.where(sizes > 0, sizes, 1.0), 1e-30, 1.0)
            rescaled = Scaling(1.0, np.ones(len(self.start)), factors)
            solution = self._continue(solution, rescaled, {"nlp_scaling_method": "gradient-based"})
        elif solution.status in NEARLY_CONVERGED and not solution.optimal and not asked_to_stop_early:
            solution = self._continue(solution, scaling, {"acceptable_iter": 0})
        return self._without_drift(solution) if solution.optimal else solution

    def _run(
        self, x: np.ndarray, scaling: Scaling | None, options: dict[str, Any], multipliers: Multipliers
    ) -> ArraySolution:
        solution = self.problem.solve(
            x,
            self.p,
            x_bounds=self.bounds,
            x_multipliers=multipliers[0],
            g_multipliers=multipliers[1],
            options=options,
            scaling=scaling,
            backend=self.request.backend,
        )
        if not solution.feasible or not self.problem.variables:
            return solution
        violations = solution.violations[self.problem.rows]
        sizes = self.problem.constraint_sizes(solution.x, self.p)
        # A residual below Ipopt's tolerance is still large for a constraint whose terms are all tiny.
        if ((violations > 0.01 * sizes) & (sizes > 0)).any():
            return replace(solution, optimal=False, feasible=False)
        # With nothing to optimise, a point that meets the equations to rounding is the answer.
        stalled = solution.status in (*NEARLY_CONVERGED, "Search_Direction_Becomes_Too_Small")
        if stalled and not self.problem.has_objective:
            exact = violations <= np.maximum(options.get("tol", 1e-8) * np.minimum(sizes, 1.0), 1e-12 * sizes)
            return replace(solution, optimal=bool(exact.all()))
        return solution

    def _continue(self, last: ArraySolution, scaling: Scaling | None, extra: dict[str, Any]) -> ArraySolution:
        options, spent = self.request.options | extra, time.perf_counter() - self.began
        options |= {name: max(options[name] - spent, 0.0) for name in TIME_LIMITS if name in options}
        solution = self._run(last.x, scaling, options | _STAY_CLOSE, (last.x_multipliers, last.g_multipliers))
        best = solution if solution.optimal or not last.feasible else last
        return replace(best, iterations=last.iterations + solution.iterations)

    def _without_drift(self, solution: ArraySolution) -> ArraySolution:
        """Put back variables that have no effect, such as those multiplied by a parameter that is zero."""
        problem, (lower, upper) = self.problem, self.bounds
        idle = problem.idle_variables(solution.x, self.p) & (lower <= self.start) & (self.start <= upper)
        if not idle.any():
            return solution
        idle &= problem.idle_variables(self.start, self.p)
        x = np.where(idle, self.start, solution.x)
        objective, g = problem.evaluate(x, self.p)
        if objective != solution.objective or (g != solution.g).any():
            return solution
        return replace(solution, x=x, x_multipliers=np.where(idle, 0.0, solution.x_multipliers))
