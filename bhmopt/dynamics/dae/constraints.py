"""Sort a model's constraints by when they hold: always, at an end, or in a way that a System cannot.

A constraint's time is that of the variables it reads, whatever it is indexed by. So a ConstraintList, a rule
and a block for each time are all read alike.
"""

from collections import Counter
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

import pyomo.environ as pyo
from pyomo.dae import DerivativeVar

from bhmopt.dynamics.dae.clock import Clock
from bhmopt.dynamics.dae.slices import IF_IT_VARIES, Slices
from bhmopt.errors import ModelError
from bhmopt.physics.equation_reader import active_constraints, bounds_of


@dataclass
class Statement:
    """One equation, or one side of an inequality, as `constraint` has it at the time `when`."""

    constraint: Any
    when: Any
    #: Its residual, or a margin that is at most zero.
    expression: Any
    #: Every time at which some constraint says the same. One without time has None.
    times: set[Any] = field(default_factory=set)


def own_constraints(clock: Clock) -> list[Any]:
    """The user's own, without those that discretise the time."""
    constraints = active_constraints(clock.model)
    discretisation = set()
    for variable in clock.model.component_objects((pyo.Var, DerivativeVar)):
        block = variable.parent_block()
        discretisation.add(id(clock.model.component(f"{variable.local_name}_interpolation_constraints")))
        if clock.is_rate(variable):
            continuity = f"{variable.get_state_var().local_name}_{clock.time.local_name}_cont_eq"
            discretisation |= {id(block.component(n)) for n in (f"{variable.local_name}_disc_eq", continuity)}
    return [each for each in constraints if id(each.parent_component()) not in discretisation]


def sort_constraints(
    slices: Slices, inputs: list[Any], sensors: list[Any]
) -> tuple[list[Statement], list[Any]]:
    """What holds at every time, and the equations that hold at the first. `slices` notes the rest."""
    statements: dict[tuple[Any, ...], Statement] = {}
    initial = []
    for constraint in _without_definitions(_examined(slices), sensors, slices):
        slices.role = f"The constraint {constraint.name!r}"
        if not slices.unknowns(constraint.expr):
            if slices.clock.locate(constraint)[1] not in slices.times.added and constraint.expr.is_fixed():
                _refuse_if_broken(constraint)
            continue
        moments = slices.moments(constraint.expr)
        if len(moments) > 1:
            _refuse_span(constraint, moments, slices, inputs)
            slices.leave_out(constraint.name, moments)
            continue
        when = next(iter(moments), None)
        if constraint.equality and when in (None, slices.times.own[0]):
            initial.append(constraint)
        for key, expression in slices.sides(constraint, when).items():
            statements.setdefault(key, Statement(constraint, when, expression)).times.add(when)

    lasting = {key: each for key, each in statements.items() if _lasts(each, slices)}
    by_variables = {_variables(each, slices): each for each in lasting.values() if each.constraint.equality}
    for key, statement in statements.items():
        if key not in lasting:
            _refuse_unless_at_ends(statement, by_variables.get(_variables(statement, slices)), slices)
            if not statement.constraint.equality or slices.times.own[-1] in statement.times:
                slices.leave_out(statement.constraint.name, statement.times)
    return list(lasting.values()), initial


def _examined(slices: Slices) -> list[Any]:
    """The active constraints. At an added time, only those that the user has finished and left active."""
    clock, added = slices.clock, slices.times.added
    active = own_constraints(clock)
    everything = clock.model.component_data_objects(pyo.Constraint)
    declared, in_use = (
        {path for path, when in map(clock.locate, group) if when not in added}
        for group in (everything, active)
    )
    switched_off = declared - in_use
    return [
        each
        for each in active
        if clock.locate(each)[1] not in added
        or (clock.locate(each)[0] not in switched_off and slices.is_set(each.expr))
    ]


