"""The controller on fixed scenarios, against closed forms and other tools."""

import copy

import numpy as np
import pandas as pd
import pyomo.environ as pyo
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.optimize import linprog

import bhmopt as bo
from models import plasma_jet_plant as jet
from tests.control.helpers import JET, JET_SCENARIOS, JET_TREE, known, scalar_system, tank_plant

TWO_BRANCHES = bo.FixedScenarios(pd.DataFrame({"x": [-0.2, 1.0]}), probabilities=[0.9, 0.1])


def tracking(system=None, mismatch=None, **options):
    defaults = {"horizon": 3, "move_penalty": 0} | dict.fromkeys(
        ["stage_cost", "terminal_cost"], lambda x: (x - 1) ** 2
    )
    return bo.ScenarioTreeMPC(system or scalar_system(), mismatch, **defaults | options)


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(("case", "tolerance"), [("jet", 1e-5), ("reactor", 1e-4)])
def test_inputs_match_do_mpc(case, tolerance):
    from benchmarks import control

    setting = control.jet_case(5, 2, 8) if case == "jet" else control.reactor_case(collocation_points=2)
    if case == "reactor":
        setting |= {"steps": 3, "table": setting["table"][:1], "tree": setting["tree"] | {"horizon": 6}}
    assert control.race(**setting)[2] < tolerance


def test_unequal_probabilities_give_the_hand_derived_optimum():
    # The second input undoes each branch's first error but for a third of it, so
    # min u² + E[(u + w − 1)²] + E[v² + (½(u + w) + v + w′ − 1)²] is linear in u, with E[w] = m.
    m = 0.9 * -0.2 + 0.1
    expected = (2 * (1 - m) + 0.5 * (1 - 1.5 * m)) / 4.25
    mpc = tracking(
        None, TWO_BRANCHES, horizon=2, robust_horizon=2, stage_cost=lambda x, u: (x - 1) ** 2 + u**2
    )
    assert mpc.step({"x": 0}).inputs["u"] == pytest.approx(expected, abs=1e-7)
    assert mpc.plan["probability"].tolist() == pytest.approx([1, 0.9, 0.1, 0.81, 0.09, 0.09, 0.01])


@pytest.mark.parametrize("mismatch", [bo.FixedScenarios({"x": [0, 0, 0]}), known(["x"], {"x": 0.0})])
def test_no_spread_is_nominal_mpc(mismatch):
    options = {"stage_cost": lambda x, u: (x - 1) ** 2 + u**2, "move_penalty": 2.0}
    runs = [
        bo.simulate(tracking(None, m, **options), tank_plant, {"x": -3}, steps=6) for m in (mismatch, None)
    ]
    assert runs[0]["u"].to_numpy() == pytest.approx(runs[1]["u"].to_numpy(), abs=1e-6)


def test_move_penalty_is_in_the_costs_units():
    mpc = tracking(horizon=1, move_penalty=16.0)
    assert mpc.step({"x": 0}, applied={"u": -0.5}).inputs["u"] == pytest.approx(0.25)
    mpc.reset()
    assert mpc.step({"x": 0}).inputs["u"] == pytest.approx(1)
    mpc.reset(history=pd.DataFrame({"x": [0], "u": [2]}))
    assert mpc.step({"x": 0}).inputs["u"] == pytest.approx(1.5)


@pytest.mark.parametrize(("cost", "x", "u"), [(1e9, 1, 1), (1e-9, 1, 1), (1, 1e6, 1e-5), (1e-6, 1e-7, 1e4)])
def test_units_do_not_change_the_answer(cost, x, u):
    def run(cost, x_unit, u_unit):
        system = bo.System(
            lambda x, u: {"x": 0.5 * x + u * x_unit / u_unit},
            states={"x": (None, 0.9 * x_unit)},
            inputs={"u": (-0.3 * u_unit, 0.5 * u_unit)},
            dt=1,
        )
        scenarios = bo.FixedScenarios({"x": [-0.1 * x_unit, 0.1 * x_unit]})
        mpc = bo.ScenarioTreeMPC(
            system, scenarios, horizon=4, stage_cost=lambda x: cost * (x / x_unit - 1) ** 2
        )
        return [mpc.step({"x": x * x_unit}).inputs["u"] / u_unit for x in (3, 1.2, 0.7, -1, 1.5)]

    assert run(cost, x, u) == pytest.approx(run(1, 1, 1), abs=1e-6)


def test_a_limit_that_cannot_hold_is_named_with_its_least_violation():
    mpc = tracking(scalar_system((None, 1)), TWO_BRANCHES, stage_cost=lambda x: 1e12 * (x - 50) ** 2)
    step = mpc.step({"x": 14})
    assert (step.ok, step.status, step.inputs["u"]) == (False, "limit violated", pytest.approx(-2))
    assert [(v.name, v.stage) for v in step.violations] == [("x", 1), ("x", 2)]
    assert [v.amount for v in step.violations] == pytest.approx([5, 1])
    assert "'x' is beyond its limit by 5 at stage 1" in step.message
    assert mpc.step({"x": 2}).ok


