"""A second stage: built once by the user's rule, and solved alone at any outputs with the first fixed."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyomo.environ as pyo
from pyomo.common.collections import ComponentSet
from pyomo.network import Arc

from bhmopt.compile.translation.components import integer_variables
from bhmopt.compile.translation.structure import Structure, active_parts
from bhmopt.decisions.source import finite_range
from bhmopt.errors import ModelError, listing
from bhmopt.expressions.algebra import ancestors, is_number
from bhmopt.expressions.units import magnitude, pyomo_unit, units_of
from bhmopt.predictors.signature import Signature
from bhmopt.solver.attempts import AttemptLog, WarmThenCold
from bhmopt.solver.ipopt.options import warm_start
from bhmopt.solver.ipopt.problem import CompiledProblem
from bhmopt.solver.ipopt.scaling import scale_factors
from bhmopt.solver.ipopt.solution import ArraySolution

_ROLE = "The function given to recourse"
# A second stage is small. From a neighbour's solution it takes a few iterations, or will not converge.
_COLD = {"mu_strategy": "adaptive", "max_iter": 300, "bound_relax_factor": 0.0}
_STARTS = WarmThenCold(_COLD | {"max_iter": 25} | warm_start(1e-8), _COLD, {"max_iter": 300})


def rule_outputs(rule: Callable[..., Any], signature: Signature) -> tuple[str, ...]:
    """The outputs that the rule asks for, after its block."""
    arguments = list(inspect.signature(rule).parameters.values()) if callable(rule) else []
    names = [a.name for a in arguments[1:] if a.name in signature.outputs or a.default is a.empty]
    if names and arguments[-1].kind is inspect.Parameter.VAR_KEYWORD:
        names = [*names[:-1], *signature.outputs]
    if not names or arguments[0].name in signature.outputs or not set(names) <= set(signature.outputs):
        raise ModelError(
            f"{_ROLE} must take a block and then outputs by name, as in rule(block, {signature.outputs[0]}). "
            f"The outputs are {listing(signature.outputs)}."
        )
    return tuple(name for name in signature.outputs if name in names)


def build_stage(
    block: Any, rule: Callable[..., Any], values: dict[str, float], signature: Signature, sense: int
) -> Any:
    """Run the rule on `block`, and return the units of its result or 1.

    `block.output[name]` holds each output. `block.loss` is the result as a pure number to be minimised.
    """
    block.output = pyo.Block(list(values))
    for name, value in values.items():
        unit = signature.units.get(name)
        block.output[name].y = pyo.Var(initialize=value, units=unit and pyomo_unit(unit))
    outputs = {name: block.output[name].y for name in values}
    # Fixed while the rule runs, so that it can initialise its units.
    for variable in outputs.values():
        variable.fix()
    result = rule(block, **outputs)
    for variable in outputs.values():
        variable.unfix()
    if not (is_number(result) or (hasattr(result, "is_numeric_type") and result.is_numeric_type())):
        raise ModelError(f"{_ROLE} must return one expression for the cost, not {type(result).__name__}.")
    if block.component("loss") is not None:
        raise ModelError(f"{_ROLE} declares 'loss', a name that the scenario needs. Choose another.")
    if next(block.component_data_objects(Arc, active=True), None) is not None:
        pyo.TransformationFactory("network.expand_arcs").apply_to(block)
    block.loss = pyo.Expression(expr=sense * magnitude(result, role="the cost"))
    used = ComponentSet(_structure(block).tape.leaves)
    if not any(variable in used for variable in outputs.values()):
        raise ModelError(
            f"{_ROLE} uses {listing(outputs)} in no constraint, and not in its cost. Note that x.fix(y) and "
            "pyo.value(y) only copy a number: write the constraint x == y."
        )
    units = units_of(result)
    return 1 if units is None else units


def _structure(block: Any) -> Structure:
    objectives, constraints, _ = active_parts(block)
    if objectives:
        raise ModelError(f"{_ROLE} declares the objective '{objectives[0].name}'. Return the cost instead.")
    objective = pyo.Objective(expr=block.loss)
    objective.construct()
    return Structure([objective], constraints)


@dataclass(frozen=True)
class Responses:
    """The second stage at each of some points. Where it has no solution, the loss is NaN."""

    losses: np.ndarray
    #: The loss's derivatives in the outputs, (points, outputs), and in the first-stage variables.
    output_slopes: np.ndarray
    first_stage_slopes: np.ndarray
    #: (points, variables), in the order of `StageSolver.own`.
    values: np.ndarray


class StageSolver:
    """The equations of one scenario, compiled. Outputs and first-stage variables are held by their bounds."""

    def __init__(self, block: Any, outputs: Sequence[str]) -> None:
        self.block = block
        self.problem = problem = CompiledProblem(_structure(block), relax=True)
        outputs = [block.output[name].y for name in outputs]
        self.first_stage = [v for v in problem.variables if not any(b is block for b in ancestors(v))]
        held = ComponentSet([*outputs, *self.first_stage])
        self.own = [v for v in problem.variables if v not in held]
        groups = outputs, self.first_stage, self.own
        self._outputs, self._first, self._own = map(problem.variable_positions, groups)
        # Integers of the first stage are held, so only its own are searched.
        self._integers = np.zeros(len(problem.variables), dtype=bool)
        self._integers[self._own] = integer_variables(self.own)

    def is_current(self) -> bool:
        structure = self.problem.structure
        same = structure.describes([structure.objective], active_parts(self.block)[1])
        return same and self.problem.fixes_the_same_variables()

    def first_stage_values(self) -> np.ndarray:
        """A variable with no value counts as the middle of its range."""
        return np.array([np.mean(finite_range(v)) if v.value is None else v.value for v in self.first_stage])

    def state(self) -> bytes:
        """Changes whenever a solve could give another result."""
        problem = self.problem
        parts = (self.first_stage_values(), problem.parameter_values(), *problem.variable_bounds())
        return np.concatenate(parts).tobytes()

    def solve(self, points: np.ndarray, start: np.ndarray) -> Responses:
        """Solve at each row of `points`, from its nearest solved neighbour or else from `start`."""
        problem, p = self.problem, self.problem.parameter_values()
        bounds, cold = np.array(problem.variable_bounds()), problem.start()
        cold[self._own] = start
        bounds[:, self._first] = cold[self._first] = self.first_stage_values()
        used = self._outputs >= 0
        scores = (points - points.mean(axis=0)) / (points.std(axis=0) + 1e-300)
        solved: dict[int, ArraySolution] = {}
        distances, scale = np.full(len(points), np.inf), 1.0
        nearest = np.zeros(len(points), dtype=int)
        for i in np.argsort((scores**2).sum(axis=1)).tolist():
            bounds[:, self._outputs[used]] = points[i, used]
            solution = self._solve_one(p, bounds, cold, solved.get(nearest[i]), scale)
            if solution.optimal and not solved:
                # Ipopt's tolerances are absolute, and would swamp a cost in small units.
                scale = float(scale_factors(problem.slopes(solution.x, p).objective_size(enough=0.0)))
                solution = solution if scale == 1 else self._solve_one(p, bounds, cold, None, scale)
            if solution.optimal:
                solved[i], distance = solution, ((scores - scores[i]) ** 2).sum(axis=1)
                nearest[distance < distances], distances = i, np.minimum(distances, distance)
        losses, (values, slopes) = np.full(len(points), np.nan), np.zeros((2, len(points), len(cold)))
        values[:] = cold
        for i, solution in solved.items():
            losses[i], values[i], slopes[i] = solution.objective, solution.x, -solution.x_multipliers
        in_outputs = slopes[:, self._outputs] * used
        return Responses(losses, in_outputs, slopes[:, self._first], values[:, self._own])

    def _solve_one(
        self, p: np.ndarray, bounds: np.ndarray, cold: np.ndarray, near: ArraySolution | None, scale: float
    ) -> ArraySolution:
        def run(options: dict[str, Any], last: ArraySolution | None) -> ArraySolution:
            # Of the two cold starts, one is from the rule's values and one from the neighbour's.
            x = near.x if near and options is not _STARTS.cold else cold
            return self.problem.solve(
                np.clip(x, *bounds),
                p,
                x_bounds=(bounds[0], bounds[1]),
                x_multipliers=last.x_multipliers if last else None,
                g_multipliers=last.g_multipliers if last else None,
                options=options | {"obj_scaling_factor": scale},
                integers=self._integers,
            )

        return AttemptLog().run(_STARTS.attempts(run, near))
