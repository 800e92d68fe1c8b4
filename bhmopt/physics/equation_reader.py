"""Read a square Pyomo model into plain data."""

from collections.abc import Callable, Collection, Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyomo.environ as pyo
from pyomo.common.errors import PyomoException
from pyomo.core.base.block import BlockData
from pyomo.core.base.units_container import UnitsError
from pyomo.core.expr.numeric_expr import MaxExpression, MinExpression
from pyomo.dae import ContinuousSet
from scipy import sparse
from scipy.sparse.csgraph import maximum_bipartite_matching

from bhmopt.compile.errors import UnsupportedModelError
from bhmopt.compile.translation.structure import active_parts
from bhmopt.errors import LimitError, ModelError, listing
from bhmopt.expressions import NUMBERS, Algebra, Formula
from bhmopt.expressions.algebra import is_number
from bhmopt.expressions.formula import SOURCES, _Recorder, apply
from bhmopt.expressions.units import unit_text, units_of
from bhmopt.storage import stored

MOST_EQUATIONS = 20_000


@stored("Equations", "formula names start lower upper outputs")
@dataclass(frozen=True, eq=False)
class Equations:
    """r(z, p) = 0 with bounds on z and p, where p is the inputs followed by the parameters.

    An output that is an Expression, and each inequality, has an unknown and an equation of its own.
    """

    #: Its arguments are positions in [p, z], as text. Its results are the residuals.
    formula: Formula
    #: The Pyomo name of each entry of [p, z], its value as built (NaN for none) and its bounds.
    names: tuple[str, ...]
    start: np.ndarray
    lower: np.ndarray
    upper: np.ndarray
    #: The place of each output in z.
    outputs: tuple[int, ...]

    def residuals(self, z: Sequence[Any], p: Sequence[Any], xp: Algebra) -> list[Any]:
        arguments = {str(position): value for position, value in enumerate([*p, *z])}
        return list(self.formula.evaluate(arguments, xp).values())


def built_model(build: Any) -> Any:
    """The model that `build` returns, or is."""
    model = build() if callable(build) and not isinstance(build, BlockData) else build
    if not isinstance(model, BlockData) or not model.is_constructed():
        raise ModelError(f"build must return a pyo.ConcreteModel, not {type(model).__name__}.")
    return model


def component_at(model: Any, path: str) -> Any:
    """None if there is none."""
    try:
        return model.find_component(path)
    except (AssertionError, OSError, TypeError, ValueError, KeyError, PyomoException):  # from Pyomo's parser
        return None


def find_component(model: Any, name: str, path: Any, kind: str) -> Any:
    """The scalar component at `path`."""
    where = f"The {kind} {name!r} has the path {path!r}"
    if not isinstance(path, str):
        raise ModelError(f"The {kind} {name!r} needs a path as text, such as 'fs.unit.volume[0]'.")
    if (component := component_at(model, path)) is None:
        raise ModelError(f"{where}, which is not in the model.")
    if hasattr(component, "is_indexed") and component.is_indexed():
        raise ModelError(f"{where}, which is indexed. Add an index, such as {next(iter(component), 0)!r}.")
    ctype = getattr(component, "ctype", None)
    settable = hasattr(component, "is_variable_type") and (
        component.is_variable_type() or (ctype is pyo.Param and not component.is_constant())
    )
    if not settable and kind not in ("output", "measurement"):
        raise ModelError(f"{where}, which is neither a Var nor a Param with mutable=True.")
    if not settable and ctype not in (pyo.Expression, pyo.Objective):
        raise ModelError(f"{where}, which is neither a Var nor an Expression.")
    return component


def refuse_shared(components: Mapping[str, Any], label: Callable[[Any], str] = str) -> None:
    for name, component in components.items():
        if len(same := [other for other in components if components[other] is component]) > 1:
            raise ModelError(f"{listing(same)} are all {label(component)!r}. Keep only {name!r}.")


def domain_of(component: Any) -> Any:
    """The set of values that a Var or a mutable Param may take."""
    return component.domain if component.is_variable_type() else component.parent_component().domain


def bounds_of(component: Any, side: int) -> tuple[Any, ...]:
    """The lower (0) or upper (1) bounds of a Var or a mutable Param: its own, and its domain's."""
    of_domain = domain_of(component).bounds()[side]
    bound = (component.lower, component.upper)[side] if component.is_variable_type() else of_domain
    if of_domain is not None and isinstance(bound, MaxExpression | MinExpression):
        return bound.args
    return () if bound is None else (bound,)


def refuse_discrete(components: Mapping[str, Any], kind: str) -> None:
    for name, component in components.items():
        if domain_of(component).isdiscrete():
            raise ModelError(
                f"The {kind} {name!r} has the discrete domain {domain_of(component)}, but a {kind} varies "
                "continuously. Give it a domain of real numbers in build, or leave it fixed."
            )


