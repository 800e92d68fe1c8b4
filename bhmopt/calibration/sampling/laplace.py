"""Importance sampling of the parameters from a proposal around each mode, in each set of hyperparameters.

A proposal is first a Student t with Laplace's covariance. If the glass box is too nonlinear for that,
Newton's method moves each draw until the residuals have changed as the linear model said, which follows a
curved ridge. That is randomise-then-optimise (Bardsley and others, 2014).
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import combinations

import numpy as np
from scipy.special import chdtri, logsumexp, ndtri, softmax
from scipy.stats import qmc

from bhmopt.calibration.posterior.conditional import Conditional
from bhmopt.calibration.sampling.mixture import Mixture
from bhmopt.calibration.sampling.tangent import Tangent
from bhmopt.calibration.sampling.weights import (
    ParameterDraws,
    effective_size,
    pareto_limit,
    resample,
    smoothed,
)
from bhmopt.gp.whitening import by_set
from bhmopt.inference.diagnostics import Diagnostics
from bhmopt.numerics.ascent import ascend
from bhmopt.numerics.multistart import are_twins

#: Whether to use Newton's method, and the share of effective draws below which the next way is cheaper.
_ATTEMPTS = ((False, 0.2), (True, 0.05))
_FOREIGN = 2.0  # in log mass above the cap; ordinary nonlinearity stays within the cap itself
_NEGLIGIBLE = 12.0  # in log mass below the greatest; Laplace's masses are rough
_HOPELESS = 50.0  # the same for a start in a typical set, which a wide set may favour far more
#: Of a set's log mass, between Laplace's method and the draws, so that no set takes over where one fails.
MOST_CORRECTION = 2.0
_PILOT = 500
_NEWTON_STEPS = 20  # the method converges quadratically, so a draw that needs more has no solution
# A draw that Newton's method cannot place has no weight. Where the map folds, the parameters beyond the fold
# are missed and Pareto k does not show it, so with more than this share the chains take over.
_MOST_UNSOLVED = 0.05
_BATCH_ENTRIES = 2_000_000


@dataclass(frozen=True, eq=False)
class ModeProposal:
    #: A row for each pair of a set and a mode, with a set's modes together.
    modes: Tangent
    log_masses: np.ndarray

    @classmethod
    def of(cls, posterior: Conditional, starts: np.ndarray) -> "ModeProposal":
        starts = _promising(posterior, starts)
        sets = posterior.sets.repeat(len(starts))
        z, (value, _, _) = ascend(
            lambda z, rows: posterior.derivatives_in(z, sets[rows]),
            np.tile(starts, (len(posterior.sets), 1)),
            tolerance=0.01,
            steps=50,
        )
        modes = Tangent.at(posterior, z, sets)
        curvatures = modes.roots.mT @ modes.roots
        with np.errstate(invalid="ignore"):
            masses = np.nan_to_num(value - np.linalg.slogdet(modes.roots)[1], nan=-np.inf, neginf=-np.inf)
        for earlier, later in combinations(np.arange(len(z)).reshape(-1, len(starts)).T, 2):
            masses[later[are_twins(z[later], z[earlier], curvatures[earlier])]] = -np.inf
        if posterior.is_capped:
            # One set must not take over because the linear model failed it: truncated importance sampling.
            totals = logsumexp(masses.reshape(-1, len(starts)), axis=1)
            excess = np.maximum(totals - np.median(totals) - np.log(len(totals)) / 2, 0)
            # One that it failed utterly is in another mode, where the discrepancy replaces some physics.
            excess[excess > _FOREIGN] = np.inf
            masses -= excess[sets]
            posterior = replace(posterior, offsets=posterior.offsets - excess)
        kept = masses > masses.max() - _NEGLIGIBLE
        return cls(replace(modes[kept], posterior=posterior), masses[kept])

    @property
    def mode_count(self) -> int:
        return int(np.bincount(self.modes.sets).max())

    def log_shares(self, log_weights: np.ndarray, sets: np.ndarray) -> np.ndarray:
        """Of each set in the total weight."""
        return np.log(np.bincount(sets, softmax(log_weights), len(self.modes.posterior.sets)) + 1e-300)

    @cached_property
    def mixture(self) -> Mixture:
        # A floor on the shares watches modes whose mass was underrated.
        shares = 0.85 * softmax(self.log_masses) + 0.15 * softmax(self.log_masses / 4)
        return Mixture(shares, self.modes.points, np.linalg.inv(self.modes.roots), self.modes.sets)

    def sample(self, draws: int, rng: np.random.Generator) -> ParameterDraws | None:
        """Equally weighted draws, at least half of them effective. None if no proposal passes the checks."""
        wanted = max(0.65 * draws, _PILOT / 2)
        # Newton's method strays to parameters at which equations are slow to solve.
        for newton, least in _ATTEMPTS[: 1 if self.modes.posterior.glass_box.needs_solve else 2]:
            z, sets, log_weights, unsolved = drawn = self._draw(_PILOT, newton, rng)
            while unsolved.mean() <= _MOST_UNSOLVED and np.isfinite(log_weights.max()):
                if (effective := effective_size(log_weights)) < least * len(z):
                    break
                if effective >= wanted:
                    weights, k = smoothed(log_weights)
                    if not self.modes.posterior.draws_weigh:
                        gaps = self.log_shares(self.log_masses, self.modes.sets) - self.log_shares(
                            weights, sets
                        )
                        weights += np.clip(gaps, -MOST_CORRECTION, MOST_CORRECTION)[sets]
                    order = np.argsort(sets, kind="stable")
                    chosen, kept = resample(weights[order], draws, rng)
                    if k <= pareto_limit(len(z)) and kept >= draws / 2:
                        checks = Diagnostics("importance", kept, pareto_k=k)
                        return ParameterDraws(z[order[chosen]], sets[order[chosen]], checks)
                    # A bounded tail can look heavy until it is well sampled.
                    if least * len(z) > wanted:
                        break
                count = np.clip(math.ceil((1.05 * wanted / effective - 1) * len(z)), len(z) // 2, 8 * len(z))
                more = zip(drawn, self._draw(count, newton, rng), strict=True)
                z, sets, log_weights, unsolved = drawn = tuple(map(np.concatenate, more))
        return None

    def pilot(self, draws: int, rng: np.random.Generator) -> ParameterDraws:
        """A rough sample, with no checks."""
        z, sets, log_weights, _ = self._draw(_PILOT, False, rng)
        chosen, kept = resample(log_weights, draws, rng)
        return ParameterDraws(z[chosen], sets[chosen], Diagnostics("importance", kept))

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
        sets = mixture.sets[components]
        # Any stretch of these is spread evenly, which averages far better than independent draws would.
        cube = qmc.Sobol(mixture.dimension + 1, bits=53, rng=rng).random_base2(len(sets).bit_length())
        radii, directions = np.split(cube[: len(sets)], [1], axis=1)
        standard = ndtri(directions) / np.sqrt(chdtri(mixture.freedom, radii) / mixture.freedom)
        u = 1.05 * standard
        z = mixture.at(u, components)
        log_peaks = mixture.log_peaks[components]
        if newton:
            z, volume = self.modes.solve(u, components, _NEWTON_STEPS)
            log_peaks = np.log(mixture.weights[components]) + volume
        unsolved = np.isnan(log_peaks)
        z[unsolved] = mixture.means[components[unsolved]]
        log_weights = (
            self.modes.posterior.log_density_in(z, sets) - log_peaks - mixture.log_standard(standard)
        )
        if self.mode_count > 1:
            # Each point is the business of one of its set's modes: the one that makes it likeliest.
            for label, points in by_set(sets):
                members, heights = mixture.heights(z[points], label)
                log_weights[points[members[heights.argmax(axis=0)] != components[points]]] = -np.inf
        return z, sets, np.where(np.isnan(log_weights), -np.inf, log_weights), unsolved


def _promising(posterior: Conditional, starts: np.ndarray) -> np.ndarray:
    """The `starts` that are worth an ascent in every set."""
    if len(starts) == 1:
        return starts
    z = np.tile(starts, (len(posterior.sets), 1))
    values = posterior.log_density_in(z, posterior.sets.repeat(len(starts))).reshape(-1, len(starts))
    typical = np.median(values, axis=0)
    return starts[typical >= typical.max() - _HOPELESS]
