"""Readings of zero, and scales whose zero lies far from the readings."""

import numpy as np
import pandas as pd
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
