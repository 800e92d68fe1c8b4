"""Blocks that share a predictor, against brute force: draw one plant, and run the flowsheet on it."""

import pickle
from functools import cache

import numpy as np
import pandas as pd
import pyomo.environ as pyo
import pytest
from scipy import stats

import bhmopt as bo
from tests.decisions.recourse.newsvendor import demand, newsvendor

K = np.random.default_rng(0).lognormal(0, 0.3, 400)
REACTOR = bo.HybridModel(lambda c, t, k: c * pyo.exp(-k * t), draws={"k": K}, noise_variance=1e-6)


@cache
def learned(kind):
    rng = np.random.default_rng(1)
    X = pd.DataFrame(
        rng.uniform([0.1, 0.1], [1.6, 1.0], (200 if kind == "network" else 14, 2)), columns=["c", "t"]
    )
    Y = pd.DataFrame({"y": X.c / (1 + X.t * (0.7 + 0.4 * X.c)) + rng.normal(0, 0.01, len(X))})
    if kind == "hybrid":
        return bo.calibrate(lambda c, t, k: c * pyo.exp(-k * t), X, Y, priors={"k": (0.1, 3)}, draws=400)
    if kind == "given":
        return bo.GaussianProcess(X, Y, variance=0.3, length_scales={"c": 1.5, "t": 1.5}, noise_variance=1e-4)
    return (bo.fit_gp if kind == "gp" else bo.fit_bnn)(X, Y, seed=0)


def plants(predictor, t, count):
    """Yields draws of the response on a grid of c, each with the noise's standard deviation there."""
    rng, c = np.random.default_rng(0), np.linspace(0, 2, 101)
    x = np.column_stack([c, np.full_like(c, t)])
    for member in range(len(predictor.weights)):
        own = predictor.gaussians(x, np.array([member]))
        covariance = predictor.response_covariance(x[None], np.array([member]))[0, 0, 0]
        size = count // len(predictor.weights)
        values, vectors = np.linalg.eigh(covariance)
        root = (vectors * np.sqrt(values.clip(0)))[:, -25:]
        curves = own.mean[0, :, 0] + rng.standard_normal((size, 25)) @ root.T
        noise = np.sqrt(np.broadcast_to(own.noise_covariance[0, :, 0, 0], len(c)))

        def unit(feed, shock, curves=curves, noise=noise, size=size):
            cell, rows = np.clip(feed / 0.02, 0, 99.999), np.arange(size)
            left, part = cell.astype(int), cell % 1
            return (
                (1 - part) * curves[rows, left]
                + part * curves[rows, left + 1]
                + shock * np.interp(feed, c, noise)
            )

        yield unit, rng.standard_normal((3, size))


def series(predictor):
    m = pyo.ConcreteModel()
    m.t = pyo.Var(bounds=(0.1, 1))
    m.first = bo.UncertainBlock(predictor, inputs={"c": 1.4, "t": m.t})
    m.second = bo.UncertainBlock(predictor, inputs={"c": m.first.output("y"), "t": m.t})
    m.third = bo.UncertainBlock(predictor, inputs={"c": m.second.output("y"), "t": m.t})
    m.spec = pyo.Constraint(expr=m.third.quantile("y", level=0.95) <= 0.5)
    m.size = pyo.Objective(expr=m.t)
    return m


def series_risk(predictor, m, count):
    runs = [
        unit(unit(unit(1.4 + 0 * e[0], e[0]), e[1]), e[2]) for unit, e in plants(predictor, m.t.value, count)
    ]
    return (np.concatenate(runs) > 0.5).mean()


def recycle(predictor):
    m = pyo.ConcreteModel()
    m.t = pyo.Var(bounds=(0.1, 1))
    m.loop = bo.UncertainBlock(predictor, inputs={"c": lambda y: 0.8 + 0.5 * y, "t": m.t})
    m.spec = pyo.Constraint(expr=m.loop.probability(lambda y: y <= 0.8) >= 0.95)
    m.size = pyo.Objective(expr=m.t)
    return m


