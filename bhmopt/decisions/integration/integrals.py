"""Integrals of a function of the outputs under each Gaussian: in closed form if it has one, else by rule."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from scipy.special import ndtr

from bhmopt.decisions.integration.closed_form import closed_form_mean, normal_density, require_closed_form
from bhmopt.decisions.integration.joint import Extreme, Limits, as_extreme, exact_probability
from bhmopt.decisions.integration.normals import Normals
from bhmopt.decisions.integration.piecewise import Affine, NoClosedForm, Piecewise, PiecewiseAlgebra
from bhmopt.expressions.algebra import NUMBERS, Algebra, is_number, is_zero, plus, times
from bhmopt.numerics.quadrature import MAX_NODES, sparse_grid, sparse_grid_size

Function = Callable[[Mapping[str, Any], Algebra], Any]

# At each resolution: Gauss–Hermite nodes for one output, the sparse grid's order for several,
# and for a probability, segments along the line and the order across it.
_NODES = (4, 7, 12, 20, 32, 50, 80, 128, 200, 320, 500)
_ORDERS = (2, 3, 4, 6, 8, 11, 14, 18, 22, 22, 22)
_SEGMENTS = (4, 6, 9, 13, 20, 32, 64, 128, 256, 512, 1024)
_ORDERS_ACROSS = (2, 3, 4, 5, 7, 10, 14, 22, 32, 50, 80)
#: The last two resolutions only serve to judge the others.
FINEST_RESOLUTION = len(_NODES) - 3
_CHUNK_ENTRIES = 200_000


@dataclass(frozen=True, eq=False)
class Rule:
    """How a function with no closed form is integrated."""

    resolution: int = 0
    #: An orthogonal matrix on the standard scores whose first column is the line to slice along.
    rotation: np.ndarray | None = None
    #: The r of a joint probability (see joint.py).
    joint_factor: Any = 1.0

    @property
    def form(self) -> Hashable:
        """Equal for rules that give the same expressions, but for the joint factor."""
        return self.resolution, self.rotation is None or self.rotation.tobytes()


class Integrals:
    """Each method returns one value for each member and point."""

    def __init__(self, normals: Normals, rule: Rule) -> None:
        self.normals, self.rule, self.xp = normals, rule, normals.xp
        #: The most nodes that an integral has taken so far; none if all had closed forms.
        self.nodes = 0
        #: The correlated limits of the last joint probability, if there was one.
        self.limits: Limits | None = None

    def pieces(self, function: Function) -> Piecewise:
        names = self.normals.outputs
        outputs = {name: Piecewise.of(Affine.output(i, len(names))) for i, name in enumerate(names)}
        return Piecewise.of(function(outputs, PiecewiseAlgebra(self.xp)))

    def has_closed_form(self, function: Function) -> bool:
        try:
            require_closed_form(self.pieces(function), self.normals)
        except NoClosedForm:
            return False
        return True

    def mean(self, *terms: Function) -> Any:
        """E Σ terms. Those with no closed form share one Gauss–Hermite rule."""
        exact, remaining = [], []
        for term in terms:
            try:
                exact.append(closed_form_mean(self.pieces(term), self.normals))
            except NoClosedForm:
                remaining.append(term)
        return plus(*exact, self._quadrature(remaining) if remaining else 0.0)

    def probability(
        self,
        condition: Function,
        margin: Function,
        *,
        strict: bool = False,
        compositions: Iterable[tuple[Function, Function]] = (),
    ) -> Any:
        """P(condition), which holds where `margin` is negative or, unless `strict`, zero.

        `compositions` are ways to write the condition as outer(inner), as `Formula.compositions` gives.
        """
        if extreme := as_extreme(margin, self.normals, fewest=2):
            # Even for two outputs that is shorter than the pieces, which end where a part overtakes another.
            with suppress(NoClosedForm):
                chance = self._all_hold(extreme * extreme.sign)
                return chance if extreme.sign > 0 else 1 - chance
        with suppress(NoClosedForm):
            indicator = self.pieces(lambda y, xp: xp.where(condition(y, xp), 1.0, 0.0))
            return closed_form_mean(indicator, self.normals)
        for outer, inner in compositions:
            with suppress(NoClosedForm):
                return self._probability_of_intervals(outer, inner)
        return self._along_lines(margin, partial(_BrokenLine.probability_below, strict=strict))

    def excess(self, function: Function) -> Any:
        """E max(f, 0)."""
        with suppress(NoClosedForm):
            return closed_form_mean(self.pieces(lambda y, xp: xp.maximum(function(y, xp), 0.0)), self.normals)
        return self._along_lines(function, _BrokenLine.excess)

    def _all_hold(self, margin: Extreme) -> Any:
        try:
            return exact_probability(margin, self.normals)
        except NoClosedForm:
            if len(self.normals.outputs) == 2:
                raise
        self.limits = Limits(margin, self.normals)
        return self.xp.exp(-self.rule.joint_factor * self.limits.hazard())

    def _probability_of_intervals(self, outer: Function, inner: Function) -> Any:
        """Differences of the distribution function of `inner`, at the ends of where `outer` holds.

        The margin of a narrow interval dips below zero between two knots, where a broken line misses it.
        """
        pieces = outer({"": Piecewise.of(Affine.output(0, 1))}, PiecewiseAlgebra(self.xp)).regions
        whole = 0.0
        ends: dict[Hashable, Any] = {}
        signs: dict[Hashable, Any] = defaultdict(float)
        for region in (region for region, holds in pieces if holds):
            low, high = next((each.ends(self.xp) for each in region.intervals.values()), (None, None))
            whole = plus(whole, region.gate if high is None else 0.0)
            for end, sign in ((low, -1.0), (high, 1.0)):
                if end is not None:
                    # Where two intervals meet, their terms cancel.
                    key = ("value", end) if is_number(end) else id(end)
                    ends[key], signs[key] = end, plus(signs[key], times(sign, region.gate))

        def below(end: Any) -> Any:
            return self._along_lines(lambda y, xp: inner(y, xp) - end, _BrokenLine.probability_below)

        return plus(whole, *(times(sign, below(ends[k])) for k, sign in signs.items() if not is_zero(sign)))

    def _quadrature(self, terms: list[Function]) -> Any:
        dimension = len(self.normals.outputs)
        nodes, weights = _grid(dimension, (_NODES if dimension == 1 else _ORDERS)[self.rule.resolution])
        self.nodes = max(self.nodes, len(nodes))
        parts = []
        for chunk in self._chunks(len(nodes)):
            outputs = self.normals.at(nodes[chunk])
            values = plus(*(term(outputs, self.xp) for term in terms))
            parts.append(self.xp.sum(weights[chunk, None, None] * values, axis=0))
        return plus(*parts)

    def _along_lines(self, function: Function, integral: Callable[["_BrokenLine"], Any]) -> Any:
        """Exact along one direction, for a broken-line fit of `function`, and Gauss–Hermite across it.

        A quadrature of the indicator itself would be a staircase, with errors of several percent.
        """
        dimension = len(self.normals.outputs)
        rotation = np.eye(dimension) if self.rule.rotation is None else self.rule.rotation
        segments = _SEGMENTS[self.rule.resolution]
        reach = min(3 + segments / 6, 6)
        knots = np.linspace(-reach, reach, segments + 1)
        lines, weights = _grid(dimension - 1, _ORDERS_ACROSS[self.rule.resolution])
        self.nodes = max(self.nodes, len(lines) * len(knots))
        parts = []
        for chunk in self._chunks(len(lines), len(knots)):
            across = np.tile(lines[chunk], (len(knots), 1))
            scores = np.column_stack([knots.repeat(len(weights[chunk])), across]) @ rotation.T
            values = self.xp.named("knot", function(self.normals.at(scores), self.xp))
            line = _BrokenLine(knots, values.reshape(len(knots), -1, *values.shape[1:]), self.xp)
            parts.append(self.xp.sum(weights[chunk, None, None] * integral(line), axis=0))
        return plus(*parts)

    def _chunks(self, count: int, nodes_each: int = 1) -> list[slice]:
        size = max(1, _CHUNK_ENTRIES // (nodes_each * self.normals.mean.size))
        return [slice(start, start + size) for start in range(0, count, size)]


def _grid(dimension: int, order: int) -> tuple[np.ndarray, np.ndarray]:
    while dimension and order > 3 and sparse_grid_size(dimension, order) > MAX_NODES:
        order -= 1
    return sparse_grid(dimension, order)


def steepest_rotation(function: Function, normals: Normals) -> np.ndarray:
    """A rotation whose first axis is where `function` changes fastest at the first point of `normals`."""
    axes = np.eye(len(normals.outputs))
    rise = function(normals.at(axes), NUMBERS) - function(normals.at(-axes), NUMBERS)
    slope = np.nan_to_num(rise[..., 0] @ normals.weights)
    return np.linalg.qr(np.column_stack([slope if slope.any() else axes.sum(axis=0), axes]))[0]


class _BrokenLine:
    """The broken line through `values` at the standard scores `knots`, continued straight at both ends.

    `values` is (knots, lines, members, points). Second differences correct each segment for its bend.
    """

    def __init__(self, knots: np.ndarray, values: np.ndarray, xp: Algebra) -> None:
        self.xp, self.start, self.width = xp, values[:-1], float(knots[1] - knots[0])
        self.knots = knots[:-1].reshape(-1, 1, 1, 1)
        edges = np.concatenate([[-40.0], knots[1:-1], [40.0]]).reshape(-1, 1, 1, 1)
        self.low, self.high = edges[:-1], edges[1:]
        rise = xp.named("rise", values[1:] - self.start)
        self.slope, self.rises, self.flat = rise / self.width, xp.less_equal(0.0, rise), xp.equal(rise, 0.0)
        # At the fraction θ of a segment, the curve lies bend · θ(1 − θ) below the chord.
        self.bend = np.zeros(rise.shape, dtype=rise.dtype)
        self.bend[1:-1] = (rise[2:] - rise[:-2]) / 4
        rise = xp.named("nonzero_rise", xp.where(self.flat, 1e-100, rise))
        least, most = ((edge - self.knots) / self.width for edge in (self.low, self.high))
        # `pyo.value` computes an expression anew at each mention, so the long ones are mentioned sparingly.
        zero = xp.named("zero", -self.start / rise)
        inside = xp.where(xp.less_equal(zero, most), zero, most)
        fraction = xp.named("fraction", xp.where(xp.less_equal(zero, least), least, inside))
        # The bounded shift keeps the crossing in its segment, and moving one way, beside a kink.
        shift = xp.sin(xp.arctan(self.bend[1:-1] / rise[1:-1]))
        fraction[1:-1] *= 1 + (1 - fraction[1:-1]) * shift
        self.root = xp.named("crossing", self.knots + self.width * fraction)
        self.root_cdf, self.sign = xp.normal_cdf(self.root), xp.where(self.rises, 1.0, -1.0)

    def probability_below(self, strict: bool = False) -> Any:
        xp, low, high = self.xp, ndtr(self.low), ndtr(self.high)
        level = xp.where((xp.less if strict else xp.less_equal)(self.start, 0.0), high - low, 0.0)
        crossing = self.sign * self.root_cdf + xp.where(self.rises, -low, high)
        return xp.sum(xp.where(self.flat, level, crossing), axis=0)

    def excess(self) -> Any:
        xp = self.xp
        # Lowering a chord by a sixth of the bend gives it the curve's mean.
        lowering = xp.where(self.flat, 0.0, self.bend / 6)
        intercept = xp.named("intercept", self.start - self.slope * self.knots - lowering)

        def antiderivative(cdf: Any, z: Any, algebra: Algebra) -> Any:
            return intercept * cdf - self.slope * normal_density(z, algebra)

        at_root = xp.named("partial_mean", antiderivative(self.root_cdf, self.root, xp))
        at_low, at_high = (antiderivative(ndtr(z), z, NUMBERS) for z in (self.low, self.high))
        return xp.sum(xp.where(self.rises, at_high, -at_low) - self.sign * at_root, axis=0)
