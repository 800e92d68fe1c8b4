"""Do `bo.calibrate`'s intervals hold, inside the data and beyond them?

python -m benchmarks.panel [--short] [--gp] [--first-seed 1000] [--save scores.csv] [--against other.csv]
"""

import argparse
import time

import numpy as np
import pandas as pd
import scipy.stats as st
from tqdm.auto import tqdm

import bhmopt as bo
from benchmarks.panel_problems import HELD_OUT, PANEL
from models.williams_otto import LIMITS, williams_otto_profit

#: How many data sets in a corner each row count gets. Half as many fill the whole range.
FULL, SHORT = {5: 24, 20: 12, 60: 8, 300: 8}, {5: 12, 20: 4, 60: 4}
DRAWS = 500
#: Round row counts, and the one above which the hyperparameters' likelihood is taken in blocks.
WATCHED = (30, 50, 80, 90, 100)


def decisions_that_hold(prediction, truth, X, inside):
    """The share of active 95% constraints that hold on the plant, at decisions beyond the data.

    Each decision maximises one of 16 random linear gains among the points whose quantile meets an upper or
    a lower limit. It counts if the limit stopped it, and it is not `inside` the data's region. The limit is
    then tightened until it is exactly active, so that the gaps between the points give no margin.
    """
    gains = np.random.default_rng(0).normal(size=(16, X.shape[1])) @ (X / np.ptp(X, axis=0)).T
    held = []
    for sign, quantile in ((1, prediction.quantile(0.95)), (-1, prediction.quantile(0.05))):
        for output in truth:
            promised, true = sign * quantile[output].to_numpy(), sign * truth[output].to_numpy()
            for limit in np.quantile(promised, [0.25, 0.5, 0.75]):
                allowed = np.where(promised <= limit, gains, -np.inf)
                chosen = allowed.argmax(axis=1)[allowed.max(axis=1) < np.quantile(gains, 0.95, axis=1)]
                held += list((true <= promised)[chosen[~inside[chosen]]])
    return np.mean(held) if held else np.nan


def score(case, rows, design, seed, fit=None):
    """Coverage and CRPS of the noise-free response, at points in the data's region and outside it."""
    start = time.process_time()
    model = (fit or type(case).calibrate)(case, *case.data(rows, design, seed))
    seconds = time.process_time() - start
    cube = st.qmc.Sobol(len(case.bounds), rng=seed).random(128)
    X = pd.concat([case.table(cube), case.table(cube[:16], design, seed)], ignore_index=True)
    low, high = case.region(design, seed)
    inside = ((low <= X) & (high >= X)).all(axis=1)
    prediction, truth = model.predict(X, noise=False), case.truth(X)
    covered = (prediction.cdf(truth) - 0.5).abs().le(0.45).mean(axis=1)
    # Every fourth point is enough for a mean, and this score is the dearest.
    crps = model.predict(X[::4], noise=False).crps(truth[::4]).mean(axis=1) / case.noise
    holds = np.nan
    if design == "corner":
        holds = decisions_that_hold(prediction, truth, X.to_numpy(), inside.to_numpy())
    return {
        "inside": covered[inside].mean(),
        "beyond": covered[~inside].mean(),
        "holds": holds,
        "CRPS inside": crps[inside].mean(),
        "CRPS beyond": crps[~inside].mean(),
        "seconds": seconds,
    }


def gp_alone(case, X, Y):
    return bo.fit_gp(X, Y, input_bounds=case.bounds, seed=0)


