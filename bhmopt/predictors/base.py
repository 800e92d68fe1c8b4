"""What every learned model is: a weighted set of Gaussians over named outputs, given named inputs."""

import copy
import os
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import pandas as pd

from bhmopt.display import Report
from bhmopt.errors import ModelError
from bhmopt.expressions import NUMBERS, Algebra
from bhmopt.expressions.units import unit_text
from bhmopt.tables import listing, numeric_table

if TYPE_CHECKING:
    from bhmopt.predictors.prediction import Prediction

_CHUNK_ENTRIES = 250_000


@dataclass(frozen=True)
class Signature:
    """A predictor's columns, and what is known of them."""

    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    #: The least and greatest training value of each input; empty if there were no data.
    data_bounds: dict[str, tuple[float, float]] = field(default_factory=dict)
    #: Outputs whose logarithm is what the Gaussians describe.
    log_outputs: tuple[str, ...] = ()
    #: Pyomo units of the columns that have them, as text.
    units: dict[str, str] = field(default_factory=dict)

    @classmethod
    def of(
        cls,
        X: pd.DataFrame,
        outputs: Sequence[str],
        *,
        log_outputs: Sequence[str] = (),
        units: Mapping[str, Any] | None = None,
    ) -> "Signature":
        """The signature of a model trained on the clean table `X`."""
        bounds = {name: (float(X[name].min()), float(X[name].max())) for name in X.columns}
        return cls(tuple(X.columns), tuple(outputs), bounds, tuple(log_outputs)).with_units(units or {})

    def with_units(self, units: Mapping[str, Any]) -> "Signature":
        columns = self.inputs + self.outputs
        if unknown := [name for name in units if name not in columns]:
            raise ModelError(f"units names {listing(unknown)}, but the columns are {listing(columns)}.")
        return replace(self, units={name: unit_text(unit) for name, unit in units.items()})

    @property
    def logarithmic(self) -> np.ndarray:
        return np.array([name in self.log_outputs for name in self.outputs])


@dataclass(frozen=True)
class Gaussians:
    """Members' Gaussians at some points, on the log scale for outputs with a log link.

    `mean` has the shape (members, points, outputs). Both covariances have the shape (members, points,
    outputs, outputs), where either of the first two axes may be 1 for what is shared.
    """

    mean: np.ndarray
    model_covariance: np.ndarray
    noise_covariance: np.ndarray

    @classmethod
    def independent(cls, mean: np.ndarray, model_variance: np.ndarray, noise_variance: np.ndarray) -> Self:
        """Gaussians with uncorrelated outputs, from variances with three axes."""
        return cls(mean, _diagonal_matrices(model_variance), _diagonal_matrices(noise_variance))

    def covariance(self, noise: bool) -> np.ndarray:
        return self.model_covariance + self.noise_covariance if noise else self.model_covariance


@dataclass(frozen=True)
class Moments:
    """Mean (points, outputs) and covariances (points, outputs, outputs) of the mixture, in physical units."""

    mean: np.ndarray
    #: From disagreement between members: posterior draws, or the networks of an ensemble.
    between_members: np.ndarray
    #: From each member's own doubt: the discrepancy, or the last layer's weights.
    within_members: np.ndarray
    noise: np.ndarray

    @property
    def model_covariance(self) -> np.ndarray:
        return self.between_members + self.within_members


@dataclass(frozen=True)
class Linearization:
    """The mixture's moments at some points, and the mean's Jacobian (points, outputs, inputs)."""

    mean: np.ndarray
    jacobian: np.ndarray
    model_covariance: np.ndarray
    noise_covariance: np.ndarray


