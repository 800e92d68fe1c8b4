"""Readings beyond a detection limit, as tables and logs give them."""

import numpy as np
import pandas as pd
import pytest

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
