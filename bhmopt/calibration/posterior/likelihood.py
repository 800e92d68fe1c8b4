"""One output's data, and their likelihood under independent noise, for many draws at once."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from bhmopt.numerics.ascent import Derivatives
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
    def least_noise(self) -> float:
        return max(RESOLUTION * self.spread, ROUNDING * self._size)

    @property
    def _size(self) -> float:
        return 1.0 if self.logarithmic else float(np.abs(self.y).max()) or 1.0

    def sum_of_squares(self, residuals: np.ndarray) -> np.ndarray:
        return residuals**2 @ self.counts + self.scatters.sum()


@dataclass(frozen=True, eq=False)
class WhiteNoise:
    """Residuals are independent and normal, with the standard deviation `scale` · exp(z).

    If it is not `learned`, there is no z. If it is, the precision is Gamma(0.25, rate 0.002 scale²), as in
    the sequential scheme: the paper's rate is 2.5 m², which this equals on its data to 7%, in any units.
    """

    data: Observations
    scale: float
    learned: bool = False

    def sd(self, z: np.ndarray) -> np.ndarray:
        return self.scale * np.exp(np.clip(z.sum(axis=1), -45, 45))

    def fixed_at(self, z: np.ndarray) -> "WhiteNoise":
        """The same likelihood with the noise of the single point `z`."""
        return replace(self, scale=self.sd(z[None])[0], learned=False)

    def log_density(self, residuals: np.ndarray, z: np.ndarray) -> np.ndarray:
        """The log likelihood of `residuals` y − η (draws, rows) and the log prior of z, up to a constant."""
        sd, prior = self.sd(z), np.sum(-0.5 * z - 0.002 * np.exp(-2 * z), axis=1)
        return prior - 0.5 * self.data.sum_of_squares(residuals) / sd**2 - self.data.total * np.log(sd)

    def derivatives(self, residuals: np.ndarray, jacobian: np.ndarray, z: np.ndarray) -> Derivatives:
        """In the parameters, by Gauss and Newton given η's `jacobian`, and then in z."""
        variance, count = self._variance(residuals, z), jacobian.shape[2]
        weighted = jacobian.mT * (self.data.counts / variance[:, None])[:, None]
        misfit = (self.data.sum_of_squares(residuals) / variance)[:, None] + 0.004 * np.exp(-2 * z)
        gradient = np.hstack([(weighted @ residuals[..., None])[..., 0], misfit - self.data.total - 0.5])
        curvature = np.zeros((*gradient.shape, gradient.shape[1]))
        curvature[:, :count, :count], curvature[:, count:, count:] = (
            weighted @ jacobian,
            2 * misfit[..., None] + 0.5,
        )
        return Derivatives(self.log_density(residuals, z), gradient, curvature)

    def _variance(self, residuals: np.ndarray, z: np.ndarray) -> np.ndarray:
        return self.sd(z) ** 2


class ProfiledNoise(WhiteNoise):
    """Least squares with the noise at its best value, but no lower than `scale`: −(n/2) log SSE."""

    def log_density(self, residuals: np.ndarray, z: np.ndarray) -> np.ndarray:
        return -0.5 * self.data.total * np.log(self._variance(residuals, z))

    def _variance(self, residuals: np.ndarray, z: np.ndarray) -> np.ndarray:
        return self.data.sum_of_squares(residuals) / self.data.total + self.scale**2
