import numpy as np
import pandas as pd
import pytest

import bhmopt as bo

#: Wood and Berry's column: the gain, the time constant and the dead time of each path, in minutes.
COLUMN = {
    ("reflux", "top_reflux"): (12.8, 16.7, 1),
    ("steam", "top_steam"): (-18.9, 21.0, 3),
    ("reflux", "bottom_reflux"): (6.6, 10.9, 7),
    ("steam", "bottom_steam"): (-19.4, 14.4, 3),
}


def column(dt, **delays):
    def rates(**values):
        return {
            state: (gain * values[u] - values[state]) / tau for (u, state), (gain, tau, _) in COLUMN.items()
        }

    return bo.System(
        rates,
        states=dict.fromkeys(state for _, state in COLUMN),
        inputs={"reflux": (-0.5, 0.5), "steam": (-0.5, 0.5)},
        measurements=lambda top_reflux, top_steam, bottom_reflux, bottom_steam: {
            "top": top_reflux + top_steam,
            "bottom": bottom_reflux + bottom_steam,
        },
        delays={path: lag / dt for path, (*_, lag) in COLUMN.items()} | delays,
        dt=dt,
        continuous=True,
    )


def operate_column(mpc, steps, late=0.0, load=0.0):
    """The true top and bottom at each step. The bottom's readings are `late` minutes old."""
    dt, sent, rows = mpc.system.dt, pd.DataFrame({"reflux": [0.0], "steam": [0.0]}), []

    def outputs(time):
        parts = []
        for (u, _), (gain, tau, lag) in COLUMN.items():
            since = np.maximum(time - dt * np.arange(len(sent) - 1) - lag, 0)
            parts.append(gain * (1 - np.exp(-since / tau)) @ np.diff(sent[u]))
        return parts[0] + parts[1], parts[2] + parts[3] + load * (1 - np.exp(-max(time, 0) / 14))

    mpc.reset(state=dict.fromkeys(mpc.system.states, 0.0))
    for k in range(steps):
        readings = {"top": outputs(k * dt)[0], "bottom": outputs(k * dt - late)[1]}
        step = mpc.step(readings, applied=sent.iloc[-1].to_dict())
        assert step.ok
        assert not step.parameters
        rows.append(outputs(k * dt))
        sent.loc[len(sent)] = step.inputs
    return np.array(rows)


def tracking(top, bottom):
    return (top - 1) ** 2 + bottom**2


@pytest.mark.parametrize("dt", [1, 2])
def test_a_column_with_a_dead_time_on_each_path_follows_its_set_point(dt):
    mpc = bo.ScenarioTreeMPC(column(dt), horizon=16 // dt, stage_cost=tracking)
    run = operate_column(mpc, 40 // dt)
    assert np.abs(run[24 // dt :] - [1, 0]).max() < 0.03
    assert np.abs(run[:, 1]).max() < 0.2


def test_a_late_analyser_still_removes_an_offset():
    options = {"horizon": 8, "stage_cost": tracking, "sensor_noise": {"top": 0.01, "bottom": 0.01}}
    run = operate_column(bo.ScenarioTreeMPC(column(2, bottom=4.5), **options), 60, late=9, load=0.5)
    assert np.abs(run[45:] - [1, 0]).max() < 0.03


def tank(steps, **options):
    return bo.System(
        lambda x, u: {"x": 0.9 * x + u},
        states={"x": (None, 5)},
        inputs={"u": (0, 1)},
        dt=1,
        delays={"x": steps},
        **options,
    )


def test_late_readings_give_the_estimate_of_a_filter_that_had_them_in_time():
    rng, options = np.random.default_rng(0), {"sensor_noise": {"x": 0.1}, "process_noise": {"x": 0.05}}
    log = pd.DataFrame({"u": rng.uniform(0, 0.4, 30)})
    log["x"] = tank(0).simulate({"x": 2}, log)["x"] + rng.normal(0, 0.1, 30)
    late, prompt = (
        bo.ScenarioTreeMPC(tank(steps), horizon=3, stage_cost=lambda x: x, **options) for steps in (4, 0)
    )
    arriving = log.assign(x=log["x"].shift(4))
    late.reset(history=arriving[:20])
    for k in range(20, 30):
        step = late.step({"x": arriving["x"][k]}, applied={"u": log["u"][k - 1]})
    prompt.reset(history=log.assign(x=log["x"][:26])[:29])
    expected = prompt.step({"x": np.nan})
    assert step.state["x"] == pytest.approx(expected.state["x"], rel=1e-9)
    assert step.state_std["x"] == pytest.approx(expected.state_std["x"], rel=1e-9)


@pytest.mark.parametrize(
    "options", [{}, {"sensor_noise": {"x": 0.02}}, {"sensor_noise": {"x": 0.02}, "estimator": "mhe"}]
)
def test_a_limit_holds_on_a_late_sensor_and_after_a_restart(options, tmp_path):
    mpc = bo.ScenarioTreeMPC(tank(3.5), horizon=4, stage_cost=lambda x: (x - 6) ** 2, **options)
    run = bo.simulate(mpc, lambda s, u: {"x": 0.9 * s["x"] + u["u"]}, {"x": 1}, steps=20)
    assert run["x_measured"][8] == pytest.approx((run["x"][4] + run["x"][5]) / 2)
    assert not run["violated"].any()
    assert run["x"].iloc[-1] > 4.8
    mpc.save(tmp_path / "run")
    expected = mpc.step({"x": 4.9}).inputs
    mpc.restore(tmp_path / "run")
    assert mpc.step({"x": 4.9}).inputs == pytest.approx(expected, abs=1e-5)


def test_a_dead_time_is_not_for_a_step_or_a_scenario_to_change():
    system, options = tank("lag", parameters={"lag": 2}), {"horizon": 3, "stage_cost": lambda x: x}
    with pytest.raises(bo.DataError, match="A dead time is constant"):
        bo.ScenarioTreeMPC(system, **options).step({"x": 1}, parameters={"lag": 3})
    with pytest.raises(bo.ModelError, match="'lag' is a dead time"):
        bo.ScenarioTreeMPC(system, bo.FixedScenarios({"lag": [1, 3]}), **options)


def test_a_states_name_gives_the_noise_of_all_its_sensors_but_no_late_reading():
    system = bo.System(
        lambda x, u: {"x": 0.9 * x + u},
        states={"x": None},
        inputs={"u": (0, 1)},
        measurements=lambda x: {"fast": x, "lab": x},
        delays={"lab": 3},
        dt=1,
    )
    mpc = bo.ScenarioTreeMPC(system, horizon=3, stage_cost=lambda x: x, sensor_noise={"x": 0.1})
    with pytest.raises(bo.DataError, match="lacks 'lab'"):
        mpc.step({"x": 1})
    assert mpc.step({"x": 1, "lab": np.nan}).state_std["x"] == pytest.approx(0.1, rel=0.01)
