"""The controller on predictors: treatments, margins, lags, and the jet."""

import numpy as np
import pandas as pd
import pytest

import bhmopt as bo
from models import plasma_jet_plant as jet
from tests.control.helpers import JET, JET_TREE, known, scalar_system

CLIMB = {"horizon": 3, "stage_cost": lambda x: -x, "terminal_cost": lambda x: -x, "move_penalty": 0}


@pytest.mark.parametrize("treatment", ["linearized", "embedded"])
@pytest.mark.parametrize(
    "options", [{}, {"branches": 5}, {"branches": 1}, {"robust_horizon": 0}, {"branches": "corners"}]
)
def test_the_plan_holds_on_a_curved_mismatch_with_three_sigma_to_spare(treatment, options):
    predictor = known(["u"], {"x": 0.01}, lambda u: [2 * u**3])
    mpc = bo.ScenarioTreeMPC(scalar_system((None, 1)), predictor, treatment=treatment, **CLIMB, **options)
    for x in (0.0, -3.0, 4.0):
        mpc.reset()
        step = mpc.step({"x": x})
        u = step.inputs["u"]
        assert (step.ok, 0.5 * x + u + 2 * u**3) == (True, pytest.approx(0.97, abs=1e-3))


def test_an_optimum_that_only_the_mismatch_curves_is_found():
    predictor = known(["u"], {"x": 0.01}, lambda u: [-(u**2)])
    mpc = bo.ScenarioTreeMPC(scalar_system(), predictor, **CLIMB)
    run = bo.simulate(mpc, lambda s, i: {"x": 0.5 * s["x"] + i["u"] - i["u"] ** 2}, {"x": 0}, steps=10)
    assert run["ok"].all()
    assert run["u"].to_numpy()[5:] == pytest.approx(0.5, abs=0.05)


def pair(nominal, states, **options):
    return bo.System(nominal, states=dict.fromkeys("ab") | states, inputs={"u": (-5, 5)}, dt=1, **options)


NOISY_PAIR = known(["u"], {"a": 0.1, "b": 0.1})
PUSH = {"horizon": 4, "stage_cost": lambda a: -a, "terminal_cost": lambda a: -a, "move_penalty": 0}


def test_a_limit_on_a_difference_gets_its_margin():
    system = pair(lambda u: {"a": u, "b": 0}, {})
    mpc = bo.ScenarioTreeMPC(system, NOISY_PAIR, constraints=lambda a, b: a - b <= 1, **PUSH)
    assert mpc.step({"a": 0, "b": 0}).inputs["u"] == pytest.approx(0.4)
    mpc = bo.ScenarioTreeMPC(system, NOISY_PAIR, constraints=lambda a, b: a + b <= 1, **PUSH)
    assert mpc.step({"a": 0, "b": 0}).inputs["u"] == pytest.approx(0.4)


def test_so_does_a_difference_that_the_dynamics_or_B_d_make():
    delayed = pair(lambda a, b, u: {"a": u, "b": 0, "gap": a - b}, {"gap": (None, 1)})
    B_d = pd.DataFrame({"a": [1, 0, 1], "b": [0, 1, -1]}, index=["a", "b", "gap"])
    direct = pair(lambda u: {"a": u, "b": 0, "gap": u}, {"gap": (None, 1)}, B_d=B_d)
    for system in (delayed, direct):
        step = bo.ScenarioTreeMPC(system, NOISY_PAIR, **PUSH).step({"a": 0, "b": 0, "gap": 0})
        assert step.inputs["u"] == pytest.approx(0.4)


@pytest.mark.parametrize("treatment", ["linearized", "embedded"])
def test_a_mismatch_with_lags(treatment):
    def plant(state, inputs):
        x = 0.5 * state["x"] + inputs["u"] + 0.4 * state["u1"] - 0.3 * state["x2"]
        return {"x": x, "u1": inputs["u"], "x1": state["x"], "x2": state["x1"]}

    predictor = known(["x", "u_lag1", "x_lag2"], {"x": 0.01}, lambda x, u1, x2: [0.4 * u1 - 0.3 * x2])
    mpc = bo.ScenarioTreeMPC(scalar_system((None, 1)), predictor, treatment=treatment, **CLIMB)
    run = bo.simulate(mpc, plant, {"x": -1.4, "u1": -0.8, "x1": -1.4, "x2": -1.4}, steps=8)
    assert run["x"].to_numpy()[1:] == pytest.approx(0.97, abs=1e-5)


def test_frozen_scenarios_are_the_papers():
    predictor = known(["x"], {"x": 0.1}, lambda x: [0.2 * x])
    mpc = bo.ScenarioTreeMPC(
        scalar_system(), predictor, treatment="frozen", mismatch_bounds={"x": 0.6}, **CLIMB
    )
    for x, points, probabilities in [
        (1, [0.2, 0.5, -0.1], [0.963, 0.0185, 0.0185]),
        (2, [0.4, 0.6, 0.1], [1 / 3] * 3),
    ]:
        mpc.step({"x": x})
        assert [p.value for p in mpc.model.mismatch.values()] == pytest.approx(points * 3)
        assert mpc.plan["probability"][1:4].tolist() == pytest.approx(probabilities, abs=1e-4)


