"""A system's inputs and readings, given to `bo.cross_validate` as two tables."""

import pandas as pd
import pytest

import bhmopt as bo


def test_readings_on_rows_that_the_inputs_lack_are_refused_and_not_dropped():
    tank = bo.System(lambda h, q: {"h": 0.9 * h + q}, states={"h": None}, inputs={"q": (0, 1)}, dt=1)
    X = pd.DataFrame({"q": [0.5] * 20})
    Y = pd.DataFrame({"h": [5.0] * 20}, index=range(10, 30))
    with pytest.raises(bo.DataError, match="Y has the row 20, which X lacks"):
        bo.cross_validate(X, Y, glass_box=tank)
