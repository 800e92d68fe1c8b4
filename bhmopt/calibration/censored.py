"""A fit to readings of which some are only known to lie beyond a detection limit."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple, TypeVar

import numpy as np
from scipy.special import erfcx

from bhmopt.calibration.readings import Readings
from bhmopt.calibration.runs import WithRuns

Model = TypeVar("Model", bound=WithRuns)

#: Censored readings are fitted again at most this often, until no prediction of one moves by this many sds.
_REFITS, _SETTLED = 6, 0.2
#: This many standard deviations beyond its limit, a censored reading says next to nothing.
_WELL_BEYOND = 4.0


class Predicted(NamedTuple):
    """A model's mean, its variance, and that of the noise, as (rows, outputs). NaN where not asked for."""

    mean: np.ndarray
    variance: np.ndarray
    noise: np.ndarray


def predicted_at(model: WithRuns, readings: Readings, wanted: np.ndarray) -> Predicted:
    """At the rows with a `wanted` reading, each in its own run."""
    mean, variance, noise = np.full((3, *wanted.shape), np.nan)
    for run in np.unique(readings.runs[wanted.any(axis=1)]):
        rows = np.flatnonzero(wanted.any(axis=1) & (readings.runs == run))
        timed, x = model.in_run(run).timed(readings.tables.x.iloc[rows], readings.times[rows])
        gaussians = timed.gaussians(x.to_numpy())
        mean[rows] = gaussians.mean.mean(axis=0)
        variance[rows] = gaussians.mean.var(axis=0) + gaussians.model_covariance.diagonal(0, 2, 3).mean(
            axis=0
        )
        noise[rows] = gaussians.noise_covariance.diagonal(0, 2, 3).mean(axis=0)
    noise = np.where(np.isnan(readings.noise_sd), noise, readings.noise_sd**2)
    return Predicted(mean, variance + 1e-300, noise + 1e-12 * variance + 1e-300)


def with_censored(
    model: Model, readings: Readings, fit: Callable[[Readings], Model]
) -> tuple[Model, Readings]:
    """From a `model` of the other readings, by expectation propagation (Minka, 2001).

    A censored reading is replaced by a number and a weight that move the prediction there as the limit does.
    """
    sides = readings.tables.censored
    censored = (sides != 0) & ~np.isnan(readings.y)
    used = replace(readings, weights=1.0 * ~censored)
    previous = np.full(sides.shape, np.inf)
    for _ in range(_REFITS * bool(censored.any())):
        mean, variance, noise = predicted_at(model, readings, censored)
        if np.all((np.abs(mean - previous) < _SETTLED * np.sqrt(variance))[censored]):
            break
        previous = mean
        # What the model would say without this reading. Its sets differ, so that can be no vaguer than this.
        pinned = np.minimum(used.weights * variance / noise, 0.9)
        mean = (mean - pinned * used.y) / (1 - pinned)
        total = variance / (1 - pinned) + noise
        score = np.minimum(sides * (mean - readings.y) / np.sqrt(total), _WELL_BEYOND)
        pull = np.sqrt(2 / np.pi) / erfcx(-score / np.sqrt(2))
        narrowing = np.minimum(pull * (score + pull), 1)
        left = 1 - narrowing * (1 - noise / total)
        # This many degrees of freedom give the likelihood its true slope in the noise.
        freedom = 1 + left * (pull**2 / narrowing - 1) + score * pull * noise / total
        used = replace(
            readings,
            y=np.where(censored, mean + sides * np.sqrt(total) * pull / narrowing, readings.y),
            weights=np.where(censored, noise / total * narrowing / left, 1),
            freedom=np.where(censored, freedom.clip(0, 2), readings.freedom),
        )
        model = fit(used)
    return model, used
