"""Decisions with an equation model that is large enough to be solved inside an external function."""

import numpy as np
import pandas as pd
import pyomo.environ as pyo
import pytest
from scipy.optimize import brentq
from scipy.stats import norm

import bhmopt as bo

TANKS, RATES, NOISE = 60, np.array([0.8, 1.0, 1.3]), 0.01


def cascade(least=0.0):
    """Second-order tanks in series, with a lower bound on what leaves."""
    m = pyo.ConcreteModel()
    m.time, m.k = pyo.Var(initialize=1), pyo.Var(initialize=1)
    m.c = pyo.Var(range(TANKS + 1), initialize=0.8, bounds=(least, None))
    m.c[0].fix(1)
    m.balance = pyo.Constraint(
        range(TANKS), rule=lambda m, i: m.c[i] - m.c[i + 1] == m.k * m.time / TANKS * m.c[i + 1] ** 2
    )
    box = bo.EquationModel(m, inputs={"time": "time"}, parameters={"k": "k"}, outputs={"c": f"c[{TANKS}]"})
    return bo.HybridModel(box, draws=pd.DataFrame({"k": RATES}), noise_variance=NOISE**2)


def outlet(time):
    c, rate = 1.0, RATES * time / TANKS
    for _ in range(TANKS):
        c = 2 * c / (1 + np.sqrt(1 + 4 * rate * c))
    return c


def decision(hybrid):
    m = pyo.ConcreteModel()
    m.time = pyo.Var(bounds=(0.1, 8), initialize=1)
    m.tanks = bo.UncertainBlock(hybrid, inputs={"time": m.time})
    return m


def test_a_chance_constraint_matches_the_closed_form_and_the_model_is_left_whole():
    m = decision(cascade())
    m.limit = pyo.Constraint(expr=m.tanks.probability(lambda c: c <= 0.3) >= 0.95)
    m.size = pyo.Objective(expr=m.time)
    components = list(m.component_map()), list(m.component_data_objects(pyo.Constraint, active=True))
    solution = bo.solve(m)
    exact = brentq(lambda time: norm.cdf(0.3, outlet(time), NOISE).mean() - 0.95, 1, 8)
    assert m.time.value == pytest.approx(exact, rel=1e-4)
    assert (solution.starts, solution.failed_starts) == (3, 0)
    assert (
        list(m.component_map()),
        list(m.component_data_objects(pyo.Constraint, active=True)),
    ) == components
    for row in m.component_data_objects(pyo.Constraint, active=True):
        assert min(row.lslack(), row.uslack()) > -1e-6
    # The equations are back in the model, for any other solver.
    twin = m.clone()
    pyo.assert_optimal_termination(pyo.SolverFactory("bhmopt_ipopt").solve(twin))
    assert twin.time.value == pytest.approx(exact, rel=1e-4)


def test_an_optimum_on_one_of_the_models_own_bounds_is_found():
    m = decision(cascade(least=0.25))
    m.left = pyo.Objective(expr=m.tanks.mean("c"))
    bo.solve(m, starts=1)
    assert m.time.value == pytest.approx(brentq(lambda time: outlet(time).min() - 0.25, 1, 8), rel=1e-4)
