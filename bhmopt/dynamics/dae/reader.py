"""Read a Pyomo.DAE model or a dynamic IDAES flowsheet: its equations at one time, as plain data."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import pyomo.environ as pyo
from pyomo.core.base.block import BlockData
from pyomo.core.expr import ExternalFunctionExpression, identify_variables
from pyomo.dae import DerivativeVar
from pyomo.dae.misc import expand_components

from bhmopt.dynamics.dae.clock import Clock, find_clock, find_in_time
from bhmopt.dynamics.formulas import as_conditions, positional, selected
from bhmopt.errors import LimitError, ModelError
from bhmopt.expressions import Formula
from bhmopt.expressions.algebra import is_number
from bhmopt.predictors.glass_boxes.equation_reader import MOST_EQUATIONS, _Reader
from bhmopt.solver.dynamics.reduction import reduce_equations
from bhmopt.solver.errors import UnsupportedModelError
from bhmopt.solver.functions.calls import read_call
from bhmopt.tables import listing


class PyomoDynamics(NamedTuple):
    """What `System` needs. `formula` has the rates, and each algebraic variable's residual."""

    formula: Formula
    measurements: Formula
    constraints: Formula
    limits: dict[str, list[Any]]
    #: The value of each state, input and parameter at the first time, where it has one.
    values: dict[str, float]
    known_starts: tuple[str, ...]
    algebraic: dict[str, tuple[float, float, float]]


class _SliceReader(_Reader):
    """Records a variable at the time `now` as its counterpart at the last time, where nothing is initial."""

    def __init__(self, clock: Clock, given: list[Any]) -> None:
        self.clock, self.now, self.components = clock, clock.time.last(), given
        super().__init__(given)

    def record_at(self, expression: Any, when: Any) -> int:
        if when != self.now:
            self.now, self.seen = when, {}
        return self.record(expression)

    def _branch(self, node: Any, operands: list[int]) -> int:
        # The equations are rearranged as plain arithmetic, which IDAES's cube and cubic roots are.
        if isinstance(node, ExternalFunctionExpression) and not isinstance(read_call(node)[0], str):
            raise ModelError(
                f"{self.role} calls the external function {node.getname()!r}, which a System cannot hold. "
                "Write it with Pyomo's own functions."
            )
        return super()._branch(node, operands)

    def _source(self, node: Any) -> int:
        if is_number(node) or not hasattr(node, "parent_component"):
            return super()._source(node)
        if (when := self.clock.locate(node)[1]) is None:
            return super()._source(node)
        last = self.clock.at(node, self.clock.time.last())
        constant = node.is_fixed() and (when != self.now or (last.is_fixed() and id(last) not in self.names))
        if constant and node(exception=False) is not None:
            return self._add("constant", float(node()))
        if when != self.now:
            raise ModelError(f"{self.role} reads {node.name!r} at another time. For dead time, use delays=.")
        return super()._source(last)


