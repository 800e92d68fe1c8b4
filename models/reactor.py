"""Choose a batch reactor's temperature and time, with a Pyomo.DAE model that has the wrong kinetics.

The plant runs A ⇌ B → C, with the second step third order in B. The glass box assumes first-order
A → B → C. The constants are those of github.com/kylajones/rxns_case_study, and the data are simulated.

    python -m models.reactor                     one data set, with a figure in results/
    python -m models.reactor --replicates 100    coverage and true regret over paired data sets
"""

import argparse
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
import pyomo.environ as pyo
import scipy.stats as st
from pyomo.dae import ContinuousSet, DerivativeVar
from scipy.integrate import solve_ivp
from tqdm.auto import tqdm

import bhmopt as bo

GAS_CONSTANT = 8.314e-3  # kJ/mol/K
NOISE_SD = 0.03  # mol/L
SPECIES = ["A", "B", "C"]
#: Temperature in K, the feed of A in mol/L, and time in hours.
INPUT_BOUNDS = {"T": (293.15, 473.15), "CA0": (1.0, 5.0), "t": (0.0, 1.0)}
#: Pre-exponential factors per hour, and activation energies in kJ/mol.
PRIORS = {
    "A1": st.lognorm(1.0, scale=100),
    "A2": st.lognorm(1.0, scale=100),
    "E1": (0.0, 40.0),
    "E2": (0.0, 40.0),
}
#: The feeds to design for. The study's replicates take them in turn.
FEEDS = (2.0, 4.0)


def build() -> pyo.ConcreteModel:
    """The glass box. Time runs from 0 to 1 in units of the batch time, so that this can be an input."""
    m = pyo.ConcreteModel()
    m.temperature = pyo.Var(initialize=350.0, bounds=INPUT_BOUNDS["T"])
    m.feed = pyo.Var(initialize=2.0, bounds=(0, None))
    m.batch_time = pyo.Var(initialize=0.5, bounds=(0, None))
    m.factor = pyo.Param([1, 2], initialize=100.0, mutable=True)
    m.energy = pyo.Param([1, 2], initialize=15.0, mutable=True)
    m.k = pyo.Expression(
        [1, 2], rule=lambda m, i: m.factor[i] * pyo.exp(-m.energy[i] / (GAS_CONSTANT * m.temperature))
    )
    m.time = ContinuousSet(bounds=(0, 1))
    m.c = pyo.Var(m.time, SPECIES)
    m.dc = DerivativeVar(m.c, wrt=m.time)

    @m.Constraint(m.time, SPECIES)
    def balance(m, time, species):
        first, second = (m.batch_time * m.k[i] * m.c[time, s] for i, s in ((1, "A"), (2, "B")))
        return m.dc[time, species] == {"A": -first, "B": first - second, "C": second}[species]

    m.charge = pyo.Constraint(SPECIES, rule=lambda m, s: m.c[0, s] == (m.feed if s == "A" else 0))
    pyo.TransformationFactory("dae.collocation").apply_to(m, nfe=3, ncp=3)
    return m


@cache
def glass_box() -> bo.EquationModel:
    return bo.EquationModel(
        build,
        inputs={"T": "temperature", "CA0": "feed", "t": "batch_time"},
        parameters={"A1": "factor[1]", "A2": "factor[2]", "E1": "energy[1]", "E2": "energy[2]"},
        outputs={species: f"c[1,{species}]" for species in SPECIES},
    )


def plant(X: pd.DataFrame) -> pd.DataFrame:
    """The true concentrations, without noise, at each row of T, CA0 and t."""
    k1, k2, k3 = (
        X["t"].to_numpy() * factor * np.exp(-energy / (GAS_CONSTANT * X["T"].to_numpy()))
        for factor, energy in ((200, 10), (100, 20), (50, 15))
    )

    def rates(_, state):
        a, b = state.reshape(2, -1)
        return np.concatenate([k3 * b - k1 * a, k1 * a - k3 * b - k2 * b**3])

    start = np.concatenate([X["CA0"], np.zeros(len(X))])
    a, b = solve_ivp(rates, (0, 1), start, t_eval=[1], rtol=1e-8, atol=1e-10).y.reshape(2, -1)
    return pd.DataFrame({"A": a, "B": b, "C": X["CA0"] - a - b}, index=X.index)


