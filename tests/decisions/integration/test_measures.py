"""Every measure, as the Pyomo expression that a solver sees, against sampling."""

from dataclasses import replace

import numpy as np
import pyomo.environ as pyo
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import integrate, stats

import bhmopt as bo
from bhmopt.compile.derivatives.expressions import compile_expressions
from bhmopt.compile.translation.defined import is_implied
from bhmopt.expressions import Formula
from tests.mixtures import mixture

X = 0.4
ONE, TWO = mixture(), mixture(("a", "b"))
INDEPENDENT = mixture(("a", "b"), correlated=False)
POSITIVE = mixture(log_outputs=("y",), scale=0.4)
THREE = mixture(("a", "b", "c"), log_outputs=("a", "b", "c"), scale=0.3, members=2)

CLOSED_FORMS = [
    (ONE, lambda y: 3 - 2 * y),
    (ONE, lambda y: abs(y - 1)),
    (ONE, lambda y: (y - 1) ** 2),
    (ONE, lambda y: bo.maximum(y - 2, 0)),
    (ONE, lambda y: (abs(y - 2) + y - 2) / 2),
    (ONE, lambda y: bo.maximum(y - 2, 0) + 3 * bo.maximum(-1 - y, 0)),
    (ONE, lambda y: abs(abs(y) - 1)),
    (ONE, lambda y: pyo.Expr_if(abs(y) <= 1, y**2 / 2, abs(y) - 0.5)),
    (ONE, lambda y: bo.minimum(bo.maximum(y, -1), 1.2)),
    (ONE, lambda y: abs(y**2 - 1)),
    (TWO, lambda a, b: a - 2 * b),
    (TWO, lambda a, b: abs(a - b - 1)),
    (POSITIVE, lambda y: y),
    (POSITIVE, lambda y: abs(y - 1)),
    (TWO, lambda a, b: bo.maximum(a, b)),
    (INDEPENDENT, lambda a, b: bo.minimum(a, 1 - 2 * b)),
]
OTHERS = [
    (ONE, lambda y: pyo.exp(y / 2)),
    (ONE, lambda y: pyo.sin(y) + abs(y)),
    (ONE, lambda y: bo.maximum(pyo.exp(y / 2) - 1.8, 0)),
    (TWO, lambda a, b: a * b),
    (TWO, lambda a, b: bo.maximum(a, b, a - b)),
    (THREE, lambda a, b, c: b / (a + b + c)),
]


def block_on(predictor, **options):
    m = pyo.ConcreteModel()
    m.x = pyo.Var(bounds=(-1, 1), initialize=X)
    m.u = bo.UncertainBlock(predictor, inputs={"x": m.x}, **options)
    return m


def value(expression):
    return compile_expressions([expression])().item()


def sampled(predictor, function):
    return Formula.trace(function, predictor.outputs).evaluate(predictor.sample(X))[""]


def uses_a_rule(m):
    return any(risk.selection.by_rule for risk in m.u.risks.values())


@pytest.mark.parametrize(("predictor", "function"), CLOSED_FORMS + OTHERS)
def test_measures_match_sampling(predictor, function):
    m, samples = block_on(predictor), np.sort(sampled(predictor, function))
    tenth, close = len(samples) // 10, {"rel": 0.01, "abs": 0.01 * samples.std()}
    assert value(m.u.expectation(function)) == pytest.approx(samples.mean(), **close)
    assert value(m.u.quantile(function, level=0.95)) == pytest.approx(np.quantile(samples, 0.95), **close)
    assert value(m.u.cvar(function, level=0.9)) == pytest.approx(samples[-tenth:].mean(), **close)
    assert uses_a_rule(m) == any(function is other for _, other in OTHERS)
    for constraint in m.component_data_objects(pyo.Constraint):
        gap = pyo.value(constraint.body) if is_implied(constraint) else value(constraint.body)
        assert gap == pytest.approx(0, abs=1e-4)


