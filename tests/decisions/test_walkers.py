"""Pyomo's walkers visit nodes in proportion to a block's size, and solvers get no abbreviations."""

import io
from functools import cache

import numpy as np
import pandas as pd
import pyomo.environ as pyo
import pytest
from pyomo.contrib.incidence_analysis import solve_strongly_connected_components
from pyomo.core.expr import identify_variables
from pyomo.repn.plugins.nl_writer import NLWriter
from pyomo.util.check_units import assert_units_consistent

import bhmopt as bo
from bhmopt.compile.translation.defined import Abbreviation
from tests.decisions.test_flowsheets import learned, runs

MEASURES = {
    "mean": lambda unit, y: unit.mean(y),
    "std": lambda unit, y: unit.std(y),
    "quantile": lambda unit, y: unit.quantile(y, level=0.95),
    "cvar": lambda unit, y: unit.cvar(y, level=0.9),
    "probability": lambda unit, y: unit.probability(lambda **v: pyo.inequality(0.3, v[y], 0.7)),
    "rule": lambda unit, y: unit.expectation(lambda **v: abs(pyo.exp(v[y]) - 1.8)),
}


@cache
def predictor(kind):
    X, Y = runs("hybrid")
    if kind == "sequential":
        physics = lambda c, t, k: c * pyo.exp(-k * t)  # noqa: E731
        return bo.calibrate(physics, X, Y, priors={"k": (0.1, 3)}, method="sequential", draws=20)
    if kind == "two outputs":
        return bo.fit_gp(X, Y.assign(z=X.c * X.t))
    if kind == "equations":
        m = pyo.ConcreteModel()
        m.c, m.t, m.k, m.y = (pyo.Var(initialize=1.0) for _ in range(4))
        m.balance = pyo.Constraint(expr=m.c - m.y == m.k * m.t * m.y**2)
        box = bo.EquationModel(m, inputs={"c": "c", "t": "t"}, parameters={"k": "k"}, outputs={"y": "y"})
        return bo.calibrate(box, X, Y, priors={"k": (0.1, 3)}, draws=200)
    if kind == "batch":
        rng = np.random.default_rng(0)
        limits = {"states": {"y": (None, None)}, "inputs": {"c": (0, 2)}, "parameters": {"k": 0.8}}
        tank = bo.System(lambda y, c, k: {"y": c - k * y}, **limits, dt=0.5, continuous=True)
        log = pd.DataFrame({"c": rng.uniform(0.3, 1.8, 8).repeat(5)})
        log["y"] = tank.simulate({"y": 1}, log).y[:40] + rng.normal(0, 0.01, 40)
        return bo.identify(tank, log, priors={"k": (0.2, 2)}).batch(6, at=[6], initial={"y": 1})
    return learned("network").with_formulation("full") if kind == "full network" else learned(kind)


def model(kind, measure):
    m = pyo.ConcreteModel()
    is_joined = kind in ("series", "total", "recycle", "recourse")
    unit = predictor("hybrid" if is_joined else "sequential" if kind == "extensive" else kind)
    m.x = pyo.Var(unit.inputs, bounds=(0.2, 1), initialize=0.8)
    inputs = dict(m.x.items())
    if kind == "recycle":
        inputs["c"] = lambda y: m.x["c"] + 0.3 * y
    m.first = block = bo.UncertainBlock(unit, inputs, formulation=kind if kind == "extensive" else "compact")
    if kind == "series":
        m.second = block = bo.UncertainBlock(unit, inputs | {"c": m.first.output("y")})
    if kind == "total":
        m.hours = bo.UncertainBlock(unit, lambda h: inputs | {"c": m.x["c"] + h / 9}, index=range(4))
        m.day = block = bo.UncertainBlock.of(y=sum(hour.output("y") for hour in m.hours.values()) / 4)
    if kind == "recourse":
        m.goal = pyo.Objective(expr=2 * block.expectation(block.recourse(top_up)))
    else:
        m.goal = pyo.Objective(expr=2 * measure(block, unit.outputs[0]))
    return m


def top_up(block, y):
    block.added = pyo.Var(bounds=(0, None))
    block.enough = pyo.Constraint(expr=y + block.added >= 0.5)
    return block.added**2


def sizes(m):
    """The nodes that a walk of every mention visits, and the operands that the model really holds."""
    known = {}

    def walked(node):
        if not hasattr(node, "is_expression_type") or not node.is_expression_type():
            return 1
        if id(node) not in known:
            known[id(node)] = node, 1 + sum(map(walked, node.args))
        return known[id(node)][1]

    roots = m.component_data_objects((pyo.Objective, pyo.Constraint, pyo.Expression))
    return sum(walked(root.expr) for root in roots), sum(node.nargs() for node, _ in known.values())


