"""The end of a solve, as arrays, and the tests of whether its constraints hold."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

SUCCESS = "Solve_Succeeded"
NEARLY_CONVERGED = ("Solved_To_Acceptable_Level", "Feasible_Point_Found")
INFEASIBLE = "Infeasible_Problem_Detected"
DIVERGED = "Diverging_Iterates"
# Statuses of our own, for what Ipopt never sees.
CONTRADICTION = "Bounds_Or_Constants_Contradict"
NO_VARIABLES = "No_Free_Variables"
ROUNDED = "External_Function_Is_Rounded"
# And for a search over integer variables.
NODE_LIMIT = "Integer_Search_Limit_Reached"
NODE_FAILED = "Integer_Search_Failed"
NO_DESIGN = "Integer_Problem_Infeasible"
NONE_FOUND = "Integer_Search_Found_Nothing"

#: The relative error at which a point is rejected.
VISIBLY_OFF = 1e-2
# How far fixed values may miss a bound, relative to it: they often come from an earlier solve.
_FIXED_TOLERANCE = 1e-6


class Run(NamedTuple):
    """What Ipopt returned."""

    status: str
    iterations: int
    x: np.ndarray
    x_multipliers: np.ndarray
    g_multipliers: np.ndarray
    note: str = ""  # for the user

    @property
    def optimal(self) -> bool:
        return self.status == SUCCESS


@dataclass(frozen=True)
class ArraySolution:
    """Where a solve of a `CompiledProblem` ended.

    The multipliers belong to the Lagrangian sense · objective + λgᵀg + λxᵀx, so each is positive at
    an upper bound and negative at a lower one. Pyomo's dual is −sense · λg.
    """

    optimal: bool  # Ipopt converged, and the unscaled constraints hold
    feasible: bool  # the unscaled constraints hold
    status: str  # Ipopt's own word, such as "Solve_Succeeded"
    objective: float  # with the sign of the Pyomo objective
    x: np.ndarray
    g: np.ndarray
    x_multipliers: np.ndarray
    g_multipliers: np.ndarray
    iterations: int
    linear_solver: str
    violations: np.ndarray  # of every active constraint, in the order of `problem.structure.constraints`
    violation: float  # the largest, in the constraint's own units
    note: str = field(default="", kw_only=True)  # what else the user should know of it


def excess(values: np.ndarray, lower: np.ndarray, upper: np.ndarray) -> np.ndarray:
    """How far each value lies outside its bounds: 0 inside, and infinite if it is not a finite number."""
    finite = np.isfinite(values)
    values = np.where(finite, values, 0.0)
    return np.where(finite, np.maximum(np.maximum(lower - values, values - upper), 0.0), np.inf)


def fixed_values_miss(values: np.ndarray, lower: np.ndarray, upper: np.ndarray) -> np.ndarray:
    """Which of some values, that no solve can move, lie outside their bounds."""
    return excess(values, lower, upper) > _FIXED_TOLERANCE * np.fmin(np.fmax(np.abs(values), 1.0), 1e300)
