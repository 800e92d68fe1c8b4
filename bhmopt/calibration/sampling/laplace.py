"""Importance sampling of the parameters from a proposal around each mode, in each set of hyperparameters.

A proposal is first a Student t with Laplace's covariance. If the glass box is too nonlinear for that,
Newton's method moves each draw until the residuals have changed as the linear model said, which follows a
curved ridge. That is randomise-then-optimise (Bardsley and others, 2014).
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import combinations
from typing import NamedTuple

import numpy as np
from scipy.special import logsumexp, softmax

from bhmopt.calibration.posterior.conditional import Conditional
from bhmopt.calibration.posterior.density import Posterior
from bhmopt.calibration.posterior.mixture import Mixture
from bhmopt.calibration.sampling.tangent import Tangent
from bhmopt.calibration.sampling.weights import effective_size, pareto_limit, resample, smoothed
from bhmopt.inference.diagnostics import Diagnostics
from bhmopt.numerics.ascent import ascend
from bhmopt.numerics.multistart import are_twins

#: Whether to use Newton's method, and the share of effective draws from which that is the cheapest way on.
_ATTEMPTS = ((False, 0.2), (True, 0.02), (False, 0.02))
_FOREIGN = 2.0  # in log mass above the cap; ordinary nonlinearity stays within the cap itself
_PILOT = 500
# Newton's method converges quadratically, so a draw that needs more has no solution.
_NEWTON_STEPS = 20
# Such a draw has no weight. Where the map folds, the parameters beyond the fold are missed and Pareto k does
# not show it, so with more than this share another sampler takes over.
_MOST_UNSOLVED = 0.05
_BATCH_ENTRIES = 2_000_000


class ParameterDraws(NamedTuple):
    theta: np.ndarray
    sets: np.ndarray
    diagnostics: Diagnostics


def completed(checks: Diagnostics, posterior: Posterior, modes: int) -> Diagnostics:
    tally = posterior.tally
    return replace(checks, modes=modes, evaluations=tally["evaluated"], failed_evaluations=tally["failed"])


@dataclass(frozen=True, eq=False)
class ModeProposal:
    #: A row for each pair of a set and a mode, with a set's modes together.
    modes: Tangent
    log_masses: np.ndarray

    @classmethod
    def of(cls, posterior: Conditional, starts: np.ndarray) -> "ModeProposal":
        sets = posterior.sets.repeat(len(starts))
        z, (value, _, _) = ascend(
            lambda z, rows: posterior.derivatives_in(z, sets[rows]),
            np.tile(starts, (len(posterior.sets), 1)),
            tolerance=0.01,
            steps=50,
        )
        modes = Tangent.at(posterior, z, sets)
        curvatures = modes.roots.mT @ modes.roots
        masses = value - np.linalg.slogdet(modes.roots)[1]
        for earlier, later in combinations(np.arange(len(z)).reshape(-1, len(starts)).T, 2):
            masses[later[are_twins(z[later], z[earlier], curvatures[earlier])]] = -np.inf
        # One set must not take over because the linear model failed it: truncated importance sampling.
        totals = logsumexp(masses.reshape(-1, len(starts)), axis=1)
        excess = np.maximum(totals - np.median(totals) - np.log(len(totals)) / 2, 0)
        # One that it failed utterly belongs to another mode, in which the discrepancy replaces some physics.
        excess = np.where(excess > _FOREIGN, excess + 100, excess)
        posterior, masses = replace(posterior, offsets=posterior.offsets - excess), masses - excess[sets]
        # Laplace's masses are rough, so only modes that have next to none are dropped.
        kept = masses > masses.max() - 12
        return cls(replace(modes[kept], posterior=posterior), masses[kept])

    @property
    def posterior(self) -> Conditional:
        return self.modes.posterior

    @property
    def mode_count(self) -> int:
        return int(np.bincount(self.modes.sets).max())

    @cached_property
    def mixture(self) -> Mixture:
        # A floor on the shares watches modes whose mass was underrated.
        shares = 0.85 * softmax(self.log_masses) + 0.15 * softmax(self.log_masses / 4)
        return Mixture(shares, self.modes.points, np.linalg.inv(self.modes.roots))

    def sample(self, draws: int, rng: np.random.Generator) -> ParameterDraws | None:
        """Equally weighted draws, at least half of them effective. None if no proposal passes the checks."""
        wanted, found = max(0.65 * draws, _PILOT / 2), {}
        for newton, least in _ATTEMPTS:
            if newton not in found:
                found[newton] = self._draw(_PILOT, newton, rng)
            z, sets, log_weights, unsolved = found[newton]
            while unsolved.mean() <= _MOST_UNSOLVED and np.isfinite(log_weights.max()):
                if (effective := effective_size(log_weights)) < least * len(z):
                    break
                if effective >= wanted:
                    weights, k = smoothed(log_weights)
                    chosen, kept = resample(weights, draws, rng)
                    if k <= pareto_limit(len(z)) and kept >= draws / 2:
                        return self.described(
                            z[chosen], sets[chosen], Diagnostics("importance", kept, pareto_k=k)
                        )
                    # A bounded tail can look heavy until it is well sampled.
                    if least * len(z) > wanted:
                        break
                count = np.clip(math.ceil((1.05 * wanted / effective - 1) * len(z)), len(z) // 2, 8 * len(z))
                more = zip(found[newton], self._draw(count, newton, rng), strict=True)
                z, sets, log_weights, unsolved = found[newton] = tuple(map(np.concatenate, more))
        return None

    def described(self, z: np.ndarray, sets: np.ndarray, checks: Diagnostics) -> ParameterDraws:
        theta = self.posterior.parameters(z)[0]
        return ParameterDraws(theta, sets, completed(checks, self.posterior, self.mode_count))

    def linear_draws(self, count: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """Independent draws of the mixture, and their sets."""
        components = rng.choice(len(self.log_masses), count, p=self.mixture.weights)
        u = self.mixture.standard_draws(count, rng)
        return self.modes.linear_solution(u, components), self.modes.sets[components]

    def log_density(self, z: np.ndarray, sets: np.ndarray) -> np.ndarray:
        """That of `linear_draws`."""
        return logsumexp(self._heights(z, sets), axis=0)

    def _heights(self, z: np.ndarray, sets: np.ndarray) -> np.ndarray:
        """The log density of each component (rows) at each point, or −∞ if they differ in their set."""
        peaks = np.log(self.mixture.weights) + np.linalg.slogdet(self.modes.roots)[1]
        heights = np.full((len(peaks), len(z)), -np.inf)
        for label in np.unique(sets):
            modes, points = self.modes.sets == label, sets == label
            u = (z[points] - self.modes.points[modes, None]) @ self.modes.roots[modes].mT
            heights[np.ix_(modes, points)] = peaks[modes, None] + self.mixture.log_standard(
                np.sum(u**2, axis=2)
            )
        return heights

    def _draw(self, count: int, newton: bool, rng: np.random.Generator) -> tuple[np.ndarray, ...]:
        """Draws, their sets, their log weights, and whether Newton's method failed."""
        components = np.sort(resample(np.log(self.mixture.weights), count, rng)[0])
        entries = count * self.modes.projections[0].size
        batches = np.array_split(components, min(count, 1 + entries // _BATCH_ENTRIES))
        parts = [self._weighted(batch, newton, rng) for batch in batches]
        return tuple(map(np.concatenate, zip(*parts, strict=True)))

    @np.errstate(all="ignore")
    def _weighted(
        self, components: np.ndarray, newton: bool, rng: np.random.Generator
    ) -> tuple[np.ndarray, ...]:
        mixture = self.mixture
        sets = self.modes.sets[components]
        u = 1.05 * mixture.standard_draws(len(components), rng)
        if newton:
            z, volume = self.modes.solve(u, components, _NEWTON_STEPS)
        else:
            z = self.modes.linear_solution(u, components)
            volume = np.linalg.slogdet(self.modes.roots)[1][components]
        unsolved = np.isnan(volume)
        z[unsolved] = self.modes.points[components[unsolved]]
        prior, likelihood = self.posterior.log_terms(z, sets)
        radii = np.sum(u**2, axis=1) / 1.05**2
        proposal = np.log(mixture.weights[components]) + volume + mixture.log_standard(radii)
        log_weights = prior + likelihood - proposal
        if self.mode_count > 1:
            # Each point is the business of one of its set's modes: the one that makes it likeliest.
            log_weights[self._heights(z, sets).argmax(axis=0) != components] = -np.inf
        return z, sets, np.where(np.isnan(log_weights), -np.inf, log_weights), unsolved
