"""A first guess at where hidden states start, when the user has not said."""

from collections.abc import Callable

import numpy as np
from scipy.optimize import least_squares

from bhmopt.dynamics.hybrid.timeline import Timeline
from bhmopt.dynamics.system import System


@np.errstate(all="ignore")
def guessed_start(
    system: System, timeline: Timeline, values: np.ndarray, unknown: np.ndarray, readings: np.ndarray
) -> np.ndarray:
    """The first row of `values` (points, names), with its `unknown` states set.

    They match the first `readings` if a sensor sees them. The others have the model's own start, or else
    are steady, or else have the readings' size.
    """
    start, present = values[0].copy(), np.isfinite(readings)
    lower, upper = system.bounds(system.states, system.defaults)
    own = np.array([name in system.initial for name in system.states])
    size = np.abs(timeline.rows.readings * timeline.rows.used).max() or 1.0
    start[unknown] = np.where(own | np.isfinite(upper - lower), system.typical[: len(own)], size)[unknown]

    seen = np.nan_to_num(system.measure(start[None])[1][0, present][:, unknown]).any(axis=0)
    misfit = lambda v: (system.compiled.measurements(v) - readings)[:, present]  # noqa: E731
    start = _solved(misfit, start, unknown[seen], least=-np.inf)

    hidden = unknown[~seen & ~own[unknown]]
    rates = lambda v: system.compiled.rates(v)[:, hidden] - (not system.continuous) * v[:, hidden]  # noqa: E731
    steady = _solved(rates, start, hidden, least=0.0)
    # A batch is steady only once it is used up, and each search for that goes on towards zero.
    settled = np.abs(np.log(_solved(rates, steady, hidden, least=0.0) / steady)[hidden]) < 0.5
    settled &= steady[hidden] != start[hidden]
    start[hidden[settled]] = steady[hidden[settled]]
    return start


def _solved(
    residuals: Callable[[np.ndarray], np.ndarray], start: np.ndarray, states: np.ndarray, least: float
) -> np.ndarray:
    """`start` with the `states` that make the residuals least. Those that are positive stay above `least`."""
    first, size = residuals(start[None])[0], np.where(start == 0, 1.0, np.abs(start))[states]
    if not len(states) or not np.isfinite(first).all():
        return start

    def moved(ratios: np.ndarray) -> np.ndarray:
        trial = start.copy()
        trial[states] = ratios * size
        return trial

    weight, bounds = (
        np.where(first == 0, 1.0, np.abs(first)),
        (np.where(start[states] > 0, least, -np.inf), np.inf),
    )
    found = least_squares(
        lambda ratios: residuals(moved(ratios)[None])[0] / weight,
        start[states] / size,
        bounds=bounds,
        max_nfev=50,
    )
    return moved(found.x)
