"""The end of a solve, as arrays, and the tests of whether its constraints hold."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

SUCCESS = "Solve_Succeeded"
# Statuses of our own, for problems that never reach Ipopt.
CONTRADICTION = "Bounds_Or_Constants_Contradict"
NO_VARIABLES = "No_Free_Variables"
# And for a search over integer variables.
NODE_LIMIT, NODE_FAILED = "Integer_Search_Limit_Reached", "Integer_Search_Failed"

# How far fixed values may miss a bound, relative to it: they often come from an earlier solve.
_FIXED_TOLERANCE = 1e-6


class Run(NamedTuple):
    """What Ipopt returned."""

    status: str
    iterations: int
    x: np.ndarray
    x_multipliers: np.ndarray
    g_multipliers: np.ndarray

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
    violation: float  # the largest, in the constraint's own units
    iterations: int
    linear_solver: str
    violations: np.ndarray  # of every active constraint, in the order of `problem.structure.constraints`


def excess(values: np.ndarray, lower: np.ndarray, upper: np.ndarray) -> np.ndarray:
    """How far each value lies outside its bounds: 0 inside, and infinite if it is not a finite number."""
    finite = np.isfinite(values)
    values = np.where(finite, values, 0.0)
    return np.where(finite, np.maximum(np.maximum(lower - values, values - upper), 0.0), np.inf)


def fixed_values_miss(values: np.ndarray, lower: np.ndarray, upper: np.ndarray) -> np.ndarray:
    """Which of some values, that no solve can move, lie outside their bounds."""
    return excess(values, lower, upper) > _FIXED_TOLERANCE * np.fmin(np.fmax(np.abs(values), 1.0), 1e300)
