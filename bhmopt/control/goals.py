"""What the controller is asked for: costs to keep low and limits to hold."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from bhmopt.checks import by_name, whole_number
from bhmopt.dynamics.compiled import ModelFunction
from bhmopt.dynamics.system import Bound, System
from bhmopt.errors import ModelError, listing
from bhmopt.expressions import Algebra, Formula
from bhmopt.expressions.rewriting import guarded, positional

Function = Callable[..., Any] | None
_SIDES = "lower", "upper"
# Between 1 and 2, so that naming one limit is enough, either to put it first or to let it give way.
_USUAL_PRIORITY = 1.5


@dataclass(frozen=True)
class Limit:
    """A named limit that holds at `stages` when each of its `sides` is at most zero."""

    name: str
    sides: dict[str, Formula]
    stages: range
    terminal: bool = False
    #: Whether it is on the inputs alone, which can always obey it, so that it is never softened.
    hard: bool = False
    #: Limits of a higher rank give way first. Ranks count from 0, with no gaps.
    rank: int = 0


class Side(NamedTuple):
    limit: Limit
    name: str
    formula: Formula


@dataclass(frozen=True)
class Goals:
    """Arrays of `values` have a column for each of the system's names."""

    system: System
    stage_cost: Formula
    terminal_cost: Formula
    limits: tuple[Limit, ...]

    @classmethod
    def trace(
        cls,
        system: System,
        horizon: int,
        stage_cost: Function,
        terminal_cost: Function,
        constraints: Function,
        terminal_constraints: Function,
        priorities: Mapping[str, int] | None,
    ) -> "Goals":
        if stage_cost is None and terminal_cost is None:
            raise ModelError("The controller needs a stage_cost, a terminal_cost or both.")
        limits = list(_state_limits(system, range(1, horizon + 1)))
        path = _traced_conditions(system, constraints, "constraints")
        final = _traced_conditions(system, terminal_constraints, "terminal_constraints")
        for name, sides in [*_conditions(system.constraints, "constraints"), *path]:
            used = {name for side in sides.values() for name in _dependence(system, side)}
            # Nothing can change the present state, and a leaf has no input.
            on_inputs = not used.isdisjoint(system.inputs)
            stages = range(horizon) if on_inputs else range(1, horizon + 1)
            limits.append(Limit(name, sides, stages, hard=on_inputs and used.isdisjoint(system.states)))
        limits += [Limit(name, sides, range(horizon, horizon + 1), terminal=True) for name, sides in final]
        taken = [limit.name for limit in limits]
        if twice := next((name for name in taken if taken.count(name) > 1), None):
            raise ModelError(f"Two limits are called {twice!r}. Give the constraint a name of its own.")
        costs = _cost(system, stage_cost, "stage_cost"), _cost(system, terminal_cost, "terminal_cost")
        formulas = [side for limit in limits for side in limit.sides.values()]
        _refuse_switches(system, [system.formula, system.equations, *costs, *formulas])
        return cls(system, *costs, _ranked(limits, {} if priorities is None else priorities))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.system, self.stage_cost, self.terminal_cost, self.limits)

    @cached_property
    def sides(self) -> list[Side]:
        return [Side(limit, *side) for limit in self.limits for side in limit.sides.items()]

    @property
    def formulas(self) -> tuple[Formula, ...]:
        return tuple(side.formula for side in self.sides)

    @cached_property
    def ranks(self) -> int:
        return 1 + max((limit.rank for limit in self.limits), default=0)

    @cached_property
    def hard(self) -> list[int]:
        """The positions in `sides` of those that are never softened."""
        return [k for k, side in enumerate(self.sides) if side.limit.hard]

    def sides_of(self, chosen: np.ndarray) -> np.ndarray:
        """Whether each of `sides` is among the states' `chosen` lower and upper limits (2, states)."""
        states = list(self.system.states)
        keys = {(states[state], _SIDES[side]) for side, state in np.argwhere(chosen)}
        return np.array([(side.limit.name, side.name) in keys for side in self.sides], dtype=bool)

    def input_limits(self, parameters: np.ndarray) -> np.ndarray:
        """The inputs' lower and upper limits (2, inputs) at one stage's `parameters`."""
        constant = self._constant_input_limits
        return self.system.bounds(self.system.inputs, parameters) if constant is None else constant

    @property
    def has_constant_limits(self) -> bool:
        """Whether no parameter limits an input."""
        return self._constant_input_limits is not None

    @cached_property
    def _constant_input_limits(self) -> np.ndarray | None:
        limits = self.system.bounds(self.system.inputs, np.full(len(self.system.parameters), np.nan))
        return None if np.isnan(limits).any() else limits

    def costs(self, values: np.ndarray) -> np.ndarray:
        """The stage cost and the terminal cost (..., 2)."""
        return self._costs(self._rows(values)).reshape(*values.shape[:-1], 2)

    def expected_cost(self, values: np.ndarray, probabilities: np.ndarray, decisions: int) -> float:
        """Over a tree whose first `decisions` nodes have inputs."""
        costs = self._costs(self._rows(values))
        return float(
            probabilities[:decisions] @ costs[:decisions, 0]
            + probabilities[decisions:] @ costs[decisions:, 1]
        )

    def excesses(self, values: np.ndarray) -> np.ndarray:
        """Each of `sides` (..., sides)."""
        if not self.sides:
            return np.zeros((*values.shape[:-1], 0))
        return self._sides(self._rows(values)).reshape(*values.shape[:-1], -1)

    def gradients(self, values: np.ndarray) -> np.ndarray:
        """Their slopes (..., sides, names); zero where they are not finite."""
        if not self.sides:
            return np.zeros((*values.shape[:-1], 0, values.shape[-1]))
        slopes = self._sides.linearize(self._rows(values))[1].reshape(
            *values.shape[:-1], -1, values.shape[-1]
        )
        return np.where(np.isfinite(slopes), slopes, 0.0)

    @cached_property
    def uses_held(self) -> bool:
        """Whether a cost or a limit may depend on parameters that the system computes at each step."""
        formulas = [self.stage_cost, self.terminal_cost, *self.formulas]
        used = {name for formula in formulas for name in formula.arguments}
        return bool(self.system.held.results) and not used.isdisjoint(
            [*self.system.held.results, *self.system.algebraic]
        )

    def _rows(self, values: np.ndarray) -> np.ndarray:
        rows = values.reshape(-1, values.shape[-1])
        return self.system.hold(rows) if self.uses_held else rows

    @cached_property
    def _costs(self) -> ModelFunction:
        return _compiled(self.system, [self.stage_cost, self.terminal_cost])

    @cached_property
    def _sides(self) -> ModelFunction:
        return _compiled(self.system, list(self.formulas))


