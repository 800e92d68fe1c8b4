"""Wild values: readings that neither their neighbours nor the model fitted without them can explain.

A quick smoother names suspects. The model is fitted without them, and any that it finds plausible go back in.
"""

import math
from collections.abc import Callable
from typing import TypeVar

import numpy as np
from scipy.spatial.distance import cdist
from scipy.special import ndtri, stdtr, stdtrit

from bhmopt.learning.calibration.readings import Readings
from bhmopt.learning.posterior.hyperpriors import RESOLUTION
from bhmopt.learning.posterior.neighbours import neighbourhoods
from bhmopt.predictors.gaussians import Gaussians
from bhmopt.predictors.kernels import correlation

Model = TypeVar("Model")

#: The chance that clean data give a suspect, and that the model then confirms one.
_SUSPECTED, _CONFIRMED = 0.05, 0.01
#: How many times further out than a suspect a value must be, to be set aside before any fit.
GROSS = 2.0
# More than this share is no longer a few bad rows, but the way the data are.
_MOST = 0.15
# A steep feature or a noisy region shows in this many neighbours too; stray wild values seldom do.
_NEIGHBOURS, _ABOVE_NEIGHBOURS = 6, 3.0
# The smoother takes this many rows at a time, and the best of these lengths and noise ratios.
_BLOCK, _LENGTHS, _RATIOS = 100, (0.2, 0.6, 2.0), np.logspace(-7, 2, 19)
_MEDIAN_SCORE = ndtri(0.75)


def screen(
    readings: Readings, values: np.ndarray, slopes: np.ndarray | None = None, *, strictness: float = 1.0
) -> tuple[np.ndarray, np.ndarray]:
    """Which of `values` (rows, outputs) are suspects, and an estimate of the noise in each of the others.

    The smoother is free to add any multiple of `slopes` (rows, outputs, parameters).
    """
    suspects, noise = np.zeros(values.shape, dtype=bool), np.zeros(values.shape)
    u = readings.x / (np.ptp(readings.x, axis=0) + 1e-300)
    for j, typical in enumerate(readings.known):
        seen = np.flatnonzero(np.isfinite(values[:, j]))
        # Copies of a row count once, and the order of the rows not at all.
        keys = np.column_stack([u, readings.runs, readings.y[:, j]])[seen]
        _, first, copies = np.unique(keys, True, True, axis=0)
        rows, found = seen[first], np.zeros((2, len(first)))
        variances = (readings.noise_sd[rows, j] / typical) ** 2 if typical else np.ones(len(rows))
        basis = np.column_stack([np.ones(len(rows)), *([] if slopes is None else [slopes[rows, j]])])
        for block in (
            neighbourhoods(u[rows], readings.runs[rows], math.ceil(len(rows) / _BLOCK))
            if len(rows) > 3
            else ()
        ):
            own = rows[block]
            smoother = _Smoother(u[own], readings.runs[own], values[own, j], variances[block], basis[block])
            found[:, block] = smoother.screen(readings.y[own, j], len(rows), strictness)
        suspects[seen, j], noise[seen, j] = found[:, copies.ravel()]
    return suspects, noise


def without_wild_values(
    readings: Readings,
    suspects: np.ndarray,
    fit: Callable[[np.ndarray], Model],
    predict: Callable[[Model, np.ndarray, int], Gaussians],
) -> tuple[Model, np.ndarray]:
    """The model that `fit` gives without the wild ones among `suspects`, and which those are.

    `predict(model, x, run)` gives its members' Gaussians at the inputs `x` of a run.
    """
    model, wild = fit(suspects), suspects.copy()
    kept = np.sum(~np.isnan(readings.y) & ~suspects, axis=0)
    for run in np.unique(readings.runs[suspects.any(axis=1)]):
        rows = np.flatnonzero(suspects.any(axis=1) & (readings.runs == run))
        gaussians = predict(model, readings.tables.x.to_numpy()[rows], run)
        own, noise = (
            np.diagonal(part, axis1=2, axis2=3)
            for part in (gaussians.model_covariance, gaussians.noise_covariance)
        )
        noise = np.where(np.isnan(readings.noise_sd[rows]), noise, readings.noise_sd[rows] ** 2)
        scores = (readings.y[rows] - gaussians.mean) / np.sqrt(own + noise + 1e-300)
        # Student's tails stand for the hyperparameters that a few sets cannot show.
        below = stdtr(kept, scores).mean(axis=0)
        wild[rows] &= np.minimum(below, 1 - below) < _CONFIRMED / (2 * kept)
    return (model if (wild == suspects).all() else fit(wild)), wild


