"""The knowledge gradient against closed forms and brute force, however the model is written."""

import io

import numpy as np
import pandas as pd
import pyomo.environ as pyo
import pytest
import scipy.stats as st
from pyomo.gdp import Disjunction
from scipy.optimize import linprog

import bhmopt as bo
from bhmopt.experiments.optimum import PENALTY, mixed
from bhmopt.numerics.quadrature import gauss_hermite

X, Y = np.array([0.5, 1.5, 4.0, 9.5]), np.array([0.2, 0.9, 2.1, 5.0])
NOISE, Z = 0.01, st.norm.ppf(0.95)


def process(x=X, y=Y, **options):
    return bo.GaussianProcess(
        pd.DataFrame({"x": x}),
        y,
        mean=2.0,
        variance=4.0,
        length_scales={"x": 6.0},
        noise_variance=NOISE,
        **options,
    )


GP = process()


def start(predictor=GP, noise=False, **variable):
    m = pyo.ConcreteModel()
    m.x = pyo.Var(**{"bounds": (0, 10)} | variable)
    m.unit = bo.UncertainBlock(predictor, inputs={"x": m.x}, noise=noise)
    return m


def least_x(m=None, **options):
    """The least x at which y reaches 3, with 95%."""
    m = m or start(**options)
    m.cost = pyo.Objective(expr=m.x)
    m.limit = pyo.Constraint(expr=m.unit.quantile("y", level=0.05) >= 3)
    return m


def gain(m, at=(6.0,), **options):
    return bo.suggest(m, len(at), candidates=pd.DataFrame({"x": at}), **options).attrs["expected_gain"]


def by_refitting(at, cost):
    """The gain from runs `at`, with the GP fitted again to every reading of a quadrature rule."""
    grid, (nodes, weights) = np.linspace(0, 10, 2001), gauss_hermite(9)

    def value(x, y, left):
        gp = process(x, y)
        if not left:
            found = gp.gaussians(grid[:, None])
            return cost(grid, found.mean.ravel(), np.sqrt(found.model_covariance.ravel())).min()
        found = gp.gaussians(np.array([left[:1]]))
        readings = found.mean.item() + np.sqrt(found.covariance(True).item()) * nodes
        return weights @ [value(np.r_[x, left[0]], np.r_[y, each], left[1:]) for each in readings]

    return value(X, Y, ()) - value(X, Y, tuple(at))


def least_x_cost(x, mean, std):
    return np.where(mean - Z * std >= 3, x, 99)


@pytest.fixture(scope="module")
def reference():
    return by_refitting([6.0], least_x_cost)


def test_the_best_run_and_its_gain_match_brute_force():
    gains = {x: by_refitting([x], least_x_cost) for x in np.arange(4, 9, 0.5)}
    runs = bo.suggest(least_x())
    assert list(runs) == ["x"]
    assert by_refitting(runs["x"], least_x_cost) > 0.97 * max(gains.values())
    assert runs.attrs["expected_gain"] == pytest.approx(max(gains.values()), rel=0.05)


def test_a_batch_allows_for_its_own_members(reference):
    runs = bo.suggest(least_x(), 2, candidates=pd.DataFrame({"x": [6.0, 6.0]}))
    both = by_refitting([6.0, 6.0], least_x_cost)
    assert both < 1.3 * reference
    assert runs.attrs["cumulative_gains"] == pytest.approx((reference, both), rel=0.04)


def test_a_batch_spreads_over_two_peaks():
    gp = bo.GaussianProcess(
        pd.DataFrame({"x": [0.0, 5, 10]}),
        np.array([0.0, 0.3, 0]),
        variance=1,
        length_scales={"x": 2},
        noise_variance=1e-4,
    )
    m = start(gp)
    m.profit = pyo.Objective(expr=m.unit.mean("y"), sense=pyo.maximize)
    low, high = sorted(bo.suggest(m, 2, candidates=pd.DataFrame({"x": [3.0, 3.0, 7.2]}))["x"])
    assert (low, high) == (3.0, 7.2)


