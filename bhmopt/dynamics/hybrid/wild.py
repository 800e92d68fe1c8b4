"""Wild readings: those far from what the readings on both sides of them say."""

import numpy as np
from scipy.ndimage import median_filter

from bhmopt.dynamics.hybrid.filtering import FilterPass
from bhmopt.dynamics.hybrid.timeline import Timeline
from bhmopt.solver.dynamics.kalman import LONGEST_BURST

#: Standard deviations from the filter's prediction. Normal noise gets that far once in two million readings.
GATE = 5.0
#: Before there is a model, a spike is this many times a sensor's larger changes between readings.
_SPIKE = 6.0


def spikes(timeline: Timeline) -> np.ndarray:
    """Readings (points, sensors) that stand out from their neighbours, judged without a model."""
    found = np.zeros(timeline.rows.used.shape, dtype=bool)
    for sensor, series in enumerate(_series(timeline)):
        readings = timeline.rows.readings[:, sensor]
        changes = np.abs(np.concatenate([np.diff(readings[points]) for points in series]))
        if (changes > 0).sum() < 8:
            continue
        usual = np.quantile(changes[changes > 0], 0.7)
        for points in (points for points in series if len(points) >= 5):
            values = readings[points]
            gap = np.abs(values - median_filter(values, 2 * LONGEST_BURST + 1, mode="mirror"))
            limit = np.full(len(values), _SPIKE * usual)
            # At its ends a trend looks like a spike, and a run often starts with its fastest change.
            for end in (slice(None, LONGEST_BURST), slice(None, -LONGEST_BURST - 1, -1)):
                inward = values[:: end.step][1 : 2 * LONGEST_BURST]
                limit[end] = _SPIKE * max(usual, 3 * np.median(np.abs(np.diff(inward))))
            found[points, sensor] = gap > limit
    return found


def wild_starts(timeline: Timeline) -> np.ndarray:
    """The spikes among each run's first readings. The filter cannot judge these: it starts from them."""
    first = np.zeros(timeline.rows.used.shape, dtype=bool)
    for sensor, series in enumerate(_series(timeline)):
        first[np.concatenate([points[:1] for points in series]), sensor] = True
    return first & spikes(timeline)


def lone_surprises(gated: FilterPass) -> np.ndarray:
    """Readings out of the gate, unless so many follow each other that they show a real change."""
    found = np.zeros(gated.timeline.rows.used.shape, dtype=bool)
    for sensor, series in enumerate(_series(gated.timeline)):
        for points in series:
            outside = np.abs(gated.innovations.surprise[points, sensor]) > GATE
            for first, end in np.flatnonzero(np.diff(outside, prepend=False, append=False)).reshape(-1, 2):
                found[points[first:end], sensor] = end - first <= LONGEST_BURST
    return found


def _series(timeline: Timeline) -> list[list[np.ndarray]]:
    """For each sensor and run, the points that have a reading."""
    present = [np.flatnonzero(used) for used in timeline.rows.used.T]
    return [np.split(points, np.searchsorted(points, timeline.bounds[1:-1])) for points in present]
