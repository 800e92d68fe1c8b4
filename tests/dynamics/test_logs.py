import io
from contextlib import nullcontext

import numpy as np
import pandas as pd
import pytest

import bhmopt as bo
from bhmopt.data.logs import read_log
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
        ([0, 5, 0, 5], "different values of 'u' at the time 0"),
        ([0, 5, np.nan, 15], "Row 2"),
        (["2024-01-01 10:00:00", "2024-01-01 10:00:05", "noon", "2024-01-01 10:00:15"], "Row 2.*'noon'"),
    ],
)
def test_times_that_cannot_be_used_are_refused(times, message):
    with pytest.raises(bo.DataError, match=message):
        system().mismatch(run(np.random.default_rng(0), 4).assign(t=times), time="t")


def times_of(stamps, **columns):
    log = pd.DataFrame({"time": stamps, "y": np.arange(len(stamps)) ** 2.0} | columns)
    read = read_log(log, ["y"], dt=1, unit_seconds=3600, readings=["y"], runs=columns.get("run"))
    return read.time[read.order].tolist()


@pytest.mark.parametrize(
    ("stamps", "hours"),
    [
        ([0, 24, 48], [0, 24, 48]),
        (["0:00:00", "1:00:00", "4:00:00", "23:00:00"], [0, 1, 4, 23]),
        (["23:00:00", "4:00:00", "1:00:00", "0:00:00"], [23, 4, 1, 0]),
        (["08:00:00", "16:00:00", "00:00:00", "08:00:00", "16:00:00", "00:00:00"], [0, 8, 16, 24, 32, 40]),
        (["00:00", "30:00", "1:00:00"], [0, 0.5, 1]),
        (["01.01.2023", "01.02.2023", "01.03.2023"], [0, 31 * 24, 59 * 24]),
        (["11/01/23", "12/01/23", "13/01/23"], [0, 24, 48]),
        (["01/11/23", "01/12/23", "01/13/23"], [0, 24, 48]),
        (["01/02/2023 22:00", "01/02/2023 23:00", "02/02/2023 01:00"], [0, 1, 3]),
        (["2023/02/01 8:00 PM", "2023/02/02 8:00 PM"], [0, 24]),
        (["11:00 PM", "12:00 AM", "1:30 AM"], [0, 1, 2.5]),
        (["11:00:00 am", "12:00:00 pm", "1:00:00 pm"], [0, 1, 2]),
        (["Feb 1, 2023", "Feb 3, 2023"], [0, 48]),
        (["2023-10-29T02:30+02:00", "2023-10-29T02:30+01:00"], [0, 1]),
    ],
)
def test_stamps_are_read_as_written(stamps, hours):
    assert times_of(stamps) == hours


@pytest.mark.parametrize(
    ("stamps", "message"),
    [
        (["08:00", "08:01", "08:02"], "hours and minutes, or minutes and seconds"),
        (["01/01/2023", "01/02/2023", "01/03/2023"], "dayfirst="),
        (["08:00:00", "11:00:00", "14:00:00", "17:00:00", "08:30:00", "11:30:00"], "starts again in row 4"),
        (["02:00:00", "20:00:00", "11:00:00", "05:00:00", "16:00:00"], "their days are unknown"),
    ],
)
def test_stamps_with_two_meanings_are_refused(stamps, message):
    with pytest.raises(bo.DataError, match=message):
        times_of(stamps)


def test_day_and_month_need_no_telling_apart_if_each_run_has_its_day():
    stamps = ["01/02/2023 10:00", "01/02/2023 12:00", "03/04/2023 09:00", "03/04/2023 10:00"]
    assert times_of(stamps, run=list("aabb")) == [0, 2, 0, 1]


def test_a_column_of_dates_beside_the_times_of_day_counts():
    days = ["2023-02-01"] * 3 + ["2023-02-04"] * 3
    assert times_of(["08:00", "09:00", "10:00", "11:00", "12:00", "13:00"], date=days) == [
        0,
        1,
        2,
        75,
        76,
        77,
    ]


def test_times_with_am_and_pm_get_their_dates_too():
    days = ["2023-02-01", "2023-02-01", "2023-02-03"]
    assert times_of(["8:00 AM", "1:00 PM", "2:00 PM"], date=days) == [0, 5, 54]


