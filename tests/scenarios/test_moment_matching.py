import numpy as np
import pandas as pd
import pyomo.environ as pyo
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.optimize import linprog
from scipy.stats import kurtosis, skew

import bhmopt as bo
from bhmopt.scenarios.moments import matching_probabilities, moment_costs, moments_of

ROOT3 = np.sqrt(3)
# Six values with exactly a standard normal's first five moments.
NORMAL = np.array([-ROOT3, 0, 0, 0, 0, ROOT3])


def skewed(seed=0, rows=2000):
    rng = np.random.default_rng(seed)
    a = rng.gamma(4, size=rows)
    return pd.DataFrame({"a": a, "b": 30 * a + rng.normal(0, 90, rows)})


def around(samples, offsets):
    return pd.DataFrame(samples.mean().values + samples.std(ddof=0).values * offsets, columns=samples.columns)


@pytest.mark.parametrize("method", ["linear", "nonconvex"])
@pytest.mark.parametrize(("a", "outer"), [(ROOT3, 1 / 6), (2, 3 / 32), (3, 3 / 162), (20, 3 / 320_000)])
def test_outer_probability_for_a_gaussian(method, a, outer):
    points = pd.DataFrame({"y": 5 + 0.2 * np.array([0, a, -a])}, index=["mean", "hot", "cold"])
    match = bo.match_moments(points, {"y": 5 + 0.2 * NORMAL}, method=method)
    assert match.probabilities.to_dict() == pytest.approx(
        {"mean": 1 - 2 * outer, "hot": outer, "cold": outer}, abs=1e-6
    )
    assert match.error == pytest.approx(1 - 2 * outer * a**2, abs=1e-5)
    assert pyo.value(match.model.error) == pytest.approx(match.error, abs=1e-5)
    assert bo.sigma_branches(2, multiplier=a).probabilities == pytest.approx([1 - 2 * outer, outer, outer])


def test_it_reports_what_it_could_not_match():
    match = bo.match_moments({"<y>": [0, 3, -3]}, {"<y>": NORMAL})
    assert match.unmatched["matched"].to_dict() == pytest.approx({("covariance", "<y>"): 1 / 3})
    assert "Not matched" in repr(match)
    assert "<y>" not in match._repr_html_()


@pytest.mark.parametrize("weights", [{"kurtosis": 0}, (1, 1, 1, 0), {"covariance": 10}])
def test_weights_decide_which_moment_wins(weights):
    match = bo.match_moments({"y": [0, 3, -3]}, {"y": NORMAL}, weights=weights)
    assert match.probabilities[1] == pytest.approx(1 / 18)


def test_the_nonconvex_form_reaches_the_optimum_of_a_search():
    samples = skewed()[["a"]]
    z = np.array([-1.0, 0.3, 2.5])
    match = bo.match_moments(around(samples, z[:, None]), samples, method="nonconvex")
    p, q = (each.ravel() for each in np.meshgrid(*[np.linspace(0, 1, 1001)] * 2))
    grid = np.c_[p, q, 1 - p - q][p + q <= 1]
    mean, targets = grid @ z, (1, skew(samples.a), kurtosis(samples.a, fisher=False))
    gaps = [abs((grid * (z - mean[:, None]) ** n).sum(axis=1) - t) for n, t in enumerate(targets, 2)]
    best = (abs(mean) + sum(gaps)).min()
    assert best - 0.02 < match.error <= best + 1e-6


@settings(max_examples=15, derandomize=True, deadline=None)
@given(st.integers(0, 1000), st.integers(1, 12), st.floats(-6, 6))
def test_pyomo_and_array_programs_agree_in_any_units(seed, count, power):
    samples = skewed(seed, 200)
    offsets = np.random.default_rng(seed).normal(0, 2, (count, 2))
    units = np.array([10**power, 1.0])
    match = bo.match_moments(around(samples, offsets) * units, samples * units)
    targets, costs = match.moments["target"].to_numpy(), moment_costs(None, 2)
    p = matching_probabilities(offsets, targets[None], costs)[0]
    assert costs @ abs([p @ m.terms(offsets) for m in moments_of(2)] - targets) == pytest.approx(
        match.error, abs=1e-5
    )
    assert match.moments.loc[("covariance", "a, b"), "target"] == pytest.approx(samples.corr().iloc[0, 1])


