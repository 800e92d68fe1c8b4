import io

import numpy as np
import pandas as pd
import pytest

import bhmopt as bo
from bhmopt.dynamics.logs import read_log
from tests.control.helpers import tank

START = pd.Timestamp("2024-02-01 23:58")


def system(dt=5, time_unit="s", **options):
    return bo.System(tank, states={"x": None}, inputs={"u": (-2, 2)}, dt=dt, time_unit=time_unit, **options)


def run(rng, rows=60):
    """A log whose mismatch in the step from row k is that row's `error`."""
    u, error, x = rng.uniform(-2, 2, rows), rng.normal(size=rows), [rng.normal()]
    for k in range(rows - 1):
        x.append(0.5 * x[-1] + u[k] + error[k])
    return pd.DataFrame({"x": x, "u": u, "error": error, "sample": range(rows)})


def dates(seconds):
    return START + pd.to_timedelta(seconds, unit="s")


STAMPS = {
    "seconds": lambda s: s,
    "seconds since 1970": lambda s: 1.7e9 + s,
    "decimal commas": lambda s: s.map("{:.3f}".format).str.replace(".", ","),
    "datetimes": dates,
    "with a time zone": lambda s: dates(s).dt.tz_localize("Europe/Berlin"),
    "durations": lambda s: pd.to_timedelta(s, unit="s"),
    "ISO text": lambda s: dates(s).dt.strftime(" %Y-%m-%dT%H:%M:%S.%fZ"),
    "day first": lambda s: dates(s).dt.strftime("%d.%m.%Y %H:%M:%S.%f"),
    "month first": lambda s: dates(s).dt.strftime("%m/%d/%Y %I:%M:%S.%f %p"),
    "clock through midnight": lambda s: dates(s).dt.strftime("%H:%M:%S.%f"),
}


@pytest.mark.parametrize("seed", range(2 * len(STAMPS)))
def test_any_order_gaps_repeats_and_jitter_leave_exactly_the_whole_steps(seed):
    rng, stamps = np.random.default_rng(seed), list(STAMPS.values())[seed % len(STAMPS)]
    log = pd.concat([run(rng).assign(batch=name) for name in "ab"], ignore_index=True)
    log["t"] = stamps(5.0 * log["sample"] + rng.uniform(-0.4, 0.4, len(log)))
    outage = rng.integers(100)
    log = log[rng.random(len(log)) > 0.15].drop(range(outage, outage + 8), errors="ignore")
    log.loc[rng.choice(log.index, 3), "x"] = np.nan
    log.loc[rng.choice(log.index, 3), "u"] = np.nan
    following = log.reindex(log.index + 1).set_axis(log.index)
    whole = log[log.x.notna() & log.u.notna() & following.x.notna() & (following.batch == log.batch)]

    unit = (5 / 3600, "h") if seed >= len(STAMPS) + 3 else (5, "s")
    untidy = pd.concat([log, log.sample(5, random_state=seed)]).sample(frac=1, random_state=seed)
    X, Y = system(*unit).mismatch(untidy, time="t", runs="batch")
    pd.testing.assert_series_equal(Y["x"].sort_index(), whole["error"], check_names=False)
    runs = np.split(X.index.to_numpy(), np.cumsum(X.attrs["run_lengths"])[:-1])
    assert len(runs) == 2
    assert all((np.diff(rows) > 0).all() for rows in runs)


@pytest.mark.parametrize("index", [0, None])
@pytest.mark.parametrize("parse", [[0], False])
def test_dates_are_the_time_even_as_text_or_in_a_column(parse, index):
    log = run(np.random.default_rng(0))
    log = log.set_axis(dates(5 * log["sample"])).drop(columns="sample")
    saved = log.drop(log.index[20:30])[::-1].to_csv()
    read = pd.read_csv(io.StringIO(saved), index_col=index, parse_dates=parse).assign(made="2024-02-01")
    assert system().mismatch(read)[1]["x"].tolist() == pytest.approx(
        log["error"].iloc[np.r_[:19, 30:59]].tolist()
    )


