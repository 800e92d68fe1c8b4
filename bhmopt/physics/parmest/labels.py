"""What one experiment's labelled model says: its parameters, its readings and its settings."""

import copy
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
import pyomo.environ as pyo

from bhmopt.errors import DataError, ModelError
from bhmopt.physics.equation_reader import refuse_discrete


@dataclass(frozen=True, eq=False)
class LabelledModel:
    """Values are copied at once, since some experiments pass one model on from each to the next."""

    model: Any
    parameters: dict[str, Any]
    #: For each measured component, by name: the component, and its replicate readings.
    readings: dict[str, tuple[Any, np.ndarray]]
    #: Each fixed Var and mutable Param that is not a parameter, by name, and its value.
    settings: dict[str, tuple[Any, float]]
    #: What the equations may hold as a bare number: other Params, and the experiment's own data.
    numbers: dict[str, float]


def labelled_model(experiment: Any, position: int) -> LabelledModel:
    where = f"Experiment {position}"
    if not callable(getattr(experiment, "get_labeled_model", None)):
        raise ModelError(
            f"{where} is a {type(experiment).__name__}, which has no get_labeled_model. Pass the list that "
            "you give to parmest.Estimator."
        )
    # Many experiments keep the model that they build, and the user's own should stay as it is.
    model = copy.copy(experiment).get_labeled_model()
    for label in ("unknown_parameters", "experiment_outputs"):
        if not len(getattr(model, label, ())):
            raise ModelError(f"{where} labels no {label}. Give its model a Suffix of that name.")
    parameters = {each.name: each for label in model.unknown_parameters for each in _scalars(label)}
    refuse_discrete(parameters, "parameter")
    settings, numbers = {}, dict(_data(experiment))
    for variable in model.component_data_objects(pyo.Var):
        if variable.fixed and variable.value is not None:
            settings[variable.name] = variable, float(variable.value)
    for param in model.component_objects(pyo.Param):
        for index, item in param.sparse_items():
            value = pyo.value(item, exception=False) if callable(item) else item
            if isinstance(value, Real) and param.mutable:
                settings[item.name] = item, float(value)
            elif isinstance(value, Real):
                numbers[param.name if index is None else f"{param.name}[{index}]"] = float(value)
    settings = {name: setting for name, setting in settings.items() if name not in parameters}
    return LabelledModel(model, parameters, dict(_readings(model, where)), settings, numbers)


def _scalars(component: Any) -> list[Any]:
    return list(component.values()) if component.is_indexed() else [component]


def _readings(model: Any, where: str) -> Iterator[tuple[str, tuple[Any, np.ndarray]]]:
    for component, given in model.experiment_outputs.items():
        if not hasattr(component, "parent_component"):
            raise ModelError(f"{where} has the output {component}. Make it a pyo.Expression of the model.")
        try:
            values = np.array([np.nan if v is None else pyo.value(v) for v in _listed(given)], dtype=float)
        except (TypeError, ValueError):
            raise DataError(f"{where} has {given!r} for {component.name!r}, which is not a number.") from None
        yield component.name, (component, values)


def _listed(given: Any) -> list[Any]:
    return list(np.ravel(given)) if isinstance(given, list | tuple | np.ndarray | pd.Series) else [given]


def _data(experiment: Any) -> Iterator[tuple[str, float]]:
    """The numbers that an experiment holds, by themselves or in a dict or a table's row."""
    for name, held in getattr(experiment, "__dict__", {}).items():
        if isinstance(held, pd.DataFrame) and len(held) == 1:
            held = held.iloc[0]
        for key, value in held.items() if isinstance(held, Mapping | pd.Series) else [(name, held)]:
            if isinstance(value, Real):
                yield str(key), float(value)
