"""Decisions on three problems of the panel, each with its true optimum, for comparing campaigns."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd
import pyomo.environ as pyo
from scipy.optimize import minimize

import bhmopt as bo
from benchmarks.panel_problems import PANEL, Case
from models.williams_otto import FIRST_RUNS, LEVEL, LIMITS, williams_otto_profit


@dataclass(frozen=True)
class Decision:
    case: Case
    #: Takes the inputs and outputs by name, as numbers, tensors or Pyomo expressions.
    profit: Callable
    #: For an output, a sign and a bound: sign · output must be at most sign · bound.
    limits: dict

    def model(self, predictor):
        m, bounds = pyo.ConcreteModel(), self.case.bounds
        m.x = pyo.Var(list(bounds), bounds=bounds, initialize={k: np.mean(b) for k, b in bounds.items()})
        m.plant = bo.UncertainBlock(predictor, inputs=dict(m.x.items()), noise=False)
        profit = self.profit(**m.x, **dict.fromkeys(predictor.outputs, 0.0))
        if len(predictor.outputs) > 1:
            profit = m.plant.mean(lambda **y: self.profit(**m.x, **y))
        m.profit, m.limits = pyo.Objective(expr=profit, sense=pyo.maximize), pyo.ConstraintList()
        for name, (sign, bound) in self.limits.items():
            quantile = m.plant.quantile(name, level=LEVEL if sign > 0 else 1 - LEVEL)
            m.limits.add(sign * quantile <= sign * bound)
        return m

    def start(self, seed):
        """The first runs, in a corner, and a function that makes further ones."""
        rng = np.random.default_rng([seed, 1000])

        def measure(X):
            truth = self.case.truth(X)
            return truth + rng.normal(0, self.case.noise, truth.shape)

        return *self.case.data(FIRST_RUNS, "corner", seed), measure

    def grid(self, points):
        axes = [np.linspace(*ends, points) for ends in self.case.bounds.values()]
        return pd.MultiIndex.from_product(axes, names=list(self.case.bounds)).to_frame(index=False)

    def margins(self, Y):
        return np.array([sign * (bound - Y[name]) / bound for name, (sign, bound) in self.limits.items()])

    def keeps_limits(self, Y):
        return (self.margins(Y) >= 0).all(axis=0)

    def on_plant(self, X):
        """The true profit of each row, and whether it keeps the limits."""
        Y = self.case.truth(X)
        return self.profit(**X, **Y).to_numpy(), self.keeps_limits(Y)

    @cached_property
    def optimum(self):
        def row(x):
            return pd.DataFrame([x], columns=grid.columns)

        profit, kept = self.on_plant(grid := self.grid(101))
        found = minimize(
            lambda x: -self.on_plant(row(x))[0][0],
            grid[kept].iloc[profit[kept].argmax()],
            method="SLSQP",
            bounds=list(self.case.bounds.values()),
            constraints={"type": "ineq", "fun": lambda x: self.margins(self.case.truth(row(x)))[:, 0]},
        )
        return -found.fun

    def score(self, decision):
        """The regret of a decision, which is infinite if there is none, and whether it breaks a limit."""
        if decision is None:
            return {"regret": np.inf, "broken": False}
        profit, kept = self.on_plant(pd.DataFrame([decision]))
        return {"regret": float(self.optimum - profit[0]), "broken": not kept[0]}


DECISIONS = {
    "Williams-Otto": Decision(
        PANEL["Williams-Otto"],
        lambda FB, P, E, **_: williams_otto_profit(FB, P, E),
        {name: (1, bound) for name, bound in LIMITS.items()},
    ),
    # The shortest batch that yields 78%.
    "side reaction": Decision(PANEL["side reaction"], lambda t, **_: -t, {"y": (-1, 0.78)}),
    # The cheapest charge and heating that reach 120 bar.
    "gas": Decision(PANEL["gas"], lambda T, rho, **_: -rho - 0.05 * (T - 310), {"y": (-1, 120.0)}),
}
