"""Gives probabilities a slope where they are flat, so that a solver far from the limit finds its way back."""

from functools import cached_property
from typing import Any

from bhmopt.decisions.risk import CompactRisk, Risk
from bhmopt.decisions.search.program import StochasticProgram
from bhmopt.expressions import NUMBERS, Algebra

# The margin's scores below and above which the ramps begin, by the way that the model pushes a probability.
_RAMPS = {1: (-1.0, None), -1: (None, 1.0), 0: (-3.0, 3.0)}


class ProbabilitySlopes:
    """Stand-ins that continue each probability below 0, or above 1, on the side that the model shuns.

    Under a chance constraint of a usual level they equal the probability wherever it holds. All starts
    share the same ones, so that a solver need not translate the model for each.
    """

    def __init__(self, program: StochasticProgram) -> None:
        risks = [r for r in program.risks if isinstance(r, CompactRisk) and r.measure.is_probability]
        self.pushes = {risk: _push(program, risk) for risk in risks}

    @cached_property
    def stand_ins(self) -> dict[Risk, Any]:
        return {
            risk: risk.expression.expr + _ramps(risk.margin_score(symbolic=True), push, risk.xp)
            for risk, push in self.pushes.items()
        }

    @cached_property
    def lines(self) -> dict[Risk, Any]:
        """Stand-ins that are flat nowhere: straight in the margin's score, and about right at 5% and 95%."""
        return {risk: 0.5 + 0.45 / 1.645 * risk.margin_score(symbolic=True) for risk in self.pushes}

    def are_exact(self) -> bool:
        """Whether every stand-in equals its probability at the current point."""
        return not any(
            _ramps(risk.margin_score(symbolic=False), push, NUMBERS) for risk, push in self.pushes.items()
        )


def _ramps(score: Any, push: int, xp: Algebra) -> Any:
    starts = zip((-1, 1), _RAMPS[push], strict=True)
    return sum(
        sign * (xp.sqrt(1 + xp.maximum(sign * (score - start), 0.0) ** 2) - 1) / 2
        for sign, start in starts
        if start is not None
    )


def _push(program: StochasticProgram, risk: Risk) -> int:
    """1 if objective and constraints all gain from a higher value, −1 if from a lower one, else 0."""
    with program.substituted(dict.fromkeys(program.risks, 0.5)):
        pushes = {gain for _, gain in risk.effects(program.model, 0.4, 0.6)}
    return pushes.pop() if len(pushes) == 1 else 0
