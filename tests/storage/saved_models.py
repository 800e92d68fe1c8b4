"""One small predictor of every kind."""

import numpy as np
import pandas as pd
import pyomo.environ as pyo

import bhmopt as bo

POINTS = {"x": [0.2, 0.55, 1.3]}


def cubic():
    m = pyo.ConcreteModel()
    m.x, m.k, m.y = pyo.Var(initialize=0.5), pyo.Var(initialize=1), pyo.Var(initialize=0.5, bounds=(0, None))
    m.balance = pyo.Constraint(expr=m.y + m.k * m.y**3 == m.x + 1)
    return m


def glass_box(x, k):
    return bo.maximum(k * pyo.sin(x), 0.3) + 1


def predictors():
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"x": rng.random(200)})
    Y = pd.DataFrame({"y": 2 + np.sin(5 * X.x) + rng.normal(0, 0.02 + 0.2 * X.x)})
    gp = bo.GaussianProcess(X[:8], Y[:8], variance=1, length_scales={"x": 0.4}, noise_variance=0.01)
    small = {"hidden": (4, 3), "members": 2, "epochs": 40}
    network = bo.fit_bnn(X, Y, units={"x": pyo.units.m}, **small)
    equations = bo.EquationModel(cubic, inputs={"x": "x"}, parameters={"k": "k"}, outputs={"y": "y"})
    return {
        "gp": gp,
        "hybrid": bo.calibrate(
            glass_box, X[:8], Y[:8], priors={"k": (0, 3)}, positive=True, draws=200, seed=0
        ),
        "equations": bo.HybridModel(equations, draws={"k": [0.5, 1.0, 2.0]}, discrepancy=gp),
        "network": network,
        "variational": bo.fit_bnn(X, Y, method="variational", variational_layers=(1, 2), **small),
        "affine": bo.fit_affine(X, Y),
        "given": bo.fit_affine(X.assign(grade=np.where(X.x > 0.6, "A", "B")), Y).given({"grade": "B"}),
        "grid": bo.ScenarioGrid(network, points=9),
    }


def summary(predictor):
    prediction = predictor.predict(POINTS)
    return [*prediction.mean["y"], *prediction.std["y"]]


def decision(predictor):
    m = pyo.ConcreteModel()
    m.x = pyo.Var(bounds=(0, 1), initialize=0.5)
    m.plant = bo.UncertainBlock(predictor, inputs={"x": m.x})
    m.miss = pyo.Objective(expr=m.plant.expectation(lambda y: (y - 2.2) ** 2))
    return [bo.solve(m, starts=1).objective, m.x.value]
