"""Equation models through calibration, saving and decisions."""

import subprocess
import sys

import numpy as np
import pandas as pd
import pyomo.environ as pyo
import pytest
from numpy.testing import assert_allclose
from pyomo.util.check_units import assert_units_consistent
from scipy.optimize import brentq

import bhmopt as bo
from models import reactor
from tests.physics.test_models import changed, outlet, read

u = pyo.units
X = pd.DataFrame({"feed": [1.0, 2, 3, 4, 5, 6], "tau": [4.0, 1, 6, 2, 5, 3]}, index=list("abcdef"))
Y = pd.DataFrame({"c": outlet(X["feed"], X["tau"], 0.8) + np.random.default_rng(0).normal(0, 0.05, 6)})
PRIORS = {"k": (0.01, 5)}


@pytest.fixture(scope="module")
def hybrid():
    return bo.calibrate(read(), X, Y, priors=PRIORS, seed=0)


@pytest.mark.parametrize("sampler", ["importance", "nuts"])
def test_the_posterior_matches_quadrature_of_the_closed_form(sampler):
    options = {"discrepancy": False, "noise_sd": 0.05, "sampler": sampler, "draws": 1000, "seed": 0}
    draws = bo.calibrate(read(), X, Y, priors=PRIORS, **options).draws["k"]
    k = np.linspace(*PRIORS["k"], 20_001)
    misfit = outlet(*X.to_numpy().T, k[:, None]) - Y["c"].to_numpy()
    density = np.exp(-0.5 * ((misfit / 0.05) ** 2).sum(axis=1))
    mean = np.average(k, weights=density)
    std = np.average((k - mean) ** 2, weights=density) ** 0.5
    assert draws.mean() == pytest.approx(mean, abs=0.15 * std)
    assert draws.std() == pytest.approx(std, rel=0.12)


def test_failed_solves_are_counted_and_reported():
    capped = read(changed(lambda m: m.c["out"].setub(1.37)))
    hybrid = bo.calibrate(capped, X, Y, priors=PRIORS, discrepancy=False, seed=0)
    assert outlet(*X.to_numpy().T, hybrid.draws[["k"]].to_numpy()).max() <= 1.37 + 1e-6
    assert 0 < hybrid.diagnostics.failed_evaluations < hybrid.diagnostics.evaluations
    assert "had no value" in repr(hybrid)


def test_calibration_names_an_experiment_that_the_model_cannot_run():
    with pytest.raises(bo.DataError, match="Row c of X has 'feed' outside"):
        bo.calibrate(read(), X.assign(feed=[1, 2, 30, 4, 5, 6]), Y, priors=PRIORS, seed=0)
    with pytest.raises(bo.FitError, match=r"c\[in\] would be 6"):
        bo.calibrate(read(changed(lambda m: m.c["in"].setub(5.5))), X, Y, priors=PRIORS, seed=0)


def test_the_models_units_become_the_predictors(hybrid):
    assert hybrid.signature.units == {"feed": "mole/liter", "tau": "second", "c": "mole/liter"}
    brought = bo.HybridModel(read(), draws={"k": [0.8]}, units={"tau": u.s})
    assert brought.signature.units == hybrid.signature.units | {"conversion": "dimensionless"}
    for attempt in (
        lambda: bo.calibrate(read(), X, Y, priors=PRIORS, units={"tau": u.hour}),
        lambda: bo.HybridModel(read(), draws={"k": [0.8]}, units={"tau": u.hour}),
        lambda: hybrid.with_units({"tau": u.hour}),
    ):
        with pytest.raises(bo.ModelError, match="'tau'"):
            attempt()


def test_a_saved_model_loads_without_its_builder(hybrid, tmp_path):
    hybrid.save(tmp_path / "tank")
    script = (
        "import sys, bhmopt; print(bhmopt.load(sys.argv[1]).predict({'feed': [2], 'tau': [3]}).mean.c[0])"
    )
    run = subprocess.run([sys.executable, "-c", script, tmp_path / "tank"], capture_output=True, check=True)
    assert float(run.stdout) == pytest.approx(hybrid.predict({"feed": [2], "tau": [3]}).mean.c[0])


def test_a_chance_constraint_in_other_units_matches_brute_force(hybrid):
    m = pyo.ConcreteModel()
    m.minutes = pyo.Var(bounds=(0.02, 0.1), units=u.min)
    m.tank = bo.UncertainBlock(hybrid, inputs={"feed": 4000 * u.mol / u.m**3, "tau": m.minutes})
    m.quality = pyo.Constraint(expr=m.tank.quantile(lambda c: c, level=0.95) <= 1.1 * u.mol / u.L)
    m.size = pyo.Objective(expr=m.minutes)
    assert_units_consistent(m)
    twin = m.clone()
    bo.solve(twin)

    def excess(tau):
        return hybrid.predict({"feed": [4], "tau": [tau]}).interval(0.9)[1].c[0] - 1.1

    assert 60 * twin.minutes.value == pytest.approx(brentq(excess, 1.2, 6), rel=0.01)
    assert m.minutes.value is None


def test_the_dae_reactor_is_calibrated_and_optimised():
    options = {"priors": reactor.PRIORS, "input_bounds": reactor.INPUT_BOUNDS, "seed": 0}
    hybrid = bo.calibrate(reactor.glass_box(), *reactor.experiments(0), **options)
    decision = reactor.decide(hybrid, 2.0)
    grid = pd.MultiIndex.from_product([np.linspace(293.15, 473.15, 7), [2], np.linspace(0.1, 1, 10)])
    means = hybrid.predict(grid.to_frame(index=False, name=list(reactor.INPUT_BOUNDS))).mean
    assert decision["expected"] >= reactor.profit(**means).max() - 0.005
    assert reactor.best_profit(2.0) == pytest.approx(1.678, abs=5e-4)


def test_the_idaes_reactor_agrees_with_parmest():
    from benchmarks import equation_model as cstr

    X, Y = cstr.experiments(8)
    with bo.use_as_ipopt():
        estimate = pd.Series(cstr.estimator(X, Y).theta_est()[1])
    options = {"priors": cstr.PRIORS, "discrepancy": False, "hyperparameters": "sampled"}
    hybrid = bo.calibrate(cstr.reactor(), X, Y, **options)
    draws = cstr.on_parmest_scale(hybrid.draws)
    assert hybrid.diagnostics.effective_draws >= 2000
    best = cstr.on_parmest_scale(hybrid.report().best_fit.to_frame().T).iloc[0]
    assert_allclose((best - estimate) / draws.std(), 0, atol=0.1)
    # Least squares takes the noise to be of one size, and the posterior also allows for its growing.
    assert_allclose((draws.median() - estimate) / draws.std(), 0, atol=0.25)


@pytest.mark.study
def test_the_reactors_intervals_cover():
    scores = reactor.study(12)
    assert scores.loc["hybrid", ("coverage", "mean")] >= 0.85
    assert scores.loc["glass box", ("coverage", "mean")] < 0.6
