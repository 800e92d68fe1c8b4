"""Draws from a posterior by the first sampler that passes its checks."""

import numpy as np
from scipy.special import softmax

from bhmopt.calibration.posterior.conditional import Conditional
from bhmopt.calibration.posterior.density import Posterior
from bhmopt.calibration.posterior.mixture import Mixture
from bhmopt.calibration.posterior.ridges import straightened
from bhmopt.calibration.sampling.grouped_chains import by_chains
from bhmopt.calibration.sampling.importance import importance_sample
from bhmopt.calibration.sampling.laplace import ModeProposal, ParameterDraws, completed
from bhmopt.calibration.sampling.tempering import by_tempering
from bhmopt.inference.diagnostics import Diagnostics
from bhmopt.numerics.multistart import Modes, find_modes

SAMPLERS = ("importance", "nuts")
# Up to this many, an adaptive proposal learns any shape sooner than chains would explore it.
_FEW_PARAMETERS = 8
# Up to this many, what defeats that proposal is left to NUTS, which can weigh separate modes exactly.
_CHAINED_PARAMETERS = 4

#: Draws of z, the parameters in them, and diagnostics.
Sample = tuple[np.ndarray, np.ndarray, Diagnostics]


def sample(posterior: Posterior, modes: Modes, sampler: str, draws: int, rng: np.random.Generator) -> Sample:
    """Importance sampling hands over to NUTS if it fails its checks, and NUTS raises if it fails its own."""
    adapted = _by_importance(posterior, modes, draws, rng) if sampler == "importance" else None
    return adapted or _by_nuts(posterior, modes, draws, rng)


def sample_in_sets(
    conditional: Conditional, starts: np.ndarray, sampler: str, draws: int, rng: np.random.Generator
) -> ParameterDraws:
    """The same given sets of hyperparameters, where the samplers that use each set's modes go first."""
    proposal = ModeProposal.of(conditional, starts)
    posterior = proposal.posterior
    if sampler == "importance":
        if drawn := proposal.sample(draws, rng):
            return drawn
        if posterior.dimension <= _FEW_PARAMETERS:
            if adapted := _by_importance(posterior, _over_all_sets(proposal, starts), draws, rng):
                return _with_sets(posterior, adapted, rng)
            sampler = "nuts"
        if posterior.dimension > _CHAINED_PARAMETERS:
            tempered = by_tempering(proposal, draws, rng) if proposal.mode_count > 1 else None
            if drawn := tempered or by_chains(proposal, draws, rng):
                return drawn
    return _with_sets(
        posterior, sample(posterior, _over_all_sets(proposal, starts), sampler, draws, rng), rng
    )


def _by_importance(posterior: Posterior, modes: Modes, draws: int, rng: np.random.Generator) -> Sample | None:
    posterior, start, ridge = straightened(posterior, modes, rng)
    weighted = importance_sample(posterior, start, ridge, draws, rng)
    return None if weighted is None else _described(posterior, start, *weighted)


def _by_nuts(posterior: Posterior, modes: Modes, draws: int, rng: np.random.Generator) -> Sample:
    from bhmopt.calibration.sampling.nuts import nuts_sample

    posterior, start, _ = straightened(posterior, modes, rng)
    return _described(posterior, start, *nuts_sample(posterior, start, draws, rng))


def _described(posterior: Posterior, start: Mixture, z: np.ndarray, checks: Diagnostics) -> Sample:
    return z, posterior.parameters(z)[0], completed(checks, posterior, len(start.weights))


def _over_all_sets(proposal: ModeProposal, starts: np.ndarray) -> Modes:
    """The modes of the sum over sets. That peaks like its narrowest, so they get a typical curvature."""
    modes = find_modes(proposal.posterior, starts)
    by_volume = proposal.modes.sets[np.argsort(np.linalg.slogdet(proposal.modes.roots)[1])]
    typical = np.full(len(modes.points), by_volume[len(by_volume) // 2])
    return Modes(
        modes.points, modes.values, proposal.posterior.derivatives_in(modes.points, typical).curvature
    )


def _with_sets(conditional: Conditional, drawn: Sample, rng: np.random.Generator) -> ParameterDraws:
    """Draws from the sum over sets, each with a set that is drawn given it."""
    _, theta, diagnostics = drawn
    parts = np.array_split(conditional.coordinates(theta), 1 + len(theta) // 500)
    shares = np.hstack([softmax(conditional.by_set(z), axis=0) for z in parts])
    sets = np.sum(shares.cumsum(axis=0)[:-1] < rng.random(len(theta)), axis=0)
    return ParameterDraws(theta, sets, diagnostics)
