"""Stepped inputs, ranked limits, a batch's end, and an obstacle dead ahead."""

import itertools

import numpy as np
import pandas as pd
import pyomo.environ as pyo
import pytest

import bhmopt as bo
from bhmopt.control.planning import optimizer


def room(T, u):
    return {"T": 0.9 * T + 3 * u}


def heated_room(limits=None, **options):
    return bo.System(room, states={"T": limits}, inputs={"u": {0, 1}}, dt=1, **options)


def planned(mpc, name):
    return mpc.plan[name].dropna().tolist()


@pytest.mark.parametrize("seed", range(12))
def test_a_stepped_plan_is_the_best_of_all_plans(seed):
    rng = np.random.default_rng(seed)
    choices, horizon = [({0, 1}, 7), ({-1, 0, 2.5}, 4), (range(4), 4)][seed % 3]
    decay, gain, goal = rng.uniform([0.5, 0.5, 0.5], [1.0, 1.5, 3.0])
    bend, dip = rng.uniform(0.1, 0.3, 2) * (seed % 2)
    rate = 2.5 if seed % 4 > 1 else np.inf
    top, prices = goal + 0.4 * gain, rng.uniform(0, 0.5, horizon)

    def model(x, u):
        return decay * x + gain * u - bend * x * u

    def cost(x, u, price):
        return (x - goal) ** 2 + price * u - 5 * dip * u**2

    def total(plan):
        states = np.array(list(itertools.accumulate(plan, model, initial=0.3)))
        moves = np.diff(plan, prepend=0)
        allowed = states.max() <= top and np.abs(moves).max() <= rate
        switching = 0.2 * (moves**2).sum() / np.ptp(list(choices)) ** 2
        return cost(states[:-1], np.array(plan), prices).sum() + switching if allowed else np.inf

    system = bo.System(model, states={"x": (None, top)}, inputs={"u": choices}, rate_limits={"u": rate}, dt=1)
    mpc = bo.ScenarioTreeMPC(
        system, horizon=horizon, stage_cost=cost, parameters={"price": 0}, move_penalty=0.2
    )
    step = mpc.step({"x": 0.3}, parameters={"price": prices}, applied={"u": 0})
    assert step.ok
    assert not step.message
    assert set(planned(mpc, "u")) <= set(choices)
    best = min(map(total, itertools.product(choices, repeat=horizon)))
    assert total(planned(mpc, "u")) == pytest.approx(best, abs=1e-5)


def test_a_pump_and_a_valve_share_a_supply_on_every_branch():
    system = bo.System(
        lambda x, pump, valve: 0.8 * x + 2 * pump + valve,
        states={"x": (None, 4.5)},
        inputs={"pump": {0, 1}, "valve": (0, 0.5)},
        dt=1,
    )
    mpc = bo.ScenarioTreeMPC(
        system,
        bo.FixedScenarios(pd.DataFrame({"x": [0, 0.2, -0.2]})),
        horizon=4,
        stage_cost=lambda x: (x - 5) ** 2,
        constraints=lambda pump, valve: {"supply": pump + valve <= 1.2},
        fallback={"pump": 1, "valve": 0.5},
    )
    run = bo.simulate(
        mpc, lambda x, u: {"x": 0.8 * x["x"] + 2 * u["pump"] + u["valve"] + 0.2}, {"x": 0}, steps=8
    )
    assert run.ok.all()
    assert not run.violated.any()
    assert set(run.pump) == {0, 1}
    assert mpc.step({"x": np.nan}).inputs == pytest.approx({"pump": 1, "valve": 0.2})


def test_a_search_that_is_stopped_says_so_and_holds_the_limits(monkeypatch):
    monkeypatch.setattr(optimizer, "MOST_SOLVES", 400)
    mpc = bo.ScenarioTreeMPC(heated_room((18.5, 22)), horizon=24, stage_cost=lambda u: u)
    step = mpc.step({"T": 20})
    states = list(itertools.accumulate(planned(mpc, "u"), lambda T, u: room(T, u)["T"], initial=20))
    assert step.ok
    assert "was stopped" in step.message
    assert 18.5 - 1e-5 <= min(states) <= max(states) <= 22


