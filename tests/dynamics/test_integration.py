import pickle

import casadi as ca
import numpy as np
import pandas as pd
import pyomo.environ as pyo
import pytest
from scipy.integrate import solve_ivp
from scipy.optimize import brentq

import bhmopt as bo
from bhmopt.expressions import BlockAlgebra, Formula, objects


def ode(rates, states, dt, **options):
    return bo.System(
        rates, states=dict.fromkeys(states), inputs={"u": (0, 2)}, dt=dt, continuous=True, **options
    )


def robertson(a, b, c, u):
    return {"a": 1e4 * b * c - 0.04 * u * a, "b": 0.04 * u * a - 1e4 * b * c - 3e7 * b**2, "c": 3e7 * b**2}


def van_der_pol(a, b, u):
    return {"a": b, "b": 30 * u * (1 - a**2) * b - a}


def ignition(a, b, u):
    rate = u * a * pyo.exp(12 * (1 - 1 / b))
    return {"a": -rate, "b": 0.8 * rate}


def tanks(a, b, u):
    return {"a": u - pyo.sqrt(a), "b": pyo.sqrt(a) - b**0.5}


def valve(a, b, q, u, k):
    """The flow q through a pipe with laminar and turbulent losses."""
    return {"a": u - q, "b": q - b, "q": k * q + q**3 == a}


VALVE = ode(valve, "ab", 0.5, algebraic={"q": 1.0}, parameters={"k": 0.7}, measurements=lambda q: {"F": q})


def valve_flow(a, k=0.7):
    return brentq(lambda q: k * q + q**3 - a, -9, 9, xtol=1e-14)


@pytest.mark.parametrize(
    ("rates", "start", "dt"), [(robertson, [1, 0, 0], 40), (van_der_pol, [1.1, 0], 5), (ignition, [1, 1], 1)]
)
def test_stiff_steps_are_accurate_by_default(rates, start, dt):
    exact = solve_ivp(
        lambda _, x: list(rates(*x, 1.0).values()), (0, dt), start, "LSODA", rtol=1e-11, atol=1e-14
    ).y[:, -1]
    names = "abc"[: len(start)]
    log = pd.DataFrame([start, exact], columns=list(names)).assign(u=1.0)
    errors = ode(rates, names, dt).mismatch(log)[1].iloc[0]
    assert (errors.abs() <= 1e-5 * np.maximum(np.abs(start), np.abs(exact))).all()


def test_a_plan_gets_the_elements_that_it_needs_unless_the_user_chose_them():
    def rates(a, u):
        return {"a": 50 * (u - a)}

    values, scales = np.array([[0.0, 1.0]]), np.ones(1)
    assert ode(rates, "a", 1).step_error(values, scales) > 0.02
    assert ode(rates, "a", 1).refined(values, scales).advance(values)[0, 0] == pytest.approx(1, abs=3e-3)
    assert ode(rates, "a", 1, elements=1).refined(values, scales).elements == 1


def test_a_tank_runs_dry_and_fills_again():
    system = ode(tanks, "ab", 0.3)
    run = system.simulate({"a": 1, "b": 0}, pd.DataFrame({"u": [0.0] * 20 + [1.0] * 60}))
    time = 0.3 * np.arange(21)
    assert run["a"][:21].to_numpy() == pytest.approx((1 - time / 2).clip(0) ** 2, abs=1e-5)
    assert run.iloc[-1].tolist() == pytest.approx([1, 1], abs=5e-3)
    empty = np.array([[0, 0, 0], [0, 0, 1], [-1e-3, 1e-20, 0], [1e-4, 0, 0], [0.01, 1e-9, 0]])
    following, slopes = system.linearize(empty)
    assert np.isfinite(slopes).all()
    assert following == pytest.approx(system.integrate(empty), abs=5e-3)


def test_a_solution_that_blows_up_is_reported():
    with pytest.raises(bo.SolveError, match="step from row 1"):
        ode(lambda a, u: {"a": u * a**2}, "a", 0.7).simulate({"a": 1}, pd.DataFrame({"u": [1, 1, 1]}))


def test_algebraic_variables_match_an_integrator_with_a_root_finder():
    def rates(_, x):
        return [1.5 - valve_flow(x[0]), valve_flow(x[0]) - x[1]]

    exact = solve_ivp(rates, (0, 2), [4, 0], t_eval=np.arange(5) / 2, rtol=1e-10, atol=1e-12).y
    run = VALVE.simulate({"a": 4, "b": 0}, pd.DataFrame({"u": [1.5] * 5}))
    assert run[["a", "b"]].to_numpy() == pytest.approx(exact.T, abs=1e-6)
    assert run["F"].tolist() == pytest.approx([valve_flow(a) for a in exact[0]], abs=1e-6)


