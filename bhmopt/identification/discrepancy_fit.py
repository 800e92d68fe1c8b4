"""The fit with a discrepancy, with its bands sized by how it predicts rows that it has not seen."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import pandas as pd
from scipy.special import ndtri, stdtrit

from bhmopt.filtering.equations import Coefficients, Uncertainty
from bhmopt.identification.feedback import fed_back_inputs
from bhmopt.identification.laplace import Laplace
from bhmopt.identification.left_out import FOLDS, LeftOut, long_runs, refits, short_runs
from bhmopt.identification.likelihood import LogPosterior
from bhmopt.identification.noise_fit import fitted_noise
from bhmopt.identification.scales import follows, sensor_sizes
from bhmopt.identification.search import Mode, checked
from bhmopt.identification.tempering import modest_offsets, stepwise_fit, tempered_fit

#: The next log differs from this one by more than its folds differ, so its errors are about this much larger.
_MARGIN = 1.4
#: The logarithms of the factors that are tried on the posterior's variance. Their prior is a unit normal.
_LOG_FACTORS = np.linspace(-3, 3, 121)


def fit_discrepancy(
    posterior: LogPosterior, first: Mode, plain: Mode, progress: Callable[[], object]
) -> tuple[Laplace, Coefficients, Uncertainty, pd.DataFrame]:
    """The fit, what it has learned, and its left-out errors beside those of the `plain` fit.

    It sets out from that fit, or from the `first`, which has disturbances, if free runs mislead.
    """
    fed_back = fed_back_inputs(posterior.equations.physics, posterior.timeline.log)
    earlier = plain if follows(plain.trial.filtered) and not fed_back else first
    vector = posterior.resumed(earlier.posterior, earlier.trial.vector)
    by_rates, runs = posterior.medians.offset_sd, posterior.timeline.runs
    by_effects = modest_offsets(posterior, vector, sensor_sizes(posterior.timeline)[0])
    # One run cannot tell its offset from the repeatable error.
    posterior = posterior.with_medians(offset_sd=by_effects * (runs > 1))
    fit = tempered_fit if earlier is plain else stepwise_fit
    errors = earlier.posterior.on(posterior.timeline).trial(earlier.trial.vector).filtered.errors
    mode = checked(fit(posterior, vector, errors, progress))
    free = long_runs(mode)

    # One-step errors alone would size a disturbance by what it does in a step, whatever that adds up to. Free
    # runs count as much, and must be explained by a disturbance that is smaller by the margin.
    smaller = posterior.with_medians(disturbance_sd=posterior.medians.disturbance_sd / _MARGIN)
    vector = mode.trial.vector.copy()
    vector[posterior.at.sensor_sd] = 0
    vector[posterior.at.disturbance_sd] += 1
    vector = fitted_noise([posterior, smaller.on(free)], vector)
    filtered = posterior.trial(vector).filtered
    offset_sd, running = (
        _widened(filtered.coefficients.offset_sd, prior, runs) for prior in (by_effects, by_rates)
    )
    excess = mode.trial.filtered.innovations.log_variance - filtered.innovations.log_variance
    tempering = max(float(np.exp(excess[posterior.used].mean())), 1.0)

    folds = refits(mode, free)
    long = LeftOut(folds, posterior.on(free), vector)
    # A controller tracks a lasting error itself, so only what is left of the posterior's effect counts.
    tracking = posterior.with_medians(offset_sd=posterior.medians.offset_sd + running * (runs == 1))
    short = LeftOut(folds, tracking.on(short_runs(posterior.timeline)), vector)
    laplace = Laplace(mode)
    uncertainty = laplace.uncertainty(_widening(long, _MARGIN, 1.0), _widening(short, 1.0, tempering**-0.5))
    physics = LeftOut(refits(plain, free), plain.posterior.on(free), plain.trial.vector)
    sizes = {"hybrid RMSE": long.error_sizes(), "plain fit RMSE": physics.error_sizes()}
    return (
        laplace,
        replace(filtered.coefficients, offset_sd=offset_sd, running_offset_sd=running),
        replace(uncertainty, tempering=tempering),
        pd.DataFrame(sizes, list(posterior.equations.physics.measurements)).dropna(how="all"),
    )


@np.errstate(all="ignore")
def _widening(left_out: LeftOut, margin: float, median: float) -> float:
    """The most probable factor on the posterior's variance."""
    squares, variances = left_out.misses()
    total = 1 + median * np.exp(_LOG_FACTORS)[:, None] * variances
    losses = np.mean(np.log(total) + margin**2 * squares / total, axis=1)
    # A fold's errors all come from one fit, so together they count as two readings.
    losses = np.nan_to_num(2 * FOLDS * losses) + _LOG_FACTORS**2
    return median * float(np.exp(_LOG_FACTORS[np.argmin(losses)]))


def _widened(offset_sd: np.ndarray, prior: np.ndarray, runs: int) -> np.ndarray:
    """The offsets' sizes, widened for the few runs that they rest on."""
    # The prior counts as one more run: it draws a small size up, and adds a degree of freedom to Student's t.
    # Under three runs the size is mostly the prior's anyway.
    student = stdtrit(max(runs, 3) + 1, 0.95) / ndtri(0.95)
    return np.maximum(prior ** (1 / runs) * offset_sd ** (1 - 1 / runs), student * offset_sd)
