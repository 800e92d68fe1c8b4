"""Solves in threads give the right answers, and leave the process as they found it."""

import gc
import io
import logging
import multiprocessing
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pyomo.environ as pyo
import pytest

from bhmopt.compile.threads import SOLVER_LOCK, muted, stdout_to
from bhmopt.solver.plugin.any_solver import available_solver, run_solver


def process_state():
    loggers = map(logging.getLogger, ("pyomo", "pyomo.core", "bhmopt.solver"))
    return sys.stdout, gc.isenabled(), [(g.handlers[:], g.filters[:], g.propagate, g.level) for g in loggers]


def in_another_thread(function):
    with ThreadPoolExecutor(1) as executor:
        executor.submit(function).result()


@pytest.fixture
def frequent_switches():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(interval)


def test_threads_share_a_solver_and_keep_their_own_logs(solver, m, tmp_path, capfd, frequent_switches):
    def solve(i):
        model = models[i]
        model.p = i / 10
        if i % 3 == 0:
            assert run_solver(available_solver("bhmopt_ipopt"), model).optimal
        else:
            solver.solve(model, tee=i % 3 == 1, logfile=tmp_path / f"{i}.log")
        return model.x.value

    before, models = process_state(), [m.clone() for _ in range(24)]
    with ThreadPoolExecutor(6) as executor:
        found = list(executor.map(solve, range(24)))
    assert found == pytest.approx([(i / 10 + 1) / 2 for i in range(24)], abs=1e-6)
    assert process_state() == before
    assert [path.read_text().count("EXIT:") for path in tmp_path.iterdir()] == [1] * 16
    assert capfd.readouterr().out.count("EXIT:") == 8


def test_other_threads_print_and_log_as_usual_meanwhile(capsys, caplog):
    logger = logging.getLogger("bhmopt.solver")
    with stdout_to(own := io.StringIO()), muted(logger.name):
        print("mine")
        logger.warning("mine")
        in_another_thread(lambda: (print("theirs"), logger.warning("theirs")))
    assert (own.getvalue(), capsys.readouterr().out, caplog.messages) == ("mine\n", "theirs\n", ["theirs"])


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
@pytest.mark.filterwarnings("ignore:.*fork.*")
def test_a_process_forked_during_a_solve_can_solve(m):
    def hold():
        with SOLVER_LOCK:
            held.set()
            time.sleep(0.1)

    held = threading.Event()
    threading.Thread(target=hold).start()
    held.wait()
    child = multiprocessing.get_context("fork").Process(
        target=pyo.SolverFactory("bhmopt_ipopt").solve, args=[m]
    )
    child.start()
    child.join(60)
    child.kill()
    assert child.exitcode == 0