def recycle_risk(predictor, m, count):
    runs = []
    for unit, e in plants(predictor, m.t.value, count):
        y = np.full(len(e[0]), 0.8)
        for _ in range(12):
            y = unit(0.8 + 0.5 * y, e[0])
        runs.append(y)
    return (np.concatenate(runs) > 0.8).mean()


def day(predictor):
    m = pyo.ConcreteModel()
    m.t, m.hours = pyo.Var(bounds=(0.1, 1)), pyo.RangeSet(24)
    m.hour = bo.UncertainBlock(predictor, inputs=lambda h: {"c": 0.3 + h / 25, "t": m.t}, index=m.hours)
    m.day = bo.UncertainBlock.of(total=sum(m.hour[h].output("y") for h in m.hours))
    m.spec = pyo.Constraint(expr=m.day.quantile("total", level=0.95) <= 13)
    m.size = pyo.Objective(expr=m.t)
    return m


def day_risk(predictor, m, count):
    rng, totals = np.random.default_rng(1), []
    for unit, e in plants(predictor, m.t.value, count):
        totals.append(sum(unit(0.3 + h / 25 + 0 * e[0], rng.standard_normal(len(e[0]))) for h in m.hours))
    return (np.concatenate(totals) > 13).mean()


CASES = {"series": (series, series_risk), "recycle": (recycle, recycle_risk), "day": (day, day_risk)}


def require_stated_risk(case, kind, count):
    build, risk = CASES[case]
    m = build(learned(kind))
    assert bo.solve(m, starts=1).risks["ok"].all()
    found = risk(learned(kind), m, count)
    assert found == pytest.approx(0.05, abs=5e-4 + 3 * np.sqrt(0.05 / count))
    return found


@pytest.mark.parametrize("case", CASES)
def test_a_specification_holds_as_often_as_stated(case):
    require_stated_risk(case, "given", 200_000)


@pytest.mark.study
@pytest.mark.parametrize("kind", ["hybrid", "gp", "network"])
@pytest.mark.parametrize("case", CASES)
def test_a_specification_holds_with_every_kind_of_predictor(case, kind):
    print(case, kind, require_stated_risk(case, kind, 1_000_000))


def test_the_covariance_between_points_is_that_of_the_textbook():
    gp, x = learned("given"), np.random.default_rng(0).uniform(0, 1.5, (4, 2))
    data = gp.processes[0].x

    def kernel(a, b):
        s = np.sqrt(5) * np.linalg.norm(a[:, None] - b, axis=2) / 1.5
        return 0.3 * (1 + s + s**2 / 3) * np.exp(-s)

    gram = kernel(data, data) + 1e-4 * np.eye(len(data))
    expected = kernel(x, x) - kernel(x, data) @ np.linalg.solve(gram, kernel(data, x))
    np.testing.assert_allclose(gp.response_covariance(x[None])[0, 0, 0], expected, atol=1e-8)


@pytest.mark.parametrize("kind", ["hybrid", "gp", pytest.param("network", marks=pytest.mark.study)])
def test_the_covariance_at_one_point_is_the_variance(kind):
    predictor, x = learned(kind), np.array([[0.5, 0.3], [0.5, 0.3], [2.5, 0.9]])
    found = predictor.response_covariance(x[None])[:, 0, 0]
    variance = predictor.gaussians(x).model_covariance[..., 0, 0]
    np.testing.assert_allclose(found[:, [0, 0, 2], [0, 1, 2]], variance, rtol=1e-3)


