"""A proposal that bends, widens and skews, to follow a posterior around its main mode.

In many dimensions a posterior departs from a Gaussian in many small, separate ways. A mixture needs a
component for each combination of them; a triangular map needs a term for each.
"""

from dataclasses import dataclass

import numpy as np
from scipy.special import expit, logit

from bhmopt.calibration.posterior.mixture import Mixture

# A term is kept if it is this many standard errors from zero.
_SIGNIFICANT = 2.5
# E sqrt(1 + w²) for a standard normal w.
_MEAN_COSH = 1.3545


@dataclass(frozen=True, eq=False)
class Flow:
    """z = centre + factor · u, with an upper triangular factor. Each uᵢ depends on the later ones:

        uᵢ = shiftᵢ · features + exp(log_scaleᵢ · features) · sinh(asinh(wᵢ) + skewᵢ),

    with w a standard multivariate t. Hyperparameters come last in z, so the parameters' spread follows them.
    """

    #: One component, with a triangular factor.
    base: Mixture
    shifts: np.ndarray
    log_scales: np.ndarray
    skews: np.ndarray

    @classmethod
    def fitted(cls, start: Mixture, z: np.ndarray, weights: np.ndarray) -> "Flow":
        """Correct the Laplace approximation `start` by the terms that weighted draws show to be needed."""
        factor = np.linalg.qr(start.factors[start.weights.argmax()].T[:, ::-1]).R.T[::-1, ::-1]
        base = Mixture(np.ones(1), (weights @ z)[None], factor[None])
        u, error = _whitened(base, z), weights @ weights
        features = _features(base, u)
        gram = (features.T * weights) @ features
        size = base.dimension
        shifts, log_scales, skews = *np.zeros((2, size, len(gram))), np.zeros(size)
        for i in range(size):
            later = np.flatnonzero(np.arange(len(gram) - 1) % size > i) + 1
            shifts[i] = _regress(features, gram, weights, u[:, i], later, error)
            residual = u[:, i] - features @ shifts[i]
            # |residual| / its mean − 1 estimates the change in the log scale.
            magnitude = np.abs(residual) / (weights @ np.abs(residual))
            log_scales[i] = _regress(features, gram, weights, magnitude - 1, later[later > 2 * size], error)
            residual /= np.exp(features @ log_scales[i])
            sd = np.sqrt(weights @ residual**2)
            log_scales[i, 0] += np.log(sd)
            # A normal sample's skewness has the variance 6 / n.
            skew = weights @ np.clip(residual / sd, -3, 3) ** 3
            skews[i] = np.clip(skew / 1.5, -0.7, 0.7) * (skew**2 > 4 * 6 * error)
        return cls(base, shifts, log_scales, skews)

    def sample(self, count: int, rng: np.random.Generator) -> np.ndarray:
        base, size = self.base, self.base.dimension
        mean, sd = self._moments
        skewed = (np.sinh(np.arcsinh(base.standard_draws(count, rng)) + self.skews) - mean) / sd
        u, features = np.zeros((count, size), order="F"), np.ones((count, 1 + 3 * size), order="F")
        for i in reversed(range(size)):
            u[:, i] = features @ self.shifts[i] + np.exp(features @ self.log_scales[i]) * skewed[:, i]
            features[:, 1 + i :: size] = _features(base, u, [i])[:, 1:]
        return base.means + u @ base.factors[0].T

    def log_density(self, z: np.ndarray) -> np.ndarray:
        u = _whitened(self.base, z)
        features = _features(self.base, u)
        logs = features @ self.log_scales.T
        mean, sd = self._moments
        skewed = mean + sd * (u - features @ self.shifts.T) / np.exp(logs)
        w = skewed * np.cosh(self.skews) - np.sqrt(1 + skewed**2) * np.sinh(self.skews)
        stretch = np.log(sd * np.sqrt((1 + w**2) / (1 + skewed**2))) - logs
        volume = np.log(np.abs(np.diag(self.base.factors[0]))).sum()
        return self.base.log_standard(np.sum(w**2, axis=1)) + stretch.sum(axis=1) - volume

    @property
    def _moments(self) -> tuple[np.ndarray, np.ndarray]:
        """The mean and standard deviation of sinh(asinh(w) + skew) for a standard normal w."""
        cosh, sinh = np.cosh(self.skews), np.sinh(self.skews)
        return _MEAN_COSH * sinh, np.sqrt(cosh**2 + (2 - _MEAN_COSH**2) * sinh**2)


def _whitened(base: Mixture, z: np.ndarray) -> np.ndarray:
    return (z - base.means) @ np.linalg.inv(base.factors[0]).T


def _features(base: Mixture, u: np.ndarray, columns: slice | list[int] = slice(None)) -> np.ndarray:
    """A constant, u, and then the square and the value of each standardised z, both tamed far out."""
    rows = base.factors[0][columns]
    x = u @ (rows / np.linalg.norm(rows, axis=1, keepdims=True)).T
    tamed = x / np.sqrt(1 + x**2 / 25)
    return np.column_stack([np.ones(len(u)), u[:, columns], x * tamed, tamed])


def _regress(
    features: np.ndarray,
    gram: np.ndarray,
    weights: np.ndarray,
    y: np.ndarray,
    candidates: np.ndarray,
    error: float,
) -> np.ndarray:
    """Weighted least squares on the constant and on the significant `candidates`, chosen one at a time."""
    moments, chosen = (weights * y) @ features, [0]
    while True:
        solved = np.linalg.solve(
            gram[np.ix_(chosen, chosen)], np.column_stack([moments[chosen], gram[chosen]])
        )
        unexplained = weights @ y**2 - solved[:, 0] @ moments[chosen]
        novelty = np.diag(gram) - np.sum(gram[chosen] * solved[:, 1:], axis=0)
        gains = ((moments - solved[:, 0] @ gram[chosen]) ** 2 / np.maximum(novelty, 0.02))[candidates]
        if not len(gains) or gains.max() < _SIGNIFICANT**2 * error * unexplained:
            coefficients = np.zeros(len(gram))
            coefficients[chosen] = solved[:, 0]
            return coefficients
        chosen.append(candidates[gains.argmax()])


@dataclass(frozen=True)
class Blend:
    """A flow, with a mixture to cover other modes and whatever else it cannot follow."""

    flow: Flow
    mixture: Mixture
    flow_share: float

    @classmethod
    def fitted(cls, flow: Flow, mixture: Mixture, z: np.ndarray, weights: np.ndarray) -> "Blend":
        advantage, share = flow.log_density(z) - mixture.log_density(z), 0.5
        for _ in range(5):
            share = np.clip(weights @ expit(advantage + logit(share)), 0.1, 0.9)
        return cls(flow, mixture, share)

    def sample(self, count: int, rng: np.random.Generator) -> np.ndarray:
        own = rng.binomial(count, self.flow_share)
        return np.concatenate([self.flow.sample(own, rng), self.mixture.sample(count - own, rng)])

    def log_density(self, z: np.ndarray) -> np.ndarray:
        own = np.log(self.flow_share) + self.flow.log_density(z)
        return np.logaddexp(own, np.log1p(-self.flow_share) + self.mixture.log_density(z))
