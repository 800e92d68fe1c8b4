"""Integer designs under uncertainty, against enumeration."""

import itertools

import numpy as np
import pandas as pd
import pyomo.environ as pyo
import pytest

import bhmopt as bo

DRAWS = pd.DataFrame({"k": np.random.default_rng(0).lognormal(0, 0.15, 300)})
PRICES = 0.6, 0.9, 0.3  # of a tank, of heating, and of large tanks


def tanks(limit, level=0.9, prices=PRICES):
    """How many tanks in series, how long in each, and whether to heat them."""
    left = bo.HybridModel(lambda n, t, k: (1 + k * t) ** -n, draws=DRAWS, noise_variance=1e-5)
    m = pyo.ConcreteModel()
    m.n, m.t = pyo.Var(domain=pyo.Integers, bounds=(1, 5)), pyo.Var(bounds=(0.1, 4))
    m.heated, m.big, m.spare = (pyo.Var(domain=pyo.Binary) for _ in range(3))
    m.train = bo.UncertainBlock(left, inputs={"n": m.n, "t": m.t * (1 + 0.5 * m.heated)})
    m.size = pyo.Constraint(expr=m.t <= 0.8 + 3.2 * m.big)
    measure = {
        "quantile": lambda: m.train.quantile("y", level=level) <= 0.1,
        "probability": lambda: m.train.probability(lambda y: y <= 0.2) >= level,
        "cvar": lambda: m.train.cvar(lambda y: y, level=level) <= 0.05,
    }
    m.clean = pyo.Constraint(expr=measure[limit]())
    m.cost = pyo.Objective(expr=m.n * (prices[0] + m.t) + prices[1] * m.heated + prices[2] * m.big)
    return m


def enumerated(limit, prices):
    """Each design's cost, at the shortest time that meets the limit on a sample."""
    costs = {}
    noise = np.random.default_rng(1).normal(0, 1e-5**0.5, (300, 200))
    for n, heated in itertools.product(range(1, 6), (0, 1)):
        low, high = 0.0, 50.0
        for _ in range(25):
            t = (low + high) / 2
            y = ((1 + DRAWS.to_numpy() * t * (1 + 0.5 * heated)) ** -n + noise).ravel()
            top = np.partition(y, 54_000)[54_000:]
            meets = {"quantile": top[0] <= 0.1, "probability": top[0] <= 0.2, "cvar": top.mean() <= 0.05}[
                limit
            ]
            low, high = (low, t) if meets else (t, high)
        if t <= 4:
            costs[n, heated, int(t > 0.8)] = n * (prices[0] + t) + prices[1] * heated + prices[2] * (t > 0.8)
    return costs


@pytest.mark.parametrize("limit", ["quantile", "probability", "cvar"])
@pytest.mark.parametrize("seed", [None, *(pytest.param(seed, marks=pytest.mark.study) for seed in range(20))])
def test_tanks_in_series(limit, seed):
    prices = PRICES if seed is None else np.random.default_rng(seed).lognormal(np.log(PRICES), 1).tolist()
    m, costs = tanks(limit, prices=prices), enumerated(limit, prices)
    solution = bo.solve(m, starts=2)
    best = min(costs, key=costs.get)
    assert tuple(solution.decision[["n", "heated", "big"]]) == best
    assert solution.objective == pytest.approx(costs[best], rel=2e-3)
    assert m.spare.value is None


def supply(trucks_domain):
    demand = bo.HybridModel(lambda x, k: x * k, draws=DRAWS[:6], noise_variance=0)
    m = pyo.ConcreteModel()
    m.lines = pyo.Var(domain=pyo.Integers, bounds=(0, 6), initialize=2)
    m.market = bo.UncertainBlock(demand, inputs={"x": 10}, noise=False)

    def operate(block, y):
        block.made, block.trucks = pyo.Var(bounds=(0, None)), pyo.Var(domain=trucks_domain, bounds=(0, 20))
        block.capacity = pyo.Constraint(expr=block.made <= 3 * m.lines)
        block.met = pyo.Constraint(expr=block.made + 2 * block.trucks >= y)
        return 0.5 * block.made + 3 * block.trucks

    m.cost = pyo.Objective(expr=1.5 * m.lines + m.market.expectation(m.market.recourse(operate)))
    return m


@pytest.mark.parametrize("domain", [pyo.Reals, pyo.Integers], ids=["first stage", "both stages"])
def test_with_recourse(domain):
    def cost(lines, y):
        trucks = np.arange(21) if domain is pyo.Integers else np.array([max(y - 3 * lines, 0) / 2])
        made = np.maximum(y - 2 * trucks, 0)
        return 1.5 * lines + (0.5 * made + 3 * trucks)[made <= 3 * lines + 1e-9].min()

    costs = [np.mean([cost(lines, 10 * k) for k in DRAWS.k[:6]]) for lines in range(7)]
    solution = bo.solve(supply(domain), starts=1)
    assert (solution.decision["lines"], solution.objective) == pytest.approx(
        (np.argmin(costs), min(costs)), rel=1e-5
    )


def test_no_design_meets_the_limit():
    m = tanks("quantile")
    m.n.setub(1)
    with pytest.raises(bo.SolveError, match="'clean'"):
        bo.solve(m, starts=1)
    assert m.n.value is None
