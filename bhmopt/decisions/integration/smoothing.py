"""Draws with no spread of their own make a staircase, which a solver cannot follow.

The block therefore holds a smoothed measure. The kernel is narrowed, or moved to a scale on which the draws
are less skewed, until that is near the measure of the draws themselves; a constant then closes the gap.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from scipy.special import logit

from bhmopt.decisions.integration.integrals import Integrals, Rule
from bhmopt.decisions.integration.measures import Estimate, Measure, Quantile, average_of, plateaus_of
from bhmopt.decisions.integration.normals import VARIANCE_FLOOR, Normals
from bhmopt.decisions.integration.sampling import statistic, weighted_quantile
from bhmopt.decisions.integration.unknowns import Numbers, Unknowns
from bhmopt.expressions import NUMBERS, Formula
from bhmopt.expressions.algebra import is_zero, plus

#: As a share of the draws' spread: a few dozen scenarios then overlap into a smooth distribution.
BANDWIDTH = 0.15
#: Narrower kernels than the widest over 4 to this power leave a solver no slope.
_NARROWINGS = 8
_IDENTITY = Formula((("argument", ""),), {"": 0})


def needs_smoothing(normals: Normals) -> np.ndarray:
    """For each output, whether at most points the members are far narrower than the kernel."""
    _, between, within = (np.nan_to_num(moment) for moment in normals.moments)
    return np.diagonal(within < (BANDWIDTH / 5) ** 2 * between, axis1=1, axis2=2).mean(axis=0) > 0.5


def is_exact(normals: Normals) -> bool:
    """Whether the members have no spread but that of rounding or of a numerical nugget."""
    between, within = (np.diagonal(np.nan_to_num(m), axis1=1, axis2=2) for m in normals.moments[1:])
    return bool((within.sum(axis=0) <= 1e-10 * between.sum(axis=0)).all())


@dataclass(frozen=True)
class Smoothing:
    """Widens each member by `bandwidth` of the members' spread.

    Without `widths` that is done to the outputs. With them, it is done to asinh((f − centre) / width), where
    f is the measure's function or, for a probability, the margin of each of its comparisons in turn.
    """

    bandwidth: float = 0.0
    widths: tuple[float, ...] = ()
    centre: float = 0.0
    #: Added to the value, on the scale that `_linked` gives.
    correction: float = 0.0

    def estimate(
        self, measure: Measure, normals: Normals, rule: Rule, leaves: Sequence[Any], unknowns: Unknowns
    ) -> tuple[Estimate, Integrals]:
        if not self.widths:
            integrals = Integrals(normals.smoothed(self.bandwidth), rule)
            found = measure.estimate(integrals, leaves, unknowns)
            found = replace(found, smoothed=tuple(np.moveaxis(normals.mean, 2, 0)) if self.bandwidth else ())
        else:
            integrals = Integrals(normals, rule)
            method = self._probability if measure.name == "probability" else self._tail
            found = method(measure, normals, _functions(measure, normals, leaves), unknowns)
        return replace(found, value=self._corrected(measure, found.value, normals.xp)), integrals

    def matching(self, measure: Measure, smoothed: float, exact: float, least: float) -> "Smoothing":
        """Corrected from the value `smoothed` to `exact`. No probability counts as below `least`."""
        if measure.name == "probability":
            smoothed, exact = np.clip([smoothed, exact], least, 1 - least)
        correction = self._linked(measure, exact) - self._linked(measure, smoothed)
        return replace(self, correction=float(correction) if np.isfinite(correction) else 0.0)

    def _linked(self, measure: Measure, value: Any, xp: Any = NUMBERS) -> Any:
        if measure.name == "probability":
            return logit(value)
        is_quantile = self.widths and measure.name == "quantile"
        return xp.arcsinh((value - self.centre) / self.widths[0]) if is_quantile else value

    def _corrected(self, measure: Measure, value: Any, xp: Any) -> Any:
        if not self.correction:
            return value
        if measure.name == "probability":
            value, odds = xp.named("uncorrected", value), float(np.exp(self.correction))
            return odds * value / (1 + (odds - 1) * value)
        if self.widths and measure.name == "quantile":
            return self.centre + self.widths[0] * xp.sinh(self._linked(measure, value, xp) + self.correction)
        return value + self.correction

    def _kernels(self, function: "_Values", width: float, normals: Normals) -> tuple[np.ndarray, Normals]:
        xp, gaps = normals.xp, function.centres - self.centre
        scaled = xp.named("transformed", xp.arcsinh(gaps / width))
        own = np.zeros((1, 1)) if is_zero(function.variance) else function.variance / (gaps**2 + width**2)
        flat = np.zeros(1, dtype=bool)
        members = Normals(("",), flat, normals.weights, scaled[..., None], own[..., None, None], xp)
        return scaled, members.smoothed(self.bandwidth)

    def _probability(self, measure: Measure, normals: Normals, margins: list[Any], _: Unknowns) -> Estimate:
        xp, steps, holds, smoothed = normals.xp, measure.formula.steps, {}, []
        for position, margin, width in zip(_comparisons(measure.formula), margins, self.widths, strict=True):
            scaled, kernels = self._kernels(margin, width, normals)
            std = xp.named("kernel_std", xp.sqrt(xp.abs(kernels.covariance[..., 0, 0]) + VARIANCE_FLOOR))
            holds[position] = xp.normal_cdf(-kernels.mean[..., 0] / std)
            smoothed.append(scaled)
        for position, (operation, *operands) in enumerate(steps):
            if operation.startswith("logical") and all(operand in holds for operand in operands):
                a, b = holds[operands[0]], holds[operands[-1]]
                joined = {"logical_and": a * b, "logical_or": 1 - (1 - a) * (1 - b), "logical_not": 1 - a}
                holds[position] = joined[operation]
        return replace(average_of(normals, holds[measure.formula.results[""]]), smoothed=tuple(smoothed))

    def _tail(self, measure: Any, normals: Normals, functions: list[Any], unknowns: Unknowns) -> Estimate:
        xp, (function,), (width,) = normals.xp, functions, self.widths
        scaled, kernels = self._kernels(function, width, normals)
        integrals = Integrals(kernels, Rule())
        inner = Quantile(_IDENTITY, measure.level).estimate(integrals, [], unknowns)
        threshold = self.centre + width * xp.sinh(inner.value)
        if measure.name == "quantile":
            slope = None if xp.symbolic else width * np.cosh(inner.value)
            return Estimate(threshold, lambda: slope * inner.influence(), smoothed=(scaled,))
        kernels = integrals.normals
        std = xp.sqrt(kernels.covariance[..., 0, 0] + VARIANCE_FLOOR)
        in_tail = xp.normal_cdf((kernels.mean[..., 0] - inner.value) / std) / (1 - measure.level)
        excess = average_of(normals, (function.centres - threshold) * in_tail)
        return Estimate(threshold + excess.value, excess.influence, smoothed=(scaled,))


def _comparisons(formula: Formula) -> list[int]:
    """The positions of the inequalities that a condition joins."""
    found, stack = set(), [formula.results[""]]
    while stack:
        operation, *operands = formula.steps[position := stack.pop()]
        if operation.startswith("logical"):
            stack += operands
        else:
            found.add(position)
    return sorted(found)


class _Values(NamedTuple):
    """A function at each member's mean, and roughly its variance under that member."""

    centres: np.ndarray
    variance: Any


