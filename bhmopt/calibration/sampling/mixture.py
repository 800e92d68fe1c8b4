"""Mixtures of Student t distributions, which stand in for a posterior."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from bhmopt.gp.whitening import by_set


@dataclass(frozen=True, eq=False)
class Mixture:
    """Component k is means[k] + factors[k] · u, with u a standard multivariate t."""

    weights: np.ndarray
    means: np.ndarray
    factors: np.ndarray
    #: The set of hyperparameters in which each component holds.
    sets: np.ndarray

    @property
    def dimension(self) -> int:
        return self.means.shape[1]

    @property
    def freedom(self) -> float:
        # In many dimensions, very heavy tails waste most draws at the wrong radius.
        return 4 + self.dimension / 3

    @cached_property
    def inverses(self) -> np.ndarray:
        return np.linalg.inv(self.factors)

    @cached_property
    def log_peaks(self) -> np.ndarray:
        return np.log(self.weights) - np.linalg.slogdet(self.factors)[1]

    def sample(self, components: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        scales = np.sqrt(self.freedom / rng.chisquare(self.freedom, (len(components), 1)))
        return self.at(scales * rng.standard_normal((len(components), self.dimension)), components)

    def at(self, u: np.ndarray, components: np.ndarray) -> np.ndarray:
        return self.means[components] + (self.factors[components] @ u[..., None])[..., 0]

    def log_standard(self, u: np.ndarray) -> np.ndarray:
        """The log density of u, up to a constant."""
        radii = np.einsum("...i,...i->...", u, u)
        return -(self.freedom + self.dimension) / 2 * np.log1p(radii / self.freedom)

    def heights(self, z: np.ndarray, label: int) -> tuple[np.ndarray, np.ndarray]:
        """The components of one set, and the log density of each (rows) at each point."""
        members = np.flatnonzero(self.sets == label)
        inverses = self.inverses[members]
        u = np.tensordot(inverses, z.T, 1) - inverses @ self.means[members, :, None]
        return members, self.log_peaks[members, None] + self.log_standard(u.mT)

    def log_density(self, z: np.ndarray, sets: np.ndarray) -> np.ndarray:
        """Of each point in its own set."""
        density = np.empty(len(z))
        for label, points in by_set(sets):
            _, heights = self.heights(z[points], label)
            highest = heights.max(axis=0)
            density[points] = highest + np.log(np.exp(heights - highest).sum(axis=0))
        return density
