"""The controller with its estimator: hidden states, gaps, offsets, restarts, and models of every kind."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest

import bhmopt as bo
from tests.control.helpers import known, scalar_system, tank_plant
from tests.dynamic_plants import CSTR


def lab(TH, TS, Q):
    return {"TH": TH + 0.05 * (21 - TH) + 0.04 * Q, "TS": TS + 0.3 * (TH - TS)}


LAB = bo.System(
    lab,
    states={"TH": (None, 55), "TS": None},
    inputs={"Q": (0, 100)},
    dt=5,
    measurements=lambda TS: {"T1": TS},
)
NOISE = {"sensor_noise": {"T1": 0.2}, "process_noise": {"TH": 0.05}}
HEAT = {"horizon": 8, "stage_cost": lambda T1: (T1 - 60) ** 2}


def lab_plant(state, inputs, rng):
    following = lab(**state, **inputs)
    return following | {"TH": following["TH"] + rng.normal(0, 0.05)}


@pytest.mark.parametrize("estimator", ["ekf", "mhe"])
def test_a_limit_on_a_hidden_state_keeps_the_margin_of_the_kalman_filter(estimator):
    from scipy.linalg import solve_discrete_are

    mpc = bo.ScenarioTreeMPC(LAB, estimator=estimator, **NOISE, **HEAT)
    run = bo.simulate(mpc, lab_plant, {"TH": 21, "TS": 21}, steps=50, noise={"T1": 0.2})
    prior = solve_discrete_are(
        np.array([[0.95, 0.3], [0, 0.7]]), np.array([[0], [1]]), np.diag([0.05**2, 0]), 0.04
    )
    assert not run["violated"].any()
    assert (run["TH_estimate"] - run["TH"])[5:].abs().max() < 0.4
    assert mpc.plan["TH"][1] == pytest.approx(55 - 3 * np.sqrt(prior[0, 0]), abs=2e-3)


def test_an_unsampled_measurement_is_predicted_and_its_uncertainty_grows():
    mpc = bo.ScenarioTreeMPC(LAB, **NOISE, **HEAT)
    mpc.reset(state={"TH": 40})
    steps = [mpc.step({"T1": reading}) for reading in (30.0, np.nan, None)]
    assert [step.ok for step in steps] == [True] * 3
    assert steps[0].state == pytest.approx({"TH": 40, "TS": 30})
    assert steps[1].state == pytest.approx(lab(40, 30, steps[0].inputs["Q"]))
    assert steps[2].state_std["TS"] > steps[1].state_std["TS"] > steps[0].state_std["TS"]


@pytest.mark.parametrize(
    ("lost", "status"), [(np.nan, "optimal"), ("Bad", "bad measurement"), (np.inf, "bad measurement")]
)
def test_one_missing_value_leaves_the_others_in_use(lost, status):
    system = bo.System(
        lambda T, c, u: {"T": 0.9 * T + u, "c": 0.5 * c},
        states={"T": (None, 60), "c": None},
        inputs={"u": (0, 10)},
        dt=1,
    )
    mpc = bo.ScenarioTreeMPC(system, horizon=3, stage_cost=lambda T: -T)
    assert mpc.step({"T": 55, "c": 1}).state_std == {"T": 0, "c": 0}
    step = mpc.step({"T": 64, "c": lost})
    assert (step.status, step.inputs["u"], step.state) == (
        status,
        pytest.approx(2.4),
        pytest.approx({"T": 64, "c": 0.5}),
    )


@pytest.mark.parametrize(
    "options", [{"bias_gain": 0.2}, {"offset_free": True}, {"sensor_noise": {"x": 0.01}}]
)
def test_a_nominal_controller_can_track_without_offset(options):
    def final(**options):
        mpc = bo.ScenarioTreeMPC(scalar_system(), horizon=4, stage_cost=lambda x: (x - 1) ** 2, **options)
        return bo.simulate(mpc, lambda s, i: {"x": 0.6 * s["x"] + 0.8 * i["u"] + 0.3}, {"x": 0}, steps=70)[
            "x"
        ].iloc[-1]

    assert final() > 1.2
    assert final(**options) == pytest.approx(1, abs=5e-3)


def climbing(predictor=None, **options):
    predictor = predictor or known(["x"], {"x": 0.02})
    return bo.ScenarioTreeMPC(
        scalar_system((None, 1)), predictor, **{"horizon": 3, "stage_cost": lambda x: (x - 3) ** 2} | options
    )


def pushed(state, inputs):
    return {"x": 0.5 * state["x"] + 0.9 * inputs["u"] + 0.3}


def test_a_history_brings_back_the_bias():
    run = bo.simulate(climbing(), pushed, {"x": 0}, steps=60)
    restarted = climbing()
    restarted.reset(history=run[:-1])
    assert restarted.step(run.iloc[-1]).inputs["u"] == pytest.approx(run["u"].iloc[-1], abs=1e-5)
    # The plant may have moved while the controller was away.
    restarted.reset(history=run[:-1])
    assert 0.85 < pushed({"x": 2}, restarted.step({"x": 2}).inputs)["x"] < 1


@pytest.mark.parametrize("options", [{}, {"update_every": 5}, {"estimator": "mhe"}])
def test_a_saved_controller_carries_on_as_the_original_does(options, tmp_path):
    rng = np.random.default_rng(0)
    network = bo.fit_affine(
        pd.DataFrame({"u": rng.uniform(-2, 2, 200)}), pd.DataFrame({"x": rng.normal(0, 0.1, 200)})
    )
    first, second = climbing(network, **options), climbing(network, **options)
    run = bo.simulate(first, pushed, {"x": 0}, steps=7)
    first.save(tmp_path / "state")
    second.restore(tmp_path / "state")
    state = pushed(run.iloc[-1], run.iloc[-1])
    for lost in (True, False, False, False, False):
        one, other = (mpc.step({"x": np.nan} if lost else state) for mpc in (first, second))
        assert other.inputs == pytest.approx(one.inputs, abs=1e-6)
        state = pushed(state, one.inputs)


def test_a_file_from_another_controller_is_refused_and_changes_nothing(tmp_path):
    other, mpc = climbing(horizon=4), climbing()
    other.step({"x": 0})
    other.save(tmp_path / "other")
    bo.HybridModel(lambda x, k: k * x, draws={"k": [1, 2]}).save(tmp_path / "model")
    (tmp_path / "cut").write_bytes((tmp_path / "other").read_bytes()[:500])
    for name, message in (("other", "horizon 4, not 3"), ("model", "HybridModel"), ("cut", "damaged")):
        with pytest.raises(bo.DataError, match=message):
            mpc.restore(tmp_path / name)
    assert mpc.step({"x": 0}).inputs["u"] == pytest.approx(0.94)


def test_a_study_is_the_same_on_threads():
    def study(executor):
        return bo.compare_controllers(
            {"a": climbing(), "b": climbing(branches=1)},
            tank_plant,
            {"x": 0},
            runs=10,
            steps=3,
            noise={"x": 0.02},
            executor=executor,
        ).runs

    with ThreadPoolExecutor(4) as pool:
        pd.testing.assert_frame_equal(study(pool), study(None), check_exact=True)


@pytest.mark.parametrize(
    "mismatch", [None, known(["h"], {"h": 0.01}), bo.FixedScenarios({"drain": [0.9, 1.1]})]
)
def test_algebraic_variables_give_the_plan_of_the_explicit_model(mismatch):
    shared = {
        "states": {"h": (0, 3)},
        "inputs": {"q": (0, 3)},
        "parameters": {"drain": 1.0},
        "dt": 0.5,
        "continuous": True,
    }
    implicit = bo.System(
        lambda h, q, out, drain: {"h": q - out, "out": out**3 == drain * (h + 1)},
        algebraic={"out": 1.0},
        **shared,
    )
    explicit = bo.System(lambda h, q, drain: {"h": q - (drain * (h + 1)) ** (1 / 3)}, **shared)
    plans = []
    for system, limit in (
        (implicit, lambda out: out <= 1.4),
        (explicit, lambda h, drain: (drain * (h + 1)) ** (1 / 3) <= 1.4),
    ):
        mpc = bo.ScenarioTreeMPC(
            system,
            mismatch,
            horizon=4,
            stage_cost=lambda h: (h - 2) ** 2,
            constraints=limit,
            move_penalty=0.1,
        )
        assert mpc.step({"h": 1.0}).ok
        plans.append(mpc.plan[["h", "q"]].to_numpy())
    assert plans[0] == pytest.approx(plans[1], abs=3e-3, nan_ok=True)
    assert 1.4 < plans[0][:, 0].max() < 1.4**3 / 0.9 - 1 + 1e-6


def test_a_pyomo_model_brings_its_constraints():
    import pyomo.environ as pyo
    from pyomo.dae import ContinuousSet, DerivativeVar

    def build():
        m = pyo.ConcreteModel()
        m.t = ContinuousSet(bounds=(0, 1))
        m.h, m.q = pyo.Var(m.t, bounds=(0, 3), initialize=1), pyo.Var(m.t, bounds=(0, 3), initialize=1)
        m.out, m.dh = pyo.Var(m.t, bounds=(0, 1.2), initialize=1), DerivativeVar(m.h)
        m.valve = pyo.Constraint(m.t, rule=lambda m, t: m.out[t] ** 2 + m.out[t] ** 3 == 2 * m.h[t])
        m.balance = pyo.Constraint(m.t, rule=lambda m, t: m.dh[t] == m.q[t] - m.out[t])
        m.pump = pyo.Constraint(m.t, rule=lambda m, t: m.q[t] ** 2 <= 2.25)
        return m

    tank = bo.System.from_pyomo(build, states={"h": "h"}, inputs={"q": "q"}, dt=0.5)
    mpc = bo.ScenarioTreeMPC(tank, horizon=6, stage_cost=lambda h: (h - 2) ** 2)
    run = bo.simulate(
        mpc, lambda s, i: {"h": tank.integrate(np.array([[s["h"], i["q"]]]))[0, 0]}, {"h": 1.0}, steps=8
    )
    assert run["ok"].all()
    assert (run["q"].max(), run["h"].max()) == pytest.approx((1.5, (1.2**2 + 1.2**3) / 2), abs=1e-3)


@pytest.mark.parametrize(("branches", "nodes"), [(None, 9), (3, 25)])
def test_a_learned_system_needs_nothing_else(branches, nodes):
    learned = CSTR.identify(CSTR.runs(3, 0)[0])
    mpc = bo.ScenarioTreeMPC(
        learned,
        horizon=8,
        stage_cost=lambda feed, T: -feed + 0.01 * (T - 345) ** 2,
        constraints=lambda c: c <= 0.8,
        branches=branches,
    )

    def plant(state, inputs):
        for _ in range(10):
            state = {name: state[name] + 0.01 * rate for name, rate in CSTR.truth(**state, **inputs).items()}
        return state

    run = bo.simulate(mpc, plant, {"c": 0.6, "T": 345}, steps=25, noise=CSTR.noise)
    assert run["ok"][5:].all()
    assert 0.3 < run["c"].max() <= 0.8
    assert len(mpc.plan) == nodes
    assert mpc.plan["c"][1:4].std() > 0


@pytest.mark.parametrize(("pump", "ok"), [(0.0, True), (0.001, False)])
def test_a_limit_of_zero_needs_a_margin_only_if_the_physics_can_cross_it(pump, ok):
    system = bo.System(
        lambda A, B, u: {"A": 0.8 * A + u, "B": B + 0.01 * A - pump},
        states=dict.fromkeys("AB", (0, None)),
        inputs={"u": (0, 1)},
        measurements=["A"],
        dt=1,
    )
    mpc = bo.ScenarioTreeMPC(system, horizon=4, stage_cost=lambda A: (A - 1) ** 2, sensor_noise={"A": 0.01})
    mpc.reset(state={"B": 0})
    step = mpc.step({"A": 0})
    assert (step.ok, step.inputs["u"]) == (ok, pytest.approx(1, abs=0.02))
