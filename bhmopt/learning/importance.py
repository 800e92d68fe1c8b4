"""Adaptive importance sampling from a mixture that starts at the modes and grows where it falls short."""

import math
from dataclasses import dataclass, replace

import numpy as np
from tqdm.auto import tqdm

from bhmopt.learning.mixture import Mixture, shares
from bhmopt.learning.modes import covariance_factors
from bhmopt.learning.posterior import Posterior

PARETO_LIMIT = 0.7
_ROUNDS = 30
_REMEMBERED_ROUNDS = 4
_MOST_COMPONENTS = 40
_LEAST_EFFECTIVE = 500


@dataclass(frozen=True)
class Weighted:
    """Draws from one proposal."""

    proposal: Mixture
    z: np.ndarray
    log_target: np.ndarray
    log_weights: np.ndarray

    @classmethod
    def draw(
        cls, posterior: Posterior, proposal: Mixture, count: int, rng: np.random.Generator
    ) -> "Weighted":
        z = proposal.sample(count, rng)
        # A finite floor lets a batch that missed the posterior altogether be handled like any other.
        log_target = np.maximum(posterior.log_density(z), -1e300)
        return cls(proposal, z, log_target, log_target - proposal.log_density(z))

    def extended(self, more: "Weighted") -> "Weighted":
        pairs = (self.z, more.z), (self.log_target, more.log_target), (self.log_weights, more.log_weights)
        return Weighted(self.proposal, *map(np.concatenate, pairs))

    @property
    def effective(self) -> float:
        return effective_size(self.log_weights) if self.log_target.max() > -1e300 else 1.0


def importance_sample(
    posterior: Posterior, start: Mixture, draws: int, rng: np.random.Generator
) -> tuple[np.ndarray, float, float] | None:
    """Equally weighted draws, how many effective ones they are (at least half), and Pareto k.

    The proposal adapts until finishing with it is cheaper than adapting further. Only draws from that last
    proposal are kept. None if no proposal passes the checks.
    """
    size, wanted = max(1000, 80 * start.dimension), max(0.65 * draws, _LEAST_EFFECTIVE)
    even = (start.weights + 1 / len(start.weights)) / 2
    proposal = Mixture(even, start.means, 1.1 * start.factors)
    history: list[Weighted] = []
    for rounds in tqdm(range(1, _ROUNDS + 1), "Importance sampling", disable=None, leave=False, delay=2):
        sample = Weighted.draw(posterior, proposal, size, rng)
        affordable = max(2 * wanted, 1.5 * rounds * size) + wanted * (rounds - 2) / 2
        while rounds > 2 and (needed := wanted * len(sample.z) / sample.effective) < affordable:
            if sample.effective >= wanted:
                k, chosen = pareto_k(sample.log_weights), resample(sample.log_weights, draws, rng)
                if k > PARETO_LIMIT:
                    break
                effective = min(draws**2 / np.sum(np.bincount(chosen) ** 2), sample.effective)
                if effective >= draws / 2:
                    return sample.z[chosen], effective, k
            more = max(size // 4, math.ceil(1.05 * needed) - len(sample.z))
            sample = sample.extended(Weighted.draw(posterior, proposal, more, rng))
        history = [*history[1 - _REMEMBERED_ROUNDS :], sample]
        proposal = _adapted(posterior, history, rng)
    return None


def _adapted(posterior: Posterior, history: list[Weighted], rng: np.random.Generator) -> Mixture:
    """Fit the last proposal to the recent rounds' draws, after adding components where it is too thin."""
    proposal, dimension = history[-1].proposal, posterior.dimension
    z = np.concatenate([sample.z for sample in history])
    log_target = np.concatenate([sample.log_target for sample in history])
    # Weighting against all recent proposals together is far steadier than against each draw's own.
    pooled = np.array([math.log(len(sample.z)) + sample.proposal.log_density(z) for sample in history])
    weights = _tempered(log_target - shares(pooled)[0], max(100, 5 * dimension))
    supported = min(_MOST_COMPONENTS, int(1 / (weights @ weights) / (10 + dimension**2 / 2)))
    added = min(supported - len(proposal.weights), 1 + len(proposal.weights) // 2)
    if added > 0:
        # Each draw's contribution to the variance of the last proposal's weights.
        blame = shares(np.log(weights + 1e-300) + log_target - pooled[-1])[1]
        seeds = z[rng.choice(len(z), added, replace=False, p=0.9 * blame + 0.1 * weights)]
        local = Mixture(
            np.full(added, 1 / added), seeds, covariance_factors(posterior.derivatives(seeds).curvature)
        )
        proposal = proposal.joined(local, 0.3)
    matter = weights > 0.01 / len(z)
    for _ in range(4):
        proposal = proposal.refitted(z[matter], weights[matter] / weights[matter].sum())
    # Small components watch the tails, and are worth more draws than their probability.
    even = 0.85 * proposal.weights + 0.15 / len(proposal.weights)
    return replace(proposal, weights=even)


def effective_size(log_weights: np.ndarray) -> float:
    weights = shares(log_weights)[1]
    return float(1 / (weights @ weights))


def _tempered(log_weights: np.ndarray, least: float) -> np.ndarray:
    """The weights, raised to a power small enough to leave `least` effective draws, if any does."""
    for power in 0.8 ** np.arange(80):
        if effective_size(power * log_weights) >= least:
            break
    return shares(power * log_weights)[1]


def resample(log_weights: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """Systematic resampling, which repeats a draw only if its weight demands it, in random order."""
    cumulative = np.cumsum(shares(log_weights)[1])
    levels = (rng.uniform() + np.arange(count)) / count * cumulative[-1]
    return rng.permutation(np.searchsorted(cumulative, levels))


def pareto_k(log_weights: np.ndarray) -> float:
    """The shape of a generalised Pareto fit to the largest weights. Above 0.7, averages are unreliable.

    This is the estimator of Zhang and Stephens (2009), as Pareto-smoothed importance sampling uses it.
    """
    count = math.ceil(min(len(log_weights) / 5, 3 * math.sqrt(len(log_weights))))
    largest = np.exp(np.sort(log_weights)[-count - 1 :] - log_weights.max())
    excess = np.maximum(largest[1:] - largest[0], 1e-300)
    grid = np.arange(30 + math.isqrt(count)) + 0.5
    rates = 1 / excess[-1] + (1 - np.sqrt(len(grid) / grid)) / (3 * excess[int(count / 4 + 0.5) - 1])
    shapes = np.log1p(-rates[:, None] * excess).mean(axis=1)
    rate = shares(count * (np.log(-rates / shapes) - shapes - 1))[1] @ rates
    return float((np.log1p(-rate * excess).sum() + 5) / (count + 10))
