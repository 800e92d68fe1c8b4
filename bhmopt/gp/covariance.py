"""The prior covariance of one output's residuals, for several sets of hyperparameters at once.

With u the scaled inputs, e the scaled glass box, and `same` 1 for two rows of one run:

    cov = (f₁f₁′ + f₂f₂′) · correlation(u, u′) + mean_sd²                                 discrepancy
          + (offset² + gain² · e e′) · (1 − run_share + run_share · correlation) · same   each run's own
          + (offset² + gain² · e e′ + slope² · u · u′) · walk(t, t′)                    change in time
          + noise_sd² · Σ drift_share · exp(−distance / drift length) · same              drift
          + noise_sd² · (1 − Σ drift_share) · growth_factor², for a row with itself       white noise

    f₁ = a₁ · tilt(β₁ · u),    f₂ = a₂ · tilt(β₂ · u) · e
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy.spatial.distance import cdist

from bhmopt.expressions import NUMBERS, Algebra
from bhmopt.gp.kernels import correlation_and_decay, diagonal, squared_distances
from bhmopt.storage import reader, stored

#: A tilt changes the discrepancy's size by at most exp(4), however far away the input lies.
TILT_LIMIT = 4.0
#: Added to a correlation of 1, so that the covariance of noise-free data has a Cholesky factor.
JITTER = 1e-10
#: As shares of the data's range. A mixture of the two mimics any drift that a sweep can reveal.
DRIFT_LENGTHS = np.array([0.04, 0.2])
# The variance of a steady trend, over that of the walk, after the data's span of time. It is large, so that
# a decay is carried forward. A walk alone would lag behind it, and always on the same side.
_TREND = 25.0
# Rounds off the noise's dependence on |level| at this share of the output's range, for solvers.
ROUNDED = 0.01


@stored(
    "Hyperparameters",
    "lengths tilts amplitudes mean_sd run_share run_sds noise_sd growth drift_shares walk_sds",
)
@dataclass(frozen=True, eq=False)
class Hyperparameters:
    """Every array starts with the axes (sets, outputs), or with (sets,) once an output is picked."""

    #: (..., inputs), in scaled inputs.
    lengths: np.ndarray
    #: β, (..., 2, inputs), and a, (..., 2).
    tilts: np.ndarray
    amplitudes: np.ndarray
    #: Of a constant mean, where no glass box supplies one.
    mean_sd: np.ndarray
    #: The share of a run's offset and gain that varies over the inputs, and their sizes, (..., 2).
    run_share: np.ndarray
    run_sds: np.ndarray
    noise_sd: np.ndarray
    growth: np.ndarray
    #: (..., 2), for each of `DRIFT_LENGTHS`.
    drift_shares: np.ndarray
    #: (..., 3): how far the offset, the gain and each slope walk in the data's span of time.
    walk_sds: np.ndarray

    def __getitem__(self, index: Any) -> "Hyperparameters":
        return Hyperparameters(**{name: part[index] for name, part in vars(self).items()})

    def __len__(self) -> int:
        return len(self.noise_sd)

    def factors(self, u: np.ndarray, shape: np.ndarray, xp: Algebra = NUMBERS) -> np.ndarray:
        """f₁ and f₂ of one output, as (sets, 2, points)."""
        factors = self.amplitudes[..., None] * tilt(xp.matmul(self.tilts, u.T[None]), xp)
        factors[:, 1] *= shape
        return factors

    def run_factors(self, shape: np.ndarray) -> np.ndarray:
        """The offset, and the gain times e, of one output, as (sets, 2, points)."""
        return self.run_sds[..., None] * np.array([np.ones(len(shape)), shape])

    def walk_factors(self, u: np.ndarray, shape: np.ndarray) -> np.ndarray:
        """What walks in one output, times its size, as (sets, points, 2 + inputs)."""
        sds = self.walk_sds.repeat([1, 1, u.shape[1]], axis=1)
        return sds[:, None] * np.column_stack([np.ones(len(u)), shape, u])


@reader("Hyperparameters", last_version=2)
def _without_walk(**kept: Any) -> Hyperparameters:
    return Hyperparameters(**kept, walk_sds=np.zeros((*kept["noise_sd"].shape, 3)))


@stored("OutputRows", "u runs shape level counts shape_scale origin spread known jitter margin times rounded")
@dataclass(frozen=True, eq=False)
class OutputRows:
    """Where one output was measured: the distinct settings of inputs, run and time."""

    u: np.ndarray
    runs: np.ndarray
    #: e: the glass box at its best fit over `shape_scale`, or 1 if that is None.
    shape: np.ndarray
    #: A smoothed value of the output, which sets the size of its noise.
    level: np.ndarray
    #: How many readings of the typical precision each row is worth.
    counts: np.ndarray
    shape_scale: float | None
    #: Noise grows with the distance from `origin`, in units of `spread`.
    origin: float
    spread: float
    #: The covariance of the glass box's own error between the rows, if it is an emulator.
    known: np.ndarray | None = None
    #: Added to each row's correlation with itself.
    jitter: float = JITTER
    #: The share added to a prior variance, so that rounding cannot take what the data leave below zero.
    margin: float = 2 * JITTER
    #: From −1 at the earliest row of the data to 0 at the latest, if the plant may drift.
    times: np.ndarray | None = None
    #: The least height. It is below `ROUNDED` if the readings are.
    rounded: float = ROUNDED

    def taken(self, rows: np.ndarray) -> "OutputRows":
        parts = {name: getattr(self, name)[rows] for name in ("u", "runs", "shape", "level", "counts")}
        known = None if self.known is None else self.known[np.ix_(rows, rows)]
        return replace(self, **parts, known=known, times=None if self.times is None else self.times[rows])

    @property
    def places(self) -> np.ndarray:
        """The scaled inputs, and then the time if there is one."""
        return self.u if self.times is None else np.column_stack([self.u, self.times])

    def nearest_shape(self, u: np.ndarray) -> np.ndarray:
        """A stand-in for e at the scaled inputs `u` that needs no glass box."""
        return self.shape[cdist(u, self.u).argmin(axis=1)]

    def height(self, level: Any, xp: Algebra = NUMBERS) -> Any:
        return xp.sqrt(((level - self.origin) / self.spread) ** 2 + self.rounded**2)

    def growth_factor(self, growth: np.ndarray, level: Any, xp: Algebra = NUMBERS) -> Any:
        """The noise's size at `level`, for each of `growth`, relative to its root mean square on the data."""
        own = self.height(self.level)
        scale = np.sqrt(1 + growth * (2 * own.mean() + growth * np.mean(own**2)))[:, None]
        return 1 / scale + growth[:, None] / scale * self.height(level, xp)

    def drift_correlations(self, rows: Any = slice(None)) -> np.ndarray:
        """(2, rows, rows). Drift goes with time, and along a sweep so does the distance in the inputs."""
        along = self.u[rows] / (np.ptp(self.u, axis=0) + 1e-300)
        same = self.runs[rows, None] == self.runs[rows]
        return same * np.exp(-cdist(along, along) / DRIFT_LENGTHS[:, None, None])

    def white_variance(self, h: Hyperparameters) -> np.ndarray:
        """Of each row's mean, as (sets, rows)."""
        typical = h.noise_sd**2 * (1 - h.drift_shares.sum(axis=1))
        return typical[:, None] * self.growth_factor(h.growth, self.level) ** 2 / self.counts

    @property
    def run_count(self) -> int:
        return len(np.unique(self.runs))

    def response(self, kernel: str, h: Hyperparameters, same: Any, rows: Any = slice(None)) -> np.ndarray:
        """The covariance's first two lines without the mean, as (sets, rows, rows)."""
        correlations = correlation_and_decay(kernel, squared_distances(self.u[rows], h.lengths))[0]
        diagonal(correlations)[...] += self.jitter
        factors = h.factors(self.u[rows], self.shape[rows])
        covariance = factors.mT @ factors
        covariance *= correlations
        if h.run_sds.any():
            own, share = h.run_factors(self.shape[rows]), h.run_share[:, None, None]
            covariance += own.mT @ own * (1 - share + share * correlations) * same
        return covariance

    def covariance(self, kernel: str, h: Hyperparameters, drift: np.ndarray | None) -> np.ndarray:
        """The whole of it, as (sets, rows, rows), given the `drift_correlations` if there is drift."""
        covariance = self.response(kernel, h, self.runs[:, None] == self.runs)
        if self.times is not None:
            factors = h.walk_factors(self.u, self.shape)
            covariance += factors @ factors.mT * walk(self.times[:, None], self.times)
        if drift is not None:
            covariance += np.tensordot(h.noise_sd[:, None] ** 2 * h.drift_shares, drift, 1)
        diagonal(covariance)[...] += self.white_variance(h)
        covariance += h.mean_sd[:, None, None] ** 2
        return covariance if self.known is None else covariance + self.known


def walk(first: Any, second: Any) -> Any:
    """The covariance of a random walk with a trend, between two times.

    It is zero at time 0, the latest row's. So the parameters and the discrepancy describe the plant as it
    is now, and the older a row is, the less it says about them.
    """
    return (abs(first) + abs(second) - abs(first - second)) / 2 + _TREND * first * second


def tilt(slope: Any, xp: Algebra = NUMBERS) -> Any:
    """exp(slope) near zero, and bounded far away."""
    return xp.exp(TILT_LIMIT * xp.tanh(slope / TILT_LIMIT))
