"""Sequential Monte Carlo from the prior, for a posterior with more peaks than a search can list.

Chains that start at the known peaks cannot weigh those that lie apart. Particles can, since they are spread
everywhere while the data count for little (Del Moral, Doucet and Jasra, 2006).
"""

import numpy as np
from scipy.special import logsumexp, softmax

from bhmopt.calibration.sampling.laplace import ModeProposal, ParameterDraws
from bhmopt.calibration.sampling.mixing import between_groups
from bhmopt.calibration.sampling.tangent import Tangent
from bhmopt.calibration.sampling.weights import resample, tempering_power
from bhmopt.display import at_most
from bhmopt.inference.diagnostics import Diagnostics

# The populations exchange no particles, so R̂ between them shows what chance decided.
_POPULATIONS, _PARTICLES = 4, 1000
_MOVES = 10  # after each resampling, which leaves about half of the particles distinct
_GUIDES = 400  # a few for each peak in each set
_MOST_STAGES = 30  # about three times what nine parameters with dozens of peaks take


def by_tempering(proposal: ModeProposal, draws: int, rng: np.random.Generator) -> ParameterDraws | None:
    """Equally weighted draws, or None if the populations do not come to agree."""
    populations = [_Population(proposal, rng) for _ in range(_POPULATIONS)]
    for _ in at_most(range(_MOST_STAGES), "Tempering"):
        for population in populations:
            population.advance()
        if any(population.power < 1 for population in populations):
            continue
        z = np.concatenate([population.z for population in populations])
        sets = np.concatenate([population.sets for population in populations])
        mixing = between_groups(z.reshape(_POPULATIONS, _PARTICLES, -1))
        if mixing.passed:
            kept, effective = resample(np.zeros(len(z)), draws, rng)
            checks = Diagnostics("tempering", min(mixing.effective, effective), r_hat=mixing.r_hat)
            return proposal.described(z[kept], sets[kept], checks)
        # The populations give the peaks different shares. Jumps between all that were found put those right.
        chosen = rng.choice(len(z), _GUIDES, replace=False)
        guide = ModeProposal(Tangent.at(proposal.posterior, z[chosen], sets[chosen]), np.zeros(_GUIDES))
        for population in populations:
            for _ in range(_MOVES):
                population.jump(guide)
    return None


class _Population:
    """Draws of the parameters and their set from prior · likelihood ^ `power` · exp(`tilts` of the set).

    The tilts hold each set to Laplace's share, lest one take over because the linear model failed it.
    """

    def __init__(self, proposal: ModeProposal, rng: np.random.Generator) -> None:
        posterior = proposal.posterior
        self.proposal = proposal
        self.rng = rng
        self.shares = np.bincount(proposal.modes.sets, softmax(proposal.log_masses))
        self.tilts = np.zeros(len(self.shares))
        self.power = 0.0
        self.z = np.column_stack([rng.choice(prior.quantiles, _PARTICLES) for prior in posterior.priors])
        self.sets = self._any_sets()
        self.prior, self.likelihood = posterior.log_terms(self.z, self.sets)

    def advance(self) -> None:
        """Raise the power as far as leaves half the particles effective, and then move them."""
        if self.power < 1:
            self._resample()
        # The narrowest of the known peaks might else be overlooked.
        self.jump(self.proposal)
        for _ in range(_MOVES):
            self._step()

    def _resample(self) -> None:
        remaining = (1 - self.power) * self.likelihood
        part = tempering_power(remaining, np.isfinite(remaining).sum() / 2)
        self.power = 1 - (1 - part) * (1 - self.power)
        log_weights = part * remaining
        for label in np.unique(self.sets[np.isfinite(log_weights)]):
            members = self.sets == label
            tilt = np.log(self.shares[label]) - logsumexp(log_weights[members])
            log_weights[members] += tilt
            self.tilts[label] += tilt
        kept = resample(log_weights, _PARTICLES, self.rng)[0]
        self.z, self.sets = self.z[kept], self.sets[kept]
        self.prior, self.likelihood = self.prior[kept], self.likelihood[kept]

    def _any_sets(self) -> np.ndarray:
        return self.rng.choice(np.flatnonzero(self.shares), _PARTICLES)

    def jump(self, guide: ModeProposal) -> None:
        """Propose draws from around the points of `guide`."""
        z, sets = guide.linear_draws(_PARTICLES, self.rng)
        self._consider(z, sets, guide.log_density(self.z, self.sets) - guide.log_density(z, sets))

    def _step(self) -> None:
        """Move some coordinates along the difference of two particles (ter Braak, 2006), or change set."""
        rng = self.rng
        differences = rng.permutation(self.z) - rng.permutation(self.z)
        moved = rng.random(self.z.shape) < rng.random((_PARTICLES, 1))
        # A whole difference leads from one peak to another, and a part of it explores one.
        lengths = np.minimum(10 ** rng.uniform(-1, 0.3, (_PARTICLES, 1)), 1)
        sets = np.where(moved.any(axis=1), self.sets, self._any_sets())
        self._consider(self.z + moved * lengths * differences, sets, 0.0)

    @np.errstate(invalid="ignore")
    def _consider(self, z: np.ndarray, sets: np.ndarray, log_odds: np.ndarray | float) -> None:
        """Metropolis's rule, where `log_odds` is that of proposing the way back."""
        prior, likelihood = self.proposal.posterior.log_terms(z, sets)
        gain = prior - self.prior + self.power * (likelihood - self.likelihood) + log_odds
        gain += self.tilts[sets] - self.tilts[self.sets]
        taken = np.log(self.rng.random(_PARTICLES)) < gain
        self.z[taken], self.sets[taken] = z[taken], sets[taken]
        self.prior[taken], self.likelihood[taken] = prior[taken], likelihood[taken]
