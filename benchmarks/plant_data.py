"""Do the intervals hold on data as plants give them: in batches, with drift, uneven noise and wild values?

python -m benchmarks.plant_data [--sets N] [--first-seed N] [--tclab twelve_runs_5s.csv] [study ...]

Each study gives a row of scores for one data set.
"""

import argparse
from functools import cache
from itertools import product
from unittest import mock

import numpy as np
import pandas as pd
import pyomo.environ as pyo
import scipy.stats as st
from scipy.signal import lfilter

import bhmopt as bo
from benchmarks.calibration_problems import coverage
from benchmarks.panel_problems import PANEL
from bhmopt.calibration.posterior import hyperpriors

OPTIONS = {"draws": 500, "seed": 0}
UPTAKE = {"priors": {"v": (0, 10), "K": (0.01, 10)}, **OPTIONS}
KINETICS = {"priors": {"ln_k": (-2, 2), "E": (0, 10_000)}, **OPTIONS}
ENERGY = 4000


def uptake(x, v=3, K=1):
    return v * x / (K + x)


def first_order(t, T, ln_k, E):
    return pyo.exp(-t * pyo.exp(ln_k - E * (1 / T - 1 / 330)))


def batch_data(temperatures, rng, samples=20):
    """A batch at each temperature, whose catalyst's activity differs by 10%."""
    batches = pd.DataFrame({"T": temperatures, "batch": range(len(temperatures))})
    X = batches.merge(pd.DataFrame({"t": np.linspace(0.1, 2, samples)}), how="cross")
    rate = np.exp(rng.normal(0, 0.1, len(batches))[X["batch"]] - ENERGY * (1 / X["T"] - 1 / 330))
    return X, (np.exp(-rate * X["t"]) + rng.normal(0, 0.005, len(X))).to_frame("c")


def band(prediction, Y):
    """The 90% interval's coverage and mean width, and the errors."""
    low, high = prediction.interval(0.9)
    return {
        "covered": coverage(prediction, Y),
        "width": (high - low).mean(axis=None),
        "RMSE": ((prediction.mean - Y) ** 2).mean(axis=None) ** 0.5,
        "CRPS": prediction.crps(Y).mean(axis=None),
    }


def batches(seed):
    """The band of new batches' readings, and whether the activation energy is inside its 90% interval."""
    rng, scores = np.random.default_rng(seed), {}
    data, (X, Y) = batch_data([320, 320, 340, 340], rng), batch_data([320, 330, 340] * 8, rng, 5)
    variants = {
        "runs": {},
        "varies": {"varies": "ln_k"},
        "varies alone": {"varies": "ln_k", "discrepancy": False},
    }
    for name, options in variants.items():
        hybrid = bo.calibrate(first_order, *data, runs="batch", **KINETICS, **options)
        scores |= {f"{name}: {key}": value for key, value in band(hybrid.predict(X), Y).items()}
        scores[f"{name}: energy"] = 0.05 <= (hybrid.draws["E"] < ENERGY).mean() <= 0.95
    return scores


def drifting_noise(rows, memory, rng):
    shocks = rng.normal(0, 0.1, rows) * np.r_[1, np.full(rows - 1, np.sqrt(1 - memory**2))]
    return lfilter([1], [1, -memory], shocks)


def drift(seed):
    """One sweep with autocorrelated noise. The share of the response, and of repeats, that is covered."""
    rng, scores = np.random.default_rng(seed), {}
    for rows, memory in ((60, 0.5), (60, 0.8), (200, 0.9)):
        X = pd.DataFrame({"x": np.linspace(0.1, 4, rows)})
        Y, *repeats = ({"y": uptake(X["x"]) + drifting_noise(rows, memory, rng)} for _ in range(4))
        hybrid = bo.calibrate(uptake, X, Y, **UPTAKE)
        prediction = hybrid.predict(X)
        scores[f"{rows} rows, {memory}: response"] = coverage(
            hybrid.predict(X, noise=False), {"y": uptake(X["x"])}
        )
        scores[f"{rows} rows, {memory}: repeats"] = np.mean([coverage(prediction, own) for own in repeats])
    return scores


def uneven_noise(seed):
    """How often a 95% limit holds: on an output with 5% noise, and on a sum of two that share theirs."""
    rng, scores = np.random.default_rng(seed), {}
    priors, high = {"a": (0.01, 5), "k": (0, 2)}, np.linspace(3.2, 3.9, 36)
    for rows in (20, 60):
        x = rng.uniform(0, 4, rows)
        Y = {"y": np.exp(0.8 * x) * rng.normal(1, 0.05, rows)}
        hybrid = bo.calibrate(lambda x, a, k: a * pyo.exp(k * x), {"x": x}, Y, priors=priors, **OPTIONS)
        chosen = np.interp(20, np.maximum.accumulate(hybrid.predict({"x": high}).quantile(0.95)["y"]), high)
        scores[f"relative noise, {rows} rows"] = st.norm.cdf(20 / np.exp(0.8 * chosen), 1, 0.05)

    x, covariance = rng.uniform(0.1, 4, 40), 0.01 * np.array([[1, 0.9], [0.9, 1]])
    Y = pd.DataFrame(
        np.outer(x, [1, 2]) + rng.multivariate_normal([0, 0], covariance, 40), columns=["a", "b"]
    )
    pair = bo.calibrate(
        lambda x, k: {"a": k * x, "b": 2 * k * x}, {"x": x}, Y, priors={"k": (0, 5)}, **OPTIONS
    )
    m = pyo.ConcreteModel()
    m.plant = bo.UncertainBlock(pair, inputs={"x": 2})
    total = pyo.value(m.plant.quantile(lambda a, b: a + b, level=0.95))
    return scores | {"shared noise": st.norm.cdf(total, 6, covariance.sum() ** 0.5)}


