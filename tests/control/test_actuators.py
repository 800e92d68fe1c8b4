"""Rate limits, constraints on the inputs, dead time, move penalties and the time limit."""

import itertools
import time

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import bhmopt as bo
from tests.control.helpers import known, scalar_system, tank_plant


def heater(**options):
    return bo.System(
        lambda T, u: {"T": 0.9 * T + u}, states={"T": (None, 60)}, inputs={"u": (0, 10)}, dt=1, **options
    )


def warming(system, mismatch=None, **options):
    return bo.ScenarioTreeMPC(
        system, mismatch, **{"horizon": 10, "stage_cost": lambda T: (T - 58) ** 2} | options
    )


def test_a_rate_limit_is_never_traded_for_a_limit_on_a_state():
    step = warming(heater(rate_limits={"u": 0.5})).step({"T": 60}, applied={"u": 8})
    assert (step.status, step.inputs["u"]) == ("limit violated", pytest.approx(7.5))


@pytest.mark.parametrize(("fallback", "last"), [(None, 4.0), ({"u": 0}, 3.0)])
def test_the_fallback_obeys_the_rate_limit(fallback, last):
    mpc = warming(heater(rate_limits={"u": 0.5}), fallback=fallback)
    mpc.reset(history={"T": [20.0], "u": [2.0]})
    assert [mpc.step({"T": T}).inputs["u"] for T in (20, 21, 22, np.nan)] == pytest.approx(
        [2.5, 3, 3.5, last]
    )


def test_a_first_move_is_free_and_an_input_beyond_its_limits_returns_at_once():
    mpc = warming(heater(rate_limits={"u": 0.5}), move_penalty=0)
    assert mpc.step({"T": 0}).inputs["u"] > 8
    step = mpc.step({"T": 0}, applied={"u": -3})
    assert (step.ok, step.inputs["u"]) == (True, pytest.approx(0, abs=1e-5))


BOILERS = bo.System(
    lambda T, a, b: {"T": 0.5 * T + a + 2 * b},
    states={"T": (5, None)},
    inputs=dict.fromkeys("ab", (0, 3)),
    parameters={"supply": 2.0},
    rate_limits={"a": 0.4},
    dt=1,
)


@settings(derandomize=True, max_examples=5, deadline=None)
@given(st.integers(0, 1000))
def test_every_input_obeys_the_actuators_whatever_goes_wrong(seed):
    rng = np.random.default_rng(seed)
    mpc = bo.ScenarioTreeMPC(
        BOILERS,
        horizon=4,
        stage_cost=lambda T: (T - 9) ** 2,
        constraints=lambda a, b, supply: a**2 + b**2 <= supply**2,
        fallback={"a": 3, "b": 3},
    )
    before = mpc.step({"T": 5.0}).inputs
    for reading in rng.choice([-50, 0, 6, 30, np.nan, 1e200], 10):
        supply = rng.uniform(1.8, 2.2)
        now = mpc.step({"T": reading}, parameters={"supply": supply}).inputs
        assert np.hypot(now["a"], now["b"]) <= supply + 1e-6
        assert abs(now["a"] - before["a"]) <= 0.4 + 1e-9
        before = now


@pytest.mark.parametrize("continuous", [False, True])
def test_dead_time_is_planned_for(continuous):
    law = (lambda T, u: {"T": u - 0.1 * T}) if continuous else (lambda T, u: {"T": 0.9 * T + u})
    system = bo.System(
        law, states={"T": (None, 60)}, inputs={"u": (0, 10)}, dt=1, delays={"u": 3}, continuous=continuous
    )

    def plant(state, inputs):
        acting, *waiting = *state["sent"], inputs["u"]
        return {"T": system.advance(np.array([[state["T"], acting]]))[0, 0], "sent": waiting}

    mpc = warming(system, stage_cost=lambda T: (T - 70) ** 2)
    run = bo.simulate(mpc, plant, {"T": 30.0, "sent": [3.0] * 3}, steps=20)
    assert (run["ok"].all(), run["violated"].any()) == (True, False)
    assert run["T"][:4].tolist() == pytest.approx([30] * 4)
    assert run["T"][10:].to_numpy() == pytest.approx(60, abs=1e-4)
    with pytest.raises(bo.ModelError, match="dead time of 3"):
        warming(system, horizon=4)


def test_the_margin_grows_over_the_dead_time():
    def level(delay):
        system = bo.System(
            lambda x, u: {"x": x + u},
            states={"x": (None, 1)},
            inputs={"u": (-5, 5)},
            dt=1,
            delays={"u": delay},
        )
        options = {"horizon": 8, "stage_cost": lambda x: -x, "move_penalty": 0, "bias_gain": 0, "branches": 1}
        mpc = bo.ScenarioTreeMPC(system, known(["x"], {"x": 0.05}), **options)
        return mpc.step({"x": 0}, applied={"u": 0}).inputs["u"]

    assert [level(0), level(3)] == pytest.approx([1 - 0.15, 1 - 0.15 * np.sqrt(4)], abs=1e-5)


def test_each_input_has_its_own_move_penalty():
    system = bo.System(
        lambda a, b: {"x": a + b}, states={"x": None}, inputs=dict.fromkeys("ab", (0, 2)), dt=1
    )
    options = {"horizon": 1, "terminal_cost": lambda x: (x - 1) ** 2}
    mpc = bo.ScenarioTreeMPC(system, move_penalty={"a": 4, "b": 8}, **options)
    assert mpc.step({"x": 0}, applied={"a": 0, "b": 0}).inputs == pytest.approx({"a": 0.4, "b": 0.2})
    with pytest.raises(bo.DataError, match="'c'"):
        bo.ScenarioTreeMPC(system, move_penalty={"c": 1}, **options)


def test_a_step_that_runs_out_of_time_returns_a_safe_input(monkeypatch):
    options = {"horizon": 5, "stage_cost": lambda x: (x - 3) ** 2}
    system, predictor = scalar_system((None, 1)), known(["x"], {"x": 0.05})
    relaxed = bo.simulate(
        bo.ScenarioTreeMPC(system, predictor, time_limit=60, **options), tank_plant, {"x": 0}, steps=3
    )
    assert (relaxed["ok"].all(), relaxed["x"].iloc[-1]) == (True, pytest.approx(0.85))

    hurried = bo.ScenarioTreeMPC(system, predictor, time_limit=1e-9, **options)
    run = bo.simulate(hurried, tank_plant, {"x": 0}, steps=6)
    assert (set(run["status"]), run["x"].max() <= 0.85) == ({"time limit"}, True)

    mpc = bo.ScenarioTreeMPC(system, predictor, time_limit=60, **options)
    mpc.step({"x": 0})
    with monkeypatch.context() as patch:
        patch.setattr(time, "perf_counter", itertools.count(step=100.0).__next__)
        late = mpc.step({"x": 0.85})
    assert (late.status, 0.5 < 0.425 + late.inputs["u"] <= 0.85 + 1e-6) == ("time limit", True)
    assert mpc.step({"x": 0.425 + late.inputs["u"]}).ok
