"""How close an emulated simulator's posterior is to that of the same model written as a formula."""

import argparse
import math
import pickle
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyomo.environ as pyo
from scipy.integrate import solve_ivp

import bhmopt as bo
from benchmarks.timing import print_table

Ranges = dict[str, tuple[float, float]]
#: With a discrepancy, two calibrations of one formula can be 0.2 sd apart. So this many are pooled.
POOLED = 16


class Comparison(NamedTuple):
    runs: int
    shift: float
    widening: float
    #: The same two gaps between the formula's own posteriors from other seeds: the sampler's noise.
    own_shift: float
    own_widening: float
    seconds: float


def integrated(rates: Callable[..., Any], start: list[float], end: float) -> np.ndarray:
    return solve_ivp(lambda _, y: rates(*y), (0, end), start, method="LSODA", rtol=1e-8, atol=1e-10).y[:, -1]


@dataclass(frozen=True)
class Problem:
    simulator: Callable[..., Any]
    formula: Callable[..., Any]
    inputs: Ranges
    parameters: Ranges
    truth: dict[str, float]
    rows: int
    noise: float

    def data(self, seed: int) -> tuple[pd.DataFrame, pd.DataFrame]:
        rng, levels = np.random.default_rng(seed), np.linspace(0.03, 0.97, self.rows)
        X = pd.DataFrame(
            {name: a + (b - a) * rng.permutation(levels) for name, (a, b) in self.inputs.items()}
        )
        results = [self.simulator(**row, **self.truth) for row in X.to_dict("records")]
        Y = pd.DataFrame([own if isinstance(own, dict) else {"y": own} for own in results])
        return X, Y + rng.normal(0, self.noise, Y.shape)


def series(t: float, k1: float, k2: float, feed: float) -> float:
    return integrated(lambda a, b: [-k1 * a, k1 * a - k2 * b], [feed, 0], t)[1]


def growth(t: float, seed: float, rate: float, capacity: float, death: float) -> dict[str, float]:
    cells, food = integrated(lambda n, s: [rate * n * (1 - n / capacity), -death * n * s], [seed, 1], t)
    return {"cells": cells, "food": food}


def growth_formula(t: Any, seed: Any, rate: Any, capacity: Any, death: Any) -> dict[str, Any]:
    grown = 1 + seed / capacity * (pyo.exp(rate * t) - 1)
    return {"cells": seed * pyo.exp(rate * t) / grown, "food": grown ** (-death * capacity / rate)}


def second_order(t: float, T: float, k: float, E: float, feed: float) -> float:
    return integrated(lambda c: [-k * math.exp(E * (1 / 350 - 1 / T)) * c**2], [feed], t)[0]


def spring(t: float, frequency: float, damping: float, start: float) -> float:
    return integrated(lambda x, v: [v, -2 * damping * v - (frequency**2 + damping**2) * x], [start, 0], t)[0]


def spring_formula(t: Any, frequency: Any, damping: Any, start: Any) -> Any:
    swing = pyo.cos(frequency * t) + damping / frequency * pyo.sin(frequency * t)
    return start * pyo.exp(-damping * t) * swing


PROBLEMS = {
    "reactions in series": Problem(
        series,
        lambda t, k1, k2, feed: feed * k1 / (k2 - k1) * (pyo.exp(-k1 * t) - pyo.exp(-k2 * t)),
        {"t": (0.2, 5)},
        {"k1": (0.8, 4), "k2": (0.05, 0.75), "feed": (0.5, 3)},
        {"k1": 1.6, "k2": 0.4, "feed": 1.5},
        rows=12,
        noise=0.01,
    ),
    "growth, two outputs": Problem(
        growth,
        growth_formula,
        {"t": (0.2, 6), "seed": (0.05, 0.5)},
        {"rate": (0.2, 3), "capacity": (0.6, 4), "death": (0.02, 1)},
        {"rate": 1.1, "capacity": 2.0, "death": 0.25},
        rows=15,
        noise=0.02,
    ),
    "Arrhenius, four decades": Problem(
        second_order,
        lambda t, T, k, E, feed: feed / (1 + k * pyo.exp(E * (1 / 350 - 1 / T)) * feed * t),
        {"t": (0.1, 10), "T": (320, 380)},
        {"k": (1e-3, 10), "E": (1000, 12000), "feed": (0.5, 4)},
        {"k": 0.15, "E": 6000, "feed": 2.0},
        rows=20,
        noise=0.01,
    ),
    "damped spring": Problem(
        spring,
        spring_formula,
        {"t": (0.1, 5)},
        {"frequency": (0.5, 4), "damping": (0.05, 1.5), "start": (0.3, 3)},
        {"frequency": 2.2, "damping": 0.35, "start": 1.2},
        rows=25,
        noise=0.02,
    ),
}


def gaps(found: pd.DataFrame, exact: pd.DataFrame) -> tuple[float, float]:
    """The largest gaps in a parameter's mean and in its sd, in sds."""
    shift, widening = (found.mean() - exact.mean()) / exact.std(), found.std() / exact.std() - 1
    return shift.abs().max(), widening.abs().max()


def compare(problem: Problem, seed: int, discrepancy: bool) -> Comparison:
    X, Y = problem.data(seed)
    options, count = {"priors": problem.parameters, "discrepancy": discrepancy}, POOLED if discrepancy else 1

    def pooled(glass_box: Any, first: int) -> pd.DataFrame:
        fits = (bo.calibrate(glass_box, X, Y, seed=first + k, **options) for k in range(count))
        return pd.concat(fit.draws[list(problem.parameters)] for fit in fits)

    start = time.process_time()
    box = bo.emulate(problem.simulator, inputs=problem.inputs, parameters=problem.parameters, seed=seed)
    box = bo.calibrate(box, X, Y, **options).glass_box
    taken, traced = time.process_time() - start, pooled(problem.formula, 0)
    # A pickle leaves the simulator behind, so no more runs are made.
    emulated, again = pooled(pickle.loads(pickle.dumps(box)), 0), pooled(problem.formula, count)
    return Comparison(len(box.runs), *gaps(emulated, traced), *gaps(again, traced), taken)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=2)
    seeds, rows = range(parser.parse_args().seeds), []
    for name, problem in PROBLEMS.items():
        for discrepancy in (True, False):
            runs, *worst = np.max([compare(problem, seed, discrepancy) for seed in seeds], axis=0).tolist()
            rows.append([name, discrepancy, int(runs), *worst])
    header = ["Worst seed of", "Discrepancy", "Runs", "Gap in mean (sd)", "Gap in sd (sd)"]
    print_table([*header, "Formula against itself: mean", "sd", "s"], rows)


if __name__ == "__main__":
    main()
