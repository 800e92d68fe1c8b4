"""Decisions on the default posterior, whose draws have Gaussian processes of their own."""

import numpy as np
import pyomo.environ as pyo
import pytest
from scipy import stats

import bhmopt as bo
from models import ballistics
from tests.calibration.brute_force import brute_force


def calibrated(draws):
    priors = {"inv_g": stats.norm(0.05, 0.1)}
    return bo.calibrate(
        ballistics.shot,
        ballistics.X,
        ballistics.Y,
        priors=priors,
        input_bounds=ballistics.INPUT_BOUNDS,
        draws=draws,
        seed=0,
    )


def test_both_reference_optima_are_found():
    optima = bo.solve(ballistics.least_miss_model(calibrated(4000), noise=False)).local_optima
    found = optima.iloc[:2, :3].sort_values(optima.columns[0]).to_numpy()
    assert found[:, :2].ravel() == pytest.approx([57, 22, 73, 72], rel=0.08)
    weights, _, means, variances = brute_force(found[:, :2])
    misses = stats.foldnorm(np.abs(means - 100) / variances**0.5, scale=variances**0.5).mean()
    assert found[:, 2] == pytest.approx(weights @ misses, rel=0.1)


def test_a_block_as_first_built_is_within_one_percent_everywhere():
    m = ballistics.least_miss_model(calibrated(2000))
    m.shot.cvar(lambda y: abs(y - 100), level=0.9), m.shot.quantile("y", level=0.95), m.shot.std("y")
    for m.v0.value, m.psi.value in np.random.default_rng(1).uniform([40, 5.7], [100, 85.5], (12, 2)):
        assert m.shot.check()["error"].max() < 0.01


def test_the_surface_has_the_papers_grid_optimum():
    m = ballistics.least_miss_model(ballistics.published_model(consistent_units=False))
    surface = bo.objective_surface(m, m.v0, m.psi, points=(50, 55)).stack()
    assert surface.idxmin() == pytest.approx((13.09, 64.49), abs=0.01)
    assert surface.max() == pytest.approx(126, rel=0.01)
    assert m.v0.value is None


def test_the_surface_leaves_out_infeasible_points():
    m = ballistics.least_miss_model(ballistics.published_model(50))
    m.slow = pyo.Constraint(expr=m.v0 <= 80)
    assert bo.objective_surface(m, m.v0, m.psi, points=(3, 2)).isna().all().tolist() == [False, False, True]
