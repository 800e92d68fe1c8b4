"""Predictors in IDAES's SurrogateBlock, against their own numeric predictions."""

import numpy as np
import pandas as pd
import pyomo.environ as pyo
import pytest
from idaes.core.surrogate.surrogate_block import SurrogateBlock
from idaes.core.util.model_statistics import degrees_of_freedom
from numpy.testing import assert_allclose
from pyomo.environ import units
from pyomo.util.check_units import assert_units_consistent

import bhmopt as bo
from tests.mixtures import mixture

X = pd.DataFrame({"x": np.linspace(-1, 1, 6)})


def process():
    Y = pd.DataFrame({"y": 30 + 5 * np.sin(2 * X["x"])})
    return bo.GaussianProcess(X, Y, mean=30, variance=20.0, length_scales={"x": 0.7}, noise_variance=0.1)


def many_draws():
    random = np.random.default_rng(0)
    draws = pd.DataFrame({"a": random.lognormal(2, 0.3, 4000), "k": random.normal(1, 0.3, 4000)})
    return bo.HybridModel(lambda x, a, k: a * pyo.exp(k * x), draws=draws, discrepancy=process())


def embedded(predictor, noise=True, **variables):
    m = pyo.ConcreteModel()
    for name, variable in variables.items():
        m.add_component(name, variable)
    given = list(variables.values())
    m.unit = SurrogateBlock()
    m.unit.build_model(bo.idaes.as_surrogate(predictor, noise=noise), given[:1] or None, given[1:] or None)
    return m


def solve(m):
    pyo.assert_optimal_termination(pyo.SolverFactory("bhmopt_ipopt").solve(m))


@pytest.mark.parametrize(
    ("make", "noise", "tolerance"),
    [
        (process, True, 1e-6),
        (process, False, 1e-6),
        (lambda: mixture(("a", "b"), log_outputs=("b",), scale=0.3), True, 1e-6),
        (many_draws, True, 1e-2),
    ],
)
def test_mean_and_std_match_the_prediction(make, noise, tolerance):
    predictor = make()
    m, points = embedded(predictor, noise), pd.DataFrame({"x": [-0.95, -0.1, 0.45, 1.0]})
    prediction = predictor.predict(points, noise=noise)
    expected = prediction.mean.join(prediction.std.add_suffix("_std"))
    assert list(m.unit.outputs) == list(expected)
    for x, row in zip(points["x"], expected.to_numpy(), strict=True):
        m.unit.inputs["x"].fix(x)
        solve(m)
        assert_allclose([output.value for output in m.unit.outputs.values()], row, rtol=tolerance)
    assert degrees_of_freedom(m) == 0
    assert max(risk.scenarios for risk in m.unit.prediction.risks.values()) <= 30
    pd.testing.assert_frame_equal(
        bo.idaes.as_surrogate(predictor, noise=noise).evaluate_surrogate(points), expected
    )


def test_the_users_bounds_are_left_alone_and_solve_refines_the_surrogate():
    predictor = many_draws()
    m = embedded(predictor, x=pyo.Var(bounds=(-0.5, 3), initialize=0.2))
    assert m.x.bounds == (-0.5, 3)
    y = m.unit.outputs
    assert y["y"].value == pytest.approx(predictor.predict({"x": [0.2]}).mean.iat[0, 0], rel=1e-4)
    m.most = pyo.Objective(expr=m.x, sense=pyo.maximize)
    m.safe = pyo.Constraint(expr=y["y"] + 2 * y["y_std"] <= 55)
    bo.solve(m, starts=1)
    found = predictor.predict({"x": [m.x()]})
    assert (found.mean + 2 * found.std).iat[0, 0] == pytest.approx(55, rel=1e-3)


def test_units_are_converted_and_a_standard_deviation_takes_no_offset():
    plain = process()
    m = embedded(
        plain.with_units({"x": units.kW, "y": "degC"}),
        duty=pyo.Var(initialize=0, units=units.W),
        outlet=pyo.Var(units=units.K),
        scatter=pyo.Var(units=units.mK),
    )
    assert_units_consistent(m)
    m.duty.fix(300)
    solve(m)
    expected = plain.predict({"x": [0.3]})
    assert m.outlet() == pytest.approx(expected.mean.iat[0, 0] + 273.15)
    assert m.scatter() == pytest.approx(1000 * expected.std.iat[0, 0])


@pytest.mark.parametrize("wrong", ["duty", "outlet"])
def test_units_of_another_kind_are_refused(wrong):
    kinds = {"duty": units.W, "outlet": units.K, "scatter": units.K} | {wrong: units.m}
    with pytest.raises(bo.ModelError, match="do not fit"):
        embedded(
            process().with_units({"x": units.kW, "y": units.K}),
            **{n: pyo.Var(units=u) for n, u in kinds.items()},
        )


def test_what_cannot_be_a_surrogate_is_refused():
    with pytest.raises(bo.ModelError, match="needs a predictor"):
        bo.idaes.as_surrogate(X)
    with pytest.raises(bo.ModelError, match="y_std"):
        bo.idaes.as_surrogate(mixture(("y", "y_std")))


def test_a_surrogate_with_equations_of_its_own_starts_from_their_solution():
    rng = np.random.default_rng(1)
    vessel = bo.System(
        lambda c, feed, k: {"c": feed - k * c**0.7},
        states={"c": (0, 8)},
        inputs={"feed": (0, 2)},
        parameters={"k": 0.6},
        dt=0.5,
        continuous=True,
    )
    log = pd.DataFrame({"feed": rng.uniform(0.4, 1.6, 8).repeat(5)})
    log["c"] = vessel.simulate({"c": 2}, log).c[:40] + rng.normal(0, 0.01, 40)
    batch = bo.identify(vessel, log, priors={"k": (0.2, 2)}).batch(1, initial={"c": 2})
    m = embedded(batch, feed=pyo.Var(initialize=1), mean=pyo.Var(), std=pyo.Var())
    m.feed.fix(1.4)
    solve(m)
    assert m.mean.value == pytest.approx(batch.predict({"feed[0]": 1.4}).mean.iloc[0, 0], rel=1e-4)
