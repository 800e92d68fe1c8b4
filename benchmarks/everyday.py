"""Everyday jobs, from data to decision, timed against another checkout of the package.

    git worktree add ../bhmopt-0.1 f7f280e
    python -m benchmarks.everyday ../bhmopt-0.1

Each job runs in a fresh process with default settings. Its time is processor time, without the imports.
A solve that fails is timed until it gives up, and has no objective.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pyomo.environ as pyo
import scipy.stats

import bhmopt as bo
from benchmarks.timing import print_table


class Stopwatch:
    """Adds the processor time since the last call to the stage that is named."""

    def __init__(self) -> None:
        self.stages = {"learn": 0.0, "declare": 0.0, "solve": 0.0}
        self.last = time.process_time()

    def __call__(self, stage: str) -> None:
        self.stages[stage] += (now := time.process_time()) - self.last
        self.last = now


def reactor(watch: Stopwatch, seed: int, inputs: int) -> float:
    """The most product with an impurity under its limit. The model lacks a bend in both outputs."""
    names, rng = [f"x{i}" for i in range(inputs)], np.random.default_rng(seed)

    def physics(k, side, **x):
        load = sum(x[name] / (1 + i) for i, name in enumerate(names))
        return {"product": 1 - pyo.exp(-k * load), "impurity": side * load * x["x0"]}

    X = pd.DataFrame(rng.uniform(0.1, 1, (60, inputs)), columns=names)
    load = X.to_numpy() @ (1 / (1 + np.arange(inputs)))
    product = 1 - np.exp(-1.2 * load) - 0.3 * (X.x1 - 0.5) ** 2 + rng.normal(0, 0.01, 60)
    impurity = 0.1 * load * X.x0 + 0.04 * np.sin(3 * X.x2) + rng.normal(0, 0.004, 60)
    Y = pd.DataFrame({"product": product, "impurity": impurity})
    hybrid = bo.calibrate(physics, X, Y, priors={"k": (0.1, 5), "side": (0.01, 1)}, seed=0)
    watch("learn")
    m = pyo.ConcreteModel()
    m.x = pyo.Var(names, bounds=(0.1, 1))
    m.unit = bo.UncertainBlock(hybrid, inputs={name: m.x[name] for name in names})
    m.pure = pyo.Constraint(expr=m.unit.quantile("impurity", level=0.95) <= float(impurity.median()))
    m.made = pyo.Objective(expr=m.unit.mean("product"), sense=pyo.maximize)
    watch("declare")
    return bo.solve(m).objective


def schedule(watch: Stopwatch, seed: int, hours: int, solve: bool = True) -> float:
    """The cheapest power in each hour that meets its demand 95 times in 100."""
    rng = np.random.default_rng(seed)
    X = pd.DataFrame({"power": np.linspace(0.2, 3, 12)})
    Y = pd.DataFrame({"made": 2.2 * X.power / (1 + 0.8 * X.power) + rng.normal(0, 0.03, 12)})
    priors = {"most": (0.5, 5), "rate": scipy.stats.lognorm(1)}
    hybrid = bo.calibrate(
        lambda power, most, rate: {"made": most * (1 - pyo.exp(-rate * power))}, X, Y, priors=priors, seed=0
    )
    watch("learn")
    m = pyo.ConcreteModel()
    m.hours = pyo.RangeSet(hours)
    m.power = pyo.Var(m.hours, bounds=(0.2, 3))
    m.unit = bo.UncertainBlock(hybrid, inputs=lambda h: {"power": m.power[h]}, index=m.hours)
    m.demand = pyo.Constraint(
        m.hours, rule=lambda m, h: m.unit[h].quantile("made", level=0.05) >= 1.1 + 0.5 * np.sin(h / 4)
    )
    m.cost = pyo.Objective(expr=sum((1 + 0.3 * np.cos(h / 4)) * m.power[h] for h in m.hours))
    watch("declare")
    return bo.solve(m).objective if solve else np.nan


def product(watch: Stopwatch, seed: int, measure: str) -> float:
    """A flow times a concentration: on target with a GP, or under a limit with correlated noise."""
    rng = np.random.default_rng(seed)
    X = pd.DataFrame({"valve": np.linspace(0.5, 3, 12) if measure == "miss" else rng.uniform(0.5, 3, 300)})
    shared = 0 if measure == "miss" else rng.normal(0, 0.15, len(X))
    Y = pd.DataFrame({"flow": np.sqrt(X.valve) + shared, "strength": 0.4 + 0.9 / (1 + X.valve) + shared})
    Y += rng.normal(0, 0.06, Y.shape)
    predictor = bo.fit_gp(X, Y, seed=0) if measure == "miss" else bo.fit_affine(X, Y)
    watch("learn")
    m = pyo.ConcreteModel()
    m.valve = pyo.Var(bounds=(0.5, 3))
    m.line = bo.UncertainBlock(predictor, inputs={"valve": m.valve})
    if measure == "miss":
        m.miss = pyo.Objective(expr=m.line.expectation(lambda flow, strength: abs(flow * strength - 0.9)))
    else:
        load = m.line.quantile(lambda flow, strength: flow * strength, level=0.95)
        m.permit = pyo.Constraint(expr=load <= 1.6)
        m.open = pyo.Objective(expr=m.valve, sense=pyo.maximize)
    watch("declare")
    return bo.solve(m).objective


JOBS = {
    "Calibrate and decide, 3 inputs": partial(reactor, inputs=3),
    "Calibrate and decide, 8 inputs": partial(reactor, inputs=8),
    "24 blocks, a quantile each": partial(schedule, hours=24),
    "200 blocks, not solved": partial(schedule, hours=200, solve=False),
    "Expected miss of a product": partial(product, measure="miss"),
    "Quantile of a product": partial(product, measure="quantile"),
}


def run_here(job: str, seed: int) -> dict[str, float]:
    watch = Stopwatch()
    try:
        objective = JOBS[job](watch, seed)
    except bo.SolveError:
        objective = np.nan
    watch("solve")
    return watch.stages | {"total": sum(watch.stages.values()), "objective": objective}


def run_in(checkout: Path, job: str, seed: int) -> dict[str, float]:
    """This file's job, on the package in `checkout`."""
    command = [sys.executable, __file__, "--job", job, "--seed", str(seed)]
    environment = os.environ | {"PYTHONPATH": str(checkout)}
    return json.loads(subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True).stdout)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("other", nargs="?", type=Path, help="another checkout; without it, no ratios")
    parser.add_argument("--seed", type=int, default=0, help="of the data")
    parser.add_argument("--job", choices=JOBS, help="run this one alone, in this process")
    arguments = parser.parse_args()
    if arguments.job:
        print(json.dumps(run_here(arguments.job, arguments.seed)))
        return
    rows, missing = [], {"total": np.nan, "objective": np.nan}
    for job in JOBS:
        ours = run_in(Path(__file__).parents[1], job, arguments.seed)
        theirs = run_in(arguments.other, job, arguments.seed) if arguments.other else missing
        *times, objective = ours.values()
        objectives = f"{objective:.4g}, {theirs['objective']:.4g}"
        rows.append([job, *times, theirs["total"], theirs["total"] / ours["total"], objectives])
    header = ["Job", "Learn s", "Declare s", "Solve s", "Total s", "Other s", "Times faster", "Objectives"]
    print_table(header, rows)
    print(f"Geometric mean: {scipy.stats.gmean([row[-2] for row in rows]):.3g} times faster")


if __name__ == "__main__":
    main()
