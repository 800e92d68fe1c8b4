"""Pyomo models of the kinds that people hand to Ipopt. Each function returns one, ready to solve."""

import numpy as np
import pyomo.environ as pyo
from pyomo import dae


def collocate(m, elements, points=3):
    pyo.TransformationFactory("dae.collocation").apply_to(m, wrt=m.t, nfe=elements, ncp=points)
    return m


def minimum_time_car(elements=25):
    """Drive 100 m from rest to rest against drag, as fast as the engine and the brakes allow."""
    m = pyo.ConcreteModel()
    m.t = dae.ContinuousSet(bounds=(0, 1))
    m.duration = pyo.Var(bounds=(1, None), initialize=20)
    m.x = pyo.Var(m.t, initialize=50)
    m.v = pyo.Var(m.t, bounds=(0, None), initialize=5)
    m.a = pyo.Var(m.t, bounds=(-3, 1), initialize=0)
    m.dx, m.dv = dae.DerivativeVar(m.x), dae.DerivativeVar(m.v)
    m.move = pyo.Constraint(m.t, rule=lambda m, t: m.dx[t] == m.duration * m.v[t])
    m.push = pyo.Constraint(m.t, rule=lambda m, t: m.dv[t] == m.duration * (m.a[t] - 1e-3 * m.v[t] ** 2))
    for variable, value in ((m.x[0], 0), (m.v[0], 0), (m.a[0], 1), (m.x[1], 100), (m.v[1], 0)):
        variable.fix(value)
    m.objective = pyo.Objective(expr=m.duration)
    pyo.TransformationFactory("dae.finite_difference").apply_to(m, nfe=elements)
    return m


def oscillator_control(elements=20):
    """Bring a Van der Pol oscillator to rest, with a limit on the input and one on the path."""
    m = pyo.ConcreteModel()
    m.t = dae.ContinuousSet(bounds=(0, 5))
    m.x = pyo.Var(m.t, bounds=(-0.25, None), initialize=0)
    m.y, m.cost = pyo.Var(m.t, initialize=0), pyo.Var(m.t, initialize=0)
    m.u = pyo.Var(m.t, bounds=(-1, 1), initialize=0)
    m.dx, m.dy, m.dcost = dae.DerivativeVar(m.x), dae.DerivativeVar(m.y), dae.DerivativeVar(m.cost)
    m.first = pyo.Constraint(m.t, rule=lambda m, t: m.dx[t] == (1 - m.y[t] ** 2) * m.x[t] - m.y[t] + m.u[t])
    m.second = pyo.Constraint(m.t, rule=lambda m, t: m.dy[t] == m.x[t])
    m.running = pyo.Constraint(m.t, rule=lambda m, t: m.dcost[t] == m.x[t] ** 2 + m.y[t] ** 2 + m.u[t] ** 2)
    for variable, value in ((m.x[0], 0), (m.y[0], 1), (m.cost[0], 0), (m.u[0], 0)):
        variable.fix(value)
    m.objective = pyo.Objective(expr=m.cost[5])
    return collocate(m, elements)


def distillation(elements=50, trays=32):
    """Steer a binary column's top purity with its reflux ratio."""
    m = pyo.ConcreteModel()
    m.t, m.trays = dae.ContinuousSet(bounds=(0, 50)), pyo.RangeSet(trays)
    feed_tray, feed, top = trays // 2 + 1, 0.4, 0.2
    m.volatility = pyo.Param(initialize=1.6, mutable=True)
    m.x = pyo.Var(m.trays, m.t, initialize=lambda m, n, t: 0.93 - 0.86 * (n - 1) / (trays - 1))
    m.y = pyo.Var(m.trays, m.t, initialize=0.5)
    m.reflux = pyo.Var(m.t, bounds=(1, 5), initialize=3)
    m.dx = dae.DerivativeVar(m.x, wrt=m.t)
    m.liquid = pyo.Expression(m.t, rule=lambda m, t: m.reflux[t] * top)
    m.vapour = pyo.Expression(m.t, rule=lambda m, t: m.liquid[t] + top)

    @m.Constraint(m.trays, m.t)
    def equilibrium(m, n, t):
        return m.y[n, t] == m.volatility * m.x[n, t] / (1 + (m.volatility - 1) * m.x[n, t])

    @m.Constraint(m.trays, m.t)
    def balance(m, n, t):
        if t == 0:
            return pyo.Constraint.Skip
        if n == 1:
            return 0.5 * m.dx[n, t] == m.vapour[t] * (m.y[2, t] - m.x[1, t])
        arriving = (m.liquid[t] + feed * (n > feed_tray)) * m.x[n - 1, t]
        if n == trays:
            return m.dx[n, t] == arriving - (feed - top) * m.x[n, t] - m.vapour[t] * m.y[n, t]
        leaving = (m.liquid[t] + feed * (n >= feed_tray)) * m.x[n, t]
        rising = m.vapour[t] * (m.y[n + 1, t] - m.y[n, t])
        return 0.25 * m.dx[n, t] == arriving - leaving + rising + 0.5 * feed * (n == feed_tray)

    m.x[:, 0].fix()
    pyo.TransformationFactory("dae.finite_difference").apply_to(m, nfe=elements)
    m.objective = pyo.Objective(expr=sum(1000 * (m.y[1, t] - 0.9) ** 2 + (m.reflux[t] - 2) ** 2 for t in m.t))
    return m


