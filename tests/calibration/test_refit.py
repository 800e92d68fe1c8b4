"""`update` is held to a fresh fit on all rows."""

import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import scipy.stats as st

import bhmopt as bo
from bhmopt.inference.saved_priors import plain_prior, restored_prior

PRIORS = {"a": st.norm(1, scale=2), "b": (0, 5)}
VERSION_1 = Path(__file__).parents[1] / "storage" / "version_1"
QUICK = {"priors": PRIORS, "discrepancy": False, "draws": 200}


def line(x, a, b):
    return a + b * x


def rows(count, seed, **more):
    rng = np.random.default_rng(seed)
    X = pd.DataFrame({"x": rng.uniform(0, 2, count), **more})
    return X, pd.DataFrame({"y": 1 + 2 * X.x + 0.3 * X.x**2 + rng.normal(0, 0.05, count)})


def joined(*pairs):
    return (pd.concat(tables, ignore_index=True) for tables in zip(*pairs, strict=True))


def reloaded(model, folder):
    model.save(folder / "model.zip")
    return bo.load(folder / "model.zip")


def assert_same(model, fresh, X):
    ours, theirs = model.predict(X), fresh.predict(X)
    pd.testing.assert_frame_equal(ours.mean, theirs.mean, rtol=1e-9)
    pd.testing.assert_frame_equal(ours.std, theirs.std, rtol=1e-9)


@pytest.fixture(scope="module")
def plain():
    return bo.calibrate(line, *rows(6, 0), **QUICK)


def test_an_update_after_loading_is_a_fresh_calibration_with_the_same_options(tmp_path):
    options = {"priors": PRIORS, "input_bounds": {"x": [0, 4]}, "positive": ["y"], "noise_sd": 0.02}
    options |= {"kernel": "squared_exponential", "draws": np.int64(200), "seed": 3, "units": {"x": "m"}}
    first = bo.calibrate(line, *rows(5, 0), **options)
    before = first.draws
    updated = reloaded(first, tmp_path).update(*rows(2, 1))
    fresh = bo.calibrate(line, *joined(rows(5, 0), rows(2, 1)), **options)
    pd.testing.assert_frame_equal(updated.draws, fresh.draws)
    assert updated.signature == fresh.signature
    pd.testing.assert_frame_equal(first.draws, before)


def test_updates_can_follow_one_another_and_change_an_option(plain, tmp_path):
    twice = reloaded(plain.update(*rows(1, 1), seed=5), tmp_path).update(*rows(2, 2))
    fresh = bo.calibrate(line, *joined(rows(6, 0), rows(1, 1), rows(2, 2)), **QUICK, seed=5)
    pd.testing.assert_frame_equal(twice.draws, fresh.draws)
    assert list(twice.record.x.index) == list(range(9))


def test_a_gp_takes_a_new_level_and_untidy_rows(tmp_path):
    old, new = rows(6, 0, grade=list("bcbcbc")), rows(2, 1, grade=["a", "c"])
    untidy = new[0].assign(note="ok", grade=[" a", "c "], x=new[0].x.astype(str))[["note", "grade", "x"]]
    gp = reloaded(bo.fit_gp(*old, noise_sd=0.05), tmp_path)
    assert_same(gp.update(untidy, new[1]), bo.fit_gp(*joined(old, new), noise_sd=0.05), new[0])
    with pytest.raises(bo.DataError, match="'C', which differs only in its capitals"):
        gp.update(*rows(1, 1, grade=["C"]))


def test_new_rows_continue_a_run_or_start_one(tmp_path):
    old, new = rows(6, 0, batch=list("CCCBBB")), rows(2, 1, batch=["B", "A"])
    options = QUICK | {"varies": "a", "noise_sd": 0.05}
    first = reloaded(bo.calibrate(line, *old, runs="batch", **options), tmp_path)
    fresh = bo.calibrate(line, *joined(old, new), runs="batch", **options)
    updated = first.for_run("C").update(*new)
    assert_same(updated, fresh.for_run("C"), new[0])
    assert updated.recipe.run_column == "batch"
    assert_same(first.update(new[0][["x"]], new[1], runs=["B", "A"]), fresh, new[0])
    with pytest.raises(bo.ModelError, match="needs runs="):
        first.update(*rows(1, 1))


