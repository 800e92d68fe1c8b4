"""A model run beside a log: one step from each row, or freely from a start."""

import math
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd

from bhmopt.checks import by_name, finite_vector
from bhmopt.data.dataset import mark_time
from bhmopt.data.logs import Log
from bhmopt.dynamics.collocation import with_states
from bhmopt.dynamics.delays import interpolated, refuse_varying
from bhmopt.dynamics.logs import model_log, refuse_impossible_inputs
from bhmopt.dynamics.model import DynamicModel, column_names
from bhmopt.errors import DataError, ModelError, SolveError, listing
from bhmopt.expressions.rewriting import selected


def lagged_name(name: str, lag: int) -> str:
    return f"{name}_lag{lag}" if lag else name


def one_step_errors(
    model: DynamicModel, log: Any, chosen: list[str], time: Any, runs: Any, lags: int
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """The tables of `System.mismatch`."""
    features = [*chosen, *model.inputs, *model.logged_parameters(log)]
    needed = features + [
        name for name in _sources(model, chosen) if name in model.states and name not in chosen
    ]
    columns = _columns(model, log, needed)
    measured = [column for name, column in zip(needed, columns, strict=True) if name in model.states]
    read = model_log(model, log, columns, time=time, runs=runs, readings=measured, replicates=False)
    refuse_impossible_inputs(model, read)
    read.check_period()
    table = read.table[columns].set_axis(needed, axis=1)
    joined = read.steps()
    for name, column in zip(needed, columns, strict=True):
        if column in model.measurements:
            table[name] = _earlier(table[name], joined, -_whole_delay(model, column))
    commanded = model.values(table)
    refuse_varying(model, commanded[:, model.input_columns.stop :], "log")
    acting = table.assign(
        **{name: _earlier(table[source], joined, steps) for name, (source, steps) in model.arrivals.items()}
    )
    X = pd.DataFrame(
        {
            lagged_name(name, lag): _earlier(acting[name], joined, lag)
            for lag in range(lags + 1)
            for name in [*features, *model.paths]
        },
        index=table.index,
    )
    known = X.notna().all(axis=1).to_numpy() & acting.notna().all(axis=1).to_numpy()
    starts = np.flatnonzero(known[:-1] & joined & table[chosen].notna().all(axis=1).to_numpy()[1:])
    if not len(starts):
        missing = table.isna().sum()
        cause = f" {missing.idxmax()!r} has no value in {missing.max()} of {len(table)} rows." * bool(
            missing.any()
        )
        rows = lags + 2 + math.ceil(max(map(model.dead_time, model.delays), default=0))
        raise DataError(
            f"log has no {rows} full rows in a row from one run, so it holds no whole step.{cause}"
        )

    # A state that the log lacks cannot affect the chosen ones.
    predicted = stepped(model, commanded, starts)[:, : len(model.states)]
    errors = table[chosen].to_numpy()[starts + 1] - predicted[:, [model.names.index(s) for s in chosen]]
    if not np.isfinite(errors).all():
        row = table.index[starts[np.isfinite(errors).all(axis=1).argmin()]]
        raise DataError(f"The nominal model has no finite value at row {row} of log.")
    X = X.iloc[starts]
    # For the learners, which hold out whole stretches of time and whole runs.
    mark_time(X, None if runs is None else read.run[starts])
    return X, _as_outputs(model, pd.DataFrame(errors, index=X.index, columns=chosen))


def free_run(model: DynamicModel, initial: Mapping[str, float], log: Any, time: Any) -> pd.DataFrame:
    """The table of `System.simulate`."""
    start = finite_vector(model.initial | by_name(initial, "initial"), list(model.states), "initial")
    columns = [*model.inputs, *model.logged_parameters(log)]
    read = model_log(model, log, columns, time=time, unwanted=model.measurements, role="inputs")
    read.check_period("inputs")
    _refuse_gaps(read)
    table = read.table
    values = model.values(table).astype(float)
    size = len(start)
    refuse_varying(model, values[:, model.input_columns.stop :], "inputs")
    values[0, :size] = start
    # A reading is taken just before the row's own inputs start to act.
    sensed = _acting(model, values, np.arange(len(values)), 0.0)
    for row in range(1, len(values)):
        sensed[row] = stepped(model, values, np.array([row - 1]))[0]
        values[row, :size] = sensed[row, :size]
        if not np.isfinite(values[row]).all():
            raise SolveError(f"The model has no finite solution in the step from row {table.index[row - 1]}.")
    recorded = [model.names.index(name) for name in model.logged_parameters(log)]
    sensed[:, recorded] = values[:, recorded]

    results = dict(zip(model.states, values.T, strict=False))
    present = model.measure(sensed)[0]
    for sensor, (name, steps) in enumerate(zip(model.measurements, model.reading_delays, strict=True)):
        rows = np.arange(len(values)) - math.ceil(steps)
        readings = present[rows.clip(0), sensor]
        if steps % 1 and (begun := rows >= 0).any():
            readings[begun] = model.measure(stepped(model, values, rows[begun], -steps % 1))[0][:, sensor]
        if steps or name not in results:
            results[name] = readings
    return pd.DataFrame(results, index=table.index)


def _acting(model: DynamicModel, commanded: np.ndarray, rows: np.ndarray, phase: float) -> np.ndarray:
    """Some `rows` with the inputs that act at a `phase` of the step. A discrete step has their mean."""
    values = commanded[rows]
    for name, (source, steps) in model.arrivals.items():
        column = commanded[:, model.names.index(source)]
        values[:, model.names.index(name)] = interpolated(
            lambda back, column=column: column[(rows - back).clip(0)],  # type: ignore[misc]
            math.ceil(steps - phase) if model.continuous else steps,
        )
    return values


def stepped(model: DynamicModel, commanded: np.ndarray, rows: np.ndarray, share: float = 1.0) -> np.ndarray:
    """The values (rows, names) after a `share` of the step from some `rows`, split where an input arrives."""
    arrivals = {steps % 1 for _, steps in model.arrivals.values() if model.continuous and steps % 1 < share}
    states = commanded[rows, : len(model.states)]
    for begin, end in pairwise(sorted({0.0, share, *arrivals})):
        values = with_states(_acting(model, commanded, rows, (begin + end) / 2), states)
        states = model.integrate(values, end - begin)
    return with_states(values, states)


def _whole_delay(model: DynamicModel, sensor: str) -> int:
    if (steps := model.dead_time(sensor)) % 1:
        raise ModelError(
            f"With a dead time of {steps:g} steps, {sensor!r} is never read at the start of a step, so it "
            "has no one-step error. Use bo.identify, or round the dead time."
        )
    return int(steps)


def _refuse_gaps(read: Log) -> None:
    table = read.table
    for row in np.flatnonzero(~read.steps())[:1]:
        raise DataError(f"Row {table.index[row + 1]} of inputs is not one step after row {table.index[row]}.")
    for row, column in np.argwhere(table.isna().to_numpy())[:1]:
        raise DataError(f"Column {table.columns[column]!r} of inputs has no value in row {table.index[row]}.")


def _earlier(column: pd.Series, joined: np.ndarray, lag: float) -> np.ndarray:
    """Each row's value `lag` samples before; NaN if a gap lies between."""
    if lag % 1:
        return interpolated(lambda whole: _earlier(column, joined, whole), lag)
    stretch = pd.Series(np.append(0, np.cumsum(~joined)))
    return np.where(stretch.shift(int(lag)) == stretch, column.shift(int(lag)), np.nan)


def _columns(model: DynamicModel, log: Any, names: list[str]) -> list[str]:
    """The log's column for each name: its own, or that of the sensor that reads it."""
    present = column_names(log)
    # Of a state's sensors, the least late one comes last and counts.
    by_delay = sorted(model.measured_states, key=model.dead_time, reverse=True)
    sensors = {model.measured_states[name]: name for name in by_delay if name in present}
    columns = [name if name in present else sensors.get(name, name) for name in names]
    hidden = [n for n in columns if n not in present and n in model.states]
    if hidden := [name for name in hidden if name not in model.measured_states.values()]:
        raise DataError(
            f"log lacks the state {listing(hidden)}, and a one-step error needs every state that affects "
            "it. bo.identify learns from the measurements alone."
        )
    return columns


def _sources(model: DynamicModel, states: Sequence[str]) -> tuple[str, ...]:
    """The names on which one step of `states` depends."""
    arguments = selected(model.formula, states).arguments
    if not set(model.algebraic).isdisjoint(arguments):
        arguments += model.equations.arguments
    arguments = tuple(dict.fromkeys(arguments + model.held.arguments))
    further = [name for name in arguments if name in model.states and name not in states]
    return _sources(model, [*states, *further]) if model.continuous and further else arguments


def _as_outputs(model: DynamicModel, errors: pd.DataFrame) -> pd.DataFrame:
    if model.B_d is None:
        return errors
    matrix = model.B_d.loc[errors.columns].to_numpy()
    if np.linalg.matrix_rank(matrix) < matrix.shape[1]:
        raise ModelError(
            f"The errors of {listing(errors.columns)} do not determine the outputs "
            f"{listing(model.B_d.columns)} of B_d. Include more states, or drop a column of B_d."
        )
    return pd.DataFrame(errors.to_numpy() @ np.linalg.pinv(matrix).T, errors.index, model.B_d.columns)