def read_pyomo(build: Any, paths: Mapping[str, Mapping[str, Any]]) -> PyomoDynamics:
    """`paths` has a dict by name for each of "state", "input", "parameter" and "measurement"."""
    model = build.clone() if isinstance(build, BlockData) else build() if callable(build) else build
    if not isinstance(model, BlockData) or not model.is_constructed():
        raise ModelError(f"build must return a pyo.ConcreteModel, not {type(model).__name__}.")
    found = {
        kind: {n: find_in_time(model, n, path, kind) for n, path in given.items()}
        for kind, given in paths.items()
    }
    clock = find_clock(model, found["state"])
    first, last = clock.time.first(), clock.time.last()
    given = {
        name: clock.at(data, last)
        for kind in ("state", "input", "parameter")
        for name, data in found[kind].items()
    }
    sensors = {name: clock.at(data, last) for name, data in found["measurement"].items()}
    for name, component in given.items():
        if len(same := [other for other in given if given[other] is component]) > 1:
            raise ModelError(f"{listing(same)} are all {clock.label(component)!r}. Keep only {name!r}.")

    reader = _SliceReader(clock, list(given.values()))
    equations, margins = _read_constraints(model, reader)
    outputs = {}
    for name, sensor in sensors.items():
        reader.role = f"The measurement {name!r}"
        outputs[name] = reader.record_at(sensor, last)
    derivatives = _derivatives(reader)
    limits = _read_bounds(reader, list(given), len(found["state"]) + len(found["input"]), margins)

    labels = [*given, *(clock.label(reader.variables[k]) for k in range(len(given), len(reader.labels)))]
    results = [*equations.values(), *outputs.values(), *margins.values()]
    recorded = Formula(tuple(reader.steps), {str(k): step for k, step in enumerate(results)})
    function = positional(recorded, (), [str(k) for k in range(len(labels))])
    counts = len(found["state"]), len(found["input"]), len(found["parameter"])
    try:
        reduced = reduce_equations(function, labels, list(equations), derivatives, counts)
    except UnsupportedModelError as error:
        raise ModelError(str(error)) from error

    formula = Formula(
        reduced.steps, dict(zip(found["state"], reduced.rates, strict=True)) | reduced.residuals
    ).pruned()
    if idle := [name for name in found["input"] if name not in formula.arguments]:
        raise ModelError(f"No equation of the states uses the input {listing(idle)}.")
    measured, bounded = (
        Formula(reduced.steps, dict(zip(names, places, strict=True))).pruned()
        for names, places in (
            (outputs, reduced.outputs[: len(outputs)]),
            (margins, reduced.outputs[len(outputs) :]),
        )
    )
    varying = [name for name in margins if set(selected(bounded, [name]).arguments) - set(found["parameter"])]
    values = {name: clock.at(data, first)(exception=False) for name, data in given.items()}
    starts = _initial(model, clock, given)
    guesses = {
        label: (float(np.clip(1.0 if start is None else start, lower, upper)), lower, upper)
        for label, start, (lower, upper) in zip(labels, reader.start, reader.bounds, strict=True)
    }
    return PyomoDynamics(
        formula,
        measured,
        as_conditions(selected(bounded, varying)),
        limits,
        {name: float(value) for name, value in values.items() if value is not None} | starts,
        tuple(name for name in found["state"] if name in starts),
        {name: guesses.get(name, (0.0, -np.inf, np.inf)) for name in reduced.residuals},
    )


def _read_constraints(model: Any, reader: _SliceReader) -> tuple[dict[str, int], dict[str, int]]:
    """The residuals and the margins that hold at all times. Initial and terminal conditions are left out."""
    clock, last = reader.clock, reader.clock.time.last()
    copies = _constraints_by_time(model, clock)
    if len(clock.time) == 2 and any(list(times) == [last] for times in copies.values()):
        # Only a time in between tells a constraint that skips the start from one at the end alone.
        clock.time.add((clock.time.first() + last) / 2)
        clock.time.set_changed(True)
        try:
            expand_components(model)
        except (KeyError, ValueError) as error:
            raise ModelError(
                f"The model cannot be built between its first and last times ({error}). Give each Param that "
                "is indexed by time a default."
            ) from error
        copies = _constraints_by_time(model, clock)
    if len(copies) > MOST_EQUATIONS:
        raise LimitError(f"The model has {len(copies):,} constraints, and the limit is {MOST_EQUATIONS:,}.")
    equations: dict[str, int] = {}
    margins: dict[str, int] = {}
    between = clock.time.at(len(clock.time) - 1)
    for label, times in copies.items():
        if None not in times and (between not in times or len(times) == 1):
            continue
        reader.role = f"The constraint {label!r}"
        compared = [when for when in (None, between, last) if when in times]
        sides = {tuple(reader.record_at(e, when) for e in _sides(times[when])) for when in compared}
        if len(sides) > 1:
            raise ModelError(
                f"{reader.role} changes with time. Make whatever varies an input or a parameter, or add a "
                "state whose rate is 1 to stand for the time."
            )
        steps = [step for step in sides.pop() if step not in reader.numbers]
        if times[compared[0]].equality:
            equations |= dict(zip([label], steps, strict=False))
        else:
            margins |= dict(zip([label, f"{label}, upper side"], steps, strict=False))
    return equations, margins


