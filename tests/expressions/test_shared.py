"""Named parts that Pyomo would walk anew at every mention."""

import math

import pyomo.environ as pyo
import pytest
from pyomo.core.expr import identify_variables
from pyomo.util.check_units import assert_units_consistent

from bhmopt.expressions import BlockAlgebra


def chain(links):
    """Each link mentions the last twice, so a walk of every mention has 2 ** links nodes."""
    m = pyo.ConcreteModel()
    m.x = pyo.Var(initialize=0.3, units=pyo.units.m)
    xp, part = BlockAlgebra(m), m.x / pyo.units.m
    for _ in range(links):
        part = xp.named("link", pyo.sin(part) + 0.5 * part)
    m.limit = pyo.Constraint(expr=2 * part * m.x <= 1 * pyo.units.m)
    return m


@pytest.mark.parametrize("links", [3, 400])
def test_values_and_units_take_one_pass(links):
    m, expected = chain(links), 0.3
    for _ in range(links):
        expected = math.sin(expected) + 0.5 * expected
    assert pyo.value(m.limit.body) == pytest.approx(0.6 * expected, rel=1e-12)
    assert_units_consistent(m)


def test_other_walkers_see_inside_and_a_missing_value_is_named():
    m = chain(3)
    assert [v.name for v in identify_variables(m.link_3[0] + 1)] == ["x"]
    m.x.value = None
    assert pyo.value(m.limit.body, exception=False) is None
    with pytest.raises(ValueError, match=r"uninitialized.* x"):
        pyo.value(m.limit.body)


def chained(x, links):
    for _ in range(links):
        x = math.sin(x) + 0.5 * x
    return x


def test_the_variables_of_parts_follow_whatever_they_are_made_of():
    m = pyo.ConcreteModel()
    m.x = pyo.Var(initialize=0.3)
    m.z = pyo.Var(initialize=-0.2)
    m.gain = pyo.Param(initialize=1e-6, mutable=True)
    m.feed = pyo.Expression(expr=m.gain * m.x)
    part = m.feed
    for _ in range(30):
        part = BlockAlgebra(m).named("link", pyo.sin(part) + 0.5 * part)
    m.twice = pyo.Expression(expr=2 * part)
    assert m.nconstraints() > 0
    changes = [
        lambda m: None,
        lambda m: m.x.set_value(0.5),
        lambda m: m.gain.set_value(2e-6),
        lambda m: m.feed.set_value(m.gain * m.z),
        lambda m: m.z.set_value(0.1),
        lambda m: [v.set_value(7.0) for v in m.component_data_objects(pyo.Var) if "link" in v.name],
    ]
    for change in changes:
        before, earlier = pyo.value(m.twice), m
        change(m := m.clone())
        assert pyo.value(m.twice) == pytest.approx(2 * chained(pyo.value(m.feed), 30), rel=1e-12)
        assert pyo.value(earlier.twice) == before


def test_a_branch_that_is_not_taken_is_not_evaluated():
    m = chain(0)
    xp = BlockAlgebra(m)
    assert pyo.value(xp.named("safe", xp.where(m.x >= 1, pyo.log(m.x - 1), 7.0))) == 7
