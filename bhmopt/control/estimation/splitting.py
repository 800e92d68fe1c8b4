"""A predictor's one-step noise, split by how long each part lasts.

The error of a step from one reading to the next is w + d + ε⁺ − Aε: white process noise w, a disturbance d
that decays by φ a step, and the sensor's noise ε at both ends. So its autocovariance is φ var(d) − A var(ε)
at lag 1, and φᵏ var(d) at each later lag k.
"""

from typing import NamedTuple

import numpy as np

# The lags that are fitted. A disturbance that outlasts them is a constant to a controller.
_LAGS = 12
_DECAYS = np.linspace(0.5, 0.99, 50)  # a quicker one is all but white, and lag 1 could not tell it from ε
# In standard errors: a part counts only if it is clearly there, and the sensor's is rounded down, as is safe.
_CLEAR, _ALLOWANCE = 3.0, 2.0
_LARGEST_SCORE = 5.0  # so that a few wild rows in the log do not set the correlations


class Shares(NamedTuple):
    """Variances for each output, as shares of its one-step noise."""

    sensor: np.ndarray
    disturbance: np.ndarray
    #: What the disturbance gains afresh in each step.
    drift: np.ndarray


def split_noise(scores: np.ndarray, own_slopes: np.ndarray) -> Shares:
    """From standardised errors (rows, outputs) in time order, and each output's slope A in its own state."""
    if (rows := len(scores)) < 4 * _LAGS:
        return Shares(*np.zeros((3, len(own_slopes))))
    errors = np.nan_to_num(scores - np.nanmedian(scores, axis=0))
    largest = _LARGEST_SCORE * np.quantile(np.abs(errors), 0.6827, axis=0)
    errors = errors.clip(-largest, largest)
    errors -= errors.mean(axis=0)
    products = np.array([(errors[lag:] * errors[: rows - lag]).sum(axis=0) for lag in range(_LAGS + 1)])
    first, *later = products[1:] / products[0].clip(1e-300)

    shapes = _DECAYS[:, None] ** np.arange(2, _LAGS + 1)
    norms = np.linalg.norm(shapes, axis=1)
    fits = shapes @ np.array(later) / norms[:, None]
    best, fit = fits.argmax(axis=0), fits.max(axis=0)
    disturbance = np.where(fit > _CLEAR / np.sqrt(rows), fit / norms[best], 0.0).clip(max=1.0)

    # Bartlett's standard error of a first autocorrelation.
    standard_error = np.sqrt((1 - 3 * first**2 + 4 * first**4) / rows)
    echo = np.sign(own_slopes) * (_DECAYS[best] * disturbance - first)
    sensor = np.where(echo > _CLEAR * standard_error, echo - _ALLOWANCE * standard_error, 0.0)
    sensor = np.minimum(sensor / np.abs(own_slopes).clip(1e-9), (1 - disturbance) / (1 + own_slopes**2))
    return Shares(sensor, disturbance, disturbance * (1 - _DECAYS[best] ** 2))