def test_samples_on_most_days_keep_their_times_of_day():
    days = [f"2023-02-0{day}" for day in (1, 1, 2, 3, 4, 5)]
    assert times_of(["08:00", "16:00", *["08:00"] * 4], date=days) == [0, 8, 24, 48, 72, 96]


def test_equal_replicates_stay_unless_every_row_of_their_time_is_a_copy():
    log = pd.DataFrame({"time": [0, 0, 0, 1, 1, 1, 1, 2, 2], "y": [5, 5, 6, 3, 4, 3, 4, 2, 2]})
    read = read_log(log, ["y"], dt=1, time="time", readings=["y"])
    assert read.table["y"].tolist() == [5, 5, 6, 3, 4, 2]
    assert read.table["y"].iloc[read.order].tolist() == log["y"].tolist()


@pytest.mark.parametrize("name", ["datetimes", "durations", "ISO text", "clock through midnight"])
def test_dates_and_durations_need_the_unit_of_time(name):
    log = run(np.random.default_rng(0), 6).assign(time=lambda table: STAMPS[name](5.0 * table["sample"]))
    with pytest.raises(bo.DataError, match="time_unit="):
        system(time_unit=None).mismatch(log)


@pytest.mark.parametrize("seed", range(5))
def test_neither_the_unit_of_time_nor_the_clocks_zero_changes_the_mismatch(seed):
    rng = np.random.default_rng(seed)
    log, dt = run(rng).drop(rng.choice(60, 6)), [1, 24, 60, 1 / 60, 0.013][seed]
    expected = system(1).mismatch(log, time="sample")
    shifted = log.assign(time=dt * log["sample"] + rng.uniform(-1e5, 1e5))
    for table, other in zip(expected, system(dt, None).mismatch(shifted), strict=True):
        pd.testing.assert_frame_equal(table, other)


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("t", 10 * np.arange(12)),
        ("T", 10 * np.arange(12)),
        ("elapsed_s", np.arange(12) ** 1.5),
        ("Minutes", np.arange(12)),
        ("Dauer", [0, 5, 10, 20, 30, 45, 60, 90, 120, 180, 240, 300]),
        ("runtime_h", 1200 + np.arange(12) / 6),
        ("czas", [0, 1, 2, 4, 8, 15, 30, 45, 60, 90, 120, 240]),
        ("czas", [0, 5, 10, 15, 30, 35, 40, 45, 50, 60, 65, 70]),
        ("date", np.repeat(["2024-01-03", "2024-01-09"], 6)),
        ("taken", dates(np.arange(12) // 3 * 60)),
    ],
)
def test_a_clock_under_another_name_is_not_overlooked(name, values):
    log = run(np.random.default_rng(0), 12)
    with pytest.raises(bo.DataError, match=f"'{name}' looks like one.*time="):
        system().mismatch(log.assign(**{name: values}))


def test_other_rising_columns_and_a_clock_that_agrees_are_let_be():
    rng = np.random.default_rng(0)
    log = run(rng, 12).assign(t=100 + 5 * np.arange(12), total=rng.random(12).cumsum(), made="2024-02-01")
    log = log.assign(T_wall=50 - 30 * 0.8 ** np.arange(12), hold_time=np.repeat([5, 9, 2, 7], 3)[::-1])
    assert len(system().mismatch(log)[0]) == 11


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("totaliser", 2.5 * np.arange(12)),
        ("ramp", 20 + 0.1 * np.arange(12)),
        ("record", 1000 + 10 * np.arange(12)),
        ("pieces", np.cumsum([3, 1, 8, 2, 2, 9, 1, 7, 3, 1, 8, 2])),
        ("lifetime", 100 - 0.5 * np.arange(12)),
        ("residence_time", 5 + 0.1 * np.arange(12) + 0.09 * np.sin(np.arange(12) ** 2)),
        ("cleaned", np.repeat(["2024-01-03", "2024-01-09"], 6)),
        ("ratio", ["1:10", "1:20"] * 6),
    ],
)
def test_totals_ramps_and_labels_are_not_taken_for_clocks(name, values):
    assert len(system().mismatch(run(np.random.default_rng(0), 12).assign(**{name: values}))[0]) == 11