def test_dates_in_a_level_of_the_index_count_and_lot_numbers_do_not():
    log = run(np.random.default_rng(0), 8)
    timed = pd.concat({"a": log.set_axis(dates(5 * log["sample"]))}).iloc[[7, 6, 5, 2, 1, 0]]
    assert system().mismatch(timed)[1]["x"].tolist() == pytest.approx(log["error"][[0, 1, 5, 6]].tolist())
    lots = log.assign(lot=[f"24-A-{k:02}" for k in range(8)]).set_axis([f"2024-07-{k:04}" for k in range(8)])
    assert len(system().mismatch(lots)[0]) == 7


def test_times_that_nobody_named():
    log = run(np.random.default_rng(0), 12).assign(time=5 * np.arange(12))
    expected = pytest.approx(log["error"][[0, 1, 2, 6, 7, 8, 9, 10]].tolist())
    gapped = log.drop([4, 5])[::-1].reset_index(drop=True)
    two_clocks = gapped.assign(utc=dates(gapped["time"]), local=dates(gapped["time"] + 3600))
    for table in (gapped, gapped.set_index("time"), gapped.rename(columns={"time": "Time (s)"}), two_clocks):
        assert system().mismatch(table)[1]["x"].tolist() == expected
    with pytest.raises(bo.DataError, match=r"starts again in row 12.*runs="):
        system().mismatch(pd.concat([log, log.assign(x=0.0)], ignore_index=True))
    with pytest.raises(bo.DataError, match="'utc', 'local'"):
        system().mismatch(two_clocks.assign(local=dates(gapped["time"] ** 2)))
    with pytest.raises(bo.DataError, match="shuffled"):
        system().mismatch(log.drop(columns="time").sample(frac=1, random_state=0))


def test_dropped_rows_and_joined_tables_show_in_the_row_numbers():
    first, second = (run(np.random.default_rng(seed), 10) for seed in (0, 1))
    errors = system().mismatch(pd.concat([first.drop(4), second]))[1]["x"]
    assert errors.tolist() == pytest.approx([*first["error"][[0, 1, 2, 5, 6, 7, 8]], *second["error"][:9]])


def test_a_row_for_each_sensor_is_merged():
    log = run(np.random.default_rng(0), 10)
    apart = pd.concat([log[["sample", "x"]], log[["sample", "u"]]], ignore_index=True)
    assert system(1).mismatch(apart, time="sample")[1]["x"].tolist() == pytest.approx(
        log["error"][:9].tolist()
    )


def test_lags_and_delays_reach_across_no_gap():
    log = pd.DataFrame({"t": [0, 1, 2, 3, 4, 6, 7, 8, 9], "x": 0.0, "u": np.arange(9.0)})
    X, Y = system(1, delays={"u": 1}).mismatch(log, time="t", lags=1)
    assert X[["u", "u_lag1"]].to_numpy().tolist() == [[1, 0], [2, 1], [6, 5]]
    assert Y["x"].tolist() == [-1, -2, -6]


def test_uneven_times_come_in_the_units_of_dt():
    log = pd.DataFrame({"y": [1.0, 2, 3, 4], "run": list("abaa")}, dates(np.array([150, 0, 60, 0])))
    read = read_log(log, ["y"], dt=1, unit_seconds=60, runs="run")
    assert (read.time.tolist(), read.order.tolist(), read.labels) == (
        [0, 1, 2.5, 0],
        [2, 3, 1, 0],
        ("a", "b"),
    )


@pytest.mark.parametrize(
    ("times", "message"),
    [
        ([0, 10, 20, 30], "2 times dt"),
        (dates(np.array([0, 1, 2, 3])), "0.2 times dt"),
        ([0, 5.5, 11, 16.5], "1.1 times dt"),
        ([0, 5, 0, 5], "different values of 'x' at the time 0"),
        ([0, 5, np.nan, 15], "Row 2"),
        (["2024-01-01 10:00:00", "2024-01-01 10:00:05", "noon", "2024-01-01 10:00:15"], "Row 2.*'noon'"),
    ],
)
def test_times_that_cannot_be_used_are_refused(times, message):
    with pytest.raises(bo.DataError, match=message):
        system().mismatch(run(np.random.default_rng(0), 4).assign(t=times), time="t")
