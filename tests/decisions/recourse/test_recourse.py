"""Second stages against the newsvendor's closed forms, and against brute force."""

import pickle

import numpy as np
import pandas as pd
import pyomo.environ as pyo
import pytest
import scipy.stats as st
from hypothesis import given, settings
from hypothesis import strategies as strategy
from numpy.testing import assert_allclose
from pyomo.util.check_units import assert_units_consistent
from scipy.optimize import minimize

import bhmopt as bo
from tests.decisions.recourse.newsvendor import COST, PRICE, demand, newsvendor, two_markets
from tests.mixtures import mixture

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
FRACTILE = st.norm.ppf(1 - COST / PRICE)


def expected_cost(order, means=100.0, stds=20.0):
    z = (order - np.asarray(means)) / stds
    return COST * order - PRICE * np.mean(order - stds * (z * st.norm.cdf(z) + st.norm.pdf(z)))


def tail_cost(order, level):
    """The worst outcomes are the lowest demands."""
    demands = st.norm.ppf((np.arange(200_000) + 0.5) / 200_000 * (1 - level), 100, 20)
    return COST * order - PRICE * np.minimum(order, demands).mean()


def block(predictor=None):
    m = pyo.ConcreteModel()
    m.u = bo.UncertainBlock(predictor or demand(), inputs={"x": 0.0})
    return m


@pytest.mark.parametrize("money", [1.0, 1e-7, 1e6])
def test_the_newsvendor_orders_the_critical_fractile_in_any_currency(money):
    m = newsvendor(demand(), money=money)
    solution = bo.solve(m)
    assert m.order() == pytest.approx(100 + 20 * FRACTILE, abs=0.4)
    assert solution.objective / money == pytest.approx(expected_cost(m.order()), rel=1e-4)
    assert solution.risks["ok"].all()
    table = m.sales.table()
    assert_allclose(table["cost"] / money, -PRICE * np.minimum(table["y"], m.order()), rtol=1e-6)


@settings(max_examples=6, derandomize=True, deadline=None)
@given(order=strategy.floats(40, 160), x=strategy.floats(0, 1))
def test_scenarios_as_first_built_follow_the_inputs_within_one_percent(order, x):
    m = two_markets()
    m.order.value, m.x.value = order, x
    m.u.initialize()
    exact = expected_cost(order, [80 + 10 * x, 120 + 40 * x], np.array([10, 15])) - COST * order
    assert pyo.value(m.u.expectation(m.sales)) == pytest.approx(exact, rel=1e-2)


def test_a_decision_that_changes_the_shape_of_the_distribution():
    def cost(point):
        order, x = point
        return expected_cost(order, [80 + 10 * x, 120 + 40 * x], np.array([10, 15])) + 60 * x**2

    best, m = minimize(cost, [100, 0.5], method="Nelder-Mead"), two_markets()
    assert bo.solve(m).objective == pytest.approx(best.fun, rel=1e-4)
    assert_allclose([m.order(), m.x()], best.x, rtol=2e-2)


def test_a_positive_output():
    m = newsvendor(demand([4.0], [0.5], log=True))
    solution = bo.solve(m, starts=1)
    assert m.order() == pytest.approx(np.exp(4 + 0.5 * FRACTILE), rel=1e-2)
    assert solution.objective == pytest.approx(-PRICE * np.exp(4.125) * st.norm.cdf(FRACTILE - 0.5), rel=2e-4)


def test_a_few_sure_outcomes_are_the_scenarios():
    m = newsvendor(demand([50.0, 90.0, 140.0], [0.0] * 3, weights=[0.3, 0.4, 0.3]))
    assert bo.solve(m).objective == pytest.approx(COST * 90 - PRICE * (0.3 * 50 + 0.7 * 90), rel=1e-6)
    assert_allclose(m.sales.table()["y"], [50, 90, 140])


@pytest.mark.parametrize("noise_sd", [0.0, 8.0])
def test_many_draws_stay_a_small_model_and_carry_their_sampling_error(noise_sd):
    draws = pd.DataFrame({"a": np.random.default_rng(0).gamma(9, 10, 2000)})
    hybrid = bo.HybridModel(lambda x, a: a * (1 + 0.3 * x), draws=draws, noise_variance=noise_sd**2)
    m = newsvendor(hybrid, advertise=True)
    solution = bo.solve(m, starts=1)
    means, std = draws["a"].to_numpy(), noise_sd + 1e-9

    def cost(point):
        return expected_cost(point[0], means * (1 + 0.3 * point[1]), std) + 60 * point[1] ** 2

    assert solution.objective == pytest.approx(minimize(cost, [99, 0.5], method="Nelder-Mead").fun, rel=1e-3)
    by_draw = [expected_cost(m.order(), mean * (1 + 0.3 * m.x()), std) for mean in means[::4]]
    assert solution.monte_carlo_error == pytest.approx(np.std(by_draw) / 2000**0.5, rel=0.1)
    assert m.nvariables() < 200


