import numpy as np
import pytest

import bhmopt as bo


def test_on_the_same_plant_the_update_is_conjugate(ensemble, curved_data):
    X, Y = curved_data(200, seed=5)
    updated = ensemble.update(X, Y)
    features = ensemble.hidden.features((X.to_numpy() - ensemble.centre) / ensemble.scale)[2]
    mean, prior = ensemble.last.mean[2, 0], ensemble.last.factor[2, 0] @ ensemble.last.factor[2, 0].T
    innovation = features @ prior @ features.T + ensemble.noise.level[0] ** 2 * np.eye(200)
    gain = prior @ features.T @ np.linalg.inv(innovation)
    factor = updated.last.factor[2, 0]
    assert updated.last.mean[2, 0] == pytest.approx(mean + gain @ (Y.bent - features @ mean), abs=1e-7)
    assert factor @ factor.T == pytest.approx(prior - gain @ features @ prior, abs=1e-7)
    assert len(updated.held_out_scores) == len(ensemble.held_out_scores) + 200


@pytest.mark.parametrize("method", ["ensemble", "variational"])
@pytest.mark.parametrize("change", [{"shift": 0.5}, {"noise": 0.3}, {"shift": -5, "noise": 0.2}])
def test_it_restores_coverage_after_the_plant_changes(method, change, request, curved_data, coverage):
    network, test = request.getfixturevalue(method), curved_data(2000, seed=2, **change)
    before = coverage(network, *test)
    updated = network.update(*curved_data(200, seed=1, **change))
    assert before.bent < 0.5
    assert coverage(updated, *test).between(0.84, 0.96).all()
    assert len(updated.held_out_scores) == 200
    assert (abs(updated.held_out_scores) < 1.645).mean(axis=0) == pytest.approx([0.9, 0.9], abs=0.08)
    assert coverage(network, *test).equals(before)


def test_row_by_row_it_follows_a_change(ensemble, curved_data, coverage):
    network, (X, Y) = ensemble, curved_data(60, seed=1, shift=1.0)
    for row in range(len(X)):
        network = network.update(X[row : row + 1], Y[row : row + 1])
    X, Y = curved_data(2000, seed=2, shift=1.0)
    assert coverage(network, X, Y).min() > 0.8
    assert network.predict(X).std.bent.median() < 0.25


def test_a_few_perfect_rows_do_not_shrink_the_noise(ensemble, curved_data):
    X, _ = curved_data(5)
    assert ensemble.update(X, ensemble.predict(X).mean).noise.level == pytest.approx(ensemble.noise.level)


def test_rows_beyond_the_data_extend_it(ensemble):
    X = {"T (K)": np.linspace(400, 450, 50), "flow": np.ones(50)}
    t = (X["T (K)"] - 350) / 50
    noise = np.random.default_rng(0).normal(0, 0.1, (2, 50))
    updated = ensemble.update(X, {"straight": 3 * t - 1 + noise[0], "bent": np.sin(2 * t) + noise[1]})
    assert updated.signature.data_bounds["T (K)"][1] == 450
    assert updated.predict(X).mean.bent.to_numpy() == pytest.approx(np.sin(2 * t), abs=0.15)
    assert updated.predict(X).std.bent.max() < 0.15


def test_bad_updates_are_named(ensemble, curved_data):
    X, Y = curved_data(5)
    with pytest.raises(bo.DataError, match="'straight'"):
        ensemble.update(X, Y[["bent"]])
    with pytest.raises(bo.ModelError, match="draws"):
        ensemble.draw(5).update(X, Y)
