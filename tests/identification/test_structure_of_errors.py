"""Errors that the form of the physics rules out: at the start of growth, and in a copy of another value."""

import numpy as np
import pandas as pd
import pyomo.environ as pyo
import pytest

import bhmopt as bo
from bhmopt.identification import starts

CULTURE = bo.System(
    lambda S, X, rate, K: {"S": -2 * rate * S / (K + S) * X, "X": rate * S / (K + S) * X},
    states={"S": None, "X": None},
    parameters={"rate": 0.45, "K": 3},
    measurements=["X"],
    dt=0.5,
    continuous=True,
)
OUTBREAK = bo.System(
    lambda S, E, A, C, contact, recovery: {
        "S": -contact * S * (C + A / 2) / 1e6,
        "E": contact * S * (C + A / 2) / 1e6 - 0.4 * E,
        "A": 0.1 * E - recovery * A,
        "C": 0.3 * E - recovery * C,
    },
    states=dict.fromkeys("SEAC"),
    parameters={"contact": 0.8, "recovery": 0.2},
    measurements=["C"],
    dt=1,
    continuous=True,
)


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize(
    ("system", "start", "unknown"),
    [
        (CULTURE, {"S": 20, "X": 1e-4}, ()),
        (CULTURE, {"S": 20, "X": 1e-3}, ("X",)),
        (OUTBREAK, {"S": 1e6, "E": 0, "A": 0, "C": 10}, ()),
    ],
    ids=["culture", "culture with no known inoculum", "outbreak"],
)
def test_exact_growth_from_a_few_is_not_ruined(system, start, unknown, seed):
    (sensor,) = system.measurements
    truth = system.simulate(start, pd.DataFrame(index=range(90)))[sensor]
    log = pd.DataFrame({sensor: np.random.default_rng(seed).normal(truth, 0.015 * truth.max())})
    initial = {name: value for name, value in start.items() if name not in unknown}
    priors = {name: (0, 5 * value) for name, value in system.parameters.items()}
    free = bo.identify(system, log, priors=priors, initial=initial).predict(log)
    assert np.sqrt(np.mean((free.mean[sensor] - truth) ** 2)) < 0.02 * truth.max()
    assert free.std[sensor].mean() < 0.15 * truth.max()


def test_a_hidden_copy_of_an_input_is_exact():
    system = bo.System(
        lambda y, newer, older, u, gain: {"y": 0.7 * y + gain * older, "newer": u, "older": newer},
        states=dict.fromkeys(["y", "newer", "older"]),
        inputs={"u": (0, 1)},
        parameters={"gain": 0.5},
        measurements=["y"],
        dt=1,
    )
    rng, start = np.random.default_rng(0), dict.fromkeys(system.states, 0)
    log = pd.DataFrame({"u": rng.random(20).repeat(5)})
    log["y"] = rng.normal(np.tanh(system.simulate(start, log)["y"]), 0.01)
    states = bo.identify(system, log, priors={"gain": (0.1, 2)}, initial=start).predict(log, states=True)
    assert states.mean["older"][2:].to_numpy() == pytest.approx(log["u"][:-2])
    assert states.std["older"].max() == 0 < states.std["y"].max()


def tanks(upper_limit, measurements):
    return bo.System(
        lambda upper, lower, q, valve: {
            "upper": q - 0.6 * pyo.sqrt(upper),
            "lower": 0.6 * pyo.sqrt(upper) - valve * pyo.sqrt(lower),
        },
        states={"upper": (None, upper_limit), "lower": None},
        inputs={"q": (0.4, 1.2)},
        parameters={"valve": 0.5},
        measurements=measurements,
        dt=1,
        continuous=True,
    )


@pytest.mark.parametrize(
    ("limit", "sensors", "named"),
    [(4, ["lower"], True), (None, ["lower"], False), (4, ["upper", "lower"], False)],
)
def test_the_report_names_a_limited_state_whose_band_is_the_priors(limit, sensors, named):
    system, rng = tanks(limit, sensors), np.random.default_rng(0)
    log = pd.DataFrame({"q": rng.uniform(0.5, 1.1, 10).repeat(10)})
    log[sensors] = rng.normal(system.simulate({"upper": 2, "lower": 3}, log)[sensors], 0.03)
    report = bo.identify(system, log, priors={"valve": (0.1, 1)}, initial={"upper": 2}).report()
    assert any("'upper'" in each and "spot readings" in each for each in report.findings) == named
    assert any("divides each sensor's errors" in note for note in report.notes) == (len(sensors) > 1)


def test_a_model_that_is_too_large_is_refused_before_any_search(monkeypatch):
    monkeypatch.delattr(starts, "find_valley")
    names = [f"x{i}" for i in range(80)]

    def chain(u, k, **x):
        return {
            name: k * (feed - x[name]) for name, feed in zip(names, [u, *map(x.get, names)], strict=False)
        }

    system = bo.System(
        chain,
        states=dict.fromkeys(names),
        inputs={"u": (0, 1)},
        parameters={"k": 1},
        measurements=names[-1:],
        dt=1,
        continuous=True,
    )
    with pytest.raises(bo.LimitError, match="limit is 4,000"):
        bo.identify(system, {"u": np.arange(50) % 2, "x79": np.linspace(0, 1, 50)}, priors={"k": (0.1, 5)})
