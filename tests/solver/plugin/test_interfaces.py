"""Multipliers, scaling, options, logs and interruption, through Pyomo's two interfaces."""

import io
import pickle
import signal
import subprocess
import sys

import pyomo.environ as pyo
import pytest
from pyomo.contrib.solver.common.factory import SolverFactory
from pyomo.contrib.solver.common.results import TerminationCondition
from pytest import approx

import bhmopt as bo
from benchmarks.solver_models import oscillator_control
from bhmopt.compile.errors import SolverOptionError
from bhmopt.solver.ipopt import options as solver_options
from bhmopt.solver.plugin.interface import Ipopt

IMPORTS = ("dual", "rc", "ipopt_zL_out", "ipopt_zU_out")


def with_active_bounds(m, sense):
    """The optimum moves to (1, 2.5, 0), with x at its upper bound and z at its lower one."""
    m.z = pyo.Var(bounds=(0, None))
    m.x.setub(1)
    m.limit.set_value(m.x + m.y >= 3.5)
    m.cost.set_value(sense * (m.cost.expr + 3 * m.z))
    m.cost.sense = sense
    for name in IMPORTS:
        m.add_component(name, pyo.Suffix(direction=pyo.Suffix.IMPORT))
    return m


@pytest.mark.parametrize("sense", [1, -1])
@pytest.mark.parametrize("scaled", [False, True])
@pytest.mark.parametrize("load_later", [False, True])
def test_multipliers_are_sensitivities(solver, m, sense, scaled, load_later):
    with_active_bounds(m, sense)
    if scaled:
        m.scaling_factor = pyo.Suffix(direction=pyo.Suffix.EXPORT)
        m.scaling_factor.update([(m.x, 10), (m.y, 0.2), (m.z, 3), (m.limit, -7), (m.cost, 0.5)])
    results = solver.solve(m, load_solutions=not load_later)
    if load_later:
        m.solutions.load_from(results)
    assert (m.x.value, m.y.value, m.dual[m.limit]) == approx((1, 2.5, sense))
    assert (m.rc[m.x], m.rc[m.z]) == approx((-5 * sense, 3 * sense))
    assert (m.ipopt_zU_out[m.x], m.ipopt_zL_out[m.z]) == approx((-5 * sense, 3 * sense))
    assert (len(m.ipopt_zU_out), len(m.ipopt_zL_out)) == (1, 1)


@pytest.mark.parametrize("sense", [1, -1])
def test_multipliers_match_the_executable(solver, m, sense, ipopt_executable):
    theirs = with_active_bounds(m, sense).clone()
    solver.solve(m)
    pyo.SolverFactory("ipopt", executable=ipopt_executable).solve(theirs)
    for name in ("dual", "ipopt_zL_out", "ipopt_zU_out"):
        ours, expected = ({c.name: v for c, v in model.component(name).items()} for model in (m, theirs))
        assert ours == approx(expected)


@pytest.mark.parametrize("sense", [1, -1])
def test_a_warm_start_at_the_optimum_has_nothing_to_do(solver, m, sense):
    with_active_bounds(m, sense)
    m.dual.direction = pyo.Suffix.IMPORT_EXPORT
    solver.solve(m)
    for side in "LU":
        m.add_component(f"ipopt_z{side}_in", pyo.Suffix(direction=pyo.Suffix.EXPORT))
        m.component(f"ipopt_z{side}_in").update(m.component(f"ipopt_z{side}_out"))
    pushes = ("bound_push", "mult_bound_push", "slack_bound_push")
    options = {f"warm_start_{name}": 1e-12 for name in pushes} | {"tol": 1e-6, "max_iter": 0}
    assert not pyo.check_optimal_termination(solver.solve(m, options=options, load_solutions=False))
    assert pyo.check_optimal_termination(solver.solve(m, options=options, warmstart=True))
    assert pyo.check_optimal_termination(solver.solve(m, options=options | {"warm_start_init_point": "yes"}))