@pytest.mark.parametrize(("predictor", "function"), [CLOSED_FORMS[i] for i in (0, 1, 8, 12)])
def test_the_lower_tail_is_the_mean_of_the_lowest(predictor, function):
    samples = np.sort(sampled(predictor, function))
    found = value(block_on(predictor).u.cvar(function, level=0.8, tail="lower"))
    assert found == pytest.approx(samples[: len(samples) // 5].mean(), abs=0.01 * samples.std())


@pytest.mark.parametrize(
    ("predictor", "condition", "closed"),
    [
        (ONE, lambda y: y <= 2, True),
        (ONE, lambda y: pyo.inequality(-1, y, 2), True),
        (ONE, lambda y: (y - 1) ** 2 >= 4, True),
        (ONE, lambda y: bo.maximum(y - 1, 0) <= 0, True),
        (ONE, lambda y: bo.maximum(y - 1, 0) > 0, True),
        (POSITIVE, lambda y: y >= 0.7, True),
        (INDEPENDENT, lambda a, b: pyo.land(a <= 2, b >= -1), True),
        (INDEPENDENT, lambda a, b: pyo.lor(a <= 0, b >= 1), True),
        (TWO, lambda a, b: pyo.land(a <= 2, b >= -1), True),
        (TWO, lambda a, b: pyo.lor(a + b <= 0, b >= 1), True),
        (TWO, lambda a, b: pyo.land(a <= 2, b >= -1, a - b <= 1), False),
        (ONE, lambda y: y**3 + y <= 10, False),
        (ONE, lambda y: pyo.lnot(bo.maximum(y**3 - 1, 0) <= 0), False),
        (ONE, lambda y: pyo.land(bo.maximum(y**3 - 1, 0) > 0, y <= 9), False),
        (THREE, lambda a, b, c: pyo.inequality(0.3, b / (a + b + c), 0.31), False),
        (THREE, lambda a, b, c: b / (a + b + c) >= 0.2, False),
    ],
)
def test_probabilities_match_sampling(predictor, condition, closed):
    m = block_on(predictor)
    assert value(m.u.probability(condition)) == pytest.approx(sampled(predictor, condition).mean(), abs=0.003)
    assert uses_a_rule(m) != closed


@pytest.mark.parametrize("rho", [-1, -0.999, -0.6, 0.3, 0.95, 0.999, 1])
def test_two_correlated_bands_match_quadrature(rho):
    covariance = np.array([[1, 2 * rho], [2 * rho, 4]])
    pair = replace(mixture(("a", "b"), members=1), covariances=covariance[None], noise=np.zeros((2, 2)))
    a0, b0 = pair.offsets[0] + pair.slopes[0] * X
    found = block_on(pair).u.probability(
        lambda a, b: pyo.land(pyo.inequality(a0 - 2, a, a0 + 1.8), pyo.inequality(b0 - 3.7, b, b0 + 5))
    )
    z = np.linspace(-2, 1.8, 100_001)
    given = stats.norm(2 * rho * z, 2 * np.sqrt(1 - rho**2) + 1e-9)
    expected = integrate.trapezoid(stats.norm.pdf(z) * (given.cdf(5) - given.cdf(-3.7)), z)
    assert 1 - value(found) == pytest.approx(1 - expected, rel=1e-3)


@pytest.mark.parametrize("form", ["inequality", "abs", "square", "variable"])
def test_a_narrow_band_of_a_curved_function_is_not_missed(form):
    single = mixture(members=1)
    m, prediction = block_on(single), single.predict({"x": X})
    m.centre = pyo.Var(bounds=(1, 1.4), initialize=1.2)
    condition = {
        "inequality": lambda y: pyo.inequality(1.19, pyo.exp(y / 3), 1.21),
        "abs": lambda y: abs(pyo.exp(y / 3) - 1.2) <= 0.01,
        "square": lambda y: (pyo.exp(y / 3) - 1.2) ** 2 <= 1e-4,
        "variable": lambda y: abs(pyo.exp(y / 3) - m.centre) <= 0.01,
    }[form]
    low, high = (prediction.cdf({"y": 3 * np.log(end)}).squeeze() for end in (1.19, 1.21))
    assert value(m.u.probability(condition)) == pytest.approx(high - low, rel=0.01)


@pytest.mark.parametrize(
    "function", [lambda a, b: a * b, lambda a, b: bo.maximum(a, b), lambda a, b: abs(a) * b]
)
def test_expectations_of_several_outputs_have_closed_forms(function):
    m = block_on(TWO)
    assert value(m.u.expectation(function)) == pytest.approx(sampled(TWO, function).mean(), abs=0.01)
    assert not uses_a_rule(m)


@settings(derandomize=True, max_examples=25, deadline=None)
@given(*[st.floats(-2, 2).map(lambda number: round(number, 2))] * 4)
def test_closed_forms_match_adaptive_quadrature(kink, other_kink, slope, curvature):
    def function(y):
        return abs(slope * abs(y - kink) - 1) + curvature * bo.maximum(y - other_kink, 0) ** 2 + y

    single = mixture(members=1)
    prediction = single.predict({"x": X})
    normal = stats.norm(prediction.mean.squeeze(), prediction.std.squeeze())
    y = np.linspace(-12, 12, 100_001)
    expected = integrate.trapezoid(function(y) * normal.pdf(y), y)
    assert value(block_on(single).u.expectation(function)) == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("noise", [True, False])
@pytest.mark.parametrize("predictor", [ONE, POSITIVE, mixture(members=1), mixture(members=300)])
def test_mean_std_and_quantile_are_those_of_predict(predictor, noise):
    m, prediction = block_on(predictor, noise=noise), predictor.predict({"x": X}, noise=noise)
    assert pyo.value(m.u.mean("y")) == pytest.approx(prediction.mean.squeeze(), rel=1e-4)
    assert pyo.value(m.u.std("y")) == pytest.approx(prediction.std.squeeze(), rel=1e-4)
    assert pyo.value(m.u.quantile("y", level=0.999)) == pytest.approx(
        prediction.quantile(0.999).squeeze(), rel=1e-3
    )


@pytest.mark.parametrize("price", [2.0, -2.0, 0.0])
def test_functions_may_use_the_models_own_components(price):
    m = block_on(ONE)
    m.price, m.target = pyo.Var(bounds=(-3, 3), initialize=1.0), pyo.Param(initialize=0.0, mutable=True)
    miss = m.u.expectation(lambda y: abs(m.price * y - m.target))
    worst = m.u.cvar(lambda y: abs(m.price * y - m.target) + 0.1 * y, level=0.9)
    m.price, m.target = price, 1.0
    m.u.initialize()
    y = ONE.sample(X)["y"]
    assert value(miss) == pytest.approx(np.abs(price * y - 1).mean(), rel=0.01)
    assert value(worst) == pytest.approx(np.sort(np.abs(price * y - 1) + 0.1 * y)[-40_000:].mean(), rel=0.01)
    assert not uses_a_rule(m)


def test_a_large_offset_costs_no_digits():
    single = mixture(members=1)
    single.offsets[:] += 1e8
    prediction = single.predict({"x": X})
    expected = (prediction.mean.squeeze() - 1e8) ** 2 + prediction.std.squeeze() ** 2
    assert value(block_on(single).u.expectation(lambda y: (y - 1e8) ** 2)) == pytest.approx(
        expected, rel=1e-6
    )


@pytest.mark.parametrize(
    "function",
    [
        lambda a, b: 2 * abs(a * b - 0.5),
        lambda a, b: bo.maximum(a * b, 1),
        lambda a, b: -bo.minimum(a * b, 1 - a),
    ],
)
def test_a_kink_in_a_product_needs_no_fine_grid(function):
    m = block_on(narrow := replace(TWO, offsets=TWO.offsets / 4 + 0.4, covariances=TWO.covariances / 30))
    assert value(m.u.expectation(function)) == pytest.approx(sampled(narrow, function).mean(), rel=5e-3)
    assert all(risk.selection.rule.resolution < 6 for risk in m.u.risks.values())


@pytest.mark.parametrize("slope", [2.0, -3.0])
def test_the_quantile_of_a_line_is_that_of_the_output(slope):
    hybrid = bo.HybridModel(lambda x, k: k * x, draws={"k": [1.0, 1.5, 2.5]}, noise_variance=0.16)
    m = pyo.ConcreteModel()
    m.unit = bo.UncertainBlock(hybrid, {"x": 1.0})
    threshold = pyo.value(m.unit.quantile(lambda y: slope * y + 1, level=0.9))
    below = stats.norm.cdf(threshold, slope * np.array([1.0, 1.5, 2.5]) + 1, abs(slope) * 0.4)
    assert below.mean() == pytest.approx(0.9, abs=1e-6)
    assert m.unit.check()["ok"].all()
