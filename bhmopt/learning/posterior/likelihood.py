"""The likelihood of one output's residuals, with its hyperparameters' priors, for many draws at once."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from bhmopt.predictors.kernels import correlation, decay, diagonal, squared_distances
from bhmopt.predictors.process import JITTER, Process, batches, invert_lower

_LEAST_CEILING = 1.0


class Derivatives(NamedTuple):
    """A log density at several points, its gradients, and positive definite stand-ins for −Hessian."""

    value: np.ndarray
    gradient: np.ndarray
    curvature: np.ndarray


@dataclass(frozen=True)
class Observations:
    """One output's data, on the log scale if it has a log link. Replicates are merged without loss."""

    #: Positions in the table of distinct inputs, and the inputs there.
    rows: np.ndarray
    x: np.ndarray
    #: The mean and the number of each row's replicates.
    y: np.ndarray
    counts: np.ndarray
    #: The sum of squared deviations of replicates from their means.
    scatter: float
    logarithmic: bool

    @classmethod
    def of(cls, settings: np.ndarray, setting_of_row: np.ndarray, y: np.ndarray, log: bool) -> "Observations":
        seen = ~np.isnan(y)
        values = np.log(y[seen]) if log else y[seen]
        rows, first, group, counts = np.unique(setting_of_row[seen], True, True, True)
        means = np.bincount(group, values) / counts
        # Rows that were merely copied would otherwise prove that there is no noise.
        if (values == values[first][group]).all():
            counts = np.ones_like(counts)
        scatter = float(np.sum((values - means[group]) ** 2))
        return cls(rows, settings[rows], means, counts.astype(float), scatter, log)

    @property
    def spread(self) -> float:
        """A scale for this output that does not depend on any fit."""
        size = 1.0 if self.logarithmic else float(np.abs(self.y).max()) or 1.0
        deviation = np.sqrt(self.sum_of_squares(self.y - self.y.mean()) / max(self.counts.sum() - 1, 1))
        return float(deviation) if deviation > 1e-9 * size else size

    def sum_of_squares(self, residuals: np.ndarray) -> np.ndarray:
        return residuals**2 @ self.counts + self.scatter


