"""The user's objective and constraints as a function of arrays of decisions and risk measures."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from pyomo.common.collections import ComponentMap
from pyomo.core.expr import replace_expressions
from scipy.special import ndtri

from bhmopt.decisions.search.program import StochasticProgram
from bhmopt.decisions.source import current_values, finite_range, variable_bounds
from bhmopt.errors import LimitError, ModelError
from bhmopt.experiments.equations import SolvedEqualities, matching
from bhmopt.expressions import Formula
from bhmopt.expressions.algebra import is_number, leaves_of, symbol

#: A search among a few hundred designs cannot resolve more.
MAX_DECISIONS = 12
#: Equalities are solved for every simulated reading at every design.
MAX_EQUALITIES = 500
_ROUNDING = 1e-9

Values = dict[str, Any]


@dataclass(frozen=True, eq=False)
class _Side:
    """sign · (body − bound)"""

    body: Any
    sign: int
    bound: float
    is_equality: bool = False

    @property
    def excess(self) -> Any:
        return self.sign * (self.body - self.bound)

    def at(self, body: Any) -> Any:
        if getattr(self.body, "is_probability", False) and 0 < self.bound < 1:
            # In standard scores, a limit on a probability is nearly linear in the decisions.
            return self.sign * (ndtri(np.clip(body, 1e-15, 1 - 1e-15)) - ndtri(self.bound))
        return self.sign * (body - self.bound)


class Rows:
    """A design is an array of the `decisions`, and the other variables follow from it and the measures.

    They are solved from equalities or, like a slack, pushed by their cost as far as the inequalities allow.
    Row 0 is the cost. Each other row must be at most zero or, where `is_equality`, zero.
    """

    def __init__(self, program: StochasticProgram) -> None:
        if program.objective is None:
            raise ModelError("suggest improves the model's objective, and the model has no active one.")
        program.require_algebraic("suggest")
        self._names: Any = ComponentMap()
        self.variables: dict[str, Any] = {}
        self._symbols = {risk: symbol() for risk in program.risks}
        self._measure_names = {risk: f"measure {i}" for i, risk in enumerate(program.risks)}
        sides = [_Side(program.objective.expr, program.sense, 0.0)]
        for row in program.own_constraints():
            sides += [_Side(row.body, 1, row.ub, True)] if row.equality else _sides(row.body, row.lb, row.ub)
        found = [self._names_in([side.body]) for side in sides]
        used = set().union(*found)
        #: The risk measures in use, by their names in `Values`.
        self.risks = {name: _supported(risk) for risk, name in self._measure_names.items() if name in used}
        #: Each block's inputs, and each measure's leaves.
        feeds = {risk.owner: risk.owner.source.inputs for risk in self.risks.values()}
        feeds |= {name: risk.measure.formula.leaves for name, risk in self.risks.items()}
        feeding = self._names_in(part for parts in feeds.values() for part in parts)
        if feeding & set(self._measure_names.values()):
            raise ModelError("suggest cannot follow a risk measure inside another one's function. Use a Var.")
        self._feeds = {key: self._formula(parts) for key, parts in feeds.items()}
        equalities = {str(i): found[i] for i, side in enumerate(sides) if side.is_equality}
        if len(equalities) > MAX_EQUALITIES:
            raise LimitError(
                f"suggest follows at most {MAX_EQUALITIES} equalities, and this model has "
                f"{len(equalities):,}. Give it the predictor, with region= where it is used."
            )
        costs = {
            # A variable with bounds is more likely one that the user sets.
            name: 1 + np.isfinite(variable_bounds(variable)).sum() + 0.5 * (name in feeding)
            for name, variable in self.variables.items()
            if variable.is_continuous()
        }
        solved, following = matching(equalities, costs, set(self.risks), feeding)
        needed = set(feeding)
        while more := set().union(*(equalities[k] for k, name in solved.items() if name in needed)) - needed:
            needed |= more

        def solver(is_needed: bool) -> SolvedEqualities:
            part = {key: name for key, name in solved.items() if (name in needed) == is_needed}
            residuals = self._formula([sides[int(key)].excess for key in part])
            return SolvedEqualities(residuals, list(part.values()), self.variables)

        self._before, self._after = solver(True), solver(False)
        self._sides = [side for i, side in enumerate(sides) if str(i) not in solved]
        for variable in (self.variables[name] for name in solved.values()):
            self._sides += _sides(variable, *variable.bounds)
        self._bodies = self._formula([side.body for side in self._sides])
        self.is_equality = np.array([side.is_equality for side in self._sides])
        names = [self._names_in([side.body]) for side in self._sides]
        #: Whether each row depends on a risk measure.
        self.is_uncertain = np.array([bool(row & (following | set(self.risks))) for row in names])
        self.decisions = [name for name in self.variables if name not in solved.values()]
        self._may_be_slack = [name for name in self.decisions if name in costs and name not in needed]
        #: For each slack: its base value, its step towards a lower cost, and the rows that stop it.
        self._slacks: dict[str, tuple[float, float, np.ndarray]] = {}
        self._near: Any = ComponentMap(zip(program.decisions, program.ranges().T, strict=True))

    @property
    def is_integer(self) -> np.ndarray:
        return np.array([self.variables[name].is_integer() for name in self.decisions], dtype=bool)

    def current(self) -> np.ndarray:
        return current_values([self.variables[name] for name in self.decisions])

    def ranges(self) -> tuple[np.ndarray, np.ndarray]:
        """Each decision's low and high end, as (2, decisions): near the data, and as far as it may go."""
        near, far = [], []
        for variable in (self.variables[name] for name in self.decisions):
            near.append(self._near.get(variable, finite_range(variable)))
            bounds, both = variable_bounds(variable), [*near[-1], *current_values([variable])]
            far.append(np.where(np.isfinite(bounds), bounds, [np.nanmin(both), np.nanmax(both)]))
        return np.reshape(near, (-1, 2)).T, np.reshape(far, (-1, 2)).T

    def values(self, designs: np.ndarray) -> Values:
        """The decisions, and the variables that feed the blocks."""
        return self._before.completed(dict(zip(self.decisions, designs.T, strict=True)))

    def feed(self, key: Any, values: Values, shape: tuple[int, ...]) -> list[np.ndarray]:
        """The inputs of a block, or the leaves of a measure."""
        return [np.broadcast_to(part, shape) for part in self._feeds[key].evaluate(values).values()]

    def at(self, values: Values, *, exact: bool = False) -> np.ndarray:
        """Every row, along a new first axis. `values` also holds the measures."""
        if self._slacks:
            start = self._plain(values | {name: base for name, (base, _, _) in self._slacks.items()}, exact)
            moved = self._plain(
                values | {name: b + step for name, (b, step, _) in self._slacks.items()}, exact
            )
            for name, (base, step, stops) in self._slacks.items():
                with np.errstate(all="ignore"):
                    steps = np.min(start[stops] / (start - moved)[stops], axis=0, initial=np.inf)
                values = values | {name: np.clip(base + step * steps, *variable_bounds(self.variables[name]))}
        return self._plain(values, exact)

    def find_slacks(self, values: Values) -> None:
        """Take out of the `decisions` those that the rows are linear in, judging by the designs `values`."""
        rows, slopes = self._plain(values), {}
        usable = np.isfinite(rows).all(axis=0)
        for name in self._may_be_slack:
            base = float(np.clip(0.0, *variable_bounds(self.variables[name])))
            step = max(1.0, 1e-3 * np.abs(rows[:, usable]).max(initial=0))
            first, second, third = (
                self._plain(values | {name: base + k * step})[:, usable] for k in range(3)
            )
            rounding = 1e-9 * (np.abs(first) + np.abs(third))
            slope = np.where(np.abs(second - first) > rounding, second - first, 0.0)
            slopes[name] = base, step, np.sign(slope), (np.abs(first - 2 * second + third) <= rounding).all()
        for name, (base, step, signs, is_linear) in slopes.items():
            if not (is_linear and signs.size and signs[0, 0] and (signs == signs[:, :1]).all()):
                continue
            stops = signs[:, 0] * signs[0, 0] < 0
            is_shared = any(other[2][stops].any() for key, other in slopes.items() if key != name)
            end = variable_bounds(self.variables[name])[int(signs[0, 0] < 0)]
            if (stops.any() or np.isfinite(end)) and not (is_shared or signs[self.is_equality].any()):
                self._slacks[name] = base, -signs[0, 0] * step, stops
        self.decisions = [name for name in self.decisions if name not in self._slacks]
        self._require_searchable()

    def _require_searchable(self) -> None:
        variables = [self.variables[name] for name in self.decisions]
        if not (variables or self._slacks):
            raise ModelError("The model has nothing left to decide: its variables are fixed, or defined.")
        for variable in self.variables.values():
            if not (variable.is_continuous() or variable.is_integer()):
                raise ModelError(
                    f"suggest cannot search the domain of '{variable.name}'. Write it as an expression of an "
                    "integer variable, or of binary ones."
                )
        for variable in variables:
            if variable not in self._near and not np.isfinite(variable_bounds(variable)).all():
                raise ModelError(f"suggest searches over '{variable.name}', so give it both bounds.")
        if len(variables) > MAX_DECISIONS:
            raise LimitError(
                f"suggest searches over at most {MAX_DECISIONS} decisions, and this model has "
                f"{len(variables)}. Fix the ones that matter least, or give suggest the predictor, with "
                "region= where it is used."
            )

    def _plain(self, values: Values, exact: bool = True) -> np.ndarray:
        steps = self._bodies.evaluate_steps(self._after.completed(values, exact=exact))
        rows: list[Any] = []
        for side, position in zip(self._sides, self._bodies.results.values(), strict=True):
            operation, *terms = self._bodies.steps[position]
            row = side.at(steps[position])
            if rows and (operation == "add" or side.bound):
                # A row that always holds exactly would otherwise have its rounding taken for its spread.
                size = abs(side.bound) + (np.abs(steps[terms[0]]) if operation == "add" else 0)
                row = np.where(np.abs(row) < _ROUNDING * size, 0.0, row)
            rows.append(row)
        return np.array(np.broadcast_arrays(*rows, *(values[name] for name in self.risks))[: len(rows)])

    def _names_in(self, expressions: Iterable[Any]) -> set[str]:
        """The measures and free variables. A variable gets its name when it is first seen."""
        names = set()
        for leaf in (leaf for each in expressions for leaf in leaves_of(each) if not is_number(leaf)):
            if getattr(leaf, "risk", None) in self._measure_names:
                names.add(self._measure_names[leaf.risk])
            elif leaf.is_variable_type() and not leaf.fixed:
                names.add(self._names.setdefault(leaf, str(len(self._names))))
                self.variables[self._names[leaf]] = leaf
        return names

    def _formula(self, expressions: Sequence[Any]) -> Formula:
        measures = {id(risk.expression): risk.factor * number for risk, number in self._symbols.items()}
        expand = partial(replace_expressions, substitution_map=measures, remove_named_expressions=True)
        plain = {str(i): each if is_number(each) else expand(each) for i, each in enumerate(expressions)}
        symbols: Mapping[str, Any] = self.variables | {n: self._symbols[r] for n, r in self.risks.items()}
        formula = Formula.record(plain, symbols, role="the model", allow_leaves=True)
        values = current_values(formula.leaves)
        for position in np.flatnonzero(np.isnan(values))[:1]:
            raise ModelError(
                f"'{formula.leaves[position].name}' is a constant of the model, and has no value."
            )
        return replace(formula, leaves=tuple(values.tolist()))


def _supported(risk: Any) -> Any:
    if risk.recourse is not None or (risk.owner.extensive and not risk.owner.extensive.is_additive):
        raise ModelError(
            f"suggest cannot follow '{risk.expression.name}', which has a recourse or combine=. Write it as "
            "a function of the outputs, with bo.maximum for a shortfall, or give suggest the predictor."
        )
    return risk


def _sides(body: Any, low: float | None, high: float | None) -> list[_Side]:
    return [_Side(body, sign, bound) for sign, bound in ((-1, low), (1, high)) if bound is not None]
