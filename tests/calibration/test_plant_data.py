"""Runs, varying parameters, uneven noise and wild values, against known truths."""

import numpy as np
import pandas as pd
import pyomo.environ as pyo
import pytest

import bhmopt as bo
from benchmarks.plant_data import KINETICS, UPTAKE, batch_data, drifting_noise, first_order, heated, uptake
from bhmopt.calibration.assessment.calibration import best_fit_values
from bhmopt.expressions import BlockAlgebra, objects

BATCHES = batch_data([320, 320, 330, 340, 340], np.random.default_rng(0), samples=6)
AT = pd.DataFrame({"T": [330.0], "t": [1.0]})
SWEEP = pd.DataFrame({"x": np.linspace(0.1, 4, 30)}, index=range(100, 130))
CLEAN = (uptake(SWEEP["x"]) + np.random.default_rng(1).normal(0, 0.05, 30)).to_frame("y")


def assert_same_in_pyomo_and_in_a_file(model, point, path):
    m, members = pyo.ConcreteModel(), np.array([0, 7, 3]) if len(model.weights) > 1 else None
    m.x = pyo.Var(range(len(point)), initialize=dict(enumerate(point)))
    symbolic = model.gaussians(objects(m.x.values())[None], members, BlockAlgebra(m))
    model.save(path / "model")
    numbers = bo.load(path / "model").gaussians(np.array([point]), members)
    for name, expected in vars(numbers).items():
        found = np.vectorize(pyo.value, otypes=[float])(getattr(symbolic, name))
        np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-12)


@pytest.fixture(scope="module", params=[{}, {"varies": "ln_k", "discrepancy": False}], ids=["runs", "varies"])
def by_batch(request):
    return bo.calibrate(first_order, *BATCHES, runs="batch", **KINETICS, **request.param)


def test_a_new_run_is_less_certain_than_one_that_was_seen(by_batch):
    X, Y = BATCHES
    own = X["batch"] == 2
    assert (by_batch.predict(X[own], run=2.0).mean - Y[own]).abs().max().item() < 0.012
    # These five batches' rates happen to differ by 4.3%, which is 0.016 in c here.
    assert 0.016 < by_batch.predict(AT, noise=False).std.iloc[0, 0] < 0.1
    assert by_batch.predict(AT, noise=False, run="2").std.iloc[0, 0] < 0.008
    with pytest.raises(bo.DataError, match="run must be one of '0', '1'"):
        by_batch.predict(AT, run="B")


def test_runs_are_the_same_in_pyomo_and_in_a_file(by_batch, tmp_path):
    for model in (by_batch, by_batch.for_run(3)):
        assert_same_in_pyomo_and_in_a_file(model, [335.0, 0.7], tmp_path)


def test_the_order_of_rows_and_runs_changes_nothing():
    X, Y = (table[::2] for table in BATCHES)
    first, second = (
        bo.calibrate(first_order, X[::step], Y[::step], runs="batch", **KINETICS) for step in (1, -1)
    )
    pd.testing.assert_frame_equal(first.predict(AT, run=1).std, second.predict(AT, run=1).std, rtol=1e-3)


def test_varying_slopes_give_the_random_effects_model():
    """With precise readings, each run's slope is known, and their mean has the sd spread / √runs."""
    slopes = np.random.default_rng(0).normal(2, 0.3, 12)
    X = pd.DataFrame({"x": np.tile([1.0, 2, 3], 12), "run": np.repeat(list("abcdefghijkl"), 3)})
    Y = {"y": slopes.repeat(3) * X["x"]}
    options = {"runs": "run", "varies": ["k"], "discrepancy": False, "noise_sd": 0.01}
    draws = bo.calibrate(lambda x, k: k * x, X, Y, priors={"k": (-20, 20)}, **options).draws
    np.testing.assert_allclose(draws[[f"k[{run}]" for run in "abcdefghijkl"]].mean(), slopes, atol=0.002)
    assert draws["run_sd[k]"].median() == pytest.approx(slopes.std(ddof=1), rel=0.1)
    assert draws["k"].mean() == pytest.approx(slopes.mean(), abs=0.01)
    assert draws["k"].std() == pytest.approx(slopes.std(ddof=1) * (11 / 9 / 12) ** 0.5, rel=0.12)