def test_two_correlated_products_that_share_a_stock():
    predictor = mixture(("a", "b"))
    m = pyo.ConcreteModel()
    m.stock, m.x = pyo.Var(bounds=(0, 30)), pyo.Var(bounds=(-1, 1))
    m.u = bo.UncertainBlock(predictor, inputs={"x": m.x})

    def allocate(block, a, b):
        block.sold = pyo.Var(["a", "b"], bounds=(0, None))
        block.limits = pyo.ConstraintList()
        for limit in (block.sold["a"] <= 8 + a, block.sold["b"] <= 8 + b, sum(block.sold[:]) <= m.stock):
            block.limits.add(limit)
        return 5 * block.sold["a"] + 3 * block.sold["b"]

    revenue = m.u.expectation(m.u.recourse(allocate, sense=pyo.maximize))
    m.profit = pyo.Objective(expr=revenue - 2 * m.stock - 3 * m.x**2, sense=pyo.maximize)
    solution = bo.solve(m, starts=1)

    def loss(point):
        y = predictor.sample(point[1], 2**15)
        first = np.minimum(8 + y["a"], point[0])
        return (
            2 * point[0]
            + 3 * point[1] ** 2
            - np.mean(5 * first + 3 * np.minimum(8 + y["b"], point[0] - first))
        )

    best = minimize(loss, [16, 0.5], method="Nelder-Mead", options={"xatol": 1e-2})
    assert solution.objective == pytest.approx(-best.fun, rel=1e-3)
    assert loss([m.stock(), m.x()]) == pytest.approx(best.fun, rel=1e-4)


@pytest.mark.parametrize("level", [0.5, 0.99])
def test_cvar_as_the_objective(level):
    m = newsvendor(demand(), level=level)
    solution = bo.solve(m)
    order = st.norm.ppf((1 - level) * (1 - COST / PRICE), 100, 20)
    assert m.order() == pytest.approx(order, abs=0.6)
    assert solution.objective == pytest.approx(tail_cost(order, level), rel=1e-3)


@pytest.mark.parametrize("limit", [None, -50.0, -150.0])
def test_cvar_is_right_when_only_reported_or_slack_or_binding(limit):
    m = newsvendor(demand())
    m.tail = pyo.Expression(expr=COST * m.order + m.u.cvar(m.sales, level=0.9))
    if limit:
        m.careful = pyo.Constraint(expr=m.tail <= limit)
    bo.solve(m)
    assert m.tail() == pytest.approx(tail_cost(m.order(), 0.9), abs=0.35)
    if limit == -150:
        assert m.tail() == pytest.approx(limit, abs=1e-3)
    else:
        assert m.order() == pytest.approx(100 + 20 * FRACTILE, abs=0.6)


@pytest.mark.parametrize("use", ["maximised", "bounded below", "equality"])
def test_a_model_that_gains_from_a_worse_second_stage_is_refused(use):
    m = newsvendor(demand())
    tail = m.u.cvar(m.sales, level=0.9)
    if use == "maximised":
        m.cost.sense = pyo.maximize
    else:
        m.odd = pyo.Constraint(expr=tail >= -200 if use == "bounded below" else tail == -200)
    with pytest.raises(bo.BhmoptError, match="can gain from a worse"):
        bo.solve(m)


def test_a_cost_can_pass_through_a_variable():
    m = newsvendor(demand())
    m.total = pyo.Var()
    m.account = pyo.Constraint(expr=m.total == m.cost.expr)
    m.cost.set_value(m.total)
    found = bo.value_of_stochastic_solution(m)
    assert found.stochastic_objective == pytest.approx(expected_cost(100 + 20 * FRACTILE), rel=1e-3)
    assert found.mean_value_objective == pytest.approx(expected_cost(100), rel=1e-3)
    assert m.nconstraints() == 1 + 3 * len(m.sales.scenarios) + 2


@pytest.mark.parametrize("variables", [True, False])
def test_a_second_stage_with_no_choices_can_stand_anywhere(variables):
    m = block()
    m.order = pyo.Var(bounds=(0, 400), initialize=50)

    def sell(block, y):
        sold = y + m.order - pyo.sqrt((y - m.order) ** 2 + 1e-2)
        if not variables:
            return sold / 2
        block.sold = pyo.Var(initialize=1)
        block.balance = pyo.Constraint(expr=2 * block.sold == sold)
        return block.sold

    m.sales = m.u.recourse(sell)
    m.profit = pyo.Objective(expr=PRICE * m.u.expectation(m.sales) - COST * m.order, sense=pyo.maximize)
    bo.solve(m)
    assert m.order() == pytest.approx(100 + 20 * FRACTILE, abs=0.4)
    slopes = m.sales.trial().responses.first_stage_slopes
    assert m.sales.points.weights @ slopes == pytest.approx(COST / PRICE, abs=0.02)


def capacity_model(most):
    m = block()
    m.capacity = pyo.Var(bounds=(0, most), initialize=120)

    def supply(block, y):
        block.made = pyo.Var()
        block.enough = pyo.Constraint(expr=block.made >= y)
        block.possible = pyo.Constraint(expr=block.made <= m.capacity)
        return block.made

    m.cost = pyo.Objective(expr=m.capacity + m.u.expectation(m.u.recourse(supply)))
    return m


