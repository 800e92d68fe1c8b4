"""The residuals' Gaussian process given the data, as numbers or as Pyomo expressions."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np
from scipy.linalg import solve_triangular

from bhmopt.expressions import NUMBERS, Algebra
from bhmopt.gp.arrays import batches, stacked
from bhmopt.gp.conditioning import pivots
from bhmopt.gp.covariance import JITTER, Hyperparameters, OutputRows, walk
from bhmopt.gp.edges import EdgeReadings
from bhmopt.gp.kernels import correlation, correlations_between
from bhmopt.gp.limits import MAX_RANK, check_terms
from bhmopt.gp.whitening import (
    Whitening,
    by_set,
    dense_whitening,
    noise_whitening,
    output_slices,
)
from bhmopt.predictors.gaussians import Gaussians, mixture_moments
from bhmopt.storage import Caching, stored

AVERAGE_RUN = -1
# The root mean square change in standard deviations that a lower rank may bring.
_RANK_TOLERANCE = 0.015
# Each rank that is tried has 1.5 times the terms of the one before.
_RANK_STEP = 1.22
# Below this rank the exact variance is as quick to build and solve.
_LEAST_RANK = 16
# Support rows are chosen among this many, which bounds the cost of choosing.
_CANDIDATE_ROWS = 3 * MAX_RANK


class _Chosen(NamedTuple):
    """Some members, the sets of hyperparameters that they have, and each one's position among those."""

    members: np.ndarray
    sets: np.ndarray
    position: np.ndarray
    #: Those sets, for each output.
    hyperparameters: list[Hyperparameters]

    def by_member(self, by_set: np.ndarray) -> np.ndarray:
        return by_set if len(by_set) == 1 else by_set[self.position]


