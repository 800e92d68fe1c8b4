"""The solver behind `pyomo.contrib.solver`'s factory."""

import datetime
import io
import time
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from pyomo.common.collections import ComponentMap
from pyomo.common.config import Bool, ConfigDict, ConfigValue, In
from pyomo.common.timing import HierarchicalTimer
from pyomo.contrib.solver.common.base import Availability, SolverBase
from pyomo.contrib.solver.common.config import SolverConfig
from pyomo.contrib.solver.common.results import Results, SolutionStatus
from pyomo.contrib.solver.common.solution_loader import NoSolutionSolutionLoader, SolutionLoader
from pyomo.core.staleflag import StaleFlagManager

from bhmopt.compile.errors import NoPointError, NotOptimalError, UnsupportedModelError
from bhmopt.compile.threads import SOLVER_LOCK, paused_gc
from bhmopt.compile.translation.components import crossed_variables
from bhmopt.compile.translation.structure import Structure, active_parts
from bhmopt.solver.ipopt.options import BACKENDS, clean_options, has_linear_solver, logger, with_option_file
from bhmopt.solver.ipopt.outcome import Outcome, crossed_bounds, judge, with_linear_proof
from bhmopt.solver.ipopt.problem import CompiledProblem
from bhmopt.solver.ipopt.solution import NEARLY_CONVERGED
from bhmopt.solver.ipopt.strategy import Request, solve_model
from bhmopt.solver.plugin.suffixes import Loader, read_multipliers, read_scaling, reverses_objective


class IpoptConfig(SolverConfig):
    """Pyomo's usual settings, with those of its own Ipopt interface and the choice of backend."""

    def __init__(self, *args: Any, **settings: Any) -> None:
        super().__init__(*args, **settings)
        self.declare("backend", ConfigValue("bundled", In(list(BACKENDS)), "Which Ipopt to run."))
        self.declare("hsllib", ConfigValue(None, str, "The path of an HSL library."))
        self.declare("executable", ConfigValue(None, None, "Accepted and not used."))
        writer = self.declare("writer_config", ConfigDict(implicit=True))
        writer.declare("scale_model", ConfigValue(True, Bool, "Apply the scaling_factor suffixes."))
        writer.declare("linear_presolve", ConfigValue(False, Bool, "Try to prove infeasibility by an LP."))


