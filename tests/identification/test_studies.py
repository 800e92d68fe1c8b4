"""Coverage on plants with hidden states and wrong physics. Run with -s for the figures in the docs."""

import time

import numpy as np
import pandas as pd
import pyomo.environ as pyo
import pytest

import bhmopt as bo
from models import tclab
from tests.dynamic_plants import CHEMOSTAT, CSTR, RIGHT_CSTR, SERIES

pytestmark = pytest.mark.study
#: The method was designed on the seeds below 20.
SEEDS = range(100, 120)


def covered(prediction, truth):
    return prediction.cdf(truth).apply(lambda cdf: cdf.dropna().between(0.05, 0.95).mean())


def scores(plant, seed, **options):
    """Three runs train, and four new ones test. RMSE is in units of each sensor's noise."""
    learned, (log, states) = plant.identify(plant.runs(3, seed)[0], **options), plant.runs(4, 1000 + seed)
    readings, free = log[list(plant.noise)], learned.predict(log)
    filtered, hidden = learned.predict(log, states=True, steps=0), plant.hidden
    low, high = (learned.draws.quantile(level) for level in (0.05, 0.95))
    return {
        "rmse": (np.sqrt(((free.mean - readings) ** 2).mean()) / pd.Series(plant.noise)).mean(),
        "band": (free.std.mean() / pd.Series(plant.noise)).mean(),
        "free runs": covered(free, readings).mean(),
        "parameters": np.mean([low[name] < value < high[name] for name, value in plant.true.items()]),
        "hidden band": (filtered.std.mean() / states.std())[hidden].mean(),
        **covered(filtered, states)[hidden].add_prefix("filtered "),
        **covered(learned.predict(log, states=True), states)[hidden].add_prefix("free "),
    }


def study(plant, **options):
    table = pd.DataFrame([scores(plant, seed, **options) for seed in SEEDS])
    print(f"\n{options}\n{table.agg(['mean', 'min', 'max']).round(3).to_string()}")
    return table


@pytest.mark.parametrize("options", [{}, {"initial": None}], ids=["given start", "learned start"])
@pytest.mark.parametrize("plant", [CSTR, CHEMOSTAT, SERIES], ids=["CSTR", "chemostat", "series"])
def test_free_runs_parameters_and_hidden_states_are_covered(plant, options):
    table = study(plant, **options)
    hidden = table[[f"{kind} {name}" for kind in ("filtered", "free") for name in plant.hidden]]
    assert table[["free runs", "parameters"]].mean().min() >= 0.85
    assert hidden.mean().min() >= 0.8
    assert table["free runs"].quantile(0.1) >= 0.8
    assert hidden.quantile(0.1).min() >= 0.6
    assert plant is not CSTR or table["rmse"].mean() <= 1.2


def test_naming_the_doubtful_term_narrows_the_hidden_state():
    table = study(CSTR, discrepancy=[CSTR.doubtful])
    assert table["hidden band"].mean() < 0.3
    assert table[["free runs", "parameters", "filtered c"]].mean().min() >= 0.8
    assert table["rmse"].max() <= 2


def test_right_physics_loses_nothing_to_the_plain_fit():
    ratio = study(RIGHT_CSTR)["rmse"] / study(RIGHT_CSTR, discrepancy=False)["rmse"]
    print(ratio.agg(["mean", "max"]))
    assert ratio.mean() <= 1.02
    assert ratio.quantile(0.9) <= 1.06


def heater(seed):
    """The model of one repeat of the simulated tests, and the other two repeats."""
    log = tclab.simulated_logs(seed)[0]
    train = log["run"].str.endswith("1")
    return bo.identify(tclab.system(), log[train], **tclab.OPTIONS), log[~train]


def test_four_simulated_heater_runs_cover_eight():
    coverage = pd.Series([tclab.score(*heater(seed))[1] for seed in range(20, 30)])
    print(coverage.agg(["mean", "min"]))
    assert coverage.mean() >= 0.85
    assert coverage.quantile(0.1) >= 0.7


def test_a_joint_limit_over_thirty_steps_is_solved():
    batch, m = heater(0)[0].batch(30, initial={"TS": 21, "TH": 21}), pyo.ConcreteModel()
    m.power = pyo.Var(range(30), bounds=(0, 100), initialize=30)
    m.run = bo.UncertainBlock(batch, inputs={f"Q1[{k}]": m.power[k] for k in range(30)})
    hot = [name for name in batch.outputs if name.startswith("TH")]
    m.safe = pyo.Constraint(expr=m.run.probability(lambda **y: pyo.land(*(y[n] <= 35 for n in hot))) >= 0.95)
    m.warmth = pyo.Objective(expr=m.run.mean("TS[30]"), sense=pyo.maximize)
    start = time.process_time()
    bo.solve(m, starts=1)
    taken = time.process_time() - start
    found = batch.gaussians(np.array([[power.value for power in m.power.values()]]))
    paths = np.random.default_rng(0).multivariate_normal(
        found.mean[0, 0], found.model_covariance[0, 0], 200_000
    )
    held = (paths[:, np.isin(batch.outputs, hot)] <= 35).all(axis=1).mean()
    print(f"{held:.4f} in {taken:.1f} s")
    assert held == pytest.approx(0.95, abs=0.003)
    assert taken < 30
