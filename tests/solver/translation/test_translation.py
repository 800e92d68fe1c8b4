"""Random expressions, against Pyomo's own values and derivatives and CasADi's differentiation."""

import random
from unittest import mock

import casadi as ca
import numpy as np
import pyomo.environ as pyo
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pyomo.core.expr.calculus.derivatives import differentiate
from pyomo.core.expr.numeric_expr import MaxExpression, MinExpression

from bhmopt.compile.derivatives.expressions import compile_expressions
from bhmopt.solver.ipopt.problem import CompiledProblem


def unit(a):
    """Into (−0.9, 0.9)."""
    return 0.9 * pyo.sin(a)


# The operators that Pyomo can differentiate, each made safe for any argument.
SMOOTH = [
    lambda a, b, c: a + b,
    lambda a, b, c: a - 2.5 * b + c / 4,
    lambda a, b, c: a + b - c + 0.5 * a + 3 + b * c,
    lambda a, b, c: a * b,
    lambda a, b, c: a * a * c,
    lambda a, b, c: 1.5 * a * b - c * b,
    lambda a, b, c: -a,
    lambda a, b, c: a / (1.5 + unit(b)),
    lambda a, b, c: a**2,
    lambda a, b, c: unit(a) ** 3,
    lambda a, b, c: (1 + unit(a)) ** 0.5,
    lambda a, b, c: (2 + unit(a)) ** -1,
    lambda a, b, c: (1 + unit(a)) ** 1.7,
    lambda a, b, c: (1 + unit(a)) ** unit(b),
    lambda a, b, c: 2 ** unit(a),
    lambda a, b, c: pyo.exp(unit(a)),
    lambda a, b, c: pyo.log(1 + a**2),
    lambda a, b, c: pyo.log10(1 + a**2),
    lambda a, b, c: pyo.sqrt(1 + a**2),
    lambda a, b, c: pyo.cos(a),
    lambda a, b, c: pyo.tan(unit(a)),
    lambda a, b, c: pyo.asin(unit(a)),
    lambda a, b, c: pyo.acos(unit(a)),
    lambda a, b, c: pyo.atan(a),
]
OTHERS = [
    lambda a, b, c: pyo.sinh(unit(a)),
    lambda a, b, c: pyo.cosh(unit(a)),
    lambda a, b, c: pyo.tanh(a),
    lambda a, b, c: pyo.asinh(a),
    lambda a, b, c: pyo.acosh(2 + a**2),
    lambda a, b, c: pyo.atanh(unit(a)),
    lambda a, b, c: abs(a + 0.123),
    lambda a, b, c: pyo.floor(a + 0.123) * b + pyo.ceil(c + 0.123),
    lambda a, b, c: pyo.Expr_if(a <= 0.321, b, c),
    lambda a, b, c: pyo.Expr_if(a + 0.123 < b, 0, c),
    lambda a, b, c: pyo.Expr_if(pyo.floor(a + 0.123) == 0, b, 1.5),
    lambda a, b, c: pyo.Expr_if(pyo.inequality(-0.321, a, 0.654), b, c),
    lambda a, b, c: MaxExpression((a + 0.123, b, 0.321)),
    lambda a, b, c: MinExpression((a + 0.123, b)),
]


def random_model(seed, operators):
    """A few recipes, each applied to several choices of leaves, so that groups have several terms."""
    rng = random.Random(seed)
    m = pyo.ConcreteModel()
    m.x = pyo.Var(range(6), initialize=lambda m, i: rng.uniform(-1, 1))
    m.p = pyo.Param(range(2), initialize=lambda m, i: rng.uniform(0.5, 2), mutable=True)
    m.x[5].fix()
    m.e = pyo.Expression(pyo.Any)
    m.c = pyo.ConstraintList()
    shared = [*m.x.values(), *m.p.values()]
    for _ in range(3):
        recipe = [
            (rng.choice(operators), [-rng.randint(1, 4) for _ in range(3)], rng.random() < 0.25)
            for _ in range(rng.randint(1, 5))
        ]
        for _ in range(rng.randint(1, 4)):
            pool = [rng.choice(shared) for _ in range(3)] + [rng.choice(shared) * rng.uniform(0.5, 1)]
            for operator, arguments, named in recipe:
                node = operator(*(pool[i] for i in arguments))
                pool.append(m.e.add(len(m.e), node) if named else node)
            shared.append(m.e.add(len(m.e), unit(pool[-1])))
            m.c.add(pool[-1] + rng.choice([0, 1]) * m.x[0] + shared[-1] <= 1)
    m.o = pyo.Objective(expr=shared[-1] * rng.choice(shared) + m.x[1], sense=rng.choice([1, -1]))
    return m


