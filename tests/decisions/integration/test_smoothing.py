"""Skewed draws with no spread of their own, against the draws themselves."""

import numpy as np
import pyomo.environ as pyo
import pytest

import bhmopt as bo
from tests.physics.test_models import changed, read

SHAPES = [
    lambda t, k, c, exp=pyo.exp: c * exp(-k * t),
    lambda t, k, c, exp=pyo.exp: 100 * (1 - exp(-k * t / c)),
    lambda t, k, c, exp=pyo.exp: k**3 * t / (c + 0.1 * t),
]


def case(seed):
    rng = np.random.default_rng(seed)
    draws = {name: rng.lognormal(0, rng.uniform(0.2, 0.6), 2000) for name in "kc"}
    shape = SHAPES[seed % 3]
    hybrid = bo.HybridModel(lambda t, k, c: shape(t, k, c), draws=draws)
    return rng, hybrid, lambda t: shape(t, **draws, exp=np.exp)


@pytest.mark.parametrize("seed", range(6))
def test_measures_are_those_of_the_draws(seed):
    rng, hybrid, values = case(seed)
    m, level = pyo.ConcreteModel(), rng.choice([0.01, 0.05, 0.5, 0.95])
    m.u, y = bo.UncertainBlock(hybrid, inputs={"t": 2.5}), np.sort(values(2.5))
    assert (y <= pyo.value(m.u.quantile("y", level=level))).mean() == pytest.approx(level, abs=6e-4)
    assert pyo.value(m.u.cvar("y", level=0.95, tail="lower")) == pytest.approx(y[:100].mean(), rel=1e-3)
    assert pyo.value(m.u.probability(lambda y: y <= 0)) < 1e-9
    low, high = (y[[20, 1900]] + y[[21, 1901]]).tolist()
    assert pyo.value(m.u.probability(lambda y: pyo.inequality(low, 2 * y, high))) == pytest.approx(0.94)
    assert pyo.value(m.u.expectation(lambda y: pyo.log(y))) == pytest.approx(np.log(y).mean(), rel=1e-3)
    assert pyo.value(m.u.expectation(lambda y: abs(y - low))) == pytest.approx(abs(y - low).mean(), rel=1e-3)
    assert m.u.check()["ok"].all()


@pytest.mark.parametrize("seed", range(6, 12))
def test_a_chance_constraint_holds_on_the_draws(seed):
    rng, hybrid, values = case(seed)
    side = rng.choice([-1, 1])
    limit = np.quantile(side * values(2.5), 0.95)
    m = pyo.ConcreteModel()
    m.t = pyo.Var(bounds=(0.5, 20))
    m.u = bo.UncertainBlock(hybrid, inputs={"t": m.t})
    m.push = pyo.Objective(expr=m.t, sense=side if seed % 3 == 0 else -side)
    if seed % 2:
        m.safe = pyo.Constraint(expr=m.u.probability(lambda y: side * y <= limit) >= 0.95)
    else:
        m.safe = pyo.Constraint(expr=m.u.quantile(lambda y: side * y, level=0.95) <= limit)
    bo.solve(m, starts=3)
    assert 98 <= (side * values(m.t.value) > limit).sum() <= 100


def test_a_second_stage_sees_no_output_that_cannot_happen():
    def dilute(block, y):
        block.water = pyo.Var()
        block.enough = pyo.Constraint(expr=block.water >= -pyo.log(y))
        return block.water

    _, hybrid, values = case(0)
    m = pyo.ConcreteModel()
    m.u = bo.UncertainBlock(hybrid, inputs={"t": 2.5})
    stage = m.u.recourse(dilute, scenarios=8, sample=65)
    m.u.expectation(stage)
    assert stage.table()["y"].min() > 0
    assert m.u.check()["whole_posterior"].item() == pytest.approx(-np.log(values(2.5)).mean(), rel=5e-3)


def test_the_tail_of_an_equation_model_rests_on_every_draw():
    k = np.random.default_rng(0).lognormal(0, 0.2, 10_000)
    hybrid = bo.HybridModel(read(changed(lambda m: None)), draws={"k": k})
    m = pyo.ConcreteModel()
    m.tau = pyo.Var(bounds=(0.5, 10))
    m.tank = bo.UncertainBlock(hybrid, inputs={"feed": 2, "tau": m.tau})
    m.safe = pyo.Constraint(expr=m.tank.quantile("conversion", level=0.001) >= 0.5)
    m.size = pyo.Objective(expr=m.tau)
    bo.solve(m, starts=1)
    # Half of a feed of 2 reacts when k · tau is 1.
    assert 9 <= (k * m.tau.value < 1).sum() <= 10