def read_units(components: Mapping[str, Any]) -> dict[str, str]:
    """The units of the components that have them."""
    found = {}
    for name, component in components.items():
        try:
            units = units_of(component)
        except UnitsError as error:
            raise ModelError(f"The units of {name!r} ({component.name}) are inconsistent: {error}") from error
        if units is not None:
            found[name] = unit_text(units)
    return found


def read_equations(model: Any, given: Sequence[Any], outputs: Sequence[Any]) -> Equations:
    """The active constraints of `model`, as a system in every free Var that is not one of `given`."""
    constraints = _constraints(model)
    reader = _Reader(given)
    equalities = {}
    for constraint in constraints:
        reader.role = f"The constraint {constraint.name!r}"
        lower, body, upper = constraint.to_bounded_expression()
        if not constraint.equality:
            reader.limit(constraint.name, body, lower, upper)
            continue
        residual = reader.record(body - upper)
        if residual not in reader.numbers:
            equalities[constraint.name] = residual
        elif not abs(reader.numbers[residual]) <= 1e-6 * max(1.0, abs(pyo.value(upper))):
            raise ModelError(f"{reader.role} holds only fixed values, and they do not satisfy it.")
    place = {id(output): reader.output(output) for output in {id(y): y for y in outputs}.values()}
    reader.read_bounds()
    formula = Formula(tuple(reader.steps), equalities | reader.definitions).pruned()
    return reader.finish(formula, [place[id(output)] for output in outputs])


def active_constraints(model: Any) -> list[Any]:
    try:
        return active_parts(model)[1]
    except UnsupportedModelError as error:
        raise ModelError(f"The model is not a set of equations. {error}") from error


def _constraints(model: Any) -> list[Any]:
    for domain in model.component_objects(ContinuousSet):
        if not domain.get_discretization_info():
            raise ModelError(
                f"The ContinuousSet {domain.name!r} is not discretised. Apply "
                "pyo.TransformationFactory('dae.collocation') or 'dae.finite_difference' in build."
            )
    constraints = active_constraints(model)
    if len(constraints) > MOST_EQUATIONS:
        raise LimitError(
            f"The model has {len(constraints):,} constraints, and the limit is {MOST_EQUATIONS:,}. "
            "Use a coarser discretisation, or only the part of the flowsheet that the outputs need."
        )
    return constraints


