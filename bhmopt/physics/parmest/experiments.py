"""One set of equations that is every experiment's model, with whatever differs between them as inputs.

One experiment's equations serve as the template. It is accepted only if, at random values of the unknowns,
it gives the same residuals as each experiment's own.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import pandas as pd
import pyomo.environ as pyo

from bhmopt.errors import ModelError, listing
from bhmopt.expressions import NUMBERS, Formula
from bhmopt.expressions.formula import SOURCES
from bhmopt.physics.equation_reader import Equations, read_equations, read_units
from bhmopt.physics.parmest.labels import LabelledModel, labelled_model
from bhmopt.physics.parmest.outputs import OutputLayout, find_in, output_layout, readings_table

# A template fails where one of its numbers equals another by chance, which a few tries get past.
_TEMPLATES = 8
_AGREEMENT = 1e-9  # what rounding explains, where Pyomo has reordered a product


class _ExperimentsDifferError(ModelError):
    """The experiments' equations differ in something that has no name."""


#: The fields of an `EquationModel`, where its outputs stand in the table, and `X` and `Y`.
SharedModel = tuple[dict[str, Any], OutputLayout, pd.DataFrame, pd.DataFrame]


def read_experiments(experiments: Any, inputs: Sequence[str]) -> SharedModel:
    experiments = list(experiments) if isinstance(experiments, Iterable) else []
    if not experiments:
        raise ModelError("from_parmest needs a list of parmest Experiments, with at least one in it.")
    try:
        return _shared([labelled_model(each, i) for i, each in enumerate(experiments)], inputs)
    except _ExperimentsDifferError as difference:
        # Pyomo multiplies out a Param that is not mutable, and nothing is left of its name.
        try:
            with _mutable_params():
                rebuilt = [labelled_model(each, i) for i, each in enumerate(experiments)]
        except Exception:  # the user's code branches on a Param
            raise difference from None
    return _shared(rebuilt, inputs)


@contextmanager
def _mutable_params() -> Iterator[None]:
    before, pyo.Param.DefaultMutable = pyo.Param.DefaultMutable, True
    try:
        yield
    finally:
        pyo.Param.DefaultMutable = before


def _shared(experiments: list[LabelledModel], kept: Sequence[str]) -> SharedModel:
    first = experiments[0]
    for position, other in enumerate(experiments):
        if other.parameters.keys() != first.parameters.keys():
            raise ModelError(
                f"Experiment {position} has the unknown_parameters {listing(other.parameters)}, and the "
                f"first has {listing(first.parameters)}. All must have the same."
            )
    settings = pd.DataFrame([{k: v for k, (_, v) in each.settings.items()} for each in experiments])
    if unknown := [name for name in kept if name not in settings or settings[name].isna().any()]:
        raise ModelError(f"inputs names {listing(unknown)}, which is not a fixed Var or a mutable Param.")
    settings, numbers = _varying(settings, kept), _varying(pd.DataFrame([e.numbers for e in experiments]), ())
    layout = output_layout(experiments, has_inputs=not (settings.empty and numbers.empty))
    outputs = {each.name: each for column in layout.columns.values() for each in column}
    read = {id(each.model): each for each in experiments}
    own = {key: _equations(each, settings, first, outputs) for key, each in read.items()}
    equations = [own[id(each.model)] for each in experiments]
    taken = {*first.parameters, *layout.columns, *outputs, layout.axis}
    groups = _groups(settings, first, {name for each in equations for name in _used(each)})
    x = pd.DataFrame({name: settings[members[0]] for name, members in groups.items()}, settings.index)
    numbers = numbers.rename(columns=lambda name: f"{name} setting" if name in {*taken, *x} else name)
    template, x = _template(equations, settings, groups, x, numbers)
    if idle := [name for name in first.parameters if name not in _used(template)]:
        raise ModelError(f"No active constraint or output uses the unknown parameter {listing(idle)}.")
    X, Y = _tables(x, readings_table(experiments, layout), layout)
    named = {name: first.settings[members[0]][0] for name, members in groups.items()}
    names = {"inputs": tuple(x), "parameters": tuple(first.parameters), "outputs": tuple(outputs)}
    return names | {"equations": template, "units": read_units(named | outputs)}, layout, X, Y