def experiments(seed: int) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Four Latin-hypercube runs, each sampled every 0.1 h."""
    random = np.random.default_rng(seed)
    runs = _within_bounds(st.qmc.LatinHypercube(2, rng=random).random(4), ["T", "CA0"])
    X = runs.merge(pd.DataFrame({"t": np.linspace(0, 1, 11)}), how="cross")
    return X, plant(X) + random.normal(0, NOISE_SD, (len(X), len(SPECIES)))


def _within_bounds(unit_points: np.ndarray, names: list[str]) -> pd.DataFrame:
    low, high = np.transpose([INPUT_BOUNDS[name] for name in names])
    return pd.DataFrame(low + (high - low) * unit_points, columns=names)


def learn(X: pd.DataFrame, Y: pd.DataFrame, seed: int) -> dict[str, bo.Predictor]:
    """The hybrid model, and its two halves on their own."""
    options = {"input_bounds": INPUT_BOUNDS, "seed": seed}
    return {
        "hybrid": bo.calibrate(glass_box(), X, Y, priors=PRIORS, **options),
        "glass box": bo.calibrate(glass_box(), X, Y, priors=PRIORS, discrepancy=False, draws=500, **options),
        "GP": bo.fit_gp(X, Y, **options),
    }


def profit(A, B, C):
    return B - 0.5 * A - 0.5 * C


def design_model(predictor: bo.Predictor, feed: float) -> pyo.ConcreteModel:
    m = pyo.ConcreteModel()
    m.T, m.t = pyo.Var(bounds=INPUT_BOUNDS["T"]), pyo.Var(bounds=INPUT_BOUNDS["t"])
    m.batch = bo.UncertainBlock(predictor, inputs={"T": m.T, "CA0": feed, "t": m.t})
    m.profit = pyo.Objective(expr=m.batch.expectation(profit), sense=pyo.maximize)
    return m


def decide(predictor: bo.Predictor, feed: float) -> dict[str, float]:
    """The design with the highest expected profit, and what it earns on the plant."""
    m = design_model(predictor, feed)
    expected = bo.solve(m).objective
    design = {"T": m.T.value, "CA0": feed, "t": m.t.value}
    earned = profit(**plant(pd.DataFrame([design])).iloc[0])
    return design | {"expected": expected, "earned": earned, "regret": best_profit(feed) - earned}


@cache
def best_profit(feed: float) -> float:
    """The true optimum, on a grid of 5 K and 0.005 h."""
    axes = [np.linspace(*INPUT_BOUNDS["T"], 37), [feed], np.linspace(*INPUT_BOUNDS["t"], 201)]
    grid = pd.MultiIndex.from_product(axes, names=list(INPUT_BOUNDS)).to_frame(index=False)
    return float(profit(**plant(grid)).max())


def replicate(seed: int) -> pd.DataFrame:
    """Each model's scores on one data set. Coverage is of the true response over the whole input range."""
    points = _within_bounds(st.qmc.Sobol(3, rng=seed).random(32), list(INPUT_BOUNDS))
    truth, scores = plant(points), {}
    for name, predictor in learn(*experiments(seed), seed).items():
        prediction = predictor.predict(points, noise=False)
        lower, upper = prediction.interval(0.9)
        scores[name] = {
            "coverage": ((lower <= truth) & (truth <= upper)).mean(axis=None),
            "RMS error": ((prediction.mean - truth) ** 2).mean(axis=None) ** 0.5,
            "regret": decide(predictor, FEEDS[seed % len(FEEDS)])["regret"],
        }
    table = pd.DataFrame(scores).T
    return table.assign(**{"regret less hybrid's": table["regret"] - table.loc["hybrid", "regret"]})


def study(replicates: int) -> pd.DataFrame:
    """The mean and standard error of each score, with every model given the same data sets."""
    scores = pd.concat([replicate(seed) for seed in tqdm(range(replicates), disable=None)])
    return scores.groupby(level=0, sort=False).agg(["mean", "sem"])


def plot_profiles(predictors: dict[str, bo.Predictor], temperature: float, feed: float):
    """Each model's 90% intervals along a batch that is not in the data."""
    import matplotlib.pyplot as plt

    from bhmopt.plots import prediction_band

    batch = pd.DataFrame({"T": temperature, "CA0": feed, "t": np.linspace(0, 1, 41)})
    truth = plant(batch)
    figure, axes = plt.subplots(
        3, len(predictors), figsize=(11, 8), sharex=True, sharey="row", layout="constrained"
    )
    for column, (name, predictor) in zip(axes.T, predictors.items(), strict=True):
        column[0].set_title(name)
        for axis, species in zip(column, SPECIES, strict=True):
            prediction_band(predictor, batch, along="t", output=species, ax=axis).get_legend().remove()
            axis.plot(batch["t"], truth[species], "k--", label="plant")
            axis.set(xlabel="time (h)", ylabel=f"{species} (mol/L)")
            axis.label_outer()
    figure.legend(*axes[0, 0].get_legend_handles_labels(), loc="outside lower center", ncols=4)
    figure.suptitle(f"A batch at {temperature:g} K with {feed:g} mol/L of A")
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--replicates", type=int, help="run the study on this many data sets")
    if replicates := parser.parse_args().replicates:
        print(study(replicates).round(3).to_string())
        return
    predictors = learn(*experiments(0), seed=0)
    print(predictors["hybrid"], end="\n\n")
    print(pd.DataFrame({name: decide(model, FEEDS[0]) for name, model in predictors.items()}).T.round(3))
    Path("results").mkdir(exist_ok=True)
    plot_profiles(predictors, 330.0, 3.0).savefig("results/reactor.png", dpi=150)


if __name__ == "__main__":
    main()
