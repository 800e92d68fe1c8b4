"""What calibration and hybrid models ask of a physics model, and the kind that is one explicit function."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Protocol, runtime_checkable

import numpy as np

from bhmopt.errors import ModelError
from bhmopt.expressions import NUMBERS, Algebra, Formula
from bhmopt.expressions.derivatives import values_and_gradients
from bhmopt.tables import listing


@runtime_checkable
class GlassBox(Protocol):
    """η(x, θ), for `x` of shape (points, inputs) and `theta` of shape (draws, parameters).

    Columns follow the order of the names below. A value that cannot be computed is NaN.
    """

    @property
    def inputs(self) -> tuple[str, ...]: ...

    @property
    def parameters(self) -> tuple[str, ...]: ...

    @property
    def outputs(self) -> tuple[str, ...]: ...

    @property
    def needs_solve(self) -> bool:
        """Whether each value takes the solution of equations, and so is dear."""

    def values(self, x: np.ndarray, theta: np.ndarray, xp: Algebra = NUMBERS) -> np.ndarray:
        """η, of shape (draws, points, outputs). With a `BlockAlgebra`, `x` and η hold Pyomo expressions."""

    def sensitivities(self, x: np.ndarray, theta: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """η, and ∂η/∂θ of shape (draws, points, outputs, parameters)."""


@dataclass(frozen=True)
class ExplicitModel:
    """A glass box traced from a function."""

    formula: Formula
    inputs: tuple[str, ...]
    parameters: tuple[str, ...]
    needs_solve: ClassVar[bool] = False

    @property
    def outputs(self) -> tuple[str, ...]:
        return tuple(self.formula.results)

    def values(self, x: np.ndarray, theta: np.ndarray, xp: Algebra = NUMBERS) -> np.ndarray:
        values = np.empty((len(theta), len(x), len(self.outputs)), dtype=object if xp.symbolic else float)
        for output, result in enumerate(self.formula.evaluate(self._arguments(x, theta), xp).values()):
            values[..., output] = result
        return values

    def sensitivities(self, x: np.ndarray, theta: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        values = np.empty((len(theta), len(x), len(self.outputs)))
        jacobian = np.zeros((*values.shape, len(self.parameters)))
        results = values_and_gradients(self.formula, self._arguments(x, theta), self.parameters)
        for output, (value, gradient) in enumerate(results.values()):
            values[..., output] = value
            for name, slope in gradient.items():
                jacobian[..., output, self.parameters.index(name)] = slope
        return values, jacobian

    def _arguments(self, x: np.ndarray, theta: np.ndarray) -> dict[str, np.ndarray]:
        columns = [*x.T[:, None, :], *theta.T[:, :, None]]
        return dict(zip(self.inputs + self.parameters, columns, strict=True))


def as_glass_box(
    model: GlassBox | Callable[..., Any], inputs: Sequence[str], parameters: Sequence[str], output: str
) -> GlassBox:
    """Trace `model` if it is a function, and check that it needs nothing but `inputs` and `parameters`.

    A function's single unnamed result is called `output`.
    """
    if both := [name for name in parameters if name in inputs]:
        raise ModelError(f"{listing(both)} is both an input and a parameter. It can only be one.")
    if isinstance(model, GlassBox):
        for kind, needed, given in (
            ("input", model.inputs, inputs),
            ("parameter", model.parameters, parameters),
        ):
            if absent := [name for name in needed if name not in given]:
                raise ModelError(f"The glass box has the {kind} {listing(absent)}, but got {listing(given)}.")
        return model
    formula = Formula.trace(model, [*inputs, *parameters], role="the glass box")
    if not formula.results or any(map(formula.is_condition, formula.results)):
        raise ModelError("The glass box must return a number, or a dict of numbers by output name.")
    formula = replace(formula, results={name or output: step for name, step in formula.results.items()})
    used = formula.arguments
    return ExplicitModel(
        formula,
        tuple(name for name in inputs if name in used),
        tuple(name for name in parameters if name in used),
    )