def test_a_choice_between_two_has_frazier_s_closed_form():
    gp = bo.GaussianProcess(
        pd.DataFrame({"x": [0.0]}),
        np.array([0.4]),
        variance=1,
        length_scales={"x": 0.01},
        noise_variance=0.25,
    )
    m = start(gp, bounds=(0, 1), domain=pyo.Binary)
    m.profit = pyo.Objective(expr=7 * m.unit.mean("y"), sense=pyo.maximize)
    lead, spread = 0.4 / 1.25, 1 / np.sqrt(1.25)
    exact = 7 * (spread * st.norm.pdf(lead / spread) - lead * st.norm.cdf(-lead / spread))
    runs = bo.suggest(m)
    assert runs["x"].tolist() == [1.0]
    assert runs.attrs["expected_gain"] == pytest.approx(exact, rel=0.02)


def test_uncertain_parameters_have_a_closed_form_too():
    slopes = st.norm(1, 0.1).ppf((np.arange(256) + 0.5) / 256)
    line = bo.HybridModel(
        lambda x, a: a * x, draws=pd.DataFrame({"a": slopes}), noise_variance=1.0, inputs=["x"]
    )
    after, (nodes, weights) = (100 + 10**2) ** -0.5, gauss_hermite(15)
    exact = 3 / (1 - Z * 0.1) - weights @ (3 / (1 + np.sqrt(0.01 - after**2) * nodes - Z * after))
    runs = bo.suggest(least_x(predictor=line))
    assert runs["x"].tolist() == [10.0]
    assert runs.attrs["expected_gain"] == pytest.approx(exact, rel=0.05)


def as_probability(m):
    m.cost = pyo.Objective(expr=m.x)
    m.limit = pyo.Constraint(expr=m.unit.probability(lambda y: y <= 3) <= 0.05)


def as_mean_and_std(m):
    m.profit = pyo.Objective(expr=100 - m.x, sense=pyo.maximize)
    m.margin = pyo.Expression(expr=m.unit.mean("y") - Z * m.unit.std("y"))
    m.target = pyo.Param(initialize=3, mutable=True)
    m.limit = pyo.Constraint(expr=m.margin >= m.target)


def through_equalities(m):
    m.size, m.low, m.total = pyo.Var(bounds=(0, 100)), pyo.Var(bounds=(27, None)), pyo.Var()
    m.sizing = pyo.Constraint(expr=m.size == m.x**2)
    m.cube = pyo.Constraint(expr=m.low == m.unit.quantile("y", level=0.05) ** 3)
    m.sum = pyo.Constraint(expr=m.total == m.x + 1)
    m.again = pyo.Constraint(expr=m.total / 3 - 1 / 3 <= m.x / 3)
    m.cost = pyo.Objective(expr=m.total)


def through_implicit_equalities(m):
    m.z = pyo.Var(initialize=1)
    m.law = pyo.Constraint(expr=m.z + 0.1 * m.z**3 == 1.9 * (m.unit.mean("y") - Z * m.unit.std("y")))
    m.limit = pyo.Constraint(expr=m.z >= 3)
    m.cost = pyo.Objective(expr=m.x)


def as_equality(m):
    m.cost = pyo.Objective(expr=m.x)
    m.limit = pyo.Constraint(expr=m.unit.quantile("y", level=0.05) == 3)


def with_a_slack(m):
    m.short, m.top = pyo.Var(domain=pyo.NonNegativeReals), pyo.Var()
    m.limit = pyo.Constraint(expr=m.unit.quantile("y", level=0.05) + m.short >= 3)
    m.above = pyo.Constraint(expr=0.7 * m.top >= 0.7 * m.x + 0.1)
    m.cost = pyo.Objective(expr=m.top + 20 * m.short)


