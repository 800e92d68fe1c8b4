"""The values of a block's Vars and Params in one array, since visiting each costs more than a small solve."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from bhmopt.compile.pyomo_internals import read_values, write_values


class Values:
    """`array` has an entry for each of `components`. Pyomo sees it only at `to_model`."""

    def __init__(self) -> None:
        self.components: list[Any] = []
        self.array = np.zeros(0)

    def add(self, components: Sequence[Any]) -> np.ndarray:
        """The entries for some new `components`, which start at their present values."""
        first = len(self.components)
        self.components += components
        self.array = np.concatenate([self.array, read_values(components)])
        return np.arange(first, len(self.components))

    def positions(self, components: Sequence[Any]) -> np.ndarray:
        """The entry of each of `components`. Those that have none are added."""
        known = set(map(id, self.components))
        self.add([component for component in components if id(component) not in known])
        places = {id(component): place for place, component in enumerate(self.components)}
        return np.array([places[id(component)] for component in components], dtype=int)

    def from_model(self) -> None:
        self.array = read_values(self.components)

    def to_model(self) -> None:
        write_values(self.components, self.array)
