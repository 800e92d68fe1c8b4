"""Finds the pieces of a function that is piecewise linear or quadratic in the outputs.

The function is run on `Piecewise` values. Whatever does not depend on the outputs is a coefficient:
a plain number when it is constant, and otherwise an array, of numbers or of Pyomo expressions.
"""

import itertools
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import reduce
from typing import Any

from bhmopt.expressions.algebra import Algebra, is_number, is_zero, plus, times

#: Beyond this a quadrature rule is the shorter expression.
_MAX_PIECES = 200
_TINY = 1e-30


class NoClosedForm(Exception):
    """The function is not of this kind, and must be integrated numerically."""


class Traced:
    """A value that shows how a function depends on the outputs. A subclass supplies + and *."""

    # Makes NumPy arrays leave arithmetic with one to its own methods.
    __array_ufunc__ = None
    __add__: Callable[..., Any]
    __mul__: Callable[..., Any]

    def __neg__(self) -> Any:
        return self * -1.0

    def __sub__(self, other: Any) -> Any:
        return self + -other

    def __truediv__(self, other: Any) -> Any:
        return self * (1 / other)

    def __pow__(self, other: Any) -> Any:
        raise NoClosedForm

    __rtruediv__ = __rpow__ = __pow__


class TracingAlgebra:
    """Applies a subclass's method `_name` to `Traced` values. Coefficients are computed by `base`."""

    def __init__(self, base: Algebra) -> None:
        self.base = base

    def __getattr__(self, name: str) -> Callable[..., Any]:
        def apply(*operands: Any) -> Any:
            if not any(isinstance(operand, Traced) for operand in operands):
                return getattr(self.base, name)(*operands)
            if not hasattr(type(self), f"_{name}"):
                raise NoClosedForm
            return getattr(self, f"_{name}")(*operands)

        return apply


@dataclass(frozen=True, eq=False)
class Direction:
    """A linear combination of the outputs. Directions with equal keys are the same."""

    coefficients: tuple[Any, ...]

    @property
    def key(self) -> Hashable:
        if all(map(is_number, self.coefficients)):
            return tuple(float(f"{coefficient:.12e}") for coefficient in self.coefficients)
        return self


@dataclass(frozen=True)
class Affine:
    """scale · (direction · y) + offset. A constant has no direction."""

    offset: Any
    direction: Any = None
    scale: Any = 0.0

    @classmethod
    def output(cls, position: int, count: int) -> "Affine":
        return cls(0.0, Direction(tuple(float(i == position) for i in range(count))), 1.0)

    def scaled(self, factor: Any) -> "Affine":
        if is_zero(factor):
            return Affine(0.0)
        return Affine(times(self.offset, factor), self.direction, times(self.scale, factor))

    def __add__(self, other: "Affine") -> "Affine":
        offset = plus(self.offset, other.offset)
        if self.direction is None or other.direction is None:
            return Affine(offset, self.direction or other.direction, plus(self.scale, other.scale))
        if self.direction.key == other.direction.key:
            scale = plus(self.scale, other.scale)
            return Affine(offset) if is_zero(scale) else Affine(offset, self.direction, scale)
        pairs = zip(self.direction.coefficients, other.direction.coefficients, strict=True)
        combined = [plus(times(self.scale, a), times(other.scale, b)) for a, b in pairs]
        lead = next((c for c in combined if c), 1.0) if all(map(is_number, combined)) else 1.0
        return Affine(offset, Direction(tuple(times(c, 1 / lead) for c in combined)), lead)


