"""IDAES units as glass boxes, against Ipopt on the same models."""

import numpy as np
import pyomo.environ as pyo
import pytest
from numpy.testing import assert_allclose

import bhmopt as bo
from benchmarks import solver_flowsheets as flowsheets

FLASH = "fs.flash.inlet.temperature[0]", "fs.flash.heat_duty[0]", "fs.flash.vap_outlet.flow_mol[0]"
EXCHANGER = tuple(
    f"fs.exchanger.{name}"
    for name in ("area", "overall_heat_transfer_coefficient[0]", "cold_side_outlet.temperature[0]")
)


def read(m, paths):
    return bo.EquationModel(m, inputs={"x": paths[0]}, parameters={"p": paths[1]}, outputs={"y": paths[2]})


def by_ipopt(m, paths, x, p):
    m.find_component(paths[0]).fix(x)
    m.find_component(paths[1]).fix(p)
    pyo.assert_optimal_termination(pyo.SolverFactory("bhmopt_ipopt").solve(m))
    return pyo.value(m.find_component(paths[2]))


@pytest.mark.parametrize("initialised", [True, False])
def test_a_flash_is_solved_from_liquid_to_vapour(initialised):
    with bo.use_as_ipopt():
        m = flowsheets.flash()
        model = read(flowsheets.flash(initialised), FLASH)
    temperatures = np.linspace(355, 375, 8)
    solved = model.solve({"x": temperatures}, {"p": 516})["y"]
    assert_allclose(solved, [by_ipopt(m, FLASH, T, 516) for T in temperatures], atol=1e-6)


def test_a_heat_exchanger_with_a_cube_root():
    with bo.use_as_ipopt():
        m = flowsheets.heat_exchanger(underwood=True)
    values, slopes = read(m, EXCHANGER).sensitivities(np.array([[3.0]]), np.array([[80.0]]))
    low, middle, high = (by_ipopt(m, EXCHANGER, 3, p) for p in (79.9, 80, 80.1))
    assert_allclose([values.item(), slopes.item()], [middle, (high - low) / 0.2], rtol=1e-5)


def test_no_draw_of_the_stirred_tank_has_a_negative_concentration():
    from benchmarks import equation_model_cstr as cstr

    x = cstr.experiments(8)[0].to_numpy()
    theta = np.random.default_rng(0).uniform([0, 30_000], [3e7, 60_000], (200, 2))
    concentration = cstr.reactor().values(x, theta)[..., 0]
    # The outlet temperature follows from the conversion, and the concentration from a quadratic.
    temperature = x[:, 0] + (100 - concentration) * 49_000 / (55_388 * 75.327)
    rate = theta[:, :1] * np.exp(-theta[:, 1:] / (8.314462618 * temperature)) * 1.5e-3 / x[:, 1]
    assert_allclose(concentration, 200 / (1 + np.sqrt(1 + 400 * rate)), rtol=1e-6)
    assert (concentration > 0).all()