def _constraints_by_time(model: Any, clock: Clock) -> dict[str, dict[Any, Any]]:
    discretisation = {
        id(derivative.parent_block().component(name))
        for derivative in model.component_objects((pyo.Var, DerivativeVar))
        if clock.is_rate(derivative)
        for name in (
            f"{derivative.local_name}_disc_eq",
            f"{derivative.get_state_var().local_name}_{clock.time.local_name}_cont_eq",
        )
    }
    copies: dict[str, dict[Any, Any]] = {}
    for constraint in model.component_data_objects(pyo.Constraint, active=True):
        when = clock.locate(constraint)[1]
        if id(constraint.parent_component()) in discretisation:
            continue
        if when is not None or all(clock.locate(v)[1] is None for v in identify_variables(constraint.expr)):
            copies.setdefault(clock.label(constraint), {})[when] = constraint
    return copies


def _sides(constraint: Any) -> list[Any]:
    lower, body, upper = constraint.to_bounded_expression()
    below = [] if lower is None or constraint.equality else [lower - body]
    return below + ([] if upper is None else [body - upper])


def _derivatives(reader: _SliceReader) -> dict[int, int]:
    """The position of each variable's derivative in time."""
    found = {}
    for position, variable in list(reader.variables.items()):
        if reader.clock.is_rate(component := variable.parent_component()):
            if len(component.get_continuousset_list()) > 1:
                raise ModelError(f"{component.name!r} is a second derivative. Write it as two first ones.")
            state = component.get_state_var()[variable.index()]
            if id(state) not in reader.names and state.fixed:
                raise ModelError(f"{state.name!r} has a derivative but is fixed at the last time. Free it.")
            reader.record_at(state, reader.clock.time.last())
            found[int(reader.names[id(state)])] = position
    return found


def _read_bounds(
    reader: _SliceReader, names: list[str], limited: int, margins: dict[str, int]
) -> dict[str, list[Any]]:
    """The limits of the first `limited` of `names`. Every other bound goes into `margins`."""
    last = reader.clock.time.last()
    limits: dict[str, list[Any]] = {name: [-np.inf, np.inf] for name in names[:limited]}
    parameters = {reader.record_at(reader.components[k], last): names[k] for k in range(limited, len(names))}
    for position, variable in list(reader.variables.items()):
        for side, bound in enumerate((variable.lower, variable.upper)):
            if bound is None or limited <= position < len(names):
                continue
            step = reader.record_at(bound, last)
            reader.bounds[position][side] = reader.numbers.get(step, reader.bounds[position][side])
            if position < limited and (step in reader.numbers or step in parameters):
                limits[names[position]][side] = reader.numbers.get(step, parameters.get(step))
            elif np.isfinite(reader.numbers.get(step, 0.0)):
                label = f"the {('lower', 'upper')[side]} bound of {reader.clock.label(variable)}"
                margins[label] = reader.record_at(variable - bound if side else bound - variable, last)
    return limits


def _initial(model: Any, clock: Clock, given: Mapping[str, Any]) -> dict[str, float]:
    """Initial conditions: fixed values, and constraints such as `m.h[0] == 2`."""
    firsts = {name: clock.at(data, clock.time.first()) for name, data in given.items()}
    names = {id(data): name for name, data in firsts.items()}
    found = {
        name: float(data.value)
        for name, data in firsts.items()
        if data.is_fixed() and data(exception=False) is not None
    }
    for constraint in model.component_data_objects(pyo.Constraint, active=True):
        if constraint.equality and id(constraint.body) in names:
            found[names[id(constraint.body)]] = float(constraint.ub)
    return found
