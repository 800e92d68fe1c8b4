"""The report of a calibration, against SciPy's least squares and closed forms."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pyomo.environ as pyo
import pytest
from matplotlib.figure import Figure
from scipy.optimize import curve_fit

import bhmopt as bo

LABELS = [f"<b>{number}" for number in range(30)]


def rate(s, v, K):
    return v * s / (K + s)


@pytest.fixture(scope="module")
def data():
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"s": np.linspace(0.1, 4, 30), "stirring": rng.random(30)}, index=LABELS)
    Y = pd.DataFrame({"y": rate(X.s, 3, 1) + rng.normal(0, 0.03, 30)})
    Y.iloc[11] = -999
    return X, Y


@pytest.fixture(scope="module")
def hybrid(data):
    return bo.calibrate(rate, *data, priors={"v": (0, 10), "K": (0.01, 10)}, draws=500)


def test_the_best_fit_is_least_squares_without_the_wild_row(hybrid, data):
    X, Y = (table.drop(LABELS[11]) for table in data)
    best, covariance = curve_fit(rate, X.s, Y.y, p0=[3, 1])
    report, errors = hybrid.report(), np.sqrt(np.diag(covariance))
    assert report.best_fit.to_dict() == pytest.approx({"v": best[0], "K": best[1]}, rel=1e-5)
    assert report.standard_error.tolist() == pytest.approx(errors, rel=1e-3)
    assert report.correlation.at["v", "K"] == pytest.approx(covariance[0, 1] / errors.prod(), rel=1e-3)
    assert report.suspect_rows == [LABELS[11]]
    assert report.sensitivity["y"].to_dict() == pytest.approx({"s": 1, "stirring": 0}, abs=0.05)


def test_the_only_finding_is_printed_as_text_and_outlives_saving(hybrid, tmp_path):
    (finding,) = hybrid.report().findings
    assert "'<b>11'" in finding and finding in repr(hybrid)
    assert "<b>" not in hybrid._repr_html_() + hybrid.report()._repr_html_()
    hybrid.save(tmp_path / "model")
    assert repr(bo.load(tmp_path / "model").report()) == repr(hybrid.report())


def test_scores_on_left_out_rows_are_shown_only_if_there_are_any(hybrid):
    report = hybrid.report()
    assert "On left-out rows" not in repr(report)
    scored = replace(report, left_out=pd.DataFrame({"error": [0.25]}, index=["level"]))
    assert "level" in repr(scored).partition("On left-out rows")[2]


def test_the_residual_plot_keeps_a_wild_row_from_squeezing_the_rest(hybrid, data):
    ax = bo.plots.residuals(hybrid, along="s", ax=Figure().subplots())
    lines = {line.get_label(): line for line in ax.lines}
    X, Y = (table.drop(LABELS[11]) for table in data)
    np.testing.assert_allclose(
        lines["physics alone"].get_ydata(), Y.y - rate(X.s, **hybrid.report().best_fit)
    )
    np.testing.assert_allclose(lines["learned model"].get_ydata(), (Y - hybrid.predict(X).mean).y, atol=1e-9)
    assert lines["suspect row"].get_xdata().tolist() == [data[0].s.iloc[11]]
    assert ax.get_ylim()[0] > -1


def test_the_shares_of_an_additive_model_are_its_terms_variances():
    rng = np.random.default_rng(1)
    X = pd.DataFrame(rng.random((25, 2)), columns=["a", "b"])
    Y = pd.DataFrame({"y": 3 * X.a + np.exp(X.b) + rng.normal(0, 0.01, 25)})
    box = lambda a, b, k: k * a + pyo.exp(b)  # noqa: E731
    report = bo.calibrate(box, X, Y, priors={"k": (0, 9)}, discrepancy=False, draws=200).report()
    variances = np.array([np.var(3 * X.a), np.var(np.exp(X.b))])
    assert report.sensitivity["y"].tolist() == pytest.approx(variances / variances.sum(), abs=0.02)
    assert not report.findings


def test_a_model_made_from_draws_says_why_it_has_no_report():
    with pytest.raises(bo.ModelError, match="does not hold its data"):
        bo.HybridModel(rate, draws={"v": [3.0], "K": [1.0]}).report()


@pytest.mark.parametrize(
    ("wiggle", "noise_sd", "words"),
    [(0, None, None), (0, 0.3, None), (0, 0.01, "times what the model allows"), (0.5, None, "a pattern")],
)
def test_lack_of_fit_is_named_and_known_noise_sets_the_standard_error(wiggle, noise_sd, words):
    x = np.linspace(0.1, 4, 40)
    y = 2 * x + wiggle * np.sin(3 * x) + np.random.default_rng(2).normal(0, 0.1, 40)
    options = {"priors": {"k": (0, 9)}, "discrepancy": False, "noise_sd": noise_sd, "draws": 200}
    report = bo.calibrate(lambda x, k: k * x, {"x": x}, {"y": y}, **options).report()
    assert [words in finding for finding in report.findings] == ([True] if words else [])
    if noise_sd:
        assert report.standard_error["k"] == pytest.approx(noise_sd / np.linalg.norm(x))
