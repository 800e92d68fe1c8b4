"""A variable's domain limits it as its bounds do."""

import numpy as np
import pyomo.environ as pyo
import pytest
from scipy.optimize import brentq

import bhmopt as bo


def build(domain=pyo.NonNegativeReals, bounds=lambda m: (-10, 10), k=None):
    """a² = k · feed, from a start near the negative root."""
    m = pyo.ConcreteModel()
    m.feed = pyo.Var(domain=pyo.NonNegativeReals, bounds=(0, 1e8), initialize=1)
    m.k = pyo.Param(initialize=1, mutable=True, within=pyo.UnitInterval) if k is None else k
    m.a = pyo.Var(domain=domain, bounds=bounds(m))
    m.a.set_value(-1, skip_validation=True)
    m.balance = pyo.Constraint(expr=m.a**2 == m.k * m.feed)
    return m


def read(m):
    return bo.EquationModel(m, inputs={"feed": "feed"}, parameters={"k": "k"}, outputs={"a": "a"})


@pytest.mark.parametrize(("domain", "sign"), [(pyo.NonNegativeReals, 1), (pyo.NonPositiveReals, -1)])
@pytest.mark.parametrize("bounds", [lambda m: (-10, 10), lambda m: (-10 * m.k, 10 * m.k)])
def test_the_domain_chooses_the_root_and_the_bound_still_holds(domain, sign, bounds):
    box = read(build(domain, bounds))
    assert box.solve({"feed": [9]})["a"].item() == pytest.approx(3 * sign)
    with pytest.raises(bo.SolveError):
        box.solve({"feed": [121]})


def test_a_params_domain_is_its_bounds():
    with pytest.raises(bo.SolveError, match=r"k would be 2, and must lie in \[0, 1\]"):
        read(build()).solve({"feed": [9]}, {"k": 2})


def test_a_far_upper_bound_does_not_loosen_the_lower():
    with pytest.raises(bo.DataError, match="'feed' outside"):
        read(build()).solve({"feed": [-0.01]})


def test_a_discrete_parameter_is_refused():
    with pytest.raises(bo.ModelError, match="parameter 'k' has the discrete domain Integers"):
        read(build(k=pyo.Var(domain=pyo.Integers, initialize=1)))


class Experiment:
    def __init__(self, feed):
        self.feed = feed

    def get_labeled_model(self):
        m = build()
        m.feed.fix(self.feed)
        m.unknown_parameters, m.experiment_outputs = pyo.Suffix(), pyo.Suffix()
        m.unknown_parameters[m.k] = 1
        m.experiment_outputs[m.a] = self.feed**0.5
        return m


def test_parmest_experiments_may_have_both():
    box, X, Y = bo.EquationModel.from_parmest([Experiment(4), Experiment(9)])
    assert box.solve(X).to_numpy() == pytest.approx(Y.to_numpy())


def test_a_membrane_with_a_tiny_flux_is_solved_from_a_cold_start():
    m = pyo.ConcreteModel()
    m.feed, m.k = pyo.Var(initialize=60), pyo.Var(initialize=1e-7)
    m.flux = pyo.Var(domain=pyo.NonNegativeReals, bounds=(0, 1e-3), initialize=5e-6)
    m.a = pyo.Var(domain=pyo.NonNegativeReals, initialize=1)
    m.permeation = pyo.Constraint(expr=m.flux == m.k * (m.feed - m.a))
    m.polarisation = pyo.Constraint(expr=m.a == 30 * pyo.exp(m.flux / 3e-6))
    expected = brentq(lambda a: a - 30 * np.exp((60 - a) / 30), 30, 60)
    assert read(m).solve({"feed": [60]})["a"].item() == pytest.approx(expected)