def test_a_first_column_that_only_rises_may_be_a_clock_in_any_language():
    rng = np.random.default_rng(0)
    log = run(rng, 12)
    log.insert(0, "aika", rng.uniform(1, 30, 12).cumsum())
    with pytest.raises(bo.DataError, match="'aika' looks like one"):
        system().mismatch(log)


@pytest.mark.parametrize("rows", [24, 31, 36, 60])
def test_copies_of_a_log_with_no_times_do_not_pass_for_more_data(rows):
    log = run(np.random.default_rng(0), 12)[["x", "u"]]
    assert len(system().mismatch(pd.concat([log] * 3))[0]) == 11
    with pytest.raises(bo.DataError, match="From row 12 on"):
        system().mismatch(pd.concat([log] * 5, ignore_index=True)[:rows])


def test_a_heading_cannot_give_numbers_another_unit():
    log = run(np.random.default_rng(0), 6).assign(**{"Time (min)": np.arange(6) / 12})
    with pytest.raises(bo.DataError, match="Multiply them by 60"):
        system().mismatch(log)
    assert len(system().mismatch(log, time=60 * log["Time (min)"])[0]) == 5
    with pytest.raises(bo.DataError, match="Name one with time="):
        system(time_unit=None).mismatch(log.assign(time_s=5 * np.arange(6)))


def test_a_column_that_misses_a_parameter_by_its_capitals_is_refused():
    heated = bo.System(
        lambda T, ambient, t: 0.5 * T + ambient + t,
        states={"T": None},
        parameters={"ambient": 0, "t": 0},
        dt=1,
    )
    log = pd.DataFrame({"T": [0, 2, 3.0], "ambient": 2.0})
    assert heated.mismatch(log)[1]["T"].tolist() == [0, 0]
    with pytest.raises(bo.DataError, match="column 'Ambient', and the system has 'ambient'"):
        heated.mismatch(log.rename(columns={"ambient": "Ambient"}))


@pytest.mark.parametrize(
    ("limits", "value", "refused"),
    [
        ((0, 100), -999, True),
        ((0, 100), 4000, True),
        ((0, 1000), -999, True),
        ((0, None), -500, True),
        (None, -9999, True),
        ((0, 100), 130, False),
        ((0, None), -0.3, False),
        ((0, 1000), 999, False),
        (None, 4000, False),
    ],
)
def test_an_input_far_outside_its_limits_is_refused(limits, value, refused):
    heater = bo.System(tank, states={"x": None}, inputs={"u": limits}, dt=1)
    log = pd.DataFrame({"x": 0.0, "u": [10, 80, value, 30, 0]})
    with pytest.raises(bo.DataError, match=f"'u' of log is {value} in row 2") if refused else nullcontext():
        assert len(heater.mismatch(log)[0]) == 4


@pytest.mark.parametrize("parsed", [False, True])
@pytest.mark.parametrize("name", STAMPS)
def test_tables_that_pyarrow_backs_are_read_alike(name, parsed):
    pytest.importorskip("pyarrow")
    log = run(np.random.default_rng(0), 40).assign(batch="a")
    log["time"] = STAMPS[name](5.0 * log["sample"])
    log = log.drop(7).reset_index(drop=True)
    backed = log.convert_dtypes(dtype_backend="pyarrow") if parsed else log.astype("string[pyarrow]")
    errors = system().mismatch(backed, runs="batch")[1]["x"]
    assert errors.tolist() == pytest.approx(log["error"].drop([6, 38]).tolist())


@pytest.mark.parametrize("seed", range(5))
def test_runs_that_nobody_named_do_not_pass_for_replicates(seed):
    rng, times = np.random.default_rng(seed), np.tile(np.arange(8), 2)
    curve = 0.8**times
    replicates = pd.DataFrame({"t": times, "y": rng.normal(curve, 0.2)})
    assert len(read_log(replicates, ["y"], dt=1, time="t", readings=["y"]).table) == 16
    runs = replicates.assign(y=rng.normal(curve * np.repeat([1, 2], 8), 0.01))
    with pytest.raises(bo.DataError, match=r"separate runs.*runs="):
        read_log(runs.sample(frac=1, random_state=seed), ["y"], dt=1, time="t", readings=["y"])
