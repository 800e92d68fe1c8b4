"""Time and peak memory of every public call at a small size, a usual one, and ten times that.

The problems are unlike the case studies. `python -m benchmarks.sizes control` runs one group.
"""

import multiprocessing
import resource
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
import pyomo.environ as pyo

import bhmopt as bo
from benchmarks.timing import print_table, seconds


def process_data(rows, inputs, parameters, outputs):
    """Saturating yields. The glass box lacks an interaction and a ripple."""
    rng = np.random.default_rng(rows)
    X = pd.DataFrame(rng.random((rows, inputs)), columns=[f"x{i}" for i in range(inputs)])

    def glass_box(**v):
        def term(k, j):
            x = v[f"x{(k + j) % inputs}"]
            return v[f"k{k}"] * x ** (1 + k // inputs) / (1 + j * x)

        return {f"y{j}": 1 + sum(term(k, j) for k in range(parameters)) for j in range(outputs)}

    truth = {f"k{k}": 1 + 0.1 * k for k in range(parameters)}
    missing = 0.3 * np.sin(4 * X["x0"]) + 0.3 * X["x0"] * X["x1"]
    Y = pd.DataFrame(glass_box(**X, **truth)).add(missing, axis=0) + rng.normal(0, 0.03, (rows, outputs))
    return X, Y, glass_box, dict.fromkeys(truth, (0, 5))


def decision(predictor):
    m = pyo.ConcreteModel()
    m.x = pyo.Var(predictor.inputs, bounds=(0, 1))
    m.u = bo.UncertainBlock(predictor, inputs=dict(m.x.items()))
    target = predictor.predict(dict.fromkeys(predictor.inputs, 0.5)).mean.iloc[0]
    miss = m.u.expectation(lambda y0: abs(y0 - target["y0"]))
    m.cost = pyo.Objective(expr=miss + 0.1 * sum((x - 0.4) ** 2 for x in m.x.values()))
    last = predictor.outputs[-1]
    m.safe = pyo.Constraint(expr=m.u.quantile(last, level=0.95) <= target[last] + 0.1)
    return m


def use(step, predictor, X):
    fresh = pd.DataFrame(np.random.default_rng(1).random((100, X.shape[1])), columns=X.columns)
    step("predict with interval, 100 rows", lambda: predictor.predict(fresh).interval())
    m = step("UncertainBlock, 2 measures", lambda: decision(predictor))
    step("solve, default starts", lambda: bo.solve(m))
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model")
        step("save and load", lambda: (predictor.save(path), bo.load(path)))


def hybrid(step, *shape):
    X, Y, glass_box, priors = process_data(*shape)
    bounds = dict.fromkeys(X, (0, 1))
    use(
        step,
        step("calibrate", lambda: bo.calibrate(glass_box, X, Y, priors=priors, input_bounds=bounds, seed=0)),
        X,
    )


def gp(step, rows):
    X, Y, glass_box, priors = process_data(rows, 3, 3, 1)
    use(step, step("fit_gp", lambda: bo.fit_gp(X, Y, seed=0)), X)
    step(
        "cross_validate, 3 models",
        lambda: bo.cross_validate(X, Y, glass_box=glass_box, priors=priors, folds=3),
    )


def network(step, rows):
    X, Y, _, _ = process_data(rows, 4, 4, 2)
    step("fit_affine", lambda: bo.fit_affine(X, Y))
    bnn = step("fit_bnn", lambda: bo.fit_bnn(X, Y, seed=0))
    step("update, a fifth as many rows", lambda: bnn.update(X[: rows // 5], Y[: rows // 5]))
    step("calibrate_risk", lambda: bo.calibrate_risk(bnn, 0.1))
    use(step, bnn, X)


def equations(step, stages):
    def cascade():
        m = pyo.ConcreteModel()
        m.feed, m.time, m.rate = (pyo.Var(initialize=1.0) for _ in range(3))
        m.c = pyo.Var(range(stages), bounds=(0, None), initialize=0.5)
        upstream = [m.feed, *m.c.values()]
        m.balance = pyo.Constraint(
            range(stages), rule=lambda m, i: upstream[i] - m.c[i] == m.rate * m.time / stages * m.c[i] ** 2
        )
        return m

    names = {
        "inputs": {"x0": "feed", "x1": "time"},
        "parameters": {"k": "rate"},
        "outputs": {"y0": f"c[{stages - 1}]"},
    }
    box = step("EquationModel", lambda: bo.EquationModel(cascade, **names))
    X = process_data(12, 2, 1, 1)[0]
    Y = pd.DataFrame({"y0": X["x0"] / (1 + 2 * X["x0"] * X["x1"] ** 1.3)})
    use(
        step,
        step("calibrate", lambda: bo.calibrate(box, X, Y, priors={"k": (0.1, 5)}, noise_sd=0.01, seed=0)),
        X,
    )


def scenarios(step, size):
    X, Y, _, _ = process_data(100 * size, 2, 2, 2)
    points = Y.sample(size, random_state=0)
    step("match_moments", lambda: bo.match_moments(points, Y))
    step("fewest_branches", lambda: bo.fewest_branches(Y[["y0"]], tolerance=0.1))
    affine = bo.fit_affine(X, Y)
    step("ScenarioGrid, size × 100 points", lambda: bo.ScenarioGrid(affine, points={"x0": size, "x1": 100}))


def control(step, horizon, robust_horizon, rows):
    """Two tanks in series, with a leak that the nominal model lacks."""

    def nominal(upper, lower, pump):
        between = 0.2 * pyo.sqrt(upper)
        return {"upper": upper + 0.3 * pump - between, "lower": lower + between - 0.15 * pyo.sqrt(lower)}

    def plant(state, inputs):
        ahead = nominal(**state, **inputs)
        return {"upper": 0.98 * ahead["upper"], "lower": 0.99 * ahead["lower"]}

    tanks = bo.System(
        nominal, states={"upper": (0.2, 2), "lower": (0.2, 3)}, inputs={"pump": (0.3, 1.2)}, dt=1
    )
    rng, state, log = np.random.default_rng(0), {"upper": 1.0, "lower": 1.0}, []
    for pump in rng.uniform(0.4, 1.2, rows // 10).repeat(10):
        log.append({name: value + rng.normal(0, 0.005) for name, value in state.items()} | {"pump": pump})
        state = plant(state, {"pump": pump})
    X, Y = step("mismatch", lambda: tanks.mismatch(pd.DataFrame(log)))
    affine, start = bo.fit_affine(X, Y), {"upper": 1.0, "lower": 1.0}
    tree = {
        "horizon": horizon,
        "robust_horizon": robust_horizon,
        "stage_cost": lambda lower: (lower - 2.5) ** 2,
    }
    mpc = step("ScenarioTreeMPC", lambda: bo.ScenarioTreeMPC(tanks, affine, **tree))
    step("first step", lambda: mpc.step(start))
    setting = {"noise": dict.fromkeys(start, 0.005), "steps": 50}
    step("simulate, 50 steps", lambda: bo.simulate(mpc, plant, start, **setting))
    step(
        "compare_controllers, 2 such runs",
        lambda: bo.compare_controllers({"tree": mpc}, plant, start, runs=2, **setting),
    )


def solver(step, size):
    """A hanging chain."""
    m = pyo.ConcreteModel()
    m.x = pyo.Var(range(size + 1), initialize=lambda m, i: i / size)
    m.y = pyo.Var(range(size + 1), initialize=0.0)
    for end in (m.x[0], m.y[0], m.x[size], m.y[size]):
        end.fix()
    stretch = [size**2 * ((m.x[i + 1] - m.x[i]) ** 2 + (m.y[i + 1] - m.y[i]) ** 2) for i in range(size)]
    m.link = pyo.Constraint(range(size), rule=lambda m, i: stretch[i] <= 4)
    m.energy = pyo.Objective(expr=sum(m.y.values()))
    ipopt = pyo.SolverFactory("bhmopt_ipopt")
    step("first solve", lambda: pyo.assert_optimal_termination(ipopt.solve(m)))
    m.y[size].fix(0.1)
    step("solve again", lambda: pyo.assert_optimal_termination(ipopt.solve(m)))


GROUPS = {
    hybrid: ("rows, inputs, parameters, outputs", [(6, 2, 1, 1), (60, 4, 4, 2), (600, 8, 10, 3)]),
    gp: ("rows", [(6,), (60,), (600,)]),
    network: ("rows", [(200,), (5000,), (50_000,)]),
    equations: ("equations", [(3,), (20,), (200,)]),
    scenarios: ("size: points, with 100 samples each", [(3,), (10,), (100,)]),
    control: ("horizon, robust horizon, log rows", [(3, 1, 200), (10, 2, 2000), (35, 3, 20_000)]),
    solver: ("links", [(10,), (1000,), (10_000,)]),
}


def measure(group):
    """Runs in a process of its own. The smallest size runs twice, so that imports are not timed."""
    columns = []
    for size in [GROUPS[group][1][0], *GROUPS[group][1]]:
        times = {}

        def step(name, work, times=times):
            start = time.perf_counter()
            result = work()
            times[name] = time.perf_counter() - start
            return result

        group(step, *size)
        columns.append(
            times | {"Peak memory, MB": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024}
        )
    return [[name, *(column[name] for column in columns[1:])] for name in columns[0]]


def import_time():
    parts = "pyomo.environ, pandas, scipy.linalg, scipy.optimize, scipy.sparse, scipy.special"
    ours, theirs = (
        seconds(
            lambda names=names: subprocess.run([sys.executable, "-c", f"import {names}"], check=True),
            repeats=9,
        )
        for names in ("bhmopt", parts)
    )
    print_table(
        ["`import bhmopt` s", "Pyomo, pandas and SciPy's parts s", "Ratio"], [[ours, theirs, ours / theirs]]
    )


if __name__ == "__main__":
    for group, (meaning, sizes) in GROUPS.items():
        if group.__name__ in (sys.argv[1:] or [group.__name__]):
            with ProcessPoolExecutor(1, mp_context=multiprocessing.get_context("spawn")) as pool:
                rows = pool.submit(measure, group).result()
            print_table(
                [f"Seconds: {group.__name__} ({meaning})", *(", ".join(map(str, size)) for size in sizes)],
                rows,
            )
    if "import" in (sys.argv[1:] or ["import"]):
        import_time()
