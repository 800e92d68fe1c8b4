"""Dead time: each delayed value is a column of the model, which holds its source as it was earlier.

An input with a dead time stands for its own earlier value. A path from an input to a state gets a parameter
that holds that value, for the state's rate to read. A late reading belongs to the time of its sample.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from bhmopt.checks import real_number
from bhmopt.dynamics.model import DynamicModel
from bhmopt.errors import DataError, ModelError, listing
from bhmopt.expressions.rewriting import merged, passed_through, selected, substituted


def read_delays(model: DynamicModel, given: Any) -> dict[str, Any]:
    """The fields of `model` that the user's `delays` change."""
    if not isinstance(given, Mapping):
        raise DataError(f"delays must be a dict of values by name, not {type(given).__name__}.")
    delays: dict[str, float | str] = {}
    paths: dict[str, str] = {}
    formula = model.formula
    for key, steps in given.items():
        if isinstance(key, tuple) and len(key) == 2:
            source, state = (str(name).strip() for name in key)
            _check_path(model, source, state)
            column = f"{source}->{state}"
            paths[column] = source
            renamed = selected(passed_through([column]), {source: column})
            formula = merged(formula, substituted(selected(formula, [state]), renamed))
        elif (column := str(key).strip()) not in (*model.inputs, *model.measurements):
            raise DataError(
                f"delays names {key!r}, which is none of {listing([*model.inputs, *model.measurements])}, "
                "nor a pair of an input and a state."
            )
        if (steps := _dead_time(model, key, steps)) or column in paths:
            delays[column] = steps
    parameters = model.parameters | dict.fromkeys(paths, 0.0)
    return {"delays": delays, "paths": paths, "formula": formula, "parameters": parameters}


def _dead_time(model: DynamicModel, key: Any, steps: Any) -> float | str:
    if not isinstance(steps, str):
        number = real_number(steps, f"delays[{key!r}], in steps,", least=0)
        return number if number % 1 else int(number)
    if (name := steps.strip()) not in model.parameters:
        raise ModelError(f"delays[{key!r}] is {name!r}, which is not in parameters=.")
    real_number(model.parameters[name], f"The dead time {name!r}, in steps,", least=0)
    return name


def _check_path(model: DynamicModel, source: str, state: str) -> None:
    role = f"delays names the path {(source, state)!r}"
    if source not in model.inputs or state not in model.states:
        raise DataError(
            f"{role}, but a path leads from one of the inputs {listing(model.inputs)} to one of the states "
            f"{listing(model.states)}."
        )
    arguments = selected(model.formula, [state]).arguments
    if source in model.equations.arguments and not set(model.algebraic).isdisjoint(arguments):
        raise ModelError(
            f"{role}, but {source!r} may also reach {state!r} through an algebraic variable. Delay the input "
            "as a whole, or write that variable's formula into the state's equation."
        )
    if source not in arguments:
        raise ModelError(f"{role}, but the equation of {state!r} does not use {source!r}.")


def refuse_varying(model: DynamicModel, parameters: np.ndarray, role: str) -> None:
    """Refuse `parameters` (..., parameters) in which a dead time is not the system's own."""
    for name in model.lags:
        if (parameters[..., list(model.parameters).index(name)] != model.parameters[name]).any():
            raise DataError(
                f"{role} gives the dead time {name!r} another value than the system's "
                f"{model.parameters[name]:g}. A dead time is constant: set it in the system's parameters=."
            )


def interpolated(series: Callable[[int], Any], position: Any) -> Any:
    """A `series` of numbers or expressions, read between its steps. Step 0 stands for earlier ones."""
    position = np.maximum(position, 0)
    steps = range(math.floor(position.min()), math.ceil(position.max()) + 1)
    if len(steps) == 1:
        return series(steps[0])
    return sum(series(step) * np.maximum(1 - np.abs(position - step), 0) for step in steps)


def held_means(times: np.ndarray, values: np.ndarray, starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
    """The means over some intervals of `values` that hold from their `times` on, and the first one before."""
    # Far above rounding, and far below any interval.
    nudge = 1e-11 * (times[-1] + np.abs(starts).max())
    first = np.maximum(np.searchsorted(times, starts + nudge, side="right") - 1, 0)
    last = np.maximum(np.searchsorted(times, ends - nudge, side="right") - 1, first)
    changes = values - values[0]
    totals = np.append(0, np.cumsum(changes[:-1] * np.diff(times)))
    areas = totals[last] + changes[last] * (ends - times[last])
    areas -= totals[first] + changes[first] * (starts - times[first])
    moves = np.append(0, np.cumsum(np.diff(values) != 0))
    steady = moves[first] == moves[last]
    return np.where(steady, values[first], values[0] + areas / np.where(steady, 1, ends - starts))
