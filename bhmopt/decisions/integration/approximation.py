"""How one risk measure is integrated: its rule, its smoothing, and the constants fitted at a point."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from bhmopt.decisions.integration.integrals import FINEST_RESOLUTION, Integrals, Rule, steepest_rotation
from bhmopt.decisions.integration.measure import Estimate, Measure, location_and_spread
from bhmopt.decisions.integration.normals import Normals
from bhmopt.decisions.integration.sampling import SampledValue, sampled
from bhmopt.decisions.integration.smoothing import Draws, Smoothing, needs_smoothing
from bhmopt.decisions.integration.unknowns import Numbers, Unknowns
from bhmopt.decisions.source import Source, current_point, finite_range
from bhmopt.numerics.compression import even_subsample
from bhmopt.numerics.quadrature import stretched_points

#: A predictor with this many members or fewer is not compressed.
FEW_MEMBERS = 12
#: In tolerances, the most bias that a smoothing may leave to its correction: a quarter of the risk.
_LARGEST_BIAS = 25
#: A sample checks a 5% risk to a tenth of itself in a few milliseconds. A rule, which can fail, gets more.
_SAMPLE, _SAMPLE_BY_RULE = 2**16, 2**19
#: Of members that are dear, this many give a probability to within 0.01.
_MOST_DEAR_MEMBERS = 2**12


class Approximation:
    """A point lists the predictor's inputs, then the user's components in the measure's function."""

    def __init__(self, source: Source, measure: Measure, rows: np.ndarray, weights: np.ndarray) -> None:
        """`rows` are the members to take a first look at."""
        self.source, self.measure = source, measure
        self.candidates, self.candidate_weights = rows, weights
        self.rule, self.smoothing = Rule(), Smoothing()
        #: For members that need smoothing: their true measure, and the last point where it was matched.
        self.draws: Draws | None = None
        self.target: tuple[np.ndarray, float, float] | None = None
        #: Features of every member at each point where scenarios must be exact. They depend on the smoothing.
        self.matched: list[np.ndarray] = []
        self._measure_ranges()

    @property
    def _coordinates(self) -> list:
        return [*self.source.inputs, *self.measure.formula.leaves]

    def point(self) -> np.ndarray:
        return current_point(self._coordinates, self.low, self.high)

    @property
    def is_local(self) -> bool:
        """Whether the block has a constant that is fitted at one point, so that it is exact there alone."""
        return self.is_joint or self.draws is not None

    def prepared(self, normals: Normals) -> Normals:
        """Only the outputs that the measure uses."""
        return normals.marginal(self.measure.formula.arguments)

    def estimate(self, normals: Normals, leaves: Sequence[Any], unknowns: Unknowns, **parts: Any) -> Estimate:
        """The measure as the block has it, which may hold `parts` of the rule as Params."""
        rule = replace(self.rule, **parts)
        return self.smoothing.estimate(self.measure, normals, rule, leaves, unknowns)[0]

    def sampled(self, value: float, scale: float) -> SampledValue:
        """Judge a `value` at the current point, and the `scale` of its error, by a sample."""
        point = self.point()[None]
        normals = self._normals(point, None, self.source.weights)
        slack = 3 * self.measure.tolerance * scale
        count = _SAMPLE_BY_RULE if self.by_rule else _SAMPLE
        return sampled(self.measure, normals, self._leaves(point), value, slack, count)

    @np.errstate(all="ignore")
    def true_value(self) -> float:
        """The measure at the current point, with no scenarios or smoothing. NaN if a member has no value."""
        point = self.point()[None]
        normals = self._normals(point, *self.source.affordable(_MOST_DEAR_MEMBERS))
        if not np.isfinite(normals.mean).all():
            return np.nan
        rule = _finer(self.rule) if self.by_rule else self.rule
        rule = self._joint_rule(point, normals, rule) if self.is_joint else rule
        if self.draws:
            return self.draws.true_value(normals, rule, self._leaves(point), np.inf)[0]
        return self._in_numbers(point, normals, rule)[0].value[0]

    def _measure_ranges(self) -> None:
        self.low, self.high = coordinate_ranges(self.source, self.measure)

    def _survey(self, start: int, stop: int) -> np.ndarray:
        return self.low + stretched_points(stop, len(self.low))[start:] * (self.high - self.low)

    @property
    def _are_draws(self) -> bool:
        return self.source.predictor.members_are_draws and len(self.source.weights) > FEW_MEMBERS

    def _makes_stairs(self, normals: Normals) -> bool:
        return self._are_draws and self.measure.has_steps and bool(needs_smoothing(normals).any())

    def _adapt_to(self, probes: np.ndarray, normals: Normals) -> None:
        """Decide on smoothing and rule from a first look at the whole posterior."""
        kept, weights = even_subsample(self.source.weights[self.candidates], 48)
        rows = self.candidates[kept]
        leaves = self._leaves(probes)
        if not np.isfinite(self._normals(probes, rows, weights).mean).all(axis=(0, 2)).any():
            raise self.source.no_value(probes[0], self.measure.name)
        self.rule = Rule()
        self.matched = []
        if self._makes_stairs(normals):
            self.draws = Draws(self.measure, normals, leaves, len(normals.mean) / len(self.source.weights))
            self.smoothing = self.draws.first_smoothing
        within = np.diagonal(np.nan_to_num(normals.moments[2]), axis1=1, axis2=2)
        #: Whether some output takes only a few exact values.
        self.is_discrete = not (self._are_draws or within.any(axis=0).all())
        normals = self._normals(probes, rows, weights)
        self.measure = self.measure.scaled_to(
            Integrals(normals.smoothed(self.smoothing.bandwidth), self.rule), leaves
        )
        if self.draws:
            self.draws.measure = self.measure
        estimate, integrals = self._in_numbers(probes, normals, self.rule)
        if not (np.isfinite(estimate.value).any() or (self.draws and not self.draws.on_values)):
            raise self.source.no_value(probes[0], self.measure.name)
        self.by_rule, self.is_joint = integrals.nodes > 0, integrals.limits is not None
        self.is_dear = self.by_rule or self.is_joint or bool(integrals.normals.angles)
        if self.by_rule:
            self._fit_rule(probes, rows, weights, 3e-3, 3_000)

    def _telling_point(self, is_set: bool) -> np.ndarray:
        """Where to fit the constants at first: for a probability, somewhere that it is neither 0 nor 1."""
        points = np.vstack([self.point(), self._survey(0, 32)])
        if not self.measure.is_probability or not (self.low < self.high).any():
            return points[:1]
        rows = self.candidates[:: 1 + len(self.candidates) // 256]
        weights = self.source.weights[rows]
        value = self._estimate(points, rows, weights / weights.sum(), self.rule).value
        distance = np.nan_to_num(np.abs(np.log(np.minimum(value, 1 - value).clip(1e-12) / 0.05)), nan=np.inf)
        return points[[0 if is_set and distance[0] < np.log(1000) else distance.argmin()]]

    def _fit_to(self, point: np.ndarray) -> None:
        """Fit the joint factor and the smoothing at `point`, and note the true value there."""
        weights, leaves = self.source.weights, self._leaves(point)
        normals = self._normals(point, None, weights)
        if self.is_joint:
            self.rule = self._joint_rule(point, normals, self.rule)
        if self.draws is None or not np.isfinite(normals.mean).all():
            return
        current, self.target = replace(self.smoothing, correction=0.0), None
        exact, scale = self.draws.true_value(normals, self.rule, leaves, np.inf)
        biases: dict[Smoothing, float] = {}
        for smoothing in self.draws.smoothings(normals, leaves):
            estimate = smoothing.estimate(self.measure, normals, self.rule, leaves, Numbers())[0]
            bias = abs(estimate.value[0] - exact) / (scale if scale < np.inf else self._size(estimate))
            biases[smoothing] = np.nan_to_num(bias, nan=np.inf) / self.measure.tolerance
            if biases[smoothing] <= _LARGEST_BIAS:
                break
        self.smoothing = min(biases, key=biases.__getitem__)
        if self.smoothing != current:
            self.matched = []
        if not (self.low < self.high).any():
            self.target = point, exact, 1e-12
        elif not self.measure.is_probability or 0 < exact < 1 or biases[self.smoothing] > 0.5:
            estimate = self._estimate(point, None, weights, self.rule)
            margin = self.margin(*self._true_value(point, estimate, self._size(estimate)))
            self.target = point, exact + margin, self.draws.step / 2

    def _size(self, estimate: Estimate) -> float:
        """What an error is relative to, at the first point of an estimate on the whole posterior."""
        return self._scale(estimate.value, estimate.influence(), self.source.weights, survey=False)[0]

    def margin(self, value: float, scale: float) -> float:
        """Half a tolerance, towards the side on which a limit on a staircase is broken by no further draw."""
        if self.draws is None or not (self.low < self.high).any():
            return 0.0
        return self.measure.safe_side(value) * self.measure.tolerance * scale / 2

    def _joint_rule(self, point: np.ndarray, normals: Normals, rule: Rule) -> Rule:
        """The rule with the joint factor of this point."""
        # A quantile's threshold moves a little with the factor, and so is found twice.
        for _ in range(1 if self.measure.is_probability else 2):
            limits = self._in_numbers(point, normals, rule)[1].limits
            rule = replace(rule, joint_factor=limits.fitted_factor()) if limits else rule
        return rule

    def _true_value(self, point: np.ndarray, estimate: Estimate, scale: float) -> tuple[float, float]:
        """The measure on the whole posterior, with no smoothing or coarse rule; and its error's scale."""
        weights, rule = self.source.weights, _finer(self.rule) if self.by_rule else self.rule
        scale = min(scale, np.ravel(estimate.largest_scale())[0])
        if self.is_joint:
            rule = self._joint_rule(point, self._normals(point, None, weights), rule)
        if self.draws:
            return self.draws.true_value(
                self._normals(point, None, weights), rule, self._leaves(point), scale
            )
        return (estimate if rule is self.rule else self._estimate(point, None, weights, rule)).value[0], scale

    def _fit_rule(
        self, points: np.ndarray, rows: np.ndarray, weights: np.ndarray, tolerance: float, budget: int
    ) -> None:
        """Raise the resolution until it meets `tolerance`, or the rows times the nodes pass `budget`."""
        normals, leaves = self._normals(points, rows, weights), self._leaves(points)
        rotation = steepest_rotation(self.measure.sliced(leaves), normals.smoothed(self.smoothing.bandwidth))
        self.rule = replace(self.rule, rotation=rotation)
        while self.rule.resolution < FINEST_RESOLUTION:
            coarse, integrals = self._in_numbers(points, normals, self.rule)
            if integrals.nodes * len(rows) > budget:
                return
            fine = self._estimate(points, rows, weights, _finer(self.rule))
            least = self._least_spread(points, rows, weights)
            scale = self._scale(fine.value, fine.influence(), weights, survey=len(points) > 1, least=least)
            if not (np.abs(coarse.value - fine.value) > tolerance * scale).any():
                return
            self.rule = replace(self.rule, resolution=self.rule.resolution + 1)

    def _normals(self, points: np.ndarray, rows: np.ndarray | None, weights: np.ndarray) -> Normals:
        x = points[:, : len(self.source.inputs)]
        return self.prepared(self.source.normals(x, rows, weights))

    def _leaves(self, points: np.ndarray) -> list[np.ndarray]:
        return list(points.T[len(self.source.inputs) :])

    def _estimate(
        self, points: np.ndarray, rows: np.ndarray | None, weights: np.ndarray, rule: Rule
    ) -> Estimate:
        return self._in_numbers(points, self._normals(points, rows, weights), rule)[0]

    def _in_numbers(self, points: np.ndarray, normals: Normals, rule: Rule) -> tuple[Estimate, Integrals]:
        return self.smoothing.estimate(self.measure, normals, rule, self._leaves(points), Numbers())

    def _least_spread(self, points: np.ndarray, rows: np.ndarray | None, weights: np.ndarray) -> Any:
        """Even where the members agree, a rule's error is relative to the function's spread."""
        if not (self.by_rule or self.is_joint) or self.measure.is_probability:
            return 0.0
        function = self.measure.function(self._leaves(points))
        return np.nan_to_num(
            0.3 * location_and_spread(function, self._normals(points, rows, weights).matched())[1]
        )

    def _scale(
        self, value: np.ndarray, influence: np.ndarray, weights: np.ndarray, survey: bool, least: Any = 0.0
    ) -> np.ndarray:
        scale = self.measure.error_scale(value, np.maximum(np.sqrt(weights @ influence**2), least))
        finite = scale[np.isfinite(scale)]
        return np.maximum(scale, self.measure.least_scale(finite)) if survey and len(finite) else scale


def coordinate_ranges(source: Source, measure: Measure) -> np.ndarray:
    """Low and high of each coordinate of a point."""
    return np.column_stack([source.ranges(), *map(finite_range, measure.formula.leaves)])


def _finer(rule: Rule) -> Rule:
    return replace(rule, resolution=rule.resolution + 2)
