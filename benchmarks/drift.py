"""`bo.calibrate` on plants that change with time: a measured osmosis stage, and a simulated reactor.

python -m benchmarks.drift FOLDER

FOLDER holds tables/reverse_osmosis.csv. docs/drift.md names its public source.
"""

import argparse
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.optimize import brentq, least_squares

import bhmopt as bo
from benchmarks.tables import exp
from benchmarks.timing import print_table

TRAINING, FORECAST = pd.Timedelta(days=120), pd.Timedelta(days=14)
HISTORY, CAMPAIGN = 20, 60
BOUNDS = {"T": (340, 400), "feed": (0.5, 3)}
PRIORS = {"log_k": (-1, 4), "energy": (2, 25)}
LEAST_CONVERSION, NOISE = 0.8, 0.003
#: Shares of each day's error that a bias update may take up. The best one counts. At 1 it never settles.
GAINS = (0.2, 0.4, 0.6, 0.8)
GRID = pd.MultiIndex.from_product(
    [np.linspace(*BOUNDS["T"], 13), np.linspace(*BOUNDS["feed"], 11)], names=list(BOUNDS)
).to_frame(index=False)


def osmosis(Qf, cf, P, water, salt):
    """Solution and diffusion, with the brine's osmotic pressure found by two substitutions."""
    flow = water * (P - 15)
    for _ in range(2):
        brine = cf * (1 + flow / Qf + 1.5 * (flow / Qf) ** 2)
        flow = water * (P - 5 - 0.0055 * brine)
    return {"Qp": flow, "cp": salt * brine / flow}


def forecasts(folder: Path, *, dated: bool, every: int = 28) -> pd.DataFrame:
    """Coverage of 90% intervals, and CRPS, for each forecast from the 120 days before it."""
    log = pd.read_csv(folder / "tables" / "reverse_osmosis.csv", index_col="date", parse_dates=True)
    scores = []
    for start in pd.date_range(log.index[0] + TRAINING, log.index[-1], freq=f"{every}D"):
        train = log[(log.index >= start - TRAINING) & (log.index < start)]
        test = log[(log.index >= start) & (log.index < start + FORECAST)]
        if len(train) < 30 or test.empty:
            continue
        train = train if dated else train.reset_index()
        priors = {"water": (7, 20), "salt": (5, 50)}
        hybrid = bo.calibrate(
            osmosis, train[["Qf", "cf", "P"]], train[["Qp", "cp"]], priors=priors, draws=500
        )
        prediction = hybrid.predict(test)
        covered = (prediction.cdf(test) - 0.5).abs() <= 0.45
        scores.append(pd.concat({"covered": covered.mean(), "CRPS": prediction.crps(test).mean()}))
    return pd.DataFrame(scores)


def stirred_tank(T, feed, log_k, energy):
    rate = exp(log_k + energy * (1 - 370 / T))
    return rate / (rate + feed)


def true_conversion(T, feed, day):
    """The catalyst decays, the heater fouls, and the tank mixes like two in series."""
    reached = T - (T - 300) * feed * 0.0003 * day
    rate = np.exp(1.6 + 11 * (1 - 370 / reached) - 0.005 * day)
    return 1 - (1 + rate / feed / 2) ** -2


def profit(T, feed, conversion):
    return feed * (100 * conversion - 40) - 0.03 * (T - 340) ** 2


def best_setting(mean: np.ndarray, bound: np.ndarray) -> np.ndarray:
    """The most profit at which `bound` meets the limit. Both are given on `GRID`, and fall with the feed."""
    temperatures, feeds = (GRID[name].unique() for name in BOUNDS)
    options = []
    for T, means, bounds in zip(
        temperatures, *np.reshape([mean, bound], (2, len(temperatures), -1)), strict=True
    ):
        feed = np.interp(-LEAST_CONVERSION, np.maximum.accumulate(-bounds), feeds)
        options.append(
            (bounds[0] >= LEAST_CONVERSION, profit(T, feed, np.interp(feed, feeds, means)), T, feed)
        )
    return np.array(max(options)[2:])


