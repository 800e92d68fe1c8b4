"""Read a Pyomo.DAE model or a dynamic IDAES flowsheet: its equations at one time, as plain data."""

from collections.abc import Mapping
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import pyomo.environ as pyo
from pyomo.dae import DerivativeVar

from bhmopt.dynamics.dae.clock import Clock, find_clock, find_in_time
from bhmopt.dynamics.dae.constraints import Statement, own_constraints, sort_constraints
from bhmopt.dynamics.dae.index_reduction import reduce_equations
from bhmopt.dynamics.dae.slices import IF_IT_VARIES, SliceReader, Slices
from bhmopt.dynamics.dae.start import read_start
from bhmopt.dynamics.dae.times import Times, refined
from bhmopt.errors import LimitError, ModelError, listing
from bhmopt.expressions import Formula
from bhmopt.expressions.rewriting import as_conditions, selected
from bhmopt.physics.equation_reader import (
    MOST_EQUATIONS,
    bounds_of,
    built_model,
    refuse_discrete,
    refuse_shared,
)


class PyomoDynamics(NamedTuple):
    """What `System` needs. `formula` has the rates, and each algebraic variable's residual."""

    formula: Formula
    measurements: Formula
    constraints: Formula
    #: Of each state and input: [lower, upper], or the range of an integer input's levels.
    limits: dict[str, Any]
    #: The value of each state, input and parameter at the first time, where it has one.
    values: dict[str, float]
    known_starts: tuple[str, ...]
    algebraic: dict[str, tuple[float, float, float]]
    left_out: dict[str, str]


def read_pyomo(build: Any, paths: Mapping[str, Mapping[str, Any]]) -> PyomoDynamics:
    """`paths` has a dict by name for each of "state", "input", "parameter" and "measurement"."""
    model = built_model(build)
    named = {
        kind: {n: find_in_time(model, n, path, kind) for n, path in given.items()}
        for kind, given in paths.items()
    }
    clock = find_clock(model, named["state"])
    for components in named.values():
        for name, data in components.items():
            components[name] = clock.complete(data)[-1]
    given = named["state"] | named["input"] | named["parameter"]
    refuse_shared(given, clock.label)
    refuse_discrete(named["state"], "state")
    count = len(own_constraints(clock))
    if count > MOST_EQUATIONS * len(clock.time):
        raise LimitError(
            f"The model has {count // len(clock.time):,} constraints, and the limit is {MOST_EQUATIONS:,}."
        )
    with refined(clock, count) as times:
        return _read(clock, times, named, given)


def _read(
    clock: Clock, times: Times, named: dict[str, dict[str, Any]], given: dict[str, Any]
) -> PyomoDynamics:
    states, inputs, parameters = named["state"], named["input"], named["parameter"]
    slices = Slices(clock, times, list(given.values()))
    lasting, initial = sort_constraints(slices, list(inputs.values()), list(named["measurement"].values()))
    reader = SliceReader(clock, times, list(given.values()))
    for state in states.values():
        reader.refuse_fixed_in_part(state)
    equations, margins = _read_statements(lasting, reader)
    outputs = {
        name: _read_measurement(name, data, slices, reader) for name, data in named["measurement"].items()
    }
    _refuse_free_constants(lasting, reader, len(given))
    derivatives = _derivatives(reader, range(len(states), len(given)))
    limits = _read_bounds(slices, reader, list(given), len(states) + len(inputs), margins)

    labels = [*given, *(clock.label(reader.variables[k]) for k in range(len(given), len(reader.labels)))]
    recorded = [Formula(tuple(reader.steps), results).pruned() for results in (equations, outputs, margins)]
    counts = len(states), len(inputs), len(parameters)
    formula, measured, bounded = reduce_equations(recorded, labels, derivatives, counts)
    if idle := [name for name in inputs if name not in formula.arguments]:
        raise ModelError(f"No equation of the states uses the input {listing(idle)}.")
    varying = [name for name in margins if set(selected(bounded, [name]).arguments) - set(parameters)]
    used = {*(labels[int(k)] for each in recorded for k in each.arguments), *chain(*limits.values())}
    values, known = read_start(clock, initial, named, used)
    guesses = {
        label: (float(np.clip(1.0 if start is None else start, lower, upper)), lower, upper)
        for label, start, (lower, upper) in zip(labels, reader.start, reader.bounds, strict=True)
    }
    return PyomoDynamics(
        formula,
        measured,
        as_conditions(selected(bounded, varying)),
        limits | {name: _input_limits(name, data, limits[name]) for name, data in inputs.items()},
        values,
        known,
        {name: guesses.get(name, (0.0, -np.inf, np.inf)) for name in formula.results if name not in states},
        slices.left_out | dict.fromkeys([name for name in margins if name not in varying], "parameters"),
    )


def _input_limits(name: str, data: Any, limits: list[Any]) -> list[Any] | range:
    fixed_ends = all(not isinstance(end, str) and np.isfinite(end) for end in limits)
    if data.is_variable_type() and data.is_integer() and fixed_ends:
        return range(int(np.ceil(limits[0])), int(np.floor(limits[1])) + 1)
    refuse_discrete({name: data}, "input")
    return limits


