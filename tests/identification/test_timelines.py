"""When each row of a log was taken: replicates, copies, late first samples, long gaps, and units of time."""

import numpy as np
import pandas as pd
import pytest
from scipy.optimize import least_squares

import bhmopt as bo
from tests.identification.lags import PRIORS, TRUE, lag, lag_log, plain_fit

RATE = {"k": (0.01, 2)}


def decay(continuous=True, **options):
    return bo.System(
        lambda a, k: -k * a if continuous else (1 - k) * a,
        states={"a": None},
        parameters={"k": 1},
        continuous=continuous,
        **{"dt": 1} | options,
    )


def decay_log(times, noise=0.3, seed=0):
    times = np.asarray(times, dtype=float)
    return pd.DataFrame({"time": times, "a": np.random.default_rng(seed).normal(100 * 0.8**times, noise)})


def fit_decay(log, system=None, **options):
    options = {"priors": RATE, "initial": {"a": 100}, "discrepancy": False} | options
    return bo.identify(system or decay(), log, **options)


@pytest.mark.parametrize("continuous", [True, False])
def test_replicates_after_a_start_give_the_least_squares_fit_of_every_reading(continuous):
    log = decay_log(np.repeat([2, 3, 5, 8, 13], [3, 2, 1, 3, 2])).sample(frac=1, random_state=0)
    learned = fit_decay(log, decay(continuous, dt=0.5 if continuous else 1), start=0)
    exact = least_squares(lambda left: 100 * left ** log["time"] - log["a"], 0.5)
    k = learned.report().best_fit["k"]
    assert (np.exp(-k) if continuous else 1 - k) == pytest.approx(exact.x[0], abs=1e-4)
    predicted = learned.predict(log, warm_up=0).mean["a"]
    pd.testing.assert_series_equal(predicted, 100 * exact.x[0] ** log["time"], check_names=False, rtol=2e-3)


def test_replicates_are_all_read_before_their_rows_input_acts():
    system = lag(measurements=lambda x, u: {"y": x + 3 * u})
    log = lag_log(range(40), noise=0)
    log = pd.concat([log.assign(y=log["x"] + 3 * log["u"].shift().bfill())] * 2, ignore_index=True)
    log["y"] += np.random.default_rng(0).normal(0, 0.01, len(log))
    learned = plain_fit(log, system)
    assert learned.noise.sensor == pytest.approx([0.01], rel=0.25)
    assert not learned.report().suspect_rows


def test_two_inputs_at_one_time_are_refused():
    log = lag_log(range(20))
    with pytest.raises(bo.DataError, match="different values of 'u' at the time 5"):
        plain_fit(pd.concat([log, log[5:6].assign(u=0.5)]))


@pytest.mark.parametrize("kind", ["timed", "replicated", "untimed"])
def test_a_doubled_log_counts_once_and_every_row_is_predicted(kind):
    log = decay_log(np.repeat(range(10), 1 + (kind == "replicated")))
    log = log[["a"]] if kind == "untimed" else log
    doubled = pd.concat([log, log])
    once, twice = fit_decay(log), fit_decay(doubled)
    pd.testing.assert_frame_equal(twice.draws, once.draws)
    pd.testing.assert_frame_equal(twice.predict(doubled).std, pd.concat([once.predict(log).std] * 2))


def test_a_doubled_log_with_no_times_and_new_row_numbers_is_refused():
    with pytest.raises(bo.DataError, match="From row 10 on, log repeats"):
        fit_decay(pd.concat([decay_log(range(10))[["a"]]] * 2, ignore_index=True))


def test_with_no_input_an_empty_row_is_a_missing_reading():
    log = decay_log(range(12))
    log.loc[[3, 7], "a"] = np.nan
    learned = fit_decay(log[["a"]])
    pd.testing.assert_frame_equal(learned.draws, fit_decay(log).draws)
    for table in (log[["time"]], pd.DataFrame(index=log.index)):
        assert learned.predict(table).mean["a"].to_numpy() == pytest.approx(
            100 * 0.8 ** log["time"], rel=0.03
        )


@pytest.mark.parametrize(
    "times", [[1, 2, 3, 4, 6, 8, 12], [0.5, 1, 2, 4, 8, 16], [3, 3, 5, 5, 7, 7, 9, 9, 12]]
)
def test_a_late_first_sample_is_refused_without_a_start(times):
    with pytest.raises(bo.DataError, match=r"first reading of 'a'.*start="):
        fit_decay(decay_log(times))


