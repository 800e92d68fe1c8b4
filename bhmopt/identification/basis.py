"""The prior on the discrepancy: where it enters the rates, and the functions that it is made of."""

from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
import pyomo.environ as pyo

from bhmopt.dynamics.model import columns_of
from bhmopt.dynamics.system import System
from bhmopt.errors import LimitError
from bhmopt.expressions import Formula
from bhmopt.expressions.rewriting import Writer
from bhmopt.filtering.equations import RateErrors
from bhmopt.identification.scales import NEGLIGIBLE, Scales
from bhmopt.identification.structure import growth_gates
from bhmopt.inference.priors import Prior
from bhmopt.numerics.quadrature import spread_points

#: Sines for a variable that a rate depends on, and for an input that it should not depend on.
_SINES, _FEW_SINES = 10, 3
#: Each range is scaled to ±0.5, and saturates at ±_SATURATION, short of where the sines vanish.
_SATURATION, _BOUNDARY = 0.9, 1.2
#: The Matérn 3/2 length scale, in ranges: mostly smooth errors, with room for an overflow or a kink.
_LENGTH = 0.75
#: Radial functions of all the variables together, for errors that no sum of one-variable terms describes.
_CENTRES = 24
#: Their width is this share of a range, for each dimension's worth of distance.
_RADIAL_LENGTH = 0.25
#: At the prior's median scale of 0.1, each gain of the physics may be wrong by 30%.
_GAIN_ERROR = 3.0
#: A named parameter may be wrong by a factor of e², if the data say so.
_NAMED_SIZE = 2.0
#: The posterior is a dense matrix, factorised at every iteration.
MOST_WEIGHTS = 4000
_MOST_ENTRIES = 200_000_000  # of the Jacobian, which is then 1.6 GB


@dataclass(frozen=True, eq=False)
class ErrorPrior:
    """The form of the errors, and their sizes before the data have scaled them."""

    errors: RateErrors
    #: The natural size of each error.
    sizes: np.ndarray
    #: Each weight is its amplitude, times its group's scale, times a standard normal.
    amplitudes: np.ndarray = field(default_factory=lambda: np.zeros(0))
    groups: np.ndarray = field(default_factory=lambda: np.zeros(0, int))
    #: The positions of the weights whose feature is a constant.
    constants: np.ndarray = field(default_factory=lambda: np.zeros(0, int))

    @classmethod
    def unrepeatable(
        cls, system: System, scales: Scales, names: Sequence[str], priors: Mapping[str, Prior]
    ) -> Self:
        """A disturbance and an offset in each of the states' rates or parameters `names`."""
        sizes, relative = [], []
        for name in names:
            if name in system.states:
                own = scales.rates[system.names.index(name)], False
            else:
                value = np.abs(scales.values[:, system.names.index(name)]).max()
                size, one_sign = _prior_size(priors[name]) if name in priors else (1.0, value > 0)
                own = (_NAMED_SIZE, True) if one_sign else (_NAMED_SIZE * max(size, value), False)
            sizes.append(own[0])
            relative.append(bool(own[1]))
        errors = RateErrors.unrepeatable(tuple(names), tuple(relative))
        return cls(replace(errors, gates=growth_gates(system, scales, names)), np.array(sizes))

    def with_repeatable(
        self,
        system: System,
        scales: Scales,
        varying: Sequence[str],
        priors: Mapping[str, Prior],
        readings: int,
    ) -> Self:
        """These errors with a Gaussian process in each, and one more in each of the `varying` parameters."""
        basis = Basis(system, scales, self.errors.targets, varying, priors, readings)
        more = [_prior_size(priors[name]) for name in basis.targets[len(self.sizes) :]]
        sizes = np.append(self.sizes, [size for size, _ in more])
        groups = basis.groups(sizes)
        keys = [key for _, own, _ in groups for key in own]
        features = {key: position for position, key in enumerate(dict.fromkeys(keys))}
        errors = replace(
            self.errors,
            targets=basis.targets,
            relative=(*self.errors.relative, *(relative for _, relative in more)),
            features=basis.formula(list(features)),
            weight_errors=np.array([error for error, own, _ in groups for _ in own], int),
            weight_features=np.array([features[key] for key in keys], int),
        )
        amplitudes = np.concatenate([np.zeros(0), *(own for *_, own in groups)])
        membership = np.repeat(range(len(groups)), [len(own) for _, own, _ in groups])
        constants = np.flatnonzero([key[0] == "constant" for key in keys])
        return type(self)(errors, sizes, amplitudes, membership, constants)


def _prior_size(prior: Prior) -> tuple[float, bool]:
    """How far a parameter may vary, and whether that is in its logarithm, since its sign is known."""
    least, low, high, most = prior.value(np.quantile(prior.quantiles, [0.005, 0.16, 0.84, 0.995]))[0]
    if least * most > 0:
        return min(abs(float(np.log(high / low))) / 2, 1.0), True
    return float(high - low) / 2, False