@pytest.mark.parametrize(
    ("name", "settings", "scaled"),
    [
        ("bhmopt_ipopt", {}, True),
        ("ipopt_v2", {}, True),
        ("ipopt_v2", {"writer_config": {"scale_model": False}}, False),
        ("ipopt", {}, False),
        ("ipopt", {"options": {"nlp_scaling_method": "user-scaling"}}, True),
    ],
)
def test_when_scaling_factors_apply(m, backend, capsys, name, settings, scaled):
    m.scaling_factor = pyo.Suffix(direction=pyo.Suffix.EXPORT)
    m.scaling_factor[m.cost] = 2
    with bo.use_as_ipopt():
        pyo.SolverFactory(name, backend=backend).solve(m, tee=True, **settings)
    assert ("   0  1.7000000e+01" if scaled else "   0  8.5000000e+00") in capsys.readouterr().out


def test_options_hold_for_one_call(solver, m):
    solver.options["max_iter"] = 50
    results = solver.solve(m, options={"max_iter": 1}, timelimit=100)
    assert results.solver.termination_condition == pyo.TerminationCondition.maxIterations
    assert (solver.options.value(), solver.config.time_limit) == ({"max_iter": 50}, None)
    assert pyo.check_optimal_termination(solver.solve(m))
    solver.options.max_iter = 0
    m.x.value = 0
    assert not pyo.check_optimal_termination(solver.solve(m, options={"tol": 1e-9}))


def test_set_options_reads_text(solver, m):
    solver.set_options("max_iter=1 tol=1e-9")
    assert solver.solve(m, load_solutions=False).solver.iteration_count == 1


def test_options_as_people_write_them(solver, m):
    options = {
        "tol": "1e-6",
        "mu_init": 1,
        "honor_original_bounds": True,
        "halt_on_ampl_error": "yes",
        "outlev": 2,
    }
    assert pyo.check_optimal_termination(solver.solve(m, options=options))
    m.x.value = 0
    for settings in ({"options": {"OF_max_iter": "1"}}, {"options_string": "tol=1e-9 max_iter=1"}):
        assert solver.solve(m, load_solutions=False, **settings).solver.iteration_count == 1


@pytest.mark.parametrize(
    "options", [{"tolerance": 1}, {"tol": -1}, {"tol": "small"}, {"mu_strategy": 3}, {"linear_solver": "m57"}]
)
def test_a_bad_option_is_named_quietly(solver, m, capfd, options):
    with pytest.raises(SolverOptionError, match=next(iter(options))):
        solver.solve(m, options=options)
    assert capfd.readouterr() == ("", "")


def test_an_options_file_is_read_only_on_request(solver, m, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "ipopt.opt").write_text("max_iter 1\n")
    assert solver.solve(m, options={"option_file_name": "ipopt.opt"}).solver.iteration_count == 1
    assert pyo.check_optimal_termination(solver.solve(m))
    assert [path.name for path in tmp_path.iterdir()] == ["ipopt.opt"]


def test_a_missing_hsl_library_falls_back_and_says_so_once(solver, m, tmp_path, caplog, capfd):
    if solver.has_linear_solver("ma57"):
        pytest.skip("this Ipopt has MA57")
    options = {"linear_solver": "ma57", "hsllib": tmp_path / "libhsl.so", "ma57_automatic_scaling": "yes"}
    for _ in range(2):
        results = solver.solve(m, options=options)
        assert pyo.check_optimal_termination(results)
        assert results.solver.linear_solver == "mumps"
    assert caplog.text.count("could not load the linear solver ma57") == 1
    assert capfd.readouterr().out == ""


def test_ma57_is_the_default_where_it_loads(monkeypatch):
    library = (("hsllib", "working.so"),)
    monkeypatch.setattr(
        solver_options, "has_linear_solver", lambda _, name, given: name == "mumps" or given == library
    )
    chosen = solver_options.ipopt_options(dict(library), "bundled")
    assert (chosen["linear_solver"], chosen["hsllib"]) == ("ma57", "working.so")


