"""A solver that is kept answers for the model as it now stands."""

import numpy as np
import pyomo.environ as pyo
import pytest
from pyomo.core.base.matrix_constraint import MatrixConstraint
from pyomo.repn.beta.matrix import compile_block_linear_constraints

from bhmopt.compile.errors import UnsupportedModelError


def convex_model():
    m = pyo.ConcreteModel()
    m.x = pyo.Var(range(4), bounds=(-5, 5), initialize=0)
    m.held, m.spare = pyo.Var(initialize=2), pyo.Var(bounds=(0, 1))
    m.held.fix()
    m.p = pyo.Param(range(3), initialize=1.0, mutable=True)
    m.inner, m.floor, m.right = (pyo.Expression(expr=number) for number in (1.0, -1.0, 0.5))
    m.cap = pyo.Expression(expr=m.inner + m.p[0])
    m.total = pyo.Expression(expr=m.x[0] + m.x[1])
    m.ranged = pyo.Constraint(expr=pyo.inequality(m.floor, m.x[0], m.cap))
    m.below = pyo.Constraint(expr=pyo.inequality(2 * m.floor, m.x[3], m.held))
    m.parts = pyo.Block(range(2))
    m.parts[0].limit = pyo.Constraint(expr=m.total <= 3 * m.p[1])
    m.parts[1].balance = pyo.Constraint(expr=m.x[2] - m.x[1] == m.right)
    m.cuts = pyo.ConstraintList()
    m.cost = pyo.Objective(expr=sum((x - 4) ** 2 for x in m.x.values()) + m.p[2] * m.x[1] ** 2)
    m.dual = pyo.Suffix(direction=pyo.Suffix.IMPORT)
    m.scaling_factor = pyo.Suffix(direction=pyo.Suffix.EXPORT)
    return m


def toggle(component):
    component.deactivate() if component.active else component.activate()


def replace_limit(m, x, u):
    m.parts[0].del_component("limit")
    m.parts[0].limit = pyo.Constraint(expr=m.total + x <= 3 * u)


def replace_matrix(m, x, u):
    m.del_component("matrix")
    m.matrix = MatrixConstraint([1.0, u], [0, 1], [0, 2], [None], [2 * u], [x, m.x[3]])


def turn_objective(m, x, u):
    m.cost.set_value(-m.cost.expr)
    m.cost.sense = -m.cost.sense


def transformation(name, **options):
    return lambda m, x, u: pyo.TransformationFactory(name).apply_to(m, **options)


# Each takes the model, one of its variables, and a number between 0.2 and 2.
EDITS = [
    lambda m, x, u: m.p[int(10 * u) % 3].set_value(u),
    lambda m, x, u: m.p[2].set_value(0),
    lambda m, x, u: m.inner.set_value(u),
    lambda m, x, u: m.cap.__iadd__(u - 1),
    lambda m, x, u: m.cap.set_value(u * m.held),
    lambda m, x, u: m.floor.set_value(u - 1.5),
    lambda m, x, u: m.right.set_value(u - 1),
    lambda m, x, u: m.total.set_value(u * x + m.x[1]),
    lambda m, x, u: x.fix(u - 1),
    lambda m, x, u: x.unfix(),
    lambda m, x, u: m.held.fix(u),
    lambda m, x, u: m.held.unfix() if u < 0.6 else m.held.fix(),
    lambda m, x, u: x.setub(u),
    lambda m, x, u: x.setub(u * m.p[0]),
    lambda m, x, u: x.setub(None),
    lambda m, x, u: setattr(x, "domain", pyo.NonPositiveReals if u < 1 else pyo.Reals),
    lambda m, x, u: m.spare.setlb(u - 0.8),
    lambda m, x, u: toggle(m.ranged),
    lambda m, x, u: toggle(m.parts[int(u)]),
    lambda m, x, u: m.cuts.add(x**2 <= u),
    lambda m, x, u: m.cuts.clear(),
    lambda m, x, u: m.ranged.set_value((m.floor, u * m.x[0], m.cap + m.inner)),
    lambda m, x, u: m.cost.set_value(m.cost.expr + m.cost.sense * u * x**2),
    lambda m, x, u: m.scaling_factor.set_value(x, 10 * u),
    replace_limit,
    replace_matrix,
    turn_objective,
]
TRANSFORMATIONS = [
    transformation("core.scale_model", rename=False),
    transformation("core.relax_integer_vars"),
    transformation("contrib.detect_fixed_vars"),
    transformation("contrib.strip_var_bounds"),
    transformation("contrib.deactivate_trivial_constraints", ignore_infeasible=True),
    transformation("contrib.constraints_to_var_bounds"),
    transformation("contrib.propagate_fixed_vars"),
    transformation("contrib.init_vars_zero"),
]


def answer(solver, m):
    try:
        results = solver.solve(m, load_solutions=False)
    except UnsupportedModelError as error:
        return str(error), []
    values = [entry["Value"] for each in results.solution for entry in each.variable.values()]
    duals = [entry["Dual"] for each in results.solution for entry in each.constraint.values()]
    return str(results.solver.termination_condition), values + duals


@pytest.mark.parametrize("seed", range(12))
def test_after_any_edit_a_re_solve_equals_a_fresh_solve(seed):
    rng, m, kept = np.random.default_rng(seed), convex_model(), pyo.SolverFactory("bhmopt_ipopt")
    verdicts = [answer(kept, m)[0]]
    for _ in range(12):
        # Pyomo's transformations take neither a matrix constraint nor a free bound of a range.
        plain = m.held.fixed and m.component("matrix") is None
        edits = TRANSFORMATIONS if plain and rng.random() < 0.25 else EDITS
        edits[rng.integers(len(edits))](m, m.x[rng.integers(4)], rng.uniform(0.2, 2))
        (verdict, numbers), fresh = answer(kept, m), answer(pyo.SolverFactory("bhmopt_ipopt"), m)
        assert (verdict, numbers) == (fresh[0], pytest.approx(fresh[1], abs=1e-9))
        verdicts.append(verdict)
    assert "optimal" in verdicts


