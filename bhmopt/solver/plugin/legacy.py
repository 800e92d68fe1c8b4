"""The solver behind `pyomo.environ.SolverFactory`, which behaves as the `ipopt` executable does there."""

import shlex
import time
from contextlib import ExitStack
from typing import Any

from pyomo.common.collections import Bunch
from pyomo.contrib.solver.common import results as v2
from pyomo.contrib.solver.common.base import LegacySolverWrapper
from pyomo.core import SymbolMap
from pyomo.core.base.label import NumericLabeler
from pyomo.opt import Solution, SolutionStatus, SolverResults, SolverStatus, TerminationCondition

from bhmopt.compile.errors import NotOptimalError
from bhmopt.compile.pyomo_internals import set_capabilities, set_symbol_map
from bhmopt.compile.threads import SOLVER_LOCK
from bhmopt.solver.ipopt.options import clean_options, logger
from bhmopt.solver.ipopt.outcome import Outcome
from bhmopt.solver.plugin.interface import Ipopt, details
from bhmopt.solver.plugin.suffixes import Loader

# These concern the files that an executable needs.
_WITHOUT_EFFECT = {"solver_io", "validate", "keepfiles", "solnfile", "suffixes", "report_timing"}
_WITHOUT_EFFECT |= {"file_determinism", "skip_trivial_constraints"}
_WITHOUT_EFFECT |= {"export_nonlinear_variables", "export_defined_variables"}
_CAPABILITIES = Bunch(linear=True, quadratic_objective=True, quadratic_constraint=True)
_VARIABLE_SUFFIXES = {"rc": "Rc", "ipopt_zL_out": "ipopt_zL_out", "ipopt_zU_out": "ipopt_zU_out"}


class LegacyIpopt(LegacySolverWrapper, Ipopt):
    """`solve` returns a status where it finds no optimum. `results.solver` holds the details."""

    def __init__(self, **settings: Any) -> None:
        # Pyomo's stand-in for this claims to have every attribute, so it cannot be copied.
        set_capabilities(self, _CAPABILITIES)
        super().__init__(**_effective(settings))

    def has_capability(self, capability: str) -> bool:
        return bool(_CAPABILITIES[capability])

    def warm_start_capable(self) -> bool:
        return True

    def set_options(self, options: Any) -> None:
        """Keep options for later solves, from a mapping or from text such as "tol=1e-6 max_iter=50"."""
        for name, value in (_split(options) if isinstance(options, str) else options).items():
            self.options[name] = value

    def solve(
        self,
        model: Any,
        tee: Any = False,
        load_solutions: bool = True,
        logfile: str | None = None,
        *,
        timelimit: float | None = None,
        options: Any = None,
        options_string: str = "",
        warmstart: bool = False,
        raise_exception_on_nonoptimal_result: bool = False,
        **settings: Any,
    ) -> SolverResults:
        """Solve `model`. The arguments hold for this call only."""
        began = time.perf_counter()
        given = {"warm_start_init_point": "yes"} if warmstart else {}
        for source in (_split(options_string), options, settings.pop("solver_options", None)):
            given.update((source or {}).items())
        with SOLVER_LOCK, ExitStack() as files:
            config, settings = self.config, _effective(settings)
            # A copy takes as long as several iterations of a small solve.
            if settings or tee or timelimit is not None or logfile is not None:
                config = config(value=settings, preserve_implicit=True)
            if timelimit is not None:
                config.time_limit = timelimit
            if tee:
                config.tee = tee
            if logfile is not None:
                config.tee = [*config.tee, files.enter_context(open(logfile, "w"))]
            given = clean_options(self._lasting_options()) | clean_options(given)
            outcome, loader, _ = self._run(model, config, given)
        if raise_exception_on_nonoptimal_result and not outcome.solution.optimal:
            raise NotOptimalError(outcome.message)

        results = self._results(outcome)
        if load_solutions and not outcome.solution.optimal:
            logger.warning(outcome.message)
        if isinstance(loader, Loader):
            if load_solutions:
                self._load(model, outcome, loader)
            else:
                solution, symbols = as_solution(outcome, loader)
                results.solution.insert(solution)
                set_symbol_map(results, symbols)
        results.solver.time = results.solver.wallclock_time = time.perf_counter() - began
        return results

    def _load(self, model: Any, outcome: Outcome, loader: Loader) -> None:
        loader.load_solution()

    def _results(self, outcome: Outcome) -> SolverResults:
        results, problem = SolverResults(), outcome.problem
        solver, summary = (results.solver.add(), results.problem.add())
        solver.name, solver.message = self.name, outcome.message
        solver.termination_message = outcome.message
        solver.termination_condition = v2.legacy_termination_condition_map[outcome.termination]
        solver.status = SolverStatus.ok if outcome.solution.optimal else SolverStatus.warning
        if solver.termination_condition == TerminationCondition.error:
            solver.status = SolverStatus.error
        elif solver.termination_condition == TerminationCondition.optimal and not outcome.solution.optimal:
            solver.termination_condition = TerminationCondition.feasible
        for name, value in details(outcome).items():
            if name not in ("solver_message", "attempts"):
                setattr(solver, name, value)
        vars(solver)["attempts"] = outcome.attempts  # kept out of the YAML and JSON that results are saved as
        summary.number_of_variables = len(problem.variables)
        summary.number_of_constraints = len(problem.constraints)
        summary.number_of_objectives = int(problem.objective is not None)
        if problem.objective is not None:
            summary.sense = problem.objective.sense
            if outcome.solution.feasible:
                bound = "upper_bound" if problem.sense > 0 else "lower_bound"
                setattr(summary, bound, outcome.solution.objective)
        set_symbol_map(results, None)
        return results


def _split(options: str) -> dict[str, str]:
    return dict(item.partition("=")[::2] for item in shlex.split(options))


def _effective(settings: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in settings.items() if key not in _WITHOUT_EFFECT and value is not None}


def as_solution(outcome: Outcome, loader: Loader) -> tuple[Solution, SymbolMap]:
    """The point as `model.solutions` takes it, and what the names in it stand for."""
    solution, symbols = Solution(), SymbolMap(NumericLabeler("x"))
    solution.status = SolutionStatus(outcome.status.name)
    for variable, value in loader.get_vars().items():
        solution.variable[symbols.getSymbol(variable)] = {"Value": value}
    for name, key in _VARIABLE_SUFFIXES.items():
        for variable, value in loader.suffix_values(name).items():
            solution.variable[symbols.getSymbol(variable)][key] = value
    for constraint, dual in loader.get_duals().items():
        solution.constraint[symbols.getSymbol(constraint)] = {"Dual": dual}
    if (objective := outcome.problem.objective) is not None:
        solution.objective[symbols.getSymbol(objective)] = {"Value": outcome.solution.objective}
    return solution, symbols