def test_a_fine_grid_matches_the_online_frozen_controller():
    predictor = known(["x", "u"], {"x": 0.05}, lambda x, u: [0.1 * x * u], {"x": (-2, 2), "u": (-2, 2)})
    grid = bo.ScenarioGrid(predictor, points=201)

    def plant(state, inputs):
        return {"x": 0.5 * state["x"] + inputs["u"] * (1 + 0.1 * state["x"])}

    online, tabled = (
        bo.simulate(
            bo.ScenarioTreeMPC(scalar_system((None, 1)), p, treatment="frozen", **CLIMB),
            plant,
            {"x": -1},
            steps=8,
        )
        for p in (predictor, grid)
    )
    assert tabled["u"].to_numpy() == pytest.approx(online["u"].to_numpy(), abs=3e-3)
    with pytest.raises(bo.ModelError, match="frozen"):
        bo.ScenarioTreeMPC(scalar_system(), grid, **CLIMB)


def jet_run(mpc, start=jet.START, steps=40):
    return bo.simulate(mpc, jet.plant, start, steps=steps, noise=jet.NOISE)


def test_the_default_holds_the_jets_limits_and_the_frozen_scheme_does_not(jet_network):
    mpc, rng = bo.ScenarioTreeMPC(JET, jet_network, **JET_TREE), np.random.default_rng(0)
    for start in (jet.START, jet.steady_state(1.5, 3), jet.random_start(rng), jet.random_start(rng)):
        run = jet_run(mpc, start)
        assert run["ok"].all()
        assert not run["violated"].any()
        assert run["Ts"][10:].mean() > 41.5
    assert jet_run(bo.ScenarioTreeMPC(JET, jet_network, treatment="frozen", noise=False, **JET_TREE))[
        "violated"
    ].any()


def test_the_jet_cools_at_once_from_far_beyond_its_limits(jet_network):
    run = jet_run(bo.ScenarioTreeMPC(JET, jet_network, **JET_TREE), jet.steady_state(8, 1), steps=6)
    assert run.loc[0, ["P", "q", "status"]].tolist() == [
        pytest.approx(1.5),
        pytest.approx(6),
        "limit violated",
    ]
    assert not run["violated"][3:].any()


def test_the_dose_settles_at_its_target(jet_network):
    mpc = bo.ScenarioTreeMPC(JET, jet_network, **JET_TREE | {"terminal_cost": lambda dose: (dose - 0.1) ** 2})
    run = jet_run(mpc, steps=70)
    assert run["ok"].all()
    assert run["dose"].iloc[-1] == pytest.approx(0.1, rel=0.03)


def test_the_embedded_network_gives_the_linearised_inputs(jet_network):
    tree = JET_TREE | {"horizon": 3, "robust_horizon": 1, "move_penalty": 0.05}
    inputs = [
        bo.ScenarioTreeMPC(JET, jet_network, treatment=treatment, **tree)
        .step(jet.START | {"Ts": 41}, applied={"P": 5, "q": 3})
        .inputs
        for treatment in ("linearized", "embedded")
    ]
    assert inputs[0] == pytest.approx(inputs[1], abs=0.03)


def test_a_gp_works_in_place_of_the_network(jet_data):
    X, Y = (table[::20] for table in jet_data)
    run = jet_run(bo.ScenarioTreeMPC(JET, bo.fit_gp(X, Y, seed=0), **JET_TREE), steps=25)
    assert run["ok"].all()
    assert not run["violated"].any()
    assert run["Ts"][10:].mean() > 41


@pytest.mark.parametrize(
    ("predictor", "options", "message"),
    [
        (known(["y"], {"x": 1}), {}, "'y'"),
        (known(["x"], {"y": 1}), {}, "'y'"),
        (pd.DataFrame({"x": [0]}), {}, "FixedScenarios"),
        (known(["x"], {"x": 1}), {"branches": 2}, "odd"),
        (known(["x"], {"x": 1}), {"mismatch_bounds": {"x": 1}}, "mismatch_bounds"),
        (known(["x"], {"x": 1}), {"update_every": 5}, "cannot be updated"),
        (known(["x"], {"x": 1}), {"risk": 0.1}, "calibrate_risk"),
        (known(["x"], {"x": 1}), {"risk": 0.1, "sensor_noise": {"x": 1}}, "would not hold"),
    ],
)
def test_unusable_predictors_and_options_are_refused(predictor, options, message):
    with pytest.raises(bo.ModelError, match=message):
        bo.ScenarioTreeMPC(scalar_system(), predictor, **CLIMB, **options)
