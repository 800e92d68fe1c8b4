"""`bo.calibrate` and `bo.fit_gp` against least squares and scikit-learn's GP, on measured tables.

python -m benchmarks.tables [--short] [--peers scores.csv] FOLDER

FOLDER holds tables/NAME.csv, with the output in the column y. docs/calibration.md names the public sources.
With --short, only the small fits are made, and the script fails if they have fallen behind the peers.
"""

import argparse
import inspect
import time
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pandas as pd
import pyomo.environ as pyo
import scipy.stats as st
from scipy.optimize import approx_fprime, least_squares

import bhmopt as bo
from benchmarks.timing import print_table

#: The levels of the quantiles that are scored. The outer two bound a 90% interval.
LEVELS = np.linspace(0.05, 0.95, 10)[:, None]
#: How many splits of each kind each number of training rows gets.
FULL, SHORT = {15: 3, 60: 3, 300: 1}, {15: 3, 60: 1}
#: The ratios of CRPS above which the short run fails. It gives 1.13 and 0.80.
SHORT_LIMITS = pd.Series({"beyond": 1.25, "random": 0.9})
MOST_TEST_ROWS = 120
CELL = ["table", "rows", "split"]


def exp(value):
    return np.exp(value) if isinstance(value, float | np.ndarray) else pyo.exp(value)


def hull_resistance(froude, a, n):
    return exp(a) * (froude / 0.3) ** n


def abrams_law(cement, slag, ash, water, age, a, b, k, g):
    return exp(a - b * water / (cement + k * (slag + ash))) * (age / 28) ** g


def binding(c, top, k):
    return top * c / (k + c)


def vapour_pressure(T, a, b):
    return exp(a - b * (500 / (T + 273.15) - 1))


def enzyme_rate(c, treated, v, dv, k):
    return binding(c, v + dv * treated, k)


@dataclass(frozen=True)
class Table:
    #: The split "beyond" holds out the rows in which this expression reaches its quantile `edge`.
    along: str
    edge: float
    physics: Callable | None = None
    priors: dict = field(default_factory=dict)


TABLES = {
    "yacht": Table("froude", 0.8, hull_resistance, {"a": (-3, 5), "n": (1, 10)}),
    "concrete": Table(
        "cement / water", 0.75, abrams_law, {"a": (2, 7), "b": (0, 6), "k": (0, 1.5), "g": (0, 1)}
    ),
    "dnase": Table("c", 0.76, binding, {"top": (0.5, 10), "k": (0.1, 30)}),
    "mercury": Table("T", 0.78, vapour_pressure, {"a": (0, 8), "b": (5, 25)}),
    "puromycin": Table("c", 0.7, enzyme_rate, {"v": (50, 400), "dv": (-100, 200), "k": (0.001, 1)}),
    "mcycle": Table("t", 0.85),
    "snar": Table("T", 0.8),
    "suzuki": Table("pd", 0.8),
    "hplc": Table("loop", 0.75),
}


@dataclass(frozen=True)
class Split:
    #: The values of `CELL`, and the number of the shuffle.
    key: tuple
    table: Table
    bounds: dict
    train: pd.DataFrame
    test: pd.DataFrame

    def crps(self, quantiles: np.ndarray) -> float:
        """Twice the mean pinball loss of the `quantiles` (levels, test rows)."""
        errors = self.test["y"].to_numpy() - quantiles
        return 2 * np.maximum(LEVELS * errors, (LEVELS - 1) * errors).mean()


def splits(folder: Path, sizes: dict, tables: dict = TABLES) -> Iterator[Split]:
    for name, table in tables.items():
        data = pd.read_csv(folder / "tables" / f"{name}.csv")
        bounds = {column: (values.min(), values.max()) for column, values in data.drop(columns="y").items()}
        for rows, count in sizes.items():
            for shuffle in range(count):
                mixed = data.iloc[np.random.default_rng([shuffle, rows]).permutation(len(data))]
                position = mixed.eval(table.along)
                is_far = position >= position.quantile(table.edge)
                for kind, train, test in (
                    ("random", mixed[:rows], mixed[rows:]),
                    ("beyond", mixed[~is_far][:rows], mixed[is_far]),
                ):
                    if len(train) >= 0.8 * rows and len(test) >= 4:
                        yield Split((name, rows, kind, shuffle), table, bounds, train, test[:MOST_TEST_ROWS])


