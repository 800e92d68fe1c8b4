"""Draws of the parameters from many chains at once, with Laplace's share for each set and mode.

Four groups of chains each cover the sets and modes alike, and R̂ compares the groups.
"""

from dataclasses import replace

import numpy as np

from bhmopt.calibration.sampling.hamiltonian import Chains
from bhmopt.calibration.sampling.laplace import ModeProposal, ParameterDraws
from bhmopt.calibration.sampling.mixing import Mixing, effective_draws, largest_r_hat
from bhmopt.calibration.sampling.ridge_walk import RidgeWalk
from bhmopt.calibration.sampling.tangent import Tangent
from bhmopt.calibration.sampling.weights import resample
from bhmopt.inference.diagnostics import Diagnostics

# Chains in each group and their number, then the transitions between checks and the most checks.
_GROUP, _GROUPS, _LENGTH, _ROUNDS = 24, 4, 20, 25
_MOST_DIVERGENT = 0.01  # fewer move no quantile that is reported
_MOST_CAUTIOUS = 0.95  # the acceptance rate beyond which shorter steps cost more than another sampler
# A step of the walk costs the cube of the parameters, and one of Hamiltonian chains their square.
_MOST_WALKED = 60


def by_chains(proposal: ModeProposal, draws: int, rng: np.random.Generator) -> ParameterDraws | None:
    """Equally weighted draws, or None if no chains pass the checks."""
    starts = proposal.modes[np.tile(resample(proposal.log_masses, _GROUP, rng)[0], _GROUPS)]
    walked = _walked(starts, rng) if proposal.posterior.dimension <= _MOST_WALKED else None
    if (passed := walked or _hamiltonian(starts, rng)) is None:
        return None
    z, checks = passed
    kept = resample(np.zeros(z[..., 0].size), draws, rng)[0]
    checks = replace(checks, effective_draws=min(checks.effective_draws, draws))
    return proposal.described(np.concatenate(z)[kept], starts.sets[kept // z.shape[1]], checks)


def _walked(starts: Tangent, rng: np.random.Generator) -> tuple[np.ndarray, Diagnostics] | None:
    walk, z = RidgeWalk.warmed_up(starts, rng), []
    for _ in range(_ROUNDS):
        z.append(walk.draws(_LENGTH))
        if (found := _checked(np.concatenate(z, axis=1), "metropolis")) is not None:
            return found
    return None


def _hamiltonian(starts: Tangent, rng: np.random.Generator) -> tuple[np.ndarray, Diagnostics] | None:
    points, factors = starts.points, np.linalg.inv(starts.roots)

    def target(u: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        value, gradient = starts.posterior.gradient_in(points + (factors @ u[..., None])[..., 0], starts.sets)
        return value, (gradient[:, None] @ factors)[:, 0]

    chains = Chains.warmed_up(target, np.zeros(points.shape), np.eye(points.shape[1]), rng)
    u = np.empty((len(points), 0, points.shape[1]))
    for _ in range(_ROUNDS):
        u = np.concatenate([u, chains.draws(_LENGTH)], axis=1)
        if chains.divergent > _MOST_DIVERGENT:
            if chains.acceptance > _MOST_CAUTIOUS:
                return None
            # These chains missed a narrow region. Start counting again, with shorter steps.
            u, chains.step = u[:, :0], chains.step / 2
            chains.acceptance = (1 + chains.acceptance) / 2
        elif (found := _checked(points[:, None] + u @ factors.mT, "hamiltonian")) is not None:
            return found
    return None


def _checked(z: np.ndarray, sampler: str) -> tuple[np.ndarray, Diagnostics] | None:
    """The last three quarters of the (chains, length, parameters) draws, if they pass."""
    z = z[:, z.shape[1] // 4 :]
    groups = z.reshape(_GROUPS, _GROUP, *z.shape[1:])
    centred = (groups - groups.mean(axis=(0, 2), keepdims=True)).reshape(z.shape)
    mixed = Mixing(effective_draws(centred), largest_r_hat(z.reshape(_GROUPS, -1, z.shape[2])))
    return (z, Diagnostics(sampler, mixed.effective, r_hat=mixed.r_hat)) if mixed.passed else None
