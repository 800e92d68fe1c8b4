"""The sequential scheme of Wang, Eugene and Dowling: the glass box alone, then kriging of its residuals."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd
from scipy.optimize import minimize
from scipy.special import gammaincinv
from scipy.stats import rankdata

from bhmopt.calibration.gaussian_process import GaussianProcess
from bhmopt.calibration.hybrid import HybridModel
from bhmopt.calibration.posterior.conditional import Conditional
from bhmopt.calibration.posterior.likelihood import Observations
from bhmopt.calibration.problem import GlassBoxFit
from bhmopt.calibration.readings import Readings
from bhmopt.calibration.sampling.draws import sample
from bhmopt.errors import FitError
from bhmopt.gp.conditioning import by_position, misfit
from bhmopt.gp.given import LEAST_NOISE, GivenOutput, with_low_rank
from bhmopt.gp.kernels import correlation_and_decay, squared_distances
from bhmopt.gp.whitening import Whitening
from bhmopt.numerics.quadrature import spread_points
from bhmopt.storage import changed

_ALWAYS_EXACT = 100  # rows, whose 5,000 Pyomo terms are too few to be worth a low rank
_NOISE_SETS = 64  # as many as the chains can carry
_WIDENING = 0.8  # the sets are spread as by this share of the data, to reach the posterior's tails


def sequential_model(
    readings: Readings,
    fit: GlassBoxFit,
    kernel: str | None,
    sampler: str,
    draws: int,
    rng: np.random.Generator,
) -> HybridModel:
    """With no `kernel`, the first stage alone."""
    # Here the noise stands for the whole misfit, so a known sensor noise goes to the kriging instead.
    posterior, sds = _with_noise_sets(fit, [None if kernel else known for known in readings.known])
    z, sets, diagnostics = sample(posterior, fit.points, sampler, draws, rng)
    theta = posterior.parameters(z)[0]
    table = pd.DataFrame(theta, columns=list(posterior.glass_box.parameters))
    noise = []
    for output, sd in zip(readings.signature.outputs, sds, strict=True):
        if np.ptp(sd):
            table[f"noise_sd[{output}]"] = sd[sets]
        noise.append(np.zeros(1) if kernel else sd[sets if np.ptp(sd) else [0]] ** 2)
    hybrid = HybridModel.of(
        readings.signature, posterior.glass_box, table, diagnostics, noise_variances=tuple(noise)
    )
    if kernel is None:
        return hybrid
    at_the_mean = posterior.residuals(theta.mean(axis=0, keepdims=True))
    if not np.isfinite(np.hstack(at_the_mean)).all():
        raise FitError(
            "The glass box has no value at the parameters' posterior mean, where the sequential scheme "
            'takes its residuals. Use method="joint".'
        )
    outputs = [
        krige(replace(data, y=residuals[0]), readings.spans, kernel, known, rng)
        for data, residuals, known in zip(fit.data, at_the_mean, readings.known, strict=True)
    ]
    gp = GaussianProcess.of_given(replace(readings.signature, log_outputs=()), outputs)
    if max(len(output.x) for output in outputs) > _ALWAYS_EXACT:
        gp = changed(gp, residual_model=with_low_rank(gp.residual_model, readings.probes()))
    return changed(hybrid, discrepancy=gp)


def _with_noise_sets(fit: GlassBoxFit, known: Sequence[float | None]) -> tuple[Conditional, np.ndarray]:
    """The posterior, with its noise integrated over a few sets, and their sds as (outputs, sets).

    A precision's prior is Gamma(0.25, rate 0.002 s₀²). The paper's rate is 2.5 m², which this equals on its
    data to 7%, in any units.
    """
    # After a perfect fit, the noise would shrink until rounding errors rule the likelihood.
    learned = [
        sd is None and scale > data.least_noise
        for sd, scale, data in zip(known, fit.scales, fit.data, strict=True)
    ]
    count = _NOISE_SETS if any(learned) else 1
    levels = (rankdata(spread_points(count, len(known)), axis=0) - 0.5) / count
    sds = np.empty((len(known), count))
    offsets = np.zeros(count)
    for j, (data, residuals) in enumerate(
        zip(fit.data, fit.posterior.residuals(fit.optima[:1]), strict=True)
    ):
        if not learned[j]:
            sds[j] = max(known[j] or 0, data.least_noise)
            continue
        squares = data.sum_of_squares(residuals[0])
        prior_rate = 0.002 * fit.scales[j] ** 2
        # The sets are quantiles of a linear model's posterior, and the offsets weight them exactly.
        shape = _WIDENING * (0.25 + squares / fit.scales[j] ** 2 / 2)
        rate = _WIDENING * (prior_rate + squares / 2)
        precision = gammaincinv(shape, levels[:, j]) / rate
        offsets += (0.25 + data.total / 2 - shape) * np.log(precision)
        offsets -= (prior_rate + data.scatters.sum() / 2 - rate) * precision
        sds[j] = precision**-0.5
    scales = np.hstack([np.sqrt(data.counts) / sd[:, None] for data, sd in zip(fit.data, sds, strict=True)])
    whitening = Whitening((np.arange(scales.shape[1])[:, None],), (scales[..., None, None],))
    plain = fit.posterior
    parts = plain.glass_box, plain.x, plain.priors, plain.columns, plain.data
    return Conditional(*parts, whitening, np.zeros((count, len(plain.priors))), offsets, is_capped=False), sds


def krige(
    data: Observations, spans: np.ndarray, kernel: str, noise_sd: float | None, rng: np.random.Generator
) -> GivenOutput:
    """Maximum-likelihood kriging with a constant mean, within PySMO's bounds.

    Those are 1e-3 to 1e3 for each weight (span / length scale)² / 2, and 1e-6 to 0.1 for noise / variance.
    """
    scale = data.spread
    repeats = data.total - len(data.y)
    bounds = np.log([*[(2e3**-0.5, 2e-3**-0.5)] * len(spans), (1e-4, 1e4), (1e-3, 0.1**0.5)])

    def hyperparameters(variables: np.ndarray) -> tuple[float, np.ndarray, float, float]:
        """The variables are the mean, and the logs of the length scales, of sd and of noise / sd."""
        *lengths, sd, ratio = np.exp(variables[1:])
        variance = (scale * sd) ** 2
        noise = LEAST_NOISE * variance + (variance * ratio**2 if noise_sd is None else noise_sd**2)
        return float(data.y.mean() + scale * variables[0]), spans * lengths, variance, noise

    def objective(variables: np.ndarray) -> tuple[float, np.ndarray]:
        """Minus the log likelihood of the rows' means and of the replicates about them, and its gradient."""
        mean, lengths, variance, noise = hyperparameters(variables)
        correlations, decay = correlation_and_decay(kernel, squared_distances(data.x, lengths[None])[0])
        covariance = variance * correlations + np.diag(noise / data.counts)
        value, by_residual, by_entry = misfit(covariance, data.y - mean)
        scatter = data.scatters.sum() / noise
        value += (scatter + repeats * np.log(noise)) / 2 - data.total * np.log(scale)
        u = (data.x - data.x.mean(axis=0)) / lengths
        by_lengths = -np.sum(u * by_position(variance * by_entry * decay, u), axis=0)
        by_noise = 2 * noise * np.diag(by_entry) @ (1 / data.counts) + repeats - scatter
        least = LEAST_NOISE * variance / noise
        by_sd = 2 * variance * np.sum(by_entry * correlations) + by_noise * (1 if noise_sd is None else least)
        by_ratio = by_noise * (1 - least) * (noise_sd is None)
        return value, np.r_[-scale * by_residual.sum(), by_lengths, by_sd, by_ratio]

    starts = [
        np.array([0, *rng.uniform(-2, 0.7, len(spans)), 0, rng.uniform(*bounds[-1])])
        for _ in range(10 if len(data.y) <= 100 else 3)
    ]
    fits = [minimize(objective, start, jac=True, bounds=[(None, None), *bounds]) for start in starts]
    mean, lengths, variance, noise = hyperparameters(min(fits, key=lambda fit: fit.fun).x)
    return GivenOutput(
        kernel, data.x, data.counts, data.y[None], lengths[None], np.r_[variance], np.r_[noise], mean
    )
