import pickle

import numpy as np
import pandas as pd
import pytest
import torch

import bhmopt as bo
from bhmopt.networks.last_layer import fit_last_layer
from bhmopt.networks.layers import HiddenLayers
from bhmopt.networks.training.optimiser import ScaleMixture, Schedule, train_variational
from bhmopt.predictors.base import Predictor


@pytest.mark.parametrize("method", ["ensemble", "variational"])
def test_it_reaches_the_noise_with_honest_intervals(method, request, curved_data, coverage):
    network, (X, Y) = request.getfixturevalue(method), curved_data(3000, seed=1)
    assert (((network.predict(X).mean - Y) ** 2).mean() ** 0.5 < 0.112).all()
    assert coverage(network, X, Y).between(0.86, 0.94).all()
    assert network.noise.correlation[0, 1] == pytest.approx(0.6, abs=0.1)
    assert network.conformal_scores.shape == (272, 2)
    assert network.held_out_scores.std(axis=0) == pytest.approx([1, 1], abs=0.1)


def test_an_output_that_is_affine_falls_back_and_says_so(ensemble, curved_data):
    assert ensemble.affine_outputs == ("straight",)
    assert "Fell back to the affine fit for 'straight'" in repr(ensemble)
    X, Y = curved_data(1500)
    design = np.c_[X, np.ones(len(X))]
    line = design @ np.linalg.lstsq(design, Y.straight)[0]
    assert bo.fit_affine(X, Y).predict(X).mean.straight.to_numpy() == pytest.approx(line, abs=1e-6)
    # The network's line is fitted without its reserved rows.
    mean = ensemble.predict(X).mean.straight.to_numpy()
    assert mean == pytest.approx(design @ np.linalg.lstsq(design, mean)[0], abs=1e-9)
    assert mean == pytest.approx(line, abs=0.01)


def test_the_affine_fit_has_the_least_squares_covariance():
    rng = np.random.default_rng(0)
    z, y = rng.normal(size=(30, 2)), rng.normal(size=(30, 1))
    design, last = np.c_[z, np.ones(30)], fit_last_layer(HiddenLayers(), z, y)
    expected = np.linalg.lstsq(design, y)[1][0] / 27 * np.linalg.inv(design.T @ design)
    assert last.factor[0, 0] @ last.factor[0, 0].T == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("sort", [False, True])
def test_fifty_rows_are_enough_for_a_curve(sort, coverage):
    rng = np.random.default_rng(0)
    x = np.r_[np.linspace(0, 1, 50) if sort else rng.random(50), rng.random(2000)]
    X, Y = pd.DataFrame({"x": x}), pd.DataFrame({"y": np.sin(6 * x) + rng.normal(0, 0.1, len(x))})
    network = bo.fit_bnn(X[:50], Y[:50], epochs=300)
    assert (network.predict(X[50:]).mean.y - Y.y[50:]).std() < 0.13
    assert 0.8 < coverage(network, X[50:], Y[50:]).y < 0.98
    assert len(network.held_out_scores) + len(network.conformal_scores) == 50


def test_noise_follows_the_inputs_only_when_it_varies(ensemble):
    rng = np.random.default_rng(0)
    x = rng.random(4000)
    network = bo.fit_affine({"x": x}, {"y": x + rng.normal(0, 0.1 + x)})
    assert network.predict({"x": [0.1, 0.5, 0.9]}).std.y.tolist() == pytest.approx([0.2, 0.6, 1.0], rel=0.15)
    assert not ensemble.noise.slopes.any()


def test_scores_are_in_time_order_and_end_with_the_newest_rows(curved_data):
    X, Y = curved_data(2000)
    Y.iloc[-3, 1] = 3 * (X.iloc[-3, 0] - 350) / 50 - X.iloc[-3, 1] + 0.42
    for table, time in ((slice(None), None), (slice(None, None, -1), np.arange(2000)[::-1])):
        scores = bo.fit_affine(X[table], Y[table], time=time).held_out_scores[:, 1]
        assert scores.argmax() == len(scores) - 3


