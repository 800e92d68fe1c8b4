"""Adaptive importance sampling from a proposal that starts at the modes and grows where it falls short."""

import math
from dataclasses import dataclass, replace

import numpy as np
from scipy.special import logsumexp, softmax

from bhmopt.calibration.posterior.density import Posterior
from bhmopt.calibration.posterior.mixture import Mixture
from bhmopt.calibration.sampling.flow import Blend, Flow
from bhmopt.calibration.sampling.weights import (
    effective_size,
    pareto_limit,
    resample,
    smoothed,
    tempering_power,
)
from bhmopt.display import at_most
from bhmopt.inference.diagnostics import Diagnostics
from bhmopt.numerics.matrices import covariance_factors

_ROUNDS = 30  # by then NUTS would have been as quick
_REMEMBERED_ROUNDS = 5  # older proposals are too poor to be worth evaluating again
_MOST_COMPONENTS = 40  # more cost as much to evaluate as the posterior itself
_LEAST_EFFECTIVE = 500  # fewer leave Pareto k too noisy to trust
# A point on a ridge counts as missed if a draw there would weigh this many times the average.
_MISSED_WEIGHT = 50


@dataclass(frozen=True)
class Weighted:
    """Draws from one proposal."""

    proposal: Mixture | Blend
    z: np.ndarray
    log_target: np.ndarray
    log_weights: np.ndarray

    @classmethod
    def draw(
        cls, posterior: Posterior, proposal: Mixture | Blend, count: int, rng: np.random.Generator
    ) -> "Weighted":
        z = proposal.sample(count, rng)
        # A finite floor lets a batch that missed the posterior altogether be handled like any other.
        log_target = np.maximum(posterior.log_density(z), -1e300)
        return cls(proposal, z, log_target, log_target - proposal.log_density(z))

    def extended(self, more: "Weighted") -> "Weighted":
        pairs = (self.z, more.z), (self.log_target, more.log_target), (self.log_weights, more.log_weights)
        return Weighted(self.proposal, *map(np.concatenate, pairs))

    @property
    def log_evidence(self) -> float:
        return float(logsumexp(self.log_weights)) - math.log(len(self.z))

    @property
    def effective(self) -> float:
        return effective_size(self.log_weights) if self.log_target.max() > -1e300 else 1.0


def importance_sample(
    posterior: Posterior, start: Mixture, ridge: np.ndarray, draws: int, rng: np.random.Generator
) -> tuple[np.ndarray, Diagnostics] | None:
    """Equally weighted draws, at least half of them effective. None if no proposal passes the checks.

    The proposal adapts until finishing with it is cheaper than adapting further, and only draws from that
    last proposal are kept. It must reach the points of `ridge`, which are typical of the posterior.
    """
    size, wanted = max(1000, 80 * start.dimension), max(0.65 * draws, _LEAST_EFFECTIVE)
    mixture = Mixture((start.weights + 1 / len(start.weights)) / 2, start.means, 1.1 * start.factors)
    proposal: Mixture | Blend = mixture
    heights = posterior.log_density(ridge) if len(ridge) else np.empty(0)
    history: list[Weighted] = []
    for rounds in at_most(range(1, _ROUNDS + 1), "Importance sampling"):
        sample = Weighted.draw(posterior, proposal, size, rng)
        missed = ridge[heights - proposal.log_density(ridge) > sample.log_evidence + math.log(_MISSED_WEIGHT)]
        ready = rounds > 2 and len(missed) <= len(ridge) // 10
        affordable = max(2 * wanted, 1.5 * rounds * size) + wanted * (rounds - 2) / 2
        while ready and (needed := wanted * len(sample.z) / sample.effective) < affordable:
            if sample.effective >= wanted:
                log_weights, k = smoothed(sample.log_weights)
                if k > pareto_limit(len(log_weights)):
                    break
                chosen, effective = resample(log_weights, draws, rng)
                if effective >= draws / 2:
                    return sample.z[chosen], Diagnostics("importance", effective, pareto_k=k)
            more = np.clip(math.ceil(1.05 * needed) - len(sample.z), size // 4, len(sample.z))
            sample = sample.extended(Weighted.draw(posterior, proposal, more, rng))
        history = [*history[1 - _REMEMBERED_ROUNDS :], sample]
        z, weights, variance = _pooled(history, rng)
        mixture = _grown(mixture, posterior, z, weights, variance, rng)
        missed = missed[rng.permutation(len(missed))[: min(4, _MOST_COMPONENTS + 4 - len(mixture.weights))]]
        mixture = _with_components(mixture, posterior, missed, 0.2)
        proposal = Blend.fitted(Flow.fitted(start, z, weights), mixture, z, weights)
    return None


def _pooled(history: list[Weighted], rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The recent rounds' draws, their weights, and their shares of the last proposal's variance."""
    z = np.concatenate([sample.z for sample in history])
    log_target = np.concatenate([sample.log_target for sample in history])
    # Weighting against all recent proposals together is far steadier than against each draw's own.
    pooled = np.array([math.log(len(sample.z)) + sample.proposal.log_density(z) for sample in history])
    log_weights = log_target - logsumexp(pooled, axis=0)
    weights = softmax(tempering_power(log_weights, max(100, 5 * z.shape[1])) * log_weights)
    # Light draws are thinned, and the survivors take their weight.
    least = 0.2 * (weights @ weights)
    kept = rng.uniform(size=len(z)) * least < weights
    weights = np.maximum(weights[kept], least)
    return z[kept], weights / weights.sum(), softmax(np.log(weights) + (log_target - pooled[-1])[kept])


def _grown(
    mixture: Mixture,
    posterior: Posterior,
    z: np.ndarray,
    weights: np.ndarray,
    variance: np.ndarray,
    rng: np.random.Generator,
) -> Mixture:
    """Refit `mixture`, after adding what components the draws support where the proposal is too thin."""
    supported = min(_MOST_COMPONENTS, int(1 / (weights @ weights) / (10 + mixture.dimension**2 / 2)))
    added = np.clip(supported - len(mixture.weights), 0, 1 + len(mixture.weights) // 2)
    seeds = z[rng.choice(len(z), added, replace=False, p=0.9 * variance + 0.1 * weights)]
    mixture = _with_components(mixture, posterior, seeds, 0.3)
    for _ in range(4):
        mixture = mixture.refitted(z, weights)
    # Small components watch the tails, and are worth more draws than their probability.
    return replace(mixture, weights=0.85 * mixture.weights + 0.15 / len(mixture.weights))


def _with_components(proposal: Mixture, posterior: Posterior, centres: np.ndarray, share: float) -> Mixture:
    """Add a component, shaped by the posterior's curvature there, at each of `centres`."""
    if not len(centres):
        return proposal
    factors = covariance_factors(posterior.derivatives(centres).curvature)
    return proposal.joined(Mixture(np.full(len(centres), 1 / len(centres)), centres, factors), share)
