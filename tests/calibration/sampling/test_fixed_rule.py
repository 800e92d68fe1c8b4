"""The rule that chooses sets of hyperparameters, and the steady answers that it gives."""

import numpy as np
import pandas as pd
import pyomo.environ as pyo
import pytest

import bhmopt as bo
from bhmopt.calibration.sampling.fixed_rule import fit_gaussian, pattern
from bhmopt.numerics.ascent import Derivatives


@pytest.mark.parametrize(("pairs", "dimension"), [(3, 11), (6.4, 17), (12, 5), (7.5, 2)])
def test_a_pattern_has_the_moments_of_a_standard_normal_and_changes_smoothly(pairs, dimension):
    points, weights = pattern(pairs, dimension)
    np.testing.assert_allclose([weights @ points**0, 1 + weights @ points, weights @ points**2], 1)
    if pairs >= dimension:
        np.testing.assert_allclose(points.T * weights @ points, np.eye(dimension), atol=0.05)
    for step in (-1e-3, 1e-3):
        near, near_weights = pattern(pairs + step, dimension)
        assert near_weights @ np.exp(near) == pytest.approx(weights @ np.exp(points), rel=0.01)


def test_the_fit_recovers_a_gaussian_that_lies_far_out_in_the_prior():
    factor = np.random.default_rng(0).normal(size=(9, 9)) * np.logspace(-1, 2, 9)
    precision, mean, visits = factor @ factor.T + np.eye(9), np.linspace(-12, 5, 9), []

    def derivatives(z):
        return Derivatives(np.zeros(len(z)), (mean - z) @ precision, np.tile(precision, (len(z), 1, 1)))

    fitted = fit_gaussian(derivatives, *pattern(6, 9), visits.append)
    np.testing.assert_allclose(fitted.mean, mean, atol=1e-3)
    np.testing.assert_allclose(fitted.root @ fitted.root.T @ precision, np.eye(9), atol=1e-6)
    assert len(visits) == 1


def plant(rows):
    rng = np.random.default_rng(rows)
    X = pd.DataFrame(rng.uniform(1, 2, (rows, 3)), columns=["flow", "dose", "heat"])
    Y = pd.DataFrame({"made": X["flow"] * X["dose"] ** 0.7, "lost": np.sin(X["heat"]) + X["flow"]})
    return X, Y + rng.normal(0, 0.02, Y.shape)


def calibrated(X, Y, seed):
    def glass_box(flow, dose, k):
        return {"made": k * flow * dose, "lost": flow + k}

    return bo.calibrate(glass_box, X, Y, priors={"k": (0, 3)}, seed=seed)


@pytest.mark.parametrize("rows", [15, 240])
@pytest.mark.parametrize("learn", [calibrated, bo.fit_gp])
def test_seeds_and_the_order_of_rows_and_columns_leave_the_spread_alone(learn, rows):
    X, Y = plant(rows)
    new = 1.5 * X[:8]
    first = learn(X, Y, seed=0).predict(new).std
    second = learn(X.iloc[::-1, [2, 0, 1]], Y.iloc[::-1, ::-1], seed=1).predict(new).std
    np.testing.assert_allclose(second[first.columns], first, rtol=0.03)


def test_neither_a_seed_nor_one_more_row_moves_a_decision_beyond_the_data():
    rng = np.random.default_rng(1)
    t = rng.uniform(0.5, 12, 81)
    y = 5 * -np.expm1(-t / 6) + rng.normal(0, 0.05, 81)
    sds, longest = [], []
    for seed, rows in enumerate([80, 80, 80, 81]):
        options = {"priors": {"k": (0, 3)}, "input_bounds": {"t": (0, 20)}, "seed": seed}
        hybrid = bo.calibrate(lambda t, k: k * t, {"t": t[:rows]}, {"y": y[:rows]}, **options)
        m = pyo.ConcreteModel()
        m.t = pyo.Var(bounds=(10, 20), initialize=12)
        m.plant = bo.UncertainBlock(hybrid, inputs={"t": m.t})
        m.limit = pyo.Constraint(expr=m.plant.quantile("y", level=0.95) <= 6.5)
        m.time = pyo.Objective(expr=m.t, sense="maximize")
        bo.solve(m)
        sds.append(hybrid.predict({"t": [18]}).std["y"][0])
        longest.append(m.t.value)
    assert np.ptp(np.log(sds[:3])) < 0.03
    assert np.ptp(longest[:3]) < 0.15
    assert sds[3] == pytest.approx(sds[0], rel=0.1)
