"""The best fits of a glass box alone, which scale the priors and start the samplers."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

from bhmopt.calibration.assessment.least_squares import LeastSquares
from bhmopt.calibration.posterior.density import Posterior
from bhmopt.calibration.posterior.likelihood import Observations
from bhmopt.calibration.readings import Readings
from bhmopt.errors import FitError
from bhmopt.inference.priors import Prior
from bhmopt.numerics.matrices import leverages
from bhmopt.numerics.multistart import Modes, find_modes, screened
from bhmopt.physics.base import GlassBox
from bhmopt.predictors.estimates import PriorRanges
from bhmopt.solver.equations.implicit import without_ipopt

_MOST_SEARCHED = 12  # with more parameters, random starts find nothing that the others did not
_MOST_FITS = 8  # each is refined in every set of hyperparameters


@dataclass(frozen=True)
class GlassBoxFit:
    posterior: Posterior
    #: The parameters' coordinates at each distinct local optimum, best first.
    points: np.ndarray
    data: tuple[Observations, ...]
    #: s₀ of each output: sqrt(SSE / degrees of freedom) at the best one.
    scales: np.ndarray
    #: One row of the readings for each of the posterior's, and which of those each row of the readings is.
    rows: np.ndarray
    setting_of_row: np.ndarray

    @cached_property
    def optima(self) -> np.ndarray:
        return self.posterior.parameters(self.points)[0]

    @np.errstate(all="ignore")
    def linearized(self, readings: Readings) -> tuple[np.ndarray, np.ndarray]:
        """At the best fit, the residual of every reading (rows, outputs), and η's slopes there."""
        values, slopes = self.posterior.glass_box.sensitivities(self.posterior.x, self.optima[:1])
        values, slopes = (
            part[0, self.setting_of_row][:, self.posterior.columns] for part in (values, slopes)
        )
        log = np.array([output.logarithmic for output in self.posterior.data])
        return readings.y - np.where(log, np.log(values), values), slopes / np.where(log, values, 1)[
            ..., None
        ]


def fit_glass_box(
    box: GlassBox, readings: Readings, priors: Sequence[Prior], rng: np.random.Generator
) -> GlassBoxFit:
    """Least squares within the priors, from many starts."""
    rows, setting_of_row, data = readings.merged()
    settings, outputs = readings.tables.x.iloc[rows], readings.signature.outputs
    floors = [output.least_noise for output in data]
    columns = tuple(map(box.outputs.index, outputs))
    posterior = Posterior(box, settings[list(box.inputs)].to_numpy(), tuple(priors), columns, tuple(data))
    drawn, starts = (128, 12) if box.needs_solve else (1024, 48)
    candidates = np.column_stack([rng.choice(prior.quantiles, drawn) for prior in priors])
    # A range such as (0, 1e12) hides its plausible values in a corner.
    candidates[1::2] *= rng.uniform(1, 6, candidates[1::2].shape)
    candidates[0] = 0
    # Most candidates are hopeless, so Ipopt is asked only if none has a value without it.
    with without_ipopt():
        chosen = screened(candidates, posterior.log_density(candidates), starts)
    if not len(chosen):
        chosen = screened(candidates, posterior.log_density(candidates), starts)
    if not len(chosen):
        raise _no_value(posterior, settings, outputs)
    modes = find_modes(posterior.derivatives, chosen)
    if not len(modes.points):
        raise FitError("The glass box has no finite derivative in its parameters at any start.")
    # Several optima, or parameters enough to hide one in a narrow valley, call for a wider search.
    if (len(modes.points) > 1 or 2 < len(priors) <= _MOST_SEARCHED) and not box.needs_solve:
        found = _searched(posterior, priors, posterior.parameters(modes.points[:2])[0])
        modes = find_modes(posterior.derivatives, np.vstack([modes.points[:_MOST_FITS], found]))
    # A discrepancy can make up for a poorer fit, but not for one with errors many times as large.
    near = modes.values[0] - modes.values < 15 + 1.5 * sum(own.total for own in data)
    scales = np.maximum(_scales(posterior, modes), floors)
    return GlassBoxFit(posterior, modes.points[near][:_MOST_FITS], tuple(data), scales, rows, setting_of_row)


def _searched(posterior: Posterior, priors: Sequence[Prior], starts: np.ndarray) -> np.ndarray:
    """The coordinates of the optima that a wider search finds, with each output weighted by its misfit."""
    box = posterior.glass_box
    y, weights = np.zeros((2, len(posterior.x), len(box.outputs)))
    for data, column, own in zip(
        posterior.data, posterior.columns, posterior.residuals(starts[:1]), strict=True
    ):
        y[data.rows, column] = np.exp(data.y) if data.logarithmic else data.y
        misfit = np.sqrt(data.noise_variance(own[0]))
        weights[data.rows, column] = (
            np.sqrt(data.counts) / misfit / (np.exp(data.y) if data.logarithmic else 1)
        )
    found = LeastSquares(box, posterior.x, y, weights, PriorRanges.of(priors)).searched(starts)
    # An optimum on a bound is infinitely far away in these coordinates.
    return np.clip(np.nan_to_num(posterior.coordinates(found)), -7, 7)


def _scales(posterior: Posterior, modes: Modes) -> list[float]:
    """Outputs share the parameters, so the degrees of freedom each loses are the sum of its leverages."""
    data = posterior.data
    residuals, jacobians = zip(
        *((r[0], j[0]) for r, j in posterior.linearized(modes.points[:1])), strict=True
    )
    # These are the fit's own weights, so an output that it met exactly shows as having no freedom left.
    weights = [output.counts / output.noise_variance(r) for output, r in zip(data, residuals, strict=True)]
    stack = np.vstack(jacobians) * np.sqrt(np.concatenate(weights))[:, None]
    lost = [part.sum() for part in np.split(leverages(stack), np.cumsum([len(own.y) for own in data])[:-1])]
    return [
        math.sqrt(own.sum_of_squares(r) / freedom) if (freedom := own.total - used) > 0.5 else own.spread
        for own, r, used in zip(data, residuals, lost, strict=True)
    ]


def _no_value(posterior: Posterior, settings: pd.DataFrame, outputs: Sequence[str]) -> FitError:
    box = posterior.glass_box
    theta, where = posterior.parameters(np.zeros((1, len(posterior.priors))))[0], ""
    for name, data, residuals in zip(outputs, posterior.data, posterior.residuals(theta), strict=True):
        for row in data.rows[~np.isfinite(residuals[0])][:1]:
            kind = "positive" if data.logarithmic else "finite"
            place = f"row {settings.index[row]} of X"
            why = box.explain(posterior.x[row], theta[0])
            where = f" At the priors' medians, {name!r} is not {kind} in {place}: {why}."
    return FitError(f"The glass box fails on the data for every parameter set tried.{where}")
