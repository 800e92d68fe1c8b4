"""What every learned model is: a weighted set of Gaussians over named outputs, given named inputs."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass, fields, is_dataclass, replace
from enum import Enum
from operator import attrgetter
from typing import Any, Self

import numpy as np
import pandas as pd

from bhmopt.checks import by_name, finite_vector
from bhmopt.data.cells import labelled
from bhmopt.data.columns import named_table
from bhmopt.display import Report
from bhmopt.errors import ModelError
from bhmopt.expressions import NUMBERS, Algebra
from bhmopt.numerics.compression import even_subsample
from bhmopt.predictors.gaussians import Gaussians, Linearization, Moments, mixture_moments
from bhmopt.predictors.prediction import Prediction
from bhmopt.predictors.signature import Signature
from bhmopt.storage import Immutable, Saveable, stored

CHUNK_ENTRIES = 250_000  # 2 MB an array, which stays in the processor's cache


class Cost(Enum):
    """At a high cost, decisions survey fewer members and points, and remember what they have evaluated."""

    LOW = "low"
    HIGH = "high"


class Predictor(Report, Saveable, Immutable, ABC):
    """A learned model. Everything in bhmopt that decides or controls takes any predictor.

    A subclass holds plain data and supplies `signature`, `weights` and `gaussians`. Whatever else bhmopt
    asks of any predictor is declared here with a default, and `Wrapper` passes it on.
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
        """Whether each member's value takes the solution of equations."""
        return False

    @property
    def cost(self) -> Cost:
        """What it takes to evaluate every member."""
        return Cost.HIGH if self.needs_solve else Cost.LOW

    @property
    def conformal_scores(self) -> np.ndarray | None:
        """(y − mean) / std at any rows that the model kept out of all its learning: (rows, outputs)."""
        return None

    @property
    def ordered_scores(self) -> np.ndarray:
        """The same at held-out rows in their order in time, which tells a sensor's noise from the plant's."""
        return np.zeros((0, len(self.outputs)))

    @property
    def identity(self) -> Hashable:
        """Equal for predictors that describe one plant with the same members, and so share their errors.

        Units and the run play no part. A learned model is known by its numbers, so copies are one model.
        """
        if not is_dataclass(self):
            return id(self)
        return tuple(id(getattr(self, part.name)) for part in fields(self) if part.name != "signature")

    @property
    def input_ranges(self) -> dict[str, tuple[float, float]]:
        """Where the model is meant to be used: the bounds that its fit was given, or else its data's."""
        return self.signature.data_bounds

    @property
    def findings(self) -> tuple[str, ...]:
        """What needs the user's action, in sentences."""
        return ()

    @property
    def suspect_rows(self) -> list[Any]:
        """The labels of the wild rows, which the fit left out."""
        return []

    @property
    def doubted_inputs(self) -> np.ndarray | None:
        """Any inputs (rows, inputs) with an odd reading that may be real, which a repeat would settle."""
        return None

    @property
    def can_update(self) -> bool:
        return type(self).update is not Predictor.update

    def update(self, X: Any, Y: Any) -> "Predictor":
        """A new model that has also learned from the rows `X` and `Y`."""
        raise ModelError(f"A {type(self).__name__} cannot be updated. Update the model that it came from.")

    def report(self) -> Report:
        """How well the model fits its data."""
        raise ModelError(f"A {type(self).__name__} has no report. Print it to see what is known of its fit.")

    def for_run(self, run: Any) -> "Predictor":
        """This model for the run with that label in its data."""
        raise ModelError(f"A {type(self).__name__} cannot continue a run. Use bo.calibrate or bo.fit_gp.")

    def at(self, time: Any) -> "Predictor":
        """This model for one time."""
        raise ModelError(f"A {type(self).__name__} has no time. Use bo.calibrate or bo.fit_gp, with time=.")

    def timed(self, X: Any) -> tuple["Predictor", Any]:
        """If the rows of `X` have times that matter, this model and `X` with those as one more input."""
        return self, X

    def by_draw(self, errors: np.ndarray) -> np.ndarray:
        """Members' shares of the sampling error, added up where they repeat one posterior draw."""
        return errors

    def check_inputs(self, X: pd.DataFrame) -> None:
        """Refuse, by name, any row of this clean table that the model cannot speak for."""

    def predict(self, X: Any, *, noise: bool = True) -> Prediction:
        """Predict the next observation at each row of `X` or, with `noise=False`, the underlying response."""
        predictor, X = self.timed(X)
        table = predictor.signature.read(X)
        predictor.check_inputs(table)
        prediction = Prediction.of(predictor, table, noise)
        return prediction if predictor is self else replace(prediction, X=prediction.X[list(self.inputs)])

    def unwrapped(self) -> tuple["Predictor", dict[str, float]]:
        """The predictor behind any calls of `given`, and the inputs that those hold."""
        return self, {}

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
        return even_subsample(self.weights, count)[0]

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


