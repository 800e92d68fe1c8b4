"""Draws with no spread of their own make a staircase, which a solver cannot follow.

The block therefore holds a smoothed measure. The kernel is narrowed, or moved to a scale on which the draws
are less skewed, until that is near the measure of the draws themselves; a constant then closes the gap.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from bhmopt.decisions.integration.integrals import Integrals, Rule
from bhmopt.decisions.integration.measure import Axis, Estimate, Kernels, Measure
from bhmopt.decisions.integration.measures import plateaus_of
from bhmopt.decisions.integration.normals import VARIANCE_FLOOR, Normals
from bhmopt.decisions.integration.unknowns import Numbers, Unknowns
from bhmopt.expressions.algebra import is_zero, plus

#: As a share of the draws' spread: a few dozen scenarios then overlap into a smooth distribution.
BANDWIDTH = 0.15
#: Narrower kernels than the widest over 4 to this power leave a solver no slope.
_NARROWINGS = 8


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
    #: Added to the value, on a scale that the measure chooses.
    correction: float = 0.0

    def estimate(
        self, measure: Measure, normals: Normals, rule: Rule, leaves: Sequence[Any], unknowns: Unknowns
    ) -> Estimate:
        if self.widths:
            integrals = Integrals(normals, rule)
            pairs = zip(_functions(measure, normals, leaves), self.widths, strict=True)
            smoothed, kernels = zip(*(self._kernels(*pair, normals) for pair in pairs), strict=True)
            estimate = measure.on_kernels(normals, kernels, unknowns)
        else:
            integrals = Integrals(normals.smoothed(self.bandwidth), rule)
            smoothed = tuple(np.moveaxis(normals.mean, 2, 0)) if self.bandwidth else ()
            estimate = measure.estimate(integrals, leaves, unknowns)
        value = estimate.value
        if self.correction:
            value = measure.corrected(value, self.correction, self._axis, normals.xp)
        return replace(estimate, value=value, smoothed=smoothed, integrals=integrals)

    def matching(self, measure: Measure, smoothed: float, exact: float, least: float) -> "Smoothing":
        """Corrected from the value `smoothed` to `exact`. No probability counts as below `least`."""
        correction = measure.correction(smoothed, exact, least, self._axis)
        return replace(self, correction=float(correction) if np.isfinite(correction) else 0.0)

    @property
    def _axis(self) -> Axis | None:
        return Axis(self.centre, self.widths[0]) if self.widths else None

    def _kernels(self, function: "_Values", width: float, normals: Normals) -> tuple[np.ndarray, Kernels]:
        """The function's values along the axis of this `width`, and the kernels around them."""
        xp = normals.xp
        axis = Axis(self.centre, width)
        scaled = xp.named("transformed", axis.scaled(function.centres, xp))
        variance = np.zeros((1, 1))
        if not is_zero(function.variance):
            variance = function.variance / ((function.centres - self.centre) ** 2 + width**2)
        no_link = np.zeros(1, dtype=bool)
        members = Normals(("",), no_link, normals.weights, scaled[..., None], variance[..., None, None], xp)
        return scaled, Kernels(function.centres, axis, members.smoothed(self.bandwidth))


class _Values(NamedTuple):
    """A function at each member's mean, and roughly its variance under that member."""

    centres: np.ndarray
    variance: Any


def _functions(measure: Measure, normals: Normals, leaves: Sequence[Any]) -> list[_Values]:
    """The measure's function, or the margins of its comparisons."""
    formula, xp = measure.formula, normals.xp

    def at(mean: np.ndarray) -> list[np.ndarray]:
        computed = formula.evaluate_steps(replace(normals, mean=mean).centres(), xp, leaves)
        return [xp.named("value", np.broadcast_to(f, mean.shape[:2])) for f in measure.compared(computed)]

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
        self.on_values = measure.has_threshold and not plateaus_of(measure, Integrals(probes, Rule()), leaves)
        self.edges = _edges(_functions(measure, probes, leaves)[0]) if self.on_values else []
        #: Before any is fitted, the smoothest.
        self.first_smoothing = next(self.smoothings(probes, leaves))
        kinds = np.unique(np.nansum(probes.mean, axis=(1, 2)), return_inverse=True)[1]
        masses = np.bincount(kinds, probes.weights)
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
            return measure.of_sample(values[:, 0].astype(float), normals.weights)[0]

        exact = value(self.measure)
        return exact, self.measure.scale_on_stairs(exact, scale, self.step, value)

    def smoothings(self, normals: Normals, leaves: Sequence[Any]) -> Iterator[Smoothing]:
        """For the first point of `normals`. The smoothest comes first."""
        if self.on_values:
            functions = [function.centres[:, 0] for function in _functions(self.measure, normals, leaves)]
            spreads = [float(np.nanstd(values)) or float(np.abs(values).max()) or 1.0 for values in functions]
            centre = self.measure.threshold_among(functions[0], normals.weights)
            if centre is not None:
                yield from (Smoothing(BANDWIDTH, (width,), edge) for edge, width in self.edges)
            for k in range(-1, _NARROWINGS):
                yield Smoothing(BANDWIDTH, tuple(spread / 4**k for spread in spreads), centre or 0.0)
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
