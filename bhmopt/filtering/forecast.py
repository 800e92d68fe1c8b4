"""Predictions from a pass of the filter, linearised in everything that is uncertain."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import compress

import numpy as np
import pandas as pd
from tqdm.auto import tqdm

from bhmopt.filtering.equations import Uncertainty
from bhmopt.filtering.kalman import FilterSlopes
from bhmopt.filtering.passes import FilterPass, Sensitivities
from bhmopt.filtering.timeline import Timeline
from bhmopt.predictors.gaussians import Gaussians, Moments, mixture_moments
from bhmopt.predictors.prediction import Prediction
from bhmopt.predictors.signature import Signature

#: A run's own readings refine the posterior along at most this many directions: those that they say most of.
_MOST_UPDATED = 100
#: A direction in which a whole log adds less than this share to the posterior's precision is not refined.
_LEAST_INFORMATION = 0.02


def ahead(
    filtered: FilterPass,
    timeline: Timeline,
    origins: np.ndarray,
    targets: np.ndarray,
    arriving: np.ndarray,
    last: np.ndarray | None = None,
) -> Iterator[tuple[np.ndarray, Sensitivities]]:
    """The estimates at the points `targets` of `timeline`, each given the readings up to its origin.

    `arriving` holds the filter's slopes at the origins. Yields positions in `targets`, nearest first.
    `last` (targets, sensors) lets some sensors be read up to a later point.
    """
    items, at, carries = np.arange(len(origins)), origins, filtered.carries[origins]
    last = origins[:, None] if last is None else last
    while len(items):
        rows, use = timeline.at(at), at[:, None] <= last[items]
        found, arriving = filtered.stepped(carries, arriving, rows._replace(used=use * rows.used))
        if (done := at == targets[items]).any():
            own = FilterSlopes(*(part[done] for part in found.slopes))
            yield items[done], Sensitivities(own, found.predicted[done], found.filtered[done])
        items, at = items[~done], at[~done] + 1
        carries, arriving = found.slopes.next_carry[~done, :, 0], arriving[~done]


@np.errstate(all="ignore")
def forecast(
    filtered: FilterPass, uncertainty: Uncertainty, last: np.ndarray, targets: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The mean (targets, states + measurements), its variance from the posterior, and the filter's own.

    Each is given the readings up to the points `last` (targets, sensors).
    """
    origins = np.minimum(last.min(axis=1), targets)
    kalman, system, factor = filtered.equations.filter, filtered.equations.physics, uncertainty.seen
    refinement, used = _Refinement(filtered, factor, uncertainty.tempering), uncertainty.read
    read = [system.measured_states.get(name) for name in compress(system.measurements, used)]
    hidden = np.append([name not in read for name in system.states], ~used)
    mean, learned, own = np.empty((3, len(targets), kalman.states + kalman.sensors))
    with tqdm(total=len(targets), desc="Predicting", disable=None, leave=False, delay=2) as bar:
        for points, sensitivities, arriving in filtered.sensitivities():
            shifts, covariances = refinement.through(points, sensitivities)
            (rows,) = np.nonzero((points.start <= origins) & (origins < points.stop))
            local = origins[rows] - points.start
            for items, found in ahead(
                filtered, filtered.timeline, origins[rows], targets[rows], arriving[local], last[rows]
            ):
                slopes = found.of_estimates(kalman.states)[..., : len(factor)]
                unseen = np.sum((slopes[:, hidden] @ uncertainty.unseen) ** 2, axis=2)
                slopes = np.tensordot(slopes, refinement.factor, 1)
                refined, rest = np.split(slopes, [shifts.shape[1]], axis=2)
                at, origin = rows[items], local[items]
                mean[at] = (found.slopes.estimate + refined @ shifts[origin, :, None])[..., 0]
                learned[at] = np.sum(refined @ covariances[origin] * refined, axis=2)
                learned[at] += np.sum(rest**2, axis=2)
                learned[np.ix_(at, hidden)] += unseen
                own[at] = found.slopes.variance[..., 0]
            bar.update(len(rows))
    return mean, np.maximum(learned, 0), np.maximum(own, 0)


class _Refinement:
    """What each run's readings so far add to the posterior, by recursive least squares on the innovations.

    This makes the prediction that of a filter whose state holds the parameters and weights too.
    """

    def __init__(self, filtered: FilterPass, factor: np.ndarray, tempering: float) -> None:
        self.tempering = tempering
        self.filtered, information = filtered, np.zeros((len(factor), len(factor)))
        for points, sensitivities, _ in filtered.sensitivities():
            slopes = self._slopes(sensitivities, len(factor))[filtered.timeline.rows.used[points] > 0]
            information += np.nan_to_num(slopes.T @ slopes, posinf=0, neginf=0)
        levels, directions = np.linalg.eigh(factor.T @ information @ factor / tempering)
        self.factor = factor @ directions[:, ::-1]
        self.count = min(int(np.sum(levels > _LEAST_INFORMATION)), _MOST_UPDATED)
        self.firsts = set(filtered.timeline.bounds.tolist())
        self.start = self.state = np.zeros(self.count), np.eye(self.count)

    @staticmethod
    def _slopes(sensitivities: Sensitivities, columns: int) -> np.ndarray:
        return sensitivities.slopes.whitening @ sensitivities.predicted[..., :columns]

    def through(self, points: slice, sensitivities: Sensitivities) -> tuple[np.ndarray, np.ndarray]:
        """The mean and covariance of the leading normals after each of the next `points`."""
        slopes = self._slopes(sensitivities, len(self.factor)) @ self.factor[:, : self.count]
        errors = self.filtered.innovations.standardized[points]
        used = self.filtered.timeline.rows.used[points]
        shifts, covariances = np.empty((len(used), self.count)), np.empty((len(used), self.count, self.count))
        for k, sensors in enumerate(used.tolist()):
            shift, covariance = self.start if points.start + k in self.firsts else self.state
            for j in compress(range(len(sensors)), sensors):
                cross = covariance @ slopes[k, j]
                gain = cross / (self.tempering + slopes[k, j] @ cross)
                shift = shift + gain * (errors[k, j] - slopes[k, j] @ shift)
                covariance = covariance - gain[:, None] * cross
            shifts[k], covariances[k] = self.state = shift, covariance
        return shifts, covariances


@dataclass(frozen=True, eq=False)
class _Tabulated:
    """Normals that are already computed, in the form that a Prediction takes."""

    signature: Signature
    normals: Gaussians
    weights: np.ndarray

    def chunks(self, points: int) -> Iterator[slice]:
        return iter([slice(0, points)])

    def gaussians(self, x: np.ndarray) -> Gaussians:
        return self.normals

    def moments_of(self, chunks: Iterable[Gaussians], noise: bool) -> Moments:
        return Moments(*mixture_moments(self.normals, self.weights, self.signature.logarithmic, noise))


def as_prediction(
    rows: pd.DataFrame,
    mean: pd.DataFrame,
    learned: np.ndarray,
    own: np.ndarray,
    sensors: np.ndarray,
    noise: bool,
) -> Prediction:
    """`rows` describes what was predicted from, and the three arrays are variances."""
    normals = Gaussians.independent(mean.to_numpy()[None], (learned + own)[None], sensors[None, None])
    tabulated = _Tabulated(Signature((), tuple(mean)), normals, np.ones(1))
    prediction = Prediction.of(tabulated, mean[[]], noise)
    variance = prediction.variance.copy()
    variance["parameters"], variance["discrepancy"] = learned, own
    return replace(prediction, variance=variance, X=rows)
