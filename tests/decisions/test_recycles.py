"""Recycles against plain substitution from an empty loop, and blocks that have nothing to decide."""

import numpy as np
import pyomo.environ as pyo
import pytest

import bhmopt as bo

UNITS = {
    "linear": lambda c, k, exp: k * c / 4.4,
    "saturating": lambda c, k, exp: k * c / (1 + c),
    "levelling": lambda c, k, exp: k * (1 - exp(-c)),
    "root": lambda c, k, exp: k * c**0.5,
    "inhibited": lambda c, k, exp: k * c / (1 + c + 0.1 * c**2),
    "igniting": lambda c, k, exp: k * c**2 / (1 + c**2),
}


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("name", UNITS)
def test_a_loop_settles_where_substitution_does(name, seed):
    rng, unit = np.random.default_rng(seed), UNITS[name]
    k = rng.normal(4, 0.05, 30)
    feed = 10.0 ** (0.3 - 1.5 * seed)
    share = rng.uniform(0.3, 0.95)
    size = 10.0 ** rng.integers(-3, 4)
    expected = 0 * k
    for _ in range(3000):
        expected = unit(feed + share * expected, k, np.exp)
    m = pyo.ConcreteModel()
    model = bo.HybridModel(lambda c, k: size * unit(c / size, k, pyo.exp), draws={"k": k})
    m.loop = bo.UncertainBlock(model, inputs={"c": lambda y: size * feed + share * y})
    assert pyo.value(m.loop.mean("y")) == pytest.approx(size * expected.mean(), rel=2e-3)


@pytest.mark.parametrize("seed", range(8))
def test_two_streams_that_feed_each_other(seed):
    rng = np.random.default_rng(seed)
    k = rng.normal(4, 0.05, 20)
    feed = 10.0 ** rng.uniform(-3, 0.5)
    shares = rng.uniform(0.3, 0.9, 2)

    def unit(a, b, k):
        return {"p": k * a / (1 + a + 0.2 * b), "q": 0.6 * b + a**2 / (1 + a)}

    streams = {"p": 0 * k, "q": 0 * k}
    for _ in range(2000):
        streams = unit(feed + shares[0] * streams["p"], shares[1] * streams["q"], k)
    m = pyo.ConcreteModel()
    inputs = {"a": lambda p: feed + shares[0] * p, "b": lambda q: shares[1] * q}
    m.loop = bo.UncertainBlock(bo.HybridModel(unit, draws={"k": k}), inputs)
    assert pyo.value(m.loop.mean("q")) == pytest.approx(streams["q"].mean(), rel=2e-3)


@pytest.mark.parametrize("unit", [lambda c, k: k * c, lambda c, k: pyo.exp(k * c)])
def test_a_loop_that_runs_away_is_refused(unit):
    m = pyo.ConcreteModel()
    model = bo.HybridModel(unit, draws={"k": np.linspace(2.5, 3, 20)})
    m.loop = bo.UncertainBlock(model, inputs={"c": lambda y: 1 + 0.5 * y})
    with pytest.raises(bo.ModelError, match="not finite"):
        m.loop.mean("y")


def test_a_table_with_no_inputs_serves_wherever_a_predictor_does():
    draws = np.random.default_rng(0).normal(1, 0.1, 400)
    table = bo.HybridModel(lambda c: {"price": c}, draws={"c": draws})
    assert table.predict({}).mean.price.item() == pytest.approx(draws.mean())
    m = pyo.ConcreteModel()
    m.x = pyo.Var(bounds=(0, 3))
    m.market = bo.UncertainBlock(table, inputs={})
    assert pyo.value(m.market.cvar("price", level=0.9)) == pytest.approx(np.sort(draws)[-40:].mean(), 2e-3)
    m.miss = pyo.Objective(expr=m.market.expectation(lambda price: (price - m.x) ** 2))
    assert bo.solve(m).objective == pytest.approx(draws.var(), rel=2e-3)

    def top_up(block, price):
        block.bought = pyo.Var(bounds=(1, 2))
        return price * block.bought

    assert pyo.value(m.market.expectation(m.market.recourse(top_up))) == pytest.approx(draws.mean(), 2e-3)
    m.miss.deactivate()
    line = bo.GaussianProcess({"x": [0, 3]}, {"y": [0, 1]}, variance=1, length_scales={"x": 2})
    m.unit = bo.UncertainBlock(line, inputs={"x": m.x})
    m.sale = bo.UncertainBlock.of(income=m.market.output("price") * m.unit.output("y"))
    m.profit = pyo.Objective(expr=m.sale.mean("income") - 0.3 * m.x, sense=pyo.maximize)
    assert 0 < bo.suggest(m, predictor=line).x.item() < 3
