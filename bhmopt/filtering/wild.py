"""Wild readings: those far from what the readings on both sides of them say."""

from collections.abc import Iterator

import numpy as np
from scipy.ndimage import median_filter

from bhmopt.filtering.kalman import LONGEST_BURST
from bhmopt.filtering.passes import FilterPass
from bhmopt.filtering.timeline import Timeline

#: Standard deviations from the filter's prediction. Normal noise gets that far once in two million readings.
GATE = 5.0
#: Before there is a model, a spike is this many times a sensor's larger changes between readings.
_SPIKE = 6.0
#: A failure code is this many times the range of the other readings away from them.
_CODE_DISTANCE = 1.0
#: With fewer distinct readings or changes than this, nothing is known of what is usual.
_LEAST_VALUES = 8


def spikes(timeline: Timeline) -> np.ndarray:
    """Readings (points, sensors) that stand out from their neighbours, judged without a model."""
    found = _failure_codes(timeline)
    timeline = timeline.with_rows(used=timeline.rows.used * ~found)
    for sensor, series in enumerate(_series(timeline)):
        readings = timeline.rows.readings[:, sensor]
        changes = np.abs(np.concatenate([np.diff(readings[points]) for points in series]))
        if (changes > 0).sum() < _LEAST_VALUES:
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


def plainly_wild(timeline: Timeline) -> np.ndarray:
    """What the filter cannot judge: a failed sensor's code, and a spike in a run's first reading."""
    first, codes = np.zeros(timeline.rows.used.shape, dtype=bool), _failure_codes(timeline)
    for sensor, series in enumerate(_series(timeline.with_rows(used=timeline.rows.used * ~codes))):
        first[np.concatenate([points[:1] for points in series]), sensor] = True
    return codes | (first & spikes(timeline))


def _failure_codes(timeline: Timeline) -> np.ndarray:
    """A repeated value, such as −999, that lies further from all other readings than those lie apart."""
    found = np.zeros(timeline.rows.used.shape, dtype=bool)
    for sensor, used in enumerate(timeline.rows.used.T.astype(bool)):
        readings = timeline.rows.readings[:, sensor]
        values, counts = np.unique(readings[used], return_counts=True)
        if len(values) < _LEAST_VALUES:
            continue
        for end, nearest in ((0, 1), (-1, -2)):
            apart = abs(values[end] - values[nearest]) > _CODE_DISTANCE * (values[-2] - values[1])
            if apart and counts[end] > LONGEST_BURST:
                found[:, sensor] |= used & (readings == values[end])
    return found


def lone_surprises(gated: FilterPass) -> np.ndarray:
    """Readings out of the gate, unless so many follow each other, or they so recur, that they are real."""
    found = np.zeros(gated.timeline.rows.used.shape, dtype=bool)
    for sensor, series in enumerate(_series(gated.timeline)):
        bursts = []
        for points in series:
            outside = np.abs(gated.innovations.surprise[points, sensor]) > GATE
            ends = np.flatnonzero(np.diff(outside, prepend=False, append=False)).reshape(-1, 2)
            bursts += [points[first:end] for first, end in ends if end - first <= LONGEST_BURST]
        for burst, recurs in zip(bursts, _recurring(gated, sensor, bursts), strict=True):
            found[burst, sensor] = not recurs
    return found


@np.errstate(all="ignore")
def _recurring(gated: FilterPass, sensor: int, bursts: list[np.ndarray]) -> Iterator[bool]:
    """Whether each burst has a twin, in conditions that no unsurprising reading comes near.

    A sensor's faults do not follow the plant's inputs, and a model's errors do.
    """
    rows, surprise = gated.timeline.rows, gated.innovations.surprise[:, sensor]
    conditions = np.hstack([gated.carries[:, : gated.equations.filter.states], rows.sensed])
    conditions = conditions[:, np.ptp(conditions, axis=0) > 0]
    conditions = conditions / conditions.std(axis=0)
    usual = (rows.used[:, sensor] > 0) & (np.abs(surprise) <= GATE)
    firsts = np.array([burst[0] for burst in bursts], dtype=int)
    for first in firsts:
        distances = np.linalg.norm(conditions - conditions[first], axis=1)
        novelty = distances[usual].min(initial=np.inf)
        ratios = surprise[firsts] / surprise[first]
        twins = (distances[firsts] < novelty / 2) & (ratios > 0.5) & (ratios < 2)
        yield novelty > 1 and twins.sum() > 1


def _series(timeline: Timeline) -> list[list[np.ndarray]]:
    """For each sensor and run, the points that have a reading."""
    present = [np.flatnonzero(used) for used in timeline.rows.used.T]
    return [np.split(points, np.searchsorted(points, timeline.bounds[1:-1])) for points in present]
