"""A plant that drifts: `time=` and `at`."""

import pickle
from dataclasses import replace

import numpy as np
import pandas as pd
import pyomo.environ as pyo
import pytest

import bhmopt as bo

DAYS = pd.date_range("2026-01-01", periods=50, name="date")
PRIORS = {"permeance": (5, 20)}


def membrane(P, permeance):
    return permeance * P


def fouling(seed=0, loss=0.003):
    rng = np.random.default_rng(seed)
    X = pd.DataFrame({"P": rng.uniform(120, 160, len(DAYS))}, DAYS)
    flow = 12 * (1 - loss * np.arange(len(DAYS))) * X["P"]
    return X, pd.DataFrame({"flow": flow + rng.normal(0, 8, len(DAYS))})


def hybrid_of(X, Y, **options):
    return bo.calibrate(membrane, X, Y, priors=PRIORS, draws=200, **options)


def plain_of(X, Y, **options):
    return hybrid_of(X, Y, discrepancy=False, **options)


X, Y = fouling()
NEW = pd.DataFrame({"P": [125.0, 140.0, 165.0]})


@pytest.fixture(scope="module", params=[hybrid_of, plain_of, bo.fit_gp])
def model(request):
    return request.param(X[:40], Y[:40])


def assert_alike(first, second, rtol=1e-6):
    np.testing.assert_allclose([first.mean, first.std], [second.mean, second.std], rtol=rtol)


def test_a_decay_is_carried_forward(model):
    prediction = model.predict(X[40:])
    # Ten days take 50 off the flow.
    truth = 12 * (1 - 0.003 * np.arange(40, 50)) * X["P"][40:]
    assert (prediction.mean["flow"] - truth).abs().max() < 50 / 2
    assert prediction.std.max().item() < 25
    assert (prediction.cdf(Y[40:]) - 0.5).abs().le(0.45).mean().item() >= 0.8
    assert not model.findings
    assert not model.suspect_rows


def test_the_parameters_are_those_of_the_latest_row():
    assert plain_of(X, Y).draws["permeance"].mean() == pytest.approx(12 * (1 - 0.003 * 49), rel=0.01)


def test_a_steady_plant_pays_little_for_its_dates():
    X, Y = fouling(loss=0)
    dated, plain = hybrid_of(X, Y), hybrid_of(X.reset_index(drop=True), Y.reset_index(drop=True))
    assert_alike(dated.predict(NEW[:2]), plain.predict(NEW[:2]), rtol=0.1)


def test_each_row_is_predicted_at_its_own_time_or_the_latest(model):
    days = pd.DatetimeIndex(["2026-01-15", None, "2026-03-01"])
    together = model.predict(NEW.set_axis(days))
    assert list(together.X) == ["P"]
    for row, alone in enumerate([model.at("2026-01-15"), model, model.at(days[2])]):
        expected = alone.predict(NEW)
        assert together.mean.iloc[row].item() == pytest.approx(expected.mean.iloc[row].item())
        assert together.std.iloc[row].item() == pytest.approx(expected.std.iloc[row].item())
    assert_alike(model.predict(NEW.assign(date=days)), together)
    assert_alike(model.at(DAYS[39]).predict(NEW.set_axis(days)), model.predict(NEW))
    held = model.given({"P": 165})
    assert held.predict(NEW.set_axis(days)).mean.iloc[2].item() == pytest.approx(together.mean.iloc[2].item())
    assert held.at(days[2]).predict(NEW).std.iloc[2].item() == pytest.approx(together.std.iloc[2].item())


@pytest.mark.parametrize("time", [-1.5, -0.4, 0.3])
def test_another_time_is_the_conditional_of_one_normal(time):
    """The point to predict joins the data as one more row, and NumPy conditions on the others."""
    whole = hybrid_of(X[:40], Y[:40]).residual_model
    (rows,) = whole.rows
    joined = rows.taken(np.r_[:40, 7])
    joined = replace(joined, times=np.r_[rows.times, time])
    h = whole.hyperparameters[whole.sets[:1], 0]
    covariance = joined.covariance("matern52", h, None)[0]
    weights = np.linalg.solve(
        rows.covariance("matern52", h, rows.drift_correlations())[0], covariance[-1, :-1]
    )
    variance = covariance[-1, -1] - joined.white_variance(h)[0, -1] - weights @ covariance[-1, :-1]
    x = whole.centre + whole.spans * rows.u[[7]]
    reference = rows.shape[[7], None] * rows.shape_scale
    for supports, tolerance in ((None,), 1e-5), (whole.supports, 0.05):
        found = whole.with_changes(time=time, supports=supports).gaussians(x, 0, reference, np.array([0]))
        assert found.mean.item() == pytest.approx(weights @ whole.residuals[0], rel=1e-5)
        assert found.model_covariance.item() == pytest.approx(variance, rel=tolerance)


