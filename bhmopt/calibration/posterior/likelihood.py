"""One output's data, with its replicates merged."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from bhmopt.numerics.matrices import ROUNDING

#: A fit closer than this share of an output's spread counts as perfect. Below, covariances are singular.
RESOLUTION = 1e-6


@dataclass(frozen=True)
class Observations:
    """One output's data, on the log scale if it has a log link. Replicates are merged without loss."""

    #: Positions in the table of distinct inputs, and the inputs there.
    rows: np.ndarray
    x: np.ndarray
    #: The mean of each row's replicates, their number, and how many of the typical precision they are worth.
    y: np.ndarray
    readings: np.ndarray
    counts: np.ndarray
    #: Each row's sum of squared deviations of the replicates from their mean, weighted by their precision.
    scatters: np.ndarray
    logarithmic: bool

    @classmethod
    def of(
        cls, settings: np.ndarray, setting_of_row: np.ndarray, y: np.ndarray, weights: np.ndarray, log: bool
    ) -> "Observations":
        seen = ~np.isnan(y)
        values, weights = y[seen], weights[seen]
        rows, first, group, readings = np.unique(setting_of_row[seen], True, True, True)
        # Rows that were merely copied would otherwise prove that there is no noise.
        if (values == values[first][group]).all():
            ones = np.ones(len(rows))
            return cls(rows, settings[rows], values[first], ones, weights[first], 0 * ones, log)
        counts = np.bincount(group, weights)
        means = np.bincount(group, weights * values) / counts
        scatters = np.bincount(group, weights * (values - means[group]) ** 2)
        return cls(rows, settings[rows], means, readings.astype(float), counts, scatters, log)

    @cached_property
    def total(self) -> float:
        return float(self.readings.sum())

    @cached_property
    def spread(self) -> float:
        """A scale for this output that does not depend on any fit. A constant has none but its size."""
        squares = (self.y - self.y.mean()) ** 2 @ self.readings + self.scatters @ (
            self.readings / self.counts
        )
        deviation = np.sqrt(squares / max(self.total - 1, 1))
        return float(deviation) if deviation > ROUNDING * self._size else self._size

    @property
    def magnitude(self) -> float:
        """What an error of 100% comes to."""
        return 1.0 if self.logarithmic else float(np.hypot(self.y.mean(), self.spread))

    @property
    def decades(self) -> float:
        """How many the readings span if all are positive, up to what can be resolved. Else 0."""
        if self.logarithmic or self.y.min() <= 0:
            return 0.0
        return -float(np.log10(max(self.y.min() / self.y.max(), RESOLUTION)))

    @property
    def least_noise(self) -> float:
        return max(RESOLUTION * self.spread, ROUNDING * self._size)

    @property
    def _size(self) -> float:
        return 1.0 if self.logarithmic else float(np.abs(self.y).max()) or 1.0

    def sum_of_squares(self, residuals: np.ndarray) -> np.ndarray:
        return residuals**2 @ self.counts + self.scatters.sum()

    def noise_variance(self, residuals: np.ndarray) -> np.ndarray:
        """That of independent noise which makes the `residuals` (draws, rows) likeliest."""
        return self.sum_of_squares(residuals) / self.total + self.least_noise**2
