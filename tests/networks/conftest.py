import numpy as np
import pandas as pd
import pytest

import bhmopt as bo


def _curved_data(rows, seed=0, *, shift=0.0, noise=0.1):
    """`bent` is nonlinear and `straight` is affine; their noises have a correlation of 0.6."""
    rng = np.random.default_rng(seed)
    X = pd.DataFrame({"T (K)": rng.uniform(300, 400, rows), "flow": rng.uniform(0, 2, rows)})
    t = (X["T (K)"] - 350) / 50
    truth = pd.DataFrame({"bent": np.sin(2 * t) * X.flow + shift * (1 + t**2), "straight": 3 * t - X.flow})
    return X, truth + noise * rng.multivariate_normal([0, 0], [[1, 0.6], [0.6, 1]], rows)


@pytest.fixture(scope="session")
def curved_data():
    return _curved_data


@pytest.fixture(scope="session")
def ensemble():
    return bo.fit_bnn(*_curved_data(1500), seed=0)


@pytest.fixture(scope="session")
def variational():
    return bo.fit_bnn(*_curved_data(1500), method="variational", hidden=(12, 12), epochs=30, seed=0)


@pytest.fixture(scope="session")
def coverage():
    def share_inside(network, X, Y, level=0.9):
        lower, upper = network.predict(X).interval(level)
        return ((lower <= Y) & (upper >= Y)).mean()

    return share_inside
