import numpy as np
import pandas as pd
import pytest
from scipy.integrate import solve_ivp

import bhmopt as bo
from models import plasma_jet_plant as jet
from tests.control.helpers import JET, known, scalar_system, tank

LOG = pd.DataFrame({"x": [2.0, 3, 1, 4, 6, 5], "u": [1.0, 0, 1, 2, 0, 1], "batch": list("aaabbb")})


def test_mismatch_is_the_one_step_error():
    log = jet.generate_log(30)
    X, Y = JET.mismatch(log.drop(columns="dose"), states=["Ts", "Tg"])
    for found, expected in zip((X, Y), jet.mismatch_data(log), strict=True):
        pd.testing.assert_frame_equal(found, expected, check_index_type=False)


def test_no_step_spans_two_runs_or_an_empty_row():
    X, Y = scalar_system().mismatch(LOG, run="batch", lags=1)
    assert X.to_dict("list") == {"x": [3, 6], "u": [0, 0], "x_lag1": [2, 4], "u_lag1": [1, 2]}
    assert Y["x"].tolist() == [-0.5, 2]
    gapped = LOG.reindex([0, 1, 2, 9, 3, 4, 5])
    assert scalar_system().mismatch(gapped, lags=1)[1].equals(Y)


def test_a_log_as_people_save_it():
    messy = pd.DataFrame({" x ": ["2,0", "3,5", "1,25"], "u": [1, 0, 1]})
    assert scalar_system().mismatch(messy)[1]["x"].tolist() == [1.5, -0.5]


def test_measured_disturbances_and_B_d():
    system = bo.System(
        lambda a, b, u, d: {"a": a + u + d, "b": b},
        states={"a": None, "b": None},
        inputs={"u": (0, 1)},
        dt=1,
        parameters={"d": 0.0},
        B_d=pd.DataFrame({"leak": {"a": 1.0, "b": -2.0}}),
    )
    X, Y = system.mismatch(pd.DataFrame({"a": [0, 4], "b": [0, -2], "u": [1, 0], "d": [2, 0]}))
    assert list(X) == ["a", "b", "u", "d"]
    assert Y["leak"].tolist() == pytest.approx([1])


@pytest.mark.parametrize("rate", [2.0, 1e4])
def test_an_ode_step_matches_an_integrator_even_when_stiff(rate):
    def rates(a, b, u):
        return {"a": u - a**2, "b": rate * (a - b)}

    states = {"a": None, "b": None}
    system = bo.System(rates, states=states, inputs={"u": (0, 2)}, dt=0.5, continuous=True, elements=2)
    exact = solve_ivp(
        lambda _, x: list(rates(*x, 1.5).values()), (0, 0.5), [0.3, 0], "Radau", rtol=1e-9, atol=1e-9
    )
    assert system.advance(np.array([[0.3, 0, 1.5]]))[0] == pytest.approx(exact.y[:, -1], abs=1e-5)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"states": {"x": (2, 1)}}, "not below"),
        ({"states": {"x": 3}}, "lower, upper"),
        ({"states": {"x": (0, "top")}}, "'top'"),
        ({"states": {"x": None, "y": None}}, "'y'"),
        ({"inputs": {"x": None}}, "only one of"),
        ({"inputs": {"v": None}}, "'u'"),
        ({"dt": 0}, "dt"),
        ({"B_d": pd.DataFrame({"w": {"y": 1}})}, "rows of B_d"),
    ],
)
def test_bad_systems_are_refused(change, message):
    with pytest.raises(bo.BhmoptError, match=message):
        bo.System(tank, **{"states": {"x": None}, "inputs": {"u": (0, 1)}, "dt": 1} | change)


@pytest.mark.parametrize(
    ("log", "message"),
    [
        (LOG.drop(columns="u"), "'u'"),
        (LOG.assign(x=[1, np.nan] * 3), "no whole step. .x. has no value in 3 of 6 rows"),
        (LOG[:1], "no whole step"),
    ],
)
def test_bad_logs_are_refused(log, message):
    with pytest.raises(bo.DataError, match=message):
        scalar_system().mismatch(log)


def test_the_envelope_holds_each_row_as_often_as_its_samples_imply():
    rng = np.random.default_rng(0)
    log = pd.DataFrame({"u": rng.uniform(-1, 1, 1500), "x": 0.0})
    x = [0.0]
    for u in log["u"][:-1]:
        x.append(0.5 * x[-1] + 1.3 * u + rng.normal(0, 0.1))
    log["x"] = x
    right, wrong = (known(["u"], {"x": 0.1}, lambda u, gain=gain: [gain * u]) for gain in (0.3, 0.0))
    envelope = bo.trajectory_envelope(scalar_system(), right, {"x": 0}, log, samples=9)
    assert envelope.coverage(log)["x"] == pytest.approx(0.8, abs=0.04)
    assert (
        bo.trajectory_envelope(scalar_system(), wrong, {"x": 0}, log[:200], samples=9).coverage(log[:200])[
            "x"
        ]
        < 0.65
    )
