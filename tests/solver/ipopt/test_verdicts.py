"""A wrong answer is never called optimal, and what cannot be honoured is refused by name."""

import numpy as np
import pyomo.environ as pyo
import pytest
from pyomo import gdp, mpec, network
from pyomo.contrib.solver.common.results import SolutionStatus, TerminationCondition
from pyomo.contrib.solver.common.util import NoOptimalSolutionError, NoSolutionError
from pytest import approx

import bhmopt as bo
from bhmopt.compile.errors import UnsupportedModelError
from bhmopt.solver.ipopt.problem import CompiledProblem

LENIENT = {"raise_exception_on_nonoptimal_result": False, "load_solutions": False}


def add_disjunction(m):
    m.culprit = gdp.Disjunction(expr=[[m.x <= 0], [m.x >= 5]])


def add_sos(m):
    m.z = pyo.Var([1, 2], bounds=(0, 1))
    m.culprit = pyo.SOSConstraint(var=m.z, sos=1)


def add_discrete_set(m):
    m.sizes = pyo.Set(initialize=[1, 2, 5])
    m.culprit = pyo.Var(domain=m.sizes)
    m.link = pyo.Constraint(expr=m.culprit == m.x)


def add_logic(m):
    m.a = pyo.BooleanVar()
    m.culprit = pyo.LogicalConstraint(expr=~m.a)


def add_complementarity(m):
    m.culprit = mpec.Complementarity(expr=mpec.complements(m.x >= 0, m.y >= 0))


def add_arc(m):
    m.a, m.b = network.Port(initialize={"v": m.x}), network.Port(initialize={"v": m.y})
    m.culprit = network.Arc(source=m.a, destination=m.b)


def add_library_function(m):
    m.culprit = pyo.ExternalFunction(library="missing.so", function="enthalpy")
    m.link = pyo.Constraint(expr=m.culprit(m.x) <= 1)


def add_objective(m):
    m.culprit = pyo.Objective(expr=m.x)


def add_unset_parameter(m):
    m.culprit = pyo.Param(mutable=True)
    m.link = pyo.Constraint(expr=m.culprit * m.x <= 1)


def add_unset_fixed_variable(m):
    m.culprit = pyo.Var()
    m.culprit.fix()
    m.link = pyo.Constraint(expr=m.culprit * m.x <= 1)


def add_empty_expression(m):
    m.empty = pyo.Expression()
    m.culprit = pyo.Constraint(expr=m.empty + m.x <= 1)


def add_circular_expression(m):
    m.culprit = pyo.Expression(expr=m.x)
    m.link = pyo.Constraint(expr=m.culprit <= 1)
    m.culprit.set_value(pyo.sin(m.culprit))


def add_zero_scaling(m):
    m.culprit = pyo.Constraint(expr=m.x <= 9)
    m.scaling_factor = pyo.Suffix(direction=pyo.Suffix.EXPORT)
    m.scaling_factor[m.culprit] = 0


@pytest.mark.parametrize("spoil", [f for name, f in list(globals().items()) if name.startswith("add_")])
def test_refuses_by_name_and_changes_nothing(m, spoil):
    spoil(m)
    with pytest.raises(UnsupportedModelError, match="culprit"):
        pyo.SolverFactory("bhmopt_ipopt").solve(m)
    assert m.x.value == 0.5


def test_refuses_what_is_added_after_a_solve(solver, m):
    solver.solve(m)
    m.sizes = pyo.Set(initialize=[1, 2, 5])
    m.x.domain = m.sizes
    with pytest.raises(UnsupportedModelError, match="'x'"):
        solver.solve(m)
    m.x.fix(1)
    assert pyo.check_optimal_termination(solver.solve(m))
    add_disjunction(m)
    with pytest.raises(UnsupportedModelError, match="culprit"):
        solver.solve(m)


def test_refuses_an_abstract_model():
    with pytest.raises(UnsupportedModelError, match="AbstractModel"):
        pyo.SolverFactory("bhmopt_ipopt").solve(pyo.AbstractModel())


def test_refuses_a_ranged_constraint_whose_bound_is_freed(solver, m):
    m.top = pyo.Var(initialize=1.5)
    m.top.fix()
    m.range = pyo.Constraint(expr=pyo.inequality(0, m.x, m.top))
    solver.solve(m)
    assert m.x.value == approx(1.5, abs=1e-4)
    m.top.unfix()
    with pytest.raises(UnsupportedModelError, match="'top'"):
        solver.solve(m)


