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
from bhmopt.errors import ModelError
from bhmopt.expressions.formula import call_by_name
from bhmopt.tables import listing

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

    `plant(state, inputs)` returns the next true state; keys that the system lacks are its hidden states. If
    it has an argument `rng`, it gets a seeded generator. `noise` gives the sensors' standard deviations.
    `until`, a function of the true state (of its entries by name, or of the whole dict), stops the run early.
    `parameters` is what `mpc.step` takes, or a function that gives that for each step's number.

    The result has a row for the start and one after each step: `time`, the true state, each noisy state as
    `<name>_measured`, the inputs chosen there, `ok`, `status`, `tree_coverage`, `tree_widening`,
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
    std = deviations({} if noise is None else noise, names, "noise")
    finite_vector(start, names, "start")
    if not callable(plant):
        raise ModelError(f"plant must be a function of (state, inputs), not {type(plant).__name__}.")
    if taken := [name for name in system.names if name in (*_FLAGS, "violated")]:
        raise ModelError(f"A run has its own column {listing(taken)}. Give the system another name for it.")
    # The sensors and the plant draw from separate streams, so that controllers meet the same noise.
    sensor_rng, plant_rng = np.random.default_rng(seed).spawn(2)
    extra = {"rng": plant_rng} if "rng" in inspect.signature(plant).parameters else {}
    state, rows, seconds = by_name(start, "start"), [], []
    mpc.reset()
    for number in range(steps + 1):
        reading = vector(state, names, "The plant's next state") + std * sensor_rng.standard_normal(len(std))
        measured = dict(zip(names, reading.tolist(), strict=True))
        changes = parameters(number) if callable(parameters) else parameters if number == 0 else None
        clock = time.perf_counter()
        step = mpc.step(measured, parameters=changes)
        seconds.append(time.perf_counter() - clock)
        sensors = {f"{name}_measured": measured[name] for name, size in zip(names, std, strict=True) if size}
        flags = {column: getattr(step, field) for column, field in _FLAGS.items()}
        rows.append({"time": number * system.dt} | state | sensors | step.inputs | step.parameters | flags)
        if (finished := until is not None and _is_met(until, state)) or number == steps:
            break
        state = by_name(plant(dict(state), dict(step.inputs), **extra), "The plant's next state")
        advance()
    run = pd.DataFrame(rows).rename_axis("step")
    # A plant that has run away to NaN or infinity is not within its limits.
    run["violated"] = (mpc.excess(run[list(system.names)].replace([np.inf, -np.inf], np.nan)) != 0).any(
        axis=1
    )
    run.attrs = {
        "limits": system.states | system.inputs,
        "recursively_feasible": bool(run["ok"].all()),
        "finished": finished,
        "median_step": statistics.median(seconds),
        "slowest_step": max(seconds),
    }
    return run


def _is_met(until: Callable[..., bool], state: dict[str, Any]) -> bool:
    arguments = list(inspect.signature(until).parameters.values()) if callable(until) else []
    whole = (
        len(arguments) == 1
        and arguments[0].name not in state
        and arguments[0].kind != arguments[0].VAR_KEYWORD
    )
    return bool(until(dict(state)) if whole else call_by_name(until, state, role="until"))
