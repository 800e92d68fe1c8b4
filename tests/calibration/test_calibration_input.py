"""Bad input to `bo.calibrate` gets an error that names the cause, or works where it sensibly can."""

import math

import numpy as np
import pyomo.environ as pyo
import pytest
import scipy.stats as st

import bhmopt as bo
from models.ballistics import INPUT_BOUNDS, X, Y, shot

MANY = np.linspace(1, 2, 4001)


def calibrate(glass_box=shot, x=X, y=Y, **options):
    return bo.calibrate(glass_box, x, y, **({"priors": {"inv_g": (0.001, 1)}, "seed": 0} | options))


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"x": X[["v0"]]}, bo.ModelError, "'psi'"),
        ({"x": X.assign(y=Y["y"])}, bo.DataError, "both have the column 'y'"),
        ({"y": Y.assign(z=1.0)}, bo.ModelError, "Y has the column 'z'"),
        ({"x": X.assign(psi=[25, np.nan, 36, 45, 60, 85])}, bo.DataError, "'psi'.*row 1"),
        ({"x": X.assign(psi=[25, 30, "high", 45, 60, 85])}, bo.DataError, "'high' in row 2"),
        ({"x": X.assign(psi=30.0)}, bo.DataError, "'psi' of X is constant"),
        ({"x": X.assign(inv_g=X["v0"])}, bo.ModelError, "both an input and a parameter"),
        ({"priors": {"inv_g": (0, 1), "drag": (0, 1)}}, bo.ModelError, "priors names 'drag'"),
        ({"priors": {"g": (1, 20)}}, bo.ModelError, "'inv_g'"),
        ({"priors": {}}, bo.ModelError, "priors must"),
        ({"priors": {"inv_g": 0.1}}, bo.ModelError, "prior of 'inv_g'"),
        ({"priors": {"inv_g": (1, 0)}}, bo.ModelError, "low must be below"),
        ({"priors": {"inv_g": (0, math.inf)}}, bo.ModelError, "two finite numbers"),
        ({"priors": {"inv_g": st.poisson(2)}}, bo.ModelError, "continuous"),
        ({"priors": {"inv_g": st.gamma}}, bo.ModelError, "with its arguments"),
        ({"priors": {"inv_g": st.norm(0, -1)}}, bo.ModelError, "not a valid distribution"),
        ({"glass_box": lambda psi, inv_g: math.sin(psi) * inv_g}, bo.ModelError, "pyo.sin"),
        ({"glass_box": lambda psi, inv_g: psi <= inv_g}, bo.ModelError, "must return a number"),
        ({"glass_box": lambda psi, inv_g: inv_g * pyo.log(80 - psi)}, bo.FitError, r"row 5 of X.*log\(-5\)"),
        ({"glass_box": lambda inv_g: -inv_g, "positive": True}, bo.FitError, "'y' is not positive"),
        ({"y": Y - 50, "positive": ["y"]}, bo.DataError, "declared positive.*row 5"),
        (
            {
                "glass_box": lambda v0, a: v0 * pyo.sqrt(a**2 - 1),
                "priors": {"a": (-9, 9)},
                "method": "sequential",
                "sampler": "importance",
            },
            bo.FitError,
            "no value at the parameters' posterior mean",
        ),
        ({"positive": "z"}, bo.ModelError, "positive names 'z'"),
        ({"input_bounds": {"angle": (0, 1)}}, bo.ModelError, "'angle'"),
        ({"input_bounds": {"psi": (90, 0)}}, bo.ModelError, "input_bounds of 'psi'"),
        ({"input_bounds": [(40, 100), (5, 85)]}, bo.ModelError, "input_bounds must"),
        ({"noise_sd": -1}, bo.ModelError, "at least 0"),
        ({"noise_sd": {"z": 1}}, bo.ModelError, "noise_sd names 'z'"),
        ({"units": {"z": pyo.units.m}}, bo.ModelError, "units names 'z'"),
        ({"method": "paper"}, bo.ModelError, "'joint', 'sequential'"),
        ({"sampler": "mcmc"}, bo.ModelError, "'importance', 'nuts'"),
        ({"draws": 0.5}, bo.ModelError, "whole number"),
        ({"draws": 10**8}, bo.LimitError, "at most 2,500,000"),
        ({"x": {"v0": MANY, "psi": MANY}, "y": {"y": MANY}}, bo.LimitError, "4,001"),
    ],
)
def test_the_cause_is_named(changes, error, message):
    with pytest.raises(error, match=message):
        calibrate(**changes)


def test_a_constant_column_with_bounds_is_uncertain_away_from_its_value():
    hybrid = calibrate(x=X.assign(wind=0.0), input_bounds=INPUT_BOUNDS | {"wind": (0, 10)})
    calm, windy = (hybrid.predict(X.assign(wind=wind), noise=False).std["y"] for wind in (0.0, 10.0))
    assert (windy > 3 * calm).all()


def test_a_row_with_no_output_is_left_out():
    gap = calibrate(y=Y.assign(y=Y["y"].mask(Y.index == 2)))
    assert gap.draws.equals(calibrate(x=X.drop(2), y=Y.drop(2)).draws)


def test_any_column_name_works_through_values():
    x = X.set_axis(["speed (m/s)", "lambda"], axis=1)
    hybrid = calibrate(
        lambda **v: shot(v["speed (m/s)"], v["lambda"], v["1/g"]), x, priors={"1/g": (0.001, 1)}
    )
    np.testing.assert_allclose(hybrid.predict(x).mean, calibrate().predict(X).mean)


def metre_model():
    m = pyo.ConcreteModel()
    m.v0 = pyo.Var(initialize=60, bounds=(0, 95), units=pyo.units.m / pyo.units.s)
    m.time = pyo.Var(initialize=2, units=pyo.units.s)
    m.y = pyo.Var(initialize=120, units=pyo.units.m)
    m.travel = pyo.Constraint(expr=m.y == m.v0 * m.time)
    m.v0.fix()
    m.time.fix()
    return m


def test_an_equation_models_units_and_bounds_are_kept():
    box = bo.EquationModel(metre_model, inputs={"v0": "v0"}, parameters={"time": "time"}, outputs={"y": "y"})
    priors = {"time": (0, 9)}
    hybrid = calibrate(box, priors=priors, units={"y": pyo.units.m}, draws=100)
    assert hybrid.with_units({}).signature.units == {"v0": "meter/second", "y": "meter"}
    with pytest.raises(bo.ModelError, match="'y' is given in kilometer"):
        hybrid.with_units({"y": pyo.units.km})
    with pytest.raises(bo.DataError, match="Row 3 of X has 'v0'"):
        calibrate(box, X + 10, priors=priors)
    with pytest.raises(bo.DataError, match="Row 3 of X has 'v0'"):
        hybrid.predict(X + 10)


def test_an_output_may_share_an_inputs_name_as_in_a_mismatch_table():
    level = np.linspace(1, 2, 12)
    leak = -0.1 * level + np.random.default_rng(0).normal(0, 0.001, 12)
    hybrid = calibrate(lambda level, k: -k * level, {"level": level}, {"level": leak}, priors={"k": (0, 1)})
    assert hybrid.predict({"level": 1.5}).mean["level"].item() == pytest.approx(-0.15, abs=0.002)
