"""The parts of a network, as plain arrays. Every array of weights has the members on its first axis."""

from dataclasses import dataclass, replace

import numpy as np

from bhmopt.expressions import NUMBERS, Algebra
from bhmopt.storage import stored

NOISE_KNOTS = np.array([-1.0, 0.0, 1.0])  # in standard deviations: a bend low, mid and high in each input
_CHUNK = 2048  # rows whose features stay in the processor's cache


@stored("HiddenLayers", "weights biases activation")
@dataclass(frozen=True, eq=False)
class HiddenLayers:
    """h₀ = z, and hₖ = activation(hₖ₋₁Wₖ + bₖ). The features are φ = (h_last, z, 1).

    `weights` are (members, from, to) and `biases` (members, 1, to); a first axis of 1 is shared by all.
    With no layers, φ = (z, 1) and the network is affine.
    """

    weights: tuple[np.ndarray, ...] = ()
    biases: tuple[np.ndarray, ...] = ()
    activation: str = "tanh"

    @property
    def widths(self) -> tuple[int, ...]:
        return tuple(weight.shape[-1] for weight in self.weights)

    def of_members(self, members: np.ndarray) -> "HiddenLayers":
        def pick(arrays: tuple[np.ndarray, ...]) -> tuple[np.ndarray, ...]:
            return tuple(array if len(array) == 1 else array[members] for array in arrays)

        return replace(self, weights=pick(self.weights), biases=pick(self.biases))

    def activations(self, z: np.ndarray, xp: Algebra = NUMBERS, lift: bool = False) -> list[np.ndarray]:
        """Each layer's (members, points, units) values at the standardised inputs `z` (points, inputs)."""
        declare = xp.lifted if lift else xp.named
        layers = [z[None]]
        for weight, bias in zip(self.weights, self.biases, strict=True):
            total = xp.matmul(layers[-1], weight) + bias
            if self.activation == "tanh":
                layers.append(declare("unit", xp.tanh(total)) if xp.symbolic else _tanh(total))
            else:
                total = xp.named("unit_input", total)
                elu = xp.where(xp.less(0.0, total), total, xp.exp(xp.minimum(total, 0.0)) - 1)
                layers.append(declare("unit", elu))
        return layers[1:]

    def slope(self, h: np.ndarray) -> np.ndarray:
        """The activation's derivative where its value is `h`."""
        return 1 - h * h if self.activation == "tanh" else np.minimum(h + 1, 1)

    def features(self, z: np.ndarray, activations: list[np.ndarray] | None = None) -> np.ndarray:
        """φ = (h_last, z, 1), as (members, points, features), from the `activations` if they are at hand."""
        last = (activations or self.activations(z))[-1] if self.weights else np.empty((1, len(z), 0))
        members, points, width = last.shape
        features = np.ones((members, points, width + z.shape[1] + 1), dtype=np.result_type(z, last))
        features[..., :width] = last
        features[..., width:-1] = z
        return features


def _tanh(values: np.ndarray) -> np.ndarray:
    """Twice as fast as NumPy's, which was a third of a controller's call, and as exact in absolute terms."""
    return 2 / (1 + np.exp(np.minimum(-2 * values, 50))) - 1


@stored("LastLayer", "mean factor")
@dataclass(frozen=True, eq=False)
class LastLayer:
    """Gaussian weights w ~ N(m, LLᵀ) for each member and output, so that y ~ N(φ·m, ‖Lᵀφ‖²).

    `mean` is (members, outputs, features) and `factor` (members, outputs, features, features).
    """

    mean: np.ndarray
    factor: np.ndarray

    def of_members(self, members: np.ndarray) -> "LastLayer":
        return LastLayer(self.mean[members], self.factor[members])

    def moments(self, features: np.ndarray, xp: Algebra = NUMBERS) -> tuple[np.ndarray, np.ndarray]:
        """Each member's mean and variance, both (members, points, outputs)."""
        whitened = xp.matmul(features[:, None], self.factor)
        if xp.symbolic:
            variance = xp.sum(whitened**2, axis=-1)
        else:
            variance = np.einsum("mopf,mopf->mop", whitened, whitened)
        return xp.matmul(features, self.mean.mT), variance.mT