@stored(
    "ResidualModel",
    "kernel outputs centre spans hyperparameters rows residuals sets noise_correlation conditions_jointly "
    "reference variance_limits supports run edges time",
)
@dataclass(frozen=True, eq=False)
class ResidualModel(Caching):
    """For each member, with K the data's covariance and k(x) the response's covariance with the data:

        mean(x) = k(x)ᵀ K⁻¹ residuals,      covariance(x, x′) = prior(x, x′) − k(x)ᵀ K⁻¹ k(x′).

    Members that share a set of hyperparameters share k and the covariance, and differ in their residuals.

    A new run scatters about the average of the R runs in the data. So k holds 1/R of each run's own effect,
    and the prior holds that effect's variance 1/R times for their average, and 1 + 1/R times for the scatter.
    Without that average, a new run would lose whatever the runs' effects had traded with the glass box.
    """

    #: None if the residuals are white noise alone.
    kernel: str | None
    outputs: tuple[str, ...]
    #: u = (x − centre) / spans, where a categorical input is a column for each level.
    centre: np.ndarray
    spans: np.ndarray
    hyperparameters: Hyperparameters
    rows: tuple[OutputRows, ...]
    #: (members, residuals), or one row that all sets share. Empty for white noise.
    residuals: np.ndarray
    #: Each member's set. If None, the model is one Gaussian with the moments of all sets together.
    sets: np.ndarray | None
    #: Between the outputs' noise; None if there is none.
    noise_correlation: np.ndarray | None
    #: Whether K includes it.
    conditions_jointly: bool
    #: The glass box's parameters for `OutputRows.shape`, if any output has one.
    reference: np.ndarray | None
    #: The variance of a logarithm levels off here, since the mean grows as its exponential. Else infinite.
    variance_limits: np.ndarray
    #: For each output, None or the (sets, rank) rows whose k alone enters the covariance: `with_low_rank`.
    supports: tuple[np.ndarray | None, ...]
    #: The run that predictions continue; None for a new one, and `AVERAGE_RUN` for what new ones share.
    run: int | None = None
    #: Readings that were left out although no row beyond them could show that they are wrong.
    edges: EdgeReadings | None = None
    #: The time of predictions, on the scale of `OutputRows.times`. If None, it is a last column of x.
    time: float | None = 0.0

    def summary(self, inputs: Sequence[str], *, runs: bool) -> dict[str, np.ndarray]:
        """Each set's main hyperparameters in physical units. An sd is a root mean square over the data."""
        columns: dict[str, np.ndarray] = {}
        for j, (output, rows) in enumerate(zip(self.outputs, self.rows, strict=True)):
            h = self.hyperparameters[:, j]
            if self.kernel is not None:
                lengths = zip(inputs, (h.lengths * self.spans).T, strict=True)
                columns |= {f"length_scale[{output},{name}]": own for name, own in lengths}
                variance = np.sum(h.factors(rows.u, rows.shape) ** 2, axis=1).mean(axis=1)
                if h.amplitudes.any():
                    columns[f"discrepancy_sd[{output}]"] = np.sqrt(variance)
                if runs:
                    columns[f"run_sd[{output}]"] = np.sqrt(h.run_sds**2 @ [1, np.mean(rows.shape**2)])
            columns[f"noise_sd[{output}]"] = h.noise_sd
        return columns

    @cached_property
    def whitening(self) -> Whitening:
        shared = self.noise_correlation if self.conditions_jointly else None
        if self.kernel is None and self.rows[0].known is None:
            return noise_whitening(self.hyperparameters, self.rows, shared)
        # With no kernel the amplitudes are zero, so any will do.
        return dense_whitening(self.kernel or "matern52", self.hyperparameters, self.rows, shared)

    def with_changes(self, **changes: Any) -> "ResidualModel":
        """A copy that differs in nothing that K depends on, and so keeps its factorisation."""
        twin = replace(self, **changes)
        vars(twin).update(whitening=self.whitening)
        if changes.keys() == {"time"}:
            vars(twin).update(_weights=self._weights, _support_factors=self._support_factors)
        return twin

    def continuing(self, run: int) -> "ResidualModel":
        if not self.hyperparameters.run_sds.any():
            return self
        # A run's own rows all matter to it, and the supports were chosen without them in mind.
        return self.with_changes(run=run, supports=(None,) * len(self.rows))

    def gaussians(
        self,
        x: np.ndarray,
        base: Any,
        reference: np.ndarray | None,
        members: np.ndarray | None,
        xp: Algebra = NUMBERS,
    ) -> Gaussians:
        """The Gaussians of `base` (members, points, outputs) plus the residual.

        `reference` is the glass box at the reference parameters, as (points, outputs).
        """
        chosen = self._chosen(members)
        x, times = self._split(x)
        mean = base
        covariance = np.zeros((1, 1, len(self.rows), len(self.rows)))
        if self.kernel is not None:
            if xp.symbolic:
                check_terms(
                    len(x) * len(chosen.sets) * sum(int(np.count_nonzero(f[0])) for f in self._factors)
                )
            u = xp.named("scaled_input", (x - self.centre) / self.spans)
            # The factors are read once for each batch, so large ones want many points at a time.
            size = 1 if xp.symbolic else min(len(chosen.sets) * len(self.rows[0].u) // 4, 400)
            shapes = self._shapes(reference, len(x), xp)
            parts = [
                self._formula(u[part], times[part], [shape[part] for shape in shapes], chosen, xp)
                for part in batches(len(x), size)
            ]
            offset, covariance = parts[0] if len(parts) == 1 else map(np.hstack, zip(*parts, strict=True))
            mean = base + offset
            covariance = chosen.by_member(covariance)
        if self.edges is not None:
            variances = self.edges.covariance(x[:, None], len(self.rows), xp)[..., 0]
            covariance = covariance + variances * np.eye(len(self.rows))
        mean = xp.named("hybrid_mean", mean)
        noise = None if xp.symbolic else self._fixed_noise
        if noise is None:
            noise = self._noise(mean, chosen.sets[chosen.position], xp)
        gaussians = Gaussians(mean, covariance, noise)
        return gaussians if self.sets is not None else _as_one(gaussians, xp)

    def response_covariance(
        self, x: np.ndarray, reference: np.ndarray | None, members: np.ndarray | None, xp: Algebra = NUMBERS
    ) -> np.ndarray:
        """As `Predictor.response_covariance`, with all points in one run. `reference` has a row for each."""
        x, times = self._split(x)
        groups, points, _ = x.shape
        if self.kernel is None:
            return np.zeros((1, groups, len(self.rows), points, points))
        chosen = self._chosen(members)
        u = xp.named("scaled_input", (x - self.centre) / self.spans)
        flat = u.reshape(groups * points, -1)
        parts = []

        def products(features: np.ndarray) -> np.ndarray:
            grouped = features.reshape(len(features), groups, points, -1)
            return xp.matmul(grouped, grouped.mT)

        for j, shape in enumerate(self._shapes(reference, len(flat), xp)):
            h = chosen.hyperparameters[j]
            k, _, whitened = self._against_data(j, chosen, flat, times.ravel(), shape, xp)
            prior = products(xp.named("tilt", h.factors(flat, shape, xp)).mT)
            correlations = correlations_between(self.kernel, u, u, h.lengths, xp)
            correlations = correlations + max(self.rows[j].margin, 2 * JITTER) * np.eye(points)
            prior = prior * correlations + h.mean_sd[:, None, None, None] ** 2
            if h.run_sds.any():
                share = h.run_share[:, None, None, None]
                levels = products(h.run_factors(shape).mT) * self._run_weights(j)[1]
                prior = prior + levels * (1 - share + share * correlations)
            if self.time != 0:
                walked = walk(times[..., None], times[:, None])
                prior = prior + products(h.walk_factors(flat, shape)) * walked
            left = prior - products(xp.named("whitened", whitened))
            if self.sets is None:
                means = xp.named("set_mean", xp.matmul(k, self._weights[j][:, :, None]))
                gaps = (means - xp.sum(means, axis=0) / len(means)).astype(means.dtype)
                left = xp.sum(left + products(gaps), axis=0)[None] / len(chosen.sets)
            parts.append(left)
        covariance = np.stack(parts, axis=2)
        if self.edges is not None:
            covariance = covariance + self.edges.covariance(x, len(self.rows), xp)
        return chosen.by_member(covariance)

    def with_low_rank(self, probes: np.ndarray) -> "ResidualModel":
        """This model with as few terms in its covariance as keep it right at the scaled inputs `probes`.

        The exact covariance has rows²/2 terms. Here k(x) is replaced in it by its projection on the kernels
        of a few support rows. What those cannot represent keeps its prior variance. The mean stays exact.
        """
        # Conditioning jointly multiplies the terms by the number of outputs.
        most = MAX_RANK / math.sqrt(len(self.rows) if self.conditions_jointly else 1)
        supports = [self._support(j, probes, int(most)) for j in range(len(self.rows))]
        return self.with_changes(supports=tuple(supports))

    @property
    def _set_of_member(self) -> np.ndarray:
        return np.arange(len(self.hyperparameters)) if self.sets is None else self.sets

    def _chosen(self, members: np.ndarray | None) -> _Chosen:
        if members is None or self.sets is None:
            return self._all_members
        return self._choose(members)

    def _choose(self, members: np.ndarray) -> _Chosen:
        sets, position = np.unique(self._set_of_member[members], return_inverse=True)
        return _Chosen(
            members, sets, position, [self.hyperparameters[sets, j] for j in range(len(self.rows))]
        )

    @cached_property
    def _all_members(self) -> _Chosen:
        return self._choose(np.arange(len(self._set_of_member)))

    def _shapes(self, reference: np.ndarray | None, points: int, xp: Algebra) -> list[np.ndarray]:
        return [
            np.ones(points)
            if reference is None or rows.shape_scale is None
            else xp.named("shape", reference[:, j] / rows.shape_scale)
            for j, rows in enumerate(self.rows)
        ]

    def _split(self, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The inputs and the time of each point."""
        return (x[..., :-1], x[..., -1]) if self.time is None else (x, np.full(x.shape[:-1], self.time))

    def _against_data(
        self, j: int, chosen: _Chosen, u: np.ndarray, times: np.ndarray, shape: np.ndarray, xp: Algebra
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Output j's k and prior variance, and Fᵀk, whose squares are what the data explain."""
        rows, h, support, sets = self.rows[j], chosen.hyperparameters[j], self.supports[j], chosen.sets
        k, prior = self._covariances(j, h, u, shape, xp)
        terms = k if support is None else np.take_along_axis(k, support[sets, None, :], axis=2)
        if self.time != 0:
            own = xp.named("walk_factor", h.walk_factors(u, shape))
            shared = xp.matmul(own, h.walk_factors(rows.u, rows.shape).mT) * walk(times[:, None], rows.times)
            k = xp.named("gp_kernel", k + shared)
            prior = prior + walk(times, times) * _row_sums(own**2, xp)
            terms = k if support is None else np.dstack([terms, shared if self.time is None else own])
        factor = self._factors[j]
        return k, prior, xp.matmul(terms, factor if len(sets) == len(factor) else factor[sets])

    def _formula(
        self, u: np.ndarray, times: np.ndarray, shapes: Sequence[np.ndarray], chosen: _Chosen, xp: Algebra
    ) -> tuple[np.ndarray, np.ndarray]:
        """The means of the `chosen` members, and the covariances of their sets."""
        members, sets, position, _ = chosen
        kind = object if xp.symbolic else float
        count = len(self.rows)
        mean: np.ndarray = np.empty((len(members), len(u), count), dtype=kind)
        covariance: np.ndarray = np.zeros((len(sets), len(u), count, count), dtype=kind)
        whitened = []
        for j, weights in enumerate(self._weights):
            k, prior, explained = self._against_data(j, chosen, u, times, shapes[j], xp)
            if len(sets) == len(members):
                mean[..., j] = xp.matmul(k[position], weights[members, :, None])[..., 0]
            else:
                for place, draws in by_set(position):
                    mean[draws, :, j] = xp.matmul(weights[members[draws]], k[place].T)
            whitened.append(xp.named("whitened", explained) if self.conditions_jointly else explained)
            covariance[..., j, j] = prior - _row_sums(whitened[j] ** 2, xp)
        for j, i in combinations(range(count * self.conditions_jointly), 2):
            covariance[..., j, i] = covariance[..., i, j] = -_row_sums(whitened[j] * whitened[i], xp)
        covariance = xp.named("gp_covariance", covariance)
        for j in self._logarithms:
            shrink = (1 + (covariance[..., j, j] / self.variance_limits[j]) ** 2) ** -0.25
            shrink = xp.named("gp_shrinkage", shrink)[..., None]
            others = slice(None) if self.conditions_jointly else slice(j, j + 1)
            covariance[..., j, others] *= shrink
            covariance[..., others, j] *= shrink
        return mean, covariance

    def _covariances(
        self, j: int, h: Hyperparameters, u: np.ndarray, shape: np.ndarray, xp: Algebra = NUMBERS
    ) -> tuple[np.ndarray, np.ndarray]:
        """Output j's k, as (sets, points, rows), and its prior variance, as (sets, points)."""
        rows = self.rows[j]
        gaps = xp.named("squared_gap", (u.T[:, :, None] - rows.u.T[:, None, :]).reshape(u.shape[1], -1) ** 2)
        r2 = xp.matmul(h.lengths**-2.0, gaps).reshape(len(h), len(u), -1)
        correlations = correlation(str(self.kernel), r2, xp)
        if self._is_stationary:
            variance = h.amplitudes[:, :1] ** 2
            return xp.named("gp_kernel", variance[..., None] * correlations), (1 + rows.margin) * variance
        factors = xp.named("tilt", h.factors(u, shape, xp))
        sizes = xp.matmul(factors.swapaxes(1, 2), h.factors(rows.u, rows.shape))
        prior = factors[:, 0] ** 2 + factors[:, 1] ** 2
        if h.run_sds.any():
            (of_rows, times), own = self._run_weights(j), h.run_factors(shape)
            levels = xp.matmul(own.swapaxes(1, 2), h.run_factors(rows.shape) * of_rows)
            levels, share = xp.named("run_level", levels), h.run_share[:, None, None]
            k = (sizes + share * levels) * correlations + (1 - share) * levels
            prior = prior + times * (own[:, 0] ** 2 + own[:, 1] ** 2)
        else:
            k = sizes * correlations
        prior = (1 + rows.margin) * prior
        if h.mean_sd.any():
            k, prior = k + h.mean_sd[:, None, None] ** 2, prior + h.mean_sd[:, None] ** 2
        return xp.named("gp_kernel", k), prior

    def _run_weights(self, j: int) -> tuple[np.ndarray, float]:
        """How much of the runs' own covariance the predicted run shares with each row, and has itself."""
        rows = self.rows[j]
        if self.run in (None, AVERAGE_RUN):
            return np.full(len(rows.u), 1 / rows.run_count), (self.run is None) + 2 / rows.run_count
        return 1.0 * (rows.runs == self.run), 1.0

    def _noise(self, mean: np.ndarray, sets: np.ndarray, xp: Algebra) -> np.ndarray:
        """White noise and drift together, since neither repeats."""
        h, sds = self.hyperparameters, []
        for j, rows in enumerate(self.rows):
            sd = h.noise_sd[sets if np.ptp(h.noise_sd[:, j]) else [0], j, None]
            if h.growth[:, j].any():
                drift = h.drift_shares[sets, j].sum(axis=1)[:, None]
                grown = rows.growth_factor(h.growth[sets, j], mean[..., j], xp)
                sd = sd * xp.sqrt(drift + (1 - drift) * grown**2)
            sds.append(sd)
        sd = xp.named("noise_sd", stacked(sds, xp))
        if self.noise_correlation is None:
            return Gaussians.independent(mean, sd[:1, :1], sd**2).noise_covariance
        return xp.named("noise_covariance", sd[..., :, None] * sd[..., None, :] * self.noise_correlation)

    @cached_property
    def _fixed_noise(self) -> np.ndarray | None:
        """The noise's covariance, if it is the same for every member and point."""
        h = self.hyperparameters
        if len(h) > 1 or h.growth.any():
            return None
        return self._noise(np.zeros((1, 1, len(self.rows))), np.zeros(1, dtype=int), NUMBERS)

    @cached_property
    def _logarithms(self) -> list[int]:
        """The outputs whose variance levels off."""
        return np.flatnonzero(np.isfinite(self.variance_limits)).tolist()

    @cached_property
    def _is_stationary(self) -> bool:
        """Whether the prior is a₁² · correlation alone, as it is with given hyperparameters."""
        h = self.hyperparameters
        return not (h.tilts.any() or h.amplitudes[..., 1].any() or h.run_sds.any() or h.mean_sd.any())

    @cached_property
    def _weights(self) -> list[np.ndarray]:
        """K⁻¹ residuals, as (members, rows) for each output."""
        sets = self._set_of_member
        weights = self.whitening.solved(
            np.broadcast_to(self.residuals, (len(sets), self.residuals.shape[1])), sets
        )
        return [weights[:, part] for part in output_slices(self.rows)]

    def _exact_factor(self, j: int) -> np.ndarray:
        """F, such that the data explain |Fᵀk|² of output j's variance."""
        if self.conditions_jointly:
            return self.whitening.factors[0][:, 0, :, output_slices(self.rows)[j]].mT
        return self.whitening.factors[j][:, 0].mT

    @cached_property
    def _support_factors(self) -> list[np.ndarray]:
        """The same for k at the supports."""
        factors = []
        for j, support in enumerate(self.supports):
            factors.append(self._exact_factor(j))
            if support is not None:
                root, features = self._features(j, support)
                factors[j] = _solve_lower(root, features @ factors[j], trans="T")
        return factors

    @cached_property
    def _factors(self) -> list[np.ndarray]:
        """Those, followed by the walk's, which stays exact. They are triangular, which halves the terms."""
        factors = list(self._support_factors)
        for j, rows in enumerate(self.rows):
            if self.supports[j] is not None and self.time != 0:
                of_walk = self._exact_factor(j)
                if self.time is not None:
                    loadings = self.hyperparameters[:, j].walk_factors(rows.u, rows.shape).mT
                    of_walk = loadings * walk(self.time, rows.times) @ of_walk
                factors[j] = np.concatenate([factors[j], of_walk], axis=1)
        if self.time is None or all(support is None for support in self.supports):
            return factors
        if self.conditions_jointly:
            ends = np.cumsum([factor.shape[1] for factor in factors])
            return np.split(_triangular(np.concatenate(factors, axis=1)), ends[:-1], axis=1)
        return [f if own is None else _triangular(f) for f, own in zip(factors, self.supports, strict=True)]

    def _features(self, j: int, support: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """L, with LLᵀ the kernel on the `support`, and L⁻¹ times the kernel between it and all rows."""
        rows, h = self.rows[j], self.hyperparameters[:, j]
        across = np.concatenate(
            [self._covariances(j, h[[s]], rows.u[own], rows.shape[own])[0] for s, own in enumerate(support)]
        )
        square = np.take_along_axis(across, support[:, None, :], axis=2)
        identity = np.eye(support.shape[1])
        root = np.linalg.cholesky(square * (1 + rows.jitter * identity) + 1e-300 * identity)
        return root, _solve_lower(root, across)

    def _support(self, j: int, probes: np.ndarray, most: int) -> np.ndarray | None:
        rows, h = self.rows[j], self.hyperparameters[:, j]
        if len(rows.u) <= 1.5 * _LEAST_RANK:
            return None
        if not (h.amplitudes.any() or h.run_sds.any()):
            return np.zeros((len(h), 1), dtype=int)
        among = np.unique(np.linspace(0, len(rows.u) - 1, _CANDIDATE_ROWS).astype(int))
        kernels = rows.response(str(self.kernel), h, 1 / rows.run_count, among)
        order = [pivots(matrix)[0] for matrix in kernels]
        support = among[np.array(order)[:, :most]]
        k, prior = self._covariances(j, h, probes, rows.nearest_shape(probes))
        exact = prior - np.sum((k @ self._exact_factor(j)) ** 2, axis=2)
        rank = _LEAST_RANK
        # A low rank is usually enough, and far cheaper to try than the highest.
        for top in (3 * _LEAST_RANK, most):
            root, features = self._features(j, support[:, :top])
            at_probes = _solve_lower(root, np.take_along_axis(k, support[:, None, :top], axis=2).mT).mT
            features = features @ self._exact_factor(j)
            while rank < min(top, most, len(rows.u) / _RANK_STEP):
                variance = prior - np.sum((at_probes[..., :rank] @ features[:, :rank]) ** 2, axis=2)
                if (
                    np.mean((variance.mean(axis=0) / exact.mean(axis=0) - 1) ** 2)
                    < (2 * _RANK_TOLERANCE) ** 2
                ):
                    return support[:, :rank]
                rank = math.ceil(_RANK_STEP * rank)
            if rank >= len(rows.u) / _RANK_STEP:
                break
        return support if len(rows.u) > most else None


def _solve_lower(roots: np.ndarray, sides: np.ndarray, trans: str = "N") -> np.ndarray:
    """`solve_triangular` for each set. SciPy takes a stack of matrices only from 1.16 on."""
    return np.array([solve_triangular(*pair, trans, lower=True) for pair in zip(roots, sides, strict=True)])


def _triangular(factors: np.ndarray) -> np.ndarray:
    """Triangular matrices T with TTᵀ = FFᵀ."""
    return np.linalg.qr(factors.mT).R.mT


def _row_sums(values: np.ndarray, xp: Algebra) -> np.ndarray:
    return xp.matmul(values, np.ones((1, values.shape[2], 1)))[..., 0] if xp.symbolic else values.sum(axis=2)


def _as_one(gaussians: Gaussians, xp: Algebra) -> Gaussians:
    """The one Gaussian with the moments of equally weighted members."""
    count, _, outputs = gaussians.mean.shape
    mean, between, within, noise = mixture_moments(
        gaussians, np.full(count, 1 / count), np.zeros(outputs, dtype=bool), True, xp
    )
    # The outputs' hyperparameters are independent, so any covariance between their means is chance.
    covariance = np.where(np.eye(outputs, dtype=bool), between + within, within)
    return Gaussians(mean[None], xp.named("gp_covariance", covariance[None]), xp.named("noise", noise[None]))