class Predictor(Report, ABC):
    """A learned model. Everything in bhmopt that decides or controls takes any predictor.

    A subclass holds plain data and supplies `signature`, `weights` and `gaussians`.
    """

    signature: Signature

    @property
    @abstractmethod
    def weights(self) -> np.ndarray:
        """The members' probabilities."""

    @abstractmethod
    def gaussians(self, x: np.ndarray, members: np.ndarray | None = None, xp: Algebra = NUMBERS) -> Gaussians:
        """The Gaussians of `members` (positions; all by default) at `x`, of shape (points, inputs).

        With a `BlockAlgebra`, `x` and the result hold Pyomo expressions.
        """

    @property
    def inputs(self) -> tuple[str, ...]:
        return self.signature.inputs

    @property
    def outputs(self) -> tuple[str, ...]:
        return self.signature.outputs

    @property
    def members_are_draws(self) -> bool:
        """Whether the members are a random sample, so that averages over them carry Monte Carlo error."""
        return False

    @property
    def needs_solve(self) -> bool:
        """Whether each member's value takes the solution of equations, and so is dear."""
        return False

    def predict(self, X: Any, *, noise: bool = True) -> "Prediction":
        """Predict the next observation at each row of `X` or, with `noise=False`, the underlying response."""
        from bhmopt.predictors.prediction import Prediction

        return Prediction.of(self, numeric_table(X, "X", columns=self.inputs), noise)

    def with_units(self, units: Mapping[str, Any]) -> Self:
        """A copy whose columns carry Pyomo units, such as `{"T": pyo.units.K}`."""
        twin = copy.copy(self)
        object.__setattr__(twin, "signature", self.signature.with_units(units))
        return twin

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        # Predictors never change, so clones of a Pyomo model can share them.
        return self

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write this predictor to one file, which `bo.load` reads."""
        from bhmopt.predictors.storage import save

        save(self, path)

    def chunks(self, points: int) -> Iterator[slice]:
        """Slices of `points` rows, each small enough to hold every member's Gaussians."""
        size = max(1, _CHUNK_ENTRIES // (len(self.weights) * len(self.outputs) ** 2))
        return (slice(start, start + size) for start in range(0, points, size))

    def moments(self, x: np.ndarray, *, noise: bool = True) -> Moments:
        """The mixture's moments at `x`, of shape (points, inputs)."""
        return self.moments_of((self.gaussians(x[rows]) for rows in self.chunks(len(x))), noise)

    def moments_of(self, chunks: Iterable[Gaussians], noise: bool) -> Moments:
        """The same, from every member's Gaussians at consecutive runs of points."""
        parts = [mixture_moments(chunk, self.weights, self.signature.logarithmic, noise) for chunk in chunks]
        return Moments(*(np.concatenate(pieces) for pieces in zip(*parts, strict=True)))

    def linearize(self, x: np.ndarray) -> Linearization:
        """Moments at `x`, with the mean's Jacobian by central differences."""
        points, inputs = x.shape
        spans = [np.ptp(self.signature.data_bounds.get(name, (0, 0))) for name in self.inputs]
        step = 1e-5 * np.where(spans, spans, np.maximum(np.abs(x).max(axis=0), 1e-3))
        shifts = np.concatenate([np.zeros((1, inputs)), np.diag(step), -np.diag(step)])
        moments = self.moments((shifts[:, None] + x).reshape(-1, inputs))
        means = moments.mean.reshape(len(shifts), points, -1)
        slopes = (means[1 : inputs + 1] - means[inputs + 1 :]) / (2 * step[:, None, None])
        return Linearization(
            means[0], slopes.transpose(1, 2, 0), moments.model_covariance[:points], moments.noise[:points]
        )

    def _report(self) -> list[str | pd.DataFrame]:
        return [f"{type(self).__name__}: {', '.join(self.inputs)} → {', '.join(self.outputs)}"]


def mixture_moments(
    gaussians: Gaussians, weights: np.ndarray, logarithmic: np.ndarray, noise: bool, xp: Algebra = NUMBERS
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """The fields of `Moments`, by the law of total covariance, as numbers or as Pyomo expressions."""
    mean, within = gaussians.mean, gaussians.model_covariance
    extra = gaussians.noise_covariance if noise else np.zeros((1, 1, *within.shape[2:]))
    if logarithmic.any():
        total = within + extra
        mean = mean.copy()
        variance = np.diagonal(total, axis1=2, axis2=3)
        mean[..., logarithmic] = xp.exp(mean[..., logarithmic] + variance[..., logarithmic] / 2)
        mean = xp.named("member_mean", mean)
        within = _lognormal_covariance(mean, within, logarithmic, xp)
        extra = _lognormal_covariance(mean, total, logarithmic, xp) - within

    def average(values: np.ndarray) -> np.ndarray:
        if len(values) == 1:
            return values[0]
        return xp.matmul(weights[None, :], values.reshape(len(values), -1)).reshape(values.shape[1:])

    def outer(values: np.ndarray) -> np.ndarray:
        return values[..., :, None] * values[..., None, :]

    centre = xp.named("mixture_mean", average(mean))
    # Measured from the first member: with the mean in every term, Pyomo's walkers would take members² steps.
    deviation = mean - mean[0] if len(mean) > 1 else np.zeros(mean.shape)
    between = average(outer(deviation)) - outer(average(deviation))
    return centre, between, *(np.broadcast_to(average(part), between.shape) for part in (within, extra))  # type: ignore[return-value]


def _lognormal_covariance(
    mean: np.ndarray, covariance: np.ndarray, logarithmic: np.ndarray, xp: Algebra
) -> np.ndarray:
    """Cov(yᵢ, yⱼ) is mᵢmⱼ(exp Σᵢⱼ − 1) when both have a log link, and mᵢΣᵢⱼ when only yᵢ has."""
    both = logarithmic[:, None] & logarithmic
    core = covariance.astype(mean.dtype)
    core[..., both] = xp.exp(core[..., both]) - 1
    factor = np.where(logarithmic, mean, 1.0)
    return factor[..., :, None] * factor[..., None, :] * core


def _diagonal_matrices(variance: np.ndarray) -> np.ndarray:
    outputs = np.arange(variance.shape[-1])
    matrices = np.zeros((*variance.shape, len(outputs)), dtype=variance.dtype)
    matrices[..., outputs, outputs] = variance
    return matrices
