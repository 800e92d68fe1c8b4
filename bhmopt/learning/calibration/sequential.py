"""The sequential scheme of Wang, Eugene and Dowling: the glass box alone, then kriging of its residuals."""

from dataclasses import replace

import numpy as np
import pandas as pd
from scipy.optimize import minimize

from bhmopt.errors import FitError
from bhmopt.learning.calibration.problem import GlassBoxFit
from bhmopt.learning.calibration.readings import Readings
from bhmopt.learning.posterior.likelihood import Observations, WhiteNoise
from bhmopt.learning.posterior.modes import find_modes
from bhmopt.learning.sampling.draws import sample
from bhmopt.predictors.hybrid import HybridModel
from bhmopt.predictors.kernels import correlation_and_decay, squared_distances
from bhmopt.predictors.process import JITTER, Process


def sequential_model(
    readings: Readings,
    fit: GlassBoxFit,
    kernel: str | None,
    sampler: str,
    draws: int,
    rng: np.random.Generator,
) -> HybridModel:
    """With no `kernel`, the first stage alone."""
    likelihoods = []
    for data, scale, known in zip(fit.data, fit.scales, readings.known, strict=True):
        # Here the noise stands for the whole misfit, so a known sensor noise goes to the kriging instead.
        if known is None or kernel:
            # After a perfect fit, the noise would shrink until rounding errors rule the likelihood.
            likelihoods.append(WhiteNoise(data, scale, learned=bool(scale > data.least_noise)))
        else:
            likelihoods.append(WhiteNoise(data, max(known, data.least_noise)))
    posterior = replace(fit.posterior, likelihoods=tuple(likelihoods))
    starts = np.pad(fit.points, ((0, 0), (0, posterior.dimension - fit.points.shape[1])))
    z, theta, diagnostics = sample(
        posterior, find_modes(posterior, starts, tolerance=0.02), sampler, draws, rng
    )

    table, errors = pd.DataFrame(theta, columns=list(posterior.glass_box.parameters)), []
    at_the_mean = posterior.residuals(theta.mean(axis=0, keepdims=True))
    for j, (output, likelihood) in enumerate(zip(readings.signature.outputs, likelihoods, strict=True)):
        sd = likelihood.sd(z[:, posterior.blocks[j]] if likelihood.learned else z[:1, :0])
        if likelihood.learned:
            table[f"noise_sd[{output}]"] = sd
        if kernel and not np.isfinite(at_the_mean[j]).all():
            raise FitError(
                "The glass box has no value at the parameters' posterior mean, where the sequential scheme "
                'takes its residuals. Use method="joint".'
            )
        residuals = replace(likelihood.data, y=at_the_mean[j][0])
        errors.append(krige(residuals, readings.spans, kernel, readings.known[j], rng) if kernel else sd**2)
    return HybridModel.of(readings.signature, posterior.glass_box, table, diagnostics, errors=tuple(errors))


def krige(
    data: Observations, spans: np.ndarray, kernel: str, noise_sd: float | None, rng: np.random.Generator
) -> Process:
    """Maximum-likelihood kriging with a constant mean, within PySMO's bounds.

    Those are 1e-3 to 1e3 for each weight (span / length scale)² / 2, and 1e-6 to 0.1 for noise / variance.
    """
    scale, offset, repeats = data.spread, data.y.mean(), data.total - len(data.y)
    bounds = np.log([*[(2e3**-0.5, 2e-3**-0.5)] * len(spans), (1e-4, 1e4), (1e-3, 0.1**0.5)])

    def process(variables: np.ndarray) -> Process:
        """The variables are the mean, and the logs of the length scales, of sd and of noise / sd."""
        *lengths, sd, ratio = np.exp(variables[1:])
        variance = np.array([scale * sd]) ** 2
        noise = JITTER * variance + (variance * ratio**2 if noise_sd is None else noise_sd**2)
        mean = float(offset + scale * variables[0])
        return Process(
            kernel, data.x, data.counts, data.y[None], (spans * lengths)[None], variance, noise, mean
        )

    def objective(variables: np.ndarray) -> tuple[float, np.ndarray]:
        """Minus the log likelihood, whose slope in K is (ααᵀ − K⁻¹) / 2, with α = K⁻¹r."""
        own = process(variables)
        variance, noise = own.variance[0], own.noise_variance[0]
        factor = own.inverse_factors[0] / np.sqrt(variance)
        whitened = (data.y - own.prior_mean) @ factor
        alpha, scatter = factor @ whitened, data.scatters.sum() / noise
        score, r2 = (
            np.outer(alpha, alpha) - factor @ factor.T,
            squared_distances(data.x, own.length_scales)[0],
        )
        correlations, decay = correlation_and_decay(kernel, r2)
        by_r2, u = (
            variance * score * decay,
            (data.x - data.x.mean(axis=0)) / own.length_scales,
        )
        by_lengths = by_r2.sum(axis=1) @ u**2 - np.sum(u * (by_r2 @ u), axis=0)
        by_noise = noise * np.diag(score) @ (1 / data.counts) + scatter - repeats
        with_sd = 1 if noise_sd is None else JITTER * variance / noise
        by_sd = variance * np.sum(score * correlations) + with_sd * by_noise
        by_ratio = by_noise * (1 - JITTER * variance / noise) * (noise_sd is None)
        value = (whitened @ whitened + scatter + repeats * np.log(noise / scale**2)) / 2
        return value - np.log(scale * np.diag(factor)).sum(), -np.r_[
            scale * alpha.sum(), by_lengths, by_sd, by_ratio
        ]

    starts = [
        np.array([0, *rng.uniform(-2, 0.7, len(spans)), 0, rng.uniform(*bounds[-1])])
        for _ in range(10 if len(data.y) <= 100 else 3)
    ]
    fits = [minimize(objective, start, jac=True, bounds=[(None, None), *bounds]) for start in starts]
    return process(min(fits, key=lambda fit: fit.fun).x).with_low_rank()
