"""A log's wild readings: the screen judges the errors of a filter that holds back what surprises it."""

from collections.abc import Callable

import numpy as np
from scipy.ndimage import label, median_filter

from bhmopt.data.cells import logger_codes
from bhmopt.data.wild import Screen
from bhmopt.filtering.kalman import LONGEST_BURST
from bhmopt.filtering.passes import FilterPass
from bhmopt.filtering.timeline import Timeline

#: Standard deviations from the filter's prediction. Normal noise gets that far once in two million readings.
GATE = 5.0
#: Before there is a model, a spike is this many times a sensor's larger changes between readings.
_SPIKE = 6.0


def without_wild(timeline: Timeline, gated: Callable[[Timeline], FilterPass]) -> Timeline:
    """`gated` runs a model's filter with the `GATE`."""
    timeline = timeline.without(_codes(timeline))
    spiking = spikes(timeline)
    filtered = gated(timeline.without(spiking))
    if not np.isfinite(filtered.loss):
        return timeline.without(spiking)
    wild = np.zeros(spiking.shape, dtype=bool)
    for sensor, used in enumerate(timeline.rows.used.T):
        points = np.flatnonzero(used)
        wild[points, sensor] = _wild(filtered, points, sensor, spiking[points, sensor])
    return timeline.without(wild)


def spikes(timeline: Timeline) -> np.ndarray:
    """Codes, and readings (points, sensors) that stand out from their neighbours, judged without a model."""
    found = _codes(timeline)
    for sensor, used in enumerate(timeline.without(found).rows.used.T):
        points = np.flatnonzero(used)
        values = timeline.rows.readings[points, sensor]
        begins = np.diff(timeline.run[points], prepend=-1) != 0
        # A value that stays counts once, so a sensor that fails for a while makes one spike.
        fresh = begins | (np.diff(values, prepend=0) != 0)
        changes = np.abs(np.diff(values))[(fresh & ~begins)[1:]]
        if len(changes) > 2 * LONGEST_BURST + 1:
            usual = np.quantile(changes, 0.7)
            runs = np.split(values[fresh], np.flatnonzero(begins[fresh])[1:])
            standing_out = np.concatenate([_stand_out(run, usual) for run in runs])
            found[points, sensor] = standing_out[fresh.cumsum() - 1]
    return found


def _codes(timeline: Timeline) -> np.ndarray:
    return np.apply_along_axis(logger_codes, 0, np.where(timeline.exact, timeline.rows.readings, np.nan))


def _stand_out(values: np.ndarray, usual: float) -> np.ndarray:
    if len(values) <= LONGEST_BURST + 1:
        return np.zeros(len(values), dtype=bool)
    sizes = np.full(len(values), usual)
    # At its ends a trend looks like a spike, and a run often starts with its fastest change.
    for way in (1, -1):
        inward = np.abs(np.diff(values[::way][1 : 2 * LONGEST_BURST]))
        sizes[::way][:LONGEST_BURST] = max(usual, 3 * np.median(inward))
    return np.abs(values - median_filter(values, 2 * LONGEST_BURST + 1, mode="mirror")) > _SPIKE * sizes


def _wild(filtered: FilterPass, points: np.ndarray, sensor: int, spiking: np.ndarray) -> np.ndarray:
    """Which of one sensor's readings at `points` are wild. The filter has not used the `spiking` ones."""
    timeline, innovations = filtered.timeline, filtered.innovations
    surprise, sd = innovations.surprise[points, sensor], innovations.surprise_sd[points, sensor]
    run = timeline.run[points]
    bursts = label(~(np.abs(surprise) <= GATE))[0]
    # More in a row than the gate holds back are a real change, and fewer are one event for the screen.
    suspect = (bursts > 0) & (spiking | (np.bincount(bursts)[bursts] <= LONGEST_BURST))
    # A fault comes and goes at once. A surprise that builds up or dies away is the model's own error.
    others = np.pad(np.where(suspect, 0, surprise), 1)
    is_shared = np.fmax(others[:-2] * surprise, others[2:] * surprise) > surprise**2 / 2
    suspect &= ~np.isin(bursts, bursts[suspect & is_shared])
    leads = np.diff(bursts * suspect, prepend=0) != 0
    judged = np.where(suspect, leads, surprise != 0)
    if suspect.any() and judged.sum() > LONGEST_BURST:
        conditions = np.hstack(
            [filtered.carries[:, : filtered.equations.filter.states], timeline.rows.sensed]
        )
        at = points[judged]
        screen = Screen(timeline.rows.readings[at, sensor], conditions[at], run[judged], 1.0 * at)
        verdict = screen.verdict((surprise * sd)[judged], sd[judged])
        suspect &= np.isin(bursts, bursts[judged][verdict.wild])
    # Nothing comes before a run's first reading, so the filter cannot judge it.
    return suspect | (spiking & (np.diff(run, prepend=-1) != 0))
