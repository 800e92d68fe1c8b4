"""The fit of the discrepancy, in which a stretch of like errors counts as one reading.

A real sensor is far more precise than a rough model. Taken at their word, hundreds of readings of one
transient would bend the rates to explain lags that the model lacks, and ruin its free runs. So each sensor's
variance is held at that of the model's own errors, times the number of readings over which they last.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np
from scipy.signal import correlate

from bhmopt.filtering.passes import FilterPass
from bhmopt.identification.likelihood import EARLY_POINTS, NOISE_SPREAD, LogPosterior
from bhmopt.identification.scales import follows
from bhmopt.identification.search import Mode, find_mode

#: However long the errors last, this many readings count as one. With more, a rich log teaches too little.
_MOST_TEMPERING = 9.0
#: Disturbances may explain this share of the errors' variance. That keeps an integrating or unstable model
#: near its readings, and leaves the rest for the repeatable error to explain.
_DISTURBED_SHARE = 0.15
#: Before the data have spoken, an offset in a run moves a sensor by at most this share of its signal.
_OFFSET_SHARE = 0.07
#: The noise is set anew after each round of iterations, until it changes by less than this share.
_ROUNDS, _ITERATIONS, _SETTLED = 8, 4, 0.1
#: A fit holds for other rows if their errors have under this many times the variance that it expects.
_HOLDS = 1.5


def tempered_fit(
    posterior: LogPosterior, vector: np.ndarray, errors: np.ndarray, progress: Callable[[], object]
) -> Mode:
    """From the `vector` of a fit that left these prediction `errors` (points, sensors)."""
    least = posterior.sensor_floor
    scales = None
    if long := posterior.early is not posterior:
        # Most of the way can be gone on the log's early part, if what that teaches holds for the rest.
        start = tempered_fit(
            posterior.early, vector, errors[posterior.timeline.in_head(EARLY_POINTS)], progress
        )
        left = _undisturbed_errors(start.posterior.on(posterior.timeline), start.trial.vector)
        if (_error_sizes(left, posterior)[0] <= _error_sizes(errors, posterior)[0]).all():
            vector, scales, errors = start.trial.vector, start.scales, left
    for _ in range(_ROUNDS):
        sizes, tempering = _error_sizes(errors, posterior)
        noise = np.fmax(sizes * np.sqrt(tempering), least)
        if posterior.held and np.abs(np.log(noise / posterior.sensor_floor)).max() < _SETTLED:
            break
        # The priors of the parameters are tempered too, so that only the errors are held back.
        posterior = replace(
            posterior,
            sensor_floor=noise,
            prior_weight=1 / tempering[posterior.used.any(axis=0)].mean(),
            held=True,
        )
        for _ in range(2 if scales is None else 1):
            vector = _with_small_disturbances(posterior, vector, noise / np.sqrt(tempering))
        # Stopping early holds the weights back too, which independent errors do not need.
        iterations = _ITERATIONS if long else round(_ITERATIONS * _MOST_TEMPERING / tempering.max())
        mode = find_mode(posterior, vector, scales, iterations=iterations, gain=0.3, progress=progress)
        if not np.isfinite(mode.objective):
            break
        vector, scales = mode.trial.vector, mode.scales
        errors = _undisturbed_errors(posterior, vector)
    return mode


def stepwise_fit(
    posterior: LogPosterior, vector: np.ndarray, errors: np.ndarray, progress: Callable[[], object]
) -> Mode:
    """For a log that free runs would misread: of an unstable plant, or one under feedback alone.

    The disturbances are learned with the rest. A floor on the sensors' noise would itself be an error
    for the weights to explain, so there is one only if the one-step `errors` of an earlier fit clearly last.
    """
    sizes, tempering = _error_sizes(errors, posterior)
    floor = np.fmax(sizes * (np.sqrt(tempering) - 2), posterior.sensor_floor)
    posterior = replace(posterior, sensor_floor=floor)
    search = partial(find_mode, iterations=_ROUNDS * _ITERATIONS, gain=0.3, progress=progress)
    if posterior.early is not posterior:
        # If the fit of a log's early part predicts the rest as well as it says, little is left to do.
        start = search(posterior.early, vector)
        trial = posterior.trial(start.trial.vector)
        if np.mean(posterior.errors(trial, trial) ** 2) < _HOLDS:
            return search(posterior, trial.vector, start.scales, iterations=_ITERATIONS)
    return search(posterior, vector)


@np.errstate(all="ignore")
def _undisturbed_errors(posterior: LogPosterior, vector: np.ndarray) -> np.ndarray:
    """The errors with no disturbance to hide them, unless the model then loses the log."""
    free = posterior.with_medians(disturbance_sd=0 * posterior.medians.disturbance_sd).trial(vector).filtered
    return (free if follows(free) else posterior.trial(vector).filtered).errors


@np.errstate(all="ignore")
def _error_sizes(errors: np.ndarray, posterior: LogPosterior) -> tuple[np.ndarray, np.ndarray]:
    """For each sensor: the root mean square of its errors, and how many of its readings count as one."""
    used = posterior.timeline.exact
    sizes = posterior.medians.sensor_sd.copy()
    tempering = np.ones(len(sizes))
    for sensor in np.flatnonzero(used.any(axis=0)):
        series = errors[used[:, sensor], sensor]
        sizes[sensor] = np.sqrt(np.mean(series**2))
        correlations = correlate(series, series)[len(series) - 1 :] / (series @ series)
        lasting = 2 * correlations[: np.argmin(np.append(correlations, 0) > 0)].sum() - 1
        # A few readings cannot show that their errors are independent, and a fit hides what lasts longest.
        lasting *= np.exp(2 / np.sqrt(len(series)))
        tempering[sensor] = np.fmin(max(lasting, 1) ** 2, _MOST_TEMPERING)
    return sizes, tempering


@np.errstate(all="ignore")
def _with_small_disturbances(posterior: LogPosterior, vector: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """`vector` with its disturbances scaled to their share of errors of these `sizes`."""
    coefficients = posterior.coefficients(vector)
    coefficients = replace(coefficients, offset_sd=0 * coefficients.offset_sd)
    starts = posterior.starts(vector)[0]
    timeline = posterior.timeline.with_rows(outage=0 * posterior.timeline.rows.outage)
    alone = FilterPass.of(posterior.equations, timeline, coefficients, (starts, 0 * starts))
    variances = np.exp(alone.innovations.log_variance) - coefficients.sensor_sd**2
    share = np.nanmax(np.sum(variances, axis=0, where=posterior.used) / posterior.used.sum(axis=0) / sizes**2)
    scaled = vector.copy()
    change = np.nan_to_num(np.log(_DISTURBED_SHARE / share), posinf=0, neginf=0)
    scaled[posterior.at.disturbance_sd] += change / (2 * NOISE_SPREAD)
    return scaled


@np.errstate(all="ignore")
def modest_offsets(posterior: LogPosterior, vector: np.ndarray, signal: np.ndarray) -> np.ndarray:
    """The priors' medians of the offsets, lowered where a rate integrates its offset into a large error."""
    medians = posterior.medians
    quiet = posterior.with_medians(offset_sd=0 * medians.offset_sd, disturbance_sd=0 * medians.disturbance_sd)
    free = replace(quiet, sensor_floor=np.where(signal > 0, signal, 1))
    slopes = free.jacobian(free.trial(vector))[1][:, -len(medians.offset_sd) :]
    return np.fmin(medians.offset_sd, _OFFSET_SHARE / np.sqrt(np.mean(slopes**2, axis=0)))
