"""Reading Pyomo models: what is accepted, what is refused, and the copies that go on a block."""

import pickle

import numpy as np
import pandas as pd
import pyomo.environ as pyo
import pytest
from numpy.testing import assert_allclose
from pyomo.dae import ContinuousSet, DerivativeVar
from pyomo.util.check_units import assert_units_consistent

import bhmopt as bo
from bhmopt.expressions import BlockAlgebra, objects
from models import reactor

u = pyo.units


def tank():
    """A stirred tank with a second-order reaction: c = 2 feed / (1 + √(1 + 4 k τ feed))."""
    m = pyo.ConcreteModel()
    m.feed = pyo.Var(initialize=2, bounds=(0, 10), units=u.mol / u.L)
    m.residence = pyo.Param(initialize=3, mutable=True, units=u.s)
    m.k = pyo.Param(initialize=0.5, mutable=True, units=u.L / u.mol / u.s)
    m.c = pyo.Var(["in", "out"], bounds=(0, None), units=u.mol / u.L)
    m.inlet = pyo.Constraint(expr=m.c["in"] == m.feed)
    m.balance = pyo.Constraint(expr=m.c["in"] - m.c["out"] == m.k * m.residence * m.c["out"] ** 2)
    m.conversion = pyo.Expression(expr=1 - m.c["out"] / m.feed)
    return m


def outlet(feed, tau, k):
    return 2 * feed / (1 + np.sqrt(1 + 4 * k * tau * feed))


def read(build=tank, **changes):
    paths = {
        "inputs": {"feed": "feed", "tau": "residence"},
        "parameters": {"k": "k"},
        "outputs": {"c": "c[out]", "conversion": "conversion"},
    }
    return bo.EquationModel(build, **paths | changes)


def changed(change):
    m = tank()
    change(m)
    return m


X = pd.DataFrame({"tau": [1.0, 20.0], "feed": [4.0, 0.5]}, index=["monday", "tuesday"])


def test_vars_params_and_expressions_are_matched_by_name():
    solved = read().solve(X, {"k": 2})
    assert_allclose(solved["c"], outlet(X["feed"], X["tau"], 2))
    assert_allclose(solved["conversion"], 1 - solved["c"] / X["feed"])
    assert list(solved.index) == ["monday", "tuesday"]
    assert_allclose(read().solve(X)["c"], outlet(X["feed"], X["tau"], 0.5))


def test_the_users_model_is_left_as_it_was_and_is_not_kept():
    m = tank()
    model = read(m)
    m.k = 100
    assert_allclose(pickle.loads(pickle.dumps(model)).solve(X)["c"], outlet(X["feed"], X["tau"], 0.5))
    assert not m.feed.fixed
    assert m.c["out"].value is None


def test_the_dae_reactor_matches_its_closed_form():
    rows = pd.DataFrame({"T": [293.15, 400, 473.15], "CA0": [1.0, 2, 5], "t": [1.0, 0, 0.3]})
    solved = reactor.glass_box().solve(rows, {"A1": 200, "A2": 100, "E1": 10, "E2": 20})
    k1, k2 = (a * np.exp(-e / (8.314e-3 * rows["T"])) for a, e in ((200, 10), (100, 20)))
    first, second = (rows["CA0"] * np.exp(-k * rows["t"]) for k in (k1, k2))
    assert_allclose(solved["A"], first, atol=3e-4)
    assert_allclose(solved["B"], k1 / (k2 - k1) * (first - second), atol=3e-4)
    assert_allclose(solved.sum(axis=1), rows["CA0"])


def test_an_inequality_and_a_moving_bound_limit_the_solution():
    limited = read(changed(lambda m: m.add_component("cap", pyo.Constraint(expr=m.conversion <= 0.6))))
    moving = read(changed(lambda m: m.c["out"].setlb(m.residence * 0.05 * u.mol / u.L / u.s)))
    for model, reason in ((limited, "cap under its upper"), (moving, r"c\[out\] over its lower")):
        assert_allclose(model.solve(X[:1])["c"], 2)
        with pytest.raises(bo.SolveError, match=f"row tuesday of X: the margin of {reason}"):
            model.solve(X)


def test_an_input_out_of_bounds_names_its_experiment():
    with pytest.raises(bo.DataError, match=r"Row tuesday of X has 'feed'.*500, and must lie in \[0, 10\]"):
        read().solve(X.assign(feed=[4, 500]))
    assert np.isnan(read().values(np.array([[500.0, 1]]), np.ones((1, 1)))).all()


def undiscretised(m):
    m.time = ContinuousSet(bounds=(0, 1))
    m.level = pyo.Var(m.time)
    m.rise = DerivativeVar(m.level)


