import numpy as np
import pyomo.environ as pyo
import pytest

import bhmopt as bo
from bhmopt.dynamics.steady import steady_state

TANKS = bo.System(
    lambda a, b, q: {"a": q - 0.5 * pyo.sqrt(a), "b": 0.5 * pyo.sqrt(a) - 0.25 * b},
    states={"a": (0, 9), "b": (0, 9)},
    inputs={"q": (0, 2)},
    measurements=["b"],
    continuous=True,
    dt=1,
)


@pytest.mark.parametrize(
    ("free", "goal", "expected"),
    [
        ([0, 1], {}, [4, 4, 1]),
        ([0, 1, 2], {"readings": np.array([2.0])}, [1, 2, 0.5]),
        ([1], {"resting": np.array([1]), "frozen": True}, [2.25, 3, 1]),
        ([2], {"resting": np.array([0])}, [2.25, 1, 0.75]),
    ],
)
def test_what_is_free_comes_to_rest(free, goal, expected):
    limits = np.array([[0.0, 0, 0], [9, 9, 2]])
    rest = steady_state(TANKS, np.array([2.25, 1, 1]), np.array(free), limits=limits, sizes=limits[1], **goal)
    assert rest == pytest.approx(expected, abs=1e-4)
