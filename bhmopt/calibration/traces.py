"""Posterior draws that a user brings: a table, or a trace from PyMC or ArviZ."""

import inspect
from collections.abc import Callable, Mapping
from itertools import product
from typing import Any

import numpy as np
import pandas as pd

from bhmopt.data.tables import numeric_table
from bhmopt.errors import DataError
from bhmopt.expressions.formula import call_by_name
from bhmopt.physics.base import GlassBox

_SAMPLE_DIMENSIONS = ("chain", "draw", "sample")


def read_draws(draws: Any, glass_box: Any) -> tuple[pd.DataFrame, Any, list[str]]:
    """The draws with a column for each number, a glass box that takes those columns, and its inputs.

    A vector `b` that the glass box uses gives the columns `b[0]`, `b[1]` and so on.
    """
    named, required, takes_all = _arguments(glass_box)
    vectors: dict[str, np.ndarray] = {}
    if type(draws).__module__.startswith(("arviz", "xarray")):
        stems = {name.partition("[")[0] for name in named}
        draws, vectors = _trace_columns(draws, lambda name: takes_all or name in stems)
    table = numeric_table(draws, "draws")
    if isinstance(glass_box, GlassBox):
        return table, glass_box, list(glass_box.inputs)
    inputs = [name for name in required if name not in table and name not in vectors]
    return table, _with_vectors(glass_box, vectors) if vectors else glass_box, inputs


def _arguments(glass_box: Any) -> tuple[list[str], list[str], bool]:
    """The names that it takes, those that it needs, and whether it takes any name."""
    if isinstance(glass_box, GlassBox):
        return list(glass_box.parameters), [], False
    every = inspect.signature(glass_box).parameters.values() if callable(glass_box) else ()
    named = [each for each in every if each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL)]
    required = [each.name for each in named if each.default is each.empty]
    return [each.name for each in named], required, any(each.kind is each.VAR_KEYWORD for each in every)


def _trace_columns(
    trace: Any, wanted: Callable[[str], bool]
) -> tuple[dict[str, np.ndarray], dict[str, np.ndarray]]:
    """A trace's columns, and for each vector the names of its columns, in its own shape."""
    posterior = getattr(trace, "posterior", trace)
    if hasattr(posterior, "to_dataset") and not hasattr(posterior, "data_vars"):
        posterior = posterior.to_dataset()  # One variable alone, as `az.extract` may return.
    columns, vectors = {}, {}
    for name, variable in getattr(posterior, "data_vars", {}).items():
        along = [dimension for dimension in _SAMPLE_DIMENSIONS if dimension in variable.dims]
        if not along or variable.dtype.kind not in "biuf":
            continue
        variable = variable.transpose(*along, ...)
        shape = variable.shape[len(along) :]
        values = variable.values.reshape(-1, int(np.prod(shape)))
        if values.shape[1] == 1:
            # A trace often holds derived quantities with gaps, which matter only if they are used.
            if wanted(name) or np.isfinite(values).all():
                columns[name] = values[:, 0]
            names = [name]
        elif wanted(name):
            labels = product(*(variable[dimension].values for dimension in variable.dims[len(along) :]))
            names = [f"{name}[{','.join(map(str, label))}]" for label in labels]
            columns |= dict(zip(names, values.T, strict=True))
        if shape and wanted(name):
            vectors[name] = np.reshape(names, shape)
    if not columns:
        raise DataError("draws is a trace, but its posterior group has no variable that the glass box takes.")
    return columns, vectors


def _with_vectors(function: Callable[..., Any], vectors: Mapping[str, np.ndarray]) -> Callable[..., Any]:
    def of_columns(**values: Any) -> Any:
        arrays = {name: np.empty(names.shape, dtype=object) for name, names in vectors.items()}
        for name, array in arrays.items():
            for position, column in np.ndenumerate(vectors[name]):
                array[position] = values[column]
        result = call_by_name(function, values | arrays, role="the glass box")
        return (
            {key: _scalar(each) for key, each in result.items()}
            if isinstance(result, Mapping)
            else _scalar(result)
        )

    return of_columns


def _scalar(value: Any) -> Any:
    """A variable of shape (1,) may be used as `b` or as `b[0]`. The first leaves an array of one result."""
    return value.item() if isinstance(value, np.ndarray) and value.size == 1 else value
