"""Find a block's objective and constraints, record them, and notice when they change."""

from copy import copy
from itertools import filterfalse
from operator import is_
from typing import Any

import numpy as np
from pyomo.common.numeric_types import native_numeric_types
from pyomo.core import AbstractModel, Block, Constraint, Objective, Suffix, Var
from pyomo.core.base.block import BlockData
from pyomo.core.base.component import ActiveComponent
from pyomo.core.expr import EqualityExpression, NegationExpression, RangedExpression, SumExpression
from pyomo.core.expr.numvalue import is_potentially_variable

from bhmopt.compile.errors import UnsupportedModelError
from bhmopt.compile.pyomo_internals import members
from bhmopt.compile.threads import paused_gc
from bhmopt.compile.translation.defined import Definitions, is_implied
from bhmopt.compile.translation.folding import fold
from bhmopt.compile.translation.tape import Tape

_REMEDIES = {
    "Disjunction": "Apply a GDP transformation such as gdp.bigm, and use a mixed-integer solver",
    "Disjunct": "Apply a GDP transformation such as gdp.bigm, and use a mixed-integer solver",
    "SOSConstraint": "Use a mixed-integer solver",
    "LogicalConstraint": "Apply core.logical_to_linear, and use a mixed-integer solver",
    "Complementarity": "Apply an MPEC transformation such as mpec.simple_nonlinear",
    "Arc": "Apply network.expand_arcs",
}


def active_parts(block: Any, variables: list[Any] | None = None) -> tuple[list[Any], list[Any], list[Any]]:
    """The active objectives, constraints and suffixes of `block` and the blocks inside it.

    The Vars that those blocks declare, used or not, are added to `variables`.
    """
    if not isinstance(block, Block | BlockData) or isinstance(block, AbstractModel):
        raise UnsupportedModelError(
            "The solver needs a ConcreteModel, an instance or a Block of pyomo.environ, not a "
            f"{type(block).__module__}.{type(block).__name__}."
        )
    found: dict[type, list[Any]] = {Objective: [], Constraint: [], Suffix: []}
    blocks = [member for member in (block.values() if block.is_indexed() else [block]) if member.active]
    if not blocks:
        raise UnsupportedModelError(
            f"'{block.name}' is deactivated, so there is nothing to solve. Activate it."
        )
    for current in blocks:
        for component in current.component_objects(active=True, descend_into=False):
            ctype = component.ctype
            if ctype is Suffix:
                found[Suffix].append(component)
            elif ctype is Var:
                if variables is not None and not component.is_reference():
                    variables += members(component)
            elif isinstance(component, Definitions) and component.are_implied():
                continue
            elif isinstance(component, ActiveComponent):
                active = [data for data in component.values() if data.active]
                if ctype is Block:
                    blocks += active
                elif ctype in found:
                    found[ctype] += filterfalse(is_implied, active)
                elif active:
                    remedy = _REMEDIES.get(ctype.__name__, "Transform or deactivate it")
                    raise UnsupportedModelError(
                        f"Ipopt cannot honour the active {ctype.__name__} '{active[0].name}'. {remedy}."
                    )
    # A Reference shows the same constraint twice.
    objectives, constraints = (
        list({id(c): c for c in found[kind]}.values()) for kind in (Objective, Constraint)
    )
    return objectives, constraints, found[Suffix]


