"""Each sensor's recent prediction errors: which readings to hold back, and whether the noise has grown."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from scipy.special import chdtri

from bhmopt.storage import stored

#: In standard deviations. Normal noise never gets this far, and a learned model's errors seldom do.
GATE = 6.0
# One reading in 370 gets this far by chance, and backing off for it costs only that step.
_SUSPICIOUS = 3.0
# The share of a sensor's trend that a reading retains: one with no error just clears a wild one's suspicion.
_RETAINED = np.sqrt(0.5)
# Wild readings that do not confirm each other are still believed after this many: the filter may be lost.
_MOST_HELD = 3
# Long enough to tell a noise half as large again, and short enough to notice it within one horizon or two.
_WINDOW, _COVERAGE_WINDOW = 20, 50
_FALSE_ALARM = 1e-4  # about once in a day's running at ten seconds a step
_THRESHOLDS = np.append(np.inf, chdtri(np.arange(1, _WINDOW + 1), _FALSE_ALARM))


@stored("Monitor", "suspect latest trend scores baseline widening excess hits scale suspicion")
@dataclass(frozen=True, eq=False)
class Monitor:
    #: How many readings in a row were wild, with the sign of the last.
    suspect: np.ndarray
    #: Each sensor's last error, in standard deviations, and a fading sum of them that has unit variance.
    latest: np.ndarray
    trend: np.ndarray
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
    #: How much this sample hints at a change in the plant: from 0 for usual readings to 1 for a wild one.
    suspicion: float = 0.0

    @classmethod
    def empty(cls, sensors: int, states: int) -> Self:
        ones, scores = np.ones(sensors), np.full((_WINDOW, sensors), np.nan)
        return cls(
            0 * ones,
            0 * ones,
            0 * ones,
            scores,
            ones,
            ones,
            np.zeros((states, states)),
            np.zeros(0, dtype=bool),
        )

    @property
    def coverage(self) -> float:
        return float(self.hits.mean()) if len(self.hits) else 1.0

    def screen(self, surprise: np.ndarray) -> tuple[Self, np.ndarray, np.ndarray]:
        """From errors in standard deviations (NaN for none): which to hold back, and which confirm one."""
        wild, sign, count = np.abs(surprise) > GATE, np.sign(surprise), np.abs(self.suspect)
        # A change of about six standard deviations may give one wild reading and one that is nearly so.
        smaller, larger = np.sort([sign * surprise, sign * self.latest], axis=0)
        alike = (smaller > np.maximum(_SUSPICIOUS, larger / 2)) & (larger > GATE)
        confirmed = alike | (wild & ((sign * self.suspect > 0) | (count >= _MOST_HELD)))
        # Once a change is believed, so is every reading until the filter has caught up.
        after = np.where(wild, sign * np.where(confirmed, _MOST_HELD, count + 1), 0.0)
        # A change stays in question for as long as the readings lean its way.
        trend = _RETAINED * self.trend + np.sqrt(1 - _RETAINED**2) * surprise.clip(-GATE, GATE)
        worst = np.abs([surprise, trend]).max(initial=_SUSPICIOUS, where=~np.isnan(surprise))
        suspicion = float(min(worst, GATE) ** 2 - _SUSPICIOUS**2) / (GATE**2 - _SUSPICIOUS**2)
        suspect, latest, trend = np.where(
            np.isnan(surprise), [self.suspect, self.latest, self.trend], [after, surprise, trend]
        )
        screened = replace(self, suspect=suspect, latest=latest, trend=trend, suspicion=suspicion)
        return screened, wild & ~confirmed, confirmed

    def counted(self, surprise: np.ndarray, multipliers: np.ndarray | float) -> Self:
        if np.isnan(surprise).all():
            return self
        hit = not (np.abs(surprise) > multipliers).any()
        return replace(self, hits=np.append(self.hits[1 - _COVERAGE_WINDOW :], hit))

    def rescaled(self, surprise: np.ndarray) -> Self:
        if np.isnan(surprise).all():
            return self
        square = self.scale**2 + (np.nanmean(surprise.clip(-1e100, 1e100) ** 2) - self.scale**2) / _WINDOW
        return replace(self, scale=max(1.0, float(np.sqrt(square))))

    def widened(self, surprise: np.ndarray, std: np.ndarray, regression: np.ndarray) -> Self:
        """If a sensor's last errors fail a χ² test, take the excess for process noise, as is safe.

        `regression` (states, sensors) is how the states move with each sensor's true value.
        """
        read = ~np.isnan(surprise)
        baseline = np.where(read & (self.widening == 1), std, self.baseline)
        scores = self.scores.copy()
        scores[:, read] = np.vstack([scores[1:], surprise.clip(-GATE, GATE) * std / baseline])[:, read]
        total, count = np.nansum(scores**2, axis=0), (~np.isnan(scores)).sum(axis=0)
        widening = np.where(total > _THRESHOLDS[count], np.sqrt(total / count.clip(1)), 1.0)
        excess = (regression * (widening**2 - 1) * baseline**2) @ regression.T
        return replace(self, scores=scores, baseline=baseline, widening=widening, excess=excess)
