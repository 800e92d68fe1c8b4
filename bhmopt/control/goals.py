"""What the controller is asked for: costs to keep low and limits to hold."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from bhmopt.dynamics.system import Bound, System, columns_of
from bhmopt.errors import ModelError
from bhmopt.expressions import Formula
from bhmopt.expressions.derivatives import values_and_gradients

Function = Callable[..., Any] | None


@dataclass(frozen=True)
class Limit:
    """A named limit that holds at `stages` when each of its `sides` is at most zero."""

    name: str
    sides: dict[str, Formula]
    stages: range
    terminal: bool = False


@dataclass(frozen=True)
class Goals:
    names: tuple[str, ...]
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
    ) -> "Goals":
        if stage_cost is None and terminal_cost is None:
            raise ModelError("The controller needs a stage_cost, a terminal_cost or both.")
        final = (*system.states, *system.parameters)
        limits = list(_state_limits(system, range(1, horizon + 1)))
        for name, sides in _conditions(constraints, system.names, "constraints"):
            # Nothing can change the present state, and a leaf has no input.
            on_inputs = any(used in system.inputs for side in sides.values() for used in side.arguments)
            limits.append(Limit(name, sides, range(horizon) if on_inputs else range(1, horizon + 1)))
        for name, sides in _conditions(terminal_constraints, final, "terminal_constraints"):
            limits.append(Limit(name, sides, range(horizon, horizon + 1), terminal=True))
        taken = [limit.name for limit in limits]
        if twice := next((name for name in taken if taken.count(name) > 1), None):
            raise ModelError(f"Two limits are called {twice!r}. Give the constraint a name of its own.")
        costs = _cost(stage_cost, system.names, "stage_cost"), _cost(terminal_cost, final, "terminal_cost")
        return cls(system.names, *costs, tuple(limits))

    def evaluate(self, formula: Formula, values: np.ndarray) -> np.ndarray:
        """A cost or a limit's side at `values` (..., names)."""
        return formula.evaluate(columns_of(values, self.names))[""] + np.zeros(values.shape[:-1])

    def expected_cost(self, values: np.ndarray, probabilities: np.ndarray, decisions: int) -> float:
        """Over a tree whose first `decisions` nodes have inputs."""
        stages = probabilities[:decisions] @ self.evaluate(self.stage_cost, values[:decisions])
        return float(
            stages + probabilities[decisions:] @ self.evaluate(self.terminal_cost, values[decisions:])
        )

    def gradient(self, side: Formula, values: np.ndarray) -> np.ndarray:
        """The slopes (rows, names) of a limit's `side`; zero where they are not finite."""
        slopes = np.zeros(values.shape)
        for name, slope in values_and_gradients(side, columns_of(values, self.names), self.names)[""][
            1
        ].items():
            slopes[:, self.names.index(name)] = slope
        return np.nan_to_num(slopes, posinf=0, neginf=0)


def _cost(function: Function, names: tuple[str, ...], role: str) -> Formula:
    formula = Formula.trace((lambda: 0.0) if function is None else function, names, role=f"the {role}")
    if list(formula.results) != [""] or formula.is_condition():
        raise ModelError(f"The {role} must return a single number or expression.")
    return formula


def _state_limits(system: System, stages: range) -> Iterator[Limit]:
    def side(state: str, bound: Bound, sign: int) -> Formula:
        def excess(**values: Any) -> Any:
            return sign * (values[state] - (values[bound] if isinstance(bound, str) else bound))

        return Formula.trace(excess, system.names)

    for state, (lower, upper) in system.states.items():
        bounds = {"lower": (lower, -1), "upper": (upper, 1)}
        if sides := {key: side(state, *bound) for key, bound in bounds.items() if bound[0] is not None}:
            yield Limit(state, sides, stages)


def _conditions(
    function: Function, names: tuple[str, ...], role: str
) -> Iterator[tuple[str, dict[str, Formula]]]:
    if function is None:
        return
    formula = Formula.trace(function, names, role=f"the function in {role}=")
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
