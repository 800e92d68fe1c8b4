import numpy as np
import pandas as pd
import pytest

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


@pytest.mark.parametrize("rows", [50, 500])
@pytest.mark.parametrize("name", PROBLEMS)
def test_small_tables_give_honest_intervals_and_never_lose_to_a_line(name, rows, coverage):
    (inputs, truth, noise), covered, ratios = PROBLEMS[name], [], []
    for seed in range(5):
        rng = np.random.default_rng(seed)
        x = rng.random((inputs, rows + 2000))
        X = pd.DataFrame(x.T).add_prefix("x")
        Y = pd.DataFrame({"y": truth(x) + noise(x) * rng.standard_normal(len(X))})
        fits = bo.fit_bnn(X[:rows], Y[:rows], seed=seed), bo.fit_affine(X[:rows], Y[:rows])
        network, line = (((fit.predict(X[rows:]).mean - Y[rows:]).y ** 2).mean() ** 0.5 for fit in fits)
        covered.append(coverage(fits[0], X[rows:], Y[rows:]).y)
        ratios.append(network / line)
    print(
        f"{name}, {rows} rows: coverage {np.mean(covered):.0%}, least {min(covered):.0%}; {max(ratios):.2f}"
    )
    assert np.mean(covered) >= 0.85
    assert max(ratios) <= 1.1
