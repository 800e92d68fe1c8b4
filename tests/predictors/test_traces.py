"""Every container of draws gives the glass box the same parameters."""

import numpy as np
import pandas as pd
import pyomo.environ as pyo
import pytest

import bhmopt as bo
from bhmopt.inference.pymc_library import arviz

A, B = np.random.default_rng(0).normal(2, 0.1, (2, 50)), np.random.default_rng(1).normal(5, 1, (2, 50, 2, 3))
X = pd.DataFrame({"x": [3.0]})


def trace(**posterior):
    if arviz.__version__ < "1":
        return arviz.from_dict(posterior=posterior)
    return arviz.from_dict({"posterior": posterior})


def mean(function, draws, **options):
    return bo.HybridModel(function, draws=draws, **options).predict(X).mean.iloc[0, 0]


@pytest.mark.parametrize(
    ("container", "expected"),
    [
        (lambda: trace(a=A).posterior, A.mean()),
        (lambda: trace(a=A).posterior["a"], A.mean()),
        (lambda: trace(a=A).posterior.sel(chain=1), A[1].mean()),
        (lambda: arviz.extract(trace(a=A)), A.mean()),
        (lambda: arviz.extract(trace(a=A, unused=B)), A.mean()),
        (lambda: trace(a=A, derived=np.where(A > 2, np.nan, A)), A.mean()),
    ],
)
def test_containers(container, expected):
    assert mean(lambda x, a: a * x, container()) == pytest.approx(3 * expected)


@pytest.mark.parametrize("extract", [False, True])
@pytest.mark.parametrize(
    ("function", "b", "expected"),
    [
        (lambda x, a, b=0.0: a * x + b, B[..., 0, :1], 3 * A + B[..., 0, 0]),
        (lambda x, a, b: a * x + b[0], B[..., 0, :1], 3 * A + B[..., 0, 0]),
        (lambda x, a, b: a * pyo.exp(-b / x), B[..., 0, :1], A * np.exp(-B[..., 0, 0] / 3)),
        (lambda x, a, b: a * b[2] + x * sum(b), B[..., 0, :], A * B[..., 0, 2] + 3 * B[..., 0, :].sum(-1)),
        (lambda x, **theta: {"y": x * theta["a"] * theta["b"][1, 2]}, B, 3 * A * B[..., 1, 2]),
    ],
)
def test_vectors_stay_paired_with_their_draw(function, b, expected, extract):
    draws = trace(a=A, b=b)
    assert mean(function, arviz.extract(draws) if extract else draws) == pytest.approx(expected.mean())


def test_a_gap_in_a_used_variable_is_named():
    with pytest.raises(bo.DataError, match="'a' of draws"):
        mean(lambda x, a, c: a * x + c, trace(a=np.where(A > 2, np.nan, A), c=A))
