"""Say how a solve ended: in Pyomo's terms, and in words that name the components at fault."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from pyomo.contrib.solver.common.results import SolutionStatus, TerminationCondition

from bhmopt.solver.attempts import AttemptLog
from bhmopt.solver.ipopt.linear import linear_equations_contradict
from bhmopt.solver.ipopt.problem import CompiledProblem
from bhmopt.solver.ipopt.solution import (
    CONTRADICTION,
    NEARLY_CONVERGED,
    NO_DESIGN,
    NO_VARIABLES,
    NODE_FAILED,
    NODE_LIMIT,
    NONE_FOUND,
    ROUNDED,
    ArraySolution,
)
from bhmopt.solver.ipopt.strategy import misfixed_variables

_TERMINATIONS = {
    CONTRADICTION: TerminationCondition.provenInfeasible,
    "Infeasible_Problem_Detected": TerminationCondition.locallyInfeasible,
    "Search_Direction_Becomes_Too_Small": TerminationCondition.minStepLength,
    "Diverging_Iterates": TerminationCondition.unbounded,
    "Maximum_Iterations_Exceeded": TerminationCondition.iterationLimit,
    "Maximum_CpuTime_Exceeded": TerminationCondition.maxTimeLimit,
    "Maximum_WallTime_Exceeded": TerminationCondition.maxTimeLimit,
    NODE_LIMIT: TerminationCondition.iterationLimit,
    NO_DESIGN: TerminationCondition.locallyInfeasible,
    NONE_FOUND: TerminationCondition.unknown,
    "User_Requested_Stop": TerminationCondition.interrupted,
}
_EXPLANATIONS = {
    CONTRADICTION: "The model cannot be met with its fixed values and bounds.",
    NODE_FAILED: "Ipopt failed for some values of the integers. Bound them to where the model is finite.",
    NO_DESIGN: "No design was found that meets the constraints.",
    NONE_FOUND: "No design was found. The model is not convex, so one may exist: try another start.",
    NO_VARIABLES: "No variable is free.",
    "Solve_Succeeded": "Ipopt converged only in scaled units, not in those of the model. Check the scaling, "
    "and whether the objective can improve without end.",
    ROUNDED: "An external function has too few digits for its slopes to be taken by differences, and Ipopt "
    "stopped on one of its steps. Make it return more digits, or give it a gradient.",
    "Solved_To_Acceptable_Level": "Ipopt met only its looser tolerances, so the point may not be optimal.",
    "Feasible_Point_Found": "Ipopt met only its looser tolerances, so the point may not be the solution.",
    "Invalid_Number_Detected": "A value or a derivative is NaN or infinite. Change the start or the bounds.",
    "Not_Enough_Degrees_Of_Freedom": "There are more equations than free variables.",
}
# How the statuses begin that leave no point to load.
_NO_POINT = (CONTRADICTION, "Not_Enough", "Invalid", "Insufficient_Memory", "Unrecoverable", "Internal_Error")
_MOST_NAMED = 5  # keeps a message readable


@dataclass(frozen=True)
class Outcome:
    """A solution, with what Pyomo's two kinds of results say about it."""

    problem: CompiledProblem
    solution: ArraySolution
    termination: TerminationCondition
    status: SolutionStatus
    message: str
    violated: list[tuple[str, float]]  # the most violated constraints, worst first
    attempts: AttemptLog


def judge(problem: CompiledProblem, solution: ArraySolution, attempts: AttemptLog) -> Outcome:
    """Classify a solution. Only one that is `optimal` gets Pyomo's status of that name."""
    converged = TerminationCondition.convergenceCriteriaSatisfied
    if solution.optimal:
        message = f"Optimal ({solution.status}). {solution.note}".strip()
        return Outcome(problem, solution, converged, SolutionStatus.optimal, message, [], attempts)
    termination = _TERMINATIONS.get(solution.status, TerminationCondition.error)
    status = SolutionStatus.feasible if solution.feasible else SolutionStatus.infeasible
    if solution.status.startswith(_NO_POINT) or not np.isfinite(solution.x).all():
        status = SolutionStatus.noSolution
    elif solution.status in NEARLY_CONVERGED and solution.feasible:
        termination = converged
    violated = [] if solution.feasible else _most_violated(problem, solution)
    sentences = [
        f"The solve ended with {solution.status}.",
        _EXPLANATIONS.get(solution.status, ""),
        solution.note,
        *_faults(problem, solution),
        _listing("Most violated", [f"{name} (by {amount:.3g})" for name, amount in violated]),
        f"The largest unscaled violation is {solution.violation:.3g}." if solution.feasible else "",
    ]
    message = " ".join(filter(None, sentences))
    return Outcome(problem, solution, termination, status, message, violated, attempts)


def crossed_bounds(problem: CompiledProblem, variables: list[Any]) -> Outcome:
    """The outcome if the bounds cross of `variables`, which the problem does not use."""
    solution = problem.unsolved(problem.start(), problem.parameter_values(), CONTRADICTION)
    outcome = judge(problem, solution, AttemptLog())
    listing = _listing("Unused, with lower bound above upper bound", variables)
    return replace(outcome, message=f"{outcome.message} {listing}")


def with_linear_proof(outcome: Outcome) -> Outcome:
    """Upgrade "locally infeasible" to "proven infeasible" where the linear equations show it."""
    is_local = outcome.termination is TerminationCondition.locallyInfeasible
    if not (is_local and linear_equations_contradict(outcome.problem)):
        return outcome
    message = f"{outcome.message} The linear equations and the bounds contradict each other."
    return replace(outcome, termination=TerminationCondition.provenInfeasible, message=message)


def _most_violated(problem: CompiledProblem, solution: ArraySolution) -> list[tuple[str, float]]:
    violations = solution.violations.copy()
    if solution.status == CONTRADICTION:
        lower, upper = problem.bounds(problem.parameter_values())[1]
        violations[problem.rows] = np.maximum(lower - upper, 0.0)
    worst = np.argsort(-violations, kind="stable")[:_MOST_NAMED]
    worst = worst[violations[worst] > 1e-6 * min(violations.max(initial=0.0), 1.0)]
    return [(problem.structure.constraints[i].name, float(violations[i])) for i in worst]


def _faults(problem: CompiledProblem, solution: ArraySolution) -> list[str]:
    faults: dict[str, list[Any]] = {}
    if solution.status == CONTRADICTION:
        crossed = np.flatnonzero(np.greater(*problem.variable_bounds()))
        faults["Fixed outside their bounds"] = misfixed_variables(problem)
        faults["Lower bound above upper bound"] = [problem.variables[i] for i in crossed]
    elif solution.status == "Invalid_Number_Detected":
        slopes = problem.slopes(solution.x, problem.parameter_values())
        objective = [] if np.isfinite(slopes.f + slopes.gradient.sum()) else [problem.objective]
        faults["Not finite"] = objective + [problem.constraints[i] for i in slopes.broken_rows()]
    return [_listing(title, components) for title, components in faults.items()]


def _listing(title: str, items: list[Any]) -> str:
    """The first few of some components, or of some text."""
    names = (item if isinstance(item, str) else item.name for item in items[:_MOST_NAMED])
    return f"{title}: {', '.join(names)}." if items else ""
