"""Deliver a thermal dose with a plasma jet, without overheating the surface (Bao, Chan, Mesbah and Velni).

Learns the linear model's mismatch, runs the paper's three controllers and bhmopt's default, and saves the
paper's Figures 2–4 under results/.

    pip install ".[torch]"
    python models/plasma_jet.py
"""

import sys
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd

import bhmopt as bo

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from models import plasma_jet_plant as jet

TARGET = 1.5
#: The paper's bounds on the mismatch.
BOUNDS = {"Ts": 3.0, "Tg": 20.0}
SYSTEM = bo.System(jet.nominal, states=jet.STATES, inputs=jet.INPUTS, dt=jet.DT)
RESULTS = Path("results")


def training_data(steps=22_366, **log_options):
    """The first 67% of a log to train on and the rest to test on, each as (X, Y)."""
    X, Y = SYSTEM.mismatch(jet.generate_log(steps, **log_options), states=["Ts", "Tg"])
    split = int(0.67 * len(X))
    return (X[:split], Y[:split]), (X[split:], Y[split:])


def controller(mismatch, *, target=TARGET, **options):
    tree = {"horizon": 5, "robust_horizon": 2, "terminal_cost": lambda dose: (dose - target) ** 2}
    return bo.ScenarioTreeMPC(SYSTEM, mismatch, **tree | options)


def paper_controllers(variational, **options):
    """The worst-case tree, the learned mean alone, and the adaptive tree on 100 draws of the weights."""
    extremes = pd.DataFrame({name: [0, bound, -bound] for name, bound in BOUNDS.items()})
    draws, options = variational.draw(100, seed=0), {"move_penalty": 0} | options
    frozen = {"treatment": "frozen", "noise": False, "mismatch_bounds": BOUNDS} | options
    return {
        "worst case": controller(bo.FixedScenarios(extremes), **options),
        "mean only": controller(draws, branches=1, **frozen),
        "paper": controller(draws, **frozen),
    }


def dose_delivered(dose):
    return dose >= 0.99 * TARGET


def treat(mpc, *, plant=jet.plant, start=jet.START, seed=0):
    """One noisy run, up to 99% of the dose."""
    return bo.simulate(mpc, plant, start, steps=3000, noise=jet.NOISE, until=dose_delivered, seed=seed)


def results_table(runs):
    """Time to dose, beside what it cost in violations of the true states. `runs` lists each controller's."""
    rows = {}
    for name, own in runs.items():
        steps = pd.concat(own)
        rows[name] = {
            "reached dose": f"{sum(run.attrs['finished'] for run in own)} of {len(own)}",
            "time s": np.median([run["time"].iloc[-1] for run in own]),
            "violating runs": sum(run["violated"].any() for run in own),
            "violating steps %": 100 * steps["violated"].mean(),
            "peak Ts": steps["Ts"].max(),
            "peak Tg": steps["Tg"].max(),
            "worst dose error %": max((100 * (run["dose"].iloc[-1] / TARGET - 1) for run in own), key=abs),
            "failed solves": (steps["status"] == "solve failed").sum(),
        }
    return pd.DataFrame.from_dict(rows, orient="index").round(2)


def plot_mismatch(networks, X, Y):
    """Figure 2: the mismatch of Ts on test rows, with each network's band of three standard deviations."""
    figure, axes = plt.subplots(
        2, len(networks), figsize=(11, 5.5), sharex=True, sharey="row", layout="constrained"
    )
    for (above, below), (name, (network, noise)) in zip(axes.T, networks.items(), strict=True):
        prediction = network.predict(X, noise=noise)
        mean, band = prediction.mean["Ts"], 3 * prediction.std["Ts"]
        error = Y["Ts"] - mean
        shown = X.index[:200]
        above.plot(Y["Ts"][shown], color="C0", label="measured")
        above.plot(mean[shown], "--", color="C3", label="mean")
        above.fill_between(
            shown, (mean - band)[shown], (mean + band)[shown], color="C3", alpha=0.25, lw=0, label="±3σ"
        )
        above.set_title(f"{name}: covers {(error.abs() <= band).mean():.1%} of test rows")
        below.plot(error[shown], ".", color="C0")
        below.fill_between(shown, -band[shown], band[shown], color="C3", alpha=0.25, lw=0)
        below.set_xlabel("sample")
    axes[0, 0].set_ylabel("mismatch of Ts (K)")
    axes[1, 0].set_ylabel("measured − mean (K)")
    axes[0, 0].legend(ncols=3)
    return figure


def plot_doses(runs):
    """Figure 3: each controller's dose in its first run, with the steps that broke a limit marked."""
    figure, axes = plt.subplots(figsize=(7, 4), layout="constrained")
    for name, (run, *_) in runs.items():
        axes.plot(run["time"], run["dose"], label=name)
    broken = pd.concat([own[0] for own in runs.values()]).query("violated")
    axes.plot(broken["time"], broken["dose"], "kx", markersize=3, label="limit broken")
    axes.axhline(TARGET, color="grey", linestyle=":")
    axes.set(xlabel="time (s)", ylabel="dose (CEM minutes)", xlim=(0, 400))
    axes.legend()
    return figure


def plot_runs(runs):
    """Figure 4: true states and inputs under different sensor noise, a column a controller."""
    labels = {"Ts": "Ts (°C)", "Tg": "Tg (°C)", "P": "P (W)", "q": "q (slm)"}
    figure, axes = plt.subplots(
        4, len(runs), figsize=(11, 8), sharex="col", sharey="row", layout="constrained"
    )
    for column, (name, own) in zip(axes.T, runs.items(), strict=True):
        bo.plots.closed_loop({f"run {k}": run for k, run in enumerate(own, 1)}, list(labels), ax=column)
        column[0].set_title(name)
        column[-1].set_xlabel("time (s)")
    for panel, label in zip(axes[:, 0], labels.values(), strict=True):
        panel.set_ylabel(label)
    return figure


def main():
    training, test = training_data()
    network = bo.fit_bnn(*training, seed=0)
    variational = bo.fit_bnn(*training, method="variational", seed=0)
    controllers = paper_controllers(variational) | {"default": controller(network)}
    # One run of the worst-case tree is as long as all the others together.
    seeds = {name: range(1 if name == "worst case" else 3) for name in controllers}
    runs = {name: [treat(mpc, seed=seed) for seed in seeds[name]] for name, mpc in controllers.items()}
    print(results_table(runs).to_string())

    bands = {"paper (weights only)": (variational, False), "default (weights and noise)": (network, True)}
    figures = {
        2: plot_mismatch(bands, *test),
        3: plot_doses(runs),
        4: plot_runs({name: runs[name] for name in ("paper", "default")}),
    }
    RESULTS.mkdir(exist_ok=True)
    for number, figure in figures.items():
        figure.savefig(RESULTS / f"plasma_jet_figure_{number}.png", dpi=130)


if __name__ == "__main__":
    main()
