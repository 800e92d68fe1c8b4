"""The controller on awkward problems and awkward calls."""

import copy
import logging
import pickle

import numpy as np
import pandas as pd
import pyomo.environ as pyo
import pytest

import bhmopt as bo
from tests.control.helpers import known, scalar_system, tank, tank_plant

LIMITED = scalar_system((None, 1))
NOISY = known(["x"], {"x": 0.05})
UPSETS = bo.FixedScenarios({"x": [0, 0.1]})


def climbing(system=LIMITED, mismatch=NOISY, **options):
    defaults = {"horizon": 3, "stage_cost": lambda x: (x - 3) ** 2}
    return bo.ScenarioTreeMPC(system, mismatch, **defaults | options)


@pytest.mark.parametrize(
    ("limits", "unit"),
    [((-1e4, 1e4), 1), ((-1e6, 1e6), 1), ((0, 1e9), 1), (None, 1e-6), (None, 1e6), ((0, None), 1e6)],
)
def test_input_limits_that_stand_for_none_do_not_blur_the_answer(limits, unit):
    system = bo.System(lambda x, u: tank(x, u / unit), states={"x": (None, 1)}, inputs={"u": limits}, dt=1)
    run = bo.simulate(
        climbing(system, stage_cost=lambda x, goal: (x - goal) ** 2, parameters={"goal": 0}),
        lambda state, inputs: tank(state["x"], inputs["u"] / unit),
        {"x": 0},
        steps=6,
        parameters=lambda number: {"goal": [0, 0, 0.5, 0.5, 3, 3, 3][number]},
    )
    assert run["ok"].all()
    assert run["x"].tolist() == pytest.approx([0, 0, 0, 0.5, 0.5, 0.85, 0.85], abs=0.015)


def test_move_penalty_keeps_to_the_declared_range():
    system = bo.System(tank, states={"x": (None, 1)}, inputs={"u": (-1e6, 1e6)}, dt=1)
    costs = {"stage_cost": None, "terminal_cost": lambda x: (x - 1) ** 2}
    mpc = climbing(system, horizon=1, move_penalty=4e12, **costs)
    assert mpc.step({"x": 0}, applied={"u": 0}).inputs["u"] == pytest.approx(0.5, abs=1e-5)


@pytest.mark.parametrize("goal", [0.45, 3, -3])
@pytest.mark.parametrize(
    "limit", [lambda a, b: (a - b) ** 2 <= 1, lambda a, b: abs(a - b) <= 1], ids=["square", "abs"]
)
def test_a_curved_limit_on_a_difference_holds_at_the_worst_corner(limit, goal):
    system = bo.System(lambda u: {"a": u, "b": 0}, states=dict.fromkeys("ab"), inputs={"u": (-5, 5)}, dt=1)
    noisy = known(["u"], {"a": 0.1, "b": 0.1})
    mpc = climbing(system, noisy, constraints=limit, stage_cost=lambda a: (a - goal) ** 2)
    step = mpc.step({"a": 0, "b": 0})
    assert (step.ok, step.inputs["u"]) == (True, pytest.approx(0.4 * np.sign(goal), abs=1e-5))


@pytest.mark.parametrize("scale", [1e-8, 1e8])
def test_any_names_and_any_scale_of_cost(scale):
    x, u = "Ts (degC)", "P [W], 'net'"
    system = bo.System(lambda **v: {x: 0.5 * v[x] + v[u]}, states={x: (0, 1)}, inputs={u: (-2, 2)}, dt=1)
    X, _ = system.mismatch(pd.DataFrame({x: [0.0, 1, 2], u: [1.0, 0, 1]}), lags=1)
    mpc = climbing(system, known(X, {x: 0.05}), stage_cost=lambda **v: scale * (v[x] - 3) ** 2)
    run = bo.simulate(mpc, lambda state, inputs: {x: 0.5 * state[x] + inputs[u]}, {x: 0.2}, steps=2)
    assert run[x].tolist() == pytest.approx([0.2, 0.85, 0.85])


def test_a_name_that_a_run_would_overwrite_is_refused():
    system = bo.System(lambda x, ok: tank(x, ok), states={"x": None}, inputs={"ok": (0, 1)}, dt=1)
    with pytest.raises(bo.ModelError, match="'ok'"):
        bo.simulate(climbing(system), tank_plant, {"x": 0}, steps=1)


