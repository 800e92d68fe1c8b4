"""The solver behind EquationModel, against closed forms."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyomo.environ as pyo
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy.optimize import brentq

import bhmopt as bo


def one_equation(residual, *, start=1.0, bounds=(None, None), x=1.0, k=1.0):
    """The model residual(z, x, k) = 0, with the output z."""
    m = pyo.ConcreteModel()
    m.x, m.k = pyo.Var(initialize=x), pyo.Var(initialize=k)
    m.z = pyo.Var(initialize=start, bounds=bounds)
    m.equation = pyo.Constraint(expr=residual(m.z, m.x, m.k) == 0)
    return bo.EquationModel(lambda: m, inputs={"x": "x"}, parameters={"k": "k"}, outputs={"z": "z"})


def tank(z, x, k):
    return x - z - k * z**2


def tank_root(x, k):
    return 2 * x / (1 + np.sqrt(1 + 4 * k * x))


def column(*values):
    return np.array(values, dtype=float).reshape(-1, 1)


@pytest.mark.parametrize("draws", [1, 5, 700])
@pytest.mark.parametrize("bounds", [(0, None), (None, None)])
def test_a_quadratic_balance_gives_its_positive_root_over_many_decades(bounds, draws):
    x, k = column(1e-3, 0.3, 1, 50, 1e4), 10 ** np.random.default_rng(0).uniform(-5, 7, (draws, 1))
    values, slopes = one_equation(tank, bounds=bounds).sensitivities(x, k)
    exact = tank_root(x.T, k)
    assert_allclose(values[..., 0], exact, rtol=1e-8)
    assert_allclose(slopes[..., 0, 0], -(exact**2) / (1 + 2 * k * exact), rtol=1e-7)


def test_a_start_near_the_negative_root_still_gives_the_one_in_bounds():
    def shifted(z, x, k):
        return (z + x) * (z - k) * (z + 2 * x)

    model = one_equation(shifted, start=0.0, bounds=(0, None), x=0.01, k=0.05)
    assert_allclose(model.values(column(0.01, 3), column(0.05, 7))[..., 0], [[0.05, 0.05], [7, 7]])


def test_a_point_with_no_root_in_bounds_is_nan_and_spares_the_others():
    model = one_equation(lambda z, x, k: z**2 - (x - k), bounds=(0, 3), x=2.0)
    values, slopes = model.sensitivities(column(5, 0.5, 17, np.nan), column(1, 0.25))
    expected = np.array([[2, np.nan, np.nan, np.nan], [4.75**0.5, 0.5, np.nan, np.nan]])
    assert_allclose(values[..., 0], expected)
    assert_allclose(slopes[..., 0, 0], -0.5 / expected)
    with pytest.raises(bo.SolveError, match=r"row 1 of X: z would be 4, and must lie in \[0, 3\]"):
        model.solve({"x": [5, 17]})
    with pytest.raises(bo.SolveError, match="row 0 of X: neither"):
        model.solve({"x": [0.5]})


def test_an_exothermic_tank_stays_on_its_branch_until_it_ignites():
    def conversion(z, x, k):
        return x * (1 - z) * pyo.exp(k * z) - z

    def lowest_root(x, k):
        grid = np.linspace(0, 1, 2001)
        first = np.argmax(x * (1 - grid) * np.exp(k * grid) < grid)
        return brentq(lambda z: conversion(z, x, k), grid[first - 1], grid[first], xtol=1e-14)

    model = one_equation(conversion, start=0.0, bounds=(0, 1), x=0.005, k=8.0)
    x, k = column(0.002, 0.02, 0.04, 0.05, 0.06, 0.2), column(7, 7.5, 8, 8.5, 9)
    expected = [[lowest_root(a, b) for a in x[:, 0]] for b in k[:, 0]]
    assert_allclose(model.values(x, k)[..., 0], expected, rtol=1e-8)


def test_results_do_not_depend_on_earlier_calls():
    x, k = column(0.5, 2), np.random.default_rng(1).lognormal(size=(20, 1))
    used = one_equation(tank)
    used.sensitivities(x, 1e5 * k)
    used.values(100 * x, k)
    assert (used.values(x, k) == one_equation(tank).values(x, k)).all()


@pytest.mark.parametrize("x", [None, 0.0, -1.0])
def test_a_model_that_does_not_solve_as_built_solves_at_the_data(x):
    model = one_equation(lambda z, x, k: x * pyo.exp(z) - k, start=None, x=x)
    assert_allclose(model.values(column(2, 5), column(3))[0, :, 0], np.log([3 / 2, 3 / 5]))


def test_a_pivot_that_vanishes_at_one_point_does_no_harm():
    m = pyo.ConcreteModel()
    m.x, m.k, m.z = pyo.Var(initialize=500), pyo.Var(initialize=2), pyo.Var([0, 1], initialize=1)
    m.first = pyo.Constraint(expr=m.x * m.z[0] + m.k * m.z[1] == 1)
    m.second = pyo.Constraint(expr=m.k * m.z[0] + m.x * m.z[1] == 2)
    model = bo.EquationModel(lambda: m, inputs={"x": "x"}, parameters={"k": "k"}, outputs={"z": "z[0]"})
    x = column(0, 1e-13, 1e-7, 1)
    values, slopes = model.sensitivities(x, column(2))
    assert_allclose(values[0], (x - 4) / (x**2 - 4), rtol=1e-9)
    assert_allclose(slopes[0, :, 0], (4 * (x - 4) - 2 * (x**2 - 4)) / (x**2 - 4) ** 2, rtol=1e-6)


@settings(derandomize=True, max_examples=25, deadline=None)
@given(seed=st.integers(0, 10_000), size=st.integers(1, 12), decades=st.sampled_from([0, 8]))
def test_random_sparse_systems_in_any_units_are_solved_with_exact_slopes(seed, size, decades):
    random = np.random.default_rng(seed)
    coupling = random.uniform(-1, 1, (size, size)) * (random.random((size, size)) < 0.25)
    matrix = coupling + np.diag(1 + np.abs(coupling).sum(axis=1))
    cubic, load = random.random(size) < 0.5, random.uniform(0.5, 2, size)
    unit, weight = 10.0 ** random.uniform(-decades, decades, (2, size))
    m = pyo.ConcreteModel()
    m.x, m.k = pyo.Var(initialize=1), pyo.Var(initialize=1)
    m.z, m.rows = pyo.Var(range(size), initialize=dict(enumerate(0.5 * unit))), pyo.ConstraintList()
    z = [m.z[j] / unit[j] for j in range(size)]
    for i in random.permutation(size):
        terms = sum(matrix[i, j] * z[j] for j in np.flatnonzero(matrix[i])) + float(cubic[i]) * z[i] ** 3
        m.rows.add(weight[i] * (terms - m.x * m.k * load[i]) == 0)
    outputs = {f"z{j}": f"z[{j}]" for j in range(size)}
    model = bo.EquationModel(lambda: m, inputs={"x": "x"}, parameters={"k": "k"}, outputs=outputs)
    x, k = column(-30, 0.1, 4), column(0.5, 1, 9)
    values, slopes = model.sensitivities(x, k)
    for draw, row in np.ndindex(3, 3):
        root = values[draw, row] / unit
        assert_allclose(matrix @ root + cubic * root**3, x[row] * k[draw] * load, rtol=1e-8)
        exact = np.linalg.solve(matrix + np.diag(3 * cubic * root**2), x[row] * load)
        assert_allclose(slopes[draw, row, :, 0] / unit, exact, rtol=1e-6, atol=1e-9)


@pytest.mark.parametrize("draws", [2, 300])
def test_every_pyomo_function_agrees_with_pyomo(draws):
    functions = "exp log log10 sqrt sin cos tan asin acos atan sinh cosh tanh asinh atanh ceil floor"

    def everything(x, k):
        total = sum(getattr(pyo, name)(x * k) for name in functions.split()) + pyo.acosh(1 + x * k)
        return total + abs(x - k) + x**k + 1 / k + k**1.5 + bo.maximum(x, k) + 2 * bo.minimum(x, k**2)

    x, k = column(0.3, 0.7), np.linspace(0.2, 0.9, draws)[:, None]
    values, slopes = one_equation(lambda z, x, k: z - everything(x, k), x=0.5, k=0.6).sensitivities(x, k)
    exact = np.vectorize(everything)
    assert_allclose(values[..., 0], exact(x.T, k))
    assert_allclose(slopes[..., 0, 0], (exact(x.T, k + 1e-7) - exact(x.T, k - 1e-7)) / 2e-7, rtol=1e-6)


def test_threads_can_share_a_model():
    model, x = one_equation(tank), np.linspace(1, 9, 200)[:, None]
    model.values(x, column(1))
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda k: model.values(x, column(k))[0], range(1, 200)))
    assert_allclose(found, [tank_root(x, k) for k in range(1, 200)], rtol=1e-8)


def test_repeated_draws_and_rows_keep_their_places():
    random = np.random.default_rng(2)
    x, k = random.choice([3.0, 1, np.nan, 2], (30, 1)), random.choice(random.lognormal(size=50), (400, 1))
    assert_allclose(one_equation(tank).values(x, k)[..., 0], tank_root(x.T, k), rtol=1e-8)


def test_a_branch_that_turns_a_corner_beside_a_bound_is_followed_without_ipopt(monkeypatch):
    """A flash with a trace of gas: y · V = 1e-9, and either y or V all but vanishes."""
    m = pyo.ConcreteModel()
    m.x, m.k = pyo.Var(initialize=1), pyo.Var(initialize=0.5)
    m.V, m.y = pyo.Var(initialize=0.5, bounds=(0, None)), pyo.Var(initialize=2e-9, bounds=(0, 1))
    m.trace = pyo.Constraint(expr=m.y * m.V == 1e-9)
    m.total = pyo.Constraint(expr=m.V - m.y == m.x - m.k)
    model = bo.EquationModel(m, inputs={"x": "x"}, parameters={"k": "k"}, outputs={"V": "V"})
    model.solve({"x": [1]})
    monkeypatch.setattr(model._function.system, "find", None)
    x, k = column(0.1, 0.5, 0.9), np.linspace(0.2, 0.8, 61)[:, None]
    larger = (np.abs(x.T - k) + np.sqrt((x.T - k) ** 2 + 4e-9)) / 2
    assert_allclose(model.values(x, k)[..., 0], np.where(k < x.T, larger, 1e-9 / larger), rtol=1e-4)


@pytest.mark.parametrize("smoothing", [1e-2, 1e-4, 1e-6, 1e-9])
def test_a_smooth_maximum_whose_terms_cancel_is_solved_on_both_sides(smoothing):
    def excess(z, x, k):
        return z + z**3 - (x - 3.1 + pyo.sqrt((x - 3.1) ** 2 + (k * smoothing) ** 2)) / 2

    x, k = np.linspace(0.5, 5, 40)[:, None], np.linspace(0.5, 2, 30)[:, None]
    z = one_equation(excess, bounds=(0, None)).values(x, k)[..., 0]
    assert_allclose(z + z**3, (x.T - 3.1 + np.hypot(x.T - 3.1, k * smoothing)) / 2, rtol=1e-8, atol=1e-12)


@pytest.mark.parametrize("smoothing", [1e-2, 1e-4, 1e-6, 1e-9])
def test_a_smoothed_complementarity_gives_its_tiny_slack(smoothing):
    def complementarity(z, x, k):
        return z + k * x - pyo.sqrt((z - k * x) ** 2 + smoothing**2)

    x, k = np.linspace(0.5, 5, 40)[:, None], np.linspace(0.5, 2, 30)[:, None]
    z = one_equation(complementarity, start=0.01, bounds=(0, None)).values(x, k)[..., 0]
    assert_allclose(z, smoothing**2 / (4 * k * x.T), atol=1e-12)
