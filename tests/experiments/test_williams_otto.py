"""Whole campaigns on the Williams–Otto reactor."""

import pytest

from models import williams_otto


@pytest.mark.panel
def test_two_runs_recover_most_of_the_profit():
    history = williams_otto.campaign(100, stages=(0, 2))
    assert history.loc[2, "regret"] < min(3, history.loc[0, "regret"] / 2)


@pytest.mark.study
def test_regret_over_sixty_data_sets():
    table = williams_otto.study(60)
    assert (table["median regret"] <= [3, 1.4, 0.9]).all()
    assert table.loc[8, "90th percentile"] <= 3
    assert table.loc[8, "decisions broken"] <= 0.15


@pytest.mark.study
def test_safe_runs_keep_the_limits():
    assert williams_otto.study(30, safe=0.95).loc[8, "runs broken"] <= 0.1