def _varying(table: pd.DataFrame, kept: Sequence[str]) -> pd.DataFrame:
    table = table.dropna(axis=1)
    return table.loc[:, (table != table.iloc[0]).any() | table.columns.isin(kept)]


def _equations(
    experiment: LabelledModel, settings: pd.DataFrame, first: LabelledModel, outputs: dict[str, Any]
) -> Equations:
    given = [experiment.settings[name][0] for name in settings]
    given += [experiment.parameters[name] for name in first.parameters]
    own = [find_in(experiment.model, each, "The outputs include") for each in outputs.values()]
    return read_equations(experiment.model, given, own)


def _used(equations: Equations) -> set[str]:
    return {equations.names[int(position)] for position in equations.formula.arguments}


def _groups(settings: pd.DataFrame, first: LabelledModel, used: set[str]) -> dict[str, list[str]]:
    """Entries of one component that agree in every experiment, as a held control does, are one input."""
    groups: dict[tuple[int, bytes], list[Any]] = {}
    for name in settings:
        component = first.settings[name][0]
        key = id(component.parent_component()), settings[name].to_numpy().tobytes()
        groups.setdefault(key, []).append(component)
    groups = {key: members for key, members in groups.items() if any(each.name in used for each in members)}
    named = {}
    for members in groups.values():
        if all(isinstance(each.index(), int | float) for each in members):
            members.sort(key=lambda each: each.index())
        whole = len(members) > 1 and sum(key[0] == id(members[0].parent_component()) for key in groups) == 1
        named[(members[0].parent_component() if whole else members[0]).name] = [each.name for each in members]
    return named


def _template(
    equations: list[Equations],
    settings: pd.DataFrame,
    groups: dict[str, list[str]],
    x: pd.DataFrame,
    numbers: pd.DataFrame,
) -> tuple[Equations, pd.DataFrame]:
    """The shared equations, and their inputs in each experiment."""
    constants = [{step[1] for step in each.formula.steps if step[0] == "constant"} for each in equations]
    # A number that is an input shows in the equations wherever Pyomo has not simplified a 0 or a 1 away.
    shown = [
        name
        for name, column in numbers.items()
        if all(v in (0, 1, -1) or {v, -v} & own for v, own in zip(column, constants, strict=True))
    ]
    sizes, reasons = numbers[shown].abs(), list[str | None]()
    plain = (sizes.where(~sizes.isin([0, 1])).nunique(axis=1)).to_numpy()
    for source in np.argsort(-plain, kind="stable")[: _TEMPLATES if shown else 1]:
        bare = {value: name for name, value in reversed(numbers[shown].iloc[source].to_dict().items())}
        # Bare numbers are taken for inputs only where the equations cannot be shared without them.
        for chosen in ({}, bare) if not reasons else (bare,):
            inputs = x.join(numbers[[n for v, n in chosen.items() if {v, -v} & constants[source]]])
            row = inputs.iloc[source]
            template = _with_inputs(equations, source, settings.shape[1], groups, row)
            reasons.append(_difference(template, inputs, equations, settings))
            if reasons[-1] is None:
                return template, inputs
    raise _ExperimentsDifferError(
        f"The experiments cannot share one model: {reasons[0]}. Whatever differs between them must be a "
        "Param or a fixed Var, in the same equations."
    )


