import pickle
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
import pytest
from scipy.linalg import solve_discrete_are

import bhmopt as bo
from bhmopt import storage
from bhmopt.control.estimation.belief import Belief
from bhmopt.control.estimation.estimator import build_estimator
from bhmopt.control.estimation.splitting import split_noise
from bhmopt.dynamics.noise import NoiseModel
from bhmopt.storage import changed
from tests.control.helpers import known, scalar_system
from tests.dynamic_plants import SERIES

A, B = np.array([[0.9, 0.05], [0.2, 0.8]]), np.array([0.3, 0.0])
PROCESS, SENSOR = np.array([0.05, 0.02]), 0.2
NOISE = {"sensor_noise": {"T1": SENSOR}, "process_noise": {"TH": 0.05, "TS": 0.02}}
KINDS = ["ekf", "mhe"]


def heater(limits=None, **options):
    return bo.System(
        lambda TH, TS, u, loss: {"TH": 0.9 * TH + 0.05 * TS + 0.3 * u - loss, "TS": 0.2 * TH + 0.8 * TS},
        states={"TH": limits, "TS": limits},
        inputs={"u": (0, 2)},
        parameters={"loss": 0.0},
        dt=1,
        measurements=lambda TS: {"T1": TS},
        **options,
    )


def heater_run(seed, steps, upset=lambda k: 0.0):
    """True states, inputs and readings."""
    rng, x = np.random.default_rng(seed), [np.array([6.0, 6.0])]
    u = np.repeat(rng.uniform(0, 2, steps), 5)[:steps]
    for k in range(steps - 1):
        x.append(A @ x[-1] + B * u[k] + PROCESS * rng.normal(size=2) + [upset(k), 0])
    return np.array(x), u, np.array(x)[:, 1:] + SENSOR * rng.normal(size=(steps, 1))


def beliefs(estimator, inputs, readings, state=None):
    system = estimator.system
    rows = system.values(pd.DataFrame({"u": inputs}))
    found = [estimator.correct(estimator.start(state), readings[0], rows[0])]
    for k in range(1, len(readings)):
        found.append(estimator.update(found[-1], rows[max(k - 4, 0) : k], readings[k], rows[k - 1]))
    return found


def states(found):
    return np.array([belief.state for belief in found])


@pytest.mark.parametrize("kind", KINDS)
def test_on_a_linear_plant_it_is_the_kalman_filter(kind):
    _, u, y = heater_run(0, 40)
    y[np.random.default_rng(1).random(40) < 0.3] = np.nan
    y[0] = 6.1
    found = beliefs(build_estimator(heater(), kind=kind, **NOISE), u, y)
    x, P = found[0].state, found[0].covariance[:2, :2]
    for k in range(1, 40):
        x, P = A @ x + B * u[k - 1], A @ P @ A.T + np.diag(PROCESS**2)
        if np.isfinite(y[k, 0]):
            gain = P[:, 1] / (P[1, 1] + SENSOR**2)
            x, P = x + gain * (y[k, 0] - x[1]), P - np.outer(gain, P[1])
        assert found[k].state == pytest.approx(x, abs=1e-6)
        assert found[k].state_std == pytest.approx(np.sqrt(np.diag(P)), rel=1e-6)


def test_false_alarms_are_rare_and_the_covariance_is_riccatis():
    _, u, y = heater_run(2, 1500)
    found = beliefs(build_estimator(heater(), **NOISE), u, y)
    P = solve_discrete_are(A.T, np.array([[0.0], [1.0]]), np.diag(PROCESS**2), SENSOR**2)
    assert not any(belief.bias.any() or belief.rejected for belief in found)
    assert found[-1].covariance[:2, :2] == pytest.approx(P - np.outer(P[1], P[1]) / (P[1, 1] + SENSOR**2))


