"""Importance sampling of the parameters from a proposal around each mode, in each set of hyperparameters.

A proposal is first a Student t with Laplace's covariance. If the glass box is too nonlinear for that,
Newton's method moves each draw until the residuals have changed as the linear model said, which follows a
curved ridge. That is randomise-then-optimise (Bardsley and others, 2014).
"""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from scipy.special import logsumexp, softmax

from bhmopt.learning.posterior.conditional import Conditional
from bhmopt.learning.posterior.mixture import Mixture
from bhmopt.learning.posterior.modes import ascend
from bhmopt.learning.sampling.hamiltonian import LEAST_EFFECTIVE, R_HAT_LIMIT, Chains, mixing
from bhmopt.learning.sampling.weights import effective_size, pareto_limit, resample, smoothed
from bhmopt.predictors.hybrid import Diagnostics

#: Whether to use Newton's method, and the share of effective draws from which that is the cheapest way on.
_ATTEMPTS = ((False, 0.2), (True, 0.02), (False, 0.02))
_FOREIGN = 2.0  # in log mass above the cap; ordinary nonlinearity stays within the cap itself
_PILOT = 500
# Newton's method converges quadratically, so a draw that needs more has no solution.
_NEWTON_STEPS = 20
# Such a draw has no weight. Where the map folds, the parameters beyond the fold are missed and Pareto k does
# not show it, so with more than this share another sampler takes over.
_MOST_UNSOLVED = 0.05
# Chains in each group and their number, then the transitions between checks and the most checks.
_GROUP, _GROUPS, _LENGTH, _ROUNDS = 24, 4, 20, 25
_MOST_DIVERGENT = 0.01  # fewer move no quantile that is reported
_MOST_CAUTIOUS = 0.95  # the acceptance rate beyond which shorter steps cost more than another sampler
_BATCH_ENTRIES = 2_000_000


class ParameterDraws(NamedTuple):
    theta: np.ndarray
    sets: np.ndarray
    diagnostics: Diagnostics


