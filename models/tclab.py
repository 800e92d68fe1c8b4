"""From a heater's log to a validated model, whose heater temperature is never measured.

    python models/tclab.py [FOLDER]

With no FOLDER the logs are simulated, by a plant that has more physics than the model. FOLDER holds the
measurements that docs/identification.md lists, with their source.
"""

import argparse
from pathlib import Path

import numpy as np
import pandas as pd
from scipy import stats
from scipy.integrate import solve_ivp

import bhmopt as bo

#: Heat transfer to the room and to the sensor in W/K, and the heater's and the sensor's capacity in J/K.
GUESSES = {"Ua": 0.05, "Ub": 0.02, "CH": 5.0, "CS": 0.5}
PRIORS = {name: stats.lognorm(1, scale=guess) for name, guess in GUESSES.items()}
OPTIONS = {"priors": PRIORS, "initial": {"TH": "ambient"}, "time": "time", "runs": "run"}


def rates(TH, TS, Q1, Ua, Ub, CH, CS, ambient):
    """The heater gets 0.032 W for each per cent of Q1, and warms the room and the sensor."""
    return {"TH": (Ua * (ambient - TH) + Ub * (TS - TH) + 0.032 * Q1) / CH, "TS": Ub * (TH - TS) / CS}


def system(dt=5):
    return bo.System(
        rates,
        states={"TH": None, "TS": (None, 60)},
        inputs={"Q1": (0, 100)},
        parameters=GUESSES | {"ambient": 21},
        measurements=lambda TS: {"T1": TS},
        dt=dt,
        continuous=True,
    )


def simulated_run(power, dt, rng):
    """The plant also radiates, its heater's gain differs between runs, and its sensor reads in steps.

    `TH` is the true heater temperature, which a real log lacks.
    """
    ambient, gain, time = rng.uniform(20, 24), 0.032 * rng.normal(1, 0.02), dt * np.arange(len(power))

    def plant(t, x):
        heater, sensor = x
        radiation = 2.5e-10 * ((heater + 273) ** 4 - (ambient + 273) ** 4)
        heat = gain * power[int(t // dt)] + 0.012 * (ambient - heater) - radiation + 0.02 * (sensor - heater)
        return [heat / 5.5, (heater - sensor) / 18]

    heater, sensor = solve_ivp(plant, time[[0, -1]], [ambient] * 2, t_eval=time, max_step=dt).y
    reading = 0.32 * np.round(rng.normal(sensor, 0.05) / 0.32)
    return pd.DataFrame({"time": time, "Q1": power, "T1": reading, "ambient": ambient, "TH": heater})


def power(minutes, dt):
    """Fifteen minutes of a sine with this period or, with None, of a step."""
    time = np.arange(0, 900, dt)
    return 50 + 50 * np.sin(2 * np.pi * time / (60 * minutes)) if minutes else np.full(len(time), 50.0)


def simulated_logs(seed=0):
    """Three repeats of four tests at 5 s, and a sine and a step at 1 s."""
    rng, tests = np.random.default_rng(seed), {"fast": 2, "medium": 5, "slow": 15, "step": None}
    runs = [
        simulated_run(power(minutes, 5), 5, rng).assign(run=f"{name}_{repeat}")
        for name, minutes in tests.items()
        for repeat in (1, 2, 3)
    ]
    single = (simulated_run(power(minutes, 1), 1, rng).assign(run=1) for minutes in (5, None))
    return pd.concat(runs, ignore_index=True), *single


def measured_logs(folder):
    single = (pd.read_csv(folder / f"tclab_{name}.csv") for name in ("sine_test_5min_period", "step_test"))
    named = (log.assign(time=log["Time"], ambient=log["T1"].iloc[0], run=1) for log in single)
    return pd.read_csv(folder / "twelve_runs_5s.csv"), *named


def score(learned, log, name="T1", **options):
    """The root mean square error, and the share of values in the 90% band."""
    prediction = learned.predict(log, **options)
    lower, upper = (bound[name] for bound in prediction.interval(0.9))
    return np.sqrt(np.mean((prediction.mean[name] - log[name]) ** 2)), log[name].between(lower, upper).mean()


def four_predict_eight(log):
    """Each repeat of the four tests predicts the other two in a free run. Returns the means of the scores."""
    scores = {}
    for repeat in "123":
        train = log["run"].str.endswith(repeat)
        for model, discrepancy in (("plain fit", False), ("hybrid", True)):
            learned = bo.identify(system(), log[train], discrepancy=discrepancy, **OPTIONS)
            scores[f"Free runs, {model}", repeat] = score(learned, log[~train])
            if "TH" in log:
                hidden = score(learned, log[~train], "TH", states=True, steps=0)
                scores[f"Hidden TH, {model}", repeat] = hidden
    return pd.DataFrame(scores, index=["RMSE, K", "90% coverage"]).T.groupby(level=0).mean()


def ten_seconds_ahead(sine, step):
    pairs = {"Sine predicts step, 10 s ahead": (sine, step), "Step predicts sine, 10 s ahead": (step, sine)}
    scores = {
        name: score(bo.identify(system(dt=1), train, **OPTIONS), test, steps=10)
        for name, (train, test) in pairs.items()
    }
    return pd.DataFrame(scores, index=["RMSE, K", "90% coverage"]).T


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, nargs="?")
    folder = parser.parse_args().folder
    runs, sine, step = simulated_logs() if folder is None else measured_logs(folder)
    print(pd.concat([four_predict_eight(runs), ten_seconds_ahead(sine, step)]).round(3), end="\n\n")
    print(bo.identify(system(), runs, **OPTIONS))


if __name__ == "__main__":
    main()
