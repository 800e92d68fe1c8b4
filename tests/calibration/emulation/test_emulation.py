"""Emulators, against the formulas that they stand in for."""

import math
import pickle
import time
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import numpy as np
import pandas as pd
import pyomo.environ as pyo
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from scipy.optimize import brentq

import bhmopt as bo
from benchmarks.emulation import PROBLEMS, compare
from bhmopt.calibration.emulation.fit import _Likelihood
from bhmopt.expressions import BlockAlgebra, objects

RANGES = {"inputs": {"t": (0.2, 3)}, "parameters": {"k": (0.1, 3)}}
QUICK = {"priors": {"k": (0.1, 3)}, "discrepancy": False, "draws": 500}
X = pd.DataFrame({"t": np.linspace(0.3, 2.8, 8)})
Y = pd.DataFrame({"c": 1 / (1 + 0.9 * X["t"]) + np.random.default_rng(0).normal(0, 0.005, 8)})


def decay(t, k):
    return 1 / (1 + k * t)


def wavy(t, k):
    return np.sin(2 * k * t) + k


def table_of(function, rows, seed=0):
    t, k = np.random.default_rng(seed).uniform([0.2, 0.1], [3, 3], (rows, 2)).T
    return pd.DataFrame({"t": t, "k": k, "c": function(t, k)})


@cache
def traced():
    return bo.calibrate(decay, X, Y, **QUICK).draws["k"]


def agrees(hybrid):
    draws, exact = hybrid.draws["k"], traced()
    return abs(draws.mean() - exact.mean()) < 0.2 * exact.std() and 0.8 < draws.std() / exact.std() < 1.25


@pytest.mark.parametrize(
    ("name", "seed"),
    [
        pytest.param(name, seed, marks=[] if (name, seed) == ("damped spring", 0) else pytest.mark.study)
        for name in PROBLEMS
        for seed in range(3)
    ],
)
def test_an_emulated_ode_gives_the_posterior_of_its_formula(name, seed):
    found = compare(PROBLEMS[name], seed, discrepancy=False)
    assert found.runs <= 200
    assert max(found.shift, found.widening) < 0.1


@pytest.mark.study
@pytest.mark.parametrize("name", PROBLEMS)
def test_an_emulated_ode_gives_that_posterior_with_a_discrepancy(name, request):
    if name == "damped spring":
        request.applymarker(pytest.mark.xfail(reason="A small, distant part of the posterior is missed."))
    found = compare(PROBLEMS[name], 0, discrepancy=True)
    assert found.runs <= 200
    assert max(found.shift, found.widening) < 0.1


@pytest.mark.parametrize("function", [decay, wavy])
def test_slopes_and_pyomo_expressions_agree_with_the_values(function):
    box = bo.emulate(function, **RANGES)
    x, theta, step = np.array([[0.5], [2.2]]), np.array([[0.4], [1.7]]), 1e-3
    values, slopes = box.sensitivities(x, theta)
    differences = (box.values(x, theta + step) - box.values(x, theta - step)) / (2 * step)
    assert_allclose(slopes[..., 0], differences, rtol=1e-4)
    m = pyo.ConcreteModel()
    m.t, m.k = pyo.Var(initialize=0.5), pyo.Var(initialize=1.7)
    xp, t, k = BlockAlgebra(m), objects([m.t])[None], objects([m.k])[None]
    for parameters in (theta[1:], k):
        assert pyo.value(box.values(t, parameters, xp).item()) == pytest.approx(values[1, 0, 0], rel=1e-7)
    variance = box.error_in_groups(x[None, :1], values[1:, :1, 0], "y").item()
    assert pyo.value(box.error_in_groups(t[None], values[1:, :1, 0], "y", xp).item()) == pytest.approx(
        variance, rel=1e-3
    )


@pytest.mark.parametrize("kernel", ["matern52", "squared_exponential"])
def test_the_fit_has_the_right_gradient(kernel):
    rng = np.random.default_rng(0)
    runs = _Likelihood(kernel, 2, rng.random((15, 4)), rng.random(15), False, rng.random(15), np.ones(4))
    h = np.r_[rng.normal(-0.5, 0.3, 4), rng.uniform(0.5, 3, 4), -5, -4]
    differences = [(runs(h + step)[0] - runs(h - step)[0]) / 2e-6 for step in 1e-6 * np.eye(len(h))]
    assert_allclose(runs(h)[1], differences, rtol=1e-4, atol=1e-6)