def with_a_promise(m):
    m.promise = pyo.Var(bounds=(3, 4))
    m.limit = pyo.Constraint(expr=m.unit.probability(lambda y: y >= m.promise) >= 0.95)
    m.cost = pyo.Objective(expr=m.x)


def joined(m):
    m.both = bo.UncertainBlock.of(total=2 * m.unit.output("y") + 1)
    m.limit = pyo.Constraint(expr=m.both.quantile("total", level=0.05) >= 7)
    m.cost = pyo.Objective(expr=m.x)


def in_series(m):
    twice = bo.HybridModel(lambda u, a: a * u, draws=pd.DataFrame({"a": [2.0]}), inputs=["u"])
    m.second = bo.UncertainBlock(twice, inputs={"u": m.unit.output("y")})
    m.limit = pyo.Constraint(expr=m.second.quantile("y", level=0.05) >= 6)
    m.cost = pyo.Objective(expr=m.x)


@pytest.mark.parametrize(
    "write",
    [
        as_probability,
        as_mean_and_std,
        through_equalities,
        through_implicit_equalities,
        as_equality,
        with_a_slack,
        with_a_promise,
        joined,
        in_series,
    ],
)
def test_the_gain_does_not_depend_on_how_the_model_is_written(write, reference):
    write(m := start())
    assert gain(m, predictor=GP) == pytest.approx(reference, rel=0.06)


def test_units_change_nothing(reference):
    m = pyo.ConcreteModel()
    m.x = pyo.Var(bounds=(0, 10_000), units=pyo.units.mm)
    m.unit = bo.UncertainBlock(process(units={"x": pyo.units.m, "y": pyo.units.kg}), {"x": m.x}, noise=False)
    m.limit = pyo.Constraint(expr=m.unit.quantile("y", level=0.05) >= 3000 * pyo.units.g)
    m.cost = pyo.Objective(expr=1e-9 * m.x)
    assert gain(m) == pytest.approx(1e-6 * reference, rel=0.04)
    assert 5 < bo.suggest(m)["x"].item() < 7.5


@pytest.mark.parametrize("size", [2, 4])
def test_one_run_serves_every_entry_of_an_indexed_block(size, reference):
    m = pyo.ConcreteModel()
    m.lines = pyo.RangeSet(size)
    m.x = pyo.Var(m.lines, bounds=(0, 10))
    m.unit = bo.UncertainBlock(GP, lambda i: {"x": m.x[i]}, index=m.lines, noise=False)
    m.limit = pyo.Constraint(m.lines, rule=lambda m, i: m.unit[i].quantile("y", level=0.05) >= 3)
    m.cost = pyo.Objective(expr=sum(m.x.values()))
    assert gain(m) == pytest.approx(size * reference, rel=0.15)


def test_joined_blocks_share_their_error(reference):
    m = start()
    m.twin = bo.UncertainBlock(GP, inputs={"x": m.x}, noise=False)
    m.both = bo.UncertainBlock.of(total=m.unit.output("y") + m.twin.output("y"))
    m.limit = pyo.Constraint(expr=m.both.quantile("total", level=0.05) >= 6)
    m.cost = pyo.Objective(expr=m.x)
    assert gain(m) == pytest.approx(reference, rel=0.04)


def test_an_objective_with_no_limits():
    m = start()
    m.miss = pyo.Objective(expr=m.unit.expectation(lambda y: (y - 3) ** 2))
    assert gain(m) == pytest.approx(
        by_refitting([6.0], lambda _, mean, std: (mean - 3) ** 2 + std**2), rel=0.05
    )


def test_an_integer_decision_gives_whole_runs():
    runs = bo.suggest(least_x(domain=pyo.Integers), 2)
    assert set(runs["x"]) <= {5.0, 6.0, 7.0, 8.0}


