"""Whole campaigns on the Williams–Otto reactor."""

import pandas as pd
import pytest

from models import williams_otto


@pytest.fixture(scope="module")
def regrets():
    """One campaign's regret is mostly chance, so the tests take the median of several."""
    campaigns = [williams_otto.campaign(seed, stages=(0, 2)) for seed in range(100, 108)]
    return pd.concat(campaigns).groupby("runs")["regret"].median()


@pytest.mark.panel
def test_two_runs_recover_some_of_the_profit(regrets):
    assert regrets[2] < 0.75 * regrets[0]


@pytest.mark.panel
@pytest.mark.xfail(reason="4.0, as the second run often goes far afield", raises=AssertionError)
def test_two_runs_recover_most_of_the_profit(regrets):
    assert regrets[2] < min(3, regrets[0] / 2)


@pytest.mark.study
def test_regret_over_sixty_data_sets():
    table = williams_otto.study(60)
    assert (table["median regret"] <= [3, 1.4, 0.9]).all()
    assert table.loc[8, "90th percentile"] <= 3
    assert table.loc[8, "decisions broken"] <= 0.15


@pytest.mark.study
def test_safe_runs_keep_the_limits():
    assert williams_otto.study(30, safe=0.95).loc[8, "runs broken"] <= 0.1
