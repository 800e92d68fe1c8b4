"""What the bands and the controller do while it is open whether the plant has changed."""

import numpy as np
import pytest

import bhmopt as bo
from bhmopt.control.estimation.estimator import build_estimator
from tests.control.estimation.test_estimator import NOISE, SENSOR, A, B, beliefs, heater, heater_run
from tests.control.helpers import known, scalar_system


@pytest.mark.parametrize("drift", [0.06, 0.1])
def test_a_slow_drift_does_not_slam_the_input(drift):
    """No reading is even suspicious, and making up for the whole drift takes a move of drift / 0.3."""
    mpc = bo.ScenarioTreeMPC(
        heater(limits=(None, 9)), horizon=10, stage_cost=lambda TS: (TS - 6) ** 2, move_penalty=20, **NOISE
    )
    mpc.reset(state={"TH": 6, "TS": 6})
    state, steps = np.full(2, 6.0), []
    for k in range(70):
        steps.append(mpc.step({"T1": state[1]}, applied=None if k else {"u": 1.0}))
        state = A @ state + B * steps[-1].inputs["u"] + [drift * (k >= 10), 0]
    inputs = [step.inputs["u"] for step in steps]
    assert all(step.ok for step in steps)
    assert np.abs(np.diff(inputs)).max() < drift / 0.3
    assert state[1] == pytest.approx(6, abs=SENSOR)


@pytest.mark.parametrize("size", [20.0, 2000.0])
def test_the_band_covers_a_real_step_while_its_first_reading_is_held_back(size):
    x, u, y = heater_run(0, 36, lambda k: size * (k >= 30))
    after = beliefs(build_estimator(heater(), **NOISE), u, y)[32:]
    assert [belief.rejected for belief in after] == [("T1",), (), (), ()]
    for belief, true in zip(after, x[32:], strict=True):
        assert (np.abs(belief.state - true) < 3 * belief.state_std).all()


def test_the_band_widens_before_a_small_upset_is_believed():
    readings = np.append(np.zeros(30), np.linspace(0, 6 * SENSOR, 60))[:, None]
    run = beliefs(build_estimator(heater(), **NOISE), np.zeros(90), readings)
    believed = next(k for k, belief in enumerate(run) if belief.bias.any())
    assert run[believed - 1].state_std[0] > 1.2 * run[29].state_std[0]
    assert run[believed - 1].covariance[2, 2] > 0


def test_jumps_among_exact_readings_leave_a_covariance():
    """The noise is four times what was stated, so some explanations skip readings that others use."""
    readings = [0.0]
    for error in np.random.default_rng(0).normal(0, 0.2, 200):
        readings.append(0.5 * readings[-1] + error)
    estimator = build_estimator(scalar_system(), known(["x"], {"x": 0.05}), widen=False)
    run = beliefs(estimator, np.zeros(201), np.array(readings)[:, None])
    assert any(belief.rivals.settling for belief in run)
    assert np.linalg.eigvalsh([belief.covariance for belief in run]).min() > -1e-12


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("codes", [[1e30] * 4, [1e300, -1e30, 1e300, 9999, -1e300]])
def test_after_a_run_of_a_loggers_codes_a_real_step_is_still_followed(codes):
    x, u, y = heater_run(1, 70, lambda k: 5.0 * (k >= 45))
    y[20 : 20 + len(codes), 0] = codes
    run = beliefs(build_estimator(heater(), **NOISE), u, y)
    for k in (40, 55, 69):
        assert (np.abs(run[k].state - x[k]) < 3 * run[k].state_std).all()
        assert run[k].state_std[1] < 2 * SENSOR


def test_a_code_from_a_sensor_that_is_taken_as_exact_is_undone():
    _, u, y = heater_run(0, 60)
    spoiled, estimator = y.copy(), build_estimator(heater(), offset_free=True)
    spoiled[50], y[50] = 9999.0, np.nan
    assert beliefs(estimator, u, spoiled)[-1].mean == pytest.approx(beliefs(estimator, u, y)[-1].mean)


def twins(**noise):
    def step(TH, TS, u):
        return {"TH": 0.9 * TH + 0.05 * TS + 0.3 * u, "TS": 0.2 * TH + 0.8 * TS}

    system = bo.System(
        step,
        states={"TH": None, "TS": None},
        inputs={"u": (0, 2)},
        dt=1,
        measurements=lambda TS: {"T1": TS, "T2": TS},
    )
    return build_estimator(system, sensor_noise=noise, process_noise=NOISE["process_noise"])


@pytest.mark.parametrize("offset", [5.0, -900.0])
def test_a_failed_sensor_is_left_out_for_as_long_as_its_twin_contradicts_it(offset):
    x, u, y = heater_run(0, 50)
    spoiled, missing = np.hstack([y, x[:, 1:]]), np.hstack([y, x[:, 1:]])
    spoiled[20:, 1] += offset
    missing[20:, 1] = np.nan
    run, expected = (beliefs(twins(T1=SENSOR, T2=0.4), u, readings) for readings in (spoiled, missing))
    assert {belief.rejected for belief in run[20:]} == {("T2",)}
    assert run[-1].mean == pytest.approx(expected[-1].mean)
    assert run[-1].covariance == pytest.approx(expected[-1].covariance)


@pytest.mark.parametrize("noise", [SENSOR, 500.0])
def test_a_twin_that_sees_a_real_step_or_is_too_coarse_to_see_it_contradicts_nothing(noise):
    x, u, y = heater_run(0, 40, lambda k: 20.0 * (k >= 30))
    last = beliefs(twins(T1=SENSOR, T2=noise), u, np.hstack([y, x[:, 1:]]))[-1]
    assert not last.rejected
    assert last.state[1] == pytest.approx(x[-1, 1], abs=3 * SENSOR)
