"""Order before the demand is known, then sell what can be sold. Run as a script, it hedges over MPI ranks."""

import json
import sys
from pathlib import Path

import numpy as np
import pyomo.environ as pyo

import bhmopt as bo
from bhmopt.predictors.signature import Signature
from tests.mixtures import LinearMixture

PRICE, COST = 5.0, 2.0


def demand(means=(100.0,), stds=(20.0,), slopes=(0.0,), weights=None, log=False):
    """A mixture of normals, of which the input x moves each by its own slope."""
    count = len(means)
    return LinearMixture(
        Signature(("x",), ("y",), {"x": (0.0, 1.0)}, ("y",) * log),
        np.full(count, 1 / count) if weights is None else np.array(weights),
        np.reshape(means, (count, 1)),
        np.resize(slopes, (count, 1)),
        np.reshape(stds, (count, 1, 1)) ** 2,
        np.zeros((1, 1)),
    )


def newsvendor(predictor, *, advertise=False, level=None, money=1.0, **options):
    """With `advertise`, x is a decision that costs 60 x². `m.sales` is the second stage."""
    m = pyo.ConcreteModel()
    m.order, m.x = pyo.Var(bounds=(0, 400)), pyo.Var(bounds=(0, 1), initialize=0.0)
    m.x.fixed = not advertise
    m.u = bo.UncertainBlock(predictor, inputs={"x": m.x})

    def sell(block, y):
        block.sold = pyo.Var()
        block.stock = pyo.Constraint(expr=block.sold <= m.order)
        block.demand = pyo.Constraint(expr=block.sold <= y)
        return -money * PRICE * block.sold

    m.sales = m.u.recourse(sell, **options)
    risk = m.u.cvar(m.sales, level=level) if level else m.u.expectation(m.sales)
    m.cost = pyo.Objective(expr=money * (COST * m.order + 60 * m.x**2) + risk)
    return m


def two_markets(**options):
    return newsvendor(demand((80.0, 120.0), (10.0, 15.0), (10.0, 40.0)), advertise=True, **options)


if __name__ == "__main__":
    from mpi4py.MPI import COMM_WORLD

    model = two_markets()
    found = bo.solve(model, solver=bo.ProgressiveHedging(), starts=1)
    result = {"ranks": COMM_WORLD.size, "objective": found.objective, "decision": [model.order(), model.x()]}
    Path(sys.argv[1], f"{COMM_WORLD.rank}.json").write_text(json.dumps(result))
