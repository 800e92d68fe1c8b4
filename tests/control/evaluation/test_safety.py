"""Calibrated risk, monitoring, the filter, simulation and studies."""

from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import bhmopt as bo
from models.plasma_jet_plant import generate_log
from tests.control.helpers import JET, JET_TREE, known, scalar_system, tank_plant

LIMITED = scalar_system((None, 1))
NOISY = known(["x"], {"x": 0.05}, bounds={"x": (-1, 0.5)})


def climbing(predictor=NOISY, **options):
    return bo.ScenarioTreeMPC(LIMITED, predictor, horizon=2, stage_cost=lambda x: (x - 3) ** 2, **options)


def disturbed(std, offset=0.0, since=0):
    def plant(state, inputs, rng):
        count = state.get("count", 0)
        change = offset * (count >= since) + rng.normal(0, std)
        return {"x": 0.5 * state["x"] + inputs["u"] + change, "count": count + 1}

    return plant


def held_out(errors):
    return pd.DataFrame({"x": np.zeros(len(errors))}), pd.DataFrame({"x": errors})


def test_the_multiplier_is_the_conformal_order_statistic():
    X, Y = held_out(0.05 * np.arange(1, 100) * (-1) ** np.arange(99))
    assert bo.calibrate_risk(NOISY, 0.1, X, Y).multipliers["x"] == pytest.approx(90)
    per_run = bo.calibrate_risk(NOISY, 0.1, X, Y, steps=10)
    assert (per_run.multipliers["x"], per_run.risk_per_run(10)) == pytest.approx((99, 0.1))
    with pytest.raises(bo.DataError, match=r"199 held-out rows, and there are 99, which support 0\.01"):
        bo.calibrate_risk(NOISY, 0.005, X, Y)


def test_a_network_brings_its_own_held_out_rows(jet_network):
    risk = bo.ScenarioTreeMPC(JET, jet_network, risk=0.05, **JET_TREE).risk
    X, Y = JET.mismatch(generate_log(3000, seed=5), states=["Ts", "Tg"])
    fresh = jet_network.predict(X)
    misses = (Y - fresh.mean).abs() > fresh.std * pd.Series(risk.multipliers)
    # From 370 reserved rows, the share varies by about 0.012 from fit to fit.
    assert 0.02 < misses.any(axis=1).mean() < 0.075
    with pytest.raises(bo.DataError, match="held-out rows"):
        bo.ScenarioTreeMPC(JET, jet_network, risk=1e-6, **JET_TREE)


def test_the_stated_risk_holds_for_an_overconfident_predictor():
    risk = bo.calibrate_risk(NOISY, 0.2, *held_out(np.random.default_rng(0).normal(0, 0.2, 2000)))
    calibrated, trusting = (
        bo.simulate(climbing(widen=False, **options), disturbed(0.2), {"x": 0}, steps=200)["violated"].mean()
        for options in ({"risk": risk}, {})
    )
    assert 0.02 < calibrated <= 0.1 < trusting


def test_the_bias_estimate_removes_an_offset():
    run = bo.simulate(climbing(), disturbed(0, offset=0.04), {"x": 0}, steps=70)
    assert run["x"].iloc[[1, -1]].tolist() == pytest.approx([0.89, 0.85], abs=1e-3)
    assert run["data_distance"].iloc[-1] == pytest.approx(0.35 / 1.5, abs=1e-3)


def test_the_tree_widens_only_when_coverage_drops():
    calm, rough, unguarded = (
        bo.simulate(climbing(widen=widen), disturbed(std), {"x": 0}, steps=120)
        for std, widen in ((0.05, True), (0.2, True), (0.2, False))
    )
    assert (calm["tree_widening"] == 1).all()
    assert rough["tree_widening"][20:].median() == pytest.approx(4, rel=0.2)
    assert rough["violated"].mean() < 0.03 < 0.12 < unguarded["violated"].mean()
    assert unguarded["tree_coverage"].iloc[-1] < 0.7 < 0.95 < rough["tree_coverage"].iloc[-1]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("reading", [-1e3, 1e300, np.nan])
@pytest.mark.parametrize("options", [{}, {"sensor_noise": {"x": 0.04}}])
def test_one_wild_reading_does_not_poison_later_steps(reading, options):
    mpc, state, states = climbing(**options), {"x": 0.85}, []
    for number in range(40):
        state = tank_plant(state, mpc.step({"x": reading} if number == 5 else state).inputs)
        states.append(state["x"])
    assert max(states[6:]) <= 1
    assert states[-1] > 0.83


