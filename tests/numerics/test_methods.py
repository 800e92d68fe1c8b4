"""The shared numerical methods against closed forms."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from bhmopt.numerics.ascent import Derivatives
from bhmopt.numerics.iteration import iterate
from bhmopt.numerics.matrices import covariance_factors, leverages
from bhmopt.numerics.multistart import find_modes, screened
from bhmopt.numerics.roots import bracketed_root


def test_each_problem_takes_only_its_own_steps():
    steps = np.zeros(4)

    def count_down(iteration, rows, left):
        steps[rows] += 1
        return left > 1, left - 1

    iterate(count_down, 5, np.array([3, 1, 9, 2]))
    assert steps.tolist() == [3, 1, 5, 2]


@pytest.mark.parametrize("bracket", [{}, {"low": -1e3, "high": 1e3}])
@pytest.mark.parametrize("with_slopes", [False, True])
def test_roots_are_found_where_plain_newton_diverges(bracket, with_slopes):
    rng = np.random.default_rng(0)
    roots = rng.uniform(-500, 500, 200)
    steepness = 10 ** rng.uniform(-2, 3, 200)

    def gaps(x, rows):
        scaled = steepness[rows] * (x - roots[rows])
        return np.arctan(scaled), steepness[rows] / (1 + scaled**2) if with_slopes else None

    assert_allclose(bracketed_root(gaps, np.zeros(200), tolerance=1e-10, resolution=0, **bracket), roots)


def test_a_jump_is_located_and_a_function_without_values_gives_nan():
    def gaps(x, rows):
        return np.where(rows == 0, np.where(x < 0.3, -1, 1), np.nan), None

    assert_allclose(bracketed_root(gaps, np.zeros(2), tolerance=1e-8, resolution=1e-11), [0.3, np.nan])


def test_many_starts_give_each_peak_once_and_the_highest_first():
    def tilted_wells(z):
        value = -25 * (z[:, 0] ** 2 - 1) ** 2 - 0.1 * z[:, 0]
        return Derivatives(value, -100 * z * (z**2 - 1) - 0.1, 200 * z[..., None] ** 2 + 1)

    candidates = np.random.default_rng(0).uniform(-3, 3, (200, 1))
    starts = screened(candidates, tilted_wells(candidates).value, 20)
    modes = find_modes(tilted_wells, starts)
    assert_allclose(modes.points[:, 0], [-1, 1], atol=0.01)


def test_covariances_and_leverages_do_not_depend_on_units():
    jacobian = np.random.default_rng(0).normal(size=(12, 3))
    units = np.array([1e-9, 1, 1e12])
    covariance = np.linalg.inv(jacobian.T @ jacobian)
    factor = covariance_factors(((jacobian * units).T @ (jacobian * units))[None])[0] * units[:, None]
    assert_allclose(factor @ factor.T, covariance)
    repeated = np.hstack([jacobian * units, jacobian[:, :1]])
    assert_allclose(leverages(repeated), np.diag(jacobian @ covariance @ jacobian.T))
