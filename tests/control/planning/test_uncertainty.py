"""Each kind of uncertainty along the horizon: noise, a predictor's own error, and parameters."""

import numpy as np
import pandas as pd
import pyomo.environ as pyo
import pytest
from scipy.optimize import minimize_scalar

import bhmopt as bo
from bhmopt.control.planning.evidence import Evidence
from bhmopt.control.reduction import reduced
from tests.control.helpers import known

IDLE = {"u": (0, 1e-9)}


def test_fresh_noise_grows_as_a_random_walk():
    system = bo.System(lambda x, u: {"x": x + u}, states={"x": None}, inputs=IDLE, dt=1)
    mpc = bo.ScenarioTreeMPC(
        system, known(["x"], {"x": 0.1}), horizon=9, terminal_cost=lambda x: x, bias_gain=0
    )
    mpc.step({"x": 0})
    assert mpc.plan.groupby("stage")["x"].max().to_numpy() == pytest.approx(
        0.3 * np.sqrt(range(10)), abs=1e-6
    )


def test_sensor_noise_is_not_planned_for_as_a_drift():
    rng = np.random.default_rng(0)
    system = bo.System(
        lambda h, u: {"h": h + 0.02 * (u - 0.5)}, states={"h": (0, 2)}, inputs={"u": (0, 1)}, dt=1
    )
    u = 0.5 + 0.3 * np.cos(np.arange(1500) / 120) + rng.uniform(-0.2, 0.2, 1500)
    h = 1 + np.r_[0, np.cumsum(0.02 * (u[:-1] - 0.5))] + rng.normal(0, 0.02, 1500)
    error = bo.fit_affine(*system.mismatch(pd.DataFrame({"h": h, "u": u})))
    mpc = bo.ScenarioTreeMPC(system, error, horizon=30, stage_cost=lambda h: (h - 1.7) ** 2)
    run = bo.simulate(
        mpc, lambda s, i: {"h": s["h"] + 0.02 * (i["u"] - 0.5)}, {"h": 1.7}, steps=40, noise={"h": 0.02}
    )
    assert (run["ok"].all(), run["h"].to_numpy()) == (True, pytest.approx(1.7, abs=0.05))


def rate_error(A, k):
    return {"A": -(k - 0.1) * A, "B": (k - 0.1) * A}


@pytest.mark.parametrize("noise", [True, False])
def test_a_posterior_persists_along_its_branch_and_conserves_what_it_conserves(noise):
    k = np.random.default_rng(0).normal(0.11, 0.01, 500)
    hybrid = bo.HybridModel(rate_error, draws=pd.DataFrame({"k": k}), noise_variance=4e-4)
    system = bo.System(
        lambda A, B, u: {"A": 0.9 * A + u, "B": B + 0.1 * A}, states=dict.fromkeys("AB"), inputs=IDLE, dt=1
    )
    mpc = bo.ScenarioTreeMPC(system, hybrid, horizon=20, terminal_cost=lambda B: -B, noise=noise)
    mpc.step({"A": 1.0, "B": 0.0})
    expected = 1 - (1 - k.mean() - np.array([-3, 0, 3]) * k.std()) ** 20
    assert np.sort(mpc.plan["B"][-3:]) == pytest.approx(expected, abs=3e-3)
    assert (mpc.plan["A"] + mpc.plan["B"]).to_numpy() == pytest.approx(1, abs=1e-6)


@pytest.mark.parametrize(("sign", "margin"), [(1, 0.0), (-1, 0.6)])
def test_a_limit_gets_the_margin_that_the_correlation_calls_for(sign, margin):
    draws = pd.DataFrame({"k": [0.1, -0.1]})
    opposed = bo.HybridModel(lambda u, k: {"a": k + 0 * u, "b": -k}, draws=draws, inputs=["u"])
    system = bo.System(lambda u: {"a": u, "b": 0}, states=dict.fromkeys("ab"), inputs={"u": (-5, 5)}, dt=1)
    for branches in (1, 3, "corners"):
        mpc = bo.ScenarioTreeMPC(
            system,
            opposed,
            horizon=1,
            terminal_cost=lambda a: -a,
            constraints=lambda a, b: a + sign * b <= 1,
            branches=branches,
        )
        assert mpc.step({"a": 0, "b": 0}).inputs["u"] == pytest.approx(1 - margin, abs=1e-5)


