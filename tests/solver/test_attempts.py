import pickle

import pandas as pd
import pyomo.environ as pyo
import pytest
from pyomo.opt import SolverResults

from bhmopt.expressions import Formula
from bhmopt.solver.attempts import AttemptLog, SolveAttempt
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