class _Reader(_Recorder):
    """Records free Vars as arguments, and works out whatever is fixed."""

    def __init__(self, given: Sequence[Any]) -> None:
        super().__init__({}, "the model", allow_leaves=False)
        self.given = len(given)
        self.numbers: dict[int, float] = {}  # by step
        self.definitions: dict[str, int] = {}
        self.variables: dict[int, Any] = {}  # by position in [p, z], like the next three
        self.labels: list[str] = []
        self.start: list[Any] = []
        self.bounds: list[list[float]] = []
        for component in given:
            self._declare(component)

    def _new(self, label: str, value: Any = None, lower: float = -np.inf, upper: float = np.inf) -> int:
        self.labels.append(label)
        self.start.append(value)
        self.bounds.append([lower, upper])
        return len(self.labels) - 1

    def _declare(self, component: Any) -> None:
        position = self._new(component.name, component(exception=False))
        self.names[id(component)] = str(position)
        self.variables[position] = component

    def _define(self, label: str, expression: Any, lower: float = -np.inf, upper: float = np.inf) -> int:
        """A new unknown that equals `expression`."""
        step = self.record(expression)
        position = self._new(label, None, lower, upper)
        difference = self._add("add", self._add("argument", str(position)), self._add("negative", step))
        self.definitions[f"the definition of {label}"] = difference
        return position

    def output(self, component: Any) -> int:
        self.role = f"The output {component.name!r}"
        self.record(component)
        position = int(self.names.get(id(component), -1))
        return position if position >= self.given else self._define(f"the output {component.name}", component)

    def limit(self, label: str, body: Any, lower: Any, upper: Any) -> None:
        if lower is not None:
            self._define(f"the margin of {label} over its lower limit", body - lower, lower=0.0)
        if upper is not None:
            self._define(f"the margin of {label} under its upper limit", upper - body, lower=0.0)

    def read_bounds(self) -> None:
        """A bound that moves with an input or a parameter becomes an inequality."""
        for position, variable in list(self.variables.items()):
            self.role = f"A bound of {variable.name!r}"
            for side in (0, 1):
                for bound in self.tighten(position, side, bounds_of(variable, side)):
                    self.limit(variable.name, variable, *((None, bound) if side else (bound, None)))

    def tighten(self, position: int, side: int, bounds: Sequence[Any]) -> list[Any]:
        """Apply those of `bounds` that are numbers, and return the others."""
        steps = [self.record(bound) for bound in bounds]
        numbers = [self.numbers[step] for step in steps if step in self.numbers]
        self.bounds[position][side] = (max, min)[side]([self.bounds[position][side], *numbers])
        return [bound for bound, step in zip(bounds, steps, strict=True) if step not in self.numbers]

    def finish(self, formula: Formula, outputs: list[int]) -> Equations:
        """Drop the Vars that no equation kept, and check that the rest are determined."""
        kept = sorted({*range(self.given), *map(int, formula.arguments), *outputs})
        moved = {old: new for new, old in enumerate(kept)}
        steps = tuple((s[0], str(moved[int(s[1])])) if s[0] == "argument" else s for s in formula.steps)
        formula = Formula(steps, formula.results)
        names = tuple(self.labels[old] for old in kept)
        free = {moved[old]: self.labels[old] for old in kept if old >= self.given and old in self.variables}
        _check_square(formula, [name for name in formula.results if name not in self.definitions], free)
        start, (lower, upper) = np.array(self.start, dtype=float)[kept], np.array(self.bounds)[kept].T
        return Equations(
            formula, names, start, lower, upper, tuple(moved[old] - self.given for old in outputs)
        )

    def _add(self, *step: Any) -> int:
        operation, *operands = step
        if operation not in SOURCES:
            known = [self.numbers.get(operand) for operand in operands]
            if None not in known:
                with np.errstate(all="ignore"):
                    return self._add("constant", float(apply(operation, list(np.array(known)), NUMBERS)))
            if operation == "where" and known[0] is not None:
                return operands[1 if known[0] else 2]
            if operation == "multiply" and (0 in known or 1 in known):
                return operands[known.index(0) if 0 in known else 1 - known.index(1)]
        position = super()._add(*step)
        if operation == "constant":
            self.numbers[position] = operands[0]
        return position

    def _branch(self, node: Any, operands: list[int]) -> int:
        if not isinstance(node, MaxExpression | MinExpression):
            return super()._branch(node, operands)
        chosen = operands[0]
        for other in operands[1:]:
            pair = (chosen, other) if isinstance(node, MaxExpression) else (other, chosen)
            chosen = self._add("where", self._add("less", *pair), other, chosen)
        return chosen

    def _source(self, node: Any) -> int:
        if id(node) not in self.names and not is_number(node) and hasattr(node, "is_fixed"):
            if not node.is_fixed():
                if not node.is_continuous():
                    raise ModelError(f"The Var {node.name!r} is discrete. Fix it in build.")
                self._declare(node)
            elif (value := node(exception=False)) is None:
                raise ModelError(
                    f"{node.name!r} is a Param or is fixed, but has no value. Give it one in build."
                )
            else:
                return self._add("constant", float(value))
        return super()._source(node)


class Matching:
    """An unknown of its own for as many equations as can have one. Each equation `reads` some variables."""

    def __init__(self, reads: Sequence[Collection[int]], unknown: Container[int]) -> None:
        self.reads = reads
        entries = [
            (row, variable) for row, read in enumerate(reads) for variable in read if variable in unknown
        ]
        rows, columns = np.array(entries, dtype=np.int32).reshape(-1, 2).T
        shape = len(reads), columns.max(initial=0) + 1
        matched = maximum_bipartite_matching(
            sparse.csr_array((np.ones(len(rows)), (rows, columns)), shape), "column"
        )
        self.equation_of = {int(variable): row for row, variable in enumerate(matched) if variable >= 0}
        #: The equations for which no unknown is left.
        self.spare = np.flatnonzero(matched < 0)

    def upstream(self, variables: Iterable[int]) -> set[int]:
        """`variables`, and all that the equations that determine them read."""
        found = set(variables)
        stack = list(found)
        while stack:
            if (row := self.equation_of.get(stack.pop())) is not None:
                stack += set(self.reads[row]) - found
                found.update(self.reads[row])
        return found


def _check_square(formula: Formula, equations: list[str], free: dict[int, str]) -> None:
    """Each equation must be matched with a free Var of its own, and each of these with an equation."""
    matching = Matching([list(_arguments(formula, formula.results[name])) for name in equations], free)
    loose = [name for position, name in free.items() if position not in matching.equation_of]
    spare = [equations[row] for row in matching.spare]
    if not loose and not spare:
        return
    message = (
        f"The model is not square: with the inputs and parameters fixed, it has {len(free)} free "
        f"variables and {len(equations)} equations."
    )
    if loose:
        message += f" Nothing is left to determine {listing(loose[:5])}: fix a variable, or add an equation."
    if spare:
        message += f" No variable is left for {listing(spare[:5])}: free a variable, or drop an equation."
    raise ModelError(message)


def _arguments(formula: Formula, root: int) -> Iterator[int]:
    seen, stack = {root}, [root]
    while stack:
        operation, *operands = formula.steps[stack.pop()]
        if operation == "argument":
            yield int(operands[0])
        elif operation not in SOURCES:
            new = set(operands) - seen
            seen |= new
            stack += new
