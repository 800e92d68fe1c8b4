"""NIST's hard regressions: `report().best_fit` against the certified values, and the time to calibrate.

python -m benchmarks.calibration_nist FOLDER

FOLDER holds the .dat files of NIST's Statistical Reference Datasets, and Misra1a as `misra1a.csv`. Each prior
is uniform from zero to three times NIST's first start, which is the far one.
"""

import math
import re
import sys
import time
from pathlib import Path

import numpy as np
import pandas as pd
from pyomo.environ import cos, exp, sin

import bhmopt as bo
from benchmarks.timing import print_table


def cycles(x, b1, b2, b3, b4, b5, b6, b7, b8, b9):
    waves = ((12, b2, b3), (b4, b5, b6), (b7, b8, b9))
    return b1 + sum(a * cos(math.tau * x / period) + b * sin(math.tau * x / period) for period, a, b in waves)


def peaks(x, b1, b2, b3, b4, b5, b6, b7, b8):
    return b1 * exp(-b2 * x) + b3 * exp(-(((x - b4) / b5) ** 2)) + b6 * exp(-(((x - b7) / b8) ** 2))


MODELS = {
    "Misra1a": lambda x, b1, b2: b1 * (1 - exp(-b2 * x)),
    "Bennett5": lambda x, b1, b2, b3: b1 * (b2 + x) ** (-1 / b3),
    "ENSO": cycles,
    "Gauss3": peaks,
    "MGH09": lambda x, b1, b2, b3, b4: b1 * (x**2 + x * b2) / (x**2 + x * b3 + b4),
    "MGH10": lambda x, b1, b2, b3: b1 * exp(b2 / (x + b3)),
    "MGH17": lambda x, b1, b2, b3, b4, b5: b1 + b2 * exp(-x * b4) + b3 * exp(-x * b5),
}
#: The start, the certified value and its standard deviation, which the .csv file lacks.
MISRA = {"b1": (500, 238.94212918, 2.7070075241), "b2": (1e-3, 5.5015643181e-4, 7.2668688436e-6)}


def read(folder, name):
    """X, Y, the priors, and a table of the certified values."""
    if name == "Misra1a":
        (x, y), rows = pd.read_csv(Path(folder, "misra1a.csv")).to_numpy().T, MISRA
    else:
        path = Path(folder, f"{name}.dat")
        y, x = np.loadtxt(path, skiprows=60).T
        lines = re.findall(r"^ +(b\d) = +(\S+) +\S+ +(\S+) +(\S+)\s*$", path.read_text(), re.MULTILINE)
        rows = {parameter: list(map(float, numbers)) for parameter, *numbers in lines}
    table = pd.DataFrame(rows, index=["start", "value", "sd"]).T
    # Some of ENSO's amplitudes start with the wrong sign, so their range is symmetric.
    priors = {
        parameter: sorted([3 * start, 0]) if start * value > 0 else (-3 * abs(start), 3 * abs(start))
        for parameter, (start, value, _) in table.iterrows()
    }
    return pd.DataFrame({"x": x}), pd.DataFrame({"y": y}), priors, table


def measure(folder, name, **options):
    """Seconds to calibrate, and the best fit's largest error in certified standard deviations."""
    X, Y, priors, certified = read(folder, name)
    start = time.process_time()
    try:
        hybrid = bo.calibrate(MODELS[name], X, Y, priors=priors, time_limit=60, **options)
    except bo.LimitError:
        return np.inf, np.nan
    seconds = time.process_time() - start
    return seconds, float(((hybrid.report().best_fit - certified["value"]) / certified["sd"]).abs().max())


if __name__ == "__main__":
    print_table(
        ["Set", "Seconds", "Error, sd", "With discrepancy=False, seconds", "Error, sd"],
        [
            [name, *measure(sys.argv[1], name), *measure(sys.argv[1], name, discrepancy=False)]
            for name in MODELS
        ],
    )
