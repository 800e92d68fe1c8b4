"""Blocks that share a predictor, against brute force: draw one plant, and run the flowsheet on it."""

import pickle
from functools import cache, partial

import numpy as np
import pandas as pd
import pyomo.environ as pyo
import pytest
from scipy import stats

import bhmopt as bo
from bhmopt.expressions import NUMBERS
from tests.decisions import textbook
from tests.decisions.integration.test_measures import value
from tests.decisions.recourse.newsvendor import demand, newsvendor
from tests.mixtures import LinearMixture, mixture

K = np.random.default_rng(0).lognormal(0, 0.3, 400)
REACTOR = bo.HybridModel(lambda c, t, k: c * pyo.exp(-k * t), draws={"k": K}, noise_variance=1e-6)


def runs(kind):
    rng = np.random.default_rng(1)
    X = pd.DataFrame(
        rng.uniform([0.1, 0.1], [1.6, 1.0], (200 if kind == "network" else 14, 2)), columns=["c", "t"]
    )
    return X, pd.DataFrame({"y": X.c / (1 + X.t * (0.7 + 0.4 * X.c)) + rng.normal(0, 0.01, len(X))})


@cache
def learned(kind):
    X, Y = runs(kind)
    if kind == "hybrid":
        return bo.calibrate(lambda c, t, k: c * pyo.exp(-k * t), X, Y, priors={"k": (0.1, 3)}, draws=400)
    if kind == "given":
        return bo.GaussianProcess(X, Y, variance=0.3, length_scales={"c": 1.5, "t": 1.5}, noise_variance=1e-4)
    if kind == "gp":
        return bo.fit_gp(X, Y, seed=0)
    pytest.importorskip("torch")
    return bo.fit_bnn(X, Y, seed=0)


def by_textbook(kind, x):
    """Each member's mean at the points `x`, and its covariance between them."""
    X, Y = runs(kind)
    data = X.to_numpy(), Y.y.to_numpy(), x
    if kind == "given":
        return textbook.given_gp(*data, variance=0.3, length=1.5, noise_variance=1e-4)
    if kind == "hybrid":
        return textbook.hybrid(learned(kind), *data, lambda x, k: x[:, 0] * np.exp(-k[0] * x[:, 1]))
    return textbook.learned_gp(learned(kind), *data) if kind == "gp" else textbook.network(learned(kind), x)


def plants(kind, t, count):
    """Yields draws of the response on a grid of c, each with the noise's standard deviation there."""
    rng, c = np.random.default_rng(0), np.linspace(0, 2, 101)
    members = by_textbook(kind, x := np.column_stack([c, np.full_like(c, t)]))
    noises = np.broadcast_to(learned(kind).gaussians(x).noise_covariance[..., 0, 0], (len(members), len(c)))
    for (mean, covariance), noise in zip(members, np.sqrt(noises), strict=True):
        size = count // len(members)
        values, vectors = np.linalg.eigh(covariance)
        root = (vectors * np.sqrt(values.clip(0)))[:, -25:]
        curves = mean + rng.standard_normal((size, 25)) @ root.T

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


def series_risk(kind, m, count):
    ends = [unit(unit(unit(1.4 + 0 * e[0], e[0]), e[1]), e[2]) for unit, e in plants(kind, m.t.value, count)]
    return (np.concatenate(ends) > 0.5).mean()


def recycle(predictor):
    m = pyo.ConcreteModel()
    m.t = pyo.Var(bounds=(0.1, 1))
    m.loop = bo.UncertainBlock(predictor, inputs={"c": lambda y: 0.8 + 0.5 * y, "t": m.t})
    m.spec = pyo.Constraint(expr=m.loop.probability(lambda y: y <= 0.8) >= 0.95)
    m.size = pyo.Objective(expr=m.t)
    return m


def recycle_risk(kind, m, count):
    ends = []
    for unit, e in plants(kind, m.t.value, count):
        y = np.full(len(e[0]), 0.8)
        for _ in range(12):
            y = unit(0.8 + 0.5 * y, e[0])
        ends.append(y)
    return (np.concatenate(ends) > 0.8).mean()


def two_in_a_loop(predictor, limited, limit):
    m = pyo.ConcreteModel()
    m.t = pyo.Var(bounds=(0.1, 1))
    m.first = bo.UncertainBlock(predictor, inputs={"c": 0.8, "t": m.t})
    m.second = bo.UncertainBlock(predictor, inputs={"c": m.first.output("y"), "t": m.t})
    m.first.close_loop({"c": 0.8 + 0.7 * m.second.output("y")})
    m.spec = pyo.Constraint(expr=m.component(limited).quantile("y", level=0.95) <= limit)
    m.size = pyo.Objective(expr=m.t)
    return m


def two_in_a_loop_risk(kind, m, count, limited, limit):
    ends = []
    for unit, e in plants(kind, m.t.value, count):
        second = np.full(len(e[0]), 0.5)
        for _ in range(12):
            second = unit(first := unit(0.8 + 0.7 * second, e[0]), e[1])
        ends.append(first if limited == "first" else second)
    return (np.concatenate(ends) > limit).mean()


