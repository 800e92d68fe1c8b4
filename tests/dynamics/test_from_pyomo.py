import numpy as np
import pandas as pd
import pyomo.environ as pyo
import pytest
from pyomo.dae import ContinuousSet, DerivativeVar
from scipy.integrate import solve_ivp

import bhmopt as bo
from tests.dynamics import reactors

TANK = {"states": {"h": "h"}, "inputs": {"q": "q"}, "dt": 0.5}


def tank(change=lambda m: None, outflow=lambda m, t: m.out[t] ** 2 == m.k**2 * m.h[t]):
    """A draining tank with no balance at the first time, and with its start and end as constraints."""

    def build():
        m = pyo.ConcreteModel()
        m.t = ContinuousSet(bounds=(0, 5))
        m.top, m.k = pyo.Param(initialize=6, mutable=True), pyo.Param(initialize=0.8, mutable=True)
        m.h, m.q = pyo.Var(m.t, bounds=(0, m.top)), pyo.Var(m.t, bounds=(0, 2), initialize=1)
        m.out, m.dh = pyo.Var(m.t, domain=pyo.NonNegativeReals, initialize=1), DerivativeVar(m.h)
        m.balance = pyo.Constraint(
            m.t, rule=lambda m, t: m.dh[t] == m.q[t] - m.out[t] if t else pyo.Constraint.Skip
        )
        m.valve = pyo.Constraint(m.t, rule=outflow)
        m.start, m.end = pyo.Constraint(expr=m.h[0] == 3), pyo.Constraint(expr=m.h[5] == 1)
        m.cost = pyo.Objective(expr=m.h[5])
        change(m)
        return m

    return build


def tank_levels(k=0.8):
    return solve_ivp(lambda _, h: 0.5 - k * h**0.5, (0, 2), [3], t_eval=np.arange(5) / 2, rtol=1e-10).y[0]


def test_one_reactor_in_three_forms_gives_one_simulation():
    inputs, systems = reactors.steps(30), [reactors.as_function(), reactors.as_dae(), reactors.as_idaes()]
    exact = [list(reactors.START.values())]
    for u in inputs.to_numpy()[:-1]:
        step = solve_ivp(
            lambda _, x, u=u: list(reactors.rates(*x, *u, **reactors.PARAMETERS).values()),
            (0, reactors.DT),
            exact[-1],
            rtol=1e-11,
            atol=1e-11,
        )
        exact.append(step.y[:, -1])
    for system in systems:
        run = system.simulate(reactors.START | reactors.PRODUCTS, inputs)
        assert run[list(reactors.START)].to_numpy() == pytest.approx(np.array(exact), rel=1e-7)
        assert {name: system.states[name] for name in reactors.STATES} == reactors.STATES
        assert (system.inputs, system.parameters) == (reactors.INPUTS, reactors.PARAMETERS)
        assert system.measured_states == {"alkali": "alkali", "T": "T"}
        assert not system.algebraic
    assert [system.known_starts for system in systems] == [(), ("ester", "alkali", "T"), ()]


def test_idaes_holdups_as_states_and_the_one_that_is_tied():
    holdup = "fs.tank.control_volume.material_holdup[0,Liq,{}]".format
    states = {name: holdup(name) for name in ("NaOH", "EthylAcetate", "SodiumAcetate", "Ethanol")}
    states["energy"] = "fs.tank.control_volume.energy_holdup[0,Liq]"
    paths = reactors.IDAES_PATHS | {"states": states, "measurements": {"T": "fs.tank.outlet.temperature"}}
    system = bo.System.from_pyomo(reactors.idaes_model, **paths, dt=reactors.DT)
    start = dict(
        zip(states, reactors.VOLUME * np.array([35, 20, 0, 0, 5 * reactors.HEAT_CAPACITY]), strict=True)
    )
    expected = reactors.as_function().simulate(reactors.START, reactors.steps(8))["T"]
    assert system.simulate(start, reactors.steps(8))["T"].tolist() == pytest.approx(expected.tolist())

    states["water"] = holdup("H2O")
    with pytest.raises(bo.ModelError, match=r"the state 'water' no freedom.*index above 1"):
        bo.System.from_pyomo(reactors.idaes_model, **paths, dt=reactors.DT)