def test_the_error_at_a_draw_is_the_gaussian_process_own():
    box, x = bo.emulate(table_of(wavy, 25), inputs=["t"], parameters=["k"]), np.array([[0.4], [1.1], [2.5]])
    process, k = box.processes[0], np.array([[1.3]])
    shares = np.hstack([box.input_ranges.scaled(x), box.parameter_ranges.scaled(k).repeat(3, axis=0)])
    exact = process.covariance(shares) + process.variance * process.nugget * np.eye(3)
    sizes = box.values(x, k)[0, :, 0] ** process.logarithmic
    assert_allclose(box.focused(k).error_covariance(x, "c"), exact * np.outer(sizes, sizes), rtol=1e-3)


@pytest.mark.parametrize("positive", [False, True])
def test_a_small_tables_error_widens_the_posterior_as_in_the_closed_form(positive):
    box = bo.emulate(table_of(wavy, 14), inputs=["t"], parameters=["k"])
    y = pd.DataFrame({"c": wavy(X["t"], 1.5)})
    hybrid = bo.calibrate(
        box, X, y, **QUICK | {"draws": 4000}, noise_sd=0.01, positive=positive, robust=False
    )
    box, x, link = hybrid.glass_box, X.to_numpy(), np.log if positive else np.asarray
    grid = np.linspace(*np.clip([0.1, 3], box.parameter_ranges.lower, box.parameter_ranges.upper), 3000)
    covariance = box.error_covariance(x, "c", relative=positive) + 0.01**2 * np.eye(len(x))
    with np.errstate(invalid="ignore"):
        residuals = link(y["c"].to_numpy()) - link(box.values(x, grid[:, None])[..., 0])
    weights = np.nan_to_num(
        np.exp(-np.sum(residuals * np.linalg.solve(covariance, residuals.T).T, axis=1) / 2)
    )
    mean = np.average(grid, weights=weights)
    sd = math.sqrt(np.average((grid - mean) ** 2, weights=weights))
    assert hybrid.draws["k"].mean() == pytest.approx(mean, abs=0.1 * sd)
    assert hybrid.draws["k"].std() == pytest.approx(sd, rel=0.1)
    assert sd > 0.01  # the simulator itself would give under 0.004
    assert "emulator's own error" in str(hybrid)


@pytest.mark.study
@pytest.mark.parametrize("discrepancy", [False, True])
def test_intervals_from_small_tables_cover_the_truth(discrepancy):
    covered, new = [], pd.DataFrame({"t": np.linspace(0.4, 2.7, 12)})
    for seed in range(30):
        rng = np.random.default_rng(seed + 100)
        k = rng.uniform(0.5, 2.5)
        y = pd.DataFrame({"c": wavy(X["t"], k) + rng.normal(0, 0.01, len(X))})
        box = bo.emulate(table_of(wavy, 25, seed), inputs=RANGES["inputs"], parameters=RANGES["parameters"])
        hybrid = bo.calibrate(box, X, y, **QUICK | {"discrepancy": discrepancy})
        (low, high), truth = hybrid.predict(new, noise=False).interval(0.9), wavy(new["t"], k)
        inside = hybrid.draws["k"].quantile(0.05) < k < hybrid.draws["k"].quantile(0.95)
        covered.append((inside, np.mean((low["c"] < truth) & (truth < high["c"]))))
    parameter, response = np.array(covered).T
    print(parameter.mean(), response.mean(), np.quantile(response, 0.1))
    assert parameter.mean() >= 0.8
    assert response.mean() >= 0.88
    assert np.quantile(response, 0.1) >= 0.6


