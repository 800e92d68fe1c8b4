"""Calibration against the same joint model written in PyMC, and with a decision against scikit-learn's GP.

python -m benchmarks.calibration
"""

import resource
import time

import arviz
import numpy as np
import pymc as pm

import bhmopt as bo
from benchmarks.calibration_problems import Problem, coverage
from benchmarks.gp import scikit_learn
from benchmarks.timing import print_table, seconds
from models.ballistics import INPUT_BOUNDS, X, Y, shot

#: Rows, inputs, parameters and outputs.
SIZES = [
    (6, 2, 1, 1),
    (6, 8, 10, 3),
    (60, 2, 1, 1),
    (60, 8, 10, 3),
    (600, 2, 1, 1),
    (600, 4, 4, 2),
    (600, 8, 10, 3),
]


def in_pymc(draws, tune=1000):
    """Sample the joint ballistics posterior as a PyMC user would, and return the least effective size."""
    x, y = X.to_numpy() / np.ptp(list(INPUT_BOUNDS.values()), axis=1), Y["y"].to_numpy()
    parabola = (X["v0"] ** 2 * np.sin(np.radians(2 * X["psi"]))).to_numpy()
    s0 = np.sqrt(np.linalg.lstsq(parabola[:, None], y)[1][0] / 5)
    with pm.Model():
        inv_g = pm.Uniform("inv_g", 0.001, 1)
        lengths = pm.LogNormal("lengths", np.log(0.5), 0.5, shape=2)
        sd, noise = pm.LogNormal("sd", np.log(1.5 * s0), 1), pm.LogNormal("noise", np.log(0.3 * s0), 1.5)
        covariance = sd**2 * pm.gp.cov.Matern52(2, ls=lengths)(x) + noise**2 * np.eye(len(y))
        pm.MvNormal("y", inv_g * parabola, covariance, observed=y)
        options = {"quiet": True, "progressbar": False, "compute_convergence_checks": False}
        trace = pm.sample(draws, tune=tune, chains=2, cores=1, random_seed=0, nuts_sampler="pymc", **options)
    values = [
        trace["posterior"][name].values.reshape(2, draws, -1) for name in ("inv_g", "lengths", "sd", "noise")
    ]
    return min(float(arviz.ess(chains)) for chains in np.concatenate(values, axis=2).transpose(2, 0, 1))


def timed(work, *arguments, **options):
    start = time.perf_counter()
    result = work(*arguments, **options)
    return result, time.perf_counter() - start


def against_pymc():
    def calibrate():
        return bo.calibrate(shot, X, Y, priors={"inv_g": (0.001, 1)}, input_bounds=INPUT_BOUNDS, seed=0)

    # Fills PyTensor's cache of compiled code.
    in_pymc(10, tune=10)
    effective, peer = timed(in_pymc, 2500)
    own = seconds(calibrate)
    # PyMC gets credit for any draws beyond the 2,000; bhmopt gets none.
    ratio = peer * min(1, 2000 / effective) / own
    print_table(
        ["Ballistics, joint posterior", "Effective draws", "Seconds", "Speed-up for 2,000"],
        [
            ["PyMC, warm cache", round(effective), peer, ""],
            ["bhmopt", round(calibrate().diagnostics.effective_draws), own, ratio],
        ],
    )


def by_size():
    rows = []
    for count, *shape in SIZES:
        problem = Problem(*shape)
        (x, y, _), (new, observed, _) = problem.data(count, seed=1), problem.data(200, seed=2)
        hybrid, calibrating = timed(problem.calibrate, x, y, seed=0)
        _, deciding = timed(problem.decide, hybrid)
        row = [count, *shape, calibrating, deciding, f"{coverage(hybrid.predict(new), observed):.0%}"]
        row.append(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024)
        if count == 600:
            _, peer = timed(scikit_learn, x, y, restarts=5)
            row += [peer, peer / (calibrating + deciding)]
        rows.append([*row, "", ""][:10])
    header = ["Rows", "Inputs", "Parameters", "Outputs", "Calibrate, s", "Decide, s", "90% coverage"]
    print_table([*header, "Peak MB so far", "scikit-learn, 5 restarts, s", "Speed-up"], rows)


if __name__ == "__main__":
    by_size()
    against_pymc()