class Structure:
    """The expressions of a problem, recorded once. It does not depend on which variables are fixed.

    Output 0 of `tape` is the objective and output i + 1 is constraint i. An equality whose right
    side is not a plain number is recorded as body − right side = 0. Other bounds that are not plain
    numbers are listed in `varying_bounds`, by their place in `bounds.ravel()`.
    """

    def __init__(self, objectives: list[Any], constraints: list[Any]) -> None:
        if len(objectives) > 1:
            names = ", ".join(f"'{objective.name}'" for objective in objectives[:5])
            raise UnsupportedModelError(
                f"The model has several active objectives ({names}). Keep one active."
            )
        self.objective: Any = objectives[0] if objectives else None
        self.sense = int(objectives[0].sense) if objectives else 1
        self.constraints = constraints
        self.varying_bounds: dict[int, Any] = {}
        self._sources = _sources(objectives, constraints)
        count = len(constraints)
        bounds = [-np.inf] * count + [np.inf] * count
        bodies = [objectives[0].arg(0) if objectives else 0.0]
        with paused_gc():
            for i, constraint in enumerate(constraints):
                lower, body, upper = _bounded(constraint)
                if lower is upper and lower is not None and lower.__class__ not in native_numeric_types:
                    lower, body, upper = 0.0, _difference(body, lower), 0.0
                bodies.append(body)
                for place, bound in ((i, lower), (count + i, upper)):
                    if bound.__class__ in native_numeric_types:
                        bounds[place] = bound
                    elif bound is not None:
                        self.varying_bounds[place] = bound
        self.bounds = np.array(bounds, dtype=float).reshape(2, count)
        for i in np.flatnonzero(np.isnan(self.bounds).any(axis=0)).tolist():
            raise UnsupportedModelError(f"Constraint '{constraints[i].name}' has a bound that is NaN.")
        self.tape = Tape(bodies, [self.objective, *constraints])
        # A named Expression may also stand in a bound.
        places = [i for i, bound in self.varying_bounds.items() if is_potentially_variable(bound)]
        self._named = self.tape.named
        if places:
            owners = [constraints[i % count] for i in places]
            self._named = self._named + Tape([self.varying_bounds[i] for i in places], owners).named

    def with_sense(self, sense: int) -> "Structure":
        """A copy that minimises (+1) or maximises (−1), whatever the objective says."""
        structure = copy(self)
        structure.sense = sense
        return structure

    def folded(self) -> "Structure | None":
        """A copy with the present values of parameters put in, if any variable term then drops out."""
        bodies = fold(self.tape.nodes[: self.tape.n_outputs])
        if bodies is None:
            return None
        structure = copy(self)
        structure.tape = Tape(bodies, [self.objective, *self.constraints])
        return structure

    def describes(self, objectives: list[Any], constraints: list[Any]) -> bool:
        """Whether these are the components that were recorded, with the same expressions."""
        sources = _sources(objectives, constraints)
        return (
            len(sources) == len(self._sources)
            and all(map(is_, sources, self._sources))
            and all(named.arg(0) is body for named, body in self._named)
        )


def _sources(objectives: list[Any], constraints: list[Any]) -> list[Any]:
    """Pyomo's expressions are immutable, so any change to a component replaces one of these objects."""
    parts = [part for objective in objectives for part in (objective, objective.arg(0), objective.sense)]
    # A matrix constraint has no expression, and its arrays can change in place, so it always counts as new.
    new = object()
    return parts + constraints + [getattr(constraint, "expr", new) for constraint in constraints]


def _bounded(constraint: Any) -> tuple[Any, ...]:
    """(lower, body, upper), as Pyomo arranges them."""
    expression: Any = getattr(constraint, "expr", NotImplemented)
    if expression is NotImplemented:
        return constraint.lower, constraint.body, constraint.upper
    if expression is None:
        raise UnsupportedModelError(f"Constraint '{constraint.name}' has no expression. Give it one.")
    if expression.__class__ is RangedExpression:
        return expression.args
    left, right = expression.args
    equality = expression.__class__ is EqualityExpression
    if right.__class__ in native_numeric_types or not right.is_potentially_variable():
        return right if equality else None, left, right
    if left.__class__ in native_numeric_types or not left.is_potentially_variable():
        return left, right, left if equality else None
    return 0 if equality else None, _difference(left, right), 0


def _difference(left: Any, right: Any) -> Any:
    """left − right, in a third of the time that Pyomo's operator takes."""
    terms = left.args if isinstance(left, SumExpression) else (left,)
    return SumExpression([*terms, NegationExpression((right,))])