def mixture_at(hidden: HiddenLayers, last: LastLayer, z: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The mean and the model variance of the members together at `z`, both (rows, outputs)."""
    parts = (last.moments(hidden.features(z[rows])) for rows in row_chunks(len(z)))
    mean, variance = np.hstack([(m.mean(axis=0), m.var(axis=0) + v.mean(axis=0)) for m, v in parts])
    return mean, variance


def row_chunks(rows: int) -> list[slice]:
    return [slice(start, start + _CHUNK) for start in range(0, rows, _CHUNK)]


def triangular(factor: np.ndarray) -> np.ndarray:
    """A triangular factor of the same covariance, which halves the terms in a Pyomo block."""
    return np.swapaxes(np.linalg.qr(factor.mT, mode="r"), -1, -2)


@stored("Extrapolation", "low high growth axes")
@dataclass(frozen=True, eq=False)
class Extrapolation:
    """Uncertainty beyond the data, where members can agree and all be wrong: a variance of growth² Σᵢ dᵢ².

    dᵢ is how far zᵢ lies outside the range from `low` to `high`. Inside, the term is zero. Any
    `axes` (inputs, count) add coordinates z · axis, for inputs that moved together.
    """

    low: np.ndarray
    high: np.ndarray
    growth: np.ndarray
    axes: np.ndarray | None = None

    @classmethod
    def around(cls, z: np.ndarray, growth: np.ndarray, axes: np.ndarray | None = None) -> "Extrapolation":
        size = z.shape[1] + (0 if axes is None else axes.shape[1])
        return cls(np.full(size, np.inf), np.full(size, -np.inf), growth, axes).covering(z)

    def coordinates(self, z: np.ndarray, xp: Algebra = NUMBERS) -> np.ndarray:
        return z if self.axes is None else np.hstack([z, xp.matmul(z, self.axes)])

    def variance(self, z: np.ndarray, xp: Algebra = NUMBERS) -> np.ndarray:
        """The extra variance as (points, outputs)."""
        if not self.growth.any():
            return np.zeros((len(z), len(self.growth)))
        beyond = xp.abs(self.coordinates(z, xp) - (self.low + self.high) / 2) - (self.high - self.low) / 2
        doubled = beyond + xp.abs(beyond)
        return xp.named("distance", xp.sum(doubled**2, axis=-1))[:, None] * (self.growth**2 / 4)

    def covering(self, z: np.ndarray) -> "Extrapolation":
        along = self.coordinates(z)
        low, high = np.minimum(self.low, along.min(axis=0)), np.maximum(self.high, along.max(axis=0))
        return replace(self, low=low, high=high)


@stored("Noise", "level slopes correlation")
@dataclass(frozen=True, eq=False)
class Noise:
    """Observation noise with σ(z) = level · exp(Σᵢₖ vᵢₖ tanh(zᵢ − k)), for knots k = −1, 0, 1.

    The features are bounded, so far from the data σ neither vanishes nor overflows. `slopes` holds v as
    (3 · inputs, outputs), and is zero for constant noise.
    """

    level: np.ndarray
    slopes: np.ndarray
    correlation: np.ndarray

    @staticmethod
    def features(z: np.ndarray, xp: Algebra = NUMBERS) -> np.ndarray:
        return xp.tanh(z[:, :, None] - NOISE_KNOTS).reshape(len(z), -1)

    def std(self, z: np.ndarray, xp: Algebra = NUMBERS) -> np.ndarray:
        """σ as (points, outputs)."""
        if not self.slopes.any():
            return self.level[None].repeat(len(z), axis=0)
        return xp.named("noise_std", self.level * xp.exp(xp.matmul(self.features(z, xp), self.slopes)))

    def covariance(self, z: np.ndarray, xp: Algebra = NUMBERS) -> np.ndarray:
        std = self.std(z, xp)
        return self.correlation * std[:, :, None] * std[:, None, :]
