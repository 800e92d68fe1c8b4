"""The times at which a model is examined: its own, and more in between."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from io import StringIO
from typing import Any

import pyomo.environ as pyo
from pyomo.common.log import LoggingIntercept
from pyomo.dae import DerivativeVar

from bhmopt.compile.pyomo_internals import entries_of
from bhmopt.dynamics.dae.clock import Clock

# A rule is any Python function, so only calling it shows whether it changes with time. This many equal
# parts meet the round times. A large model gets fewer, since each time costs a copy of its constraints.
_MOST_PARTS, _FEWEST_PARTS, _CONSTRAINTS_ADDED = 60, 6, 2000
_GOLDEN = (5**0.5 - 1) / 2  # its multiples fall in step with no period


@dataclass
class Times:
    """A user can fix, bound, list and deactivate only at the `own` times. Rules also show at the `added`."""

    own: list[Any]
    added: set[Any] = field(default_factory=set)
    #: By a component's id, the added times at which its rule fails, as one that looks up data does.
    unbuilt: dict[int, set[Any]] = field(default_factory=dict)

    @property
    def ends(self) -> set[Any]:
        return {self.own[0], self.own[-1]}

    def throughout(self, times: Collection[Any]) -> bool:
        """Whether what holds at `times` holds at two or more own times, and at all but the ends."""
        own = set(times) - self.added
        return len(own) > 1 and len(own | self.ends) == len(self.own)

    def gaps(self, data: Any) -> set[Any]:
        """The added times at which `data` has no counterpart because a rule failed."""
        if data is None:
            return set()
        return self.unbuilt.get(id(data.parent_component()), set()) | self.gaps(data.parent_block())


@contextmanager
def refined(clock: Clock, constraints: int) -> Iterator[Times]:
    """Build the model between its own times, as a discretisation would, and then take that back."""
    times = Times(list(clock.time))
    if clock.time.get_discretization_info():
        yield times
        return
    parts = min(max(_CONSTRAINTS_ADDED * len(times.own) // (2 * constraints + 1), _FEWEST_PARTS), _MOST_PARTS)
    first, span = times.own[0], times.own[-1] - times.own[0]
    times.added = {first + span * k / parts for k in range(1, parts)}
    times.added |= {first + span * (k * _GOLDEN % 1) for k in range(1, parts)}
    times.added -= set(times.own)
    try:
        clock.time.update(times.added)
        with LoggingIntercept(StringIO(), "pyomo"), LoggingIntercept(StringIO(), "idaes"):
            for component in _in_time(
                clock, (pyo.Block, pyo.Var, DerivativeVar, pyo.Expression, pyo.Constraint)
            ):
                _extend(component, clock, times)
        yield times
    finally:
        for component in _in_time(clock, None):
            entries = entries_of(component)  # del refuses the entries of a Param that is not mutable
            for index in [index for index in entries if clock.time_in(component, index) in times.added]:
                del entries[index]
        for when in times.added:
            clock.time.discard(when)


def _in_time(clock: Clock, kinds: Any) -> list[Any]:
    """The components that are indexed by time, in the order of their declaration."""
    return [
        component
        for component in clock.model.component_objects(kinds, sort=pyo.SortComponents.declarationOrder)
        if component.is_indexed() and not component.is_reference() and clock.position(component) is not None
    ]


def _extend(component: Any, clock: Clock, times: Times) -> None:
    for index in list(component.index_set()):
        if (when := clock.time_in(component, index)) not in times.added:
            continue
        try:
            if component.ctype is not pyo.Constraint:
                component[index]
            elif component.rule is not None:
                # Looking the index up would hide a rule's KeyError, as if it had skipped this time.
                component[index] = component.rule(component.parent_block(), index)
        except Exception:  # the user's rule, which need not work at a time that they did not declare
            times.unbuilt.setdefault(id(component), set()).add(when)