@pytest.mark.parametrize(
    ("call", "name"),
    [
        ({"state": {}}, "'x'"),
        ({"state": {"x": "Bad"}}, "'x'"),
        ({"state": {"x": 0}, "applied": {"u": None}}, "'u'"),
    ],
)
def test_a_running_controller_falls_back_on_any_lost_reading(call, name):
    planned = climbing()
    planned.step({"x": 0})
    for mpc, expected in ((planned, planned.plan["u"][1:4].min()), (climbing(fallback={"u": -1}), -1)):
        step = mpc.step(**call)
        assert (step.status, step.inputs["u"], name in step.message) == ("bad measurement", expected, True)
        assert mpc.step({"x": 0}).ok


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("robust_horizon", [1, 2])
def test_following_the_last_plan_keeps_a_margin(sign, robust_horizon):
    options = {"constraints": lambda x: sign * x <= 1, "stage_cost": lambda x: (x - 3 * sign) ** 2}
    mpc, x = climbing(scalar_system(), horizon=4, robust_horizon=robust_horizon, **options), 0.0
    for reading in [0.0] + [np.nan] * 6:
        x = 0.5 * x + mpc.step({"x": reading}).inputs["u"]
        assert 0.5 < sign * x <= 0.85 + 1e-6


def test_a_lost_reading_does_not_leave_a_stale_lag():
    predictor = known(["x_lag1"], {"x": 0.01}, lambda x1: [0.4 * x1])
    mpc, (before, x) = climbing(mismatch=predictor), (-2.0, -2.0)
    mpc.reset(history={"x": -2.0, "u": -0.2})
    for number in range(4):
        u = mpc.step({"x": np.nan if number == 1 else x}).inputs["u"]
        before, x = x, 0.5 * x + u + 0.4 * before
        assert x <= 0.97 + 1e-6
    assert x == pytest.approx(0.97, abs=1e-4)


def test_history_supplies_lagged_parameters():
    predictor = known(["load_lag1"], {"x": 0.05}, lambda load: [load])
    mpc = climbing(scalar_system((None, 1), parameters={"load": 0}), predictor)
    mpc.reset(history=pd.DataFrame({"x": [0], "u": [0], "load": [0.5]}))
    assert mpc.step({"x": 0}).inputs["u"] == pytest.approx(0.35)


def test_a_step_that_raises_is_forgotten():
    system = bo.System(lambda x, u: {"x": pyo.log(x) + u}, states={"x": None}, inputs={"u": (0, 4)}, dt=1)
    mpc, fresh = (climbing(system, None, move_penalty=50.0) for _ in range(2))
    with pytest.raises(bo.SolveError):
        mpc.step({"x": -1}, applied={"u": 4})
    assert mpc.step({"x": 1}).inputs == pytest.approx(fresh.step({"x": 1}).inputs)


def test_an_input_that_the_user_fixed_survives_a_fresh_start():
    mpc = climbing()
    mpc.model.input[0, "u"].fix(0.1)
    assert mpc.step({"x": 0}).inputs["u"] == 0.1
    mpc.reset()
    assert mpc.step({"x": 0.5}).inputs["u"] == 0.1
    assert mpc.plan["x"][:2].tolist() == pytest.approx([0.5, 0.35])


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_plant_that_runs_away_has_violated_its_limits(value):
    run = bo.simulate(climbing(), lambda state, inputs: {"x": value}, {"x": 0}, steps=2)
    assert run["violated"].tolist() == [False, True, True]


@pytest.mark.parametrize("solver", [None, "bhmopt_ipopt"])
def test_copies_carry_on_as_the_original_does(solver):
    mpc = climbing(mismatch=UPSETS, solver=solver)
    mpc.step({"x": 0})
    for twin in (pickle.loads(pickle.dumps(mpc)), copy.deepcopy(mpc), mpc):
        assert twin.step({"x": np.nan}).inputs["u"] == pytest.approx(0.4, abs=1e-6)
        assert twin.step({"x": 0.5}).inputs["u"] == pytest.approx(0.65, abs=1e-6)


def test_another_solver_takes_the_model_without_complaint(ipopt_executable, caplog):
    mpc = climbing()
    mpc.step({"x": 0})
    mpc.model.input[0, "u"].value = -1
    with caplog.at_level(logging.WARNING):
        pyo.SolverFactory("ipopt", executable=ipopt_executable).solve(mpc.model)
    assert (mpc.model.input[0, "u"].value, caplog.text) == (pytest.approx(0.85, abs=1e-6), "")


def test_an_input_that_has_been_idle_meets_a_sudden_load():
    system = bo.System(
        lambda x, u, load: tank(x, u + load),
        states={"x": None},
        inputs={"u": (0, 10)},
        dt=1,
        parameters={"load": 0},
    )
    mpc = climbing(system, known(["x"], {"x": 1e-6}), stage_cost=lambda x: abs(x))
    mpc.step({"x": 0})
    assert mpc.step({"x": 0}, parameters={"load": -2}).inputs["u"] == pytest.approx(2, abs=1e-3)


def test_labelled_probabilities_are_never_paired_by_position():
    table = pd.DataFrame({"T": [0.0, 5.0]}, index=["calm", "hot"])
    probabilities = pd.Series({"hot": 0.1, "calm": 0.9})
    with pytest.raises(bo.DataError, match="labelled 'hot', 'calm'"):
        bo.FixedScenarios(table, probabilities=probabilities)
    assert bo.FixedScenarios(table, probabilities=probabilities[::-1]).probabilities.tolist() == [0.9, 0.1]
