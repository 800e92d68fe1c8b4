"""A Pyomo block compiled once, then solved from arrays as often as needed."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import casadi as ca
import numpy as np
from pyomo.common.numeric_types import native_numeric_types
from pyomo.core.staleflag import StaleFlagManager

from bhmopt.solver.bundled import BundledIpopt
from bhmopt.solver.calls import BufferedFunction
from bhmopt.solver.derivatives import NlpFunctions, nlp_functions
from bhmopt.solver.errors import UnsupportedModelError
from bhmopt.solver.expressions import compile_tape, leaf_values
from bhmopt.solver.graph import Graph
from bhmopt.solver.options import QUIET, clean_options
from bhmopt.solver.program import schedule
from bhmopt.solver.structure import Structure, active_parts
from bhmopt.solver.tape import Tape

Bounds = tuple[np.ndarray, np.ndarray]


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


class CompiledProblem:
    """The active objective and constraints of a block, as min f(x, p) with x and g(x, p) in bounds.

        problem = CompiledProblem(block)
        x, p = problem.start(), problem.parameter_values()
        p[problem.parameter_positions([block.set_point])] = 3.0
        last = problem.solve(x, p, options={"tol": 1e-6})
        again = problem.solve(last.x, p, x_multipliers=last.x_multipliers, g_multipliers=last.g_multipliers)
        problem.load(again.x)

    `solve` never touches Pyomo. After fixing or freeing a variable, or changing an expression or the
    set of active constraints, compile again. `expand=True` asks for scalar operations, which take
    longer to build and may be quicker to evaluate.

    Attributes
    ----------
    variables : list
        The free Vars that the objective or a constraint uses, in the order of x.
    parameters : list
        The mutable Params and fixed Vars in expressions and in bounds, in the order of p.
    constraints : list
        The constraints that hold a free variable, in the order of g. g is the constraint's body, or
        body − right side for an equality whose right side is not a plain number. The others are
        checked in every solve.
    objective, sense
        The Pyomo objective or None, and +1 to minimise or −1 to maximise.
    """

    def __init__(self, block: Any, *, expand: bool = False) -> None:
        structure = block if isinstance(block, Structure) else Structure(*active_parts(block)[:2])
        self.structure, self.objective, self.sense = structure, structure.objective, structure.sense
        self._expand = expand
        leaves = structure.tape.leaves
        self.variables = [leaf for leaf in leaves if not leaf.is_fixed()]
        varying = self._varying_bounds()
        bounds_tape = Tape(list(varying.values()))
        self.parameters = list({id(v): v for v in leaves + bounds_tape.leaves if v.is_fixed()}.values())
        self._position = {id(leaf): i for i, leaf in enumerate(self.variables + self.parameters)}
        sizes = len(self.variables), len(self.parameters)
        positions = [self._position[id(leaf)] for leaf in leaves]
        program = schedule(structure.tape, positions, sizes, (1, len(structure.constraints)))
        self._graph = Graph(program)
        self._values = BufferedFunction(ca.Function("values", self._graph.arguments, self._graph.outputs))
        self._rows = np.flatnonzero(program.depends_on_first_argument()[program.levels[-1].start :])
        self.constraints = [structure.constraints[i] for i in self._rows]
        self._varying_places = np.array(list(varying), dtype=int)
        self._varying = compile_tape(bounds_tape, self.parameters) if varying else None
        self._bounds = np.concatenate([structure.bounds.ravel(), *self.variable_bounds()])
        self._solvers: dict[Any, Any] = {}

    def _varying_bounds(self) -> dict[int, Any]:
        """The bounds that are expressions, by place in [g lower, g upper, x lower, x upper]."""
        varying = dict(self.structure.varying_bounds)
        offset, count = self.structure.bounds.size, len(self.variables)
        for i, variable in enumerate(self.variables):
            if not variable.is_continuous():
                raise UnsupportedModelError(
                    f"Variable '{variable.name}' is discrete, which Ipopt cannot honour. Fix it, apply "
                    "core.relax_integer_vars, or use a mixed-integer solver."
                )
            if variable._lb is not None and variable._lb.__class__ not in native_numeric_types:
                varying[offset + i] = variable.lower
            if variable._ub is not None and variable._ub.__class__ not in native_numeric_types:
                varying[offset + count + i] = variable.upper
        return varying

    @cached_property
    def functions(self) -> NlpFunctions:
        """The CasADi functions and derivatives. For use inside `bhmopt.solver` only."""
        return nlp_functions(self._graph, self._rows, self.sense, expand=self._expand)

    def variable_positions(self, variables: Any) -> np.ndarray:
        """The place in x of each of `variables`, or −1 for one that is fixed or unused."""
        places = np.array([self._position.get(id(variable), -1) for variable in variables], dtype=int)
        return np.where(places < len(self.variables), places, -1)

    def parameter_positions(self, parameters: Any) -> np.ndarray:
        """The place in p of each of `parameters`, or −1 for one that is unused."""
        places = np.array([self._position.get(id(parameter), -1) for parameter in parameters], dtype=int)
        return np.maximum(places - len(self.variables), -1)

    def start(self) -> np.ndarray:
        """The variables' present values, with 0 for those that have none."""
        return np.array([variable.value or 0.0 for variable in self.variables], dtype=float)

    def parameter_values(self) -> np.ndarray:
        """The parameters' present values."""
        return leaf_values(self.parameters)

    def variable_bounds(self) -> Bounds:
        """The variables' present (lower, upper) bounds, read from Pyomo."""
        lower, upper = np.array([v.bounds for v in self.variables], dtype=float).reshape(-1, 2).T
        return np.where(np.isnan(lower), -np.inf, lower), np.where(np.isnan(upper), np.inf, upper)

    def bounds(self, p: np.ndarray) -> tuple[Bounds, Bounds]:
        """The (lower, upper) bounds of x and of g as compiled, with Params in them taken from `p`."""
        x_bounds, g_bounds = self._all_bounds(p)
        return (x_bounds[0], x_bounds[1]), (g_bounds[0, self._rows], g_bounds[1, self._rows])

    def _all_bounds(self, p: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        bounds, split = self._bounds.copy(), self.structure.bounds.size
        if self._varying is not None:
            bounds[self._varying_places] = self._varying(p)
        return bounds[split:].reshape(2, -1), bounds[:split].reshape(2, -1)

    def evaluate(self, x: np.ndarray, p: np.ndarray) -> tuple[float, np.ndarray]:
        """The objective, with its Pyomo sign, and g."""
        objective, g = self._values(x, p)
        return float(objective[0]), g[self._rows]

    def load(self, x: np.ndarray) -> None:
        """Write `x` into the Pyomo variables."""
        StaleFlagManager.mark_all_as_stale()
        for variable, value in zip(self.variables, x.tolist(), strict=True):
            variable.set_value(value, skip_validation=True)
        StaleFlagManager.mark_all_as_stale(delayed=True)

    def solve(
        self,
        x: np.ndarray,
        p: np.ndarray,
        *,
        x_bounds: Bounds | None = None,
        g_bounds: Bounds | None = None,
        x_multipliers: np.ndarray | None = None,
        g_multipliers: np.ndarray | None = None,
        options: Mapping[str, Any] | None = None,
    ) -> ArraySolution:
        """Run Ipopt from `x`. A failure to converge is returned, not raised.

        Bounds default to `bounds(p)`. Multipliers turn on Ipopt's `warm_start_init_point`; add a small
        `mu_init` and `warm_start_*_push` options to make the most of them. Each distinct set of
        `options` is set up once and kept.
        """
        default_x_bounds, all_g_bounds = self._all_bounds(p)
        x_lower, x_upper = default_x_bounds if x_bounds is None else x_bounds
        if g_bounds is not None:
            all_g_bounds[:, self._rows] = g_bounds
        warm = x_multipliers is not None or g_multipliers is not None
        key = (warm, *(options or {}).items())
        if key not in self._solvers:
            settings = (
                QUIET | ({"warm_start_init_point": "yes"} if warm else {}) | clean_options(options or {})
            )
            self._solvers[key] = BundledIpopt(self.functions, settings)
        multipliers = (0.0 if given is None else given for given in (x_multipliers, g_multipliers))
        status, iterations, x, x_multipliers, g_multipliers = self._solvers[key](
            x, p, x_lower, x_upper, *all_g_bounds[:, self._rows], *multipliers
        )
        objective, g = self._values(x, p)
        violation = float(np.maximum(all_g_bounds[0] - g, g - all_g_bounds[1]).max(initial=0.0))
        feasible = violation <= 1.01e-4
        return ArraySolution(
            feasible and status == "Solve_Succeeded",
            feasible,
            status,
            float(objective[0]),
            x,
            g[self._rows],
            x_multipliers,
            g_multipliers,
            violation,
            iterations,
        )
