"""Every pair of units of a kind, at every edge of a block: the right number, or a refusal."""

import itertools

import pandas as pd
import pyomo.environ as pyo
import pytest
from pyomo.core.base.units_container import UnitsError
from pyomo.util.check_units import assert_units_consistent

import bhmopt as bo
from bhmopt.expressions.units import pyomo_unit

u = pyo.units
#: Each unit's size and zero in the first of its kind, and a typical value in that one.
KINDS = [
    ({"K": (1, 0), "degC": (1, 273.15), "degF": (5 / 9, 255.372222222), "degR": (5 / 9, 0)}, 320),
    ({"dimensionless": (1, 0), "percent": (1e-2, 0), "ppm": (1e-6, 0)}, 0.3),
    ({"m": (1, 0), "km": (1e3, 0)}, 120),
]
PAIRS = [
    pytest.param(*pair, *((value - sizes[unit][1]) / sizes[unit][0] for unit in pair), id="-".join(pair))
    for sizes, value in KINDS
    for pair in itertools.product(sizes, repeat=2)
    if pair[1] not in ("degC", "degF")  # Pyomo has no such variables.
]
pairs = pytest.mark.parametrize(("ours", "theirs", "value", "their_value"), PAIRS)


def identity(**units):
    return bo.HybridModel(
        lambda x, k: k * x, draws=pd.DataFrame({"k": [1.0]}), noise_variance=1e-12, units=units
    )


def limited(ours, value):
    m = pyo.ConcreteModel()
    m.x = pyo.Var(bounds=(0, 10), initialize=0.5)
    m.u = bo.UncertainBlock(identity(y=ours), inputs={"x": value * m.x})
    m.gain = pyo.Objective(expr=m.x, sense=pyo.maximize)
    return m


@pairs
def test_inputs_are_converted(ours, theirs, value, their_value):
    m = pyo.ConcreteModel()
    m.x = pyo.Var(initialize=their_value, units=getattr(u, theirs))
    m.u = bo.UncertainBlock(identity(x=ours), inputs={"x": m.x})
    assert pyo.value(m.u.mean("y")) == pytest.approx(value)


@pairs
def test_a_limit_is_converted(ours, theirs, value, their_value):
    m = limited(ours, value)
    m.safe = pyo.Constraint(expr=m.u.quantile("y", level=0.9) <= their_value * getattr(u, theirs))
    assert bo.solve(m, starts=1).objective == pytest.approx(1, rel=1e-4)


@pairs
def test_any_other_mixture_is_refused(ours, theirs, value, their_value):
    def stage(block, y):
        block.rest = pyo.Var()
        block.balance = pyo.Constraint(expr=y + block.rest == limit)
        return block.rest**2

    def solved(m, expression):
        m.safe = pyo.Constraint(expr=expression)
        bo.solve(m, starts=1)

    limit = their_value * getattr(u, theirs)
    for use in (
        lambda m: solved(m, m.u.mean("y") + 2 * m.u.std("y") <= limit),
        lambda m: solved(m, pyo.inequality(0, m.u.mean("y"), limit)),
        lambda m: m.u.probability(lambda y: y <= limit),
        lambda m: m.u.recourse(stage, scenarios=2, sample=16),
    ):
        m = limited(ours, value)
        if ours == theirs:
            use(m)
        else:
            with pytest.raises(bo.ModelError, match="mixes"):
                use(m)


@pairs
def test_an_equation_model_keeps_its_own_units(ours, theirs, value, their_value):
    def build():
        m = pyo.ConcreteModel()
        m.x, m.k, m.y = pyo.Var(initialize=1, units=getattr(u, theirs)), pyo.Var(initialize=1), pyo.Var()
        m.line = pyo.Constraint(expr=m.y == m.k * m.x)
        return m

    box = bo.EquationModel(build, inputs={"x": "x"}, parameters={"k": "k"}, outputs={"y": "y"})
    if ours == theirs:
        assert bo.HybridModel(box, draws={"k": [1.0]}).signature.units["x"] == format(u.pint_registry(ours).u)
    else:
        with pytest.raises(bo.ModelError, match="Convert the data"):
            bo.HybridModel(box, draws={"k": [1.0]}, units={"x": ours})


def test_a_spread_in_celsius_is_a_difference_and_a_probability_is_a_fraction():
    m = limited("degC", 50)
    assert pyo.value((m.u.std("y") <= 9 * u.degR).args[1]) == pytest.approx(5)
    assert pyo.value((m.u.expectation(lambda y: abs(y - 50)) <= 2 * u.K).args[1]) == pytest.approx(2)
    assert pyo.value((m.u.probability(lambda y: y >= 50) <= 5 * u.percent).args[1]) == pytest.approx(0.05)


def test_celsius_converts_by_hand_but_not_by_pyomo():
    m = limited("degC", 50)
    mean = m.u.mean("y")
    m.safe = pyo.Constraint(expr=u.convert(mean, u.K) <= 323.15 * u.K)
    with pytest.raises(bo.ModelError, match="Pyomo cannot convert"):
        bo.solve(m, starts=1)
    m.safe.set_value((mean / u.get_units(mean) + 273.15) * u.K <= 323.15 * u.K)
    assert bo.solve(m, starts=1).objective == pytest.approx(1, rel=1e-5)


def test_a_fraction_that_was_converted_by_hand_is_not_converted_twice():
    m = pyo.ConcreteModel()
    m.x, m.share = pyo.Var(initialize=0.3, units=u.dimensionless), pyo.Var(initialize=30, units=u.percent)
    with pytest.raises(bo.ModelError, match="already has the factor 100"):
        bo.UncertainBlock(identity(x="percent"), inputs={"x": 100 * m.x})
    m.u = bo.UncertainBlock(
        identity(x="percent"),
        inputs=lambda i: {
            "x": [m.share / u.percent, 100 * m.x * pyomo_unit("percent"), 1 * m.x * m.x / m.x][i]
        },
        index=[0, 1, 2],
    )
    assert [pyo.value(block.mean("y")) for block in m.u.values()] == pytest.approx([30] * 3)


@pytest.mark.parametrize(("ours", "theirs"), [("degC", "K"), ("kPa", "bar")])
def test_a_ratio_of_two_units_is_refused(ours, theirs):
    m = limited(ours, 50)
    m.limit = pyo.Param(initialize=3, units=getattr(u, theirs), mutable=True)
    m.safe = pyo.Constraint(expr=m.u.mean("y") / m.limit <= 1)
    with pytest.raises(bo.ModelError, match="mixes"):
        bo.solve(m, starts=1)


def test_pyomos_check_passes_over_only_the_blocks_own_parts():
    m = pyo.ConcreteModel()
    m.x = pyo.Var(units=pyo.units.m)
    m.wrong = pyo.Expression(expr=m.x + pyo.units.s)
    m.also = pyo.Constraint(expr=m.x <= pyo.units.s)
    for component in (m.wrong, m.also):
        with pytest.raises(UnitsError):
            assert_units_consistent(m)
        m.del_component(component)
    assert_units_consistent(m)
