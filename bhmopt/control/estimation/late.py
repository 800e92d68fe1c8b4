"""Late readings: the estimator goes back to the step at which each was sampled, and comes forward again."""

import math
from dataclasses import replace

import numpy as np

from bhmopt.control.estimation.belief import Belief, OpenStep
from bhmopt.control.estimation.kalman import Estimator
from bhmopt.dynamics.replay import stepped


def observed(
    estimator: Estimator, belief: Belief, record: np.ndarray, readings: np.ndarray, values: np.ndarray
) -> Belief:
    """`estimator.update`, for `readings` as they arrive."""
    delays = estimator.system.reading_delays
    if not delays.any():
        return estimator.update(belief, record, readings, values)
    prompt = np.where(delays > 0, np.nan, readings)
    steps = [*belief.recent, OpenStep(replace(belief, recent=()), record, prompt, values)]
    now = len(steps) - 1
    belief = estimator.update(steps[now].before, record, prompt, values)
    means = [*(step.before.mean for step in steps[1:]), belief.mean]

    placed = np.full(len(readings), now)
    late = np.flatnonzero((delays > 0) & np.isfinite(readings))
    for sensor in late:
        # Before the run, the plant is taken to have been at rest.
        position = max(now - delays[sensor], 0)
        placed[sensor] = nearest = math.floor(position + 0.5)
        known = steps[nearest].readings.copy()
        known[sensor] = readings[sensor] + _lead(estimator, steps, means, position, nearest)[sensor]
        steps[nearest] = replace(steps[nearest], readings=known)
    if len(late):
        names, rejected = estimator.system.measurements, []
        belief = steps[placed.min()].before
        for index in range(placed.min(), len(steps)):
            steps[index] = step = replace(steps[index], before=belief)
            belief = estimator.update(belief, step.record, step.readings, step.values)
            rejected += [name for name in belief.rejected if placed[names.index(name)] == index]
        belief = replace(belief, rejected=tuple(rejected))
    return replace(belief, recent=tuple(steps[-math.ceil(delays.max()) :]))


def _lead(
    estimator: Estimator, steps: list[OpenStep], means: list[np.ndarray], position: float, nearest: int
) -> np.ndarray:
    """The expected change of the measurements from a `position` between steps to the `nearest`."""
    system, size, share = estimator.system, len(estimator.matrix), position % 1
    if not share:
        return np.zeros(len(system.measurements))
    start, end = means[int(position) : int(position) + 2]
    step = steps[int(position) + 1]
    commanded = np.vstack([step.record[:-1], estimator.values_at(start, step.record[-1])])
    last = np.array([len(commanded) - 1])
    partly, wholly = (stepped(system, commanded, last, part)[0, :size] for part in (share, 1.0))
    between = start + share * (end - start)
    between[:size] = partly + share * (end[:size] - wholly)
    then = estimator.readout(between, step.values)[0]
    return np.nan_to_num(estimator.readout(means[nearest], steps[nearest].values)[0] - then)
