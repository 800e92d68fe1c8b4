import math

import numpy as np
import pyomo.environ as pyo
import pytest
from pyomo.dae import ContinuousSet
from pyomo.util.check_units import assert_units_consistent
from scipy import stats

import bhmopt as bo
from models.ballistics import firing_model, published_model
from tests.decisions.integration.test_measures import block_on
from tests.mixtures import mixture

HYBRID = published_model(200)
u = pyo.units


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({"v0": 60}, "lacks 'psi'"),
        ({"v0": 60, "psi": 30, "wind": 1}, "has 'wind'"),
        ({"v0": 60, "psi": math.nan}, "'psi' must be .* not nan"),
        ({"v0": 60, "psi": "30"}, "'psi' must be .* not '30'"),
        ([60, 30], "must be a dict"),
    ],
)
def test_bad_inputs_are_named_and_leave_no_block(inputs, message):
    m = pyo.ConcreteModel()
    with pytest.raises(bo.ModelError, match=message):
        m.shot = bo.UncertainBlock(HYBRID, inputs=inputs)
    with pytest.raises(bo.ModelError, match=message):
        m.shot = bo.UncertainBlock(HYBRID, inputs=lambda t: inputs, index=[0, 1])
    assert m.component("shot") is None


@pytest.mark.parametrize(
    ("declare", "message"),
    [
        (lambda b: b.mean("z"), "'z' is not an output"),
        (lambda b: b.expectation(lambda z: z), "argument 'z'"),
        (lambda b: b.expectation(lambda y: max(y, 0)), "bo.maximum"),
        (lambda b: b.expectation(lambda y: y <= 1), "Use probability"),
        (lambda b: b.expectation(lambda y: 3), "expression of the outputs"),
        (lambda b: b.probability(lambda y: y), "must return an inequality"),
        (lambda b: b.probability(lambda y: y == 1), "must return an inequality"),
        (lambda b: b.quantile("y", level=95), "between 0 and 1"),
        (lambda b: b.quantile("y", level=b.model().v0), "not a ScalarVar"),
        (lambda b: b.cvar("y", level=0.9, tail="left"), "tail must be"),
        (lambda b: b.expectation(lambda y: pyo.log(y - 1e4)), "no value"),
    ],
)
def test_bad_measures_are_named_and_leave_no_components(declare, message):
    m = firing_model(HYBRID)
    with pytest.raises(bo.ModelError, match=message):
        declare(m.shot)
    assert not list(m.shot.component_objects())


def test_the_extensive_form_needs_a_shared_discrepancy():
    with pytest.raises(bo.ModelError, match="sequential"):
        block_on(mixture(), formulation="extensive")


def test_too_large_a_problem_is_refused():
    with pytest.raises(bo.LimitError, match="6,000 samples"):
        firing_model(published_model(6000), formulation="extensive", nodes=100)


def test_asking_twice_declares_once():
    m = firing_model(HYBRID)
    assert m.shot.mean("y") is m.shot.mean("y")
    assert m.shot.cvar("y", level=0.9) is not m.shot.cvar("y", level=0.9, tail="lower")


def test_units_are_converted_and_consistent():
    hybrid, m = HYBRID.with_units({"v0": u.m / u.s, "y": u.m}), pyo.ConcreteModel()
    m.v0 = pyo.Var(bounds=(144, 360), initialize=216, units=u.km / u.hr)
    m.price = pyo.Param(initialize=2, units=u.s / u.km)
    m.shot = bo.UncertainBlock(hybrid, inputs={"v0": m.v0, "psi": 30})
    m.safe = pyo.Constraint(expr=m.shot.quantile("y", level=0.95) <= 120 * u.m)
    m.near = pyo.Constraint(expr=m.shot.cvar(lambda y: bo.maximum(y - 100, 0), level=0.9) <= 50 * u.m)
    m.likely = pyo.Constraint(expr=m.shot.probability(lambda y: y >= 10 * u.m) >= 0.5)
    m.gain = pyo.Objective(expr=-m.shot.expectation(lambda y: m.price * u.convert(y, u.km)))
    assert_units_consistent(m)
    assert str(u.get_units(m.gain.expr)) == "s"
    solution = bo.solve(m)
    prediction = hybrid.predict({"v0": m.v0.value / 3.6, "psi": 30})
    assert prediction.quantile(0.95).squeeze() == pytest.approx(120, rel=1e-3)
    assert solution.objective == pytest.approx(-0.002 * prediction.mean.squeeze())
    with pytest.raises(bo.ModelError, match="mixes meter with kilometer"):
        m.shot.expectation(lambda y: abs(y - 0.1 * u.km))
    m.mass = pyo.Var(units=u.kg)
    with pytest.raises(bo.ModelError, match="units of the input 'v0'"):
        bo.UncertainBlock(hybrid, inputs={"v0": m.mass, "psi": 30})


def test_a_block_follows_the_discretisation_of_its_index():
    m = pyo.ConcreteModel()
    m.t = ContinuousSet(bounds=(0, 1))
    m.x = pyo.Var(m.t, initialize=0.0)
    m.u = bo.UncertainBlock(mixture(), inputs=lambda t: {"x": m.x[t]}, index=m.t)
    m.safe = pyo.Constraint(m.t, rule=lambda m, t: m.u[t].mean("y") == t)
    pyo.TransformationFactory("dae.finite_difference").apply_to(m, nfe=4)
    bo.solve(m, starts=1)
    found = mixture().predict({"x": [x.value for _, x in sorted(m.x.items())]}).mean["y"]
    np.testing.assert_allclose(found, np.linspace(0, 1, 5), atol=1e-6)


def test_entries_with_their_own_inputs_hold_over_their_ranges_on_shared_candidates():
    hybrid, m = published_model(2000), pyo.ConcreteModel()
    m.v0, angles = pyo.Var(bounds=(40, 100)), [10, 25, 40, 55, 70, 70]
    m.shot = bo.UncertainBlock(hybrid, inputs=lambda i: {"v0": m.v0, "psi": angles[i]}, index=range(6))
    reaches = [block.quantile("y", level=0.95) for block in m.shot.values()]
    for m.v0.value in (42, 71, 99):
        m.shot.initialize()
        expected = hybrid.predict({"v0": [m.v0.value] * 6, "psi": angles}).quantile(0.95)["y"]
        np.testing.assert_allclose(list(map(pyo.value, reaches)), expected, rtol=1e-3)


@pytest.mark.parametrize("level", [0.001, 0.3, 0.95])
@pytest.mark.parametrize("gap", [0.5, 3, 30])
def test_a_quantile_is_right_however_far_apart_the_members_lie(gap, level):
    centres, m = gap * np.array([0, 1, 1.2, 3]), pyo.ConcreteModel()
    m.x = pyo.Var(bounds=(0.5, 2), initialize=1)
    lumps = bo.HybridModel(lambda x, k: k * x, draws={"k": centres}, noise_variance=1.0)
    m.u = bo.UncertainBlock(lumps, inputs={"x": m.x})
    found = pyo.value(m.u.quantile(lambda y: -2 * y, level=level))
    assert stats.norm.sf(-found / 2 - centres).mean() == pytest.approx(
        level, abs=2e-3 * min(level, 1 - level)
    )
