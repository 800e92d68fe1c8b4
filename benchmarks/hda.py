"""Calibrating and optimising the HDA flowsheet, against a bootstrap in parmest on the same data.

Needs `pip install --no-deps idaes-examples`. The peer runs on the `ipopt` executable, which must be on PATH.
"""

import argparse
import logging
import os
import time

import numpy as np
import pandas as pd
import pyomo.environ as pyo
from pyomo.contrib.parmest import parmest
from pyomo.contrib.parmest.experiment import Experiment

import bhmopt as bo
from benchmarks import hda_flowsheet as hda
from benchmarks.timing import print_table

SAMPLES = 200


class Run(Experiment):
    """One row of the data, as a solved copy of the flowsheet with parmest's labels."""

    def __init__(self, flowsheet: pyo.ConcreteModel, row: pd.Series) -> None:
        super().__init__(m := flowsheet.clone())
        for name, path in hda.INPUTS.items():
            m.find_component(path).fix(row[name])
        pyo.SolverFactory("bhmopt_ipopt").solve(m)
        m.experiment_outputs, m.unknown_parameters = pyo.Suffix(), pyo.Suffix()
        m.experiment_outputs.update((m.find_component(path), row[name]) for name, path in hda.OUTPUTS.items())
        for name, path in hda.PARAMETERS.items():
            parameter = m.find_component(path)
            parameter.bounds = hda.PRIORS[name]
            m.unknown_parameters[parameter] = pyo.ComponentUID(parameter)


def processor_time() -> float:
    """With that of child processes, since parmest solves in one."""
    return time.process_time() + sum(os.times()[2:4])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples", type=int, default=2, help=f"bootstrap samples timed, of {SAMPLES}")
    parser.add_argument("--seed", type=int, default=0, help="of the data")
    arguments = parser.parse_args()
    logging.getLogger("idaes").setLevel(logging.ERROR)
    flowsheet = hda.build()
    X, Y = hda.experiments(hda.glass_box(flowsheet), seed=arguments.seed)

    def summary(draws: pd.DataFrame) -> list[str]:
        return [f"{column.mean():.1f} ± {column.std():.1f}" for _, column in draws.items()]

    rows, peer = [], np.nan
    if arguments.samples:
        estimator = parmest.Estimator([Run(flowsheet, row) for _, row in X.join(Y).iterrows()], "SSE")
        start = processor_time()
        bootstrap = estimator.theta_est_bootstrap(arguments.samples, seed=0)
        peer = (processor_time() - start) * SAMPLES / arguments.samples
        label = f"parmest, {SAMPLES} bootstrap samples, scaled from {arguments.samples}"
        rows.append([label, peer, 1.0, *summary(bootstrap[list(hda.PARAMETERS.values())])])
    for label, options in (("calibrate(discrepancy=False)", {"discrepancy": False}), ("calibrate()", {})):
        start = processor_time()
        hybrid = bo.calibrate(hda.glass_box(flowsheet), X, Y, priors=hda.PRIORS, **options)
        taken = processor_time() - start
        rows.append([label, taken, peer / taken, *summary(hybrid.draws[list(hda.PARAMETERS)])])
    print_table(["Method", "Processor s", "Speed-up", "Midpoint (K)", "Width (K)"], rows)

    start = processor_time()
    solution = bo.solve(m := hda.design(hybrid))
    taken, chosen = processor_time() - start, {name: m.setting[name].value for name in hda.INPUTS}
    response = hybrid.glass_box.solve(chosen, hda.TRUTH).iloc[0]
    print_table(
        ["Decision", "Processor s", *hda.INPUTS, "Stated probability", "True purity", "True production"],
        [[f"{solution.starts} starts", taken, *chosen.values(), pyo.value(m.on_specification), *response]],
    )


if __name__ == "__main__":
    main()