@pytest.mark.parametrize("options", [{"branches": 1}, {"branches": 3}, {"robust_horizon": 0}])
@pytest.mark.parametrize("rate_limits", [{}, {"u": 0.3}])
def test_a_cart_keeps_a_reserve_to_brake_against_a_steady_push(options, rate_limits):
    def cart(x, v, u, push=0.0):
        return {"x": x + 0.1 * v + 0.005 * (u + push), "v": v + 0.1 * (u + push)}

    system = bo.System(
        cart, states={"x": (None, 1), "v": None}, inputs={"u": (-1, 1)}, dt=0.1, rate_limits=rate_limits
    )
    draws = pd.DataFrame({"push": [0.1, -0.1]})
    pushed = bo.HybridModel(lambda v, push: {"x": 0.005 * push + 0 * v, "v": 0.1 * push}, draws=draws)
    mpc = bo.ScenarioTreeMPC(
        system, pushed, horizon=20, stage_cost=lambda x: (x - 1.2) ** 2, bias_gain=0, **options
    )
    run = bo.simulate(mpc, lambda s, i: cart(**s, **i, push=0.25), {"x": -1, "v": 0}, steps=40)
    assert 0.9 < run["x"].max() <= 1


def test_a_few_draws_stand_for_a_posterior():
    rng = np.random.default_rng(0)
    draws = pd.DataFrame({"k": rng.lognormal(0, 0.2, 2000), "n": rng.normal(1, 0.1, 2000)})
    hybrid = bo.HybridModel(lambda x, k, n: k * x**n, draws=draws, noise_variance=0.01)
    few, x = reduced(hybrid, np.array([[0.5], [4.0]])), rng.uniform(0.5, 4, (50, 1))
    whole, part = hybrid.moments(x), few.moments(x)
    std = np.sqrt(whole.model_covariance[:, 0])
    assert len(few.weights) <= 12
    assert np.abs((part.mean - whole.mean) / std).max() < 0.05
    assert np.sqrt(part.model_covariance[:, 0]) == pytest.approx(std, rel=0.05)


GAINS = pd.DataFrame({"gain": [1.0, 0.5, 2.0]}, index=["usual", "weak", "strong"])


def geared(limit=None, continuous=False):
    law = (
        (lambda x, u, gain: {"x": gain * u - x})
        if continuous
        else (lambda x, u, gain: {"x": 0.5 * x + gain * u})
    )
    return bo.System(
        law,
        states={"x": (None, limit)},
        inputs={"u": (0, 2)},
        parameters={"gain": 7},
        dt=1,
        continuous=continuous,
    )


@pytest.mark.parametrize("continuous", [False, True])
@pytest.mark.parametrize("robust_horizon", [1, 2])
def test_parameters_persist_along_their_branch(continuous, robust_horizon):
    system = geared(1, continuous)
    mpc = bo.ScenarioTreeMPC(
        system, bo.FixedScenarios(GAINS), horizon=4, robust_horizon=robust_horizon, stage_cost=lambda x: -x
    )
    first = mpc.step({"x": 0}).inputs["u"]
    plan = mpc.plan
    assert first == pytest.approx(0.5 / (1 - np.exp(-1)) if continuous else 0.5, abs=1e-3)
    parents, children = plan.loc[plan["parent"][1:]], plan[1:]
    reached = system.advance(np.c_[parents[["x", "u"]], children["gain"]])
    assert children["x"].to_numpy() == pytest.approx(reached[:, 0], abs=1e-6)
    late = (children["stage"] > robust_horizon).to_numpy()
    assert children["gain"][late].tolist() == parents["gain"][late].tolist()


def test_parameters_and_upsets_share_a_table_and_its_probabilities():
    table, probabilities = GAINS.assign(x=[0, 0.3, -0.1]), np.array([0.6, 0.3, 0.1])
    scenarios = bo.FixedScenarios(table, probabilities=probabilities)
    mpc = bo.ScenarioTreeMPC(
        geared(), scenarios, horizon=1, terminal_cost=lambda x, gain: (x - 1) ** 2 / gain
    )
    best = minimize_scalar(
        lambda u: probabilities @ ((table["gain"] * u + table["x"] - 1) ** 2 / table["gain"])
    ).x
    assert mpc.step({"x": 0}).inputs["u"] == pytest.approx(best, abs=1e-6)
    with pytest.raises(bo.DataError, match="'gain' takes its values from the scenarios"):
        mpc.step({"x": 0}, parameters={"gain": 1})
    with pytest.raises(bo.ModelError, match="'gian'"):
        bo.ScenarioTreeMPC(geared(), bo.FixedScenarios({"gian": [1]}), horizon=1, terminal_cost=lambda x: x)


