"""What the form of the physics says: rates that cannot be wrong, and errors that must vanish."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyomo.environ as pyo

from bhmopt.dynamics.system import System
from bhmopt.expressions import Formula
from bhmopt.identification.scales import NEGLIGIBLE, Scales

#: The rates are tried at about this many points of the log.
_POINTS = 50


def doubtful_states(system: System) -> list[str]:
    """All but those whose equation only defines a hidden state: as a past value, or as another's speed."""
    hidden = set(system.states) - set(system.measurement_formula.arguments)
    doubtful = []
    for name, position in system.formula.results.items():
        operation, source, *_ = system.formula.steps[position]
        copies = operation == "argument" and source != name and source not in system.algebraic
        if not (copies and (source if system.continuous else name) in hidden):
            doubtful.append(name)
    return doubtful or list(system.states)


@np.errstate(all="ignore")
def growth_gates(system: System, scales: Scales, names: Sequence[str]) -> Formula:
    """For the states among `names`, factors that make an error vanish with the cells or cases that grow.

    An error that suits an epidemic's peak would swamp its first few cases, and the growth would amplify it.
    """
    rates = _Rates(system, scales)
    groups = rates.closed_groups()
    factors: dict[str, list[list[int]]] = {}
    for group in filter(rates.grows, groups):
        for state in np.flatnonzero(rates.vanishing(group)):
            factors.setdefault(system.names[state], []).append(group)
    for group in groups:
        # What the growth consumes must not be driven below zero either.
        if len(group) == 1 and group not in factors.get(system.names[group[0]], [group]):
            factors[system.names[group[0]]].append(group)

    def gates(**states: Any) -> dict[str, Any]:
        def gate(group: list[int]) -> Any:
            return pyo.tanh(sum(states[system.names[i]] * (1 / rates.sizes[i]) for i in group))

        return {name: pyo.prod(map(gate, factors[name])) for name in names if name in factors}

    return Formula.trace(gates, system.states)


@np.errstate(all="ignore")
def growing_states(system: System, scales: Scales) -> list[int]:
    rates = _Rates(system, scales)
    return [state for group in filter(rates.grows, rates.closed_groups()) for state in group]


class _Rates:
    """The physics along a trajectory, with some of its states taken away."""

    def __init__(self, system: System, scales: Scales) -> None:
        self.system, self.scales = system, scales
        self.values = scales.values[:: 1 + len(scales.values) // _POINTS]
        states = self.values[:, : len(system.states)]
        self.sizes = np.sqrt(np.mean(states**2, axis=0))
        # A filter's estimate of an amount near zero is often a little below it.
        self.positive = states.mean(axis=0) > np.abs(states).mean(axis=0) / 4

    def vanishing(self, group: list[int]) -> np.ndarray:
        """Whether each rate is zero without the `group`."""
        values = self.values.copy()
        values[:, group] = NEGLIGIBLE**4 * self.sizes[group]  # not 0, which would make a share 0/0
        rates = self.system.compiled.rates(values)
        if not self.system.continuous:
            rates = rates - values[:, : len(self.sizes)]
        return (np.abs(rates) <= NEGLIGIBLE * self.scales.rates).all(axis=0)

    def closed(self, group: list[int]) -> list[int]:
        """The largest part of `group` that stays at zero once it is there."""
        while group and not (stays := self.vanishing(group))[group].all():
            group = [state for state in group if stays[state]]
        return group

    def closed_groups(self) -> list[list[int]]:
        """For each state that has one, a closed group with it from which no other can be spared."""
        groups, largest = [], self.closed(np.flatnonzero(self.positive).tolist())
        for state in largest:
            group = self.closed([state]) or largest
            for other in list(group):
                if other in group and state in (smaller := self.closed([i for i in group if i != other])):
                    group = smaller
            if group not in groups:
                groups.append(group)
        return groups

    def grows(self, group: list[int]) -> bool:
        """Whether the `group` would multiply a small change in itself by over e in a run."""
        block = np.nan_to_num(self.system.compiled.rates.linearize(self.values)[1][:, group][:, :, group])
        growth = np.linalg.eigvals(block).real.max(axis=1)
        if not self.system.continuous:
            growth = (growth - 1) / self.system.dt
        return bool(np.maximum(growth, 0).mean() * self.scales.duration > 1)
