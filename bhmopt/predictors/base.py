"""What every learned model is: a weighted set of Gaussians over named outputs, given named inputs."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pandas as pd

from bhmopt.checks import by_name, finite_vector
from bhmopt.display import Report
from bhmopt.errors import ModelError
from bhmopt.expressions import NUMBERS, Algebra
from bhmopt.predictors.gaussians import Gaussians, Linearization, Moments, mixture_moments
from bhmopt.predictors.prediction import Prediction
from bhmopt.predictors.signature import Signature
from bhmopt.storage import Immutable, Saveable, stored

CHUNK_ENTRIES = 250_000  # 2 MB an array, which stays in the processor's cache


class Predictor(Report, Saveable, Immutable, ABC):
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

    def response_covariance(
        self, x: np.ndarray, members: np.ndarray | None = None, xp: Algebra = NUMBERS
    ) -> np.ndarray:
        """Each member's covariance of each output, without noise, between the points of each group.

        `x` is (groups, points, inputs), and the result (members or 1, groups, outputs, points, points).
        """
        raise ModelError(
            f"A {type(self).__name__} does not say how its errors at two inputs are related, so it can feed "
            "only one of the blocks that are joined."
        )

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

    @property
    def conformal_scores(self) -> np.ndarray | None:
        """(y − mean) / std at any rows that the model kept out of all its learning: (rows, outputs)."""
        return None

    def predict(self, X: Any, *, noise: bool = True) -> Prediction:
        """Predict the next observation at each row of `X` or, with `noise=False`, the underlying response."""
        return Prediction.of(self, self.signature.read(X), noise)

    def given(self, values: Mapping[str, Any]) -> "Predictor":
        """This model with some inputs held at `values`, such as `{"grade": "A"}`, and so no longer inputs."""
        named = self.signature.encode(by_name(values, "given", self.inputs))
        fixed = dict(zip(named, finite_vector(named, list(named), "given").tolist(), strict=True))
        return PartlyGiven(self.signature.without(fixed), self, fixed)

    def for_control(self, states: Collection[str], inputs: Collection[str]) -> "Predictor":
        """What a controller with these states and manipulated inputs plans with."""
        return self

    def with_units(self, units: Mapping[str, Any]) -> Self:
        """A copy whose columns carry Pyomo units, such as `{"T": pyo.units.K}`."""
        twin = copy.copy(self)
        object.__setattr__(twin, "signature", self.signature.with_units(units))
        return twin

    def some_members(self, count: int) -> np.ndarray:
        """The positions of at most `count` members, evenly spaced."""
        return np.unique(np.linspace(0, len(self.weights) - 1, count).astype(int))

    def chunks(self, points: int) -> Iterator[slice]:
        """Slices of `points` rows, each small enough to hold every member's Gaussians."""
        size = max(1, CHUNK_ENTRIES // (len(self.weights) * len(self.outputs) ** 2))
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


@stored("PartlyGiven", "signature predictor fixed")
@dataclass(frozen=True, repr=False, eq=False)
class PartlyGiven(Predictor):
    """A predictor with some of its inputs held at known values. `Predictor.given` makes one."""

    signature: Signature
    predictor: Predictor
    fixed: dict[str, float]

    @property
    def weights(self) -> np.ndarray:
        return self.predictor.weights

    @property
    def members_are_draws(self) -> bool:
        return self.predictor.members_are_draws

    @property
    def needs_solve(self) -> bool:
        return self.predictor.needs_solve

    @property
    def conformal_scores(self) -> np.ndarray | None:
        return self.predictor.conformal_scores

    def for_control(self, states: Collection[str], inputs: Collection[str]) -> Predictor:
        return replace(self, predictor=self.predictor.for_control(states, inputs))

    def chunks(self, points: int) -> Iterator[slice]:
        return self.predictor.chunks(points)

    def gaussians(self, x: np.ndarray, members: np.ndarray | None = None, xp: Algebra = NUMBERS) -> Gaussians:
        return self.predictor.gaussians(self._completed(x), members, xp)

    def linearize(self, x: np.ndarray) -> Linearization:
        whole = self.predictor.linearize(self._completed(x))
        free = [name not in self.fixed for name in self.predictor.inputs]
        return replace(whole, jacobian=whole.jacobian[..., free])

    def _completed(self, x: np.ndarray) -> np.ndarray:
        columns = dict(zip(self.inputs, x.T, strict=True))
        columns |= {name: np.full(len(x), value) for name, value in self.fixed.items()}
        return np.stack([columns[name] for name in self.predictor.inputs], axis=1)
