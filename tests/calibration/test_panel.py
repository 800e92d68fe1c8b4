"""The promise itself: intervals that hold beyond the data, and on data as plants give them."""

from functools import cache

import numpy as np
import pytest

from benchmarks import panel, plant_data
from benchmarks.panel_problems import HELD_OUT, PANEL
from tests.promise import assert_delivers

SIZES = {"short": panel.SHORT, "full": panel.FULL}
EACH_SIZE = pytest.mark.parametrize(
    "size", [pytest.param("short", marks=pytest.mark.panel), pytest.param("full", marks=pytest.mark.study)]
)
LEVELS = {"inside": 0.9, "beyond": 0.9, "holds": 0.95}


def short_of_target(*values, reason):
    return pytest.param(*values, marks=pytest.mark.xfail(reason=reason, raises=AssertionError))


@cache
def panel_scores(size):
    return panel.study(PANEL | HELD_OUT, SIZES[size], first_seed=1000)


@EACH_SIZE
def test_the_panel_as_a_whole(size):
    scores = panel_scores(size)
    table = panel.summary(scores.loc[list(PANEL)], "problem")
    assert 0.88 <= table.loc["all", "inside"] <= 0.95
    assert table.loc["all", "beyond"] >= 0.85
    assert table.loc["all", "holds"] >= 0.88
    assert scores["beyond"].drop("regime change", level="problem").quantile(0.1) >= 0.6
    assert panel.summary(scores.loc[list(HELD_OUT)], "problem").loc["all", "beyond"] >= 0.88
    for score, level in LEVELS.items():
        assert_delivers(scores[score], level)


#: No prior foresees a regime that the data never entered.
MISSES = {
    ("regime change", "beyond"): "53% beyond the data",
    ("regime change", "holds"): "86% to 88% of the limits hold",
}


@EACH_SIZE
@pytest.mark.parametrize("score", LEVELS)
@pytest.mark.parametrize("problem", PANEL | HELD_OUT)
def test_each_problem_of_the_panel(size, problem, score, request):
    if reason := MISSES.get((problem, score)):
        request.applymarker(pytest.mark.xfail(reason=reason, raises=AssertionError))
    assert_delivers(panel_scores(size)[score][problem], LEVELS[score])


@pytest.mark.study
def test_a_first_decision_seldom_breaks_a_limit():
    assert np.mean([panel.first_decision_breaks_a_limit(seed) for seed in range(1000, 1040)]) <= 0.2


@pytest.mark.study
def test_one_more_row_moves_the_spread_no_more_at_round_numbers():
    steps = panel.steps_in_spread()
    assert steps[list(panel.WATCHED)].max() <= 1.5 * steps.drop(list(panel.WATCHED)).max()


@pytest.mark.study
@pytest.mark.parametrize(
    ("study", "columns", "level"),
    [
        ("batches", "covered", 0.9),
        ("batches", "energy", 0.9),
        ("drift", "response", 0.9),
        ("drift", "(0.5|0.9): repeats", 0.9),
        short_of_target("drift", "0.8: repeats", 0.9, reason="85% on one short sweep"),
        ("uneven_noise", "(60 rows|shared noise)", 0.95),
        short_of_target("uneven_noise", "20 rows", 0.95, reason="91.7%"),
    ],
)
def test_plant_data_are_covered(study, columns, level):
    scores = plant_data.scores(study).filter(regex=columns + "$")
    assert scores.mean().min() >= level - 0.05
    for column in scores:
        assert_delivers(scores[column], level)


@pytest.mark.study
@pytest.mark.parametrize(
    ("study", "columns", "least", "low"),
    [
        ("batches", "covered", 0.85, 0.6),
        ("drift", "", 0.85, 0.6),
        ("uneven_noise", "(60 rows|shared noise)", 0.92, 0.85),
        short_of_target("uneven_noise", "20 rows", 0.92, 0.85, reason="91.7%, and 81% in one set of ten"),
        ("wild_values", "named", 0.9, 0.6),
    ],
)
def test_few_data_sets_fare_far_worse_than_the_rest(study, columns, least, low):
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
        short_of_target("clean_data", "20 rows: CRPS ratio", 1.05, 1.2, reason="1.06, from one set in 70"),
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
