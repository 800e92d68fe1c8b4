"""Which components are the outputs, and the table of their readings."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import pyomo.environ as pyo
from pyomo.core.expr import identify_variables
from pyomo.dae import ContinuousSet
from pyomo.util.slices import slice_component_along_sets

from bhmopt.errors import ModelError
from bhmopt.physics.parmest.labels import LabelledModel


@dataclass(frozen=True, eq=False)
class OutputLayout:
    """Outputs that were measured along a set, such as time, are one column with a row for each sample."""

    #: That set's name and points; None and one point if there is none.
    axis: str | None
    grid: np.ndarray
    #: For each column of the table, its component at each point of the grid.
    columns: dict[str, list[Any]]


def output_layout(experiments: Sequence[LabelledModel], *, has_inputs: bool) -> OutputLayout:
    model, found = experiments[0].model, {}
    for position, experiment in enumerate(experiments):
        for name, (own, _) in experiment.readings.items():
            if name not in found:
                found[name] = find_in(model, own, f"Experiment {position} measures")
    # parmest lets inputs stand among the outputs, where no parameter can move them.
    measured = [each for each in found.values() if not _is_setting(each, experiments[0])]
    if not measured:
        raise ModelError(
            "experiment_outputs holds only Params and fixed Vars, which no parameter can change. Label the "
            "Var or Expression that predicts each reading, since an obj_function cannot be used."
        )
    sets = list(model.component_objects(ContinuousSet))
    if not has_inputs:
        # parmest takes an output's first index to be its data point.
        sets += [next(iter(c.parent_component().index_set().subsets())) for c in measured if c.index()][:1]
    for along in sets:
        if all(isinstance(point, int | float) for point in along) and (
            layout := _along(along, measured, found)
        ):
            return layout
    return OutputLayout(None, np.zeros(1), {each.name: [each] for each in measured})


def find_in(model: Any, component: Any, role: str) -> Any:
    """The component of `model` that stands where `component` does in its own."""
    if (twin := pyo.ComponentUID(component).find_component_on(model)) is None:
        raise ModelError(
            f"{role} {component.name!r}, which another experiment's model lacks. All must have the same "
            "components, on the same grid of times."
        )
    return twin


def readings_table(experiments: Sequence[LabelledModel], layout: OutputLayout) -> pd.DataFrame:
    """Indexed by experiment, position in the grid and replicate."""
    places = {
        component.name: (column, point)
        for column, components in layout.columns.items()
        for point, component in enumerate(components)
    }
    rows: dict[tuple[int, int, int], dict[str, float]] = {}
    for position, experiment in enumerate(experiments):
        for name in places.keys() & experiment.readings.keys():
            column, point = places[name]
            for replicate, value in enumerate(experiment.readings[name][1].tolist()):
                rows.setdefault((position, point, replicate), {})[column] = value
    table = pd.DataFrame(rows.values(), pd.MultiIndex.from_tuples(rows), list(layout.columns), dtype=float)
    return table.sort_index()


def _is_setting(component: Any, experiment: LabelledModel) -> bool:
    given = component.parent_component().ctype is pyo.Param or component.name in experiment.settings
    return given and component.name not in experiment.parameters


def _along(along: Any, measured: list[Any], labelled: dict[str, Any]) -> OutputLayout | None:
    """The outputs as profiles along this set, if any was measured at more than one of its points."""
    points, columns, covered = sorted(along), {}, set[int]()
    for component in measured:
        if id(component) in covered:
            continue
        if (sliced := slice_component_along_sets(component, (along,))) is component:
            columns[component.name] = [component] * len(points)
            continue
        name = str(pyo.ComponentUID(sliced)).replace("[*]", "").replace("*,", "").replace(",*", "")
        profile = pyo.Reference(sliced)
        columns[name] = list(map(dict(profile.items()).get, points))
        covered.update(map(id, columns[name]))
    if len(columns) == len(measured):
        return None
    # An algebraic variable often has no equation at the first time.
    constraints = along.model().component_data_objects(pyo.Constraint, active=True)
    solved = {id(variable) for each in constraints for variable in identify_variables(each.expr)}
    kept = [
        i
        for i in range(len(points))
        if all(_has_value(profile[i], solved) for profile in columns.values())
        or any(profile[i] is not None and profile[i].name in labelled for profile in columns.values())
    ]
    if any(profile[i] is None for profile in columns.values() for i in kept):
        return None
    profiles = {name: [profile[i] for i in kept] for name, profile in columns.items()}
    return OutputLayout(along.local_name, np.array(points, dtype=float)[kept], profiles)


def _has_value(component: Any, solved: set[int]) -> bool:
    return component is not None and all(v.fixed or id(v) in solved for v in identify_variables(component))
