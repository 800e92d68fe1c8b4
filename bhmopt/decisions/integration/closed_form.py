"""The exact mean of a piecewise quadratic under each Gaussian, from truncated normal moments."""

import itertools
import math
from collections.abc import Hashable
from functools import reduce
from typing import Any

import numpy as np

from bhmopt.decisions.integration.normals import Normals
from bhmopt.decisions.integration.piecewise import (
    Affine,
    Direction,
    Interval,
    NoClosedForm,
    Partition,
    Piecewise,
    Quadratic,
    Region,
)
from bhmopt.expressions.algebra import Algebra, is_number, is_zero, plus, times

# Gauss–Legendre nodes on (0, 1), crowded towards 1, where the integrand of a correlation near ±1 is steep.
# The error is under 1e-8 up to a correlation of 0.95, and beyond that under 0.2% of the larger tail.
_POINTS, _SIZES = np.polynomial.legendre.leggauss(12)
_ARC_NODES, _ARC_WEIGHTS = 1 - (1 + _POINTS) ** 2 / 4, _SIZES * (1 + _POINTS) / 2


def normal_density(z: Any, xp: Algebra) -> Any:
    return xp.exp(-0.5 * z**2) / math.sqrt(2 * math.pi)


def require_closed_form(function: Piecewise, normals: Normals) -> Partition:
    """The pieces that are not zero. Raises NoClosedForm for any that is bounded in too many directions."""
    every = itertools.chain(*function.partitions)
    pieces = [(region, q) for region, q in every if not (q.is_constant and is_zero(q.affine.offset))]
    for region, q in pieces:
        _require_integrable(region, q, normals)
    return pieces


def closed_form_mean(function: Piecewise, normals: Normals) -> Any:
    """E f for each member."""
    # Everything is checked first, so that a refusal leaves no unused components on a block.
    pieces, integrator = require_closed_form(function, normals), _Integrator(normals)
    return plus(*(times(region.gate, integrator.piece(region, q)) for region, q in pieces))


def _require_integrable(region: Region, q: Quadratic, normals: Normals) -> None:
    bounded = {key: interval.direction for key, interval in region.intervals.items()}
    directions = bounded | q.directions
    logarithmic = [normals.is_log(direction) for direction in directions.values()]
    if q.is_constant:
        pairs = itertools.combinations(bounded.values(), 2)
        integrable = len(bounded) == 2 or all(is_zero(normals.covariance_between(a, b)) for a, b in pairs)
    else:
        integrable = len(directions) <= 1 if any(logarithmic) else len(bounded) <= (1 if q.products else 2)
    if not integrable:
        raise NoClosedForm


