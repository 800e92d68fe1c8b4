"""Every component of a Pyomo.DAE model is read, left out as the manual says, or refused by name."""

from io import StringIO

import numpy as np
import pandas as pd
import pyomo.environ as pyo
import pytest
from pyomo.dae import ContinuousSet, DerivativeVar, Integral

import bhmopt as bo
from tests.dynamics import reactors

TANK = {"states": {"h": "h"}, "inputs": {"q": "q"}, "dt": 1}
Skip = pyo.Constraint.Skip
each_grid = pytest.mark.parametrize("times", [(0, 10), range(11)], ids=["ends", "eleven"])


def tank(times=(0, 10), feed=lambda m, t: 0, **components):
    """h' = q + feed − 0.2 h. Each keyword makes a component, and `then` changes the finished model."""
    m = pyo.ConcreteModel()
    m.t = ContinuousSet(initialize=times)
    m.h = pyo.Var(m.t, bounds=(0, 6), initialize=3)
    m.q = pyo.Var(m.t, bounds=(0, 2), initialize=0.5)
    m.dh = DerivativeVar(m.h)
    then = components.pop("then", lambda m: None)
    for name, make in components.items():
        m.add_component(name, make(m))
    m.balance = pyo.Constraint(m.t, rule=lambda m, t: m.dh[t] == m.q[t] + feed(m, t) - 0.2 * m.h[t])
    then(m)
    return m


def holds(expression):
    return lambda m: pyo.Constraint(expr=expression(m))


def rule(function):
    return lambda m: pyo.Constraint(m.t, rule=function)


def constant(value):
    return lambda m: pyo.Param(initialize=value, mutable=True)


def timed(**options):
    return lambda m: pyo.Var(m.t, **options)


def from_d(m, t):
    return m.d[t]


def used(m):
    return Integral(m.t, wrt=m.t, rule=lambda m, t: m.q[t])


def at(system, formula, *values):
    return {name: float(value) for name, value in system.evaluate(formula, np.array(values, float)).items()}


REFUSED = {
    "a narrow pulse": ({"feed": lambda m, t: float(3.1 < t < 3.3)}, r"'balance\[\*\]' changes with time"),
    "a period of the grid": ({"feed": lambda m, t: float(round(6 * t, 9) % 1 > 0.5)}, "changes with time"),
    "data at the start": (
        {"d": lambda m: pyo.Param(m.t, initialize=lambda m, t: float(t == 0)), "feed": from_d},
        r"'balance\[\*\]'",
    ),
    "a fixed Var that steps": (
        {"d": timed(), "feed": from_d, "then": lambda m: [m.d[t].fix(float(t > 5)) for t in m.t]},
        r"reads 'd\[\*\]', which changes with time",
    ),
    "a default that differs": (
        {
            "d": lambda m: pyo.Param(m.t, initialize=dict.fromkeys(m.t, 1), default=0, mutable=True),
            "feed": from_d,
        },
        r"'d\[\*\]', which changes",
    ),
    "a late limit": ({"cap": rule(lambda m, t: m.h[t] <= 4 if t > 5 else Skip)}, r"'cap\[\*\]'.*only some"),
    "a moving bound": (
        {"d": timed(bounds=lambda m, t: (0, 1 + t)), "copy": rule(lambda m, t: m.d[t] == m.h[t])},
        r"upper bound of 'd\[\*\]' changes",
    ),
    "a budget": ({"used": used, "budget": holds(lambda m: m.used <= 5)}, "'budget'.*Integral"),
    "a bounded total": (
        {"used": used, "total": lambda m: pyo.Var(bounds=(0, 5)), "sum": holds(lambda m: m.total == m.used)},
        "'sum'.*add a state",
    ),
    "a sum": ({"budget": holds(lambda m: sum(m.q.values()) <= 5)}, "'budget'.*add a state"),
    "a move": (
        {"move": rule(lambda m, t: m.q[t] - m.q[m.t.prev(t)] <= 0.1 if t else Skip)},
        r"'move\[\*\]'.*rate_limits=",
    ),
    "an input's rate": ({"dq": lambda m: DerivativeVar(m.q, bounds=(-1, 1))}, "'dq'.*rate_limits="),
    "one value for all times": (
        {"v": lambda m: pyo.Var(), "same": rule(lambda m, t: m.v == m.q[t])},
        "'v', which is not indexed by time",
    ),
    "a broken limit on data": ({"k": constant(2), "most": holds(lambda m: m.k <= 1)}, "'most'.*only fixed"),
    "a set of type 1": ({"sos": lambda m: pyo.SOSConstraint(var=m.q, sos=1)}, "'sos'"),
    "a discrete state": ({"then": lambda m: setattr(m.h, "domain", pyo.Integers)}, "state 'h'.*discrete"),
    "a discrete variable": ({"d": timed(domain=pyo.Binary), "feed": from_d}, r"'d\[\*\]' is discrete"),
    "two starts": (
        {"start": holds(lambda m: m.h[0] == 2), "then": lambda m: m.h[0].fix(1)},
        "'start' contra",
    ),
    "a start beyond the bounds": ({"start": holds(lambda m: m.h[0] == 7)}, "No start within the bounds"),
}


