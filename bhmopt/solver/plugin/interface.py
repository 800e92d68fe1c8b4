"""The solver behind `pyomo.contrib.solver`'s factory."""

import datetime
import io
import time
from collections.abc import Sequence
from contextlib import nullcontext, suppress
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

from pyomo.common.collections import ComponentMap
from pyomo.common.config import Bool, ConfigDict, ConfigValue, In
from pyomo.common.timing import HierarchicalTimer
from pyomo.contrib.solver.common.base import Availability, SolverBase
from pyomo.contrib.solver.common.config import SolverConfig
from pyomo.contrib.solver.common.results import Results, SolutionStatus
from pyomo.contrib.solver.common.solution_loader import NoSolutionSolutionLoader, SolutionLoader
from pyomo.core.staleflag import StaleFlagManager

from bhmopt.solver.errors import NoPointError, NotOptimalError
from bhmopt.solver.ipopt.backends import BACKENDS, logger
from bhmopt.solver.ipopt.options import clean_options, has_linear_solver
from bhmopt.solver.ipopt.outcome import Outcome, judge, with_linear_proof
from bhmopt.solver.ipopt.problem import CompiledProblem
from bhmopt.solver.ipopt.strategy import NEARLY_CONVERGED, Request, solve_model
from bhmopt.solver.plugin.suffixes import Loader, read_multipliers, read_scaling
from bhmopt.solver.translation.structure import Structure, active_parts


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


class _Log(io.StringIO):
    """Keeps Ipopt's log, and passes it on as it comes."""

    def __init__(self, streams: Sequence[Any]) -> None:
        super().__init__()
        self._streams = streams

    def write(self, text: str) -> int:
        for stream in self._streams:
            stream.write(text)
        return super().write(text)

    def flush(self) -> None:
        for stream in self._streams:
            with suppress(ValueError):  # closed by its owner once the solve is over
                stream.flush()


class Ipopt(SolverBase):
    """Ipopt in process: `SolverFactory("bhmopt_ipopt")`.

    Keep the solver object to solve a model again: Params, fixed values and bounds change without a
    rebuild. Besides Pyomo's usual settings it takes `backend` ("bundled" or "cyipopt") and `hsllib`.
    The results' `extra_info` holds `ipopt_status`, `iteration_count`, `linear_solver`,
    `constraint_violation`, `violated_constraints`, `attempts` and `solver_message`.
    """

    CONFIG = IpoptConfig()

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
        return (
            Availability.FullLicense if BACKENDS[self.config.backend].available() else Availability.NotFound
        )

    def version(self) -> tuple[int, ...]:
        return BACKENDS[self.config.backend].version()

    def has_linear_solver(self, linear_solver: str) -> bool:
        """Whether Ipopt can load this linear solver."""
        library = self.config.solver_options.get("hsllib", None) or self.config.hsllib
        return has_linear_solver(
            self.config.backend, linear_solver, (("hsllib", library),) if library else ()
        )

    def solve(self, model: Any, **settings: Any) -> Results:
        """Solve `model`. `settings` override `config` for this call only."""
        began, results = time.perf_counter(), Results()
        results.timing_info.start_timestamp = datetime.datetime.now(datetime.UTC)
        config = self.config(value=settings, preserve_implicit=True)
        outcome, results.solution_loader, results.solver_log = self._run(model, config)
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

    def _run(self, model: Any, config: IpoptConfig) -> tuple[Outcome, SolutionLoader, str]:
        objectives, constraints, suffixes = active_parts(model)
        problem = self._problems.get(model)
        if problem is None or not problem.structure.describes(objectives, constraints):
            problem = CompiledProblem(Structure(objectives, constraints))
        elif not problem.fixes_the_same_variables():
            problem = CompiledProblem(problem.structure)
        self._problems[model] = problem

        options = clean_options({"hsllib": config.hsllib} | config.solver_options.value())
        options["print_level"] = options.get("print_level", 5) if config.tee else 0
        if config.time_limit is not None:
            options["max_wall_time"] = config.time_limit
        scaled = self._scales_by_default(config)
        if options.get("nlp_scaling_method") == "user-scaling":
            scaled, options["nlp_scaling_method"] = True, "none"
        warm = options.get("warm_start_init_point") == "yes"
        request = Request(
            options,
            config.backend,
            partial(read_scaling, model, suffixes if scaled else []),
            partial(read_multipliers, suffixes) if warm else lambda _: (None, None),
            self.typical_sizes,
        )
        StaleFlagManager.mark_all_as_stale()
        log = _Log(config.tee)
        with BACKENDS[config.backend].log_to(log) if config.tee else nullcontext():
            outcome = judge(*solve_model(problem, request), request.log)
        if config.writer_config.linear_presolve:
            outcome = with_linear_proof(outcome)
        if outcome.status is SolutionStatus.noSolution:
            return outcome, NoSolutionSolutionLoader(model, outcome.message), log.getvalue()
        return outcome, Loader(suffixes, outcome.problem, outcome.solution), log.getvalue()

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