def test_a_limit_holds_however_weakly_the_input_acts_on_it():
    system = bo.System(
        lambda x, y, u: {"x": u, "y": 1e-5 * u + y},
        states={"x": None, "y": (None, 0)},
        inputs={"u": (-2, 2)},
        dt=1,
    )
    step = tracking(system, bo.FixedScenarios({"y": [0, -1]}), horizon=1).step({"x": 0, "y": 0})
    assert (step.ok, step.inputs["u"]) == (True, pytest.approx(0, abs=1e-3))


@settings(derandomize=True, max_examples=25, deadline=None)
@given(st.integers(0, 10_000))
def test_random_linear_problems_match_a_linear_program(seed):
    rng = np.random.default_rng(seed)
    A, B, price = (
        rng.normal(0, 0.5, (2, 2)),
        rng.normal(0, 1, (2, 2)),
        rng.normal(0, 1, 2) * 10.0 ** rng.integers(-6, 7),
    )
    system = bo.System(
        lambda a, b, u, v: {
            name: sum(c * z for c, z in zip(row, (a, b, u, v), strict=True))
            for name, row in zip("ab", np.c_[A, B].tolist(), strict=True)
        },
        states=dict.fromkeys("ab", (-1, 1)),
        inputs=dict.fromkeys("uv", (-1, 1)),
        dt=1,
    )
    mpc = bo.ScenarioTreeMPC(
        system, horizon=2, terminal_cost=lambda a, b: price[0] * a + price[1] * b, move_penalty=0
    )
    effect = np.block([[B, 0 * B], [A @ B, B]])
    for x in rng.normal(0, 1.5, (5, 2)):
        drift, size = np.r_[A @ x, A @ A @ x], np.abs(price).sum()
        best = linprog(
            price @ effect[2:] / size, np.r_[effect, -effect], np.r_[1 - drift, 1 + drift], bounds=(-1, 1)
        )
        step = mpc.step(dict(zip("ab", x, strict=True)))
        assert step.status == ("optimal" if best.success else "limit violated")
        if best.success:
            assert step.cost / size == pytest.approx(best.fun + price @ drift[2:] / size, abs=1e-5)


@pytest.mark.parametrize(
    "cost",
    [
        lambda x: abs(x - 1),
        lambda x: 1e6 * (abs(x - 1) / 2 + 0.35 * x),
        lambda x: bo.maximum(x - 1, 0) * 3 - x,
        lambda x: 0.1 * x - bo.minimum(x, 1),
    ],
)
def test_costs_with_kinks_find_the_branches_quantile(cost):
    scenarios = bo.FixedScenarios({"x": [-0.2, 0.2, 1.0]}, probabilities=[0.3, 0.5, 0.2])
    mpc = tracking(None, scenarios, stage_cost=None, terminal_cost=cost, horizon=1)
    for x in (0.0, 1.0):
        step = mpc.step({"x": x})
        best = min(
            np.linspace(-2, 2, 41),
            key=lambda u, x=x: scenarios.probabilities @ cost(0.5 * x + u + scenarios.table["x"]),
        )
        assert (step.ok, step.inputs["u"]) == (True, pytest.approx(best, abs=1e-6))


def test_path_and_terminal_constraints():
    mpc = tracking(
        constraints=lambda x, u: {"power": pyo.inequality(-1, u**2 + x, 0.49)},
        terminal_constraints=lambda x: x == 0.2,
    )
    step = mpc.step({"x": 0})
    assert (step.ok, step.inputs["u"] <= 0.7 + 1e-7) == (True, True)
    assert (mpc.plan["u"] ** 2 + mpc.plan["x"]).max() == pytest.approx(0.49, abs=1e-6)
    assert mpc.plan["x"].iloc[-1] == pytest.approx(0.2, abs=1e-6)
    assert mpc.step({"x": 2.49}).violations[0] == bo.control.planning.optimizer.Violation(
        "power", 0, pytest.approx(2, abs=0.3)
    )


