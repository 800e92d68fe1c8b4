"""The normal approximation to the posterior at its mode."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from bhmopt.filtering.equations import Uncertainty
from bhmopt.filtering.forecast import ahead
from bhmopt.identification.scales import input_ranges
from bhmopt.identification.search import Mode, inverse

_DRAWS = 4000
#: Evidence sets the discrepancy's scales from the conditions that the log visited, so elsewhere the bands use
#: at least this scale, which is the prior's median.
LEAST_SCALE = 0.1
#: An error that no sensor could reveal leaves no evidence at all. It gets the scale of a badly wrong term:
#: of one that is added to a rate, and of a parameter that varies.
_UNSEEN_RATE_SCALE, _UNSEEN_PARAMETER_SCALE = 0.5, 1.0
#: The priors of learned starts were sized from a fit of the same log. At full weight
#: they would seem to fix the scale of a hidden state, and so the parameters that trade against it.
_SIZING_WEIGHT = 0.1
#: Effects are probed up to this many steps ahead, a usual horizon, from this many points of the log.
HORIZON, _PROBES = 20, 100
#: A controller keeps the leading directions that hold this share of the effect, up to a number it can afford.
_KEPT_SHARE, _MOST_KEPT = 0.9, 8


@dataclass(frozen=True, eq=False)
class Laplace:
    """Its variables are the parameters, the weights and the mean start, with the rest integrated out."""

    mode: Mode

    def draws(self, seed: int) -> np.ndarray:
        """Of the parameters.

        An unseen error can move a hidden state's whole level if its start is learned. A parameter that trades
        against that level is then no better known than the start.
        """
        (seen, unseen), at = self._covariances, self.mode.posterior.at.parameters
        starts = len(seen) - 1 - np.arange(len(self.mode.posterior.at.start_means))
        cross = unseen[np.ix_(at, starts)]
        with_starts = cross @ np.linalg.solve((seen + unseen)[np.ix_(starts, starts)], cross.T)
        normals = np.random.default_rng(seed).standard_normal((_DRAWS // 2, len(at)))
        steps = normals @ _root(seen[np.ix_(at, at)] + with_starts).T
        return self.mode.posterior.parameters(self.mode.trial.vector[at] + np.vstack([steps, -steps]))[0]

    def information(self) -> np.ndarray:
        """What the data alone say of the parameters, with the starts and the noise unknown."""
        posterior, trial, fisher = self.mode.posterior, self.mode.trial, self._fisher
        count = len(posterior.at.parameters)
        rest = fisher[count:, count:] + np.diag(posterior.prior(trial, self.mode.scales)[2][count:])
        cross, slopes = fisher[:count, count:], posterior.parameters(trial.vector[:count])[1]
        return (fisher[:count, :count] - cross @ inverse(rest) @ cross.T) / np.outer(slopes, slopes)

    def uncertainty(self, widening: float = 1.0, short_widening: float = 1.0) -> Uncertainty:
        """The posterior's variance is multiplied by these, in free runs and over a controller's horizon."""
        extra = self._covariances[1]
        seen, unseen = (self._by_effect(_root(part)) for part in (self._widened(widening), extra))
        posterior, effects = self.mode.posterior, self._next_probes
        short, readings = self._widened(short_widening), np.sum(posterior.used, axis=0)
        in_spreads = np.sum(effects @ extra * effects, axis=(0, 2)) / max(len(effects), 1)
        return Uncertainty(
            seen,
            unseen[:, unseen.any(axis=0)],
            self._leading(short + extra),
            readings > 0,
            leading_seen=self._leading(short),
            unseen_variance=in_spreads * posterior.medians.spread**2,
            readings=readings,
        )

    def _widened(self, factor: float) -> np.ndarray:
        """A factor below 1 gives the readings more weight. What they cannot see keeps its prior."""
        return max(factor, 1) * self._covariance_with(LEAST_SCALE, 1 / min(factor, 1))

    def unseen_shares(self) -> np.ndarray:
        """For each state, the share of its variance from the posterior that no reading has a say in."""
        effects = self._probes[0]
        seen, unseen = (np.sum(effects @ part * effects, axis=(0, 2)) for part in self._covariances)
        return unseen / np.maximum(seen + unseen, np.finfo(float).tiny)

    def _by_effect(self, root: np.ndarray) -> np.ndarray:
        """`root` in the user's units, turned so that its effects on the states descend."""
        effects = self._probes[0] @ root
        # A few probes that run away, as a reactor that ignites does, must not choose every direction.
        sizes = np.maximum(np.linalg.norm(effects, axis=(1, 2)), np.finfo(float).tiny)
        usual = np.quantile(sizes, 0.75) if len(sizes) else 0.0
        effects = effects * np.minimum(usual / sizes, 1)[:, None, None]
        directions = np.linalg.eigh(np.tensordot(effects, effects, ([0, 1], [0, 1])))[1]
        return self._units @ root @ directions[:, ::-1]

    def _leading(self, covariance: np.ndarray) -> np.ndarray:
        """A few columns, in the user's units, that hold most of each probed state's variance.

        A margin needs the variance of its own state, and above all a step ahead. Ranked by size alone, the
        slow drift of a hidden state would take every direction.
        """
        root = _root(covariance)
        effects = np.vstack([*self._probes[0], *self._next_probes, root[:0]]) @ root
        effects /= np.linalg.norm(effects, axis=1, keepdims=True).clip(np.finfo(float).tiny)
        variances, directions = np.linalg.eigh(effects.T @ effects)
        shares = np.cumsum(variances[::-1]) / (variances.sum() or 1)
        count = min(int(np.searchsorted(shares, _KEPT_SHARE)) + 1, _MOST_KEPT) if variances.any() else 0
        kept = self._units @ root @ directions[:, ::-1][:, :count]
        return kept / np.sqrt(shares[count - 1 : count].sum() or 1)

    @cached_property
    def _fisher(self) -> np.ndarray:
        posterior, trial = self.mode.posterior, self.mode.trial
        if len(posterior.at.disturbance_sd) and not posterior.held:
            return posterior.curvature(trial).fisher  # the noise was learned too, and trades with the rest
        jacobian = posterior.jacobian(trial)[0]
        return jacobian.T @ jacobian

    def covariance(self, least: np.ndarray | float, data_weight: float = 1.0) -> np.ndarray:
        """Of the whole vector, if each group of weights has at `least` this scale."""
        posterior, at = replace(self.mode.posterior, prior_weight=1), self.mode.posterior.at
        precision = posterior.prior(self.mode.trial, np.maximum(self.mode.scales, least))[2]
        precision[at.start_means] *= _SIZING_WEIGHT
        return inverse(data_weight * self._fisher + np.diag(precision))

    def _covariance_with(self, least: np.ndarray | float, data_weight: float = 1.0) -> np.ndarray:
        at = self.mode.posterior.at
        kept = np.concatenate([at.parameters, at.weights, at.start_means])
        return self.covariance(least, data_weight)[np.ix_(kept, kept)]

    @cached_property
    def _covariances(self) -> tuple[np.ndarray, np.ndarray]:
        """The posterior's, and more in the directions that move hidden states but no sensor."""
        covariance, prior = self._covariance_with(LEAST_SCALE), self.mode.posterior.error_prior
        if not len(prior.groups):
            return covariance, 0 * covariance
        first = np.searchsorted(prior.groups, range(len(self.mode.scales)))
        varying = prior.errors.weight_errors[first] >= prior.errors.disturbed
        wide = self._covariance_with(np.where(varying, _UNSEEN_PARAMETER_SCALE, _UNSEEN_RATE_SCALE))
        extra, (_, readings, variance) = _root(wide, covariance), self._probes
        # The extra part is conditioned on leaving each probed reading within its noise.
        seen = readings @ extra / np.sqrt(variance)[:, None]
        return covariance, extra @ inverse(np.eye(len(extra)) + seen.T @ seen) @ extra.T

    @cached_property
    def _units(self) -> np.ndarray:
        """The slopes of the parameters, the weights and every state's mean start, in the variables."""
        posterior = self.mode.posterior
        slopes = posterior.parameters(self.mode.trial.vector[posterior.at.parameters])[1]
        units = np.diag(np.concatenate([slopes, posterior.error_prior.amplitudes, posterior.start_width]))
        count = len(units) - len(posterior.start_width)
        return units[:, [*range(count), *(count + posterior.medians.initial.of_kind("learned"))]]

    @cached_property
    def _probes(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        return self._probed(HORIZON)

    @cached_property
    def _next_probes(self) -> np.ndarray:
        return self._probed(1)[0]

    @np.errstate(all="ignore")
    def _probed(self, steps: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Up to `steps` after points of the log, under random inputs: the slopes of the states, in their
        spreads; those of the readings; and the readings' variance from noise and disturbances.
        """
        filtered, rng = self.mode.trial.filtered, np.random.default_rng(0)
        system, timeline, found = filtered.equations.physics, filtered.timeline, filtered.coefficients
        known, count, n = timeline.rows.known.copy(), len(system.inputs), len(system.states)
        low, high = input_ranges(system, timeline).T
        levels = low + (high - low) * rng.uniform(size=(len(known) // HORIZON + 1, count))
        known[:, :count] = np.repeat(levels, HORIZON, axis=0)[: len(known)]
        origins = rng.integers(len(timeline), size=_PROBES)
        ends = timeline.bounds[timeline.run[origins] + 1] - 1
        targets = np.minimum(origins + rng.integers(1, steps + 1, _PROBES), ends)
        noise = found.sensor_sd**2 / self.mode.posterior.tempering
        probes, slopes, variances = timeline.with_rows(known=known, sensed=known), [], []
        for points, _, arriving in filtered.sensitivities():
            own = (points.start <= origins) & (origins < points.stop)
            for _, at in ahead(
                filtered, probes, origins[own], targets[own], arriving[origins[own] - points.start]
            ):
                slopes.append(at.of_estimates(n)[..., : len(self._units)] @ self._units)
                variances.append(at.slopes.variance[:, n:, 0] + noise)
        effects, variance = np.concatenate(slopes), np.concatenate(variances)
        read = timeline.rows.used.any(axis=0)
        finite = np.isfinite(effects).all(axis=(1, 2)) & np.isfinite(variance).all(axis=1)
        states, readings = effects[finite, :n] / found.spread[:, None], effects[finite, n:][:, read]
        return states, np.vstack([*readings, effects[0, :0]]), variance[finite][:, read].ravel()


def _root(covariance: np.ndarray, less: np.ndarray | float = 0.0) -> np.ndarray:
    """The symmetric square root, in standard deviations, of `covariance` − `less`."""
    sd = np.sqrt(np.where(np.diag(covariance) > 0, np.diag(covariance), 1))
    variances, directions = np.linalg.eigh((covariance - less) / np.outer(sd, sd))
    return sd[:, None] * (directions * np.sqrt(np.maximum(variances, 0))) @ directions.T
