"""The expectation and the CVaR of a second stage's cost."""

from abc import abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyomo.environ as pyo
from pyomo.common.collections import ComponentSet

from bhmopt.decisions.integration.measure import Measure
from bhmopt.decisions.integration.measures import TailMeasure
from bhmopt.decisions.integration.selection import Assessment
from bhmopt.decisions.recourse.second_stage import Recourse
from bhmopt.decisions.risk import Formulation, Risk
from bhmopt.decisions.source import current_values, free_variables
from bhmopt.errors import LimitError, ModelError
from bhmopt.expressions.algebra import assign

#: By how many of its standard deviations a slope may be off. The regret is about half its square.
_SLOPE_TOLERANCE = 0.03
_SHIFTS = (-8, -4, -2, -1, 1, 2, 4, 8)


@dataclass(frozen=True)
class TailMean(TailMeasure):
    """The mean of the highest 1 − `level` of the losses: their expectation at level 0."""

    @property
    def name(self) -> str:  # type: ignore[override]
        return "recourse_cvar" if self.level else "recourse_expectation"

    def on(self, losses: np.ndarray, weights: np.ndarray) -> tuple[float, float, np.ndarray]:
        """The value, the threshold, and the factor by which each loss's weight counts."""
        order = np.argsort(-losses)
        before = np.cumsum(weights[order]) - weights[order]
        factors = np.empty(len(losses))
        factors[order] = np.clip((1 - self.level - before) / weights[order], 0, 1) / (1 - self.level)
        return float(weights @ (factors * losses)), float(losses[factors > 0].min()), factors


class StageRisk(Risk):
    """A measure on the scenarios of a second stage, which all its measures share."""

    recourse: Recourse

    @property
    def scenarios(self) -> int:
        return len(self.recourse.scenarios)

    def own_blocks(self) -> list[Any]:
        return [self.formulation.block, self.recourse.block.distribution, self.recourse.placement]

    def install(self) -> None:
        self.recourse.finish_rebuild()
        super().install()

    def rebuild(self) -> None:
        self.recourse.rebuild()

    def true_values(self, visits: Iterable[Any]) -> Any:
        values = []
        for _ in visits:
            self.initialize()
            values.append(self.assess().whole_posterior)
        return values

    def match_here(self) -> None:
        self.recourse.match_here(self._features)

    @abstractmethod
    def _features(self) -> np.ndarray:
        """Of each point of the sample, what the scenarios must average as the sample does."""

    def obstacle(self) -> str:
        return self.recourse.obstacle()

    def _adopt(self, formulation: Formulation) -> None:
        self.formulation = formulation
        # This is part of the second stage's rebuild, which `install` would begin again.
        super().install()
        self.initialize()

    def _noise(self, influence: np.ndarray) -> np.ndarray:
        """Each draw's share of the sampling error, from each point's `influence`."""
        by_draw = self.recourse.trial().draw.membership @ (self.recourse.points.weights * influence)
        return by_draw * self.owner.source.predictor.members_are_draws

    def _infeasible(self, in_model: float) -> Assessment:
        return Assessment(np.inf, in_model, np.inf, False, np.zeros(1), 0.0, self.recourse.obstacle())