class _Smoother:
    """A stationary Gaussian process on a few rows."""

    def __init__(
        self, u: np.ndarray, runs: np.ndarray, values: np.ndarray, variances: np.ndarray, basis: np.ndarray
    ) -> None:
        self.sd = np.sqrt(variances)
        self.values = (values - np.median(values)) / self.sd
        self.r2 = cdist(u, u, "sqeuclidean") / max(1, u.shape[1] / 2)
        basis = np.nan_to_num(basis, posinf=0, neginf=0)
        directions, sizes, _ = np.linalg.svd(
            basis / (np.linalg.norm(basis, axis=0) + 1e-300), full_matrices=False
        )
        directions = directions[:, sizes > 1e-6]
        self.free, self.same = directions.shape[1], runs[:, None] == runs
        # A variance this large leaves the multiples of the basis free.
        self.trend = 1e3 * len(u) * directions @ directions.T

    def screen(self, y: np.ndarray, total: int, strictness: float) -> tuple[np.ndarray, np.ndarray]:
        suspects = np.zeros(len(y), dtype=bool)
        covariance, ratio = self._fitted(~suspects)
        # Gross values hide lesser ones, until the smoother is fitted without them.
        for _ in range(4):
            if np.isinf(strictness):
                break
            before, suspects = suspects, self._suspects(covariance, y, total, strictness)
            if (before == suspects).all():
                break
            covariance, ratio = self._fitted(~suspects)
        noise, kept = np.zeros(len(y)), np.ix_(~suspects, ~suspects)
        noise[~suspects] = ratio * np.linalg.solve(covariance[kept], self.values[~suspects])
        return suspects, noise * self.sd

    def _fitted(self, kept: np.ndarray) -> tuple[np.ndarray, float]:
        """The covariance of all rows, and its noise, that make the `kept` ones likeliest."""
        options = []
        for length in _LENGTHS:
            kernel = correlation("matern52", self.r2 / length**2) * (1 + self.same) / 2 + self.trend
            kernel /= np.outer(self.sd, self.sd)
            levels, directions = np.linalg.eigh(kernel[np.ix_(kept, kept)])
            variances = np.abs(levels) + _RATIOS[:, None]
            misfit = np.sum((self.values[kept] @ directions) ** 2 / variances, axis=1) + 1e-300
            costs = max(kept.sum() - self.free, 1) * np.log(misfit) + np.log(variances).sum(axis=1)
            options.append((costs.min(), _RATIOS[costs.argmin()], kernel))
        _, ratio, kernel = min(options, key=lambda option: option[0])
        return kernel + ratio * np.eye(len(kernel)), ratio

    def _suspects(self, covariance: np.ndarray, y: np.ndarray, total: int, strictness: float) -> np.ndarray:
        """Rosner's test: remove the worst in turn, and keep removed those up to the last that stood out."""
        precision, kept, suspects = (
            np.linalg.inv(covariance),
            np.ones(len(y), dtype=bool),
            np.zeros(len(y), dtype=bool),
        )
        floor = RESOLUTION * np.median(np.abs(self.values)) + 1e-300
        removed_scores = np.zeros(len(y))

        def scores() -> np.ndarray:
            """Each row's error when the others predict it, over that error's standard deviation."""
            return np.abs(precision @ self.values) / np.sqrt(
                np.where(kept, np.abs(np.diag(precision)), np.inf)
            )

        own = at_the_last = scores()
        for _ in range(min(math.ceil(_MOST * len(y)), len(y) - self.free - 2)):
            worst = own.argmax()
            kept[worst], removed_scores[worst] = False, own[worst]
            precision -= np.outer(precision[worst], precision[worst] / precision[worst, worst])
            own = scores()
            # A median is worth about half its rows.
            limit = -stdtrit((total * kept.mean() - self.free) / 2, _SUSPECTED / (2 * total))
            if removed_scores[worst] > strictness * limit * (np.median(own[kept]) / _MEDIAN_SCORE + floor):
                suspects, at_the_last = ~kept, np.where(kept, own, removed_scores)
        for row in np.flatnonzero(suspects):
            # A sensor that is stuck at one value does not vouch for itself.
            nearest = np.argsort(np.where(y == y[row], np.inf, self.r2[row] + ~self.same[row]))[
                : min(_NEIGHBOURS, np.sum(y != y[row]))
            ]
            suspects[row] = (
                len(nearest) > 0
                and at_the_last[row] > _ABOVE_NEIGHBOURS * np.median(at_the_last[nearest]) / _MEDIAN_SCORE
            )
        return suspects