def test_what_repeats_at_the_same_conditions_is_not_scatter_between_runs():
    """The rate rises by half with the stirrer's speed, which the glass box lacks, and differs 2% by batch."""
    rng = np.random.default_rng(0)
    batches = pd.DataFrame({"batch": range(8), "speed": [1, 2, 3, 4] * 2, "activity": rng.normal(1, 0.02, 8)})
    X = batches.merge(pd.DataFrame({"t": np.linspace(0.2, 3, 8)}), how="cross")
    rate = 1.5 - 0.5 / X["speed"] ** 2
    Y = {"c": np.exp(-rate * X.pop("activity") * X["t"]) + rng.normal(0, 0.001, len(X))}
    hybrid = bo.calibrate(lambda t, k: pyo.exp(-k * t), X, Y, priors={"k": (0.1, 5)}, runs="batch", draws=300)
    prediction = hybrid.predict({"speed": [1, 4], "t": [1, 1]})
    np.testing.assert_allclose(prediction.mean["c"], np.exp([-1, -1.47]), atol=0.01)
    assert (prediction.std["c"] < 0.02).all()


def test_terms_that_cancel_on_the_data_do_not_widen_a_new_run():
    """A heater whose glass box lacks the sensor's lag, at three periods of its power."""
    rng = np.random.default_rng(0)
    tests = pd.DataFrame({"run": range(3), "period": [50, 120, 300], "ambient": [20, 23, 21]})
    X = tests.merge(pd.DataFrame({"time": np.linspace(0, 600, 30)}), how="cross")

    def heater(time, ambient, period, Ua, Cp):
        return heated(time, ambient, 50, 50, period, Ua, Cp)

    lags = -30 * np.log(np.linspace(0.01, 0.99, 50))
    sensed = [
        np.mean([heater(max(row.time - lag, 0), row.ambient, row.period, 0.05, 8) for lag in lags])
        for row in X.itertuples()
    ]
    Y = {"T": sensed + rng.normal(0, 0.05, len(X))}
    priors = {"Ua": (0.01, 0.2), "Cp": (1, 20)}
    hybrid = bo.calibrate(heater, X, Y, priors=priors, runs="run", draws=200)
    misfit = (best_fit_values(hybrid, X.drop(columns="run"))["T"] - Y["T"]).std()
    assert hybrid.predict(X.assign(ambient=22)).std["T"].mean() < 3 * misfit


def test_a_discrepancy_in_a_parameter_keeps_the_balance_and_finds_the_missing_effect(tmp_path):
    def tank(tau, k):
        return {"a": 1 / (1 + k * tau), "b": k * tau / (1 + k * tau)}

    tau, new = np.linspace(0.5, 4, 12), np.array([0.8, 2.2, 3.7])
    Y = pd.DataFrame(tank(tau, 1 + 0.2 * tau)) + np.random.default_rng(0).normal(0, 0.002, (12, 2))
    hybrid = bo.calibrate(tank, {"tau": tau}, Y, priors={"k": (0.1, 10)}, discrepancy=["k"], draws=300)
    np.testing.assert_allclose(hybrid.gaussians(np.array([[0.1], [9]])).mean.sum(axis=2), 1, rtol=1e-12)
    prediction = hybrid.predict({"tau": new}, noise=False)
    assert (np.abs(prediction.mean - pd.DataFrame(tank(new, 1 + 0.2 * new))) < 3 * prediction.std).all(
        axis=None
    )
    assert prediction.std.max(axis=None) < 0.002
    assert_same_in_pyomo_and_in_a_file(hybrid, [1.3], tmp_path)


@pytest.mark.parametrize("discrepancy", [True, False])
def test_noise_that_grows_and_is_shared_is_learned_despite_gaps(discrepancy, tmp_path):
    rng = np.random.default_rng(0)
    x = rng.uniform(1, 10, 50)
    errors = rng.multivariate_normal([0, 0], [[1, -0.8], [-0.8, 1]], 50)
    Y = pd.DataFrame({"a": 2 * x * (1 + 0.05 * errors[:, 0]), "b": x + 0.1 * errors[:, 1]})
    Y.iloc[::7, 1] = np.nan
    options = {"priors": {"k": (0, 5)}, "discrepancy": discrepancy, "draws": 200}
    hybrid = bo.calibrate(lambda x, k: {"a": k * x, "b": k * x / 2}, {"x": x}, Y, **options)
    noise = hybrid.moments(np.array([[2.0], [9]])).noise
    sd = np.sqrt(np.diagonal(noise, axis1=1, axis2=2))
    np.testing.assert_allclose(sd, [[0.2, 0.1], [0.9, 0.1]], rtol=0.35)
    np.testing.assert_allclose(noise[:, 0, 1] / sd.prod(axis=1), -0.8, atol=0.15)
    assert_same_in_pyomo_and_in_a_file(hybrid, [4.0], tmp_path)


def test_a_known_sd_for_each_row_gives_weighted_least_squares():
    x, sd = np.array([1.0, 2, 2, 3, 4]), np.array([0.01, 1, 0.02, 0.5, 2])
    y, precision = 2 * x + sd * [1, -1, 0.5, 1.5, -0.7], np.sum((x / sd) ** 2)
    for given in (sd, {"y": list(sd)}, pd.DataFrame({"y": sd})):
        options = {"priors": {"k": (0, 5)}, "discrepancy": False, "noise_sd": given}
        k = bo.calibrate(lambda x, k: k * x, {"x": x}, {"y": y}, **options).draws["k"]
        assert k.mean() == pytest.approx(np.sum(x * y / sd**2) / precision, abs=0.08 * precision**-0.5)
        assert k.std() == pytest.approx(precision**-0.5, rel=0.06)