def test_blocks_share_the_draw_and_have_their_own_noise():
    m = pyo.ConcreteModel()
    m.price = pyo.Param(initialize=3, mutable=True)
    m.u = bo.UncertainBlock(REACTOR, inputs=lambda h: {"c": 1, "t": 1}, index=[0, 1])
    m.twin = bo.UncertainBlock(REACTOR.given({"c": 1}), inputs={"t": 1}, noise=False)
    m.other = bo.UncertainBlock(pickle.loads(pickle.dumps(REACTOR)), inputs={"c": 1, "t": 1})
    a, b, c, d = (block.output("y") for block in (m.u[0], m.u[1], m.twin, m.other))
    m.both = bo.UncertainBlock.of(gap=a - b, own=a - c, worth=m.price * (a + b))
    m.apart = bo.UncertainBlock.of(gap=a - d, ratio=c / a)
    y, m = np.exp(-K), m.clone()
    found = [pyo.value(m.both.std(name)) for name in ("gap", "own", "worth")]
    assert found == pytest.approx([np.sqrt(2e-6), 1e-3, 6 * y.std()], rel=1e-3)
    assert pyo.value(m.apart.std("gap")) == pytest.approx(np.sqrt(2) * y.std(), rel=1e-2)
    assert pyo.value(m.apart.std("ratio")) == pytest.approx(1e-3 * np.sqrt(np.mean(y**-2)), rel=2e-2)


def test_an_output_is_converted_to_the_next_blocks_units():
    u, m = pyo.units, pyo.ConcreteModel()
    m.first = bo.UncertainBlock(REACTOR.with_units({"y": "degC"}), inputs={"c": 50, "t": 0})
    m.second = bo.UncertainBlock(REACTOR.with_units({"c": u.K}), inputs={"c": m.first.output("y"), "t": 0})
    assert pyo.value(m.second.mean("y")) == pytest.approx(323.15)


def test_draws_do_not_leave_their_discrepancy_and_noise_behind():
    with pytest.raises(bo.ModelError, match=r"discrepancy_sd\[y\].*output"):
        bo.HybridModel(lambda c, k: c * k, draws=learned("hybrid").draws)


def test_misuse_is_named():
    m = pyo.ConcreteModel()
    m.first = bo.UncertainBlock(REACTOR, inputs={"c": 1, "t": 1})
    with pytest.raises(bo.ModelError, match=r"first\.output"):
        bo.UncertainBlock(REACTOR, inputs={"c": 2 * m.first.mean("y"), "t": 1})
    with pytest.raises(bo.ModelError, match="one expression of some blocks' output"):
        bo.UncertainBlock.of(total=3)
    m.total = bo.UncertainBlock.of(total=2 * m.first.output("y"))
    m.x = pyo.Var()
    m.limit = pyo.Constraint(expr=m.first.output("y") <= m.x)
    with pytest.raises(bo.ModelError, match="'limit' holds the uncertain output 'y'"):
        bo.solve(m)
    m.limit.set_value(m.total.mean("total") <= m.x)
    m.del_component("first")
    with pytest.raises(bo.ModelError, match="'total' uses an output of a block that was deleted"):
        bo.solve(m)


@pytest.mark.parametrize("form", ["quantile", "probability", "cost"])
def test_a_limit_on_a_second_stage(form):
    m = newsvendor(demand())
    # Unconstrained, the order is 105. Each limit asks that it exceed demand by 20 at most, 9 times in 10.
    if form == "cost":
        limit = m.u.quantile(m.sales, level=0.9) + 5 * m.order <= 100
    elif form == "quantile":
        limit = m.u.quantile(m.sales.quantity(lambda b: m.order - b.sold), level=0.9) <= 20
    else:
        limit = m.u.probability(m.sales.quantity(lambda b: m.order - b.sold <= 20)) >= 0.9
    m.waste = pyo.Constraint(expr=limit)
    assert bo.solve(m).risks["ok"].all()
    assert stats.norm(100, 20).cdf(m.order.value - 20) == pytest.approx(0.1, rel=0.015)


def test_a_second_stage_is_not_bent_to_meet_a_limit():
    m = newsvendor(demand())
    m.quota = pyo.Constraint(expr=m.u.quantile(m.sales.quantity(lambda b: b.sold), level=0.5) <= 60)
    try:
        bo.solve(m)
    except bo.ModelError as error:
        assert "not the cheapest" in str(error)
    else:
        assert m.order.value <= 60.1
