"""The risk measures, each written once for numbers and for Pyomo expressions."""

import itertools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import Any

import numpy as np
from scipy.special import logit, ndtri

from bhmopt.decisions.integration.integrals import Function, Integrals, Rule
from bhmopt.decisions.integration.joint import as_extreme
from bhmopt.decisions.integration.measure import (
    STANDARD_ERRORS,
    Axis,
    Estimate,
    Kernels,
    Measure,
    average_of,
    bind,
    location_and_spread,
)
from bhmopt.decisions.integration.normals import VARIANCE_FLOOR, Normals
from bhmopt.decisions.integration.piecewise import Affine, NoClosedForm
from bhmopt.decisions.integration.sampling import normal_scores, weighted_quantile
from bhmopt.decisions.integration.unknowns import Unknowns
from bhmopt.expressions import Formula
from bhmopt.expressions.algebra import is_number, plus
from bhmopt.expressions.formula import SOURCES, apply

#: A measure of values that are given as the output "".
VALUE = Formula((("argument", ""),), {"": 0})


@dataclass(frozen=True)
class Expectation(Measure):
    name = "expectation"

    def estimate(self, integrals: Integrals, leaves: Sequence[Any], unknowns: Unknowns) -> Estimate:
        terms, excesses = [], []
        for term, kink in self._terms:
            if kink is None or integrals.has_closed_form(bind(term, leaves)):
                terms.append(bind(term, leaves))
            else:
                weight, inside, rest = kink
                terms.append(bind(rest, leaves))
                excesses.append(weight * integrals.excess(bind(inside, leaves)))
        return average_of(integrals.normals, plus(integrals.mean(*terms), *excesses))

    def sliced(self, leaves: Sequence[Any]) -> Function:
        return bind(next((kink[1] for _, kink in self._terms if kink), self.formula), leaves)

    @cached_property
    def _terms(self) -> list[tuple[Formula, tuple[float, Formula, Formula] | None]]:
        """A sparse grid converges slowly across a kink, so with several outputs that is split off."""
        several = len(self.formula.arguments) > 1
        terms = ((self.formula.part(position), factor) for factor, position in self.formula.summands())
        return [(f if c == 1 else f.then("multiply", c), _kink(f, c) if several else None) for f, c in terms]


def _kink(formula: Formula, coefficient: float) -> tuple[float, Formula, Formula] | None:
    """w, g and h such that this multiple of an absolute value, maximum or minimum is w · max(g, 0) + h."""
    steps, (operation, *operands) = formula.steps, formula.steps[formula.results[""]]
    if operation == "abs":
        inside = formula.part(operands[0])
        return 2 * coefficient, inside, inside.then("multiply", -coefficient)
    if operation == "where" and steps[operands[0]][0] in ("less", "less_equal"):
        low, high = steps[operands[0]][1:]
        if set(operands[1:]) == {low, high}:
            gap = replace(formula, steps=(*steps, ("negative", low), ("add", high, len(steps))))
            weight = coefficient if operands[1] == high else -coefficient
            return weight, gap.part(len(steps) + 1), formula.part(operands[2]).then("multiply", coefficient)
    return None


@dataclass(frozen=True)
class Mean(Expectation):
    name = "mean"


@dataclass(frozen=True)
class Std(Measure):
    name = "std"

    def estimate(self, integrals: Integrals, leaves: Sequence[Any], unknowns: Unknowns) -> Estimate:
        xp, function = integrals.xp, self.function(leaves)
        means = xp.named("member_mean", integrals.mean(function))
        # Moments are taken about the first member's mean, which keeps the digits and is a short expression.
        origin = means[0]
        shift = average_of(integrals.normals, means - origin)
        square = average_of(integrals.normals, integrals.mean(lambda y, xp: (function(y, xp) - origin) ** 2))
        std = xp.sqrt(square.value - shift.value**2 + VARIANCE_FLOOR)

        def influence() -> np.ndarray:
            return (square.influence() - 2 * shift.value * shift.influence()) / (2 * std)

        return Estimate(std, influence, (shift.influence,))

    def of_sample(self, values: np.ndarray, weights: np.ndarray) -> tuple[float, np.ndarray]:
        squares = (values - weights @ values) ** 2
        std = np.sqrt(weights @ squares)
        return float(std), squares / (2 * std + 1e-300)

    def of_one_run(self, values: np.ndarray) -> np.ndarray:
        return 0 * values


