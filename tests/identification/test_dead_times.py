import numpy as np
import pandas as pd
import pyomo.environ as pyo
import pytest

import bhmopt as bo
from tests.dynamics.test_delays import response

PRIORS = {"K": (0.1, 10), "tau": (1, 100)}


def first_order(delays=None, *, continuous=True):
    return bo.System(
        lambda y, u, K, tau: {"y": (K * u - y) / tau + (0 if continuous else y)},
        states={"y": None},
        inputs={"u": (-1, 1)},
        parameters={"K": 1, "tau": 2, "lag": 1},
        delays=delays,
        dt=1,
        continuous=continuous,
    )


def plant_log(lag, *, seed=0, rows=150, second_lag=None):
    rng = np.random.default_rng(seed)
    u = np.append([0, 0], rng.uniform(-1, 1, rows).repeat(6))[:rows]
    y = response(u, np.arange(rows), lag, 5)
    if second_lag:
        y = (5 * y - second_lag * response(u, np.arange(rows), lag, second_lag)) / (5 - second_lag)
    return pd.DataFrame({"u": u, "y": 2 * y + rng.normal(0, 0.02, rows)})


@pytest.mark.parametrize(
    ("key", "lag", "continuous"),
    [("u", 16.3, True), (("u", "y"), 7, True), ("y", 11.6, True), ("y", 6.8, False)],
)
def test_a_dead_time_is_learned_from_a_poor_guess(key, lag, continuous):
    system, log = first_order({key: "lag"}, continuous=continuous), plant_log(lag)
    if not continuous:
        plant = system.with_parameters({"K": 2, "tau": 5, "lag": lag})
        log["y"] = plant.simulate({"y": 0}, log)["y"] + np.random.default_rng(1).normal(0, 0.02, len(log))
    fit = bo.identify(system, log, priors=PRIORS | {"lag": (0, 20)}, discrepancy=False)
    assert fit.draws["lag"].std() < 0.05
    assert fit.draws["lag"].mean() == pytest.approx(lag, abs=3 * fit.draws["lag"].std())
    assert fit.draws["K"].mean() == pytest.approx(2, rel=0.02)
    assert not fit.report().findings


@pytest.fixture(scope="module", params=["u", "y"])
def learned(request):
    return bo.identify(first_order({request.param: "lag"}), plant_log(4.4), priors=PRIORS | {"lag": (0, 20)})


def test_predictions_batches_and_files_have_the_learned_dead_time(learned, tmp_path):
    log = plant_log(4.4, seed=1, rows=30)
    true = 2 * response(log["u"], np.arange(30), 4.4, 5)
    learned.save(tmp_path / "model")
    for model in (learned, bo.load(tmp_path / "model")):
        assert model.predict(log, initial={"y": 0}).mean["y"].to_numpy() == pytest.approx(true, abs=0.05)
    state = learned.predict(log, initial={"y": 0}, states=True).mean["y"]
    batch = learned.batch(20, at=[9, 20], initial={"y": 0})
    profile = {f"u[{k}]": log["u"][k] for k in range(20)}
    assert batch.predict(pd.DataFrame([profile])).mean.iloc[0].to_numpy() == pytest.approx(
        state[[9, 20]], abs=0.02
    )


def test_a_batch_with_dead_time_is_optimised_in_a_block(learned):
    batch = learned.batch(8, at=[8], initial={"y": 0})
    m = pyo.ConcreteModel()
    m.u = pyo.Var(bounds=(0, 1), initialize=0.5)
    m.run = bo.UncertainBlock(batch, inputs=dict.fromkeys(batch.inputs, m.u) | {"u[0]": 0})
    m.miss = pyo.Objective(expr=(m.run.mean("y[8]") - 0.6) ** 2)
    bo.solve(m)
    acting = 7 - 4.4 * ("u" in learned.physics.delays)
    assert 2 * m.u.value * (1 - np.exp(-acting / 5)) == pytest.approx(0.6, abs=0.03)


def test_a_controller_takes_the_learned_dead_time(learned):
    mpc = bo.ScenarioTreeMPC(learned, horizon=10, stage_cost=lambda y: (y - 1) ** 2)
    sent = [0.0]
    for k in range(25):
        reading = 2 * response(sent, [k + 1], 4.4, 5)[0]
        step = mpc.step({"y": reading}, applied={"u": sent[-1]})
        sent.append(step.inputs["u"])
        assert step.ok
        assert reading < 1.1
    assert reading == pytest.approx(1, abs=0.07)
    assert set(step.parameters) <= {"K", "tau", "lag"}


def analysed(steps):
    return bo.System(
        lambda x, u, K: {"x": (K * u - x) / 5},
        states={"x": None},
        inputs={"u": (-1, 1)},
        parameters={"K": 1},
        measurements=lambda x: {"fast": x, "lab": x},
        delays={"lab": steps},
        dt=1,
        continuous=True,
    )


def test_a_late_reading_counts_only_once_it_has_arrived():
    log = plant_log(0, rows=80).rename(columns={"y": "fast"}).assign(lab=plant_log(6.5, rows=80)["y"])
    log["fast"] += np.random.default_rng(1).normal(0, 0.2, 80)
    fit = bo.identify(analysed(6.5), log, priors={"K": (0.1, 10)})
    nudged = log.assign(lab=log["lab"] + 0.03 * (log.index == 40))
    before, after = (fit.predict(each, steps=2).mean for each in (log, nudged))
    changed = (after - before).abs() > 1e-5
    assert changed.idxmax().tolist() == [42, 42]

    batch = fit.batch(8, outputs=["x", "lab"], at=[1, 2, 8], initial={"x": 0})
    means = batch.predict(pd.DataFrame([dict.fromkeys(batch.inputs, 1.0)])).mean.iloc[0]
    assert means["lab[8]"] == pytest.approx((means["x[1]"] + means["x[2]"]) / 2)
    assert means["lab[2]"] == pytest.approx(0, abs=1e-9)


@pytest.mark.parametrize(
    ("lag", "second_lag", "named"), [(3, None, True), (12.5, None, True), (0, None, False), (0, 3, False)]
)
def test_the_report_names_a_missing_dead_time_but_not_a_missing_lag(lag, second_lag, named):
    fit = bo.identify(first_order(), plant_log(lag, second_lag=second_lag), priors=PRIORS)
    assert any("dead time" in finding for finding in fit.report().findings) == named
