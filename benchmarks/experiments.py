"""How few runs each way of choosing them needs to reach a good decision, and how long a choice takes.

python -m benchmarks.experiments [data sets]
"""

import sys
import time

import numpy as np
import pandas as pd

import bhmopt as bo
from benchmarks.experiments_problems import DECISIONS
from benchmarks.timing import print_table
from models.williams_otto import STAGES


def at_random(problem, hybrid, X, rng):
    return problem.case.table(rng.random((1, X.shape[1])))


def greatest_variance(problem, hybrid, X, rng):
    grid = problem.grid(11)
    gaussians = hybrid.gaussians(grid.to_numpy(), hybrid.some_members(256))
    variance = gaussians.mean.var(axis=0) + np.einsum("mpii->mpi", gaussians.model_covariance).mean(axis=0)
    return grid.iloc[[np.log(variance + problem.case.noise**2).sum(axis=1).argmax()]]


def d_optimal(problem, hybrid, X, rng):
    """The classical design, which takes the glass box as right, at the median parameters."""
    grid, box = problem.grid(21), hybrid.glass_box
    theta = hybrid.draws[list(box.parameters)].median().to_numpy()
    steps = np.vstack([0 * theta, 1e-4 * np.diag(theta)])
    values = box.values(pd.concat([X, grid])[list(box.inputs)].to_numpy(), theta + steps)
    slopes = (values[1:] - values[0]).transpose(1, 0, 2)
    information = slopes @ slopes.mT
    return grid.iloc[[np.nanargmax(np.linalg.det(information[: len(X)].sum(axis=0) + information[len(X) :]))]]


RULES = {
    "bo.suggest": None,
    "Random": at_random,
    "Greatest variance": greatest_variance,
    "D-optimal": d_optimal,
}


def timed(work, *arguments, **options):
    start = time.process_time()
    return work(*arguments, **options), time.process_time() - start


def decision(m):
    try:
        bo.solve(m)
    except bo.SolveError:
        return None
    return {name: variable.value for name, variable in m.x.items()}


def campaign(problem, seed, rule):
    """The decision at each stage, with the CPU seconds of its solve, and of the choice of its last run."""
    (X, Y, measure), rng, scores = problem.start(seed), np.random.default_rng(seed), []
    hybrid = problem.case.calibrate(X, Y, seed=seed)
    m = None if rule else problem.model(hybrid)
    for runs in range(1, STAGES[-1] + 1):
        new, seconds = timed(rule, problem, hybrid, X, rng) if rule else timed(bo.suggest, m, seed=seed)
        X, hybrid = pd.concat([X, new]), hybrid.update(new, measure(new))
        if runs in STAGES or not rule:
            m = problem.model(hybrid)
        if runs in STAGES:
            found, solve = timed(decision, m)
            scores.append({"runs": runs, "seconds": seconds, "solve": solve, "decision": found})
    return scores


def report(name, results):
    """`results` has, for each rule, the scores of all its campaigns."""
    rows = []
    for rule, scores in results.items():
        table = pd.DataFrame([score | DECISIONS[name].score(score["decision"]) for score in scores])
        stages = table.groupby("runs")
        cells = zip(stages["regret"].median(), stages["broken"].mean(), strict=True)
        times = table.reindex(columns=["seconds", "solve"]).median().tolist()
        rows.append([rule, len(table) // len(STAGES), *(f"{a:.3g} ({b:.0%})" for a, b in cells), *times])
    print(f"{name}: median regret, and the share of decisions that break a limit\n")
    print_table(["Rule", "Data sets", *(f"After {n}" for n in STAGES), "Choice, s", "Solve, s"], rows)


def main(count):
    from benchmarks import experiments_peer

    for name, problem in DECISIONS.items():
        results = {
            label: [score for seed in range(count) for score in campaign(problem, seed, rule)]
            for label, rule in RULES.items()
        }
        results["BoTorch"] = [
            score for seed in range(count) for score in experiments_peer.campaign(problem, seed)
        ]
        report(name, results)


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 10)
