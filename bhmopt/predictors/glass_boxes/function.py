"""What calibration and hybrid models ask of a physics model, and the kind that is one explicit function."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Protocol, runtime_checkable

import numpy as np
import pandas as pd
import pyomo.environ as pyo

from bhmopt.errors import ModelError, listing
from bhmopt.expressions import NUMBERS, Algebra, Formula
from bhmopt.expressions.derivatives import values_and_gradients
from bhmopt.expressions.formula import SOURCES
from bhmopt.expressions.units import magnitude, pyomo_unit
from bhmopt.predictors.glass_boxes.emulator import Emulator
from bhmopt.predictors.signature import Signature
from bhmopt.storage import stored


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


@runtime_checkable
class SelfChecking(Protocol):
    """A glass box that also knows its units and bounds, and can say why it failed."""

    @property
    def units(self) -> dict[str, str]:
        """The units, as text, that the model itself gives its inputs and outputs."""

    def check_inputs(self, X: pd.DataFrame) -> None:
        """Raise a `DataError` for a row of the clean table `X` that no parameters could suit."""

    def explain(self, x: np.ndarray, theta: np.ndarray) -> str:
        """Why there is no value at one row of inputs and one of parameters."""


@stored("ExplicitModel", "formula inputs parameters")
@dataclass(frozen=True)
class ExplicitModel:
    """A glass box traced from a function. `theta` may also be (draws, points, parameters)."""

    formula: Formula
    inputs: tuple[str, ...]
    parameters: tuple[str, ...]
    needs_solve: ClassVar[bool] = False

    @property
    def outputs(self) -> tuple[str, ...]:
        return tuple(self.formula.results)

    @property
    def units(self) -> dict[str, str]:
        return {}

    def check_inputs(self, X: pd.DataFrame) -> None:
        """A formula has no bounds."""

    def explain(self, x: np.ndarray, theta: np.ndarray) -> str:
        computed = self.formula.evaluate_steps(self._arguments(x[None], theta[None]))
        for value, (operation, *operands) in zip(computed, self.formula.steps, strict=True):
            if operation not in SOURCES and not np.isfinite(value).all():
                given = ", ".join(f"{np.asarray(computed[operand]).item():.6g}" for operand in operands)
                return f"it computes {operation}({given})"
        return f"it gives {self.values(x[None], theta[None]).ravel().tolist()}"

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
        columns = [*x.T[:, None, :], *(theta.T[:, :, None] if theta.ndim == 2 else np.moveaxis(theta, 2, 0))]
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
        return model.called(output) if isinstance(model, Emulator) else model
    try:
        formula = Formula.trace(model, [*inputs, *parameters], role="the glass box")
    except Exception as error:
        # A mistake in the names is no reason to emulate. Whatever the function itself raises on symbols is.
        if isinstance(error, ModelError) and isinstance(error.__cause__, KeyError | None):
            raise
        said = f"The glass box cannot be traced ({type(error).__name__}: {error})."
        raise ModelError(
            f"{error if isinstance(error, ModelError) else said} If it is a simulator, such as one that "
            "calls solve_ivp, make a glass box of it with bo.emulate."
        ) from error
    if not formula.results or any(map(formula.is_condition, formula.results)):
        raise ModelError("The glass box must return a number, or a dict of numbers by output name.")
    formula = replace(formula, results={name or output: step for name, step in formula.results.items()})
    used = formula.arguments
    return ExplicitModel(
        formula,
        tuple(name for name in inputs if name in used),
        tuple(name for name in parameters if name in used),
    )


def with_own_units(signature: Signature, box: GlassBox) -> Signature:
    """Add the units that the glass box has itself. Its numbers mean nothing in any others."""
    if not isinstance(box, SelfChecking):
        return signature
    own = {name: unit for name, unit in box.units.items() if name in signature.inputs + signature.outputs}
    for name, unit in signature.units.items():
        if name in own and not math.isclose(
            pyo.value(magnitude(pyomo_unit(unit), own[name], role=repr(name))), 1
        ):
            raise ModelError(
                f"{name!r} is given in {unit}, but the glass box has it in {own[name]}. Convert the data."
            )
    return replace(signature, units=signature.units | own)