def test_infeasible_result_names_the_most_violated_constraints(solver, solver_v2, m):
    m.x.bounds = m.y.bounds = (0, 1)
    m.far, m.near = pyo.Constraint(expr=m.x >= 6), pyo.Constraint(expr=m.y >= 2)
    results = solver.solve(m)
    assert results.solver.termination_condition == pyo.TerminationCondition.infeasible
    assert results.solver.ipopt_status == "Infeasible_Problem_Detected"
    assert results.solver.violated_constraints == [("far", approx(5)), ("near", approx(1))]
    assert "far (by 5), near (by 1)" in str(results)
    with pytest.raises(NoOptimalSolutionError, match="far") as error:
        solver_v2.solve(m)
    assert isinstance(error.value, bo.SolveError)


def test_an_acceptable_point_is_not_optimal(solver, solver_v2, m, caplog):
    m.cost.expr = (m.x - 1) ** 4 + (m.y - 1) ** 4
    m.x.value = m.y.value = -3
    early = {"acceptable_iter": 1, "acceptable_tol": 10, "acceptable_compl_inf_tol": 10}
    results = solver_v2.solve(m, solver_options=early, **LENIENT)
    assert results.extra_info.ipopt_status == "Solved_To_Acceptable_Level"
    assert results.solution_status is SolutionStatus.feasible
    assert "unscaled violation" in caplog.text
    assert not pyo.check_optimal_termination(results)
    assert solver.solve(m, options=early).solver.termination_condition == pyo.TerminationCondition.feasible


def test_a_solve_that_stalls_at_an_acceptable_point_goes_on(solver, m):
    # Newton's method crawls on a flat minimum, and Ipopt stops after 15 acceptable steps.
    m.limit.deactivate()
    m.cost.expr = (m.x - 1) ** 20
    options = {"tol": 1e-30}
    problem = CompiledProblem(m)
    stalled = problem.solve(problem.start(), np.empty(0), options=options, backend=solver.config.backend)
    assert (stalled.status, stalled.optimal) == ("Solved_To_Acceptable_Level", False)
    assert pyo.check_optimal_termination(solver.solve(m, options=options))
    assert abs(m.x.value - 1) < 0.03 < abs(stalled.x[0] - 1)


def test_a_scaling_factor_cannot_hide_a_violation(solver, m):
    m.scaling_factor = pyo.Suffix(direction=pyo.Suffix.EXPORT)
    m.scaling_factor[m.limit] = 1e-12
    assert pyo.check_optimal_termination(solver.solve(m))
    assert (m.x.value, m.y.value) == approx((2, 1), abs=1e-6)
    m.x.bounds = m.y.bounds = (2, None)
    assert not pyo.check_optimal_termination(solver.solve(m))


def test_a_scaling_factor_cannot_hide_a_bound(solver, m):
    m.scaling_factor = pyo.Suffix(direction=pyo.Suffix.EXPORT)
    m.scaling_factor[m.x] = 1e-8
    m.x.setub(1)
    m.p = 2
    assert pyo.check_optimal_termination(solver.solve(m))
    assert (m.x.value, m.y.value) == approx((1, 1), abs=1e-5)


@pytest.mark.parametrize("unit", [1e-6, 1e-10, 1e-14])
def test_a_constraint_in_tiny_units_still_binds(solver, m, unit):
    m.limit.set_value(unit * m.total <= unit * 3)
    assert pyo.check_optimal_termination(solver.solve(m))
    assert (m.x.value, m.y.value) == approx((2, 1), abs=1e-4)


@pytest.mark.parametrize("unit", [1e-6, 1e-12])
@pytest.mark.parametrize("by_suffix", [False, True])
def test_an_objective_in_tiny_units_is_still_minimised(solver, m, unit, by_suffix):
    m.x.bounds = m.y.bounds = (-10, 10)
    if by_suffix:
        m.scaling_factor = pyo.Suffix(direction=pyo.Suffix.EXPORT)
        m.scaling_factor[m.cost] = unit
    else:
        m.cost.expr *= unit
    assert pyo.check_optimal_termination(solver.solve(m))
    assert (m.x.value, m.y.value) == approx((2, 1), abs=1e-4)


def test_a_steep_start_does_not_loosen_the_tolerance(solver, m):
    # Ipopt divides the objective by its slope at the start, and alone would stop near x = 1.
    m.limit.deactivate()
    m.cost.expr = pyo.exp(m.x) - 2 * m.x
    m.x.value = 40
    assert pyo.check_optimal_termination(solver.solve(m))
    assert m.x.value == approx(np.log(2))


def test_a_violated_constraint_without_variables_is_a_status(solver, solver_v2, m):
    m.check = pyo.Constraint(expr=m.p**2 <= 10)
    assert pyo.check_optimal_termination(solver.solve(m))
    m.p = 4
    results = solver.solve(m)
    assert results.solver.termination_condition == pyo.TerminationCondition.infeasible
    assert results.solver.violated_constraints == [("check", 6)]
    assert m.x.value == approx(2)
    with pytest.raises(NoSolutionError, match="check"):
        solver_v2.solve(m, raise_exception_on_nonoptimal_result=False)


