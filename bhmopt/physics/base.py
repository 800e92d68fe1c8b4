"""What calibration and hybrid models ask of a physics model."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from operator import attrgetter
from typing import Any, ClassVar, Protocol, Self, runtime_checkable

import numpy as np
import pandas as pd

from bhmopt.expressions import NUMBERS, Algebra
from bhmopt.physics.ranges import InputRanges
from bhmopt.storage import Supplied


class GlassBox(Supplied, ABC):
    """η(x, θ), for `x` of shape (points, inputs) and `theta` of shape (draws, parameters).

    A subclass names its `inputs`, `parameters` and `outputs`, in the order of the columns, and supplies
    `values` and `sensitivities`. Whatever else bhmopt asks of a glass box is declared here with a default.
    """

    #: False if its values have an error of their own, which `error_in_groups` then states.
    is_exact: ClassVar[bool] = True

    @classmethod
    def of(cls, model: Any) -> Any:
        """`model` with these defaults, if it is of the user's own class. A function stays as it is."""
        return OwnGlassBox(model) if isinstance(model, _Bare) and not isinstance(model, cls) else model

    @abstractmethod
    def values(self, x: np.ndarray, theta: np.ndarray, xp: Algebra = NUMBERS) -> np.ndarray:
        """η, of shape (draws, points, outputs), and NaN where it cannot be computed.

        With a `BlockAlgebra`, `x` and η hold Pyomo expressions.
        """

    @abstractmethod
    def sensitivities(self, x: np.ndarray, theta: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """η, and ∂η/∂θ of shape (draws, points, outputs, parameters)."""

    @property
    def needs_solve(self) -> bool:
        """Whether each value takes the solution of equations, and so is dear."""
        return False

    def stated_units(self) -> dict[str, str]:
        """The units, as text, that the model itself gives its inputs and outputs."""
        return {}

    def parameter_limits(self) -> InputRanges | None:
        """The ranges at which priors are cut off, if it has any."""
        return None

    def check_inputs(self, X: pd.DataFrame) -> None:
        """Raise a `DataError` for a row of the clean table `X` that no parameters could suit."""

    def explain(self, x: np.ndarray, theta: np.ndarray) -> str:
        """Why there is no value at one row of inputs and one of parameters."""
        return f"it gives {self.values(x[None], theta[None]).ravel().tolist()}"

    def called(self, name: str) -> Self:
        """This glass box with `name` for its output, if that has none of its own."""
        return self

    def summary(self) -> str:
        """What a printed hybrid model says of it, if anything."""
        return ""

    def focused(self, theta: np.ndarray) -> Self:
        """This glass box, with the error that it has on average over the draws `theta`."""
        return self

    def error_in_groups(
        self, x: np.ndarray, values: np.ndarray, output: str, xp: Algebra = NUMBERS, *, relative: bool = False
    ) -> np.ndarray:
        """The covariance of one output's error or, if `relative`, of its logarithm's, within each group.

        `x` is (groups, points, inputs), the output's `values` are (draws, groups × points), and the result is
        (draws or 1, groups, points, points).
        """
        return np.zeros((1, len(x), x.shape[1], x.shape[1]))

    def error_covariance(self, x: np.ndarray, output: str, *, relative: bool = False) -> np.ndarray:
        """The same between the rows of `x`, for the output's typical values."""
        return np.zeros((len(x), len(x)))


@runtime_checkable
class _Bare(Protocol):
    inputs: tuple[str, ...]
    parameters: tuple[str, ...]
    outputs: tuple[str, ...]
    needs_solve: bool

    def values(self, x: np.ndarray, theta: np.ndarray, xp: Algebra = NUMBERS) -> np.ndarray: ...

    def sensitivities(self, x: np.ndarray, theta: np.ndarray) -> tuple[np.ndarray, np.ndarray]: ...


@dataclass(frozen=True, eq=False)
class OwnGlassBox(GlassBox):
    """An object of the user's own class, which has only what a glass box cannot do without."""

    model: _Bare
    inputs = property(attrgetter("model.inputs"))
    parameters = property(attrgetter("model.parameters"))
    outputs = property(attrgetter("model.outputs"))
    needs_solve = property(attrgetter("model.needs_solve"))

    def values(self, x: np.ndarray, theta: np.ndarray, xp: Algebra = NUMBERS) -> np.ndarray:
        return self.model.values(x, theta, xp)

    def sensitivities(self, x: np.ndarray, theta: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return self.model.sensitivities(x, theta)
