"""A user's model seen as a stochastic program: its decisions, its risk measures, and its state."""

from collections.abc import Hashable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
import pyomo.environ as pyo
from pyomo.common.collections import ComponentMap, ComponentSet
from pyomo.repn import generate_standard_repn

from bhmopt.compile.translation.defined import is_implied
from bhmopt.decisions.block import UncertainBlockData
from bhmopt.decisions.flowsheets.wiring import typical_inputs
from bhmopt.decisions.integration.selection import Assessment
from bhmopt.decisions.risk import Risk, own_components
from bhmopt.decisions.source import current_values, finite_range, free_variables, variable_bounds
from bhmopt.errors import ModelError
from bhmopt.expressions.algebra import ancestors, assign, leaves_of
from bhmopt.expressions.shared import PartVariables
from bhmopt.solver.ipopt.solution import fixed_values_miss

_BOX = "bhmopt_step_limits"


@dataclass(frozen=True)
class State:
    """Values of the model's variables and of the suffixes that a solver fills, to go back to."""

    variables: list[Any]
    values: list[float | None]
    suffixes: list[tuple[Any, list[Any]]]

    def restore(self) -> None:
        assign(self.variables, self.values)
        for suffix, entries in self.suffixes:
            suffix.clear()
            suffix.update(entries)


