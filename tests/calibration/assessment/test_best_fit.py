"""The best fit with outputs in different units, and where the glass box ends."""

import numpy as np
import pandas as pd
import pyomo.environ as pyo
import pytest
from scipy.optimize import least_squares

import bhmopt as bo
from bhmopt.calibration.assessment import least_squares as fitting

TIMES = np.linspace(0.5, 10, 14)
PRIORS = {"top": (0.5, 5), "rate": (0.05, 3), "drift": (-1, 1)}


def rise(top, rate, drift):
    return top * (1 - np.exp(-rate * TIMES)) + drift * TIMES


LEVELS = rise(2, 0.4, 0.05) + np.random.default_rng(1).normal(0, 0.03, len(TIMES))


def report_within(**bounds):
    m = pyo.ConcreteModel()
    for name, start in {"top": 1, "rate": 0.8, "drift": 0, "t": 1, "level": 1}.items():
        m.add_component(name, pyo.Var(initialize=start, bounds=bounds.get(name)))
    m.rise = pyo.Constraint(expr=m.level == m.top * (1 - pyo.exp(-m.rate * m.t)) + m.drift * m.t)
    parameters = {name: name for name in PRIORS}
    box = bo.EquationModel(m, inputs={"t": "t"}, parameters=parameters, outputs={"level": "level"})
    return bo.calibrate(box, {"t": TIMES}, {"level": LEVELS}, priors=PRIORS, draws=200).report()


@pytest.mark.parametrize(
    ("bounds", "pressed"),
    [
        ({"rate": (0.6, 3)}, True),
        ({"drift": (-1, 0)}, True),
        ({"top": (0.5, 1.5), "drift": (-1, 0.08)}, True),
        ({"top": (0.5, 3)}, False),
    ],
)
def test_the_fit_is_the_best_within_the_models_bounds_and_says_if_one_holds_it(bounds, pressed):
    limits = np.array(list((PRIORS | bounds).values())).T
    peer = least_squares(lambda theta: rise(*theta) - LEVELS, [1, 0.8, -0.01], bounds=limits, ftol=1e-14)
    report = report_within(**bounds)
    assert report.best_fit.to_numpy() == pytest.approx(peer.x, abs=1e-4)
    assert any("against an edge" in finding for finding in report.findings) == pressed


def test_a_fit_that_a_states_bound_stops_names_it():
    report = report_within(level=(0, 2.3))
    assert any("against an edge" in finding and "level would be" in finding for finding in report.findings)
    assert report.other_fits.empty


def membrane(unit=1.0, seed=0, **options):
    def physics(p, water, leak):
        return {"flow": water * (p - 20 + 0.02 * leak), "salt": unit * leak * (1 + water) / (p - 20)}

    X = pd.DataFrame({"p": np.linspace(40, 70, 15)})
    Y = pd.DataFrame(physics(X.p, 0.02, 2.5)) * np.random.default_rng(seed).normal(1, 0.01, (15, 2))
    return bo.calibrate(physics, X, Y, priors={"water": (0, 0.1), "leak": (0, 10)}, draws=200, **options)


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("noise_sd", [None, {"flow": 0.007}])
def test_an_outputs_unit_changes_neither_the_fit_nor_its_errors(seed, noise_sd):
    small, large = (membrane(unit, seed, noise_sd=noise_sd).report() for unit in (1e-6, 1e6))
    assert small.best_fit.to_dict() == pytest.approx(large.best_fit.to_dict(), rel=1e-5)
    assert small.standard_error.to_dict() == pytest.approx(large.standard_error.to_dict(), rel=1e-3)
    assert small.best_fit["leak"] == pytest.approx(2.5, abs=0.025)
    assert 0.003 < small.standard_error["leak"] < 0.012


def test_an_output_with_as_many_readings_as_parameters_is_not_taken_for_exact():
    x = np.linspace(0.5, 10, 14)

    def physics(x, a, b):
        return {"u": a * x / (b + x), "v": 1e-5 * (a + b * x)}

    Y = pd.DataFrame(physics(x, 2, 3)) * np.random.default_rng(0).normal(1, 0.01, (14, 2))
    Y.iloc[2:, 1] = np.nan
    draws = bo.calibrate(physics, {"x": x}, Y, priors={"a": (0, 9), "b": (0, 9)}, draws=200).draws
    assert draws["a"].quantile(0.05) < 2 < draws["a"].quantile(0.95)


def test_a_search_that_is_cut_short_says_so(monkeypatch):
    assert not membrane().report().findings
    monkeypatch.setattr(fitting, "_MOST_DESCENTS", 1)
    assert "still improving" in repr(membrane().report())
