"""Draws from a posterior by either sampler, with the checks they passed."""

import numpy as np

from bhmopt.learning.importance import importance_sample
from bhmopt.learning.modes import Modes
from bhmopt.learning.posterior import Posterior
from bhmopt.predictors.hybrid import Diagnostics

SAMPLERS = ("importance", "nuts")


def sample(
    posterior: Posterior, modes: Modes, sampler: str, draws: int, rng: np.random.Generator
) -> tuple[np.ndarray, Diagnostics]:
    """Importance sampling hands over to NUTS if it fails its checks, and NUTS raises if it fails its own."""
    start, tally = modes.mixture(), posterior.tally
    # The search for modes roams far outside the posterior, where failures mean nothing.
    tally.clear()
    if sampler == "importance" and (found := importance_sample(posterior, start, draws, rng)):
        z, effective, k = found
        return z, Diagnostics(
            sampler, effective, len(start.weights), tally["evaluated"], tally["failed"], pareto_k=k
        )

    from bhmopt.learning.nuts import CHAINS, nuts_sample

    z, effective, r_hat, divergences = nuts_sample(posterior, start, draws, rng)
    return z, Diagnostics(
        "nuts",
        effective,
        len(start.weights),
        tally["evaluated"],
        tally["failed"],
        chains=1 if draws % CHAINS else CHAINS,
        r_hat=r_hat,
        divergences=divergences,
    )