def test_a_violation_names_its_branch():
    table = bo.FixedScenarios(GAINS.assign(x=[0, 0, 3.0]))
    for mismatch, branch in ((table, "strong"), (known(["x"], {"x": 1.0}), "+3 sd"), (None, None)):
        step = bo.ScenarioTreeMPC(geared(1), mismatch, horizon=1, terminal_cost=lambda x: x).step({"x": 4})
        assert (step.violations[0].branch, f"on branch {branch!r}" in step.message) == (branch, bool(branch))


def test_the_fallback_is_safe_for_every_parameter():
    mpc = bo.ScenarioTreeMPC(
        geared(1), bo.FixedScenarios(GAINS), horizon=4, stage_cost=lambda x: -x, terminal_cost=lambda x: -x
    )
    x = 0.0
    for reading in (0.0, np.nan, np.nan, np.nan):
        x = 0.5 * x + 2 * mpc.step({"x": reading}).inputs["u"]
        assert x <= 1 + 1e-6


def test_a_violation_now_is_not_bought_with_a_larger_one_later():
    # The input cools at once, and heats three times as much a step later.
    system = bo.System(
        lambda T, stored, u: {"T": 1.1 - u + 3 * stored, "stored": u},
        states={"T": (None, 1), "stored": None},
        inputs={"u": (0, 1)},
        dt=1,
    )
    mpc = bo.ScenarioTreeMPC(system, horizon=6, stage_cost=lambda T: 0 * T)
    assert mpc.step({"T": 1, "stored": 0}).inputs["u"] == pytest.approx(0, abs=1e-6)


@pytest.mark.parametrize(
    "wall",
    [
        lambda x: pyo.exp(10 * (x - 1)),
        lambda x: ((x + 1) / 0.8) ** 20,
        lambda x: 1e6 * bo.maximum(x - 1, 0) ** 2,
    ],
)
def test_a_steep_wall_far_from_the_set_point_does_not_slow_the_loop(wall):
    system = bo.System(
        lambda x, u: {"x": 0.9 * x + 0.1 * u}, states={"x": (-3, 3)}, inputs={"u": (-10, 10)}, dt=1
    )
    mpc = bo.ScenarioTreeMPC(system, horizon=10, stage_cost=lambda x: (x + 1) ** 2 + wall(x))
    run = bo.simulate(mpc, lambda s, i: {"x": 0.9 * s["x"] + 0.1 * i["u"]}, {"x": 0.0}, steps=10)
    assert (run["ok"].all(), run["x"][6:].to_numpy()) == (True, pytest.approx(-1, abs=0.02))


@pytest.mark.parametrize(("power", "unit"), [(0.5, 1), (0.5, 1e-4), (1.5, 1e3)])
def test_tanks_can_run_empty(power, unit):
    def rates(h1, h2, q):
        first, second = ((h / unit) ** power for h in (h1, h2))
        return {"h1": unit * (q - first), "h2": unit * (first - second)}

    system = bo.System(
        rates,
        states=dict.fromkeys(["h1", "h2"], (0, 6 * unit)),
        inputs={"q": (0, 2.2)},
        dt=0.3,
        continuous=True,
    )

    def plant(state, inputs):
        return dict(
            zip(state, system.integrate(np.array([[*state.values(), inputs["q"]]]))[0].clip(0), strict=True)
        )

    mpc = bo.ScenarioTreeMPC(system, horizon=12, stage_cost=lambda h2: (h2 / unit - 0.3) ** 2)
    run = bo.simulate(mpc, plant, {"h1": 0.0, "h2": 3.0 * unit}, steps=25)
    assert (run["ok"].all(), run["h2"].iloc[-1] / unit) == (True, pytest.approx(0.3, abs=0.01))


@pytest.mark.parametrize("unit", [1, 1e-4])
def test_a_distance_can_reach_zero(unit):
    system = bo.System(
        lambda x, y, u, v: {"x": x + unit * u, "y": y + unit * v},
        states=dict.fromkeys("xy"),
        inputs=dict.fromkeys("uv", (-1, 1)),
        dt=1,
    )
    mpc = bo.ScenarioTreeMPC(
        system, horizon=8, stage_cost=lambda x, y: pyo.sqrt((x - 3 * unit) ** 2 + (y - unit) ** 2)
    )
    run = bo.simulate(
        mpc,
        lambda s, i: {"x": s["x"] + unit * i["u"], "y": s["y"] + unit * i["v"]},
        {"x": 0, "y": 0},
        steps=8,
    )
    assert run["ok"].all()
    assert run[["x", "y"]][4:].to_numpy() / unit == pytest.approx(np.tile([3, 1], (5, 1)), abs=1e-3)


