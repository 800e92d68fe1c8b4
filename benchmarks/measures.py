"""`pyo.value` and unit checks of each measure on each kind of predictor, and how a decision's cost grows."""

import argparse
import gc
import time

import numpy as np
import pandas as pd
import pyomo.environ as pyo
from pyomo.util.check_units import assert_units_consistent

import bhmopt as bo
from benchmarks.timing import print_table
from models import tclab

MEASURES = {
    "mean": lambda block, a, b: block.mean(a),
    "quantile": lambda block, a, b: block.quantile(a, level=0.95),
    "cvar": lambda block, a, b: block.cvar(a, level=0.9),
    "joint probability": lambda block, a, b: block.probability(
        lambda **y: pyo.land(y[a] <= block.model().typical[0], y[b] >= block.model().typical[1])
    ),
    "miss of a product": lambda block, a, b: block.expectation(
        lambda **y: abs(y[a] * y[b] - block.model().typical.prod())
    ),
}


def runs(rows: int) -> tuple[pd.DataFrame, pd.DataFrame]:
    rng = np.random.default_rng(3)
    X = pd.DataFrame(rng.uniform(0.2, 2, (rows, 2)), columns=["t", "c"])
    Y = pd.DataFrame({"left": X.c / (1 + X.t * (0.7 + 0.4 * X.c)), "heat": np.sqrt(X.t) * X.c})
    return X, Y + rng.normal(0, [0.01, 0.02], Y.shape)


def tank(rows: int = 40, **options) -> bo.HybridModel:
    def physics(t, c, k, gain):
        return {"left": c * pyo.exp(-k * t), "heat": gain * c * t}

    return bo.calibrate(physics, *runs(rows), priors={"k": (0.1, 3), "gain": (0.1, 3)}, seed=0, **options)


def heated_batch() -> bo.Predictor:
    logs = tclab.simulated_logs()[0]
    learned = bo.identify(tclab.system(), logs[logs["run"].str.endswith("1")], **tclab.OPTIONS)
    return learned.batch(30, at=[15, 30], initial={"TS": 21, "TH": 21})


def timed(work, *arguments) -> float:
    gc.collect()  # of what the declaration left
    start = time.process_time()
    work(*arguments)
    return time.process_time() - start


def evaluation() -> None:
    hybrid, rows = tank(), []
    predictors = {"Hybrid": hybrid, "GP": bo.fit_gp(*runs(300), seed=0), "Network": bo.fit_bnn(*runs(300))}
    predictors |= {"Two hybrids in series": hybrid, "Total of 24 hybrids": hybrid}
    predictors |= {"HybridSystem, 30 steps": heated_batch()}
    pyo.units.get_units(pyo.units.m)  # loads Pint
    for name, predictor in predictors.items():
        times = {}
        for kind, declare in MEASURES.items():
            m = pyo.ConcreteModel()
            m.x = pyo.Var(predictor.inputs, bounds=(0.2, 2), initialize=1)
            m.first = block = bo.UncertainBlock(predictor, inputs=dict(m.x.items()))
            if "series" in name:
                feed = {"t": m.x["t"], "c": 2 * block.output("left")}
                m.second = block = bo.UncertainBlock(predictor, inputs=feed)
            if "Total" in name:
                m.hours = bo.UncertainBlock(
                    hybrid, lambda h, m=m: {"t": m.x["t"], "c": 1 + h / 50}, index=range(24)
                )
                means = {y: sum(hour.output(y) for hour in m.hours.values()) / 24 for y in hybrid.outputs}
                m.day = block = bo.UncertainBlock.of(**means)
            m.typical = predictor.predict({key: [1.0] for key in predictor.inputs}).mean.to_numpy()[0, :2]
            m.goal = pyo.Objective(expr=2 * declare(block, *predictor.outputs[:2]))
            times[kind] = timed(pyo.value, m.goal), timed(assert_units_consistent, m)
        values, checks = np.transpose(list(times.values()))
        rows.append([name, *values, checks.max()])
    print_table(["`pyo.value`, processor s", *MEASURES, "Slowest unit check"], rows)


def schedule(hybrid: bo.HybridModel, blocks: int) -> list[float]:
    """Each block has a feed of its own, so that none can borrow another's scenarios."""
    m, start = pyo.ConcreteModel(), time.process_time()
    m.hours = pyo.RangeSet(blocks)
    m.t = pyo.Var(m.hours, bounds=(0.2, 2))
    m.tank = bo.UncertainBlock(
        hybrid, inputs=lambda h: {"t": m.t[h], "c": 1.2 + 0.3 * np.sin(h)}, index=m.hours
    )
    m.clean = pyo.Constraint(m.hours, rule=lambda m, h: m.tank[h].quantile("left", level=0.95) <= 0.55)
    m.total = pyo.Objective(expr=sum(m.t.values()))
    return [time.process_time() - start, timed(bo.solve, m)]


def growth() -> None:
    hybrid = tank(12)
    schedule(hybrid, 1)
    rows = [[blocks, len(hybrid.draws), *schedule(hybrid, blocks)] for blocks in (2, 20, 200)]
    rows += [[2, draws, *schedule(tank(12, draws=draws), 2)] for draws in (1000, 10_000, 100_000)]
    print_table(["Blocks", "Draws", "Declare s", "Solve s"], rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["evaluation", "growth"])
    for part in (evaluation, growth):
        if parser.parse_args().only in (None, part.__name__):
            part()
