"""`bo.identify` against the plain physics, in free runs of measured rows that neither has seen.

python -m benchmarks.logs [--short] FOLDER

benchmarks/log_plants.py says which files FOLDER holds. With --short, one split of each quick plant is fitted,
and the script fails unless the default beats the plain fit.
"""

import argparse
import time
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.stats import gmean

import bhmopt as bo
from benchmarks import log_plants
from benchmarks.timing import print_table

QUICK = [
    log_plants.tanks,
    log_plants.dryer,
    log_plants.lamp,
    log_plants.cell,
    log_plants.pelts,
    log_plants.heater,
]
SLOW = [log_plants.drive, log_plants.building]
LEVEL = 0.9


def scores(case: log_plants.Case, discrepancy: bool) -> pd.Series:
    """The interval score is a band's width, plus its misses over half the share that it may miss."""
    began = time.process_time()
    learned = bo.identify(case.system, case.train, discrepancy=discrepancy, **case.options)
    seconds = time.process_time() - began
    prediction = learned.predict(case.test, warm_up=case.warm_up)
    runs = case.test.get(case.options.get("runs"), np.zeros(len(case.test)))
    readings = (
        case.test[list(prediction.mean)][case.test.groupby(runs).cumcount() >= case.warm_up].stack().dropna()
    )
    mean, low, high = (
        table.stack()[readings.index] for table in (prediction.mean, *prediction.interval(LEVEL))
    )
    misses = (readings - readings.clip(low, high)).abs()
    return pd.Series(
        {
            "error": np.sqrt(np.mean((mean - readings) ** 2)),
            "score": (high - low + 2 / (1 - LEVEL) * misses).mean(),
            "covered": (misses == 0).mean(),
            "seconds": seconds,
        }
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--short", action="store_true")
    arguments = parser.parse_args()
    if arguments.short:
        cases = [next(plant(arguments.folder)) for plant in QUICK]
    else:
        cases = [case for plant in QUICK + SLOW for case in plant(arguments.folder)]
    hybrid, plain = (pd.DataFrame([scores(case, wrong) for case in cases]) for wrong in (True, False))
    ratios = hybrid / plain
    columns = [ratios["error"], ratios["score"], hybrid["covered"], plain["covered"], hybrid["seconds"]]
    overall = [*map(gmean, columns[:2]), *map(np.mean, columns[2:4]), columns[4].sum()]
    print_table(
        ["Split", "RMSE", "RMSE / plain", "Interval score / plain", "Covered", "Plain covered", "CPU s"],
        [*zip((case.name for case in cases), hybrid["error"], *columns, strict=True), ["All", "", *overall]],
    )
    if arguments.short and (max(overall[:2]) >= 0.9 or overall[2] < 0.85):
        raise SystemExit("The default no longer beats the plain fit by a tenth, or covers under 85%.")


if __name__ == "__main__":
    main()
