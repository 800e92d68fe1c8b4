"""The nominal model of a plant, as the user declares it."""

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
import pandas as pd

from bhmopt.checks import by_name, real_number, whole_number
from bhmopt.data.tables import numeric_table
from bhmopt.data.time_units import unit_symbol
from bhmopt.display import Report
from bhmopt.dynamics.dae.reader import read_pyomo
from bhmopt.dynamics.delays import read_delays
from bhmopt.dynamics.model import Bound, DynamicModel
from bhmopt.dynamics.replay import free_run, one_step_errors
from bhmopt.errors import DataError, ModelError, listing
from bhmopt.expressions import Formula
from bhmopt.expressions.algebra import is_number
from bhmopt.expressions.rewriting import NO_FORMULA, as_residuals, passed_through, selected
from bhmopt.storage import changed, stored

__all__ = ["Bound", "System"]
_MOST_LEVELS = 10_000


@stored(
    "System",
    "dt states inputs parameters formula measurement_formula algebraic_values equations constraints held "
    "initial rate_limits delays B_d continuous elements collocation_points adaptive known_starts time_unit "
    "paths knots left_out levels",
)
@dataclass(frozen=True, init=False, repr=False, eq=False)
class System(DynamicModel, Report):
    """A nominal model x⁺ = f(x, u, p) + B_d y, where the mismatch y is what a predictor learns.

    Args:
        nominal: Takes arguments named after states, inputs, parameters and algebraic variables, and returns a
            dict with each state `dt` later or, with `continuous=True`, each state's rate of change.
        states, inputs: Map names to `(lower, upper)` or `None`. A limit is a number, `None`, or the name of
            a parameter. An input that is on or off, or stepped, has a set or a range of levels instead, such
            as `{0, 1}`. A closed plant, such as a batch, has no inputs.
        time_unit: The unit of `dt`: "ms", "s", "min", "h", "d" or "week", or that word in full. Only logs
            that are stamped with dates or durations need it.
        parameters: The default values of constants, set points, limits and measured disturbances.
        measurements: A function like `nominal` that returns a dict of what the sensors read, or a list of
            the states that they read. By default, every state.
        algebraic: Maps each variable that an equation determines to a guess, or to `(lower, upper)`.
            `nominal` returns that equation, as `left == right`, under the variable's name.
        rate_limits: The largest move of an input in one step.
        delays: The dead time of an input, of a measurement, or of the path `(input, state)`. It is a number
            of steps, which may be fractional, or the name of a parameter, which `bo.identify` can learn.
        B_d: A table with a row a state and a column a mismatch output. Without it, each output is added to
            the state of its name.
        elements, collocation_points: An ODE's step is this many Radau elements of this many points (1
            and 3). If you give neither, there are as many elements as accuracy needs.
    """

    #: The only values, in rising order, of each stepped input. Its limits are the first and the last.
    levels: dict[str, tuple[float, ...]] = field(default_factory=dict)

    def __init__(
        self,
        nominal: Callable[..., Any],
        *,
        states: Mapping[str, tuple[Bound, Bound] | None],
        inputs: Mapping[str, tuple[Bound, Bound] | Set[float] | range | None] | None = None,
        dt: float,
        time_unit: str | None = None,
        parameters: Mapping[str, float] | None = None,
        measurements: Callable[..., Any] | Sequence[str] | None = None,
        algebraic: Mapping[str, float | tuple[float | None, float | None]] | None = None,
        rate_limits: Mapping[str, float] | None = None,
        delays: Mapping[Any, float | str] | None = None,
        B_d: Any = None,
        continuous: bool = False,
        elements: int | None = None,
        collocation_points: int | None = None,
    ) -> None:
        own, points = vars(self), 3 if collocation_points is None else collocation_points
        own.update(dt=real_number(dt, "dt", least=0), parameters=_defaults(parameters))
        if self.dt == 0:
            raise ModelError("dt must be positive.")
        if not isinstance(states, Mapping) or not states:
            raise ModelError("states must map at least one name to (lower, upper) or None.")
        inputs = {} if inputs is None else inputs
        own.update(levels=_levels(inputs))
        own.update(
            time_unit=None if time_unit is None else unit_symbol(time_unit),
            states=self._limits(states, "states"),
            inputs=self._limits(inputs, "inputs"),
            algebraic_values={n: _guess(n, v) for n, v in by_name(algebraic or {}, "algebraic").items()},
            continuous=bool(continuous),
            adaptive=elements is None and collocation_points is None,
            elements=1 if elements is None else whole_number(elements, "elements", least=1),
            collocation_points=whole_number(points, "collocation_points", least=1),
            constraints=NO_FORMULA,
            held=NO_FORMULA,
            initial={},
            knots={},
            left_out={},
        )
        _refuse_repeats([*self.names, *self.algebraic])
        own.update(rate_limits=self._rate_limits(rate_limits))
        own.update(self._trace(nominal), measurement_formula=self._trace_measurements(measurements))
        own.update(read_delays(self, {} if delays is None else delays))
        del own["names"]  # cached before the paths had their parameters
        _refuse_repeats([*self.names, *self.algebraic])
        own.update(B_d=None if B_d is None else self._mismatch_table(B_d))

    @classmethod
    def from_pyomo(
        cls,
        build: Callable[[], Any],
        *,
        states: Mapping[str, str],
        inputs: Mapping[str, str] | None = None,
        dt: float,
        parameters: Mapping[str, str | float] | None = None,
        measurements: Mapping[str, str] | None = None,
        **options: Any,
    ) -> Self:
        """Read the Pyomo.DAE model or dynamic IDAES flowsheet that `build` returns, its time undiscretised.

        Each dict maps a name to a path in the model, such as `"h"`, `"c[*,A]"` or `"fs.tank.heat_duty[0]"`.
        A measurement may be an Expression, and a parameter that the model lacks may be a number. The states
        may be any variables that determine the differentiated ones, such as a temperature for an energy
        holdup. Other variables that are indexed by time are algebraic. Limits come from the variables' bounds
        and the model's inequalities. A binary or bounded integer input is stepped. `options` are
        `rate_limits`, `delays` and the others of `System`.
        """
        given = {
            "state": states,
            "input": {} if inputs is None else inputs,
            "parameter": parameters or {},
            "measurement": measurements or {},
        }
        for kind, paths in given.items():
            if not isinstance(paths, Mapping) or (not paths and kind == "state"):
                raise ModelError(f"{kind}s must be a dict from each {kind}'s name to its path in the model.")
        named = {kind: by_name(paths, f"{kind}s") for kind, paths in given.items()}
        _refuse_repeats([*named["state"], *named["input"], *named["parameter"]])
        numbers = {name: value for name, value in named["parameter"].items() if is_number(value)}
        named["parameter"] = {name: path for name, path in named["parameter"].items() if name not in numbers}
        read = read_pyomo(build, named)
        system = cls(
            read.formula,  # type: ignore[arg-type]
            states={name: read.limits[name] for name in named["state"]},
            inputs={name: read.limits[name] for name in named["input"]},
            dt=dt,
            parameters={name: read.values.get(name, math.nan) for name in named["parameter"]} | numbers,
            algebraic=dict.fromkeys(read.algebraic, 0.0),
            measurements=read.measurements if measurements else None,  # type: ignore[arg-type]
            continuous=True,
            **options,
        )
        initial = {name: value for name, value in read.values.items() if name not in system.parameters}
        return changed(
            system,
            algebraic_values=read.algebraic,
            constraints=read.constraints,
            initial=initial,
            known_starts=read.known_starts,
            left_out=read.left_out,
        )

    def with_parameters(self, parameters: Mapping[str, float] | None) -> Self:
        """A copy with more parameters, or other defaults."""
        twin = self._with_defaults(parameters)
        for name in twin.lags:
            real_number(twin.parameters[name], f"The dead time {name!r}, in steps,", least=0)
        return twin

    def _with_defaults(self, parameters: Mapping[str, float] | None) -> Self:
        if not (given := _defaults(parameters)):
            return self
        twin = changed(self, parameters=self.parameters | given)
        _refuse_repeats([*twin.names, *twin.algebraic])
        return twin

    def with_knots(self, knots: Mapping[str, Sequence[int]]) -> Self:
        """A copy in which a filter can vary some dead times, between the `knots` of each one's parameter."""
        by_column = {
            name: tuple(knots[lag]) if name in self.arrivals else ()
            for name, lag in self.delays.items()
            if isinstance(lag, str) and lag in knots
        }
        parameters = {name: value for name, value in self.parameters.items() if name not in self.taps}
        twin = changed(self, knots=by_column)
        return changed(twin, parameters=parameters | dict.fromkeys(twin.taps, 0.0))

    def with_formula(
        self, formula: Formula, parameters: Mapping[str, float] | None = None, held: Formula = NO_FORMULA
    ) -> Self:
        """A copy with other rates, which may use more `parameters`, some of them `held` over each step."""
        return changed(self._with_defaults(parameters), formula=selected(formula, [*self.states]), held=held)

    def mismatch(
        self,
        log: Any,
        *,
        states: Sequence[str] | None = None,
        time: Any = None,
        runs: Any = None,
        run: str | None = None,
        lags: int = 0,
    ) -> tuple[pd.DataFrame, pd.DataFrame]:
        """Training data from `log`, which has a row a sample, its inputs acting until the next row.

        Y is the one-step error B_d⁺(x⁺ − f(x, u, p)) of `states` (all by default). X holds those states, the
        inputs as they act after any delay, and the parameters that the log records; and with `lags=2` their
        earlier values `Ts_lag1`, `Ts_lag2` and so on.

        `time` names the column of time stamps, by default one of dates or one called time. Rows are sorted
        by them, and their period must be `dt`. `runs` (or `run`) names the column that tells runs apart.
        No step spans a gap in time, a missing value, an empty row or two runs.
        """
        chosen = list(self.states if states is None else [states] if isinstance(states, str) else states)
        if not chosen or len(set(chosen)) < len(chosen) or not set(chosen) <= set(self.states):
            raise ModelError(f"states must be distinct names from {listing(self.states)}, not {chosen}.")
        if run is not None and runs is not None:
            raise ModelError("run and runs mean the same. Give one of them.")
        lags = whole_number(lags, "lags", least=0)
        return one_step_errors(self, log, chosen, time, run if runs is None else runs, lags)

    def simulate(self, initial: Mapping[str, float], inputs: Any, *, time: Any = None) -> pd.DataFrame:
        """The states and measurements at each row of `inputs`, from the `initial` states at the first.

        `inputs` has a row a step, and may have columns for parameters too. For a system with no input,
        a table with only the times, or with no column, says how many steps there are.
        """
        return free_run(self, initial, inputs, time)

    def _formula(self, function: Any, role: str) -> Formula:
        if isinstance(function, Formula):
            return function
        return Formula.trace(function, [*self.names, *self.algebraic], role=role)

    def _trace(self, nominal: Callable[..., Any]) -> dict[str, Formula]:
        formula = self._formula(nominal, "the nominal model")
        if list(formula.results) == [""] and len(self.states) == 1:
            formula = selected(formula, dict.fromkeys(self.states, ""))
        if set(formula.results) != {*self.states, *self.algebraic}:
            equations = f" and an equation for {listing(self.algebraic)}" * bool(self.algebraic)
            raise ModelError(
                f"The nominal model must return a dict with the states {listing(self.states)}{equations}, "
                f"but it returns {listing(name for name in formula.results if name)}."
            )
        equations_formula = as_residuals(selected(formula, self.algebraic))
        if absent := [name for name in self.algebraic if name not in equations_formula.arguments]:
            raise ModelError(
                f"No algebraic equation holds {listing(absent)}, so the model has an index above 1. "
                "Differentiate the equation that ties the states, or make one of those states algebraic."
            )
        return {"formula": selected(formula, [*self.states]), "equations": equations_formula}

    def _trace_measurements(self, measurements: Any) -> Formula:
        if not callable(measurements) and not isinstance(measurements, Formula):
            names = [measurements] if isinstance(measurements, str) else measurements
            names = list(self.states) if names is None else names
            if not isinstance(names, list | tuple) or not names or any(n not in self.names for n in names):
                raise ModelError(
                    "measurements must be a function, such as lambda TS: {'T1': TS}, or a list of states "
                    f"from {listing(self.states)}, not {measurements!r}."
                )
            formula = passed_through(list(dict.fromkeys(names)))
        else:
            formula = self._formula(measurements, "measurements")
        if "" in formula.results or not formula.results:
            raise ModelError("measurements must return a dict by sensor, such as {'T1': TS}.")
        if taken := [name for name in formula.results if name in self.inputs or name in self.parameters]:
            raise ModelError(f"{listing(taken)} cannot be a measurement as well as an input or a parameter.")
        return formula

    def _rate_limits(self, given: Any) -> dict[str, float]:
        moves = by_name({} if given is None else given, "rate_limits", self.inputs)
        moves = {
            name: real_number(move, f"rate_limits[{name!r}]", least=0)
            for name, move in moves.items()
            if move is not None and move != math.inf
        }
        if stuck := [name for name, move in moves.items() if move == 0]:
            raise ModelError(f"The rate limit of {listing(stuck)} is 0. Make a fixed input a parameter.")
        for name, move in moves.items():
            if name in self.levels and (gap := np.diff(self.levels[name]).max()) > move * (1 + 1e-9):
                raise ModelError(f"The rate limit of {name!r}, {move:g}, is less than its step of {gap:g}.")
        return moves

    def _limits(self, given: Any, role: str) -> dict[str, tuple[Bound, Bound]]:
        if not isinstance(given, Mapping):
            raise ModelError(f"{role} must map each name to (lower, upper) or None.")
        limits = {}
        for name, pair in by_name(given, role).items():
            pair = (None, None) if pair is None else pair
            if role == "inputs" and name in self.levels:
                pair = self.levels[name][0], self.levels[name][-1]
            if not isinstance(pair, tuple | list | np.ndarray | pd.Series) or len(pair) != 2:
                stepped = " A stepped input takes a set or a range, such as {0, 1}." * (role == "inputs")
                raise ModelError(
                    f"The limits of {name!r} must be (lower, upper) or None, not {pair!s}.{stepped}"
                )
            limits[name] = (self._bound(pair[0], name, -math.inf), self._bound(pair[1], name, math.inf))
        lower, upper = self.bounds(limits, self.defaults)
        for name, low, high in zip(limits, lower, upper, strict=True):
            if low >= high:
                raise ModelError(f"The lower limit of {name!r}, {low:g}, is not below its upper, {high:g}.")
        return limits

    def _bound(self, bound: Any, name: str, absent: float) -> Bound:
        if isinstance(bound, str):
            if bound not in self.parameters:
                raise ModelError(f"{name!r} has the limit {bound!r}, which is not in parameters=.")
            return bound
        return None if bound is None or bound == absent else real_number(bound, f"A limit of {name!r}")

    def _mismatch_table(self, B_d: Any) -> pd.DataFrame:
        table = numeric_table(B_d, "B_d").rename(index=lambda label: str(label).strip())
        if not table.index.is_unique or not set(table.index) <= set(self.states):
            raise DataError(
                f"The rows of B_d must be distinct, from {listing(self.states)}, not {listing(table.index)}."
            )
        return table.reindex(list(self.states), fill_value=0.0)

    def _report(self) -> list[str | pd.DataFrame]:
        rows = {name: ("state", *pair) for name, pair in self.states.items()}
        rows |= {name: ("input", *pair) for name, pair in self.inputs.items()}
        table = pd.DataFrame.from_dict(rows, orient="index", columns=["role", "lower", "upper"], dtype=object)
        facts = {
            "parameters": {n: v for n, v in self.parameters.items() if n not in self.paths | self.taps},
            "measurements": list(self.measurements) if self.measurements != tuple(self.states) else [],
            "algebraic variables": len(self.algebraic),
            "levels": {name: len(values) for name, values in self.levels.items()},
            "rate limits": self.rate_limits,
            "delays": self.delays,
        }
        extra = "".join(f", {name} {fact}" for name, fact in facts.items() if fact)
        step = f"{self.dt:g} {self.time_unit or ''}".strip()
        notes = [f"Left out, as a condition on the {about}: {name}" for name, about in self.left_out.items()]
        kind = "continuous" if self.continuous else "discrete"
        return [f"System: {kind}, dt = {step}{extra}", table, *notes]


