"""Build plus one-start solve of the ballistics decision, and the paper's Figure 2.

Needs the `ipopt` executable on PATH.
"""

import time
from pathlib import Path

import casadi as ca
import matplotlib.pyplot as plt
import numpy as np
import pyomo.environ as pyo
from pyomo.contrib.solver.common.factory import SolverFactory

import bhmopt as bo
from benchmarks.timing import print_table, seconds
from models import ballistics

START = (70.0, 20.0)
FIGURE = Path("results/ballistics_figure_2.png")


def compact(hybrid):
    m = ballistics.least_miss_model(hybrid)
    m.v0, m.psi = START
    return bo.solve(m, starts=1).objective


def extensive(hybrid):
    """The paper's model on the executable, with every variable initialised."""
    m = ballistics.least_miss_model(hybrid, formulation="extensive")
    m.v0, m.psi = START
    m.shot.initialize()
    pyo.assert_optimal_termination(pyo.SolverFactory("ipopt").solve(m))
    return pyo.value(m.miss)


def by_hand(hybrid):
    """The closed form over every draw, as vector operations in CasADi."""
    x, inv_g = ca.MX.sym("x", 2), hybrid.draws["inv_g"].to_numpy()
    rows, scales = ballistics.X.to_numpy(), np.array([17.15, 117.7])
    residuals = ballistics.Y["y"] - rows[:, 0] ** 2 * np.sin(np.radians(2 * rows[:, 1])) / np.mean(1 / inv_g)
    gram = 1826 * np.exp(-(((rows[:, None] - rows) / scales) ** 2).sum(axis=2) / 2) + 31 * np.eye(len(rows))
    k = ca.vertcat(*(1826 * ca.exp(-ca.sumsqr((x - row) / scales) / 2) for row in rows))
    offset = -6.17 + ca.dot(k, np.linalg.solve(gram, residuals + 6.17))
    std = ca.sqrt(1826 + 31 - ca.bilin(np.linalg.inv(gram), k, k))
    gap = x[0] ** 2 * ca.sin(x[1] * np.pi / 90) * ca.DM(inv_g) + offset - 100
    z = gap / std
    miss = ca.sum1(std * np.sqrt(2 / np.pi) * ca.exp(-(z**2) / 2) + gap * ca.erf(z / np.sqrt(2))) / len(inv_g)
    quiet = {"print_time": False, "ipopt.print_level": 0, "ipopt.sb": "yes"}
    low, high = zip(*ballistics.INPUT_BOUNDS.values(), strict=True)
    return float(ca.nlpsol("miss", "ipopt", {"x": x, "f": miss}, quiet)(x0=START, lbx=low, ubx=high)["f"])


def timed(work):
    start = time.perf_counter()
    result = work()
    return time.perf_counter() - start, result


def ratios():
    small, large = ballistics.published_model(2000), ballistics.published_model(100_000)
    rows = []
    for peer, hybrid, work in (
        ("the paper's formulation on `ipopt`", small, lambda: extensive(small)),
        ("the closed form by hand in CasADi", large, lambda: by_hand(large)),
    ):
        ours = seconds(lambda hybrid=hybrid: compact(hybrid))
        theirs, objective = timed(work)
        if hybrid is large:
            theirs = seconds(work, repeats=3, warm_up=False)
        objectives = f"{compact(hybrid):.3f}, {objective:.3f}"
        rows.append([f"{len(hybrid.draws):,}", peer, ours, theirs, theirs / ours, objectives])
    print_table(["Draws", "Peer", "bhmopt s", "Peer s", "Times faster", "Objectives"], rows)


def scaling_figure(sizes=(10, 20, 50, 100, 200, 500, 1000, 2000)):
    """Medians and quartiles over random subsets of the trace: 5 of them, and 1 from 500 samples up."""
    whole, rng = ballistics.published_model(2000), np.random.default_rng(0)
    found = []
    for size in sizes:
        runs = []
        for _ in range(5 if size < 500 else 1):
            draws = whole.draws.sample(size, random_state=rng)
            hybrid = bo.HybridModel(ballistics.shot, draws=draws, discrepancy=whole.shared_discrepancy)
            m = ballistics.least_miss_model(hybrid, formulation="extensive")
            m.v0, m.psi = START
            m.shot.initialize()
            took, results = timed(lambda m=m: SolverFactory("bhmopt_ipopt").solve(m))
            runs.append((took, results.extra_info.iteration_count, timed(lambda h=hybrid: compact(h))[0]))
        found.append(np.quantile(runs, [0.25, 0.5, 0.75], axis=0))
    low, median, high = np.transpose(found, (1, 2, 0))
    figure, (left, right) = plt.subplots(1, 2, figsize=(9, 3.5), layout="constrained")
    for ax, row, label in (
        (left, 0, "extensive: solve"),
        (left, 2, "compact: build and solve"),
        (right, 1, None),
    ):
        bars = [median[row] - low[row], high[row] - median[row]]
        ax.errorbar(sizes, median[row], bars, marker="o", capsize=3, label=label)
        ax.set(xscale="log", xlabel="Posterior samples")
    left.set(yscale="log", ylabel="Time (s)")
    left.legend()
    right.set(ylabel="Ipopt iterations, extensive form", ylim=(0, None))
    FIGURE.parent.mkdir(exist_ok=True)
    figure.savefig(FIGURE, dpi=130)
    print(f"Saved {FIGURE}")


if __name__ == "__main__":
    ratios()
    scaling_figure()