def test_a_decision_allows_for_the_emulators_error():
    box = bo.emulate(table_of(decay, 9), inputs=["t"], parameters=["k"])
    hybrid = bo.HybridModel(box, draws=pd.DataFrame({"k": [0.9]}))

    def spread(t):
        return math.sqrt(hybrid.glass_box.error_covariance(np.array([[t]]), "c").item())

    def limit(t):
        return box.solve({"t": [t]}, {"k": 0.9})["c"].item() + stats.norm.ppf(0.95) * spread(t) - 0.4

    m = pyo.ConcreteModel()
    m.t = pyo.Var(bounds=(0, 10), initialize=1)
    m.batch = bo.UncertainBlock(hybrid, inputs={"t": m.t})
    m.done = pyo.Constraint(expr=m.batch.probability(lambda c: c <= 0.4) >= 0.95)
    m.time = pyo.Objective(expr=m.t)
    bo.solve(m, starts=1)
    assert m.t.value == pytest.approx(brentq(limit, 0.5, 2.8), rel=1e-3)
    assert spread(m.t.value) > 1e-3


@pytest.mark.parametrize("function", [decay, wavy])
def test_joined_blocks_share_the_emulators_error(function):
    box = bo.emulate(table_of(function, 12), inputs=["t"], parameters=["k"])
    hybrid, shares = bo.HybridModel(box, draws=pd.DataFrame({"k": [0.9]})), np.linspace(0.8, 1, 5)
    m = pyo.ConcreteModel()
    m.t = pyo.Var(bounds=(1, 2.5), initialize=2)
    m.unit = bo.UncertainBlock(hybrid, inputs=lambda i: {"t": shares[i] * m.t}, index=range(5))
    m.all = bo.UncertainBlock.of(total=sum(m.unit[i].output("c") for i in range(5)))
    margin = pyo.value(m.all.quantile("total", level=0.95)) - pyo.value(m.all.mean("total"))

    process, x, k = box.processes[0], 2 * shares[:, None], np.full((5, 1), 0.9)
    exact = process.covariance(np.hstack([box.input_ranges.scaled(x), box.parameter_ranges.scaled(k)]))
    exact += process.variance * process.nugget * np.eye(5)
    sizes = box.values(x, k[:1])[0, :, 0] ** process.logarithmic
    assert margin == pytest.approx(stats.norm.ppf(0.95) * math.sqrt(sizes @ exact @ sizes), rel=0.01)
    assert sizes @ exact @ sizes > 2 * sizes**2 @ np.diag(exact)


def test_failed_runs_are_left_out_and_reported():
    def fragile(t, k):
        if k > 2.4:
            raise RuntimeError("step size too small")
        return math.nan if t * k < 0.1 else decay(t, k)

    hybrid = bo.calibrate(bo.emulate(fragile, **RANGES), X, Y, **QUICK)
    assert agrees(hybrid)
    assert hybrid.glass_box.runs["c"].isna().any()
    assert "RuntimeError: step size too small" in str(hybrid)


def test_runs_are_the_same_on_an_executor_and_are_never_repeated():
    calls = []

    def counted(t, k):
        calls.append((t, k))
        return decay(t, k)

    with ThreadPoolExecutor(2) as pool:
        box = bo.emulate(counted, **RANGES, max_runs=24, executor=pool)
        first = bo.calibrate(box, X, Y, **QUICK)
    again = bo.calibrate(box, X, Y, **QUICK)
    assert 12 < len(calls) == len(set(calls)) == len(again.glass_box.runs) <= 24
    assert first.draws.equals(bo.calibrate(bo.emulate(decay, **RANGES, max_runs=24), X, Y, **QUICK).draws)
    # Once the executor is shut down, runs are made here.
    assert bo.calibrate(box, X, 1.2 * Y, **QUICK).glass_box.runs["c"].notna().all()
    assert len(calls) > len(again.glass_box.runs)


def test_it_saves_and_pickles_without_the_function(tmp_path):
    hybrid = bo.calibrate(
        bo.emulate(lambda t, k: decay(t, k), **RANGES), X, Y, **QUICK | {"discrepancy": True}
    )
    hybrid.save(tmp_path / "hybrid.bhm")
    hybrid.glass_box.save(tmp_path / "box.bhm")
    expected = hybrid.predict(X)
    for copy in (bo.load(tmp_path / "hybrid.bhm"), pickle.loads(pickle.dumps(hybrid))):
        assert_allclose(copy.predict(X).mean, expected.mean)
        assert_allclose(copy.predict(X).std, expected.std)
    assert agrees(bo.calibrate(bo.load(tmp_path / "box.bhm"), X, Y, **QUICK))


