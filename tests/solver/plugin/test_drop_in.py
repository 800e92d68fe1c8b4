"""What callers of Pyomo's interface to the executable rely on, under `use_as_ipopt()`."""

import copy
import os
import shutil
import subprocess
import sys

import casadi
import numpy as np
import pyomo.environ as pyo
import pytest
from pyomo.contrib.solver.common.factory import SolverFactory

import bhmopt as bo
from bhmopt.compile.errors import SolverOptionError
from bhmopt.solver.equations.roots import SquareSystem
from bhmopt.solver.ipopt.external import Cyipopt
from bhmopt.solver.plugin.any_solver import run_solver


@pytest.fixture
def ipopt(backend):
    with bo.use_as_ipopt(backend=backend):
        yield pyo.SolverFactory("ipopt")


def test_pyros_with_a_time_limit(ipopt):
    from pyomo.contrib.pyros import BoxSet

    m = pyo.ConcreteModel()
    m.x, m.q = pyo.Var(bounds=(0, 9), initialize=1), pyo.Param(initialize=1.0, mutable=True)
    m.enough, m.cost = pyo.Constraint(expr=m.x**2 >= m.q), pyo.Objective(expr=m.x)
    pyo.SolverFactory("pyros").solve(m, [m.x], [], [m.q], BoxSet([(1, 9)]), ipopt, ipopt, time_limit=60)
    assert m.x.value == pytest.approx(3, abs=1e-4) and not ipopt.options


def test_options_behave_as_a_bunch(ipopt, m):
    assert ipopt.options["max_iter"] is None and ipopt.options.tol is None
    made = pyo.SolverFactory("ipopt", options={"max_iter": 1})
    ipopt.options = {"max_iter": 1}
    for solver in (made, copy.deepcopy(ipopt), ipopt):
        assert solver.solve(m, load_solutions=False).solver.iteration_count == 1
        assert solver.options.pop("max_iter") == 1
        assert pyo.check_optimal_termination(solver.solve(m, load_solutions=False))


def test_it_describes_itself(ipopt):
    assert os.access(ipopt.executable(), os.X_OK) and len(ipopt.version()) == 4
    assert ipopt.has_capability("quadratic_constraint") and not ipopt.has_capability("sos1")


def test_model_solutions_holds_the_last_solution(ipopt, m):
    ipopt.solve(m)
    m.p = 1
    results = ipopt.solve(m)
    m.solutions.store_to(results)
    assert len(m.solutions) == len(m.clone().solutions) == 1
    assert results.solution[0].variable["x"]["Value"] == pytest.approx(1, abs=1e-6)
    m.x.value = 7
    m.solutions.select(0)
    assert m.x.value == pytest.approx(1, abs=1e-6)


def test_values_end_within_their_bounds(ipopt, m):
    m.x.setub(1)
    m.y.setlb(4)
    m.p = 9
    for solver in (ipopt, pyo.SolverFactory("ipopt_v2"), SolverFactory("ipopt")):
        solver.solve(m, solver_options={"tol": 1e-10})
        assert (m.x.value, m.y.value) == (1, 4)
    ipopt.solve(m, options={"tol": 1e-10, "honor_original_bounds": "no"})
    assert m.x.value > 1


def test_idaes_is_told_the_truth_about_hsl_and_others_still_fall_back(ipopt, m):
    has = pytest.importorskip("idaes.core.solvers").ipopt_has_linear_solver
    if ipopt.has_linear_solver("ma27"):
        pytest.skip("this Ipopt has MA27")
    assert (has("ma27"), has("mumps"), has("unheard_of")) == (False, True, False)
    assert (
        pyo.SolverFactory("ipopt", options={"linear_solver": "ma27"}).solve(m).solver.linear_solver == "mumps"
    )


def test_the_output_file_holds_the_log_without_tee(ipopt, m, tmp_path, capfd):
    ipopt.solve(m, options={"output_file": tmp_path / "log"})
    assert "EXIT: Optimal Solution Found" in (tmp_path / "log").read_text()
    assert capfd.readouterr().out == ""
    with pytest.raises(SolverOptionError, match="output_file"):
        ipopt.solve(m, options={"output_file": tmp_path / "missing" / "log"})


