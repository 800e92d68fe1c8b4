"""A fit to readings as they come: some wild, some piled up at zero, and some beyond a detection limit."""

from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from bhmopt.calibration.censored import Model, predicted_at, with_censored
from bhmopt.calibration.problem import GlassBoxFit
from bhmopt.calibration.readings import Readings
from bhmopt.calibration.runs import WithRuns
from bhmopt.data.wild import LEAST_ROWS, Screen, Verdict, piled
from bhmopt.gp.edges import EdgeReadings
from bhmopt.gp.smoother import Smoother
from bhmopt.storage import changed


def screened_fit(
    readings: Readings,
    fit: Callable[[Readings], Model],
    best_fit: Callable[[Readings], GlassBoxFit] | None = None,
    *,
    doubts: bool = True,
    trial: Callable[[Readings], Model] | None = None,
) -> tuple[Model, Readings]:
    """The model that `fit` gives without the wild values, and the readings that it was given.

    A smoother names suspects, in what the `best_fit` of a glass box leaves if there is one. The model is
    fitted without them, and any that it finds sound go back in. With `doubts`, it allows for the others.
    Where `fit` is dear, a rougher `trial` can judge the suspects.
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
    judge = trial if trial and wild.any() else fit
    model = judge(readings.without(wild | censored))
    if (sound := wild & _is_sound(model, readings, wild)).any() or judge is not fit:
        wild = wild & ~sound
        model = fit(readings.without(wild | censored))
    model, used = with_censored(model, readings.without(wild), fit)
    if doubts and verdict.real.any() and (residual_model := model.residual_model) is not None:
        errors, sds = _errors(model, readings, verdict.odd)
        sizes = np.minimum(verdict.real * np.abs(errors), np.sqrt(residual_model.variance_limits))
        sound = ~np.isnan(readings.y) & ~verdict.odd
        edges = EdgeReadings.of(readings.x, sound, sizes, sds, readings.tables.x)
        model = changed(model, residual_model=residual_model.with_changes(edges=edges))
    return model, used


def left_out_errors(readings: Readings, residuals: np.ndarray, slopes: np.ndarray) -> np.ndarray:
    """How far each of the `residuals` (rows, outputs) lies from what the others predict."""
    errors = np.zeros(residuals.shape)
    for rows, j, _, smoother in _pilots(readings, residuals, slopes):
        errors[rows, j] = smoother(np.ones(len(rows), dtype=bool))[0]
    return errors


def _screen(readings: Readings, rows: np.ndarray, j: int) -> Screen:
    times = readings.times[rows] if readings.times.any() else None
    return Screen(readings.y[rows, j], readings.x[rows], readings.runs[rows], times)


def _pilots(
    readings: Readings, residuals: np.ndarray, slopes: np.ndarray
) -> Iterator[tuple[np.ndarray, int, Screen, Smoother]]:
    """For each output that has enough finite `residuals`, with their rows and its position."""
    for j, known in enumerate(readings.known):
        rows = np.flatnonzero(np.isfinite(residuals[:, j]))
        if len(rows) >= LEAST_ROWS:
            screen = _screen(readings, rows, j)
            sd = readings.noise_sd[rows, j] / known if known else np.ones(len(rows))
            yield rows, j, screen, Smoother(screen, residuals[rows, j], slopes[rows, j], sd)


def _verdict(readings: Readings, residuals: np.ndarray, slopes: np.ndarray) -> Verdict:
    """With the axes (rows, outputs)."""
    verdict = Verdict.all_sound(residuals.shape)
    for rows, j, screen, smoother in _pilots(readings, residuals, slopes) if readings.robust else ():
        verdict.odd[rows, j], verdict.wild[rows, j], verdict.real[rows, j] = screen.settled(smoother)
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
    predicted = predicted_at(model, readings, wanted)
    errors = readings.y - predicted.mean
    # A prediction beyond the limit agrees with a censored reading.
    errors[errors * readings.tables.censored < 0] = 0
    return errors, np.sqrt(predicted.variance + predicted.noise)
