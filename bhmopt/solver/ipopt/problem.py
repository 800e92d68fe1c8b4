"""A Pyomo block compiled once, then solved from arrays as often as needed."""

from collections.abc import Iterable, Mapping
from functools import cached_property, partial
from itertools import compress, count
from typing import Any

import casadi as ca
import numpy as np
from pyomo.common.numeric_types import native_numeric_types
from pyomo.core.staleflag import StaleFlagManager

from bhmopt.compile.derivatives.calls import BufferedFunction
from bhmopt.compile.derivatives.expressions import CompiledExpressions
from bhmopt.compile.derivatives.nlp import NlpFunctions, nlp_functions
from bhmopt.compile.errors import UnsupportedModelError
from bhmopt.compile.pyomo_internals import given_lower, given_upper
from bhmopt.compile.threads import paused_gc
from bhmopt.compile.translation.components import integer_variables, leaf_values, variable_bounds
from bhmopt.compile.translation.graph import Graph
from bhmopt.compile.translation.program import schedule
from bhmopt.compile.translation.scalars import ScalarGraph, prefers_scalars
from bhmopt.compile.translation.structure import Structure, active_parts
from bhmopt.compile.translation.tape import Tape
from bhmopt.solver.ipopt.diagnostics import FirstDerivatives, OptimalityCheck
from bhmopt.solver.ipopt.integers import IntegerSearch
from bhmopt.solver.ipopt.options import BACKENDS, FILES, SEARCH_OPTIONS, clean_options, ipopt_options
from bhmopt.solver.ipopt.relaxations import Relaxations
from bhmopt.solver.ipopt.scaling import Scaling, scaled_functions
from bhmopt.solver.ipopt.solution import (
    CONTRADICTION,
    DIVERGED,
    NO_VARIABLES,
    SUCCESS,
    ArraySolution,
    Run,
    excess,
    fixed_values_miss,
)

Bounds = tuple[np.ndarray, np.ndarray]

_MOST_KEPT_SOLVERS = 8  # one for each attempt of a solve, and each holds a factorisation
_ROUNDING = 1e-9  # by which a computed bound may miss a whole number
_RELATIVE_TOLERANCE = 2e-8  # of the size of a constraint's terms: twice Ipopt's relaxation of bounds