class RecourseRisk(StageRisk):
    """Σ w[s] loss[s] or, after Rockafellar and Uryasev, t + Σ w[s] e[s] / (1 − level), e ≥ max(loss − t, 0).

    Both are upper bounds that are tight where the solver pushes them down, and after `initialize`.
    """

    measure: TailMean

    def __init__(self, owner: Any, name: str, factor: Any, measure: Measure, recourse: Recourse) -> None:
        super().__init__(owner, name, factor, measure)
        points = recourse.points
        level = self.measure.level
        highest = 0.999 if len(points.outputs) == 1 else 1 - 10 / len(points.weights)
        if level > highest and not points.discrete:
            way_out = "" if len(points.outputs) == 1 else ", or give recourse a larger sample="
            raise LimitError(
                f"The sample is too thin for a CVaR at {level}. Stay at or below {highest:.4g}{way_out}."
            )
        self.recourse = recourse
        losses = recourse.initialize()
        finite = losses[np.isfinite(losses)]
        #: The unit of t and e.
        self.scale = float((finite.std() or np.abs(finite).max()) if len(finite) else 0) or 1.0
        self.declare()

    def declare(self) -> None:
        block = self.new_block()
        if self.measure.level:
            losses = [scenario.loss / self.scale for scenario in self.recourse.scenarios]
            block.threshold = pyo.Var(initialize=0.0)
            block.excess = pyo.Var(range(len(losses)), bounds=(0, None), initialize=0.0)
            rule = {s: block.excess[s] >= loss - block.threshold for s, loss in enumerate(losses)}
            block.excess_bound = pyo.Constraint(range(len(losses)), rule=rule)
        self._adopt(Formulation(block, self._body(block, dict(enumerate(self.recourse.probabilities)))))

    @property
    def block(self) -> Any:
        return self.formulation.block

    def _body(self, block: Any, weights: dict[int, float]) -> Any:
        """The formula, on the scenarios at these positions."""
        if not self.measure.level:
            scenarios = self.recourse.scenarios
            return self.formula(pyo.quicksum(float(w) * scenarios[s].loss for s, w in weights.items()))
        excess = pyo.quicksum(float(w) * block.excess[s] for s, w in weights.items())
        return self.formula(self.scale * (block.threshold + excess / (1 - self.measure.level)))

    def initialize(self) -> None:
        losses = self.recourse.initialize()
        if self.measure.level and np.isfinite(losses).all():
            threshold = self.measure.on(losses, self.recourse.probabilities)[1]
            self.block.threshold.value = threshold / self.scale
            assign(self.block.excess.values(), np.maximum(losses - threshold, 0) / self.scale)

    def keep_only(self, positions: range, probability: float) -> None:
        """Turn a copy of the model into a subproblem with these scenarios, and that `probability`."""
        recourse = self.recourse
        for s in set(range(self.scenarios)) - set(positions):
            recourse.scenarios[s].deactivate()
            for name in recourse.outputs:
                recourse.placement.equations[s, name].deactivate()
            if self.measure.level:
                self.block.excess_bound[s].deactivate()
        weights = {s: recourse.probabilities[s] / probability for s in positions}
        self.formulation = Formulation(self.block, self._body(self.block, weights))
        self.install()

    def value(self) -> float:
        losses = self.recourse.initialize()
        weights = self.recourse.probabilities
        return self.measure.on(losses, weights)[0] if np.isfinite(losses).all() else np.nan

    def assess(self) -> Assessment:
        recourse = self.recourse
        loaded = current_values([self.expression / self.factor])[0]
        self.initialize()
        in_model = self.value()
        # A solution in which the bound is tight stands, however the model uses it.
        slack = loaded - in_model > 1e-4 * (self.scale + 1e-2 * abs(in_model))
        if slack and (misuse := self._misuse(certain=False)):
            raise ModelError(misuse)
        if recourse.trial().failed.any():
            return self._infeasible(in_model)
        value, influence, slopes, scale = self._on_sample()
        error = np.nan_to_num(abs(in_model - value) / scale, nan=np.inf)
        slope_error = np.abs(recourse.probabilities @ slopes[recourse.chosen]).max(initial=0)
        settled = error <= self.measure.tolerance and slope_error <= _SLOPE_TOLERANCE
        return Assessment(value, in_model, float(error), bool(settled), self._noise(influence), scale)

    def _features(self) -> np.ndarray:
        _, influence, slopes, _ = self._on_sample()
        return np.column_stack([_standardised(influence[:, None], self.recourse.points.weights), slopes])

    def obstacle(self) -> str:
        return self._misuse(certain=True) or self.recourse.obstacle()

    def _on_sample(self) -> tuple[float, np.ndarray, np.ndarray, float]:
        """The value; each point's influence on it, and standardised on its slopes; the scale of errors."""
        points, responses = self.recourse.points, self.recourse.trial().responses
        value, threshold, factors = self.measure.on(responses.losses, points.weights)
        influence = factors * (responses.losses - threshold)
        influence -= points.weights @ influence
        # The inputs move the outputs' location and their spread.
        spreading = (responses.output_slopes[:, :, None] * points.scores[:, None]).reshape(len(factors), -1)
        parts = [np.ones(len(factors)), responses.first_stage_slopes, responses.output_slopes, spreading]
        slopes = factors[:, None] * np.column_stack(parts)
        if len(points.outputs) == 1:
            # Shifted along the grid, they are the slopes at nearby decisions: this crowds scenarios at kinks.
            rows, own = np.arange(len(slopes)), slopes[:, :-1]
            slopes = np.column_stack([slopes, *(own[(rows + shift).clip(0, rows[-1])] for shift in _SHIFTS)])
        scale = self.measure.error_scale(np.array(value), np.sqrt(points.weights @ influence**2))
        return value, influence, _standardised(slopes, points.weights), float(scale)

    def _misuse(self, *, certain: bool) -> str:
        """Names what gains from a worse second stage or, unless `certain`, what may."""
        here = np.nan_to_num(self.value())
        for user, gain in self.effects(self.owner.model(), here, here + 1e-3 * (self.scale + abs(here))):
            if gain > 0 or not (gain or certain):
                advice = "a profit: maximise it, or bound it below."
                if self.recourse.sense > 0:
                    advice = "a cost: minimise it, or bound it above. A profit needs sense=pyo.maximize."
                return (
                    f"'{user.name}' can gain from a worse '{self.expression.name}', so a solver does not "
                    f"choose the best second stage. Its rule returns {advice}"
                )
        return ""


def recourse_risks(program: Any, caller: str) -> list[RecourseRisk]:
    risks = [risk for risk in program.risks if isinstance(risk, RecourseRisk)]
    for risk in program.risks:
        if risk.quantity is not None:
            raise ModelError(f"{caller} cannot split '{risk.expression.name}', which spans the scenarios.")
    if not risks:
        raise ModelError(
            f"{caller} needs a model with the expectation or CVaR of an UncertainBlock's recourse."
        )
    return risks


def first_stage_variables(risks: Sequence[RecourseRisk]) -> list[Any]:
    """The free variables that reach a second stage, directly or through the predictor."""
    groups = ([*free_variables(r.owner.source.inputs), *r.recourse.solver.first_stage] for r in risks)
    return list(ComponentSet(variable for group in groups for variable in group))


def _standardised(features: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Centred, with unit spread. A feature that is constant but for the solver's tolerance stays small."""
    mean = weights @ features
    spread = np.sqrt(weights @ (features - mean) ** 2)
    return (features - mean) / (spread + 1e-2 * np.abs(mean) + 1e-6 * spread.max() + 1e-300)