def test_known_noise_by_row_and_an_output_that_was_not_measured():
    def both(x, a, b):
        return {"y": a + b * x, "z": b * x}

    (X, Y), (X_new, Y_new) = rows(5, 0), rows(2, 1)
    Y, Y_new, sd = Y.assign(z=Y.y - 1), Y_new.assign(z=np.nan), np.linspace(0.1, 0.2, 7)
    first = bo.calibrate(both, X, Y, **QUICK, noise_sd={"y": sd[:5], "z": 0.3})
    fresh = bo.calibrate(both, *joined((X, Y), (X_new, Y_new)), **QUICK, noise_sd={"y": sd, "z": 0.3})
    assert_same(first.update(X_new, Y_new, noise_sd={"y": sd[5:]}), fresh, X)
    with pytest.raises(bo.ModelError, match="needs noise_sd="):
        first.update(X_new, Y_new)


def test_a_prior_that_no_file_holds_is_asked_for_again(tmp_path):
    class Flat(st.rv_continuous):
        def _pdf(self, x):
            return np.full_like(x, 0.2)

        def _ppf(self, q):
            return 5 * q

    priors = PRIORS | {"b": Flat(a=0, b=5, name="norm")()}
    first = bo.calibrate(line, *rows(6, 0), **QUICK | {"priors": priors})
    updated = first.update(*rows(2, 1))
    for copy in (reloaded(first, tmp_path), pickle.loads(pickle.dumps(first))):
        with pytest.raises(bo.ModelError, match=r"saved without its 'priors'.*update\(X, Y, priors="):
            copy.update(*rows(2, 1))
    pd.testing.assert_frame_equal(copy.update(*rows(2, 1), priors=priors).draws, updated.draws)


@pytest.mark.parametrize(
    "prior",
    [st.lognorm(0.5, scale=8), st.truncnorm(-1, np.inf, loc=2), st.Normal(mu=1, sigma=2), st.Normal()],
)
def test_scipys_distributions_come_back_the_same(prior):
    at = np.linspace(1.1, 9, 5)
    np.testing.assert_array_equal(restored_prior(plain_prior(prior)).logpdf(at), prior.logpdf(at))


def test_a_file_can_name_only_a_distribution():
    with pytest.raises(bo.DataError, match="no distribution"):
        restored_prior({"name": "describe", "args": ((1, 2),), "kwds": {}})


def test_a_gp_from_a_version_1_file_keeps_its_hyperparameters():
    old, (X, Y) = bo.load(VERSION_1 / "gp.bhm"), rows(3, 1)
    model = old.residual_model
    before = pd.DataFrame({"x": model.rows[0].u[:, 0]}), pd.DataFrame({"y": model.residuals[0]})
    fresh = bo.GaussianProcess(
        *joined(before, (X, Y)), variance=1, length_scales={"x": 0.4}, noise_variance=0.01
    )
    assert_same(old.update(X, Y), fresh, rows(5, 2)[0])
    with pytest.raises(bo.ModelError, match="takes no 'noise_sd'"):
        old.update(X, Y, noise_sd=0.1)
    with pytest.raises(bo.DataError, match="X has 3 rows and Y has 1"):
        old.update(X, Y[:1])


def test_models_that_do_not_know_their_fit_say_what_to_do(tmp_path):
    given = reloaded(bo.HybridModel(line, draws=pd.DataFrame({"a": [1.0, 2], "b": [2.0, 3]})), tmp_path)
    for model in (given, bo.load(VERSION_1 / "hybrid.bhm")):
        with pytest.raises(bo.ModelError, match=r"cannot be updated.*bo\.calibrate"):
            model.update(*rows(1, 1))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda X, Y: (X.rename(columns={"x": "t"}), Y, {}), "X lacks the column 'x'"),
        (lambda X, Y: (X, Y.iloc[:1], {}), "X has 2 rows and Y has 1"),
        (lambda X, Y: (X, Y * np.nan, {}), "Y has no"),
        (lambda X, Y: (X, Y, {"runs": [1, 2]}), "have no runs"),
        (lambda X, Y: (X, Y, {"noise_sd": 0.1}), "learned the noise of 'y'"),
        (lambda X, Y: (X, Y, {"prior": {}}), "no option 'prior'"),
    ],
)
def test_bad_input_is_named(plain, change, message):
    X, Y, options = change(*rows(2, 1))
    with pytest.raises(bo.BhmoptError, match=message):
        plain.update(X, Y, **options)