def day(predictor):
    m = pyo.ConcreteModel()
    m.t, m.hours = pyo.Var(bounds=(0.1, 1)), pyo.RangeSet(24)
    m.hour = bo.UncertainBlock(predictor, inputs=lambda h: {"c": 0.3 + h / 25, "t": m.t}, index=m.hours)
    m.day = bo.UncertainBlock.of(total=sum(m.hour[h].output("y") for h in m.hours))
    m.spec = pyo.Constraint(expr=m.day.quantile("total", level=0.95) <= 13)
    m.size = pyo.Objective(expr=m.t)
    return m


def day_risk(kind, m, count):
    rng, totals = np.random.default_rng(1), []
    for unit, e in plants(kind, m.t.value, count):
        totals.append(sum(unit(0.3 + h / 25 + 0 * e[0], rng.standard_normal(len(e[0]))) for h in m.hours))
    return (np.concatenate(totals) > 13).mean()


CASES = {"series": (series, series_risk), "recycle": (recycle, recycle_risk), "day": (day, day_risk)}
LOOPS = {
    f"{limited} of two in a loop": [
        partial(each, limited=limited, limit=limit) for each in (two_in_a_loop, two_in_a_loop_risk)
    ]
    for limited, limit in (("first", 0.8), ("second", 0.55))
}


def require_stated_risk(case, kind, count):
    build, risk = (CASES | LOOPS)[case]
    m = build(learned(kind))
    assert bo.solve(m, starts=1).risks["ok"].all()
    assert pyo.value(m.spec.body) == pytest.approx(value(m.spec.body), rel=1e-6)
    found = risk(kind, m, count)
    assert found == pytest.approx(0.05, abs=5e-4 + 3 * np.sqrt(0.05 / count))
    return found


@pytest.mark.parametrize("case", CASES)
def test_a_specification_holds_as_often_as_stated(case):
    require_stated_risk(case, "given", 200_000)


@pytest.mark.study
@pytest.mark.parametrize("kind", ["hybrid", "gp", "network"])
@pytest.mark.parametrize("case", CASES | LOOPS)
def test_a_specification_holds_with_every_kind_of_predictor(case, kind):
    print(case, kind, require_stated_risk(case, kind, 1_000_000))


@pytest.mark.parametrize("kind", ["given", "hybrid", "gp", pytest.param("network", marks=pytest.mark.study)])
def test_the_covariance_between_points_is_that_of_the_textbook(kind):
    x = np.random.default_rng(0).uniform(0, 2, (6, 2))
    means, covariances = zip(*by_textbook(kind, x), strict=True)
    np.testing.assert_allclose(learned(kind).gaussians(x).mean[..., 0], means, atol=1e-6)
    found = learned(kind).response_covariance(x[None])[:, 0, 0]
    np.testing.assert_allclose(found, covariances, rtol=1e-4, atol=1e-8)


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


class FadingMixture(LinearMixture):
    def response_covariance(self, x, members=None, xp=NUMBERS):
        variances = np.diagonal(self.covariances, axis1=1, axis2=2)[members, None, :, None, None]
        return variances * xp.exp(-((x - x.mT) ** 2)[:, None] * np.array([1.0, 4.0])[:, None, None])


def test_a_total_too_long_to_solve_is_refused_unless_its_correlations_are_constants():
    gp = bo.GaussianProcess(
        {"x": [0, 1]}, {"y": [0, 1]}, variance=1, length_scales={"x": 1}, noise_variance=0.1
    )
    exact = bo.HybridModel(lambda x, k: k * x, draws={"k": [1.0, 2.0]})

    def total(predictor, x):
        m.del_component("u")
        m.u = bo.UncertainBlock(predictor, inputs=lambda h: {"x": x + h / 200}, index=range(171))
        return bo.UncertainBlock.of(total=sum(u.output("y") for u in m.u.values()))

    m = pyo.ConcreteModel()
    m.x = pyo.Var(bounds=(0, 1), initialize=0)
    with pytest.raises(bo.LimitError, match="171 blocks"):
        m.refused = total(gp, m.x)
    m.del_component("refused")
    m.constant = total(gp, 0)
    expected = gp.predict({"x": np.arange(171) / 200}).mean["y"].sum()
    assert pyo.value(m.constant.mean("total")) == pytest.approx(expected, rel=1e-6)
    m.del_component("constant")
    m.exact = total(exact, m.x)
    assert pyo.value(m.exact.mean("total")) == pytest.approx(1.5 * 85 * 171 / 200)


