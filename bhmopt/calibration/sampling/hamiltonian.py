"""Hamiltonian Monte Carlo on many short chains at once, for coordinates of about unit spread."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from tqdm.auto import tqdm

#: The log density and its gradient at each row.
Target = Callable[[np.ndarray], tuple[np.ndarray, ...]]

# Near the optimum for chains of a few leapfrog steps.
_ACCEPTANCE = 0.75
# About a quarter period of a standard normal, which takes a chain to an independent point.
_PATH = 1.7
_MOST_LEAPS = 16  # bounds the cost of a transition where steps must be short
# Warm-up iterations between updates of the metric.
_WINDOWS = (4, 6)


@dataclass
class Chains:
    target: Target
    z: np.ndarray
    value: np.ndarray
    gradient: np.ndarray
    #: The metric: a square root of the posterior's covariance, as far as it is known.
    root: np.ndarray
    step: float
    rng: np.random.Generator
    acceptance: float = _ACCEPTANCE
    #: The share of the last call's transitions whose energy blew up, a sign of a region that steps overshoot.
    divergent: float = 0.0

    @classmethod
    def warmed_up(
        cls, target: Target, z: np.ndarray, covariance: np.ndarray, rng: np.random.Generator
    ) -> "Chains":
        """From points near the modes, and a guess at the posterior's covariance."""
        value, gradient = target(z)
        chains = cls(
            target, z.copy(), value, gradient, _power(covariance, 0.5), 0.8 / z.shape[1] ** 0.25, rng
        )
        points, gradients = [], []
        for window in _WINDOWS:
            for _ in range(window):
                chains.advance(0.6)
                points.append(chains.z.copy())
                gradients.append(chains.gradient.copy())
            # The covariance of the draws and the inverse of the gradients' are both estimates of it.
            seen, slopes = np.concatenate(points[2:]), np.concatenate(gradients[2:])
            trust = len(seen) / (len(seen) + 3 * z.shape[1])
            spread = trust * np.cov(seen.T) + (1 - trust) * covariance
            precision = trust * (slopes.T @ slopes) / len(seen) + (1 - trust) * _power(covariance, -1)
            half = _power(precision, -0.5)
            chains.root = _power(half @ _power(_power(half, -1) @ spread @ _power(half, -1), 0.5) @ half, 0.5)
        return chains

    def advance(self, adaptation: float) -> float:
        """One transition of every chain. Each has a step of its own, so that none is stuck at a wall.

        Returns the share that diverged.
        """
        steps = self.step * self.rng.uniform(0.5, 1.5, (len(self.z), 1))
        z, gradient, momentum = self.z, self.gradient, self.rng.standard_normal(self.z.shape)
        energy = np.sum(momentum**2, axis=1) / 2 - self.value
        for _ in range(min(math.ceil(_PATH / self.step), _MOST_LEAPS)):
            momentum = momentum + steps / 2 * gradient @ self.root
            z = z + np.clip(steps * momentum, -1e3, 1e3) @ self.root
            value, gradient = self.target(z)
            momentum = momentum + steps / 2 * gradient @ self.root
        with np.errstate(all="ignore"):
            chance = np.nan_to_num(np.exp(np.minimum(energy + value - np.sum(momentum**2, axis=1) / 2, 0)))
        moved = self.rng.random(len(z)) < chance
        self.z[moved], self.value[moved], self.gradient[moved] = z[moved], value[moved], gradient[moved]
        self.step = min(self.step * math.exp(adaptation * (chance.mean() - self.acceptance)), 1.0)
        return float(np.mean((chance < 1e-20) & np.isfinite(value)))

    def draws(self, length: int) -> np.ndarray:
        """(chains, length, coordinates)"""
        found: list[np.ndarray] = []
        self.divergent = 0.0
        for _ in tqdm(range(length), "Sampling", disable=None, leave=False, delay=2):
            # The step follows the mean of all chains, and ever more slowly, so it hardly depends on any one.
            self.divergent += self.advance(0.5 / (1 + len(found))) / length
            found.append(self.z.copy())
        return np.stack(found, axis=1)


def _power(matrix: np.ndarray, power: float) -> np.ndarray:
    levels, directions = np.linalg.eigh(matrix)
    return directions * np.maximum(np.abs(levels), 1e-12) ** power @ directions.T
