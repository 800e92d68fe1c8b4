"""Expressions that a plain translation gets wrong, and changes between solves."""

import pickle

import numpy as np
import pyomo.environ as pyo
import pytest
from pyomo.environ import units
from pytest import approx
from scipy.optimize import brentq

from benchmarks.solver_models import scenario_average
from bhmopt.compile.derivatives.expressions import compile_expressions
from bhmopt.solver.ipopt.problem import CompiledProblem
from bhmopt.solver.plugin import interface


def solved(solver, m, **settings):
    pyo.assert_optimal_termination(solver.solve(m, **settings))
    return m.x.value, m.y.value


@pytest.mark.parametrize(
    ("term", "value", "start"),
    [
        (lambda p, x: p * pyo.log(x), 0, -1),
        (lambda p, x: pyo.sqrt(p * x), 0, 1),
        (lambda p, x: p / x, 0, 0),
        (lambda p, x: x**p, 0, 0),
        (lambda p, x: x**p - x, 1, 0),
    ],
)
@pytest.mark.parametrize("kind", ["param", "fixed"])
def test_a_parameter_that_removes_a_term(solver, m, term, value, start, kind):
    m.q = pyo.Param(initialize=value, mutable=True) if kind == "param" else pyo.Var(initialize=value)
    if kind == "fixed":
        m.q.fix()
    m.x.value = start
    m.term = pyo.Expression(expr=term(m.q, m.x))
    m.cost.expr += m.term
    assert solved(solver, m) == approx((2, 1))


def test_a_removed_term_returns_with_its_parameter(solver, m):
    m.q = pyo.Param(initialize=0, mutable=True)
    m.x.value, m.p = -1, 99
    m.cost.expr -= m.q * pyo.log(m.x)
    assert solved(solver, m) == approx((3, 2))
    m.q = 8
    assert solved(solver, m) == approx((4, 2))


def test_a_variable_times_zero_does_not_drift(solver, m):
    m.q, m.z = pyo.Param(initialize=0, mutable=True), pyo.Var(bounds=(0, 10), initialize=2)
    m.cost.expr += m.q * m.z
    assert solved(solver, m) == approx((2, 1))
    assert m.z.value == 2


def test_equations_times_zero_do_not_count(solver, m):
    m.q = pyo.Param(initialize=0, mutable=True)
    m.off = pyo.Constraint([1, 2, 3], rule=lambda m, i: m.q * (m.x - i) == 0)
    assert solved(solver, m) == approx((2, 1))


@pytest.mark.parametrize("layers", [0, 1, 30])
def test_a_nan_in_the_branch_not_taken_does_no_harm(solver, m, layers):
    m.e = pyo.Expression(pyo.Any)
    branch = pyo.sqrt(m.x - 10) * m.y
    for i in range(layers):
        branch = m.e.add(i, pyo.sin(branch) + branch)
    m.cost.expr += pyo.Expr_if(m.x >= 10, branch, 0) ** 2
    assert solved(solver, m) == approx((2, 1))


def test_units(solver):
    m = pyo.ConcreteModel()
    m.x, m.y = pyo.Var(units=units.m, bounds=(0, 2 * units.km)), pyo.Var(units=units.ft)
    m.gap = pyo.Param(initialize=3, units=units.m)
    m.same = pyo.Constraint(expr=units.convert(m.y, units.m) == m.x + m.gap + 1 * units.m)
    m.far = pyo.Objective(expr=m.x, sense=pyo.maximize)
    assert solved(solver, m) == approx((2000, 2004 / 0.3048))


def test_cube_root_needs_no_library(solver, m):
    m.cbrt = pyo.ExternalFunction(library="functions.so", function="cbrt")
    m.root = pyo.Constraint(expr=m.cbrt(m.x) == -2)
    m.x.value = -1
    assert solved(solver, m) == approx((-8, 2))


@pytest.mark.parametrize(("named", "steps"), [(False, 3000), (True, 1200)])
def test_a_long_recurrence_that_uses_each_step_twice(m, named, steps):
    def run(x, sin, name=lambda i, step: step):
        for i in range(steps):
            x = name(i, 0.9999 * x + 1e-3 * sin(x))
        return x

    m.e = pyo.Expression(pyo.Any)
    m.end = pyo.Constraint(expr=m.e.add(-1, run(m.x, pyo.sin, *[m.e.add] * named)) == 1)
    x, _ = solved(pyo.SolverFactory("bhmopt_ipopt"), m)
    assert x == approx(brentq(lambda x: run(x, np.sin) - 1, 0, 1))


