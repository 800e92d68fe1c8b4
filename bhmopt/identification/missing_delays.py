"""Whether the errors of a plain fit point to a dead time that was not declared."""

from collections.abc import Iterator
from itertools import pairwise

import numpy as np
from numpy.typing import ArrayLike

from bhmopt.dynamics.delays import held_means
from bhmopt.dynamics.system import System
from bhmopt.filtering.timeline import Timeline
from bhmopt.identification.search import Mode, find_mode

#: A missing dead time must explain this share of a sensor's squared errors, and gain this much log density.
_EXPLAINED, _EVIDENCE = 0.4, 10.0
#: This many dead times are screened, on this many points.
_TRIED, _POINTS = 20, 1000
#: Without a refit, the best of them is right only to within these factors.
_FACTORS = np.array([0.5, 0.7, 0.85, 1, 1.2, 1.4, 2])
#: Dead times that mix into a first-order lag of mean 1.
_LAG_MIXTURE = -np.log((np.arange(12) + 0.5) / 12)


def missing_dead_times(plain: Mode) -> Iterator[str]:
    """A finding for each input whose delay cures much of the `plain` fit's error, more than a lag does."""
    system, timeline = plain.posterior.equations.physics, plain.posterior.timeline
    if not system.inputs or not np.isfinite(plain.objective):
        return
    timeline = timeline.head(_POINTS)
    posterior = plain.posterior.on(timeline)
    trial = posterior.trial(plain.trial.vector)
    errors, sensors = posterior.errors(trial, trial), np.nonzero(posterior.used)[1]
    slopes = posterior.curvature(trial).jacobian[:, : posterior.noise[0]]
    steps_in_run = np.add.reduceat(timeline.rows.length, timeline.bounds[:-1]).max() / system.dt
    tried = np.unique(np.geomspace(1, max(steps_in_run / 4, 1), _TRIED).round())

    def explained(after: np.ndarray) -> float:
        before, left = (np.bincount(sensors, part**2) for part in (errors, after))
        return float(np.max((before - left) / np.maximum(before, 1e-300)))

    @np.errstate(all="ignore")
    def promise(delayed: Timeline) -> float:
        """What a refit would explain, to first order. The delayed effect is free to change its size."""
        change = posterior.errors(posterior.on(delayed).trial(trial.vector), trial) - errors
        columns = np.column_stack([slopes, change])
        columns = np.nan_to_num(columns / np.linalg.norm(columns, axis=0), posinf=0, neginf=0)
        step = np.linalg.lstsq(columns, -errors)[0]
        return explained(errors + columns @ step) if step[-1] > 0 else 0.0

    def refitted(start: Mode, delayed: Timeline) -> Mode:
        return find_mode(posterior.on(delayed), start.trial.vector, iterations=5, gain=0.3)

    for name in system.inputs:
        promises = [promise(_delayed(system, timeline, name, steps)) for steps in tried]
        if max(promises) < _EXPLAINED:
            continue
        lags = (_delayed(system, timeline, name, mean * _LAG_MIXTURE) for mean in tried[::2])
        if max(map(promise, lags)) > max(promises):
            continue
        likeliest = tried[np.argmax(promises)]
        rough = refitted(plain, _delayed(system, timeline, name, likeliest))
        if explained(posterior.errors(rough.trial, trial)) < _EXPLAINED / 2:
            continue
        fits = {
            steps: refitted(rough, _delayed(system, timeline, name, steps)) for steps in likeliest * _FACTORS
        }
        steps, best = min(fits.items(), key=lambda pair: pair[1].objective)
        if explained(posterior.errors(best.trial, trial)) < _EXPLAINED:
            continue
        lagged = (_delayed(system, timeline, name, mean * _LAG_MIXTURE) for mean in steps * _FACTORS)
        if min(refitted(best, each).objective for each in (timeline, *lagged)) > best.objective + _EVIDENCE:
            yield (
                "The errors point to a dead time that was not declared: the physics fits much better if "
                f"{name!r} acts about {steps:.3g} steps later. Until then, the other parameters stand in for "
                f"it. Give the system delays={{{name!r}: 'lag'}}, and give the parameter 'lag' a prior."
            )


def _delayed(system: System, timeline: Timeline, source: str, mixture: ArrayLike) -> Timeline:
    """`timeline` with the input `source` as the mean of itself at each dead time in `mixture`."""
    names, rows = system.names[len(system.states) :], timeline.rows
    columns = [
        names.index(name) for name, held in (system.arrivals | system.taps).items() if held[0] == source
    ]
    known, sensed = rows.known.copy(), rows.sensed.copy()
    for first, end in pairwise(timeline.bounds):
        lengths = rows.length[first:end]
        times = np.cumsum(lengths) - lengths
        starts = times - system.dt * np.reshape(mixture, (-1, 1))
        for column in columns:
            means = held_means(times, rows.known[first:end, column], starts, starts + lengths).mean(axis=0)
            known[first:end, column] = means
            sensed[first + 1 : end, column] = means[:-1]
    return timeline.with_rows(known=known, sensed=sensed)
