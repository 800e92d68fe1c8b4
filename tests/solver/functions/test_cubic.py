"""The roots of a cubic against NumPy's, and Peng-Robinson in IDAES with no compiled library."""

import subprocess
import sys

import casadi as ca
import numpy as np
import pandas as pd
import pyomo.environ as pyo
import pytest

import bhmopt as bo
from bhmopt.compile.functions.native import CUBIC_ROOTS, native_call, native_values
from bhmopt.compile.translation.operators import operators
from bhmopt.solver.ipopt.problem import CompiledProblem


def cubics(count):
    """Random ones, and Peng-Robinson's from a hundredth of a millibar to far above the critical point."""
    rng = np.random.default_rng(0)
    B = 10 ** rng.uniform(-8, 0.5, count)
    A = B * rng.uniform(0.5, 40, count)
    return np.vstack([rng.normal(0, 3, (count, 3)), np.c_[B - 1, A - 3 * B**2 - 2 * B, B**3 + B**2 - A * B]])


def test_roots_agree_with_numpy():
    coefficients = cubics(1000)
    real = [(roots := np.roots([1, *row])).real[roots.imag == 0] for row in coefficients]
    for name, pick in (("cubic_root_l", min), ("cubic_root_h", max)):
        np.testing.assert_allclose(CUBIC_ROOTS[name](*coefficients.T, xp=np), [*map(pick, real)], rtol=1e-7)


@pytest.mark.parametrize("name", CUBIC_ROOTS)
def test_casadis_derivatives_agree_with_implicit_differentiation(name):
    x = ca.SX.sym("x", 3)
    function = ca.Function("f", [x], ca.hessian(operators(ca.SX)[name](*ca.vertsplit(x)), x))
    # In (z − 1)² (z + 2) and z³ − 8 the closed formula is singular, though the simple root is not.
    singular = [[0, -3, 2 if name == "cubic_root_l" else -2], [0, 0, -8]]
    for row in [*cubics(50), *singular]:
        _, gradient, hessian = native_values(name, row)
        second, first = (each.full() for each in function(row))
        np.testing.assert_allclose(first.ravel(), gradient, rtol=1e-5)
        np.testing.assert_allclose(second[np.tril_indices(3)], hessian, atol=1e-3 * np.abs(hessian).max())


@pytest.mark.parametrize("count", [1, 400], ids=["scalars", "vectors"])
def test_the_solvers_derivatives(count):
    m = pyo.ConcreteModel()
    m.x = pyo.Var(range(count), range(3), initialize=lambda m, i, j: (-3, 0.5, 1)[j])
    m.cost = pyo.Objective(expr=sum(native_call("cubic_root_l", *m.x[i, :]) for i in range(count)))
    problem, (_, gradient, hessian) = CompiledProblem(m), native_values("cubic_root_l", [-3, 0.5, 1])
    np.testing.assert_allclose(problem.slopes(problem.start(), []).gradient[:3], gradient)
    np.testing.assert_allclose(problem.functions.hessian(problem.start(), [], 1, []).nonzeros()[:6], hessian)


def flash(kind="PR", smoothing=1.0):
    import copy

    from idaes.core import FlowsheetBlock
    from idaes.models.properties.modular_properties import GenericParameterBlock
    from idaes.models.properties.modular_properties.eos.ceos import CubicType
    from idaes.models.properties.modular_properties.examples.BT_PR import configuration
    from idaes.models.unit_models import Flash

    phases = copy.deepcopy(configuration["phases"])
    for phase in phases.values():
        phase["equation_of_state_options"]["type"] = CubicType[kind]
    data = {f"{kind}_kappa": configuration["parameter_data"]["PR_kappa"]}
    m = pyo.ConcreteModel()
    m.fs = FlowsheetBlock(dynamic=False)
    m.fs.thermo = GenericParameterBlock(**configuration | {"phases": phases, "parameter_data": data})
    m.fs.flash = unit = Flash(property_package=m.fs.thermo)
    unit.inlet.flow_mol.fix(1), unit.inlet.temperature.fix(368), unit.inlet.pressure.fix(101325)
    unit.inlet.mole_frac_comp.fix(0.5), unit.heat_duty.fix(0), unit.deltaP.fix(0)
    unit.initialize(outlvl=50)
    for state in (unit.control_volume.properties_in[0], unit.control_volume.properties_out[0]):
        state.eps_t_Vap_Liq, state.eps_z_Vap_Liq = smoothing, smoothing  # of the phase boundary; IDAES's is 1
    pyo.assert_optimal_termination(pyo.SolverFactory("ipopt").solve(m))
    return m