def _lasts(statement: Statement, slices: Slices) -> bool:
    times, constraint = slices.times, statement.constraint
    if None in statement.times:
        return True
    if statement.times & times.added:
        between = {*times.own[1:-1], *times.added} - times.gaps(constraint)
        return between <= statement.times
    if statement.times == times.ends and constraint.equality and slices.clock.locate(constraint)[1] is None:
        # x[0] == 1 and x[end] == 1 are two conditions, even if there is no time in between.
        return len(times.own) == 2 and len(_variables(statement, slices)) > 1
    return times.throughout(statement.times)


def _variables(statement: Statement, slices: Slices) -> frozenset[Any]:
    return frozenset(slices.clock.locate(data)[0] for data in slices.unknowns(statement.constraint.expr))


def _without_definitions(constraints: list[Any], sensors: list[Any], slices: Slices) -> list[Any]:
    """Leave out each equation that just gives a value to a Var that nothing else reads, as to a cost."""

    def unlimited(expression: Any) -> list[int]:
        return [
            id(data)
            for data in slices.unknowns(expression)
            if (place := slices.clock.locate(data))[1] is None
            and place[0] not in slices.named
            and not (bounds_of(data, 0) or bounds_of(data, 1))
        ]

    reads = {each: unlimited(each.expr) for each in constraints}
    while True:
        readers = Counter(chain(*reads.values(), *map(unlimited, sensors)))
        defining = [each for each in reads if each.equality and any(readers[k] == 1 for k in reads[each])]
        if not defining:
            return list(reads)
        for each in defining:
            del reads[each]


def _refuse_if_broken(constraint: Any) -> None:
    body = constraint(exception=False)
    if body is not None and constraint.slack() < -1e-6 * max(1.0, abs(body)):
        raise ModelError(f"The constraint {constraint.name!r} holds only fixed values, and they break it.")


def _refuse_span(constraint: Any, moments: set[Any], slices: Slices, inputs: list[Any]) -> None:
    """A constraint may tie the two ends, as a periodic one does, but not a sum or a move of an input."""
    clock = slices.clock
    paths = Counter(clock.locate(data)[0] for data in slices.unknowns(constraint.expr))
    if moments - slices.times.ends or any(paths[clock.locate(data)[0]] > 1 for data in inputs):
        raise ModelError(
            f"The constraint {clock.label(constraint)!r} reads values at another time as well as its own, "
            "or an Integral. For dead time use delays=, for an input's moves use rate_limits=, and for a "
            "total add a state whose rate is what is summed. Or else deactivate it in build."
        )


def _refuse_unless_at_ends(statement: Statement, usual: Statement | None, slices: Slices) -> None:
    """`usual` is the lasting equation in the same variables, if there is one."""
    times, constraint = slices.times, statement.constraint
    label = slices.clock.label(constraint)
    if len(times.own) == 2 and times.gaps(constraint) and statement.times == {times.own[-1]}:
        raise ModelError(
            f"The constraint {label!r} cannot be built between the first and the last time, so it may hold "
            "always or only at the end. Give each Param that is indexed by time a default."
        )
    if (usual is not None and _replaces(statement, usual, slices)) or statement.times - times.ends:
        shown = ", ".join(f"{when:g}" for when in sorted(statement.times)[:4]) + ", ..." * (
            len(statement.times) > 4
        )
        raise ModelError(
            f"The constraint {label!r} changes with time, or holds at only some times: one form of it is at "
            f"{shown}. {IF_IT_VARIES} Or else deactivate it in build."
        )


def _replaces(statement: Statement, usual: Statement, slices: Slices) -> bool:
    """Whether `statement` is the `usual` equation with other numbers, and not a condition of its own."""
    names = {tuple(name for name, _ in slices.clock.locate(s.constraint)[0]) for s in (statement, usual)}
    # Where it reads a fixed end, as 1 - c[t] / c[0] does, the copy at that end only looks different.
    read = {slices.clock.locate(data)[1] for data in slices.unknowns(usual.constraint.expr)}
    return statement.constraint.equality and len(names) == 1 and bool(statement.times - usual.times - read)
