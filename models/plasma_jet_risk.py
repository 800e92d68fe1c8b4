"""How safe the jet's controllers are: sensor noise, random starts, a shaking hand, and a step of the gap.

Each study sets the tree against two cheap rivals: the same controller on an affine refit, and one scenario
with tightened limits.

    pip install ".[torch]"
    python models/plasma_jet_risk.py [--runs 100] [--workers 1] [default filter quick starts jitter step]
"""

import argparse
import sys
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd

import bhmopt as bo

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from models import plasma_jet_plant as jet
from models.plasma_jet import RESULTS, TARGET, controller, dose_delivered, training_data

RISK = 0.01
STEP_TIME, RUN_TIME = 20.0, 80.0
OPTIONS = {"default": {}, "filter": {"sensor_noise": jet.NOISE}, "quick": {"multiplier": 1.8}}


def learn(**log_options):
    """A network and an affine fit of the mismatch."""
    training, _ = training_data(**log_options)
    return bo.fit_bnn(*training, seed=0), bo.fit_affine(*training)


def rivals(network, affine, **options):
    return {
        "affine refit": controller(affine, **options),
        "one tightened scenario": controller(network, branches=1, **options),
    }


def compare(fits, options, runs, rival_runs, executor, plant=jet.plant, start=jet.START):
    """The tree in `runs` runs, and its rivals in the first `rival_runs` of them."""
    run = partial(
        bo.compare_controllers,
        plant=plant,
        start=start,
        steps=1200,
        noise=jet.NOISE,
        until=dose_delivered,
        executor=executor,
    )
    studies = (
        run({"tree": controller(fits[0], **options)}, runs=runs),
        run(rivals(*fits, **options), runs=rival_runs),
    )
    groups = pd.concat([study.runs for study in studies]).groupby("controller", sort=False)
    dose_error = groups["dose_final"].agg(lambda doses: 100 * (doses / TARGET - 1).abs().max())
    summary = pd.concat([study.summary for study in studies]).drop(columns="risk_per_run_low")
    return summary.assign(
        peak_Ts=groups["Ts_max"].max(), peak_Tg=groups["Tg_max"].max(), dose_error_percent=dose_error
    )


def stepping_plant(state, inputs, *, gap):
    """The jet, whose gap jumps from 4 mm to `gap` at STEP_TIME."""
    clock = state.get("clock", 0.0)
    return jet.plant(state, inputs, gap=gap if clock >= STEP_TIME else jet.GAP) | {"clock": clock + jet.DT}


def gap_step(fits, runs, gap):
    """What each controller does after a step that it was not trained for, and each one's first run."""
    controllers = {
        "tree": controller(fits[0]),
        "tree, not adapting": controller(fits[0], bias_gain=0, widen=False),
        "tree, updating": controller(fits[0], update_every=20),
        "tree, filter": controller(fits[0], **OPTIONS["filter"]),
        "tree, quick": controller(fits[0], **OPTIONS["quick"]),
    } | rivals(*fits)
    plant, rows, examples = partial(stepping_plant, gap=gap), {}, {}
    for name, mpc in controllers.items():
        own = [
            bo.simulate(mpc, plant, jet.START, steps=int(RUN_TIME / jet.DT), noise=jet.NOISE, seed=seed)
            for seed in range(runs)
        ]
        after = [run[run["time"] > STEP_TIME] for run in own]
        rows[name] = {
            "violating runs": f"{sum(run['violated'].any() for run in after)} of {runs}",
            "violating steps a run": np.mean([run["violated"].sum() for run in after]),
            "peak Ts": max(run["Ts"].max() for run in after),
            "peak Tg": max(run["Tg"].max() for run in after),
            "last violation s": max(_last(run, run["violated"]) for run in after),
            "widened for s": np.median([_last(run, run["tree_widening"] > 1) for run in after]),
            "final coverage": np.mean([run["tree_coverage"].iloc[-1] for run in after]),
            "final Ts": np.mean([run["Ts"].iloc[-20:].mean() for run in after]),
        }
        examples[name] = own[0]
    return pd.DataFrame.from_dict(rows, orient="index"), examples


def _last(run, flags):
    """Seconds from the step to the last flagged row."""
    return run["time"][flags].max() - STEP_TIME if flags.any() else 0.0


def plot_gap_step(examples):
    labels = {"Ts": "Ts (°C)", "Tg": "Tg (°C)", "tree_widening": "widening", "tree_coverage": "coverage"}
    figure, axes = plt.subplots(4, figsize=(8, 8), sharex=True, layout="constrained")
    for panel, (column, label) in zip(axes, labels.items(), strict=True):
        for name, run in examples.items():
            if name.startswith("tree"):
                panel.plot(run["time"][5:], run[column][5:], lw=1, label=name)
        panel.set_ylabel(label)
    for panel, name in zip(axes, ("Ts", "Tg"), strict=False):
        panel.axhline(jet.STATES[name][1], color="black", linestyle="--", lw=0.8)
    axes[0].set_title(f"The gap steps from 4 to 5 mm at {STEP_TIME:g} s")
    axes[2].legend()
    axes[-1].set_xlabel("time (s)")
    return figure


def main():
    names = [*OPTIONS, "starts", "jitter", "step"]
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("studies", nargs="*", default=names, help=" ".join(names))
    parser.add_argument("--runs", type=int, default=100)
    parser.add_argument("--workers", type=int, default=1)
    arguments = parser.parse_args()
    if unknown := set(arguments.studies) - set(names):
        parser.error(f"no study is called {', '.join(unknown)}")
    runs, fits = arguments.runs, learn()
    fifth, tenth = max(runs // 5, 1), max(runs // 10, 1)
    with ProcessPoolExecutor(arguments.workers, get_context("spawn")) as pool:
        for name in arguments.studies:
            if name == "step":
                table, examples = gap_step(fits, tenth, 0.005)
                RESULTS.mkdir(exist_ok=True)
                plot_gap_step(examples).savefig(RESULTS / "plasma_jet_gap_step.png", dpi=130)
            elif name == "jitter":
                table = compare(
                    learn(jitter=True), {"risk": RISK}, runs, tenth, pool, plant=jet.jittering_plant
                )
            elif name == "starts":
                table = compare(fits, {}, fifth, tenth, pool, start=jet.random_start)
            else:
                table = compare(fits, OPTIONS[name], runs, tenth, pool)
            print(f"\n{name}\n{table.round(4).to_string()}", flush=True)


if __name__ == "__main__":
    main()
