"""Models other than dynamics and flowsheets: networks, tiny and dense problems, an LP, a QP and a fit."""

import itertools

import numpy as np
import pyomo.environ as pyo


def power_flow(buses=120):
    """The cheapest generation on a ring with chords, under the AC power flow equations in polar form."""
    rng, m = np.random.default_rng(0), pyo.ConcreteModel()
    lines = [(i, (i + 1) % buses) for i in range(buses)]
    lines += [(i, (i + int(rng.integers(3, 12))) % buses) for i in range(0, buses, 2)]
    ends = lines + [(j, i) for i, j in lines]
    admittance = (
        2 * (1 / (rng.uniform(0.005, 0.02, len(lines)) + 1j * rng.uniform(0.04, 0.1, len(lines)))).tolist()
    )
    plants, load = range(0, buses, 4), rng.uniform(0.1, 0.5, buses).tolist()
    m.voltage = pyo.Var(range(buses), bounds=(0.94, 1.06), initialize=1)
    m.angle = pyo.Var(range(buses), initialize=0)
    m.angle[0].fix()
    m.real = pyo.Var(plants, bounds=(0, 3), initialize=1)
    m.reactive = pyo.Var(plants, bounds=(-2, 2), initialize=0)
    m.p, m.q = pyo.Var(ends, initialize=0), pyo.Var(ends, initialize=0)
    m.laws = pyo.ConstraintList()
    leaving = {i: [] for i in range(buses)}
    for (i, j), y in zip(ends, admittance, strict=True):
        g, b, both, shift = y.real, y.imag, m.voltage[i] * m.voltage[j], m.angle[i] - m.angle[j]
        m.laws.add(m.p[i, j] == g * m.voltage[i] ** 2 - both * (g * pyo.cos(shift) + b * pyo.sin(shift)))
        m.laws.add(m.q[i, j] == -b * m.voltage[i] ** 2 - both * (g * pyo.sin(shift) - b * pyo.cos(shift)))
        m.laws.add(m.p[i, j] ** 2 + m.q[i, j] ** 2 <= 1)
        leaving[i].append((i, j))
    for i in range(buses):
        for made, flow, share in ((m.real, m.p, 1), (m.reactive, m.q, 0.3)):
            m.laws.add((made[i] if i in plants else 0) - share * load[i] == sum(flow[k] for k in leaving[i]))
    m.cost = pyo.Objective(
        expr=sum(rng.uniform(1, 4) * p**2 + rng.uniform(10, 40) * p for p in m.real.values())
    )
    return m


def varied_terms(size=300):
    """Each equation holds a random formula of its own, so that no two terms have the same form."""
    rng, m = np.random.default_rng(0), pyo.ConcreteModel()
    m.x = pyo.Var(range(size), bounds=(-2, 2), initialize=0.1)
    m.y = pyo.Var(range(size), initialize=0)
    unary = [pyo.sin, pyo.cos, pyo.tanh, pyo.atan, lambda a: pyo.log(2 + a**2), lambda a: pyo.exp(-(a**2))]
    binary = [lambda a, b: a + b, lambda a, b: a * b, lambda a, b: a / (2 + b**2)]

    def formula(near, depth):
        if depth == 0:
            return rng.uniform(0.3, 1) * m.x[(near + int(rng.integers(4))) % size]
        if depth < 4 and rng.random() < 0.5:
            return unary[rng.integers(len(unary))](formula(near, depth - 1))
        return binary[rng.integers(1 if depth == 4 else 0, 3)](
            formula(near, depth - 1), formula(near, depth - 1)
        )

    m.response = pyo.Constraint(range(size), rule=lambda m, i: m.y[i] == formula(i, 4))
    m.error = pyo.Objective(expr=sum((m.x[i] - 0.5) ** 2 + (m.y[i] - 0.3) ** 2 for i in range(size)))
    return m


def hock_schittkowski_71():
    """The four-variable example of Ipopt's manual."""
    m = pyo.ConcreteModel()
    x = m.x = pyo.Var(range(4), bounds=(1, 5), initialize=dict(enumerate((1, 5, 5, 1))))
    m.product = pyo.Constraint(expr=pyo.prod(x.values()) >= 25)
    m.sphere = pyo.Constraint(expr=sum(each**2 for each in x.values()) == 40)
    m.objective = pyo.Objective(expr=x[0] * x[3] * (x[0] + x[1] + x[2]) + x[2])
    return m