class Ipopt(SolverBase):
    """Ipopt in process: `SolverFactory("bhmopt_ipopt")`.

    Keep the solver object to solve a model again: Params, fixed values and bounds change without a
    rebuild. Besides Pyomo's usual settings it takes `backend` ("bundled" or "cyipopt") and `hsllib`.
    The results' `extra_info` holds `ipopt_status`, `iteration_count`, `linear_solver`,
    `constraint_violation`, `violated_constraints`, `attempts` and `solver_message`.
    """

    CONFIG = IpoptConfig()
    #: The default of Ipopt's option of this name.
    honor_original_bounds = "no"

    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings)
        self._problems: WeakKeyDictionary[Any, CompiledProblem] = WeakKeyDictionary()
        #: The magnitude of Vars whose bounds do not tell it. Those that are tiny are scaled.
        self.typical_sizes = ComponentMap()

    def __getstate__(self) -> dict[str, Any]:
        # Pyomo's settings change class when first read, which pickle refuses if that happens under it.
        self.config.value()
        return {name: value for name, value in vars(self).items() if name != "_problems"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state, _problems=WeakKeyDictionary())

    def available(self) -> Availability:
        is_found = BACKENDS[self.config.backend].available()
        return Availability.FullLicense if is_found else Availability.NotFound

    def version(self) -> tuple[int, ...]:
        return BACKENDS[self.config.backend].version()

    def has_linear_solver(self, linear_solver: str) -> bool:
        """Whether Ipopt can load this linear solver."""
        library = clean_options(self._lasting_options()).get("hsllib") or self.config.hsllib
        libraries = (("hsllib", library),) if library else ()
        return has_linear_solver(self.config.backend, linear_solver, libraries)

    def solve(self, model: Any, **settings: Any) -> Results:
        """Solve `model`. `settings` override `config` for this call only."""
        began, results = time.perf_counter(), Results()
        results.timing_info.start_timestamp = datetime.datetime.now(datetime.UTC)
        with SOLVER_LOCK:
            config = self.config(value=settings, preserve_implicit=True)
            options = config.solver_options.value()
            outcome, results.solution_loader, results.solver_log = self._run(model, config, options)
        solution = outcome.solution
        if config.raise_exception_on_nonoptimal_result and not solution.optimal:
            raise NotOptimalError(
                f"{outcome.message} Pass raise_exception_on_nonoptimal_result=False to get the results."
            )
        if config.load_solutions:
            if outcome.status is SolutionStatus.noSolution:
                raise NoPointError(f"{outcome.message} There is no point to load.")
            results.solution_loader.load_solution()
        if solution.status in NEARLY_CONVERGED and not solution.optimal:
            logger.warning(outcome.message)
        results.termination_condition, results.solution_status = outcome.termination, outcome.status
        if outcome.problem.objective is not None and solution.feasible:
            results.incumbent_objective = solution.objective
        results.solver_name, results.solver_version = self.name, BACKENDS[config.backend].version()
        results.solver_config = config
        for name, value in details(outcome).items():
            results.extra_info.add(name, ConfigValue(value))
        results.timing_info.timer = config.timer or HierarchicalTimer()
        results.timing_info.wall_time = time.perf_counter() - began
        return results

    def _run(
        self, model: Any, config: IpoptConfig, given: dict[str, Any]
    ) -> tuple[Outcome, SolutionLoader, str]:
        declared: list[Any] = []
        objectives, constraints, suffixes = active_parts(model, declared)
        if not objectives and not constraints:
            raise UnsupportedModelError(f"'{model.name}' has no active objective or constraint to solve for.")
        options = with_option_file(clean_options({"hsllib": config.hsllib} | given))
        level = options.get("print_level", 5)
        options["print_level"] = level if config.tee else 0
        if "output_file" in options:
            options.setdefault("file_print_level", level)
        if config.time_limit is not None:
            options["max_wall_time"] = config.time_limit
        scaled = self._scales_by_default(config)
        if options.get("nlp_scaling_method") == "user-scaling":
            scaled, options["nlp_scaling_method"] = True, "none"
        scalings = suffixes if scaled else []

        # A negative factor turns the objective over. Here it turns the sense, which every check then sees.
        sense = int(objectives[0].sense) if objectives else 1
        if objectives and reverses_objective(model, scalings, objectives[0]):
            sense = -sense
        if isinstance(factor := options.get("obj_scaling_factor"), float) and factor < 0:
            sense, options["obj_scaling_factor"] = -sense, -factor
        with paused_gc():
            problem = self._compiled(model, objectives, constraints, sense)
        warm = options.get("warm_start_init_point") == "yes"
        request = Request(
            options,
            config.backend,
            partial(read_scaling, model, scalings),
            partial(read_multipliers, suffixes) if warm else lambda _: (None, None),
            self.typical_sizes,
        )
        StaleFlagManager.mark_all_as_stale()
        log = io.StringIO()
        if crossed := crossed_variables(problem.unused(declared)):
            outcome = crossed_bounds(problem, crossed)
        else:
            with BACKENDS[config.backend].log_to(log, *config.tee) if config.tee else nullcontext():
                outcome = judge(*solve_model(problem, request), request.log)
        if options.get("honor_original_bounds", self.honor_original_bounds) == "yes":
            # Only after the checks, since a derivative may be infinite on the bound itself.
            x = np.clip(outcome.solution.x, *outcome.problem.variable_bounds())
            outcome = replace(outcome, solution=replace(outcome.solution, x=x))
        if config.writer_config.linear_presolve:
            outcome = with_linear_proof(outcome)
        if outcome.status is SolutionStatus.noSolution:
            return outcome, NoSolutionSolutionLoader(model, outcome.message), log.getvalue()
        return outcome, Loader(suffixes, outcome.problem, outcome.solution), log.getvalue()

    def _compiled(
        self, model: Any, objectives: list[Any], constraints: list[Any], sense: int
    ) -> CompiledProblem:
        problem = self._problems.get(model)
        if problem is None or not problem.structure.describes(objectives, constraints):
            problem = CompiledProblem(Structure(objectives, constraints).with_sense(sense), relax=True)
        elif not problem.fixes_the_same_variables() or problem.sense != sense:
            problem = CompiledProblem(problem.structure.with_sense(sense), relax=True)
        self._problems[model] = problem
        return problem

    def _lasting_options(self) -> dict[str, Any]:
        return dict(self.config.solver_options.value())

    def _scales_by_default(self, config: IpoptConfig) -> bool:
        return config.writer_config.scale_model


def details(outcome: Outcome) -> dict[str, Any]:
    """What both kinds of results report beyond Pyomo's own fields."""
    return {
        "ipopt_status": outcome.solution.status,
        "iteration_count": sum(attempt.iterations for attempt in outcome.attempts),
        "attempts": outcome.attempts,
        "linear_solver": outcome.solution.linear_solver,
        "constraint_violation": outcome.solution.violation,
        "violated_constraints": outcome.violated,
        "solver_message": outcome.message,
    }
