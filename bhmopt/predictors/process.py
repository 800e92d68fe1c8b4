"""A Gaussian process for one output, conditioned on data: the formula behind GPs and hybrid models."""

from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any

import numpy as np
from scipy.linalg import cho_factor, cho_solve

from bhmopt.expressions import NUMBERS, Algebra
from bhmopt.gp.arrays import _CACHE_ENTRIES, batches, invert_lower, of_members
from bhmopt.gp.limits import MAX_RANK, check_rows, check_terms
from bhmopt.predictors.kernels import correlation, correlations_between, diagonal, squared_distances
from bhmopt.storage import stored

_ALWAYS_EXACT = 100  # 5,000 terms are too few to be worth an approximation
# The share by which a low rank may add to the typical leave-one-out variance.
_RANK_TOLERANCE = 0.3
# The least noise, as a share of the kernel's variance. It keeps the covariance positive definite.
JITTER = 1e-9


@stored("Process", "kernel x counts residuals length_scales variance noise_variance prior_mean support")
@dataclass(frozen=True, eq=False)
class Process:
    """For each member, with k = variance · correlation(x, data) and K the data's covariance:

        mean(x) = prior_mean + kᵀ K⁻¹ (residuals − prior_mean),    variance(x) = variance − kᵀ K⁻¹ k.

    Arrays whose first axis runs over members have length 1 there if all members share them.
    """

    kernel: str
    #: (rows, inputs)
    x: np.ndarray
    #: (rows,): how many replicates each row is the average of.
    counts: np.ndarray
    #: (members, rows)
    residuals: np.ndarray
    #: (members, inputs)
    length_scales: np.ndarray
    #: (members,)
    variance: np.ndarray
    #: (members,)
    noise_variance: np.ndarray
    prior_mean: float = 0.0
    #: If given, the variance depends on the kernel at these rows alone: see `with_low_rank`.
    support: np.ndarray | None = None

    def __getstate__(self) -> dict[str, Any]:
        # The factors are far larger than the data they come from.
        return {field.name: getattr(self, field.name) for field in fields(self)}

    def predict(
        self, x: np.ndarray, members: np.ndarray | None = None, xp: Algebra = NUMBERS
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Mean, variance and noise variance, each (members, points), with length 1 on a shared axis."""
        noise = of_members(self.noise_variance, members)[:, None]
        if xp.symbolic:
            check_terms(len(noise) * len(x) * len(self.x if self.support is None else self.support) ** 2 // 2)
            return *self._formula(x, members, xp), noise
        count = len(of_members(self.residuals[:, 0], members))
        mean, variance = np.empty((count, len(x))), np.empty((len(noise), len(x)))
        if len(self.variance) == 1:
            # The factor is read once for each batch, so large ones want many points at a time.
            for points in batches(len(x), min(len(self.x), _CACHE_ENTRIES // 256)):
                mean[:, points], variance[:, points] = self._formula(x[points], members, xp)
            return mean, variance, noise
        for points in batches(len(x), len(self.x)):
            for part in batches(count, len(x[points]) * len(self.x)):
                chosen = part if members is None else members[part]
                mean[part, points], variance[part, points] = self._formula(x[points], chosen, xp)
        return mean, variance, noise

    def covariance(
        self, x: np.ndarray, members: np.ndarray | None = None, xp: Algebra = NUMBERS
    ) -> np.ndarray:
        """(members or 1, groups, points, points), for `x` of shape (groups, points, inputs)."""
        lengths, variance, factor = (
            of_members(array, members)
            for array in (self.length_scales, self.variance, self._variance_factors)
        )
        rows = self.x if self.support is None else self.x[self.support]
        k = xp.named("correlation", correlations_between(self.kernel, x, rows[None], lengths, xp))
        whitened = xp.named("whitened", xp.matmul(k, factor[:, None]))
        prior = correlations_between(self.kernel, x, x, lengths, xp) + JITTER * np.eye(x.shape[1])
        return variance[:, None, None, None] * (prior - xp.matmul(whitened, whitened.mT))

    def with_low_rank(self) -> "Process":
        """This process, which must have one set of hyperparameters, with a variance of fewer terms.

        The exact variance has rows²/2 terms. Here k(x) is replaced in it by its projection on the kernels of
        a few support rows. What those cannot represent keeps its prior variance, so intervals widen a little
        on the whole. The mean stays exact.
        """
        rows = len(self.x)
        if rows <= _ALWAYS_EXACT:
            return self
        left_out = 1 / np.sum(self.inverse_factors[0] ** 2, axis=1) - self._nugget[0]
        columns, unexplained, support = np.zeros((min(rows, MAX_RANK), rows)), np.ones(rows), []
        # Cholesky with pivoting: each step takes the row that the support so far explains least.
        for rank in range(len(columns)):
            if unexplained.sum() / (rows - rank) <= max(_RANK_TOLERANCE * np.median(left_out), 10 * JITTER):
                break
            support.append(pivot := unexplained.argmax())
            column = self._correlations([pivot])[0] - columns[:rank, pivot] @ columns[:rank]
            columns[rank] = column / np.sqrt(unexplained[pivot])
            unexplained = unexplained - columns[rank] ** 2
        if len(support) > 0.9 * rows:
            return self
        return self.with_changes(support=np.array(support))

    def with_rows(self, x: np.ndarray, y: np.ndarray) -> "Process":
        """This process, which must have one member, given also those of the values `y` that are not NaN."""
        x, y = x[~np.isnan(y)], y[~np.isnan(y)]
        check_rows(len(self.x) + len(x))
        data = {"x": np.vstack([self.x, x]), "counts": np.r_[self.counts, np.ones(len(x))]}
        whole = replace(self, **data, residuals=np.c_[self.residuals, y[None]], support=None)
        return whole if self.support is None else whole.with_low_rank()

    def with_changes(self, **changes: Any) -> "Process":
        """A copy with other residuals, prior mean or support, which keeps the factorisation."""
        twin = replace(self, **changes)
        vars(twin).update(inverse_factors=self.inverse_factors)
        return twin

    def _correlations(self, rows: Any) -> np.ndarray:
        """Between `rows` and all the data, under the first set of hyperparameters."""
        scaled = self.x / self.length_scales[0]
        return correlation(self.kernel, np.sum((scaled[rows, None] - scaled) ** 2, axis=2))

    def _formula(self, x: np.ndarray, members: Any, xp: Algebra) -> tuple[np.ndarray, np.ndarray]:
        length_scales, variance, factor, alpha, ceiling = (
            of_members(array, members)
            for array in (
                self.length_scales,
                self.variance,
                self._variance_factors,
                self._alpha,
                self._ceiling,
            )
        )
        gaps = (x.T[:, :, None] - self.x.T[:, None, :]).reshape(x.shape[1], -1) ** 2
        if len(variance) > 1:
            gaps = xp.named("squared_gap", gaps)
        r2 = xp.matmul(length_scales**-2.0, gaps).reshape(len(variance), len(x), -1)
        k = xp.named("correlation", correlation(self.kernel, r2, xp))
        mean = xp.matmul(alpha, k[0].T) if len(k) == 1 else xp.matmul(k, alpha[:, :, None])[..., 0]
        whitened = xp.matmul(k if self.support is None else k[..., self.support], factor)
        explained = xp.matmul(whitened**2, np.ones((1, factor.shape[2], 1)))[..., 0]
        return (
            xp.named("gp_mean", mean + self.prior_mean),
            xp.named("gp_variance", variance[:, None] * (ceiling[:, None] - explained)),
        )

    @cached_property
    def _ceiling(self) -> np.ndarray:
        # Without noise the variance at a training point is zero, and rounding could take it below.
        return 1 + JITTER * (self.noise_variance < 100 * JITTER * self.variance)

    @property
    def _nugget(self) -> np.ndarray:
        return np.maximum(self.noise_variance / self.variance, JITTER)[:, None] / self.counts

    @cached_property
    def _variance_factors(self) -> np.ndarray:
        """Triangular F such that the data explain the share |Fᵀk|² of the variance, with k at the support."""
        if self.support is None:
            return self.inverse_factors
        across = self._correlations(self.support)
        projected = cho_solve(cho_factor(across[:, self.support]), across) @ self.inverse_factors[0]
        return np.linalg.qr(projected.T).R.T[None]

    @cached_property
    def inverse_factors(self) -> np.ndarray:
        """L⁻ᵀ, where L Lᵀ = K / variance."""
        rows, nugget = len(self.x), self._nugget
        factor = np.empty((len(nugget), rows, rows))
        for part in batches(len(nugget), rows**2):
            covariance = correlation(self.kernel, squared_distances(self.x, self.length_scales[part]))
            diagonal(covariance)[...] += nugget[part]
            factor[part] = invert_lower(np.linalg.cholesky(covariance)).transpose(0, 2, 1)
        return factor

    @cached_property
    def _alpha(self) -> np.ndarray:
        """variance · K⁻¹ (residuals − prior mean)."""
        factor, centred = self.inverse_factors, self.residuals - self.prior_mean
        if len(factor) == 1:
            return centred @ factor[0] @ factor[0].T
        return (centred[:, None, :] @ factor @ factor.transpose(0, 2, 1))[:, 0]
