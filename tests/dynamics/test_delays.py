import numpy as np
import pandas as pd
import pytest

import bhmopt as bo
from bhmopt.dynamics.delays import held_means
from bhmopt.filtering.timeline import read_timeline


def response(inputs, times, lag, tau, power=1):
    """A first-order lag from rest at 0, under `inputs` that hold for a unit of time each."""
    moves = np.diff(np.asarray(inputs) ** power, prepend=0)
    since = np.maximum(np.asarray(times)[:, None] - np.arange(len(moves)) - lag, 0)
    return (1 - np.exp(-since / tau)) @ moves


def fork(delays, **options):
    return bo.System(
        lambda near, far, u: {"near": (u - near) / 2, "far": (u**2 - far) / 3},
        states={"near": None, "far": None},
        inputs={"u": None},
        parameters={"lag": 2.6},
        measurements=lambda near, far: {"fast": near, "lab": far},
        delays=delays,
        **{"dt": 1, "continuous": True} | options,
    )


def moves(seed, count=40):
    return np.append(0, np.random.default_rng(seed).uniform(-1, 1, count - 1))


@pytest.mark.parametrize("seed", range(4))
def test_a_simulation_has_every_kind_of_dead_time_exactly(seed):
    whole, path, lab = np.random.default_rng(seed).uniform(0, 6, 3)
    u, times = moves(seed), np.arange(40.0)
    system = fork({"u": whole, ("u", "far"): path, "lab": lab, "fast": "lag"})
    run = system.simulate({"near": 0, "far": 0}, {"u": u})
    assert run["near"].to_numpy() == pytest.approx(response(u, times, whole, 2), abs=1e-6)
    assert run["fast"].to_numpy() == pytest.approx(response(u, times, whole + 2.6, 2), abs=1e-6)
    assert run["far"].to_numpy() == pytest.approx(response(u, times, path, 3, power=2), abs=1e-6)
    assert run["lab"].to_numpy() == pytest.approx(response(u, times, path + lab, 3, power=2), abs=1e-6)


def test_a_discrete_model_is_read_between_its_steps():
    system = bo.System(
        lambda x, u: {"x": x + u},
        states={"x": None},
        inputs={"u": None},
        dt=0.1,
        delays={"u": 1.25, "x": 0.5},
    )
    run = system.simulate({"x": 0}, {"u": [0, 4, 0, 0, 0, 0]})
    assert run["x"].tolist() == pytest.approx([0, 0, 0, 1.5, 3.5, 4])


def test_the_mismatch_of_a_plant_that_is_the_model_is_zero():
    system = fork({"u": "lag", ("u", "far"): 0.3, "lab": 4})
    log = pd.DataFrame({"u": moves(0)})
    X, Y = system.mismatch(log.join(system.simulate({"near": 1, "far": 0}, log)[["fast", "lab"]]))
    assert X.index.tolist() == list(range(3, 35))
    assert X["u"][10] == pytest.approx(0.4 * log["u"][8] + 0.6 * log["u"][7])
    assert X["u->far"][10] == pytest.approx(0.7 * log["u"][10] + 0.3 * log["u"][9])
    assert np.abs(Y.to_numpy()).max() < 1e-6


def test_held_means_are_those_of_the_signal():
    rng = np.random.default_rng(0)
    times, values = np.append(0, rng.uniform(0.1, 1, 9).cumsum()), rng.normal(size=10)
    starts = rng.uniform(-2, 6, 20)
    ends = starts + rng.uniform(0, 3, 20)
    dense = values[(np.searchsorted(times, np.linspace(starts, ends, 20_000)) - 1).clip(0)]
    assert held_means(times, values, starts, ends) == pytest.approx(dense.mean(axis=0), abs=1e-3)


def test_late_readings_lie_at_the_times_of_their_samples():
    log = pd.DataFrame(
        {"t": [0, 1, 2, 3, 3, 5], "u": 0.0, "fast": np.arange(6.0), "lab": 10 + np.arange(6.0)}
    )
    timeline = read_timeline(fork({"lab": 1.5}), log, time="t", runs=None, learned=[])
    clock, rows = np.append(0, timeline.rows.length.cumsum())[:-1], timeline.rows
    read = rows.used[:, 1] > 0
    assert clock[read].tolist() == [0.5, 1.5, 1.5, 3.5]
    assert rows.readings[read, 1].tolist() == [12, 13, 14, 15]
    assert rows.readings[timeline.points, 0].tolist() == log["fast"].tolist()
    assert np.array_equal(timeline.sampled[2:, 1], np.flatnonzero(read))


@pytest.mark.parametrize(
    ("delays", "message"),
    [
        ({"near": 1}, "none of 'u', 'fast', 'lab'"),
        ({"u": "dead"}, "'dead', which is not in parameters"),
        ({("u", "lab"): 1}, "a path leads from one of the inputs"),
        ({"lab": -1}, "in steps"),
    ],
)
def test_a_dead_time_that_cannot_be_read_is_refused(delays, message):
    with pytest.raises(bo.BhmoptError, match=message):
        fork(delays)


def test_a_path_must_be_the_only_way_from_its_input_to_its_state():
    options = {"states": {"a": None, "b": None}, "inputs": {"u": None}, "dt": 1, "delays": {("u", "b"): 1}}
    with pytest.raises(bo.ModelError, match="'b' does not use 'u'"):
        bo.System(lambda a, u: {"a": u, "b": a}, **options)
    with pytest.raises(bo.ModelError, match="through an algebraic variable"):
        bo.System(lambda z, u: {"a": u, "b": u + z, "z": z == 2 * u}, algebraic={"z": 0}, **options)


def test_a_column_cannot_vary_a_dead_time():
    with pytest.raises(bo.DataError, match="A dead time is constant"):
        fork({"u": "lag"}).simulate({"near": 0, "far": 0}, {"u": [0, 1], "lag": [2.6, 3]})