def test_a_hidden_state_starts_at_rest_with_the_first_reading():
    first = beliefs(build_estimator(heater(), **NOISE), [0.0], np.array([[7.0]]))[0]
    assert first.state == pytest.approx([7, 7], abs=1e-3)
    assert first.state_std[1] == pytest.approx(SENSOR, rel=1e-3)
    assert first.state_std[0] > 1


@pytest.mark.parametrize("spread", [0.1, 50.0])
def test_a_learned_start_gives_way_to_a_plant_that_is_running(spread):
    """The logs began switched off, whether or not the model takes its first reading for granted."""
    start = np.zeros(2), np.diag([0.05, spread]) ** 2
    noise = NoiseModel(np.array([SENSOR]), np.diag(PROCESS**2), (), np.ones(0), np.ones(0), *start)
    estimator = build_estimator(heater(), noise=noise)
    cold = beliefs(estimator, [0.0], np.array([[0.1]]))[0]
    assert (cold.state[0], cold.state_std[0]) == pytest.approx((0, 0.05))
    for power in (0.7, 2.0):
        x = np.zeros(2)
        for _ in range(60):
            x = A @ x + B * power
            first = beliefs(estimator, [0.0], x[None, 1:])[0]
            assert x[1] < 5 * SENSOR or abs(first.state[0] - x[0]) < 2 * first.state_std[0]
        assert first.state == pytest.approx(x, rel=0.05)


def test_a_pyomo_models_initial_conditions_give_way_too():
    system = changed(heater(), initial={"TH": 0.0, "TS": 0.0}, known_starts=("TH", "TS"))
    estimator = build_estimator(system, **NOISE)
    found = [beliefs(estimator, [0.0], np.array([[reading]]))[0].state[0] for reading in (0.3, 7.0)]
    assert found[0] == pytest.approx(0, abs=1e-3)
    assert found[1] == pytest.approx(7, abs=0.1)


def test_a_plant_that_is_on_the_move_is_not_taken_to_be_at_rest():
    """At rest, so little of the product C would mean little of the intermediate B."""
    start = {name: mean for name, (mean, _) in SERIES.start.items()}
    system = changed(SERIES.model.with_parameters(SERIES.true), initial=start, known_starts=tuple(start))
    estimator, (log, true) = build_estimator(system, sensor_noise=SERIES.noise), SERIES.runs(4, 0)
    for row in range(10, 400, 100):
        readings = log[list(system.measurements)].to_numpy()[row]
        first = estimator.correct(estimator.start(), readings, system.typical)
        assert (np.abs(first.state - true.iloc[row]) < 3 * first.state_std).all()


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("wild", [[0.0], [9999.0], [1e300], [-999.0, 850.0]])
def test_wild_readings_count_as_none(kind, wild):
    _, u, y = heater_run(3, 20)
    spoiled, missing, at = y.copy(), y.copy(), slice(12, 12 + len(wild))
    spoiled[at, 0], missing[at] = wild, np.nan
    estimator = build_estimator(heater(), kind=kind, **NOISE)
    found, expected = beliefs(estimator, u, spoiled), beliefs(estimator, u, missing)
    assert states(found) == pytest.approx(states(expected), abs=1e-6)
    assert found[12].rejected == ("T1",)
    assert found[12].covariance[0, 0] > 4 * expected[12].covariance[0, 0]
    assert not found[14].rejected


def after_surprises(surprises):
    """The beliefs after readings so many standard deviations from the prediction of a settled filter."""
    estimator, row = build_estimator(heater(), **NOISE), np.zeros(4)
    found = beliefs(estimator, [0.0] * 30, 0.2 * (-1.0) ** np.arange(30)[:, None])[-1:]
    for surprise in surprises:
        ahead = estimator.predict(found[-1], row[None])
        reading = ahead.state[1:] + surprise * np.hypot(ahead.state_std[1], SENSOR)
        found.append(estimator.correct(ahead, reading, row))
    return found[1:]


