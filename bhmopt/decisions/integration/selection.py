"""Chooses the scenarios of one risk measure, and judges them. All in numbers."""

from collections.abc import Hashable
from copy import copy
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from bhmopt.decisions.integration.approximation import FEW_MEMBERS, Approximation, coordinate_ranges
from bhmopt.decisions.integration.measure import Estimate, Measure
from bhmopt.decisions.integration.normals import Normals
from bhmopt.decisions.integration.unknowns import Numbers
from bhmopt.decisions.source import Source, Surveys, current_values
from bhmopt.numerics.compression import compress, rebalance, reweight, thin

#: On fresh survey points, which leaves room for the 1% that is promised between them.
_SURVEY_TOLERANCE = 7e-3
#: A shortlist's error adds to that of the scenarios which are chosen from it.
_SHORTLIST_SHARE = 0.2
#: The finite-difference step, as a share of a range: well above the noise of a solved glass box.
_STEP = 2e-3
#: Three optima, over the last three rounds or so. Each costs scenarios.
_MATCHED_POINTS = 8
#: Scenarios beyond one for each decision, with which new weights can nearly always match an optimum.
_SPARE_SCENARIOS = 8
#: Members are narrow if, in effect, under one in this many has any density at a threshold.
_NARROW = 4
# A model may have no value in part of the box. What is not finite is dropped or reported, not warned of.
_quietly = np.errstate(all="ignore")


@dataclass(frozen=True)
class _Effort:
    """The most candidates, survey points and scenarios."""

    candidates: int
    points: int
    scenarios: int


# Each keeps the choice of scenarios to about a second.
_CLOSED_FORM, _BY_RULE, _BY_SOLVE = _Effort(4096, 512, 200), _Effort(1024, 128, 80), _Effort(500, 32, 40)


@dataclass(frozen=True)
class Assessment:
    """A risk measure at the current point."""

    whole_posterior: float
    in_model: float
    #: The gap between the two, as a share of the value or, for a probability, of the risk.
    error: float
    #: Whether the value, and its slope, are as close as a solution needs.
    settled: bool
    #: Each draw's share of the sampling error; their root sum of squares is the Monte Carlo error.
    noise: np.ndarray
    #: What `error` is relative to.
    scale: float
    #: Why the measure has no finite value here, if it has none.
    obstacle: str = ""


