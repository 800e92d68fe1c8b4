"""Mixtures of Student t distributions, which stand in for a posterior."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.special import chdtri, logsumexp, ndtri, softmax
from scipy.stats import qmc

from bhmopt.numerics.matrices import covariance_factors
from bhmopt.numerics.multistart import Modes


@dataclass(frozen=True, eq=False)
class Mixture:
    """Component k is means[k] + factors[k] · u, with u a standard multivariate t."""

    weights: np.ndarray
    means: np.ndarray
    factors: np.ndarray

    @classmethod
    def around(cls, modes: Modes) -> "Mixture":
        """Laplace's approximation, without the peaks that hold next to no probability."""
        factors = covariance_factors(modes.curvatures)
        masses = modes.values + np.linalg.slogdet(factors)[1]
        kept = np.exp(masses - masses.max()) > 1e-6
        return cls(softmax(masses[kept]), modes.points[kept], factors[kept])

    @property
    def dimension(self) -> int:
        return self.means.shape[1]

    @property
    def freedom(self) -> float:
        # In many dimensions, very heavy tails waste most draws at the wrong radius.
        return 4 + self.dimension / 3

    @cached_property
    def _inverses(self) -> np.ndarray:
        return np.linalg.inv(self.factors)

    @cached_property
    def _log_heights(self) -> np.ndarray:
        return np.log(self.weights) - np.linalg.slogdet(self.factors)[1]

    def standard_draws(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """Any stretch of them is spread evenly, which averages far better than independent draws would."""
        cube = qmc.Sobol(self.dimension + 1, bits=53, rng=rng).random_base2(int(count).bit_length())[:count]
        return ndtri(cube[:, 1:]) / np.sqrt(chdtri(self.freedom, cube[:, :1]) / self.freedom)

    def sample(self, count: int, rng: np.random.Generator) -> np.ndarray:
        u = self.standard_draws(count, rng)
        parts = np.split(u, np.cumsum(rng.multinomial(count, self.weights))[:-1])
        return np.concatenate([self.means[k] + part @ self.factors[k].T for k, part in enumerate(parts)])

    def log_standard(self, radii: np.ndarray) -> np.ndarray:
        """The log density of u at the squared radii |u|², up to a constant."""
        return -(self.freedom + self.dimension) / 2 * np.log1p(radii / self.freedom)

    def log_density(self, z: np.ndarray) -> np.ndarray:
        return logsumexp(self._log_components(self._radii(z)), axis=0)

    def log_density_and_gradient(self, z: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        u = (z - self.means[:, None]) @ self._inverses.transpose(0, 2, 1)
        radii = np.sum(u**2, axis=2)
        logs = self._log_components(radii)
        precisions = softmax(logs, axis=0) * self.precision(radii)
        return logsumexp(logs, axis=0), -np.einsum("kn,kni->ni", precisions, u @ self._inverses)

    def precision(self, radii: np.ndarray) -> np.ndarray:
        """A t is a normal of random precision; this is its mean given the squared radius."""
        return (self.freedom + self.dimension) / (self.freedom + radii)

    def refitted(self, z: np.ndarray, weights: np.ndarray) -> "Mixture":
        """One step of expectation–maximisation towards weighted points.

        A component that few points support stays near its old self, and one that none support is dropped.
        """
        radii = self._radii(z)
        owned = softmax(self._log_components(radii), axis=0) * weights
        totals = owned.sum(axis=1)
        kept = np.flatnonzero(totals > 1e-5)
        means, factors = [], []
        for k in kept:
            share = owned[k] / totals[k]
            error = share @ share
            trust = 1 / (1 + 5 * error)
            influence = trust * share * self.precision(radii[k])
            # In the component's own coordinates, where the sums are well conditioned.
            u = (z - self.means[k]) @ self._inverses[k].T
            shift = influence @ u / (influence.sum() + 1 - trust)
            u -= shift
            scatter = _denoised((u.T * influence) @ u + (1 - trust) * np.eye(self.dimension), error)
            means.append(self.means[k] + self.factors[k] @ shift)
            factors.append(self.factors[k] @ np.linalg.cholesky(scatter))
        return Mixture(totals[kept] / totals[kept].sum(), np.array(means), np.array(factors))

    def joined(self, other: "Mixture", share: float) -> "Mixture":
        return Mixture(
            np.concatenate([(1 - share) * self.weights, share * other.weights]),
            np.concatenate([self.means, other.means]),
            np.concatenate([self.factors, other.factors]),
        )

    def _radii(self, z: np.ndarray) -> np.ndarray:
        whitened = ((z - mean) @ inverse.T for mean, inverse in zip(self.means, self._inverses, strict=True))
        return np.array([np.einsum("ni,ni->n", u, u) for u in whitened])

    def _log_components(self, radii: np.ndarray) -> np.ndarray:
        return self._log_heights[:, None] + self.log_standard(radii)


def _denoised(scatter: np.ndarray, error: float) -> np.ndarray:
    """Shrink correlations by the share of them that sampling `error` explains, as James and Stein would."""
    scale = np.sqrt(np.diag(scatter))
    size, diagonal = len(scale), np.diag(scale**2)
    observed = np.sum(((scatter - diagonal) / scale / scale[:, None]) ** 2) + 1e-300
    return diagonal + max(0, 1 - size * (size - 1) * error / observed) * (scatter - diagonal)
