"""The in-process solver against the `ipopt` executable: `python -m benchmarks.solver`."""

import shutil
import statistics
import time
from functools import partial

import numpy as np
import pyomo.environ as pyo

import bhmopt as bo
from benchmarks import solver_models as models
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


def compare(m, executable):
    """Median seconds for the executable, a first solve and a re-solve, taken in turn from one start."""
    variables = list(m.component_data_objects(pyo.Var))
    start = [v.value for v in variables]

    def timed(solver):
        for variable, value in zip(variables, start, strict=True):
            variable.set_value(value, skip_validation=True)
        began = time.perf_counter()
        results = solver.solve(m)
        elapsed = time.perf_counter() - began
        pyo.assert_optimal_termination(results)
        return (
            elapsed,
            np.array([v.value for v in variables], dtype=float),
            results.problem.number_of_variables,
        )

    rounds = []
    for _ in range(7 if len(variables) < 3000 else 3):
        solver = pyo.SolverFactory("bhmopt_ipopt")
        rounds.append([timed(s) for s in (pyo.SolverFactory("ipopt", executable=executable), solver, solver)])
    theirs, first, again = (statistics.median(run[0] for run in runs) for runs in zip(*rounds, strict=True))
    (_, expected, _), (_, found, size), _ = rounds[-1]
    difference = np.nanmax(np.abs(found - expected) / np.maximum(np.abs(expected), 1))
    return size, theirs, first / theirs, again / theirs, f"{difference:.0e}"


def main():
    executable = shutil.which("ipopt")  # before IDAES changes PATH
    if executable is None:
        print("Skipping the comparison: it needs an ipopt executable on PATH.\n")
    else:
        rows = []
        for name, build in problems().items():
            with bo.use_as_ipopt():
                m = build()
            rows.append((name, *compare(m, executable)))
        means = [statistics.geometric_mean(row[column] for row in rows) for column in (3, 4)]
        header = ["Model", "Variables", "Executable (s)", "First solve / it", "Re-solve / it", "Difference"]
        print_table(header, [*rows, ("Geometric mean", "", "", *means, "")])

    rows = []
    for scenarios in (2_000, 5_000, 20_000):
        m = models.scenario_average(scenarios)
        elapsed = seconds(lambda m=m: CompiledProblem(m).functions, repeats=3)
        rows.append((scenarios, elapsed, 1e6 * elapsed / scenarios))
    print_table(["Scenarios in one average", "Translation and derivatives (s)", "µs per scenario"], rows)


if __name__ == "__main__":
    main()