def test_caution_grows_with_the_surprise_and_ends_with_a_usual_reading():
    found = [after_surprises([surprise, 0]) for surprise in (2.9, 4, 5, 5.9, 7)]
    added = np.array([[(b.covariance - b.error_covariance)[0, 0] for b in both] for both in found])
    assert added[0, 0] == 0
    assert (np.diff(added[:, 0]) > 0).all()
    assert (added[:, 1] < 0.1 * added[-1, 0]).all()
    assert not added[:2, 1].any()


def test_caution_stays_while_the_readings_lean_the_same_way():
    kept, dropped = (after_surprises([5, second])[-1].monitor.suspicion for second in (2.5, -2.5))
    assert kept > 0.2
    assert dropped == 0


@pytest.mark.parametrize(
    ("surprises", "believed"),
    [([7, 5], True), ([5, 7], True), ([7, 2], False), ([7, -5], False), ([500, 4], False), ([4, 500], False)],
)
def test_a_wild_reading_is_confirmed_by_one_that_is_nearly_as_far(surprises, believed):
    last = after_surprises(surprises)[-1]
    assert (last.unchanged is not None) == believed
    assert bool(last.rejected) == (surprises[1] == 500)


@pytest.mark.parametrize(("stuck", "count"), [(9999, 2), (0, 3), (850, 12)])
def test_a_sensor_that_sticks_leaves_no_trace_once_it_is_back(stuck, count):
    _, u, y = heater_run(3, 50)
    spoiled, estimator = y.copy(), build_estimator(heater(), **NOISE)
    spoiled[30 : 30 + count], y[30 : 30 + count] = stuck, np.nan
    found, expected = (states(beliefs(estimator, u, readings))[30 + count :] for readings in (spoiled, y))
    assert found == pytest.approx(expected)


@pytest.mark.parametrize(("size", "steps"), [(0.1, 60), (0.5, 20), (5.0, 10), (500.0, 10)])
def test_a_real_step_is_followed_with_no_offset_and_honest_bands(size, steps):
    scores, biases = [], []
    for seed in range(4):
        x, u, y = heater_run(seed, 130, lambda k: size * (k >= 30))
        found = beliefs(build_estimator(heater(), **NOISE), u, y)[30 + steps :]
        scores.append((states(found) - x[30 + steps :]) / [belief.state_std for belief in found])
        biases.append(found[-1].bias @ [1, 0.5])
    # Either bias holds the sensor's state up, the second half as well.
    assert biases == pytest.approx([size] * 4, abs=0.05)
    assert np.sqrt(np.mean(np.square(scores), axis=1)).max() < 2.2


def test_exact_readings_are_the_state_and_missing_ones_are_predicted():
    y = np.array([[1.0], [50.0], [np.nan], [-3.0]])
    found = beliefs(build_estimator(scalar_system()), [1.0] * 4, y)
    assert states(found).ravel().tolist() == [1, 50, 26, -3]
    assert not found[-1].bias.any()


def test_a_nominal_model_is_offset_free_on_request():
    y = np.array([[6 - 6 * 0.5**k] for k in range(6)])
    found = beliefs(build_estimator(scalar_system(), offset_free=True), [1.0] * 6, y)
    assert found[-1].bias == pytest.approx([2], rel=1e-3)


def test_noise_that_nobody_stated_is_averaged_out_of_the_bias_and_shows_in_the_bands():
    y = np.random.default_rng(0).normal(6, 0.2, (150, 1))
    found = beliefs(build_estimator(scalar_system(), offset_free=True), [1.0] * 150, y)
    assert np.abs([belief.bias - 2 for belief in found[30:]]).max() < 0.1
    x, u, y = heater_run(0, 100)
    found = beliefs(build_estimator(heater()), u, y)[20:]
    assert np.mean(np.abs(states(found) - x[20:])[:, 0] < [2 * belief.state_std[0] for belief in found]) > 0.9


