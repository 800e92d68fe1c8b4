"""Calibrating IDAES's saponification CSTR, against a bootstrap in parmest on the same data.

The peer runs on the `ipopt` executable, which must be on PATH.
"""

import argparse
import time
from contextlib import nullcontext

import numpy as np
import pandas as pd
import pyomo.environ as pyo
from pyomo.contrib.parmest import parmest
from pyomo.contrib.parmest.experiment import Experiment
from pyomo.core.expr import replace_expressions

import bhmopt as bo
from benchmarks.equation_model_cstr import INPUTS, OUTPUTS, PARAMETERS, PRIORS, build, experiments, reactor
from benchmarks.timing import print_table


class Run(Experiment):
    """One row of the data, as an initialised model with parmest's labels."""

    def __init__(self, row: pd.Series) -> None:
        super().__init__(m := build())
        for name, path in INPUTS.items():
            m.find_component(path).fix(row[name])
        m.fs.cstr.initialize(solver="ipopt", outlvl=40)
        m.experiment_outputs, m.unknown_parameters = pyo.Suffix(), pyo.Suffix()
        # parmest takes an output's first index to be its data point.
        m.measured = pyo.Expression([0], initialize=m.find_component(OUTPUTS["NaOH"]))
        m.experiment_outputs[m.measured[0]] = row["NaOH"]
        # parmest cannot free these Params of IDAES, so well-scaled Vars take their place.
        factor, energy = map(m.find_component, PARAMETERS.values())
        m.log_A, m.E_kJ = pyo.Var(initialize=np.log(factor.value)), pyo.Var(initialize=energy.value / 1000)
        swap = {id(factor): pyo.exp(m.log_A), id(energy): 1000 * m.E_kJ}
        for constraint in m.component_data_objects(pyo.Constraint, active=True):
            constraint.set_value(replace_expressions(constraint.expr, swap))
        for parameter in (m.log_A, m.E_kJ):
            parameter.fix()
            m.unknown_parameters[parameter] = pyo.ComponentUID(parameter)


def estimator(X: pd.DataFrame, Y: pd.DataFrame) -> parmest.Estimator:
    return parmest.Estimator([Run(row) for _, row in X.join(Y).iterrows()], obj_function="SSE")


def on_parmest_scale(draws: pd.DataFrame) -> pd.DataFrame:
    return pd.DataFrame({"log_A": np.log(draws["A"]), "E_kJ": draws["E"] / 1000})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=8, help="experiments in the data")
    parser.add_argument("--sampler", choices=["importance", "nuts"], default="importance")
    parser.add_argument("--in-process", action="store_true", help="give parmest bhmopt's Ipopt instead")
    arguments = parser.parse_args()
    X, Y = experiments(arguments.rows)

    def calibrate(**options: object) -> bo.HybridModel:
        return bo.calibrate(reactor(), X, Y, priors=PRIORS, sampler=arguments.sampler, seed=0, **options)

    def summary(draws: pd.DataFrame) -> list[str]:
        return [f"{draws[name].mean():.2f} ± {draws[name].std():.2f}" for name in ("log_A", "E_kJ")]

    with bo.use_as_ipopt() if arguments.in_process else nullcontext():
        start = time.perf_counter()
        bootstrap = estimator(X, Y).theta_est_bootstrap(200, seed=0)
        peer = time.perf_counter() - start
    rows = [["parmest, 200 bootstrap samples", 200, peer, 1.0, *summary(bootstrap)]]
    for label, options in (("calibrate(discrepancy=False)", {"discrepancy": False}), ("calibrate()", {})):
        start = time.perf_counter()
        hybrid = calibrate(**options)
        taken, effective = time.perf_counter() - start, round(hybrid.diagnostics.effective_draws)
        rows.append([label, effective, taken, peer / taken, *summary(on_parmest_scale(hybrid.draws))])
    print_table(
        ["Method, from building the model", "Effective draws", "s", "Speed-up", "ln A", "E (kJ/mol)"], rows
    )


if __name__ == "__main__":
    main()
