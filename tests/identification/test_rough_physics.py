"""The learned model against the plain physics, on plants that are like real ones."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import bhmopt as bo
from tests.rough_plants import CONE, OVEN, scores


@pytest.fixture(scope="module")
def oven():
    return OVEN.identify(OVEN.log(0, rows=240))


@pytest.mark.parametrize("seeds", [range(3), pytest.param(range(100, 120), marks=pytest.mark.study)], ids=str)
@pytest.mark.parametrize("plant", [OVEN, CONE], ids=["oven", "cone"])
def test_free_runs_beat_the_plain_fit(plant, seeds):
    logs = [plant.log(seed) for seed in seeds]
    hybrid, plain = (
        pd.DataFrame([scores(plant.identify(log[:240], discrepancy=wrong), log, 240) for log in logs])
        for wrong in (True, False)
    )
    ratios = (hybrid / plain)[["error", "score"]]
    print(ratios.apply(stats.gmean), ratios.max(), hybrid["covered"].agg(["mean", "min"]))
    assert ratios.apply(stats.gmean).max() < 0.75
    assert ratios["error"].quantile(0.9) < 1.3
    assert hybrid["covered"].mean() > 0.85


def test_the_report_compares_both_fits_on_left_out_rows(oven):
    log, table = OVEN.log(0, rows=240), oven.report().left_out
    errors = []
    for first in range(0, 240, 60):
        unseen = log.index.isin(range(first + 6, first + 60))
        plain = OVEN.identify(log.assign(y=log["y"].mask(unseen)), discrepancy=False)
        errors.extend((plain.predict(log).mean["y"] - log["y"])[unseen])
    assert table.loc["y", "plain fit RMSE"] == pytest.approx(np.sqrt(np.mean(np.square(errors))), rel=0.1)
    assert table.loc["y", "hybrid RMSE"] < 0.75 * table.loc["y", "plain fit RMSE"]
    assert "left-out rows" in repr(oven.report())


def test_states_batches_and_the_controllers_system_are_the_same_model(oven):
    plan, start = OVEN.log(1, rows=60)[["u"]], {"T": 200}
    free = oven.predict(plan, initial=start, noise=False)
    batch = oven.batch(59, at=[59], initial=start).predict({f"u[{k}]": [plan["u"][k]] for k in range(59)})
    assert oven.predict(plan, initial=start, states=True).mean["T"].to_numpy() == pytest.approx(
        free.mean["y"]
    )
    assert oven.system.simulate(start, plan)["y"].to_numpy() == pytest.approx(free.mean["y"], abs=0.1)
    assert batch.mean.iloc[0, 0] == pytest.approx(free.mean["y"].iloc[-1], abs=0.1)
    assert batch.std.iloc[0, 0] == pytest.approx(free.std["y"].iloc[-1], rel=0.1)


def test_the_seed_changes_no_prediction(oven):
    log = OVEN.log(1, rows=60)
    other = OVEN.identify(OVEN.log(0, rows=240), seed=7)
    pd.testing.assert_frame_equal(other.predict(log).mean, oven.predict(log).mean)


def test_a_stable_plant_under_feedback_alone_does_not_learn_its_controller():
    system = bo.System(lambda x, u: 0.8 * x + 0.6 * u, states={"x": None}, inputs={"u": (-2, 2)}, dt=1)
    rng, x, load, rows = np.random.default_rng(0), 0.0, 0.0, []
    for _ in range(400):
        reading = x + rng.normal(0, 0.01)
        rows.append({"x": reading, "u": -reading})
        load = 0.9 * load + rng.normal(0, 0.03)
        x = 0.8 * x - 0.5 * reading + load
    step = bo.identify(system, pd.DataFrame(rows)).predict({"x": [0.0, 0.0], "u": [1.0, 1.0]})
    assert step.mean["x"][1] > 0
    assert step.mean["x"][1] == pytest.approx(0.5, abs=2 * step.std["x"][1])


def test_a_measured_disturbances_gain_is_corrected_and_an_idle_column_is_not_used():
    system = bo.System(
        lambda T, u, wind, gain: 0.8 * T + gain * u - 0.1 * wind,
        states={"T": None},
        inputs={"u": (0, 4)},
        parameters={"gain": 1, "wind": 2, "price": 1},
        dt=1,
    )
    rng = np.random.default_rng(0)
    log = pd.DataFrame({"u": rng.uniform(0, 4, 20).repeat(15), "wind": rng.uniform(1, 3, 30).repeat(10)})
    T = [5.0]
    for u, wind in log.to_numpy()[:-1]:
        T.append(0.8 * T[-1] + 1.2 * u - 0.3 * wind)
    learned = bo.identify(system, log.assign(T=rng.normal(T, 0.05), price=T), priors={"gain": (0.5, 2)})

    def settled(**conditions):
        return (
            learned.predict(pd.DataFrame({"u": [2.0] * 40, **conditions}), initial={"T": 9})
            .mean["T"]
            .iloc[-1]
        )

    assert settled(wind=3.0) - settled(wind=1.0) == pytest.approx(-3, rel=0.1)
    assert settled(price=0.0) == settled(price=20.0)


@pytest.mark.parametrize(("rooms", "used"), [((20.0, 20.1, 20.2), False), ((5.0, 20.0, 35.0), True)])
def test_a_column_that_barely_differs_between_runs_does_not_label_them(rooms, used):
    system = bo.System(
        lambda T, u, room: 0.8 * T + 0.2 * room + u,
        states={"T": None},
        inputs={"u": (0, 4)},
        parameters={"room": 20},
        dt=1,
    )
    rng, runs = np.random.default_rng(0), []
    for run, (room, load) in enumerate(zip(rooms, (-0.3, 0, 0.3), strict=True)):
        log = pd.DataFrame({"run": run, "u": rng.uniform(0, 4, 8).repeat(6), "room": room})
        plant = system.simulate({"T": room}, log.assign(room=room + load / 0.2))
        runs.append(log.assign(T=rng.normal(plant["T"], 0.05)))
    learned = bo.identify(system, pd.concat(runs), runs="run")
    plans = (pd.DataFrame({"u": [2.0] * 40, "room": room}) for room in rooms[::2])
    cold, warm = (learned.predict(plan, initial={"T": 30}).mean["T"].iloc[-1] for plan in plans)
    # The loads move the plant by 3, which only rooms that are far apart may be blamed for.
    assert warm - cold - np.ptp(rooms) == pytest.approx(3 * used, abs=1 if used else 0.1)


def test_peaks_that_recur_with_an_input_are_kept_and_equal_typos_are_not():
    rng, dose, level = np.random.default_rng(1), np.zeros(120), [0.0]
    dose[[15, 55, 95]] = 5
    for given in dose[:-1]:
        level.append(0.25 * level[-1] + given + 0.3 * given**2)
    readings = rng.normal(level, 0.05)
    readings[[35, 75]] += 4
    system = bo.System(
        lambda c, dose, kept: kept * c + dose,
        states={"c": None},
        inputs={"dose": (0, 5)},
        parameters={"kept": 0.3},
        dt=1,
    )
    learned = bo.identify(system, {"dose": dose, "c": readings}, priors={"kept": (0, 0.9)})
    assert learned.report().suspect_rows == [35, 75]
    assert learned.predict({"dose": [5.0, 0]}, initial={"c": 0}).mean["c"][1] == pytest.approx(12.5, rel=0.03)
