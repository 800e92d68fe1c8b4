"""Free runs of rows that a fit has not seen."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from bhmopt.filtering.timeline import Timeline
from bhmopt.identification.laplace import HORIZON, LEAST_SCALE, Laplace
from bhmopt.identification.likelihood import Iterate, LogPosterior, whitened_slopes
from bhmopt.identification.scales import follows
from bhmopt.identification.search import Mode, find_mode

#: Runs are dealt into this many folds, and a single run is cut into as many blocks.
FOLDS = 4
#: The share of a block that is read, to find its states, before its free run.
_WARM_UP = 0.1
#: The fit without a fold sets out from the whole fit, and gets this many iterations.
_ITERATIONS = 3


def long_runs(mode: Mode) -> Timeline:
    """The fit's timeline as free runs of whole folds, or as long as an unstable model can follow."""
    timeline = mode.posterior.timeline
    lengths, warm_up = np.diff(timeline.bounds), 0.0
    if timeline.runs == 1:
        lengths, warm_up = lengths / FOLDS, _WARM_UP
    while True:
        free = _in_blocks(timeline, lengths, warm_up)
        if lengths.max() <= 2 or follows(
            replace(mode.posterior, timeline=free).trial(mode.trial.vector).filtered
        ):
            return free
        lengths, warm_up = lengths / FOLDS, _WARM_UP


def short_runs(timeline: Timeline) -> Timeline:
    """As free runs of a controller's horizon, each after as long a stretch of readings."""
    return _in_blocks(timeline, np.minimum(np.diff(timeline.bounds) / FOLDS, 2 * HORIZON), 0.5)


def _in_blocks(timeline: Timeline, lengths: np.ndarray, warm_up: float) -> Timeline:
    """After the first share of each block, the readings are scored but correct no state."""
    run = _runs(timeline)
    length = np.maximum(lengths, 2)[run]
    within = (np.arange(len(timeline)) - timeline.bounds[run]) % length
    # The inputs may have moved unseen in a gap, and no model is to blame for that.
    read = (within < np.maximum(warm_up * length, 1)) | (timeline.rows.outage > 0)
    return timeline.with_rows(used=timeline.rows.used * np.where(read, 1.0, -1.0)[:, None])


def _runs(timeline: Timeline) -> np.ndarray:
    return np.repeat(np.arange(timeline.runs), np.diff(timeline.bounds))


@dataclass(frozen=True, eq=False)
class Refits:
    """A fit, and the same without each of its folds."""

    #: For each fold, its points and the fit without them.
    folds: list[tuple[np.ndarray, Laplace]]

    @classmethod
    def of(cls, mode: Mode, free: Timeline) -> Self:
        """The warm-ups of `free` stay in every fit, since they only say where a fold starts."""
        points = np.arange(len(free))
        labels = points * FOLDS // len(points) if free.runs == 1 else _runs(free) % FOLDS
        folds = []
        for label in np.unique(labels):
            hidden = (labels == label)[:, None] & (free.rows.used < 0)
            rest = replace(
                mode.posterior, timeline=free.with_rows(used=1.0 * (mode.posterior.used & ~hidden))
            )
            refit = find_mode(rest, mode.trial.vector, mode.scales, iterations=_ITERATIONS, gain=0.3)
            folds.append((labels == label, Laplace(refit)))
        return cls(folds)

    def _passes(self, free: LogPosterior, noise: np.ndarray) -> Iterator[tuple[Laplace, Iterate, np.ndarray]]:
        """For each fold: its fit, that fit's pass of `free`, and the readings to score."""
        for points, refit in self.folds:
            vector = refit.mode.trial.vector.copy()
            vector[free.noise] = noise
            yield refit, free.trial(vector), points[:, None] & (free.timeline.rows.used < 0)

    @np.errstate(all="ignore")
    def error_sizes(self, free: LogPosterior, noise: np.ndarray) -> np.ndarray:
        """Each sensor's root mean square error in `free`, a posterior on free runs with this `noise`."""
        errors = sum(
            np.where(scored, trial.filtered.errors, 0) for _, trial, scored in self._passes(free, noise)
        )
        counts = np.sum(free.timeline.rows.used < 0, axis=0)
        return np.sqrt(np.sum(np.nan_to_num(errors, nan=np.inf) ** 2, axis=0) / counts)

    @np.errstate(all="ignore")
    def misses(self, free: LogPosterior, noise: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each square error and its variance from the posterior, in units of the noise's variance."""
        squares, variances = [], []
        for refit, trial, scored in self._passes(free, noise):
            slopes = free.jacobian(trial, whitened_slopes(trial.filtered))[0][scored[free.used]]
            squares.append(trial.filtered.innovations.standardized[scored] ** 2)
            variances.append(np.sum(slopes @ refit.covariance(LEAST_SCALE) * slopes, axis=1))
        return np.concatenate(squares), np.concatenate(variances)
