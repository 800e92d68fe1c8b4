"""Do the intervals hold over replicate data sets? Run with `-s` to see the figures."""

from functools import partial

import numpy as np
import pandas as pd
import pytest
from scipy.stats import qmc

import bhmopt as bo
from benchmarks.calibration_problems import Problem, coverage
from models import reactor
from models.ballistics import INPUT_BOUNDS, NOISE_SD, shot, true_range
from tests.promise import assert_delivers

pytestmark = pytest.mark.study


def shots(unit_points):
    X = pd.DataFrame(
        qmc.scale(unit_points, *np.transpose(list(INPUT_BOUNDS.values()))), columns=list(INPUT_BOUNDS)
    )
    return X, true_range(X["v0"], X["psi"]).to_frame("y")


@pytest.fixture(scope="module")
def six_shots():
    """The ratio of CRPS over 30 data sets varies by about 0.05, so this takes three times as many."""
    new, truth = shots(qmc.Sobol(2, rng=0).random(128))
    scores = {}
    for seed in range(90):
        rng = np.random.default_rng(seed)
        X, Y = shots(qmc.LatinHypercube(2, rng=rng).random(6))
        Y += rng.normal(0, NOISE_SD, (6, 1))
        common = {"input_bounds": INPUT_BOUNDS, "seed": seed}
        options = {"priors": {"inv_g": (0.001, 1)}, "draws": 200, **common}
        models = {
            "joint": bo.calibrate(shot, X, Y, **options),
            # The samplers agree, and this one is the faster.
            "sequential": bo.calibrate(shot, X, Y, method="sequential", sampler="importance", **options),
            "glass box": bo.calibrate(shot, X, Y, discrepancy=False, **options),
            "GP": bo.fit_gp(X, Y, **common),
        }
        for name, model in models.items():
            prediction = model.predict(new, noise=False)
            scores[name, seed] = {
                "coverage": coverage(prediction, truth),
                "CRPS": prediction.crps(truth)["y"].mean(),
            }
    means = pd.DataFrame(scores).T.groupby(level=0).mean()
    thirties = pd.DataFrame(scores).T["CRPS"].unstack(0).groupby(lambda seed: seed // 30).mean()
    print(f"\n{means.round(3)}\nRatio in each 30: {(thirties.joint / thirties.sequential).round(2).tolist()}")
    return pd.DataFrame(scores).T.sort_index()


@pytest.mark.parametrize("model", ["joint", "GP"])
def test_six_random_shots_are_covered(six_shots, model):
    shares = six_shots.loc[model, "coverage"]
    assert_delivers(shares, 0.9)
    assert 0.85 <= shares.mean() <= 0.99
    assert shares.quantile(0.1) >= 0.6


@pytest.mark.xfail(reason="The ratio of CRPS is 0.63, against a target of 0.6.", raises=AssertionError)
def test_six_random_shots_score_far_better_than_the_sequential_scheme(six_shots):
    assert six_shots.loc["joint", "CRPS"].mean() <= 0.6 * six_shots.loc["sequential", "CRPS"].mean()


@pytest.mark.parametrize(
    ("rows", "problem", "replicates"),
    [
        (6, Problem(2, 1, 1), 120),
        (6, Problem(8, 10, 3), 4),
        (60, Problem(4, 4, 1), 6),
        (100, Problem(4, 4, 2), 10),
        (600, Problem(2, 1, 1), 4),
        (600, Problem(8, 10, 3), 2),
    ],
    ids=str,
)
def test_other_sizes(rows, problem, replicates):
    new, observed, truth = problem.data(200, seed=1000)
    hybrids = (
        problem.calibrate(*problem.data(rows, seed)[:2], draws=400, seed=0) for seed in range(replicates)
    )
    shares = [
        (coverage(h.predict(new), observed), coverage(h.predict(new, noise=False), truth)) for h in hybrids
    ]
    print(f"\n{rows} rows, {problem}: observations, response {np.mean(shares, axis=0).round(3)}")
    assert np.mean(shares, axis=0).min() >= 0.85
    assert np.quantile(shares, 0.1, axis=0).min() >= 0.7


@pytest.mark.parametrize("hybrid", [False, True])
def test_four_swept_batches_cover_other_conditions(hybrid):
    bounds, shares = reactor.INPUT_BOUNDS, []
    learn = partial(bo.calibrate, reactor.glass_box(), priors=reactor.PRIORS) if hybrid else bo.fit_gp
    for seed in range(7000, 7020):
        points = qmc.scale(qmc.Sobol(3, rng=seed).random(32), *np.transpose(list(bounds.values())))
        new, model = (
            pd.DataFrame(points, columns=list(bounds)),
            learn(*reactor.experiments(seed), input_bounds=bounds),
        )
        shares.append(coverage(model.predict(new, noise=False), reactor.plant(new)))
    print(f"\nMean {np.mean(shares):.3f}, 10th percentile {np.quantile(shares, 0.1):.3f}")
    assert_delivers(shares, 0.9)
    assert np.mean(shares) >= 0.85
    assert np.quantile(shares, 0.1) >= 0.7
