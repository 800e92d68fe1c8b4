"""Suggested runs keep the constraints that hold no measure, however thin the set that those leave."""

import numpy as np
import pandas as pd
import pyomo.environ as pyo
import pytest

import bhmopt as bo


def blend(size, seed):
    """Some fractions, and a temperature."""
    rng, names = np.random.default_rng(seed), [f"x{i}" for i in range(size)]
    X = pd.DataFrame(rng.dirichlet(np.ones(size), 15), columns=names).assign(T=rng.uniform(300, 350, 15))
    y = -((X[names] - rng.dirichlet(np.ones(size))) ** 2).sum(axis=1) - ((X["T"] - 330) / 100) ** 2
    lengths = dict.fromkeys(names, 0.8) | {"T": 60}
    gp = bo.GaussianProcess(X, {"y": y}, variance=0.1, length_scales=lengths, noise_variance=1e-5)
    m = pyo.ConcreteModel()
    m.x = pyo.Var(names, bounds=(0, 1))
    m.T = pyo.Var(bounds=(300, 350))
    m.unit = bo.UncertainBlock(gp, inputs={**m.x, "T": m.T})
    m.quality = pyo.Objective(expr=m.unit.mean("y"), sense=pyo.maximize)
    return m, names


@pytest.mark.parametrize("bounds", [None, {"T": (360, 400)}, {"x0": (0.2, 0.3)}, {"x1": 0.25, "T": 310}])
@pytest.mark.parametrize("size", [3, 7, 11])
def test_fractions_add_up_and_keep_their_limits(size, bounds):
    m, names = blend(size, size)
    m.whole = pyo.Constraint(expr=sum(m.x.values()) == 1)
    m.ratio = pyo.Constraint(expr=m.x["x0"] <= 2 * m.x["x2"])
    runs = bo.suggest(m, 3, bounds=bounds)
    assert runs[names].sum(axis=1).tolist() == pytest.approx([1] * 3, abs=1e-6)
    assert (runs[names] >= 0).all(axis=None)
    assert (runs.x0 <= 2 * runs.x2 + 1e-6).all()
    for name, ends in ({"T": (300, 350)} | (bounds or {})).items():
        assert runs[name].between(np.min(ends), np.max(ends)).all()
    assert runs.attrs["expected_gain"] > 0


@pytest.mark.parametrize("safe", [None, 0.8])
@pytest.mark.parametrize("seed", range(3))
def test_a_curved_set_that_is_not_convex(seed, safe):
    m, names = blend(4, seed)
    m.shell = pyo.Constraint(expr=pyo.inequality(0.3, sum(x**2 for x in m.x.values()), 0.32))
    m.good = pyo.Constraint(expr=m.unit.quantile("y", level=0.05) >= -0.6)
    assert (bo.suggest(m, 3, safe=safe)[names] ** 2).sum(axis=1).between(0.3 - 1e-6, 0.32 + 1e-6).all()


def test_inputs_that_follow_from_one_decision_stay_on_its_curve():
    m, _ = blend(2, 0)
    m.curve = pyo.Constraint(expr=m.x["x1"] == m.x["x0"] ** 3)
    runs = bo.suggest(m, 4)
    assert runs.x1.tolist() == pytest.approx((runs.x0**3).tolist(), abs=1e-6)


@pytest.mark.parametrize(("step", "most"), [(0.5, 100), (0.01, 5000)])
def test_an_input_that_an_integer_sets_takes_only_its_values(step, most):
    m, _ = blend(2, 1)
    m.n = pyo.Var(domain=pyo.Integers, bounds=(0, most))
    m.notches = pyo.Constraint(expr=300 + step * m.n == m.T)
    notches = (bo.suggest(m, 4)["T"] - 300) / step
    assert notches.tolist() == pytest.approx(notches.round().tolist(), abs=1e-6)


def test_a_domain_with_gaps_is_not_taken_for_a_range():
    m, _ = blend(2, 1)
    m.T.domain = pyo.RangeSet(300, 350, 25)
    with pytest.raises(bo.ModelError, match="domain of 'T'"):
        bo.suggest(m)


def test_bounds_that_leave_no_mixture_are_refused():
    m, _ = blend(3, 0)
    m.whole = pyo.Constraint(expr=sum(m.x.values()) == 1)
    with pytest.raises(bo.SolveError, match=r"ties 'x0', 'x1'.*bounds on 'x0'.*'x1'"):
        bo.suggest(m, bounds={"x0": (0.6, 1), "x1": (0.6, 1)})
