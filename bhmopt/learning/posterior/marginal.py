"""The posterior of the hyperparameters, with the linearised glass box's parameters integrated out.

Up to 90 rows an output, the likelihood is exact. With more, it is that of 45 rows spread over the data,
times that of each neighbourhood of other rows given those 45 (Vecchia, 1988). All outputs and neighbourhoods
are padded to one size, so that arrays have the axes (chains, outputs, blocks, rows, rows).
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from bhmopt.deadline import check_time
from bhmopt.learning.posterior import hyperpriors as at
from bhmopt.learning.posterior.hyperpriors import HyperPrior, ResidualTerms
from bhmopt.learning.posterior.likelihood import Observations, cholesky
from bhmopt.learning.posterior.neighbours import neighbourhoods, spread_out
from bhmopt.predictors.kernels import correlation_and_decay, diagonal
from bhmopt.predictors.process import batches, invert_lower
from bhmopt.predictors.residuals.covariance import JITTER, TILT_LIMIT, Hyperparameters, OutputRows, tilt
from bhmopt.predictors.residuals.whitening import output_slices

# Matrices of twice this size are the largest whose cost is still mostly in their entries, not their factors.
_BLOCK = 45
# Further neighbourhoods would narrow the hyperparameters by less than changes a prediction.
_MOST_BLOCKS = 8
# The discrepancy is at most 1,000 times what the fit leaves of it. More would drown the noise in jitter.
_LEAST_VISIBLE = 1e-6


class LinearGlassBox(NamedTuple):
    """The residuals, and the Jacobian of η in the parameters' coordinates, with a normal prior on a step."""

    residuals: np.ndarray
    jacobian: np.ndarray
    prior_mean: np.ndarray
    prior_precision: np.ndarray
    #: (parameters, sizes): which of the sizes that are learned is each parameter's sd, if any is.
    membership: np.ndarray
    #: The prior median of each of those sizes.
    medians: np.ndarray


class _Discrepancy(NamedTuple):
    """Its covariance's pieces: the correlation, and each term's factor."""

    decay: np.ndarray
    correlation: np.ndarray
    slopes: np.ndarray
    factors: np.ndarray
    #: The mean variance of each term that the glass box cannot absorb, at unit amplitude, and its gradient.
    visible: np.ndarray
    visible_slope: np.ndarray


