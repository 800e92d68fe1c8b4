"""Readings beyond a detection limit, as tables and logs give them."""

import numpy as np
import pandas as pd
import pytest
from scipy.stats import norm

import bhmopt as bo
from bhmopt.data.censoring import with_signs
from bhmopt.data.dataset import Dataset
from bhmopt.data.logs import read_log

X = {"t": [0.0, 1, 2, 3, 4, 5]}
CELLS = ["> 9", "4,5", "0,2", "<0,2", "", "≤0,5"]


def read(Y, **options):
    return Dataset.of(X, Y, allow_missing_outputs=True, allow_censored=True, **options)


def test_a_sign_gives_the_side_and_the_limit_of_that_cell_alone():
    rows = read({"c": CELLS})
    assert rows.y["c"].tolist() == [9, 4.5, 0.2, 0.2, 0.5]
    assert rows.censored[:, 0].tolist() == [1, 0, 0, -1, -1]
    again = Dataset.of(
        rows.x, with_signs(rows.y, rows.censored), allow_missing_outputs=True, allow_censored=True
    )
    assert again.y.equals(rows.y)
    assert (again.censored == rows.censored).all()


def test_a_declared_limit_takes_what_lies_at_or_beyond_it_but_for_a_code():
    rows = read({"c": [12, 4.5, 0.2, 0, -999, 3], "d": range(6)}, detection_limits={"c": (0.2, 9)})
    assert rows.y["c"].tolist() == [9, 4.5, 0.2, 0.2, -999, 3]
    assert rows.censored.T.tolist() == [[1, 0, -1, -1, 0, 0], [0] * 6]


def test_the_sides_follow_a_log_that_is_sorted_and_merged():
    log = pd.DataFrame({"time": [2, 0, 1, 1], "c": ["<1", 5, None, ">7"], "d": [1, 2, 3, None]})
    rows = read_log(log, ["c", "d"], dt=1, time="time", readings=["c", "d"], allow_censored=True)
    assert rows.y.to_numpy().tolist() == [[5, 2], [7, 3], [1, 1]]
    assert rows.censored.tolist() == [[0, 0], [1, 0], [-1, 0]]


@pytest.mark.parametrize("limits", [0.2, {"c": 0.2}, {"c": (3, 1)}, {"e": (0, None)}, {"c": ("low", None)}])
def test_bad_limits_are_named(limits):
    with pytest.raises(bo.ModelError, match="detection_limits"):
        read({"c": np.arange(6)}, detection_limits=limits)


def test_a_learner_that_cannot_use_them_says_which_can():
    with pytest.raises(bo.DataError, match=r"'> 9' in row 0.* Only calibrate"):
        bo.fit_affine(X, {"c": CELLS})


def test_the_posterior_matches_the_exact_one_on_a_grid():
    x = np.linspace(0, 2, 24)
    y = 1.5 * x - 1.2 + np.random.default_rng(0).normal(0, 0.3, 24)
    cells = {"y": [f"{value:.6f}" if value > 0.5 else "<0.5" for value in y]}
    priors = {"level": norm(0, 2), "slope": norm(0, 2)}
    draws = bo.calibrate(
        lambda x, level, slope: level + slope * x,
        {"x": x},
        cells,
        priors=priors,
        discrepancy=False,
        noise_sd=0.3,
    ).draws
    level, slope = np.meshgrid(np.linspace(-4, 2, 150), np.linspace(-1, 4, 150))
    readings = norm(level[..., None] + slope[..., None] * x, 0.3)
    log_density = np.where(y > 0.5, readings.logpdf(y), readings.logcdf(0.5)).sum(axis=2)
    weights = np.exp(log_density - (level**2 + slope**2) / 8)
    for name, grid in (("level", level), ("slope", slope)):
        mean = np.average(grid, weights=weights)
        sd = np.average((grid - mean) ** 2, weights=weights) ** 0.5
        assert draws[name].mean() == pytest.approx(mean, abs=0.2 * sd)
        assert draws[name].std() == pytest.approx(sd, rel=0.15)


def test_a_gp_goes_on_below_the_limit_and_an_update_keeps_it():
    x = np.linspace(0, 1, 30)
    y = np.maximum(4 * x - 1 + np.random.default_rng(0).normal(0, 0.05, 30), 0)
    gp = bo.fit_gp({"x": x}, {"y": y}, detection_limits={"y": (0, None)}).update({"x": [0.05]}, {"y": [0.0]})
    assert gp.suspect_rows == []
    low, high = (end["y"].item() for end in gp.predict({"x": 0.05}).interval(0.9))
    assert low < 4 * 0.05 - 1 < high < 0


def test_a_limit_with_no_number_is_refused():
    with pytest.raises(bo.DataError, match="Write the limit as a number"):
        read({"c": [*CELLS[:5], "<LOD"]})


def test_cross_validation_fits_readings_beyond_a_limit_and_scores_the_others():
    t = np.random.default_rng(0).permutation(np.arange(1.0, 13))
    c = 10 - t + np.random.default_rng(1).normal(0, 0.05, 12)
    options = {"glass_box": lambda t, a: a - t, "priors": {"a": (0, 20)}, "folds": 2, "draws": 100}
    cells = bo.cross_validate({"t": t}, {"c": np.where(c > 0.5, c.astype(str), "<0.5")}, **options)
    zeros = bo.cross_validate({"t": t}, {"c": c * (c > 0.5)}, detection_limits={"c": (0.5, None)}, **options)
    assert sorted(cells.predictions.loc["hybrid", "observed"]) == pytest.approx(sorted(c[c > 0.5]))
    np.testing.assert_allclose(cells.scores, zeros.scores, rtol=1e-3)
    assert cells.scores["rmse"].max() < 0.5