def require_quick(m):
    visited, held = sizes(m)
    assert visited < 12 * held + 20_000


@pytest.mark.parametrize("measure", MEASURES)
@pytest.mark.parametrize("kind", ["hybrid", "gp", "network"])
def test_each_measure_is_walked_in_proportion_to_its_size(kind, measure):
    require_quick(model(kind, MEASURES[measure]))


@pytest.mark.parametrize(
    "kind",
    ["given", "full network", "equations", "batch", "series", "total", "recycle", "recourse", "extensive"],
)
def test_so_is_each_other_kind_of_block(kind):
    require_quick(model(kind, MEASURES["mean" if kind == "extensive" else "cvar"]))


def test_so_are_joint_limits_and_products():
    require_quick(model("two outputs", lambda u, _: u.probability(lambda y, z: pyo.land(y <= 1, z >= 0.5))))
    require_quick(model("two outputs", lambda u, _: u.quantile(lambda y, z: y * z, level=0.9)))


def test_a_blocks_variables_start_where_its_equations_hold():
    m = model("batch", MEASURES["mean"])
    assert (
        max(abs(pyo.value(row.body - row.upper)) for row in m.component_data_objects(pyo.Constraint)) < 1e-6
    )


def test_the_walkers_give_the_right_answers():
    m = model("gp", MEASURES["std"])
    for c in (0.4, 0.9):
        m.x["c"] = c
        expected = predictor("gp").predict({"c": c, "t": 0.8}).std.y.item()
        assert pyo.value(m.goal) == pytest.approx(2 * expected, rel=1e-6)
    rows = [m.goal, *m.component_data_objects(pyo.Constraint)]
    assert {v.name for row in rows for v in identify_variables(row.expr)} >= {"x[c]", "x[t]"}
    assert_units_consistent(m)
    m.pprint(ostream=(text := io.StringIO()))
    assert len(text.getvalue()) < 200 * sizes(m)[1]


def test_an_nl_file_holds_the_formula_in_the_inputs_alone():
    m = model("gp", MEASURES["quantile"])
    assert any(isinstance(v, Abbreviation) for v in m.component_data_objects(pyo.Var))
    written = NLWriter().write(m, io.StringIO(), linear_presolve=True)
    assert sorted(v.name for v in written.variables) == ["x[c]", "x[t]"]
    assert not written.constraints


def test_the_ipopt_executable_takes_few_steps_to_our_optimum(ipopt_executable):
    m = model("gp", MEASURES["quantile"])
    m.cost = pyo.Objective(expr=m.goal.expr - 2 * m.x["c"] + 2 * m.x["c"] ** 2 + m.x["t"] ** 2)
    m.goal.deactivate()
    expected = bo.solve(m.clone(), starts=1).objective
    result = pyo.SolverFactory("ipopt", executable=ipopt_executable).solve(m, options={"max_iter": 20})
    assert pyo.check_optimal_termination(result)
    assert pyo.value(m.cost) == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize("is_ours", [True, False])
def test_a_model_that_a_transformation_has_rewritten_means_what_its_equations_say(is_ours, request):
    m = model("gp", MEASURES["mean"])
    m.x["t"].fix(0.5)
    m.read = pyo.Constraint(expr=m.goal.expr == 0.9)
    m.goal.deactivate()
    m.scaling_factor = pyo.Suffix(direction=pyo.Suffix.EXPORT)
    m.scaling_factor[m.x["c"]] = 1.25
    scaled = pyo.TransformationFactory("core.scale_model").create_using(m, rename=False)
    options = {} if is_ours else {"executable": request.getfixturevalue("ipopt_executable")}
    pyo.SolverFactory("bhmopt_ipopt" if is_ours else "ipopt", **options).solve(scaled)
    found = predictor("gp").predict({"c": scaled.x["c"].value / 1.25, "t": 0.5}).mean.y.item()
    assert 2 * found == pytest.approx(0.9, abs=1e-5)


@pytest.mark.parametrize("is_inverse", [False, True])
def test_a_square_model_is_solved_one_group_of_equations_at_a_time(is_inverse):
    """Each group holds the variables of earlier groups fixed, whether or not they are abbreviations."""
    m = model("gp", MEASURES["quantile"])
    m.goal.deactivate()
    m.y = pyo.Var(initialize=0.9)
    m.read = pyo.Constraint(expr=m.y == m.goal.expr)
    m.late = pyo.Constraint(expr=m.x["t"] == 0.5)
    (m.y if is_inverse else m.x["c"]).fix(0.9)
    solve_strongly_connected_components(m, solver=pyo.SolverFactory("bhmopt_ipopt"))
    prediction = predictor("gp").predict({"c": m.x["c"].value, "t": 0.5})
    assert m.y.value == pytest.approx(2 * prediction.quantile(0.95).y.item(), rel=1e-5)
