"""Draws from a posterior by either sampler, with the checks they passed."""

from dataclasses import replace

import numpy as np

from bhmopt.learning.posterior.density import Posterior
from bhmopt.learning.posterior.mixture import Mixture
from bhmopt.learning.posterior.modes import Modes
from bhmopt.learning.posterior.ridges import straightened
from bhmopt.learning.sampling.importance import importance_sample
from bhmopt.predictors.hybrid import Diagnostics

SAMPLERS = ("importance", "nuts")


def sample(
    posterior: Posterior, modes: Modes, sampler: str, draws: int, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray, Diagnostics]:
    """Draws of z, the parameters in them, and diagnostics.

    Importance sampling hands over to NUTS if it fails its checks, and NUTS raises if it fails its own.
    """
    found = by_importance(posterior, modes, draws, rng) if sampler == "importance" else None
    if found is not None:
        return found
    from bhmopt.learning.sampling.nuts import nuts_sample

    posterior, start, _ = _prepared(posterior, modes, rng)
    return _described(posterior, start, *nuts_sample(posterior, start, draws, rng))


def by_importance(
    posterior: Posterior, modes: Modes, draws: int, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray, Diagnostics] | None:
    """The same by importance sampling alone. None if that fails its checks."""
    posterior, start, ridge = _prepared(posterior, modes, rng)
    found = importance_sample(posterior, start, ridge, draws, rng)
    return None if found is None else _described(posterior, start, *found)


def _prepared(
    posterior: Posterior, modes: Modes, rng: np.random.Generator
) -> tuple[Posterior, Mixture, np.ndarray]:
    posterior, start, ridge = straightened(posterior, modes, rng)
    # The searches so far roamed far outside the posterior, where failures mean nothing.
    posterior.tally.clear()
    return posterior, start, ridge


def _described(
    posterior: Posterior, start: Mixture, z: np.ndarray, diagnostics: Diagnostics
) -> tuple[np.ndarray, np.ndarray, Diagnostics]:
    evaluated, failed = posterior.tally["evaluated"], posterior.tally["failed"]
    diagnostics = replace(
        diagnostics, modes=len(start.weights), evaluations=evaluated, failed_evaluations=failed
    )
    return z, posterior.parameters(z)[0], diagnostics