def _ranked(limits: list[Limit], priorities: Mapping[str, int]) -> tuple[Limit, ...]:
    given = by_name(priorities, "priorities", [limit.name for limit in limits])
    given = {name: whole_number(value, f"priorities[{name!r}]", least=0) for name, value in given.items()}
    soft = {limit.name: given.get(limit.name, _USUAL_PRIORITY) for limit in limits if not limit.hard}
    order = sorted(set(soft.values()))
    if hard := [name for name in given if name not in soft and given[name] > min(given.values())]:
        raise ModelError(f"{listing(hard)} is on the inputs alone, so it never gives way. Drop its priority.")
    return tuple(
        limit if limit.hard else replace(limit, rank=order.index(soft[limit.name])) for limit in limits
    )


def _refuse_switches(system: System, formulas: list[Formula]) -> None:
    """A test of a stepped input has no slope, so the search over its levels would never leave the first."""
    stepped = {column: name for column, (name, _) in system.arrivals.items() if name in system.levels}
    for formula in formulas if stepped else ():
        for operation, test, *branches in formula.steps:
            # A maximum or a minimum compares its own branches, and has their slopes.
            if operation != "where" or set(formula.steps[test][1:]) == set(branches):
                continue
            tested = formula.part(test).arguments
            names = [stepped[column] for column in tested if column in stepped]
            if names and set(tested).isdisjoint([*system.states, *system.algebraic]):
                raise ModelError(
                    f"Expr_if tests the stepped input {names[0]!r}, which hides its effect from the solver. "
                    f"Multiply instead, as in {names[0]} * when_on + (1 - {names[0]}) * when_off."
                )


