import numpy as np
import pandas as pd
import pytest

import bhmopt as bo

SPOILERS = {
    "code": lambda X, Y, rows: (X, Y.assign(bent=Y.bent.mask(rows, -999))),
    "code in an input": lambda X, Y, rows: (X.assign(flow=X.flow.mask(rows, -999)), Y),
    "decimal in an input": lambda X, Y, rows: (X.assign(**{"T (K)": X["T (K)"] * (1 + 9 * rows)}), Y),
    "spike": lambda X, Y, rows: (X, Y.assign(straight=Y.straight + 1.5 * rows)),
    "stuck": lambda X, Y, rows: (X, Y.assign(straight=Y.straight.mask(rows, 32767))),
}


def error(network, X, Y):
    return ((network.predict(X).mean - Y) ** 2).mean() ** 0.5


@pytest.mark.parametrize("kind", SPOILERS)
@pytest.mark.parametrize("together", [False, True])
def test_wild_rows_are_named_and_leave_the_affine_fit_of_the_others(kind, together, curved_data):
    for seed in range(3):
        X, Y = curved_data(200, seed)
        rows = np.arange(200) // 10 == 7 if together else np.arange(200) % 20 == 7
        time = np.arange(200) if together and kind != "spike" else None
        line = bo.fit_affine(*SPOILERS[kind](X, Y, rows), time=time)
        assert line.suspect_rows == np.flatnonzero(rows).tolist()
        clean = bo.fit_affine(X[~rows], Y[~rows])
        assert line.predict(X).mean.to_numpy() == pytest.approx(clean.predict(X).mean.to_numpy())
        assert line.signature.data_bounds == clean.signature.data_bounds


def test_a_network_names_wild_rows_by_label_and_is_not_moved(curved_data, tmp_path):
    (X, Y), fresh, rows = curved_data(300), curved_data(1000, seed=1), np.arange(300) % 20
    spoiled = SPOILERS["spike"](*SPOILERS["code"](X, Y, rows == 3), rows == 11)
    labels = pd.Index([f"sample {k}" for k in range(300)])
    network = bo.fit_bnn(*(table.set_axis(labels) for table in spoiled), epochs=80)
    assert (error(network, *fresh) < 1.1 * error(bo.fit_bnn(X, Y, epochs=80), *fresh)).all()
    assert "'sample 3'" in repr(network)
    network.save(tmp_path / "saved")
    assert bo.load(tmp_path / "saved").suspect_rows == labels[np.isin(rows, (3, 11))].tolist()


@pytest.mark.parametrize("kind", ["ignition", "relative noise", "step test", "coarse sensor", "late shift"])
def test_what_is_real_is_not_wild(kind):
    for seed in range(3):
        rng = np.random.default_rng(seed)
        (a, b), noise, late = rng.random((2, 300)), rng.normal(size=300), np.arange(300) >= 280
        a = 20 + 0.01 * a + 10 * late if kind == "step test" else a
        y = {
            "ignition": 50 * (a + b > 1.65) + 0.1 * noise,
            "relative noise": np.exp(4 * np.minimum(a, 1)) * (1 + 0.1 * noise),
            "step test": b + 0.1 * noise,
            "coarse sensor": np.round(0.25 * noise),
            "late shift": b + 0.1 * noise + 2 * late,
        }[kind]
        assert bo.fit_affine({"a": a, "b": b}, {"y": y}, time=range(300)).suspect_rows == []


@pytest.mark.parametrize("kind", SPOILERS)
@pytest.mark.parametrize("size", [1, 5, 60])
def test_one_wild_row_in_twenty_is_not_a_changed_plant(kind, size, ensemble, curved_data):
    (X, Y), rows = curved_data(60, seed=3), np.arange(60) % 20 == 0
    network, (x, y) = ensemble, SPOILERS[kind](X, Y, rows)
    for start in range(0, 60, size):
        network = network.update(x[start : start + size], y[start : start + size])
    assert network.suspect_rows == [0, 20, 40]
    found, expected = network.predict(X), ensemble.update(X[~rows], Y[~rows]).predict(X)
    assert found.mean.to_numpy() == pytest.approx(expected.mean.to_numpy(), abs=1e-6)
    assert found.std[~rows].to_numpy() == pytest.approx(expected.std[~rows].to_numpy(), rel=1e-3)


@pytest.mark.parametrize("size", [3.5, 4.2, 6, 100])
def test_no_single_row_of_any_size_changes_the_plant(size, ensemble, curved_data):
    X = curved_data(5, seed=3)[0]
    before = ensemble.predict(X)
    after = ensemble.update(X[:1], (before.mean + size * before.std)[:1]).predict(X)
    assert (abs(after.mean - before.mean) < 0.1 * before.std).all(axis=None)
    assert after.std[1:].to_numpy() == pytest.approx(before.std[1:].to_numpy(), rel=0.01)


def test_rows_that_waited_are_learned_once_others_confirm_them(ensemble, curved_data):
    network, (X, Y), named = ensemble, curved_data(8, seed=1, shift=3.0), []
    for row in range(8):
        network = network.update(X[row : row + 1], Y[row : row + 1])
        named.append(len(network.suspect_rows))
    assert named == [1, 2, 3, 4, 0, 0, 0, 0]
    assert error(network, X, Y).bent < 0.3


def test_a_change_is_followed_through_wild_rows(ensemble, curved_data):
    (X, Y), rows = curved_data(200, seed=1, shift=2.0), np.arange(200) % 40
    fresh = curved_data(1000, seed=2, shift=2.0)
    network = ensemble.update(X, Y.assign(bent=Y.bent.mask(rows == 5, -999) + 2.0 * (rows == 25)))
    assert network.suspect_rows == list(range(5, 200, 20))
    assert (error(network, *fresh) < 1.1 * error(ensemble.update(X, Y), *fresh)).all()


def batches(seed=0):
    rng = np.random.default_rng(seed)
    X = pd.DataFrame({"s": rng.uniform(0, 4, 40), "batch": np.repeat(list("ABCD"), 10)})
    return X, pd.DataFrame({"y": np.exp(0.2 * X.s + rng.normal(0, 0.01, 40))})


def test_a_code_in_a_positive_output_is_named_in_a_fit_and_in_an_update():
    X, Y = batches()
    line = bo.fit_affine(X[["s"]], Y.mask(Y.index.to_series() == 7, -999), positive=True)
    assert line.suspect_rows == [7]
    later = line.update(pd.DataFrame({"s": 2.0}, ["new"]), pd.DataFrame({"y": -999.0}, ["new"]))
    assert "new" in later.suspect_rows
    assert later.predict({"s": 2}).mean.y[0] == pytest.approx(np.exp(0.4), rel=0.01)


def test_a_short_run_that_differs_is_a_difference_between_runs():
    X, Y = batches()
    X.loc[40], X.loc[41], Y.loc[40], Y.loc[41] = (1, "E"), (3, "E"), 0.7 * np.exp(0.2), 0.7 * np.exp(0.6)
    line = bo.fit_affine(X, Y, runs=X["batch"])
    assert (line.inputs, line.suspect_rows) == (("s",), [])
    assert line.predict({"s": 2}).std.y[0] > 0.1
