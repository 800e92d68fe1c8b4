import numpy as np
import pandas as pd
import pyomo.environ as pyo
import pytest

import bhmopt as bo


def cellar_run(zero, seed, estimator):
    """A wall cools a cellar, which must stay above `zero`. Only the air is measured."""
    rng = np.random.default_rng(seed)
    loss, night = rng.uniform(0.1, 0.3), zero - rng.uniform(3, 8)

    def law(air, wall, heat, outside):
        return {
            "air": air + 0.3 * (wall - air) + 0.2 * heat,
            "wall": wall + 0.2 * (air - wall) + loss * (outside - wall),
        }

    system = bo.System(
        law,
        states={"air": (zero, None), "wall": None},
        inputs={"heat": (0, 20)},
        parameters={"outside": zero + 4},
        measurements=["air"],
        dt=1,
    )
    mpc = bo.ScenarioTreeMPC(
        system, horizon=5, stage_cost=lambda heat: heat, sensor_noise={"air": 0.1}, estimator=estimator
    )
    return bo.simulate(
        mpc,
        lambda state, inputs: law(**state, **inputs, outside=night),
        {"air": zero + 2, "wall": zero + 1},
        steps=20,
        noise={"air": 0.1},
        parameters={"outside": night},
        seed=seed,
    )


@pytest.mark.parametrize(("seed", "estimator"), [(0, "ekf"), (1, "ekf"), (2, "mhe")])
def test_a_shift_of_a_states_zero_changes_nothing(seed, estimator):
    celsius = cellar_run(0.0, seed, estimator)
    assert celsius["heat"].max() > 1
    assert celsius["air"][5:].min() > 0
    for zero in (273.15, -np.random.default_rng(seed).uniform(10, 100)):
        shifted = cellar_run(zero, seed, estimator)
        assert (shifted["air"] - zero).to_numpy() == pytest.approx(celsius["air"], abs=5e-3)
        assert shifted[["status", "violated"]].equals(celsius[["status", "violated"]])


@pytest.mark.parametrize("estimator", ["ekf", "mhe"])
@pytest.mark.parametrize("floor", [0.0, 3.7])
def test_a_tank_may_drain_to_its_floor_wherever_that_is(floor, estimator):
    system = bo.System(
        lambda h, q: {"h": q - 0.5 * pyo.sqrt(h - floor)},
        states={"h": (floor, floor + 2)},
        inputs={"q": (0, 1)},
        dt=1,
        continuous=True,
    )

    def plant(state, inputs):
        return {"h": max(system.integrate(np.array([[state["h"], inputs["q"]]]))[0, 0], floor)}

    mpc = bo.ScenarioTreeMPC(
        system, horizon=4, stage_cost=lambda q: q, sensor_noise={"h": 0.05}, estimator=estimator
    )
    run = bo.simulate(mpc, plant, {"h": floor + 1}, steps=12, noise={"h": 0.05})
    assert run["ok"].all()
    assert run["q"].max() < 1e-4


def test_a_limit_that_the_physics_should_keep_is_defended_once_the_plant_crosses_it():
    system = bo.System(lambda x, u: {"x": 0.8 * x + u}, states={"x": (0, None)}, inputs={"u": (0, 1)}, dt=1)
    mpc = bo.ScenarioTreeMPC(system, horizon=4, stage_cost=lambda u: u, sensor_noise={"x": 0.01})
    run = bo.simulate(
        mpc, lambda s, u: {"x": 0.8 * s["x"] + u["u"] - 0.1}, {"x": 1}, steps=40, noise={"x": 0.01}
    )
    assert run["violated"].any()
    assert run["violated"].equals(run["x"] < 0)
    assert run["x"][20:].min() > 0


def leaky(leak):
    return lambda s, u: {"x": 0.8 * s["x"] + u["u"] - leak, "y": 0.5 * s["y"] + 0.5 * s["x"]}


@pytest.mark.parametrize("estimator", ["ekf", "mhe"])
@pytest.mark.parametrize(("sensor", "leak"), [("x", 0.015), ("y", 0.1)], ids=["within the noise", "hidden"])
def test_so_is_one_that_a_disturbance_takes_the_estimate_across(sensor, leak, estimator):
    system = bo.System(
        lambda x, y, u: leaky(0)({"x": x, "y": y}, {"u": u}),
        states={"x": (0, None), "y": None},
        inputs={"u": (0, 1)},
        measurements=[sensor],
        dt=1,
    )
    noise = {sensor: 0.02}
    mpc = bo.ScenarioTreeMPC(
        system, horizon=4, stage_cost=lambda u: u, sensor_noise=noise, estimator=estimator
    )
    run = bo.simulate(mpc, leaky(leak), {"x": 1, "y": 1}, steps=60, noise=noise)
    assert run["x"][45:].min() > 0


