"""Whatever is done to a model, a chance constraint holds or `bo.solve` says why it cannot."""

import gc
import pickle
import sys
from functools import cache

import numpy as np
import pyomo.environ as pyo
import pytest

import bhmopt as bo
from tests.decisions.recourse.newsvendor import demand, newsvendor
from tests.mixtures import mixture

PREDICTOR = mixture(members=40)
FORMS = {
    "quantile": lambda u: u.quantile("y", level=0.95) <= 2.5,
    "probability": lambda u: u.probability(lambda y: y <= 2.5) >= 0.95,
    "cvar": lambda u: u.cvar("y", level=0.9) <= 2.5,
}


def build(form):
    m = pyo.ConcreteModel()
    m.x, m.twin = pyo.Var(bounds=(-2, 3), initialize=-1), pyo.Var(bounds=(-2, 3), initialize=-1)
    m.same = pyo.Constraint(expr=m.x == m.twin)
    m.u = bo.UncertainBlock(PREDICTOR, inputs={"x": m.x})
    m.safe = pyo.Constraint(expr=FORMS[form](m.u))
    m.gain = pyo.Objective(expr=m.twin, sense=pyo.maximize)
    return m


@cache
def best(form):
    return bo.solve(build(form), starts=1).objective


def transformed(name, **options):
    return lambda m: pyo.TransformationFactory(name).apply_to(m, **options)


def scaled(m):
    m.scaling_factor = pyo.Suffix(direction=pyo.Suffix.EXPORT)
    m.scaling_factor[m.x] = 0.1
    transformed("core.scale_model", rename=False)(m)


def deleted(m):
    m.del_component("u")
    gc.collect()


def replaced(m, block):
    m.del_component("u")
    m.u = block


def new_input(m):
    m.del_component("x")
    m.x = pyo.Var(bounds=(-2, 3))
    m.same.set_value(m.x == m.twin)


def each(kind, action):
    return lambda m: [action(part) for part in list(m.u.component_data_objects(kind))]


HARMLESS = {
    "clone": lambda m: m.clone(),
    "pickle": lambda m: pickle.loads(pickle.dumps(m)),
    "second block": lambda m: m.add_component(f"copy_{len(m.component_map())}", m.u.clone()),
    "refine": lambda m: m.u.refine(),
    "relax": transformed("core.relax_integer_vars"),
    "midpoint": transformed("contrib.init_vars_midpoint"),
    "trivial": transformed("contrib.deactivate_trivial_constraints"),
    "fixed": transformed("contrib.detect_fixed_vars"),
    "bounds": transformed("contrib.propagate_eq_var_bounds"),
}
HARMFUL = {
    "scale": scaled,
    "aggregate": transformed("contrib.aggregate_vars"),
    "delete": deleted,
    "replace": lambda m: replaced(m, bo.UncertainBlock(PREDICTOR, inputs={"x": m.x})),
    "replace by a clone": lambda m: replaced(m, m.u.clone()),
    "replace the input": new_input,
    "deactivate": lambda m: m.u.deactivate(),
    "deactivate equations": each(pyo.Constraint, lambda row: row.deactivate()),
    "fix": each(pyo.Var, lambda variable: variable.fix()),
    "overwrite": each(pyo.Expression, lambda named: named.set_value(0.97)),
    "delete a part": lambda m: m.u.del_component(next(m.u.component_objects(pyo.Block))),
    "copy the formula": lambda m: m.safe.set_value((m.safe.lb, m.safe.body.expr, m.safe.ub)),
}


@pytest.mark.parametrize("edit", [*HARMLESS, *HARMFUL])
def test_an_edit_gives_the_same_decision_or_an_error(edit):
    rng = np.random.default_rng(list(edit.encode()))
    for form in rng.choice(list(FORMS), 2, replace=False):
        m = build(form)
        for name in (rng.choice(list(HARMLESS)), edit):
            result = (HARMLESS | HARMFUL)[name](m)
            m = result if isinstance(result, pyo.ConcreteModel) else m
        try:
            assert bo.solve(m, starts=1).objective == pytest.approx(best(form), abs=5e-3)
        except bo.ModelError as error:
            assert edit in HARMFUL, error


def test_a_scaled_model_is_not_checked_in_the_wrong_units():
    m = build("quantile")
    scaled(m)
    for call in (m.u.check, m.u.refine, lambda: m.u.mean("y"), lambda: bo.solve(m)):
        with pytest.raises(bo.ModelError, match=r"core\.scale_model"):
            call()


def test_adding_in_place_keeps_the_measure():
    m = build("quantile")
    total = m.u.quantile("y", level=0.95)
    total += 1
    total *= 2
    m.safe.set_value(total <= 7)
    assert bo.solve(m, starts=1).objective == pytest.approx(best("quantile"), abs=5e-3)


def test_a_solver_that_ignores_a_tiny_limit_is_caught():
    m = build("quantile")
    m.safe.set_value(1e-12 * m.u.quantile("y", level=0.95) <= 2.5e-12)
    try:
        assert bo.solve(m, starts=1).objective == pytest.approx(best("quantile"), abs=5e-3)
    except bo.SolveError as error:
        assert "On the predictor itself 'safe' is" in str(error)


def interrupted(work, at):
    """Run `work`, with Ctrl-C at the decision layer's call number `at`. Returns the count."""
    count = 0

    def trace(frame, event, _):
        nonlocal count
        count += "decisions" in frame.f_code.co_filename and frame.f_code.co_name != "replaced_by"
        if count == at:
            raise KeyboardInterrupt

    sys.settrace(trace)
    try:
        work()
    except KeyboardInterrupt:
        assert count == at
    finally:
        sys.settrace(None)
    return count


@pytest.mark.parametrize("form", ["quantile", "probability", "recourse"])
def test_an_interrupt_anywhere_leaves_the_model_whole(form):
    def work(m):
        m.u.refine()
        return bo.solve(m, starts=1).objective

    fresh = newsvendor(demand(), level=0.8, scenarios=6, sample=33) if form == "recourse" else build(form)
    m = fresh.clone()
    calls = interrupted(lambda: work(m), -1)
    expected = pyo.value(next(m.component_data_objects(pyo.Objective)))
    for at in np.random.default_rng(0).integers(1, calls, 4):
        m = fresh.clone()
        interrupted(lambda m=m: work(m), at)
        pyo.assert_optimal_termination(pyo.SolverFactory("bhmopt_ipopt").solve(m))
        assert pyo.value(next(m.component_data_objects(pyo.Objective))) == pytest.approx(expected, rel=0.1)
        assert bo.solve(m, starts=1).objective == pytest.approx(expected, rel=5e-3, abs=5e-3)


def test_an_interrupted_declaration_leaves_no_components():
    calls = interrupted(lambda m=build("cvar"): m.u.quantile("y", level=0.5), -1)  # noqa: B008
    for at in np.random.default_rng(0).integers(0.8 * calls, calls, 4):
        m = build("cvar")
        before = list(m.u.component_map())
        interrupted(lambda m=m: m.u.quantile("y", level=0.5), at)
        assert list(m.u.component_map()) == before
