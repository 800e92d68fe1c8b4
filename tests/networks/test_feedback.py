"""Logs taken under feedback, which cannot tell an input's effect from the state's."""

from functools import partial

import numpy as np
import pandas as pd
import pytest

import bhmopt as bo

AWAY = pd.DataFrame({"x": [0.1, -0.1, 0.5], "u": [0.1, 0.0, -0.1]})
FITS = [bo.fit_affine, partial(bo.fit_bnn, hidden=(8,), members=2, epochs=10)]


def mismatch(seed, *, dither=0.0, digits=15, sensor=0.0, rows=600):
    """The nominal model's gain is 0.9, and the plant's 0.5. The controller has a sensor of its own."""
    rng, x, log = np.random.default_rng(seed), 0.0, []
    for _ in range(rows):
        u = -x + dither * rng.normal()
        log.append({"x": x + sensor * rng.normal(), "u": round(u, digits)})
        x = 1.1 * x + 0.5 * u + rng.normal(0, 0.05)
    system = bo.System(lambda x, u: {"x": x + 0.9 * u}, states={"x": None}, inputs={"u": (-2, 2)}, dt=1)
    return system.mismatch(pd.DataFrame(log))


@pytest.mark.parametrize("fit", FITS)
@pytest.mark.parametrize("flaw", [{}, {"digits": 4}, {"digits": 2}, {"sensor": 0.01}])
def test_with_no_dither_the_fit_is_unsure_away_from_the_log_and_says_so(fit, flaw):
    for seed in range(2):
        X, Y = mismatch(seed, **flaw)
        network = fit(X, Y)
        away, along = (network.predict(table, noise=False) for table in (AWAY, X))
        assert (abs(away.mean.x - (0.1 * AWAY.x - 0.4 * AWAY.u)) < 1.645 * away.std.x).all()
        assert away.std.x.min() > 10 * along.std.x.median()
        assert away.mean.x.abs().max() < 0.5
        assert "separate effects of 'x', 'u'" in repr(network)


def test_with_dither_it_is_sure_and_silent_and_an_update_with_dither_ends_the_finding():
    dithered = mismatch(0, dither=0.1)
    for network in (bo.fit_affine(*dithered), bo.fit_affine(*mismatch(1)).update(*dithered)):
        assert network.findings == ()
        assert network.predict(AWAY[:2], noise=False).std.x.max() < 0.01
        assert network.linearize(np.zeros((1, 2))).jacobian[0, 0] == pytest.approx([0.1, -0.4], abs=0.07)


def test_an_input_that_never_changed_is_named():
    X, Y = mismatch(0, dither=0.1)
    assert "effect of 'valve', which never changed" in bo.fit_affine(X.assign(valve=3.0), Y).findings[0]


def test_a_controller_trusts_the_nominal_gain_only_where_feedback_hid_the_plants():
    tied, dithered = bo.fit_affine(*mismatch(0)), bo.fit_affine(*mismatch(0, dither=0.1))
    assert dithered.for_control(["x"], ["u"]) is dithered
    assert tied.for_control(["x", "u"], ["v"]) is tied
    planned = tied.for_control(["x"], ["u"]).predict(AWAY)
    assert planned.mean.equals(tied.predict(AWAY).mean)
    assert planned.std.x.tolist() == pytest.approx([0.05] * 3, rel=0.15)
