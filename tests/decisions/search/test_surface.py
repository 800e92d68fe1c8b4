"""The map of an objective against closed forms."""

import numpy as np
import pyomo.environ as pyo
import pytest
from pyomo.gdp import Disjunction
from scipy import stats

import bhmopt as bo

GAINS = stats.lognorm(0.2).ppf((np.arange(500) + 0.5) / 500)


def model(feed_sd):
    """log y = log(a · feed · k), whose distribution is known, must lie within ±b."""
    m = pyo.ConcreteModel()
    m.a = pyo.Var(bounds=(0.5, 2), initialize=1)
    m.b = pyo.Var(bounds=(0.05, 0.6), initialize=0.3)
    feed = 1.0
    if feed_sd:
        m.feed = bo.UncertainBlock(bo.HybridModel(lambda c: c, draws={"c": GAINS ** (feed_sd / 0.2)}), {})
        feed = m.feed.output("y")
    unit = bo.HybridModel(lambda x, k: pyo.log(k * x), draws={"k": GAINS})
    m.unit = bo.UncertainBlock(unit, {"x": m.a * feed})
    m.good = pyo.Objective(expr=m.unit.probability(lambda y: pyo.inequality(-m.b, y, m.b)))
    return m


@pytest.mark.parametrize("feed_sd", [0, 0.1])
def test_a_map_of_smoothed_draws_is_right_far_from_where_they_were_matched(feed_sd):
    m = model(feed_sd)
    surface = bo.objective_surface(m, m.a, m.b, points=(5, 4))
    y = stats.norm(np.log(surface.columns.to_numpy()), np.hypot(0.2, feed_sd))
    b = surface.index.to_numpy()[:, None]
    assert surface.to_numpy() == pytest.approx(y.cdf(b) - y.cdf(-b), abs=0.01)


def test_a_limit_that_cannot_be_judged_is_not_passed_over():
    m = model(0)
    m.room = pyo.Var()
    m.fits = pyo.Constraint(expr=m.a <= m.room)
    with pytest.raises(bo.ModelError, match="'room' has no value"):
        bo.objective_surface(m, m.a, m.b)
    m.room = 1
    m.either = Disjunction(expr=[[m.b <= 0.1], [m.b >= 0.5]])
    with pytest.raises(bo.ModelError, match="cannot follow a Disjunction"):
        bo.objective_surface(m, m.a, m.b)


def test_the_axes_are_two_variables_of_the_model():
    m = model(0)
    for x, words in ((m.b, "two different"), (m.clone().a, "one Var of this model"), ("a", "one Var")):
        with pytest.raises(bo.ModelError, match=words):
            bo.objective_surface(m, x, m.b)
    for points in (5, (0, 3), (2, 2.5)):
        with pytest.raises(bo.ModelError, match="points"):
            bo.objective_surface(m, m.a, m.b, points=points)


def test_a_drawn_unit_is_dear_but_solves_nothing():
    alone, fed = (model(feed_sd).unit.source for feed_sd in (0, 0.1))
    assert (alone.is_dear, fed.is_dear, fed.predictor.needs_solve) == (False, True, False)


def test_a_map_of_a_second_stage_matches_the_closed_form():
    m = pyo.ConcreteModel()
    m.a = pyo.Var(bounds=(1, 2), initialize=1)
    m.b = pyo.Var(bounds=(1, 2), initialize=1)
    m.unit = bo.UncertainBlock(bo.HybridModel(lambda x, k: k * x, draws={"k": GAINS}), {"x": m.a})

    def make_up(block, y):
        block.bought = pyo.Var(bounds=(0, None))
        block.delivery = pyo.Constraint(expr=y + block.bought >= m.b)
        return block.bought

    m.cost = pyo.Objective(expr=m.unit.expectation(m.unit.recourse(make_up, sample=65)))
    exact = [[np.maximum(b - a * GAINS, 0).mean() for a in (1, 2)] for b in (1, 2)]
    surface = bo.objective_surface(m, m.a, m.b, points=(2, 2))
    assert surface.to_numpy() == pytest.approx(np.array(exact), abs=2e-3)
