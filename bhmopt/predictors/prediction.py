"""A predictor's distribution at the rows of a table."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any, Protocol

import numpy as np
import pandas as pd
from scipy.constants import golden
from scipy.special import ndtr, ndtri

from bhmopt.data.cells import labelled
from bhmopt.data.tables import paired_tables
from bhmopt.display import Report
from bhmopt.errors import DataError, ModelError
from bhmopt.expressions.algebra import is_number
from bhmopt.numerics.roots import bracketed_root
from bhmopt.predictors.gaussians import Gaussians, Moments
from bhmopt.predictors.signature import Signature

# The CRPS is exact up to 90 members, and within about 0.2% beyond.
_PAIRS, _LEAST_PARTNERS = 8192, 12
_KEPT_CHUNKS = 8  # about 50 MB at most


class Predicts(Protocol):
    """What a prediction needs of its predictor."""

    @property
    def signature(self) -> Signature: ...
    @property
    def weights(self) -> np.ndarray: ...
    def chunks(self, points: int) -> Iterator[slice]: ...
    def gaussians(self, x: np.ndarray) -> Gaussians: ...
    def moments_of(self, chunks: Iterable[Gaussians], noise: bool) -> Moments: ...


@dataclass(frozen=True, repr=False, eq=False)
class Prediction(Report):
    """The predictive distribution. Every table has a column for each output, and the rows of `X`."""

    mean: pd.DataFrame
    std: pd.DataFrame
    #: The variance by source: `variance["parameters"]`, `["discrepancy"]` and `["noise"]` add up to `std**2`.
    #: For a network, the first is the members' disagreement and the second their last layers' variance.
    variance: pd.DataFrame
    #: The inputs, with the levels of categorical ones by name.
    X: pd.DataFrame
    predictor: Predicts
    noise: bool
    # The Gaussians of the first rows, as many as is cheap to keep, for intervals and scores.
    _kept: list[Gaussians]
    _x: np.ndarray

    @classmethod
    def of(cls, predictor: Predicts, X: pd.DataFrame, noise: bool) -> "Prediction":
        def table(values: np.ndarray) -> pd.DataFrame:
            return pd.DataFrame(values, index=X.index, columns=list(outputs))

        outputs, chunks = predictor.signature.outputs, _gaussians(predictor, X.to_numpy(), [])
        kept = list(islice(chunks, _KEPT_CHUNKS))
        moments = predictor.moments_of(chain(kept, chunks), noise)
        shown = labelled(X, predictor.signature.levels)
        if not np.isfinite(moments.mean).all():
            row, output = np.argwhere(~np.isfinite(moments.mean))[0]
            raise DataError(
                f"The model has no finite value of {outputs[output]!r} at row {X.index[row]} of X: "
                f"{shown.iloc[row].to_dict()}."
            )
        sources = ("parameters", "discrepancy", "noise")
        covariances = (moments.between_members, moments.within_members, moments.noise)
        parts = [np.diagonal(covariance, axis1=1, axis2=2) for covariance in covariances]
        variance = pd.concat(map(table, parts), axis=1, keys=sources)
        return cls(
            table(moments.mean),
            table(np.sqrt(sum(parts))),
            variance,
            shown,
            predictor,
            noise,
            kept,
            X.to_numpy(),
        )

    def interval(self, level: float = 0.9) -> tuple[pd.DataFrame, pd.DataFrame]:
        """The central interval that holds `level` of the probability, from the mixture's own quantiles."""
        check_level(level)
        lower, upper = self._quantiles((1 - level) / 2, (1 + level) / 2)
        return lower, upper

    def quantile(self, level: float) -> pd.DataFrame:
        """The value that each output stays at or below with probability `level`."""
        check_level(level)
        return self._quantiles(level)[0]

    def cdf(self, Y: Any) -> pd.DataFrame:
        """The probability of a value at or below each of `Y`: uniform when the model is calibrated."""

        def probability_below(mean: np.ndarray, std: np.ndarray, y: np.ndarray, log: bool) -> np.ndarray:
            return self.predictor.weights @ ndtr(((_log(y) if log else y) - mean) / std)

        return self._score(Y, probability_below)

    def crps(self, Y: Any) -> pd.DataFrame:
        """The continuous ranked probability score of each of `Y`. Lower is better.

        It is `E|ŷ − y| − ½E|ŷ − ŷ′|`, for independent predictions ŷ and ŷ′.
        """
        weights = self.predictor.weights

        def score(mean: np.ndarray, std: np.ndarray, y: np.ndarray, log: bool) -> np.ndarray:
            distance = _lognormal_distance if log else _normal_distance
            miss = weights @ distance(mean, std, _log(y) if log else y, 0.0)
            return miss - _mean_distance(weights, mean, std, distance) / 2 + (np.maximum(-y, 0) if log else 0)

        return self._score(Y, score)

    def _score(self, Y: Any, score: Callable[..., np.ndarray]) -> pd.DataFrame:
        # Rows are followed by position, since their labels may repeat.
        rows = pd.DataFrame({"position": range(len(self.X))}, index=self.X.index)
        rows, y = paired_tables(rows, Y, outputs=self.predictor.signature.outputs, allow_missing_outputs=True)
        observed = np.full(self.mean.shape, np.nan)
        observed[rows["position"].to_numpy(dtype=int)] = y
        return self._tables(lambda mean, std, cells, log: [score(mean, std, observed[cells], log)], 1)[0]

    def _quantiles(self, *levels: float) -> list[pd.DataFrame]:
        def solve(mean: np.ndarray, std: np.ndarray, cells: Any, log: bool) -> list[np.ndarray]:
            found = [mixture_quantile(self.predictor.weights, mean, std, level) for level in levels]
            return [np.exp(values) for values in found] if log else found

        return self._tables(solve, len(levels))

    def _tables(self, compute: Callable[..., list[np.ndarray]], count: int) -> list[pd.DataFrame]:
        values, chunks = np.empty((count, *self.mean.shape)), _gaussians(self.predictor, self._x, self._kept)
        for rows, gaussians in zip(self.predictor.chunks(len(self.X)), chunks, strict=True):
            covariance = gaussians.covariance(self.noise)
            for output, log in enumerate(self.predictor.signature.logarithmic):
                mean = gaussians.mean[..., output]
                std = np.broadcast_to(np.sqrt(covariance[..., output, output] + 1e-200), mean.shape)
                values[:, rows, output] = compute(mean, std, (rows, output), log)
        return [pd.DataFrame(table, index=self.mean.index, columns=self.mean.columns) for table in values]

    def _report(self) -> list[str | pd.DataFrame]:
        what = "the next observation" if self.noise else "the underlying response"
        return [f"Prediction of {what}", pd.concat({"mean": self.mean, "std": self.std}, axis=1)]


