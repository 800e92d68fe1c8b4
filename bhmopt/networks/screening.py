"""The errors by which a network's rows are judged: those of a quick pilot, and then its own."""

from dataclasses import replace

import numpy as np

from bhmopt.data.tables import standardised
from bhmopt.data.wild import Screen, Verdict
from bhmopt.gp.smoother import Smoother
from bhmopt.networks.last_layer import fit_last_layer
from bhmopt.networks.layers import HiddenLayers, mixture_at

_TAIL = 0.15  # of the rows at either end of a column: three times the wild ones that a usable log has
_GAP = 4.0  # times the range of the values within it; even log-normal columns seldom have such a gap
# The shares of an output's spread that may be a fit's own error: the pilot's, and a trained model's.
_PILOT_ERROR, _MODEL_ERROR = 0.015, 0.003


def pilot_verdict(
    x: np.ndarray, y: np.ndarray, errors: np.ndarray, run: np.ndarray, time: np.ndarray | None
) -> Verdict:
    """On each of `y` (rows, outputs), once a smoother has taken what it can of the `errors`."""
    screens = [Screen(values, x, run, time, _PILOT_ERROR) for values in y.T]
    # A network does not follow time, so neither does its pilot.
    return Verdict.of_outputs(
        screen.settled(Smoother(replace(screen, time=None), column, standardised(x)[0], np.ones(len(x))))
        for screen, column in zip(screens, errors.T, strict=True)
    )


def model_verdict(
    x: np.ndarray,
    y: np.ndarray,
    scores: np.ndarray,
    std: np.ndarray,
    run: np.ndarray,
    time: np.ndarray | None,
) -> Verdict:
    """The same from a network's held-out errors, which are `scores` times `std`."""
    return Verdict.of_outputs(
        Screen(values, x, run, time, _MODEL_ERROR).verdict(errors, sds)
        for values, errors, sds in zip(y.T, (scores * std).T, std.T, strict=True)
    )


def faulty_inputs(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """The rows with an input far from all others, unless it is real.

    A real one is not contradicted by the others' slopes, and either moved an output or gathers with more at
    one setting, as those of a step test do.
    """
    far = np.apply_along_axis(_beyond_a_gap, 0, x)
    bulk = np.asarray(~far.any(axis=1))
    if bulk.all() or bulk.mean() < 0.5:
        return np.zeros(len(x), dtype=bool)
    z, y = (standardised(table, bulk)[0].clip(-1e9, 1e9) for table in (x, y))
    line = HiddenLayers()
    mean, variance = mixture_at(line, fit_last_layer(line, z[bulk], y[bulk]), z)
    consistent = ((y - mean) ** 2 <= 25 * (variance + (y - mean)[bulk].var(axis=0))).all(axis=1)
    gathered = np.ones(len(z), dtype=bool)
    for column, rows in zip(z.T, far.T, strict=True):
        values, reach = np.sort(column[rows]), np.ptp(column[bulk])
        near = np.searchsorted(values, column[rows] + reach) - np.searchsorted(values, column[rows] - reach)
        gathered[rows] &= near >= max(4, len(values) / 3)
    return ~bulk & ~(consistent & (gathered | (np.abs(y) > 4).any(axis=1)))


def _beyond_a_gap(column: np.ndarray) -> np.ndarray:
    """The values that a wide gap parts from the bulk of the column."""
    values, tail = np.sort(column), max(int(_TAIL * len(column)), 1)
    far = np.zeros(len(column), dtype=bool)
    for sign, outward in ((1, values), (-1, -values[::-1])):
        within = outward[-tail - 1 : -1] - outward[tail]
        gaps = np.flatnonzero((np.diff(outward[-tail - 1 :]) > _GAP * within) & (within > 0))
        if len(gaps):
            far |= sign * column > outward[gaps[0] - tail - 1]
    return far
