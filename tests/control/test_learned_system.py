"""The controller on a model from `bo.identify`: its expansion, a stated risk, and updates from the run."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import bhmopt as bo
from benchmarks.closed_loop import Controller, identified
from benchmarks.closed_loop_peers import Simulator
from benchmarks.closed_loop_plants import BUILDING, NEUTRALISER
from bhmopt.control.planning.treatments import Fixed, Tightened

SYSTEM = bo.System(
    lambda x, u, gain: {"x": 0.6 * x + gain * u},
    states={"x": (None, 2)},
    inputs={"u": (0, 2)},
    parameters={"gain": 1.0},
    dt=1,
)


def plant(state, inputs, rng, gain=1.2):
    upset = 0.7 * state["upset"] + rng.normal(0, 0.03)
    return {"x": 0.6 * state["x"] + gain * inputs["u"] - 0.2 * inputs["u"] ** 2 + upset, "upset": upset}


@pytest.fixture(scope="module")
def learned():
    rng, state, rows = np.random.default_rng(0), {"x": 1.0, "upset": 0.0}, []
    for u in np.repeat(rng.uniform(0, 2, 40), 5):
        rows.append({"x": rng.normal(state["x"], 0.03), "u": u})
        state = plant(state, {"u": u}, rng)
    return bo.identify(SYSTEM, pd.DataFrame(rows), priors={"gain": (0.5, 2)})


def test_the_expansion_gives_the_plan_of_the_whole_learned_error(learned, monkeypatch):
    def plan():
        mpc = bo.ScenarioTreeMPC(learned, horizon=5, stage_cost=lambda x, u: 0.7 * u - 0.5 * x)
        mpc.step({"x": 0.5})
        return mpc.plan[["x", "u"]][:5].to_numpy()

    expanded = plan()
    monkeypatch.setattr(Tightened, "_hold", Fixed._hold)
    assert expanded == pytest.approx(plan(), abs=0.03)


def test_a_reading_passes_a_limit_about_as_often_as_the_stated_risk(learned):
    mpc = bo.ScenarioTreeMPC(learned, horizon=3, stage_cost=lambda x: -x, risk=0.1)
    run = bo.simulate(mpc, plant, {"x": 1.0, "upset": 0.0}, steps=400, noise={"x": 0.03})
    assert run["violated"].mean() <= 0.1
    assert 0.03 < (run["x_measured"] > 2).mean() <= 0.13


@pytest.mark.filterwarnings("error:The controller keeps")
def test_updates_learn_from_the_run_and_survive_a_restart(learned, tmp_path):
    def controller():
        goal = {"stage_cost": lambda x, goal: (x - goal) ** 2, "parameters": {"goal": 0.0}}
        return bo.ScenarioTreeMPC(learned, horizon=3, update_every=30, **goal)

    mpc, rng, state, rows = controller(), np.random.default_rng(1), {"x": 1.0, "upset": 0.0}, []
    for k in range(33):
        reading = {"x": rng.normal(state["x"], 0.03)}
        step = mpc.step(reading, parameters={"goal": 1 + 0.5 * np.sin(k)} if k < 25 else None)
        rows.append(reading | step.inputs)
        state = plant(state, step.inputs, rng, gain=1.3)
    by_hand = learned.update(pd.DataFrame(rows[:30])).system.parameters["gain"]
    assert mpc.system.parameters["gain"] == by_hand != learned.system.parameters["gain"]
    assert state["x"] == pytest.approx(1 + 0.5 * np.sin(24), abs=0.15)

    mpc.save(tmp_path / "state")
    restarted = controller()
    restarted.restore(tmp_path / "state")
    assert restarted.step(reading).inputs == pytest.approx(mpc.step(reading).inputs, abs=1e-3)
    mpc.reset()
    assert mpc.system.parameters["gain"] == learned.system.parameters["gain"]


def test_a_failed_update_leaves_the_controller_running(learned, monkeypatch):
    def fail(*_):
        raise bo.FitError("No fit.")

    monkeypatch.setattr(bo.HybridSystem, "update", fail)
    mpc = bo.ScenarioTreeMPC(learned, horizon=3, stage_cost=lambda x: -x, update_every=1)
    mpc.step({"x": 1.0})
    with pytest.warns(UserWarning, match="keeps its model.*No fit"):
        assert mpc.step({"x": 1.8}).inputs["u"] > 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"risk": 0.1, "multiplier": 2}, "one or the other"),
        ({"risk": 0.7}, "between 0 and 0.5"),
        ({"update_every": 5, "time_limit": 1}, "time_limit"),
    ],
)
def test_options_that_clash_are_refused(learned, options, message):
    with pytest.raises(bo.ModelError, match=message):
        bo.ScenarioTreeMPC(learned, horizon=3, stage_cost=lambda x: -x, **options)


def test_a_model_without_its_log_cannot_be_updated(learned):
    with pytest.raises(bo.ModelError, match="did not save"):
        bo.ScenarioTreeMPC(replace(learned, recipe=None), horizon=3, stage_cost=lambda x: -x, update_every=5)


def test_a_steep_part_of_the_model_does_not_throw_the_valve_shut():
    tank = Simulator(NEUTRALISER)
    controller = Controller(NEUTRALISER, *identified(NEUTRALISER, tank.step_tests(0)))
    for seed in (101, 102):
        log, score = tank.run(controller, seed, 60)
        assert (score.violations, log["base"].diff()[20:].abs().max() < 2.5) == (0, True)


def test_the_margin_of_a_measured_state_holds_the_doubt_about_a_transient():
    """The morning's preheating ends in a fall that the log has hardly shown, straight to the limit."""
    house = Simulator(BUILDING)
    log = house.step_tests(1)
    (model,) = identified(BUILDING, log)
    controller = Controller(BUILDING, model)
    assert house.run(controller, 101, 58)[1].violations == 0
    # The wall is in no limit, but its band must still hold the errors that the air's sensor cannot show.
    whole = model.predict(log[["time", "air", "P", "outside", "sun"]], steps=0, states=True).std["wall"]
    assert controller.steps[-1].state_std["wall"] == pytest.approx(np.sqrt(np.mean(whole**2)), rel=0.3)


def test_a_short_log_keeps_a_wider_margin_for_the_doubt_about_its_sensor(learned):
    def planned(readings):
        model = replace(learned, uncertainty=replace(learned.uncertainty, readings=readings))
        mpc = bo.ScenarioTreeMPC(model, horizon=3, stage_cost=lambda x: -x)
        mpc.step({"x": 1.9})
        return mpc.plan["x"].iloc[1]

    added = ((2 - planned(50)) ** 2 - (2 - planned(np.inf)) ** 2) / 3**2
    assert added == pytest.approx(3 * np.sqrt(2 / 50) * learned.noise.sensor[0] ** 2, rel=0.2)


def test_a_move_that_only_widens_its_own_margin_is_not_chased():
    tank = Simulator(NEUTRALISER)
    controller = Controller(NEUTRALISER, *identified(NEUTRALISER, tank.step_tests(2)))
    for seed in (101, 103):
        log, score = tank.run(controller, seed, 16)
        assert (score.violations, log["base"].min() > 13) == (0, True)