@pytest.mark.parametrize("name", ["inner", "cap"])
def test_a_changed_expression_in_a_ranged_bound_is_seen(solver, name):
    m = convex_model()
    solver.solve(m)
    m.component(name).set_value(-0.5)
    solver.solve(m)
    assert m.x[0].value == pytest.approx(0.5 if name == "inner" else -0.5, abs=1e-6)


def test_a_free_variable_in_a_ranged_bound_is_named(solver):
    m = convex_model()
    m.held.unfix()
    with pytest.raises(UnsupportedModelError, match="'held' bounds a ranged constraint"):
        solver.solve(m)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda m: m.deactivate(), "is deactivated"),
        (lambda m: (m.cost.deactivate(), m.limit.deactivate()), "no active objective or constraint"),
    ],
)
def test_a_model_with_nothing_active_is_refused(solver, solver_v2, m, edit, message):
    solver.solve(m)
    edit(m)
    for interface in (solver, solver_v2):
        with pytest.raises(UnsupportedModelError, match=message):
            interface.solve(m)


def test_only_the_active_members_of_an_indexed_block_are_solved(solver, m):
    m.parts = pyo.Block([0, 1])
    for i, part in m.parts.items():
        part.fixing = pyo.Constraint(expr=m.x == i + 5)
    m.parts[0].deactivate()
    solver.solve(m.parts)
    assert m.x.value == pytest.approx(6)
    m.parts.deactivate()
    with pytest.raises(UnsupportedModelError, match="'parts' is deactivated"):
        solver.solve(m.parts)


@pytest.mark.parametrize(
    "declared", [{"bounds": (3, 1)}, {"bounds": (None, -1), "domain": pyo.PositiveReals}]
)
def test_crossed_bounds_count_on_an_unused_variable_in_an_active_block(solver, m, declared):
    m.part = pyo.Block()
    m.part.spare = pyo.Var(**declared)
    results = solver.solve(m)
    assert results.solver.termination_condition == pyo.TerminationCondition.infeasible
    assert "part.spare" in results.solver.message and m.x.value == 0.5
    m.part.deactivate()
    assert pyo.check_optimal_termination(solver.solve(m))


def test_an_unused_variable_may_be_otherwise_unfinished(solver, m):
    m.unknown = pyo.Param(mutable=True)
    m.spare, m.count = pyo.Var(bounds=(0, m.unknown)), pyo.Var(domain=pyo.Binary)
    assert pyo.check_optimal_termination(solver.solve(m))


@pytest.mark.parametrize(("suffix", "option", "x"), [(-1, 1, 0), (-1e-3, 1, 0), (1, -2, 0), (-5, -1, 2)])
def test_a_negative_objective_factor_maximises_as_in_ipopt(solver, suffix, option, x):
    m = pyo.ConcreteModel()
    m.x = pyo.Var(bounds=(0, 3), initialize=1)
    m.cost = pyo.Objective(expr=(m.x - 2) ** 2)
    m.rc = pyo.Suffix(direction=pyo.Suffix.IMPORT)
    m.scaling_factor = pyo.Suffix(direction=pyo.Suffix.EXPORT)
    solver.solve(m, load_solutions=False)
    m.scaling_factor[m.cost] = suffix
    assert pyo.check_optimal_termination(solver.solve(m, options={"obj_scaling_factor": option}))
    assert (m.x.value, m.rc[m.x]) == pytest.approx((x, 2 * (x - 2)), abs=1e-5)


def test_a_matrix_constraint_is_honoured_and_may_change_in_place(solver, m):
    m.limit.deactivate()
    m.dual, upper = pyo.Suffix(direction=pyo.Suffix.IMPORT), np.array([3.0, np.inf])
    m.rows = MatrixConstraint(np.ones(3), [0, 1, 0], [0, 2, 3], [None, 0], upper, [m.x, m.y])
    solver.solve(m)
    assert (m.x.value, m.y.value, m.dual[m.rows[0]]) == pytest.approx((2, 1, -2), abs=1e-6)
    upper[0] = 1
    solver.solve(m)
    assert (m.x.value, m.y.value) == pytest.approx((1, 0), abs=1e-6)


def test_a_matrix_constraint_is_scaled_after_pyomo_has_hashed_its_base_class(solver, m, monkeypatch):
    hasher = pyo.ComponentMap.hasher
    monkeypatch.delitem(hasher, MatrixConstraint, raising=False)
    monkeypatch.setitem(hasher, pyo.Constraint, lambda component: component)
    m.limit.deactivate()
    m.rows = MatrixConstraint(np.ones(2), [0, 1], [0, 2], [None], [3.0], [m.x, m.y])
    m.scaling_factor = pyo.Suffix(direction=pyo.Suffix.EXPORT)
    m.scaling_factor[m.x] = 10
    solver.solve(m)
    assert (m.x.value, m.y.value) == pytest.approx((2, 1), abs=1e-6)


def test_linear_constraints_compiled_into_a_matrix_are_honoured(solver, m):
    compile_block_linear_constraints(m, "rows")
    solver.solve(m)
    assert (m.x.value, m.y.value) == pytest.approx((2, 1), abs=1e-6)
