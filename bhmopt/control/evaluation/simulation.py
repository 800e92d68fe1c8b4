"""Run a controller against a plant."""

import inspect
import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import pandas as pd
from tqdm.auto import tqdm

from bhmopt.checks import by_name, deviations, finite_vector, vector, whole_number
from bhmopt.control.mpc import ScenarioTreeMPC
from bhmopt.dynamics.delays import interpolated
from bhmopt.dynamics.system import System
from bhmopt.errors import ModelError, listing
from bhmopt.expressions.formula import call_by_name

Plant = Callable[..., Mapping[str, Any]]
Schedule = Mapping[str, Any] | Callable[[int], Mapping[str, Any]] | None
#: A run's columns that come from each `Step`.
_FLAGS = {
    "ok": "ok",
    "status": "status",
    "tree_coverage": "coverage",
    "tree_widening": "widening",
    "data_distance": "distance",
}


def simulate(
    mpc: ScenarioTreeMPC,
    plant: Plant,
    start: Mapping[str, Any],
    *,
    steps: int,
    noise: Mapping[str, float] | None = None,
    until: Callable[..., bool] | None = None,
    parameters: Schedule = None,
    seed: int | np.random.SeedSequence = 0,
) -> pd.DataFrame:
    """Reset `mpc`, and run it against `plant` from the true state `start`.

    `plant(state, inputs)` returns the next true state; keys that the system lacks are its hidden states. It
    gets the inputs as they are sent, so any dead time is its own to model. If it has an argument `rng`, it
    gets a seeded generator. A key named after a measurement is that sensor's reading, NaN if it was not
    sampled. `noise` gives the sensors' standard deviations. Any other reading is made from the true state,
    as it was the measurement's dead time earlier.
    `until`, a function of the true state (of its entries by name, or of the whole dict), stops the run early.
    `parameters` is what `mpc.step` takes, or a function that gives that for each step's number.

    The result has a row for the start and one after each step: `time`, the true state, each noisy or derived
    measurement as `<name>_measured`, each unmeasured state's `<name>_estimate`,
    the inputs chosen there, `ok`, `status`, `tree_coverage`, `tree_widening`,
    `data_distance`, and whether the true state `violated` a limit. The last row's inputs were not applied.
    Its `attrs` hold the `limits`, whether the run was `recursively_feasible` (every step was ok) and
    `finished` (it met `until`), and the `median_step` and `slowest_step` in seconds.
    """
    with tqdm(total=steps, desc="Simulating", disable=None, leave=False, delay=1) as progress:
        return closed_loop(mpc, plant, start, steps, noise, until, parameters, seed, progress.update)


def closed_loop(
    mpc: ScenarioTreeMPC,
    plant: Plant,
    start: Mapping[str, Any],
    steps: int,
    noise: Mapping[str, float] | None,
    until: Callable[..., bool] | None,
    parameters: Schedule,
    seed: int | np.random.SeedSequence,
    advance: Callable[[], Any] = lambda: None,
) -> pd.DataFrame:
    system, names = mpc.system, list(mpc.system.states)
    whole_number(steps, "steps", least=1)
    sensors = system.measurements
    std = deviations(system.by_sensor(noise or {}, "noise"), sensors, "noise")
    finite_vector(start, names, "start")
    if not callable(plant):
        raise ModelError(f"plant must be a function of (state, inputs), not {type(plant).__name__}.")
    if taken := [name for name in system.names if name in (*_FLAGS, "violated")]:
        raise ModelError(f"A run has its own column {listing(taken)}. Give the system another name for it.")
    # The sensors and the plant draw from separate streams, so that controllers meet the same noise.
    sensor_rng, plant_rng = np.random.default_rng(seed).spawn(2)
    extra = {"rng": plant_rng} if "rng" in inspect.signature(plant).parameters else {}
    state, rows, seconds = by_name(start, "start"), [], []
    hidden = [name for name in names if name not in system.measured_states.values()]
    commands: list[np.ndarray] = []
    true: list[np.ndarray] = []
    # The inputs and parameters that a sensor may feel.
    acting: dict[str, float] = {}
    mpc.reset()
    for number in range(steps + 1):
        changes = parameters(number) if callable(parameters) else parameters if number == 0 else None
        true.append(_readings(system, state, acting))
        reading = true[-1].copy()
        for k, name in enumerate(sensors):
            if name in names or name not in state:
                reading[k] = interpolated(true.__getitem__, number - system.reading_delays[k])[k]
        reading += std * sensor_rng.standard_normal(len(std))
        measured = dict(zip(sensors, reading.tolist(), strict=True))
        clock = time.perf_counter()
        step = mpc.step(measured, parameters=changes)
        seconds.append(time.perf_counter() - clock)
        read = {
            f"{n}_measured": measured[n]
            for n, size in zip(sensors, std, strict=True)
            if size or n not in state or system.dead_time(n)
        }
        estimates = {f"{name}_estimate": step.state[name] for name in hidden}
        flags = {column: getattr(step, field) for column, field in _FLAGS.items()}
        rows.append(
            {"time": number * system.dt} | state | read | estimates | step.inputs | step.parameters | flags
        )
        if (finished := until is not None and _is_met(until, state)) or number == steps:
            break
        commands.append(np.array(list(step.inputs.values())))
        acting = step.parameters | {
            name: interpolated(commands.__getitem__, number - system.dead_time(name))[k]
            for k, name in enumerate(system.inputs)
        }
        state = by_name(plant(dict(state), dict(step.inputs), **extra), "The plant's next state")
        advance()
    run = pd.DataFrame(rows).rename_axis("step")
    # A plant that has run away to NaN or infinity is not within its limits.
    values = run[[name for name in system.names if name in run]].replace([np.inf, -np.inf], np.nan)
    run["violated"] = (mpc.excess(values) != 0).any(axis=1)
    run.attrs = {
        "limits": system.states | system.inputs,
        "recursively_feasible": bool(run["ok"].all()),
        "finished": finished,
        "median_step": statistics.median(seconds),
        "slowest_step": max(seconds),
    }
    return run


def _readings(system: System, state: dict[str, Any], known: dict[str, float]) -> np.ndarray:
    """What perfect sensors read: the plant's own entry of that name, or else the system's function of it."""
    values = system.typical
    values[: len(system.states)] = vector(state, list(system.states), "The plant's next state")
    keys = {n: n if n in state else system.measured_states.get(n) for n in system.measurements}
    row = np.array([[known.get(name, value) for name, value in zip(system.names, values, strict=True)]])
    computed = dict(zip(keys, system.measure(row)[0][0], strict=True)) if None in keys.values() else {}
    readings = {name: computed[name] if key is None else state[key] for name, key in keys.items()}
    return vector(readings, system.measurements, "The plant's next state")


def _is_met(until: Callable[..., bool], state: dict[str, Any]) -> bool:
    arguments = list(inspect.signature(until).parameters.values()) if callable(until) else []
    whole = (
        len(arguments) == 1
        and arguments[0].name not in state
        and arguments[0].kind != arguments[0].VAR_KEYWORD
    )
    return bool(until(dict(state)) if whole else call_by_name(until, state, role="until"))
