"""Likelihoods in blocks, and low-rank variances."""

import copy

import numpy as np
import pandas as pd
import pyomo.environ as pyo
import pytest

import bhmopt as bo
from benchmarks.calibration_problems import Problem, coverage
from bhmopt.expressions import BlockAlgebra, objects


@pytest.fixture(scope="module")
def fitted():
    problem = Problem(inputs=2, parameters=2, outputs=1)
    X, Y, _ = problem.data(200, seed=1)
    return problem, problem.calibrate(X, Y, seed=0)


def symbolic(predictor, values):
    m = pyo.ConcreteModel()
    m.x = pyo.Var(range(len(values)), initialize=dict(enumerate(values)))
    return m, predictor.gaussians(objects(m.x.values())[None], np.array([0]), BlockAlgebra(m))


def test_a_low_rank_keeps_the_mean_and_barely_changes_the_variance(fitted):
    model, exact = fitted[1].residual_model, copy.copy(fitted[1])
    vars(exact)["residual_model"] = model.with_changes(supports=(None,))
    x = dict(zip(exact.inputs, np.random.default_rng(0).uniform(-0.1, 1.1, (2, 200)), strict=True))
    own, expected = (hybrid.predict(x, noise=False) for hybrid in (fitted[1], exact))
    assert model.supports[0].shape[1] < 80
    np.testing.assert_allclose(own.mean, expected.mean, atol=1e-9)
    np.testing.assert_allclose(own.std, expected.std, rtol=0.08)
    assert (own.std / expected.std).mean().item() == pytest.approx(1, abs=0.02)


def test_a_low_rank_is_the_same_in_pyomo_and_after_saving(fitted, tmp_path):
    _, expressions = symbolic(fitted[1], [0.3, 0.8])
    fitted[1].save(tmp_path / "model")
    numbers = bo.load(tmp_path / "model").gaussians(np.array([[0.3, 0.8]]), np.array([0]))
    assert pyo.value(expressions.model_covariance.item()) == pytest.approx(numbers.model_covariance.item())


def test_many_rows_cover(fitted):
    problem, hybrid = fitted
    new, observed, truth = problem.data(300, seed=2)
    assert 0.85 <= coverage(hybrid.predict(new), observed) <= 0.95
    assert coverage(hybrid.predict(new, noise=False), truth) >= 0.85


def test_a_dense_record_with_a_lag_still_extrapolates():
    t = np.arange(0, 900, 3.0)
    lagged = 40 * (1 - (150 * np.exp(-t / 150) - 25 * np.exp(-t / 25)) / 125)
    X, Y = pd.DataFrame({"t": t}), pd.DataFrame({"T": lagged + np.random.default_rng(0).normal(0, 0.1, 300)})

    def error(**options):
        priors = {"gain": (10, 100), "tau": (20, 900)}
        first_order = lambda t, gain, tau: gain * (1 - pyo.exp(-t / tau))  # noqa: E731
        hybrid = bo.calibrate(first_order, X[:200], Y[:200], priors=priors, seed=0, **options)
        return np.sqrt(np.mean((hybrid.predict(X[200:]).mean - Y[200:]).to_numpy() ** 2))

    assert error() < 1.1 * error(discrepancy=False)


def test_an_exact_variance_of_too_many_terms_is_refused():
    a = np.linspace(0, 1, 2500)
    gp = bo.GaussianProcess({"a": a}, {"y": a}, variance=1.0, length_scales=1.0)
    with pytest.raises(bo.LimitError, match="3,126,250 Pyomo terms"):
        symbolic(gp, [0.5])
