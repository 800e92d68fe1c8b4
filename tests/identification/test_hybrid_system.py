"""What a learned system predicts, and what it goes into."""

import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pyomo.environ as pyo
import pytest
from matplotlib import pyplot

import bhmopt as bo
from tests.dynamic_plants import CSTR

NEW, STATES = CSTR.runs(3, seed=1)
START = {"c": 0.6, "T": 345}


def test_free_runs_beat_the_physics_and_bands_hold_hidden_states(reactor):
    physics = CSTR.model.with_parameters(reactor.report().best_fit)
    plain = pd.concat([physics.simulate(START, run) for _, run in NEW.groupby("run")])
    free, hidden = reactor.predict(NEW), reactor.predict(NEW, states=True)
    assert (free.mean["T"] - STATES["T"]).std() < 0.5 * (plain["T"] - STATES["T"]).std()
    assert free.cdf(NEW[["T"]])["T"].between(0.05, 0.95).mean() > 0.85
    assert hidden.cdf(STATES)["c"].between(0.05, 0.95).mean() > 0.8
    assert hidden.std["c"].mean() < STATES["c"].std()
    assert free.variance.T.groupby(level=1).sum().T.to_numpy() == pytest.approx(free.std.to_numpy() ** 2)


def test_a_hidden_state_keeps_its_level_when_its_start_is_learned():
    learned = CSTR.identify(CSTR.runs(3, seed=5)[0], initial=None)
    assert (learned.predict(NEW).mean["T"] - STATES["T"]).std() < CSTR.noise["T"]
    assert learned.predict(NEW, states=True, steps=0).cdf(STATES)["c"].between(0.05, 0.95).mean() > 0.8
    assert learned.draws["beta"].quantile(0.05) < CSTR.true["beta"] < learned.draws["beta"].quantile(0.95)


@pytest.mark.parametrize(("options", "first_moved"), [({"warm_up": 31}, 30), ({"steps": 3}, 33), ({}, None)])
def test_a_reading_affects_only_the_rows_that_may_use_it(reactor, options, first_moved):
    moved = NEW.assign(T=NEW["T"] + 0.3 * (NEW.index == 30))
    change = (reactor.predict(moved, **options).mean - reactor.predict(NEW, **options).mean)["T"].abs()
    assert change[change > 1e-4].first_valid_index() == first_moved
    assert change[100:].max() < 1e-4


def test_the_controllers_system_is_the_fitted_model(reactor):
    plan = NEW[:40].drop(columns="T")
    path, free = reactor.system.simulate(START, plan), reactor.predict(plan, states=True, initial=START)
    assert path[["c", "T"]].to_numpy() == pytest.approx(free.mean.to_numpy(), abs=5e-3)
    assert set(reactor.noise.estimated) < set(reactor.system.parameters)
    assert np.linalg.eigvalsh(reactor.noise.covariance).min() > -1e-12


def test_a_batch_has_the_bands_of_a_free_run(reactor):
    plan = NEW[:13].drop(columns="T")
    batch = reactor.batch(12, outputs="c", at=[4, 12], initial={"T": "charge"})
    profile = {f"{name}[{k}]": [plan[name][k]] for name in CSTR.model.inputs for k in range(12)}
    found, free = (
        batch.predict(profile | {"charge": [344]}),
        reactor.predict(plan, states=True, initial={"T": 344}),
    )
    assert found.mean.iloc[0].to_numpy() == pytest.approx(free.mean["c"][[4, 12]].to_numpy(), abs=1e-3)
    assert found.std.iloc[0].to_numpy() == pytest.approx(free.std["c"][[4, 12]].to_numpy(), rel=0.08)


def test_a_batch_is_optimised_under_a_joint_limit_on_its_path(reactor, tmp_path):
    reactor.batch(4, outputs="T", initial=START).save(tmp_path / "batch")
    batch, m = bo.load(tmp_path / "batch"), pyo.ConcreteModel()
    m.coolant = pyo.Var(range(4), bounds=(325, 360), initialize=335)
    inputs = {f"coolant[{k}]": m.coolant[k] for k in range(4)} | {f"feed[{k}]": 1 for k in range(4)}
    m.run = bo.UncertainBlock(batch, inputs=inputs)
    m.safe = pyo.Constraint(
        expr=m.run.probability(lambda **T: pyo.land(*(t <= 348 for t in T.values()))) >= 0.9
    )
    m.warmth = pyo.Objective(expr=sum(m.run.mean(name) for name in batch.outputs), sense=pyo.maximize)
    bo.solve(m, starts=1)
    found = batch.gaussians(np.array([[pyo.value(inputs[name]) for name in batch.inputs]]))
    paths = np.random.default_rng(0).multivariate_normal(
        found.mean[0, 0], found.model_covariance[0, 0], 100_000
    )
    assert (paths <= 348).all(axis=1).mean() == pytest.approx(0.9, abs=0.01)


def test_a_saved_system_predicts_the_same_without_the_learning_libraries(reactor, tmp_path):
    reactor.save(tmp_path / "reactor")
    NEW[:20].to_csv(tmp_path / "log.csv", index=False)
    code = f"""
import sys, bhmopt as bo, pandas as pd
learned = bo.load({str(tmp_path / "reactor")!r})
print(learned.predict(pd.read_csv({str(tmp_path / "log.csv")!r}), steps=2).std.sum().item())
assert not {{"torch", "pymc"}} & set(sys.modules)
"""
    printed = subprocess.check_output([sys.executable, "-c", code], cwd=Path(bo.__file__).parent.parent)
    assert float(printed) == pytest.approx(reactor.predict(NEW[:20], steps=2).std.sum().item())
    for twin in (bo.load(tmp_path / "reactor"), pickle.loads(pickle.dumps(reactor))):
        assert (repr(twin), repr(twin.report())) == (repr(reactor), repr(reactor.report()))


def test_plots_show_one_run(reactor):
    ax = bo.plots.trajectory(reactor, NEW, run=1, warm_up=10)
    assert ax.lines[1].get_ydata() == pytest.approx(NEW["T"][100:200].to_numpy())
    assert len(bo.plots.trajectory(reactor, NEW, "c").lines) == 1
    assert bo.plots.posterior(reactor, "beta").get_xlabel() == "beta"
    pyplot.close("all")


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda learned: learned.predict(NEW.drop(columns="T"), steps=1), bo.DataError, "no reading of 'T'"),
        (lambda learned: learned.predict(NEW, warm_up=-1), bo.ModelError, "warm_up"),
        (lambda learned: learned.predict(NEW.assign(feed=1e300)), bo.DataError, "far outside 0.4 to 1.6"),
        (lambda learned: learned.predict(NEW, initial={"c": 1e300}), bo.FitError, "no finite prediction"),
        (lambda learned: learned.batch(5, at=[6]), bo.ModelError, "from 1 to 5"),
        (lambda learned: learned.batch(5, outputs=["x"]), bo.ModelError, "outputs must be"),
        (lambda learned: learned.batch(5, parameters={"k": 1}), bo.DataError, "parameters names 'k'"),
        (lambda learned: learned.batch(5000), bo.LimitError, "at most 500"),
    ],
)
def test_bad_input_is_named(reactor, call, error, words):
    with pytest.raises(error, match=words):
        call(reactor)
