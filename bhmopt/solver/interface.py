"""The solver as Pyomo sees it."""

from typing import Any

from pyomo.common.collections import ComponentMap
from pyomo.contrib.solver.common.base import Availability, LegacySolverWrapper, SolverBase
from pyomo.contrib.solver.common.factory import SolverFactory
from pyomo.contrib.solver.common.results import Results, SolutionStatus, TerminationCondition
from pyomo.contrib.solver.common.solution_loader import SolutionLoader
from pyomo.contrib.solver.common.util import NoOptimalSolutionError

from bhmopt.solver.problem import ArraySolution, CompiledProblem
from bhmopt.solver.structure import Structure, active_parts

_TERMINATION = {
    "Infeasible_Problem_Detected": TerminationCondition.locallyInfeasible,
    "Maximum_Iterations_Exceeded": TerminationCondition.iterationLimit,
    "Maximum_WallTime_Exceeded": TerminationCondition.maxTimeLimit,
    "Diverging_Iterates": TerminationCondition.unbounded,
}


class _Loader(SolutionLoader):
    def __init__(self, model: Any, problem: CompiledProblem, solution: ArraySolution) -> None:
        self._pyomo_model, self._problem, self._solution = model, problem, solution

    def get_number_of_solutions(self) -> int:
        return 1

    def get_vars(self, vars_to_load: Any = None) -> Any:
        return ComponentMap(zip(self._problem.variables, self._solution.x.tolist(), strict=True))

    def get_duals(self, cons_to_load: Any = None) -> Any:
        duals = -self._problem.sense * self._solution.g_multipliers
        return dict(zip(self._problem.constraints, duals.tolist(), strict=True))


class Ipopt(SolverBase):
    """Ipopt in process: `SolverFactory("bhmopt_ipopt")`.

    Keep the solver object to solve a model again: values and bounds change without a rebuild.
    `extra_info` of the results holds `ipopt_status`, `iteration_count` and `constraint_violation`.
    """

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self._problem: CompiledProblem | None = None
        self._fixed: list[bool] = []

    def available(self) -> Availability:
        return Availability.FullLicense

    def version(self) -> tuple[int, ...]:
        return (3, 14)

    def solve(self, model: Any, **options: Any) -> Results:
        config = self.config(value=options, preserve_implicit=True)
        parts = active_parts(model)[:2]
        problem = self._problem
        structure = (
            problem.structure if problem and problem.structure.describes(*parts) else Structure(*parts)
        )
        fixed = [leaf.is_fixed() for leaf in structure.tape.leaves]
        if problem is None or structure is not problem.structure or fixed != self._fixed:
            problem = self._problem = CompiledProblem(structure)
            self._fixed = fixed
        settings = ({"print_level": 5} if config.tee else {}) | config.solver_options.value()
        if config.time_limit is not None:
            settings["max_wall_time"] = config.time_limit
        solution = problem.solve(
            problem.start(), problem.parameter_values(), x_bounds=problem.variable_bounds(), options=settings
        )
        results = Results()
        results.solution_loader = _Loader(model, problem, solution)
        results.termination_condition = _TERMINATION.get(solution.status, TerminationCondition.error)
        results.solution_status = SolutionStatus.feasible if solution.feasible else SolutionStatus.infeasible
        if solution.optimal:
            results.termination_condition = TerminationCondition.convergenceCriteriaSatisfied
            results.solution_status = SolutionStatus.optimal
        elif config.raise_exception_on_nonoptimal_result:
            raise NoOptimalSolutionError()
        results.incumbent_objective = solution.objective if solution.feasible else None
        results.extra_info.ipopt_status = solution.status
        results.extra_info.iteration_count = solution.iterations
        results.extra_info.constraint_violation = solution.violation
        if config.load_solutions:
            results.solution_loader.load_solution()
        return results


class LegacyIpopt(LegacySolverWrapper, Ipopt):
    """The same solver behind `pyomo.environ.SolverFactory`."""


SolverFactory.register("bhmopt_ipopt", doc="Ipopt in process, with no executable")(Ipopt, LegacyIpopt)
