"""What every risk measure supplies. The defaults suit a smooth average; `measures.py` has the measures."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np

from bhmopt.decisions.integration.integrals import Function, Integrals, Rule
from bhmopt.decisions.integration.joint import Limits, as_extreme
from bhmopt.decisions.integration.normals import VARIANCE_FLOOR, Normals
from bhmopt.decisions.integration.piecewise import Affine
from bhmopt.decisions.integration.unknowns import Unknowns
from bhmopt.expressions import NUMBERS, Formula
from bhmopt.expressions.algebra import plus

#: A sound value is this many standard errors off about once in a million checks.
STANDARD_ERRORS = 5.0
#: A standard error is only trusted if at least this many points make up the variance.
_FEWEST_EFFECTIVE = 30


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
    #: How it was integrated.
    integrals: Any = None


class Axis(NamedTuple):
    """The scale asinh((f − centre) / width), on which draws are less skewed."""

    centre: float
    width: float

    def scaled(self, values: Any, xp: Any = NUMBERS) -> Any:
        return xp.arcsinh((values - self.centre) / self.width)

    def unscaled(self, scaled: Any, xp: Any) -> Any:
        return self.centre + self.width * xp.sinh(scaled)


class Kernels(NamedTuple):
    """A function's value at each member, and a Gaussian around each of those along an axis."""

    values: np.ndarray
    axis: Axis
    normals: Normals


@dataclass(frozen=True)
class Measure:
    """A statistic of `formula`, a function of the outputs and of `leaves`, one array of values each."""

    formula: Formula
    name: ClassVar[str]
    #: The error against the whole posterior that a solution may have, relative to `error_scale`.
    tolerance: ClassVar[float] = 1e-3
    #: Whether it is the probability of a condition: a pure number that is flat at 0 and at 1.
    is_probability: ClassVar[bool] = False
    #: Whether it compares the function with a threshold. It then needs the three methods for kernels.
    has_threshold: ClassVar[bool] = False
    #: Whether the value itself jumps as one exact member after another crosses that threshold.
    jumps: ClassVar[bool] = False

    @property
    def identity(self) -> Hashable:
        """Equal for measures that are the same function of their outputs and leaves."""
        return self.name, self.formula.steps

    @property
    def has_steps(self) -> bool:
        """Whether it, or its slope, jumps as one exact value after another crosses a threshold."""
        return self.has_threshold or not self.formula.is_smooth()

    def estimate(self, integrals: Integrals, leaves: Sequence[Any], unknowns: Unknowns) -> Estimate:
        """On a mixture of Gaussians, in numbers or in Pyomo expressions."""
        raise NotImplementedError

    def of_sample(self, values: np.ndarray, weights: np.ndarray) -> tuple[float, np.ndarray]:
        """On these `values` of the formula; and terms whose mean has the same sampling error."""
        return float(weights @ values), values

    def sampling_range(self, values: np.ndarray, weights: np.ndarray, claimed: float) -> tuple[float, float]:
        """Where the true measure lies, given random `values`. It is said to be `claimed`."""
        value, terms = self.of_sample(values, weights)
        squares = (terms - terms.mean()) ** 2
        is_trusted = squares.sum() ** 2 > _FEWEST_EFFECTIVE * (squares**2).sum()
        error = STANDARD_ERRORS * terms.std() / np.sqrt(len(values)) if is_trusted else np.inf
        return value - error, value + error

    def of_grid(self, values: np.ndarray, weights: np.ndarray) -> float:
        """On `values` that each stand for the interval around them."""
        return self.of_sample(values, weights)[0]

    def of_one_run(self, values: np.ndarray) -> np.ndarray:
        """On each of these `values` of the formula, were it certain."""
        return values

    def function(self, leaves: Sequence[Any]) -> Function:
        """The real-valued function that the measure is about."""
        return bind(self.formula, leaves)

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

    # The rest is for draws with no spread of their own, which `smoothing.py` smooths.

    def scale_on_stairs(
        self, value: float, scale: float, step: float, value_of: Callable[["Measure"], float]
    ) -> float:
        """The `scale` of errors where a draw weighs `step`. `value_of` takes any measure of the draws."""
        return scale

    def safe_side(self, value: float) -> float:
        """1 or −1 for the side of `value` on which a limit is broken by no further draw, or 0."""
        return 0.0

    def correction(self, smoothed: float, exact: float, least: float, axis: Axis | None) -> float:
        """The constant that `corrected` needs to close this gap. No probability counts as below `least`."""
        return exact - smoothed

    def corrected(self, value: Any, correction: float, axis: Axis | None, xp: Any) -> Any:
        return value + correction

    def compared(self, computed: Sequence[Any]) -> list[Any]:
        """From the `computed` steps of the formula, the functions that meet the threshold."""
        return [computed[self.formula.results[""]]]

    def threshold_among(self, values: np.ndarray, weights: np.ndarray) -> float | None:
        """Where the threshold lies among a compared function's `values`, or None if it is fixed at 0."""
        return None

    def on_kernels(self, normals: Normals, kernels: Sequence[Kernels], unknowns: Unknowns) -> Estimate:
        """With `kernels` for each compared function, in place of the members `normals`."""
        raise NotImplementedError


def bind(formula: Formula, leaves: Sequence[Any]) -> Function:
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
    mean, variance = gaussian.centre(part.direction), gaussian.std(part.direction) ** 2
    if gaussian.is_log(part.direction):
        mean = gaussian.xp.exp(mean)
        variance = variance * mean**2
    return part.scale * mean + part.offset, part.scale**2 * variance


def margin_score(measure: Measure, normals: Normals, leaves: Sequence[Any]) -> Any:
    """By how many standard deviations the measure's function is below zero."""
    function, matched = measure.function(leaves), normals.matched()
    if extreme := as_extreme(function, matched):
        score = extreme.sign * Limits(extreme * extreme.sign, matched).score()
        return normals.xp.named("margin_score", score)
    location, spread = location_and_spread(function, matched)
    return normals.xp.named("margin_score", -location / spread)
