"""The nominal model of a plant, with its limits, and its error on a log."""

import copy
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from bhmopt.checks import by_name, real_number, whole_number
from bhmopt.display import Report
from bhmopt.dynamics.collocation import collocate
from bhmopt.errors import DataError, ModelError
from bhmopt.expressions import Formula
from bhmopt.tables import listing, named_table, numeric_table

#: A number, the name of a parameter, or None for no limit.
Bound = float | str | None


class System(Report):
    """A nominal model x⁺ = f(x, u, p) + B_d y, where the mismatch y is what a predictor learns.

    `nominal` takes arguments named after states, inputs and parameters, and returns a dict with each state
    `dt` later. With `continuous=True` it returns each state's rate of change, and a step is `elements` Radau
    elements of `collocation_points` points.

    `states` and `inputs` map names to `(lower, upper)` or `None`. A limit is a number, `None`, or the name of
    a parameter. `parameters` gives the default values of set points, limits and measured disturbances.
    `B_d` is a table with a row a state and a column a mismatch output; without it, each output is added to
    the state of its name.
    """

    def __init__(
        self,
        nominal: Callable[..., Any],
        *,
        states: Mapping[str, tuple[Bound, Bound] | None],
        inputs: Mapping[str, tuple[Bound, Bound] | None],
        dt: float,
        parameters: Mapping[str, float] | None = None,
        B_d: Any = None,
        continuous: bool = False,
        elements: int = 1,
        collocation_points: int = 3,
    ) -> None:
        self.dt = real_number(dt, "dt", least=0)
        if self.dt == 0:
            raise ModelError("dt must be positive.")
        self.parameters = _defaults(parameters)
        self.states, self.inputs = self._limits(states, "states"), self._limits(inputs, "inputs")
        self._refuse_shared_names()
        self.continuous = continuous
        self.elements = whole_number(elements, "elements", least=1)
        self.collocation_points = whole_number(collocation_points, "collocation_points", least=1)
        self.formula = self._trace(nominal)
        self.B_d = None if B_d is None else self._mismatch_table(B_d)

    @property
    def names(self) -> tuple[str, ...]:
        """States, inputs and parameters: the columns of every array of `values`."""
        return (*self.states, *self.inputs, *self.parameters)

    @property
    def input_columns(self) -> slice:
        return slice(len(self.states), len(self.states) + len(self.inputs))

    @property
    def defaults(self) -> np.ndarray:
        return np.array(list(self.parameters.values()))

    def logged_parameters(self, log: Any) -> list[str]:
        """The parameters that `log` has a column for."""
        present = [str(label).strip() for label in getattr(log, "keys", tuple)()]
        return [name for name in self.parameters if name in present]

    def values(self, table: pd.DataFrame) -> np.ndarray:
        """A clean `table` as (rows, names). A parameter that it lacks has its default, and a state 1."""
        filler = dict.fromkeys(self.states, 1.0) | self.parameters
        absent = {name: filler[name] for name in self.names if name not in table}
        return table.assign(**absent)[list(self.names)].to_numpy()

    def with_parameters(self, parameters: Mapping[str, float] | None) -> "System":
        """A copy with more parameters, or other defaults."""
        twin = copy.copy(self)
        twin.parameters = self.parameters | _defaults(parameters)
        twin._refuse_shared_names()
        return twin

    def bounds(self, limits: Mapping[str, tuple[Bound, Bound]], parameters: np.ndarray) -> np.ndarray:
        """Lower and upper `limits` (2, names) as numbers, at one stage's `parameters`."""
        values = dict(zip(self.parameters, parameters, strict=True))
        return np.array(
            [
                [
                    values[bound] if isinstance(bound, str) else absent if bound is None else bound
                    for bound in side
                ]
                for side, absent in zip(zip(*limits.values(), strict=True), (-np.inf, np.inf), strict=True)
            ]
        )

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

    def advance(self, values: np.ndarray) -> np.ndarray:
        """The nominal next states (rows, states) from `values` (rows, names)."""
        return self.inner_states(values)[:, -1, -1] if self.continuous else self._evaluate(values)

    def jacobian(self, values: np.ndarray, steps: np.ndarray) -> np.ndarray:
        """The slopes (states, len(steps)) of `advance` along the first names, by central differences."""
        shifts = np.eye(len(steps), len(values)) * steps[:, None]
        above, below = np.split(self.advance(np.vstack([values + shifts, values - shifts])), 2)
        return np.nan_to_num((above - below).T / (2 * steps), posinf=0, neginf=0)

    def step_error(self, values: np.ndarray, scales: np.ndarray) -> float:
        """How far twice the elements would move an ODE's next state, as a share of `scales`."""
        finer = copy.copy(self)
        finer.elements *= 2
        return float(np.max(np.abs(finer.advance(values[None]) - self.advance(values[None])) / scales))

    def inner_states(self, values: np.ndarray) -> np.ndarray:
        """An ODE's states (rows, elements, points, states) during the step."""
        size = len(self.states)

        def rates(states: np.ndarray) -> np.ndarray:
            held = np.broadcast_to(values[:, None, size:], (*states.shape[:-1], values.shape[1] - size))
            return self._evaluate(np.concatenate([states, held], axis=-1))

        elements, start = [], values[:, :size]
        for _ in range(self.elements):
            elements.append(collocate(rates, start, self.dt / self.elements, self.collocation_points))
            start = elements[-1][:, -1]
        return np.stack(elements, axis=1)

    def mismatch(
        self, log: Any, *, states: Sequence[str] | None = None, run: str | None = None, lags: int = 0
    ) -> tuple[pd.DataFrame, pd.DataFrame]:
        """Training data from `log`, which has a row a sample, its inputs acting until the next row.

        Y is the one-step error B_d⁺(x⁺ − f(x, u, p)) of `states` (all by default). X holds those states, the
        inputs and the parameters that the log records, and with `lags=2` their earlier values `Ts_lag1`,
        `Ts_lag2` and so on. No step spans an empty row, or a change in the column named by `run`.
        """
        lags = whole_number(lags, "lags", least=0)
        chosen = list(self.states if states is None else [states] if isinstance(states, str) else states)
        if not chosen or len(set(chosen)) < len(chosen) or not set(chosen) <= set(self.states):
            raise ModelError(f"states must be distinct names from {listing(self.states)}, not {chosen}.")
        features = [*chosen, *self.inputs, *self.logged_parameters(log)]
        needed = [name for name in self._sources(chosen) if name in self.states and name not in chosen]
        table = numeric_table(log, "log", columns=features + needed, keep_empty_rows=True)
        starts = _step_starts(table, None if run is None else named_table(log, "log", columns=[run]), lags)

        # A state that the log lacks cannot affect the chosen ones.
        predicted = self.advance(self.values(table)[starts])
        errors = table[chosen].to_numpy()[starts + 1] - predicted[:, [self.names.index(s) for s in chosen]]
        if not np.isfinite(errors).all():
            row = table.index[starts[np.isfinite(errors).all(axis=1).argmin()]]
            advice = " For an ODE that changes fast, raise elements=." if self.continuous else ""
            raise DataError(f"The nominal model has no finite value at row {row} of log.{advice}")

        columns = {
            lagged_name(name, lag): table[name].to_numpy()[starts - lag]
            for lag in range(lags + 1)
            for name in features
        }
        X = pd.DataFrame(columns, index=table.index[starts])
        return X, self._as_outputs(pd.DataFrame(errors, index=X.index, columns=chosen))

    def _as_outputs(self, errors: pd.DataFrame) -> pd.DataFrame:
        if self.B_d is None:
            return errors
        matrix = self.B_d.loc[errors.columns].to_numpy()
        if np.linalg.matrix_rank(matrix) < matrix.shape[1]:
            raise ModelError(
                f"The errors of {listing(errors.columns)} do not determine the outputs "
                f"{listing(self.B_d.columns)} of B_d. Include more states, or drop a column of B_d."
            )
        return pd.DataFrame(errors.to_numpy() @ np.linalg.pinv(matrix).T, errors.index, self.B_d.columns)

    def _evaluate(self, values: np.ndarray) -> np.ndarray:
        results = self.formula.evaluate(columns_of(values, self.names))
        table = np.empty((*values.shape[:-1], len(self.states)))
        for position, name in enumerate(self.states):
            table[..., position] = results[name]
        return table

    def _sources(self, states: Sequence[str]) -> tuple[str, ...]:
        """The names on which one step of `states` depends."""
        found = Formula(self.formula.steps, {name: self.formula.results[name] for name in states})
        arguments = found.pruned().arguments
        further = [name for name in arguments if name in self.states and name not in states]
        return self._sources([*states, *further]) if self.continuous and further else arguments

    def _trace(self, nominal: Callable[..., Any]) -> Formula:
        formula = Formula.trace(nominal, self.names, role="the nominal model")
        if list(formula.results) == [""] and len(self.states) == 1:
            formula = Formula(formula.steps, dict.fromkeys(self.states, formula.results[""]))
        if set(formula.results) != set(self.states):
            raise ModelError(
                f"The nominal model must return a dict with the states {listing(self.states)}, "
                f"but it returns {listing(name for name in formula.results if name)}."
            )
        return formula

    def _limits(self, given: Any, role: str) -> dict[str, tuple[Bound, Bound]]:
        if not isinstance(given, Mapping) or not given:
            raise ModelError(f"{role} must map at least one name to (lower, upper) or None.")
        limits = {}
        for name, pair in by_name(given, role).items():
            pair = (None, None) if pair is None else pair
            if np.asarray(pair, dtype=object).shape != (2,):
                raise ModelError(f"The limits of {name!r} must be (lower, upper) or None, not {pair!r}.")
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

    def _refuse_shared_names(self) -> None:
        if twice := sorted({name for name in self.names if self.names.count(name) > 1}):
            raise ModelError(f"{listing(twice)} can be only one of a state, an input and a parameter.")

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
        kind = "continuous" if self.continuous else "discrete"
        extra = f", parameters {self.parameters}" if self.parameters else ""
        return [f"System: {kind}, dt = {self.dt:g}{extra}", table]


