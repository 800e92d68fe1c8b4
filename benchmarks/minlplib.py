"""The search over integers, on MINLPLib instances with known optima.

    python -m benchmarks.minlplib FOLDER [--seconds 30] [NAME ...]

FOLDER holds the instances in MINLPLib's Pyomo format, as NAME.py, and its `minlplib.solu`. They are run as
Python. Each is solved in a process of its own, so that a crash is counted.
"""

import argparse
import logging
import multiprocessing
import runpy
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path

import pyomo.environ as pyo

import bhmopt  # noqa: F401  (registers the solver)

TOLERANCE = 1e-4  # relative, on the objective


def solve(path: Path, optimum: float, seconds: float) -> tuple[str, str]:
    """The kind of result, and its details."""
    logging.disable(logging.WARNING)
    model = runpy.run_path(str(path))["model"]
    began = time.process_time()
    results = pyo.SolverFactory("bhmopt_ipopt").solve(model, options={"max_cpu_time": seconds})
    spent = time.process_time() - began
    condition = str(results.solver.termination_condition)
    objective = next(model.component_data_objects(pyo.Objective, active=True))
    value = pyo.value(objective) if results.solver.constraint_violation <= 1e-4 else float("nan")
    shortfall = int(objective.sense) * (value - optimum) / max(abs(optimum), 1.0)
    if condition in ("infeasible", "unbounded") or shortfall < -TOLERANCE:
        kind = "false verdict"
    elif shortfall <= TOLERANCE:
        kind = "solved" if condition == "optimal" else "reached, not finished"
    elif condition == "optimal":
        kind = "local optimum" if "local optimum" in results.solver.message else "false verdict"
    else:
        kind = "not reached"
    iterations = results.solver.iteration_count
    return kind, f"{condition:13} {value:12.6g} of {optimum:12.6g} {iterations:6} iterations {spent:5.1f} s"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--seconds", type=float, default=30, help="CPU time for each instance")
    arguments = parser.parse_intermixed_args()
    lines = map(str.split, (arguments.folder / "minlplib.solu").read_text().splitlines())
    optima = {words[1]: float(words[2]) for words in lines if words[:1] == ["=opt="]}
    context = multiprocessing.get_context("fork")
    kinds: Counter[str] = Counter()
    for name in arguments.names or sorted(optima.keys() & {p.stem for p in arguments.folder.glob("*.py")}):
        with ProcessPoolExecutor(1, context) as pool:
            job = pool.submit(solve, arguments.folder / f"{name}.py", optima[name], arguments.seconds)
            try:
                kind, details = job.result()
            except BrokenProcessPool:
                kind, details = "crash", ""
        kinds[kind] += 1
        print(f"{name:22} {kind:22} {details}", flush=True)
    print(f"Of {kinds.total()}:", ", ".join(f"{number} {kind}" for kind, number in kinds.most_common()))


if __name__ == "__main__":
    main()