class Marginal:
    """Calling it gives the log density and its gradient at each row of z.

    z holds the outputs' free hyperparameters, then the sizes of any variation in the parameters.
    """

    def __init__(
        self,
        terms: ResidualTerms,
        prior: HyperPrior,
        rows: Sequence[OutputRows],
        data: Sequence[Observations],
        scales: np.ndarray,
        linear: LinearGlassBox,
    ) -> None:
        self.terms, self.prior, self.scales = terms, prior, scales
        emulated = rows[0].known is not None
        index, self.shared = _blocks(rows) if terms.correlated or emulated else (_padded_rows(rows), 0)
        self.real = index >= 0
        self.index = index + np.array([own.start for own in output_slices(rows)])[:, None, None] * self.real
        self.known = None
        if emulated:
            blocks = [
                [own.taken(block).known for block in each] for own, each in zip(rows, index, strict=True)
            ]
            self.known = np.array(blocks) * (self.real[..., None] & self.real[..., None, :])
        self.weights = np.where(np.arange(index.shape[2]) < self.shared, 1 / index.shape[1], 1) * self.real
        self.inverse_counts = self._gathered([1 / own.counts for own in rows])
        self.scatter = self.weights * self._gathered([own.scatters for own in data])
        self.repeats = self.weights * self._gathered([own.readings - 1 for own in data])
        heights = [own.height(own.level) for own in rows]
        self.height = self._gathered(heights)
        self.moments = np.array([[own.mean(), np.mean(own**2)] for own in heights]).T
        # The glass box's own parameters are the ones with no learned size.
        own = linear.membership.sum(axis=1) == 0
        scaled = linear.jacobian / np.repeat(scales, [len(each.u) for each in rows])[:, None]
        self.medians = linear.medians
        self.linearize(linear)
        if terms.correlated:
            self._prepare_kernels(rows, scaled[:, own], linear.prior_precision[own])

    @property
    def owners(self) -> np.ndarray:
        """The output that each coordinate of z belongs to. The parameters' sizes count as one more."""
        return np.r_[np.nonzero(self.prior.free)[0], np.full(len(self.medians), len(self.scales))]

    def linearize(self, linear: LinearGlassBox) -> None:
        """Take the parameters in coordinates in which the sums of squares are well conditioned."""
        columns = self._gathered([np.column_stack([linear.residuals, linear.jacobian])])
        size = columns.shape[-1] - 1
        seen = (columns[..., 1:] / self.scales[:, None, None, None]).reshape(-1, size)
        change = np.linalg.inv(np.linalg.qr(np.vstack([seen, np.diag(linear.prior_precision**0.5)]), "r"))
        columns[..., 1:] = columns[..., 1:] @ change
        self.linear, self.columns = linear, columns
        self.prior_rows = np.column_stack([linear.prior_mean, change])

    def hyperparameters(self, z: np.ndarray) -> tuple[Hyperparameters, np.ndarray]:
        """Those of the residuals, and the precision that each parameter's learned size adds to its prior."""
        table, precisions = self._read(z)
        h = self.prior.values(table)
        if self.terms.correlated:
            visible = np.concatenate([self._discrepancy(h[part]).visible for part in self._batches(len(z))])
            h = replace(h, amplitudes=h.amplitudes / np.sqrt(visible))
        return h, precisions

    def __call__(self, z: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        check_time()
        values, gradients = zip(*(self._evaluated(z[part]) for part in self._batches(len(z))), strict=True)
        return np.concatenate(values), np.concatenate(gradients)

    def _batches(self, count: int) -> Iterator[slice]:
        return batches(
            count, self.index.size * self.index.shape[2] if self.terms.correlated else self.columns.size
        )

    @np.errstate(all="ignore")
    def _evaluated(self, z: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        table, precisions = self._read(z)
        h, slope = self.prior.values(table), np.zeros(table.shape)
        drift, growth = h.drift_shares.sum(axis=2), h.growth[..., None, None]
        mean_square = 1 + h.growth * (2 * self.moments[0] + h.growth * self.moments[1])
        white = (h.noise_sd**2 * (1 - drift) / mean_square)[..., None, None] * (1 + growth * self.height) ** 2
        nugget = white * self.inverse_counts + ~self.real
        if self.terms.correlated:
            value, by_nugget, by_precision = self._correlated(h, nugget, precisions, slope)
        elif self.known is not None:
            value, by_entry, by_precision = self._dense(
                nugget[..., None] * np.eye(nugget.shape[-1]), precisions
            )
            by_nugget = diagonal(by_entry) / 2
        else:
            value, fitted, by_precision = self._integrated(
                self.columns / np.sqrt(nugget)[..., None], precisions
            )
            value -= np.log(nugget).sum(axis=(1, 2, 3)) / 2
            by_nugget = (np.sum(fitted**2, axis=-1) - 1) / (2 * nugget)
        # Replicates scatter about their means.
        value -= np.sum(self.scatter / white + self.repeats * np.log(white), axis=(1, 2, 3)) / 2
        by_log_white = by_nugget * white * self.inverse_counts + (self.scatter / white - self.repeats) / 2
        total = by_log_white.sum(axis=(2, 3))
        slope[..., at.NOISE] += 2 * total
        slope[..., at.NOISE] *= 1 - (self.prior.floors / h.noise_sd) ** 2
        slope[..., at.DRIFT] -= total * drift / (1 - drift)
        slope[..., at.DRIFT] *= 1 - drift / at.MOST_DRIFT
        own = np.sum(by_log_white * self.height / (1 + growth * self.height), axis=(2, 3))
        typical = (self.moments[0] + h.growth * self.moments[1]) / mean_square
        slope[..., at.GROWTH] = 2 * h.growth * (own - total * typical)
        excess = np.where(np.isfinite(self.prior.ceilings), np.exp(table) / self.prior.ceilings, 0) ** 4
        by_sizes = -2 * at.SIZE[1] * (by_precision * precisions) @ self.linear.membership
        gradient = np.hstack([((slope - 4 * excess) * self.prior.width)[:, self.prior.free], by_sizes]) - z
        value -= excess.sum(axis=(1, 2)) + np.sum(z**2, axis=1) / 2
        failed = ~np.isfinite(value + gradient.sum(axis=1))
        value[failed], gradient[failed] = -np.inf, 0
        return value, gradient

    def _read(self, z: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        count = z.shape[1] - len(self.medians)
        sizes = self.medians * np.exp(at.SIZE[1] * z[:, count:])
        return self.prior.table(z[:, :count]), sizes**-2.0 @ self.linear.membership.T

    def _gathered(self, by_output: Sequence[np.ndarray]) -> np.ndarray:
        """Values for each residual, laid out in blocks and padded with zeros."""
        values = np.concatenate(by_output)
        return np.concatenate([values, np.zeros_like(values[:1])])[self.index]

    def _prepare_kernels(self, rows: Sequence[OutputRows], scaled: np.ndarray, precision: np.ndarray) -> None:
        outputs, blocks, size = self.index.shape
        self.u, runs = self._gathered([own.u for own in rows]), self._gathered([own.runs for own in rows])
        self.shapes = np.stack([self.real, self._gathered([own.shape for own in rows])], axis=2)
        gaps = (self.u.mT[..., None] - self.u.mT[..., None, :]) ** 2
        self.gaps = gaps.reshape(outputs, blocks, -1, size**2)
        same = runs[..., None] == runs[..., None, :]
        # Drift, and the runs' offsets and gains, are fixed matrices times a variance.
        starts = [own.start for own in output_slices(rows)]
        drifts = [
            [rows[j].drift_correlations((own - starts[j]).clip(0)) for own in self.index[j]]
            for j in range(outputs)
        ]
        fixed = np.array(drifts) * (self.real[..., None] & self.real[..., None, :])[:, :, None]
        if self.terms.runs:
            levels = self.shapes[..., None] * self.shapes[..., None, :] * same[:, :, None]
            fixed = np.concatenate([fixed, levels], axis=2)
        self.fixed = fixed.reshape(outputs, blocks, -1, size**2)
        # M, over its trace, keeps the part of a residual that no change of the parameters can remove.
        first = self._gathered([scaled])[:, 0].reshape(outputs * size, -1)
        basis = np.linalg.qr(np.vstack([first, np.diag(precision**0.5)]))[0][: len(first)].reshape(
            outputs, size, -1
        )
        identity = self.real[:, 0, None] * np.eye(size)
        unabsorbed = (1 + JITTER) * identity - basis @ basis.mT
        self.unabsorbed = sum(
            share * part / diagonal(part).sum(axis=1)[:, None, None]
            for share, part in ((1, unabsorbed), (_LEAST_VISIBLE, identity))
        )

    def _discrepancy(self, h: Hyperparameters) -> _Discrepancy:
        r2 = (h.lengths[:, :, None, None] ** -2.0 @ self.gaps).reshape(len(h), *self.index.shape, -1)
        correlation, decay = correlation_and_decay(self.terms.kernel, r2)
        diagonal(correlation)[...] += JITTER
        slopes = h.tilts[:, :, None] @ self.u.mT
        factors = tilt(slopes) * self.shapes
        product = factors[:, :, 0] @ (self.unabsorbed * correlation[:, :, 0])
        visible = np.sum(product * factors[:, :, 0], axis=-1) + 1e-100
        return _Discrepancy(decay, correlation, slopes, factors, visible, 2 * product)

    def _integrated(self, whitened: np.ndarray, precisions: np.ndarray) -> tuple[np.ndarray, ...]:
        """Integrate out the parameters, given the whitened residuals and Jacobian side by side.

        Returns the log of the integral, a square root of the posterior mean of rrᵀ for the whitened residuals
        r, and the integral's slope in each parameter's prior precision.
        """
        precisions = precisions + self.linear.prior_precision
        flat = (whitened * np.sqrt(self.weights)[..., None]).reshape(len(whitened), -1, whitened.shape[-1])
        gram = flat.mT @ flat + (self.prior_rows.T * precisions[:, None]) @ self.prior_rows
        root = invert_lower(cholesky(gram[:, 1:, 1:]))
        combination = np.zeros(gram.shape)
        combination[:, 0, 0], combination[:, 1:, 1:] = 1, root.mT
        combination[:, 1:, :1] = -root.mT @ (root @ gram[:, 1:, :1])
        fitted, from_prior = whitened @ combination[:, None, None], self.prior_rows @ combination
        misfit = np.sum(self.weights * fitted[..., 0] ** 2, axis=(1, 2, 3))
        misfit += np.sum(precisions * from_prior[..., 0] ** 2 - np.log(precisions), axis=1)
        value = np.log(diagonal(root)).sum(axis=1) - misfit / 2
        return value, fitted, (1 / precisions - np.sum(from_prior**2, axis=2)) / 2

    def _dense(self, covariance: np.ndarray, precisions: np.ndarray) -> tuple[np.ndarray, ...]:
        """The log likelihood, which changes by Σ by_entry ∘ dK / 2; by_entry; its slopes in precisions."""
        covariance, shape = covariance if self.known is None else covariance + self.known, covariance.shape
        whitener = invert_lower(cholesky(covariance.reshape(-1, *shape[-2:]))).reshape(shape)
        value, fitted, by_precision = self._integrated(whitener @ self.columns, precisions)
        value += np.sum(self.weights * np.log(diagonal(whitener)), axis=(1, 2, 3))
        by_entry = _score(whitener, fitted)
        if self.shared:
            own = slice(self.shared)
            counted_again = _score(whitener[:, :, 0, own, own], fitted[:, :, 0, own])
            by_entry[:, :, 0, own, own] -= (self.index.shape[1] - 1) * counted_again
        return value, by_entry, by_precision

    def _correlated(
        self, h: Hyperparameters, nugget: np.ndarray, precisions: np.ndarray, slope: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The log likelihood, and its slopes in `nugget` and `precisions`. The others go into `slope`."""
        delta, inputs = self._discrepancy(h), h.lengths.shape[2]
        variances = h.amplitudes**2 / delta.visible
        weighted = delta.factors * variances[:, :, None, :, None]
        sizes = weighted.mT @ delta.factors
        fixed = h.noise_sd[..., None] ** 2 * h.drift_shares
        if self.terms.runs:
            varying = h.run_sds**2 * h.run_share[..., None]
            fixed = np.concatenate([fixed, h.run_sds**2 - varying], axis=2)
            sizes += (varying[:, :, None, None] @ self.fixed[:, :, 2:]).reshape(sizes.shape)
        covariance = (fixed[:, :, None, None] @ self.fixed).reshape(sizes.shape)
        covariance += sizes * delta.correlation
        diagonal(covariance)[...] += nugget
        value, by_entry, by_precision = self._dense(covariance, precisions)
        by_nugget = diagonal(by_entry) / 2
        by_fixed = fixed * (self.fixed @ by_entry.reshape(*sizes.shape[:3], -1, 1)).sum(axis=(2, 4))
        by_drift = by_fixed[..., :2].sum(axis=2)
        slope[..., at.NOISE], slope[..., at.DRIFT] = by_drift, by_drift / 2
        slow = h.drift_shares[..., 1] / h.drift_shares.sum(axis=2)
        slope[..., at.SLOW_DRIFT] = (by_fixed[..., 1] - slow * by_drift) / 2

        by_size = by_entry * delta.correlation
        by_log_factor = weighted * (delta.factors @ by_size)
        slope[..., at.SIZES] = by_log_factor.sum(axis=(2, 4))
        # The amplitudes fall as more of a term becomes visible.
        by_visible = -slope[..., at.SIZES] / (2 * delta.visible)
        first = delta.factors[:, :, 0] * by_visible[..., None]
        by_log_factor[:, :, 0] += first * delta.visible_slope
        by_slopes = by_log_factor * (1 - np.tanh(delta.slopes / TILT_LIMIT) ** 2)
        slope[..., inputs : 3 * inputs] = (by_slopes @ self.u).sum(axis=2).reshape(*slope.shape[:2], -1)
        by_entry *= sizes
        by_entry[:, :, 0] += self.unabsorbed * (2 * first.mT @ delta.factors[:, :, 0])
        if self.terms.runs:
            by_varying = self.fixed[:, :, 2:] @ by_size.reshape(*sizes.shape[:3], -1, 1)
            by_varying = varying * by_varying.sum(axis=(2, 4))
            slope[..., at.RUN_SDS] = by_run = by_fixed[..., 2:] + by_varying
            slope[..., at.RUN_SHARE] = (by_varying.sum(axis=2) - h.run_share * by_run.sum(axis=2)) / 2
        by_entry *= delta.decay
        by_gaps = (self.gaps @ by_entry.reshape(*sizes.shape[:3], -1, 1)).sum(axis=(2, 4))
        slope[..., :inputs] = by_gaps / (2 * h.lengths**2)
        return value, by_nugget, by_precision


def _score(whitener: np.ndarray, fitted: np.ndarray) -> np.ndarray:
    """K⁻¹ E[rrᵀ] K⁻¹ − K⁻¹."""
    solved = whitener.mT @ fitted
    score = solved @ solved.mT.copy()
    score -= whitener.mT @ whitener
    return score


def _padded_rows(rows: Sequence[OutputRows]) -> np.ndarray:
    return _padded([np.arange(len(own.u)) for own in rows])[:, None]


def _padded(lists: Sequence[np.ndarray]) -> np.ndarray:
    size = max(map(len, lists))
    return np.array([np.pad(own, (0, size - len(own)), constant_values=-1) for own in lists])


def _blocks(rows: Sequence[OutputRows]) -> tuple[np.ndarray, int]:
    """Each output's rows in each block, with −1 for none, and how many lead every block alike."""
    count = math.ceil(max(len(own.u) for own in rows) / _BLOCK) - 1
    if count <= 1:
        return _padded_rows(rows), 0
    count, leading, local = min(count, _MOST_BLOCKS), [], []
    for own in rows:
        leading.append(spread_out(own.u, own.runs, _BLOCK))
        rest = np.setdiff1d(np.arange(len(own.u)), leading[-1])
        groups = neighbourhoods(own.u[rest], own.runs[rest], max(count, math.ceil(len(rest) / _BLOCK)))
        local += [rest[groups[i]] for i in np.linspace(0, len(groups) - 1, count).round().astype(int)]
    parts = np.repeat(_padded(leading), count, axis=0), _padded(local)
    return np.hstack(parts).reshape(len(rows), count, -1), _BLOCK
