"""Wild values: readings that neither their neighbours nor the model fitted without them can explain.

A quick smoother names suspects. The model is fitted without them, and any that it finds plausible go back in.
"""

import math
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import numpy as np
from scipy.spatial.distance import cdist
from scipy.special import ndtri, stdtr, stdtrit

from bhmopt.calibration.posterior.neighbours import neighbourhoods
from bhmopt.calibration.readings import Readings
from bhmopt.calibration.runs import WithRuns
from bhmopt.gp.edges import EdgeReadings
from bhmopt.gp.kernels import correlation
from bhmopt.storage import changed

Model = TypeVar("Model", bound=WithRuns)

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
# A row further beyond the others than this share of the inputs' range shows a new region, and is believed.
_NEAR_THE_EDGE = 0.15
# In standard deviations. Chance has a neighbour lean this far one time in forty, and a rise starts there.
_LEANING = 2.0
# With more leverage than this, a row says more about some parameter than all the others do.
_DECISIVE = 0.5
# A slipped decimal is a power of ten to within 50%, and no physics is off by a hundred ranges of the others.
_SLIP_TOLERANCE, _ABSURD = 0.18, 100
_MEDIAN_SCORE = ndtri(0.75)


class Screening(NamedTuple):
    """Each is (rows, outputs)."""

    suspects: np.ndarray
    #: How far each value lies from what the smoother predicts without it.
    errors: np.ndarray
    #: The suspects that have no row beyond them.
    at_edge: np.ndarray
    #: Values that stand out but are no suspects, since nothing can check them or a neighbour bears them out.
    odd: np.ndarray


def screen(
    readings: Readings, values: np.ndarray, slopes: np.ndarray | None = None, *, strictness: float = 1.0
) -> Screening:
    """Judge `values` by a smoother that may add any multiple of `slopes` (rows, outputs, parameters)."""
    suspects, at_edge, odd = np.zeros((3, *values.shape), dtype=bool)
    left_out_errors = np.zeros(values.shape)
    u = (readings.x - readings.x[0]) / (np.ptp(readings.x, axis=0) + 1e-300)
    for j, typical in enumerate(readings.known):
        seen = np.flatnonzero(np.isfinite(values[:, j]))
        # Copies of a row count once, and the order of the rows not at all.
        keys = np.column_stack([u, readings.runs, readings.y[:, j]])[seen]
        _, first, copies = np.unique(keys, True, True, axis=0)
        rows, found = seen[first], np.zeros((4, len(first)))
        variances = (readings.noise_sd[rows, j] / typical) ** 2 if typical else np.ones(len(rows))
        basis = np.column_stack([np.ones(len(rows)), *([] if slopes is None else [slopes[rows, j]])])
        runs = readings.runs[rows]
        for block in neighbourhoods(u[rows], runs, math.ceil(len(rows) / _BLOCK)) if len(rows) > 3 else ():
            own = rows[block]
            smoother = _Smoother(u[own], runs[block], values[own, j], variances[block], basis[block])
            found[:, block] = *smoother.screen(readings.y[own, j], len(rows), strictness), smoother.leverages
        flagged, (errors, scores, leverages) = found[0] > 0, found[1:]
        spared, outermost = np.zeros((2, len(rows)), dtype=bool)
        for row in np.flatnonzero(flagged).tolist():
            if _is_a_slip(readings.y[rows, j], row, errors[row], ~flagged, readings.signature.logarithmic[j]):
                continue
            # A whole run that differs is a bad batch, and a row well beyond the others is news.
            overshoot = _overshoot(u[rows[row]], u[rows[~flagged]])
            spared[row] = flagged[runs == runs[row]].mean() >= 0.5 or overshoot > _NEAR_THE_EDGE
            if overshoot > 1e-9:
                outermost[row] = True
                spared[row] |= leverages[row] > _DECISIVE or _is_borne_out(row, u[rows], runs, scores)
        own = copies.ravel()
        suspects[seen, j], odd[seen, j] = (flagged & ~spared)[own], spared[own]
        left_out_errors[seen, j] = errors[own]
        at_edge[seen, j] = (outermost & ~spared)[own]
    return Screening(suspects, left_out_errors, at_edge, odd)


