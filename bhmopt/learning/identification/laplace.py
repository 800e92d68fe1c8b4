"""The normal approximation to the posterior at its mode, in the user's units."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from bhmopt.dynamics.hybrid.forecast import ahead
from bhmopt.learning.identification.search import Mode, inverse

_DRAWS = 4000
#: Directions are ranked by their effect this many steps ahead, a usual horizon, from this many points.
_HORIZON, _PROBES = 20, 60
#: A controller keeps the leading directions that hold this share of the effect, up to a number it can afford.
_KEPT_SHARE, _MOST_KEPT = 0.9, 8


@dataclass(frozen=True, eq=False)
class Laplace:
    mode: Mode
    #: The data's Fisher information, and the posterior's covariance, of the mode's vector.
    fisher: np.ndarray
    covariance: np.ndarray

    @classmethod
    def at(cls, mode: Mode) -> Self:
        posterior, trial, at = mode.posterior, mode.trial, mode.posterior.at
        exact = np.concatenate([at.parameters, at.sensor_sd, at.disturbance_sd, at.disturbance_time])
        fisher = posterior.curvature(trial, posterior.differences(trial, exact)).fisher
        precision = posterior.prior(trial.vector, _widened(mode.scales))[2]
        return cls(mode, fisher, inverse(fisher + np.diag(precision)))

    def draws(self, rng: np.random.Generator) -> np.ndarray:
        """Of the parameters."""
        at = self.mode.posterior.at.parameters
        steps = rng.standard_normal((_DRAWS // 2, len(at))) @ _root(self.covariance[np.ix_(at, at)]).T
        return self.mode.posterior.parameters(self.mode.trial.vector[at] + np.vstack([steps, -steps]))[0]

    def information(self) -> np.ndarray:
        """What the data alone say of the parameters, with the starts and the noise unknown."""
        posterior, vector = self.mode.posterior, self.mode.trial.vector
        count = len(posterior.at.parameters)
        rest = self.fisher[count:, count:] + np.diag(posterior.prior(vector, self.mode.scales)[2][count:])
        cross, slopes = self.fisher[:count, count:], posterior.parameters(vector[:count])[1]
        return (self.fisher[:count, :count] - cross @ inverse(rest) @ cross.T) / np.outer(slopes, slopes)

    def factor(self, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """A square root of the covariance of the parameters, the weights and the mean start.

        Its columns come in the order of their effect on the states. Also returns factors for the leading few,
        by which they stand for all.
        """
        posterior, at = self.mode.posterior, self.mode.posterior.at
        learned = posterior.medians.initial.of_kind("learned")
        kept = np.concatenate([at.parameters, at.weights, at.start_means])
        slopes = posterior.parameters(self.mode.trial.vector[at.parameters])[1]
        units = np.concatenate([slopes, posterior.error_prior.amplitudes, posterior.start_width[learned]])
        count = len(at.parameters) + len(at.weights)
        factor = np.zeros((count + len(posterior.start_width), len(kept)))
        factor[np.append(range(count), count + learned).astype(int)] = units[:, None] * _root(
            self.covariance[np.ix_(kept, kept)]
        )
        effects = self._probe_effects(rng, len(factor)) @ factor
        variances, directions = np.linalg.eigh(effects.T @ effects)
        if not variances.any():
            return factor, np.ones(0)
        shares = np.cumsum(variances[::-1]) / variances.sum()
        leading = min(int(np.searchsorted(shares, _KEPT_SHARE)) + 1, _MOST_KEPT)
        return factor @ directions[:, ::-1], np.full(leading, shares[leading - 1] ** -0.5)

    @np.errstate(all="ignore")
    def _probe_effects(self, rng: np.random.Generator, columns: int) -> np.ndarray:
        """Slopes of the states, in their spreads, some steps after points of the log, under random inputs."""
        filtered = self.mode.trial.filtered
        system, timeline = filtered.equations.physics, filtered.timeline
        known, count, n = timeline.rows.known.copy(), len(system.inputs), len(system.states)
        low, high = known[:, :count].min(axis=0), known[:, :count].max(axis=0)
        lower, upper = system.bounds(system.inputs, system.defaults)
        low, high = np.maximum(lower, 2 * low - high), np.minimum(upper, 2 * high - low)
        levels = low + (high - low) * rng.uniform(size=(len(known) // _HORIZON + 1, count))
        known[:, :count] = np.repeat(levels, _HORIZON, axis=0)[: len(known)]
        origins = rng.integers(len(timeline), size=_PROBES)
        ends = timeline.bounds[np.searchsorted(timeline.bounds, origins, side="right")] - 1
        targets = np.minimum(origins + rng.integers(1, _HORIZON + 1, _PROBES), ends)
        parts = [found.filtered[:, :n, :columns] for _, found in ahead(filtered, origins, targets, known)]
        effects = (np.concatenate(parts) / filtered.coefficients.spread[:, None]).reshape(-1, columns)
        return effects[np.isfinite(effects).all(axis=1)]


def _widened(scales: np.ndarray) -> np.ndarray:
    return np.maximum(scales, 0.27)


def _root(covariance: np.ndarray) -> np.ndarray:
    sd = np.sqrt(np.diag(covariance))
    variances, directions = np.linalg.eigh(covariance / np.outer(sd, sd))
    return sd[:, None] * directions * np.sqrt(np.maximum(variances, 0))