def test_contradictory_bounds_are_named(solver_v2, m):
    m.x.bounds = (2, 1)
    results = solver_v2.solve(m, **LENIENT)
    assert results.termination_condition is TerminationCondition.provenInfeasible
    assert "above upper bound: x." in results.extra_info.solver_message
    m.x.bounds = (1, 2)
    m.x.fix(5, skip_validation=True)
    assert "outside their bounds: x." in solver_v2.solve(m, **LENIENT).extra_info.solver_message


def test_with_every_variable_fixed_the_constraints_decide(solver, m):
    m.x.fix(1)
    m.y.fix(1)
    assert pyo.check_optimal_termination(solver.solve(m))
    m.y.fix(3)
    assert not pyo.check_optimal_termination(solver.solve(m))


def test_a_nan_is_named_and_nothing_is_loaded(solver, m):
    m.bad = pyo.Constraint(expr=pyo.log(m.x - 1) <= 5)
    results = solver.solve(m)
    assert results.solver.status == pyo.SolverStatus.error
    assert "Not finite: bad." in results.solver.message
    assert (m.x.value, results.solver.iteration_count) == (0.5, 0)


def test_an_unbounded_problem_is_not_optimal(solver, m):
    m.cost.expr = m.x
    assert solver.solve(m).solver.termination_condition == pyo.TerminationCondition.unbounded


def test_a_failed_solve_starts_again_from_its_linear_equations(solver, m):
    m.z = pyo.Var()
    m.given, m.copy = pyo.Constraint(expr=m.z == 2), pyo.Constraint(expr=m.x == m.z)
    m.undefined_at_the_start = pyo.Constraint(expr=m.y == pyo.log(m.x - 1))
    assert pyo.check_optimal_termination(solver.solve(m))
    assert (m.x.value, m.y.value) == approx((2, 0))


def test_a_simulation_with_a_trace_amount_is_not_pushed_off_its_start(solver):
    m = pyo.ConcreteModel()
    m.trace = pyo.Var(bounds=(0, None), initialize=1e-5)
    m.saturation = pyo.Constraint(expr=pyo.log(1 - 1e3 * m.trace) == np.log(0.9))
    assert pyo.check_optimal_termination(solver.solve(m))
    assert m.trace.value == approx(1e-4)


def test_a_repeated_equation_does_not_count(solver, m):
    m.equations = pyo.Constraint([1, 2], rule=lambda m, i: i * m.x == i * m.y)
    m.curve = pyo.Constraint(expr=m.x**2 + m.y == 2)
    assert pyo.check_optimal_termination(solver.solve(m))
    assert (m.x.value, m.y.value) == approx((1, 1))
    m.equations[2].set_value(m.x == m.y + 1)
    assert not pyo.check_optimal_termination(solver.solve(m))


@pytest.mark.parametrize(("step", "proven"), [(lambda x: x, True), (pyo.floor, False), (pyo.exp, False)])
def test_only_linear_equations_prove_infeasibility(solver_v2, m, step, proven):
    m.x.bounds = m.y.bounds = (0, 1)
    m.far = pyo.Constraint(expr=step(m.x) + m.y == 9)
    results = solver_v2.solve(m, writer_config={"linear_presolve": True}, **LENIENT)
    assert results.termination_condition.name == ("provenInfeasible" if proven else "locallyInfeasible")


def test_too_many_equations_are_reported_quietly(solver, m, capfd):
    m.equations = pyo.Constraint([1, 2, 3], rule=lambda m, i: m.x**i + m.y == i)
    results = solver.solve(m, load_solutions=False)
    assert not pyo.check_optimal_termination(results)
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize("gain", [lambda x: 2 * x, lambda x: pyo.log(x)], ids=["linear", "logarithm"])
def test_a_variable_that_runs_off_is_not_optimal(solver, gain):
    m = pyo.ConcreteModel()
    m.x = pyo.Var(bounds=(0, None))
    m.enough = pyo.Constraint(expr=m.x**2 >= 0.5)
    m.gain = pyo.Objective(expr=gain(m.x), sense=pyo.maximize)
    assert not pyo.check_optimal_termination(solver.solve(m, options={"max_iter": 200}))


def test_a_huge_variable_is_not_optimal_just_because_its_slope_is_tiny(solver):
    m = pyo.ConcreteModel()
    m.joules = pyo.Var(initialize=1e10)
    m.cost = pyo.Objective(expr=(m.joules / 1e10 - 4) ** 2)
    assert pyo.check_optimal_termination(solver.solve(m)) and m.joules.value == pytest.approx(4e10)
