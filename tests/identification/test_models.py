"""Stiff models, algebraic variables and Pyomo models."""

import numpy as np
import pandas as pd
import pyomo.environ as pyo
import pytest
from pyomo.contrib.parmest import parmest
from pyomo.contrib.parmest.experiment import Experiment
from scipy import stats

import bhmopt as bo
from tests.dynamics import reactors

NOISE = {"alkali": 0.3, "T": 0.02}
PRIORS = {"factor": stats.lognorm(0.7, scale=2e4), "heat": (-1e5, -1e4)}


def noisy_log(system, start, inputs, noise):
    rng, path = np.random.default_rng(0), system.simulate(start, inputs)
    return inputs.assign(**{name: rng.normal(path[name], sd) for name, sd in noise.items()}), path


@pytest.fixture(scope="module")
def log():
    return noisy_log(reactors.as_function(), reactors.START, reactors.steps(40), NOISE)[0]


def test_a_fast_equilibrium_is_integrated_and_does_not_widen_the_slow_bands():
    system = bo.System(
        lambda a, b, u, k: {"a": u - 1e4 * (a**2 - b), "b": 1e4 * (a**2 - b) - k * b},
        states={"a": None, "b": None},
        inputs={"u": (0, 1)},
        parameters={"k": 0.3},
        measurements=["b"],
        dt=1,
        continuous=True,
    )
    inputs = pd.DataFrame({"u": np.repeat([0.9, 0.3, 0.7, 0.2, 0.5], 12)})
    log, path = noisy_log(system, {"a": 1, "b": 1}, inputs, {"b": 0.01})
    learned = bo.identify(system, log, priors={"k": (0.05, 2)}, initial={"a": 1, "b": 1})
    assert learned.report().best_fit["k"] == pytest.approx(0.3, rel=0.005)
    free = learned.predict(log)
    assert (free.mean["b"] - path["b"]).abs().max() < 0.1
    assert free.std["b"].max() < path["b"].std()


def test_a_nonlinear_algebraic_variable_is_solved_and_measured():
    system = bo.System(
        lambda h, out, q, k: {"h": q - out, "out": out + out**3 == k * h},
        states={"h": (0, 4)},
        inputs={"q": (0, 2)},
        parameters={"k": 1.5},
        algebraic={"out": 1},
        measurements=lambda out: {"flow": out},
        dt=0.5,
        continuous=True,
    )
    log, path = noisy_log(
        system, {"h": 2}, pd.DataFrame({"q": np.repeat([0.4, 1.3, 0.7], 15)}), {"flow": 0.005}
    )
    learned = bo.identify(system, log, priors={"k": (0.2, 5)}, discrepancy=["k"])
    assert learned.report().best_fit["k"] == pytest.approx(1.5, rel=0.02)
    level = learned.predict(log, steps=0, states=True)
    assert ((level.mean["h"] - path["h"]).abs() < 2 * level.std["h"]).all()


@pytest.mark.parametrize("form", ["as_dae", pytest.param("as_idaes", marks=pytest.mark.study)])
def test_a_pyomo_model_gives_the_posterior_of_the_function(form, log):
    one, other = (
        bo.identify(system, log, priors=PRIORS, initial=start)
        for system in (reactors.as_function(), getattr(reactors, form)())
        for start in [{n: v for n, v in (reactors.START | reactors.PRODUCTS).items() if n in system.states}]
    )
    levels = [0.05, 0.5, 0.95]
    assert other.draws.quantile(levels).to_numpy() == pytest.approx(one.draws.quantile(levels), rel=0.01)
    first, second = (learned.predict(log, states=True) for learned in (one, other))
    assert ((second.mean - first.mean)[1:].abs() / first.std)[list(first.mean)].max().max() < 0.02
    assert second.std[list(first.std)].to_numpy() == pytest.approx(first.std.to_numpy(), rel=0.03, abs=1e-9)


class Run(Experiment):
    def __init__(self, log):
        self.log = log

    def get_labeled_model(self):
        m = reactors.dae_model(list(self.log.index * reactors.DT))
        pyo.TransformationFactory("dae.collocation").apply_to(m, nfe=len(self.log) - 1, ncp=3)
        for t in m.t:
            row = self.log.iloc[max(int(np.ceil(t / reactors.DT)) - 1, 0)]
            m.flow[t].fix(row["flow"]), m.duty[t].fix(row["duty"])
        m.experiment_outputs, m.unknown_parameters, m.measurement_error = (
            pyo.Suffix(direction=pyo.Suffix.LOCAL) for _ in range(3)
        )
        for row, value in self.log["alkali"].items():
            m.experiment_outputs[m.c[row * reactors.DT, "alkali"]] = value
            m.measurement_error[m.c[row * reactors.DT, "alkali"]] = None
        m.unknown_parameters[m.factor] = pyo.ComponentUID(m.factor)
        return m


@pytest.mark.skipif(
    not pyo.SolverFactory("ipopt").available(False), reason="parmest needs an ipopt executable"
)
def test_the_plain_fit_agrees_with_parmest(log):
    _, theirs = parmest.Estimator([Run(log)], obj_function="SSE").theta_est()
    learned = bo.identify(
        reactors.as_dae(),
        log.assign(T=np.nan),
        priors={"factor": PRIORS["factor"]},
        initial=reactors.START,
        discrepancy=False,
    )
    assert learned.report().best_fit["factor"] == pytest.approx(theirs["factor"], rel=1e-3)
    assert learned.draws["factor"].median() == pytest.approx(theirs["factor"], rel=2e-3)