def _compiled(system: System, formulas: list[Formula]) -> ModelFunction:
    parts = [positional(guarded(formula), system.algebraic, system.names) for formula in formulas]

    def function(z: Any, values: Any, xp: Algebra) -> list[Any]:
        return [part(z, values, xp)[0] for part in parts]

    return ModelFunction(function, len(system.names), system.compiled.algebraic)


def _dependence(system: System, formula: Formula) -> set[str]:
    """The names that `formula` depends on, directly or through the algebraic variables."""
    used = set(formula.arguments)
    if used.isdisjoint(system.algebraic):
        return used
    # At any one point a slope may vanish by chance, but hardly at several.
    points = system.typical * np.random.default_rng(0).uniform(0.99, 1.01, (3, len(system.names))) + 1e-9
    slopes = np.abs(_compiled(system, [formula]).linearize(system.hold(points))[1][:, 0] * points)
    felt = ~(slopes <= 1e-12 * slopes.max(axis=1, keepdims=True))
    indirect = {name for name, column in zip(system.names, felt.T, strict=True) if column.any()} - used
    if late := [name for name in system.inputs if name in indirect and system.dead_time(name)]:
        raise ModelError(
            f"A cost or a limit uses an algebraic variable that follows {listing(late)} at once, though that "
            "input has a dead time. Put the cost or the limit on a state."
        )
    return used | indirect


def _trace(system: System, function: Callable[..., Any], role: str) -> Formula:
    formula = system.trace(function, role=f"the {role}" if "cost" in role else f"the function in {role}=")
    if role.startswith("terminal") and (inputs := [n for n in formula.arguments if n in system.inputs]):
        raise ModelError(f"{role} uses {listing(inputs)}, but the last stage has no input.")
    return formula


def _cost(system: System, function: Function, role: str) -> Formula:
    formula = _trace(system, (lambda: 0.0) if function is None else function, role)
    if list(formula.results) != [""] or formula.is_condition():
        raise ModelError(f"The {role} must return a single number or expression.")
    if system.delays:
        _dependence(system, formula)
    return formula


def _state_limits(system: System, stages: range) -> Iterator[Limit]:
    def side(state: str, bound: Bound, sign: int) -> Formula:
        def excess(**values: Any) -> Any:
            return sign * (values[state] - (values[bound] if isinstance(bound, str) else bound))

        return Formula.trace(excess, [state, bound] if isinstance(bound, str) else [state])

    for state, pair in system.states.items():
        bounds = zip(_SIDES, pair, (-1, 1), strict=True)
        if sides := {key: side(state, bound, sign) for key, bound, sign in bounds if bound is not None}:
            yield Limit(state, sides, stages)


def _traced_conditions(system: System, function: Function, role: str) -> list[tuple[str, dict[str, Formula]]]:
    return [] if function is None else list(_conditions(_trace(system, function, role), role))


def _conditions(formula: Formula, role: str) -> Iterator[tuple[str, dict[str, Formula]]]:
    for name, position in formula.results.items():
        parts = [part.margin(role=f"the function in {role}=") for part in _split(formula.steps, position)]
        yield name or role.removesuffix("s"), {f"side {k}": part for k, part in enumerate(parts, 1)}


def _split(steps: tuple[tuple[Any, ...], ...], position: int) -> list[Formula]:
    """A condition as single inequalities, each of which is smooth."""
    operation, *operands = steps[position]
    if operation == "logical_and":
        return [part for operand in operands for part in _split(steps, operand)]
    if operation == "equal":
        return [
            Formula((*steps, ("less_equal", *pair)), {"": len(steps)}) for pair in (operands, operands[::-1])
        ]
    return [Formula(steps, {"": position})]
