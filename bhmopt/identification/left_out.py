"""Free runs of rows that a fit has not seen."""

import numpy as np

from bhmopt.filtering.timeline import Timeline
from bhmopt.identification.laplace import HORIZON, LEAST_SCALE, Laplace
from bhmopt.identification.likelihood import LogPosterior
from bhmopt.identification.scales import follows
from bhmopt.identification.search import Mode, find_mode

#: Runs are dealt into this many folds, and a single run is cut into as many blocks.
FOLDS = 4
#: The share of a block that is read, to find its states, before its free run.
_WARM_UP = 0.1
#: The fit without a fold sets out from the whole fit, and gets this many iterations. A long log pins
#: the fit down, so that a fold moves it little and one will do.
_ITERATIONS = 3


def long_runs(mode: Mode) -> Timeline:
    """The fit's timeline as free runs of whole folds, or as long as an unstable model can follow."""
    timeline = mode.posterior.timeline
    lengths, warm_up = np.diff(timeline.bounds), 0.0
    if timeline.runs == 1:
        lengths, warm_up = lengths / FOLDS, _WARM_UP
    while True:
        free = _in_blocks(timeline, lengths, warm_up)
        if lengths.max() <= 2 or follows(mode.posterior.on(free).trial(mode.trial.vector).filtered):
            return free
        lengths, warm_up = lengths / FOLDS, _WARM_UP


def short_runs(timeline: Timeline) -> Timeline:
    """As free runs of a controller's horizon, each after as long a stretch of readings."""
    return _in_blocks(timeline, np.minimum(np.diff(timeline.bounds) / FOLDS, 2 * HORIZON), 0.5)


def _in_blocks(timeline: Timeline, lengths: np.ndarray, warm_up: float) -> Timeline:
    """After the first share of each block, the readings are scored but correct no state."""
    run = timeline.run
    length = np.maximum(lengths, 2)[run]
    within = (np.arange(len(timeline)) - timeline.bounds[run]) % length
    # The inputs may have moved unseen in a gap, and no model is to blame for that.
    read = (within < np.maximum(warm_up * length, 1)) | (timeline.rows.outage > 0)
    return timeline.with_rows(used=timeline.rows.used * np.where(read, 1.0, -1.0)[:, None])


def refits(mode: Mode, free: Timeline) -> list[tuple[np.ndarray, Laplace]]:
    """Each fold's points, and the fit without them. The warm-ups of `free` stay, as a fold's start."""
    labels = np.arange(len(free)) * FOLDS // len(free) if free.runs == 1 else free.run % FOLDS
    iterations = _ITERATIONS if mode.posterior.early is mode.posterior else 1
    folds = []
    for points in labels == np.unique(labels)[:, None]:
        kept = mode.posterior.used & ~(points[:, None] & (free.rows.used < 0))
        rest = mode.posterior.on(free.with_rows(used=1.0 * kept))
        refit = find_mode(rest, mode.trial.vector, mode.scales, iterations=iterations, gain=0.3)
        folds.append((points, Laplace(refit)))
    return folds


class LeftOut:
    """The passes of some `folds` over `free`, a posterior on free runs, with the noise of `vector`."""

    def __init__(
        self, folds: list[tuple[np.ndarray, Laplace]], free: LogPosterior, vector: np.ndarray
    ) -> None:
        self.free = free
        self.passes = []
        for points, refit in folds:
            fitted = refit.mode.trial.vector.copy()
            fitted[free.noise] = vector[free.noise]
            self.passes.append((refit, free.trial(fitted), points[:, None] & (free.timeline.rows.used < 0)))

    @np.errstate(all="ignore")
    def error_sizes(self) -> np.ndarray:
        """Each sensor's root mean square error."""
        errors = sum(np.where(scored, trial.filtered.errors, 0) for _, trial, scored in self.passes)
        counts = np.sum(self.free.timeline.rows.used < 0, axis=0)
        return np.sqrt(np.sum(np.nan_to_num(errors, nan=np.inf) ** 2, axis=0) / counts)

    @np.errstate(all="ignore")
    def misses(self) -> tuple[np.ndarray, np.ndarray]:
        """Each square error and its variance from the posterior, in units of the noise's variance."""
        squares, variances = [], []
        for refit, trial, scored in self.passes:
            slopes = self.free.jacobian(trial)[0][scored[self.free.used]]
            squares.append(trial.filtered.innovations.standardized[scored] ** 2)
            variances.append(np.sum(slopes @ refit.covariance(LEAST_SCALE) * slopes, axis=1))
        return np.concatenate(squares), np.concatenate(variances)
