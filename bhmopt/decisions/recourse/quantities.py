"""Risk measures of any quantity of a second stage, such as a downstream specification."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy.special import ndtr

from bhmopt.compile.derivatives.expressions import compile_expressions
from bhmopt.decisions.integration.integrals import Rule
from bhmopt.decisions.integration.measure import Estimate, Measure
from bhmopt.decisions.integration.normals import Normals
from bhmopt.decisions.integration.sampling import normal_scores
from bhmopt.decisions.integration.selection import Assessment
from bhmopt.decisions.integration.smoothing import BANDWIDTH, Smoothing
from bhmopt.decisions.integration.unknowns import Numbers, Variables
from bhmopt.decisions.recourse.risk import StageRisk
from bhmopt.decisions.recourse.second_stage import StageQuantity
from bhmopt.decisions.recourse.stage_solver import Responses
from bhmopt.decisions.risk import Formulation
from bhmopt.errors import ModelError
from bhmopt.expressions import NUMBERS, BlockAlgebra, Formula, objects

HOLDS = Formula((("argument", ""), ("constant", 0.0), ("less_equal", 0, 1)), {"": 2})
#: A second stage has about a quarter of the scenarios that the usual kernel is made for.
_WIDENING = 2
#: A solved second stage meets a limit that it presses on to about this share of the quantity's spread.
_SOLVED_TO = 1e-5


@dataclass(frozen=True, eq=False)
class _QuantityFormulation(Formulation):
    smoothing: Smoothing
    unknowns: Variables


class QuantityRisk(StageRisk):
    """The measure of the scenarios' values, smoothed, and shifted to agree with the whole sample."""

    formulation: _QuantityFormulation
    is_local = True

    def __init__(self, owner: Any, name: str, factor: Any, measure: Measure, quantity: StageQuantity) -> None:
        super().__init__(owner, name, factor, measure)
        self.quantity, self.recourse = quantity, quantity.recourse
        self.declare()

    def declare(self) -> None:
        values, weights = self._on_scenarios(), self.recourse.probabilities
        spread = float(np.nanstd(values)) or float(np.nanmax(np.abs(values))) or 1.0
        smoothing = Smoothing()
        if self.measure.has_steps:
            centre = 0.0 if self.measure.is_probability else float(np.nanmedian(values))
            smoothing = Smoothing(_WIDENING * BANDWIDTH, (4 * spread,), centre)
        if not self.recourse.trial().failed.any():
            smoothed, exact = self._estimate(smoothing, values, weights).value[0], self._true_value()[0]
            # Far from its limit, a probability's odds say nothing of the shift that it needs there.
            if not self.measure.is_probability or all(1e-5 < p < 1 - 1e-5 for p in (smoothed, exact)):
                smoothing = smoothing.matching(self.measure, smoothed, exact, 1e-5)
        unknowns = Variables(xp := BlockAlgebra(self.new_block()))
        number = self._estimate(smoothing, objects(self._expressions()), weights, unknowns).value[0]
        self._adopt(_QuantityFormulation(xp.block, self.formula(number), smoothing, unknowns))

    def initialize(self) -> None:
        self.recourse.initialize()
        self.value(assign=True)

    def value(self, *, assign: bool = False) -> float:
        numbers, smoothing = Numbers(), self.formulation.smoothing
        found = self._estimate(smoothing, self._on_scenarios(), self.recourse.probabilities, numbers)
        if assign:
            self.formulation.unknowns.assign(numbers.values)
        return float(found.value[0])

    def assess(self) -> Assessment:
        self.initialize()
        in_model = self.value()
        if self.recourse.trial().failed.any():
            return self._infeasible(in_model)
        value, scale = self._true_value()
        error = abs(in_model - value) / scale
        settled = bool(error <= self.measure.tolerance)
        return Assessment(value, in_model, error, settled, self._noise(self._influence()), scale)

    def require_best_response(self, seen: float, found: Assessment) -> None:
        """`seen` is the value at the solver's point, before each scenario was given its best second stage."""
        is_off = abs(seen - found.in_model) > 10 * self.measure.tolerance * found.scale + 1e-6
        if is_off and found.scale and not self.quantity.is_cost:
            raise ModelError(
                f"The solver changed '{self.expression.name}' from {found.in_model:.6g} to {seen:.6g} by "
                "choosing second stages that are not the cheapest. Put the expectation of the recourse in "
                "the objective and, if the limit conflicts with its cost, price the limit in the rule."
            )

    def _features(self) -> np.ndarray:
        influence = self._influence()[:, None]
        return influence / (np.sqrt(self.recourse.points.weights @ influence**2) + 1e-300)

    def _expressions(self) -> list[Any]:
        return [scenario.component(self.quantity.name) for scenario in self.recourse.scenarios]

    def _on_scenarios(self) -> np.ndarray:
        return self._at(*self.recourse.scenario_responses())

    def _on_sample(self) -> np.ndarray:
        trial = self.recourse.trial()
        return self._at(trial.outputs, trial.responses)

    def _at(self, outputs: np.ndarray, responses: Responses) -> np.ndarray:
        recourse, solver = self.recourse, self.recourse.solver
        symbols = [*solver.own, *(recourse.scenarios[0].output[name].y for name in recourse.outputs)]
        compiled = compile_expressions(self._expressions()[:1], symbols, solver.first_stage)
        return compiled(np.hstack([responses.values, outputs]), solver.first_stage_values())[:, 0]

    @np.errstate(all="ignore")
    def _estimate(self, smoothing: Smoothing, values: Any, weights: Any, unknowns: Any = None) -> Estimate:
        xp = unknowns.xp if isinstance(unknowns, Variables) else NUMBERS
        normals = Normals(("",), np.zeros(1, bool), weights, values[:, None, None], np.zeros((1,) * 4), xp)
        return smoothing.estimate(self.measure, normals, Rule(), [], unknowns or Numbers())

    def _influence(self) -> np.ndarray:
        smoothing = replace(self.formulation.smoothing, correction=0.0)
        estimate = self._estimate(smoothing, self._on_sample(), self.recourse.points.weights)
        return np.nan_to_num(estimate.influence()[:, 0])

    def _true_value(self) -> tuple[float, float]:
        """On the whole sample, whose points stand for the intervals around them; and the errors' scale."""
        points = self.recourse.points
        values = self._on_sample()
        weights = points.weights
        spread = np.sqrt(weights @ (values - weights @ values) ** 2)
        if self.measure.is_probability:
            limit = _SOLVED_TO * spread
            scores, ranked = normal_scores(values, weights)
            value = float(weights @ (values <= limit))
            if not points.discrete and ranked[0] <= limit < ranked[-1]:
                value = float(ndtr(np.interp(limit, ranked, scores)))
            return value, max(min(value, 1 - value), 1e-3)
        sample = self.measure.formula.evaluate({"": values})[""], weights
        value = self.measure.of_sample(*sample)[0] if points.discrete else self.measure.of_grid(*sample)
        return value, float(max(min(abs(value), 3 * spread), spread, 1e-3 * abs(value), 1e-300))