class Basis:
    """The functions for the errors in `names` and in the `varying` parameters. Too many are refused.

    A feature's key is ("sine", variable, harmonic), ("linear", variable) or ("radial", centre).
    """

    def __init__(
        self,
        system: System,
        scales: Scales,
        names: Sequence[str],
        varying: Sequence[str],
        learned: Container[str],
        readings: int,
    ) -> None:
        self.system, self.scales = system, scales
        self.varying, self.learned = varying, learned
        self.targets = (
            *names,
            *(name for name in varying if scales.slopes[:, system.names.index(name)].any()),
        )
        unobservable = np.flatnonzero(~scales.observable)
        self.variables = np.setdiff1d(np.flatnonzero(scales.width > 0), unobservable).tolist()
        self.effects = scales.slopes * scales.width / np.sqrt(12)
        self.involved = self.effects > NEGLIGIBLE * scales.rates[:, None]
        self.involved[:, : len(scales.rates)] |= np.eye(len(scales.rates), dtype=bool)
        points = ((scales.values - scales.centre)[:, self.variables]) / scales.width[self.variables]
        self.centres = _farthest_points(points, _CENTRES)
        self.length = _RADIAL_LENGTH * np.sqrt(len(self.variables))
        radial = np.exp(-np.sum((points[:, None] - self.centres) ** 2, axis=2) / (2 * self.length**2))
        self.radial_size = np.sqrt(np.mean(np.sum(radial**2, axis=1)))
        weights = sum(len(keys) for _, keys, _ in self.groups(np.ones(len(self.targets))))
        if weights > MOST_WEIGHTS:
            raise LimitError(
                f"A discrepancy in every rate of this model has {weights:,} weights, and the limit is "
                f"{MOST_WEIGHTS:,}. Name the doubtful states or parameters, as in discrepancy=['k']."
            )
        if (entries := readings * weights) > _MOST_ENTRIES:
            raise LimitError(
                f"The log's readings times the discrepancy's weights are {entries:,.0f}, and the limit is "
                f"{_MOST_ENTRIES:,}. Thin the log, or name the doubtful terms, as in discrepancy=['k']."
            )

    def groups(self, sizes: np.ndarray) -> list[tuple[int, list[Any], np.ndarray]]:
        """The error, the features and their amplitudes of each group, for errors of these `sizes`."""
        return [(i, *group) for i, name in enumerate(self.targets) for group in self._groups(name, sizes[i])]

    def _groups(self, name: str, size: float) -> Iterator[tuple[list[Any], np.ndarray]]:
        target, full = self.system.names.index(name), name not in self.varying
        additive, inputs = target < len(self.involved), self.system.input_columns
        rows = [target] if additive else (self.scales.slopes[:, target] > 0) & self.scales.observable
        involved = self.involved[rows].any(axis=0)
        if name not in self.learned:
            yield [("constant", 0)], np.array([size])
        for v in self.variables:
            if v != target or additive:
                count = _SINES if involved[v] else _FEW_SINES * (full and inputs.start <= v < inputs.stop)
                amplitude = max(size, self.effects[target, v]) if additive else size
                if count:
                    yield [("sine", v, j) for j in range(1, count + 1)], amplitude * _spectrum(count)
        if additive and (linear := [v for v in self.variables if involved[v] and self.effects[target, v]]):
            # Every gain may be wrong by a share of itself, and that error grows without end beyond the data.
            yield [("linear", v) for v in linear], _GAIN_ERROR * np.sqrt(12) * self.effects[target, linear]
        if full and len(self.variables) > 1:
            count = len(self.centres)
            yield [("radial", c) for c in range(count)], np.full(count, size / self.radial_size)

    def formula(self, keys: Sequence[Any]) -> Formula:
        names, scales = self.system.names, self.scales

        def features(**values: Any) -> dict[str, Any]:
            scaled = {
                v: (values[names[v]] - scales.centre[v]) * (1 / scales.width[v]) for v in self.variables
            }
            bounded = {v: _SATURATION * pyo.tanh(value * (1 / _SATURATION)) for v, value in scaled.items()}
            angles = {v: (value + _BOUNDARY) * (np.pi / 2 / _BOUNDARY) for v, value in bounded.items()}

            def feature(kind: str, which: int, harmonic: int = 0) -> Any:
                if kind == "constant":
                    return 1.0
                if kind == "radial":
                    pairs = zip(scaled.values(), self.centres[which].tolist(), strict=True)
                    return pyo.exp(sum((value - at) ** 2 for value, at in pairs) * (-0.5 / self.length**2))
                return scaled[which] if kind == "linear" else pyo.sin(harmonic * angles[which])

            return {str(position): feature(*key) for position, key in enumerate(keys)}

        # With no mean over the log, the features leave a parameter its meaning: its average there.
        raw = Formula.trace(features, names)
        means = raw.evaluate(columns_of(scales.values, names))
        add = Writer()
        results = add.copy(raw)
        for name, key in zip(results, keys, strict=True):
            if key[0] != "constant":
                results[name] = add("add", results[name], add("constant", -float(np.mean(means[name]))))
        return add.formula(results)


def _spectrum(count: int) -> np.ndarray:
    """The amplitudes of the sines that make a Matérn 3/2 process of unit variance."""
    frequencies, decay = np.arange(1, count + 1) * np.pi / (2 * _BOUNDARY), np.sqrt(3) / _LENGTH
    return np.sqrt(4 * decay**3 / _BOUNDARY) / (decay**2 + frequencies**2)


def _farthest_points(points: np.ndarray, count: int) -> np.ndarray:
    """Centres that cover the data and, less densely, the rest of the box ±0.5."""
    box = spread_points(4 * count, points.shape[1]) - 0.5
    candidates = np.vstack([points, box])
    priority = np.append(np.ones(len(points)), np.full(len(box), 0.4))
    chosen, distance = [], np.full(len(candidates), np.inf)
    best = int(np.argmin(np.sum((points - points.mean(axis=0)) ** 2, axis=1)))
    for _ in range(count):
        chosen.append(best)
        distance = np.minimum(distance, np.sum((candidates - candidates[best]) ** 2, axis=1))
        best = int(np.argmax(distance * priority))
    return candidates[chosen]
