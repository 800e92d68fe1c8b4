"""The default posterior for the six shots, written out from its description and sampled from its prior."""

from functools import cache

import numpy as np
from scipy.special import expit, softmax

from models.ballistics import INPUT_BOUNDS, X, Y

COUNT = 60_000
#: The share of the shots that lie in line with their two nearest.
IN_LINE = 5 / 6


def parabola(x):
    return x[:, 0] ** 2 * np.sin(np.radians(2 * x[:, 1]))


def brute_force(new):
    """Weights, a draw of inv_g, and the response's mean and variance at `new`, for draws of the prior."""
    return _draws(tuple(map(tuple, new)))


@cache
def _draws(new):
    rng, y = np.random.default_rng(0), Y["y"].to_numpy()
    x = np.vstack([X.to_numpy(dtype=float), new])
    slope, data = parabola(x), slice(len(y))
    fitted = slope * (slope[data] @ y) / (slope[data] @ slope[data])
    s0 = np.sqrt(np.sum((y - fitted[data]) ** 2) / 5)
    u = (x - x[data].mean(axis=0)) / np.ptp(list(INPUT_BOUNDS.values()), axis=1)
    r = np.sqrt(
        5 * np.sum(((u[:, None] - u) / rng.lognormal(np.log(0.8), 0.7, (COUNT, 1, 1, 2))) ** 2, axis=3)
    )
    matern = (1 + r + r**2 / 3) * np.exp(-r)
    unabsorbed = np.eye(6) - np.outer(slope[data], slope[data]) / (
        slope[data] @ slope[data] + (s0 / 0.1) ** 2
    )
    covariance = 0.1**2 * np.outer(slope, slope)
    noise_sd = rng.lognormal(np.log(0.3 * s0), 1.5, COUNT)
    trust = 1 / (1 + (0.06 * (1 + (8 / 6) ** 2) * np.hypot(y.mean(), y.std(ddof=1)) / noise_sd) ** 4)
    for shape in (1, fitted / np.sqrt(np.mean(fitted[data] ** 2))):
        factor = shape * np.exp(4 * np.tanh(rng.normal(0, 2, (COUNT, 2)) @ u.T / 4))
        term = factor[:, :, None] * factor[:, None] * matern
        visible = np.sum(unabsorbed * term[:, data, data], axis=(1, 2)) / np.trace(unabsorbed) + trust
        covariance = (
            covariance + term * (rng.lognormal(np.log(0.7 * s0), 1.5, COUNT) ** 2 / visible)[:, None, None]
        )

    height = np.hypot((y - y.min()) / np.ptp(y), 0.01)
    white = (1 + rng.lognormal(-3, 3.5, (COUNT, 1)) * height) ** 2
    white = (white / white.mean(axis=1, keepdims=True))[:, None] * np.eye(6)
    along = x[data] / np.ptp(x[data], axis=0)
    distance = np.linalg.norm(along[:, None] - along, axis=2)
    share, slow = (
        0.99 * expit(rng.normal(-8 + 7 * IN_LINE, 4, (COUNT, 1, 1))),
        expit(rng.normal(0, 1.5, (COUNT, 1, 1))),
    )
    drift = (1 - slow) * np.exp(-distance / 0.04) + slow * np.exp(-distance / 0.2)
    noise = noise_sd[:, None, None] ** 2 * ((1 - share) * white + share * drift)

    whole, residuals = covariance[:, data, data] + noise, y - 0.05 * slope[data]
    precision = np.linalg.inv(whole)
    solved, across, own = precision @ residuals, covariance[:, 6:, data], 0.1**2 * slope[data]
    weights = softmax(-(solved @ residuals + np.linalg.slogdet(whole)[1]) / 2)
    inv_g = rng.normal(0.05 + solved @ own, np.sqrt(0.1**2 - precision @ own @ own))
    variances = np.diagonal(covariance[:, 6:, 6:] - across @ precision @ across.mT, axis1=1, axis2=2)
    return weights, inv_g, 0.05 * slope[6:] + (across @ solved[..., None])[..., 0], variances
