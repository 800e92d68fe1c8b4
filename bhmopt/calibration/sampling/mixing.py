"""Whether chains have mixed: R̂ and the effective sample sizes of Vehtari and others (2021).

Draws are given as (chains, length, coordinates).
"""

from typing import NamedTuple

import numpy as np
from scipy.special import ndtri
from scipy.stats import rankdata

from bhmopt.errors import FitError

#: PyMC's limits for four chains.
_R_HAT_LIMIT, _LEAST_EFFECTIVE = 1.01, 400


class Mixing(NamedTuple):
    """Each is that of the worst coordinate."""

    effective: float
    r_hat: float

    @property
    def passed(self) -> bool:
        return self.r_hat <= _R_HAT_LIMIT and self.effective >= _LEAST_EFFECTIVE

    def failure(self, detail: str = "") -> FitError:
        return FitError(
            f"The posterior could not be sampled reliably: the chains ended with R̂ {self.r_hat:.3f} and "
            f"{self.effective:.0f} effective draws{detail}. The data may not separate some parameters. "
            "Narrow the priors, fix a parameter, or calibrate the combination that the data do determine."
        )


def mixing(draws: np.ndarray) -> Mixing:
    """Of chains that are each split in two, so that one which drifts disagrees with itself."""
    return Mixing(effective_draws(draws), largest_r_hat(_halves(draws)))


def between_twins(draws: np.ndarray, shares: np.ndarray) -> Mixing:
    """Of weighted chains with different targets. Each in the first half has a twin in the second."""
    first, second = np.split(normal_scores(draws), 2)
    each = effective_draws(first - second) / len(first)
    return Mixing(each / (shares @ shares), largest_r_hat(draws.reshape(2, -1, draws.shape[2])))


def effective_draws(draws: np.ndarray) -> float:
    halves = _halves(draws)
    length = halves.shape[1]
    within, between = _variances(halves)
    total = within * (length - 1) / length + between
    variogram = [
        np.mean((halves[:, lag:] - halves[:, : length - lag]) ** 2, axis=(0, 1))
        for lag in range(length // 2 * 2)
    ]
    # Geyer's rule: sum the autocorrelations in pairs, for as long as those are positive and fall.
    pairs = (1 - np.array(variogram) / (2 * total)).reshape(length // 2, 2, -1).sum(axis=1)
    time = 2 * np.minimum.accumulate(np.maximum(pairs, 0)).sum(axis=0) - 1
    return float(len(halves) * length / max(time.max(), 1))


def effective_in_tails(draws: np.ndarray) -> float:
    """The effective draws for the 5% and 95% quantiles."""
    below = [draws <= quantile for quantile in np.quantile(draws, [0.05, 0.95], axis=(0, 1))]
    return effective_draws(np.dstack(below).astype(float))


def largest_r_hat(draws: np.ndarray) -> float:
    """Distances from the median are compared too, since chains can agree in place and differ in spread."""
    distances = np.abs(draws - np.median(draws, axis=(0, 1)))
    within, between = _variances(normal_scores(np.dstack([draws, distances])))
    return float(np.sqrt(1 - 1 / draws.shape[1] + between / within).max())


def normal_scores(draws: np.ndarray) -> np.ndarray:
    """Standard normal values with the same ranks, which heavy tails do not disturb."""
    ranks = rankdata(np.concatenate(draws), axis=0)
    return ndtri((ranks - 3 / 8) / (len(ranks) + 1 / 4)).reshape(draws.shape)


def _variances(draws: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Within the chains, and between their means."""
    return draws.var(axis=1, ddof=1).mean(axis=0) + 1e-300, draws.mean(axis=1).var(axis=0, ddof=1)


def _halves(draws: np.ndarray) -> np.ndarray:
    return np.concatenate(np.split(draws[:, draws.shape[1] % 2 :], 2, axis=1))