@dataclass(frozen=True)
class Probability(Measure):
    name = "probability"
    tolerance = 1e-2
    is_probability = has_threshold = jumps = True

    def function(self, leaves: Sequence[Any]) -> Function:
        return bind(self.formula.margin(), leaves)

    def estimate(self, integrals: Integrals, leaves: Sequence[Any], unknowns: Unknowns) -> Estimate:
        summands = integrals.probability(
            bind(self.formula, leaves),
            self.function(leaves),
            # That matters where a function is flat on its boundary.
            strict=any(is_strict for _, is_strict in self._inequalities(self.formula.results[""])),
            compositions=[(bind(outer, leaves), bind(inner, leaves)) for outer, inner in self._compositions],
        )
        return average_of(integrals.normals, summands)

    @cached_property
    def _compositions(self) -> list[tuple[Formula, Formula]]:
        return self.formula.compositions()

    def _inequalities(self, position: int, negated: bool = False) -> list[tuple[int, bool]]:
        """The position of each that a step joins, and whether it leaves out its boundary."""
        operation, *operands = self.formula.steps[position]
        if not operation.startswith("logical"):
            return [(position, (operation == "less") != negated)]
        negated ^= operation == "logical_not"
        return [each for operand in operands for each in self._inequalities(operand, negated)]

    def error_scale(self, value: np.ndarray, spread: np.ndarray) -> np.ndarray:
        return np.maximum(np.minimum(value, 1 - value), 1e-6)

    def least_scale(self, scales: np.ndarray) -> float:
        return 0.1

    def sampling_range(self, values: np.ndarray, weights: np.ndarray, claimed: float) -> tuple[float, float]:
        error = _share_error(np.clip(claimed, 0, 1), len(values))
        return weights @ values - error, weights @ values + error

    def scale_on_stairs(
        self, value: float, scale: float, step: float, value_of: Callable[[Measure], float]
    ) -> float:
        return max(min(value, 1 - value), 1.01 * step / self.tolerance)

    def safe_side(self, value: float) -> float:
        return 0.0 if value in (0, 1) else np.sign(0.5 - value)

    def correction(self, smoothed: float, exact: float, least: float, axis: Axis | None) -> float:
        before, after = logit(np.clip([smoothed, exact], least, 1 - least))
        return after - before

    def corrected(self, value: Any, correction: float, axis: Axis | None, xp: Any) -> Any:
        value = xp.named("uncorrected", value)
        odds = float(np.exp(correction))
        return odds * value / (1 + (odds - 1) * value)

    def compared(self, computed: Sequence[Any]) -> list[Any]:
        sides = (self.formula.steps[position][1:] for position in self._comparisons())
        return [computed[left] - computed[right] for left, right in sides]

    def on_kernels(self, normals: Normals, kernels: Sequence[Kernels], unknowns: Unknowns) -> Estimate:
        xp = normals.xp
        holds = {}
        for position, (_, _, margin) in zip(self._comparisons(), kernels, strict=True):
            std = xp.named("kernel_std", xp.sqrt(xp.abs(margin.covariance[..., 0, 0]) + VARIANCE_FLOOR))
            holds[position] = xp.normal_cdf(-margin.mean[..., 0] / std)
        for position, (operation, *operands) in enumerate(self.formula.steps):
            if operation.startswith("logical") and all(operand in holds for operand in operands):
                a, b = holds[operands[0]], holds[operands[-1]]
                joined = {"logical_and": a * b, "logical_or": 1 - (1 - a) * (1 - b), "logical_not": 1 - a}
                holds[position] = joined[operation]
        return average_of(normals, holds[self.formula.results[""]])

    def _comparisons(self) -> list[int]:
        return sorted(dict(self._inequalities(self.formula.results[""])))


def _share_error(share: float, count: int) -> float:
    """The most by which a sample of `count` can miss this `share` of its distribution."""
    return STANDARD_ERRORS * (np.sqrt(share * (1 - share) / count) + 1 / count)