def test_parameters_change_along_the_horizon_and_move_with_time():
    system = bo.System(
        lambda x, u, load: {"x": u + load},
        states={"x": (None, "top")},
        inputs={"u": ("least", 9)},
        dt=1,
        parameters={"load": 0, "top": 5, "least": -9},
    )
    costs = dict.fromkeys(["stage_cost", "terminal_cost"], lambda x, goal: (x - goal) ** 2)
    mpc = tracking(system, parameters={"goal": 1}, **costs)
    step = mpc.step({"x": 0}, parameters={"goal": [0, 2, 3, 4], "top": [9, 9, 2.5], "load": 0.5})
    assert mpc.plan["x"].tolist() == pytest.approx([0, 2, 2.5, 2.5], abs=1e-6)
    assert step.inputs["u"] == pytest.approx(1.5)
    assert mpc.step({"x": 2}).inputs["u"] == pytest.approx(2)
    assert mpc.step({"x": 2}, parameters={"goal": 0, "least": 1}).inputs["u"] == pytest.approx(1)
    assert mpc.step({"x": 2}, parameters={"least": 10}).status == "solve failed"
    mpc.reset()
    assert mpc.step({"x": 0}).inputs["u"] == pytest.approx(1)


@pytest.fixture(params=["small", "large"])
def either_factorisation(request, monkeypatch):
    if request.param == "large":
        monkeypatch.setattr("bhmopt.solver.repeated.newton._MOST_UNROLLED", 0)


def test_a_small_change_takes_two_newton_steps_to_a_fresh_controllers_answer(either_factorisation):
    def new():
        return tracking(stage_cost=lambda x, u: pyo.exp(x) - 2 * x + u**2, move_penalty=0)

    mpc = new()
    step = [mpc.step({"x": x}) for x in (0.5, 0.501, 0.502)][-1]
    assert [attempt.iterations for attempt in step.attempts] == [2]
    assert step.inputs == pytest.approx(new().step({"x": 0.502}).inputs, abs=1e-7)


@pytest.mark.parametrize("continuous", [False, True])
def test_a_plan_moves_on_with_its_forecast(continuous):
    def model(x, u):
        return {"x": u - 0.1 * x**2 + (0 if continuous else x)}

    def controller():
        system = bo.System(model, states={"x": (0, 4)}, inputs={"u": (0, 1)}, dt=1, continuous=continuous)
        return bo.ScenarioTreeMPC(
            system,
            horizon=16,
            stage_cost=lambda x, u, price: u - price * x,
            parameters={"price": 0},
            move_penalty=0.1,
        )

    mpc, state, iterations = controller(), {"x": 0.0}, []
    for due in range(12, 2, -1):
        forecast = {"price": 4.0 * (np.arange(17) == due)}
        step = mpc.step(state, parameters=forecast)
        iterations.append(sum(attempt.iterations for attempt in step.attempts))
        last, state = state, {"x": mpc.plan.x[1]}
        assert step.ok
    fresh = controller()
    fresh.step(last, parameters=forecast)
    assert fresh.plan.x[3] == pytest.approx(mpc.plan.x[3], abs=0.02)
    assert np.median(iterations) <= 4


def test_a_warm_start_does_not_follow_a_minimum_that_became_a_maximum(either_factorisation):
    mpc = tracking(horizon=1, terminal_cost=lambda x, hill: -hill * x**2, parameters={"hill": -1})
    for _ in range(2):
        assert mpc.step({"x": 0}).inputs["u"] == pytest.approx(0, abs=1e-6)
    assert abs(mpc.step({"x": 0.01}, parameters={"hill": 1}).inputs["u"]) == pytest.approx(2)


def test_failures_fall_back_on_the_plan_and_then_hold_its_last_input():
    mpc = tracking(stage_cost=lambda x, u: (x - 1) ** 2 + u**2)
    with pytest.raises(bo.SolveError, match="fallback="):
        mpc.step({"x": np.nan})
    mpc.step({"x": -2})
    planned = mpc.plan["u"].tolist()
    steps = [mpc.step({"x": bad}) for bad in (np.nan, None, np.inf)]
    assert [step.inputs["u"] for step in steps] == [planned[1], planned[2], planned[2]]
    assert {(step.ok, step.status) for step in steps} == {(False, "bad measurement")}
    assert mpc.step({"x": -2}).inputs["u"] == pytest.approx(planned[0])


def test_a_given_fallback_is_used_when_the_model_has_no_value():
    system = bo.System(lambda x, u: {"x": pyo.log(x) + u}, states={"x": None}, inputs={"u": (0, 2)}, dt=1)
    mpc = tracking(system, fallback={"u": 0.3})
    assert [(s.status, s.inputs["u"]) for s in map(mpc.step, [{"x": -1}, {"x": 1.5}, {"x": -1}])] == [
        ("solve failed", 0.3),
        ("optimal", pytest.approx(1 - np.log(1.5), abs=1e-3)),
        ("solve failed", 0.3),
    ]


