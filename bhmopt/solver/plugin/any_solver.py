"""One way to call whichever Pyomo solver a user brings."""

from dataclasses import dataclass
from typing import Any

import pyomo.environ as pyo
from pyomo.common.errors import ApplicationError, PyomoException
from pyomo.contrib.solver.common.base import LegacySolverWrapper, SolverBase
from pyomo.contrib.solver.common.results import SolutionStatus

from bhmopt.compile.errors import BhmoptError, SolveError
from bhmopt.compile.threads import muted

# Where Pyomo and this solver log a solver that is missing, or a solve that fails.
_LOGGERS = ("pyomo.core", "pyomo.opt", "pyomo.solvers", "bhmopt.solver")


@dataclass(frozen=True)
class SolverStatus:
    optimal: bool
    #: Why the solver stopped, in its own words.
    status: str
    iterations: int = 0


@muted(*_LOGGERS)
def available_solver(solver: Any) -> Any:
    """`solver` itself, or the Pyomo solver of that name."""
    found = pyo.SolverFactory(solver) if isinstance(solver, str) else solver
    if not hasattr(found, "available"):
        raise SolveError(f"solver must be a Pyomo solver or its name, not {type(solver).__name__}.")
    if not (found.available() if _is_modern(found) else found.available(exception_flag=False)):
        name = solver if isinstance(solver, str) else getattr(solver, "name", solver)
        raise SolveError(f"The solver {name!r} is not available. Leave solver out to use bhmopt_ipopt.")
    return found


@muted(*_LOGGERS)  # A warning may be of only one failed start. The caller reports what matters.
def run_solver(solver: Any, model: Any) -> SolverStatus:
    """Solve, and load the point where the solver stopped, if it gives one, whether optimal or not."""
    if _is_modern(solver):
        results = solver.solve(model, load_solutions=False, raise_exception_on_nonoptimal_result=False)
        if results.solution_status != SolutionStatus.noSolution:
            results.solution_loader.load_solution()
        optimal = results.solution_status == SolutionStatus.optimal
        return SolverStatus(optimal, results.termination_condition.name, _iterations(results.extra_info))
    try:
        results = solver.solve(model)
    except BhmoptError:
        raise
    except (ApplicationError, PyomoException, ValueError) as error:
        return SolverStatus(False, str(error))
    status = str(results.solver.termination_condition)
    return SolverStatus(pyo.check_optimal_termination(results), status, _iterations(results.solver))


def _iterations(details: Any) -> int:
    return getattr(details, "iteration_count", None) or 0


def _is_modern(solver: Any) -> bool:
    return isinstance(solver, SolverBase) and not isinstance(solver, LegacySolverWrapper)