def test_a_drifting_sweep_is_not_promised_to_repeat():
    X = pd.DataFrame({"x": np.linspace(0.1, 4, 60)})
    hybrid = bo.calibrate(
        uptake, X, {"y": uptake(X["x"]) + drifting_noise(60, 0.8, np.random.default_rng(0))}, **UPTAKE
    )
    assert hybrid.predict(X).std["y"].mean() > 0.08
    assert "drifting sensor" in str(hybrid)


@pytest.mark.parametrize("positive", [False, True])
def test_wild_values_are_named_and_give_the_fit_without_them(positive):
    wild = {104: -999, 105: -999, 120: 10 * CLEAN["y"][120]}
    spoiled, gaps = (
        CLEAN.assign(y=CLEAN["y"].mask(CLEAN.index.isin(wild), other)) for other in (pd.Series(wild), np.nan)
    )
    hybrid, expected = (bo.calibrate(uptake, SWEEP, Y, positive=positive, **UPTAKE) for Y in (spoiled, gaps))
    assert list(hybrid.report().suspect_rows) == list(wild)
    assert "Rows 104, 105, 120" in str(hybrid)
    medians = [model.predict(SWEEP).quantile(0.5) for model in (hybrid, expected)]
    np.testing.assert_allclose(*medians, atol=0.02)
    np.testing.assert_allclose(hybrid.report().best_fit, expected.report().best_fit, rtol=1e-5)


def test_a_gp_names_wild_values_unless_told_to_keep_them(tmp_path):
    spoiled = CLEAN.assign(y=CLEAN["y"].mask(CLEAN.index == 120, 5.0))
    gp, trusting = bo.fit_gp(SWEEP, spoiled), bo.fit_gp(SWEEP, spoiled, robust=False)
    assert (gp.suspect_rows, trusting.suspect_rows) == ([120], [])
    assert gp.predict(SWEEP).mean["y"][120] == pytest.approx(2.21, abs=0.1)
    assert_same_in_pyomo_and_in_a_file(gp, [1.3], tmp_path)


@pytest.mark.parametrize(
    "feature",
    [
        lambda x: 1.0 * (x > 3.4),
        lambda x: np.exp(-(((x - 2) / 0.25) ** 2)),
        lambda x: 2 * np.exp(10 * (x - 4)),
    ],
    ids=["step", "peak", "runaway"],
)
def test_a_real_feature_is_not_taken_for_wild_values(feature):
    hybrid = bo.calibrate(uptake, SWEEP, CLEAN.add(feature(SWEEP["x"]), axis=0), **UPTAKE)
    assert not hybrid.record.wild.any()


def hybrid_of(X, Y):
    return bo.calibrate(uptake, X, Y, **UPTAKE)


@pytest.mark.parametrize("fit", [hybrid_of, bo.fit_gp])
def test_a_wild_last_row_leaves_the_mean_alone_and_widens_the_interval_from_there_on(fit, tmp_path):
    model, clean = fit(SWEEP, CLEAN.mask(SWEEP.set_axis(["y"], axis=1) == 4, 4)), fit(SWEEP[:-1], CLEAN[:-1])
    at = {"x": [2, 3.6, 4, 4.5]}
    found, expected = model.predict(at, noise=False), clean.predict(at, noise=False)
    np.testing.assert_allclose(found.mean[:3], expected.mean[:3], atol=0.03)
    np.testing.assert_allclose(found.std[:2], expected.std[:2], rtol=0.3)
    assert (found.quantile(0.95)["y"][2:] > 4).all()
    assert "row 129 may be real" in str(model)
    together = model.response_covariance(np.array([[[4.4], [4.5]]])).mean(axis=0)[0, 0]
    np.testing.assert_allclose(together, found.std["y"][3] ** 2, rtol=0.05)
    assert_same_in_pyomo_and_in_a_file(model, [3.95], tmp_path)


def test_the_intervals_reach_an_odd_row_beyond_the_others_and_a_repeat_is_believed():
    for X, wild in (({"x": [4.1, 4.1]}, 0), ({"x": [4.8]}, 1)):
        hybrid = hybrid_of(SWEEP, CLEAN).update(X, {"y": [5.0, 5.05][: len(X["x"])]})
        assert hybrid.record.wild.sum() <= wild
        assert hybrid.predict(X).quantile(0.95)["y"].min() > 4.5


