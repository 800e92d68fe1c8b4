"""A predictor tied to the Pyomo expressions that feed it."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pyomo.environ as pyo
from pyomo.common.collections import ComponentSet

from bhmopt.compile.derivatives.expressions import compile_expressions
from bhmopt.decisions.integration.normals import Normals
from bhmopt.errors import ModelError, listing
from bhmopt.expressions import NUMBERS, BlockAlgebra, objects
from bhmopt.expressions.algebra import is_expression, is_number, leaves_of
from bhmopt.expressions.units import magnitude
from bhmopt.numerics.compression import even_subsample
from bhmopt.numerics.quadrature import stretched_points
from bhmopt.predictors.base import Cost, Predictor

#: Four measures' surveys, at 16 pieces each.
_REMEMBERED = 64


class Surveys:
    """Recent evaluations over the inputs' ranges, for refinement and other entries of an indexed block."""

    def __init__(self) -> None:
        self.found: dict[Hashable, Any] = {}
        self.sources: list[Source] = []

    def __reduce__(self) -> tuple[type, tuple[()]]:
        # Copies of a model start afresh, and so stay small.
        return Surveys, ()

    def remembered(self, key: Hashable, compute: Callable[[], Any]) -> Any:
        if key not in self.found:
            self.found[key] = compute()
        value = self.found.pop(key)
        self.found = dict(list(self.found.items())[-_REMEMBERED:]) | {key: value}
        return value


class Source:
    """`inputs` are pure numbers in the predictor's units and order."""

    def __init__(self, predictor: Predictor, inputs: Sequence[Any], noise: bool, surveys: Surveys) -> None:
        self.predictor, self.noise, self.surveys = predictor, noise, surveys
        self.inputs = list(inputs)
        surveys.sources.append(self)
        self.weights = predictor.weights / predictor.weights.sum()

    @property
    def is_dear(self) -> bool:
        return self.predictor.cost is Cost.HIGH

    def affordable(self, count: int) -> tuple[np.ndarray, np.ndarray]:
        """All the members or, if they are dear, at most `count`; and their weights."""
        return even_subsample(self.weights, count if self.is_dear else len(self.weights))

    def ranges(self) -> np.ndarray:
        """Low and high of each input, (2, inputs): its bounds, but no further than the data can speak for."""
        found = []
        for name, expression in zip(self.predictor.inputs, self.inputs, strict=True):
            low, high = bounds_of(expression)
            if name in self.predictor.signature.data_bounds:
                least, most = self.predictor.signature.data_bounds[name]
                reach = (most - least) * (1.0 if np.isfinite(high - low) else 0.25)
                if max(low, least - reach) < min(high, most + reach):
                    low, high = max(low, least - reach), min(high, most + reach)
            found.append(finite_range(expression, (low, high)))
        return np.reshape(found, (-1, 2)).T

    def no_value(self, x: np.ndarray, what: str) -> ModelError:
        at = dict(zip(self.predictor.inputs, x.tolist(), strict=False))
        return ModelError(
            f"The {what} is not finite at {at}: the model, or the function of its outputs, "
            "has no value there for part of the distribution. Bound the inputs, or guard the function."
        )

    def normals(self, x: np.ndarray, rows: np.ndarray | None = None, weights: Any = None) -> Normals:
        """The Gaussians at `x` of the members in `rows`, with these `weights`; or of all, with their own."""
        weights = self.weights if weights is None else weights
        rows = None if rows is None or len(rows) == len(self.weights) else rows
        evaluate = partial(self.predictor.gaussians, x, rows)
        key = x.tobytes(), rows is None or rows.tobytes()
        gaussians = self.surveys.remembered(key, evaluate) if self.is_dear else evaluate()
        if len(weights) > 100 * len(x):
            # NumPy broadcasts several times faster with the long axis innermost.
            gaussians = replace(gaussians, mean=np.asfortranarray(gaussians.mean))
        return self._weighted(gaussians, weights, NUMBERS)

    def expressions(self, rows: np.ndarray, weights: np.ndarray, xp: BlockAlgebra) -> Normals:
        """The same as Pyomo expressions of the inputs."""
        x = xp.named("input", objects(self.inputs)[None])
        return self._weighted(self.predictor.gaussians(x, rows, xp), weights, xp)

    def _weighted(self, gaussians: Any, weights: np.ndarray, xp: Any) -> Normals:
        mean = xp.named("output_mean", gaussians.mean)
        covariance = xp.named("covariance", gaussians.covariance(self.noise))
        signature = self.predictor.signature
        return Normals(signature.outputs, signature.logarithmic, weights, mean, covariance, xp)


