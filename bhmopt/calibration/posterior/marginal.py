"""The posterior of the hyperparameters, with the linearised glass box's parameters integrated out.

Up to 225 rows an output, the likelihood is exact. With more, it is that of 45 rows spread over the data,
times that of each neighbourhood of other rows given those 45 (Vecchia, 1988). All outputs and neighbourhoods
are padded to one size, so that arrays have the axes (chains, outputs, blocks, rows, rows).
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from bhmopt.calibration.posterior import hyperpriors as at
from bhmopt.calibration.posterior.hyperpriors import HyperPrior, ResidualTerms
from bhmopt.calibration.posterior.likelihood import Observations
from bhmopt.calibration.posterior.neighbours import in_blocks, in_one_block
from bhmopt.deadline import check_time
from bhmopt.gp.arrays import batches, invert_lower
from bhmopt.gp.covariance import JITTER, TILT_LIMIT, Hyperparameters, OutputRows, tilt, walk
from bhmopt.gp.kernels import correlation_and_decay, diagonal
from bhmopt.gp.whitening import output_slices
from bhmopt.numerics.ascent import Derivatives
from bhmopt.numerics.matrices import cholesky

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
    #: Its slope in the logarithm of the noise.
    by_noise: np.ndarray


class _Fit(NamedTuple):
    """The residuals' likelihood for a covariance K, with the parameters integrated out."""

    value: np.ndarray
    #: A square root of the posterior mean of rrᵀ, for the whitened residuals r. Their mean comes first.
    fitted: np.ndarray
    #: The squares of the same for the parameters' step from their prior mean.
    step_squares: np.ndarray
    #: V, with VᵀV = K⁻¹, or its diagonal if it has nothing else.
    whitener: np.ndarray
    #: α = K⁻¹ times the mean residuals, and the slope of `value` in K's diagonal.
    solved: np.ndarray
    by_nugget: np.ndarray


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
        index, self.shared = in_blocks(rows) if terms.correlated or emulated else (in_one_block(rows), 0)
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
        # A parameter may move an output between runs no further than an offset may.
        limits = prior.ceilings[:, at.RUN_SDS].min(axis=1) if terms.runs else np.full(len(rows), np.inf)
        squares = np.array([np.mean(linear.jacobian[each] ** 2, axis=0) for each in output_slices(rows)])
        self.over_ceilings = self.medians * np.max(
            np.sqrt(squares @ linear.membership) / limits[:, None], axis=0
        )
        self.linearize(linear)
        if terms.correlated:
            self._prepare_kernels(rows, scaled[:, own], linear.prior_precision[own])

    @property
    def dimension(self) -> int:
        return int(self.prior.free.sum()) + len(self.medians)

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
        table, _, precisions = self._read(z)
        h = self.prior.values(table)
        if self.terms.correlated:
            visible = np.concatenate([self._discrepancy(h[part]).visible for part in self._batches(len(z))])
            h = replace(h, amplitudes=h.amplitudes / np.sqrt(visible))
        return h, precisions

    def __call__(self, z: np.ndarray, *, informed: bool = False) -> tuple[np.ndarray, ...]:
        check_time()
        parts = [self._evaluated(z[part], informed) for part in self._batches(len(z))]
        return tuple(map(np.concatenate, zip(*parts, strict=True)))

    def derivatives(self, z: np.ndarray) -> Derivatives:
        """The curvature is the prior's plus the average information (Gilmour and others, 1995)."""
        return Derivatives.checked(*self(z, informed=True))

    def _batches(self, count: int) -> Iterator[slice]:
        return batches(
            count, self.index.size * self.index.shape[2] if self.terms.correlated else self.columns.size
        )

    @np.errstate(all="ignore")
    def _evaluated(self, z: np.ndarray, informed: bool) -> tuple[np.ndarray, ...]:
        table, scale, precisions = self._read(z)
        h, slope = self.prior.values(table), np.zeros(table.shape)
        white, white_slopes = self._white(h)
        nugget = white * self.inverse_counts + ~self.real
        changes = np.zeros((*nugget.shape[:3], table.shape[2], nugget.shape[3])) if informed else None
        if self.terms.correlated:
            fit = self._correlated(h, nugget, precisions, slope, changes)
        elif self.known is not None:
            fit = self._dense(nugget[..., None] * np.eye(nugget.shape[-1]), precisions)[0]
        else:
            fit = self._independent(nugget, precisions)
        # Replicates scatter about their means.
        value = fit.value - np.sum(self.scatter / white + self.repeats * np.log(white), axis=(1, 2, 3)) / 2
        by_log_white = fit.by_nugget * white * self.inverse_counts + (self.scatter / white - self.repeats) / 2
        slope[..., at.WHITE] += (white_slopes @ by_log_white[..., None]).sum(axis=(2, 4))
        # The slopes so far are in the logarithms of the noise with its floor, and of the drift's share.
        scale[..., at.NOISE] *= 1 - (self.prior.floors / h.noise_sd) ** 2
        scale[..., at.DRIFT] *= 1 - h.drift_shares.sum(axis=2) / at.MOST_DRIFT
        excess = np.where(np.isfinite(self.prior.ceilings), np.exp(table) / self.prior.ceilings, 0) ** 4
        surplus = fit.step_squares.sum(axis=2) - 1 / (precisions + self.linear.prior_precision)
        oversize = (self.over_ceilings * np.exp(at.SIZE[1] * z[:, z.shape[1] - len(self.medians) :])) ** 4
        by_sizes = at.SIZE[1] * ((precisions * surplus) @ self.linear.membership - 4 * oversize)
        gradient = (
            np.hstack([(slope * scale - 4 * excess * self.prior.width)[:, self.prior.free], by_sizes]) - z
        )
        value -= excess.sum(axis=(1, 2)) + oversize.sum(axis=1) + np.sum(z**2, axis=1) / 2
        failed = ~np.isfinite(value + gradient.sum(axis=1))
        value[failed], gradient[failed] = -np.inf, 0
        if changes is None:
            return value, gradient
        changes[..., at.WHITE, :] += white_slopes * (white * self.inverse_counts * fit.solved)[..., None, :]
        information = self._information(changes, fit)
        repeated = (white_slopes * self.repeats.clip(0)[:, :, None]) @ white_slopes.mT
        information[..., at.WHITE, at.WHITE] += repeated.sum(axis=2) / 2
        information *= scale[..., None] * scale[..., None, :]
        diagonal(information)[...] += 16 * excess * self.prior.width**2
        of_sizes = 2 * at.SIZE[1] ** 2 * (precisions * fit.step_squares[..., 0]) @ self.linear.membership
        outputs, entries = np.nonzero(self.prior.free)
        count, curvature = len(outputs), np.zeros((*z.shape, z.shape[1]))
        curvature[:, :count, :count] = information[:, outputs[:, None], entries[:, None], entries]
        curvature[:, :count, :count] *= outputs[:, None] == outputs
        diagonal(curvature)[:, count:] = of_sizes + 16 * at.SIZE[1] ** 2 * oversize
        return value, gradient, curvature + np.eye(z.shape[1])

    def _white(self, h: Hyperparameters) -> tuple[np.ndarray, np.ndarray]:
        """Each reading's white variance, and its logarithm's slopes in those of noise, growth and drift."""
        drift, growth = h.drift_shares.sum(axis=2)[..., None, None], h.growth[..., None, None]
        first, second = self.moments[..., None, None]
        mean_square, factor = 1 + growth * (2 * first + growth * second), 1 + growth * self.height
        slopes = np.full((*factor.shape[:3], 3, factor.shape[3]), 2.0)
        slopes[..., 1, :] = 2 * growth * (self.height / factor - (first + growth * second) / mean_square)
        slopes[..., 2, :] = drift / (drift - 1)
        return h.noise_sd[..., None, None] ** 2 * (1 - drift) / mean_square * factor**2, slopes

    def _information(self, changes: np.ndarray, fit: _Fit) -> np.ndarray:
        """For each output, half the products of the whitened `changes`, less what θ would take up."""
        whitened = (
            changes @ fit.whitener.mT if fit.whitener.ndim == 5 else changes * fit.whitener[..., None, :]
        )
        weighted = whitened * self.weights[:, :, None]
        absorbed = (weighted @ fit.fitted[..., 1:]).sum(axis=2)
        return ((weighted @ whitened.mT).sum(axis=2) - absorbed @ absorbed.mT) / 2

    def _read(self, z: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        count = z.shape[1] - len(self.medians)
        sizes = self.medians * np.exp(at.SIZE[1] * z[:, count:])
        return *self.prior.table(z[:, :count]), sizes**-2.0 @ self.linear.membership.T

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
        self.same = runs[..., None] == runs[..., None, :]
        # Drift, the runs' offsets and gains, and the walk's three parts are fixed matrices times a variance.
        starts = [own.start for own in output_slices(rows)]
        drifts = [
            [rows[j].drift_correlations((own - starts[j]).clip(0)) for own in self.index[j]]
            for j in range(outputs)
        ]
        fixed = np.array(drifts) * (self.real[..., None] & self.real[..., None, :])[:, :, None]
        levels = self.shapes[..., None] * self.shapes[..., None, :]
        if self.terms.runs:
            fixed = np.concatenate([fixed, levels * self.same[:, :, None]], axis=2)
        if self.terms.walk:
            times = self._gathered([own.places[:, -1] for own in rows])[:, :, None]
            parts = np.concatenate([levels, (self.u @ self.u.mT)[:, :, None]], axis=2)
            fixed = np.concatenate([fixed, parts * walk(times[..., None], times[..., None, :])], axis=2)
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
        # The physics is not wrong by all that coarse noise could hide, so then all of a term counts as seen.
        trust = 1 / (1 + (self.prior.coarse / h.noise_sd)[..., None] ** 4)
        visible = np.sum(product * factors[:, :, 0], axis=-1) + trust + 1e-100
        by_noise = 4 * trust * (1 - trust)
        return _Discrepancy(decay, correlation, slopes, factors, visible, 2 * product, by_noise)

    def _integrated(self, whitened: np.ndarray, precisions: np.ndarray) -> tuple[np.ndarray, ...]:
        """Integrate out the parameters, given the whitened residuals and Jacobian side by side.

        Returns the log of the integral, and the next two fields of `_Fit`.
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
        return value, fitted, from_prior**2

    def _independent(self, nugget: np.ndarray, precisions: np.ndarray) -> _Fit:
        whitener = nugget**-0.5
        value, fitted, squares = self._integrated(self.columns * whitener[..., None], precisions)
        value += np.log(whitener).sum(axis=(1, 2, 3))
        by_nugget = (np.sum(fitted**2, axis=-1) - 1) / (2 * nugget)
        return _Fit(value, fitted, squares, whitener, fitted[..., 0] * whitener, by_nugget)

    def _dense(self, covariance: np.ndarray, precisions: np.ndarray) -> tuple[_Fit, np.ndarray]:
        """The fit, whose log likelihood changes by Σ by_entry ∘ dK / 2, and by_entry."""
        covariance, shape = covariance if self.known is None else covariance + self.known, covariance.shape
        whitener = invert_lower(cholesky(covariance.reshape(-1, *shape[-2:]))).reshape(shape)
        value, fitted, squares = self._integrated(whitener @ self.columns, precisions)
        value += np.sum(self.weights * np.log(diagonal(whitener)), axis=(1, 2, 3))
        by_entry = _score(whitener, fitted)
        if self.shared:
            own = slice(self.shared)
            counted_again = _score(whitener[:, :, 0, own, own], fitted[:, :, 0, own])
            by_entry[:, :, 0, own, own] -= (self.index.shape[1] - 1) * counted_again
        solved = (fitted[..., None, :, 0] @ whitener)[..., 0, :]
        return _Fit(value, fitted, squares, whitener, solved, diagonal(by_entry) / 2), by_entry

    def _correlated(
        self,
        h: Hyperparameters,
        nugget: np.ndarray,
        precisions: np.ndarray,
        slope: np.ndarray,
        changes: np.ndarray | None,
    ) -> _Fit:
        """The fit. The correlated terms' part of the gradient goes into `slope`, and dK α into `changes`."""
        delta, inputs = self._discrepancy(h), h.lengths.shape[2]
        variances = h.amplitudes**2 / delta.visible
        weighted = delta.factors * variances[:, :, None, :, None]
        sizes = weighted.mT @ delta.factors
        fixed = h.noise_sd[..., None] ** 2 * h.drift_shares
        if self.terms.runs:
            varying = h.run_sds**2 * h.run_share[..., None]
            fixed = np.concatenate([fixed, h.run_sds**2 - varying], axis=2)
            sizes += (varying[:, :, None, None] @ self.fixed[:, :, 2:4]).reshape(sizes.shape)
        if self.terms.walk:
            fixed = np.concatenate([fixed, h.walk_sds**2], axis=2)
        covariance = (fixed[:, :, None, None] @ self.fixed).reshape(sizes.shape)
        covariance += sizes * delta.correlation
        diagonal(covariance)[...] += nugget
        fit, by_entry = self._dense(covariance, precisions)
        if changes is not None:
            self._changes(h, delta, weighted, sizes, fixed, fit.solved[..., None, :], changes)
        by_fixed = fixed * (self.fixed @ by_entry.reshape(*sizes.shape[:3], -1, 1)).sum(axis=(2, 4))
        by_drift = by_fixed[..., :2].sum(axis=2)
        slope[..., at.NOISE], slope[..., at.DRIFT] = by_drift, by_drift / 2
        slow = h.drift_shares[..., 1] / h.drift_shares.sum(axis=2)
        slope[..., at.SLOW_DRIFT] = (by_fixed[..., 1] - slow * by_drift) / 2
        if self.terms.walk:
            slope[..., at.WALK_SDS] = by_fixed[..., -3:]

        by_size = by_entry * delta.correlation
        by_log_factor = weighted * (delta.factors @ by_size)
        slope[..., at.SIZES] = by_log_factor.sum(axis=(2, 4))
        # The amplitudes fall as more of a term becomes visible.
        by_visible = -slope[..., at.SIZES] / (2 * delta.visible)
        slope[..., at.NOISE] += np.sum(by_visible * delta.by_noise, axis=2)
        first = delta.factors[:, :, 0] * by_visible[..., None]
        by_log_factor[:, :, 0] += first * delta.visible_slope
        by_slopes = by_log_factor * (1 - np.tanh(delta.slopes / TILT_LIMIT) ** 2)
        slope[..., inputs : 3 * inputs] = (by_slopes @ self.u).sum(axis=2).reshape(*slope.shape[:2], -1)
        by_entry *= sizes
        by_entry[:, :, 0] += self.unabsorbed * (2 * first.mT @ delta.factors[:, :, 0])
        if self.terms.runs:
            by_varying = self.fixed[:, :, 2:4] @ by_size.reshape(*sizes.shape[:3], -1, 1)
            by_varying = varying * by_varying.sum(axis=(2, 4))
            slope[..., at.RUN_SDS] = by_run = by_fixed[..., 2:4] + by_varying
            slope[..., at.RUN_SHARE] = (by_varying.sum(axis=2) - h.run_share * by_run.sum(axis=2)) / 2
        by_entry *= delta.decay
        by_gaps = (self.gaps @ by_entry.reshape(*sizes.shape[:3], -1, 1)).sum(axis=(2, 4))
        slope[..., :inputs] = by_gaps / (2 * h.lengths**2)
        return fit

    def _changes(
        self,
        h: Hyperparameters,
        delta: _Discrepancy,
        weighted: np.ndarray,
        sizes: np.ndarray,
        fixed: np.ndarray,
        solved: np.ndarray,
        changes: np.ndarray,
    ) -> None:
        """How K α changes with each hyperparameter at a fixed α, which is `solved`, as rows of `changes`."""
        u, inputs, size = self.u.mT, h.lengths.shape[2], solved.shape[-1]
        loaded = delta.factors * solved
        terms = weighted * (loaded @ delta.correlation)
        along = (1 - np.tanh(delta.slopes / TILT_LIMIT) ** 2)[..., None, :] * u[:, :, None]
        tilts = along * terms[..., None, :]
        tilts += weighted[..., None, :] * ((along * loaded[..., None, :]) @ delta.correlation[:, :, :, None])
        lengths = _times_gaps(sizes * delta.decay, u, solved)
        # The amplitudes fall as more of a term becomes visible.
        first = delta.factors[:, :, 0, :, None]
        shares = first / delta.visible[..., None, None]
        by_tilts = np.sum(along[:, :, 0] * shares * delta.visible_slope[..., None, :], axis=-1)
        tilts -= by_tilts[:, :, None, ..., None] * terms[..., None, :]
        spread = _times_gaps((self.unabsorbed * delta.decay[:, :, 0])[:, :, None], u[:, :1], first)
        lengths -= np.sum(spread * shares, axis=-1).mT[:, :, None] @ terms
        changes[..., :inputs, :] = lengths / h.lengths[:, :, None, :, None] ** 2
        changes[..., inputs : 3 * inputs, :] = tilts.reshape(*terms.shape[:3], -1, size)
        changes[..., at.SIZES, :] = 2 * terms
        each = (solved[..., None, :, :] @ self.fixed.reshape(*self.fixed.shape[:3], size, size))[..., 0, :]
        each *= fixed[:, :, None, :, None]
        drift, slow = each[..., :2, :].sum(axis=3), h.drift_shares[..., 1] / h.drift_shares.sum(axis=2)
        trusted = np.sum((delta.by_noise / delta.visible)[:, :, None, :, None] * terms, axis=3)
        changes[..., at.NOISE, :], changes[..., at.DRIFT, :] = 2 * drift - trusted, drift
        changes[..., at.SLOW_DRIFT, :] = each[..., 1, :] - slow[..., None, None] * drift
        if self.terms.walk:
            changes[..., at.WALK_SDS, :] = 2 * each[..., -3:, :]
        if self.terms.runs:
            own = self.shapes * solved
            varying = self.shapes * (own @ (delta.correlation * self.same))
            varying *= (h.run_sds**2 * h.run_share[..., None])[:, :, None, :, None]
            whole, share = each[..., 2:4, :] + varying, h.run_share[..., None, None]
            changes[..., at.RUN_SDS, :] = 2 * whole
            changes[..., at.RUN_SHARE, :] = varying.sum(axis=3) - share * whole.sum(axis=3)


def _times_gaps(matrix: np.ndarray, u: np.ndarray, vector: np.ndarray) -> np.ndarray:
    """For each input, `vector` times the symmetric `matrix` with each entry multiplied by (u − u′)²."""
    return u**2 * (vector @ matrix) - 2 * u * ((u * vector) @ matrix) + (u**2 * vector) @ matrix


def _score(whitener: np.ndarray, fitted: np.ndarray) -> np.ndarray:
    """K⁻¹ E[rrᵀ] K⁻¹ − K⁻¹."""
    solved = whitener.mT @ fitted
    score = solved @ solved.mT.copy()
    score -= whitener.mT @ whitener
    return score