def test_bounds_choose_the_root_which_is_followed_past_them_to_its_end():
    system = ode(lambda a, q, u: {"a": u - q, "q": q**2 == a}, "a", 1, algebraic={"q": (-1.5, 0)})
    rates = system.compiled.rates(np.array([[1, 0], [9, 0], [-1, 0.0]]))
    assert rates.ravel() == pytest.approx([1, 3, np.nan], nan_ok=True)


def held_valve():
    held = Formula.trace(lambda a, u, k, w: {"k": k * pyo.exp(w * a - u)}, [*VALVE.names, "w"])
    return VALVE.with_formula(VALVE.formula, {"w": 0.1}, held=held)


@pytest.mark.parametrize(
    "system",
    [
        ode(tanks, "ab", 0.4, elements=3),
        ode(lambda a, u, n: {"a": u - a**n}, "a", 1, parameters={"n": 1.5}),
        bo.System(tanks, states=dict.fromkeys("ab"), inputs={"u": None}, dt=1),
        VALVE,
        held_valve(),
    ],
    ids=["elements", "learned order", "discrete", "algebraic", "held"],
)
def test_slopes_match_central_differences(system):
    values = np.random.default_rng(0).uniform(0.5, 2, (4, len(system.names)))
    shifts = 1e-5 * np.eye(values.shape[1])
    for function in (system.linearize, system.measure):
        differences = [(function(values + shift)[0] - function(values - shift)[0]) / 2e-5 for shift in shifts]
        assert function(values)[1] == pytest.approx(np.stack(differences, axis=-1), abs=1e-5)
    assert pickle.loads(pickle.dumps(system)).advance(values) == pytest.approx(system.linearize(values)[0])


def test_a_held_parameter_is_set_at_the_start_of_the_step():
    expected = VALVE.advance(np.array([[2, 1, 0.5, 0.7 * np.exp(-0.3)]]))
    assert held_valve().advance(np.array([[2, 1, 0.5, 0.7, 0.1]])) == pytest.approx(expected)


def test_algebraic_variables_on_symbols_and_in_a_block():
    symbols = ca.SX.sym("values", 4)
    explicit = ca.Function("explicit", [symbols], list(VALVE.compiled.explicit(symbols)))
    assert float(explicit([5, 0, 1, 0.2])[1]) == pytest.approx(valve_flow(5, 0.2))

    m = pyo.ConcreteModel()
    m.a, xp = pyo.Var(initialize=1.0), BlockAlgebra(m)
    flow = VALVE.evaluate(VALVE.trace(lambda F: F, role="flow"), objects([m.a, 0.0, 1.0, 0.7])[None], xp)[""][
        0
    ]
    xp.initialize()
    assert pyo.value(flow) == pytest.approx(valve_flow(1))
    m.cost = pyo.Objective(expr=(flow - 2) ** 2)
    pyo.SolverFactory("bhmopt_ipopt").solve(m)
    assert m.a.value == pytest.approx(0.7 * 2 + 8)


def test_dead_time_and_sensors_in_a_simulation_and_its_mismatch():
    options = {"measurements": lambda x: {"y": x, "twice": 2 * x}, "delays": {"u": 2}}
    system = bo.System(lambda x, u: {"x": x + u}, states={"x": None}, inputs={"u": None}, dt=1, **options)
    log = pd.DataFrame({"u": [0.0, 1, 0, 0, 0, 0]})
    run = system.simulate({"x": 0}, log)
    assert run["twice"].tolist() == [0, 0, 0, 0, 2, 2]
    assert system.mismatch(log.assign(y=run["y"]))[1]["x"].tolist() == [0, 0, 0]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"measurements": lambda a: a}, "dict by sensor"),
        ({"measurements": ["c"]}, "list of states"),
        ({"measurements": lambda a: {"u": a}}, "'u' cannot be a measurement"),
        ({"rate_limits": {"a": 1}}, "none of 'u'"),
        ({"rate_limits": {"u": -1}}, "rate_limits"),
        ({"delays": {"u": -1.5}}, "in steps"),
        ({"algebraic": {"q": 1}}, "an equation for 'q'"),
    ],
)
def test_bad_declarations_are_refused(options, message):
    with pytest.raises(bo.BhmoptError, match=message):
        ode(tanks, "ab", 1, **options)


def test_a_higher_index_is_refused():
    with pytest.raises(bo.ModelError, match=r"'q'.*index above 1"):
        ode(lambda a, b, q, u: {"a": u - q, "b": q, "q": a == b}, "ab", 1, algebraic={"q": 0})