@pytest.mark.parametrize(("kind", "u", "w", "constants"), [("PR", 2, -1, 0), ("SRK", 1, 0, 1)])
def test_a_flash_agrees_with_one_by_successive_substitution(kind, u, w, constants):
    pytest.importorskip("idaes")
    from scipy.optimize import brentq

    with bo.use_as_ipopt():
        m = flash(kind, smoothing=1e-4)
    parts = [m.fs.thermo.benzene, m.fs.thermo.toluene]
    names = ("temperature_crit", "pressure_crit", "omega")
    Tc, Pc, omega = (np.array([getattr(part, name).value for part in parts]) for name in names)
    omega_a, omega_b, *slope = [
        (0.45724, 0.0778, -0.26992, 1.54226, 0.37464),
        (0.42748, 0.08664, -0.176, 1.574, 0.48),
    ][constants]
    Tr, Pr, root = 368 / Tc, 101325 / Pc, np.sqrt(u * u - 4 * w)
    a, b = omega_a * (1 + np.polyval(slope, omega) * (1 - Tr**0.5)) ** 2 * Pr / Tr**2, omega_b * Pr / Tr

    def log_fugacity(x, pick):
        A, B = (x @ a**0.5) ** 2, x @ b
        z = pick(np.roots([1, u * B - B - 1, A + (w - u) * B**2 - u * B, -A * B - w * B**2 * (1 + B)]).real)
        ratio = np.log((2 * z + B * (u + root)) / (2 * z + B * (u - root)))
        return b / B * (z - 1) - np.log(z - B) + A / (B * root) * (b / B - 2 * (a / A) ** 0.5) * ratio

    K = np.array([1.5, 0.6])
    for _ in range(30):
        vapour = brentq(lambda v, K=K: ((K - 1) / (1 + v * (K - 1))).sum(), -0.5, 1.5)
        x = 0.5 / (1 + vapour * (K - 1))
        K = np.exp(log_fugacity(x, min) - log_fugacity(K * x, max))
    assert pyo.value(m.fs.flash.vap_outlet.flow_mol[0]) == pytest.approx(vapour, abs=1e-5)
    # After the `with`, the model still evaluates and solves.
    assert 0.9 < pyo.value(m.fs.flash.control_volume.properties_out[0].compress_fact_phase["Vap"]) < 1
    assert pyo.check_optimal_termination(pyo.SolverFactory("bhmopt_ipopt").solve(m.clone()))


@pytest.mark.study
def test_idaes_is_patched_when_imported_and_restored_afterwards():
    pytest.importorskip("idaes")
    script = """
import sys, bhmopt as bo
with bo.use_as_ipopt():
    assert "idaes" not in sys.modules
    with bo.use_as_ipopt():
        from idaes.models.properties.modular_properties.eos import ceos_common as cubic
    assert cubic.cubic_roots_available()
assert cubic.cubic_so_path != "bhmopt" and cubic.ExternalFunction.__name__ == "ExternalFunction"
assert not any("bhmopt" in type(finder).__module__ for finder in sys.meta_path)
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_a_peng_robinson_flash_is_calibrated_decided_on_and_saved(tmp_path):
    pytest.importorskip("idaes")
    with bo.use_as_ipopt():
        box = bo.EquationModel(
            lambda: flash(smoothing=1e-4),
            inputs={"duty": "fs.flash.heat_duty[0]"},
            parameters={"omega": "fs.thermo.benzene.omega"},
            outputs={"purity": "fs.flash.vap_outlet.mole_frac_comp[0,benzene]"},
        )
    # The feed or the product is a single phase at some of these corners.
    assert np.isfinite(box.values(np.array([[-6000.0], [9000]]), np.array([[0.19], [0.25]]))).all()
    rng, X = np.random.default_rng(0), pd.DataFrame({"duty": np.linspace(-6000, 9000, 10)})
    Y = box.solve(X, {"omega": 0.22}) + rng.normal(0, 0.002, (10, 1))
    hybrid = bo.calibrate(box, X, Y, priors={"omega": (0.19, 0.25)}, discrepancy=False, draws=400)
    assert abs(hybrid.draws.omega.mean() - 0.22) < 3 * hybrid.draws.omega.std() < 0.04
    hybrid.save(tmp_path / "flash")
    hybrid = bo.load(tmp_path / "flash")

    m = pyo.ConcreteModel()
    m.duty = pyo.Var(bounds=(-6000, 9000), initialize=0, units=pyo.units.W)
    m.flash = bo.UncertainBlock(hybrid, inputs={"duty": m.duty})
    m.pure = pyo.Constraint(expr=m.flash.quantile("purity", level=0.05) >= 0.6)
    m.vapour = pyo.Objective(expr=m.duty / 1000, sense=pyo.maximize)
    bo.solve(m, starts=1)
    assert -6000 < m.duty.value < 8900
    assert hybrid.predict({"duty": [m.duty.value]}).quantile(0.05).iloc[0, 0] == pytest.approx(0.6, abs=2e-4)


@pytest.mark.study
def test_a_point_that_huge_multipliers_let_through_is_solved_again(tmp_path):
    """In this sweep of IDAES's, Ipopt first stops 0.07 K from the optimum, where a phase has vanished."""
    module = "idaes.models.properties.modular_properties.examples.tests.test_BT_PR"
    arguments = ["--pyargs", module, "-k", "ScalerObject and T_sweep"]
    code = f"import bhmopt, pytest; bhmopt.use_as_ipopt(); raise SystemExit(pytest.main({arguments}))"
    run = subprocess.run(
        [sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True, check=False
    )
    assert run.returncode == 0, run.stdout
