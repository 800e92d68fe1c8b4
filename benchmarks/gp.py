"""`bo.fit_gp` against scikit-learn and PySMO: time, and error on held-out points.

python -m benchmarks.gp
"""

import contextlib
import io
import tempfile
import warnings

import numpy as np
import pandas as pd
from sklearn.exceptions import ConvergenceWarning
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import ConstantKernel, Matern, WhiteKernel

import bhmopt as bo
from benchmarks.timing import print_table, seconds

#: Inputs, the function on the unit cube, and the noise's standard deviation.
FUNCTIONS = {
    "Two waves": (2, lambda x: np.sin(7 * x[0]) * np.cos(4 * x[1]) + x[0], 0.05),
    "Arrhenius conversion": (
        3,
        lambda x: 1 - np.exp(-np.exp(6 - 9 / (1 + x[0])) * (x[1] + 0.2) * (1 + x[2])),
        0.01,
    ),
    "Friedman, 3 idle inputs": (
        8,
        lambda x: 10 * np.sin(np.pi * x[0] * x[1]) + 20 * (x[2] - 0.5) ** 2 + 10 * x[3] + 5 * x[4],
        0.5,
    ),
}
ROWS = (20, 200, 600)
PYSMO_ROWS = 200


def scikit_learn(X, Y, restarts=0):
    """The same model as bhmopt's: Matérn 5/2 with a length scale for each input, plus noise."""
    kernel = ConstantKernel() * Matern(np.ones(X.shape[1]), nu=2.5) + WhiteKernel(0.01)
    gp = GaussianProcessRegressor(kernel, normalize_y=True, n_restarts_optimizer=restarts, random_state=0)
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        return gp.fit(X, Y).predict


def pysmo(X, Y):
    from idaes.core.surrogate.pysmo.kriging import KrigingModel

    np.random.seed(0)
    with (
        tempfile.TemporaryDirectory() as folder,
        contextlib.chdir(folder),
        contextlib.redirect_stdout(io.StringIO()),
    ):
        kriging = KrigingModel(X.join(Y)).training()
    return lambda new: kriging.predict_output(new.to_numpy())


def own(X, Y):
    gp = bo.fit_gp(X, Y, seed=0)
    return lambda new: gp.predict(new).mean


def measure(fit, X, Y, new, truth):
    """Seconds to fit, and the root mean square error against the noise-free truth."""
    fitted = []
    time = seconds(lambda: fitted.append(fit(X, Y)), repeats=5 if len(X) < 100 else 1, warm_up=len(X) < 100)
    return time, float(np.sqrt(np.mean((np.ravel(fitted[0](new)) - truth) ** 2)))


def main():
    table, rng = [], np.random.default_rng(0)
    for name, (inputs, function, noise) in FUNCTIONS.items():
        for rows in ROWS:
            X, new = (pd.DataFrame(rng.uniform(size=(n, inputs))).add_prefix("x") for n in (rows, 1000))
            Y = pd.DataFrame({"y": function(X.to_numpy().T) + rng.normal(0, noise, rows)})
            fits = [own, scikit_learn, pysmo][: 2 + (rows <= PYSMO_ROWS)]
            times, errors = zip(
                *(measure(fit, X, Y, new, function(new.to_numpy().T)) for fit in fits), strict=True
            )
            table.append([name, rows, *[*times, ""][:3], min(times[1:]) / times[0], *[*errors, ""][:3]])
    tools = ("bhmopt", "scikit-learn", "PySMO")
    print_table(
        ["Function", "Rows", *(f"{t}, s" for t in tools), "Speed-up", *(f"{t}, RMSE" for t in tools)], table
    )


if __name__ == "__main__":
    main()
