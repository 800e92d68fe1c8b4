"""Models that played no part in tuning the solver. Keep it so: they show whether its speed carries over."""

import io
import itertools
import logging
from contextlib import ExitStack, redirect_stdout

import numpy as np
import pyomo.environ as pyo


def hanging_chain(links=200):
    """The shape of least potential energy, for a chain of given length between two posts."""
    m, step = pyo.ConcreteModel(), 1 / links
    m.height = pyo.Var(range(links + 1), initialize=lambda m, i: 1 + 2 * (i * step) ** 2)
    m.slope = pyo.Var(range(links), initialize=lambda m, i: 4 * i * step)
    m.height[0].fix(1)
    m.height[links].fix(3)
    m.rise = pyo.Constraint(
        range(links), rule=lambda m, i: m.height[i + 1] == m.height[i] + step * m.slope[i]
    )
    lengths = [step * pyo.sqrt(1 + slope**2) for slope in m.slope.values()]
    m.length = pyo.Constraint(expr=sum(lengths) == 4)
    m.energy = pyo.Objective(
        expr=sum((m.height[i] + m.height[i + 1]) / 2 * length for i, length in enumerate(lengths))
    )
    return m


def pooling(feeds=12, pools=5, products=8):
    """Blend feeds through shared tanks, into products with a limit on sulphur."""
    rng, m = np.random.default_rng(0), pyo.ConcreteModel()
    sulphur, limit = rng.uniform(0.5, 3, feeds).tolist(), rng.uniform(1, 2.5, products).tolist()
    m.fed = pyo.Var(range(feeds), range(pools), bounds=(0, 20), initialize=2)
    m.sold = pyo.Var(range(pools), range(products), bounds=(0, 20), initialize=3)
    m.sulphur = pyo.Var(range(pools), bounds=(0.5, 3), initialize=lambda m, j: 1 + j / pools)
    m.laws = pyo.ConstraintList()
    for j in range(pools):
        m.laws.add(sum(m.fed[:, j]) == sum(m.sold[j, :]))
        m.laws.add(sum(sulphur[i] * m.fed[i, j] for i in range(feeds)) == m.sulphur[j] * sum(m.sold[j, :]))
    for k in range(products):
        m.laws.add(sum((m.sulphur[j] - limit[k]) * m.sold[j, k] for j in range(pools)) <= 0)
        m.laws.add(sum(m.sold[:, k]) <= 40)
    m.loss = pyo.Objective(
        expr=sum((16 - 4 * sulphur[i]) * m.fed[i, j] for i, j in m.fed)
        - sum((19 - 4 * limit[k]) * m.sold[j, k] for j, k in m.sold)
    )
    return m


def logistic_regression(rows=500, features=20):
    """Classify labelled points, with a ridge penalty."""
    rng, m = np.random.default_rng(0), pyo.ConcreteModel()
    points = rng.normal(size=(rows, features))
    signed = points * np.sign(points @ rng.normal(size=features) + rng.logistic(size=rows))[:, None]
    m.w = pyo.Var(range(features), initialize=0)
    margins = [sum(a * w for a, w in zip(row, m.w.values(), strict=True)) for row in signed.tolist()]
    m.loss = pyo.Objective(
        expr=sum(pyo.log(1 + pyo.exp(-margin)) for margin in margins) + sum(w**2 for w in m.w.values())
    )
    return m


def circle_packing(count=20):
    """Spread points over a square, as far apart as they can be."""
    rng, m = np.random.default_rng(0), pyo.ConcreteModel()
    m.x = pyo.Var(range(count), range(2), bounds=(0, 1), initialize=lambda m, i, k: rng.random())
    m.gap = pyo.Var(bounds=(0, None), initialize=0.01)
    m.apart = pyo.Constraint(
        list(itertools.combinations(range(count), 2)),
        rule=lambda m, i, j: sum((m.x[i, k] - m.x[j, k]) ** 2 for k in range(2)) >= m.gap,
    )
    m.widest = pyo.Objective(expr=m.gap, sense=pyo.maximize)
    return m


def methanol():
    """The methanol flowsheet of `idaes-examples`, initialised unit by unit and still to be solved."""
    from idaes_examples.notebooks.docs.flowsheets import methanol_flowsheet as flowsheet

    m = pyo.ConcreteModel()
    with redirect_stdout(io.StringIO()), ExitStack() as undo:
        undo.callback(logging.disable, logging.NOTSET)
        logging.disable(logging.INFO)
        flowsheet.build_model(m)
        flowsheet.set_inputs(m)
        flowsheet.scale_flowsheet(m)
        flowsheet.initialize_flowsheet(m)
    return m