@dataclass(frozen=True)
class Quadratic:
    """An affine part plus products of affine factors. Left unexpanded, (y − 10⁶)² loses no digits."""

    affine: Affine
    products: tuple[tuple[Affine, Affine], ...] = ()

    @property
    def is_constant(self) -> bool:
        return self.affine.direction is None and not self.products

    @property
    def directions(self) -> dict[Hashable, Direction]:
        factors = (self.affine, *itertools.chain(*self.products))
        return {factor.direction.key: factor.direction for factor in factors if factor.direction}

    def scaled(self, factor: Any) -> "Quadratic":
        products = () if is_zero(factor) else tuple((a.scaled(factor), b) for a, b in self.products)
        return Quadratic(self.affine.scaled(factor), products)

    def coefficients(self) -> tuple[Any, Any, Any]:
        """Those of 1, u and u², where u is the only direction."""
        constant = plus(self.affine.offset, *(times(a.offset, b.offset) for a, b in self.products))
        mixed = (plus(times(a.scale, b.offset), times(a.offset, b.scale)) for a, b in self.products)
        curvature = plus(*(times(a.scale, b.scale) for a, b in self.products))
        return constant, plus(self.affine.scale, *mixed), curvature

    def at(self, u: Any) -> Any:
        def value(factor: Affine) -> Any:
            return plus(times(factor.scale, u), factor.offset)

        return plus(value(self.affine), *(times(value(a), value(b)) for a, b in self.products))

    def __add__(self, other: "Quadratic") -> "Quadratic":
        return Quadratic(self.affine + other.affine, self.products + other.products)

    def __mul__(self, other: "Quadratic") -> "Quadratic":
        for constant, rest in ((self, other), (other, self)):
            if constant.is_constant:
                return rest.scaled(constant.affine.offset)
        if self.products or other.products:
            raise NoClosedForm
        return Quadratic(Affine(0.0), ((self.affine, other.affine),))


@dataclass(frozen=True)
class Interval:
    """Where direction · y is above all of `lowers` and below all of `uppers`."""

    direction: Direction
    lowers: tuple[Any, ...] = ()
    uppers: tuple[Any, ...] = ()

    def __and__(self, other: "Interval") -> "Interval":
        lowers = _tightest(self.lowers + other.lowers, max)
        return Interval(self.direction, lowers, _tightest(self.uppers + other.uppers, min))

    def ends(self, xp: Algebra) -> tuple[Any, Any]:
        """The lower and upper end; None where it is open."""
        low = reduce(xp.maximum, self.lowers) if self.lowers else None
        high = reduce(xp.minimum, self.uppers) if self.uppers else None
        return low, high if low is None or high is None else xp.maximum(high, low)

    @property
    def is_empty(self) -> bool:
        pairs = itertools.product(self.lowers, self.uppers)
        return any(low is high or (is_number(low) and is_number(high) and low >= high) for low, high in pairs)


def _tightest(bounds: Sequence[Any], pick: Callable[[Any], Any]) -> tuple[Any, ...]:
    constants = [bound for bound in bounds if is_number(bound)]
    varying = {id(bound): bound for bound in bounds if not is_number(bound)}
    return (*varying.values(), *([pick(constants)] if constants else []))


@dataclass(frozen=True)
class Region:
    """An intersection of intervals. `gate` is 0 or 1, for conditions that do not involve the outputs."""

    intervals: dict[Hashable, Interval] = field(default_factory=dict)
    gate: Any = 1.0

    @classmethod
    def of(cls, interval: Interval, gate: Any = 1.0) -> "Region":
        return cls({interval.direction.key: interval}, gate)

    def __and__(self, other: "Region") -> "Region":
        both = self.intervals.keys() & other.intervals.keys()
        shared = {key: self.intervals[key] & other.intervals[key] for key in both}
        return Region(self.intervals | other.intervals | shared, times(self.gate, other.gate))

    @property
    def is_empty(self) -> bool:
        return is_zero(self.gate) or any(interval.is_empty for interval in self.intervals.values())


Partition = list[tuple[Region, Quadratic]]


def _overlaps(first: Iterable[tuple[Region, Any]], second: Iterable[tuple[Region, Any]]) -> list[Any]:
    met = [(a & b, left, right) for (a, left), (b, right) in itertools.product(first, second)]
    met = [entry for entry in met if not entry[0].is_empty]
    if len(met) > _MAX_PIECES:
        raise NoClosedForm
    return met


@dataclass(frozen=True)
class Piecewise(Traced):
    """A sum of partitions, each a list of disjoint regions with a quadratic on each."""

    partitions: list[Partition]

    @classmethod
    def of(cls, value: Any) -> "Piecewise":
        if isinstance(value, Piecewise):
            return value
        return cls([[(Region(), Quadratic(value if isinstance(value, Affine) else Affine(value)))]])

    def merged(self) -> Partition:
        pieces, *others = self.partitions
        for other in others:
            pieces = [(region, a + b) for region, a, b in _overlaps(pieces, other)]
        return pieces

    def __add__(self, other: Any) -> "Piecewise":
        return Piecewise(self.partitions + Piecewise.of(other).partitions)

    def __mul__(self, other: Any) -> "Piecewise":
        if isinstance(other, Piecewise):
            return Piecewise([[(region, a * b) for region, a, b in _overlaps(self.merged(), other.merged())]])
        return Piecewise([[(region, q.scaled(other)) for region, q in pieces] for pieces in self.partitions])

    __radd__, __rmul__ = __add__, __mul__

    def __pow__(self, exponent: Any) -> "Piecewise":
        if not is_number(exponent) or exponent not in (1, 2):
            raise NoClosedForm
        return self if exponent == 1 else Piecewise([[(region, q * q) for region, q in self.merged()]])