def test_it_is_silent_unless_asked(solver, solver_v2, m, capfd, tmp_path):
    solver.solve(m, options={"print_level": 5})
    assert capfd.readouterr() == ("", "")
    solver.solve(m, tee=True)
    assert "EXIT: Optimal Solution Found" in capfd.readouterr().out
    results = solver_v2.solve(m, tee=(stream := io.StringIO()))
    solver.solve(m, logfile=tmp_path / "log", options={"output_file": tmp_path / "out"})
    for log in (stream.getvalue(), results.solver_log, *(path.read_text() for path in tmp_path.iterdir())):
        assert log.count("EXIT: Optimal Solution Found") == 1
    assert capfd.readouterr() == ("", "")


def test_arguments_meant_for_the_executable_are_accepted(m):
    solver = pyo.SolverFactory("bhmopt_ipopt", solver_io="nl", executable="/no/ipopt")
    settings = {"suffixes": ["dual"], "keepfiles": True, "symbolic_solver_labels": True}
    assert pyo.check_optimal_termination(solver.solve(m, **settings))


def test_time_limit(solver, solver_v2, m):
    results = solver_v2.solve(m, time_limit=0, raise_exception_on_nonoptimal_result=False)
    assert results.termination_condition is TerminationCondition.maxTimeLimit
    assert (
        solver.solve(m, timelimit=1e-9).solver.termination_condition == pyo.TerminationCondition.maxTimeLimit
    )


@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="needs a timer signal")
def test_ctrl_c_stops_the_solve_and_the_solver_still_works(solver):
    m = oscillator_control(5)
    endless = {"tol": 1e-300, "acceptable_iter": 0, "tiny_step_tol": 0, "max_iter": 10**5}
    solver.solve(m, load_solutions=False)
    previous = signal.signal(signal.SIGVTALRM, lambda *_: signal.raise_signal(signal.SIGINT))
    usual = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_VIRTUAL, 0.1)
            for _ in range(20):
                solver.solve(m, options=endless, load_solutions=False)
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, previous)
        signal.signal(signal.SIGINT, usual)
    assert pyo.check_optimal_termination(solver.solve(m))


def test_a_solution_just_outside_a_bound_loads_without_a_warning(solver, m, caplog):
    m.x.setub(1)
    m.p = 9
    solver.solve(m, options={"tol": 1e-10, "honor_original_bounds": "no"})
    assert 1 < m.x.value < 1 + 2e-8
    assert not caplog.text


def test_a_used_solver_pickles(solver, m):
    solver.options["max_iter"] = 1
    solver.solve(m)
    assert pickle.loads(pickle.dumps(solver)).solve(m).solver.iteration_count == 1


def test_use_as_ipopt_is_reversible():
    def ours():
        solvers = pyo.SolverFactory("ipopt"), pyo.SolverFactory("ipopt_v2"), SolverFactory("ipopt")
        return [isinstance(solver, Ipopt) for solver in solvers]

    with bo.use_as_ipopt():
        assert all(ours())
    assert not any(ours())
    undo = bo.use_as_ipopt()
    assert all(ours())
    undo.close()
    assert not any(ours())


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_each_backend_loads_only_its_own_ipopt(backend):
    script = f"""
import bhmopt, pyomo.environ as pyo
m = pyo.ConcreteModel(); m.x = pyo.Var(); m.o = pyo.Objective(expr=(m.x - 1) ** 2)
pyo.assert_optimal_termination(pyo.SolverFactory("bhmopt_ipopt", backend="{backend}").solve(m))
print({{"casadi" in line for line in open("/proc/self/maps") if "libipopt" in line}})
"""
    run = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=False)
    if "CXXABI" in run.stderr or "GLIBCXX" in run.stderr:
        pytest.skip("cyipopt's Ipopt needs its own libstdc++ in LD_PRELOAD")
    assert (run.stdout.strip(), run.stderr) == (str({backend == "bundled"}), "")