def test_a_block_keeps_the_limit_at_its_time(model):
    later = model.at("2026-02-19")
    m = pyo.ConcreteModel()
    m.P = pyo.Var(bounds=(120, 160))
    m.unit = bo.UncertainBlock(later, inputs={"P": m.P})
    m.enough = pyo.Constraint(expr=m.unit.quantile("flow", level=0.05) >= 1400)
    m.cost = pyo.Objective(expr=m.P)
    bo.solve(m)
    assert 1400 < 12 * (1 - 0.003 * 49) * m.P.value < 1440
    x = NEW.to_numpy()
    variances = later.gaussians(x).model_covariance[..., 0, 0]
    between = later.response_covariance(x[None])[:, 0, 0]
    np.testing.assert_allclose(np.diagonal(between, axis1=1, axis2=2), variances, rtol=1e-4)


def test_files_and_updates_keep_the_times(model, tmp_path):
    model.at("2026-03-01").save(tmp_path / "model.bhm")
    for copy in bo.load(tmp_path / "model.bhm"), pickle.loads(pickle.dumps(model.at("2026-03-01"))):
        assert_alike(copy.predict(NEW), model.at("2026-03-01").predict(NEW))
    updated = model.update(X[40:], Y[40:])
    assert "2026-02-19" in str(updated)
    assert_alike(copy.update(X[40:], Y[40:]).predict(NEW), updated.at("2026-03-01").predict(NEW))


def test_every_way_to_give_the_time_gives_one_model():
    expected = bo.fit_gp(X[:20], Y[:20]).predict(X[20:])
    log = X.join(Y).reset_index().assign(day=np.arange(50.0) * 7 + 100)
    texts = log.assign(date=DAYS.strftime("%d.%m.%Y"))
    zoned = log.assign(date=DAYS.tz_localize("Asia/Tokyo"))
    for table, columns, time in (
        (log, ["P"], log["date"][:15]),
        (log, ["P", "date"], log["date"][:15]),
        (log, ["P", "day"], "day"),
        (texts.set_index("date").rename_axis(None), ["P"], None),
        (zoned, ["P", "date"], "date"),
    ):
        gp = bo.fit_gp(table[columns][:15], table[["flow"]][:15], time=time).update(
            table[15:20], table[15:20]
        )
        assert_alike(gp.predict(table[20:]), expected, rtol=1e-4)
    assert_alike(gp.at("2026-01-21").predict(NEW), gp.at("2026-01-20T15:00Z").predict(NEW))


def test_times_that_cannot_be_read_are_refused():
    gp = bo.fit_gp(X[:10], Y[:10], time=DAYS[:10])
    for time, message in (
        (12, "dates such as 2026-01-10"),
        ("01/03/2026", "day or with the month"),
        ("2026-03-01T00:00Z", "in that form"),
        (list(DAYS[:2]), "one time"),
    ):
        with pytest.raises(bo.DataError, match=message):
            gp.at(time)
    undated = NEW, pd.DataFrame({"flow": [1450.0, 1630, 1920]})
    with pytest.raises(bo.ModelError, match="update needs time="):
        gp.update(*undated)
    assert "2026-01-10" in str(bo.fit_gp(X[:10], Y[:10]).update(*undated))
    with pytest.raises(bo.ModelError, match="Fit it with time="):
        bo.fit_gp(*undated).at("2026-03-01")
    with pytest.raises(bo.ModelError, match="sequential scheme has no time"):
        hybrid_of(X, Y, time=DAYS, method="sequential")


def test_cross_validation_forecasts_blocks_of_time():
    log = X.join(Y).reset_index().sample(frac=1, random_state=0)
    result = bo.cross_validate(
        log[["date", "P"]],
        log[["flow"]],
        glass_box=membrane,
        priors=PRIORS,
        time="date",
        folds=2,
        forward=True,
    )
    assert set(result.predictions.index.get_level_values("row")) == set(range(25, 50))
    # A model that took the plant as steady would be 130 off.
    assert result.scores["rmse"].max() < 40


@pytest.mark.parametrize("fit", [hybrid_of, bo.fit_gp])
def test_one_stray_date_is_named_and_does_not_hide_the_drift(fit):
    model = fit(X, Y, time=DAYS.delete(4).insert(4, pd.Timestamp("1970-01-01")))
    prediction = model.predict({"P": [140.0]})
    assert prediction.mean["flow"].item() == pytest.approx(12 * (1 - 0.003 * 49) * 140, abs=20)
    assert prediction.std["flow"].item() < 20
    assert "1970-01-01 00:00:00, far from most others" in str(model)


def test_dates_among_the_inputs_are_pointed_to_time():
    with pytest.raises(bo.DataError, match="name the column in time="):
        bo.fit_gp(X.reset_index(), Y.reset_index(drop=True))