def test_runs_keep_the_model_s_plain_equalities():
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.random((6, 2)), columns=["a", "b"])
    gp = bo.GaussianProcess(table, table["a"].rename("y"), variance=1, length_scales={"a": 0.5, "b": 0.5})
    m = pyo.ConcreteModel()
    m.a, m.b = pyo.Var(bounds=(0, 1)), pyo.Var(bounds=(0.2, 1))
    m.blend = bo.UncertainBlock(gp, {"a": m.a, "b": m.b})
    m.whole = pyo.Constraint(expr=m.a + m.b == 1)
    m.quality = pyo.Objective(expr=m.blend.quantile("y", level=0.1), sense=pyo.maximize)
    runs = bo.suggest(m, 3)
    assert runs.sum(axis=1).to_numpy() == pytest.approx(1)
    assert (runs["b"] >= 0.2 - 1e-9).all()


def test_bounds_and_candidates():
    m = least_x()
    assert bo.suggest(m, bounds={"x": (0, 5)})["x"].item() == pytest.approx(5, abs=0.05)
    assert bo.suggest(m, bounds={"x": {1, 6, 9}})["x"].item() == 6
    table = pd.DataFrame({"x": np.linspace(0, 10, 201), "note": "spare"}, index=np.arange(201) + 1000)
    runs = bo.suggest(m, 3, candidates=table)
    assert runs.index.is_unique
    assert runs["x"].equals(table.loc[runs.index, "x"])
    assert 5.5 < runs["x"].iloc[0] < 7


def test_with_no_feasible_decision_it_looks_for_one():
    m = start(process(X[:3], Y[:3]))
    runs = bo.suggest(least_x(m))
    assert runs.attrs["expected_gain"] == np.inf
    assert runs["x"].item() > 6


@pytest.mark.parametrize("write", [as_mean_and_std, as_probability, through_equalities])
@pytest.mark.parametrize("level", [0.8, 0.97])
def test_safe_runs_go_up_to_the_stated_risk(write, level):
    write(m := start(noise=True))
    found = GP.gaussians(bo.suggest(m, 2, safe=level).to_numpy())
    risks = st.norm.cdf(3, found.mean.ravel(), np.sqrt(found.covariance(True).ravel())) / (1 - level)
    assert risks.max() < 1.1
    assert level < 0.9 or risks[0] > 0.6


def test_safe_candidates():
    m, table = least_x(), pd.DataFrame({"x": [5.0, 6.0, 9.0]})
    assert bo.suggest(m, candidates=table, safe=0.95).index.tolist() == [2]
    with pytest.raises(bo.SolveError, match="Only 1 of the candidates"):
        bo.suggest(m, 2, candidates=table, safe=0.95)
    with pytest.raises(bo.SolveError, match=r"The safest that was found, at x = 5,"):
        bo.suggest(m, bounds={"x": (0, 5)}, safe=0.95)


def test_the_model_is_left_as_it_was_and_the_seed_decides():
    def printed():
        m.pprint(ostream=(text := io.StringIO()))
        return text.getvalue()

    through_equalities(m := start())
    before, first = printed(), bo.suggest(m, 2, safe=0.9, seed=3)
    with pytest.raises(bo.SolveError):
        bo.suggest(m, bounds={"x": 1}, safe=0.9)
    assert printed() == before
    assert bo.suggest(m, 2, safe=0.9, seed=3).equals(first)


def test_the_simplex_method_agrees_with_highs():
    rng = np.random.default_rng(0)
    cost, limits = rng.normal(size=(30, 7)), rng.normal(0.3, 1, (30, 3, 7)).round(1)
    weights, _ = mixed(cost, limits, np.array([False, False, True]))
    for c, a, w in zip(cost, limits, weights, strict=True):
        rows = np.c_[np.vstack([a, -a[2]]), -np.eye(4)]
        exact = linprog(np.r_[c, [PENALTY] * 4], rows, np.zeros(4), [[1] * 7 + [0] * 4], [1]).fun
        assert c @ w + PENALTY * (rows[:, :7] @ w).clip(0).sum() == pytest.approx(exact, abs=1e-7)