def _read_statements(lasting: list[Statement], reader: SliceReader) -> tuple[dict[str, int], dict[str, int]]:
    """The residuals and the margins, by name."""
    equations: dict[str, int] = {}
    margins: dict[str, int] = {}
    for statement in lasting:
        label = reader.clock.label(statement.constraint)
        reader.role = f"The constraint {label!r}"
        step = reader.record_at(statement.expression, statement.when)
        steps = equations if statement.constraint.equality else margins
        while label in steps:
            label += ", upper side"
        if step not in reader.numbers:
            steps[label] = step
    return equations, margins


def _read_measurement(name: str, sensor: Any, slices: Slices, reader: SliceReader) -> int:
    slices.role = reader.role = f"The measurement {name!r}"
    clock = reader.clock
    copies = {when: copy for when, copy in clock.copies(sensor).items() if slices.is_set(copy)}
    if any(slices.moments(copy) - {when} for when, copy in copies.items()):
        raise ModelError(
            f"{reader.role} reads values at another time, or an Integral. Make it an Expression that is "
            "indexed by time, of the values at that time. For a total, add a state."
        )
    # Where it reads a fixed end, as 1 - c[t] / c[0] does, the copy at that end only looks different.
    ends = set()
    for when, copy in copies.items():
        ends |= {clock.locate(data)[1] for data in slices.unknowns(copy)} - {when}
    forms = {when: slices.record_at(copy, when) for when, copy in copies.items() if when not in ends}
    if len(set(forms.values())) > 1:
        raise ModelError(f"{reader.role} changes with time. {IF_IT_VARIES}")
    when = next(iter(forms))
    return reader.record_at(copies[when], when)


def _refuse_free_constants(lasting: list[Statement], reader: SliceReader, given: int) -> None:
    """A Var without time has one value, so an equation that holds at every time must not determine it."""
    free = [
        data for k, data in reader.variables.items() if k >= given and reader.clock.locate(data)[1] is None
    ]
    equations = [each for each in lasting if None in each.times and each.constraint.equality]
    if len(free) > len(equations):
        read = {id(data) for each in equations for data in reader.unknowns(each.constraint.expr)}
        names = [data.name for data in free if id(data) not in read] or [data.name for data in free]
        raise ModelError(
            f"Nothing is left to determine {listing(names[:6])}, which is not indexed by time. Fix it, or "
            "name it as a parameter."
        )


def _derivatives(reader: SliceReader, settings: range) -> dict[int, int]:
    """The position of each variable's derivative in time. Inputs and parameters are at `settings`."""
    clock = reader.clock
    # A derivative that no constraint reads still has its bounds.
    for component in filter(clock.is_rate, clock.model.component_objects((pyo.Var, DerivativeVar))):
        for index, rate in component.items():
            in_use = clock.locate(component.get_state_var()[index])[0] in reader.positions
            if in_use and (bounds_of(rate, 0) or bounds_of(rate, 1)) and not reader.is_constant(rate):
                reader.position(rate)
    derivatives = {}
    for position, variable in list(reader.variables.items()):
        if clock.is_rate(component := variable.parent_component()):
            if len(component.get_continuousset_list()) > 1:
                raise ModelError(f"{component.name!r} is a second derivative. Write it as two first ones.")
            state = component.get_state_var()[variable.index()]
            if reader.is_constant(state):
                raise ModelError(
                    f"{clock.label(state)!r} has a derivative but is fixed at every time. Free it."
                )
            if reader.position(state) in settings:
                raise ModelError(
                    f"The model reads or bounds {component.name!r}, the derivative of an input or a "
                    "parameter, which holds its value over a step. Use rate_limits=, or make it a state and "
                    "its rate the input."
                )
            derivatives[reader.position(state)] = position
    return derivatives


def _read_bounds(
    slices: Slices, reader: SliceReader, names: list[str], limited: int, margins: dict[str, int]
) -> dict[str, list[Any]]:
    """The limits of the first `limited` of `names`. Every other bound goes into `margins`."""
    limits: dict[str, list[Any]] = {name: [-np.inf, np.inf] for name in names[:limited]}
    reader.move_to(None)  # a bound is read under its paths, at whichever time it stands
    parameters = {reader.argument(k): names[k] for k in range(limited, len(names))}
    for position, variable in list(reader.variables.items()):
        for side, word in enumerate(("lower", "upper")):
            label = f"the {word} bound of {reader.clock.label(variable)}"
            slices.role = reader.role = f"A bound of {reader.clock.label(variable)!r}"
            if limited <= position < len(names):
                if bounds_of(variable, side):
                    slices.left_out[label] = "parameters"
                continue
            bounds = slices.lasting_bounds(variable, side)
            slices.note_ends(variable, side, bounds)
            moving = [reader.record(bound) for bound in reader.tighten(position, side, bounds)]
            number = reader.bounds[position][side]
            if position < limited and moving and moving[0] in parameters and np.isinf(number):
                limits[names[position]][side] = parameters[moving.pop()]
            elif position < limited:
                limits[names[position]][side] = number
            elif np.isfinite(number):
                margins[label] = reader.margin(position, side, reader.record(number))
            for step in moving:
                name = f"the moving {label.removeprefix('the ')}" if label in margins else label
                margins[name] = reader.margin(position, side, step)
    return limits