@dataclass(frozen=True)
class Condition(Traced):
    """A partition into regions where a comparison is true or false."""

    regions: list[tuple[Region, bool]]


class PiecewiseAlgebra(TracingAlgebra):
    """The algebra that a formula runs on to show its pieces."""

    def _split(self, value: Piecewise, strict: bool) -> list[tuple[Region, Quadratic, bool]]:
        """The pieces, cut where they change sign, and whether each is positive."""
        return [cut for piece in value.merged() for cut in _overlaps([piece], self._sides(piece[1], strict))]

    def _abs(self, value: Piecewise) -> Piecewise:
        cuts = self._split(value, strict=False)
        return Piecewise([[(region, q if positive else q.scaled(-1.0)) for region, q, positive in cuts]])

    def _maximum(self, a: Any, b: Any) -> Piecewise:
        return self._where(self._less_equal(b, a), a, b)

    def _less_equal(self, a: Any, b: Any, strict: bool = False) -> Condition:
        return Condition([(region, positive) for region, _, positive in self._split(b + -a, strict)])

    def _less(self, a: Any, b: Any) -> Condition:
        return self._less_equal(a, b, strict=True)

    def _logical_not(self, a: Condition) -> Condition:
        return Condition([(region, not holds) for region, holds in a.regions])

    def _logical_and(self, a: Any, b: Any) -> Condition:
        met = _overlaps(self._regions(a), self._regions(b))
        return Condition([(region, left and right) for region, left, right in met])

    def _logical_or(self, a: Any, b: Any) -> Condition:
        met = _overlaps(self._regions(a), self._regions(b))
        return Condition([(region, left or right) for region, left, right in met])

    def _where(self, condition: Any, then: Any, otherwise: Any) -> Piecewise:
        pieces = []
        for wanted, branch in ((True, then), (False, otherwise)):
            regions = [entry for entry in self._regions(condition) if entry[1] == wanted]
            pieces += [(region, q) for region, _, q in _overlaps(regions, Piecewise.of(branch).merged())]
        return Piecewise([pieces])

    def _regions(self, condition: Any) -> list[tuple[Region, bool]]:
        if isinstance(condition, Condition):
            return condition.regions
        gate = float(condition) if is_number(condition) else self.base.where(condition, 1.0, 0.0)
        return [(Region(gate=gate), True), (Region(gate=1.0 - gate), False)]

    def _sides(self, q: Quadratic, strict: bool) -> list[tuple[Region, bool]]:
        """The regions where `q` is positive, and where it is not."""
        xp = self.base
        if q.is_constant:
            return self._regions((xp.less if strict else xp.less_equal)(0.0, q.affine.offset))
        direction, *others = q.directions.values()
        if others:
            raise NoClosedForm
        constant, slope, curvature = q.coefficients()
        if is_zero(curvature):
            rising = self._regions(xp.less(-_TINY, slope))
            if not is_number(slope):
                slope = xp.where(xp.less(xp.abs(slope), _TINY), _TINY, slope)
            elif slope == 0:
                return self._sides(Quadratic(Affine(constant)), strict)
            root = xp.named("root", -constant / slope)
            above, below = Interval(direction, lowers=(root,)), Interval(direction, uppers=(root,))
            return [
                (Region.of(interval, region.gate), rises == (interval is above))
                for region, rises in rising
                for interval in (above, below)
            ]
        if not is_number(curvature):
            raise NoClosedForm
        vertex = -slope / (2 * curvature)
        reach = xp.sqrt(xp.maximum(-q.at(vertex) / curvature, _TINY**2))
        left, right = xp.named("root", vertex - reach), xp.named("root", vertex + reach)
        return [
            (Region.of(Interval(direction, uppers=(left,))), curvature > 0),
            (Region.of(Interval(direction, (left,), (right,))), curvature < 0),
            (Region.of(Interval(direction, lowers=(right,))), curvature > 0),
        ]