@pytest.mark.parametrize(("noise", "bias"), [(30, 0), (3, 0), (0.01, 8)])
def test_neither_noise_nor_a_rough_start_is_taken_for_a_late_sample(noise, bias):
    runs = [decay_log(range(7), noise, seed).assign(run=seed) for seed in range(40)]
    learned = fit_decay(pd.concat(runs), runs="run", initial={"a": 100 + bias})
    assert learned.report().best_fit["k"] == pytest.approx(-np.log(0.8), rel=0.2)


def test_the_start_is_saved_and_can_be_changed_or_be_a_date(tmp_path):
    log = decay_log([2, 3, 5, 8, 13])
    fit_decay(log, start=0).save(tmp_path / "model")
    learned = bo.load(tmp_path / "model")
    expected = learned.predict(log).mean
    assert expected["a"].to_numpy() == pytest.approx(100 * 0.8 ** log["time"], rel=0.02)
    pd.testing.assert_frame_equal(learned.predict(log.assign(time=log["time"] - 7), start=-7).mean, expected)
    dose = pd.Timestamp("2024-05-01 09:00")
    dated = log.assign(time=dose + pd.to_timedelta(log["time"], unit="h"))
    pd.testing.assert_frame_equal(
        fit_decay(dated, decay(time_unit="h"), start=dose).predict(dated).mean, expected
    )
    with pytest.raises(bo.DataError, match=r"start=0\.0 is not on the clock"):
        fit_decay(dated, decay(time_unit="h"), start=0)
    with pytest.raises(bo.DataError, match="Row 0 of log is before start=3"):
        fit_decay(log, start=3)


def test_cross_validation_takes_replicates_and_a_start():
    runs = [decay_log(np.repeat([2, 4, 6, 9], 2), seed=seed).assign(run=seed) for seed in range(2)]
    log = pd.concat(runs, ignore_index=True).assign(time=lambda table: table["time"] + 50)
    result = bo.cross_validate(decay(), log, priors=RATE, initial={"a": 100}, start=50, runs="run")
    scored = result.predictions.loc[("physics", "a")]["mean"]
    assert len(scored) == 14
    assert scored.to_numpy() == pytest.approx(log["a"][scored.index].to_numpy(), abs=1.5)


def test_a_log_recorded_on_change_is_no_string_of_outages():
    times = np.array([*range(12), 300, 301, 302, 303, 330, 331, 332, 333, 360, 361, 362, 363.0])
    u = np.select([times < 6, times < 300, times < 330, times < 360], [1, 0.2, 0.9, 0.1], 0.6)
    x = (
        TRUE["gain"]
        * (1 - np.exp(-np.maximum(times[:, None] - times, 0) / TRUE["tau"]))
        @ np.diff(u, prepend=0)
    )
    log = pd.DataFrame({"t": times, "u": u, "x": np.random.default_rng(0).normal(x, 0.01)})
    prediction = plain_fit(log).predict(log)
    assert prediction.mean["x"].to_numpy() == pytest.approx(x, abs=0.02)
    assert prediction.std["x"].max() < 0.02


@pytest.mark.parametrize("seed", range(4))
def test_neither_the_unit_of_time_nor_the_clocks_zero_changes_a_result(seed):
    rng = np.random.default_rng(seed)
    factor, zero = [60, 1 / 24, 3600, 0.37][seed], rng.uniform(-1e4, 1e4)
    log = lag_log(np.sort(rng.choice(np.arange(1, 60), 40)), delay=1, seed=seed)
    log["u"] = log.groupby("t")["u"].transform("first")
    predictions = []
    for scale, shift in ((1, 0), (factor, zero)):
        table = log.assign(t=scale * log["t"] + shift)
        priors = PRIORS | {"tau": tuple(scale * end for end in PRIORS["tau"])}
        options = {"priors": priors, "initial": {"x": 0}, "start": shift, "discrepancy": bool(seed % 2)}
        predictions.append(plain_fit(table, lag(dt=scale, delays={"u": 1}), **options).predict(table))
    assert predictions[1].mean.to_numpy() == pytest.approx(predictions[0].mean.to_numpy(), abs=1e-3)
    assert predictions[1].std.to_numpy() == pytest.approx(predictions[0].std.to_numpy(), rel=0.01)


def test_a_closed_batch_with_two_sensors_is_reported_and_predicted():
    system = decay(measurements=lambda a: {"a": a, "product": 100 - a})
    log = decay_log(range(10)).assign(product=100 - decay_log(range(10), seed=1)["a"])
    learned = fit_decay(log, system, discrepancy=True)
    assert not learned.report().findings
    final = learned.batch(5, at=[5]).predict(pd.DataFrame(index=[0]))
    assert final.mean["a[5]"].iloc[0] == pytest.approx(100 * 0.8**5, rel=0.02)
