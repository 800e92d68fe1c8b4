"""A random Pyomo.DAE model is read as Pyomo's own discretisation solves it, or else it is refused."""

import numpy as np
import pandas as pd
import pyomo.environ as pyo
import pytest
from pyomo.dae import ContinuousSet, DerivativeVar

import bhmopt as bo

END, FLOW = 4, 0.6
GRIDS = [(0, END), (0, 2, END), tuple(range(END + 1))]
#: Each aspect's forms that say the same at every time, and then those that a System cannot hold.
FORMS = {
    "feed": (["number", "param", "mutable", "fixed", "expression"], ["pulse", "ramp", "schedule", "stepped"]),
    "balance": (["rule", "skips the start", "list", "blocks", "scaled"], ["switched off"]),
    "cap": (
        ["declared", "set", "rule", "list", "plain index", "terminal", "off"],
        ["late", "falling", "midway"],
    ),
    "start": (["fixed", "equation", "fixed Var", "outflow", "steady", "coupled", "bounds"], []),
}


class Tanks:
    """Two tanks in series, each aspect in a random form. At most one form changes with time."""

    def __init__(self, seed):
        rng = np.random.default_rng(seed)
        self.form = {aspect: rng.choice(lasting) for aspect, (lasting, _) in FORMS.items()}
        self.changes = rng.random() < 0.3
        if self.changes:
            aspect = rng.choice(["feed", "feed", "balance", "cap", "cap"])
            self.form[aspect] = rng.choice(FORMS[aspect][1])
        if self.form["feed"] == "pulse" and self.form["balance"] == "list":
            self.form["balance"] = "rule"  # a list has only the grid's times, which the pulse misses
        by_hand = {"switched off", "midway"} & set(self.form.values())  # these need the time 2
        self.grid = GRIDS[rng.integers(bool(by_hand), 3)]
        self.domain = [pyo.Reals, pyo.NonNegativeReals][rng.integers(2)]
        self.feed, self.valve, self.level = rng.uniform([0.1, 0.5, 1], [0.5, 1, 2]).tolist()
        self.cap = float(rng.uniform(7, 9))

    def build(self, discretise=False):
        """What is done time by time comes after the discretisation, as Pyomo needs."""
        m = pyo.ConcreteModel()
        m.t = ContinuousSet(initialize=self.grid)
        cap = {"declared": lambda t: self.cap, "falling": lambda t: self.cap - t / 4}.get(self.form["cap"])
        m.a = pyo.Var(m.t, domain=self.domain, bounds=lambda m, t: (0, cap(t) if cap else 20), initialize=1)
        m.b, m.q, m.out = (pyo.Var(m.t, initialize=1) for _ in range(3))
        m.da, m.db = DerivativeVar(m.a), DerivativeVar(m.b)
        feed = self._feed(m)
        m.valve = pyo.Constraint(m.t, rule=lambda m, t: m.out[t] == self.valve * m.a[t] + 0.1 * m.a[t] ** 2)
        m.second = pyo.Constraint(m.t, rule=lambda m, t: m.db[t] == m.out[t] - m.b[t])

        def balance(t):
            return m.da[t] == m.q[t] + feed(t) - m.out[t]

        match self.form["balance"]:
            case "blocks":
                m.at = pyo.Block(m.t, rule=lambda b, t: b.add_component("c", pyo.Constraint(expr=balance(t))))
            case "skips the start" if self.form["start"] != "steady":
                m.balance = pyo.Constraint(m.t, rule=lambda m, t: balance(t) if t else pyo.Constraint.Skip)
            case form if form != "list":
                m.balance = pyo.Constraint(m.t, rule=lambda m, t: balance(t))
        if self.form["cap"] in ("rule", "late", "off"):
            since = 2.5 * (self.form["cap"] == "late")
            m.cap = pyo.Constraint(
                m.t, rule=lambda m, t: m.a[t] <= self.cap if t >= since else pyo.Constraint.Skip
            )
        if discretise:
            pyo.TransformationFactory("dae.collocation").apply_to(m, nfe=8, ncp=4)
        self._time_by_time(m, balance)
        self._start(m)
        return m

    def _feed(self, m):
        match self.form["feed"]:
            case "number":
                return lambda t: self.feed
            case "pulse":
                return lambda t: self.feed * (1 < t <= 1.5)
            case "ramp":
                return lambda t: self.feed * t
            case "param" | "mutable":
                m.feed = pyo.Param(m.t, default=self.feed, mutable=self.form["feed"] == "mutable")
            case "schedule":
                m.feed = pyo.Param(m.t, default=lambda m, t: self.feed * (t <= 1), mutable=True)
            case "expression":
                m.feed = pyo.Expression(m.t, rule=lambda m, t: self.feed)
            case "fixed" | "stepped":
                m.feed = pyo.Var(m.t)
        return lambda t: m.feed[t]

    def _time_by_time(self, m, balance):
        if self.form["feed"] in ("fixed", "stepped"):
            for t in m.t:
                m.feed[t].fix(self.feed * (self.form["feed"] == "fixed" or t <= 1))
        match self.form["balance"]:
            case "list":
                m.balance = pyo.ConstraintList(rule=[balance(t) for t in m.t])
            case "scaled":
                for each in m.balance.values():
                    each.set_value((each.lower * 7, each.body * 7))
            case "switched off":
                m.balance[2].deactivate()
        match self.form["cap"]:
            case "set":
                m.a.setub(self.cap)
            case "list":
                m.cap = pyo.ConstraintList(rule=[m.a[t] <= self.cap for t in m.t])
            case "plain index":
                m.cap = pyo.Constraint(list(m.t), rule=lambda m, t: self.cap >= m.a[t])
            case "terminal" | "midway":
                m.a[END if self.form["cap"] == "terminal" else 2].setub(self.cap)
            case "off":
                for t in m.t:
                    m.cap[t].deactivate()

    def _start(self, m):
        m.q[0].fix(FLOW)
        m.start = pyo.ConstraintList(rule=[m.b[0] + m.a[0] == 3])
        match self.form["start"]:
            case "fixed":
                m.a[0].fix(self.level)
            case "equation":
                m.start.add(2 * m.a[0] - self.level == 0)
            case "fixed Var":
                m.level = pyo.Var()
                m.level.fix(self.level)
                m.start.add(m.level == m.a[0])
            case "outflow":
                m.out[0].fix(self.level)
            case "steady":
                m.da[0].fix(0)
            case "coupled":
                m.start.add(m.a[0] == self.level * m.b[0])
            case "bounds":
                m.a[0].bounds = (self.level, self.level)


