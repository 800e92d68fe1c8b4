import math
import pickle
from dataclasses import replace

import pandas as pd
import pyomo.environ as pyo
import pytest
from pyomo.opt import SolverResults

from bhmopt.compile.translation.structure import Structure
from bhmopt.expressions import Formula
from bhmopt.solver.attempts import AttemptLog, SolveAttempt
from bhmopt.solver.ipopt.problem import CompiledProblem
from bhmopt.solver.plugin.any_solver import SolverStatus
from bhmopt.solver.repeated.parametric import ParametricSolver


def ends(status, **rules):
    return SolveAttempt(status, lambda _: SolverStatus(status.startswith("good"), status, 3), **rules)


@pytest.mark.parametrize(
    ("attempts", "made", "kept"),
    [
        (
            [ends("bad"), SolveAttempt("idle", lambda _: None), ends("good"), ends("good too")],
            "bad good",
            "good",
        ),
        ([ends("bad"), ends("worse")], "bad worse", "worse"),
        ([ends("bad"), ends("worse", overrides=lambda _: False)], "bad worse", "bad"),
        ([ends("good"), ends("bad", when=lambda _: True)], "good bad", "good"),
    ],
)
def test_which_attempts_are_made_and_which_result_is_kept(attempts, made, kept):
    log = AttemptLog()
    assert log.run(attempts).status == kept
    assert pd.DataFrame(pickle.loads(pickle.dumps(log))).name.tolist() == made.split()
    assert str(log).count("3 iterations") == len(log)


def test_both_interfaces_show_the_log_and_results_still_save(solver, solver_v2, m, tmp_path):
    results = solver.solve(m)
    for log in (pickle.loads(pickle.dumps(results)).solver.attempts, solver_v2.solve(m).extra_info.attempts):
        assert str(log).startswith("first solve: Solve_Succeeded")
    results.write(filename=str(tmp_path / "results.json"), format="json")
    (read := SolverResults()).read(filename=str(tmp_path / "results.json"), format="json")
    assert read.solver.ipopt_status == "Solve_Succeeded"


def test_a_repeated_solve_logs_how_it_started(m):
    m.scaling_factor = pyo.Suffix()
    solver = ParametricSolver(m)
    for m.p, name in ((3, "cold start"), (2.9, "Newton steps")):
        solver.solve()
        assert [attempt.name for attempt in solver.attempts] == [name]


def test_sums_split_through_a_constant_factor_on_either_side():
    for function in (lambda x: abs(x) * 2 - x, lambda x: 2 * abs(x) - x, lambda x: (abs(x) - x / 2) / 0.5):
        formula = Formula.trace(function, ["x"])
        assert [(c, formula.steps[i][0]) for c, i in formula.summands()] == [(2, "abs"), (-1, "argument")]


def trace_reaction():
    """Ipopt pushes the start to 0.01, where the equation is flat."""
    m = pyo.ConcreteModel()
    m.trace, m.level = pyo.Var(bounds=(0, None), initialize=1e-6), pyo.Param(initialize=0.5, mutable=True)
    m.c = pyo.Constraint(expr=pyo.exp(-1e6 * m.trace) == m.level)
    return m


def test_equations_get_their_second_start_before_any_restoration_and_need_no_hessian(solver, monkeypatch):
    monkeypatch.delattr(CompiledProblem, "functions")
    details = solver.solve(m := trace_reaction()).solver
    assert [attempt.optimal for attempt in details.attempts] == [False, True]
    assert m.trace.value == pytest.approx(1e-6 * math.log(2))


def test_a_failure_that_the_parameters_values_do_not_change_is_followed_up_once(solver):
    m = trace_reaction()
    m.level, m.off = -1, pyo.Param(initialize=0, mutable=True)
    m.c.set_value(m.trace**2 + m.off * pyo.sin(m.trace) == m.level)
    names = [attempt.name for attempt in solver.solve(m).solver.attempts]
    assert names[-1] == "with the parameters' values put in"
    assert names.count("from a second start") == 1


def test_the_parameters_values_are_put_in_again_only_when_they_change(solver, monkeypatch):
    m, folds, fold = pyo.ConcreteModel(), [], Structure.folded
    monkeypatch.setattr(Structure, "folded", lambda self: folds.append(self) or fold(self))
    m.x = pyo.Var(bounds=(-9, -1))
    m.off, m.target = pyo.Param(initialize=0, mutable=True), pyo.Param(mutable=True)
    m.cost = pyo.Objective(expr=(m.x - m.target) ** 2 + m.off * pyo.log(m.x))
    for target, lower, expected in [(-3, -9, -3), (-3, -2, -2), (-4, -9, -4)]:
        m.x, m.target, m.x.lb = -1.5, target, lower
        solver.solve(m)
        assert m.x.value == pytest.approx(expected, abs=1e-6)
    assert len(folds) == 2


def test_an_optimisation_that_breaks_down_is_tried_in_two_other_ways(solver, m, monkeypatch):
    solve = CompiledProblem.solve

    def fragile(problem, *arrays, options, **settings):
        solution = solve(problem, *arrays, options=options, **settings)
        strict = f"{solution.linear_solver}_pivtol" in options
        return solution if strict else replace(solution, optimal=False, status="Restoration_Failed")

    monkeypatch.setattr(CompiledProblem, "solve", fragile)
    assert [attempt.optimal for attempt in solver.solve(m).solver.attempts] == [False, False, True]
    assert m.x.value == pytest.approx(2)
