"""The default models against plain baselines, on other people's measurements.

    python models/measured_data.py FOLDER

FOLDER holds the files that docs/validation.md lists, with their sources. Each model is judged only on times
or runs that it has not seen.
"""

import argparse
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pyomo.environ as pyo

import bhmopt as bo


def last_third(rows):
    return np.arange(rows) >= 2 * rows / 3


def plasma_jet(path, *, skip=0, lags=0):
    """The next surface temperature and intensity. The first two thirds of the record predict the last."""
    log = pd.read_csv(path).iloc[skip:]
    X = pd.concat([log.shift(lag).add_suffix(f" [-{lag}]") for lag in range(lags + 1)], axis=1)
    Y = log.shift(-1)[["Ts (degC)", "I (a.u.)"]]
    X, Y = X.iloc[lags:-1], Y.iloc[lags:-1]
    return bo.cross_validate(X, Y, runs=last_third(len(X)), time=X.index, forward=True)


def heater_run(path, seconds=10):
    """The temperature and mean heater power at the start of each interval, and the rise during it."""
    log = pd.read_csv(path)
    intervals = log.groupby(log.index // seconds).agg(
        T=("T1", "first"), Q=("Q1", "mean"), t=("Time", "first")
    )
    return pd.DataFrame(
        {
            "above ambient": intervals["T"] - log["T1"].iloc[0],
            "Q": intervals["Q"],
            "previous Q": intervals["Q"].shift(fill_value=0.0),
            "rise": intervals["T"].diff().shift(-1),
            "run": path.stem,
        }
    ).iloc[:-1]


def heat_balance(Ua, Cp, **values):
    """Cp dT/dt = Ua (Tamb − T) + 0.032 Q over ten seconds. It lacks the sensor's lag."""
    return (0.032 * values["Q"] / Ua - values["above ambient"]) * (1 - pyo.exp(-10 * Ua / Cp))


def heater(folder, *, by_run, lagged=True, **model):
    """One test predicts the other or, by time, the first two thirds of both predict their last."""
    runs = [heater_run(folder / f"tclab_{name}.csv") for name in ("step_test", "sine_test_5min_period")]
    table = pd.concat(runs, ignore_index=True)
    late = np.concatenate([last_third(len(run)) for run in runs])
    split = {"runs": table["run"]} if by_run else {"runs": late, "forward": True}
    if not model:
        split["time"] = table.index
    elif not by_run:
        # The two parts of a test are no runs, so the fits are not to be given them.
        fit = partial(bo.calibrate, model.pop("glass_box"), **model)
        model = {"models": {"glass box": partial(fit, discrepancy=False), "hybrid": fit}}
    inputs = ["above ambient", "Q", *["previous Q"] * lagged]
    return bo.cross_validate(table[inputs], table[["rise"]], **split, **model)


def ball_drop(path):
    """Each height is dropped from three times; all three are left out together."""
    table = pd.read_csv(path)
    return bo.cross_validate(
        table[["height_m"]],
        table[["time_s"]],
        glass_box=lambda height_m, g: pyo.sqrt(2 * height_m / g),
        priors={"g": (1, 20)},
        runs=table["height_m"],
    )


def adsorption(path):
    """Henry's law, which does not saturate."""
    table = pd.read_csv(path)
    return bo.cross_validate(
        table[["pressure"]],
        table[["volume"]],
        glass_box=lambda pressure, k: k * pressure,
        priors={"k": (0, 1)},
    )


def validations(folder):
    for day, skip in (("2021-06-08", 0), ("2022-09-22", 119)):
        path = folder / "plasma-jet" / f"appj_open_loop_{day}.csv"
        yield f"Plasma jet {day[:4]}", plasma_jet(path, skip=skip)
        yield f"Plasma jet {day[:4]}, two lags", plasma_jet(path, skip=skip, lags=2)
    physics = {"glass_box": heat_balance, "priors": {"Ua": (0.01, 0.2), "Cp": (1, 20)}}
    physics["input_bounds"] = {"Q": (0, 100), "previous Q": (0, 100)}
    for split, by_run in (("time", False), ("run", True)):
        for model in ({}, physics):
            yield f"TCLab, by {split}", heater(folder / "tclab", by_run=by_run, **model)
    physics["input_bounds"] = {"Q": (0, 100)}
    yield "TCLab, by run, no lag", heater(folder / "tclab", by_run=True, lagged=False, **physics)
    yield "Ball drop", ball_drop(folder / "ball-drop" / "ball_drop.csv")
    yield "Misra1a", adsorption(folder / "nist" / "misra1a.csv")


def worst_coverage(validation, model, output):
    """The coverage of the 90% intervals in the fold where it is least, which an average can hide."""
    rows = validation.predictions.xs((model, output), level=("model", "output"))
    return rows["cdf"].between(0.05, 0.95).groupby(rows["fold"]).mean().min()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    measures = "RMSE | RMSE ratio | CRPS ratio | 90% coverage | In the model's worst fold"
    print(f"| Data | Output | Model, baseline | {measures} | Helps |")
    print("|---" * 9 + "|")
    for name, validation in validations(folder):
        for output, helps in validation.helps.items():
            scores = validation.scores.loc[output]
            model, baseline = scores.iloc[-1], scores.iloc[0]
            print(
                f"| {name} | {output} | {model.name}, {baseline.name} "
                f"| {model.rmse:.3g}, {baseline.rmse:.3g} "
                f"| {model.rmse / baseline.rmse:.2f} | {model.crps / baseline.crps:.2f} "
                f"| {model.coverage:.0%}, {baseline.coverage:.0%} "
                f"| {worst_coverage(validation, model.name, output):.0%} | {'yes' if helps else 'no'} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
