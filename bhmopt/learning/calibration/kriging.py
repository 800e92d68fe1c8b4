"""The pieces of the sequential scheme of Wang, Eugene and Dowling: its noise prior and its kriging."""

from dataclasses import replace

import numpy as np
from scipy.optimize import minimize

from bhmopt.learning.posterior.likelihood import Discrepancy, Observations, WhiteNoise
from bhmopt.predictors.process import Process


class GammaNoise(WhiteNoise):
    """Noise whose precision is Gamma(0.25, rate 0.002 s₀²).

    The paper's rate is 2.5 m², which this equals on its data to 7%, whatever the units.
    """

    def log_prior(self, z: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        width = self.width[self.free]
        penalty = 0.002 * np.exp(-2 * width * z)
        return np.sum(-0.5 * width * z - penalty, axis=1), width * (2 * penalty - 0.5)


def krige(
    data: Observations, spans: np.ndarray, kernel: str, noise_sd: float | None, rng: np.random.Generator
) -> Process:
    """Maximum-likelihood kriging with a constant mean, within PySMO's bounds.

    Those are 1e-3 to 1e3 for each weight (span / length scale)² / 2, and 1e-6 to 0.1 for noise / variance.
    """
    inputs, scale, offset = len(spans), data.spread, data.y.mean()
    likelihood = Discrepancy(data, np.log([*spans, scale, noise_sd or scale]), np.ones(inputs + 2), kernel)
    # The variables are the mean, the log length scales, log sd and log(noise / sd).
    to_logs = np.eye(inputs + 3)
    to_logs[-1, -2:] = 1 if noise_sd is None else 0
    bounds = np.log([*[(2e3**-0.5, 2e-3**-0.5)] * inputs, (1e-4, 1e4), (1e-3, 0.1**0.5)])

    def objective(variables: np.ndarray) -> tuple[float, np.ndarray]:
        mean, *logs = to_logs @ variables
        residuals = data.y[None] - offset - scale * mean
        value, gradient, _ = likelihood.derivatives(
            residuals, np.full((*residuals.shape, 1), scale), np.array([logs])
        )
        return -value[0] - data.counts.sum() * np.log(scale), -gradient[0] @ to_logs

    starts = [
        np.array([0, *rng.uniform(-2, 0.7, inputs), 0, rng.uniform(*bounds[-1])])
        for _ in range(10 if len(data.y) <= 100 else 3)
    ]
    fits = [minimize(objective, start, jac=True, bounds=[(None, None), *bounds]) for start in starts]
    mean, *logs = to_logs @ min(fits, key=lambda fit: fit.fun).x
    return replace(
        likelihood.error(data.y[None], np.array([logs])), prior_mean=float(offset + scale * mean)
    ).with_low_rank()