def require_predictor(predictor: Any, caller: str) -> None:
    if not isinstance(predictor, Predictor):
        kind = type(predictor).__name__
        raise ModelError(
            f"{caller} needs a predictor, as from bo.calibrate, bo.fit_gp or bo.fit_bnn, not {kind}."
        )


def named_inputs(predictor: Predictor, inputs: Mapping[str, Any]) -> dict[str, Any]:
    """`inputs` in the predictor's order, with a level as its position."""
    if not isinstance(inputs, Mapping):
        raise ModelError(
            f"inputs must be a dict with the keys {listing(predictor.inputs)} or, with index=, a function "
            "that returns one."
        )
    given = predictor.signature.encode({str(name).strip(): value for name, value in inputs.items()})
    if missing := [name for name in predictor.inputs if name not in given]:
        raise ModelError(f"inputs lacks {listing(missing)}. The predictor needs {listing(predictor.inputs)}.")
    if extra := [name for name in given if name not in predictor.inputs]:
        raise ModelError(f"inputs has {listing(extra)}, but the predictor takes {listing(predictor.inputs)}.")
    return {name: given[name] for name in predictor.inputs}


def input_expression(predictor: Predictor, name: str, value: Any) -> Any:
    """`value` as a pure number in the predictor's units."""
    if is_number(value) and np.isfinite(value):
        return float(value)
    if is_expression(value) and value.is_numeric_type():
        return magnitude(value, predictor.signature.units.get(name), role=f"the input {name!r}")
    shown = repr(value) if np.isscalar(value) else f"a {type(value).__name__}"
    raise ModelError(f"The input {name!r} must be one Var, expression or finite number, not {shown}.")


def free_variables(expressions: Sequence[Any]) -> list[Any]:
    return [variable for variable in _variables(expressions) if not variable.fixed]


def _variables(expressions: Sequence[Any]) -> list[Any]:
    # `identify_variables` shares one walker among all threads.
    leaves = (leaf for leaf in leaves_of(*expressions, into_measures=True) if not is_number(leaf))
    return list(ComponentSet(leaf for leaf in leaves if leaf.is_variable_type()))


def variable_bounds(variable: Any) -> tuple[float, float]:
    low, high = variable.bounds
    return -np.inf if low is None else low, np.inf if high is None else high


def bounds_of(expression: Any) -> tuple[float, float]:
    """The range of `expression` over its variables' bounds. Fixed ones count: they may be freed later."""
    variables = _variables([expression])
    if not variables:
        (value,) = current_values([expression])
        return (-np.inf, np.inf) if np.isnan(value) else (value, value)
    if expression is variables[0]:
        return variable_bounds(expression)
    # Pyomo's fbbt gives no finite range for a measure, whose formula repeats its variables.
    low, high = np.transpose([variable_bounds(variable) for variable in variables])
    if np.isfinite(high - low).all():
        points = low + (high - low) * stretched_points(64, len(variables), 0.2)
        values = compile_expressions([expression], variables)(points)
        if np.isfinite(values).all():
            return values.min(), values.max()
    return -np.inf, np.inf


def finite_range(expression: Any, bounds: tuple[float, float] | None = None) -> tuple[float, float]:
    """`bounds`, or the expression's own, or where they are open a neighbourhood of the current value."""
    low, high = bounds or bounds_of(expression)
    if np.isfinite(high - low):
        return low, high
    centre = np.clip(np.nan_to_num(current_values([expression])[0]), low, high)
    reach = 0.2 * abs(centre) or 1.0
    return max(low, centre - reach), min(high, centre + reach)


def current_point(expressions: Sequence[Any], low: np.ndarray, high: np.ndarray) -> np.ndarray:
    """The current values, with the middle of the range for one that is not set."""
    values = current_values(expressions)
    return np.where(np.isnan(values), (low + high) / 2, values)


def current_values(expressions: Sequence[Any]) -> np.ndarray:
    """NaN stands for a value that is not set."""
    values = np.full(len(expressions), np.nan)
    for position, expression in enumerate(expressions):
        # Pyomo only answers for a missing value with None, and not for an overflow.
        with suppress(ArithmeticError):
            values[position] = np.array(pyo.value(expression, exception=False), dtype=float)
    return values
