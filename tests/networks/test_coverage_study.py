import numpy as np
import pandas as pd
import pytest
from scipy.signal import lfilter

import bhmopt as bo

pytestmark = pytest.mark.study

PROBLEMS = {
    "sine": (1, lambda x: np.sin(6 * x[0]), lambda x: 0.1),
    "line": (3, lambda x: x[0] + 2 * x[1] - x[2], lambda x: 0.1),
    "growing noise": (2, lambda x: np.sin(6 * x[0]) * x[1], lambda x: 0.02 + 0.3 * x[0] ** 2),
    "no noise": (2, lambda x: np.sin(6 * x[0]) * x[1], lambda x: 0.0),
    "eight inputs": (
        8,
        lambda x: 10 * np.sin(np.pi * x[0] * x[1]) + 20 * (x[2] - 0.5) ** 2 + 10 * x[3],
        lambda x: 1,
    ),
}


def table(name, rows, seed):
    inputs, truth, noise = PROBLEMS[name]
    rng = np.random.default_rng(seed)
    x = rng.random((inputs, rows + 2000))
    return pd.DataFrame(x.T).add_prefix("x"), pd.DataFrame(
        {"y": truth(x) + noise(x) * rng.standard_normal(x.shape[1])}
    )


def rmse(fit, X, Y):
    return ((fit.predict(X).mean - Y).y ** 2).mean() ** 0.5


@pytest.mark.parametrize("rows", [50, 500])
@pytest.mark.parametrize("name", PROBLEMS)
def test_small_tables_give_honest_intervals_and_never_lose_to_a_line(name, rows, coverage):
    covered, ratios, scores = [], [], []
    for seed in range(5):
        X, Y = table(name, rows, seed)
        fits = bo.fit_bnn(X[:rows], Y[:rows], seed=seed), bo.fit_affine(X[:rows], Y[:rows])
        network, line = (rmse(fit, X[rows:], Y[rows:]) for fit in fits)
        covered.append(coverage(fits[0], X[rows:], Y[rows:]).y)
        ratios.append(network / line)
        scores.append(fits[0].predict(X[rows:]).crps(Y[rows:]).y.mean())
    print(f"{name}, {rows} rows: coverage {np.mean(covered):.0%}, least {min(covered):.0%}", end="; ")
    print(f"CRPS {np.mean(scores):.4g}; error at most {max(ratios):.2f} of a line's")
    assert np.mean(covered) >= 0.85
    assert min(covered) >= 0.75
    assert max(ratios) <= 1.1


@pytest.mark.parametrize("rows", [100, 400])
@pytest.mark.parametrize("name", PROBLEMS)
def test_one_wild_row_in_twenty_costs_little(name, rows):
    ratios = []
    for seed in range(10, 13):
        (X, Y), rng = table(name, rows, seed), np.random.default_rng(seed)
        y, wild = Y.y[:rows].to_numpy(copy=True), rng.choice(rows, rows // 20, replace=False)
        spikes = y[wild] + rng.choice([-1, 1], len(wild)) * rng.uniform(2, 6, len(wild)) * y.std()
        y[wild] = np.choose(np.arange(len(wild)) % 3, [-999, spikes, 10 * y[wild]])
        spoiled, clean = (
            rmse(bo.fit_bnn(X[:rows], {"y": each}), X[rows:], Y[rows:]) for each in (y, Y.y[:rows])
        )
        ratios.append(spoiled / clean)
    print(f"{name}, {rows} rows: error {np.mean(ratios):.2f} of clean data's, at most {max(ratios):.2f}")
    assert np.mean(ratios) <= 1.2


def slow_log(name, rows, seed):
    """Logs with a disturbance that lasts, whose inputs are held, wander, or cycle."""
    rng, step = np.random.default_rng(seed), np.arange(rows + 3000)

    def wandering(pole, count):
        return lfilter([np.sqrt(1 - pole**2)], [1, -pole], rng.normal(size=(count, len(step) + 300)))[:, 300:]

    if name == "held":
        *x, disturbance = rng.normal(size=(3, len(step) // 40 + 1))[:, step // 40]
    elif name == "wandering":
        x, disturbance = lfilter([0.2], [1, -0.8], wandering(0.98, 4)), wandering(0.95, 1)[0]
    else:
        x = np.sin(step / rng.uniform(10, 40, (3, 1)) + rng.uniform(0, 6, (3, 1)))
        disturbance = wandering(0.97, 1)[0]
    y = x[0] + 0.4 * np.sin(2 * x[1]) + 0.2 * disturbance + rng.normal(0, 0.05, len(step))
    return pd.DataFrame(np.transpose(x)).add_prefix("x"), pd.DataFrame({"y": y})


@pytest.mark.parametrize("rows", [300, 1500])
@pytest.mark.parametrize("name", ["held", "wandering", "cycling"])
def test_a_log_that_comes_with_no_time_is_covered(name, rows, coverage):
    logs = (slow_log(name, rows, seed) for seed in range(200, 208))
    covered = [coverage(bo.fit_bnn(X[:rows], Y[:rows]), X[rows:], Y[rows:]).y for X, Y in logs]
    print(f"{name}, {rows} rows: coverage {np.mean(covered):.0%}, least {min(covered):.0%}")
    assert np.mean(covered) >= 0.85
    assert min(covered) >= 0.7
