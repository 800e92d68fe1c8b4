"""A learned system's error as a polynomial about the plan. In full it is a hundred times the physics."""

from functools import cached_property
from typing import Any

import numpy as np

from bhmopt.control.features import Features
from bhmopt.control.planning.block import TreeBlock
from bhmopt.dynamics.taylor import TaylorSeries


class Expansion:
    """The held parameters of each step: linear in the states, and quadratic in the inputs.

    An input's best value often lies where its effect levels off, which a line cannot show.
    """

    def __init__(self, block: TreeBlock, values: np.ndarray) -> None:
        """`values` (nodes − 1, names) are the symbols that act in the step to each node."""
        self._block, system = block, block.system
        self._acting = Features.acting(system)
        self._held = [system.names.index(name) for name in system.held.results]
        variables = [name for name in (*system.states, *system.arrivals) if name in system.held.arguments]
        self._columns = [system.names.index(name) for name in variables]
        self._centres = block.parameter("error_centre", block.nodes[1:], variables)
        self._coefficients = block.parameter("error_term", block.nodes[1:], range(len(self._series.sums)))
        distances = block.algebra.named("distance", values[:, self._columns] - self._centres.symbols)
        terms = self._coefficients.symbols * self._series.powers(distances)
        #: `values` with the polynomials in place.
        self.symbols = values.copy()
        self.symbols[:, self._held] = block.algebra.named(
            "held", block.algebra.matmul(terms, self._series.sums)
        )

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_series"}

    def centre_on(self, plan: np.ndarray) -> None:
        steps = self._steps(plan)
        self._centres.write(steps[:, self._columns])
        self._coefficients.write(self._series.coefficients(steps))

    def errors(self, plan: np.ndarray) -> np.ndarray:
        """About how far each step of `plan` (nodes − 1, states) ends from the learned system's own."""
        system, steps = self._block.system, self._steps(plan)
        exact = system.compiled.rates(system.hold(steps))
        powers = self._series.powers(steps[:, self._columns] - self._centres.read())
        steps[:, self._held] = (self._coefficients.read() * powers) @ self._series.sums
        return np.abs(system.compiled.rates(steps) - exact) * (system.dt if system.continuous else 1.0)

    @cached_property
    def _series(self) -> TaylorSeries:
        system = self._block.system
        inputs = [system.names.index(name) for name in system.arrivals]
        return TaylorSeries(system.compiled.held, self._columns, inputs)

    def _steps(self, plan: np.ndarray) -> np.ndarray:
        block = self._block
        steps = block.features(self._acting, plan, block.past.read())[block.tree.parent[1:]]
        steps[:, block.uncertain] = block.scenarios.read()[1:]
        return steps
