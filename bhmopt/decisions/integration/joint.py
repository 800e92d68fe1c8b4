"""The probability that several linear limits all hold, for three or more outputs.

With pᵢ the chance that limit i is broken, and qᵢⱼ the chance that j is broken given that i is,

    P = exp(−r Σᵢ −log(1 − pᵢ) (1 + Σⱼ pⱼ) / (1 + Σⱼ qᵢⱼ)),

which counts limits that break together once (after de Caen's bound on a union). It is exact for independent
limits. Otherwise the factor r, near 1, is fitted so that P agrees with importance sampling at one point.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np
from scipy.optimize import brentq
from scipy.special import ndtr, ndtri

from bhmopt.decisions.integration.closed_form import closed_form_mean
from bhmopt.decisions.integration.normals import Normals
from bhmopt.decisions.integration.piecewise import (
    Affine,
    Interval,
    NoClosedForm,
    Piecewise,
    Quadratic,
    Region,
    Traced,
    TracingAlgebra,
)
from bhmopt.decisions.integration.sampling import correlated_normals
from bhmopt.expressions.algebra import is_number
from bhmopt.numerics.compression import stratified

#: Gives a standard error of about 0.2% of the risk, however small that is.
_SAMPLES = 2**16


@dataclass(frozen=True)
class Extreme(Traced):
    """The largest (`sign` 1) or smallest (−1) of some affine functions of the outputs, or just one (0)."""

    parts: tuple[Affine, ...]
    sign: int = 0

    @classmethod
    def of(cls, value: Any) -> "Extreme":
        return value if isinstance(value, Extreme) else cls((Affine(value),))

    def __add__(self, other: Any) -> "Extreme":
        other = Extreme.of(other)
        if self.sign and other.sign:
            raise NoClosedForm
        return Extreme(tuple(a + b for a in self.parts for b in other.parts), self.sign or other.sign)

    def __mul__(self, factor: Any) -> "Extreme":
        if isinstance(factor, Extreme) or (self.sign and not is_number(factor)):
            raise NoClosedForm
        sign = -self.sign if self.sign and factor < 0 else self.sign
        return Extreme(tuple(part.scaled(factor) for part in self.parts), sign)

    __radd__, __rmul__ = __add__, __mul__

    def joined(self, other: "Extreme", sign: int) -> "Extreme":
        if -sign in (self.sign, other.sign):
            raise NoClosedForm
        return Extreme(self.parts + other.parts, sign)


@dataclass(frozen=True)
class _Comparison(Traced):
    low: Any
    high: Any


class _ExtremeAlgebra(TracingAlgebra):
    """Recognises the `where` that a maximum, a minimum and the margin of `land` or `lor` are traced as."""

    _less = _less_equal = _Comparison

    def _abs(self, value: Extreme) -> Extreme:
        return value.joined(-value, 1)

    def _where(self, test: Any, then: Any, otherwise: Any) -> Extreme:
        if not (isinstance(test, _Comparison) and {id(then), id(otherwise)} == {id(test.low), id(test.high)}):
            raise NoClosedForm
        return Extreme.of(test.low).joined(Extreme.of(test.high), 1 if then is test.high else -1)


def as_extreme(function: Callable[..., Any], normals: Normals, fewest: int = 3) -> Extreme | None:
    """`function` as the largest or smallest of several linear ones, if it is that and has enough outputs."""
    count = len(normals.outputs)
    if count < fewest:
        return None
    outputs = {name: Extreme((Affine.output(i, count),)) for i, name in enumerate(normals.outputs)}
    try:
        found = Extreme.of(function(outputs, _ExtremeAlgebra(normals.xp)))
        for part in found.parts:
            if part.direction is None:
                return None
            normals.is_log(part.direction)
    except NoClosedForm:
        return None
    return found if found.sign else None


def exact_probability(margin: Extreme, normals: Normals) -> Any:
    """P(every part ≤ 0). Raises NoClosedForm unless the limits are uncorrelated, or in two directions."""
    regions = []
    for part in margin.parts:
        if not is_number(part.scale):
            raise NoClosedForm
        side = {"uppers" if part.scale > 0 else "lowers": (-part.offset / part.scale,)}
        regions.append(Region.of(Interval(part.direction, **side)))
    region = reduce(Region.__and__, regions)
    return closed_form_mean(Piecewise([[(region, Quadratic(Affine(1.0)))]]), normals)


@dataclass(frozen=True)
class Limits:
    """Every part of `margin` is at most zero, which is to say that standard normals stay below `scores`."""

    margin: Extreme
    normals: Normals

    @property
    def scores(self) -> np.ndarray:
        """(members, points, limits)."""
        pairs = zip(self.margin.parts, self._signs(), strict=True)
        columns = [
            sign * self.normals.score(part.direction, -part.offset / part.scale) for part, sign in pairs
        ]
        return self.normals.xp.named("limit_score", np.stack(np.broadcast_arrays(*columns), axis=-1))

    @property
    def correlation(self) -> np.ndarray:
        """(members or 1, points or 1, limits, limits)."""
        normals, count = self.normals, len(self.margin.parts)
        directions = [part.direction for part in self.margin.parts]
        units = [sign / normals.std(each) for sign, each in zip(self._signs(), directions, strict=True)]
        rows, columns = np.triu_indices(count, 1)
        entries = [
            normals.covariance_between(directions[i], directions[j]) * units[i] * units[j]
            for i, j in zip(rows, columns, strict=True)
        ]
        stacked = np.stack(np.broadcast_arrays(np.zeros((1, 1)), *entries)[1:], axis=-1)
        matrix = np.ones((*stacked.shape[:2], count, count), dtype=object if normals.xp.symbolic else float)
        matrix[..., rows, columns] = matrix[..., columns, rows] = normals.xp.named("correlation", stacked)
        return matrix

    def _signs(self) -> list[Any]:
        scales = (part.scale for part in self.margin.parts)
        return [float(np.sign(s)) if is_number(s) else s / abs(s) for s in scales]

    def hazard(self) -> np.ndarray:
        """−log P at r = 1, for each member and point."""
        xp, z, count = self.normals.xp, self.scores, len(self.margin.parts)
        others = np.nonzero(~np.eye(count, dtype=bool))[1].reshape(count, -1)
        rho = self.correlation[..., np.arange(count)[:, None], others]
        # Beyond its limit, a score has about this mean, and this variance.
        beyond = xp.named("mean_beyond", (z + xp.sqrt(z**2 + 3)) / 2)
        lost = xp.named("variance_lost", 1 - 1 / (2 + beyond**2))
        given = (rho * beyond[..., None] - z[..., others]) / xp.sqrt(1 - rho**2 * lost[..., None])
        # (1 + tanh(0.85 z)) / 2 is within 0.01 of Φ, and far shorter.
        alone = xp.sum(xp.named("chance_alone", xp.tanh(-0.85 * z))[..., others], axis=-1)
        overlap = (count + 1 + alone) / (count + 1 + xp.sum(xp.tanh(0.85 * given), axis=-1))
        return xp.named("hazard", xp.sum(-xp.log(xp.normal_cdf(z) + 1e-30) * overlap, axis=-1))

    def score(self) -> Any:
        """A smooth minimum of the scores: by how many standard deviations the tightest limit holds."""
        xp, z = self.normals.xp, self.scores[0]
        # Both the ramp and its inverse are exact for one limit. The power keeps 50 equal ones within 1 of it.
        shortfall = xp.named("shortfall", (xp.sqrt((3 - z) ** 2 + 1) + 3 - z) / 2)
        worst = xp.named("worst_shortfall", xp.sum(shortfall**8, axis=-1) ** 0.125)
        return 3 - worst + 0.25 / worst

    def fitted_factor(self) -> float:
        """The r at which the formula gives the sampled probability, at the first point."""
        weights, hazard = self.normals.weights, self.hazard()[:, 0]
        if not np.isfinite(hazard).all():
            return 1.0
        target = probability_below(self.scores[:, 0], self.correlation[:, 0], weights)

        def gap(factor: float) -> float:
            return weights @ np.exp(-factor * hazard) - target

        # Where the probability is 0 or 1 to rounding, any factor will do.
        return brentq(gap, 0.05, 20) if 1e-9 < target < 1 - 1e-9 and gap(0.05) * gap(20) < 0 else 1.0


def probability_below(scores: np.ndarray, correlation: np.ndarray, weights: np.ndarray) -> float:
    """P(z ≤ scores[s]) for z ~ N(0, correlation[s]), averaged over members s, which may share one."""
    rng, count = np.random.default_rng(0), scores.shape[1]
    chances = weights[:, None] * ndtr(-scores)
    if chances.sum() > 1:
        return _separated(scores, correlation, stratified(weights, _SAMPLES), rng)
    if not chances.any():
        return 1.0
    # Owen, Maximov and Chertkov's sampler: break one limit, and count how many are then broken.
    members, limit = np.divmod(stratified(chances.ravel(), _SAMPLES), count)
    z, rows = correlated_normals(correlation, members, rng), np.arange(_SAMPLES)
    beyond = -ndtri((1 - rng.random(_SAMPLES)) * ndtr(-scores[members, limit]))
    z += correlation[members % len(correlation), limit] * (beyond - z[rows, limit])[:, None]
    return float(1 - chances.sum() * np.mean(1 / (z > scores[members]).sum(axis=1).clip(1)))


def _separated(scores: np.ndarray, correlation: np.ndarray, members: np.ndarray, rng: Any) -> float:
    """Genz's separation of variables, whose error is small beside a small probability."""
    factor = np.linalg.cholesky(correlation + 1e-9 * np.eye(scores.shape[1]))
    position = members % len(correlation)
    z, probability = np.zeros((len(members), scores.shape[1])), np.ones(len(members))
    for i in range(scores.shape[1]):
        row = factor[position, i]
        chance = ndtr((scores[members, i] - np.einsum("nj,nj->n", row, z)) / row[:, i])
        probability *= chance
        z[:, i] = ndtri((rng.random(len(members)) * chance).clip(1e-300))
    return float(probability.mean())