class CompiledProblem:
    """The active objective and constraints of a block, as min f(x, p) with x and g(x, p) in bounds.

        problem = CompiledProblem(block)
        x, p = problem.start(), problem.parameter_values()
        last = problem.solve(x, p, options={"tol": 1e-6})
        again = problem.solve(last.x, p, x_multipliers=last.x_multipliers, g_multipliers=last.g_multipliers)
        problem.load(again.x)

    `solve` never touches Pyomo. After fixing or freeing a variable, or changing an expression or the
    set of active constraints, compile again. Integer variables are refused, unless `relax` leaves it to
    each `solve` to name them.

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
    rows : array
        The place of each of those among all active constraints, `structure.constraints`.
    objective, sense
        The Pyomo objective or None, and +1 to minimise or −1 to maximise.
    """

    def __init__(self, block: Any, *, relax: bool = False) -> None:
        structure = block if isinstance(block, Structure) else Structure(*active_parts(block)[:2])
        self.structure, self.objective, self.sense = structure, structure.objective, structure.sense
        leaves = structure.tape.leaves
        fixed = np.array([leaf.is_fixed() for leaf in leaves], dtype=bool)
        self.variables = list(compress(leaves, (~fixed).tolist()))
        for i in () if relax else np.flatnonzero(integer_variables(self.variables)).tolist():
            raise UnsupportedModelError(
                f"Variable '{self.variables[i].name}' is an integer. Fix or relax it."
            )
        varying = self._varying_bounds()
        bounded = 2 * structure.constraints + 2 * self.variables
        bounds_tape = Tape(list(varying.values()), [bounded[place] for place in varying])
        for leaf in bounds_tape.leaves:
            if not leaf.is_fixed():
                raise UnsupportedModelError(f"'{leaf.name}' bounds a ranged constraint, so it must be fixed.")
        self.parameters = list(
            {id(v): v for v in [*compress(leaves, fixed.tolist()), *bounds_tape.leaves]}.values()
        )
        self._position = dict(zip(map(id, self.variables + self.parameters), count()))
        sizes = len(self.variables), len(self.parameters)
        positions = list(map(self._position.__getitem__, map(id, leaves)))
        program = schedule(structure.tape, positions, sizes, (1, len(structure.constraints)))
        self._graph = ScalarGraph(program) if prefers_scalars(program) else Graph(program)
        self._values = BufferedFunction(ca.Function("values", self._graph.arguments, self._graph.outputs))
        varies = program.depends_on_first_argument()[program.levels[-2].start :]
        self.has_objective = bool(varies[0])
        self.has_calls = bool(program.calls())
        self.rows, self._constant_rows = np.flatnonzero(varies[1:]), np.flatnonzero(~varies[1:])
        self.constraints = [structure.constraints[i] for i in self.rows.tolist()]
        self._varying_places = np.array(list(varying), dtype=int)
        self._varying = CompiledExpressions(bounds_tape, self.parameters) if varying else None
        self.has_constant_bounds = not varying
        self._bounds = np.concatenate([structure.bounds.ravel(), *self.variable_bounds()])
        self._solvers: dict[Any, Any] = {}
        self._folded: tuple[bytes | None, CompiledProblem | None] = None, None

    def _varying_bounds(self) -> dict[int, Any]:
        """The bounds that are expressions, by place in [g lower, g upper, x lower, x upper]."""
        varying = dict(self.structure.varying_bounds)
        for side, (name, given) in enumerate((("lower", given_lower), ("upper", given_upper))):
            first = self.structure.bounds.size + side * len(self.variables)
            for i, bound in enumerate(map(given, self.variables)):
                if bound is not None and bound.__class__ not in native_numeric_types:
                    varying[first + i] = getattr(self.variables[i], name)
        return varying

    @cached_property
    def functions(self) -> NlpFunctions:
        """The CasADi functions and derivatives. For use inside `bhmopt.solver` only."""
        with paused_gc():
            return nlp_functions(self._graph, self.rows, self.sense)

    @cached_property
    def _without_hessian(self) -> NlpFunctions:
        with paused_gc():
            return nlp_functions(self._graph, self.rows, self.sense, curvature=False)

    @property
    def is_square(self) -> bool:
        """Whether there is nothing to optimise, and there are as many constraints as variables."""
        return not self.has_objective and len(self.rows) == len(self.variables)

    @cached_property
    def scaled_functions(self) -> NlpFunctions:
        """`functions` for the arguments that `Scaling.apply` gives."""
        return scaled_functions(self.functions)

    @cached_property
    def _diagnostics(self) -> OptimalityCheck:
        # A square problem may never need a Hessian.
        return OptimalityCheck(self._without_hessian if self.is_square else self.functions)

    def folded(self) -> "CompiledProblem | None":
        """With the parameters' present values put in, if a term then drops out. Kept while those stay."""
        if (values := self.parameter_values().tobytes()) != self._folded[0]:
            structure = self.structure.folded()
            self._folded = values, CompiledProblem(structure, relax=True) if structure else None
        return self._folded[1]

    def fixes_the_same_variables(self) -> bool:
        """Whether the variables that are fixed are still those that were when this was compiled."""
        return not any(v.fixed for v in self.variables) and all(leaf.is_fixed() for leaf in self.parameters)

    @cached_property
    def linear(self) -> np.ndarray:
        """Whether the objective, and then each entry of g, is linear in x."""
        program = self._graph.program
        return program.is_linear()[program.levels[-2].start + np.append(0, 1 + self.rows)]

    def unused(self, variables: Iterable[Any]) -> list[Any]:
        """Those of `variables` that are in neither x nor p."""
        return [variable for variable in variables if id(variable) not in self._position]

    def variable_positions(self, variables: Any) -> np.ndarray:
        """The place in x of each of `variables`, or −1 for one that is fixed or unused."""
        places = np.array([self._position.get(id(variable), -1) for variable in variables], dtype=int)
        return np.where(places < len(self.variables), places, -1)

    def start(self) -> np.ndarray:
        """The variables' present values, with 0 for those that have none."""
        return np.array([variable.value or 0.0 for variable in self.variables], dtype=float)

    def parameter_values(self) -> np.ndarray:
        """The parameters' present values."""
        return leaf_values(self.parameters)

    def variable_bounds(self) -> Bounds:
        """The variables' present (lower, upper) bounds, read from Pyomo."""
        return variable_bounds(self.variables)

    def bounds(self, p: np.ndarray) -> tuple[Bounds, Bounds]:
        """The (lower, upper) bounds of x and of g as compiled, with Params in them taken from `p`."""
        x_bounds, g_bounds = self._all_bounds(p)
        return (x_bounds[0], x_bounds[1]), (g_bounds[0, self.rows], g_bounds[1, self.rows])

    def _all_bounds(self, p: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        bounds, split = self._bounds.copy(), self.structure.bounds.size
        if self._varying is not None:
            bounds[self._varying_places] = self._varying(p)
        return bounds[split:].reshape(2, -1), bounds[:split].reshape(2, -1)

    def evaluate(self, x: np.ndarray, p: np.ndarray) -> tuple[float, np.ndarray]:
        """The objective, with its Pyomo sign, and g."""
        objective, g = self._values(x, p)
        return float(objective[0]), g[self.rows]

    def slopes(self, x: np.ndarray, p: np.ndarray) -> FirstDerivatives:
        """The first derivatives at a point, with the measures that are built on them."""
        return FirstDerivatives(self._diagnostics, x, p)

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
        x_multipliers: np.ndarray | None = None,
        g_multipliers: np.ndarray | None = None,
        options: Mapping[str, Any] | None = None,
        scaling: Scaling | None = None,
        backend: str = "bundled",
        integers: np.ndarray | None = None,
        curvature: bool = True,
    ) -> ArraySolution:
        """Run Ipopt from `x`. A failure to converge is returned, not raised.

        Bounds default to `bounds(p)`. Multipliers turn on Ipopt's `warm_start_init_point`; add a small
        `mu_init` and `warm_start_*_push` options to make the most of them. Each distinct set of
        `options` is set up once and kept. The entries of x that `integers` marks are made whole.
        Without `curvature`, Ipopt is given a Hessian of zeros.
        """
        own_x_bounds, all_g_bounds = self._all_bounds(p)
        if x_bounds is not None:
            own_x_bounds[0], own_x_bounds[1] = x_bounds
        integers = integers if integers is not None and integers.any() else None
        if integers is not None:
            lower, upper = own_x_bounds[:, integers]
            own_x_bounds[:, integers] = np.ceil(lower - _ROUNDING), np.floor(upper + _ROUNDING)
        (x_lower, x_upper), (g_lower, g_upper) = own_x_bounds, all_g_bounds[:, self.rows]
        if _crossed(*own_x_bounds) or _crossed(g_lower, g_upper) or self._constants_miss(x, p, all_g_bounds):
            return self.unsolved(x, p, CONTRADICTION)
        if not self.variables:
            return self.unsolved(x, p, NO_VARIABLES)

        warm = {} if x_multipliers is None and g_multipliers is None else {"warm_start_init_point": "yes"}
        options = {**warm, **(options or {})}
        arrays = (
            *(np.asarray(x, dtype=float), p, x_lower, x_upper, g_lower, g_upper),
            np.zeros(len(x_lower)) if x_multipliers is None else x_multipliers,
            np.zeros(len(g_lower)) if g_multipliers is None else g_multipliers,
        )
        set_up = partial(self._solver, backend, scaling is not None, curvature)

        def run_ipopt(solver: Any, *arrays: np.ndarray) -> Run:
            return solver(*arrays) if scaling is None else scaling.undo(solver(*scaling.apply(*arrays)))

        if integers is None:
            solver, settings = set_up(options)
            run = run_ipopt(solver, *arrays)
        else:
            settings = ipopt_options(options, backend)
            relaxations = Relaxations(
                lambda options, *arrays: run_ipopt(set_up(options)[0], *arrays),
                clean_options(options),
                arrays,
                OptimalityCheck(self.functions),
                linear=self.linear,
                integers=integers,
                unit=1 / (settings.get("obj_scaling_factor", 1.0) * (scaling.objective if scaling else 1.0)),
            )
            loud = settings["print_level"] > 0
            run = IntegerSearch(relaxations, gap=settings.get("mip_gap", 0.0), loud=loud).run()
        return self._checked(run, p, all_g_bounds, settings)

    def unsolved(self, x: np.ndarray, p: np.ndarray, status: str) -> ArraySolution:
        """The result of a solve that ends at `x` without running Ipopt."""
        run = Run(status, 0, np.array(x, dtype=float), np.zeros(len(x)), np.zeros(len(self.rows)))
        return self._checked(run, p, self._all_bounds(p)[1], {"linear_solver": "none"})

    def _constants_miss(self, x: np.ndarray, p: np.ndarray, bounds: np.ndarray) -> bool:
        rows = self._constant_rows
        return bool(len(rows) and fixed_values_miss(self._values(x, p)[1][rows], *bounds[:, rows]).any())

    def _solver(
        self, backend: str, scaled: bool, curvature: bool, options: dict[str, Any]
    ) -> tuple[Any, dict[str, Any]]:
        key = (backend, scaled, curvature, *options.items())
        if key in self._solvers:
            return self._solvers[key]
        settings = ipopt_options(options, backend, optimising=self.has_objective, equations=len(self.rows))
        for_ipopt = {name: value for name, value in settings.items() if name not in SEARCH_OPTIONS}
        if curvature:
            functions = self.scaled_functions if scaled else self.functions
        else:
            functions = scaled_functions(self._without_hessian) if scaled else self._without_hessian
        solver = BACKENDS[backend](functions, for_ipopt)
        # Ipopt opens its files when it is set up, so a solver that has any serves once.
        if not any(settings.get(name) for name in FILES):
            if len(self._solvers) == _MOST_KEPT_SOLVERS:
                del self._solvers[next(iter(self._solvers))]
            self._solvers[key] = solver, settings
        return solver, settings

    def _checked(
        self, run: Run, p: np.ndarray, bounds: np.ndarray, settings: dict[str, Any]
    ) -> ArraySolution:
        """Judge a point by the model's own functions, whatever Ipopt says of it."""
        (objective,), g = self._values(run.x, p)
        violations = excess(g, *bounds)
        # Ipopt may miss by its tolerance a bound that it has relaxed by as much.
        tolerance = 2 * settings.get("constr_viol_tol", 1e-4)
        own = violations[self.rows]
        feasible = own.max(initial=0.0) <= tolerance
        if not feasible and run.status == SUCCESS:
            feasible = (own <= tolerance + _RELATIVE_TOLERANCE * self.slopes(run.x, p).constraint_sizes).all()
        # Once the iterates have diverged, rounding hides any violation.
        meaningful = run.status not in (CONTRADICTION, DIVERGED)
        feasible = bool(feasible and meaningful and np.isfinite(objective + run.x.sum()))
        return ArraySolution(
            optimal=feasible and run.status in (SUCCESS, NO_VARIABLES),
            feasible=feasible,
            status=run.status,
            objective=float(objective),
            x=run.x,
            g=g[self.rows],
            x_multipliers=run.x_multipliers,
            g_multipliers=run.g_multipliers,
            iterations=run.iterations,
            linear_solver=settings["linear_solver"],
            violations=violations,
            violation=float(violations.max(initial=0.0)),
            note=run.note,
        )


def _crossed(lower: np.ndarray, upper: np.ndarray) -> bool:
    return not ((lower <= upper) & (lower < np.inf) & (upper > -np.inf)).all()