@dataclass(frozen=True)
class TailMeasure(Measure):
    """It rests on the threshold t with P(f ≤ t) = level, as t = location + spread · score.

    The score barely moves with the inputs, so its equation stays well conditioned far from the start.
    """

    level: float = 0.5
    #: A typical standard deviation of the function.
    scale: float = 1.0
    has_threshold = True

    @property
    def identity(self) -> Hashable:
        return super().identity, self.level

    def threshold_among(self, values: np.ndarray, weights: np.ndarray) -> float:
        return float(weighted_quantile(values, weights, self.level))

    def scaled_to(self, integrals: Integrals, leaves: Sequence[Any]) -> "Measure":
        matched = integrals.normals.matched()
        _, spread = location_and_spread(self.function(leaves), matched)
        scale = np.nanmax(spread) if plateaus_of(self, integrals, leaves) else np.nanmedian(spread)
        return replace(self, scale=float(scale) if scale > 1e-25 else 1.0)

    def quantile(self, integrals: Integrals, leaves: Sequence[Any], unknowns: Unknowns) -> Estimate:
        function, normals = self.function(leaves), integrals.normals
        line = _as_line(function, integrals)
        if line and len(normals.weights) == 1:
            location, spread = location_and_spread(function, normals)
            value = location + float(ndtri(self.level)) * spread
            return Estimate(value, lambda: np.zeros((1, len(value))))
        return self._pinned(integrals, leaves, unknowns, line)

    def _along_axis(self, kernels: Kernels, unknowns: Unknowns) -> Estimate:
        """The quantile on the kernels' own scale."""
        return TailMeasure(VALUE, self.level).quantile(Integrals(kernels.normals, Rule()), [], unknowns)

    def _pinned(
        self, integrals: Integrals, leaves: Sequence[Any], unknowns: Unknowns, line: Affine | None
    ) -> Estimate:
        xp, average, function = integrals.xp, integrals.normals.average, self.function(leaves)
        matched = integrals.normals.matched()
        plateaus = [] if line else plateaus_of(self, integrals, leaves)
        # Deep inside a plateau the function has no spread of its own.
        location, spread = location_and_spread(function, matched, 0.05 * self.scale * bool(plateaus))

        def threshold(score: Any) -> tuple[Any, Any]:
            # Where f is constant the CDF jumps. The threshold waits there, for one unit of the
            # score, while a growing share of the jump is counted, so that every level has a root.
            t, share = xp.named("threshold", location + spread * score), 1.0
            for plateau in plateaus:
                before = xp.less(t, plateau)
                share = xp.where(before, share, xp.minimum((t - plateau) / spread, 1.0))
                t = xp.named("threshold", xp.where(before, t, xp.maximum(t - spread, plateau)))
            return t, xp.named("share", share)

        def below(score: Any) -> Any:
            t, share = threshold(score)
            if line and is_number(line.scale):
                # The usual case, for which finding the pieces at every trial would take most of the time.
                along = integrals.normals.score(line.direction, (t - line.offset) / line.scale)
                return xp.normal_cdf(along if line.scale > 0 else -along)

            def probability(strict: bool) -> Any:
                return integrals.probability(
                    lambda y, xp: (xp.less if strict else xp.less_equal)(function(y, xp), t),
                    lambda y, xp: function(y, xp) - t,
                    strict=strict,
                )

            if not plateaus:
                return probability(False)
            return share * probability(False) + (1 - share) * probability(True)

        def log_odds_gap(score: Any) -> Any:
            balance = xp.named("balance", 2 * average(below(score)) - 1)
            log_odds = 2 * xp.arctanh(balance) - float(logit(self.level))
            # Where the probability is 0 or 1 to rounding, a slope still points the way back.
            ramp = xp.sqrt(score**2 + 1)
            beyond = xp.where(xp.less(balance, 0.0), -50 + 10 * (score - ramp), 50 + 10 * (score + ramp))
            return xp.where(xp.less(xp.abs(balance), 1 - 1e-13), log_odds, beyond)

        score = unknowns.root(log_odds_gap, float(ndtri(self.level)))
        value = threshold(score)[0]

        @cache
        def nearby() -> tuple[np.ndarray, np.ndarray, np.ndarray]:
            """Each member's probability and its gain in a small step, and the threshold's slope."""
            step, summands = 1e-3, below(score)
            gains = below(score + step) - summands
            return summands, gains, (threshold(score + step)[0] - value) / np.maximum(average(gains), 1e-12)

        def influence() -> np.ndarray:
            summands, _, rise = nearby()
            return (average(summands) - summands) * rise

        def largest_scale() -> np.ndarray:
            # At this scale the tolerance is 1% of the risk. On a plateau the level sets no scale.
            return np.where(nearby()[2] > 0, 10 * min(self.level, 1 - self.level) * nearby()[2], np.inf)

        return Estimate(value, influence, largest_scale=largest_scale, densities=lambda: nearby()[1])


