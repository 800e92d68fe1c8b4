"""Readings that say only that a value lies beyond a limit."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from scipy.optimize import minimize

import bhmopt as bo
from tests.identification.test_timelines import RATE, decay, decay_log, fit_decay

LOG = decay_log(range(25), noise=3)
LIMITS = {"a": (12, 70)}
CELLS = LOG.assign(a=["<12" if a <= 12 else ">70" if a >= 70 else repr(a) for a in LOG["a"]])


def test_the_plain_fit_maximises_the_censored_likelihood():
    def loss(point):
        model = stats.norm(100 * np.exp(-point[0] * LOG["time"]), np.exp(point[1]))
        sides = [LOG["a"] <= 12, LOG["a"] >= 70]
        return -np.select(sides, [model.logcdf(12), model.logsf(70)], model.logpdf(LOG["a"])).sum()

    exact = minimize(loss, [0.2, 1], method="Nelder-Mead", options={"xatol": 1e-6}).x
    learned = fit_decay(LOG, detection_limits=LIMITS)
    assert learned.report().best_fit["k"] == pytest.approx(exact[0], rel=3e-3)
    assert learned.noise.sensor == pytest.approx(np.exp(exact[1:]), rel=0.2)
    assert not learned.report().findings
    pd.testing.assert_frame_equal(fit_decay(CELLS).draws, learned.draws)


def test_the_hybrid_goes_on_below_the_limit_and_keeps_it_for_new_logs(tmp_path):
    fit_decay(LOG, detection_limits=LIMITS, discrepancy=True).save(tmp_path / "model")
    learned = bo.load(tmp_path / "model")
    estimate = learned.predict(LOG.assign(a=LOG["a"].clip(12, 70)), steps=0, noise=False)
    pd.testing.assert_frame_equal(estimate.mean, learned.predict(CELLS, steps=0).mean)
    assert estimate.mean["a"].to_numpy() == pytest.approx(100 * 0.8 ** LOG["time"], abs=4)
    assert learned.predict(LOG[["time"]]).mean["a"].iloc[-1] < 5


def test_an_update_and_a_cross_validation_keep_the_limits():
    other = decay_log(range(25), noise=3, seed=1)
    both = pd.concat([LOG.assign(run=0), other.assign(run=1)], ignore_index=True)
    updated = fit_decay(LOG, detection_limits=LIMITS).update(other)
    pd.testing.assert_frame_equal(updated.draws, fit_decay(both, runs="run", detection_limits=LIMITS).draws)
    result = bo.cross_validate(
        decay(), both, priors=RATE, initial={"a": 100}, runs="run", detection_limits=LIMITS
    )
    scored = result.predictions.loc[("physics", "a")]["mean"]
    assert list(scored.index) == list(both.index[both["a"].between(12, 70)])
    assert scored.to_numpy() == pytest.approx(100 * 0.8 ** both["time"][scored.index], abs=2)


def test_a_sensor_that_never_detects_anything_bounds_a_parameter():
    system = bo.System(
        lambda a, k, side: {"a": -k * a, "tar": side * a},
        states={"a": None, "tar": None},
        parameters={"k": 1, "side": 0.01},
        dt=1,
        continuous=True,
    )
    priors = RATE | {"side": stats.lognorm(2, scale=0.01)}
    learned = fit_decay(LOG.assign(tar="<0.5"), system, priors=priors, initial={"a": 100, "tar": 0})
    assert learned.draws["k"].median() == pytest.approx(-np.log(0.8), rel=0.05)
    assert learned.predict(LOG[["time"]]).mean["tar"].max() < 0.5
    assert not learned.suspect_rows
