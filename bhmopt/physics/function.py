"""A glass box that is one explicit function, and reading whatever the user gives as a glass box."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyomo.environ as pyo

from bhmopt.errors import ModelError, listing
from bhmopt.expressions import NUMBERS, Algebra, Formula
from bhmopt.expressions.derivatives import values_and_gradients
from bhmopt.expressions.formula import SOURCES
from bhmopt.expressions.units import magnitude, pyomo_unit
from bhmopt.physics.base import GlassBox
from bhmopt.predictors.signature import Signature
from bhmopt.storage import stored


@stored("ExplicitModel", "formula inputs parameters")
@dataclass(frozen=True)
class ExplicitModel(GlassBox):
    """A glass box traced from a function. `theta` may also be (draws, points, parameters)."""

    formula: Formula
    inputs: tuple[str, ...]
    parameters: tuple[str, ...]

    @property
    def outputs(self) -> tuple[str, ...]:
        return tuple(self.formula.results)

    def explain(self, x: np.ndarray, theta: np.ndarray) -> str:
        computed = self.formula.evaluate_steps(self._arguments(x[None], theta[None]))
        for value, (operation, *operands) in zip(computed, self.formula.steps, strict=True):
            if operation not in SOURCES and not np.isfinite(value).all():
                given = ", ".join(f"{np.asarray(computed[operand]).item():.6g}" for operand in operands)
                return f"it computes {operation}({given})"
        return super().explain(x, theta)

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
    model = GlassBox.of(model)
    if isinstance(model, GlassBox):
        for kind, needed, given in (
            ("input", model.inputs, inputs),
            ("parameter", model.parameters, parameters),
        ):
            if absent := [name for name in needed if name not in given]:
                raise ModelError(f"The glass box has the {kind} {listing(absent)}, but got {listing(given)}.")
        return model.called(output)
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
    columns = signature.inputs + signature.outputs
    stated = {name: unit for name, unit in box.stated_units().items() if name in columns}
    for name, unit in signature.units.items():
        if name in stated and not math.isclose(
            pyo.value(magnitude(pyomo_unit(unit), stated[name], role=repr(name))), 1
        ):
            raise ModelError(
                f"{name!r} is given in {unit}, but the glass box has it in {stated[name]}. Convert the data."
            )
    return replace(signature, units=signature.units | stated)