def _functions(measure: Measure, normals: Normals, leaves: Sequence[Any]) -> list[_Values]:
    """The measure's function, or the margins of its comparisons."""
    formula, xp = measure.formula, normals.xp

    def at(mean: np.ndarray) -> list[np.ndarray]:
        computed = formula.evaluate_steps(replace(normals, mean=mean).centres(), xp, leaves)
        found = [computed[formula.results[""]]]
        if measure.name == "probability":
            found = [
                computed[formula.steps[i][1]] - computed[formula.steps[i][2]] for i in _comparisons(formula)
            ]
        return [xp.named("value", np.broadcast_to(values, mean.shape[:2])) for values in found]

    centres, moved = at(normals.mean), []
    for i, axis in enumerate(np.eye(len(normals.outputs))):
        if not is_zero(variance := normals.entry(i, i)):
            moved.append(at(normals.mean + xp.sqrt(variance + VARIANCE_FLOOR)[..., None] * axis))
    return [_Values(own, plus(*((each[k] - own) ** 2 for each in moved))) for k, own in enumerate(centres)]


class Draws:
    """A measure of members that need smoothing: its true value, and the smoothings to try."""

    def __init__(self, measure: Measure, probes: Normals, leaves: Sequence[Any], share: float) -> None:
        """`probes` hold the members at a few points: this `share` of all the members."""
        self.measure, self.is_exact = measure, is_exact(probes)
        #: A kernel on the function's own values would spread a plateau, whose probability must stay whole.
        has_threshold = measure.name in ("probability", "quantile", "cvar")
        self.on_values = has_threshold and not plateaus_of(measure, Integrals(probes, Rule()), leaves)
        self.edges = _edges(_functions(measure, probes, leaves)[0]) if self.on_values else []
        #: Before any is fitted, the smoothest.
        self.first_smoothing = next(self.smoothings(probes, leaves))
        masses = np.bincount(
            np.unique(np.nansum(probes.mean, axis=(1, 2)), return_inverse=True)[1], probes.weights
        )
        #: The weight of a typical draw, with its repeats: the height of a stair.
        self.step = float(masses @ masses) * share

    def true_value(
        self, normals: Normals, rule: Rule, leaves: Sequence[Any], scale: float
    ) -> tuple[float, float]:
        """At one point, the value with no smoothing; and the `scale` of errors, fitted to the stairs."""

        def value(measure: Measure) -> float:
            if not self.is_exact:
                return float(measure.estimate(Integrals(normals, rule), leaves, Numbers()).value[0])
            values = measure.formula.evaluate(normals.centres(), leaves=leaves)[""]
            return statistic(measure, values[:, 0].astype(float), normals.weights)[0]

        measure: Any = self.measure
        found, step = value(measure), self.step
        if measure.name == "probability":
            return found, max(min(found, 1 - found), 1.01 * step / measure.tolerance)
        if measure.name != "quantile":
            return found, scale
        # The tolerance is then at most 1% of the risk, but at least a quarter of a stair.
        risk = min(measure.level, 1 - measure.level)
        reach = max(risk / 2, 2 * step)
        levels = np.clip([measure.level - reach, measure.level + reach], 1e-3 * risk, 1 - 1e-3 * risk)
        low, high = (value(replace(measure, level=level)) for level in levels.tolist())
        rise = (high - low) / np.ptp(levels)
        return found, max(min(scale, 10 * risk * rise), 250 * step * rise) or scale

    def smoothings(self, normals: Normals, leaves: Sequence[Any]) -> Iterator[Smoothing]:
        """For the first point of `normals`. The smoothest comes first."""
        if self.on_values:
            functions = [function.centres[:, 0] for function in _functions(self.measure, normals, leaves)]
            spreads = [float(np.nanstd(values)) or float(np.abs(values).max()) or 1.0 for values in functions]
            centre = 0.0
            if (level := getattr(self.measure, "level", None)) is not None:
                centre = float(weighted_quantile(functions[0], normals.weights, level))
                yield from (Smoothing(BANDWIDTH, (width,), edge) for edge, width in self.edges)
            for k in range(-1, _NARROWINGS):
                yield Smoothing(BANDWIDTH, tuple(spread / 4**k for spread in spreads), centre)
        if not (self.on_values and self.is_exact):
            yield from (Smoothing(BANDWIDTH / 2**k) for k in range(2 * _NARROWINGS))


def _edges(function: _Values) -> list[tuple[float, float]]:
    """Centres and widths for a logarithmic scale from each end that the values crowd up to."""
    values = function.centres[np.isfinite(function.centres)]
    # Within the members' own spread of an end, the scale stays linear.
    own = 3 * float(np.sqrt(np.nanmedian(function.variance)))
    low, high = float(values.min()), float(values.max())
    span, found = high - low, []
    for end in (low, high):
        if abs(end) < 1e-2 * span and low * high >= 0:
            found.append((0.0, max(abs(end), 1e-30 * span, own)))
        elif len(np.unique(values[np.abs(values - end) < 1e-6 * span])) > 2:
            found.append((end, max(1e-9 * span, 1e-9 * abs(end), own)))
    return found