def heated_rod(cells=40, steps=50):
    """A reaction-diffusion equation on a rod: a square problem."""
    m = pyo.ConcreteModel()
    m.t, m.z = dae.ContinuousSet(bounds=(0, 1)), dae.ContinuousSet(bounds=(0, 1))
    m.u = pyo.Var(m.z, m.t, initialize=0)
    m.rate, m.curvature = dae.DerivativeVar(m.u, wrt=m.t), dae.DerivativeVar(m.u, wrt=(m.z, m.z))

    @m.Constraint(m.z, m.t)
    def heat(m, z, t):
        if z in (0, 1):
            return m.u[z, t] == 0.2 * z * t
        if t == 0:
            return m.u[z, t] == np.sin(np.pi * z)
        return m.rate[z, t] == 0.1 * m.curvature[z, t] + 0.3 * pyo.exp(m.u[z, t] / (1 + 0.2 * m.u[z, t]))

    differences = pyo.TransformationFactory("dae.finite_difference")
    differences.apply_to(m, wrt=m.z, nfe=cells, scheme="CENTRAL")
    differences.apply_to(m, wrt=m.t, nfe=steps)
    return m


def laplace(cells=20):
    """Laplace's equation on a square: linear and square."""
    m = pyo.ConcreteModel()
    m.x, m.y = dae.ContinuousSet(bounds=(0, 1)), dae.ContinuousSet(bounds=(0, 1))
    m.u = pyo.Var(m.x, m.y)
    m.uxx, m.uyy = dae.DerivativeVar(m.u, wrt=(m.x, m.x)), dae.DerivativeVar(m.u, wrt=(m.y, m.y))

    @m.Constraint(m.x, m.y)
    def field(m, x, y):
        return m.u[x, y] == x * y**2 if {x, y} & {0, 1} else m.uxx[x, y] + m.uyy[x, y] == 0

    for axis in (m.x, m.y):
        pyo.TransformationFactory("dae.finite_difference").apply_to(m, wrt=axis, nfe=cells, scheme="CENTRAL")
    return m


def kinetics_fit(experiments=3, elements=8):
    """Fit Arrhenius constants of A → B → C to batch runs, a block for each run, as parmest does."""
    rng, m = np.random.default_rng(0), pyo.ConcreteModel()
    m.log_k = pyo.Var([1, 2], bounds=(-3, 3), initialize=0)
    m.energy = pyo.Var([1, 2], bounds=(0, 20), initialize=3)
    times = np.linspace(0, 2, elements + 1).tolist()

    @m.Block(range(experiments))
    def run(b, i):
        coldness = 0.2 * (i / (experiments - 1) - 0.5)
        b.t = dae.ContinuousSet(initialize=times)
        b.a, b.b = pyo.Var(b.t, initialize=0.5), pyo.Var(b.t, initialize=0.3)
        b.da, b.db = dae.DerivativeVar(b.a), dae.DerivativeVar(b.b)
        b.k = pyo.Expression([1, 2], rule=lambda b, j: pyo.exp(m.log_k[j] - m.energy[j] * coldness))
        b.first = pyo.Constraint(b.t, rule=lambda b, t: b.da[t] == -b.k[1] * b.a[t])
        b.second = pyo.Constraint(b.t, rule=lambda b, t: b.db[t] == b.k[1] * b.a[t] - b.k[2] * b.b[t])
        b.a[0].fix(1)
        b.b[0].fix(0)
        k1, k2 = np.exp(0.7 - 5 * coldness), np.exp(-0.5 - 8 * coldness)
        b.error = pyo.Expression(
            expr=sum(
                (b.a[t] - rng.normal(np.exp(-k1 * t), 0.01)) ** 2
                + (b.b[t] - rng.normal(k1 * (np.exp(-k1 * t) - np.exp(-k2 * t)) / (k2 - k1), 0.01)) ** 2
                for t in times
            )
        )

    for block in m.run.values():
        collocate(block, elements)
    m.objective = pyo.Objective(expr=sum(block.error for block in m.run.values()))
    return m


def curve_fit(points=20_000):
    """Least squares over four parameters, with a term for each point."""
    rng, m = np.random.default_rng(0), pyo.ConcreteModel()
    t = rng.uniform(0, 5, points)
    y = 2 * np.exp(-0.7 * t) + 0.5 * np.sin(1.1 * t) + rng.normal(0, 0.05, points)
    m.c = pyo.Var(range(4), initialize=1)
    m.objective = pyo.Objective(
        expr=sum(
            (m.c[0] * pyo.exp(-m.c[1] * ti) + m.c[2] * pyo.sin(m.c[3] * ti) - yi) ** 2
            for ti, yi in zip(t.tolist(), y.tolist(), strict=True)
        )
    )
    return m


def scenario_average(scenarios=20_000):
    """Shared decisions in every scenario, and one constraint on the average over all of them."""
    rng, m = np.random.default_rng(0), pyo.ConcreteModel()
    gain = rng.uniform(0.5, 1.5, scenarios).tolist()
    m.d = pyo.Var(range(2), bounds=(0, 5), initialize=1)
    m.y = pyo.Var(range(scenarios), initialize=1)
    m.response = pyo.Constraint(
        range(scenarios), rule=lambda m, s: m.y[s] == m.d[0] * (1 - pyo.exp(-gain[s] * m.d[1]))
    )
    m.average = pyo.Constraint(expr=sum(y**2 for y in m.y.values()) / scenarios >= 2)
    m.objective = pyo.Objective(expr=m.d[0] ** 2 + m.d[1] ** 2)
    return m