def compiled_as(m, scalars, large=False, cut=False):
    """Compile by a route that the model's size would otherwise choose."""
    with (
        mock.patch("bhmopt.solver.ipopt.problem.prefers_scalars", return_value=scalars),
        mock.patch("bhmopt.compile.translation.graph._MOST_COPIED", 0 if large else np.inf),
        mock.patch("bhmopt.compile.translation.graph._LONG_SUM", 2 if large else np.inf),
        mock.patch("bhmopt.compile.translation.cutting._STEPS_PER_LEVEL", 1e-9 if cut else np.inf),
    ):
        problem = CompiledProblem(m)
        assert problem.functions
    return problem


@settings(derandomize=True, max_examples=50, deadline=None, database=None)
@given(st.integers(0, 10**6), st.booleans(), st.booleans(), st.booleans())
def test_values_and_derivatives_match_pyomo(seed, scalars, large, cut):
    m = random_model(seed, SMOOTH)
    problem = compiled_as(m, scalars, large, cut)
    x, p = problem.start(), problem.parameter_values()
    bodies = [c.body for c in problem.constraints]
    expected = [differentiate(body, wrt_list=problem.variables) for body in [m.o.expr, *bodies]]

    f, gradient = problem.functions.gradient(x, p)
    g, jacobian = problem.functions.jacobian(x, p)
    assert float(f) == pytest.approx(problem.sense * pyo.value(m.o))
    np.testing.assert_allclose(g.full().ravel(), [pyo.value(body) for body in bodies], atol=1e-11)
    ours = np.vstack([problem.sense * gradient.full().T, jacobian.full()])
    np.testing.assert_allclose(ours, expected, atol=1e-10)
    compiled = compile_expressions([m.o.expr, *bodies], problem.variables)
    np.testing.assert_allclose(compiled(x), [pyo.value(m.o), *g.full().ravel()], atol=1e-10)


@settings(derandomize=True, max_examples=70, deadline=None, database=None)
@given(st.integers(0, 10**6), st.booleans(), st.booleans())
def test_every_operator_matches_pyomos_value_and_casadis_derivatives(seed, large, cut):
    m = random_model(seed, SMOOTH + 2 * OTHERS)
    problem = compiled_as(m, False, large, cut)
    at, functions = (problem.start(), problem.parameter_values()), problem.functions
    weights = np.random.default_rng(seed).normal(size=len(problem.constraints))
    scalar = compiled_as(m, scalars=True).functions.nlp
    x, p = scalar.sx_in()
    f, g = scalar(x, p)
    hessian = ca.triu(ca.hessian(0.7 * f + ca.dot(ca.DM(weights), g), x)[0])
    expected = ca.Function("expected", [x, p], [ca.gradient(f, x), ca.jacobian(g, x), hessian])(*at)

    objective, values = problem.evaluate(*at)
    assert objective == pytest.approx(pyo.value(m.o))
    np.testing.assert_allclose(values, [pyo.value(c.body) for c in problem.constraints], atol=1e-11)
    ours = functions.gradient(*at)[1], functions.jacobian(*at)[1], functions.hessian(*at, 0.7, weights)
    for our, their in zip(ours, expected, strict=True):
        np.testing.assert_allclose(our.full(), their.full(), atol=1e-9)


def test_shapes_that_differ_only_in_a_repeated_argument_are_kept_apart():
    m = pyo.ConcreteModel()
    m.x = pyo.Var(initialize=0.3)
    wave = pyo.sin(m.x)
    m.e = pyo.Expression(expr=wave * wave)
    m.c = pyo.Constraint(expr=m.e + pyo.sin(m.x) * pyo.sin(m.x) <= 1)
    jacobian = compiled_as(m, scalars=False).functions.jacobian(0.3, [])[1]
    assert float(jacobian) == pytest.approx(2 * np.sin(0.6))
