"""Short chains of Langevin dynamics with momentum, for a density whose curvature is roughly known.

Each step takes one gradient. A step is refused only for the part of its energy error above a tolerance, which
brings a bias far below the chance error of so few steps, and lets them be longer.
"""

from dataclasses import dataclass
from typing import Protocol

import numpy as np

from bhmopt.numerics.ascent import Derivatives
from bhmopt.numerics.matrices import covariance_factors
from bhmopt.numerics.multistart import Curved

# Updates of the curvature, each followed by two steps. They take a chain from a mode to typical draws.
_WARM_UP = 3
# The rest were chosen by comparing predicted spreads with those of long, exact chains on twelve problems.
_FIRST_STEP, _LONGEST_STEP, _ACCEPTANCE, _ENERGY_TOLERANCE, _ADAPTATION = 0.6, 1.2, 0.9, 1.0, 0.25
# The share of its momentum that a chain keeps over one standard deviation.
_PERSISTENCE = 0.6


class Target(Curved, Protocol):
    def __call__(self, z: np.ndarray) -> tuple[np.ndarray, ...]:
        """The log density and its gradient at each row."""


@dataclass
class Langevin:
    """Every array has a row for each chain."""

    target: Target
    z: np.ndarray
    value: np.ndarray
    gradient: np.ndarray
    #: In the coordinates that `roots`, square roots of inverse curvatures, make standard.
    momentum: np.ndarray
    roots: np.ndarray
    steps: np.ndarray
    rng: np.random.Generator

    @classmethod
    def warmed_up(
        cls, target: Target, z: np.ndarray, at: Derivatives, rng: np.random.Generator
    ) -> "Langevin":
        value, gradient, curvature = (part.copy() for part in at)
        momentum, steps = rng.standard_normal(z.shape), np.full((len(z), 1), _FIRST_STEP)
        chains = cls(target, z.copy(), value, gradient, momentum, _roots(curvature), steps, rng)
        for turn in range(_WARM_UP):
            # A chain at a mode lacks energy, which only fresh momentum brings.
            persistence = 0.3 if turn < _WARM_UP - 1 else _PERSISTENCE
            chains._advance(persistence)
            chains._advance(persistence, curvature, 1 / (1.5 + turn))
            chains.roots = _roots(curvature)
        return chains

    def draws(self, length: int) -> np.ndarray:
        """(chains, length, coordinates), with two steps from each draw to the next."""
        found = np.empty((len(self.z), length, self.z.shape[1]))
        for position in range(2 * length):
            self._advance(_PERSISTENCE)
            found[:, position // 2] = self.z
        return found

    @np.errstate(all="ignore")
    def _advance(self, persistence: float, curvature: np.ndarray | None = None, weight: float = 0.0) -> None:
        """One step of every chain. Any `curvature` given moves towards that of the new point by `weight`."""
        # With these lengths, a leapfrog step keeps the energy of a standard normal exactly.
        kick, drift = np.tan(self.steps / 2), np.sin(self.steps)
        momentum = self.momentum + kick * (self.gradient[:, None] @ self.roots)[:, 0]
        z = self.z + drift * (self.roots @ momentum[..., None])[..., 0]
        value, gradient, *found = self.target(z) if curvature is None else self.target.derivatives(z)
        momentum += kick * (gradient[:, None] @ self.roots)[:, 0]
        gain = value - self.value - np.sum(momentum**2 - self.momentum**2, axis=1) / 2
        chance = np.exp(np.minimum(gain + _ENERGY_TOLERANCE, 0))
        moved = self.rng.random(len(z)) < chance
        self.z[moved], self.value[moved], self.gradient[moved] = z[moved], value[moved], gradient[moved]
        if curvature is not None:
            curvature[moved] += weight * (found[0] - curvature)[moved]
        change = np.exp(_ADAPTATION * ((chance[:, None] + chance.mean()) / 2 - _ACCEPTANCE))
        kept, self.steps = persistence**self.steps, np.minimum(self.steps * change, _LONGEST_STEP)
        self.momentum = kept * np.where(moved[:, None], momentum, -self.momentum)
        self.momentum += np.sqrt(1 - kept**2) * self.rng.standard_normal(z.shape)


def _roots(curvature: np.ndarray) -> np.ndarray:
    """A chain's own curvature suits where it is, and the mean of all suits where it may go."""
    return covariance_factors((curvature + curvature.mean(axis=0)) / 2)