@each_grid
@pytest.mark.parametrize("case", REFUSED)
def test_what_a_system_cannot_hold_is_refused_by_name(case, times):
    components, message = REFUSED[case]
    with pytest.raises(bo.ModelError, match=message):
        bo.System.from_pyomo(tank(times, **components), **TANK)


@pytest.mark.parametrize(
    ("components", "message"),
    [
        ({"cap": holds(lambda m: m.h[5] <= 2)}, "'cap'.*only some"),
        ({"then": lambda m: m.h[5].setub(2)}, r"upper bound of 'h\[\*\]'"),
        ({"then": lambda m: m.h[5].fix(2)}, r"'h\[5\]' is fixed"),
        ({"then": lambda m: m.q.fix(), "feed": lambda m, t: m.q[max(t - 5, 0)]}, "delays="),
    ],
)
@pytest.mark.parametrize("times", [(0, 5, 10), range(11)])
def test_a_condition_in_between_is_refused(components, message, times):
    with pytest.raises(bo.ModelError, match=message):
        bo.System.from_pyomo(tank(times, **components), **TANK)


LEFT_OUT = {
    "end bounds": {"then": lambda m: (m.h[10].setlb(1.9), m.q[10].setub(0.1))},
    "a fixed end": {"then": lambda m: m.h[10].fix(1)},
    "equal ends": {"ends": lambda m: pyo.ConstraintList(rule=[m.h[0] == 3, m.h[10] == 3])},
    "a cycle": {"cycle": holds(lambda m: m.h[0] == m.h[10])},
    "a cost": {
        "used": used,
        "cost": lambda m: pyo.Var(range(2)),
        "sum": holds(lambda m: m.cost[0] == m.used),
        "price": holds(lambda m: m.cost[1] == 3 * m.cost[0]),
    },
    "a block that is off": {
        "part": lambda m: pyo.Block(
            m.t, rule=lambda b, t: b.add_component("c", pyo.Constraint(expr=m.h[t] <= t))
        ),
        "then": lambda m: [block.deactivate() for block in m.part.values()],
    },
    "data that the model does not read": {
        "goal": lambda m: pyo.Param(m.t, default=lambda m, t: t, mutable=True)
    },
    "data at its own times only": {
        "d": lambda m: pyo.Param(m.t, initialize=dict.fromkeys(m.t, 0)),
        "feed": from_d,
    },
    "an Expression set by hand": {
        "d": lambda m: pyo.Expression(m.t),
        "feed": from_d,
        "then": lambda m: [m.d[t].set_value(0) for t in m.t],
    },
}


@each_grid
@pytest.mark.parametrize("case", LEFT_OUT)
def test_ends_costs_and_idle_parts_leave_the_plain_tank_and_the_model_as_it_was(case, times, capfd):
    m, before, after = tank(times, **LEFT_OUT[case]), StringIO(), StringIO()
    m.pprint(before)
    system = bo.System.from_pyomo(m, **TANK)
    m.pprint(after)
    assert (system.states, system.inputs) == ({"h": (0, 6)}, {"q": (0, 2)})
    assert not system.constraints.results
    assert at(system, system.formula, 5, 2) == pytest.approx({"h": 1})
    assert after.getvalue() == before.getvalue()
    assert capfd.readouterr() == ("", "")