def test_a_search_ends_when_a_late_stage_has_no_level(monkeypatch):
    monkeypatch.setattr(optimizer, "MOST_SOLVES", 60)
    mpc = bo.ScenarioTreeMPC(
        heated_room(),
        horizon=24,
        stage_cost=lambda T: (T - 20) ** 2,
        constraints=lambda u, gap: pyo.inequality(gap, u, 1 - gap),
        parameters={"gap": 0},
        fallback={"u": 0},
    )
    step = mpc.step({"T": 20}, parameters={"gap": [0] * 23 + [0.4]})
    assert (step.status, step.inputs) == ("solve failed", {"u": 0})
    assert "on a level" in step.message


def test_with_no_time_a_stepped_input_is_on_a_level_and_holds_the_limits():
    mpc = bo.ScenarioTreeMPC(heated_room((18.5, 22)), horizon=24, stage_cost=lambda u: u, time_limit=1e-6)
    run = bo.simulate(mpc, lambda state, inputs: room(**state, **inputs), {"T": 20}, steps=12)
    assert set(run.status) == {"time limit"}
    assert set(run.u) == {0, 1}
    assert not run.violated.any()


@pytest.mark.parametrize("is_stepped", [False, True])
def test_the_other_input_makes_up_for_one_in_manual(is_stepped):
    system = bo.System(
        lambda T, u, v: 0.9 * T + 3 * u + v,
        states={"T": None},
        inputs={"u": {0, 1} if is_stepped else ("least", "most"), "v": (-3, 3)},
        parameters={"least": 0, "most": 1},
        dt=1,
    )
    mpc = bo.ScenarioTreeMPC(
        system,
        horizon=4,
        stage_cost=lambda T, u: (T - 20) ** 2 - u,
        constraints=(lambda u, least, most: pyo.inequality(least, u, most)) if is_stepped else None,
        move_penalty=0,
    )
    for least, most in [(0, 1), (0, 0), (0, 0), (0, 1)]:
        step = mpc.step({"T": 20}, parameters={"least": least, "most": most})
        assert step.ok
        assert step.inputs == pytest.approx({"u": most, "v": 2 - 3 * most}, abs=1e-4)


def test_levels_last_through_identify_and_a_file(tmp_path):
    rng = np.random.default_rng(0)
    inputs = pd.DataFrame({"u": rng.integers(2, size=40)})
    log = inputs.assign(T=heated_room().simulate({"T": 20}, inputs)["T"] + rng.normal(0, 0.05, 40))
    bo.identify(heated_room(), log).save(tmp_path / "room")
    mpc = bo.ScenarioTreeMPC(bo.load(tmp_path / "room"), horizon=2, stage_cost=lambda T: (T - 20) ** 2)
    assert mpc.step({"T": 20}).inputs == {"u": 1}


