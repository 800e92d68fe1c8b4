"""The check that the studies of coverage share can fail, and seldom does so by chance."""

import numpy as np
import pytest

from tests.promise import assert_delivers, least_share


@pytest.mark.parametrize("shares", [[0.5, 1.0], [0.0, 1.0, 1.0, 1.0], [0.87, 0.89] * 20])
def test_a_stated_90_percent_fails_at_75_in_any_study_and_at_88_in_a_precise_one(shares):
    with pytest.raises(AssertionError, match="of a stated 90%"):
        assert_delivers(shares, 0.9)


def test_a_promise_that_is_kept_passes():
    studies = np.random.default_rng(0).beta(4.5, 0.5, (1000, 30))
    assert np.mean([shares.mean() >= least_share(shares, 0.9) for shares in studies]) > 0.97
