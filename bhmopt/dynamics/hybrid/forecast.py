"""Predictions from a pass of the filter, linearised in everything that is uncertain."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
from tqdm.auto import tqdm

from bhmopt.dynamics.hybrid.filtering import FilterPass, Sensitivities
from bhmopt.expressions import NUMBERS, Algebra
from bhmopt.predictors.base import Predictor
from bhmopt.predictors.gaussians import Gaussians
from bhmopt.predictors.prediction import Prediction
from bhmopt.predictors.signature import Signature
from bhmopt.solver.dynamics.kalman import FilterSlopes


def ahead(
    filtered: FilterPass, origins: np.ndarray, targets: np.ndarray, known: np.ndarray | None = None
) -> Iterator[tuple[np.ndarray, Sensitivities]]:
    """The estimates at the points `targets`, each given the readings up to its origin, a few at a time.

    Yields their positions in `targets` too. `known` replaces the inputs and parameters from the origins on.
    """
    timeline = filtered.timeline if known is None else filtered.timeline.with_rows(known=known)
    with tqdm(total=len(targets), desc="Predicting", disable=None, leave=False, delay=2) as bar:
        for points, _, arriving in filtered.sensitivities():
            (items,) = np.nonzero((points.start <= origins) & (origins < points.stop))
            at, use = origins[items], 1.0
            carries, slopes = filtered.carries[at], arriving[at - points.start]
            while len(items):
                rows = timeline.at(at)
                found, slopes = filtered.stepped(carries, slopes, rows._replace(used=use * rows.used))
                done = at == targets[items]
                if done.any():
                    own = FilterSlopes(*(part[done] for part in found.slopes))
                    yield items[done], Sensitivities(own, found.predicted[done], found.filtered[done])
                    bar.update(done.sum())
                items, at, use = items[~done], at[~done] + 1, 0.0
                carries, slopes = found.slopes.next_carry[~done, :, 0], slopes[~done]


@np.errstate(all="ignore")
def forecast(
    filtered: FilterPass, factor: np.ndarray, origins: np.ndarray, targets: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The mean (targets, states + measurements), its variance from the posterior, and the filter's own."""
    kalman = filtered.equations.filter
    mean, learned, own = np.empty((3, len(targets), kalman.states + kalman.sensors))
    for items, found in ahead(filtered, origins, targets):
        mean[items], own[items] = found.slopes.estimate[..., 0], found.slopes.variance[..., 0]
        slopes = found.of_estimates(kalman.states)[..., : len(factor)]
        learned[items] = np.sum((slopes.reshape(-1, len(factor)) @ factor) ** 2, axis=1).reshape(
            len(items), -1
        )
    return mean, learned, np.maximum(own, 0)


@dataclass(frozen=True, repr=False, eq=False)
class _Tabulated(Predictor):
    """Normals that are already computed. The one input is a position among their rows."""

    signature: Signature
    mean: np.ndarray
    variance: np.ndarray
    noise: np.ndarray

    @property
    def weights(self) -> np.ndarray:
        return np.ones(1)

    def gaussians(self, x: np.ndarray, members: np.ndarray | None = None, xp: Algebra = NUMBERS) -> Gaussians:
        rows = x[:, 0].astype(int)
        return Gaussians.independent(self.mean[None, rows], self.variance[None, rows], self.noise[None, None])


def as_prediction(
    mean: pd.DataFrame, learned: np.ndarray, own: np.ndarray, sensor_variance: np.ndarray, noise: bool
) -> Prediction:
    normals = _Tabulated(
        Signature(("position",), tuple(mean)), mean.to_numpy(), learned + own, sensor_variance
    )
    positions = pd.DataFrame({"position": np.arange(len(mean), dtype=float)}, index=mean.index)
    prediction = Prediction.of(normals, positions, noise)
    variance = prediction.variance.copy()
    variance["parameters"], variance["discrepancy"] = learned, own
    return replace(prediction, variance=variance)