def _gaussians(predictor: Predicts, x: np.ndarray, kept: list[Gaussians]) -> Iterator[Gaussians]:
    yield from kept
    yield from (predictor.gaussians(x[rows]) for rows in islice(predictor.chunks(len(x)), len(kept), None))


def check_level(level: float) -> None:
    if not (is_number(level) and 0 < level < 1):
        shown = level if is_number(level) else f"a {type(level).__name__}"
        raise ModelError(f"level must be a number strictly between 0 and 1 (0.9 for 90%), not {shown}.")


def mixture_quantile(weights: np.ndarray, mean: np.ndarray, std: np.ndarray, level: Any) -> np.ndarray:
    """Quantiles of Gaussian mixtures with (members, points) means, by Newton's method inside a bracket.

    The `weights` and the `level` are shared by all points, or given for each.
    """
    level = np.broadcast_to(level, mean.shape[1])

    def average(values: np.ndarray, points: Any) -> np.ndarray:
        return weights @ values if weights.ndim == 1 else np.einsum("mp,mp->p", weights[:, points], values)

    def excess(at: np.ndarray, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        scale = std[:, points]
        z = (at - mean[:, points]) / scale
        density = average(np.exp(-(z**2) / 2) / scale, points) / np.sqrt(2 * np.pi)
        return average(ndtr(z), points) - level[points], density

    members = mean + ndtri(level) * std
    low, high = members.min(axis=0), members.max(axis=0)
    guess = average(members, slice(None))
    tolerance = 1e-6 * np.minimum(level, 1 - level)
    return bracketed_root(
        excess, guess, tolerance=tolerance, resolution=1e-12 * (high - low), low=low, high=high
    )


def _mean_distance(
    weights: np.ndarray, mean: np.ndarray, std: np.ndarray, distance: Callable[..., np.ndarray]
) -> np.ndarray:
    """E|ŷ − ŷ′| = Σᵢⱼ wᵢwⱼ E|ŷᵢ − ŷⱼ|, for mixtures with (members, points) means.

    With many members, each meets a stratified sample of them all, taken in order of their means.
    """
    members, order = len(weights), mean.argsort(axis=0)
    weight, mean, std = weights[order], np.take_along_axis(mean, order, 0), np.take_along_axis(std, order, 0)
    strata = min(members, max(_PAIRS // members, _LEAST_PARTNERS))
    offsets, total, mass = np.arange(members) * golden % 1, 0.0, 0.0
    for stratum in range(strata):
        partner = ((stratum + offsets) * members / strata).astype(int)
        pairs = weight * weight[partner]
        total += (pairs * distance(mean, std, mean[partner], std[partner])).sum(axis=0)
        mass += pairs.sum(axis=0)
    return np.divide(total, mass)


def _log(y: np.ndarray) -> np.ndarray:
    return np.log(np.maximum(y, 1e-300))


def _normal_distance(mean: Any, std: Any, other_mean: Any, other_std: Any) -> np.ndarray:
    """E|a − b| for independent normals."""
    gap, scale = mean - other_mean, np.hypot(std, other_std)
    z = np.clip(gap / scale, -40, 40)
    return gap * (2 * ndtr(z) - 1) + scale * np.sqrt(2 / np.pi) * np.exp(-(z**2) / 2)


def _lognormal_distance(mean: Any, std: Any, other_mean: Any, other_std: Any) -> np.ndarray:
    """E|exp a − exp b| for independent normals."""
    gap, scale = mean - other_mean, np.hypot(std, other_std)
    own = np.exp(mean + std**2 / 2) * (2 * ndtr((gap + std**2) / scale) - 1)
    return own - np.exp(other_mean + other_std**2 / 2) * (2 * ndtr((gap - other_std**2) / scale) - 1)
