"""Hamiltonian Monte Carlo on many chains at once."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from bhmopt.numerics.iteration import iterate

#: (points, the chains that they belong to) → the log density and its gradient at each.
Target = Callable[[np.ndarray, np.ndarray], tuple[np.ndarray, ...]]

_ACCEPTANCE = 0.75  # near the optimum for paths of a few leapfrog steps
_PATH = 2.0  # about a quarter period of a standard normal, which leads to an independent point
_MOST_LEAPS = 24  # bounds the cost of a path where steps must be short
_DIVERGED = 50.0  # a path whose energy has risen so far is given up, before it reaches absurd parameters


@dataclass
class Leapfrog:
    rng: np.random.Generator
    #: It follows the mean acceptance of all chains, and so hardly depends on any one.
    step: float = 0.4

    @np.errstate(all="ignore")
    def offers(self, target: Target, z: np.ndarray, factors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The end of a path from each point, and Metropolis's log odds for moving there.

        `factors` holds, for each chain, a square root of the posterior's covariance as far as it is known.
        """
        # Short steps now and then get a chain out of a narrow place.
        steps = self.step * self.rng.uniform(0.1, 1.5, (len(z), 1))
        momentum = self.rng.standard_normal(z.shape)
        value, gradient = target(z, np.arange(len(z)))
        energy = np.sum(momentum**2, axis=1) / 2 - value
        ends = z.copy()
        log_odds = np.zeros(len(z))

        def leap(_: int, chains: np.ndarray, *state: np.ndarray) -> tuple[np.ndarray, ...]:
            momentum, gradient, factors = state
            momentum = momentum + steps[chains] / 2 * (gradient[:, None] @ factors)[:, 0]
            ends[chains] += steps[chains] * (factors @ momentum[..., None])[..., 0]
            value, gradient = target(ends[chains], chains)
            momentum += steps[chains] / 2 * (gradient[:, None] @ factors)[:, 0]
            gain = energy[chains] + value - np.sum(momentum**2, axis=1) / 2
            going = gain > -_DIVERGED
            log_odds[chains] = np.where(going, gain, -np.inf)
            return going, momentum, gradient, factors

        iterate(leap, min(math.ceil(_PATH / self.step), _MOST_LEAPS), momentum, gradient, factors)
        acceptance = np.exp(np.minimum(log_odds, 0)).mean()
        self.step = min(self.step * math.exp(acceptance - _ACCEPTANCE), 1.0)
        return np.where(np.isfinite(log_odds)[:, None], ends, z), log_odds


def accepted(log_odds: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Metropolis's rule. Odds that are not a number refuse the move."""
    return np.log(rng.random(len(log_odds))) < log_odds
