import numpy as np
import pandas as pd
import pytest
from scipy.stats import norm

import bhmopt as bo


def constant_model(mean, std, seen=None):
    def fit(X, Y):
        if seen is not None:
            seen.append(list(X.index))
        return bo.HybridModel(
            lambda x, c: c + 0 * x, draws={"c": [mean]}, noise_variance=std**2, inputs=["x"]
        )

    return fit


@pytest.fixture
def table():
    rng = np.random.default_rng(0)
    return pd.DataFrame({"x": rng.random(60), "y": rng.normal(size=60), "run": list("abc") * 20})


def test_scores_are_the_closed_forms(table):
    models = {"narrow": constant_model(1, 0.2), "true": constant_model(0, 1)}
    result = bo.cross_validate(table[["x"]], table[["y"]], models=models, level=0.8)
    y = table.y
    crps = y * (2 * norm.cdf(y) - 1) + 2 * norm.pdf(y) - 1 / np.sqrt(np.pi)
    expected = [np.sqrt((y**2).mean()), crps.mean(), (y.abs() < norm.ppf(0.9)).mean()]
    assert result.scores.loc[("y", "true")].tolist() == pytest.approx(expected)
    assert result.predictions.loc[("true", "y"), "observed"].to_dict() == y.to_dict()
    assert result.helps == {"y": True}
    assert "'narrow' is over-confident" in result.verdict
    assert "'true' is over-confident" not in result.verdict


@pytest.mark.parametrize(
    ("options", "trained_on"),
    [
        ({"folds": 2}, [range(30, 60), range(30)]),
        ({"folds": 3, "forward": True}, [range(20), range(40)]),
        ({"runs": "run"}, [[row for row in range(60) if row % 3 != run] for run in range(3)]),
        ({"runs": np.arange(60) // 15, "folds": 2}, [range(30, 60), range(30)]),
    ],
)
def test_whole_blocks_and_runs_are_left_out(table, options, trained_on):
    seen = []
    X = table[["x", "run"] if isinstance(options.get("runs"), str) else ["x"]]
    bo.cross_validate(X, table[["y"]], models={"only": constant_model(0, 1, seen)}, **options)
    assert seen == [list(rows) for rows in trained_on]
    assert "run" in table


def test_blank_rows_padded_labels_and_repeated_indexes_give_the_clean_result(table):
    models = {"affine": bo.fit_affine}
    clean = bo.cross_validate(table[["x"]], table[["y"]], runs=table.run, models=models)
    messy = table.assign(run=table.run.mask(table.index % 2 == 0, table.run + " "))
    messy = messy.reindex([*range(10), -1, *range(10, 60)]).set_axis(np.arange(61) % 7)
    found = bo.cross_validate(messy[["x", "run"]], messy[["y"]], runs="run", models=models)
    pd.testing.assert_frame_equal(found.scores, clean.scores)


def test_runs_and_each_rows_noise_reach_the_fits_of_a_fold(table, monkeypatch):
    seen = []

    def fit(*tables, runs, noise_sd, **_):
        seen.append(
            (list(runs), list(noise_sd["y"]))
            == (list(table.run[tables[-1].index]), list(tables[-1].index + 1))
        )
        return constant_model(0, 1)(*tables[-2:])

    monkeypatch.setattr("bhmopt.validation.calibrate", fit)
    monkeypatch.setattr("bhmopt.validation.fit_gp", fit)
    options = {"glass_box": abs, "priors": {}, "noise_sd": {"y": np.arange(60) + 1}}
    bo.cross_validate(table[["x", "run"]], table[["y"]], runs="run", **options)
    assert seen == [True] * 9


def test_a_wild_reading_is_named_and_not_scored(table):
    Y = table[["y"]].mask(table[["y"]] == table.y[7], -999)
    result = bo.cross_validate(table[["x"]], Y, models={"affine": bo.fit_affine})
    assert result.scores["rmse"].max() < 1.5
    assert len(result.predictions) == 59
    assert "Row 7 " in result.verdict


def test_runs_only_make_the_folds_of_the_sequential_scheme(table, monkeypatch):
    def fit(*tables, **options):
        assert "runs" not in options
        return constant_model(0, 1)(*tables[-2:])

    monkeypatch.setattr("bhmopt.validation.calibrate", fit)
    monkeypatch.setattr("bhmopt.validation.fit_gp", fit)
    options = {"glass_box": abs, "priors": {}, "method": "sequential"}
    result = bo.cross_validate(table[["x"]], table[["y"]], runs=table.run, **options)
    assert result.predictions["fold"].nunique() == 3


def test_time_stamps_and_not_row_order_make_the_folds(table):
    shuffled = table.assign(t=table.index).sample(frac=1, random_state=0)
    result = bo.cross_validate(shuffled[["x", "t"]], shuffled[["y"]], time="t", folds=2, epochs=2, members=2)
    assert result.predictions.loc[("affine", "y"), "fold"].sort_index().tolist() == [1] * 30 + [2] * 30


@pytest.mark.parametrize(
    ("last", "words"), [((0, 1), "adds nothing"), ((3, 1), "does harm: 'last' is worse than 'first' (RMSE +")]
)
def test_it_says_when_the_learned_part_does_harm(table, last, words):
    models = {"first": constant_model(0, 1), "last": constant_model(*last)}
    assert words in bo.cross_validate(table[["x"]], table[["y"]], models=models).verdict


def test_it_says_when_the_network_adds_nothing(curved_data):
    result = bo.cross_validate(*curved_data(400), folds=2, epochs=60, hidden=(12,), members=2)
    assert result.helps == {"bent": True, "straight": False}
    assert "straight: The learned part adds nothing" in repr(result)


@pytest.mark.parametrize("bend", [0, 1])
def test_it_says_when_the_discrepancy_adds_nothing(bend):
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"x": rng.random(30)})
    Y = pd.DataFrame({"y": 2 * X.x + bend * np.sin(7 * X.x) + rng.normal(0, 0.05, 30)})
    result = bo.cross_validate(X, Y, glass_box=lambda x, k: k * x, priors={"k": (0, 5)}, folds=3, draws=500)
    assert list(result.scores.loc["y"].index) == ["glass box", "GP", "hybrid"]
    assert result.helps == {"y": bool(bend)}


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"folds": 1}, bo.ModelError, "at least 2"),
        ({"runs": "batch"}, bo.DataError, "'batch'"),
        ({"runs": [1, 2]}, bo.DataError, "60 rows"),
        ({"runs": [1] * 60}, bo.DataError, "only one run"),
        ({"runs": [1, 2] * 29 + [None, 2]}, bo.DataError, "row 58"),
        ({"priors": {}}, bo.ModelError, "go together"),
        ({"folds": 30, "forward": True}, bo.DataError, "In fold 2, with the model 'affine'"),
    ],
)
def test_bad_input_is_named(table, options, error, words):
    with pytest.raises(error, match=words):
        bo.cross_validate(table[["x"]], table[["y"]], **options)


def test_an_input_may_also_label_the_runs():
    X = pd.DataFrame({"height": np.repeat(np.arange(1.0, 9), 3)})
    Y = pd.DataFrame({"time": 2 * X.height + np.random.default_rng(0).normal(0, 0.1, 24)})
    validation = bo.cross_validate(X, Y, runs=X["height"], models={"line": bo.fit_affine})
    assert validation.scores["rmse"].max() < 0.2
