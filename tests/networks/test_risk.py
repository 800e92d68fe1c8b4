"""`risk=` on a network is split conformal."""

import numpy as np
import pandas as pd
import pytest

import bhmopt as bo

SMALL = {"hidden": (8,), "members": 1, "epochs": 15}


def skewed(rows, seed):
    rng = np.random.default_rng(seed)
    X = pd.DataFrame(rng.random((rows, 3)), columns=list("abc"))
    return X, pd.DataFrame({"y": np.sin(4 * X.a) + 0.1 * rng.gamma(2, size=rows) * (1 + X.b)})


def test_the_reserved_rows_are_scored_as_fresh_ones_and_teach_nothing():
    X, Y = skewed(200, seed=0)
    # The screen sees every row, so a reserved one can tip its verdict on the tail of this skewed noise.
    network = bo.fit_bnn(X, Y, robust=False, **SMALL)
    prediction = network.predict(X)
    scores = ((Y - prediction.mean) / prediction.std).to_numpy()
    reserved = np.isclose(scores, network.conformal_scores.T, rtol=0, atol=1e-9).any(axis=1)
    assert reserved.sum() == len(network.conformal_scores) == 22
    other = bo.fit_bnn(X, Y.add(0.1 * reserved, axis=0), robust=False, **SMALL).predict(X)
    assert other.mean.equals(prediction.mean)
    assert other.std.equals(prediction.std)


@pytest.mark.parametrize(("fit", "options"), [(bo.fit_bnn, SMALL), (bo.fit_affine, {"positive": True})])
def test_the_stated_risk_is_the_share_of_fresh_rows_that_miss(fit, options):
    (X, Y), misses = skewed(4000, seed=99), []
    for seed in range(12):
        x, y = skewed(400, seed)
        network = fit(x, y + 1, **options)
        prediction, multiplier = network.predict(X), bo.calibrate_risk(network, 0.1).multipliers["y"]
        misses.append((abs(Y + 1 - prediction.mean) > multiplier * prediction.std).y.mean())
    # With 58 reserved rows a fit's own share is Beta(5, 54): 0.085 ± 0.036.
    assert 0.06 < np.mean(misses) < 0.115
    assert max(misses) < 0.2