@dataclass(frozen=True, eq=False)
class Likelihood(ABC):
    """The hyperparameters' logs are centre + width · z, with z standard normal. Zero width fixes one."""

    data: Observations
    centre: np.ndarray
    width: np.ndarray

    @cached_property
    def free(self) -> np.ndarray:
        return np.flatnonzero(self.width)

    def hyperparameters(self, z: np.ndarray) -> np.ndarray:
        logs = np.tile(self.centre, (len(z), 1))
        logs[:, self.free] += np.clip(self.width[self.free] * z, -30, 30)
        return np.exp(logs)

    def fixed_at(self, z: np.ndarray) -> "Likelihood":
        """The same likelihood with the hyperparameters of the single point `z`."""
        return replace(self, centre=np.log(self.hyperparameters(z[None])[0]), width=0 * self.width)

    def log_prior(self, z: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The log prior density of z, and its gradient."""
        value, gradient = -0.5 * np.sum(z**2, axis=1), -z
        if not self.data.logarithmic:
            return value, gradient
        # E exp(sd²/2) is infinite for a log-normal sd, and a few draws would rule a positive output's mean.
        # The factor exp(−(sd / ceiling)⁴) on both standard deviations keeps every moment finite.
        ceiling = max(_LEAST_CEILING, 1.5 * np.exp(self.centre[-2:].max()))
        is_sd = self.free >= len(self.centre) - 2
        penalty = is_sd * (self.hyperparameters(z)[:, self.free] / ceiling) ** 4
        return value - penalty.sum(axis=1), gradient - 4 * self.width[self.free] * penalty

    @abstractmethod
    def log_likelihood(self, residuals: np.ndarray, z: np.ndarray) -> np.ndarray:
        """For `residuals` y − η of shape (draws, rows), up to a constant."""

    @abstractmethod
    def derivatives(self, residuals: np.ndarray, jacobian: np.ndarray, z: np.ndarray) -> Derivatives:
        """Derivatives in the parameters, given η's `jacobian`, then in the log of every hyperparameter."""

    @abstractmethod
    def error(self, residuals: np.ndarray, z: np.ndarray) -> Process | np.ndarray:
        """What a hybrid model adds to its glass box, for each draw."""

    def _replicate_term(self, noise: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """What replicates' scatter adds to the log likelihood, and its derivative in the noise variance."""
        extra, scatter = self.data.counts.sum() - len(self.data.y), self.data.scatter
        return -0.5 * (scatter / noise + extra * np.log(noise)), 0.5 * (scatter / noise - extra) / noise


class WhiteNoise(Likelihood):
    """Residuals are independent and normal. The one hyperparameter is their standard deviation."""

    def log_likelihood(self, residuals: np.ndarray, z: np.ndarray) -> np.ndarray:
        sd = self.hyperparameters(z)[:, 0]
        return -0.5 * self.data.sum_of_squares(residuals) / sd**2 - self.data.counts.sum() * np.log(sd)

    def derivatives(self, residuals: np.ndarray, jacobian: np.ndarray, z: np.ndarray) -> Derivatives:
        variance = self.hyperparameters(z)[:, 0] ** 2
        root = np.sqrt(self.data.counts / variance[:, None])
        misfit = (self.data.sum_of_squares(residuals) / variance)[:, None]
        return _assemble(
            self.log_likelihood(residuals, z),
            root * residuals,
            root[..., None] * jacobian,
            misfit - self.data.counts.sum(),
            2 * misfit[..., None],
        )

    def error(self, residuals: np.ndarray, z: np.ndarray) -> np.ndarray:
        return self.hyperparameters(z if len(self.free) else z[:1])[:, 0] ** 2


class ProfiledNoise(WhiteNoise):
    """Least squares with the noise at its best value, but no lower than its centre: −(n/2) log SSE."""

    def log_likelihood(self, residuals: np.ndarray, z: np.ndarray) -> np.ndarray:
        return -0.5 * self.data.counts.sum() * np.log(self._variance(residuals))

    def derivatives(self, residuals: np.ndarray, jacobian: np.ndarray, z: np.ndarray) -> Derivatives:
        root, none = np.sqrt(self.data.counts / self._variance(residuals)[:, None]), np.zeros((len(z), 1))
        value = self.log_likelihood(residuals, z)
        return _assemble(value, root * residuals, root[..., None] * jacobian, none, none[..., None])

    def _variance(self, residuals: np.ndarray) -> np.ndarray:
        return self.data.sum_of_squares(residuals) / self.data.counts.sum() + np.exp(2 * self.centre)


@dataclass(frozen=True, eq=False)
class Discrepancy(Likelihood):
    """Residuals are N(0, K), K = sd² · correlation + noise² / replicates on the diagonal.

    The hyperparameters are each input's length scale, then sd, then the noise's standard deviation.
    """

    kernel: str

    def log_likelihood(self, residuals: np.ndarray, z: np.ndarray) -> np.ndarray:
        lengths, variance, noise = self._split(z)
        rows, values = len(self.data.y), np.empty(len(z))
        for part in batches(len(z), rows**2):
            # The last row of the Cholesky factor of [[K, r], [rᵀ, ∞]] is L⁻¹r, which NumPy cannot batch.
            bordered = np.empty((len(z[part]), rows + 1, rows + 1))
            bordered[:, :rows, :rows] = correlation(
                self.kernel, squared_distances(self.data.x, lengths[part])
            )
            diagonal(bordered)[:, :rows] += (noise / variance)[part, None] / self.data.counts
            bordered[:, rows, :rows] = residuals[part] / np.sqrt(variance[part, None])
            bordered[:, rows, rows] = 1e300
            factor = _cholesky(bordered)
            values[part] = _normal(factor[:, rows, :rows], diagonal(factor)[:, :rows], variance[part])
        return values + self._replicate_term(noise)[0]

    def derivatives(self, residuals: np.ndarray, jacobian: np.ndarray, z: np.ndarray) -> Derivatives:
        """∂/∂h = ½ αᵀK′α − ½ tr(K⁻¹K′) with α = K⁻¹r.

        The curvature is the average information, ½ αᵀK′K⁻¹K′α, which takes no further factorisation.
        """
        lengths, variance, noise = self._split(z)
        r2 = squared_distances(self.data.x, lengths)
        covariance = correlation(self.kernel, r2)
        slope = decay(self.kernel, r2, covariance).copy()
        nugget = (noise / variance)[:, None] / self.data.counts
        diagonal(covariance)[...] += nugget
        factor = _cholesky(covariance)
        inverse_factor = invert_lower(factor)
        inverse = inverse_factor.transpose(0, 2, 1) @ inverse_factor
        # From here on, residuals are in units of sd.
        sd = np.sqrt(variance)[:, None, None]
        scaled = residuals[..., None] / sd
        whitened = inverse_factor @ scaled
        alpha = inverse_factor.transpose(0, 2, 1) @ whitened

        # K′ for a length scale is slope · (xₐ − x_b)², expanded so that only matrix products are needed.
        x = (self.data.x - self.data.x.mean(axis=0)) / lengths[:, None, :]
        by_lengths = x**2 * (slope @ alpha) - 2 * x * (slope @ (x * alpha)) + slope @ (x**2 * alpha)
        slope *= inverse
        length_traces = 2 * np.sum(x**2 * slope.sum(axis=2)[..., None] - x * (slope @ x), axis=1)
        # The jitter within the noise variance grows with sd.
        own = 1 - JITTER * variance / noise
        by_noise = 2 * (own[:, None] * nugget)[..., None] * alpha
        noise_trace = 2 * own * np.sum(nugget * diagonal(inverse), axis=1)
        changes = np.concatenate([by_lengths, 2 * scaled - by_noise, by_noise], axis=2)
        traces = np.column_stack([length_traces, 2 * len(self.data.y) - noise_trace, noise_trace])

        gradient = 0.5 * (np.sum(alpha * changes, axis=1) - traces)
        changes = inverse_factor @ changes
        curvature = 0.5 * changes.transpose(0, 2, 1) @ changes
        replicates, replicate_slope = self._replicate_term(noise)
        gradient[:, -2:] += 2 * (noise * replicate_slope)[:, None] * np.column_stack([1 - own, own])
        curvature[:, -1, -1] += 2 * self.data.scatter / noise
        value = _normal(whitened[..., 0], diagonal(factor), variance) + replicates
        return _assemble(value, whitened[..., 0], inverse_factor @ jacobian / sd, gradient, curvature)

    def error(self, residuals: np.ndarray, z: np.ndarray) -> Process:
        return Process(self.kernel, self.data.x, self.data.counts, residuals, *self._split(z))

    def fixed_at(self, z: np.ndarray) -> Likelihood:
        process = self.error(np.zeros((1, len(self.data.y))), z[None])
        return SharedDiscrepancy(self.data, np.log(self.hyperparameters(z[None])[0]), 0 * self.width, process)

    def _split(self, z: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        values = self.hyperparameters(z)
        variance = values[:, -2] ** 2
        return values[:, :-2], variance, values[:, -1] ** 2 + JITTER * variance


@dataclass(frozen=True, eq=False)
class SharedDiscrepancy(Likelihood):
    """A discrepancy whose hyperparameters are fixed, so that K is factorised once."""

    process: Process

    @cached_property
    def _whitening(self) -> np.ndarray:
        return self.process.inverse_factors[0] / np.sqrt(self.process.variance[0])

    def log_likelihood(self, residuals: np.ndarray, z: np.ndarray) -> np.ndarray:
        return -0.5 * np.sum((residuals @ self._whitening) ** 2, axis=1)

    def derivatives(self, residuals: np.ndarray, jacobian: np.ndarray, z: np.ndarray) -> Derivatives:
        none = np.zeros((len(z), len(self.centre), len(self.centre)))
        value, whitened = self.log_likelihood(residuals, z), residuals @ self._whitening
        return _assemble(value, whitened, self._whitening.T @ jacobian, none[:, 0], none)

    def error(self, residuals: np.ndarray, z: np.ndarray) -> Process:
        return self.process.with_changes(residuals=residuals).with_low_rank()


def _normal(whitened: np.ndarray, pivots: np.ndarray, variance: np.ndarray) -> np.ndarray:
    """log N(r; 0, variance · LLᵀ), from the whitened residuals and the diagonal of L."""
    return -np.sum(0.5 * whitened**2 + np.log(pivots), axis=1) - 0.5 * pivots.shape[1] * np.log(variance)


def _assemble(
    value: np.ndarray, whitened: np.ndarray, jacobian: np.ndarray, gradient: np.ndarray, curvature: np.ndarray
) -> Derivatives:
    """The parameters' Gauss–Newton terms, from whitened residuals and Jacobian, then the hyperparameters'."""
    parameters, transposed = jacobian.shape[2], jacobian.transpose(0, 2, 1)
    gradient = np.concatenate([(transposed @ whitened[..., None])[..., 0], gradient], axis=1)
    both = np.zeros((*gradient.shape, gradient.shape[1]))
    both[:, :parameters, :parameters] = transposed @ jacobian
    both[:, parameters:, parameters:] = curvature
    return Derivatives(value, gradient, both)


def _cholesky(matrices: np.ndarray) -> np.ndarray:
    """Cholesky factors, with NaN for the rare matrix that has none. NumPy would reject the whole stack."""
    try:
        return np.linalg.cholesky(matrices)
    except np.linalg.LinAlgError:
        if len(matrices) == 1:
            return np.full_like(matrices, np.nan)
        return np.concatenate([_cholesky(half) for half in np.array_split(matrices, 2)])
