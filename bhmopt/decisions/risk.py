"""A risk measure as components of a block."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from copy import copy
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pyomo.environ as pyo

from bhmopt.compile.threads import paused_gc
from bhmopt.compile.translation.defined import Definition
from bhmopt.decisions.expression import MeasureExpression
from bhmopt.decisions.integration.approximation import FEW_MEMBERS
from bhmopt.decisions.integration.measure import Measure, margin_score
from bhmopt.decisions.integration.normals import Normals
from bhmopt.decisions.integration.selection import Assessment, Selection
from bhmopt.decisions.integration.unknowns import Variables
from bhmopt.decisions.source import Source, current_values
from bhmopt.errors import ModelError
from bhmopt.expressions import BlockAlgebra, objects
from bhmopt.expressions.algebra import ancestors
from bhmopt.expressions.shared import PartVariable, PartVariables, shortened


@dataclass(frozen=True, eq=False)
class Formulation:
    """A measure's components. A rebuild makes new ones beside them, and switches in one assignment."""

    block: Any
    body: Any


def versions() -> Any:
    """Room for a set of components, and for the set that will replace it."""
    return pyo.Block([0, 1], dense=False)


def new_version(versions: Any, current: Any = None) -> Any:
    """An empty entry beside the `current` one."""
    keep_version(versions, current)
    return versions[0 if current is None else 1 - current.index()]


def keep_version(versions: Any, block: Any) -> None:
    for key in [key for key, entry in versions.items() if entry is not block]:
        del versions[key]


class Risk(ABC):
    """What `bo.solve` needs of a risk measure, however it is formulated.

    `expression` is the named Expression that the user holds: `factor` times a pure number. The factor
    carries the units, and a sign where the measure is computed on the negated function.
    """

    formulation: Formulation
    #: While it is, `bo.solve` takes the expression for a plain one.
    is_hidden = False
    #: Whether it has a constant that is fitted at one point, so that it is exact there alone.
    is_local = False
    #: The second stage that it is about, if any; and the quantity of that, unless it is the cost.
    recourse: Any = None
    quantity: Any = None

    def __init__(self, owner: Any, name: str, factor: Any, measure: Measure) -> None:
        self.owner, self.name, self.factor, self.measure = owner, name, factor, measure
        self.expression = MeasureExpression()
        #: A zero in the formula, by which a copy of it can be told.
        self.tag = pyo.Param(initialize=0.0, mutable=True)
        self.expression.risk = self.tag.risk = self
        self.versions = versions()
        for suffix, component in (("", self.expression), ("_tag", self.tag), ("_scenarios", self.versions)):
            owner.add_component(name + suffix, component)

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

    def true_values(self, visits: Iterable[Any]) -> Any:
        """The pure number on the whole posterior, wherever each of the `visits` puts the model."""
        return [self.value() for _ in visits]

    def match_here(self) -> None:  # noqa: B027 (where every sample is a scenario, there is nothing to do)
        """Have the next `rebuild` be exact at the current point."""

    def rebuild(self) -> None:
        """Choose the scenarios again, and replace the components in place."""
        self.initialize()

    def value_in_arrays(self) -> float | None:
        """The value of `expression`, units and all, where that is far quicker than a walk of its formula."""
        return None

    def obstacle(self) -> str:
        """What in this measure's own constraints may have stopped a solver at the current point."""
        return ""

    def new_block(self) -> Any:
        """For the components of the next formulation."""
        return new_version(self.versions, self.formulation.block if hasattr(self, "formulation") else None)

    def formula(self, number: Any) -> Any:
        """The body of `expression`, for this pure number."""
        shortened([number])
        return self.factor * (number + self.tag)

    def install(self) -> None:
        """Make the model hold `formulation` and nothing else, whatever an interrupt left half done."""
        keep_version(self.versions, self.formulation.block)
        self.expression.set_value(self.formulation.body)

    @contextmanager
    def replaced_by(self, number: Any) -> Iterator[None]:
        try:
            self.expression.set_value(self.factor * number)
            yield
        finally:
            self.expression.set_value(self.formulation.body)

    def effects(self, model: Any, low: float, high: float) -> list[tuple[Any, int]]:
        """The user's rows that change as the measure rises, each with 1 if it gains, −1 if it loses, or 0."""
        rows, bodies = list(_own_rows(model)), []
        for value in (low, high):
            with self.replaced_by(value):
                bodies.append(current_values([body for _, body, _ in rows]))
        changes = np.sign(np.nan_to_num(bodies[1] - bodies[0])).tolist()
        return [
            (row, int(like * change)) for (row, _, like), change in zip(rows, changes, strict=True) if change
        ]

    def own_blocks(self) -> list[Any]:
        """The blocks whose equations define the measure."""
        return [self.formulation.block]

    def require_intact(self) -> None:
        if self.expression.expr is not self.formulation.body:
            raise self.rewritten(f"'{self.expression.name}' was given another formula")
        for block in self.own_blocks():
            if block.parent_component() is None or not any(b is self.owner for b in ancestors(block)):
                raise self.rewritten(f"A part of '{self.expression.name}' was deleted")
            for part in (block, *block.component_data_objects((pyo.Constraint, pyo.Var))):
                if getattr(part, "fixed", False) or not part.active:
                    change = "fixed" if part.active else "deactivated"
                    raise self.rewritten(f"'{part.name}', a part of '{self.expression.name}', is {change}")
                if isinstance(part, Definition) and not isinstance(part.variable, PartVariable):
                    raise self.rewritten(f"'{part.name}', a part of '{self.expression.name}', was rewritten")

    def rewritten(self, finding: str) -> ModelError:
        return ModelError(
            f"{finding}, so it no longer follows the predictor. Pyomo transformations that rewrite "
            "expressions do this, such as core.scale_model, as does editing a block's own components. Give "
            "bo.solve the model as it was declared (it honours a scaling_factor Suffix), or declare the "
            "block and whatever uses it after the change."
        )


