"""Where a Pyomo model's components stand in time."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from pyomo.common.errors import PyomoException
from pyomo.dae import ContinuousSet, DerivativeVar
from pyomo.util.slices import get_location_set_map

from bhmopt.errors import ModelError
from bhmopt.predictors.glass_boxes.equation_reader import find_components
from bhmopt.tables import listing


class Clock:
    """Where each of a model's components stands in `time`."""

    def __init__(self, model: Any, time: Any) -> None:
        self.model, self.time = model, time
        self._found: dict[int, tuple[tuple[Any, ...], Any, Any]] = {}

    def locate(self, data: Any) -> tuple[tuple[Any, ...], Any]:
        """The names and indices that lead to `data`, with ... for its time; and that time, or None."""
        if data is self.model or (component := data.parent_component()).parent_block() is None:
            return (), None
        if id(data) not in self._found:
            path, when = self.locate(component.parent_block())
            index = list(data.index() if isinstance(data.index(), tuple) else [data.index()])
            sets = get_location_set_map(tuple(index), component.index_set()) if component.is_indexed() else {}
            for position, members in sets.items():
                if members is self.time:
                    when, index[position] = index[position], ...
            step = component.local_name, tuple(index) if component.is_indexed() else ()
            self._found[id(data)] = (*path, step), when, data
        return self._found[id(data)][:2]

    def at(self, data: Any, when: Any) -> Any:
        """The counterpart of `data` at another time. This makes IDAES build a property that it has not."""
        found = self.model
        for name, index in self.locate(data)[0]:
            found = getattr(found, name)
            found = found[tuple(when if part is ... else part for part in index)] if index else found
        return found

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


def find_in_time(model: Any, name: str, path: Any, kind: str) -> Any:
    """The component at `path` at any one time. The time may be given, be `*` or `:`, or be the only index."""
    component: Any = None
    if isinstance(path, str):
        with suppress(AssertionError, OSError, TypeError, ValueError, KeyError, PyomoException):
            component = model.find_component(path.replace("[:", "[*").replace(":]", "*]"))
    if hasattr(component, "is_indexed") and component.is_indexed():
        sets = list(component.index_set().subsets())
        if len(sets) == 1 and isinstance(sets[0], ContinuousSet):
            path = component[sets[0].last()].getname(fully_qualified=True, relative_to=model)
    try:
        return find_components(model, {name: path}, "output" if kind == "measurement" else kind)[name]
    except ModelError as error:
        raise ModelError(str(error).replace("The output", "The measurement", 1)) from None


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