@pytest.mark.parametrize("goal", [0.0, 0.5])
def test_margins_that_explode_beyond_a_narrow_log_do_not_shake_the_plant(goal):
    def plant(state, inputs, rng):
        return {"x": 1.1 * state["x"] + 0.5 * inputs["u"] + rng.normal(0, 0.05)}

    system = bo.System(
        lambda x, u: {"x": 1.05 * x + 0.6 * u}, states={"x": (-1, 1)}, inputs={"u": (-2, 2)}, dt=1
    )
    rng, rows = np.random.default_rng(0), [{"x": 0.0, "u": 0.0}]
    for _ in range(500):
        x = plant(rows[-1], rows[-1], rng)["x"]
        rows.append({"x": x, "u": rng.normal(-x, 0.03)})
    error = bo.fit_affine(*system.mismatch(pd.DataFrame(rows)))
    mpc = bo.ScenarioTreeMPC(system, error, horizon=8, stage_cost=lambda x: (x - goal) ** 2)
    run = bo.simulate(mpc, plant, {"x": 0.0}, steps=12)
    assert run["x"][4:].to_numpy() == pytest.approx(goal, abs=0.25)


def test_the_evidence_is_that_of_a_normal_mean_and_ends_far_away():
    steps, variance = np.ones((20, 1)), 1 / (1 / 4 + 20 / 0.5)
    evidence = Evidence(0 * steps, 3 * steps, 4 * steps, 0.5 * steps, np.ones(1))
    found = np.hstack(evidence.at(np.array([[0.0], [100.0]]), np.full((2, 1), 4.0)))
    assert found == pytest.approx(np.array([[variance * 60 / 0.5, variance], [0, 4]]))


def test_a_noisy_gauge_does_not_keep_a_store_from_a_set_point_beyond_its_log():
    def store(level, feed):
        return {"level": level + 0.25 * feed}

    rng, level, rows = np.random.default_rng(1), 40.0, []
    for _ in range(50):
        feed = np.clip((40 - level) / 20 + rng.uniform(-2, 2), -2, 2)
        for _ in range(15):
            rows.append({"level": rng.normal(level, 1), "feed": feed})
            level = store(level, feed)["level"]
    system = bo.System(store, states={"level": (0, 90)}, inputs={"feed": (-2, 2)}, dt=1)
    error = bo.fit_affine(*system.mismatch(pd.DataFrame(rows)))
    mpc = bo.ScenarioTreeMPC(system, error, horizon=15, stage_cost=lambda level: (level - 65) ** 2)
    run = bo.simulate(mpc, lambda s, i: store(**s, **i), {"level": 55.0}, steps=50, noise={"level": 1})
    assert run["level"][35:].mean() == pytest.approx(65, abs=2)
    assert "limit violated" not in set(run["status"])


@pytest.mark.parametrize("curvature", [0.0, 0.01])
def test_a_margin_narrows_where_the_plant_has_been_watched(curvature):
    def plant(state, inputs, rng):
        beyond = max(state["x"] - 1, 0)
        return {"x": 0.5 * state["x"] + inputs["u"] + curvature * beyond**2 + rng.normal(0, 0.02)}

    rng = np.random.default_rng(0)
    X = pd.DataFrame({"x": rng.uniform(-1, 1, 300), "u": rng.uniform(-1, 1, 300)})
    error = bo.fit_affine(X, pd.DataFrame({"x": rng.normal(0, 0.02, 300)}))
    system = bo.System(lambda x, u: {"x": 0.5 * x + u}, states={"x": (None, 4)}, inputs={"u": (-3, 3)}, dt=1)
    mpc = bo.ScenarioTreeMPC(system, error, horizon=4, stage_cost=lambda x: (x - 5) ** 2)
    runs = pd.concat(bo.simulate(mpc, plant, {"x": 0.0}, steps=40, seed=seed) for seed in range(3))
    unwatched = 3 * error.predict(pd.DataFrame({"x": [3.9], "u": [1.9]})).std.iloc[0, 0]
    assert runs["violated"].sum() <= 1
    assert 4 - runs.loc[runs.index > 20, "x"].mean() < 0.1 < unwatched / 1.5
