"""The risk measures, each written once for numbers and for Pyomo expressions."""

import itertools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import Any, ClassVar

import numpy as np
from scipy.special import logit, ndtri

from bhmopt.decisions.integration.closed_form import is_log_output
from bhmopt.decisions.integration.integrals import Function, Integrals, Rule
from bhmopt.decisions.integration.joint import Limits, as_extreme
from bhmopt.decisions.integration.normals import VARIANCE_FLOOR, Normals
from bhmopt.decisions.integration.piecewise import Affine, NoClosedForm
from bhmopt.decisions.integration.unknowns import Unknowns
from bhmopt.expressions import Formula
from bhmopt.expressions.algebra import plus
from bhmopt.expressions.formula import SOURCES, apply

_KINKED = ("less", "less_equal", "abs", "ceil", "floor")


@dataclass(frozen=True)
class Estimate:
    """A measure's value at each point."""

    value: np.ndarray
    #: Gives (members, points): reweighting the members moves the value by the weighted sum of these.
    influence: Callable[[], np.ndarray]
    #: Influences on whatever the value depends on only to second order. Scenarios must keep these too.
    companions: tuple[Callable[[], np.ndarray], ...] = ()
    #: Values (members, points) whose mean and spread set a smoothing kernel. Scenarios must keep those.
    smoothed: tuple[np.ndarray, ...] = ()
    #: Gives the most that errors may be relative to, where a small error in the value is a large one in risk.
    largest_scale: Callable[[], Any] = lambda: np.inf
    #: For a threshold, gives each member's density there, up to a factor for each point.
    densities: Callable[[], np.ndarray] | None = None


@dataclass(frozen=True)
class Measure:
    """A statistic of `formula`, a function of the outputs and of `leaves`, one array of values each."""

    formula: Formula
    name: ClassVar[str]
    #: The error against the whole posterior that a solution may have, relative to `error_scale`.
    tolerance: ClassVar[float] = 1e-3

    @property
    def identity(self) -> Hashable:
        """Equal for measures that are the same function of their outputs and leaves."""
        return self.name, getattr(self, "level", None), self.formula.steps

    @property
    def has_steps(self) -> bool:
        """Whether it, or its slope, jumps as one exact value after another crosses a threshold."""
        return hasattr(self, "level") or any(step[0] in _KINKED for step in self.formula.steps)

    def estimate(self, integrals: Integrals, leaves: Sequence[Any], unknowns: Unknowns) -> Estimate:
        raise NotImplementedError

    def function(self, leaves: Sequence[Any]) -> Function:
        """The real-valued function that the measure is about."""
        return _bind(self.formula, leaves)

    def sliced(self, leaves: Sequence[Any]) -> Function:
        """The function whose zero a rule's lines should cross."""
        return self.function(leaves)

    def scaled_to(self, integrals: Integrals, leaves: Sequence[Any]) -> "Measure":
        """The same measure, with any constants that condition it fitted to these numeric points."""
        return self

    def error_scale(self, value: np.ndarray, spread: np.ndarray) -> np.ndarray:
        """What an error is relative to: the value, unless that says little of the members' `spread`."""
        return np.maximum(np.clip(np.abs(value), 0.3 * spread, 10 * spread), 1e-6 * np.abs(value) + 1e-300)

    def least_scale(self, scales: np.ndarray) -> float:
        """Keeps the far tails of a survey of the inputs from claiming scenarios."""
        return 1e-3 * float(np.quantile(scales, 0.9))


def _bind(formula: Formula, leaves: Sequence[Any]) -> Function:
    return lambda outputs, xp: formula.evaluate(outputs, xp, leaves)[""]


def average_of(normals: Normals, summands: Any) -> Estimate:
    value = normals.average(summands)
    return Estimate(value, lambda: np.broadcast_to(summands - value, normals.mean.shape[:2]))


def location_and_spread(function: Function, gaussian: Normals, floor: float = 0.0) -> tuple[Any, Any]:
    """Mean and standard deviation of `function` under a single Gaussian, roughly if it takes a rule."""
    xp, integrals = gaussian.xp, Integrals(gaussian, Rule(resolution=1))
    if extreme := as_extreme(function, gaussian):
        # Any smooth pair will do, and a rule over so many outputs would be a long one.
        count, parts = len(extreme.parts), [_affine_moments(part, gaussian) for part in extreme.parts]
        location, variance = (plus(*column)[0] / count for column in zip(*parts, strict=True))
        return xp.named("location", location), xp.named("spread", xp.sqrt(variance + VARIANCE_FLOOR))
    location = xp.named("location", gaussian.average(integrals.mean(function)))
    variance = gaussian.average(integrals.mean(lambda y, xp: (function(y, xp) - location) ** 2))
    return location, xp.named("spread", xp.sqrt(xp.abs(variance) + floor**2 + VARIANCE_FLOOR))


