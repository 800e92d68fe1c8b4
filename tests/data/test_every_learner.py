"""One bad table, and the same verdict from every learner."""

import numpy as np
import pandas as pd
import pytest

import bhmopt as bo

ROWS = 100
X = pd.DataFrame({"feed": np.random.default_rng(3).uniform(0, 10, ROWS)})
CLEAN = 40 + 6 * X["feed"] + np.random.default_rng(4).normal(0, 0.5, ROWS)
FAULTS = {12: CLEAN[12] * 10, 31: CLEAN[31] - 10, 47: 0.0, 55: -999.0} | dict.fromkeys(range(70, 80), 999.0)
PRIORS = {"gain": (0, 20)}


def identified(Y, **options):
    """The reading follows the feed one step later."""
    plant = bo.System(
        lambda y, feed, gain: {"y": 40 + gain * feed + 0 * y},
        states={"y": None},
        inputs={"feed": (0, 10)},
        parameters={"gain": 5},
        dt=1,
    )
    log = pd.DataFrame({"feed": [*X["feed"], 5], "y": [70, *Y["y"]]}, index=range(-1, ROWS))
    return bo.identify(plant, log, priors=PRIORS, **options)


TABLE_LEARNERS = {
    "calibrate": lambda Y, **options: bo.calibrate(
        lambda feed, gain: 40 + gain * feed, X, Y, priors=PRIORS, draws=200, **options
    ),
    "fit_gp": lambda Y, **options: bo.fit_gp(X, Y, **options),
    "fit_affine": lambda Y, **options: bo.fit_affine(X, Y, **options),
    "fit_bnn": lambda Y, **options: bo.fit_bnn(X, Y, hidden=(8,), members=2, epochs=10, **options),
}
LEARNERS = TABLE_LEARNERS | {"identify": identified}


def spoiled(faults):
    return CLEAN.mask(CLEAN.index.isin(faults), pd.Series(faults)).to_frame("y")


@pytest.mark.parametrize("name", LEARNERS)
def test_the_same_rows_are_named_and_do_not_move_the_fit(name):
    model = LEARNERS[name](spoiled(FAULTS))
    assert list(model.report().suspect_rows) == list(FAULTS)
    if name in TABLE_LEARNERS:
        prediction = model.predict(X)
        assert prediction.mean["y"].to_numpy() == pytest.approx(40 + 6 * X["feed"], abs=0.4)
        assert prediction.std["y"].drop(list(FAULTS)).quantile(0.9) < 0.7


@pytest.mark.parametrize("name", LEARNERS)
def test_robust_false_keeps_every_row(name):
    assert not len(LEARNERS[name](spoiled({31: FAULTS[31], 55: -99.0}), robust=False).report().suspect_rows)


@pytest.mark.parametrize("name", TABLE_LEARNERS)
def test_the_intervals_reach_a_runaway_and_a_repeat_is_believed(name):
    last = X["feed"].idxmax()
    model = LEARNERS[name](spoiled({last: 300.0}))
    at = X.loc[[last]]
    assert model.suspect_rows == [last]
    assert model.predict(at).quantile(0.99)["y"].item() > 250
    assert model.update(at.set_axis(["again"]), pd.DataFrame({"y": [300.4]}, ["again"])).suspect_rows == []


@pytest.mark.parametrize("name", ["calibrate", "fit_gp", "fit_affine"])
def test_rows_may_be_labelled_by_batch_and_sample(name):
    index = pd.MultiIndex.from_product([list("ABCD"), range(ROWS // 4)], names=["batch", "sample"])
    x, y = X.set_axis(index), spoiled({31: FAULTS[31]}).set_axis(index)
    if name == "calibrate":
        model = bo.calibrate(lambda feed, gain: 40 + gain * feed, x, y, priors=PRIORS, draws=200)
    else:
        model = getattr(bo, name)(x, y)
    assert model.suspect_rows == [("B", 6)]
    assert model.predict(x).mean.index.equals(index)
    assert model.update(x[:1], y[:1]).suspect_rows == [("B", 6)]