@pytest.mark.parametrize("fit", [hybrid_of, bo.fit_gp])
def test_an_update_shrugs_off_a_wild_row(fit):
    model = fit(SWEEP, CLEAN)
    for value in (-999, 2.6):
        updated = model.update({"x": [2.0]}, {"y": [value]})
        np.testing.assert_allclose(updated.predict(SWEEP).mean, model.predict(SWEEP).mean, atol=0.03)
        assert "holds a value far from all the others" in str(updated)


def test_a_wild_value_on_a_slope_is_not_borne_out_by_rows_further_up():
    X = pd.DataFrame(np.random.default_rng(0).uniform(size=(40, 2)), columns=["s", "t"])
    y = 3 * X["s"] + np.sin(2 * X["t"]) + np.random.default_rng(1).normal(0, 0.02, 40)
    for row in ((X - 0.5) ** 2).sum(axis=1).nsmallest(4).index:
        assert bo.fit_gp(X, {"y": y.mask(y.index == row, y + 0.3)}).suspect_rows == [row]


def test_the_onset_of_a_rise_is_not_taken_for_noise():
    x = np.linspace(0.2, 4, 15)
    lower, upper = bo.fit_gp({"x": x}, {"y": np.maximum(0, x - 3.5)}).predict({"x": 4}).interval(0.99)
    assert lower.iloc[0, 0] < 0.5 < upper.iloc[0, 0]


def test_codes_count_as_gaps_however_many_they_are():
    Y = CLEAN.assign(y=CLEAN["y"].mask(CLEAN.index % 3 == 0, -999.0))
    hybrid = bo.calibrate(uptake, SWEEP, Y, discrepancy=False, **UPTAKE)
    assert list(hybrid.report().suspect_rows) == list(range(102, 130, 3))
    assert hybrid.draws["K"].median() == pytest.approx(1, abs=0.15)


def test_a_short_run_that_differs_is_kept_and_a_gp_can_continue_it():
    X = pd.DataFrame(
        {"x": [*np.tile(np.linspace(0.5, 4, 5), 4), 1.5, 2], "batch": np.repeat(list("ABCDE"), 5)[:22]}
    )
    Y = {
        "y": uptake(X["x"]) * np.where(X["batch"] == "E", 0.7, 1)
        + np.random.default_rng(0).normal(0, 0.02, 22)
    }
    gp = bo.fit_gp(X, Y, runs=X["batch"])
    assert gp.suspect_rows == []
    assert gp.predict({"x": 2}, run="E").mean.iloc[0, 0] == pytest.approx(1.4, abs=0.08)


def test_a_text_column_gives_each_level_its_own_discrepancy():
    X = SWEEP.assign(catalyst=np.resize(["Pt", "Pd", "Ni"], 30))
    hybrid = bo.calibrate(uptake, X, CLEAN.add(0.5 * (X["catalyst"] == "Pd"), axis=0), **UPTAKE)
    means = hybrid.predict({"x": [2, 2, 2], "catalyst": ["Ni", "Pd", "Pt"]}).mean["y"]
    np.testing.assert_allclose(means, [2, 2.5, 2], atol=0.08)


def test_a_learned_gp_serves_as_a_hybrid_models_discrepancy(tmp_path):
    gp = bo.fit_gp(SWEEP, CLEAN.sub(SWEEP["x"], axis=0))
    hybrid = bo.HybridModel(
        lambda x, k: {"w": k, "y": k * x}, draws={"k": [1.0] * 8}, discrepancy=gp, noise_variance=4.0
    )
    own, expected = hybrid.predict(SWEEP), gp.predict(SWEEP)
    np.testing.assert_allclose(own.mean["y"], expected.mean["y"] + SWEEP["x"])
    np.testing.assert_allclose(own.std, expected.std.assign(w=2.0)[["w", "y"]])
    assert_same_in_pyomo_and_in_a_file(hybrid, [1.3], tmp_path)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"varies": "v"}, bo.ModelError, "needs runs="),
        ({"varies": ["rate"], "runs": [0] * 30}, bo.ModelError, "varies names 'rate'"),
        ({"discrepancy": ["rate"]}, bo.ModelError, "discrepancy names 'rate'"),
        ({"discrepancy": 2}, bo.ModelError, "True, False or a list"),
        ({"runs": [0] * 30, "method": "sequential"}, bo.ModelError, "no runs"),
        ({"runs": [0, 1]}, bo.DataError, "each of its 30 rows"),
        ({"noise_sd": [0.1] * 3}, bo.DataError, "each of its 30 rows"),
        ({"noise_sd": [0.1] * 29 + [0]}, bo.DataError, "is 0.0 in row 129"),
    ],
)
def test_bad_options_are_named(options, error, message):
    with pytest.raises(error, match=message):
        bo.calibrate(uptake, SWEEP, CLEAN, **UPTAKE, **options)