def _with_inputs(
    equations: list[Equations], source: int, settings: int, groups: dict[str, list[str]], row: pd.Series
) -> Equations:
    """The equations of `source`, with the inputs `row` in place of its first `settings` arguments."""
    own, count = equations[source], len(row)
    names = (*row.index, *own.names[settings:])
    places = {member: i for i, name in enumerate(names) for member in groups.get(name, [name])}
    bare = {value: i for i, (name, value) in enumerate(row.items()) if name not in groups}
    steps: list[tuple[Any, ...]] = [("argument", str(i)) for i in range(count)]
    for operation, *operands in own.formula.steps:
        if operation == "argument":
            steps.append((operation, str(places[own.names[int(operands[0])]])))
        elif operation not in SOURCES:
            steps.append((operation, *(operand + count for operand in operands)))
        elif operands[0] in bare:
            steps.append(steps[bare[operands[0]]])
        else:
            steps.append(("negative", bare[-operands[0]]) if -operands[0] in bare else (operation, *operands))
    formula = Formula(tuple(steps), {name: step + count for name, step in own.formula.results.items()})
    # Bounds that follow the data must admit every experiment.
    lower, upper = (
        pd.concat([pd.Series(getattr(each, side), each.names) for each in equations])
        .rename(places.get)
        .groupby(level=0)
        .agg(widest)
        .reindex(range(len(names)), fill_value=none)
        .to_numpy(copy=True)
        for side, widest, none in (("lower", "min", -np.inf), ("upper", "max", np.inf))
    )
    start = np.concatenate([row.to_numpy(dtype=float), own.start[settings:]])
    return Equations(formula.pruned(), names, start, lower, upper, own.outputs)


def _difference(
    template: Equations, inputs: pd.DataFrame, equations: list[Equations], settings: pd.DataFrame
) -> str | None:
    """The first thing in which an experiment's own equations differ from the template at its inputs."""
    rng, start = np.random.default_rng(0), np.nan_to_num(template.start)
    points = np.where(start == 0, 1.0, start)[:, None] * rng.uniform(0.9, 1.1, (len(start), 2))
    unknowns = dict(list(zip(template.names, points, strict=True))[inputs.shape[1] :])
    columns = [column[:, None] for column in inputs.to_numpy().T]
    shared = template.residuals(list(unknowns.values()), columns, NUMBERS)
    expected = {
        name: np.broadcast_to(values, (len(equations), 2))
        for name, values in zip(template.formula.results, shared, strict=True)
    }
    for position, own in enumerate(equations):
        values = unknowns | dict(zip(settings, settings.iloc[position].to_numpy(), strict=True))
        if odd := sorted(expected.keys() ^ own.formula.results.keys() | {*own.names} - values.keys()):
            return f"{odd[0]!r} is in only some of them (see experiment {position})"
        residuals = np.broadcast_arrays(*own.residuals([values[n] for n in own.names], [], NUMBERS), [0, 0])
        wanted = [expected[name][position] for name in own.formula.results]
        same = np.isclose(residuals[:-1], wanted, rtol=_AGREEMENT, atol=0, equal_nan=True).all(axis=1)
        if not same.all():
            return f"{list(own.formula.results)[same.argmin()]!r} is not the same in experiment {position}"
    return None


def _tables(x: pd.DataFrame, y: pd.DataFrame, layout: OutputLayout) -> tuple[pd.DataFrame, pd.DataFrame]:
    experiment, point = (y.index.get_level_values(level).to_numpy() for level in (0, 1))
    X, index = x.iloc[experiment], pd.Index(experiment, name="experiment")
    if layout.axis is not None:
        X = X.assign(**{layout.axis: layout.grid[point]})
    if X.columns.empty:
        raise ModelError(
            "The experiments do not differ in any Param or fixed Var, so the model has no inputs. Name one "
            'that the outputs depend on, as in from_parmest(experiments, inputs=["temperature"]).'
        )
    if not index.is_unique:
        sample = pd.Series(experiment).groupby(experiment).cumcount()
        index = pd.MultiIndex.from_arrays([experiment, sample], names=["experiment", "sample"])
    return X.set_axis(index), y.set_axis(index)
