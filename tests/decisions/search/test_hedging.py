"""Progressive hedging against the extensive form."""

import inspect
import json
import os
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pyomo.environ as pyo
import pytest

import bhmopt as bo
from tests.decisions.recourse.newsvendor import demand, newsvendor, two_markets

pytestmark = pytest.mark.skipif(
    not (find_spec("mpisppy") and find_spec("mpi4py")), reason="needs mpi-sppy, mpi4py and an MPI library"
)


@pytest.mark.skipif(not shutil.which("mpiexec"), reason="needs mpiexec on PATH")
def test_two_ranks_match_the_extensive_form(tmp_path):
    command = ["mpiexec", "-n", "2", sys.executable, "-m", "tests.decisions.recourse.newsvendor", "."]
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[3])}
    run = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=110)
    assert (run.returncode, run.stdout) == (0, ""), run.stderr
    first, second = (json.loads(path.read_text()) for path in tmp_path.iterdir())
    m = two_markets()
    assert first == second
    assert first["ranks"] == 2
    assert first["objective"] == pytest.approx(bo.solve(m, starts=1).objective, rel=1e-3)
    assert first["decision"] == pytest.approx([m.order(), m.x()], rel=1e-3)


def test_cvar_in_bundles_on_one_rank():
    hedged, whole = (newsvendor(demand(), level=0.8, money=1e4) for _ in range(2))
    found = bo.solve(hedged, solver=bo.ProgressiveHedging(bundles=3, tolerance=1e-4))
    assert found.objective == pytest.approx(bo.solve(whole).objective, rel=1e-4)
    assert hedged.cost() == pytest.approx(whole.cost(), rel=1e-3)


def test_running_out_of_iterations_is_no_solution():
    with pytest.raises(bo.SolveError, match="maxIterations"):
        bo.solve(newsvendor(demand()), solver=bo.ProgressiveHedging(iterations=2))


@pytest.mark.parametrize("tie", ["constraint", "objective"])
def test_a_model_that_does_not_separate_is_refused(tie):
    m = newsvendor(demand())
    sales = m.u.expectation(m.sales)
    if tie == "constraint":
        m.target = pyo.Constraint(expr=sales <= -400)
    else:
        m.cost.set_value(m.order + (1 + m.order) * sales)
    with pytest.raises(bo.ModelError, match="ties the scenarios together"):
        bo.solve(m, solver=bo.ProgressiveHedging())


def test_the_private_names_of_mpi_sppy_are_unchanged():
    from mpisppy import phbase, spbase

    advice = "mpi-sppy has renamed a private attribute: update decisions/search/mpisppy_internals.py"
    assert "self._PHIter" in inspect.getsource(phbase), advice
    assert "._mpisppy_probability" in inspect.getsource(spbase), advice


def test_subproblems_that_stop_short_are_no_solution():
    @pyo.SolverFactory.register("no_iterations")
    class Limited(pyo.SolverFactory.get_class("bhmopt_ipopt")):
        def solve(self, model, **options):
            return super().solve(model, options={"max_iter": 0}, **options)

    hedging = bo.ProgressiveHedging(solver="no_iterations", iterations=50)
    try:
        with pytest.raises(bo.SolveError, match="maxIterations"):
            bo.solve(newsvendor(demand(), scenarios=4, sample=17), solver=hedging, starts=1)
    finally:
        pyo.SolverFactory.unregister("no_iterations")