def test_the_spread_grows_with_the_distance_beyond_the_data(ensemble):
    box, centre, scale = ensemble.extrapolation, ensemble.centre[0], ensemble.scale[0]
    assert centre + scale * np.r_[box.low[0], box.high[0]] == pytest.approx([300, 400], abs=0.3)
    distance = np.array([0.5, 2, 10])
    X = {"T (K)": centre + scale * np.r_[box.high[0] + distance, box.low[0] - distance], "flow": np.ones(6)}
    std = ensemble.predict(X, noise=False).std
    least = np.outer(np.tile(distance, 2), ensemble.held_out_rmse["affine"])
    assert (std.bent > least[:, 0]).all()
    assert std.straight.to_numpy() == pytest.approx(least[:, 1], rel=0.02)


@pytest.mark.parametrize("method", ["ensemble", "variational"])
def test_units_seeds_and_global_state_change_nothing(method, curved_data):
    X, Y = curved_data(200)
    options = {"method": method, "hidden": (6,), "epochs": 8, "seed": 3}
    before = torch.get_rng_state(), pickle.dumps(np.random.get_state()), torch.get_num_threads()
    plain = bo.fit_bnn(X, Y, **options).predict(X)
    with torch.inference_mode():
        scaled = bo.fit_bnn(X * 1e6 + 5, Y * 1e-7, **options).predict(X * 1e6 + 5)
    assert scaled.mean.to_numpy() * 1e7 == pytest.approx(plain.mean.to_numpy(), abs=1e-4)
    assert scaled.std.to_numpy() * 1e7 == pytest.approx(plain.std.to_numpy(), rel=1e-3)
    assert torch.equal(before[0], torch.get_rng_state())
    assert before[1:] == (pickle.dumps(np.random.get_state()), torch.get_num_threads())
    assert not bo.fit_bnn(X, Y, **options | {"seed": 4}).predict(X).mean.equals(plain.mean)


@pytest.mark.parametrize("method", ["ensemble", "variational"])
def test_constant_repeated_and_exact_columns_are_fitted(method):
    x = np.random.default_rng(0).random(40)
    X = pd.DataFrame({"x": x, "twin": 2 * x, "fixed": 0.1, "zero": 0.0})
    Y = pd.DataFrame({"line": 3 * x, "flat": 7.0, "none": 0.0})
    prediction = bo.fit_bnn(X, Y, method=method, epochs=300, hidden=(8,)).predict(X)
    assert prediction.mean.to_numpy() == pytest.approx(
        Y.to_numpy(), abs=1e-5 if method == "ensemble" else 0.2
    )
    assert np.isfinite(prediction.std.to_numpy()).all()


def test_the_variational_layer_recovers_a_conjugate_posterior():
    rng = np.random.default_rng(0)
    # Orthogonal columns make the exact posterior a product of Gaussians, as the variational one is.
    design = np.linalg.qr(np.c_[np.ones(40), rng.normal(size=(40, 2))])[0][:, ::-1] * [3, 9, 1]
    design[:, 2] = 1
    y = design @ [[1.0], [-0.5], [0.3]] + rng.normal(0, 0.8, (40, 1))
    (mean,), (std,) = train_variational(
        *(design[:, :2], y, [np.linalg.lstsq(design, y)[0][None]]),
        variational=[0],
        prior=ScaleMixture(1.0, 0.3, 1.0),
        likelihood_std=np.array([0.8]),
        activation="elu",
        schedule=Schedule(1500, 256),
        rng=rng,
    )
    covariance = np.linalg.inv(design.T @ design / 0.8**2 + np.eye(3) / 0.3**2)
    assert mean.ravel() == pytest.approx((covariance @ design.T @ y / 0.8**2).ravel(), abs=0.02)
    assert std.ravel() == pytest.approx(np.sqrt(covariance.diagonal()), rel=0.07)


def test_the_scale_mixture_is_the_papers_density():
    from scipy.stats import norm

    w = np.array([-2.0, 0.0, 0.3])
    density = ScaleMixture(0.5, 1.5, 0.1).log_density(torch.tensor(w)).exp().numpy() / np.sqrt(2 * np.pi)
    assert density == pytest.approx(0.5 * norm.pdf(w, 0, 1.5) + 0.5 * norm.pdf(w, 0, 0.1))