def test_twelve_dense_layers_of_named_expressions():
    weights = np.random.default_rng(0).normal(size=(12, 10, 10)) / 2
    m = pyo.ConcreteModel()
    m.x, m.e = pyo.Var(range(10)), pyo.Expression(pyo.Any)
    layer, x = list(m.x.values()), np.linspace(-1, 1, 10)
    values, slopes = x, np.eye(10)
    for matrix in weights:
        sums = [sum(w * h for w, h in zip(row, layer, strict=True)) for row in matrix]
        layer = [m.e.add(len(m.e), pyo.tanh(total)) for total in sums]
        values = np.tanh(matrix @ values)
        slopes = (1 - values**2)[:, None] * matrix @ slopes
    m.c = pyo.Constraint(range(10), rule=lambda m, i: layer[i] <= 1)
    problem = CompiledProblem(m)
    order = problem.variable_positions(m.x.values())
    g, jacobian = problem.functions.jacobian(x[np.argsort(order)], [])
    np.testing.assert_allclose(g.full().ravel(), values)
    np.testing.assert_allclose(jacobian.full()[:, order], slopes, atol=1e-12)


def test_an_average_over_scenarios_needs_no_more_operations_for_more_of_them():
    small, large = (CompiledProblem(scenario_average(n)).functions for n in (600, 2400))
    assert large.jacobian.n_nodes() == small.jacobian.n_nodes()
    assert large.hessian.n_nodes() == small.hessian.n_nodes()


def test_unset_variables_start_at_zero(solver, m):
    m.x.value = m.y.value = None
    solver.solve(m, options={"max_iter": 0})
    assert (m.x.value, m.y.value) == (0, 0)


def test_values_and_bounds_change_without_a_rebuild(solver, m, monkeypatch):
    m.z, m.top = pyo.Var(initialize=0), pyo.Param(initialize=9, mutable=True)
    m.z.fix()
    m.total.expr += m.z
    m.y.setub(m.top)
    assert solved(solver, m) == approx((2, 1))
    monkeypatch.delattr(interface, "CompiledProblem")
    m.p = 1
    assert solved(solver, m) == approx((1, 0), abs=1e-6)
    m.z.value = -1
    assert solved(solver, m) == approx((1.5, 0.5))
    m.top = -0.5
    assert solved(solver, m) == approx((2.5, -0.5))
    m.x.setub(1)
    assert solved(solver, m) == approx((1, -0.5))
    m.p = float("inf")
    m.x.setub(None)
    assert solved(solver, m) == approx((3, -0.5))


def test_every_structural_change_is_noticed(solver, m):
    assert solved(solver, m) == approx((2, 1))
    m.y.fix(0.5)
    assert solved(solver, m) == approx((2.5, 0.5))
    m.y.unfix()
    m.x.fix(2.5)
    assert solved(solver, m) == approx((2.5, 0.5))
    m.x.unfix()
    m.total.expr = m.x + m.y + 1
    assert solved(solver, m) == approx((1.5, 0.5))
    m.limit.set_value(m.x <= 1)
    assert solved(solver, m) == approx((1, 2))
    m.limit.deactivate()
    assert solved(solver, m) == approx((3, 2))
    m.b = pyo.Block()
    m.b.c = pyo.Constraint(expr=m.y == 4)
    assert solved(solver, m) == approx((3, 4))
    m.b.deactivate()
    m.cost.expr += 2 * m.x
    assert solved(solver, m) == approx((2, 2))
    m.x.bounds = m.y.bounds = (1.9, 5)
    m.x.value = m.y.value = 4
    m.cost.sense = pyo.maximize
    assert solved(solver, m) == approx((5, 5))


def test_a_block_is_solved_alone_and_a_reference_counts_once(solver, m):
    m.b = pyo.Block()
    m.b.c = pyo.Constraint(expr=m.x**3 == 27)
    m.b.again = pyo.Reference(m.b.c)
    pyo.assert_optimal_termination(solver.solve(m.b))
    assert (m.x.value, m.y.value, m.y.stale) == (approx(3), 0.5, True)


def test_a_compiled_problem_takes_parameters_in_bounds_from_its_array(m, backend):
    m.top = pyo.Param(initialize=9, mutable=True)
    m.y.setub(m.top / 2)
    problem = CompiledProblem(m)
    p = problem.parameter_values()
    p[:] = [{"p": 2, "top": -1}[parameter.name] for parameter in problem.parameters]
    cold = problem.solve(problem.start(), p, backend=backend)
    assert cold.optimal
    assert cold.x[problem.variable_positions([m.x, m.y])] == approx([2.5, -0.5])
    assert cold.g_multipliers == approx([1])
    assert m.x.value == 0.5


def test_compiled_expressions_take_many_points_and_pickle(m):
    compiled = pickle.loads(pickle.dumps(compile_expressions([m.x**2 * m.p + m.y, 7], [m.x], [m.p])))
    np.testing.assert_allclose(compiled([[1], [2]], [3]), [[3.5, 7], [12.5, 7]])