def _refuse_repeats(names: list[str]) -> None:
    if twice := sorted(name for name, count in Counter(names).items() if count > 1):
        raise ModelError(
            f"{listing(twice)} can be only one of a state, an input, a parameter and an algebraic variable."
        )


def _levels(inputs: Any) -> dict[str, tuple[float, ...]]:
    levels = {}
    for name, given in by_name(inputs, "inputs").items() if isinstance(inputs, Mapping) else ():
        if isinstance(given, Set | range):
            if not 2 <= len(given) <= _MOST_LEVELS:
                raise ModelError(
                    f"{name!r} needs from 2 to {_MOST_LEVELS:,} levels, not {len(given):,}. Make a fixed "
                    "input a parameter, and give one with finer steps the limits (lower, upper)."
                )
            levels[name] = tuple(sorted(real_number(level, f"Each level of {name!r}") for level in given))
    return levels


def _defaults(parameters: Mapping[str, float] | None) -> dict[str, float]:
    given = by_name({} if parameters is None else parameters, "parameters")
    return {name: real_number(value, f"The default of {name!r}") for name, value in given.items()}


def _guess(name: str, given: Any) -> tuple[float, float, float]:
    """An algebraic variable's guess and bounds, from one or the other."""
    role = f"algebraic[{name!r}]"
    if given is not None and np.shape(given) != (2,):
        return real_number(given, role), -math.inf, math.inf
    lower, upper = (
        absent if bound is None or bound == absent else real_number(bound, role)
        for bound, absent in zip((None, None) if given is None else given, (-math.inf, math.inf), strict=True)
    )
    if lower >= upper:
        raise ModelError(f"The lower bound of {name!r}, {lower:g}, is not below its upper, {upper:g}.")
    return (lower + upper) / 2 if math.isfinite(upper - lower) else min(max(1.0, lower), upper), lower, upper