class StochasticProgram:
    def __init__(self, model: Any) -> None:
        if not hasattr(model, "block_data_objects"):
            raise ModelError(f"solve needs a Pyomo model or block, not {type(model).__name__}.")
        self.model = model
        self.blocks = [b for b in model.block_data_objects(active=True) if isinstance(b, UncertainBlockData)]
        self.risks: list[Risk] = [r for block in self.blocks for r in block.risks.values() if not r.is_hidden]
        objectives = list(model.component_data_objects(pyo.Objective, active=True))
        if len(objectives) > 1:
            names = ", ".join(objective.name for objective in objectives)
            raise ModelError(f"The model has several active objectives ({names}). Deactivate all but one.")
        self.objective = objectives[0] if objectives else None
        leaves = leaves_of(objectives[0].expr) if objectives else ()
        held = {id(leaf) for leaf in leaves}
        self.in_objective = [risk for risk in self.risks if id(risk.expression) in held]
        self.sense = int(objectives[0].sense) if objectives else 1
        feeding = free_variables([entry for block in self.blocks for entry in block.source.inputs])
        self.decisions = list(ComponentSet([*feeding, *self._integers()]))

    def _integers(self) -> list[Any]:
        """The integer variables in use. They are part of the design whether or not they feed a block."""
        variables = self.model.component_data_objects(pyo.Var, active=True)
        integers = [v for v in variables if v.is_integer() and not (v.fixed or _inside_uncertain_block(v))]
        if not integers:
            return []
        constraints = self.model.component_data_objects(pyo.Constraint, active=True)
        rows = [row.body for row in constraints if not is_implied(row)]
        rows += [] if self.objective is None else [self.objective.expr]
        used = ComponentSet(free_variables(rows))
        return [variable for variable in integers if variable in used]

    def state(self) -> State:
        components = self.model.component_objects(pyo.Var)
        held = [v for each in components if not isinstance(each, PartVariables) for v in each.values()]
        variables = list(ComponentSet([*self.decisions, *held]))
        suffixes = self.model.component_objects(pyo.Suffix, descend_into=False)
        filled = [(suffix, list(suffix.items())) for suffix in suffixes if suffix.import_enabled()]
        return State(variables, [v.value for v in variables], filled)

    def initialize(self) -> None:
        for block in self.blocks:
            block.initialize()

    def recover(self, state: State) -> None:
        """Go back to `state`, with every measure whole, wherever an error or an interrupt struck."""
        self.release()
        state.restore()
        for block in self.blocks:
            block.recover()

    def confine(self, centre: np.ndarray, reach: np.ndarray) -> None:
        """Keep the decisions near `centre` until `release`, leaving their own bounds alone."""
        self.release()
        # A small box may hold no whole number.
        reach = reach * [not variable.is_integer() for variable in self.decisions]
        rows = zip(self.decisions, centre.tolist(), reach.tolist(), strict=True)
        rule = {i: (-1, (variable - at) / size, 1) for i, (variable, at, size) in enumerate(rows) if size}
        self.model.add_component(_BOX, pyo.Constraint(list(rule), rule=rule))

    def release(self) -> None:
        self.model.del_component(_BOX)

    def decision(self) -> np.ndarray:
        return current_values(self.decisions)

    def state_at(self, decision: np.ndarray) -> State:
        """The present state, with other values of the decisions."""
        state = self.state()
        return replace(state, values=[*decision.tolist(), *state.values[len(decision) :]])

    def ranges(self) -> np.ndarray:
        """Where to start each decision, (2, decisions): in its bounds and, for an input, near the data."""
        found = ComponentMap((v, finite_range(v)) for v in self.decisions)
        for block in self.blocks:
            for expression, (low, high) in zip(block.source.inputs, block.source.ranges().T, strict=True):
                feeding = free_variables([expression])
                if len(feeding) == 1 and feeding[0] in found and (line := _line(expression, feeding[0])):
                    ends = np.sort((np.array([low, high]) - line[0]) / line[1])
                    found[feeding[0]] = np.clip(ends, *variable_bounds(feeding[0]))
        return np.reshape([found[variable] for variable in self.decisions], (-1, 2)).T

    @contextmanager
    def substituted(self, bodies: Mapping[Risk, Any]) -> Iterator[None]:
        with ExitStack() as stack:
            for risk, body in bodies.items():
                stack.enter_context(risk.replaced_by(body))
            yield

    def objective_value(self, values: Mapping[Risk, float]) -> float:
        """The objective if the measures had these values. NaN where a variable has none."""
        if self.objective is None:
            return 0.0
        with self.substituted({risk: values[risk] for risk in self.in_objective}):
            return float(current_values([self.objective.expr])[0])

    def monte_carlo_error(self, assessments: Mapping[Risk, Assessment]) -> float:
        """Measures of one predictor share its draws, so their errors add draw by draw."""
        values = {risk: found.whole_posterior for risk, found in assessments.items()}
        centre = self.objective_value(values)
        by_sample: dict[Hashable, Any] = {}
        for risk in self.in_objective:
            found = assessments[risk]
            step = float(np.linalg.norm(found.noise)) or 1e-6 * (abs(values[risk]) or 1)
            if change := self.objective_value(values | {risk: values[risk] + step}) - centre:
                key = (risk.owner.source.predictor.identity, len(found.noise))
                by_sample[key] = by_sample.get(key, 0.0) + found.noise * change / step
        return float(np.linalg.norm(np.concatenate(list(by_sample.values())))) if by_sample else np.nan

    def require_algebraic(self, caller: str) -> None:
        """For whatever reads the limits from `own_constraints` alone."""
        for ctype in self.model.collect_ctypes(active=True):
            if ctype.__name__ in ("Disjunction", "LogicalConstraint", "SOSConstraint", "Complementarity"):
                raise ModelError(f"{caller} cannot follow a {ctype.__name__}. Transform it into constraints.")

    def own_constraints(self) -> list[Any]:
        """The active constraints that the user wrote."""
        rows = dict.fromkeys(own_components(self.model, pyo.Constraint))
        return [row for row in rows if not (is_implied(row) or _inside_uncertain_block(row))]

    def violations(self, values: Mapping[Risk, float]) -> list[tuple[float, str]]:
        """The user's violated constraints, worst first: the relative amount, and a description."""
        found = []
        with self.substituted(values):
            for constraint in self.own_constraints():
                body = current_values([constraint.body])[0]
                for excess, bound, words in excesses(constraint, body):
                    if (amount := excess / (abs(bound) or 1)) > 1e-6:
                        found.append((amount, words))
        return sorted(found, reverse=True)

    def merit(self, state: State) -> tuple[float, float]:
        """Go to `state`, and rank it: by how far it breaks the constraints, and then by its objective."""
        state.restore()
        values = {risk: risk.value() for risk in self.risks}
        if not np.isfinite([*values.values()]).all():
            return np.inf, 0.0
        broken = sum(amount for amount, _ in self.violations(values))
        return broken, float(np.nan_to_num(self.sense * self.objective_value(values)))

    def misfixed(self) -> str:
        """Names a variable that is fixed outside its own bounds, if there is one."""
        for variable in self.model.component_data_objects(pyo.Var, active=True):
            value, bounds = variable.value, variable_bounds(variable)
            if variable.fixed and value is not None and fixed_values_miss(np.array(value), *np.array(bounds)):
                return f"'{variable.name}' is fixed at {value:g}, outside its bounds {variable.bounds}."
        return ""

    def outside_data(self) -> pd.DataFrame:
        rows = []
        for block in self.blocks:
            signature = block.wiring.predictor.signature
            for name, value in zip(signature.inputs, typical_inputs(block.wiring, block.source), strict=True):
                low, high = signature.data_bounds.get(name, (-np.inf, np.inf))
                if max(low - value, value - high) > 1e-6 * (high - low):
                    rows.append((block.name, name, value, low, high))
        return pd.DataFrame(rows, columns=["block", "input", "value", "data_min", "data_max"])


def excesses(constraint: Any, body: float) -> Iterator[tuple[float, float, str]]:
    """For each bound that this value of the body breaks: by how much, the bound, and that in words."""
    for bound, sign, words in ((constraint.lb, -1, "at least"), (constraint.ub, 1, "at most")):
        if bound is not None and (excess := sign * (body - bound)) > 0:
            yield excess, bound, f"'{constraint.name}' is {body:.6g}, and must be {words} {bound:.6g}"


def _inside_uncertain_block(component: Any) -> bool:
    return any(isinstance(block, UncertainBlockData) for block in ancestors(component))


def _line(expression: Any, variable: Any) -> tuple[float, float] | None:
    """Intercept and slope, if `expression` is the variable up to a change of units."""
    if expression is variable:
        return 0.0, 1.0
    form = generate_standard_repn(expression, quadratic=False)
    return (form.constant, form.linear_coefs[0]) if form.is_linear() and form.linear_coefs else None
