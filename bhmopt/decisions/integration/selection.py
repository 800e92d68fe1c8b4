"""Chooses the scenarios and the integration rule of one risk measure, and judges them. All in numbers."""

from dataclasses import dataclass, replace

import numpy as np

from bhmopt.decisions.integration.integrals import FINEST_RESOLUTION, Integrals, Rule, steepest_rotation
from bhmopt.decisions.integration.measures import Estimate, Measure
from bhmopt.decisions.integration.normals import Normals
from bhmopt.decisions.integration.unknowns import Numbers
from bhmopt.decisions.source import Source, current_point, current_values, finite_range
from bhmopt.scenarios.compression import compress, reweight, thin
from bhmopt.scenarios.quadrature import stretched_points

#: A predictor with this many members or fewer is not compressed.
FEW_MEMBERS = 12
#: On fresh survey points, which leaves room for the 1% that is promised between them.
_SURVEY_TOLERANCE = 7e-3
#: The finite-difference step, as a share of a range: well above the noise of a solved glass box.
_STEP = 2e-3
#: Three optima, over the last three rounds or so. Each costs scenarios.
_MATCHED_POINTS = 8
#: As a share of the draws' spread: a few dozen scenarios then overlap into a smooth distribution.
BANDWIDTH = 0.15
# A model may have no value in part of the box. What is not finite is dropped or reported, not warned of.
_quietly = np.errstate(all="ignore")


@dataclass(frozen=True)
class _Effort:
    """The most candidates, survey points and scenarios."""

    candidates: int
    points: int
    scenarios: int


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
    #: Why the measure has no finite value here, if it has none.
    obstacle: str = ""


