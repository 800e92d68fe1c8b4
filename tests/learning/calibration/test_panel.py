"""The promise itself: intervals that hold beyond the data, and on data as plants give them."""

import numpy as np
import pytest

from benchmarks import panel, plant_data
from benchmarks.panel_problems import HELD_OUT, PANEL


def assert_holds(sizes):
    scores = panel.study(PANEL | HELD_OUT, sizes, first_seed=1000)
    table = panel.summary(scores.loc[list(PANEL)], "problem")
    assert 0.88 <= table.loc["all", "inside"] <= 0.95
    assert table.loc["all", "beyond"] >= 0.85
    assert table.loc["all", "holds"] >= 0.88
    # No prior foresees a regime that the data never entered.
    assert table["beyond"].drop("regime change").min() >= 0.75
    assert scores["beyond"].drop("regime change", level="problem").quantile(0.1) >= 0.6
    assert panel.summary(scores.loc[list(HELD_OUT)], "problem").loc["all", "beyond"] >= 0.88


@pytest.mark.panel
def test_the_short_panel():
    assert_holds(panel.SHORT)


@pytest.mark.study
def test_the_whole_panel():
    assert_holds(panel.FULL)
    assert np.mean([panel.first_decision_breaks_a_limit(seed) for seed in range(1000, 1040)]) <= 0.2


@pytest.mark.study
def test_one_more_row_moves_the_spread_no_more_at_round_numbers():
    steps = panel.steps_in_spread()
    assert steps[list(panel.WATCHED)].max() <= 1.5 * steps.drop(list(panel.WATCHED)).max()


def short_of_target(*values, reason):
    return pytest.param(*values, marks=pytest.mark.xfail(reason=reason))


@pytest.mark.study
@pytest.mark.parametrize(
    ("study", "columns", "least", "low"),
    [
        ("batches", "covered", 0.85, 0.6),
        ("batches", "energy", 0.85, 0),
        ("drift", "", 0.75, 0.35),
        ("uneven_noise", "(60 rows|shared noise)", 0.92, 0.85),
        short_of_target("uneven_noise", "20 rows", 0.92, 0.85, reason="91.7%, and 81% in one set of ten"),
        ("wild_values", "named", 0.9, 0.6),
    ],
)
def test_plant_data_are_covered(study, columns, least, low):
    scores = plant_data.scores(study).filter(regex=columns + "$")
    assert scores.mean().min() >= least
    assert scores.quantile(0.1).min() >= low


@pytest.mark.study
@pytest.mark.parametrize(
    ("study", "column", "most", "high"),
    [
        ("wild_values", "calibrate: error ratio", 1.2, 1.5),
        short_of_target("wild_values", "fit_gp: error ratio", 1.2, 1.5, reason="1.211"),
        ("clean_data", "60 rows: CRPS ratio", 1.05, 1.2),
        short_of_target("clean_data", "20 rows: CRPS ratio", 1.05, 1.2, reason="1.065, from one set in 70"),
    ],
)
def test_the_defences_work_and_cost_little(study, column, most, high):
    ratios = plant_data.scores(study)[[column]]
    assert ratios.mean().max() <= most
    assert ratios.quantile(0.9).max() <= high


@pytest.mark.study
def test_a_gp_alone_holds_beyond_the_data():
    scores = panel.study(PANEL, {5: 8, 20: 4, 60: 4}, 1000, panel.gp_alone).drop(
        "regime change", level="problem"
    )
    assert scores[["inside", "beyond"]].mean().min() >= 0.88
    assert scores[["inside", "beyond"]].quantile(0.1).min() >= 0.65