def test_with_exact_readings_the_bias_is_a_moving_average_of_the_errors():
    errors, y, average = np.random.default_rng(0).normal(0.03, 0.05, 30), [0.0], 0.0
    for error in errors:
        y.append(0.5 * y[-1] + error)
        average += 0.1 * (error - average)
    estimator = build_estimator(scalar_system(), known(["u"], {"x": 0.05}))
    last = beliefs(estimator, [0.0] * 31, np.array(y)[:, None])[-1]
    assert last.state == [y[-1]]
    assert last.bias == pytest.approx([average])


def test_noise_that_grows_widens_the_prediction():
    y = np.random.default_rng(0).normal(0, 1, (120, 1)) * np.repeat([0.04, 0.13, 0.04], 40)[:, None]
    estimator = build_estimator(scalar_system(), known(["u"], {"x": 0.05}), bias_gain=0)
    found, record = beliefs(estimator, [0.0] * 120, y), np.zeros((1, 2))
    ahead = [estimator.predict(found[k], record).state_std[0] for k in (39, 79, 119)]
    assert ahead == pytest.approx([0.05, 0.145, 0.05], rel=0.35)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize(
    ("slope", "sensor", "lasting"), [(1, 0.4, 0), (0.6, 0.6, 0), (0.05, 0, 0), (0.9, 0, 0.6), (0.9, 0.2, 0.4)]
)
def test_one_step_errors_are_split_by_how_long_they_last(seed, slope, sensor, lasting):
    from scipy.signal import lfilter

    white, noise, fresh = np.random.default_rng(seed).normal(size=(3, 4001))
    errors = np.sqrt(1 - lasting - sensor * (1 + slope**2)) * white
    errors += np.sqrt(sensor) * lfilter([1, -slope], 1, noise) + np.sqrt(lasting * 0.19) * lfilter(
        [1], [1, -0.9], fresh
    )
    shares = split_noise(errors[:, None], np.array([slope]))
    assert sensor - 0.1 <= shares.sensor[0] <= sensor + 0.02
    assert shares.disturbance[0] == pytest.approx(lasting, abs=0.1)


def test_a_learned_mismatch_filters_its_sensor_by_default():
    rng, x = np.random.default_rng(0), [0.0]
    u = np.repeat(rng.uniform(-2, 2, 400), 5)
    for move in u[:-1]:
        x.append(0.8 * x[-1] + 0.7 * move + rng.normal(0, 0.02))
    y = np.array(x) + rng.normal(0, 0.1, 2000)
    mismatch = bo.fit_affine(*scalar_system().mismatch(pd.DataFrame({"x": y, "u": u})))
    found = beliefs(build_estimator(scalar_system(), mismatch), u[:300], y[:300, None])
    error = np.std(states(found)[:, 0] - x[:300])
    assert error < 0.06
    assert error < found[-1].state_std[0] < 2 * error


def test_a_running_total_is_taken_as_read():
    system = bo.System(
        lambda x, total, u: {"x": 0.5 * x + u, "total": total + x},
        states=dict.fromkeys(["x", "total"]),
        inputs={"u": (-2, 2)},
        dt=1,
    )
    estimator = build_estimator(system, known(["u"], {"x": 0.1}), sensor_noise={"x": 0.05})
    one, other = (beliefs(estimator, [0.0] * 3, np.array([[0, 0], [0.1, a], [0, 2 * a]]))[-1] for a in (0, 7))
    assert other.state == pytest.approx([one.state[0], 14])


def test_a_learned_system_goes_on_estimating_its_parameters():
    noise = NoiseModel(
        np.array([SENSOR]),
        np.diag(PROCESS**2),
        ("loss",),
        np.ones(1),
        np.zeros(1),
        np.full(2, 6.0),
        np.eye(3),
    )
    _, u, y = heater_run(0, 150, lambda k: -0.4)
    last = beliefs(build_estimator(heater(), noise=noise), u, y)[-1]
    assert last.parameters["loss"] == pytest.approx(0.4, abs=3 * np.sqrt(last.covariance[-1, -1]))
    assert last.covariance[-1, -1] < 0.01**2

    fading = build_estimator(heater(), noise=replace(noise, partial=("loss",)))
    unread = beliefs(fading, u, np.where(np.arange(150)[:, None] < 50, y, np.nan))
    assert unread[49].parameters["loss"] == pytest.approx(0.4, abs=3 * unread[49].covariance[-1, -1] ** 0.5)
    assert (unread[-1].parameters["loss"], unread[-1].covariance[-1, -1]) == pytest.approx((0, 1), abs=0.01)