@dataclass(frozen=True, eq=False)
class ModeProposal:
    """Every array has a row for each pair of a set and a mode, with a set's modes together."""

    posterior: Conditional
    sets: np.ndarray
    points: np.ndarray
    #: R, with RᵀR the curvature, and u = R (z − point) the linear model's standard coordinates.
    roots: np.ndarray
    log_masses: np.ndarray
    #: With no linearisation, u = projections · (residuals at the point − residuals) + shifts · (z − point).
    projections: np.ndarray
    shifts: np.ndarray
    residuals: np.ndarray

    @classmethod
    def of(cls, posterior: Conditional, starts: np.ndarray) -> "ModeProposal":
        sets = posterior.sets.repeat(len(starts))
        z, (value, _, _) = ascend(
            lambda z, rows: posterior.derivatives_in(z, sets[rows]),
            np.tile(starts, (len(posterior.sets), 1)),
            tolerance=0.01,
            steps=50,
        )
        columns = posterior.columns_at(z)
        prior = np.sqrt(posterior.prior_derivatives(z)[2] + posterior.precisions[sets])[:, None]
        whitened, count = posterior.whitening.apply(columns[:, 1:], sets), columns.shape[2]
        basis, roots = np.linalg.qr(np.concatenate([whitened.mT, prior * np.eye(z.shape[1])], axis=1))
        masses = value - np.linalg.slogdet(roots)[1]
        for later in range(1, len(starts)):
            for earlier in range(later):
                own, other = slice(later, None, len(starts)), slice(earlier, None, len(starts))
                same = np.sum((roots[other] @ (z[own] - z[other])[..., None]) ** 2, axis=(1, 2)) < 1
                masses[own] = np.where(same, -np.inf, masses[own])
        # One set must not take over because the linear model failed it: truncated importance sampling.
        totals = logsumexp(masses.reshape(-1, len(starts)), axis=1)
        excess = np.maximum(totals - np.median(totals) - np.log(len(totals)) / 2, 0)
        # One that it failed utterly belongs to another mode, in which the discrepancy replaces some physics.
        excess = np.where(excess > _FOREIGN, excess + 100, excess)
        posterior, masses = replace(posterior, offsets=posterior.offsets - excess), masses - excess[sets]
        # Laplace's masses are rough, so only modes that have next to none are dropped.
        kept = masses > masses.max() - 12
        projections = posterior.whitening.apply(basis[:, :count].mT, sets, transposed=True)
        parts = sets, z, roots, masses, projections, basis[:, count:].mT * prior, columns[:, 0]
        return cls(posterior, *(part[kept] for part in parts))

    def mixture(self) -> Mixture:
        # A floor on the shares watches modes whose mass was underrated.
        shares = 0.85 * softmax(self.log_masses) + 0.15 * softmax(self.log_masses / 4)
        return Mixture(shares, self.points, np.linalg.inv(self.roots))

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
                        checks = Diagnostics("importance", kept, modes=self._modes, pareto_k=k)
                        return ParameterDraws(self.posterior.parameters(z[chosen])[0], sets[chosen], checks)
                    # A bounded tail can look heavy until it is well sampled.
                    if least * len(z) > wanted:
                        break
                count = np.clip(math.ceil((1.05 * wanted / effective - 1) * len(z)), len(z) // 2, 8 * len(z))
                more = zip(found[newton], self._draw(count, newton, rng), strict=True)
                z, sets, log_weights, unsolved = found[newton] = tuple(map(np.concatenate, more))
        return None

    def by_chains(self, draws: int, rng: np.random.Generator) -> ParameterDraws | None:
        """Draws by Hamiltonian Monte Carlo, with Laplace's share for each set and mode. None if they fail.

        Four groups of chains each cover the sets and modes alike, and R̂ compares the groups.
        """
        components = np.tile(resample(self.log_masses, _GROUP, rng)[0], _GROUPS)
        sets, points, factors = (
            self.sets[components],
            self.points[components],
            np.linalg.inv(self.roots)[components],
        )

        def target(u: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            value, gradient = self.posterior.gradient_in(points + (factors @ u[..., None])[..., 0], sets)
            return value, (gradient[:, None] @ factors)[:, 0]

        size = points.shape[1]
        chains = Chains.warmed_up(target, np.zeros(points.shape), np.eye(size), rng)
        u = np.empty((len(points), 0, size))
        for _ in range(_ROUNDS):
            u = np.concatenate([u, chains.draws(_LENGTH)], axis=1)
            if chains.divergent > _MOST_DIVERGENT:
                if chains.acceptance > _MOST_CAUTIOUS:
                    return None
                # These chains missed a narrow region. Start counting again, with shorter steps.
                u, chains.step = u[:, :0], chains.step / 2
                chains.acceptance = (1 + chains.acceptance) / 2
                continue
            z = points[:, None] + u[:, u.shape[1] // 4 :] @ factors.mT
            groups = z.reshape(_GROUPS, _GROUP, -1, size)
            effective = mixing((groups - groups.mean(axis=(0, 2), keepdims=True)).reshape(z.shape))[0]
            r_hat = float(np.sqrt(z.var(axis=(0, 1)) / groups.var(axis=(1, 2)).mean(axis=0)).max())
            if r_hat <= R_HAT_LIMIT and effective >= LEAST_EFFECTIVE:
                chosen = resample(np.zeros(z.size // size), draws, rng)[0]
                checks = Diagnostics("hamiltonian", min(effective, draws), modes=self._modes, r_hat=r_hat)
                theta = self.posterior.parameters(z.reshape(-1, size)[chosen])[0]
                return ParameterDraws(theta, sets[chosen // z.shape[1]], checks)
        return None

    @property
    def _modes(self) -> int:
        return int(np.bincount(self.sets).max())

    def _draw(self, count: int, newton: bool, rng: np.random.Generator) -> tuple[np.ndarray, ...]:
        """Draws, their sets, their log weights, and whether Newton's method failed."""
        mixture = self.mixture()
        components = np.sort(resample(np.log(mixture.weights), count, rng)[0])
        entries = count * self.projections[0].size
        parts = [
            self._weighted(mixture, own, newton, rng)
            for own in np.array_split(components, min(count, 1 + entries // _BATCH_ENTRIES))
        ]
        return tuple(map(np.concatenate, zip(*parts, strict=True)))

    @np.errstate(all="ignore")
    def _weighted(
        self, mixture: Mixture, components: np.ndarray, newton: bool, rng: np.random.Generator
    ) -> tuple[np.ndarray, ...]:
        u, sets = 1.05 * mixture.standard_draws(len(components), rng), self.sets[components]
        z = self.points[components] + (mixture.factors[components] @ u[..., None])[..., 0]
        volumes = np.linalg.slogdet(self.roots)[1]
        volume = self._solve(z, u, components) if newton else volumes[components]
        unsolved = np.isnan(volume)
        z[unsolved] = self.points[components[unsolved]]
        prior, residuals = self.posterior.evaluate(z)
        proposal = (
            np.log(mixture.weights[components])
            + volume
            + mixture.log_standard(np.sum(u**2, axis=1) / 1.05**2)
        )
        log_weights = prior + self.posterior.log_likelihood(z, residuals, sets) - proposal
        # Each point is the business of one of its set's modes: the one that makes it likeliest.
        for own in np.flatnonzero(np.bincount(self.sets) > 1):
            modes, mine = np.flatnonzero(self.sets == own), np.flatnonzero(sets == own)
            radii = np.sum(((z[mine] - self.points[modes, None]) @ self.roots[modes].mT) ** 2, axis=2)
            heights = (np.log(mixture.weights) + volumes)[modes, None] + mixture.log_standard(radii)
            log_weights[mine[modes[heights.argmax(axis=0)] != components[mine]]] = -np.inf
        return z, sets, np.where(np.isnan(log_weights), -np.inf, log_weights), unsolved

    def _solve(self, z: np.ndarray, u: np.ndarray, components: np.ndarray) -> np.ndarray:
        """Move each row of `z` to where its coordinates are `u`. Returns log |det du/dz|, or NaN."""
        volume, moving = np.full(len(z), np.nan), np.arange(len(z))
        last, last_error = self.points[components], np.full(len(z), np.inf)
        for _ in range(_NEWTON_STEPS):
            own, columns = components[moving], self.posterior.columns_at(z[moving])
            columns[:, 0] = self.residuals[own] - columns[:, 0]
            projected, shifts = self.projections[own] @ columns.mT, self.shifts[own]
            miss = (
                u[moving] - projected[..., 0] - (shifts @ (z[moving] - self.points[own])[..., None])[..., 0]
            )
            jacobian, error = projected[..., 1:] + shifts, np.linalg.norm(miss, axis=1)
            sign, log_size = np.linalg.slogdet(jacobian)
            usable = np.isfinite(error + log_size) & (sign != 0)
            # A hundredth of a standard deviation changes no weight that matters.
            done = usable & (error < 0.01)
            volume[moving[done]] = log_size[done]
            step = np.zeros(miss.shape)
            step[usable] = np.linalg.solve(jacobian[usable], miss[usable, :, None])[..., 0]
            step /= np.maximum(1, np.abs(step).max(axis=1, keepdims=True))
            better = usable & (error < 2 * last_error[moving])
            last[moving[better]], last_error[moving[better]] = z[moving[better]], error[better]
            z[moving] = np.where(better[:, None], z[moving] + step, (z[moving] + last[moving]) / 2)
            if not len(moving := moving[~done]):
                break
        return volume
