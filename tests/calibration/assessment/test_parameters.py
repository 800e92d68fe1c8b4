"""The best fit and the findings about parameters, on problems whose answers are known."""

import numpy as np
import pyomo.environ as pyo
import pytest
import scipy.stats as st

from bhmopt.calibration.assessment.least_squares import LeastSquares
from bhmopt.inference.priors import read_prior
from bhmopt.physics.function import as_glass_box
from bhmopt.predictors.estimates import Estimates, PriorRanges


def ranges(**priors):
    return PriorRanges.of([read_prior(name, prior) for name, prior in priors.items()])


def optima(function, x, y, **priors):
    box, bounds = as_glass_box(function, ["x"], list(priors), "y"), ranges(**priors)
    problem = LeastSquares(box, x[:, None], y[:, None], np.ones((len(y), 1)), bounds)
    return problem.optima(bounds.at(0.5))


@pytest.mark.parametrize("seed", range(4))
def test_the_search_finds_a_frequency_among_many_local_optima(seed):
    rng = np.random.default_rng(seed)
    x, frequency = np.sort(rng.uniform(0, 30, 80)), rng.uniform(0.5, 4)
    y = 2 + np.sin(frequency * x + 1) + rng.normal(0, 0.1, 80)
    wave = lambda x, level, a, b, w: level + a * pyo.sin(w * x) + b * pyo.cos(w * x)  # noqa: E731
    (best,) = optima(wave, x, y, level=(-1e3, 1e3), a=(-50, 50), b=(-50, 50), w=(0, 5))
    grid = np.linspace(0.01, 5, 2500)
    sums = [np.linalg.lstsq(np.c_[x**0, np.sin(w * x), np.cos(w * x)], y)[1][0] for w in grid]
    assert best[3] == pytest.approx(grid[np.argmin(sums)], abs=2e-3)


def test_a_mirror_image_is_another_mode_and_a_bent_valley_is_not():
    x = np.linspace(1, 2, 12)
    y = 4 * x + np.random.default_rng(0).normal(0, 0.01, 12)
    assert np.ravel(optima(lambda x, a: a**2 * x, x, y, a=(-3, 4))) == pytest.approx([2, -2], abs=0.01)
    assert len(optima(lambda x, a, b: a * b * x, x, y, a=(0.5, 8), b=(0.5, 8))) == 1


def report(best, jacobian, draws, **priors):
    return Estimates(tuple(priors), np.array(best), jacobian.T @ jacobian, draws, ranges(**priors)).report()


@pytest.mark.parametrize("unit", [1e-9, 1, 1e9])
def test_only_the_parameters_that_trade_off_are_named_in_any_units(unit):
    x = np.linspace(1, 2, 30)
    jacobian = 100 * np.c_[2 * x / unit, 3 * x, np.cos(9 * x)]
    draws = np.random.default_rng(0).normal([3 * unit, 2, 1], [0.1 * unit, 0.1, 0.01], (500, 3))
    found = report([3 * unit, 2, 1], jacobian, draws, a=(0, 9 * unit), b=(0, 9), c=(0, 9))
    (finding,) = found.findings
    assert f"separate 'a' and 'b': raising 'a' by {0.3 * unit:.2g} and lowering 'b' by 0.2 " in finding
    assert found.correlation.at["a", "b"] == pytest.approx(-1)
    reduced = jacobian[:, 1:]
    expected = [np.inf, np.inf, np.sqrt(np.linalg.inv(reduced.T @ reduced)[1, 1])]
    assert found.standard_error.tolist() == pytest.approx(expected)


@pytest.mark.parametrize(
    ("prior", "best", "error", "posterior", "words"),
    [
        ((0, 1e12), 5, 0.1, st.norm(5, 0.1), None),
        ((0, 6), 5, 0.1, st.norm(5, 0.1), None),
        (st.lognorm(1), 3, 0.1, st.norm(3, 0.1), None),
        ((0, 4), 4, 0.5, st.truncnorm(-10, -2, 5, 0.5), "press 'k' against the upper bound of its prior, 4"),
        ((6, 9), 6, 0.5, st.truncnorm(2, 8, 5, 0.5), "press 'k' against the lower bound"),
        (st.norm(0, 1), 8, 1, st.norm(4, 0.7), "upper tail of its prior: alone they give 8"),
        (st.norm(0, 1), 1, 5, st.norm(0, 0.98), "prior decides the answer for 'k'"),
        ((0, 9), 1, 50, st.uniform(0, 9), "prior decides the answer for 'k'"),
    ],
)
def test_findings_on_a_prior(prior, best, error, posterior, words):
    draws = posterior.ppf(np.linspace(0.001, 0.999, 999))[:, None]
    findings = report([best], np.array([[1 / error]]), draws, k=prior).findings
    assert [words in finding for finding in findings] == ([True] if words else [])