def test_the_first_stage_makes_room_for_the_whole_sample():
    m = capacity_model(500)
    assert m.u.check()[["whole_posterior", "ok"]].iloc[0].tolist() == [np.inf, False]
    assert bo.solve(m).objective == pytest.approx(280, rel=1e-5)
    found = bo.value_of_stochastic_solution(m)
    assert found.value == np.inf
    assert "infeasible" in found.failure


@pytest.mark.parametrize(("most", "share"), [(120, r"1[56]\.\d%"), (174, r"0\.0\d+%")])
def test_a_second_stage_that_can_fail_says_how_often(most, share):
    m = capacity_model(most)
    with pytest.raises(
        bo.SolveError, match=f"second stage .* is infeasible .* for {share} of the distribution"
    ):
        bo.solve(m)
    assert m.capacity() == 120


def test_the_value_of_the_stochastic_solution():
    m = newsvendor(demand())
    found = bo.value_of_stochastic_solution(m)
    assert found.value == pytest.approx(expected_cost(100) - expected_cost(100 + 20 * FRACTILE), abs=0.03)
    assert found.promised_objective == pytest.approx(100 * (COST - PRICE), rel=1e-4)
    assert found.decisions.loc["order"].tolist() == pytest.approx([m.order(), 100], abs=0.01)
    assert "Value of the stochastic solution" in found._repr_html_()
    assert bo.solve(m).objective == pytest.approx(found.stochastic_objective)


def test_the_stock_executable_with_check_and_refine(ipopt_executable):
    m, solver = two_markets(), pyo.SolverFactory("ipopt", executable=ipopt_executable)
    for _ in range(4):
        pyo.assert_optimal_termination(solver.solve(m))
        if m.u.check()["ok"].all():
            break
        m.u.refine()
    assert m.u.check()["ok"].all()
    assert m.cost() == pytest.approx(bo.solve(two_markets(), starts=1).objective, rel=1e-4)


def test_copies_have_their_own_first_stage():
    m = newsvendor(demand())
    for copy in (m.clone(), pickle.loads(pickle.dumps(m))):
        copy.order.setub(90)
        assert bo.solve(copy).objective == pytest.approx(expected_cost(90), rel=1e-4)
    assert m.order.value is None


def test_a_changed_parameter_is_noticed():
    m = block()
    m.target = pyo.Param(initialize=100, mutable=True)
    miss = m.u.expectation(m.u.recourse(lambda block, y: (y - m.target) ** 2))
    for target in (100, 130):
        m.target.value = target
        assert m.u.check().at[miss.name, "whole_posterior"] == pytest.approx(400 + (target - 100) ** 2)


def test_units_pass_through():
    units = pyo.units
    m = block(demand().with_units({"y": units.kg}))

    def dispose(block, y):
        block.waste = pyo.Var(bounds=(0, None), units=units.g)
        block.balance = pyo.Constraint(expr=block.waste >= units.convert(y - 100 * units.kg, units.g))
        return block.waste

    waste = m.u.recourse(dispose)
    m.cost = pyo.Objective(expr=m.u.expectation(waste) + 0 * m.u.cvar(waste, level=0.9))
    assert_units_consistent(m)
    assert str(units.get_units(m.cost.expr)) == "g"
    assert bo.solve(m).objective == pytest.approx(20_000 * st.norm.pdf(0), rel=1e-3)


def fixes(block, y):
    block.copy = pyo.Var()
    block.copy.fix(y)
    return block.copy


def has_objective(block, y):
    block.goal = pyo.Objective(expr=y)
    return y


@pytest.mark.parametrize(
    ("rule", "options", "message"),
    [
        (fixes, {}, "only copy a number"),
        (has_objective, {}, "Return the cost"),
        (lambda block, y: None, {}, "must return"),
        (lambda block, y: y <= 3, {}, "must return"),
        (lambda y: y, {}, "must take a block"),
        (lambda y, **outputs: y, {}, "must take a block"),
        (lambda block, z: z, {}, "The outputs are"),
        (lambda block, y: y, {"scenarios": 0}, "whole number"),
        (lambda block, y: y, {"sense": "max"}, "sense must be"),
        (lambda block, y: y, {"scenarios": 10**6}, "over the limit"),
    ],
)
def test_a_bad_rule_is_named_and_leaves_nothing_behind(rule, options, message):
    m = block()
    with pytest.raises(bo.BhmoptError, match=message):
        m.u.recourse(rule, **options)
    assert not list(m.u.component_objects())


def test_measures_that_a_second_stage_cannot_have_are_refused():
    m, other = newsvendor(demand()), block()
    for call, message in (
        (lambda: m.u.std(m.sales), "expectation or cvar"),
        (lambda: m.u.cvar(m.sales, level=0.9, tail="lower"), "bad tail"),
        (lambda: m.u.cvar(m.sales, level=0.9999), "too thin"),
        (lambda: other.u.expectation(m.sales), "belongs to"),
        (lambda: bo.value_of_stochastic_solution(other), "needs a model with"),
    ):
        with pytest.raises(bo.BhmoptError, match=message):
            call()
