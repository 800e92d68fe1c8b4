"""Readings of zero, and scales whose zero lies far from the readings."""

import numpy as np
import pandas as pd
import pyomo.environ as pyo
import pytest

import bhmopt as bo

NEW = pd.DataFrame({"a": [1.0, 2.5], "b": [1.0, 0.1]})
OPTIONS = {
    "gp": None,
    "joint": {},
    "noise alone": {"discrepancy": False},
    "runs": {"runs": np.arange(12) % 3},
    "sequential": {"method": "sequential", "sampler": "importance"},
}


def predicted(kind, seed, input_zero=0.0, output_zero=0.0):
    """The means and standard deviations at `NEW`, from data that are recorded with those offsets."""
    rng = np.random.default_rng(seed)
    X = pd.DataFrame(rng.uniform(0, 2, (12, 2)), columns=["a", "b"])
    y = 3 + 2 * X.a / (1 + 0.3 * X.a) + 0.2 * X.b + rng.normal(0, 0.03, 12)
    tables = X + input_zero, {"y": y + output_zero}

    def line(a, slope, level):
        return output_zero + level + slope * (a - input_zero)

    if kind == "gp":
        model = bo.fit_gp(*tables)
    else:
        priors = {"slope": (0, 5), "level": (0, 9)}
        model = bo.calibrate(line, *tables, priors=priors, draws=300, **OPTIONS[kind])
    prediction = model.predict(NEW + input_zero)
    return prediction.mean.y.to_numpy() - output_zero, prediction.std.y.to_numpy()


def assert_alike(first, second, share):
    assert np.abs((first[0] - second[0]) / first[1]).max() < share
    assert second[1] == pytest.approx(first[1], rel=share)


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("kind", OPTIONS)
def test_an_inputs_zero_changes_nothing(kind, seed):
    assert_alike(predicted(kind, seed), predicted(kind, seed, input_zero=[-273.15, 1e6][seed]), 0.01)


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("kind", OPTIONS)
def test_an_outputs_zero_changes_nothing_once_errors_cannot_be_relative(kind, seed):
    near, far, farther = (predicted(kind, seed, output_zero=zero) for zero in (1e6, 1e7, 2e9))
    assert_alike(near, far, 0.01)
    # Here rounding can send the chains along another path, as another seed would.
    assert_alike(near, farther, 0.25)


@pytest.mark.parametrize("seed", range(3))
def test_a_response_that_is_zero_in_half_its_range_keeps_its_mean(seed):
    rng = np.random.default_rng(seed)
    X = pd.DataFrame(rng.uniform(size=(360, 5)), columns=list("abcde"))
    y = 50 * X.a * np.maximum(0, np.cos(7 * X.b - 2 * X.c)) ** 2 * rng.normal(1, 0.03, 360)
    data = X[:60], {"y": y[:60]}
    for model in (
        bo.fit_gp(*data),
        bo.calibrate(lambda a, k: k * a, *data, priors={"k": (0, 50)}, draws=200),
    ):
        prediction = model.predict(X[60:])
        assert prediction.mean.y.mean() == pytest.approx(y[60:].mean(), rel=0.4)
        assert (y[60:] > prediction.quantile(0.95).y).mean() < 0.2


@pytest.mark.parametrize("slope", [0, 2, 3e7])
def test_data_without_noise_are_not_said_to_drift(slope):
    x = np.linspace(0, 10, 40)
    hybrid = bo.calibrate(lambda x, a: a * x, {"x": x}, {"y": slope * x}, priors={"a": (-1, 1 + 2 * slope)})
    assert hybrid.report().findings == ()


def test_no_row_is_dropped_where_a_yield_jumps_to_zero():
    X = pd.DataFrame(np.random.default_rng(21).uniform(size=(100, 3)), columns=list("abc"))
    assert bo.fit_gp(X, {"y": (20 + 30 * X.c) * (X.a - X.b < 0.2)}).suspect_rows == []


def test_exact_zeros_say_nothing_about_the_noise():
    x = np.linspace(0, 2, 40)
    y = np.where(x > 1.2, 4 * (x - 1.2) + np.random.default_rng(0).normal(0, 0.1, 40), 0)
    priors = {"onset": (0, 2), "gain": (1, 10)}
    hybrid = bo.calibrate(
        lambda x, onset, gain: gain * bo.maximum(0, x - onset), {"x": x}, {"y": y}, priors=priors
    )
    assert 0.06 < hybrid.predict({"x": 1.8}).std["y"].item() < 0.2


def test_the_next_runs_repeat_the_one_that_gave_product():
    rng = np.random.default_rng(1)
    X = pd.DataFrame(rng.uniform(size=(20, 3)), columns=list("abc"))
    hit = pd.DataFrame({"a": [0.3], "b": [0.6], "c": [0.5]})
    gp = bo.fit_gp(X, {"y": rng.normal(5, 1, 20)}).update(hit, {"y": [70.0]})
    m = pyo.ConcreteModel()
    m.x = pyo.Var(list("abc"), bounds=(0, 1))
    m.plant = bo.UncertainBlock(gp, inputs=dict(m.x.items()))
    m.product = pyo.Objective(expr=m.plant.mean("y"), sense=pyo.maximize)
    runs = bo.suggest(m, 2)
    assert np.linalg.norm(runs - hit.iloc[0], axis=1).min() < 0.15
    assert runs.attrs["expected_gain"] > 0.5
