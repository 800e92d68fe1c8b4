import math
import pickle

import numpy as np
import pyomo.environ as pyo
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import ndtr

import bhmopt as bo
from bhmopt.expressions import BlockAlgebra, Formula, objects
from bhmopt.expressions.units import magnitude, pyomo_unit, unit_text

UNARY = [pyo.sin, pyo.tanh, pyo.atan, pyo.asinh, abs, lambda a: -a, lambda a: a**2, lambda a: 3 * a]
BINARY = [lambda a, b: a + b, lambda a, b: a * b, lambda a, b: a / (1 + b**2), bo.maximum, bo.minimum]
FUNCTIONS = st.recursive(
    st.sampled_from([lambda a, b: a, lambda a, b: b, lambda a, b: 1.5]),
    lambda inner: (
        st.builds(lambda op, f: lambda a, b: op(f(a, b)), st.sampled_from(UNARY), inner)
        | st.builds(lambda op, f, g: lambda a, b: op(f(a, b), g(a, b)), st.sampled_from(BINARY), inner, inner)
    ),
    max_leaves=8,
)


@settings(derandomize=True, max_examples=60, deadline=None)
@given(FUNCTIONS, st.floats(-2, 2), st.floats(-2, 2))
def test_a_formula_computes_what_its_function_does(function, a, b):
    formula = pickle.loads(pickle.dumps(Formula.trace(function, ["a", "b"])))
    m = pyo.ConcreteModel()
    m.a, m.b = pyo.Var(initialize=a), pyo.Var(initialize=b)
    xp, expected = BlockAlgebra(m), pytest.approx(function(a, b))
    assert formula.evaluate({"a": np.array([a]), "b": b})[""] == expected
    assert pyo.value(formula.evaluate({"a": m.a, "b": m.b}, xp)[""]) == expected
    assert (
        pyo.value(objects([0.0]).__add__(formula.evaluate({"a": objects([m.a]), "b": b}, xp)[""])[0])
        == expected
    )


@pytest.mark.parametrize(
    "condition",
    [
        lambda y: pyo.inequality(0, y, 1),
        lambda y: pyo.land(y >= 0, y <= 1),
        lambda y: pyo.lnot(pyo.lor(y < 0, y > 1)),
    ],
)
def test_the_margin_is_negative_where_a_condition_holds(condition):
    formula, y = Formula.trace(condition, ["y"]), np.array([-0.5, 0.5, 1.5])
    assert list(formula.margin().evaluate({"y": y})[""] <= 0) == [False, True, False]
    m = pyo.ConcreteModel()
    m.y = pyo.Var(initialize=0.5)
    assert pyo.value(formula.evaluate({"y": m.y}, BlockAlgebra(m))[""])


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda y: math.sin(y), "pyo.sin"),
        (lambda y: np.exp(y), "pyo.exp"),
        (lambda y: max(y, 0), "bo.maximum"),
        (lambda y: 90 <= y <= 110, "pyo.inequality"),
        (lambda z: z, "'z'"),
        (lambda **values: values["Y"], "'Y'"),
        (lambda y: [y, y], "list"),
        (lambda y: None, "NoneType"),
    ],
)
def test_what_cannot_be_traced_is_named(function, message):
    with pytest.raises(bo.ModelError, match=message):
        Formula.trace(function, ["y"])


def test_any_column_name_works_through_keywords():
    formula = Formula.trace(lambda **v: {"yield": 2 * v["T (degC)"]}, ["T (degC)", "unused"])
    assert formula.arguments == ("T (degC)",)
    assert formula.evaluate({"T (degC)": 4.0}) == {"yield": 8.0}


def test_the_normal_cdf_is_accurate_and_monotone():
    z = np.concatenate([[-1e60], np.linspace(-40, 40, 8001), [1e60]])
    found = BlockAlgebra(pyo.ConcreteModel()).normal_cdf(z).astype(float)
    tail = (ndtr(z) > 1e-6) & (z < 0)
    assert np.abs(found - ndtr(z)).max() < 1e-7
    assert np.abs(found[tail] / ndtr(z[tail]) - 1).max() < 1e-3
    assert (np.diff(found) >= 0).all()


def test_lifted_variables_follow_their_inputs():
    m = pyo.ConcreteModel()
    m.x = pyo.Var(initialize=1.0)
    xp = BlockAlgebra(m)
    hidden = xp.lifted("hidden", xp.matmul(objects([m.x, 2.0])[None], np.array([[1.0, 0], [3, 4]])))
    m.x = 5
    xp.initialize()
    assert [pyo.value(entry) for entry in hidden[0]] == [11, 8]


def test_units_are_converted_with_their_offset_or_refused():
    m = pyo.ConcreteModel()
    m.T = pyo.Var(initialize=300.0, units=pyo.units.K)
    m.v = pyo.Var(initialize=36.0, units=pyo.units.km / pyo.units.hr)
    assert pyo.value(magnitude(m.T, "degC")) == pytest.approx(26.85)
    assert pyo.value(magnitude(m.v, unit_text(pyo.units.m / pyo.units.s))) == pytest.approx(10)
    assert unit_text(pyomo_unit(unit_text(pyo.units.mol / pyo.units.m**3))) == "mole/meter**3"
    with pytest.raises(bo.ModelError, match="units"):
        magnitude(m.T, "meter")
