"""Compare controllers over many seeded runs."""

from collections.abc import Callable, Mapping
from concurrent.futures import Executor
from dataclasses import dataclass
from itertools import chain
from typing import Any

import cloudpickle
import numpy as np
import pandas as pd
from scipy.special import betaincinv
from tqdm.auto import tqdm

from bhmopt.checks import real_number, whole_number
from bhmopt.control.evaluation.simulation import Plant, Schedule, closed_loop
from bhmopt.control.mpc import ScenarioTreeMPC
from bhmopt.display import Report
from bhmopt.dynamics.system import System
from bhmopt.errors import ModelError

# Each task compiles its own copy of the controller. Fixed, so that results are the same on every executor.
_RUNS_A_TASK = 5


@dataclass(frozen=True, repr=False, eq=False)
class Study(Report):
    """`runs` has a row for each run of each controller, and `summary` a row for each controller.

    Violations are of the true state, after the start. `risk_per_run_low` and `_high` are each a one-sided
    exact (Clopper–Pearson) bound at `confidence`. Steps of one run depend on each other, so
    `risk_per_step` is the observed share, with no bound.
    """

    runs: pd.DataFrame
    confidence: float

    @property
    def summary(self) -> pd.DataFrame:
        groups = self.runs.groupby("controller", sort=False)
        runs, violating = groups.size(), groups["violated"].sum()
        low = betaincinv(violating, runs - violating + 1, 1 - self.confidence).where(violating > 0, 0.0)
        high = betaincinv(violating + 1, runs - violating, self.confidence).where(violating < runs, 1.0)
        return pd.DataFrame(
            {
                "runs": runs,
                "finished": groups["finished"].sum(),
                "median_time": groups["time"].median(),
                "violating_runs": violating,
                "risk_per_run_low": low,
                "risk_per_run_high": high,
                "risk_per_step": groups["violating_steps"].sum() / groups["steps"].sum(),
                "failed_solves": groups["failed_solves"].sum(),
                "recursively_feasible": groups["recursively_feasible"].sum(),
            }
        )

    def _report(self) -> list[str | pd.DataFrame]:
        return [f"Study, with one-sided bounds at {self.confidence:.0%} confidence", self.summary]


def compare_controllers(
    controllers: Mapping[str, ScenarioTreeMPC],
    plant: Plant,
    start: Mapping[str, Any] | Callable[[np.random.Generator], Mapping[str, Any]],
    *,
    runs: int,
    steps: int,
    noise: Mapping[str, float] | None = None,
    until: Callable[..., bool] | None = None,
    parameters: Schedule = None,
    seed: int = 0,
    confidence: float = 0.95,
    executor: Executor | None = None,
) -> Study:
    """`simulate` each of `controllers` `runs` times. Run k has the same start and noise for all of them.

    `start` may be a function that draws a start from a generator. With any `concurrent.futures.Executor`
    the runs are shared out, and give the same result. The controllers themselves are left as they were.
    """
    if not isinstance(controllers, Mapping) or {type(mpc) for mpc in controllers.values()} != {
        ScenarioTreeMPC
    }:
        raise ModelError("controllers must be a dict of ScenarioTreeMPC objects by name.")
    numbers = range(whole_number(runs, "runs", least=1))
    real_number(confidence, "confidence", least=0.5, most=1)
    setting = plant, start, steps, noise, until, parameters, seed
    jobs = [cloudpickle.dumps((name, mpc, *setting)) for name, mpc in controllers.items()]
    tasks = [
        (job, numbers[first : first + _RUNS_A_TASK]) for job in jobs for first in numbers[::_RUNS_A_TASK]
    ]
    results = (executor.map if executor else map)(_run_task, tasks)
    rows = chain.from_iterable(tqdm(results, total=len(tasks), desc="Running", disable=None, leave=False))
    return Study(pd.DataFrame(rows), confidence)


def _run_task(task: tuple[bytes, range]) -> list[dict[str, Any]]:
    name, mpc, plant, start, steps, noise, until, parameters, seed = cloudpickle.loads(task[0])
    rows = []
    for number in task[1]:
        for_start, for_run = np.random.SeedSequence(seed, spawn_key=(number,)).spawn(2)
        state = start(np.random.default_rng(for_start)) if callable(start) else start
        run = closed_loop(mpc, plant, state, steps, noise, until, parameters, for_run)
        rows.append({"controller": name, "run": number} | _outcome(run, mpc.system))
    return rows


def _outcome(run: pd.DataFrame, system: System) -> dict[str, Any]:
    violated = run["violated"].iloc[1:]
    outcome = {
        "time": len(violated) * system.dt,
        "steps": len(violated),
        "finished": run.attrs["finished"],
        "violated": bool(violated.any()),
        "violating_steps": int(violated.sum()),
        "failed_solves": int((run["status"] == "solve failed").sum()),
        "recursively_feasible": run.attrs["recursively_feasible"],
    }
    for name in system.states:
        values = {"min": run[name].min(), "max": run[name].max(), "final": run[name].iloc[-1]}
        outcome |= {f"{name}_{key}": value for key, value in values.items()}
    return outcome