def test_reused_bases_give_each_program_its_own_optimum():
    rng = np.random.default_rng(0)
    offsets, costs = bo.sigma_branches(1, count=5).offsets, moment_costs(None, 1)
    targets = np.c_[np.zeros(60), np.ones(60), rng.normal(0, 1.5, 60), rng.uniform(1, 12, 60)]
    terms = np.array([offsets[:, 0] ** n for n in (1, 2, 3, 4)])
    matrix = np.block([[terms, np.eye(4), -np.eye(4)], [np.ones(5), np.zeros(8)]])
    for p, target in zip(matching_probabilities(offsets, targets, costs), targets, strict=True):
        best = linprog(np.r_[np.zeros(5), costs, costs], A_eq=matrix, b_eq=np.r_[target, 1]).fun
        assert costs @ abs(terms @ p - target) == pytest.approx(best, abs=1e-7)


def test_fewest_branches_grow_as_the_tolerance_falls():
    samples = skewed()
    matches = [bo.fewest_branches(samples, tolerance=tolerance) for tolerance in (100, 4, 0)]
    assert [len(match.points) for match in matches][:2] == [1, 3]
    exact = matches[-1]
    assert len(exact.points) <= 10
    assert exact.unmatched.empty
    covariance = np.cov(exact.points.T, aweights=exact.probabilities, ddof=0)
    assert covariance == pytest.approx(samples.cov(ddof=0).to_numpy())
    assert bo.fewest_branches({"y": NORMAL}, tolerance=0).probabilities.tolist() == pytest.approx(
        [1 / 6, 2 / 3, 1 / 6]
    )


@pytest.mark.parametrize("count", [1, 3, 5, 7, 9])
def test_any_odd_count_is_symmetric_and_from_five_exact(count):
    branches = bo.sigma_branches(2, count=count)
    z, p = branches.offsets[:, 1], branches.probabilities
    assert (len(z), z[0], abs(z).max()) == (count, 0, 3 * (count > 1))
    assert [p @ z**n for n in (0, 1, 3)] == pytest.approx([1, 0, 0])
    if count >= 5:
        assert [p @ z**2, p @ z**4] == pytest.approx([1, 3])
    assert branches.at([1.0, 10.0], [0.0, 2.0]) == pytest.approx(np.c_[np.ones(count), 10 + 2 * z])


@pytest.mark.parametrize("rho", [0, 0.6, -1])
def test_corners_keep_a_correlation_that_the_diagonal_cannot(rho):
    correlation = np.array([[1, rho], [rho, 1]])
    corners = bo.corner_branches(2, multiplier=ROOT3, correlation=correlation)
    assert corners.offsets.T * corners.probabilities @ corners.offsets == pytest.approx(correlation)


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: bo.sigma_branches(1, count=4), bo.ModelError, "odd"),
        (lambda: bo.sigma_branches(1, count=5, multiplier=[1]), bo.ModelError, "2 multipliers"),
        (lambda: bo.sigma_branches(1, multiplier=-1), bo.ModelError, "positive"),
        (lambda: bo.sigma_branches(1, multiplier=1e6), bo.ModelError, "at most 1000"),
        (lambda: bo.match_moments({"y": [0, 1e5]}, {"y": NORMAL}), bo.DataError, "row 1.*same units"),
        (lambda: bo.corner_branches(40), bo.LimitError, "limit"),
        (lambda: bo.match_moments({"y": [0]}, {"x": NORMAL}), bo.DataError, "'y'"),
        (lambda: bo.match_moments({"y": [0]}, {"y": [2, 2]}), bo.DataError, "do not vary"),
        (lambda: bo.match_moments({"y": [0]}, {"y": NORMAL}, weights={"var": 1}), bo.ModelError, "'var'"),
        (
            lambda: bo.match_moments({"y": [0]}, {"y": NORMAL}, weights=[1, -1, 1, 1]),
            bo.ModelError,
            "negative",
        ),
        (
            lambda: bo.fewest_branches({"y": np.r_[np.zeros(999), 1]}, tolerance=0),
            bo.ModelError,
            "least error",
        ),
    ],
)
def test_bad_input_is_named(call, error, words):
    with pytest.raises(error, match=words):
        call()