def columns_of(values: np.ndarray, names: Sequence[str]) -> dict[str, np.ndarray]:
    return {name: values[..., position] for position, name in enumerate(names)}


def lagged_name(name: str, lag: int) -> str:
    return f"{name}_lag{lag}" if lag else name


def _defaults(parameters: Mapping[str, float] | None) -> dict[str, float]:
    given = by_name({} if parameters is None else parameters, "parameters")
    return {name: real_number(value, f"The default of {name!r}") for name, value in given.items()}


def _step_starts(table: pd.DataFrame, runs: pd.DataFrame | None, lags: int) -> np.ndarray:
    """The rows that have `lags` rows before them and one after, all in one run."""
    empty = table.isna().all(axis=1).to_numpy()
    joined = ~empty[:-1] & ~empty[1:]
    if runs is not None:
        labels, _ = pd.factorize(
            runs.iloc[:, 0].map(lambda v: v.strip() or None if isinstance(v, str) else v)
        )
        if (unlabelled := (labels < 0) & ~empty).any():
            raise DataError(
                f"Column {runs.columns[0]!r} of log has no value in row {table.index[unlabelled.argmax()]}."
            )
        joined &= labels[:-1] == labels[1:]
    starts = np.flatnonzero(pd.Series(joined).rolling(lags + 1).sum() == lags + 1)
    if not len(starts):
        raise DataError(f"log has no {lags + 2} rows in a row from one run, so it holds no whole step.")
    return starts
