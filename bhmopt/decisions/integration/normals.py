"""The Gaussians that a risk measure integrates over, as numbers or as Pyomo expressions."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import product
from typing import Any

import numpy as np

from bhmopt.decisions.integration.piecewise import Direction, NoClosedForm
from bhmopt.expressions.algebra import NUMBERS, Algebra, is_number, is_zero, plus, times
from bhmopt.predictors.gaussians import Gaussians, mixture_moments

#: Added to a variance before its root is taken, so that an exact prediction divides by no zero.
VARIANCE_FLOOR = 1e-60


@dataclass(frozen=True, eq=False)
class Normals:
    """Weighted Gaussians at each of some points. Values per member have the shape (members, points)."""

    outputs: tuple[str, ...]
    logarithmic: np.ndarray
    weights: np.ndarray
    mean: np.ndarray
    covariance: np.ndarray
    xp: Algebra = NUMBERS
    _known: dict[Hashable, Any] = field(default_factory=dict, init=False)
    #: The pairs of correlated directions that integrals have needed so far.
    angles: dict[Hashable, Any] = field(default_factory=dict, init=False)

    def marginal(self, outputs: Sequence[str]) -> "Normals":
        kept = [self.outputs.index(name) for name in outputs]
        mean, covariance = self.mean[..., kept], self.covariance[..., kept, :][..., kept]
        return Normals(tuple(outputs), self.logarithmic[kept], self.weights, mean, covariance, self.xp)

    def at_point(self, i: int) -> "Normals":
        covariance = self.covariance[:, [i % self.covariance.shape[1]]]
        return replace(self, mean=self.mean[:, [i]], covariance=covariance)

    def is_log(self, direction: Direction) -> bool:
        """Whether it is an output with a log link. Raises NoClosedForm if it combines one with others."""
        used = [i for i, coefficient in enumerate(direction.coefficients) if not is_zero(coefficient)]
        if not self.logarithmic[used].any():
            return False
        if len(used) > 1 or not is_number(direction.coefficients[used[0]]):
            raise NoClosedForm
        return True

    def score(self, direction: Direction, value: Any) -> Any:
        """The standard score at which the outputs have this `value` along `direction`."""
        if self.is_log(direction):
            value = self.xp.log(self.xp.maximum(value, 1e-100))
        return (value - self.centre(direction)) / self.std(direction)

    def average(self, values: Any) -> np.ndarray:
        """The weighted mean over members, one value a point."""
        return self.xp.matmul(self.weights[None, :], np.broadcast_to(values, self.mean.shape[:2]))[0]

    @cached_property
    def moments(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The mixture's mean, and its covariances between and within members, before any log link."""
        gaussians = Gaussians(self.mean, self.covariance, self.covariance)
        return mixture_moments(gaussians, self.weights, np.zeros_like(self.logarithmic), False, self.xp)[:3]

    def matched(self) -> "Normals":
        """The single Gaussian with the mixture's mean and covariance."""
        centre, between, within = self.moments
        covariance = self.xp.named("mixture_covariance", between + within)
        return replace(self, weights=np.ones(1), mean=centre[None], covariance=covariance[None])

    def smoothed(self, bandwidth: float) -> "Normals":
        """Widen each member by `bandwidth` of the members' spread, and draw them in to keep the variance."""
        if not bandwidth:
            return self
        centre, between, _ = self.moments
        mean = self.xp.named("smoothed_mean", centre + np.sqrt(1 - bandwidth**2) * (self.mean - centre))
        widening = self.xp.named("widening", bandwidth**2 * between)
        return replace(self, mean=mean, covariance=self.covariance + widening)

    def entry(self, row: int, column: int) -> Any:
        """One entry of the covariances: the constant 0 when it is zero throughout."""
        values = self.covariance[..., row, column]
        if values.dtype == object:
            return 0.0 if all(map(is_zero, values.flat)) else values
        return values if values.any() else 0.0

    def centre(self, direction: Direction) -> Any:
        key = ("centre", direction.key)
        if key not in self._known:
            terms = (times(c, self.mean[..., i]) for i, c in enumerate(direction.coefficients))
            self._known[key] = self.xp.named("centre", plus(*terms))
        return self._known[key]

    def covariance_between(self, first: Direction, second: Direction) -> Any:
        used = (
            [(i, c) for i, c in enumerate(each.coefficients) if not is_zero(c)] for each in (first, second)
        )
        return plus(*(times(times(a, b), self.entry(i, j)) for (i, a), (j, b) in product(*used)))

    def std(self, direction: Direction) -> Any:
        key = ("std", direction.key)
        if key not in self._known:
            variance = self.covariance_between(direction, direction)
            self._known[key] = self._root(variance, len(self.outputs) > 1)
        return self._known[key]

    def angle(self, first: Direction, second: Direction) -> Any:
        """The arcsine of their correlation, kept just short of ±π/2. The constant 0 if there is none."""
        key = first.key, second.key
        if key not in self.angles:
            if is_zero(shared := self.covariance_between(first, second)):
                return 0.0
            xp, limit = self.xp, 1 - 1e-9
            rho = xp.named("correlation", shared / (self.std(first) * self.std(second)))
            self.angles[key] = xp.named("angle", xp.arcsin(limit * xp.maximum(xp.minimum(rho, 1.0), -1.0)))
        return self.angles[key]

    @cached_property
    def cholesky(self) -> list[list[Any]]:
        factor: list[list[Any]] = []
        for i in range(len(self.outputs)):
            factor.append([])
            for j in range(i + 1):
                known = (times(-1.0, times(a, b)) for a, b in zip(factor[i], factor[j], strict=False))
                rest = plus(self.entry(i, j), *known)
                if i == j:
                    factor[i].append(self._root(rest, i > 0))
                else:
                    factor[i].append(self.xp.named("cholesky", times(rest, 1 / factor[j][j])))
        return factor

    def at(self, scores: np.ndarray) -> dict[str, np.ndarray]:
        """The outputs, as (nodes, members, points), at standard normal `scores` of shape (nodes, outputs)."""
        values = {}
        for i, (name, row) in enumerate(zip(self.outputs, self.cholesky, strict=True)):
            shift = plus(*(times(scores[:, j, None, None], entry) for j, entry in enumerate(row)))
            value = self.mean[..., i] + shift
            values[name] = self.xp.named("node", self.xp.exp(value) if self.logarithmic[i] else value)
        return values

    def centres(self) -> dict[str, np.ndarray]:
        """The outputs at each member's mean, as (members, points)."""
        columns = zip(self.outputs, self.logarithmic, np.moveaxis(self.mean, 2, 0), strict=True)
        return {name: self.xp.exp(column) if log else column for name, log, column in columns}

    def _root(self, variance: Any, may_cancel: bool) -> Any:
        floored = self.xp.maximum(variance, VARIANCE_FLOOR) if may_cancel else variance + VARIANCE_FLOOR
        return self.xp.named("output_std", self.xp.sqrt(floored))
