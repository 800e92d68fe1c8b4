"""The sequential scheme of Wang, Eugene and Dowling: the glass box alone, then kriging of its residuals."""

from dataclasses import replace

import numpy as np
import pandas as pd
from scipy.optimize import minimize

from bhmopt.calibration.gaussian_process import GaussianProcess
from bhmopt.calibration.hybrid import HybridModel
from bhmopt.calibration.posterior.likelihood import Observations, WhiteNoise
from bhmopt.calibration.problem import GlassBoxFit
from bhmopt.calibration.readings import Readings
from bhmopt.calibration.sampling.draws import sample
from bhmopt.errors import FitError
from bhmopt.gp.conditioning import by_position, misfit
from bhmopt.gp.given import LEAST_NOISE, GivenOutput, with_low_rank
from bhmopt.gp.kernels import correlation_and_decay, squared_distances
from bhmopt.numerics.multistart import find_modes
from bhmopt.storage import changed

_ALWAYS_EXACT = 100  # rows, whose 5,000 Pyomo terms are too few to be worth a low rank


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

    table = pd.DataFrame(theta, columns=list(posterior.glass_box.parameters))
    noise = []
    for output, block, likelihood in zip(
        readings.signature.outputs, posterior.blocks, likelihoods, strict=False
    ):
        sd = likelihood.sd(z[:, block] if likelihood.learned else z[:1, :0])
        noise.append(np.zeros(1) if kernel else sd**2)
        if likelihood.learned:
            table[f"noise_sd[{output}]"] = sd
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