def without_wild_values(
    readings: Readings, suspects: np.ndarray, at_edge: np.ndarray, fit: Callable[[np.ndarray], Model]
) -> tuple[Model, np.ndarray]:
    """The model that `fit` gives without the wild ones among `suspects`, and which those are.

    A wild value `at_edge` may be the onset of a runaway, so the model's intervals there still reach it.
    """
    model, wild, errors = fit(suspects), suspects.copy(), np.zeros(suspects.shape)
    kept = np.sum(~np.isnan(readings.y) & ~suspects, axis=0)
    for run in np.unique(readings.runs[suspects.any(axis=1)]):
        rows = np.flatnonzero(suspects.any(axis=1) & (readings.runs == run))
        gaussians = model.in_run(run).gaussians(readings.tables.x.to_numpy()[rows])
        own, noise = (
            np.diagonal(part, axis1=2, axis2=3)
            for part in (gaussians.model_covariance, gaussians.noise_covariance)
        )
        noise = np.where(np.isnan(readings.noise_sd[rows]), noise, readings.noise_sd[rows] ** 2)
        scores = (readings.y[rows] - gaussians.mean) / np.sqrt(own + noise + 1e-300)
        # Student's tails stand for the hyperparameters that a few sets cannot show.
        below = stdtr(kept, scores).mean(axis=0)
        wild[rows] &= np.minimum(below, 1 - below) < _CONFIRMED / (2 * kept)
        errors[rows] = readings.y[rows] - gaussians.mean.mean(axis=0)
    model = model if (wild == suspects).all() else fit(wild)
    residuals, unconfirmed = model.residual_model, wild & at_edge & np.isfinite(errors)
    if unconfirmed.any() and residuals is not None and residuals.kernel is not None:
        sizes = np.where(unconfirmed, np.minimum(np.abs(errors), np.sqrt(residuals.variance_limits)), 0)
        edges = EdgeReadings.of(readings.x, ~np.isnan(readings.y) & ~wild, sizes, readings.tables.y.index)
        model = changed(model, residual_model=residuals.with_changes(edges=edges))
    return model, wild


def _overshoot(point: np.ndarray, others: np.ndarray) -> float:
    """How far the `point` lies beyond all `others`, along an input or straight outwards."""
    outwards = point - others.mean(axis=0)
    directions = np.diag(np.sign(outwards))
    if len(outwards) <= _MOST_CORNERED:
        directions = np.vstack([directions, outwards / (np.linalg.norm(outwards) + 1e-300)])
    return float(np.max(point @ directions.T - (others @ directions.T).max(axis=0)))


def _is_borne_out(row: int, u: np.ndarray, runs: np.ndarray, scores: np.ndarray) -> bool:
    """Whether the nearest row departs from the rest in the same direction."""
    distances = np.sum((u - u[row]) ** 2, axis=1) + (runs != runs[row])
    distances[row] = np.inf
    return bool(scores[distances.argmin()] * np.sign(scores[row]) > _LEANING)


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
        self.leverages = np.sum(directions**2, axis=1)
        # A variance this large leaves the multiples of the basis free.
        self.trend = 1e3 * len(u) * directions @ directions.T

    def screen(self, y: np.ndarray, total: int, strictness: float) -> tuple[np.ndarray, ...]:
        """The suspects, and each value's error and standard score when it is left out."""
        suspects = np.zeros(len(y), dtype=bool)
        covariance = self._fitted(~suspects)
        # Gross values hide lesser ones, until the smoother is fitted without them.
        for _ in range(4):
            if np.isinf(strictness):
                break
            before, suspects = suspects, self._suspects(covariance, y, total, strictness)
            if (before == suspects).all():
                break
            covariance = self._fitted(~suspects)
        errors, sds = self._left_out(covariance, suspects)
        scores = errors / sds
        return suspects, errors * self.sd, scores / np.sqrt(np.mean(scores[~suspects] ** 2) + 1e-300)

    def _left_out(self, covariance: np.ndarray, suspects: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each row's error when the other rows that are no `suspects` predict it, and its sd."""
        kept, (errors, variances) = ~suspects, np.zeros((2, len(suspects)))
        precision, across = np.linalg.inv(covariance[np.ix_(kept, kept)]), covariance[kept][:, suspects]
        variances[kept] = 1 / np.diag(precision)
        errors[kept] = precision @ self.values[kept] * variances[kept]
        weights = np.linalg.solve(covariance[np.ix_(kept, kept)], across)
        errors[suspects] = self.values[suspects] - self.values[kept] @ weights
        variances[suspects] = np.diag(covariance)[suspects] - np.sum(weights * across, axis=0)
        return errors, np.sqrt(np.abs(variances))

    def _fitted(self, kept: np.ndarray) -> np.ndarray:
        """The covariance of all rows that makes the `kept` ones likeliest."""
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
        return kernel + ratio * np.eye(len(kernel))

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
        kept, (errors, sds) = ~suspects, np.abs(self._left_out(covariance, suspects))
        scores, errors = errors / sds, errors * self.sd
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
        # On a smooth slope some neighbours agree by chance. At a step, one of them is hard to predict too.
        if np.all(scores[nearest[:4]] < _ABOVE_NEIGHBOURS * np.median(scores) / _MEDIAN_SCORE):
            agreeing = 0
        return (
            len(nearest) > 0
            and agreeing < 2
            and scores[row] > _ABOVE_NEIGHBOURS * np.median(scores[nearest]) / _MEDIAN_SCORE
        )
