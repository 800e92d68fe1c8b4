"""IDAES, parmest and Pyomo.DAE models with no executable, and against the executable."""

import numpy as np
import pandas as pd
import pyomo.environ as pyo
import pytest
from pytest import approx
from scipy.optimize import curve_fit

import bhmopt as bo
from benchmarks import solver_models as models


def flowsheet(name, **settings):
    from benchmarks import solver_flowsheets

    return getattr(solver_flowsheets, name)(**settings)


BUILDERS = {
    **{name: lambda name=name: flowsheet(name) for name in ("cstr", "flash", "heat_exchanger", "recycle")},
    "car": models.minimum_time_car,
    "oscillator": models.oscillator_control,
    "distillation": lambda: models.distillation(elements=6),
    "rod": lambda: models.heated_rod(10, 10),
    "laplace": lambda: models.laplace(8),
    "kinetics": models.kinetics_fit,
    "curve": lambda: models.curve_fit(200),
    "scenarios": lambda: models.scenario_average(100),
}


@pytest.fixture
def no_executable(backend, monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    with bo.use_as_ipopt(backend=backend):
        yield


def values(m):
    return np.array([v.value for v in m.component_data_objects(pyo.Var, sort=True)], dtype=float)


@pytest.mark.parametrize("name", BUILDERS)
def test_agrees_with_the_executable(name, solver, backend, ipopt_executable):
    with bo.use_as_ipopt(backend=backend):
        ours = BUILDERS[name]()
    theirs = ours.clone()
    pyo.assert_optimal_termination(solver.solve(ours))
    pyo.assert_optimal_termination(pyo.SolverFactory("ipopt", executable=ipopt_executable).solve(theirs))
    np.testing.assert_allclose(values(ours), values(theirs), rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize("name", ["cstr", "flash", "heat_exchanger", "recycle"])
def test_idaes_initialises_and_solves(name, no_executable):
    from idaes.core.solvers import get_solver
    from idaes.core.util.model_statistics import degrees_of_freedom, large_residuals_set

    m = flowsheet(name)
    assert degrees_of_freedom(m) == 0
    pyo.assert_optimal_termination(get_solver().solve(m))
    assert not large_residuals_set(m, tol=1e-4)


def test_underwoods_cube_root_is_close_to_the_log_mean(no_executable):
    duties = []
    for underwood in (False, True):
        m = flowsheet("heat_exchanger", underwood=underwood)
        pyo.assert_optimal_termination(pyo.SolverFactory("ipopt").solve(m))
        duties.append(m.fs.exchanger.heat_duty[0].value)
    assert duties[0] == approx(duties[1], rel=1e-3)


def test_idaes_initializers(no_executable):
    from idaes.core.initialization import (
        BlockTriangularizationInitializer,
        SingleControlVolumeUnitInitializer,
    )

    outlets = []
    for initializer in (BlockTriangularizationInitializer, SingleControlVolumeUnitInitializer):
        reactor = (m := flowsheet("cstr", initialize=False)).fs.reactor
        initializer(constraint_tolerance=2e-5).initialize(m.fs.reactor)
        outlets.append(reactor.outlet.conc_mol_comp[0, "NaOH"].value)
        rate_constant = pyo.value(reactor.control_volume.reactions[0].k_rxn)
        assert 100 - outlets[-1] == approx(1.5 * rate_constant * outlets[-1] ** 2)
    assert outlets[0] == approx(outlets[1])


def test_parmest_matches_scipy(no_executable):
    from pyomo.contrib.parmest import parmest
    from pyomo.contrib.parmest.experiment import Experiment

    data = pd.DataFrame({"t": [1, 2, 3, 5, 8], "y": [4.1, 6.8, 8.0, 9.7, 10.1]})

    class Sample(Experiment):
        def __init__(self, t, y):
            self.t, self.y = t, y

        def get_labeled_model(self):
            m = pyo.ConcreteModel()
            m.top, m.rate, m.y = pyo.Var(initialize=8), pyo.Var(initialize=1), pyo.Var(initialize=1)
            m.top.fix()
            m.rate.fix()
            m.growth = pyo.Constraint(expr=m.y == m.top * (1 - pyo.exp(-m.rate * self.t)))
            m.experiment_outputs, m.unknown_parameters = pyo.Suffix(), pyo.Suffix()
            m.experiment_outputs[m.y] = self.y
            m.unknown_parameters.update((v, pyo.ComponentUID(v)) for v in (m.top, m.rate))
            return m

    _, theta = parmest.Estimator([Sample(*row) for row in data.to_numpy()], obj_function="SSE").theta_est()
    expected, _ = curve_fit(
        lambda t, top, rate: top * (1 - np.exp(-rate * t)), data.t, data.y, (8, 1), xtol=1e-12
    )
    assert [theta["top"], theta["rate"]] == approx(expected, rel=1e-6)