@each_grid
def test_each_condition_that_is_left_out_is_named(times):
    def then(m):
        m.h[0].setlb(1)
        m.h[10].setub(2)
        m.q[10].fix(0)

    model = tank(
        times,
        lambda m, t: m.k,
        k=lambda m: pyo.Var(bounds=(None, 5), initialize=1),
        small=holds(lambda m: m.k**2 <= 9),
        gentle=holds(lambda m: m.q[0] <= 1),
        full=holds(lambda m: m.h[10] >= 1.5),
        cycle=holds(lambda m: m.h[0] == m.h[10]),
        start=holds(lambda m: m.h[0] == 2),
        then=then,
    )
    system = bo.System.from_pyomo(model, **TANK, parameters={"k": "k"})
    assert system.left_out == {
        **dict.fromkeys(["the upper bound of k", "small"], "parameters"),
        **dict.fromkeys(["the lower bound of h[0]", "gentle"], "start"),
        **dict.fromkeys(["the upper bound of h[10]", "the fixed value of q[10]", "full", "cycle"], "end"),
    }
    assert "end: full" in str(system)
    with pytest.warns(UserWarning, match="does not hold.*'full'"):
        bo.ScenarioTreeMPC(system, horizon=2, stage_cost=lambda q: q)
    assert not bo.System.from_pyomo(tank(times, then=lambda m: m.q.fix()), **TANK).left_out


@each_grid
def test_limits_come_from_domains_moving_bounds_rates_and_ranges(times):
    def then(m):
        m.h.domain = pyo.NonNegativeReals
        m.h.setlb(m.floor)
        m.dh[:].setub(0.5)
        m.band = pyo.ConstraintList(rule=[(1, m.h[t] + m.q[t], 7) for t in m.t])

    model = tank(
        times,
        lambda m, t: m.share[t],
        floor=constant(1),
        share=lambda m: pyo.Param(m.t, within=pyo.UnitInterval, default=0.5, mutable=True),
        then=then,
    )
    paths = TANK | {"inputs": {"q": "q", "share": "share"}, "parameters": {"floor": "floor"}}
    system = bo.System.from_pyomo(model, **paths)
    assert (system.states, system.inputs) == ({"h": (0, 6)}, {"q": (0, 2), "share": (0, 1)})
    assert at(system, system.constraints.margin(), 5, 1.5, 0.25, 2) == pytest.approx(
        {
            "band[1]": -5.5,
            "band[1], upper side": -0.5,
            "the lower bound of h[*]": -3,
            "the upper bound of dh[*]": 0.25,
        }
    )


@each_grid
def test_what_varies_is_read_once_it_is_named(times):
    model = tank(times, from_d, d=lambda m: pyo.Param(m.t, default=lambda m, t: float(t < 5), mutable=True))
    system = bo.System.from_pyomo(model, **TANK, parameters={"d": "d"})
    run = system.simulate({"h": 5}, pd.DataFrame({"q": 0.0, "d": [1, 1, 0, 0]}))
    assert run["h"].tolist() == pytest.approx([5, 5, 5, 5 * np.exp(-0.2)])


@each_grid
def test_a_batch_with_no_input_reads_its_fixed_start_as_a_number(times):
    def then(m):
        m.q.fix(0)
        m.h[0].fix(4)
        m.gone = pyo.Expression(m.t, rule=lambda m, t: m.h[0] - m.h[t])

    model = tank(times, x=timed(), conversion=rule(lambda m, t: m.x[t] == 1 - m.h[t] / m.h[0]), then=then)
    system = bo.System.from_pyomo(model, states={"h": "h"}, measurements={"x": "x", "gone": "gone"}, dt=1)
    assert at(system, system.measurement_formula, 1) == pytest.approx({"x": 0.75, "gone": 3})
    assert (system.initial, system.known_starts) == ({"h": 4}, ("h",))


@pytest.mark.parametrize(
    ("sensor", "message"),
    [
        (lambda m: pyo.Expression(m.t, rule=lambda m, t: m.h[t] + float(2 < t < 3)), "changes with time"),
        (lambda m: pyo.Expression(expr=m.h[10]), "another time"),
        (lambda m: pyo.Expression(m.t, rule=lambda m, t: m.h[t] + m.used), "Integral"),
    ],
)
def test_a_measurement_is_the_same_at_every_time(sensor, message):
    with pytest.raises(bo.ModelError, match=f"measurement 'y'.*{message}"):
        bo.System.from_pyomo(tank(used=used, y=sensor), **TANK, measurements={"y": "y"})


