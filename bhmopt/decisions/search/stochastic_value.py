"""The value of the stochastic solution: what planning for the distribution saves over planning for a mean."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import pyomo.environ as pyo
from pyomo.common.collections import ComponentSet
from pyomo.common.modeling import unique_component_name

from bhmopt.decisions.recourse.risk import RecourseRisk, first_stage_variables, recourse_risks
from bhmopt.decisions.recourse.second_stage import Recourse
from bhmopt.decisions.search.integrity import require_intact
from bhmopt.decisions.search.program import StochasticProgram
from bhmopt.decisions.search.solve import solve
from bhmopt.decisions.source import current_values
from bhmopt.display import Report
from bhmopt.errors import ModelError, SolveError


@dataclass(frozen=True, repr=False, eq=False)
class StochasticValue(Report):
    """Two plans, each judged on the whole distribution with the best second stage for each outcome."""

    #: How much better the stochastic plan's objective is. Infinite if the mean-value plan can fail.
    value: float
    stochastic_objective: float
    mean_value_objective: float
    #: The objective that the mean-value plan promises, if the outputs were sure to equal their means.
    promised_objective: float
    #: The first-stage variables that the second stage depends on, with a column for each plan.
    decisions: pd.DataFrame
    #: Why the mean-value plan fails, or empty.
    failure: str

    def _report(self) -> list[str | pd.DataFrame]:
        plain = f"Mean-value plan: {self.mean_value_objective:.6g} (promised {self.promised_objective:.6g})"
        lines = [f"Value of the stochastic solution: {self.value:.6g}"]
        lines += [f"Stochastic plan: {self.stochastic_objective:.6g}", plain, self.failure]
        return [*filter(None, lines), self.decisions]


def value_of_stochastic_solution(model: Any, **options: Any) -> StochasticValue:
    """Compare the stochastic plan with the one that takes each second stage's outputs to be their means.

    Risk measures without recourse, such as chance constraints, hold for both plans. `options` go to
    `bo.solve`, and the stochastic plan is left in the model.
    """
    program = StochasticProgram(model)
    risks = recourse_risks(program, "value_of_stochastic_solution")
    if program.objective is None:
        raise ModelError("value_of_stochastic_solution needs a model with an objective.")
    require_intact(program)
    variables = first_stage_variables(risks)
    before, decisions = program.state(), {}
    try:
        with _at_the_mean(risks):
            promised = solve(model, **options).objective
        decisions["mean value"] = current_values(variables)
        plain, failure = _judged(program, variables, options)
    finally:
        program.recover(before)
    stochastic = solve(model, **options).objective
    decisions = {"stochastic": current_values(variables)} | decisions
    table = pd.DataFrame(decisions, index=[variable.name for variable in variables])
    gain = program.sense * (plain - stochastic)
    return StochasticValue(gain, stochastic, plain, promised, table, failure)


def _judged(program: StochasticProgram, variables: list[Any], options: dict[str, Any]) -> tuple[float, str]:
    """The objective of the current first stage on the whole distribution, and why it fails if it does."""
    program.initialize()
    found = {risk: risk.assess() for risk in program.risks}
    values = {risk: assessment.whole_posterior for risk, assessment in found.items()}
    for assessment in found.values():
        if assessment.obstacle:
            return program.sense * np.inf, assessment.obstacle
    violations = [text for amount, text in program.violations(values) if amount > 1e-5]
    if not violations:
        return program.objective_value(values), ""
    # Variables that only keep account of the cost can follow it. Fixing could leave too many equations.
    held = pyo.ConstraintList()
    program.model.add_component(unique_component_name(program.model, "mean_value_plan"), held)
    try:
        for variable in variables:
            room = 1e-6 * (abs(variable.value) or 1)
            held.add((variable.value - room, variable, variable.value + room))
        options = options | {"starts": 1}
        return solve(program.model, **options).objective, ""
    except SolveError:
        return program.sense * np.inf, f"{violations[0]}."
    finally:
        program.model.del_component(held)


@contextmanager
def _at_the_mean(risks: list[RecourseRisk]) -> Iterator[None]:
    """Leave each second stage one scenario, at the mean, and hide its measures from `solve`."""
    with ExitStack() as undo:
        for recourse in ComponentSet(risk.recourse for risk in risks):
            _keep_one_scenario(recourse, undo)
        for risk in risks:
            undo.enter_context(risk.replaced_by(risk.recourse.scenarios[0].loss))
            undo.callback(setattr, risk, "is_hidden", False)
            risk.is_hidden = True
            undo.callback(risk.block.activate)
            risk.block.deactivate()
        yield


def _keep_one_scenario(recourse: Recourse, undo: ExitStack) -> None:
    placement = recourse.placement
    for part in (placement.equations, *recourse.scenarios[1:]):
        undo.callback(part.activate)
        part.deactivate()
    means = recourse.probabilities @ recourse.formulas
    undo.callback(placement.del_component, "at_the_mean")
    placement.at_the_mean = recourse.ties(means[None])
