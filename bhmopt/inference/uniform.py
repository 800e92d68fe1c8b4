"""A uniform prior, seen from the coordinate in which it is exactly standard normal.

Proposals take the prior to be normal. In a logistic coordinate that is a little wrong for each parameter, and
the errors multiply: with twenty that the data leave open, next to no draw would count.
"""

import numpy as np
from scipy.special import ndtr, ndtri

from bhmopt.inference.priors import Prior


class ProbitPrior(Prior):
    def value(self, z: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        width = self.high - self.low
        gap = width * ndtr(-np.abs(z))
        return np.where(z < 0, self.low + gap, self.high - gap), width * np.exp(-(z**2) / 2) / np.sqrt(
            2 * np.pi
        )

    def coordinate(self, value: np.ndarray) -> np.ndarray:
        below, above = value - self.low, self.high - value
        return np.sign(above - below) * ndtri(np.minimum(below, above) / (self.high - self.low))

    def log_density(self, z: np.ndarray) -> np.ndarray:
        return -(z**2) / 2

    def derivatives(self, z: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        return self.log_density(z), -z, np.ones_like(z)


def as_normal(prior: Prior) -> Prior:
    """`prior`, in that coordinate if it is uniform."""
    if prior.log_pdf is not None:
        return prior
    quantiles = ndtri((prior.value(prior.quantiles)[0] - prior.low) / (prior.high - prior.low))
    return ProbitPrior(prior.low, prior.high, prior.centre, prior.scale, None, quantiles)
