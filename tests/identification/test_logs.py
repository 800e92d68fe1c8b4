"""Logs as plants really write them."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from scipy.optimize import least_squares
from scipy.signal import lfilter

import bhmopt as bo
from tests.identification.lags import PRIORS, TRUE, lag, lag_log, plain_fit


def assert_true_values(learned, rel=0.03):
    assert learned.report().best_fit.to_dict() == pytest.approx(TRUE, rel=rel)


def test_the_plain_fit_is_least_squares():
    log = lag_log()

    def residuals(theta):
        return (
            lag().with_parameters(dict(zip(TRUE, theta, strict=True))).simulate({"x": 0}, log)["x"] - log["x"]
        )

    exact, learned = least_squares(residuals, [2, 4]), plain_fit(log, initial={"x": 0})
    errors = np.sqrt(np.diag(np.linalg.inv(exact.jac.T @ exact.jac)) * np.mean(exact.fun**2))
    assert learned.report().best_fit.to_numpy() == pytest.approx(exact.x, rel=2e-3)
    assert learned.report().standard_error.to_numpy() == pytest.approx(errors, rel=0.05)
    assert learned.draws.std().to_numpy() == pytest.approx(errors, rel=0.1)


@pytest.mark.parametrize("delay", [0, 3])
def test_uneven_stamps_missing_readings_and_dead_time(delay):
    rng = np.random.default_rng(delay)
    log = lag_log(np.cumsum([0, *rng.uniform(0.2, 3, 99)]), delay=delay, noise=0.005)
    log.loc[rng.random(100) < 0.3, "x"] = np.nan
    assert_true_values(plain_fit(log, lag(delays={"u": delay})), rel=0.01)


def test_row_order_dates_and_inputs_logged_only_on_change_give_the_clean_result():
    log = lag_log()
    clean = plain_fit(log)
    messy = log.assign(u=log["u"].where(log["u"].diff() != 0), t=pd.to_datetime(60 * log["t"], unit="s"))
    messy = messy.sample(frac=1, random_state=0)
    learned = plain_fit(messy, lag(time_unit="min"))
    assert learned.draws.mean().to_numpy() == pytest.approx(clean.draws.mean().to_numpy(), rel=1e-6)
    pd.testing.assert_frame_equal(learned.predict(messy).mean, clean.predict(log).mean.loc[messy.index])


def test_an_outage_in_which_the_input_moved_does_no_harm():
    assert_true_values(plain_fit(lag_log(range(160), noise=0.005).drop(index=range(60, 98))), rel=0.01)


@pytest.mark.parametrize("discrepancy", [True, False])
def test_wild_readings_are_named_and_ignored(discrepancy):
    log = lag_log().rename(index=lambda row: f"r{row}")
    wild = {"r0": -999, "r20": 0.3, "r45": 1e6, "r46": 1e6, "r79": 9}
    dirty = log.assign(x=log["x"].add(pd.Series(wild), fill_value=0))
    learned = plain_fit(dirty, discrepancy=discrepancy)
    assert learned.report().suspect_rows == list(wild)
    assert "'r45'" in repr(learned)
    assert_true_values(learned)
    assert learned.noise.sensor == pytest.approx([0.02], rel=0.3)
    assert (learned.predict(dirty, steps=1).mean["x"] - log["x"])[2:].abs().max() < 0.1


@pytest.mark.parametrize("stuck_at", [-999, 0, 31.4])
def test_a_sensor_that_fails_for_a_while_is_ignored(stuck_at):
    log, system = lag_log(), lag(measurements=lambda x: {"y": x + 20})
    learned = plain_fit(log.assign(y=(log["x"] + 20).mask(log.index.isin(range(30, 42)), stuck_at)), system)
    assert learned.report().suspect_rows == list(range(30, 42))
    assert_true_values(learned)


@pytest.mark.parametrize(("after", "named"), [([0, 0, 0], [40, 41, 42]), ([4.2, 3, 1.5], [])])
def test_a_surprise_that_dies_away_is_no_fault(after, named):
    log = lag_log(range(400), noise=0.0)
    errors = np.random.default_rng(0).normal(size=len(log))
    errors[39:46] = [0, 9, 8, 7, *after]
    assert plain_fit(log.assign(x=log["x"] + 0.02 * errors)).suspect_rows == named


def test_without_robust_every_reading_counts_in_the_fit_and_in_predictions():
    log = lag_log()
    log.loc[40, "x"] += 3
    learned = plain_fit(log, robust=False)
    assert not learned.suspect_rows
    assert learned.noise.sensor == pytest.approx([3 / np.sqrt(80)], rel=0.1)
    assert not learned.update(log.assign(x=log["x"] + 0.01)).suspect_rows
    coded = log.assign(x=log["x"].mask(log.index == 3, -999))
    assert learned.predict(coded, steps=0).mean["x"][3] < -10
    assert plain_fit(log).predict(coded, steps=0).mean["x"][3] == pytest.approx(log["x"][3], abs=0.1)


def test_a_long_log_whose_early_part_is_idle_is_learned_from_the_rest():
    rng = np.random.default_rng(0)
    u, x = np.append(np.zeros(2100), rng.random(220).repeat(10)), [0.0]
    for held in u[:-1]:
        x.append(0.8 * x[-1] + held**2)
    log = pd.DataFrame({"u": u, "x": rng.normal(x, 0.02)})
    system = bo.System(
        lambda x, u, gain: 0.8 * x + gain * u,
        states={"x": None},
        inputs={"u": (0, 1)},
        parameters={"gain": 1},
        dt=1,
    )
    free = bo.identify(system, log[:4100], priors={"gain": (0.1, 3)}).predict(log[4100:])
    assert (free.mean["x"] - x[4100:]).std() < 0.02
    assert free.cdf(log[["x"]][4100:])["x"].between(0.05, 0.95).mean() > 0.85
    assert np.sqrt(free.variance["parameters"]["x"]).mean() < 0.06


def test_a_long_log_that_the_physics_cannot_follow_is_learned():
    rng = np.random.default_rng(0)
    u = rng.random(430).repeat(10)
    x = lfilter([0, 1], [1, -0.8], u + 1) + rng.normal(0, 0.02, len(u))
    log = pd.DataFrame({"u": u, "x": x})
    system = bo.System(lambda x, u: 0.8 * x + u, states={"x": None}, inputs={"u": (0, 1)}, dt=1)
    free = bo.identify(system, log[:4100]).predict(log[4100:])
    assert np.sqrt(np.mean((free.mean["x"] - x[4100:]) ** 2)) < 0.05


def test_with_nothing_to_learn_the_noise_is_fitted():
    log = lag_log()
    learned = plain_fit(log, lag().with_parameters(TRUE), priors={}, initial={"x": 0})
    assert learned.noise.sensor == pytest.approx([0.02], rel=0.2)
    assert learned.predict(log).std["x"].to_numpy() == pytest.approx(learned.noise.sensor[0])


def test_a_batchs_hidden_charge_is_found_whatever_its_units():
    system = bo.System(
        lambda A, B, u, k: {"A": -k * u * A, "B": 1e-4 * k * u * A},
        states={"A": None, "B": None},
        inputs={"u": (0, 2)},
        parameters={"k": 1},
        measurements=["B"],
        dt=0.2,
        continuous=True,
    )
    time = 0.2 * np.arange(30)
    log = {"u": np.ones(30), "B": np.random.default_rng(0).normal(2 * (1 - np.exp(-0.7 * time)), 0.01)}
    learned = bo.identify(system, log, priors={"k": (0.1, 3)}, discrepancy=False)
    assert learned.predict(log, states=True).mean["A"][0] == pytest.approx(2e4, rel=0.02)


def test_units_do_not_change_the_answer():
    log = lag_log(range(40))
    scaled = log.assign(t=3600 * log["t"], u=1e-3 * log["u"], x=1e5 * log["x"])
    priors = {"gain": (0.5e8, 5e8), "tau": (1800, 72_000)}
    one = bo.identify(lag(), log, priors=PRIORS, time="t").predict(log)
    other = bo.identify(lag(inputs={"u": (0, 1e-3)}, dt=3600), scaled, priors=priors, time="t").predict(
        scaled
    )
    assert other.mean.to_numpy() / 1e5 == pytest.approx(one.mean.to_numpy(), abs=1e-4)
    assert other.std.to_numpy() / 1e5 == pytest.approx(one.std.to_numpy(), rel=0.01)


def test_feedback_with_no_dither_gives_a_finding_and_bands_that_hold_another_policy():
    system = bo.System(lambda x, u: 1.05 * x + 0.6 * u, states={"x": (-1, 1)}, inputs={"u": (-2, 2)}, dt=1)

    def closed_loop(rows, dither):
        rng, x, log = np.random.default_rng(0), 0.0, []
        for _ in range(rows):
            y = x + rng.normal(0, 0.01)
            log.append({"x": y, "u": rng.normal(-y, dither)})
            x = 1.1 * x + 0.5 * log[-1]["u"] + rng.normal(0, 0.05)
        return pd.DataFrame(log)

    blind, dithered = closed_loop(300, 0), closed_loop(150, 0.8)
    learned = bo.identify(system, blind)
    assert "cannot identify the effect of 'u'" in repr(learned)
    plan = learned.predict({"x": [0.0, 0.0], "u": [2.0, 2.0]})
    assert abs(plan.mean["x"][1] - 1.0) < 2 * plan.std["x"][1] > 0.4
    assert not bo.identify(system, dithered).report().findings


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"priors": {"k": (0, 1)}}, bo.ModelError, "priors names 'k'"),
        ({"discrepancy": ["k"]}, bo.ModelError, "discrepancy must be"),
        ({"initial": {"y": 0}}, bo.DataError, "initial names 'y'"),
        ({"initial": {"x": (2, 1)}}, bo.ModelError, r"initial\['x'\] must be"),
        ({"initial": {"x": stats.norm(0, -1)}}, bo.ModelError, r"initial\['x'\] must be"),
        ({"initial": {"x": "gain"}}, bo.ModelError, "has a prior"),
        ({"initial": {"x": "start"}}, bo.DataError, "lacks the column 'start'"),
        ({"runs": "t"}, bo.DataError, "fewer than two readings"),
        ({"log": lag_log().drop(columns="x")}, bo.DataError, "lacks the measurement 'x'"),
        ({"log": lag_log().assign(u=np.nan)}, bo.DataError, "'u' of log has no value"),
        ({"log": lag_log(np.arange(20) * 1e6)}, bo.LimitError, "units of dt"),
        ({"log": lag_log(np.arange(20) * 1.5), "system": lag(continuous=False)}, bo.DataError, "whole steps"),
    ],
)
def test_bad_input_is_named(options, error, words):
    with pytest.raises(error, match=words):
        plain_fit(**{"log": lag_log()} | options)


def test_cross_validation_leaves_out_whole_runs_and_scores_no_warm_up():
    log = pd.concat([lag_log(range(30), seed=seed).assign(run=seed) for seed in range(2)], ignore_index=True)
    options = {"priors": PRIORS, "time": "t", "runs": "run"}
    result = bo.cross_validate(lag(), log, warm_up=5, **options)
    scored = result.predictions.loc[("physics", "x")]
    assert list(scored.index) == [*range(5, 30), *range(35, 60)]
    held_out = plain_fit(log[:30], runs="run").predict(log[30:], warm_up=5)
    assert scored["mean"].loc[35:].to_numpy() == pytest.approx(held_out.mean["x"].loc[35:].to_numpy())
    assert result.helps == {"x": False}


def test_a_stuck_sensor_is_named_and_does_not_take_the_model_over():
    system, new = lag(measurements=lambda x: {"x": x, "twice": 2 * x}), lag_log(seed=1)
    learned = plain_fit(lag_log(range(40)).assign(twice=1.0), system, discrepancy=True)
    assert any("'twice' never change" in finding for finding in learned.report().findings)
    assert (learned.predict(new).mean["x"] - new["x"]).std() < 0.1


def test_an_outage_does_not_widen_an_integrators_bands():
    system = bo.System(
        lambda x, u, K: x + K * (u - 0.5), states={"x": None}, inputs={"u": (0, 1)}, parameters={"K": 1}, dt=1
    )
    log = lag_log(range(60))
    log["x"] = np.random.default_rng(0).normal(system.simulate({"x": 0}, log)["x"], 0.02)
    whole, cut = (
        bo.identify(system, rows, priors={"K": (0, 5)}, time="t").predict(log).std["x"].mean()
        for rows in (log, log.drop(index=range(20, 36)))
    )
    assert cut < 2 * whole
