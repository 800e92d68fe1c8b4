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
from bhmopt.learning.posterior.neighbours import neighbourhoods
from bhmopt.predictors.gaussians import Gaussians
from bhmopt.predictors.kernels import correlation

Model = TypeVar("Model")

#: The chance that clean data give a suspect, and that the model then confirms one.
_SUSPECTED, _CONFIRMED = 0.02, 0.01
#: How many times further out than a suspect a value must be, to be set aside before any fit.
GROSS = 2.0
# An error below this share of the output's interquartile range is rounding, however precise the other rows.
_NEGLIGIBLE = 0.003
# More than this share is no longer a few bad rows, but the way the data are.
_MOST = 0.15
# A steep feature or a noisy region shows in this many neighbours too; stray wild values seldom do.
_NEIGHBOURS, _ABOVE_NEIGHBOURS = 6, 3.0
# The smoother takes this many rows at a time, and the best of these lengths and noise ratios.
_BLOCK, _LENGTHS, _RATIOS = 100, (0.2, 0.6, 2.0), np.logspace(-7, 2, 19)
# In more inputs than this nearly every row is in a corner, so only the ends of each input count as edges.
_MOST_CORNERED = 3
# A slipped decimal is a power of ten to within 50%, and no physics is off by a hundred ranges of the others.
_SLIP_TOLERANCE, _ABSURD = 0.18, 100
_MEDIAN_SCORE = ndtri(0.75)


def screen(
    readings: Readings, values: np.ndarray, slopes: np.ndarray | None = None, *, strictness: float = 1.0
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Which of `values` (rows, outputs) are suspects, how far each lies from the smoother, and which are
    odd but get the benefit of the doubt.

    The smoother is free to add any multiple of `slopes` (rows, outputs, parameters).
    """
    suspects, noise = np.zeros(values.shape, dtype=bool), np.zeros(values.shape)
    odd, u = suspects.copy(), (readings.x - readings.x[0]) / (np.ptp(readings.x, axis=0) + 1e-300)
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
        flagged = found[0] > 0
        for row in np.flatnonzero(flagged).tolist():
            # With nothing beyond it or beside it, an odd row may be the onset of a runaway, or a bad batch.
            if _unchecked(row, u[rows], readings.runs[rows], ~flagged):
                found[0, row] = _is_a_slip(
                    readings.y[rows, j], row, found[1, row], ~flagged, readings.signature.logarithmic[j]
                )
        suspects[seen, j], noise[seen, j] = found[:, copies.ravel()]
        odd[seen, j] = flagged[copies.ravel()]
    return suspects, noise, odd & ~suspects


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


def _unchecked(row: int, u: np.ndarray, runs: np.ndarray, kept: np.ndarray) -> bool:
    """Whether the row lies beyond all `kept` ones, or most of its run is suspect too."""
    outwards = u[row] - u[kept].mean(axis=0)
    directions = np.diag(np.sign(outwards))
    if len(outwards) <= _MOST_CORNERED:
        directions = np.vstack([directions, outwards])
    beyond = (u[row] @ directions.T > (u[kept] @ directions.T).max(axis=0) + 1e-9).any()
    return bool(beyond or kept[runs == runs[row]].mean() <= 0.5)


def _is_a_slip(y: np.ndarray, row: int, error: float, kept: np.ndarray, logarithmic: bool) -> bool:
    """Whether the reading is the expected one with its decimal point moved, a lone 0, or absurd."""
    with np.errstate(all="ignore"):
        places = error / np.log(10) if logarithmic else np.log10(y[row] / (y[row] - error))
    slipped = abs(places) > 0.5 and np.isfinite(places) and abs(places - round(places)) < _SLIP_TOLERANCE
    dropout = not logarithmic and y[row] == 0 and y[kept].all()
    return bool(slipped or dropout or 0 < _ABSURD * np.ptp(y[kept]) < abs(error))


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
        noise[suspects] = (
            self.values[suspects] - covariance[suspects][:, ~suspects] @ noise[~suspects] / ratio
        )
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
        """Rosner's test: remove the worst in turn, and leave removed those up to the last that stood out."""

        def limit(scores: np.ndarray) -> float:
            size = strictness * np.sqrt(np.mean(scores**2))
            return -size * stdtrit(len(scores) - self.free, _SUSPECTED / (2 * total))

        def left_out_scores() -> np.ndarray:
            """Each kept row's error when the others predict it, over that error's standard deviation."""
            return np.abs(precision @ (kept * self.values))[kept] / np.sqrt(np.abs(np.diag(precision)[kept]))

        precision, kept = np.linalg.inv(covariance), np.ones(len(y), dtype=bool)
        suspects, scores = ~kept, left_out_scores()
        for _ in range(min(math.ceil(_MOST * len(y)), len(y) - self.free - 2)):
            worst, score = np.flatnonzero(kept)[scores.argmax()], scores.max()
            kept[worst] = False
            precision -= np.outer(precision[worst], precision[worst] / precision[worst, worst])
            scores = left_out_scores()
            suspects = ~kept if score > limit(scores) else suspects
        if not suspects.any():
            return suspects
        # Judge each again, now that the others are out of the way.
        kept, precision = ~suspects, np.zeros(covariance.shape)
        precision[np.ix_(kept, kept)] = np.linalg.inv(covariance[np.ix_(kept, kept)])
        weights = np.linalg.solve(covariance[np.ix_(kept, kept)], covariance[kept][:, suspects])
        errors, scores = np.zeros((2, len(y)))
        errors[suspects] = np.abs(self.values[suspects] - self.values[kept] @ weights)
        variances = np.diag(covariance)[suspects] - np.sum(weights * covariance[kept][:, suspects], axis=0)
        scores[kept], scores[suspects] = left_out_scores(), errors[suspects] / np.sqrt(np.abs(variances))
        errors *= self.sd
        suspects &= (scores > limit(scores[kept])) & (
            errors > _NEGLIGIBLE * np.ptp(np.quantile(y, [0.25, 0.75]))
        )
        for row in np.flatnonzero(suspects).tolist():
            suspects[row] = self._stands_alone(row, y, scores, errors[row])
        return suspects

    def _stands_alone(self, row: int, y: np.ndarray, scores: np.ndarray, error: float) -> bool:
        """Whether the row's neighbours neither agree with it, as at a step, nor are hard to predict too."""
        # A sensor that is stuck at one value does not vouch for itself.
        others = np.flatnonzero(y != y[row])
        nearest = others[np.argsort((self.r2[row] + ~self.same[row])[others])[:_NEIGHBOURS]]
        values = self.values * self.sd
        agreeing = np.sum(np.abs(values[nearest[:4]] - values[row]) < error / 2)
        return (
            len(nearest) > 0
            and agreeing < 2
            and scores[row] > _ABOVE_NEIGHBOURS * np.median(scores[nearest]) / _MEDIAN_SCORE
        )