def test_the_filter_gives_back_the_sensors_margin_but_for_a_reserve():
    total = np.sqrt(0.02**2 + 0.1**2 * 1.25)
    plain, filtered = (
        bo.simulate(mpc, disturbed(0.02), {"x": 0}, steps=200, noise={"x": 0.1})
        for mpc in (climbing(known(["x"], {"x": total}), **o) for o in ({}, {"sensor_noise": {"x": 0.1}}))
    )
    assert not filtered["violated"].any()
    assert 1 - plain["x"][10:].mean() == pytest.approx(3 * total, rel=0.05)
    # The filter errs by 0.04 in a step, and the reserve is 0.7 of the sensor's noise.
    assert 1 - filtered["x"][10:].mean() == pytest.approx(3 * np.hypot(0.04, 0.07), rel=0.1)


def test_stating_the_sensors_noise_leaves_room_for_a_change_that_it_hides():
    mpc = climbing(known(["x"], {"x": np.sqrt(0.01**2 + 0.1**2 * 1.25)}), sensor_noise={"x": 0.1})

    def knocked(state, inputs):
        return {"x": 0.5 * state["x"] + inputs["u"] + 0.16 * (state["k"] == 10), "k": state["k"] + 1}

    for seed in range(3):
        run = bo.simulate(mpc, knocked, {"x": 0, "k": 0}, steps=14, noise={"x": 0.1}, seed=seed)
        assert 0.85 < run["x"].max() < 1


def test_updating_the_network_learns_a_change_of_gain():
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"u": rng.uniform(-2, 2, 300)})
    network = bo.fit_affine(X, pd.DataFrame({"x": rng.normal(0, 0.01, 300)}))

    def error(**options):
        mpc = bo.ScenarioTreeMPC(
            scalar_system(),
            network,
            horizon=1,
            terminal_cost=lambda x, goal: (x - goal) ** 2,
            parameters={"goal": 0},
            move_penalty=0,
            **options,
        )
        run = bo.simulate(
            mpc,
            lambda s, i: {"x": 0.5 * s["x"] + 0.7 * i["u"]},
            {"x": 0},
            steps=60,
            parameters=lambda k: {"goal": np.sin(k)},
        )
        return (run["x"] - run["goal"].shift())[-15:].abs().max()

    assert error(update_every=10) < 0.2 * error()


def test_simulate_hides_hidden_states_and_stops_when_told():
    mpc = climbing()
    first, again, other = (
        bo.simulate(
            mpc, disturbed(0.05), {"x": 0, "count": 0}, steps=50, noise={"x": 0.01}, until=until, seed=seed
        )
        for until, seed in ((lambda count: count == 7, 0), (lambda state: state["count"] == 7, 0), (None, 1))
    )
    pd.testing.assert_frame_equal(first, again, check_exact=True)
    assert first["time"].tolist() == list(range(8))
    assert (first.attrs["finished"], other.attrs["finished"], len(other)) == (True, False, 51)
    assert (other["x_measured"] - other["x"]).std() == pytest.approx(0.01, rel=0.3)
    assert first["x"][1] != other["x"][1]


def study(executor=None):
    controllers = {"narrow": climbing(multiplier=1.0), "wide": climbing(multiplier=6.0)}
    return bo.compare_controllers(
        controllers,
        disturbed(0.05),
        lambda rng: {"x": rng.uniform(-1, 1)},
        runs=7,
        steps=4,
        executor=executor,
    )


def test_a_study_gives_exact_binomial_bounds():
    summary = study().summary
    count = summary.loc["narrow", "violating_runs"]
    assert 0 < count < 7
    interval = stats.binomtest(count, 7).proportion_ci(0.9)
    assert summary.loc["narrow", ["risk_per_run_low", "risk_per_run_high"]].tolist() == pytest.approx(
        interval
    )
    assert summary.loc["wide", ["risk_per_run_low", "risk_per_run_high"]].tolist() == pytest.approx(
        [0, 1 - 0.05 ** (1 / 7)]
    )
    assert summary["recursively_feasible"].tolist() == [7, 7]


def test_a_study_is_the_same_on_processes_and_on_dask():
    from distributed import Client

    expected = study().runs
    with ProcessPoolExecutor(2, get_context("spawn")) as pool:
        pd.testing.assert_frame_equal(study(pool).runs, expected, check_exact=True)
    with Client(n_workers=1, threads_per_worker=2, host="127.0.0.1", dashboard_address=None) as client:
        pd.testing.assert_frame_equal(study(client.get_executor()).runs, expected, check_exact=True)
