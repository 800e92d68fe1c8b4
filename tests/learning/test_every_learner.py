"""The learners of tables take the same options, and report alike."""

from functools import partial

import numpy as np
import pandas as pd
import pytest

import bhmopt as bo

LEARNERS = {
    "calibrate": partial(bo.calibrate, lambda x, slope: 5 + slope * x, priors={"slope": (0, 5)}),
    "fit_gp": bo.fit_gp,
    "fit_affine": bo.fit_affine,
    "fit_bnn": partial(bo.fit_bnn, epochs=3, members=2),
}


@pytest.fixture(params=LEARNERS)
def learn(request):
    if request.param == "fit_bnn":
        pytest.importorskip("torch")
    return LEARNERS[request.param]


def table_with_a_typo():
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"x": np.linspace(0, 1, 40), "idle": rng.random(40)}, index=range(100, 140))
    Y = pd.DataFrame({"y": 5 + 2 * X["x"] + rng.normal(0, 0.05, 40)})
    Y.loc[117, "y"] *= 10
    return X, Y


def test_the_report_names_a_wild_row(learn):
    model = learn(*table_with_a_typo())
    report = model.report()
    assert report.suspect_rows == model.suspect_rows == [117]
    assert report.findings == model.findings
    assert "Row 117" in repr(report)
    assert ("least-squares" in repr(report)) == bool(len(report.best_fit))


def test_a_fit_that_is_not_robust_believes_every_row_even_after_loading(learn, tmp_path):
    X, Y = table_with_a_typo()
    believing = learn(X, Y, robust=False)
    assert believing.report().suspect_rows == []
    assert believing.predict(X).std["y"].max() > 10 * learn(X, Y).predict(X).std["y"].median()
    believing.save(tmp_path / "model.bhm")
    updated = bo.load(tmp_path / "model.bhm").update(X[:1], Y[:1] + 1000)
    assert updated.suspect_rows == []
    with pytest.raises(bo.ModelError, match="robust must be"):
        learn(X, Y, robust="no")


def test_a_gp_reports_which_inputs_matter_and_a_network_its_errors_on_left_out_rows():
    X, Y = table_with_a_typo()
    assert bo.fit_gp(X, Y).report().sensitivity["y"].tolist() == pytest.approx([1, 0], abs=0.1)
    assert bo.fit_affine(X, Y).report().left_out.loc["y", "held-out RMSE, affine"] == pytest.approx(0.05, 0.3)