def test_dead_time_is_the_estimators_to_apply():
    _, u, y = heater_run(0, 20)
    u[:3] = u[0]
    late = beliefs(build_estimator(heater(delays={"u": 2}), **NOISE), np.append(u[2:], [0, 0]), y)
    assert states(late) == pytest.approx(states(beliefs(build_estimator(heater(), **NOISE), u, y)), abs=1e-4)


def test_the_horizon_keeps_pressures_positive_where_the_filter_does_not():
    # The batch reactor 2A → B of Haseltine and Rawlings (2005), with only the total pressure measured.
    def reactor(a, b, u):
        return {"a": a / (0.032 * a + 1), "b": b + 0.016 * a**2 / (0.032 * a + 1) + 0 * u}

    system = bo.System(
        reactor,
        states=dict.fromkeys("ab", (0, None)),
        inputs={"u": (0, 1)},
        dt=0.1,
        measurements=lambda a, b: {"P": a + b},
    )
    x = system.simulate({"a": 3, "b": 1}, pd.DataFrame({"u": np.zeros(40)})).to_numpy()
    y = x[:, 2:] + np.random.default_rng(0).normal(0, 0.1, (40, 1))
    prior = np.array([0.1, 4.5]), 36 * np.eye(2)
    noise = NoiseModel(np.array([0.1]), 1e-6 * np.eye(2), (), np.ones(0), np.ones(0), *prior)
    filtered, horizon = (
        states(beliefs(build_estimator(system, noise=noise, kind=k), np.zeros(40), y)) for k in KINDS
    )
    assert filtered.min() < -1
    assert horizon.min() >= 0
    assert horizon[-1] == pytest.approx(x[-1, :2], abs=0.15)


def test_the_horizon_does_not_hide_a_limit_that_is_really_broken():
    x, u, y = heater_run(0, 15)
    found = beliefs(build_estimator(heater(limits=(0, 3)), kind="mhe", **NOISE), u, y)
    assert found[-1].state == pytest.approx(x[-1], abs=0.5)


@pytest.mark.parametrize("kind", KINDS)
def test_a_belief_goes_through_a_file(kind, tmp_path, request):
    @storage.stored("Holder", "system belief")
    @dataclass
    class Holder(storage.Saveable):
        system: bo.System
        belief: Belief

    request.addfinalizer(lambda: storage.SCHEMA.pop(Holder))
    _, u, y = heater_run(0, 6)
    y[-1] = 99
    estimator = build_estimator(heater(), kind=kind, **NOISE)
    belief = beliefs(estimator, u, y)[-1]
    Holder(estimator.system, belief).save(tmp_path / "state")
    loaded, step = bo.load(tmp_path / "state"), (np.array([[0, 0, 1.0, 0]]), np.array([120.0]), np.zeros(4))
    expected = estimator.update(belief, *step).mean
    assert build_estimator(loaded.system, kind=kind, **NOISE).update(
        loaded.belief, *step
    ).mean == pytest.approx(expected)
    assert pickle.loads(pickle.dumps(estimator)).update(belief, *step).mean == pytest.approx(expected)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"kind": "ukf"}, "'ekf', 'mhe'"),
        ({"sensor_noise": {"TH": 1}}, "'TH', which is none of 'T1'"),
        ({"process_noise": {"TH": -1}}, "process_noise"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(bo.BhmoptError, match=message):
        build_estimator(heater(), **options)