def test_a_learned_leak_is_allowed_for_before_the_plant_crosses():
    system = bo.System(lambda x, u: {"x": 0.8 * x + u}, states={"x": (0, None)}, inputs={"u": (0, 1)}, dt=1)
    rng = np.random.default_rng(0)
    inputs = np.repeat(rng.uniform(0, 0.4, 30), 6)
    levels = system.simulate({"x": 1}, pd.DataFrame({"u": inputs - 0.1}))["x"]
    learned = bo.identify(system, pd.DataFrame({"x": rng.normal(levels, 0.01), "u": inputs}))
    mpc = bo.ScenarioTreeMPC(learned, horizon=4, stage_cost=lambda u: u)
    run = bo.simulate(mpc, leaky(0.1), {"x": 1, "y": 0}, steps=20, noise={"x": 0.01})
    assert not run["violated"].any()


def test_wrong_kinetics_do_not_make_a_spent_reactant_a_violation():
    system = bo.System(
        lambda A, k: {"A": -k * A}, states={"A": (0, None)}, inputs={"k": (0.1, 0.5)}, dt=1, continuous=True
    )

    def plant(state, inputs):
        return {"A": state["A"] * np.exp(-2 * inputs["k"] / (1 + 2 * state["A"]))}

    rng, rows = np.random.default_rng(0), []
    for run in range(4):
        state = {"A": 1.0}
        for k in np.repeat(rng.uniform(0.1, 0.5, 4), 5):
            rows.append({"A": rng.normal(state["A"], 0.01), "k": k, "run": run})
            state = plant(state, {"k": k})
    learned = bo.identify(system, pd.DataFrame(rows), runs="run")
    mpc = bo.ScenarioTreeMPC(learned, horizon=5, stage_cost=lambda A: A)
    assert bo.simulate(mpc, plant, {"A": 1}, steps=20, noise={"A": 0.01})["ok"].all()


def oven(hottest, goal=90, named=True, **options):
    system = bo.System(
        lambda T, Q: {"T": 0.8 * T + Q},
        states={"T": (None, "hottest" if named else hottest)},
        inputs={"Q": (0, 20)},
        parameters={"hottest": hottest if named else 0, "goal": goal},
        dt=1,
    )
    return bo.ScenarioTreeMPC(system, horizon=4, stage_cost=lambda T, goal: (T - goal) ** 2, **options)


@pytest.mark.parametrize("named", [True, False])
def test_restore_keeps_new_limits_and_what_the_run_was_told(tmp_path, named):
    old, new = oven(80, named=named), oven(60, named=named)
    old.step({"T": 70}, parameters={"goal": 85})
    old.save(tmp_path / "run")
    new.restore(tmp_path / "run")
    with pytest.raises(bo.ModelError, match="no plan yet"):
        _ = new.plan
    step = new.step({"T": 59})
    assert step.parameters["goal"] == 85
    assert 0.8 * 59 + step.inputs["Q"] == pytest.approx(60)


def test_restore_refuses_to_choose_between_two_things_that_the_user_said(tmp_path):
    old = oven(80, process_noise={"T": 0.1})
    old.step({"T": 50}, parameters={"hottest": 75})
    old.save(tmp_path / "run")
    with pytest.raises(bo.DataError, match="'hottest' that would override"):
        oven(60, process_noise={"T": 0.1}).restore(tmp_path / "run")
    with pytest.raises(bo.DataError, match="process noise"):
        oven(80, process_noise={"T": 1.0}).restore(tmp_path / "run")


def test_a_parameter_among_the_readings_is_read_as_a_logs_column_is():
    mpc = oven(80)
    step = mpc.step({"T": 59, "hottest": 60})
    assert 0.8 * 59 + step.inputs["Q"] == pytest.approx(60)
    assert mpc.step({"T": 59, "hottest": np.nan}).parameters["hottest"] == 60
    assert mpc.step({"T": 59, "hottest": 70}, parameters={"hottest": 65}).parameters["hottest"] == 65
