"""Calibration problems of any size, unlike the case studies: a wrong model, its truth, and a decision."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
import pyomo.environ as pyo

import bhmopt as bo

NOISE_SD = 0.05


@dataclass(frozen=True)
class Problem:
    """Each output is a sum of saturating, decaying and bilinear terms. The truth adds a wave to each."""

    inputs: int
    parameters: int
    outputs: int

    @property
    def bounds(self):
        return {f"x{i}": (0.0, 1.0) for i in range(self.inputs)}

    def glass_box(self, **values):
        x = [values[name] for name in self.bounds]
        totals = [x[j % self.inputs] for j in range(self.outputs)]
        for k in range(max(self.parameters, self.outputs)):
            p, a, b = values[f"p{k % self.parameters}"], x[k % self.inputs], x[(k + 1) % self.inputs]
            totals[k % self.outputs] += (p * a * b, pyo.exp(-p * a), 2 * a / (p + b), p * b**2)[k % 4]
        return {f"y{j}": total for j, total in enumerate(totals)}

    def data(self, rows, seed):
        """Random inputs, noisy outputs, and the outputs without noise."""
        rng = np.random.default_rng(seed)
        x = rng.uniform(size=(rows, self.inputs))
        X, true = pd.DataFrame(x, columns=list(self.bounds)), {f"p{k}": 1.5 for k in range(self.parameters)}
        truth = pd.DataFrame([self.glass_box(**row, **true) for row in X.to_dict("records")])
        for j, name in enumerate(truth):
            rolled = np.roll(x, j, axis=1)
            truth[name] += 0.3 * np.sin(4 * rolled[:, 0] + 2 * rolled[:, 1:4].mean(axis=1) + j)
        return X, truth + rng.normal(0, NOISE_SD, truth.shape), truth

    def calibrate(self, X, Y, **options):
        priors = {f"p{k}": (0.2, 4) for k in range(self.parameters)}
        return bo.calibrate(self.glass_box, X, Y, priors=priors, input_bounds=self.bounds, **options)

    def decide(self, predictor):
        """Bring the first output to a target at little cost, with the last one kept low 95% of the time."""
        middle = self.data(200, seed=0)[2].median()
        m = pyo.ConcreteModel()
        m.x = pyo.Var(list(self.bounds), bounds=(0, 1), initialize=0.5)
        m.plant = bo.UncertainBlock(predictor, inputs=dict(m.x.items()))
        effort = 0.1 * sum((x - 0.5) ** 2 for x in m.x.values())
        m.miss = pyo.Objective(expr=m.plant.expectation(lambda y0: abs(y0 - middle["y0"])) + effort)
        last = middle.index[-1]
        m.safe = pyo.Constraint(expr=m.plant.quantile(lambda **y: y[last], level=0.95) <= middle[last] + 0.5)
        return bo.solve(m, seed=0)


def coverage(prediction, observed):
    """The share of `observed` inside the 90% intervals."""
    return float(np.mean(np.abs(prediction.cdf(observed).to_numpy() - 0.5) < 0.45))