@pytest.mark.parametrize("layers", [(0,), (0, 1, 2)])
def test_any_layer_can_be_variational(layers, curved_data):
    X, Y = curved_data(400)
    options = {"hidden": (8, 8), "epochs": 25, "members": 7, "noise_sd": {"bent": 0.1, "straight": 0.2}}
    network = bo.fit_bnn(X, Y, method="variational", variational_layers=layers, **options)
    variance = network.predict(X).variance.mean()
    assert [len(weight) for weight in network.hidden.weights] == [7, 7 if 1 in layers else 1]
    assert (variance["parameters"] > 0).all()
    assert (variance["discrepancy"] > 0).all() == (2 in layers)
    assert variance["noise"].tolist() == pytest.approx([0.01, 0.04])
    assert (network.predict(X).mean - Y).std().max() < 0.25


@pytest.mark.parametrize("method", ["ensemble", "variational"])
def test_monte_carlo_moments_approach_the_exact_ones(method, request, curved_data):
    network, (X, _) = request.getfixturevalue(method), curved_data(5)
    exact, drawn = (each.predict(X, noise=False) for each in (network, network.draw(4000)))
    assert (abs(drawn.mean - exact.mean) < 0.07 * exact.std).all(axis=None)
    assert drawn.std.to_numpy() == pytest.approx(exact.std.to_numpy(), rel=0.05)


@pytest.mark.parametrize("kind", ["ensemble", "variational", "affine", "drawn"])
def test_exact_slopes_match_differences(kind, ensemble, variational, curved_data):
    X, Y = curved_data(50)
    networks = {"ensemble": ensemble, "variational": variational, "drawn": variational.draw(9)}
    network = networks.get(kind) or bo.fit_affine(X, Y)
    x = X.to_numpy()[:8] * 1.1
    exact, differenced = network.linearize(x), Predictor.linearize(network, x)
    for name, value in vars(exact).items():
        assert value == pytest.approx(getattr(differenced, name), rel=1e-5, abs=1e-9), name


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"method": "bayes"}, bo.ModelError, "'bayes'"),
        ({"hidden": 32}, bo.ModelError, "list the units"),
        ({"hidden": (8, 0)}, bo.ModelError, "hidden"),
        ({"epochs": 0.5}, bo.ModelError, "epochs"),
        ({"noise_sd": 1.0}, bo.ModelError, "variational"),
        ({"hidden": (4000, 4000)}, bo.LimitError, "weights"),
        ({"method": "variational", "variational_layers": [4]}, bo.ModelError, "0 to 3"),
        ({"method": "variational", "prior": (2, 1, 1)}, bo.ModelError, "prior"),
        ({"method": "variational", "noise_sd": {"bent": 1}}, bo.ModelError, "'straight'"),
    ],
)
def test_bad_options_are_named(options, error, words, curved_data):
    with pytest.raises(error, match=words):
        bo.fit_bnn(*curved_data(30), **options)


def test_bad_tables_are_named(curved_data):
    X, Y = curved_data(30)
    with pytest.raises(bo.DataError, match="at least 6 rows"):
        bo.fit_bnn(X[:5], Y[:5])
    with pytest.raises(bo.DataError, match=r"'bent'.*row 4"):
        bo.fit_bnn(X, Y.assign(bent=Y.bent.mask(Y.index == 4)))


def test_a_positive_output_is_learned_as_its_logarithm(curved_data):
    X, Y = curved_data(300)
    plain = bo.fit_affine(X[:200], Y[:200]).update(X[200:], Y[200:])
    Y = Y.assign(straight=np.exp(Y.straight))
    positive = bo.fit_affine(X[:200], Y[:200], positive="straight").update(X[200:], Y[200:])
    lower = np.log(positive.predict(X).quantile(0.1).straight)
    assert lower.to_numpy() == pytest.approx(plain.predict(X).quantile(0.1).straight.to_numpy())
    with pytest.raises(bo.DataError, match="declared positive"):
        positive.update(X, -Y)


def test_an_input_that_never_moved_shifts_nothing_and_is_doubted(curved_data):
    X, Y = curved_data(200)
    X = X.assign(held=50.0, twin=2 * X.flow)
    network = bo.fit_bnn(X, Y, epochs=40)
    usual, moved, parted = (
        network.predict(X.assign(**c)) for c in ({}, {"held": 100.0}, {"twin": X.twin + 2})
    )
    assert network.affine_outputs == ("straight",)
    assert moved.mean.to_numpy() == pytest.approx(usual.mean.to_numpy())
    assert (usual.std.median() < 0.2).all()
    for prediction in (moved, parted):
        assert (prediction.std / Y.std()).stack().between(1, 10).all()