def _affine_moments(part: Affine, gaussian: Normals) -> tuple[Any, Any]:
    mean, variance = gaussian.centre(part.direction), gaussian.std(part.direction) ** 2  # type: ignore[arg-type]
    if is_log_output(part.direction, gaussian):  # type: ignore[arg-type]
        mean = gaussian.xp.exp(mean)
        variance = variance * mean**2
    return part.scale * mean + part.offset, part.scale**2 * variance


def margin_score(measure: Measure, normals: Normals, leaves: Sequence[Any]) -> Any:
    """By how many standard deviations the measure's function is below zero."""
    function, matched = measure.function(leaves), normals.matched()
    if extreme := as_extreme(function, matched):
        return normals.xp.named(
            "margin_score", extreme.sign * Limits(extreme * extreme.sign, matched).score()
        )
    location, spread = location_and_spread(function, matched)
    return normals.xp.named("margin_score", -location / spread)


@dataclass(frozen=True)
class Expectation(Measure):
    name = "expectation"

    def estimate(self, integrals: Integrals, leaves: Sequence[Any], unknowns: Unknowns) -> Estimate:
        terms, excesses = [], []
        for term, kink in self._terms:
            if kink is None or integrals.has_closed_form(_bind(term, leaves)):
                terms.append(_bind(term, leaves))
            else:
                weight, inside, rest = kink
                terms.append(_bind(rest, leaves))
                excesses.append(weight * integrals.excess(_bind(inside, leaves)))
        return average_of(integrals.normals, plus(integrals.mean(*terms), *excesses))

    def sliced(self, leaves: Sequence[Any]) -> Function:
        return _bind(next((kink[1] for _, kink in self._terms if kink), self.formula), leaves)

    @cached_property
    def _terms(self) -> list[tuple[Formula, tuple[float, Formula, Formula] | None]]:
        """A sparse grid converges slowly across a kink, so with several outputs that is split off."""
        several = len(self.formula.arguments) > 1
        pairs = zip(self.formula.terms(), self.formula.summands(), strict=True)
        return [(term, _kink(self.formula, *summand) if several else None) for term, summand in pairs]


def _kink(formula: Formula, coefficient: float, position: int) -> tuple[float, Formula, Formula] | None:
    """w, g and h such that an absolute value, a maximum or a minimum is w · max(g, 0) + h."""
    steps, (operation, *operands) = formula.steps, formula.steps[position]

    def part(*added: Any) -> Formula:
        return Formula((*steps, *added), {"": len(steps) + len(added) - 1}, formula.leaves).pruned()

    def scaled(step: int, factor: float) -> Formula:
        return part(("constant", factor), ("multiply", len(steps), step))

    if operation == "abs":
        return 2 * coefficient, scaled(operands[0], 1.0), scaled(operands[0], -coefficient)
    if operation == "where" and steps[operands[0]][0] in ("less", "less_equal"):
        low, high = steps[operands[0]][1:]
        gap = part(("negative", low), ("add", high, len(steps)))
        if operands[1:] == [high, low]:
            return coefficient, gap, scaled(low, coefficient)
        if operands[1:] == [low, high]:
            return -coefficient, gap, scaled(high, coefficient)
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


@dataclass(frozen=True)
class Probability(Measure):
    name = "probability"
    tolerance = 1e-2

    def function(self, leaves: Sequence[Any]) -> Function:
        return _bind(self.formula.margin(), leaves)

    def estimate(self, integrals: Integrals, leaves: Sequence[Any], unknowns: Unknowns) -> Estimate:
        summands = integrals.probability(
            _bind(self.formula, leaves),
            self.function(leaves),
            strict=self._is_strict(self.formula.results[""]),
            compositions=[
                (_bind(outer, leaves), _bind(inner, leaves)) for outer, inner in self._compositions
            ],
        )
        return average_of(integrals.normals, summands)

    @cached_property
    def _compositions(self) -> list[tuple[Formula, Formula]]:
        return self.formula.compositions()

    def _is_strict(self, position: int, negated: bool = False) -> bool:
        """Whether any comparison leaves out its boundary, which matters where a function is flat there."""
        operation, *operands = self.formula.steps[position]
        if operation in ("less", "less_equal"):
            return (operation == "less") != negated
        return any(self._is_strict(operand, negated != (operation == "logical_not")) for operand in operands)

    def error_scale(self, value: np.ndarray, spread: np.ndarray) -> np.ndarray:
        return np.maximum(np.minimum(value, 1 - value), 1e-6)

    def least_scale(self, scales: np.ndarray) -> float:
        return 0.1