def _passed_on(name: str) -> Any:
    return property(attrgetter(f"predictor.{name}"))


class Wrapper(Predictor):
    """Another view of `predictor`. A subclass overrides only what it changes."""

    predictor: Predictor

    @abstractmethod
    def around(self, predictor: Predictor) -> Predictor:
        """The same view of a changed `predictor`."""

    def completed(self, x: np.ndarray) -> np.ndarray:
        """The wrapped predictor's inputs, along the last axis."""
        return x

    def selected(self, members: np.ndarray | None) -> np.ndarray | None:
        """The wrapped predictor's members."""
        return members

    def gaussians(self, x: np.ndarray, members: np.ndarray | None = None, xp: Algebra = NUMBERS) -> Gaussians:
        return self.predictor.gaussians(self.completed(x), self.selected(members), xp)

    def response_covariance(
        self, x: np.ndarray, members: np.ndarray | None = None, xp: Algebra = NUMBERS
    ) -> np.ndarray:
        return self.predictor.response_covariance(self.completed(x), self.selected(members), xp)

    weights = _passed_on("weights")
    members_are_draws = _passed_on("members_are_draws")
    needs_solve = _passed_on("needs_solve")
    cost = _passed_on("cost")
    conformal_scores = _passed_on("conformal_scores")
    ordered_scores = _passed_on("ordered_scores")
    identity = _passed_on("identity")
    findings = _passed_on("findings")
    suspect_rows = _passed_on("suspect_rows")
    can_update = _passed_on("can_update")
    report = _passed_on("report")
    by_draw = _passed_on("by_draw")
    chunks = _passed_on("chunks")

    @property
    def input_ranges(self) -> dict[str, tuple[float, float]]:
        return {name: ends for name, ends in self.predictor.input_ranges.items() if name in self.inputs}

    @property
    def doubted_inputs(self) -> np.ndarray | None:
        doubted = self.predictor.doubted_inputs
        return None if doubted is None else doubted[:, np.isin(self.predictor.inputs, self.inputs)]

    def update(self, X: Any, Y: Any, **options: Any) -> Predictor:
        return self.around(self.predictor.update(X, Y, **options))

    def for_run(self, run: Any) -> Predictor:
        return self.around(self.predictor.for_run(run))

    def at(self, time: Any) -> Predictor:
        return self.around(self.predictor.at(time))

    def timed(self, X: Any) -> tuple[Predictor, Any]:
        predictor, X = self.predictor.timed(X)
        return self if predictor is self.predictor else self.around(predictor), X

    def for_control(self, states: Collection[str], inputs: Collection[str]) -> Predictor:
        planned = self.predictor.for_control(states, inputs)
        return self if planned is self.predictor else self.around(planned)

    def check_inputs(self, X: pd.DataFrame) -> None:
        columns = list(self.predictor.inputs)
        self.predictor.check_inputs(pd.DataFrame(self.completed(X.to_numpy()), X.index, columns))

    def predict(self, X: Any, *, noise: bool = True, run: Any = None) -> Prediction:
        return super().predict(X, noise=noise) if run is None else self.for_run(run).predict(X, noise=noise)

    def _report(self) -> list[str | pd.DataFrame]:
        return [*super()._report(), *self.predictor._report()]


@stored("PartlyGiven", "signature predictor fixed")
@dataclass(frozen=True, repr=False, eq=False)
class PartlyGiven(Wrapper):
    """A predictor with some of its inputs held at known values. `Predictor.given` makes one."""

    signature: Signature
    predictor: Predictor
    fixed: dict[str, float]

    def around(self, predictor: Predictor) -> Predictor:
        # An update may add a level, and so move the held one.
        held = labelled(pd.DataFrame([self.fixed]), self.predictor.signature.levels).to_dict("records")
        return predictor.given(held[0] if held else {}).with_units(self.signature.units)

    def completed(self, x: np.ndarray) -> np.ndarray:
        columns = dict(zip(self.inputs, np.moveaxis(x, -1, 0), strict=True))
        columns |= {name: np.full(x.shape[:-1], value) for name, value in self.fixed.items()}
        return np.stack([columns[name] for name in self.predictor.inputs], axis=-1)

    def unwrapped(self) -> tuple[Predictor, dict[str, float]]:
        whole, fixed = self.predictor.unwrapped()
        return whole, fixed | self.fixed

    def update(self, X: Any, Y: Any, **options: Any) -> Predictor:
        """A held input that `X` does not have is taken at its held value."""
        table = named_table(X, "X")
        held = pd.DataFrame(
            {name: value for name, value in self.fixed.items() if name not in table}, table.index
        )
        return super().update(table.assign(**labelled(held, self.predictor.signature.levels)), Y, **options)

    def linearize(self, x: np.ndarray) -> Linearization:
        whole = self.predictor.linearize(self.completed(x))
        free = [name not in self.fixed for name in self.predictor.inputs]
        return replace(whole, jacobian=whole.jacobian[..., free])
