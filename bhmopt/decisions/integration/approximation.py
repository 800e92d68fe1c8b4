"""How one risk measure is integrated: its rule, its smoothing, and the constants fitted at a point."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from bhmopt.decisions.integration.integrals import FINEST_RESOLUTION, Integrals, Rule, steepest_rotation
from bhmopt.decisions.integration.measure import Estimate, Measure, location_and_spread
from bhmopt.decisions.integration.normals import Normals
from bhmopt.decisions.integration.sampling import SampledValue, sampled
from bhmopt.decisions.integration.smoothing import Draws, Smoothing, needs_smoothing
from bhmopt.decisions.integration.unknowns import Numbers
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
#: Members times points, in one evaluation.
_ENTRIES = 2**15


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
        self.low, self.high = coordinate_ranges(source, measure)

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

    def sampled(self, value: float, scale: float) -> SampledValue:
        """Judge a `value` at the current point, and the `scale` of its error, by a sample."""
        point = self.point()[None]
        slack = 3 * self.measure.tolerance * scale
        count = _SAMPLE_BY_RULE if self.by_rule else _SAMPLE
        return sampled(self.measure, self._normals(point), self._leaves(point), value, slack, count)

    @np.errstate(all="ignore")
    def true_values(self, points: np.ndarray) -> np.ndarray:
        """The measure with no scenarios or smoothing. NaN where a member has no value."""
        rows, weights = self.source.affordable(_MOST_DEAR_MEMBERS)
        values = []
        for part in np.array_split(points, math.ceil(len(points) / max(_ENTRIES // len(rows), 1))):
            normals = self._normals(part, rows, weights)
            is_finite = np.isfinite(normals.mean).all(axis=(0, 2))
            if self.is_local:
                each = ((part[[i]], normals.at_point(i), np.inf) for i in np.flatnonzero(is_finite).tolist())
                exact = np.full(len(part), np.nan)
                exact[is_finite] = [self._true_value(*arguments)[0] for arguments in each]
            else:
                exact = self._estimate(part, normals, self._fine_rule).value
            values.append(np.where(is_finite, exact, np.nan))
        return np.concatenate(values)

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
        few = self._normals(probes, rows, weights)
        if not np.isfinite(few.mean).all(axis=(0, 2)).any():
            raise self.source.no_value(probes[0], self.measure.name)
        self.rule = Rule()
        self.matched = []
        if self._makes_stairs(normals):
            self.draws = Draws(self.measure, normals, leaves, len(normals.mean) / len(self.source.weights))
            self.smoothing = self.draws.first_smoothing
        within = np.diagonal(np.nan_to_num(normals.moments[2]), axis1=1, axis2=2)
        #: Whether some output takes only a few exact values.
        self.is_discrete = not (self._are_draws or within.any(axis=0).all())
        smoothed = Integrals(few.smoothed(self.smoothing.bandwidth), self.rule)
        self.measure = self.measure.scaled_to(smoothed, leaves)
        if self.draws:
            self.draws.measure = self.measure
        estimate = self._estimate(probes, few)
        if not (np.isfinite(estimate.value).any() or (self.draws and not self.draws.on_values)):
            raise self.source.no_value(probes[0], self.measure.name)
        integrals = estimate.integrals
        self.by_rule, self.is_joint = integrals.nodes > 0, integrals.limits is not None
        self.is_dear = self.by_rule or self.is_joint or bool(integrals.normals.angles)
        if self.by_rule:
            self._fit_rule(probes, few, 3e-3, 3_000)

    def _telling_point(self, is_set: bool) -> np.ndarray:
        """Where to fit the constants at first: for a probability, somewhere that it is neither 0 nor 1."""
        points = np.vstack([self.point(), self._survey(0, 32)])
        if not self.measure.is_probability or not (self.low < self.high).any():
            return points[:1]
        rows = self.candidates[:: 1 + len(self.candidates) // 256]
        weights = self.source.weights[rows]
        value = self._estimate(points, self._normals(points, rows, weights / weights.sum())).value
        distance = np.nan_to_num(np.abs(np.log(np.minimum(value, 1 - value).clip(1e-12) / 0.05)), nan=np.inf)
        return points[[0 if is_set and distance[0] < np.log(1000) else distance.argmin()]]

    def _fit_to(self, point: np.ndarray) -> None:
        """Fit the joint factor and the smoothing at `point`, and note the true value there."""
        normals, leaves = self._normals(point), self._leaves(point)
        if self.is_joint:
            self.rule = self._joint_rule(point, normals, self.rule)
        if self.draws is None or not np.isfinite(normals.mean).all():
            return
        current, self.target = replace(self.smoothing, correction=0.0), None
        exact, scale = self.draws.true_value(normals, self.rule, leaves, np.inf)
        biases: dict[Smoothing, float] = {}
        for smoothing in self.draws.smoothings(normals, leaves):
            estimate = smoothing.estimate(self.measure, normals, self.rule, leaves, Numbers())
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
            estimate = self._estimate(point, normals)
            scale = min(self._size(estimate), np.ravel(estimate.largest_scale())[0])
            margin = self.margin(*self._true_value(point, normals, scale))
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
            limits = self._estimate(point, normals, rule).integrals.limits
            rule = replace(rule, joint_factor=limits.fitted_factor()) if limits else rule
        return rule

    @property
    def _fine_rule(self) -> Rule:
        return replace(self.rule, resolution=self.rule.resolution + 2) if self.by_rule else self.rule

    def _true_value(self, point: np.ndarray, normals: Normals, scale: float) -> tuple[float, float]:
        """The measure with no smoothing or coarse rule; and its error's `scale`, fitted to any stairs."""
        rule = self._joint_rule(point, normals, self._fine_rule) if self.is_joint else self._fine_rule
        if self.draws:
            return self.draws.true_value(normals, rule, self._leaves(point), scale)
        return self._estimate(point, normals, rule).value[0], scale

    def _fit_rule(self, points: np.ndarray, normals: Normals, tolerance: float, budget: int) -> None:
        """Raise the resolution until it meets `tolerance`, or the members times the nodes pass `budget`."""
        sliced = self.measure.sliced(self._leaves(points))
        least = self._least_spread(points, normals)
        rotation = steepest_rotation(sliced, normals.smoothed(self.smoothing.bandwidth))
        self.rule = replace(self.rule, rotation=rotation)
        while self.rule.resolution < FINEST_RESOLUTION:
            coarse = self._estimate(points, normals)
            if coarse.integrals.nodes * len(normals.weights) > budget:
                return
            fine = self._estimate(points, normals, self._fine_rule)
            scale = self._scale(fine.value, fine.influence(), normals.weights, len(points) > 1, least)
            if not (np.abs(coarse.value - fine.value) > tolerance * scale).any():
                return
            self.rule = replace(self.rule, resolution=self.rule.resolution + 1)

    def _normals(self, points: np.ndarray, *members: np.ndarray) -> Normals:
        """Of all members, or of those with these rows and weights."""
        return self.prepared(self.source.normals(points[:, : len(self.source.inputs)], *members))

    def _leaves(self, points: np.ndarray) -> list[np.ndarray]:
        return list(points.T[len(self.source.inputs) :])

    def _estimate(self, points: np.ndarray, normals: Normals, rule: Rule | None = None) -> Estimate:
        return self.smoothing.estimate(
            self.measure, normals, rule or self.rule, self._leaves(points), Numbers()
        )

    def _least_spread(self, points: np.ndarray, normals: Normals) -> Any:
        """Even where the members agree, a rule's error is relative to the function's spread."""
        if not (self.by_rule or self.is_joint) or self.measure.is_probability:
            return 0.0
        function = self.measure.function(self._leaves(points))
        return np.nan_to_num(0.3 * location_and_spread(function, normals.matched())[1])

    def _scale(
        self, value: np.ndarray, influence: np.ndarray, weights: np.ndarray, survey: bool, least: Any = 0.0
    ) -> np.ndarray:
        scale = self.measure.error_scale(value, np.maximum(np.sqrt(weights @ influence**2), least))
        finite = scale[np.isfinite(scale)]
        return np.maximum(scale, self.measure.least_scale(finite)) if survey and len(finite) else scale


def coordinate_ranges(source: Source, measure: Measure) -> np.ndarray:
    """Low and high of each coordinate of a point."""
    return np.column_stack([source.ranges(), *map(finite_range, measure.formula.leaves)])