class Selection:
    """Weighted members that reproduce a measure: to 1% over the inputs' ranges, and exactly at a few points.

    A point lists the predictor's inputs, then the values of the user's components in the measure's function.
    """

    @_quietly
    def __init__(self, source: Source, measure: Measure) -> None:
        self.source, self.measure = source, measure
        self.rule, self.bandwidth = Rule(), 0.0
        self.candidates, self.candidate_weights = np.arange(len(source.members)), source.weights
        self.rows, self.weights = self.candidates, self.candidate_weights
        self.matched: list[np.ndarray] = []
        #: Members whose equations had no solution at a matched point. Each gets a copy with no weight.
        self.guards = np.zeros(0, dtype=int)
        self._measure_ranges()
        probes = np.vstack([self.point(), self._survey(0, 7)])
        normals = self._normals(probes, None, source.weights)
        self._adapt_to(probes, normals)
        if len(self.candidates) > self.effort.candidates:
            responses = normals.mean.reshape(len(normals.mean), -1, order="F")
            self.candidates, self.candidate_weights = thin(responses, source.weights, self.effort.candidates)
        if not np.isnan(current_values(self._coordinates)).any():
            self.match_here(required=False)
        self.choose()

    @property
    def _coordinates(self) -> list:
        return [*self.source.inputs, *self.measure.formula.leaves]

    def point(self) -> np.ndarray:
        return current_point(self._coordinates, self.low, self.high)

    def prepared(self, normals: Normals) -> Normals:
        return normals.marginal(self.measure.formula.arguments).smoothed(self.bandwidth)

    @_quietly
    def on_scenarios(self) -> tuple[float, list[np.ndarray]]:
        """At the current point, the value of the block's expression, and those of its variables."""
        unknowns = Numbers()
        return float(self.measure.estimate(*self.at_point(), unknowns).value[0]), unknowns.values

    @_quietly
    def at_point(self) -> tuple[Integrals, list[np.ndarray]]:
        """The scenarios' Gaussians, and the leaves, at the current point."""
        return self._integrals(self.point()[None], self.rows, self.weights, self.rule)

    @_quietly
    def assess(self) -> Assessment:
        point, weights = self.point()[None], self.source.weights
        estimate, influence, scale = self._near_point()
        value = estimate.value[0]
        if not np.isfinite(influence).all():
            if not len(self._unsolved()):
                raise self.source.no_value(point[0], self.measure.name)
            in_model = self.on_scenarios()[0]
            return Assessment(in_model, in_model, np.inf, False, np.zeros(len(weights)))
        if self.by_rule:
            value = self._estimate(point, None, weights, _finer(self.rule)).value[0]
        in_model = self.on_scenarios()[0]
        error = abs(in_model - value) / scale
        slope_error = np.abs(self.weights @ _slopes(influence)[self.rows]).max(initial=0) / scale
        settled = error <= self.measure.tolerance and slope_error <= 4 * self.measure.tolerance
        noise = weights * influence[:, 0] * self.source.predictor.members_are_draws
        return Assessment(float(value), float(in_model), float(error), bool(settled), noise)

    @_quietly
    def match_here(self, *, required: bool = True) -> None:
        """Have the next choice match the measure and its slopes at the current point."""
        point = self.point()[None]
        if required and len(unsolved := self._unsolved()):
            self.guards = np.union1d(self.guards, unsolved[:: 1 + len(unsolved) // 8])
            return
        if self.by_rule and required:
            self._fit_rule(point, self.rows, self.weights, self.measure.tolerance / 2, 10_000)
        estimate, influence, scale = self._near_point()
        features = [influence[:, :1] / scale, 0.1 * _slopes(influence) / scale]
        features += [0.1 * companion()[:, :1] / scale for companion in estimate.companions]
        if self.bandwidth:
            # The smoothing depends on the members' mean and spread, so those must carry over too.
            normals = self._normals(point, None, self.source.weights)
            centre, between, _ = normals.moments
            scores = (normals.mean[:, 0] - centre) / np.sqrt(np.diagonal(between[0]) + 1e-300)
            features += [scores, scores**2 - self.source.weights @ scores**2]
        here = np.column_stack(features)[self.candidates]
        if np.isfinite(here).all():
            self.matched = [*self.matched, here][-_MATCHED_POINTS:]

    @_quietly
    def choose(self) -> None:
        """Compress on survey points, doubling them until the scenarios also hold on as many fresh ones."""
        if len(self.candidates) <= FEW_MEMBERS:
            return
        self._measure_ranges()
        exact = np.column_stack([np.zeros((len(self.candidates), 0)), *self.matched])
        # Candidates thinned from a larger posterior must first agree with it at the matched points.
        weights = reweight(self.candidate_weights, exact) if self.matched else self.candidate_weights
        count = 16 if (self.low < self.high).any() else 1
        fitted = self._survey_features(0, count, weights)
        while True:
            rows, self.weights = compress(fitted, exact, enough=_enough, limit=self.effort.scenarios)
            self.rows = self.candidates[rows]
            if count == 1 or count >= self.effort.points or len(rows) >= self.effort.scenarios:
                return
            fresh = self._survey_features(count, 2 * count, weights)
            error = np.abs(self.weights @ fresh[rows]).max(initial=0)
            if error <= _SURVEY_TOLERANCE * min(1, count / 128) ** 2:
                return
            fitted, count = np.column_stack([fitted, fresh]), 2 * count

    def _unsolved(self) -> np.ndarray:
        """The members with no copy yet whose equations have no solution at the current point."""
        if not self.source.predictor.needs_solve:
            return self.guards[:0]
        mean = self._normals(self.point()[None], None, self.source.weights).mean
        return np.setdiff1d(np.flatnonzero(~np.isfinite(mean).all(axis=(1, 2))), [*self.rows, *self.guards])

    def _measure_ranges(self) -> None:
        leaves = [finite_range(leaf) for leaf in self.measure.formula.leaves]
        self.low, self.high = np.column_stack([self.source.ranges(), *leaves])

    def _survey(self, start: int, stop: int) -> np.ndarray:
        return self.low + stretched_points(stop, len(self.low))[start:] * (self.high - self.low)

    def _adapt_to(self, probes: np.ndarray, normals: Normals) -> None:
        """Decide on smoothing, effort and rule from a first look at the whole posterior."""
        rows = np.unique(np.linspace(0, len(self.candidates) - 1, 48).astype(int))
        weights = self.source.weights[rows] / self.source.weights[rows].sum()
        _, between, within = (np.nan_to_num(moment) for moment in normals.moments)
        # Draws with next to no spread of their own would make every probability a staircase.
        bare = np.diagonal(within < (BANDWIDTH / 5) ** 2 * between, axis1=1, axis2=2).mean(axis=0) > 0.5
        if self.source.predictor.members_are_draws and len(normals.mean) > FEW_MEMBERS and bare.any():
            self.bandwidth = BANDWIDTH
        #: Whether some output takes only a few exact values.
        self.is_discrete = not (self.bandwidth or np.diagonal(within, axis1=1, axis2=2).any(axis=0).all())
        integrals, leaves = self._integrals(probes, rows, weights, self.rule)
        if not np.isfinite(integrals.normals.mean).all(axis=(0, 2)).any():
            raise self.source.no_value(probes[0], self.measure.name)
        self.measure = self.measure.scaled_to(integrals, leaves)
        if not np.isfinite(self.measure.estimate(integrals, leaves, Numbers()).value).any():
            raise self.source.no_value(probes[0], self.measure.name)
        self.by_rule = integrals.nodes > 0
        self.effort = _BY_RULE if self.by_rule else _CLOSED_FORM
        if self.source.predictor.needs_solve:
            self.effort = _BY_SOLVE
        if self.by_rule:
            self._fit_rule(probes, rows, weights, 3e-3, 3_000)

    def _fit_rule(
        self, points: np.ndarray, rows: np.ndarray, weights: np.ndarray, tolerance: float, budget: int
    ) -> None:
        """Raise the resolution until it meets `tolerance`, or the rows times the nodes pass `budget`."""
        integrals, leaves = self._integrals(points, rows, weights, self.rule)
        rotation = steepest_rotation(self.measure.function(leaves), integrals.normals)
        self.rule = replace(self.rule, rotation=rotation)
        while self.rule.resolution < FINEST_RESOLUTION:
            integrals, leaves = self._integrals(points, rows, weights, self.rule)
            coarse = self.measure.estimate(integrals, leaves, Numbers())
            if integrals.nodes * len(rows) > budget:
                return
            fine = self._estimate(points, rows, weights, _finer(self.rule))
            scale = self._scale(fine.value, fine.influence(), weights, survey=len(points) > 1)
            if not (np.abs(coarse.value - fine.value) > tolerance * scale).any():
                return
            self.rule = replace(self.rule, resolution=self.rule.resolution + 1)

    def _normals(self, points: np.ndarray, rows: np.ndarray | None, weights: np.ndarray) -> Normals:
        x = points[:, : len(self.source.inputs)]
        return self.source.normals(x, rows, weights).marginal(self.measure.formula.arguments)

    def _integrals(
        self, points: np.ndarray, rows: np.ndarray | None, weights: np.ndarray, rule: Rule
    ) -> tuple[Integrals, list[np.ndarray]]:
        normals = self._normals(points, rows, weights).smoothed(self.bandwidth)
        return Integrals(normals, rule), list(points.T[len(self.source.inputs) :])

    def _estimate(
        self, points: np.ndarray, rows: np.ndarray | None, weights: np.ndarray, rule: Rule
    ) -> Estimate:
        return self.measure.estimate(*self._integrals(points, rows, weights, rule), Numbers())

    def _scale(
        self, value: np.ndarray, influence: np.ndarray, weights: np.ndarray, survey: bool
    ) -> np.ndarray:
        scale = self.measure.error_scale(value, np.sqrt(weights @ influence**2))
        finite = scale[np.isfinite(scale)]
        return np.maximum(scale, self.measure.least_scale(finite)) if survey and len(finite) else scale

    def _near_point(self) -> tuple[Estimate, np.ndarray, float]:
        """On the whole posterior, here and a step along each range: estimate, influences and scale."""
        point, weights = self.point(), self.source.weights
        inward = np.where(point > (self.low + self.high) / 2, -1, 1)
        steps = np.diag(inward * _STEP * (self.high - self.low))[self.low < self.high]
        estimate = self._estimate(np.vstack([point, point + steps]), None, weights, self.rule)
        influence = estimate.influence()
        # A step may leave the region where the model has a value.
        influence = np.where(np.isfinite(influence).all(axis=0), influence, influence[:, :1])
        return estimate, influence, self._scale(estimate.value, influence, weights, survey=False)[0]

    def _survey_features(self, start: int, stop: int, weights: np.ndarray) -> np.ndarray:
        parts = [self._surveyed(first, min(first + 32, stop)) for first in range(start, stop, 32)]
        value, influence, *companions = (
            np.concatenate(pieces, axis=-1) for pieces in zip(*parts, strict=True)
        )
        scale = self._scale(value, influence, self.candidate_weights, survey=True)
        features = np.column_stack([influence / scale, *(0.05 * weak / scale for weak in companions)])
        # The model need not have a value everywhere in the box.
        features = features[:, np.isfinite(features).all(axis=0)]
        return features - weights @ features

    def _surveyed(self, start: int, stop: int) -> list[np.ndarray]:
        points, rule = self._survey(start, stop), self.rule

        def compute() -> list[np.ndarray]:
            estimate = self._estimate(points, self.candidates, self.candidate_weights, rule)
            return [estimate.value, estimate.influence(), *(weak() for weak in estimate.companions)]

        arrays = (points, self.candidates, np.zeros(0) if rule.rotation is None else rule.rotation)
        key = (self.measure.identity, self.bandwidth, rule.resolution, *(array.tobytes() for array in arrays))
        return self.source.surveys.remembered(key, compute)


def _finer(rule: Rule) -> Rule:
    return replace(rule, resolution=rule.resolution + 2)


def _slopes(influence: np.ndarray) -> np.ndarray:
    """Change over the whole of each range, at the local rate."""
    return (influence[:, 1:] - influence[:, :1]) / _STEP


def _enough(scenarios: int, error: float) -> bool:
    # The first few scenarios are cheap, and can save a round of refinement.
    return error < (2e-5 if scenarios < 16 else _SURVEY_TOLERANCE / 3)