class _Integrator:
    """Integrates pieces, computing Φ and φ once at each breakpoint."""

    def __init__(self, normals: Normals) -> None:
        self.normals, self.xp = normals, normals.xp
        self.known: dict[Hashable, tuple[Any, Any]] = {}

    def piece(self, region: Region, q: Quadratic) -> Any:
        """With t the standard score along the bounded direction, each affine factor has mean a + b·t."""
        intervals = list(region.intervals.values())
        if q.is_constant:
            return times(self._chance(intervals), q.affine.offset)
        if len(intervals) == 2:
            return self._linear_piece(intervals, q.affine)
        interval = intervals[0] if intervals else Interval(next(iter(q.directions.values())))
        ends = self._ends(interval)
        if self.normals.is_log(interval.direction):
            return self._lognormal_piece(interval.direction, ends, q)
        level, slope = self._line(q.affine, interval)
        curvature = 0.0
        for first, second in q.products:
            (a, b), (c, d) = self._line(first, interval), self._line(second, interval)
            shared = self.normals.covariance_between(first.direction, second.direction)
            level = plus(level, a * c, times(times(first.scale, second.scale), shared))
            slope = plus(slope, times(a, d), times(c, b))
            curvature = plus(curvature, times(b, d))
        sides = ((sign, z) for sign, z in zip((1.0, -1.0), ends, strict=True) if z is not None)
        edges = [times(sign, times(plus(slope, times(curvature, z)), self._density(z))) for sign, z in sides]
        return plus(times(level, self._mass(ends)), *edges)

    def _chance(self, intervals: list[Interval]) -> Any:
        mass = reduce(times, (self._mass(self._ends(interval)) for interval in intervals), 1.0)
        return plus(mass, self._overlap(*intervals) if len(intervals) == 2 else 0.0)

    def _linear_piece(self, intervals: list[Interval], line: Affine) -> Any:
        """By Stein's lemma, each edge of the region adds its density times the line's slope across it."""
        xp, terms = self.xp, []
        angle = self.normals.angle(*(interval.direction for interval in intervals))
        rho, rest = xp.named("correlation", xp.sin(angle)), xp.named("uncorrelated", xp.cos(angle))
        for own, other in (intervals, intervals[::-1]):
            level, slope = self._line(line, own)
            for sign, z in zip((1.0, -1.0), self._ends(own), strict=True):
                if z is not None:
                    along = [None if end is None else (end - rho * z) / rest for end in self._ends(other)]
                    terms.append(sign * slope * self._density(z) * self._mass(along))
        return plus(level * self._chance(intervals), *terms)

    def _overlap(self, first: Interval, second: Interval) -> Any:
        """What their correlation ρ adds to the chance of both, by Sheppard's formula. At a corner (h, k):

        ∫ exp((hk sin θ − (h² + k²) / 2) / cos² θ) dθ / 2π, from 0 to asin ρ.
        """
        xp, angle = self.xp, self.normals.angle(first.direction, second.direction)
        if is_zero(angle):
            return 0.0
        sines = self._once("sines", angle, lambda a: xp.named("sine", xp.sin(_ARC_NODES[:, None, None] * a)))
        corners = []
        for (i, h), (j, k) in itertools.product(*(enumerate(self._ends(each)) for each in (first, second))):
            if h is not None and k is not None:
                product, squares = xp.named("corner", h * k), xp.named("corner", (h**2 + k**2) / 2)
                heights = xp.exp((product * sines - squares) / (1 - sines**2))
                corners.append(xp.sum((-1) ** (i + j) * _ARC_WEIGHTS[:, None, None] * heights, axis=0))
        return angle / (2 * math.pi) * plus(*corners)

    def _lognormal_piece(self, direction: Direction, ends: list[Any], q: Quadratic) -> Any:
        """E[yᵏ; l < t < u] = exp(kμ + k²σ²/2) (Φ(u − kσ) − Φ(l − kσ))."""
        centre, std = self.normals.centre(direction), self.normals.std(direction)
        constant, *higher = q.coefficients()
        terms = [times(constant, self._mass(ends))]
        for power, coefficient in enumerate(higher, start=1):
            if not is_zero(coefficient):
                mass = self._mass([None if z is None else z - power * std for z in ends])
                terms.append(coefficient * self.xp.exp(power * centre + (power * std) ** 2 / 2) * mass)
        return plus(*terms)

    def _line(self, factor: Affine, interval: Interval) -> tuple[Any, Any]:
        if factor.direction is None:
            return factor.offset, 0.0
        level = plus(times(factor.scale, self.normals.centre(factor.direction)), factor.offset)
        if not (interval.lowers or interval.uppers):
            return level, 0.0
        slope = self.normals.std(interval.direction)
        if factor.direction.key != interval.direction.key:
            slope = self.normals.covariance_between(factor.direction, interval.direction) / slope
        return level, times(factor.scale, slope)

    def _ends(self, interval: Interval) -> list[Any]:
        """The standard scores of the interval's ends; None where it is open."""

        def score(end: Any) -> Any:
            return self.xp.named("score", self.normals.score(interval.direction, end))

        ends = interval.ends(self.xp)
        return [None if end is None else self._once(interval.direction.key, end, score) for end in ends]

    def _mass(self, ends: list[Any]) -> Any:
        low, high = (
            open_end if z is None else self._once("cdf", z, self.xp.normal_cdf)
            for z, open_end in zip(ends, (0.0, 1.0), strict=True)
        )
        return high if is_zero(low) else high - low

    def _density(self, z: Any) -> Any:
        return self._once("density", z, lambda z: self.xp.named("normal_density", normal_density(z, self.xp)))

    def _once(self, label: Hashable, argument: Any, compute: Any) -> Any:
        key = (label, ("value", argument) if is_number(argument) else id(argument))
        if key not in self.known:
            # Holding the argument keeps its id from being reused.
            self.known[key] = (compute(argument), argument)
        return self.known[key][0]