def campaign(seed: int, policy) -> pd.Series:
    """Each day, `policy` turns the log into a mean and a bound on `GRID`, and the plant runs on those."""
    rng = np.random.default_rng(seed)
    rows = list(rng.uniform((360, 1), (395, 2.5), (HISTORY, 2)))
    noise = rng.normal(0, NOISE, HISTORY + CAMPAIGN)
    lost = 0
    for day in range(HISTORY, HISTORY + CAMPAIGN):
        log = pd.DataFrame(rows, columns=list(BOUNDS)).assign(day=range(day))
        log["conversion"] = true_conversion(*log.to_numpy().T) + noise[:day]
        rows.append(best_setting(*policy(log)))
        ideal = best_setting(*[true_conversion(*GRID.to_numpy().T, day)] * 2)
        lost += profit(*ideal, true_conversion(*ideal, day)) - profit(
            *rows[-1], true_conversion(*rows[-1], day)
        )
    readings = true_conversion(*np.transpose(rows), np.arange(len(rows))) + noise
    return pd.Series({"holds": np.mean(readings[HISTORY:] >= LEAST_CONVERSION), "lost": lost / CAMPAIGN})


def recalibrated(log: pd.DataFrame, *, dated: bool = True) -> tuple[np.ndarray, np.ndarray]:
    time = log["day"] if dated else None
    X, Y = log[list(BOUNDS)], log[["conversion"]]
    hybrid = bo.calibrate(stirred_tank, X, Y, priors=PRIORS, input_bounds=BOUNDS, time=time, draws=200)
    prediction = hybrid.predict(GRID.assign(day=len(log)))
    return prediction.mean["conversion"].to_numpy(), prediction.quantile(0.05)["conversion"].to_numpy()


def bias_update(gain: float, back_off: float):
    """The physics, fitted once to the history, plus a filtered bias."""
    fitted = []

    def policy(log: pd.DataFrame) -> tuple[np.ndarray, np.ndarray]:
        T, feed, _, conversion = log.to_numpy().T
        if not fitted:
            fitted.extend(
                least_squares(lambda theta: stirred_tank(T, feed, *theta) - conversion, [1.5, 10]).x
            )
        errors = pd.Series(conversion - stirred_tank(T, feed, *fitted))
        mean = stirred_tank(*GRID.to_numpy().T, *fitted) + errors.ewm(alpha=gain).mean().iloc[-1]
        return mean, mean - back_off

    return policy


def averaged(seeds: range, make_policy) -> pd.Series:
    return pd.DataFrame([campaign(seed, make_policy()) for seed in seeds]).mean()


def best_bias_update(seeds: range, holds: float) -> pd.Series:
    """With hindsight: the gain that loses least, at the back-off with which the limit `holds` as often."""

    def scores(back_off: float, gain: float) -> pd.Series:
        return averaged(seeds, lambda: bias_update(gain, back_off))

    def at_equal_safety(gain: float) -> pd.Series:
        back_off = brentq(lambda size: scores(size, gain)["holds"] - holds + 1e-9, 0, 0.12, xtol=2e-4)
        return scores(back_off, gain)

    return min(map(at_equal_safety, GAINS), key=lambda found: found["lost"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    rows = {
        name: forecasts(folder, dated=dated).mean() for name, dated in (("with", True), ("without", False))
    }
    print_table(["Dates", *map(" ".join, rows["with"].index)], [[name, *row] for name, row in rows.items()])
    seeds = range(100, 104)
    rows = {"calibrate with time": averaged(seeds, lambda: recalibrated)}
    rows["calibrate without"] = averaged(seeds, lambda: lambda log: recalibrated(log, dated=False))
    rows["bias update"] = best_bias_update(seeds, rows["calibrate with time"]["holds"])
    print_table(["Method", "Limit holds", "Profit lost a day"], [[name, *row] for name, row in rows.items()])


if __name__ == "__main__":
    main()