def test_a_restored_controllers_fallback_moves_a_level_at_a_time(tmp_path):
    system = bo.System(room, states={"T": None}, inputs={"u": range(0, 7, 2)}, rate_limits={"u": 3}, dt=1)
    options = {"horizon": 3, "stage_cost": lambda u: -u, "fallback": {"u": 0}}
    mpc = bo.ScenarioTreeMPC(system, **options)
    assert mpc.step({"T": 0}).inputs == {"u": 6}
    mpc.save(tmp_path / "state")
    mpc = bo.ScenarioTreeMPC(system, **options)
    mpc.restore(tmp_path / "state")
    assert [mpc.step({"T": T}).inputs["u"] for T in (np.nan, np.nan, 0)] == [4, 2, 4]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"inputs": {"u": {1}}}, "from 2 to"),
        ({"inputs": {"u": {"on", "off"}}}, "Each level of 'u'"),
        ({"inputs": {"u": [0, 1, 2]}}, "a set or a range"),
        ({"inputs": {"u": pyo.Binary}}, "a set or a range"),
        ({"states": {"T": range(2)}}, "limits of 'T'"),
        ({"rate_limits": {"u": 0.5}}, "less than its step of 1"),
    ],
)
def test_bad_levels_are_refused(options, message):
    with pytest.raises(bo.BhmoptError, match=message):
        bo.System(room, **{"states": {"T": None}, "inputs": {"u": {0, 1}}, "dt": 1} | options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"fallback": {"u": 0.5}}, "its levels"),
        ({"priorities": {"P": 1}}, "'P', which is none of"),
        ({"priorities": {"T": "high"}}, "priorities"),
        ({"priorities": {"T": 1, "constraint": 2}, "constraints": lambda u: u <= 1}, "never gives way"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(bo.BhmoptError, match=message):
        bo.ScenarioTreeMPC(heated_room((0, 30)), horizon=2, stage_cost=lambda T: T, **options)


def vessel(pressure, purity, steam):
    return {"pressure": 0.9 * pressure + 0.2 * steam, "purity": 0.5 * purity + steam}


def still(pressure, purity, steam):
    return {"pressure": 0.5 * pressure + steam, "purity": 0.9 * purity + 0.2 * steam}


@pytest.mark.parametrize("plant", [vessel, still])
@pytest.mark.parametrize(
    ("priorities", "settles_at"),
    [({"relief": 1, "grade": 2}, 4), ({"relief": 1}, 4), ({"grade": 2}, 4), ({"relief": 2, "grade": 1}, 6)],
)
def test_the_limit_with_the_higher_number_gives_way(plant, priorities, settles_at):
    mpc = bo.ScenarioTreeMPC(
        bo.System(plant, states={"pressure": None, "purity": None}, inputs={"steam": (0, 5)}, dt=1),
        horizon=30,
        stage_cost=lambda steam: steam**2,
        constraints=lambda pressure, purity: {"relief": pressure <= 4, "grade": purity >= 6},
        priorities=priorities,
    )
    state = dict.fromkeys(["pressure", "purity"], settles_at)
    step = mpc.step(state)
    assert plant(**state, **step.inputs) == pytest.approx(state, abs=1e-4)
    assert {violation.name for violation in step.violations} == {"grade" if settles_at == 4 else "relief"}


@pytest.mark.parametrize("order", ["abc", "bca", "cba"])
def test_three_ranks_give_way_in_turn_and_leave_the_cost_its_say(order):
    """Three tanks each need 1 from a supply of 1.5. A fourth input answers only to the cost."""
    system = bo.System(
        lambda p, q, r, s: {"a": p, "b": 100 * q, "c": 0.01 * r, "d": s},
        states={"a": (1, None), "b": (100, None), "c": (0.01, None), "d": None},
        inputs={"p": (0, 2), "q": (0, 10), "r": (0, 1), "s": (0, 1)},
        dt=1,
    )
    mpc = bo.ScenarioTreeMPC(
        system,
        horizon=3,
        stage_cost=lambda s: (s - 0.3) ** 2,
        constraints=lambda p, q, r: p + q + r <= 1.5,
        priorities={name: 1 + order.index(name) for name in "abc"},
    )
    shares = [[1, 0.5, 0][order.index(name)] for name in "abc"]
    inputs = mpc.step(dict.fromkeys("abcd", 0)).inputs
    assert list(inputs.values()) == pytest.approx([*shares, 0.3], abs=1e-3)


@pytest.mark.parametrize(("horizon", "centre"), [(20, 2.0), (10, 3.5)], ids=["in view", "comes into view"])
def test_a_cart_goes_round_an_obstacle_dead_ahead(horizon, centre):
    def move(x, y, vx, vy):
        return {"x": x + 0.2 * vx, "y": y + 0.2 * vy}

    mpc = bo.ScenarioTreeMPC(
        bo.System(move, states={"x": None, "y": None}, inputs={"vx": (-1, 1), "vy": (-1, 1)}, dt=0.2),
        horizon=horizon,
        stage_cost=lambda x, y: (x - 5) ** 2 + y**2,
        constraints=lambda x, y: {"keep out": (x - centre) ** 2 + y**2 >= 0.25},
    )
    run = bo.simulate(mpc, lambda state, inputs: move(**state, **inputs), {"x": 0, "y": 0}, steps=35)
    assert run.ok.all()
    assert not run.violated.any()
    assert run.x.iloc[-1] == pytest.approx(5, abs=0.05)


def batch(horizon, kind):
    """A batch with limits on its path and at its end, whose model runs away if it is left to itself."""
    continuous = kind == "ODE"
    system = bo.System(
        lambda x, u: 0.1 * x**2 + u + (0 if continuous else x),
        states={"x": (None, "top")},
        inputs={"u": {-1, -0.25, 0, 0.5} if kind == "stepped" else (-1, 0.5)},
        parameters={"top": 3, "price": 1},
        dt=1,
        continuous=continuous,
        elements=2,
    )
    options = {
        "branches": {"mismatch": bo.FixedScenarios(pd.DataFrame({"x": [0, 0.05, -0.05]}))},
        "margins": {"sensor_noise": {"x": 0.02}, "process_noise": {"x": 0.03}},
    }
    return bo.ScenarioTreeMPC(
        system,
        horizon=horizon,
        stage_cost=lambda x, u: u**2 + 0.1 * abs(x),
        terminal_cost=lambda x, price: -price * x,
        constraints=lambda x, u: x + u <= 2.5,
        terminal_constraints=lambda x: {"grade": x <= 1.2},
        move_penalty=0.5,
        **options.get(kind, {}),
    )


@pytest.mark.parametrize("kind", ["plain", "ODE", "stepped", "branches", "margins"])
def test_a_batchs_plan_is_that_of_a_horizon_that_ends_with_it(kind):
    mpc = batch(6, kind)
    for remaining in (4, 1):
        # What comes after the end must not count.
        ahead = {"price": [9] * remaining + [2] + [-9] * 6, "top": [3] * (remaining + 1) + [-5] * 6}
        exact = batch(remaining, kind)
        right = exact.step({"x": 0.7}, parameters={name: v[: remaining + 1] for name, v in ahead.items()})
        mpc.reset()
        step = mpc.step(
            {"x": 0.7}, parameters={name: v[:7] for name, v in ahead.items()}, remaining=remaining
        )
        assert step.ok
        assert step.cost == pytest.approx(right.cost, abs=1e-4)
        pd.testing.assert_frame_equal(mpc.plan, exact.plan, atol=1e-4)


def test_a_terminal_limit_that_is_out_of_view_is_off_however_far_away():
    culture = bo.System(lambda x, u: x * (1 + u), states={"x": None}, inputs={"u": (0, 0.2)}, dt=1)
    mpc = bo.ScenarioTreeMPC(
        culture, horizon=4, stage_cost=lambda u: (u - 0.1) ** 2, terminal_constraints=lambda x: x >= 100
    )
    step = mpc.step({"x": 1e-3}, remaining=200)
    assert step.ok
    assert step.inputs["u"] == pytest.approx(0.1)


def test_terminal_limits_wait_for_the_end_and_are_reported_there():
    mpc = bo.ScenarioTreeMPC(
        bo.System(lambda x, u: x + u, states={"x": None}, inputs={"u": (0, 1)}, dt=1),
        horizon=5,
        stage_cost=lambda u: u**2,
        terminal_constraints=lambda x: {"full": x >= 4},
        move_penalty=0,
    )
    x, moves = 0.0, []
    for remaining in range(7, 0, -1):
        moves.append(mpc.step({"x": x}, remaining=remaining).inputs["u"])
        x += moves[-1]
    assert moves == pytest.approx([0, 0, 0.8, 0.8, 0.8, 0.8, 0.8], abs=1e-3)
    (late,) = mpc.step({"x": 0}, remaining=3).violations
    assert (late.name, late.stage, late.node, late.amount) == ("full", 3, 3, pytest.approx(1))
    assert mpc.step({"x": 0}).inputs["u"] == pytest.approx(0.8)
    with pytest.raises(bo.BhmoptError, match="remaining"):
        mpc.step({"x": 0}, remaining=0)


def test_the_first_limit_still_holds_when_its_allies_give_way():
    """Two tanks are full and a third is short. In shares of their scales, it gains more than either loses."""
    system = bo.System(
        lambda u, v: {"first": u + v, "second": u, "third": u + v},
        states={"first": (None, 0), "second": (0.5, None), "third": (None, 0)},
        inputs={"u": (0, 1), "v": (0, 0.5)},
        dt=1,
    )
    priorities = {"first": 1, "second": 2, "third": 3}
    mpc = bo.ScenarioTreeMPC(system, horizon=2, stage_cost=lambda v: v, priorities=priorities)
    step = mpc.step(dict.fromkeys(priorities, 0))
    assert step.inputs == pytest.approx({"u": 0, "v": 0}, abs=1e-4)
    assert {violation.name for violation in step.violations} == {"second"}


def test_the_first_limit_holds_with_no_time_to_solve():
    mpc = bo.ScenarioTreeMPC(
        bo.System(
            vessel, states={"pressure": (None, 4), "purity": (6, None)}, inputs={"steam": (0, 6)}, dt=1
        ),
        horizon=20,
        stage_cost=lambda steam: steam,
        priorities={"pressure": 1, "purity": 2},
        time_limit=1e-6,
    )
    run = bo.simulate(mpc, lambda x, u: vessel(**x, **u), {"pressure": 3.8, "purity": 4}, steps=15)
    assert run.pressure.max() <= 4 + 1e-5
    assert run.pressure.iloc[-1] > 3.5


def test_a_lost_reading_carries_on_from_a_step_that_ran_out_of_time(tmp_path):
    options = {"horizon": 6, "stage_cost": lambda u: u, "time_limit": 1e-6}
    mpc = bo.ScenarioTreeMPC(heated_room((18.5, 22)), **options)
    T = room(20, **mpc.step({"T": 20}).inputs)["T"]
    mpc.save(tmp_path / "state")
    mpc = bo.ScenarioTreeMPC(heated_room((18.5, 22)), **options)
    mpc.restore(tmp_path / "state")
    for reading in (np.nan, "off", np.nan, np.nan):
        step = mpc.step({"T": reading})
        T = room(T, **step.inputs)["T"]
        assert step.status == "bad measurement"
        assert 18.5 <= T <= 22


def test_an_input_heads_for_limits_that_it_cannot_reach_in_time():
    system = bo.System(
        room,
        states={"T": None},
        inputs={"u": (0, "most")},
        parameters={"most": 3},
        rate_limits={"u": 0.5},
        dt=1,
    )
    mpc = bo.ScenarioTreeMPC(system, horizon=5, stage_cost=lambda u: -u)
    assert mpc.step({"T": 20}, applied={"u": 3}, parameters={"most": [3, 3, 0.25, 3, 3]}).ok
    assert planned(mpc, "u") == pytest.approx([2.5, 2, 0.25, 0.75, 1.25], abs=1e-4)


def test_a_test_of_a_stepped_input_is_refused_but_its_maximum_is_not():
    def controller(heat):
        system = bo.System(lambda T, u: 0.9 * T + heat(u), states={"T": None}, inputs={"u": {0, 1}}, dt=1)
        return bo.ScenarioTreeMPC(system, horizon=3, stage_cost=lambda T: (T - 20) ** 2)

    assert controller(lambda u: bo.minimum(3 * u, 5)).step({"T": 10}).inputs == {"u": 1}
    with pytest.raises(bo.BhmoptError, match="tests the stepped input 'u'"):
        controller(lambda u: pyo.Expr_if(u >= 0.5, 3, 0))


@pytest.mark.parametrize("limits", [None, (None, 25)])
@pytest.mark.parametrize("wild", [1e4, 1e30])
def test_a_wild_reading_leaves_no_trace_in_the_next_plan(wild, limits):
    system = bo.System(room, states={"T": limits}, inputs={"u": (0, 1)}, dt=1)
    mpc = bo.ScenarioTreeMPC(system, horizon=6, stage_cost=lambda T: (T - 20) ** 2)
    right = mpc.step({"T": 20}, applied={"u": 0}).inputs
    for _ in range(2):
        mpc.step({"T": wild})
    assert mpc.step({"T": 20}, applied={"u": 0}).inputs == pytest.approx(right, abs=1e-2)


@pytest.mark.parametrize(
    ("parameters", "cause"), [({"least": 4}, "lower limit of 'u' is above"), ({"most": 1}, "meet 'manual'")]
)
def test_a_failed_step_names_the_limits_that_no_input_can_meet(parameters, cause):
    system = bo.System(
        room,
        states={"T": None},
        inputs={"u": ("least", 3)},
        parameters={"least": 0},
        rate_limits={"u": 1},
        dt=1,
    )
    mpc = bo.ScenarioTreeMPC(
        system,
        horizon=2,
        stage_cost=lambda u: -u,
        constraints=lambda u, most: {"manual": u <= most},
        parameters={"most": 3},
    )
    assert mpc.step({"T": 20}).ok
    step = mpc.step({"T": 20}, parameters=parameters)
    assert step.status == "solve failed"
    assert cause in step.message