def our_scores(split: Split) -> dict:
    X = split.train[list(split.bounds)]
    Y = split.train[["y"]]
    began = time.process_time()
    if split.table.physics:
        model = bo.calibrate(split.table.physics, X, Y, priors=split.table.priors, input_bounds=split.bounds)
    else:
        model = bo.fit_gp(X, Y, input_bounds=split.bounds)
    seconds = time.process_time() - began
    prediction = model.predict(split.test)
    quantiles = np.array([prediction.quantile(level)["y"] for level in LEVELS.ravel()])
    covered = split.test["y"].between(quantiles[0], quantiles[-1]).mean()
    return {"bhmopt": split.crps(quantiles), "covered": covered, "seconds": seconds}


def plain_fit(split: Split) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Least squares: its residuals, its test predictions, and their quantiles by the delta method."""
    physics, priors = split.table.physics, split.table.priors
    inputs = [name for name in inspect.signature(physics).parameters if name not in priors]

    def values(theta: np.ndarray, rows: pd.DataFrame) -> np.ndarray:
        return physics(*rows[inputs].to_numpy(dtype=float).T, *theta)

    def residuals(theta: np.ndarray) -> np.ndarray:
        return split.train["y"].to_numpy() - values(theta, split.train)

    low, high = np.array(list(priors.values()), dtype=float).T
    starts = low + np.outer([0.5, 0.2], high - low)
    fits = [least_squares(residuals, start, bounds=(low, high), x_scale=high - low) for start in starts]
    best = min(fits, key=lambda fit: fit.cost)
    freedom = len(split.train) - len(priors)
    slopes = approx_fprime(best.x, values, 1e-6, split.test)
    leverages = np.sum((slopes @ np.linalg.pinv(best.jac)) ** 2, axis=1)
    mean = values(best.x, split.test)
    return best.fun, mean, st.t.ppf(LEVELS, freedom, mean, np.sqrt(2 * best.cost / freedom * (1 + leverages)))


def peer_scores(split: Split) -> dict:
    """Where there is physics, scikit-learn's GP is fitted to what least squares leaves."""
    from sklearn.gaussian_process import GaussianProcessRegressor, kernels

    scores, residuals, fitted = {}, split.train["y"], 0
    if split.table.physics:
        residuals, fitted, quantiles = plain_fit(split)
        scores["least squares"] = split.crps(quantiles)
    low, high = np.array(list(split.bounds.values()), dtype=float).T
    train, test = ((rows[list(split.bounds)] - low) / (high - low) for rows in (split.train, split.test))
    kernel = kernels.ConstantKernel() * kernels.Matern(np.ones(len(low)), nu=2.5) + kernels.WhiteKernel(0.01)
    with warnings.catch_warnings(action="ignore"):  # its length scales often end at their bounds
        gp = GaussianProcessRegressor(kernel, normalize_y=True).fit(train, residuals)
    mean, sd = gp.predict(test, return_std=True)
    return scores | {"scikit-learn": split.crps(st.norm.ppf(LEVELS, fitted + mean, sd))}


def scored(chosen: list[Split], method: Callable[[Split], dict]) -> pd.DataFrame:
    index = pd.MultiIndex.from_tuples([split.key for split in chosen], names=[*CELL, "shuffle"])
    return pd.DataFrame(map(method, chosen), index)


def compared(ours: pd.DataFrame, peers: pd.DataFrame) -> tuple[pd.DataFrame, pd.DataFrame]:
    """A row for each table, size and kind of split, with our CRPS over its best peer's; and their summary."""
    cells = ours.join(peers).groupby(CELL).mean()
    cells["ratio"] = cells["bhmopt"] / cells[peers.columns].min(axis=1)
    summary = cells.groupby("split").agg(
        ratio=("ratio", st.gmean), worst=("ratio", "max"), covered=("covered", "mean")
    )
    return cells, summary


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--short", action="store_true")
    parser.add_argument("--peers", type=Path, help="a file that keeps the peers' scores for the next run")
    arguments = parser.parse_args()
    chosen = list(splits(arguments.folder, SHORT if arguments.short else FULL))
    if arguments.peers and arguments.peers.exists():
        peers = pd.read_csv(arguments.peers, index_col=[*CELL, "shuffle"])
    else:
        peers = scored(chosen, peer_scores)
        if arguments.peers:
            peers.to_csv(arguments.peers)
    cells, summary = compared(scored(chosen, our_scores), peers)
    for table in (cells.reset_index(), summary.reset_index()):
        print_table(table.columns, table.to_numpy())
    if arguments.short and (summary["ratio"].gt(SHORT_LIMITS).any() or summary["covered"].min() < 0.85):
        raise SystemExit("The defaults have fallen behind the peers, or cover under 85%.")


if __name__ == "__main__":
    main()