def chemical_equilibrium():
    """The least Gibbs energy of ten species, made of three elements."""
    energy = (-6.089, -17.164, -34.054, -5.914, -24.721, -14.986, -24.1, -10.708, -26.662, -22.179)
    atoms = ((1, 2, 2, 0, 0, 1, 0, 0, 0, 1), (0, 0, 0, 1, 2, 1, 1, 0, 0, 0), (0, 0, 1, 0, 0, 0, 1, 1, 2, 1))
    m = pyo.ConcreteModel()
    m.n = pyo.Var(range(10), bounds=(1e-6, None), initialize=0.1)
    m.elements = pyo.Constraint(
        range(3), rule=lambda m, e: sum(atoms[e][i] * m.n[i] for i in m.n) == (2, 1, 1)[e]
    )
    total = sum(m.n.values())
    m.gibbs = pyo.Objective(expr=sum(m.n[i] * (energy[i] + pyo.log(m.n[i] / total)) for i in m.n))
    return m


def charges_on_a_sphere(count=50):
    """Every pair of charges repels, so the Hessian is dense."""
    rng, m = np.random.default_rng(0), pyo.ConcreteModel()
    start = rng.normal(size=(count, 3))
    start /= np.linalg.norm(start, axis=1, keepdims=True)
    m.x = pyo.Var(range(count), range(3), initialize=lambda m, i, k: float(start[i, k]))
    m.sphere = pyo.Constraint(range(count), rule=lambda m, i: sum(m.x[i, k] ** 2 for k in range(3)) == 1)
    m.energy = pyo.Objective(
        expr=sum(
            1 / pyo.sqrt(sum((m.x[i, k] - m.x[j, k]) ** 2 for k in range(3)))
            for i, j in itertools.combinations(range(count), 2)
        )
    )
    return m


def transport(plants=40, markets=60):
    """A linear program: ship from plants to markets at the least cost."""
    rng, m = np.random.default_rng(0), pyo.ConcreteModel()
    m.ship = pyo.Var(range(plants), range(markets), domain=pyo.NonNegativeReals)
    m.supply = pyo.Constraint(
        range(plants),
        rule=lambda m, i: sum(m.ship[i, j] for j in range(markets)) <= rng.uniform(15, 25) * markets / plants,
    )
    m.demand = pyo.Constraint(
        range(markets), rule=lambda m, j: sum(m.ship[i, j] for i in range(plants)) >= rng.uniform(10, 20)
    )
    m.cost = pyo.Objective(expr=sum(rng.uniform(1, 10) * amount for amount in m.ship.values()))
    return m


def portfolio(assets=120):
    """A quadratic program: the least variance for a given return, with a full covariance matrix."""
    rng, m = np.random.default_rng(0), pyo.ConcreteModel()
    factors = rng.normal(size=(assets, 8))
    covariance = (factors @ factors.T / 8 + np.diag(rng.uniform(0.2, 1, assets))).tolist()
    m.w = pyo.Var(range(assets), bounds=(0, 0.1), initialize=1 / assets)
    m.budget = pyo.Constraint(expr=sum(m.w.values()) == 1)
    m.gain = pyo.Constraint(expr=sum(rng.uniform(0, 0.2) * w for w in m.w.values()) >= 0.14)
    m.variance = pyo.Objective(expr=sum(covariance[i][j] * m.w[i] * m.w[j] for i in m.w for j in m.w))
    return m


def errors_in_variables(rows=300):
    """Fit a rate law to steady reactor data in which every reading has an error."""
    rng, m = np.random.default_rng(0), pyo.ConcreteModel()
    heat, left = rng.uniform(0.9, 1.1, rows), rng.uniform(0.2, 1, rows)
    fed = left + np.exp(0.5 - 8 * (1 / heat - 1)) * left / (1 + 0.7 * left)
    readings = (np.c_[heat, left, fed] + rng.normal(0, 0.005, (rows, 3))).tolist()
    m.log_k, m.energy = pyo.Var(initialize=0), pyo.Var(initialize=5)
    m.inhibition = pyo.Var(bounds=(0, None), initialize=1)
    m.true = pyo.Var(range(rows), range(3), bounds=(0.01, None), initialize=lambda m, i, k: readings[i][k])

    @m.Constraint(range(rows))
    def balance(m, i):
        heat, left, fed = (m.true[i, k] for k in range(3))
        return fed - left == pyo.exp(m.log_k - m.energy * (1 / heat - 1)) * left / (1 + m.inhibition * left)

    m.error = pyo.Objective(expr=sum(((m.true[i, k] - readings[i][k]) / 0.005) ** 2 for i, k in m.true))
    return m