def allows_in_pyomo(m, level):
    """Whether the first tank may be at `level` between the ends."""
    between = list(m.t)[1:-1]
    for t in between:
        m.a[t].set_value(level, skip_validation=True)
    caps = [each for each in m.component_data_objects(pyo.Constraint, active=True) if not each.equality]
    return all(level <= m.a[t].ub for t in between) and all(each.slack() >= 0 for each in caps)


@pytest.mark.parametrize("seed", range(60))
def test_a_random_model_is_read_as_pyomo_solves_it_or_is_refused(seed):
    tanks = Tanks(seed)
    try:
        system = bo.System.from_pyomo(tanks.build, states={"a": "a", "b": "b"}, inputs={"q": "q"}, dt=1)
    except bo.ModelError as error:
        # With only two times, bounds that differ at both ends and in between could be meant either way.
        unclear = (
            len(tanks.grid) == 2
            and tanks.form["start"] == "bounds"
            and tanks.form["cap"] in ("set", "terminal")
        )
        assert tanks.changes or unclear, f"{tanks.form}: {error}"
        return
    m = tanks.build(discretise=True)
    m.q.fix(FLOW)
    pyo.assert_optimal_termination(pyo.SolverFactory("bhmopt_ipopt").solve(m))
    run = system.simulate({}, pd.DataFrame({"q": [FLOW] * (END + 1)}))
    expected = np.array([[m.a[t].value, m.b[t].value] for t in range(END + 1)])
    assert run[["a", "b"]].to_numpy() == pytest.approx(expected, abs=1e-4), tanks.form
    assert system.known_starts == ("a", "b")
    for level in (tanks.cap - 0.1, tanks.cap + 0.1, 21):
        margins = system.evaluate(system.constraints.margin(), np.array([level, 1, FLOW]))
        allowed = level <= system.states["a"][1] and all(margin <= 0 for margin in margins.values())
        assert allowed == allows_in_pyomo(m, level), tanks.form
    assert not tanks.changes, tanks.form