def test_an_untidy_table_gives_the_same_emulator():
    table = table_of(decay, 30)
    untidy = pd.concat([table, table[:3], pd.DataFrame({"t": [1.0], "k": [1.0], "c": [np.inf]})])
    untidy = untidy.rename(columns={"k": " k"}).assign(status="done")
    first, second = (bo.emulate(own, **RANGES, outputs=["c"]) for own in (table, untidy))
    assert_allclose(first.solve(X, {"k": 1}), second.solve(X, {"k": 1}))


def test_a_prior_is_cut_where_the_emulator_ends_and_the_report_says_so():
    box = bo.emulate(decay, inputs=RANGES["inputs"], parameters={"k": (0.1, 0.9)})
    hybrid = bo.calibrate(box, X, Y, **QUICK | {"priors": {"k": stats.lognorm(1)}, "draws": 2000})
    assert 0.85 < hybrid.draws["k"].min() < hybrid.draws["k"].max() <= 0.9
    assert "posterior of 'k' is cut off" in str(hybrid)
    with pytest.raises(bo.ModelError, match="prior of 'k' lies outside"):
        bo.calibrate(box, X, Y, priors={"k": (2, 3)})
    with pytest.raises(bo.DataError, match=r"row 7 of X, 't' is 3\.08, outside"):
        bo.calibrate(box, 1.1 * X, Y, **QUICK)


def test_time_limits():
    with pytest.raises(bo.LimitError, match="time_limit=0"):
        bo.calibrate(decay, X, Y, **QUICK, time_limit=0)
    with pytest.raises(bo.LimitError, match="runs ended within time_limit"):
        bo.emulate(lambda t, k: time.sleep(0.05) or t, **RANGES, time_limit=0.06)
    assert bo.calibrate(decay, X, Y, **QUICK, time_limit=1e6).draws["k"].equals(traced())


@pytest.mark.parametrize(
    "function",
    [
        lambda t, k: math.exp(-k * t),
        lambda t, k: k if t > 1 else 0,
        lambda t, k: PROBLEMS["damped spring"].simulator(t, k, 0.1, 1),
        lambda t, k: np.linalg.solve([[k, t], [0, 1]], [1, 1])[0],
    ],
)
def test_an_untraceable_glass_box_points_to_emulate(function):
    with pytest.raises(bo.ModelError, match=r"bo\.emulate"):
        bo.calibrate(function, X, Y, **QUICK)


@pytest.mark.parametrize(
    ("simulator", "options", "message"),
    [
        (lambda t, k: 1 / 0, {}, "first failure was ZeroDivisionError"),
        (lambda t, k: np.array([t, k]), {}, "must return a number"),
        (lambda t, rate: t, {}, "must take 't', 'k' by name"),
        (decay, {"inputs": ["t"]}, "must give each range"),
        (decay, {"inputs": {"t": (3, 1)}}, "range of 't'"),
        (decay, {"inputs": {"k": (1, 3)}}, "'k' names more than one"),
        (decay, {"max_runs": 3}, "max_runs"),
        (lambda t, k: {"c": t}, {"outputs": ["d"]}, "outputs names 'd'"),
        (decay, {"outputs": ["c", "d"]}, "returns one number"),
        (table_of(decay, 4), {}, "has 4 runs"),
        (table_of(decay, 9).assign(k=1), {}, "'k' is the same in every run"),
        (table_of(decay, 9)[["t", "k"]], {}, "holds no output"),
        (table_of(decay, 9), {"max_runs": 50}, "leave out 'max_runs'"),
        (table_of(decay, 3001), {}, "the limit is 3,000"),
    ],
)
def test_bad_input_is_refused_by_name(simulator, options, message):
    with pytest.raises(bo.BhmoptError, match=message):
        bo.emulate(simulator, **RANGES | options)
