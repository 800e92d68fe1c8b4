"""A plant's equations and limits as plain data, and what can be computed from them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Self

import numpy as np
import pandas as pd

from bhmopt.checks import by_name
from bhmopt.data.time_units import SECONDS
from bhmopt.dynamics.algebraic import declare_algebraic
from bhmopt.dynamics.collocation import adaptive_steps, fixed_steps
from bhmopt.dynamics.compiled import AlgebraicVariables, CompiledDynamics
from bhmopt.errors import ModelError, listing
from bhmopt.expressions import NUMBERS, Algebra, Formula
from bhmopt.expressions.rewriting import guarded, passed_through, positional, selected, substituted
from bhmopt.storage import Caching, changed

#: A number, the name of a parameter, or None for no limit.
Bound = float | str | None
# The tolerance, the most attempts, and the shortest element as a share of the step. The halved element that
# is kept errs by a thirtieth of the tolerance, far below any sensor's noise.
_ACCURATE = 1e-6, 500, 1e-12
# For a planner's trial runs, where many blow up: the same, so as to give up quickly.
_ROUGH = 1e-2, 16, 3e-3
# A plan's first step may err by this share of what the inputs can do; more elements only slow the solver.
_PLAN_TOLERANCE, _MOST_ELEMENTS = 1e-3, 16


@dataclass(frozen=True, init=False, repr=False, eq=False)
class DynamicModel(Caching):
    """Arrays of `values` have a column for each of `names`, with the inputs that act on the plant."""

    dt: float
    states: dict[str, tuple[Bound, Bound]]
    inputs: dict[str, tuple[Bound, Bound]]
    parameters: dict[str, float]
    #: The rates or the next states, and the measurements, of `names` and the algebraic variables.
    formula: Formula
    measurement_formula: Formula
    #: Each algebraic variable's guess and bounds, and the residuals that determine them.
    algebraic_values: dict[str, tuple[float, float, float]]
    equations: Formula
    #: Conditions that must hold at every sample, beside the limits.
    constraints: Formula
    #: Parameters that are computed at the start of each step, and held over it.
    held: Formula
    #: Values that the model gives its states and inputs, as a Pyomo model does.
    initial: dict[str, float]
    rate_limits: dict[str, float]
    #: In steps or as a parameter's name, for an input, a measurement or one of `paths`.
    delays: dict[str, float | str]
    B_d: pd.DataFrame | None
    continuous: bool
    elements: int
    collocation_points: int
    #: Whether the elements are bhmopt's to choose.
    adaptive: bool
    #: The states whose `initial` value is an initial condition, and not just a guess.
    known_starts: tuple[str, ...] = ()
    #: The conditions of a Pyomo model that are on its "start", its "end" or its "parameters" alone.
    left_out: dict[str, str] = field(default_factory=dict)
    #: The symbol of the unit of `dt`, if the user gave one.
    time_unit: str | None = None
    #: The parameters that hold an input on its way to one state, and that input.
    paths: dict[str, str] = field(default_factory=dict)
    #: While its dead time is learned, an input or a path is also kept at these others, as `taps`.
    #: A measurement needs none.
    knots: dict[str, tuple[int, ...]] = field(default_factory=dict)

    @cached_property
    def names(self) -> tuple[str, ...]:
        """States, inputs and parameters: the columns of every array of `values`."""
        return (*self.states, *self.inputs, *self.parameters)

    @property
    def unit_seconds(self) -> float | None:
        """The seconds in one `time_unit`."""
        return None if self.time_unit is None else SECONDS[self.time_unit]

    @property
    def measurements(self) -> tuple[str, ...]:
        return tuple(self.measurement_formula.results)

    @property
    def algebraic(self) -> tuple[str, ...]:
        return tuple(self.algebraic_values)

    @cached_property
    def measured_states(self) -> dict[str, str]:
        """The state of each measurement that is just a state."""
        formula = self.measurement_formula
        steps = {name: formula.steps[position] for name, position in formula.results.items()}
        return {
            name: step[1] for name, step in steps.items() if step[0] == "argument" and step[1] in self.states
        }

    def by_sensor(self, given: Any, role: str) -> dict[str, Any]:
        """`given`, in which a state's name stands for each of its sensors that has no entry of its own."""
        named = by_name(given, role)
        stood_for = {sensor: state for sensor, state in self.measured_states.items() if state in named}
        others = {
            n: value for n, value in named.items() if n in self.measurements or n not in stood_for.values()
        }
        return {sensor: named[state] for sensor, state in stood_for.items()} | others

    @cached_property
    def prompt_states(self) -> dict[str, str]:
        """Those of `measured_states` that have no dead time, so that the state's value is the reading."""
        return {sensor: state for sensor, state in self.measured_states.items() if not self.dead_time(sensor)}

    @property
    def input_columns(self) -> slice:
        return slice(len(self.states), len(self.states) + len(self.inputs))

    @property
    def defaults(self) -> np.ndarray:
        return np.array(list(self.parameters.values()))

    @property
    def typical(self) -> np.ndarray:
        """Values (names,) at which the model should make sense: its own, or else within its limits."""
        lower, upper = self.bounds(self.states | self.inputs, self.defaults)
        with np.errstate(invalid="ignore"):
            inside = np.where(np.isfinite(upper - lower), (lower + upper) / 2, np.clip(1.0, lower, upper))
        given = [self.initial.get(name, value) for name, value in zip(self.names, inside, strict=False)]
        return np.append(given, self.defaults)

    @cached_property
    def compiled(self) -> CompiledDynamics:
        *functions, equations = (
            positional(guarded(formula), self.algebraic, self.names)
            for formula in (self.formula, self.measurement_formula, self.held, self.equations)
        )
        algebraic = None
        if self.algebraic:
            guesses = np.array(list(self.algebraic_values.values())).T
            algebraic = AlgebraicVariables(equations, guesses[0], guesses[1:], self.typical)
        return CompiledDynamics(functions, len(self.names), algebraic)

    @property
    def lags(self) -> tuple[str, ...]:
        """The parameters that are dead times."""
        return tuple(dict.fromkeys(steps for steps in self.delays.values() if isinstance(steps, str)))

    def dead_time(self, name: str) -> float:
        """In steps, for an input, a path or a measurement. One that is learned may fall just below 0."""
        steps = self.delays.get(name, 0.0)
        return max(self.parameters[steps], 0.0) if isinstance(steps, str) else steps

    @cached_property
    def arrivals(self) -> dict[str, tuple[str, float]]:
        """For each input and path, the input that it holds, and from how many steps earlier."""
        return {
            name: (self.paths.get(name, name), self.dead_time(name)) for name in (*self.inputs, *self.paths)
        }

    @cached_property
    def taps(self) -> dict[str, tuple[str, float]]:
        """The same for the parameters that hold the `knots`, which only a filter reads."""
        return {
            f"{name}@{steps}": (self.arrivals[name][0], steps)
            for name, knots in self.knots.items()
            for steps in knots
        }

    @cached_property
    def reading_delays(self) -> np.ndarray:
        """The dead time of each measurement, in steps."""
        return np.array([self.dead_time(name) for name in self.measurements], dtype=float)

    @property
    def reading_anchors(self) -> np.ndarray:
        """How many steps early a filter places each reading. A discrete model has nothing between steps."""
        return self.reading_delays if self.continuous else np.ceil(self.reading_delays)

    @cached_property
    def undelayed(self) -> Self:
        """The model whose paths read the inputs themselves, as they do at rest."""
        if not self.paths:
            return self
        inputs = selected(passed_through(list(self.inputs)), self.paths)
        return changed(
            self, formula=substituted(self.formula, inputs), held=substituted(self.held, inputs), knots={}
        )

    def logged_parameters(self, log: Any) -> list[str]:
        """The parameters that `log` has a column for."""
        return [name for name in self.parameters if name in column_names(log)]

    def values(self, table: pd.DataFrame) -> np.ndarray:
        """A clean `table` as (rows, names). A parameter that it lacks has its default, and a state 1."""
        filler = dict.fromkeys(self.states, 1.0) | self.initial | self.parameters
        return np.column_stack(
            [table[n] if n in table else np.full(len(table), filler[n]) for n in self.names]
        )

    def bounds(self, limits: Mapping[str, tuple[Bound, Bound]], parameters: np.ndarray) -> np.ndarray:
        """Lower and upper `limits` (2, names) as numbers, at one stage's `parameters`."""
        values = dict(zip(self.parameters, parameters, strict=True))
        bounds = np.tile([[-np.inf], [np.inf]], len(limits))
        for column, pair in enumerate(limits.values()):
            for side, bound in enumerate(pair):
                if bound is not None:
                    bounds[side, column] = values[bound] if isinstance(bound, str) else bound
        return bounds

    def mismatch_matrix(self, outputs: Sequence[str]) -> np.ndarray:
        """B_d (states, outputs)."""
        known = self.states if self.B_d is None else self.B_d.columns
        if unknown := [name for name in outputs if name not in known]:
            raise ModelError(
                f"The mismatch has the output {listing(unknown)}, which is none of {listing(known)}. "
                "Name outputs after states, or after the columns of the system's B_d table."
            )
        if self.B_d is not None:
            return self.B_d[list(outputs)].to_numpy()
        return np.array([[float(state == name) for name in outputs] for state in self.states])

    def trace(self, function: Callable[..., Any], *, role: str) -> Formula:
        """A function of `names`, algebraic variables and measurements, for `evaluate`."""
        own = [*self.names, *self.algebraic]
        derived = [name for name in self.measurements if name not in own]
        formula = Formula.trace(function, own + derived, role=role)
        return substituted(formula, selected(self.measurement_formula, derived)) if derived else formula

    def evaluate(self, formula: Formula, values: np.ndarray, xp: Algebra = NUMBERS) -> dict[str, np.ndarray]:
        """The results at `values` (..., names). A block gets Vars for the algebraic variables, if needed."""
        arguments = columns_of(values, self.names)
        if self.algebraic and not set(self.algebraic).isdisjoint(formula.arguments):
            rows, solve = values.reshape(-1, values.shape[-1]), self.compiled.algebraic
            z = declare_algebraic(self, rows, xp) if xp.symbolic or solve is None else solve(rows)
            arguments |= columns_of(z.reshape(*values.shape[:-1], len(self.algebraic)), self.algebraic)
        results = formula.evaluate(arguments, xp)
        return {name: _broadcast(result, values.shape[:-1]) for name, result in results.items()}

    def stacked(self, formula: Formula, values: np.ndarray, xp: Algebra = NUMBERS) -> np.ndarray:
        """The same as (..., results)."""
        return np.stack(list(self.evaluate(formula, values, xp).values()), axis=-1)

    def hold(self, values: np.ndarray, xp: Algebra = NUMBERS) -> np.ndarray:
        """`values` with the `held` parameters that they imply."""
        if not self.held.results:
            return values
        held = values.astype(object if xp.symbolic else float)
        if xp.symbolic:
            held[..., self._held_columns] = xp.named(
                "held", self.stacked(self.held, values, xp).astype(object)
            )
        else:
            results = self.compiled.held(held.reshape(-1, values.shape[-1]))
            held[..., self._held_columns] = results.reshape(*values.shape[:-1], -1)
        return held

    def advance(self, values: np.ndarray) -> np.ndarray:
        """The next states (rows, states) from `values` (rows, names), as a controller's block has them."""
        held = self.hold(np.asarray(values, dtype=float))
        return self._step(held)[0] if self.continuous else self.compiled.rates(held)

    def integrate(self, values: np.ndarray, share: float = 1.0) -> np.ndarray:
        """The same with the error under control, unless the user chose the elements. NaN where that fails.

        It covers only a `share` of the step.
        """
        if not self.continuous:
            return self.advance(values) * share + values[:, : len(self.states)] * (1 - share)
        held = self.hold(np.asarray(values, dtype=float))
        if not self.adaptive:
            return changed(self, dt=share * self.dt, compiled=self.compiled)._step(held)[0]
        return adaptive_steps(self.compiled.rates, held, share * self.dt, *_ACCURATE)[0]

    def linearize(self, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """`advance`, and its exact Jacobian (rows, states, names)."""
        return self._through_held(self._step if self.continuous else self.compiled.rates.linearize, values)

    def rates(self, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The rates or next states (rows, states) with any learned errors, and their exact Jacobian."""
        return self._through_held(self.compiled.rates.linearize, values)

    def measure(self, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The measurements (rows, measurements), and their exact Jacobian."""
        if self.held.results.keys().isdisjoint(self.measurement_formula.arguments) and not self.algebraic:
            return self.compiled.measurements.linearize(np.asarray(values, dtype=float))
        return self._through_held(self.compiled.measurements.linearize, values)

    def inner_states(self, values: np.ndarray) -> np.ndarray:
        """An ODE's states (rows, elements, points, states) during the step; NaN where there are none."""
        return self._collocate(self.hold(np.asarray(values, dtype=float)))[0]

    def step_error(self, values: np.ndarray, scales: np.ndarray) -> float:
        """The largest error of the elements in a step from `values`, as a share of the states' `scales`."""
        if not self.continuous:
            return 0.0
        rows = self.hold(np.atleast_2d(values).astype(float))
        exact = adaptive_steps(self.compiled.rates, rows, self.dt, *_ACCURATE)[0]
        errors = np.abs(self._collocate(rows)[0][:, -1, -1] - exact) / scales
        return float(np.nan_to_num(errors, nan=np.inf).max(initial=0.0, where=np.isfinite(exact)))

    def refined(self, values: np.ndarray, scales: np.ndarray) -> Self:
        """This model or, if the elements are bhmopt's to choose and too few at `values`, a copy with more."""
        model = self
        while self.adaptive and model.elements < _MOST_ELEMENTS:
            if model.step_error(values, scales) <= _PLAN_TOLERANCE:
                break
            model = changed(model, elements=2 * model.elements, compiled=self.compiled)
        return model

    @cached_property
    def _held_columns(self) -> list[int]:
        return [self.names.index(name) for name in self.held.results]

    def _collocate(self, held: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return fixed_steps(self.compiled.rates, held, self.dt, self.elements, self.collocation_points)

    def _step(self, held: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        inner, jacobian = self._collocate(held)
        states = inner[:, -1, -1]
        if (failed := np.isnan(states).any(axis=1) & np.isfinite(held).all(axis=1)).any():
            rough = adaptive_steps(self.compiled.rates, held[failed], self.dt, *_ROUGH)
            states[failed], jacobian[failed] = rough
        return states, jacobian

    def _through_held(
        self, function: Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]], values: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        values = np.array(values, dtype=float)
        if not self.held.results:
            return function(values)
        values[:, self._held_columns], slopes = self.compiled.held.linearize(values)
        results, jacobian = function(values)
        by_held = jacobian[..., self._held_columns]
        jacobian[..., self._held_columns] = 0
        return results, jacobian + by_held @ slopes


def _broadcast(result: Any, shape: tuple[int, ...]) -> np.ndarray:
    return result if isinstance(result, np.ndarray) and result.shape == shape else np.full(shape, result)


def columns_of(values: np.ndarray, names: Sequence[str]) -> dict[str, np.ndarray]:
    return {name: values[..., position] for position, name in enumerate(names)}


def column_names(log: Any) -> list[str]:
    return [str(label).strip() for label in getattr(log, "keys", tuple)()]
