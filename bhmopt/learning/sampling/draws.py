"""Draws from a posterior by either sampler, with the checks they passed."""

from dataclasses import replace

import numpy as np

from bhmopt.learning.posterior.density import Posterior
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
    posterior, start, ridge = straightened(posterior, modes, rng)
    # The searches so far roamed far outside the posterior, where failures mean nothing.
    posterior.tally.clear()
    found = importance_sample(posterior, start, ridge, draws, rng) if sampler == "importance" else None
    if found is None:
        from bhmopt.learning.sampling.nuts import nuts_sample

        found = nuts_sample(posterior, start, draws, rng)
    z, diagnostics = found
    evaluated, failed = posterior.tally["evaluated"], posterior.tally["failed"]
    diagnostics = replace(
        diagnostics, modes=len(start.weights), evaluations=evaluated, failed_evaluations=failed
    )
    return z, posterior.parameters(z)[0], diagnostics