def test_changes_to_the_pyomo_model_take_effect():
    mpc = tracking()
    m = mpc.model
    first = m.input[0, "u"]

    def chosen():
        step = mpc.step({"x": 0})
        assert step.inputs["u"] == first.value
        return pytest.approx(first.value, abs=1e-6)

    assert chosen() == 1
    m.cap = pyo.Param(initialize=0.4, mutable=True)
    m.extra = pyo.ConstraintList()
    m.extra.add(first <= m.cap)
    assert chosen() == 0.4
    m.cap = 0.6
    assert chosen() == 0.6
    m.extra.add(m.state[1, "x"] <= 0.5)
    assert chosen() == 0.5
    m.extra.deactivate()
    first.setub(0.8)
    assert chosen() == 0.8
    first.fix(0.1)
    assert chosen() == 0.1
    assert copy.deepcopy(mpc).step({"x": 0}).inputs["u"] == 0.1


def _matches_the_default(solver):
    def inputs(**options):
        mpc = bo.ScenarioTreeMPC(JET, bo.FixedScenarios(JET_SCENARIOS), **JET_TREE, **options)
        states = [jet.START, jet.START | {"Ts": 41.5}, jet.START | {"Ts": 60, "dose": 1.4}]
        steps = [mpc.step(state, applied={"P": 4, "q": 3}) for state in states]
        assert [step.status for step in steps] == ["optimal", "optimal", "limit violated"]
        return np.array([list(step.inputs.values()) for step in steps])

    assert inputs(solver=solver) == pytest.approx(inputs(), abs=0.01)


@pytest.mark.parametrize("name", ["ipopt", "ipopt_v2"])
def test_the_stock_ipopt_solves_the_tree(name, ipopt_executable):
    _matches_the_default(pyo.SolverFactory(name, executable=ipopt_executable))


def test_solvers_by_name_and_from_idaes():
    from idaes.core.solvers import get_solver

    _matches_the_default("bhmopt_ipopt")
    with bo.use_as_ipopt():
        _matches_the_default(get_solver())


def test_a_solver_that_crashes_gives_the_fallback():
    class Crashing:
        def solve(self, model):
            raise OSError("no licence")

    step = tracking(solver=Crashing(), fallback={"u": 0}).step({"x": 0})
    assert (step.status, "no licence" in step.message) == ("solve failed", True)


def test_too_coarse_a_collocation_is_refined_or_else_reported():
    def spring(**options):
        states, inputs = {"x": None, "v": None}, {"u": (-1, 1)}
        rates = lambda x, v, u: {"x": v, "v": u - 100 * x}  # noqa: E731
        return tracking(bo.System(rates, states=states, inputs=inputs, dt=1, continuous=True, **options))

    with pytest.warns(UserWarning, match="elements="):
        spring(elements=1).step({"x": 1, "v": 0})
    mpc = spring()
    rest = mpc.step({"x": 1, "v": 0}).inputs["u"] / 100
    assert mpc.plan["x"][1] == pytest.approx(rest + (1 - rest) * np.cos(10), abs=0.01)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"horizon": 0}, bo.ModelError, "horizon"),
        ({"robust_horizon": 4}, bo.ModelError, "robust_horizon"),
        ({"horizon": 60, "robust_horizon": 40}, bo.LimitError, "5,000"),
        ({"stage_cost": lambda y: y}, bo.ModelError, "'y'"),
        ({"terminal_cost": lambda u: u}, bo.ModelError, "'u'"),
        ({"stage_cost": None, "terminal_cost": None}, bo.ModelError, "stage_cost"),
        ({"constraints": lambda x: x}, bo.ModelError, "inequality"),
        ({"fallback": {"u": 3}}, bo.ModelError, "outside"),
        ({"move_penalty": -1}, bo.ModelError, "move_penalty"),
        ({"treatment": "melted"}, bo.ModelError, "'frozen'"),
        ({"risk": 0.1}, bo.ModelError, "'risk'"),
        ({"solver": "no_such_solver"}, bo.SolveError, "no_such_solver"),
    ],
)
def test_bad_options_are_refused(options, error, message):
    with pytest.raises(error, match=message):
        tracking(None, TWO_BRANCHES, **options)


def test_bad_values_are_refused_and_change_nothing():
    mpc = tracking(parameters={"goal": 1}, terminal_cost=lambda x, goal: (x - goal) ** 2, horizon=1)
    for state, parameters in [
        ({}, None),
        ({"x": "hot"}, None),
        ({"x": 0}, {"goal": 2, "gaol": 1}),
        ({"x": 0}, {"goal": [1] * 5}),
    ]:
        with pytest.raises(bo.DataError):
            mpc.step(state, parameters=parameters)
    assert mpc.step({"x": 0}).inputs["u"] == pytest.approx(1)
    for probabilities in ([0.5, 0.6], [1.0], [1.5, -0.5]):
        with pytest.raises(bo.DataError, match="probabilities"):
            bo.FixedScenarios({"x": [0, 1]}, probabilities=probabilities)
