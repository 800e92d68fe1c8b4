"""The in-process solver against the `ipopt` executable and POUNCE: `python -m benchmarks.solver`."""

import gc
import importlib.util
import resource
import shutil
import statistics
import time
from functools import partial

import numpy as np
import pyomo.environ as pyo

import bhmopt as bo
from benchmarks import solver_models as models
from benchmarks import solver_other_models as others
from benchmarks import solver_untuned_models as untuned
from benchmarks.timing import print_table, seconds
from bhmopt.solver.ipopt.problem import CompiledProblem


def problems():
    from benchmarks import solver_flowsheets as flowsheets

    return {
        "IDAES CSTR": flowsheets.cstr,
        "IDAES heat exchanger": flowsheets.heat_exchanger,
        "IDAES flash": flowsheets.flash,
        "IDAES recycle": flowsheets.recycle,
        "Minimum-time car": models.minimum_time_car,
        "Kinetics fit": models.kinetics_fit,
        "Optimal control": models.oscillator_control,
        "Laplace": models.laplace,
        "Kinetics fit, large": partial(models.kinetics_fit, 30, 16),
        "Distillation": models.distillation,
        "Reaction-diffusion PDE": models.heated_rod,
        "Curve fit, 20,000 terms": models.curve_fit,
        "Scenario average": models.scenario_average,
    }


def other_problems():
    from benchmarks import solver_flowsheets as flowsheets

    return {
        "Hock-Schittkowski 71": others.hock_schittkowski_71,
        "Chemical equilibrium": others.chemical_equilibrium,
        "Power flow": others.power_flow,
        "All terms differ": others.varied_terms,
        "Charges on a sphere": others.charges_on_a_sphere,
        "Transport LP": others.transport,
        "Portfolio QP": others.portfolio,
        "Errors in variables": others.errors_in_variables,
        "IDAES tray column": flowsheets.tray_column,
        "IDAES HDA design": flowsheets.hda_design,
    }


def untuned_problems():
    from pyomo.contrib.parmest.examples.reactor_design.reactor_design import reactor_design_model

    return {
        "Hanging chain": untuned.hanging_chain,
        "Pooling": untuned.pooling,
        "Logistic regression": untuned.logistic_regression,
        "Circle packing": untuned.circle_packing,
        "parmest reactor": reactor_design_model,
        "IDAES methanol": untuned.methanol,
    }


def clocks():
    """Wall time, and the CPU time of this process and of the programs that it ran."""
    children = resource.getrusage(resource.RUSAGE_CHILDREN)
    return np.array([time.perf_counter(), time.process_time() + children.ru_utime + children.ru_stime])


def compare(m, peers, rounds=5):
    """Solve with each peer, then with a new solver of ours, then with that again, all from one start.

    Returns the number of variables, each one's median (wall, CPU) seconds, and the largest relative
    difference between our point and the first peer's.
    """
    variables = list(m.component_data_objects(pyo.Var))
    start = [v.value for v in variables]

    def timed(solver):
        for variable, value in zip(variables, start, strict=True):
            variable.set_value(value, skip_validation=True)
        began = clocks()
        results = solver.solve(m)
        elapsed = clocks() - began
        solved = pyo.check_optimal_termination(results)
        point = np.array([v.value for v in variables], dtype=float)
        return elapsed if solved else elapsed * np.nan, point, results.problem.number_of_variables

    gc.collect()  # or whoever comes first pays for the garbage of building the model
    times = []
    for _ in range(rounds if len(variables) < 3000 else min(rounds, 3)):
        ours = pyo.SolverFactory("bhmopt_ipopt")
        runs = [timed(solver) for solver in (*peers, ours, ours)]
        times.append([elapsed for elapsed, _, _ in runs])
    (_, expected, _), (_, found, size) = runs[0], runs[-1]
    return size, np.median(times, axis=0), np.nanmax(np.abs(found - expected) / np.fmax(np.abs(expected), 1))


def print_comparison(builders, peers):
    """How many times faster ours is, in CPU time unless it says wall. A solve that fails gives NaN."""
    rows = []
    for name, build in builders.items():
        with bo.use_as_ipopt():
            m = build()
        size, (executable, pounce, first, again), difference = compare(m, peers)
        ratios = [
            pounce[1] / first[1],
            pounce[0] / first[0],
            executable[1] / first[1],
            executable[1] / again[1],
        ]
        rows.append((name, size, 1000 * first[1], *ratios, f"{difference:.0e}"))
    means = [
        statistics.geometric_mean(column[np.isfinite(column)])
        for column in np.array([r[3:7] for r in rows]).T
    ]
    header = ["Model", "Variables", "First solve (ms)", "POUNCE / it", "The same, wall", "Executable / it"]
    header += ["Executable / re-solve", "Difference"]
    print_table(header, [*rows, ("Geometric mean", "", "", *means, "")])


def find_peers():
    """The executable and POUNCE, or nothing. Call it before IDAES is imported, which changes PATH."""
    executable = shutil.which("ipopt")
    if executable is None or importlib.util.find_spec("pyomo_pounce") is None:
        return []
    importlib.import_module("pyomo_pounce")
    return [pyo.SolverFactory("ipopt", executable=executable), pyo.SolverFactory("pounce")]


def main():
    if peers := find_peers():
        for builders in (problems, other_problems, untuned_problems):
            print_comparison(builders(), peers)
    else:
        print("Skipping the comparison: it needs an ipopt executable on PATH, and pyomo-pounce.\n")

    rows = []
    for scenarios in (2_000, 5_000, 20_000):
        m = models.scenario_average(scenarios)
        elapsed = seconds(lambda m=m: CompiledProblem(m).functions, repeats=3, clock=time.process_time)
        rows.append((scenarios, elapsed, 1e6 * elapsed / scenarios))
    print_table(["Scenarios in one average", "Translation and derivatives (s)", "µs per scenario"], rows)


if __name__ == "__main__":
    main()