def no_block(m):
    m.del_component(m.unit)
    m.cost = pyo.Objective(expr=m.x)


def no_measure(m):
    m.cost = pyo.Objective(expr=m.x)


def two_predictors(m):
    m.other = bo.UncertainBlock(process(), inputs={"x": m.x})
    m.cost = pyo.Objective(expr=m.unit.mean("y") + m.other.mean("y"))


def all_fixed(m):
    least_x(m).x.fix(7)


def unbounded(m):
    m.t = pyo.Var()
    m.cost = pyo.Objective(expr=(m.t - m.unit.mean("y")) ** 2)


def with_recourse(m):
    def rule(b, y):
        b.bought = pyo.Var(bounds=(0, None))
        b.enough = pyo.Constraint(expr=y + b.bought >= 3)
        return b.bought

    m.cost = pyo.Objective(expr=m.x + m.unit.expectation(m.unit.recourse(rule, scenarios=4, sample=17)))


def with_recycle(m):
    m.loop = bo.UncertainBlock(GP, inputs={"x": lambda y: m.x + 0.1 * y})
    m.cost = pyo.Objective(expr=m.loop.mean("y"))


def too_many(m):
    m.t = pyo.Var(range(13), bounds=(0, 1))
    m.cost = pyo.Objective(expr=m.unit.mean("y") + sum(t**2 for t in m.t.values()))


def with_a_disjunction(m):
    least_x(m).either = Disjunction(expr=[[m.x <= 2], [m.x >= 8]])


def impossible(m):
    least_x(m).small = pyo.Constraint(expr=m.x**2 <= -1)


def no_limit(m):
    m.cost = pyo.Objective(expr=m.unit.mean("y"))


@pytest.mark.parametrize(
    ("write", "options", "message"),
    [
        (no_block, {}, "no active bo.UncertainBlock"),
        (lambda m: None, {}, "objective"),
        (no_measure, {}, "holds a risk measure"),
        (two_predictors, {}, "2 predictors, in 'other', 'unit'"),
        (all_fixed, {}, "nothing left to decide"),
        (unbounded, {}, "'t', so give it both bounds"),
        (with_recourse, {}, "recourse"),
        (with_recycle, {}, "recycle"),
        (impossible, {}, "no experiment can change that"),
        (with_a_disjunction, {}, "Disjunction"),
        (too_many, {}, "at most 12 decisions"),
        (no_limit, {"safe": 0.9}, "no inequality holds a risk measure"),
        (joined, {"safe": 0.9}, "joins blocks"),
        (least_x, {"predictor": process()}, "do not use this predictor"),
        (least_x, {"safe": 95}, "safe, a probability, must be"),
        (least_x, {"safe": True}, "safe, a probability, must be"),
        (least_x, {"count": 0}, "count must be"),
        (least_x, {"goal": "parameters"}, "give suggest the predictor"),
        (least_x, {"bounds": {"T": (0, 1)}}, "'T', which is none of 'x'"),
        (least_x, {"bounds": {"x": (2, 1)}}, "low end is above"),
        (least_x, {"bounds": {"x": (0, None)}}, "finite number"),
        (least_x, {"candidates": pd.DataFrame({"T": [1]})}, "lacks the column 'x'"),
        (least_x, {"candidates": pd.DataFrame({"x": [1]}), "count": 2}, "only 1 candidates"),
        (least_x, {"candidates": pd.DataFrame({"x": [1]}), "bounds": {"x": (2, 3)}}, "No row of candidates"),
    ],
)
def test_bad_input_is_named(write, options, message):
    write(m := start())
    with pytest.raises(bo.BhmoptError, match=message):
        bo.suggest(m, **options)
