"""Where a Pyomo model's components stand in time."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from pyomo.dae import ContinuousSet, DerivativeVar

from bhmopt.errors import ModelError, listing
from bhmopt.physics.equation_reader import component_at, find_component

#: The names and indices that lead to a component, with ... for its time.
Path = tuple[tuple[str, tuple[Any, ...]], ...]


class Clock:
    """Where each of a model's components stands in `time`."""

    def __init__(self, model: Any, time: Any) -> None:
        self.model, self.time = model, time
        # Both hold what they are keyed by, which keeps its id from being reused.
        self._located: dict[int, tuple[Path, Any, Any]] = {}
        self._positions: dict[int, tuple[int | None, Any]] = {}

    def locate(self, data: Any) -> tuple[Path, Any]:
        """The path of `data`; and its time, or None."""
        if data is self.model or (component := data.parent_component()).parent_block() is None:
            return (), None
        if id(data) not in self._located:
            path, when = self.locate(component.parent_block())
            index = list(_as_tuple(data.index())) if component.is_indexed() else []
            if when is None and (position := self.position(component)) is not None:
                when = index[position]
                index[position] = ...
            self._located[id(data)] = (*path, (component.local_name, tuple(index))), when, data
        return self._located[id(data)][:2]

    def time_in(self, component: Any, index: Any) -> Any:
        """The time in an index of a `component` that has one."""
        return _as_tuple(index)[self.position(component) or 0]

    def position(self, component: Any) -> int | None:
        """Where an index of `component` has the time, or a part of it such as `m.t - {0}`."""
        if id(component) not in self._positions:
            sets = list(component.index_set().subsets(False)) if component.is_indexed() else []
            position = None
            for k, each in enumerate(sets):
                if each.dimen == 1 and any(part is self.time for part in each.subsets(True)):
                    before = [other.dimen for other in sets[:k]]
                    # After a set whose members differ in length, count from the end.
                    position = -sum(other.dimen for other in sets[k:]) if None in before else sum(before)
                    break
            self._positions[id(component)] = position, component
        return self._positions[id(component)][0]

    def copies(self, data: Any) -> dict[Any, Any]:
        """The counterparts of `data` that exist, by time."""
        path, when = self.locate(data)
        if when is None:
            return {None: data}
        copies = dict.fromkeys(self.time, self.model)
        for name, index in path:
            for when, block in list(copies.items()):
                component, key = block.component(name), _with_time(index, when)
                if component is None or key not in component:
                    del copies[when]
                else:
                    copies[when] = component[key]
        return copies

    def complete(self, data: Any) -> list[Any]:
        """The `copies` in order, after asking for each: IDAES builds a property only on demand."""
        for when in self.time:
            counterpart = self.model
            with suppress(AttributeError, KeyError):
                for name, index in self.locate(data)[0]:
                    counterpart = getattr(counterpart, name)[_with_time(index, when)]
        return list(self.copies(data).values())

    def label(self, data: Any) -> str:
        path = self.locate(data)[0]
        indices = (",".join("*" if part is ... else str(part) for part in index) for _, index in path)
        return ".".join(
            f"{name}[{text}]" if text else name for (name, _), text in zip(path, indices, strict=True)
        )

    def is_rate(self, component: Any) -> bool:
        """Whether `component` is a derivative in time."""
        sets = component.get_continuousset_list() if isinstance(component, DerivativeVar) else ()
        return any(each is self.time for each in sets)


def _as_tuple(index: Any) -> tuple[Any, ...]:
    return index if isinstance(index, tuple) else (index,)


def _with_time(index: tuple[Any, ...], when: Any) -> Any:
    """Pyomo's key for one step of a path."""
    key = tuple(when if part is ... else part for part in index)
    return key if len(key) > 1 else next(iter(key), None)


def find_in_time(model: Any, name: str, path: Any, kind: str) -> Any:
    """The component at `path` at any one time. The time may be given, be `*` or `:`, or be the only index."""
    component = component_at(model, str(path).replace("[:", "[*").replace(":]", "*]"))
    if isinstance(path, str) and hasattr(component, "is_indexed") and component.is_indexed():
        sets = list(component.index_set().subsets(False))
        if len(sets) == 1 and isinstance(sets[0], ContinuousSet):
            path = component[sets[0].last()].getname(fully_qualified=True, relative_to=model)
    return find_component(model, name, path, kind)


def find_clock(model: Any, states: Mapping[str, Any]) -> Clock:
    domains = list(model.component_objects(ContinuousSet))
    clocks = [Clock(model, domain) for domain in domains]
    clocks = [c for c in clocks if all(c.locate(state)[1] is not None for state in states.values())]
    continuous = [domain for domain in domains if not domain.get_discretization_info()]
    clocks = [c for c in clocks if any(c.time is domain for domain in continuous)] or clocks
    if not clocks:
        raise ModelError(
            f"The states {listing(states)} must all be indexed by one ContinuousSet, the time. In IDAES, "
            "build the flowsheet with dynamic=True."
        )
    others = [domain.name for domain in continuous if domain is not clocks[0].time]
    if len(clocks) > 1 or others:
        raise ModelError(
            f"The model has the ContinuousSets {listing(d.name for d in domains)}. Discretise all but the "
            "time in build, and leave the time as it is."
        )
    return clocks[0]