def spoiled(Y, noise, rng):
    """With 5% of the rows a missing-value code, a slipped decimal, or off by 10 to 30 times the noise."""
    rows, y = rng.choice(len(Y), len(Y) // 20, replace=False), Y["y"].to_numpy(copy=True)
    for row in rows:
        y[row] = rng.choice([-999, 10 * y[row], y[row] + rng.choice([-1, 1]) * rng.uniform(10, 30) * noise])
    return Y.assign(y=y), rows


def _case(seed, rows):
    cases = [case for case in PANEL.values() if not case.solved_for]
    case = cases[seed % len(cases)]
    new = case.table(st.qmc.Sobol(len(case.bounds), rng=seed).random(64))
    return case, *case.data(rows, "filled", seed), new


def wild_values(seed):
    """The error and the response's CRPS with wild values over those without, and the share that are named."""
    case, X, Y, new = _case(seed, 60)
    bad, rows = spoiled(Y, case.noise, np.random.default_rng(seed))
    scores = {}
    for name, fit in (
        ("calibrate", lambda Y: case.calibrate(X, Y, **OPTIONS)),
        ("fit_gp", lambda Y: bo.fit_gp(X, Y)),
    ):
        models = fit(bad), fit(Y)
        predictions = [model.predict(new, noise=False) for model in models]
        errors = [np.linalg.norm(each.mean - case.truth(new)) for each in predictions]
        crps = [each.crps(case.truth(new))["y"].mean() for each in predictions]
        scores |= {
            f"{name}: error ratio": errors[0] / errors[1],
            f"{name}: CRPS ratio": crps[0] / crps[1],
            f"{name}: named": np.isin(rows, models[0].suspect_rows).mean(),
        }
    return scores


def clean_data(seed):
    """The CRPS of the response on clean data, over that with white noise of one size and no screening."""
    scores = {}
    for rows in (20, 60):
        case, X, Y, new = _case(seed, rows)
        default = case.calibrate(X, Y, **OPTIONS)
        with mock.patch.multiple(hyperpriors, _GROWTH=(-60, 0), _DRIFT=(-60, 0), _WIDE_RANGE=0):
            plain = case.calibrate(X, Y, robust=False, **OPTIONS)
        crps = [
            model.predict(new, noise=False).crps(case.truth(new))["y"].mean() for model in (default, plain)
        ]
        scores[f"{rows} rows: CRPS ratio"] = crps[0] / crps[1]
    return scores


def heated(time, ambient, mean, swing, period, Ua, Cp):
    """Cp dT/dt = Ua (ambient − T) + 0.032 Q, for Q = mean + swing · sin(2πt / period). It lacks a lag."""
    rate, frequency = Ua / Cp, 2 * np.pi / period
    wave = rate * pyo.sin(frequency * time) + frequency * (pyo.exp(-rate * time) - pyo.cos(frequency * time))
    return ambient + 0.032 / Cp * (
        mean / rate * (1 - pyo.exp(-rate * time)) + swing * wave / (rate**2 + frequency**2)
    )


def tclab(path):
    """Four tests were each run three times. One repeat predicts the other two, and two predict the third.

    Every fourth reading is used. The baseline is the glass box with noise alone.
    """
    log, scores = pd.read_csv(path).iloc[::4], {}
    kinds, Y = log["run"].str.extract(r"sin_(\d+)_")[0], log[["T1"]]
    X = log[["time", "ambient"]].assign(
        swing=50.0 * kinds.notna(), period=kinds.map({"2": 120, "5": 300, "50": 30}).fillna(300)
    )
    for repeats, model in product(("1", "2", "3", "12", "13", "23"), ("hybrid", "glass box")):
        own = log["run"].str.endswith(tuple(repeats))
        prediction = bo.calibrate(
            lambda time, ambient, swing, period, Ua, Cp: heated(time, ambient, 50, swing, period, Ua, Cp),
            X[own],
            Y[own],
            priors={"Ua": (0.01, 0.2), "Cp": (1, 20)},
            **({"runs": log.loc[own, "run"]} if model == "hybrid" else {"discrepancy": False}),
            **OPTIONS,
        ).predict(X[~own])
        scores[4 * len(repeats), model, repeats] = band(prediction, Y[~own])
    return pd.DataFrame(scores).T.rename_axis(["runs", "model", "repeats"]).sort_index()


#: Each study, and how many data sets it takes by default. The priors were chosen on seeds below 2,000.
SETS, FIRST_SEED = {batches: 100, drift: 30, uneven_noise: 100, wild_values: 70, clean_data: 70}, 5000
STUDIES = {study.__name__: study for study in SETS}


@cache
def scores(study, sets=None, first_seed=FIRST_SEED):
    sets = sets or SETS[STUDIES[study]]
    return pd.DataFrame(map(STUDIES[study], range(first_seed, first_seed + sets)), dtype=float)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("studies", nargs="*", help=f"any of {', '.join(STUDIES)}; by default all")
    parser.add_argument("--sets", type=int)
    parser.add_argument("--first-seed", type=int, default=FIRST_SEED)
    parser.add_argument("--tclab", help="score these twelve runs, which docs/plant-data.md names")
    given = parser.parse_args()
    if given.tclab:
        table = tclab(given.tclab)
        print(table.round(2), table.groupby(level=[0, 1]).mean().round(2), sep="\n", flush=True)
    for name in given.studies or (() if given.tclab else STUDIES):
        table = scores(name, given.sets, given.first_seed).describe([0.1, 0.5, 0.9])
        print(
            f"\n{name}\n{table.T[['mean', 'min', '10%', '50%', '90%', 'max']].round(3).to_string()}",
            flush=True,
        )


if __name__ == "__main__":
    main()