def singular(m):
    m.spare = pyo.Var()
    m.inlet.set_value(m.c["in"] == m.feed + m.c["out"] * 0)
    m.again = pyo.Constraint(expr=m.c["in"] ** 2 == 4)
    m.balance.set_value(m.c["out"] + m.spare == m.k * m.residence)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda m: m.inlet.deactivate(), "not square.* 2 free variables and 1 equations.*determine 'c"),
        (lambda m: m.c["out"].fix(1), "not square.* 1 free variables and 2 equations.*No variable is left"),
        (singular, "3 free variables and 3 equations.*Nothing is left.*No variable is left"),
        (lambda m: m.c["in"].fix(None), r"'c\[in\]' is a Param or is fixed, but has no value"),
        (lambda m: setattr(m.c["in"], "domain", pyo.Integers), "discrete"),
        (lambda m: m.balance.set_value(m.c["out"] == m.residence), "No active constraint or output uses 'k'"),
        (undiscretised, "'time' is not discretised"),
    ],
)
def test_a_model_that_cannot_be_used_is_refused(change, message):
    with pytest.raises(bo.ModelError, match=message):
        read(changed(change))


@pytest.mark.parametrize(
    ("paths", "message"),
    [
        ({"parameters": {"k": "rate.k"}}, "'k' has the path 'rate.k', which is not in the model"),
        ({"outputs": {"c": "c[nowhere]"}}, "not in the model"),
        ({"outputs": {"c": "c[out"}}, "not in the model"),
        ({"outputs": {"c": ""}}, "not in the model"),
        ({"outputs": {"c": "c"}}, "is indexed"),
        ({"outputs": {"c": "balance"}}, "neither a Var nor an Expression"),
        ({"parameters": {"k": "conversion"}}, "neither a Var nor a Param"),
        ({"parameters": {"k": "feed"}}, "'feed', 'k' are all 'feed'"),
        ({"parameters": {"tau": "k"}}, "'tau' names more than one"),
        ({"parameters": {"k": 0.5}}, "needs a path as text"),
        ({"parameters": ["k"]}, "parameters must be a dict"),
        ({"build": lambda: None}, "must return a pyo.ConcreteModel"),
    ],
)
def test_a_wrong_path_is_refused(paths, message):
    with pytest.raises(bo.ModelError, match=message):
        read(**paths)


def test_too_many_equations_are_refused():
    def grow(m):
        m.extra = pyo.Var(range(20_001))
        m.more = pyo.Constraint(range(20_001), rule=lambda m, i: m.extra[i] == 0)

    with pytest.raises(bo.LimitError, match="20,003 constraints"):
        read(changed(grow))


def test_equations_that_fill_in_too_much_are_refused():
    def tangle(m):
        neighbours = np.random.default_rng(0).integers(0, 1000, (1000, 4)).tolist()
        m.extra = pyo.Var(range(1000))
        m.more = pyo.Constraint(
            range(1000), rule=lambda m, i: 9 * m.extra[i] == 1 + sum(m.extra[j] for j in neighbours[i])
        )

    with pytest.raises(bo.LimitError, match="tightly coupled"):
        read(changed(tangle)).solve(X)


def test_each_draw_gets_a_copy_that_follows_the_inputs():
    m = pyo.ConcreteModel()
    m.feed, m.copies = pyo.Var(), pyo.Block()
    xp, k = BlockAlgebra(m.copies), np.array([[0.1], [7.0]])
    y = read().values(objects([2 * m.feed, 5.0, m.feed, 1.0]).reshape(2, 2), k, xp)
    m.initializers, m.outputs = xp.initializers, y[..., 0].tolist()
    for twin, feed in ((m.clone(), 1.0), (pickle.loads(pickle.dumps(m)), 3.0), (m, 4.0)):
        twin.feed.value = feed
        twin.initializers[0]()
        values = [[variable.value for variable in row] for row in twin.outputs]
        assert_allclose(values, outlet(np.array([2 * feed, feed]), np.array([5, 1]), k))
        assert max(abs(c()) for c in twin.copies.glass_box_equations.values()) < 1e-9
    assert_units_consistent(m)
    # The model's bound on its feed holds in the optimisation, with no change to the user's variable.
    m.most = pyo.Objective(expr=y[1, 0, 0], sense=pyo.maximize)
    pyo.SolverFactory("bhmopt_ipopt").solve(m)
    assert_allclose([m.feed.value, m.most()], [5, outlet(10, 5, 7)], rtol=1e-6)
    assert m.feed.bounds == (None, None)
