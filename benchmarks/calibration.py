"""Calibration against the same joint model written in PyMC, and with a decision against scikit-learn's GP.

python -m benchmarks.calibration
"""

import resource
import time

import arviz
import numpy as np
import pymc as pm
from scipy.spatial.distance import cdist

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
    """Sample the default ballistics posterior as a PyMC user would, and return the least effective size."""
    x, y, rows = X.to_numpy(), Y["y"].to_numpy(), len(X)
    u = (x - x.mean(axis=0)) / np.ptp(list(INPUT_BOUNDS.values()), axis=1)
    parabola = x[:, 0] ** 2 * np.sin(np.radians(2 * x[:, 1]))
    unabsorbed = np.eye(rows) - np.outer(parabola, parabola) / (parabola @ parabola)
    s0, shapes = np.sqrt(y @ unabsorbed @ y / (rows - 1)), [1, parabola / np.sqrt(np.mean(parabola**2))]
    distance, height = cdist(*[x / np.ptp(x, axis=0)] * 2), np.hypot((y - y.min()) / np.ptp(y), 0.01)
    with pm.Model():
        inv_g = pm.Uniform("inv_g", 0.001, 1)
        matern = pm.gp.cov.Matern52(2, ls=pm.LogNormal("lengths", 0, 0.7, shape=2))(u)
        tilts, sizes = (
            pm.Normal("tilts", 0, 2, shape=(2, 2)),
            pm.LogNormal("sizes", np.log(0.7 * s0), 1.5, shape=2),
        )
        white = (1 + pm.LogNormal("growth", -3, 3.5) * height) ** 2
        share, slow = (
            0.99 * pm.math.sigmoid(pm.Normal("drift", -2.17, 4)),
            pm.math.sigmoid(pm.Normal("slow", 0, 1.5)),
        )
        drift = (1 - slow) * np.exp(-distance / 0.04) + slow * np.exp(-distance / 0.2)
        covariance = (1 - share) * white / white.mean() * np.eye(rows) + share * drift
        covariance *= pm.LogNormal("noise", np.log(0.3 * s0), 1.5) ** 2
        for j, shape in enumerate(shapes):
            factor = shape * pm.math.exp(4 * pm.math.tanh(u @ tilts[j] / 4))
            term = factor[:, None] * factor[None, :] * matern
            covariance += sizes[j] ** 2 * (rows - 1) / (unabsorbed * term).sum() * term
        pm.MvNormal("y", inv_g * parabola, covariance, observed=y)
        options = {"quiet": True, "progressbar": False, "compute_convergence_checks": False}
        trace = pm.sample(draws, tune=tune, chains=2, cores=1, random_seed=0, nuts_sampler="pymc", **options)
    values = [variable.values.reshape(2, draws, -1) for variable in trace["posterior"].data_vars.values()]
    return min(float(arviz.ess(chains)) for chains in np.concatenate(values, axis=2).transpose(2, 0, 1))


def timed(work, *arguments, **options):
    start = time.process_time()
    result = work(*arguments, **options)
    return result, time.process_time() - start


def against_pymc():
    def calibrate():
        return bo.calibrate(shot, X, Y, priors={"inv_g": (0.001, 1)}, input_bounds=INPUT_BOUNDS, seed=0)

    # Fills PyTensor's cache of compiled code.
    in_pymc(10, tune=10)
    effective, peer = timed(in_pymc, 1000)
    own = seconds(calibrate, clock=time.process_time)
    diagnostics = calibrate().diagnostics
    mine = f"{diagnostics.effective_draws:.0f} of θ, {diagnostics.hyperparameter_draws:.0f} of the rest"
    print_table(
        ["Ballistics, joint posterior", "Effective draws", "CPU seconds", "Speed-up"],
        [
            ["PyMC, two chains of 1,000, warm cache", round(effective), peer, ""],
            ["bhmopt", mine, own, peer / own],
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
