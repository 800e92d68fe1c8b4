"""Draws from a posterior: by importance sampling or else by chains, unless the user asks for NUTS."""

from contextlib import nullcontext
from dataclasses import replace

import numpy as np

from bhmopt.calibration.posterior.conditional import Conditional
from bhmopt.calibration.sampling.chains import chain_draws
from bhmopt.calibration.sampling.laplace import ModeProposal
from bhmopt.calibration.sampling.weights import ParameterDraws
from bhmopt.solver.equations.implicit import without_ipopt

SAMPLERS = ("importance", "nuts")


def sample(
    posterior: Conditional, starts: np.ndarray, sampler: str, draws: int, rng: np.random.Generator
) -> ParameterDraws:
    """Around the modes that `starts` lead to."""
    laplace = ModeProposal.of(posterior, starts)
    modes = laplace.modes
    # If the modes can be solved without Ipopt, a proposal that needs it has strayed far from them.
    with without_ipopt():
        is_easy = (
            not posterior.glass_box.needs_solve or np.isfinite(posterior.evaluate(modes.points)[0]).all()
        )
    # The searches so far roamed far outside the posterior, where failures mean nothing.
    posterior.tally.clear()
    with without_ipopt() if is_easy else nullcontext():
        if sampler == "nuts":
            from bhmopt.calibration.sampling.nuts import nuts_draws

            drawn = nuts_draws(modes.posterior, laplace.mixture, draws, rng)
        elif sampler == "pilot":
            drawn = laplace.pilot(draws, rng)
        else:
            drawn = laplace.sample(draws, rng) or chain_draws(laplace, draws, rng)
    diagnostics = replace(
        drawn.diagnostics,
        modes=laplace.mode_count,
        evaluations=posterior.tally["evaluated"],
        failed_evaluations=posterior.tally["failed"],
    )
    return drawn._replace(diagnostics=diagnostics)
