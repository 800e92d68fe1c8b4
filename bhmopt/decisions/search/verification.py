"""After a solve: checks the point against the predictors themselves, and not the blocks' equations."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import pyomo.environ as pyo

from bhmopt.decisions.integration.selection import Assessment
from bhmopt.decisions.risk import CompactRisk, Risk
from bhmopt.decisions.search.program import StochasticProgram, excesses
from bhmopt.decisions.source import current_values
from bhmopt.errors import SolveError
from bhmopt.expressions.algebra import is_number, leaves_of
from bhmopt.expressions.shared import value_of

#: A measure may be off by this share of its function's standard deviation: under 1% of a 0.1% risk.
_OF_SPREAD = 2e-3


def solver_value(risk: Risk) -> float:
    """The pure number that the measure's formula has at the variables' values, or NaN."""
    try:
        return float(value_of(risk.expression) / pyo.value(risk.factor))
    except (ArithmeticError, TypeError, ValueError):
        return math.nan


def require_followed(assessments: Mapping[Risk, Assessment]) -> None:
    """The solver must have seen the values that the scenarios give at the blocks' inputs."""
    for risk in (risk for risk in assessments if isinstance(risk, CompactRisk)):
        value = solver_value(risk)
        found = assessments[risk]
        # Wide enough for a solver's loosest tolerance, and for the block's own Φ.
        if abs(value - found.in_model) > 10 * risk.measure.tolerance * found.scale + 1e-4 * abs(value) + 1e-6:
            raise risk.rewritten(
                f"The solver took '{risk.expression.name}' for {value:.6g} where it is {found.in_model:.6g}"
            )


def require_limits_hold(
    program: StochasticProgram,
    limits: Sequence[tuple[Any, list[Risk]]],
    assessments: Mapping[Risk, Assessment],
) -> None:
    """Sample each measure that a constraint holds, or that has no closed form; then test the constraints."""
    values = {risk: found.whole_posterior for risk, found in assessments.items()}
    limited, slack = {risk for _, risks in limits for risk in risks}, {}
    for risk, found in assessments.items():
        rounding = 0.0 if risk.measure.is_probability else 1e-6 * abs(values[risk])
        slack[risk] = 2 * risk.measure.tolerance * found.scale + rounding
        if isinstance(risk, CompactRisk) and (risk in limited or risk.selection.by_rule):
            sample = risk.selection.sampled(found.whole_posterior, found.scale)
            if not sample.agrees:
                raise SolveError(
                    f"'{risk.expression.name}' was integrated as {values[risk]:.6g}, but a sample of the "
                    f"predictor gives {sample.value:.6g}. Its function bends or jumps in too many outputs at "
                    "once. Write a joint limit as pyo.land of limits that are linear in the outputs, or "
                    "split the function into measures of fewer outputs."
                )
            if not risk.measure.is_probability:
                slack[risk] = max(slack[risk], _OF_SPREAD * sample.spread or 1e-7)
    for constraint, risks in limits:
        _require_holds(program, constraint, {risk: values[risk] for risk in risks}, slack)


def _require_holds(
    program: StochasticProgram, constraint: Any, values: dict[Risk, float], slack: Mapping[Risk, float]
) -> None:
    def body(changed: dict[Risk, float]) -> float:
        with program.substituted(values | changed):
            return current_values([constraint.body])[0]

    here = body({})
    allowed = sum(abs(body({risk: value + slack[risk]}) - here) for risk, value in values.items())
    if any(not is_number(leaf) and leaf.is_variable_type() for leaf in leaves_of(constraint.body)):
        # The user's own variables are only as exact as the solver left them.
        allowed += 1e-5 * (1 + abs(here))
    for excess, _, words in excesses(constraint, here):
        if excess > allowed:
            raise SolveError(
                f"On the predictor itself {words}. The solver took that for near enough. Multiply the "
                "constraint by a factor that makes its terms about 1, or write a limit on a probability as "
                "one on a quantile."
            )