def test_a_total_of_correlated_outputs_has_the_moments_that_sampling_gives():
    """The square of a stream makes every unit a drawn one, which takes the other path."""
    m, predictor = pyo.ConcreteModel(), FadingMixture(**vars(mixture(("a", "b"))))
    m.x, m.price = pyo.Var(bounds=(0.1, 1), initialize=0.9), pyo.Param(initialize=2, mutable=True)
    m.u = bo.UncertainBlock(predictor, inputs=lambda h: {"x": 0.3 if h else m.x}, index=range(3))
    total = 1 + sum(m.price * u.output("a") - (h + 1) * u.output("b") for h, u in m.u.items())
    m.linear = bo.UncertainBlock.of(total=total, last=m.u[2].output("b"))
    m.drawn = bo.UncertainBlock.of(total=total + 1e-9 * total**2, last=m.u[2].output("b"))
    for function in (lambda total: total, lambda total, last: total + 4 * last):
        found, expected = (
            [pyo.value(b.mean(function)), pyo.value(b.std(function))] for b in (m.linear, m.drawn)
        )
        assert found == pytest.approx(expected, rel=2e-3)


@pytest.mark.parametrize("sd", [1e-3, 2e-3])
def test_units_with_little_noise_meet_their_limit(sd):
    """The draws overlap at long times, but near the optimum a few of them make a staircase."""
    k, m = np.random.default_rng(0).lognormal(0, 0.3, 2000), pyo.ConcreteModel()
    tank = bo.HybridModel(lambda c, t, k: c * pyo.exp(-k * t), draws={"k": k}, noise_variance=sd**2)
    m.t = pyo.Var(bounds=(0.1, 5))
    m.first = bo.UncertainBlock(tank, inputs={"c": 1, "t": m.t})
    m.second = bo.UncertainBlock(tank, inputs={"c": m.first.output("y"), "t": m.t})
    m.spec = pyo.Constraint(expr=m.second.quantile("y", level=0.95) <= 0.2)
    m.size = pyo.Objective(expr=m.t)
    bo.solve(m)
    left = np.exp(-2 * k * m.t.value)
    assert stats.norm.sf(0.2, left, sd * np.sqrt(1 + left)).mean() == pytest.approx(0.05, rel=0.01)


def linear_unit(gain, sd):
    return bo.HybridModel(lambda c, k: k * c, draws={"k": [gain]}, noise_variance=sd**2)


def test_nested_recycles_through_three_units_match_linear_algebra():
    gains, sds, m = np.array([0.9, 0.6, 1.1]), np.array([0.05, 0.1, 0.02]), pyo.ConcreteModel()
    m.fresh = pyo.Var(bounds=(0, 2))
    m.a = bo.UncertainBlock(linear_unit(gains[0], sds[0]), inputs={"c": m.fresh})
    m.b = bo.UncertainBlock(linear_unit(gains[1], sds[1]), inputs={"c": m.a.output("y")})
    m.c = bo.UncertainBlock(linear_unit(gains[2], sds[2]), inputs={"c": m.b.output("y")})
    m.a.close_loop({"c": m.fresh + 0.5 * m.c.output("y")})
    m.b.close_loop({"c": m.a.output("y") + 0.3 * m.c.output("y") + 0.1 * m.b.output("y")})
    m = pickle.loads(pickle.dumps(m.clone()))
    m.spec = pyo.Constraint(expr=m.b.mean("y") + 2 * m.b.std("y") <= 1.5)
    m.feed = pyo.Objective(expr=m.fresh, sense=pyo.maximize)
    bo.solve(m, starts=1)
    through = np.linalg.inv(np.eye(3) - gains[:, None] * [[0, 0, 0.5], [1, 0.1, 0.3], [0, 1, 0]])[1]
    expected = (1.5 - 2 * np.linalg.norm(through * sds)) / (through[0] * gains[0])
    assert m.fresh.value == pytest.approx(expected, rel=1e-3)


def test_a_loop_is_closed_downstream_and_before_its_measures():
    m = pyo.ConcreteModel()
    m.first, m.apart = (bo.UncertainBlock(REACTOR, inputs={"c": 1, "t": 1}) for _ in range(2))
    m.second = bo.UncertainBlock(REACTOR, inputs={"c": m.first.output("y"), "t": 1})
    with pytest.raises(bo.ModelError, match="among the inputs"):
        m.first.close_loop({"feed": m.second.output("y")})
    with pytest.raises(bo.ModelError, match="'c' closes no loop"):
        m.first.close_loop({"c": m.apart.output("y")})
    m.total = bo.UncertainBlock.of(total=2 * m.second.output("y"))
    with pytest.raises(bo.ModelError, match="'total' was built on the open loop"):
        m.first.close_loop({"c": 1 + m.second.output("y")})
    m.del_component("total")
    m.first.close_loop({"c": 1 + 0.5 * m.second.output("y")})
    expected = np.mean(1 / (np.exp(K) - 0.5 * np.exp(-K)))
    assert pyo.value(m.first.mean("y")) == pytest.approx(expected, rel=1e-3)
    with pytest.raises(bo.ModelError, match="'first' was built on the open loop"):
        m.second.close_loop({"t": 1 + m.second.output("y")})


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