@dataclass(frozen=True)
class Quantile(TailMeasure):
    name = "quantile"
    jumps = True

    def estimate(self, integrals: Integrals, leaves: Sequence[Any], unknowns: Unknowns) -> Estimate:
        return self.quantile(integrals, leaves, unknowns)

    def of_sample(self, values: np.ndarray, weights: np.ndarray) -> tuple[float, np.ndarray]:
        return self.threshold_among(values, weights), values

    def sampling_range(self, values: np.ndarray, weights: np.ndarray, claimed: float) -> tuple[float, float]:
        error = _share_error(self.level, len(values))
        low, high = weighted_quantile(values, weights, self.level + np.array([-error, error]))
        return low if self.level > error else -np.inf, high if self.level + error < 1 else np.inf

    def of_grid(self, values: np.ndarray, weights: np.ndarray) -> float:
        return float(np.interp(ndtri(self.level), *normal_scores(values, weights)))

    def scale_on_stairs(
        self, value: float, scale: float, step: float, value_of: Callable[[Measure], float]
    ) -> float:
        # The tolerance is then at most 1% of the risk, but at least a quarter of a stair.
        risk = min(self.level, 1 - self.level)
        reach = max(risk / 2, 2 * step)
        levels = np.clip([self.level - reach, self.level + reach], 1e-3 * risk, 1 - 1e-3 * risk)
        low, high = (value_of(replace(self, level=level)) for level in levels.tolist())
        rise = (high - low) / np.ptp(levels)
        return max(min(scale, 10 * risk * rise), 250 * step * rise) or scale

    def safe_side(self, value: float) -> float:
        return np.sign(self.level - 0.5)

    def correction(self, smoothed: float, exact: float, least: float, axis: Axis | None) -> float:
        return axis.scaled(exact) - axis.scaled(smoothed) if axis else exact - smoothed

    def corrected(self, value: Any, correction: float, axis: Axis | None, xp: Any) -> Any:
        return axis.unscaled(axis.scaled(value, xp) + correction, xp) if axis else value + correction

    def on_kernels(self, normals: Normals, kernels: Sequence[Kernels], unknowns: Unknowns) -> Estimate:
        scaled = self._along_axis(kernels[0], unknowns)
        axis = kernels[0].axis
        value = axis.unscaled(scaled.value, normals.xp)
        return Estimate(value, lambda: axis.width * np.cosh(scaled.value) * scaled.influence())


@dataclass(frozen=True)
class CVaR(TailMeasure):
    """t + E max(f − t, 0) / (1 − level), at the quantile t."""

    name = "cvar"

    def estimate(self, integrals: Integrals, leaves: Sequence[Any], unknowns: Unknowns) -> Estimate:
        quantile = self.quantile(integrals, leaves, unknowns)
        function = self.function(leaves)
        threshold = integrals.xp.named("threshold", quantile.value)
        beyond = integrals.excess(lambda y, xp: function(y, xp) - threshold)
        excess = average_of(integrals.normals, beyond / (1 - self.level))
        value = threshold + excess.value
        return Estimate(value, excess.influence, (quantile.influence,), densities=quantile.densities)

    def of_sample(self, values: np.ndarray, weights: np.ndarray) -> tuple[float, np.ndarray]:
        threshold = self.threshold_among(values, weights)
        return super().of_sample(threshold + np.maximum(values - threshold, 0) / (1 - self.level), weights)

    def on_kernels(self, normals: Normals, kernels: Sequence[Kernels], unknowns: Unknowns) -> Estimate:
        xp = normals.xp
        values, axis, gaussians = kernels[0]
        scaled = self._along_axis(kernels[0], unknowns).value
        threshold = axis.unscaled(scaled, xp)
        std = xp.sqrt(gaussians.covariance[..., 0, 0] + VARIANCE_FLOOR)
        in_tail = xp.normal_cdf((gaussians.mean[..., 0] - scaled) / std) / (1 - self.level)
        excess = average_of(normals, (values - threshold) * in_tail)
        return Estimate(threshold + excess.value, excess.influence)


def _as_line(function: Function, integrals: Integrals) -> Affine | None:
    """The function, if it is linear in outputs that have no log link."""
    if integrals.normals.logarithmic.any() or as_extreme(function, integrals.normals):
        return None
    try:
        (_, first), *others = integrals.pieces(function).merged()
    except NoClosedForm:
        return None
    return None if others or first.products or first.affine.direction is None else first.affine


def plateaus_of(measure: Measure, integrals: Integrals, leaves: Sequence[Any]) -> list[Any]:
    """The values that the function may hold over a whole region of the outputs, in rising order."""
    xp = integrals.xp
    if as_extreme(measure.function(leaves), integrals.normals):
        return []
    try:
        pieces = integrals.pieces(measure.function(leaves)).merged()
        found = [q.affine.offset for _, q in pieces if q.is_constant]
    except NoClosedForm:
        formula = measure.formula.margin() if measure.is_probability else measure.formula
        found = _constant_branches(formula, leaves, xp)
    found = list({value if np.isscalar(value) else id(value): value for value in found}.values())
    # Their order can depend on the user's variables, so they are sorted by exchanges.
    for i, j in itertools.combinations(range(len(found)), 2):
        found[i], found[j] = xp.minimum(found[i], found[j]), xp.maximum(found[i], found[j])
    return [xp.named("plateau", value) for value in found]


def _constant_branches(formula: Formula, leaves: Sequence[Any], xp: Any) -> list[Any]:
    values: list[list[Any]] = []
    for operation, *operands in formula.steps:
        if operation == "leaf":
            values.append([leaves[operands[0]]])
        elif operation in SOURCES:
            values.append(operands if operation == "constant" else [])
        elif operation == "where" and not values[operands[0]]:
            values.append(values[operands[1]] + values[operands[2]])
        else:
            choices = itertools.product(*(values[operand] for operand in operands))
            values.append([apply(operation, choice, xp) for choice in choices])
    return values[formula.results[""]]
