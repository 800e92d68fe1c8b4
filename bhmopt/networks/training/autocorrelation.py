"""How many neighbouring rows of a log tell the same thing, and so count as one."""

import numpy as np


def memory(values: np.ndarray) -> np.ndarray:
    """Each column's autocorrelation time τ = 1 + 2 Σₖ ρₖ, in rows, and at least 1.

    The sum runs over pairs of lags until one is lost in the noise, much as in Geyer (1992).
    """
    rows = len(values)
    power = abs(np.fft.rfft(values - values.mean(axis=0), 2 * rows, axis=0)) ** 2
    covariance = np.fft.irfft(power, axis=0)[: rows - rows % 2]
    pairs = (covariance[::2] + covariance[1::2]) / (covariance[0] + 1e-12 * rows)
    clear = np.logical_and.accumulate(pairs > 2 / np.sqrt(rows), axis=0)
    return np.maximum(2 * (pairs * clear).sum(axis=0) - 1, 1.0)


def input_memory(z: np.ndarray) -> float:
    """The rows that the inputs take to reach a new operating point: the median of their memories.

    A column that only rises or only falls is a sort key, a clock or a constant, and says nothing of it.
    """
    steps = np.diff(z, axis=0)
    wandering = (steps > 0).any(axis=0) & (steps < 0).any(axis=0)
    return float(np.median(memory(z[:, wandering]))) if wandering.any() else 1.0