@each_grid
@pytest.mark.parametrize("ends", [{0: (0, 9), 10: (0, 9)}, {0: (1, 1), 10: (2, 2)}])
def test_a_rule_may_give_other_bounds_at_the_ends(ends, times):
    model = tank(times, from_d, d=timed(bounds=lambda m, t: ends.get(t, (0, 3))))
    assert bo.System.from_pyomo(model, **TANK | {"inputs": {"q": "q", "d": "d"}}).inputs["d"] == (0, 3)


def test_a_limit_over_a_part_of_the_time_set_lasts(capfd):
    model = tank(cap=lambda m: pyo.Constraint(m.t - {0}, rule=lambda m, t: m.h[t] <= 4))
    system = bo.System.from_pyomo(model, **TANK)
    assert at(system, system.constraints.margin(), 5, 1) == {"cap[*]": 1}
    assert capfd.readouterr() == ("", "")


def test_idaes_pi_controller_starts_its_integral_where_the_duty_is_as_given():
    from idaes.models.control.controller import ControllerType, PIDController

    m = reactors.idaes_model()
    unit = m.fs.tank
    m.fs.pi = pi = PIDController(
        process_var=unit.outlet.temperature, manipulated_var=unit.heat_duty, controller_type=ControllerType.PI
    )
    for variable, value in [(pi.gain_p, 100), (pi.gain_i, 10), (pi.setpoint, 305), (pi.mv_ref, 0)]:
        variable.fix(value)
    unit.heat_duty[0].fix(50)
    unit.outlet.temperature[0].fix(303)
    states = reactors.IDAES_PATHS["states"] | {"integral": "fs.pi.mv_integral_component"}
    system = bo.System.from_pyomo(m, states=states, inputs={"flow": "fs.tank.inlet.flow_vol"}, dt=1)
    assert system.initial["integral"] == pytest.approx(50 - 100 * 2)
    assert system.known_starts == ("T", "integral")


def test_a_steady_start_is_known_only_if_its_input_is():
    free = bo.System.from_pyomo(tank(then=lambda m: m.dh[0].fix(0)), **TANK)
    fixed = bo.System.from_pyomo(tank(then=lambda m: (m.dh[0].fix(0), m.q[0].fix(1))), **TANK)
    assert (free.initial["h"], fixed.initial["h"]) == pytest.approx((2.5, 5))
    assert (free.known_starts, fixed.known_starts) == ((), ("h",))


def test_a_parameter_that_only_sets_the_start_is_refused():
    model = tank(h0=constant(1), start=holds(lambda m: m.h[0] == m.h0))
    with pytest.raises(bo.ModelError, match="'h0' is only in the initial conditions"):
        bo.System.from_pyomo(model, **TANK, parameters={"h0": "h0"})


def test_a_parameter_that_only_prices_the_flow_is_kept():
    model = tank(price=constant(2), bill=timed(), pay=rule(lambda m, t: m.bill[t] == m.price * m.q[t]))
    assert bo.System.from_pyomo(model, **TANK, parameters={"price": "price"}).parameters == {"price": 2}


def test_a_scaled_idaes_tank_starts_where_idaes_puts_its_steady_state():
    from idaes.core.util.scaling import constraint_scaling_transform

    m = reactors.idaes_model()
    m.fs.tank.inlet.flow_vol.fix(2e-4)
    m.fs.tank.heat_duty.fix(500)
    m.fs.fix_initial_conditions("steady-state")
    for constraint in m.component_data_objects(pyo.Constraint):
        constraint_scaling_transform(constraint, 0.01)
    system = bo.System.from_pyomo(m, **reactors.IDAES_PATHS, dt=reactors.DT)
    start = {name: system.initial[name] for name in reactors.START}
    rates = reactors.rates(**start, flow=2e-4, duty=500, **reactors.PARAMETERS)
    assert list(rates.values()) == pytest.approx([0, 0, 0], abs=1e-6)
    assert system.known_starts == tuple(system.states)


def test_an_integer_input_is_stepped_if_it_has_bounds():
    def pumps(domain, most):
        m = tank()
        m.q.domain = domain
        m.q.setub(most)
        return bo.System.from_pyomo(m, **TANK)

    assert pumps(pyo.Binary, None).levels == {"q": (0, 1)}
    assert pumps(pyo.Integers, 3.5).levels == {"q": (0, 1, 2, 3)}
    with pytest.raises(bo.ModelError, match="'q' has the discrete domain"):
        pumps(pyo.Integers, None)
