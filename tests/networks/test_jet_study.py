import pytest

import bhmopt as bo
from models.plasma_jet_plant import generate_log, mismatch_data

pytestmark = pytest.mark.study


def within_three_sigma(network, X, Y):
    prediction = network.predict(X)
    return ((prediction.mean - Y).abs() <= 3 * prediction.std).mean()


@pytest.fixture(scope="module")
def jet():
    return mismatch_data(generate_log(22_366, seed=0))


@pytest.mark.parametrize("method", ["ensemble", "variational"])
def test_accuracy_and_coverage_and_their_recovery_after_the_gap_widens(jet, method, coverage):
    (X, Y), cut = jet, 14_985
    network = bo.fit_bnn(X[:cut], Y[:cut], time=range(cut), method=method)
    assert (((network.predict(X[cut:]).mean - Y[cut:]) ** 2).mean() ** 0.5 <= 0.25).all()
    assert (within_three_sigma(network, X[cut:], Y[cut:]) >= 0.99).all()

    X, Y = mismatch_data(generate_log(3300, seed=2, gap=0.005))
    assert coverage(network, X[300:], Y[300:]).min() < 0.5
    assert coverage(network.update(X[:300], Y[:300]), X[300:], Y[300:]).between(0.85, 0.96).all()


@pytest.mark.parametrize("seed", range(3))
def test_coverage_beyond_the_powers_trained_on(jet, seed):
    (X, Y), hot = jet, jet[0]["P"] >= 7
    narrow = mismatch_data(generate_log(14_985, seed=seed + 1, max_power=5.0))
    network = bo.fit_bnn(*narrow, time=narrow[0].index, seed=seed)
    assert (within_three_sigma(network, X[hot], Y[hot]) >= 0.8).all()