@dataclass(frozen=True, eq=False)
class _CompactFormulation(Formulation):
    selection: Selection
    normals: Normals
    unknowns: Variables
    #: The scenarios' weights, as mutable Params. None if the scenarios are all the members.
    weights: Any
    #: Expressions that are only built if a solve asks for them.
    extras: dict[str, Any] = field(default_factory=dict)


class CompactRisk(Risk):
    """A few weighted members, each integrated in closed form or by a rule."""

    formulation: _CompactFormulation

    def __init__(self, owner: Any, name: str, factor: Any, measure: Measure) -> None:
        #: What the next rebuild starts from. It is replaced and never changed, like the formulation's own.
        self._next = Selection.of(owner.source, measure)
        super().__init__(owner, name, factor, measure)
        self._build(self._next)

    @property
    def selection(self) -> Selection:
        return self.formulation.selection

    @property
    def xp(self) -> BlockAlgebra:
        return self.formulation.unknowns.xp

    @property
    def scenarios(self) -> int:
        return len(self.selection.rows)

    def initialize(self) -> None:
        self.xp.initialize()
        if self.formulation.unknowns.variables:
            self.formulation.unknowns.assign(self.selection.on_scenarios()[1])

    def value(self) -> float:
        return self.selection.on_scenarios()[0]

    def value_in_arrays(self) -> float | None:
        # A long total has a term for each pair of blocks. Whatever else is dear has variables of its own.
        source = self.selection.source
        if not source.is_dear or self.expression.expr is not self.formulation.body:
            return None
        is_set = not np.isnan(current_values([*source.inputs, *self.measure.formula.leaves])).any()
        variables = (each for block in self.own_blocks() for each in block.component_map(pyo.Var).values())
        has_variables = not all(isinstance(each, PartVariables) for each in variables)
        return pyo.value(self.factor) * self.value() if is_set and not has_variables else None

    def assess(self) -> Assessment:
        return self.selection.assess()

    def true_values(self, visits: Iterable[Any]) -> Any:
        return self.selection.true_values(np.array([self.selection.point() for _ in visits]))

    def match_here(self) -> None:
        selection = copy(self._next)
        selection.match_here()
        self._next = selection

    def rebuild(self) -> None:
        selection = copy(self._next)
        selection.choose()
        self._next = selection
        if selection.form == self.selection.form:
            self.formulation = replace(self.formulation, selection=selection)
            self.install()
            self.initialize()
        else:
            self._build(selection)

    def install(self) -> None:
        super().install()
        if self.formulation.weights is not None:
            self.formulation.weights.store_values(dict(enumerate(self.selection.weights.tolist())))
        self.formulation.block.joint_factor.set_value(self.selection.rule.joint_factor)

    def own_blocks(self) -> list[Any]:
        few = len(self.owner.source.weights) <= FEW_MEMBERS
        return [self.formulation.block, *([self.owner.every_member().xp.block] if few else [])]

    def obstacle(self) -> str:
        if not (self.selection.is_discrete and self.measure.jumps):
            return ""
        return (
            f"'{self.expression.name}' moves in jumps, which a solver cannot follow: the predictor has "
            f"{self.scenarios} exact value(s) and no spread. Give it noise or more draws, or use cvar."
        )

    def margin_score(self, *, symbolic: bool) -> Any:
        """For a probability: by how many standard deviations its condition holds."""
        if not symbolic:
            return float(margin_score(self.measure, *self.selection.at_point())[0])
        extras = self.formulation.extras
        if "score" not in extras:
            extras["score"] = margin_score(self.measure, self.formulation.normals, self._leaves())[0]
        return extras["score"]

    def _build(self, selection: Selection) -> None:
        unknowns = Variables(xp := BlockAlgebra(self.new_block()))
        with paused_gc():
            if len(selection.source.weights) <= FEW_MEMBERS:
                weights, normals = None, replace(self.owner.every_member(), xp=xp)
            else:
                given = dict(enumerate(selection.weights.tolist()))
                weights = xp.add("weight", pyo.Param(range(len(given)), initialize=given, mutable=True))
                normals = selection.source.expressions(selection.rows, objects(weights.values()), xp)
            if len(guards := np.setdiff1d(selection.guards, selection.rows)):
                selection.source.expressions(guards, np.full(len(guards), 1 / len(guards)), xp)
            normals = selection.prepared(normals)
            factor = xp.add("joint_factor", pyo.Param(initialize=1.0, mutable=True))
            rule = replace(selection.rule, joint_factor=objects([factor]))
            estimate = selection.smoothing.estimate(
                selection.measure, normals, rule, self._leaves(), unknowns
            )
        body = self.formula(estimate.value[0])
        self.is_local = selection.is_local
        self.formulation = _CompactFormulation(xp.block, body, selection, normals, unknowns, weights)
        self.install()
        self.initialize()

    def _leaves(self) -> list[np.ndarray]:
        return [objects([leaf]) for leaf in self.measure.formula.leaves]


def own_components(block: Any, ctype: Any) -> Iterator[Any]:
    """The active ones outside the uncertain blocks, whose own can be very many."""
    yield from block.component_data_objects(ctype, active=True, descend_into=False)
    for part in block.component_data_objects(pyo.Block, active=True, descend_into=False):
        if not isinstance(vars(part).get("source"), Source):
            yield from own_components(part, ctype)


def _own_rows(model: Any) -> Iterator[tuple[Any, Any, int]]:
    """The user's constraints and objective, their bodies, and the way that each would like its body to go."""
    for row in own_components(model, pyo.Constraint):
        yield row, row.body, int(row.has_lb()) - int(row.has_ub())
    for objective in own_components(model, pyo.Objective):
        yield objective, objective.expr, -int(objective.sense)