def study(cases, sizes, first_seed, fit=None):
    """A row of scores for each data set."""
    fit = fit or (lambda case, X, Y: case.calibrate(X, Y, draws=DRAWS, seed=0))
    plan = [
        (name, rows, design, first_seed + number)
        for name, case in cases.items()
        for rows, count in sizes.items()
        for design, share in (("corner", 1), ("filled", 2))
        # Four outputs cost four times as much, and give four times the evidence.
        for number in range(max(1, count // share // (2 if case.solved_for else 1)))
    ]
    scores = [score(cases[name], *rest, fit) for name, *rest in tqdm(plan, disable=None)]
    index = pd.MultiIndex.from_tuples(plan, names=["problem", "rows", "design", "seed"])
    return pd.DataFrame(scores, index=index)


def summary(scores, by, baseline=None):
    """Means in which each problem and row count weighs the same. CRPS is a geometric mean of ratios."""
    cells = scores.groupby(["problem", "rows"], sort=False).mean()
    crps = ["CRPS inside", "CRPS beyond"]
    if baseline is None:
        cells = cells.drop(columns=crps)
    else:
        cells[crps] = np.log(
            cells[crps] / baseline.loc[scores.index, crps].groupby(["problem", "rows"]).mean()
        )
    table = cells.groupby(by, sort=False).mean()
    table.loc["all"] = cells.mean()
    beyond = scores["beyond"].dropna()
    table["beyond, 10th percentile"] = beyond.groupby(by).quantile(0.1)
    table.loc["all", "beyond, 10th percentile"] = beyond.quantile(0.1)
    return table if baseline is None else table.assign(**np.exp(table[crps]))


def first_decision_breaks_a_limit(seed):
    """Williams–Otto from four runs in a corner: the most profit, with each limit met 95% of the time."""
    case = PANEL["Williams-Otto"]
    hybrid = case.calibrate(*case.data(4, "corner", seed), draws=200, seed=0)
    X = case.table(np.mgrid[0:1:15j, 0:1:15j].reshape(2, -1).T)
    prediction, limits = hybrid.predict(X, noise=False), pd.Series(LIMITS)
    excess = (prediction.quantile(0.95)[limits.index] / limits).max(axis=1)
    profit = williams_otto_profit(X["FB"], prediction.mean["P"], prediction.mean["E"])
    chosen = profit[excess <= max(1, excess.min())].idxmax()
    return bool((case.truth(X).loc[chosen, limits.index] > limits).any())


def steps_in_spread(seeds=range(1000, 1003)):
    """How far one more row moves the log of the mean predictive sd, by the row count before it."""
    case, steps = PANEL["side reaction"], {}
    new = case.table(st.qmc.Sobol(2, rng=0).random(32))
    for rows in sorted([*WATCHED, 25, 40, 65, 110]):
        changes = []
        for seed in seeds:
            X, Y = case.data(120, "corner", seed)
            models = (case.calibrate(X[:count], Y[:count], draws=DRAWS) for count in (rows, rows + 1))
            before, after = (np.log(model.predict(new, noise=False).std).mean().item() for model in models)
            changes.append(after - before)
        steps[rows] = np.sqrt(np.mean(np.square(changes)))
    return pd.Series(steps)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--short", action="store_true")
    parser.add_argument("--gp", action="store_true", help="judge fit_gp in place of calibrate")
    parser.add_argument("--first-seed", type=int, default=1000)
    parser.add_argument("--save", help="a file for every data set's scores")
    parser.add_argument("--against", help="scores saved by another version, for ratios of CRPS")
    given = parser.parse_args()
    scores = study(
        PANEL | HELD_OUT, SHORT if given.short else FULL, given.first_seed, gp_alone if given.gp else None
    )
    if given.save:
        scores.to_csv(given.save)
    baseline = pd.read_csv(given.against, index_col=[0, 1, 2, 3]) if given.against else None
    for cases, by in ((PANEL, "problem"), (PANEL, "rows"), (HELD_OUT, "problem")):
        print(summary(scores.loc[list(cases)], by, baseline).round(2).to_string(), end="\n\n")
    if given.gp:
        return
    broken = np.mean([first_decision_breaks_a_limit(given.first_seed + seed) for seed in range(40)])
    print(f"Williams-Otto's first decision breaks a limit in {broken:.0%} of 40 data sets.")


if __name__ == "__main__":
    main()
