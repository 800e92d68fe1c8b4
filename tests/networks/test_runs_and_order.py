"""What a fit takes from runs, time and text columns, and that it takes nothing from the rows' order."""

import numpy as np
import pandas as pd
import pyomo.environ as pyo
import pytest
from scipy.signal import lfilter

import bhmopt as bo

QUICK = {"hidden": (8,), "members": 2, "epochs": 10}


def summary(network, X):
    prediction = network.predict(X)
    return np.c_[prediction.mean, prediction.std]


def batches(count, rows, seed, spread=0.5):
    rng = np.random.default_rng(seed)
    X = pd.DataFrame({"x": rng.random(count * rows), "batch": np.arange(count).repeat(rows)})
    return X, pd.DataFrame({"y": X.x + rng.normal(0, spread, count)[X.batch] + rng.normal(0, 0.1, len(X))})


@pytest.mark.parametrize("options", [{}, {"runs": "batch"}, {"time": "t"}, {"runs": "batch", "time": "t"}])
def test_the_same_rows_in_any_order_give_the_same_fit(options, curved_data):
    X, Y = curved_data(120)
    keys = {"batch": np.arange(120) % 4, "t": np.arange(120) // 4 * 0.5}
    X = X.assign(**{name: keys[name] for name in options.values()})
    for fit, own in ((bo.fit_affine, {}), (bo.fit_bnn, QUICK)):
        expected = summary(fit(X, Y, **options, **own), X)
        for order in (X.flow.argsort(), np.random.default_rng(0).permutation(120)):
            tables = (table.iloc[order].reset_index(drop=True) for table in (X, Y))
            assert (summary(fit(*tables, **options, **own), X) == expected).all()


def test_a_mismatch_table_is_a_log_even_when_cut_or_shuffled():
    rng = np.random.default_rng(0)
    u = rng.normal(size=10).repeat(40)
    log = pd.DataFrame({"x": lfilter([0, 0.1], [1, -0.9], u + rng.normal(0, 0.1, 400)), "u": u})
    system = bo.System(lambda x, u: {"x": 0.8 * x + 0.1 * u}, states={"x": None}, inputs={"u": (-3, 3)}, dt=1)
    X, Y = (table[:300] for table in system.mismatch(log))
    plain = pd.DataFrame(X.to_dict("list"))
    expected = summary(bo.fit_affine(plain, Y, time=range(300)), X)
    assert (summary(bo.fit_affine(plain, Y), X) != expected).any()
    for order in (np.arange(300), rng.permutation(300)):
        assert (summary(bo.fit_affine(X.iloc[order], Y.iloc[order]), X) == expected).all()
    assert (
        bo.fit_affine(*system.mismatch(log.assign(day=log.index // 100), run="day")).run_variance is not None
    )


@pytest.mark.parametrize(("count", "tenth"), [(4, 0.65), (12, 0.78)])
def test_with_runs_intervals_describe_a_new_run(count, tenth, coverage):
    new = batches(500, 1, seed=99)
    covered = [coverage(bo.fit_affine(*batches(count, 20, seed), runs="batch"), *new).y for seed in range(30)]
    assert 0.87 <= np.mean(covered) <= 0.97
    assert np.quantile(covered, 0.1) >= tenth


def test_runs_that_do_not_differ_cost_nothing():
    X, Y = batches(5, 60, seed=0, spread=0)
    declared, plain = bo.fit_affine(X, Y, runs="batch"), bo.fit_affine(X[["x"]], Y)
    assert summary(declared, X) == pytest.approx(summary(plain, X), rel=0.05)


def test_one_more_run_is_not_a_changed_plant():
    X, Y = batches(12, 20, seed=0)
    line = bo.fit_affine(X, Y, runs="batch")
    updated = line.update(X[:40], {"y": X.x[:40] + 0.8 + np.random.default_rng(0).normal(0, 0.1, 40)})
    assert summary(updated, X) == pytest.approx(summary(line, X), abs=0.05)


def test_the_spread_has_no_jump_at_any_row_count(curved_data):
    counts = np.array([30, 50, 80, 100, 200, 1000])
    ratios = []
    for seed in range(3):
        X, Y = curved_data(1001, seed)
        stds = [
            bo.fit_affine(X[:n], Y[["straight"]][:n]).predict(X[:20]).std.straight.mean()
            for n in np.r_[counts - 1, counts, counts + 1]
        ]
        ratios.append(np.diff(np.log(stds).reshape(3, -1), axis=0))
    # One row moves a standard deviation by about 1/n, and dealing the folds anew by about twice that.
    assert (np.abs(np.mean(ratios, axis=0)) < 0.01 + 2 / counts).all()


@pytest.fixture(scope="module")
def catalysts():
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"metal": rng.choice(["Pt", " Pd", "Ni ", "Pd"], 200), "x": rng.random(200)})
    # The middle level, by name, is the odd one.
    truth = X.x * X.metal.str.strip().map({"Ni": 1, "Pd": -2, "Pt": 1.5})
    return X, truth, bo.fit_bnn(X, {"y": truth + rng.normal(0, 0.05, 200)}, hidden=(8,), members=2, epochs=80)


def test_a_text_column_is_a_categorical_input(catalysts, tmp_path):
    X, truth, network = catalysts
    assert (network.inputs, network.findings) == (("metal", "x"), ())
    assert (network.predict(X).mean.y - truth).std() < 0.03
    assert network.predict(network.predict(X).X).mean.equals(network.predict(X).mean)
    assert network.given({"metal": "Pd"}).linearize(np.array([[0.5]])).jacobian.item() == pytest.approx(
        -2, abs=0.3
    )
    network.update(X[:9], {"y": truth[:9]}).save(tmp_path / "saved")
    assert bo.load(tmp_path / "saved").signature.levels == {"metal": ("Ni", "Pd", "Pt")}
    with pytest.raises(bo.DataError, match=r"'Rh' in row 0.*'Ni', 'Pd', 'Pt'"):
        network.predict({"metal": "Rh", "x": 0.5})


def test_a_block_takes_a_level(catalysts):
    network, m = catalysts[2], pyo.ConcreteModel()
    m.x = pyo.Var(bounds=(0, 1), initialize=0.3)
    m.plant = bo.UncertainBlock(network.given({"metal": "Pd "}), inputs={"x": m.x})
    expected = network.predict({"metal": "Pd", "x": 0.3}).quantile(0.9).y.item()
    assert pyo.value(m.plant.quantile("y", level=0.9)) == pytest.approx(expected, abs=1e-3)


def test_one_run_says_that_it_cannot_speak_for_others():
    assert "One run" in repr(bo.fit_affine(*batches(1, 20, seed=0), runs="batch"))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("seed", range(12))
def test_any_small_awkward_table_gets_finite_intervals(seed):
    rng = np.random.default_rng(seed)
    rows = rng.choice([7, 9, 14, 30])
    columns = [rng.random(rows), np.zeros(rows), rng.integers(2, size=rows), rng.lognormal(0, 3, rows)]
    X = pd.DataFrame({name: columns[rng.integers(4)] for name in "ab"})
    y = np.where(np.arange(rows) < rng.integers(3), -999, columns[rng.integers(4)])
    options = {"runs": [None, np.arange(rows), np.arange(rows) % 2, np.arange(rows) == 0][seed % 4]}
    options["time"] = np.arange(rows) if seed % 3 == 0 else None
    for network in (bo.fit_affine(X, {"y": y}, **options), bo.fit_bnn(X, {"y": y}, **options, **QUICK)):
        assert np.isfinite(summary(network.update(X, {"y": y}), X)).all()
        assert np.isfinite(network.held_out_scores).all()
