"""A quick stationary Gaussian process, which predicts each reading of an output from the others."""

import math

import numpy as np
from scipy.spatial.distance import cdist

from bhmopt.calibration.posterior.neighbours import neighbourhoods
from bhmopt.calibration.readings import Readings
from bhmopt.gp.kernels import correlation

# It takes this many rows at a time, and the best of these lengths and noise ratios.
_BLOCK, _LENGTHS, _RATIOS = 100, (0.2, 0.6, 2.0), np.logspace(-7, 2, 19)
#: With fewer distinct rows, none can be judged by the others.
LEAST_ROWS = 4


def left_out_errors(readings: Readings, residuals: np.ndarray, slopes: np.ndarray) -> np.ndarray:
    """How far each of the `residuals` (rows, outputs) lies from what the others predict."""
    errors = np.zeros(residuals.shape)
    for j in range(errors.shape[1]):
        smoother = Smoother(readings, j, residuals, slopes)
        errors[smoother.rows, j] = smoother(np.ones(len(smoother.rows), dtype=bool))[0]
    return errors


class Smoother:
    """A `Pilot` of output j's finite `residuals`. It may add any multiple of the glass box's `slopes`."""

    def __init__(self, readings: Readings, j: int, residuals: np.ndarray, slopes: np.ndarray) -> None:
        self.rows = np.flatnonzero(np.isfinite(residuals[:, j]))
        u = (readings.x - readings.x[0]) / (np.ptp(readings.x, axis=0) + 1e-300)
        # Copies of a row count once, and the order of the rows not at all.
        keys = np.column_stack([u, readings.runs, readings.times, readings.y[:, j]])[self.rows]
        _, self.first, self.copies = np.unique(keys, True, True, axis=0)
        rows = self.rows[self.first]
        self.values = residuals[rows, j]
        self.sd = readings.noise_sd[rows, j] / readings.known[j] if readings.known[j] else np.ones(len(rows))
        basis = np.nan_to_num(np.column_stack([np.ones(len(u)), slopes[:, j]]), posinf=0, neginf=0)
        self.blocks = []
        if len(rows) >= LEAST_ROWS:
            for block in neighbourhoods(u[rows], readings.runs[rows], math.ceil(len(rows) / _BLOCK)):
                own = rows[block]
                self.blocks.append(
                    (block, *_kernels(u[own], readings.runs[own], readings.times[own], basis[own]))
                )

    def __call__(self, kept: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        errors, sds = np.zeros(len(self.first)), np.ones(len(self.first))
        for block, kernels, free in self.blocks:
            sd = self.sd[block]
            values = (self.values[block] - np.median(self.values[block])) / sd
            # A block needs a few rows to go by, however odd they are.
            used = kept[self.first[block]] | (kept[self.first[block]].sum() < LEAST_ROWS - 1)
            errors[block], sds[block] = sd * _left_out(kernels / np.outer(sd, sd), free, values, used)
        return errors[self.copies.ravel()], sds[self.copies.ravel()]


def _kernels(u: np.ndarray, runs: np.ndarray, times: np.ndarray, basis: np.ndarray) -> tuple[np.ndarray, int]:
    """The kernels to choose from, and how many multiples of the `basis` they leave free."""
    r2 = cdist(u, u, "sqeuclidean") / max(1, u.shape[1] / 2)
    distances = [r2, r2 + (times[:, None] - times) ** 2] if times.any() else [r2]
    kernels = np.array(
        [correlation("matern52", each / length**2) for each in distances for length in _LENGTHS]
    )
    directions, sizes, _ = np.linalg.svd(
        basis / (np.linalg.norm(basis, axis=0) + 1e-300), full_matrices=False
    )
    directions = directions[:, sizes > 1e-6]
    trend = 1e3 * len(u) * directions @ directions.T
    return kernels * (1 + (runs[:, None] == runs)) / 2 + trend, directions.shape[1]


def _left_out(kernels: np.ndarray, free: int, values: np.ndarray, kept: np.ndarray) -> np.ndarray:
    """Each row's error and its sd, under the kernel and noise that make the `kept` rows likeliest."""
    levels, directions = np.linalg.eigh(kernels[:, kept][:, :, kept])
    variances = np.abs(levels) + _RATIOS[:, None, None]
    freedom = max(kept.sum() - free, 1)
    scales = np.sum((values[kept] @ directions) ** 2 / variances, axis=2) / freedom + 1e-300
    costs = freedom * np.log(scales) + np.log(variances).sum(axis=2)
    ratio, best = np.unravel_index(costs.argmin(), costs.shape)
    root = directions[best] / np.sqrt(variances[ratio, best])
    across = kernels[best][:, kept] @ root
    errors = values - across @ (values[kept] @ root)
    left = np.abs(np.diag(kernels[best]) - np.sum(across**2, axis=1)) + _RATIOS[ratio]
    left[kept] = 1 / np.sum(root**2, axis=1)
    errors[kept] = root @ (values[kept] @ root) * left[kept]
    return np.array([errors, np.sqrt(left * scales[ratio, best])])
