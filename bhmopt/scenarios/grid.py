"""A predictor's scenarios and probabilities, worked out beforehand on a uniform grid."""

import copy
import math
from collections.abc import Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from tqdm.auto import tqdm

from bhmopt.checks import whole_number
from bhmopt.errors import DataError, LimitError, ModelError, listing
from bhmopt.expressions import NUMBERS, Algebra
from bhmopt.predictors.base import Predictor
from bhmopt.predictors.gaussians import Gaussians, Linearization, mixture_moments
from bhmopt.predictors.signature import Signature
from bhmopt.scenarios.branches import Branches, sigma_branches
from bhmopt.scenarios.moments import Weights, matching_probabilities, moment_costs
from bhmopt.storage import stored

MAX_ENTRIES = 100_000_000
MAX_EVALUATIONS = 500_000_000
# Fixed, so that the pieces and their results are the same on every executor.
_PIECE = 4096

_TABLES = ("mean", "model_covariance", "noise_covariance", "probabilities")


@stored(
    "ScenarioGrid",
    "signature shape low spacing branches mean model_covariance noise_covariance probabilities",
)
@dataclass(frozen=True, init=False, repr=False, eq=False)
class ScenarioGrid(Predictor):
    """The offline table of Bao et al. (Remark 1), for `ScenarioTreeMPC(..., treatment="frozen")`.

    Each grid point holds the predictor's mean and covariances, and the probabilities with which the branches
    μ ± aʲσ best match its first four moments there. Any other point, also one outside the grid, gets those
    of the nearest. A table has no slopes, so it cannot enter a Pyomo block.

    Args:
        predictor: What to tabulate.
        points: The number of grid points along each input by name, or one number for all.
        bounds: `(low, high)` of inputs by name. The others span the predictor's training data.
        count: The odd number of branches.
        multiplier: The outermost aʲ, or a list of them all.
        weights: The moments' weights, as in `match_moments`.
        noise: Whether σ includes the observation noise.
        executor: Any `concurrent.futures.Executor`, to share out the work. The result is the same.
    """

    signature: Signature
    shape: tuple[int, ...]
    low: np.ndarray
    spacing: np.ndarray
    branches: Branches
    #: These four have a row for each grid point, with the last input changing fastest.
    mean: np.ndarray
    model_covariance: np.ndarray
    noise_covariance: np.ndarray
    probabilities: np.ndarray

    def __init__(
        self,
        predictor: Predictor,
        *,
        points: Mapping[str, int] | int,
        bounds: Mapping[str, tuple[float, float]] | None = None,
        count: int = 3,
        multiplier: float | Sequence[float] = 3.0,
        weights: Weights = None,
        noise: bool = True,
        executor: Executor | None = None,
    ) -> None:
        if not isinstance(predictor, Predictor):
            raise ModelError(f"A grid tabulates a predictor, not a {type(predictor).__name__}.")
        shape, (low, high) = _shape(predictor, points), _bounds(predictor, bounds or {})
        size, outputs = math.prod(shape), len(predictor.outputs)
        branches = sigma_branches(outputs, count=count, multiplier=multiplier)
        most = min(
            MAX_ENTRIES // (count + outputs + 2 * outputs**2), MAX_EVALUATIONS // len(predictor.weights)
        )
        if size > most:
            raise LimitError(
                f"A grid of {size:,} points is over the limit of {most:,} for this predictor. Use fewer "
                "points along each input, or give the controller the predictor itself."
            )
        steps = np.array(shape) - 1
        spacing = np.where(steps * (high - low) > 0, (high - low) / np.maximum(steps, 1), 0.0)
        low = np.where(steps > 0, low, (low + high) / 2)

        signature = replace(predictor.signature, log_outputs=())
        vars(self).update(signature=signature, shape=shape, low=low, spacing=spacing, branches=branches)
        work = partial(self._tabulate, predictor, moment_costs(weights, outputs), noise)
        firsts = range(0, size, _PIECE)
        pieces = (executor.map if executor else map)(work, firsts)
        done = list(tqdm(pieces, total=len(firsts), desc="Tabulating", disable=None, leave=False))
        vars(self).update(zip(_TABLES, map(np.concatenate, zip(*done, strict=True)), strict=True))

    def _tabulate(self, predictor: Predictor, costs: np.ndarray, noise: bool, first: int) -> tuple[Any, ...]:
        """The four tables for one piece of the rows."""
        rows = np.arange(first, min(first + _PIECE, math.prod(self.shape)))
        x = self.low + self.spacing * np.column_stack(np.unravel_index(rows, self.shape))
        parts = [_four_moments(predictor, x[chunk], noise) for chunk in predictor.chunks(len(x))]
        mean, model, extra, targets = map(np.concatenate, zip(*parts, strict=True))
        if not (finite := np.isfinite(np.c_[mean, targets]).all(axis=1)).all():
            at = dict(zip(predictor.inputs, x[finite.argmin()].tolist(), strict=True))
            raise ModelError(f"The predictor has no finite value at the grid point {at}. Narrow the bounds.")
        return mean, model, extra, matching_probabilities(self.branches.offsets, targets, costs)

    @property
    def weights(self) -> np.ndarray:
        return np.ones(1)

    def given(self, values: Mapping[str, Any]) -> "ScenarioGrid":
        """The part of the table that is nearest to these values of some inputs."""
        fixed = super().given(values).unwrapped()[1]
        free = np.array([name not in fixed for name in self.inputs])
        corner = np.array([fixed.get(name, low) for name, low in zip(self.inputs, self.low, strict=True)])
        nearest = zip(free, np.unravel_index(self._nearest(corner), self.shape), strict=True)
        index = tuple(slice(None) if is_free else position for is_free, position in nearest)
        rows = np.arange(len(self.mean)).reshape(self.shape)[index]
        part = copy.copy(self)
        vars(part).update({name: getattr(self, name)[rows.ravel()] for name in _TABLES})
        vars(part).update(signature=self.signature.without(fixed), shape=rows.shape)
        vars(part).update(low=self.low[free], spacing=self.spacing[free])
        return part

    def lookup(self, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The scenarios (branches, outputs) and probabilities of the grid point nearest `x` (inputs,)."""
        row = self._nearest(np.asarray(x, dtype=float))
        std = np.sqrt((self.model_covariance[row] + self.noise_covariance[row]).diagonal(axis1=-2, axis2=-1))
        return self.branches.at(self.mean[row], std), self.probabilities[row].copy()

    def gaussians(self, x: np.ndarray, members: np.ndarray | None = None, xp: Algebra = NUMBERS) -> Gaussians:
        if xp.symbolic:
            raise ModelError(
                "A grid is a table, with no formula for Pyomo. Use the predictor it was made from."
            )
        rows = self._nearest(x)[None]
        return Gaussians(self.mean[rows], self.model_covariance[rows], self.noise_covariance[rows])

    def linearize(self, x: np.ndarray) -> Linearization:
        """The nearest grid points' moments, which are flat around them."""
        rows = self._nearest(x)
        flat = np.zeros((len(x), len(self.outputs), len(self.inputs)))
        return Linearization(self.mean[rows], flat, self.model_covariance[rows], self.noise_covariance[rows])

    def _nearest(self, x: np.ndarray) -> np.ndarray:
        if x.shape[-1:] != self.low.shape or not np.isfinite(x).all():
            raise DataError(f"A look-up takes a finite value for each of {listing(self.inputs)}, not {x}.")
        steps = (x - self.low) / np.where(self.spacing > 0, self.spacing, np.inf)
        positions = steps.round().clip(0, np.array(self.shape) - 1).astype(int)
        return np.asarray(np.ravel_multi_index(tuple(positions.T), self.shape))

    def _report(self) -> list[str | pd.DataFrame]:
        high = self.low + self.spacing * (np.array(self.shape) - 1)
        axes = pd.DataFrame({"low": self.low, "high": high, "points": self.shape}, index=list(self.inputs))
        size = f"{len(self.mean):,} points with {len(self.branches.offsets)} branches each"
        return [*super()._report(), size, axes]


def _four_moments(predictor: Predictor, x: np.ndarray, noise: bool) -> tuple[np.ndarray, ...]:
    """The mean, both covariances, and the standardised moments in the order of `moments_of`, all exact."""
    gaussians, log = predictor.gaussians(x), predictor.signature.logarithmic
    mean, between, within, extra = mixture_moments(gaussians, predictor.weights, log, noise)
    covariance = between + within + extra
    std = np.sqrt(covariance.diagonal(axis1=1, axis2=2))
    varies = std > 0
    std = np.where(varies, std, 1.0)

    # Each member is lognormal with w = exp(its log variance), or normal, which is the case w = 1.
    spread = gaussians.covariance(noise).diagonal(axis1=2, axis2=3)
    w = np.exp(spread * log)
    centres = np.where(log, np.exp(gaussians.mean * log) * np.sqrt(w), gaussians.mean)
    v = np.where(log, centres**2 * (w - 1), spread) / std**2
    third, fourth = (w + 2) * np.sqrt((w - 1) * v) * v, (w * w * (w * (w + 2) + 3) - 3) * v * v
    d = (centres - mean) / std
    skewness = np.tensordot(predictor.weights, d * (d * d + 3 * v) + third, 1)
    kurtosis = np.tensordot(predictor.weights, d * d * (d * d + 6 * v) + 4 * d * third + fourth, 1)

    i, j = np.triu_indices(len(log))
    correlations = np.where(i == j, 1.0, covariance[:, i, j] / (std[:, i] * std[:, j]))
    targets = np.c_[0 * mean, correlations, skewness, np.where(varies, kurtosis, 3.0)]
    return mean, between + within, extra, targets


def _shape(predictor: Predictor, points: Mapping[str, int] | int) -> tuple[int, ...]:
    counts = points if isinstance(points, Mapping) else dict.fromkeys(predictor.inputs, points)
    if set(counts) != set(predictor.inputs):
        raise ModelError(f"points names {listing(counts)}, but the inputs are {listing(predictor.inputs)}.")
    return tuple(
        whole_number(counts[name], f"The points along {name!r}", least=1) for name in predictor.inputs
    )


def _bounds(predictor: Predictor, bounds: Mapping[str, tuple[float, float]]) -> np.ndarray:
    if unknown := [name for name in bounds if name not in predictor.inputs]:
        raise ModelError(f"bounds names {listing(unknown)}, but the inputs are {listing(predictor.inputs)}.")
    ranges = {**predictor.signature.data_bounds, **bounds}
    for name in predictor.inputs:
        pair: Any = ranges.get(name)
        if np.shape(pair) != (2,) or None in pair or not -np.inf < pair[0] <= pair[1] < np.inf:
            raise ModelError(f"The grid needs finite bounds (low, high) for {name!r}, but has {pair!r}.")
    return np.array([ranges[name] for name in predictor.inputs], dtype=float).T
