"""A predictor whose distribution is known by construction."""

from dataclasses import dataclass
from functools import cache

import numpy as np
from scipy.special import ndtri
from scipy.stats import qmc

from bhmopt.expressions import NUMBERS
from bhmopt.predictors.base import Predictor
from bhmopt.predictors.gaussians import Gaussians
from bhmopt.predictors.signature import Signature


@cache
def _sobol(dimension):
    return qmc.Sobol(dimension, bits=52, rng=0).random_base2(19)


@dataclass(frozen=True, repr=False)
class LinearMixture(Predictor):
    """Member s is N(offsets[s] + slopes[s] x, covariances[s]) plus noise."""

    signature: Signature
    probabilities: np.ndarray
    offsets: np.ndarray
    slopes: np.ndarray
    covariances: np.ndarray
    noise: np.ndarray

    @property
    def weights(self):
        return self.probabilities

    def gaussians(self, x, members=None, xp=NUMBERS):
        chosen = slice(None) if members is None else members
        mean = self.offsets[chosen, None] + self.slopes[chosen, None] * x[None, :, :1]
        return Gaussians(mean, self.covariances[chosen, None], self.noise[None, None])

    def sample(self, x, count=400_000, noise=True):
        points = _sobol(len(self.outputs) + 1)[:count]
        member = np.searchsorted(np.cumsum(self.weights), points[:, 0])
        factor = np.linalg.cholesky(self.covariances + noise * self.noise)[member]
        normal = ndtri(points[:, 1:])
        values = self.offsets[member] + self.slopes[member] * x + np.einsum("sij,sj->si", factor, normal)
        values = np.where(self.signature.logarithmic, np.exp(np.minimum(values, 50)), values)
        return dict(zip(self.outputs, values.T, strict=True))


def mixture(outputs=("y",), *, members=3, seed=0, log_outputs=(), correlated=True, scale=1.0):
    rng = np.random.default_rng(seed)
    size = len(outputs)
    root = np.eye(size) * rng.uniform(0.5, 1, (members, 1, size))
    root += correlated * np.tril(rng.normal(0, 0.5, (members, size, size)), -1)
    return LinearMixture(
        Signature(("x",), tuple(outputs), {"x": (-1.0, 1.0)}, tuple(log_outputs)),
        rng.dirichlet(np.full(members, 5.0)),
        scale * rng.normal(0, 0.7, (members, size)),
        scale * rng.normal(1, 0.2, (members, size)),
        scale**2 * root @ root.transpose(0, 2, 1),
        scale**2 * 0.1 * np.eye(size),
    )
