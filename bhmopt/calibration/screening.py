"""A fit to readings as they come: some wild, some piled up at zero, and some beyond a detection limit."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple, TypeVar

import numpy as np
from scipy.special import erfcx

from bhmopt.calibration.problem import GlassBoxFit
from bhmopt.calibration.readings import Readings
from bhmopt.calibration.runs import WithRuns
from bhmopt.calibration.smoother import LEAST_ROWS, Smoother
from bhmopt.data.wild import Screen, Verdict, piled
from bhmopt.gp.edges import EdgeReadings
from bhmopt.storage import changed

Model = TypeVar("Model", bound=WithRuns)

#: Censored readings are fitted again at most this often, until no prediction of one moves by this many sds.
_REFITS, _SETTLED = 6, 0.2
#: This many standard deviations beyond its limit, a censored reading says next to nothing.
_WELL_BEYOND = 4.0


class _Predicted(NamedTuple):
    """A model's mean, its variance, and that of the noise, as (rows, outputs). NaN where not asked for."""

    mean: np.ndarray
    variance: np.ndarray
    noise: np.ndarray


def screened_fit(
    readings: Readings,
    fit: Callable[[Readings], Model],
    best_fit: Callable[[Readings], GlassBoxFit] | None = None,
    *,
    doubts: bool = True,
) -> tuple[Model, Readings]:
    """The model that `fit` gives without the wild values, and the readings that it was given.

    A smoother names suspects, in what the `best_fit` of a glass box leaves if there is one. The model is
    fitted without them, and any that it finds sound go back in. With `doubts`, it allows for the others.
    """
    censored = readings.tables.censored != 0
    # The same number again and again would prove that there is no noise.
    readings = replace(readings, freedom=1.0 * ~np.apply_along_axis(piled, 0, readings.y))
    verdict = _verdict(readings, readings.y, np.empty((*readings.y.shape, 0)))
    if best_fit is not None and readings.robust:
        # Gross values would drag least squares so far that its residuals meant nothing.
        residuals, slopes = best_fit(readings.without(verdict.wild | censored)).linearized(readings)
        unexplained = verdict.wild & ~np.isfinite(residuals)
        verdict = _verdict(readings, residuals, slopes)
        verdict.wild[unexplained] = True
    wild = verdict.wild
    model = fit(readings.without(wild | censored))
    if (sound := wild & _is_sound(model, readings, wild)).any():
        wild = wild & ~sound
        model = fit(readings.without(wild | censored))
    model, used = _with_censored(model, readings.without(wild), fit)
    if doubts and verdict.real.any() and (residual_model := model.residual_model) is not None:
        errors, sds = _errors(model, readings, verdict.odd)
        sizes = np.minimum(verdict.real * np.abs(errors), np.sqrt(residual_model.variance_limits))
        sound = ~np.isnan(readings.y) & ~verdict.odd
        edges = EdgeReadings.of(readings.x, sound, sizes, sds, readings.tables.y.index)
        model = changed(model, residual_model=residual_model.with_changes(edges=edges))
    return model, used


def _screen(readings: Readings, rows: np.ndarray, j: int) -> Screen:
    times = readings.times[rows] if readings.times.any() else None
    return Screen(readings.y[rows, j], readings.x[rows], readings.runs[rows], times)


def _verdict(readings: Readings, residuals: np.ndarray, slopes: np.ndarray) -> Verdict:
    """With the axes (rows, outputs)."""
    verdict = Verdict(*np.zeros((2, *residuals.shape), dtype=bool), np.zeros(residuals.shape))
    for j in range(residuals.shape[1]) if readings.robust else ():
        smoother = Smoother(readings, j, residuals, slopes)
        if len(smoother.first) >= LEAST_ROWS:
            for whole, part in zip(
                verdict, _screen(readings, smoother.rows, j).settled(smoother), strict=True
            ):
                whole[smoother.rows, j] = part
    return verdict


def _is_sound(model: WithRuns, readings: Readings, suspects: np.ndarray) -> np.ndarray:
    errors, sds = _errors(model, readings, suspects)
    sound = np.zeros(suspects.shape, dtype=bool)
    for j in np.flatnonzero(suspects.any(axis=0)).tolist():
        seen = ~np.isnan(readings.y[:, j])
        sound[seen, j] = _screen(readings, seen, j).is_sound(
            errors[seen, j], sds[seen, j], suspects[:, j].sum() - 1
        )
    return sound


def _errors(model: WithRuns, readings: Readings, wanted: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    predicted = _predicted(model, readings, wanted)
    errors = readings.y - predicted.mean
    # A prediction beyond the limit agrees with a censored reading.
    errors[errors * readings.tables.censored < 0] = 0
    return errors, np.sqrt(predicted.variance + predicted.noise)


def _predicted(model: WithRuns, readings: Readings, wanted: np.ndarray) -> _Predicted:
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
    return _Predicted(mean, variance + 1e-300, noise + 1e-12 * variance + 1e-300)


def _with_censored(
    model: Model, readings: Readings, fit: Callable[[Readings], Model]
) -> tuple[Model, Readings]:
    """From a `model` of the other readings, by expectation propagation (Minka, 2001).

    A censored reading is replaced by a number and a weight that move the prediction there as the limit does.
    """
    sides = readings.tables.censored
    censored = (sides != 0) & ~np.isnan(readings.y)
    used = replace(readings, weights=1.0 * ~censored)
    previous = np.inf
    for _ in range(_REFITS * bool(censored.any())):
        mean, variance, noise = _predicted(model, readings, censored)
        if np.all((np.abs(mean - previous) < _SETTLED * np.sqrt(variance))[censored]):
            break
        previous = mean
        # What the model would say without this reading. Its sets differ, so that can be no vaguer than this.
        own = np.minimum(used.weights * variance / noise, 0.9)
        mean = (mean - own * used.y) / (1 - own)
        total = variance / (1 - own) + noise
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
