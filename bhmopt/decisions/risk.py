"""A risk measure as components of a block."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import pyomo.environ as pyo
from pyomo.common.gc_manager import PauseGC

from bhmopt.decisions.integration.integrals import Integrals
from bhmopt.decisions.integration.measures import Measure, margin_score
from bhmopt.decisions.integration.normals import Normals
from bhmopt.decisions.integration.selection import FEW_MEMBERS, Assessment, Selection
from bhmopt.decisions.integration.unknowns import Variables
from bhmopt.decisions.source import Source
from bhmopt.expressions import BlockAlgebra, objects


class Risk(ABC):
    """What `bo.solve` needs of a risk measure, however it is formulated.

    `expression` is the named Expression that the user holds: `factor` times a pure number. The factor
    carries the units, and a sign where the measure is computed on the negated function.
    """

    def __init__(self, owner: Any, name: str, factor: Any, measure: Measure) -> None:
        self.owner, self.name, self.factor, self.measure = owner, name, factor, measure
        self.expression = pyo.Expression()
        owner.add_component(name, self.expression)

    @property
    @abstractmethod
    def scenarios(self) -> int: ...

    @abstractmethod
    def initialize(self) -> None:
        """Set this measure's own variables from the current inputs."""

    @abstractmethod
    def value(self) -> float:
        """The pure number that the expression has once initialised, computed quickly."""

    @abstractmethod
    def assess(self) -> Assessment:
        """Compare with the whole posterior at the current point, in pure numbers."""

    def match_here(self) -> None:  # noqa: B027 (where every sample is a scenario, there is nothing to do)
        """Have the next `rebuild` be exact at the current point."""

    def rebuild(self) -> None:
        """Choose the scenarios again, and replace the components in place."""
        self.initialize()

    def obstacle(self) -> str:
        """What in this measure's own constraints may have stopped a solver at the current point."""
        return ""

    @contextmanager
    def replaced_by(self, body: Any) -> Iterator[None]:
        original = self.expression.expr
        self.expression.set_value(self.factor * body)
        try:
            yield
        finally:
            self.expression.set_value(original)

    def fresh_algebra(self) -> BlockAlgebra:
        """Start this measure's sub-block anew."""
        name = f"{self.name}_scenarios"
        self.owner.del_component(name)
        self.owner.add_component(name, pyo.Block())
        return BlockAlgebra(self.owner.component(name))


class CompactRisk(Risk):
    """A few weighted members, each integrated in closed form or by a rule."""

    normals: Normals
    _score: Any

    def __init__(self, owner: Any, name: str, factor: Any, measure: Measure) -> None:
        self.selection = Selection(owner.source, measure)
        super().__init__(owner, name, factor, measure)
        self._build()

    @property
    def scenarios(self) -> int:
        return len(self.selection.rows)

    def initialize(self) -> None:
        self.xp.initialize()
        if self.unknowns.variables:
            self.unknowns.assign(self.selection.on_scenarios()[1])

    def value(self) -> float:
        return self.selection.on_scenarios()[0]

    def assess(self) -> Assessment:
        return self.selection.assess()

    def match_here(self) -> None:
        self.selection.match_here()

    def rebuild(self) -> None:
        self.selection.choose()
        self._build()

    def obstacle(self) -> str:
        if not (self.selection.is_discrete and self.measure.name in ("probability", "quantile")):
            return ""
        return (
            f"'{self.expression.name}' moves in jumps, which a solver cannot follow: the predictor has "
            f"{self.scenarios} exact value(s) and no spread. Give it noise or more draws, or use cvar."
        )

    def margin_score(self, *, symbolic: bool) -> Any:
        """For a probability: by how many standard deviations its condition holds."""
        if not symbolic:
            integrals, leaves = self.selection.at_point()
            return float(margin_score(self.measure, integrals.normals, leaves)[0])
        if self._score is None:
            self._score = margin_score(self.measure, self.normals, self._leaves())[0]
        return self._score

    def _build(self) -> None:
        selection, self.xp = self.selection, self.fresh_algebra()
        self.unknowns = Variables(self.xp)
        self._score = None
        with PauseGC():
            if len(selection.source.members) <= FEW_MEMBERS:
                normals = replace(self.owner.every_member(), xp=self.xp)
            else:
                normals = selection.source.expressions(selection.rows, selection.weights, self.xp)
            if len(guards := np.setdiff1d(selection.guards, selection.rows)):
                selection.source.expressions(guards, np.full(len(guards), 1 / len(guards)), self.xp)
            self.normals = selection.prepared(normals)
            estimate = selection.measure.estimate(
                Integrals(self.normals, selection.rule), self._leaves(), self.unknowns
            )
        self.expression.set_value(self.factor * estimate.value[0])
        self.initialize()

    def _leaves(self) -> list[np.ndarray]:
        return [objects([leaf]) for leaf in self.selection.measure.formula.leaves]


def own_rows(block: Any) -> Iterator[tuple[Any, Any, int]]:
    """The user's constraints and objective, their bodies, and the way that each would like its body to go."""
    for row in block.component_data_objects(pyo.Constraint, active=True, descend_into=False):
        yield row, row.body, int(row.has_lb()) - int(row.has_ub())
    for objective in block.component_data_objects(pyo.Objective, active=True, descend_into=False):
        yield objective, objective.expr, -int(objective.sense)
    for part in block.component_data_objects(pyo.Block, active=True, descend_into=False):
        if not isinstance(vars(part).get("source"), Source):
            yield from own_rows(part)