def test_a_heater_with_ideal_properties_matches_idaes_own_collocation():
    from idaes.core import FlowsheetBlock
    from idaes.models.properties.modular_properties import GenericParameterBlock
    from idaes.models.properties.modular_properties.examples.BT_ideal import configuration
    from idaes.models.unit_models import Heater

    def without_equilibrium(given):
        return {
            key: value for key, value in given.items() if "equilibrium" not in key and "bubble" not in key
        }

    liquid = without_equilibrium(configuration) | {"phases": {"Liq": configuration["phases"]["Liq"]}}
    liquid["components"] = {name: without_equilibrium(each) for name, each in liquid["components"].items()}
    m = pyo.ConcreteModel()
    m.fs = FlowsheetBlock(dynamic=True, time_set=[0, 4], time_units=pyo.units.s)
    m.fs.liquid = GenericParameterBlock(**liquid)
    m.fs.heater = heater = Heater(property_package=m.fs.liquid, has_holdup=True)
    pyo.TransformationFactory("dae.collocation").apply_to(m, nfe=2, ncp=4)
    inlet, outlet = heater.inlet, heater.outlet
    for variable, value in [
        *zip(
            (inlet.flow_mol, inlet.temperature, inlet.pressure, inlet.mole_frac_comp),
            (10, 320, 101_325, 0.5),
            strict=True,
        ),
        (heater.control_volume.volume, 0.01),
        (heater.heat_duty, 200),
    ]:
        variable.fix(value)
    states = {"T": "fs.heater.outlet.temperature", "x": "fs.heater.outlet.mole_frac_comp[0,benzene]"}
    system = bo.System.from_pyomo(m, states=states, inputs={"Q": "fs.heater.heat_duty"}, dt=4)

    outlet.temperature[0].fix(330), outlet.mole_frac_comp[0, "benzene"].fix(0.3), outlet.flow_mol[0].fix(10)
    pyo.assert_optimal_termination(pyo.SolverFactory("bhmopt_ipopt").solve(m))
    expected = outlet.temperature[4].value, outlet.mole_frac_comp[4, "benzene"].value
    assert system.integrate(np.array([[330, 0.3, 200]]))[0] == pytest.approx(expected, rel=1e-6)
    assert not system.algebraic


def discretised(method, **options):
    return lambda m: pyo.TransformationFactory(method).apply_to(m, nfe=3, **options)


@pytest.mark.parametrize(
    "change",
    [
        lambda m: None,
        discretised("dae.finite_difference"),
        discretised("dae.collocation", scheme="LAGRANGE-LEGENDRE"),
    ],
)
def test_a_nonlinear_equation_stays_algebraic_on_the_root_within_its_bounds(change):
    options = {"parameters": {"k": "k", "top": "top", "goal": 2}, "measurements": {"F": "out"}}
    system = bo.System.from_pyomo(tank(change), **TANK, **options, rate_limits={"q": 0.1})
    run = system.simulate({}, pd.DataFrame({"q": [0.5] * 5, "k": 0.6}))
    assert pytest.approx(np.array([tank_levels(0.6), 0.6 * tank_levels(0.6) ** 0.5])) == run.to_numpy().T
    assert (system.states, system.algebraic) == ({"h": (0, "top")}, ("out[*]",))
    assert (system.parameters, system.rate_limits) == ({"k": 0.8, "top": 6, "goal": 2}, {"q": 0.1})


def test_the_state_may_be_a_variable_that_determines_the_level():
    system = bo.System.from_pyomo(tank(), **TANK | {"states": {"F": "out"}})
    run = system.simulate({"F": 0.8 * 3**0.5}, pd.DataFrame({"q": [0.5] * 5}))
    assert run["F"].to_numpy() == pytest.approx(0.8 * tank_levels() ** 0.5)