def test_the_output_file_and_the_results_hold_every_attempt(ipopt, m, tmp_path):
    m.cost.set_value(1e-9 * m.cost.expr)
    details = ipopt.solve(m, options={"output_file": tmp_path / "log"}).solver
    assert [attempt.name for attempt in details.attempts] == ["first solve", "rescaled"]
    assert details.iteration_count == sum(attempt.iterations for attempt in details.attempts)
    assert (tmp_path / "log").read_text().count("EXIT:") == (2 if ipopt.version() >= (3, 14, 13) else 1)


def test_an_option_file_counts_as_options_do(ipopt, m, tmp_path):
    file = tmp_path / "my options.opt"
    file.write_text('# a comment\nMAX_ITER 1  # kept\nmax_iter 9\ntol 1d-9\nmu_strategy "adaptive"\n')
    options = {"option_file_name": file, "max_iter": 50}
    assert ipopt.solve(m, options=options, load_solutions=False).solver.iteration_count == 1
    for text, named in (("linear_solver m57", "linear_solver"), ("tol", "has no value")):
        file.write_text(text)
        with pytest.raises(SolverOptionError, match=named):
            ipopt.solve(m, options=options)
    with pytest.raises(SolverOptionError, match="cannot be read"):
        ipopt.solve(m, options={"option_file_name": tmp_path / "missing"})


def test_an_option_file_chooses_the_linear_solver(ipopt, m, tmp_path, caplog):
    (tmp_path / "opt").write_text(f"linear_solver ma86\nhsllib {tmp_path / 'libhsl.so'}\n")
    assert pyo.check_optimal_termination(ipopt.solve(m, options={"option_file_name": tmp_path / "opt"}))
    assert "could not load the linear solver ma86" in caplog.text


def test_a_mistyped_library_is_reported_with_its_reason_even_where_failures_are_not(
    backend, m, tmp_path, caplog
):
    solver = pyo.SolverFactory("bhmopt_ipopt", backend=backend, hsllib=str(tmp_path / "libhls.so"))
    m.impossible = pyo.Constraint(expr=m.x**2 <= -1)
    assert not run_solver(solver, m).optimal
    (record,) = caplog.records
    assert "libhls.so' does not load" in record.message and "No such file" in record.message


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
def test_a_library_without_hsl_is_reported(solver, m, tmp_path, caplog):
    (tmp_path / "empty.c").write_text("int nothing;")
    subprocess.run(["cc", "-shared", "-o", tmp_path / "empty.so", tmp_path / "empty.c"], check=True)
    assert solver.solve(m, options={"hsllib": tmp_path / "empty.so"}).solver.linear_solver == "mumps"
    assert ("does not provide it" if solver.version() >= (3, 14) else "takes no hsllib") in caplog.text


def test_cyipopt_3_13_is_given_only_options_that_it_has(m, monkeypatch, tmp_path):
    cyipopt = pytest.importorskip("cyipopt", exc_type=ImportError)
    given = {}

    class Problem(cyipopt.Problem):
        def add_option(self, name, value):
            given[name] = value
            super().add_option(name, value)

    monkeypatch.setattr(cyipopt, "IPOPT_VERSION", (3, 13, 2))
    monkeypatch.setattr(cyipopt, "Problem", Problem)
    solver = pyo.SolverFactory("bhmopt_ipopt", backend="cyipopt", hsllib=str(tmp_path / "libhsl.so"))
    assert pyo.check_optimal_termination(solver.solve(m, timelimit=5))
    assert given["max_cpu_time"] == 5 and not {"max_wall_time", "hsllib"} & set(given)


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere the two libraries do not clash")
def test_cyipopt_stands_in_where_its_library_would_crash_casadi(m, monkeypatch):
    cyipopt = pytest.importorskip("cyipopt", exc_type=ImportError)
    monkeypatch.setattr(cyipopt, "IPOPT_VERSION", (3, 13, 2))
    monkeypatch.setattr(Cyipopt, "shadowed", False)
    monkeypatch.setattr(casadi, "nlpsol", None)
    pyo.SolverFactory("bhmopt_ipopt").solve(m, timelimit=5)
    assert (m.x.value, m.y.value) == pytest.approx((2, 1), abs=1e-6)
    system = SquareSystem(lambda z, p, xp: [z[0] ** 2 - p[0]], np.zeros(1), np.full(1, np.inf), 1)
    assert system.find(np.array([-1.0]), np.array([4.0])).z == pytest.approx([2])