class Selection(Approximation):
    """Weighted members that give a measure to 1% over the inputs' ranges, and exactly at a few points"""

    @_quietly
    def __init__(self, source: Source, measure: Measure) -> None:
        super().__init__(source, measure, *source.affordable(_BY_SOLVE.candidates))
        self.rows, self.weights = self.candidates, self.candidate_weights
        #: Members whose equations had no solution at a matched point. Each gets a copy with no weight.
        self.guards = np.zeros(0, dtype=int)
        #: The true value less the block's, at the last point that was matched.
        self.last_gap = 0.0
        #: The scenarios' survey features, and what they were made with. New weights must keep them.
        self.surveyed: tuple[np.ndarray, Hashable] = np.zeros((0, 0)), None
        #: Values on the scenarios. Copies share them, as a solve asks again and again at the same points.
        self.recent = Surveys()
        probes = np.vstack([self.point(), self._survey(0, 7)])
        normals = self._normals(probes, self.candidates, self.candidate_weights)
        self._adapt_to(probes, normals)
        self.effort = _BY_RULE if self.is_dear else _CLOSED_FORM
        if source.is_dear:
            self.effort = _BY_SOLVE
        if len(self.candidates) > self.effort.candidates:
            responses = normals.mean.reshape(len(normals.mean), -1, order="F")
            self.candidates, self.candidate_weights = thin(responses, source.weights, self.effort.candidates)
        self.first_point = current_values(self._coordinates)
        is_set = not np.isnan(self.first_point).any()
        if self.is_joint or (self.draws and (is_set or measure.is_probability)):
            self._fit_to(self._telling_point(is_set))
        if is_set:
            self._match_features()
        whole = self.candidates, self.candidate_weights
        self.candidates, self.candidate_weights = self._shortlist() or whole
        self.choose()
        self.candidates, self.candidate_weights = whole

    @classmethod
    def of(cls, source: Source, measure: Measure) -> "Selection":
        """A new one or, if another entry of an indexed block has the same ranges, a copy of that one's."""
        ranges = coordinate_ranges(source, measure)
        first = source.surveys.remembered((measure.identity, ranges.tobytes()), partial(cls, source, measure))
        if first.source is source and first.measure.formula is measure.formula:
            return first
        if first.is_local or first.source.is_dear:
            return cls(source, measure)
        twin = copy(first)
        twin.source, twin.measure = source, replace(first.measure, formula=measure.formula)
        here = current_values(twin._coordinates)
        if not (np.isnan(here).any() or np.array_equal(here, first.first_point)):
            twin.matched = []
            twin._match_features()
            twin.choose()
        return twin

    @property
    def form(self) -> Hashable:
        """Equal for selections whose blocks differ only in their Params: the weights and the joint factor."""
        return self.rule.form, self.smoothing, self.rows.tobytes(), self.guards.tobytes()

    @_quietly
    def on_scenarios(self) -> tuple[float, list[np.ndarray]]:
        """At the current point, the value of the block's expression, and those of its variables."""

        def compute() -> tuple[float, list[np.ndarray]]:
            unknowns = Numbers()
            normals, leaves = self.at_point()
            estimate = self.smoothing.estimate(self.measure, normals, self.rule, leaves, unknowns)
            return float(estimate.value[0]), unknowns.values

        key = self.form, self.weights.tobytes(), self.rule.joint_factor, self.point().tobytes()
        return self.recent.remembered(key, compute)

    @_quietly
    def at_point(self) -> tuple[Normals, list[np.ndarray]]:
        """The scenarios' Gaussians, and the leaves, at the current point."""
        point = self.point()[None]
        return self._normals(point, self.rows, self.weights), self._leaves(point)

    @_quietly
    def assess(self) -> Assessment:
        point, weights = self.point()[None], self.source.weights
        estimate, influence, slope_scale, scale = self._near_point()
        in_model = self.on_scenarios()[0]
        if not np.isfinite(influence).all():
            if not len(self._unsolved()):
                raise self.source.no_value(point[0], self.measure.name)
            return Assessment(in_model, in_model, np.inf, False, np.zeros(len(weights)), np.inf)
        value = estimate.value[0]
        if self.is_local or self.by_rule:
            value, scale = self._true_value(point, self._normals(point), scale)
        error = abs(in_model - value) / scale
        slope_error = np.abs(self.weights @ _slopes(influence)[self.rows]).max(initial=0) / slope_scale
        settled = self._is_close(in_model, value, scale) and slope_error <= 4 * self.measure.tolerance
        noise = weights * influence[:, 0] * self.source.predictor.members_are_draws
        noise = self.source.predictor.by_draw(noise)
        return Assessment(float(value), float(in_model), float(error), bool(settled), noise, float(scale))

    def _is_close(self, in_model: float, value: float, scale: float) -> bool:
        """Within the tolerance and, on a staircase, on the side of less risk."""
        margin, gap = self.margin(value, scale), in_model - value
        return abs(gap) / scale <= self.measure.tolerance and margin * (gap + 1e-4 * margin) >= 0

    @_quietly
    def match_here(self) -> None:
        """Have the next choice match the measure and its slopes at the current point."""
        point = self.point()[None]
        if len(unsolved := self._unsolved()):
            self.guards = np.union1d(self.guards, unsolved[:: 1 + len(unsolved) // 8])
            return
        if not self.draws and self._makes_stairs(normals := self._normals(point)):
            # The members overlap in most of the box, but not where the optimum has turned out to be.
            self._adapt_to(point, normals)
        if self.is_local:
            self._refit(point, self.assess())
        if self.by_rule:
            self._fit_rule(point, self.at_point()[0], self.measure.tolerance / 2, 10_000)
        self._match_features()

    def _refit(self, point: np.ndarray, before: Assessment) -> None:
        """Fit the local constants again."""
        if (
            self.target
            and self.last_gap  # the value has been fitted at an optimum before
            and not before.settled
            and self._is_close(before.in_model, before.whole_posterior, before.scale)
        ):
            # Only the slopes are off. A new value would move the optimum, and so put them off again.
            self.target = point, before.in_model, self.target[2]
            return
        gap, self.last_gap = self.last_gap, before.whole_posterior - before.in_model
        self.last_gap += self.margin(before.whole_posterior, before.scale)
        self._fit_to(point)
        if self.target and gap * self.last_gap < 0 and before.error < 25 * self.measure.tolerance:
            # The last correction overshot, as it does where the stairs are steeper than their average.
            self.target = point, before.in_model + self.last_gap / 2, self.target[2]

    @_quietly
    def _match_features(self) -> None:
        estimate, influence, scale, value_scale = self._near_point()
        weights = self.source.weights
        features = [influence[:, :1] / value_scale, 0.1 * _slopes(influence) / scale]
        features += [0.1 * companion()[:, :1] / scale for companion in estimate.companions]
        if estimate.densities and not self.draws:
            # Narrow scenarios leave gaps, anywhere in which the threshold would have the right probability.
            densities = np.broadcast_to(estimate.densities(), influence.shape)[:, :1]
            ratios = densities / (weights @ densities)
            if weights @ densities > 1e-100 and weights @ ratios**2 > _NARROW:
                features.append(0.1 * (ratios - 1))
        here = np.column_stack(features + [moment[:, :1] for moment in _kernel_moments(estimate, weights)])
        if not np.isfinite(here).all():
            return
        self.matched = [*self.matched, here][-_MATCHED_POINTS:]
        squares = influence[self.candidates, 0] ** 2
        # A far tail rests on a few draws, which a subsample may lack.
        if len(squares) < len(weights) and squares.sum() ** 2 <= 20 * (squares**2).sum() and influence.any():
            extra, extra_weights = thin(influence[:, :1], weights, 128)
            self.candidates, places = np.unique(np.append(self.candidates, extra), return_inverse=True)
            shares = np.append(3 * self.candidate_weights, extra_weights) / 4
            self.candidate_weights = np.bincount(places, shares)

    @_quietly
    def choose(self) -> None:
        if len(self.candidates) > FEW_MEMBERS and not self._reweighted():
            self._compress()
        if self.target is not None:
            point, exact, least = self.target
            self.smoothing = replace(self.smoothing, correction=0.0)
            smoothed = self._estimate(point, self._normals(point, self.rows, self.weights)).value[0]
            self.smoothing = self.smoothing.matching(self.measure, smoothed, exact, least)

    @property
    def _exact_features(self) -> np.ndarray:
        return np.column_stack([np.zeros((len(self.source.weights), 0)), *self.matched])

    @property
    def _survey_basis(self) -> Hashable:
        """What the features of a survey depend on."""
        smoothing = replace(self.smoothing, correction=0.0)
        return self.low.tobytes(), self.high.tobytes(), self.rule.form, smoothing

    def _reweighted(self) -> bool:
        """Whether new weights will do for the present scenarios. The block's expressions then stay."""
        self.low, self.high = coordinate_ranges(self.source, self.measure)
        features, basis = self.surveyed
        if basis != self._survey_basis:
            return False
        allowed = max(_SURVEY_TOLERANCE, 1.2 * np.abs(self.weights @ features).max(initial=0))
        weights = rebalance(features, self._exact_features[self.rows], allowed)
        self.weights = self.weights if weights is None else weights
        return weights is not None

    def _shortlist(self) -> tuple[np.ndarray, np.ndarray] | None:
        """Candidates that hold over the ranges of all entries of an indexed block, from its third one on."""
        surveys, inputs = self.source.surveys, len(self.source.inputs)
        is_many = len(self.candidates) > 2 * self.effort.scenarios
        if self.effort is not _CLOSED_FORM or self.is_local or not is_many:
            return None
        leaves = np.array([self.low[inputs:], self.high[inputs:]])
        asked = surveys.remembered(key := ("asked", self.measure.identity, leaves.tobytes()), list)
        asked.append(None)
        if len(asked) < 3:
            return None

        def over_all() -> Selection | None:
            wide = copy(self)
            ranges = np.array([source.ranges() for source in [self.source, *surveys.sources]])
            wide.low, wide.high = np.hstack([[ranges.min(axis=(0, 1)), ranges.max(axis=(0, 1))], leaves])
            wide.matched = []
            return wide if wide._compress(_SHORTLIST_SHARE) and len(wide.rows) > FEW_MEMBERS else None

        wide = surveys.remembered(("shortlist", key), over_all)
        is_inside = wide and (wide.low <= self.low).all() and (self.high <= wide.high).all()
        return (wide.rows, wide.weights) if is_inside else None

    def _compress(self, share: float = 1.0) -> bool:
        """On survey points, doubling them until the scenarios also hold on as many fresh ones.

        Returns whether they did, to this `share` of the usual tolerance.
        """
        exact = self._exact_features[self.candidates]
        # Candidates thinned from a larger posterior must first agree with it at the matched points.
        weights = reweight(self.candidate_weights, exact) if self.matched else self.candidate_weights
        count = 16 if (self.low < self.high).any() else 1
        fitted = self._survey_features(0, count, weights)
        # The weights need some freedom to match a value and its slopes later.
        fewest, tolerance = _SPARE_SCENARIOS + int((self.low < self.high).sum()), share * _SURVEY_TOLERANCE

        def enough(scenarios: int, error: float) -> bool:
            return error < (2e-5 if scenarios < fewest / share else tolerance / 3)

        while True:
            rows, self.weights = compress(fitted, exact, enough=enough, limit=self.effort.scenarios)
            self.rows, self.surveyed = self.candidates[rows], (fitted[rows], self._survey_basis)
            if count == 1 or count >= self.effort.points or len(rows) >= self.effort.scenarios:
                return False
            fresh = self._survey_features(count, 2 * count, weights)
            error = np.abs(self.weights @ fresh[rows]).max(initial=0)
            if error <= tolerance * min(1, count / 128) ** 2:
                return True
            fitted, count = np.column_stack([fitted, fresh]), 2 * count

    def _unsolved(self) -> np.ndarray:
        """The members with no copy yet whose equations have no solution at the current point."""
        if not self.source.is_dear:
            return self.guards[:0]
        mean = self._normals(self.point()[None]).mean
        return np.setdiff1d(np.flatnonzero(~np.isfinite(mean).all(axis=(1, 2))), [*self.rows, *self.guards])

    def _near_point(self) -> tuple[Estimate, np.ndarray, float, float]:
        """On all members, here and a step along each range: estimate, influences, and the errors' scales.

        The first scale is for slopes, and the second for the value.
        """
        point = self.point()
        inward = np.where(point > (self.low + self.high) / 2, -1, 1)
        steps = np.diag(inward * _STEP * (self.high - self.low))[self.low < self.high]
        points = np.vstack([point, point + steps])
        estimate = self._estimate(points, normals := self._normals(points))
        influence = estimate.influence()
        # A step may leave the region where the model has a value.
        influence = np.where(np.isfinite(influence).all(axis=0), influence, influence[:, :1])
        least = self._least_spread(points, normals)
        scale = self._scale(estimate.value, influence, normals.weights, False, least)[0]
        return estimate, influence, scale, min(scale, np.ravel(estimate.largest_scale())[0])

    def _survey_features(self, start: int, stop: int, weights: np.ndarray) -> np.ndarray:
        parts = [self._surveyed(first, min(first + 32, stop)) for first in range(start, stop, 32)]
        value, influence, kernels, *companions = map(np.hstack, zip(*parts, strict=True))
        scale = self._scale(value, influence, self.candidate_weights, survey=True)
        weak = (0.05 * companion / scale for companion in companions)
        features = np.column_stack([influence / scale, 0.02 * kernels, *weak])
        # The model need not have a value everywhere in the box.
        features = features[:, np.isfinite(features).all(axis=0)]
        return features - weights @ features

    def _surveyed(self, start: int, stop: int) -> list[np.ndarray]:
        rows, weights = self.candidates, self.candidate_weights

        def compute() -> list[np.ndarray]:
            points = self._survey(start, stop)
            estimate = self._estimate(points, self._normals(points, rows, weights))
            kernels = np.column_stack([np.zeros((len(rows), 0)), *_kernel_moments(estimate, weights)])
            companions = (companion() for companion in estimate.companions)
            return [estimate.value, estimate.influence(), kernels[:, ::4], *companions]

        key = self.measure.identity, self._survey_basis, self.rule.joint_factor, start, stop
        return self.source.surveys.remembered((key, rows.tobytes(), weights.tobytes()), compute)


def _kernel_moments(estimate: Estimate, weights: np.ndarray) -> list[np.ndarray]:
    """Features (members, points) that keep the mean and the spread of whatever is smoothed."""
    features = []
    for values in estimate.smoothed:
        gaps = values - weights @ values
        scores = gaps / np.sqrt(weights @ gaps**2 + 1e-300)
        features += [scores, scores**2 - weights @ scores**2]
    return features


def _slopes(influence: np.ndarray) -> np.ndarray:
    """Change over the whole of each range, at the local rate."""
    return (influence[:, 1:] - influence[:, :1]) / _STEP