def test_branches_survive_the_reading():
    def outflow(m, t):
        spill = pyo.Expr_if(IF=pyo.inequality(2, m.h[t], 4), THEN=abs(m.h[t] - 3), ELSE=-pyo.log10(m.h[t]))
        return 2 * m.out[t] == spill + pyo.atan(m.h[t]) ** 2

    system = bo.System.from_pyomo(tank(outflow=outflow), **TANK)
    h = np.array([1, 2.5, 3.5, 5])
    expected = 1 - (np.where((h >= 2) & (h <= 4), abs(h - 3), -np.log10(h)) + np.arctan(h) ** 2) / 2
    assert system.evaluate(system.formula, np.column_stack([h, np.ones(4)]))["h"] == pytest.approx(expected)


def test_inequalities_and_algebraic_bounds_become_constraints():
    def change(m):
        m.out.setub(1.2)
        m.surge = pyo.Constraint(m.t, rule=lambda m, t: m.q[t] * m.h[t] <= 5)
        m.finish = pyo.Constraint(m.t, rule=lambda m, t: m.h[t] <= 2 if t == 5 else pyo.Constraint.Skip)

    system = bo.System.from_pyomo(tank(change, lambda m, t: m.out[t] == m.k * pyo.sqrt(m.h[t])), **TANK)
    margins = system.evaluate(system.constraints.margin(), np.array([4.0, 2.0]))
    expected = {"surge[*]": 3, "the lower bound of out[*]": -1.6, "the upper bound of out[*]": 0.4}
    assert {name: float(value) for name, value in margins.items()} == pytest.approx(expected)


def test_a_rod_that_is_discretised_in_space():
    def build():
        m = pyo.ConcreteModel()
        m.t, m.x = ContinuousSet(bounds=(0, 1)), ContinuousSet(bounds=(0, 1))
        m.T, m.u = pyo.Var(m.t, m.x), pyo.Var(m.t)
        m.rate, m.slope = DerivativeVar(m.T, wrt=m.t), DerivativeVar(m.T, wrt=m.x)
        m.flow = pyo.Constraint(
            m.t, m.x, rule=lambda m, t, x: m.rate[t, x] == -m.slope[t, x] if x else m.T[t, 0] == m.u[t]
        )
        pyo.TransformationFactory("dae.finite_difference").apply_to(m, wrt=m.x, nfe=2)
        return m

    system = bo.System.from_pyomo(build, states={"a": "T[0,0.5]", "b": "T[0,1]"}, inputs={"u": "u"}, dt=0.5)
    assert system.integrate(np.array([[0, 0, 1.0]]))[0] == pytest.approx(
        [1 - np.exp(-1), 1 - 2 * np.exp(-1)], rel=1e-6
    )


def add(name, component):
    return lambda m: m.add_component(name, component(m))


@pytest.mark.parametrize(
    ("build", "paths", "message"),
    [
        (tank(), {"states": {"h": "level"}}, "'level', which is not in the model"),
        (tank(), {"states": {"h": "k"}}, "ContinuousSet"),
        (tank(), {"inputs": {"q": "h"}}, "are all"),
        (tank(), {"measurements": {"y": "valve[0]"}}, "The measurement 'y'"),
        (tank(add("v", lambda m: pyo.Var(m.t))), {"inputs": {"q": "q", "v": "v"}}, "uses the input 'v'"),
        (tank(lambda m: m.valve.deactivate()), {}, "Nothing is left to determine"),
        (tank(outflow=lambda m, t: m.out[t] == t * m.h[t]), {}, r"'valve\[\*\]' changes with time"),
        (tank(outflow=lambda m, t: m.out[t] == m.h[t] - m.h[0]), {}, "at another time"),
        (tank(outflow=lambda m, t: m.h[t] == 2), {}, r"'valve\[\*\]' leaves the state 'h' no freedom"),
        (lambda: 3, {}, "ConcreteModel"),
    ],
)
def test_models_that_cannot_be_read_are_refused_by_name(build, paths, message):
    with pytest.raises(bo.ModelError, match=message):
        bo.System.from_pyomo(build, **TANK | paths)


def test_a_differentiated_variable_that_is_left_out_is_named():
    with pytest.raises(bo.ModelError, match=r"'c\[\*,alkali\]' has a derivative in time"):
        bo.System.from_pyomo(
            reactors.dae_model, states={"a": "c[0,ester]", "T": "T"}, inputs={"F": "flow", "Q": "duty"}, dt=1
        )
