"""A log cut down to a few steps, over which thousands of runs of a model are cheap."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from bhmopt.filtering.timeline import Timeline

#: About how many steps a sketch has, and how many points of a run it keeps if it has to leave runs out.
_STEPS, _RUN_POINTS = 200, 50
#: Readings are skipped while those that remain differ from each other by under this share of their variance.
_SMOOTH = 0.1


class Steps(NamedTuple):
    """Arrays with a row for each step. The sensors are read first, and the model then advances."""

    #: 1 where a run begins, and that run's states.
    begins: Any
    start: Any
    #: As in `FilterRows`.
    length: Any
    known: Any
    sensed: Any
    readings: Any
    used: Any
    side: Any


def sketch(timeline: Timeline, starts: np.ndarray, continuous: bool) -> Steps:
    """Steps through the early part of some runs, which begin at `starts` (runs, states)."""
    rows = timeline.rows
    points = _past_idle(timeline, _telling_points(timeline)) if continuous else np.arange(len(timeline))
    run = timeline.run[points]
    following = np.minimum(np.append(points[1:], len(timeline)), timeline.bounds[run + 1] - 1)
    # A discrete model cannot skip steps, so those without a reading do not count.
    counted = np.cumsum(continuous | rows.used[points].any(axis=1))
    kept = counted - counted[np.searchsorted(run, run)] < max(_STEPS // timeline.runs, _RUN_POINTS)
    kept &= run % max(round(min(kept.sum(), counted[-1]) / _STEPS), 1) == 0
    points, following, run = points[kept], following[kept], run[kept]

    # Over the points that are skipped, the inputs act with their mean.
    acted = np.column_stack([rows.length, rows.length[:, None] * (rows.known - rows.known[0])])
    totals = np.cumsum(acted, axis=0) - acted
    spans = totals[following] - totals[points]
    length = np.maximum(spans[:, 0], 0)
    mean = rows.known[0] + spans[:, 1:] / np.where(length > 0, length, 1)[:, None]
    known = np.where((following > points + 1)[:, None], mean, rows.known[points])

    # Steps that are left over make the integration finer, down to half of the timeline's own.
    parts = np.clip(2 * (following - points), 1, max(_STEPS // len(points), 1) if continuous else 1)
    begins = points == timeline.bounds[run]
    whole = (begins, starts[run], length / parts, known, *timeline.at(points)[3:])
    steps = Steps(*(np.repeat(part, parts, axis=0) for part in whole))
    first = np.isin(np.arange(parts.sum()), parts.cumsum() - parts)
    return steps._replace(begins=steps.begins * first, used=steps.used * first[:, None])


def _telling_points(timeline: Timeline) -> np.ndarray:
    """Where runs begin, sensors are read and inputs move, thinned as far as the readings stay smooth."""
    rows = timeline.rows
    read = [np.flatnonzero(used) for used in rows.used.T]
    strides = [_stride(rows.readings[points, sensor]) for sensor, points in enumerate(read)]
    moves = 1 + np.flatnonzero(np.diff(rows.known, axis=0).any(axis=1))
    if len(moves) > _STEPS:
        moves = moves[:: strides[np.argmax(rows.used.sum(axis=0))]]
    thinned = (points[::stride] for points, stride in zip(read, strides, strict=True))
    return np.unique(np.concatenate([timeline.bounds[:-1], moves, *thinned]))


def _past_idle(timeline: Timeline, points: np.ndarray) -> np.ndarray:
    """`points`, with only a few before a reading first moves far, lest an idle plant fill the sketch."""
    rows = timeline.at(points)
    readings = pd.DataFrame(np.where(rows.used, rows.readings, np.nan))
    run = timeline.run[points]
    moved = ((readings - readings.groupby(run).transform("first")).abs() > readings.std()).any(axis=1)
    idle = ~moved.groupby(run).cummax() & moved.groupby(run).transform("any")
    stride = 1 + idle.groupby(run).transform("sum") // (_STEPS // 2)
    return points[~idle | (idle.groupby(run).cumcount() % stride == 0)]


def _stride(readings: np.ndarray) -> int:
    stride = 1
    while len(readings) > _STEPS * stride:
        # What neighbours differ by is noise, which skipping does not add to.
        change = np.var(readings[2 * stride :] - readings[: -2 * stride]) - np.var(np.diff(readings))
        if change > _SMOOTH * readings.var():
            break
        stride *= 2
    return stride