@dataclass(frozen=True)
class Quantile(Measure):
    """The threshold t with P(f ≤ t) = level, as t = location + spread · score.

    The score barely moves with the inputs, so its equation stays well conditioned far from the start.
    """

    level: float = 0.5
    #: A typical standard deviation of the function.
    scale: float = 1.0
    name = "quantile"

    def scaled_to(self, integrals: Integrals, leaves: Sequence[Any]) -> "Measure":
        matched = integrals.normals.matched()
        _, spread = location_and_spread(self.function(leaves), matched)
        scale = np.nanmax(spread) if plateaus_of(self, integrals, leaves) else np.nanmedian(spread)
        return replace(self, scale=float(scale) if scale > 1e-25 else 1.0)

    def estimate(self, integrals: Integrals, leaves: Sequence[Any], unknowns: Unknowns) -> Estimate:
        function, normals = self.function(leaves), integrals.normals
        if len(normals.weights) == 1 and _is_gaussian(function, integrals):
            location, spread = location_and_spread(function, normals)
            value = location + float(ndtri(self.level)) * spread
            return self._from_quantile(Estimate(value, lambda: np.zeros((1, len(value)))), integrals, leaves)
        return self._from_quantile(self._pinned(integrals, leaves, unknowns), integrals, leaves)

    def _from_quantile(self, quantile: Estimate, integrals: Integrals, leaves: Sequence[Any]) -> Estimate:
        return quantile

    def _pinned(self, integrals: Integrals, leaves: Sequence[Any], unknowns: Unknowns) -> Estimate:
        xp, average, function = integrals.xp, integrals.normals.average, self.function(leaves)
        matched = integrals.normals.matched()
        plateaus = plateaus_of(self, integrals, leaves)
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

            def probability(strict: bool) -> Any:
                return integrals.probability(
                    lambda y, xp: (xp.less if strict else xp.less_equal)(function(y, xp), t),
                    lambda y, xp: function(y, xp) - t,
                    strict=strict,
                )

            return (
                share * probability(False) + (1 - share) * probability(True)
                if plateaus
                else probability(False)
            )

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
        def slope() -> tuple[np.ndarray, np.ndarray]:
            """Each member's probability, and the rise of the threshold with the level."""
            step, summands = 1e-3, below(score)
            gain = np.maximum(average(below(score + step)) - average(summands), 1e-12)
            return summands, (threshold(score + step)[0] - value) / gain

        def largest_scale() -> np.ndarray:
            # At this scale the tolerance is 1% of the risk. On a plateau the level sets no scale.
            return np.where(slope()[1] > 0, 10 * min(self.level, 1 - self.level) * slope()[1], np.inf)

        return Estimate(
            value,
            lambda: (average(slope()[0]) - slope()[0]) * slope()[1],
            largest_scale=largest_scale,
            densities=lambda: below(score + 1e-3) - slope()[0],
        )


@dataclass(frozen=True)
class CVaR(Quantile):
    """t + E max(f − t, 0) / (1 − level), at the quantile t."""

    name = "cvar"

    def _from_quantile(self, quantile: Estimate, integrals: Integrals, leaves: Sequence[Any]) -> Estimate:
        function = self.function(leaves)
        threshold = integrals.xp.named("threshold", quantile.value)
        excess = average_of(
            integrals.normals, integrals.excess(lambda y, xp: function(y, xp) - threshold) / (1 - self.level)
        )
        return Estimate(
            threshold + excess.value, excess.influence, (quantile.influence,), densities=quantile.densities
        )


def _is_gaussian(function: Function, integrals: Integrals) -> bool:
    """Whether it is linear in outputs that have no log link."""
    if integrals.normals.logarithmic.any() or as_extreme(function, integrals.normals):
        return False
    try:
        (_, first), *others = integrals.pieces(function).merged()
    except NoClosedForm:
        return False
    return not (others or first.products or first.affine.direction is None)


def plateaus_of(measure: Measure, integrals: Integrals, leaves: Sequence[Any]) -> list[Any]:
    """The values that the function may hold over a whole region of the outputs, in rising order."""
    xp = integrals.xp
    if as_extreme(measure.function(leaves), integrals.normals):
        return []
    try:
        pieces = integrals.pieces(measure.function(leaves)).merged()
        found = [q.affine.offset for _, q in pieces if q.is_constant]
    except NoClosedForm:
        found = _constant_branches(
            measure.formula.margin() if measure.formula.is_condition() else measure.formula, leaves, xp
        )
    found = list({value if np.isscalar(value) else id(value): value for value in found}.values())
    # Their order can depend on the user's variables, so they are sorted by exchanges.
    for i, j in itertools.combinations(range(len(found)), 2):
        found[i], found[j] = xp.minimum(found[i], found[j]), xp.maximum(found[i], found[j])
    return [xp.named("plateau", value) for value in found]


def _constant_branches(formula: Formula, leaves: Sequence[Any], xp: Any) -> list[Any]:
    values: list[list[Any]] = []
    for operation, *operands in formula.steps:
        if operation in SOURCES:
            values.append({"argument": [], "constant": operands}.get(operation) or [])
            if operation == "leaf":
                values[-1] = [leaves[operands[0]]]
        elif operation == "where" and not values[operands[0]]:
            values.append(values[operands[1]] + values[operands[2]])
        else:
            choices = itertools.product(*(values[operand] for operand in operands))
            values.append([apply(operation, choice, xp) for choice in choices])
    return values[formula.results[""]]
