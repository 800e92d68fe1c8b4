"""Each sensor's recent prediction errors: whether they were wild, and whether the noise has grown."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from scipy.special import chdtri

from bhmopt.control.estimation.hypotheses import GATE
from bhmopt.storage import reader, stored

# One reading in 370 gets this far by chance, and backing off for it costs only that step.
_SUSPICIOUS = 3.0
# The share of the suspicion that outlasts a step, while a jump is in question.
_LINGERING = 0.7
# Long enough to tell a noise half as large again, and short enough to notice it within one horizon or two.
_WINDOW = 20
_COVERAGE_WINDOW = 50
_FALSE_ALARM = 1e-4  # about once in a day's running at ten seconds a step
_THRESHOLDS = np.append(np.inf, chdtri(np.arange(1, _WINDOW + 1), _FALSE_ALARM))


@stored("Monitor", "suspect latest scores baseline widening excess hits scale suspicion")
@dataclass(frozen=True, eq=False)
class Monitor:
    #: How many readings in a row were wild, and the last error in standard deviations.
    suspect: np.ndarray
    latest: np.ndarray
    #: (window, sensors), NaN at first: errors over the `baseline` standard deviation, which has no widening.
    scores: np.ndarray
    baseline: np.ndarray
    widening: np.ndarray
    #: The covariance that each step adds to the states, so that their predictions are that much wider.
    excess: np.ndarray
    #: Whether the readings of each recent sample were inside their intervals.
    hits: np.ndarray
    #: Where no noise was stated: how many times the assumed noise the errors have lately been.
    scale: float = 1.0
    #: How much the readings hint at a change in the plant: from 0 for usual ones to 1 for a wild one.
    suspicion: float = 0.0

    @classmethod
    def empty(cls, sensors: int, states: int) -> Self:
        zeros, ones = np.zeros(sensors), np.ones(sensors)
        scores = np.full((_WINDOW, sensors), np.nan)
        return cls(zeros, zeros, scores, ones, ones, np.zeros((states, states)), np.zeros(0, dtype=bool))

    @property
    def coverage(self) -> float:
        return float(self.hits.mean()) if len(self.hits) else 1.0

    def counted(self, surprise: np.ndarray, multipliers: np.ndarray | float, lingers: bool) -> Self:
        """After errors in standard deviations, NaN where there was no reading."""
        unread = np.isnan(surprise)
        size = np.abs(surprise)
        alarm = (min(np.fmax.reduce(size), GATE) ** 2 - _SUSPICIOUS**2) / (GATE**2 - _SUSPICIOUS**2)
        return replace(
            self,
            suspect=np.where(unread, self.suspect, (self.suspect + 1) * (size > GATE)),
            latest=np.where(unread, self.latest, surprise),
            hits=np.concatenate([self.hits[1 - _COVERAGE_WINDOW :], [not (size > multipliers).any()]]),
            suspicion=float(max(alarm, _LINGERING * lingers * self.suspicion)),
        )

    def rescaled(self, surprise: np.ndarray) -> Self:
        square = self.scale**2 + (np.nanmean(surprise**2) - self.scale**2) / _WINDOW
        return replace(self, scale=max(1.0, float(np.sqrt(square))))

    def widened(self, surprise: np.ndarray, std: np.ndarray, regression: np.ndarray, calm: bool) -> Self:
        """If a sensor's last errors fail a χ² test, take the excess for process noise, as is safe.

        `regression` (states, sensors) is how the states move with each sensor's true value. Unless the
        plant is `calm`, `std` holds the doubt about a jump, and is no measure of the usual errors.
        """
        read = ~np.isnan(surprise)
        baseline = np.where(read & (self.widening == 1) & calm, std, self.baseline)
        newest = surprise.clip(-GATE, GATE) * std / baseline
        scores = np.where(read, np.concatenate([self.scores[1:], newest[None]]), self.scores)
        counted = ~np.isnan(scores)
        total, count = (scores**2).sum(axis=0, where=counted), counted.sum(axis=0)
        widening = np.where(total > _THRESHOLDS[count], np.sqrt(total / count), 1.0)
        excess = (regression * (widening**2 - 1) * baseline**2) @ regression.T
        return replace(self, scores=scores, baseline=baseline, widening=widening, excess=excess)


@reader("Monitor", last_version=2)
def _older_monitor(suspect: np.ndarray, trend: np.ndarray, **kept: Any) -> Monitor:
    """The count of wild readings had a sign."""
    return Monitor(np.abs(suspect), **kept)
