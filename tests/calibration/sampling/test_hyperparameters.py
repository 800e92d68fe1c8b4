"""The hyperparameters' density against SciPy's and its own differences, and the checks on chains."""

import numpy as np
import pandas as pd
import pytest
import scipy.stats as st
from scipy.linalg import block_diag
from scipy.signal import lfilter

import bhmopt as bo
from bhmopt.calibration import joint
from bhmopt.calibration.posterior import marginal
from bhmopt.calibration.sampling.hamiltonian import Leapfrog, accepted
from bhmopt.calibration.sampling.mixing import effective_draws, effective_in_tails, mixing, normal_scores
from bhmopt.inference.pymc_library import arviz


class BuiltError(Exception):
    pass


def density(monkeypatch, rows, repeats=0, **options):
    """What `calibrate` would sample, for two outputs of which one has gaps, and its outputs' rows."""

    def intercept(*given):
        raise BuiltError(marginal.Marginal(*given), given[2])

    rng = np.random.default_rng(0)
    X = pd.DataFrame(rng.uniform(size=(rows, 2))[np.r_[:rows, :repeats]], columns=["s", "t"])
    Y = pd.DataFrame({"u": 1 + X["s"] ** 2, "v": 2 + X["t"]}) + rng.normal(0, 0.05, (len(X), 2))
    Y.iloc[1::4, 1] = np.nan
    monkeypatch.setattr(joint, "Marginal", intercept)
    with pytest.raises(BuiltError) as built:
        priors = {"a": st.norm(1, 2), "b": st.norm(0, 3)}
        bo.calibrate(lambda s, t, a, b: {"u": a * s + b, "v": b + a * t}, X, Y, priors=priors, **options)
    return built.value.args


@pytest.mark.parametrize(
    ("rows", "options"),
    [
        (8, {"repeats": 3, "positive": "v"}),
        (
            9,
            {"runs": list("abc") * 3, "varies": "a", "kernel": "squared_exponential", "noise_sd": {"u": 0.1}},
        ),
        (8, {"repeats": 3, "discrepancy": ["b"]}),
        (9, {"runs": list("abc") * 3, "time": np.arange(9) ** 2}),
        (100, {"runs": list("ab") * 50}),
    ],
)
def test_gradients_match_differences(monkeypatch, rows, options):
    target, _ = density(monkeypatch, rows, **options)
    z, direction = np.random.default_rng(1).normal(0, 0.7, (2, 6, target.dimension))
    differences = (target(z + 1e-5 * direction)[0] - target(z - 1e-5 * direction)[0]) / 2e-5
    np.testing.assert_allclose(np.sum(target(z)[1] * direction, axis=1), differences, rtol=1e-4, atol=1e-4)


def test_the_density_is_scipys_normal_with_the_covariance_that_predicts(monkeypatch):
    monkeypatch.setattr(joint, "independent_pieces", lambda *_: 0.0)  # no ceilings on the sizes
    target, rows = density(monkeypatch, 12, runs=list("abc") * 4)
    z, linear = np.random.default_rng(1).normal(size=(5, target.dimension)), target.linear
    h, added = target.hyperparameters(z)
    own = block_diag(
        *(each.covariance("matern52", h[:, j], each.drift_correlations()) for j, each in enumerate(rows))
    )
    covariances = own + linear.jacobian / (linear.prior_precision + added[:, None]) @ linear.jacobian.T
    normals = [st.multivariate_normal(linear.jacobian @ linear.prior_mean, each) for each in covariances]
    expected = [normal.logpdf(linear.residuals) for normal in normals] + st.norm.logpdf(z).sum(axis=1)
    assert np.ptp(target(z)[0] - expected) < 1e-5


@pytest.mark.parametrize(
    "options", [{}, {"discrepancy": False}, {"runs": list("abc") * 4}, {"time": np.arange(12) ** 2}]
)
def test_the_curvature_is_the_average_information_of_the_covariance_that_predicts(monkeypatch, options):
    monkeypatch.setattr(joint, "independent_pieces", lambda *_: 0.0)  # no ceilings on the sizes
    target, rows = density(monkeypatch, 12, **options)
    z, linear = np.random.default_rng(1).normal(0, 0.7, (1, target.dimension)), target.linear
    outputs = np.nonzero(target.prior.free)[0]
    h, added = target.hyperparameters(z + 1e-6 * np.eye(len(outputs) + 1, z.size, k=-1))
    first, *moved = block_diag(
        *(each.covariance("matern52", h[:, j], each.drift_correlations()) for j, each in enumerate(rows))
    )
    precision = np.linalg.inv(
        first + linear.jacobian / (linear.prior_precision + added[0]) @ linear.jacobian.T
    )
    changes = (moved - first) / 1e-6 @ precision @ (linear.residuals - linear.jacobian @ linear.prior_mean)
    expected = changes @ precision @ changes.T / 2 * (outputs[:, None] == outputs) + np.eye(len(outputs))
    found = target.derivatives(z).curvature[0, : len(outputs), : len(outputs)]
    np.testing.assert_allclose(found, expected, rtol=1e-3, atol=1e-3)


def test_hamiltonian_chains_sample_a_skewed_and_badly_scaled_target():
    scales = np.array([0.02, 1, 0.3])

    def target(z, _):
        """exp(z / scales) has a gamma distribution of shape 3."""
        u = z / scales
        return np.sum(3 * u - np.exp(u), axis=1), (3 - np.exp(u)) / scales

    rng = np.random.default_rng(0)
    leapfrog = Leapfrog(rng)
    visited = [np.zeros((32, 3))]
    for _ in range(110):
        offers, log_odds = leapfrog.offers(target, visited[-1], np.tile(np.diag(scales), (32, 1, 1)))
        visited.append(np.where(accepted(log_odds, rng)[:, None], offers, visited[-1]))
    draws = np.stack(visited[-100:], axis=1)
    assert mixing(draws).effective > 800
    assert st.kstest(np.exp(np.vstack(draws) / scales), st.gamma(3).cdf).statistic.max() < 0.04


def test_mixing_finds_the_effective_size_of_an_autoregression_and_chains_that_disagree():
    draws = np.random.default_rng(0).normal(size=(200, 400, 1))
    for step in range(1, 400):
        draws[:, step] = 0.6 * draws[:, step - 1] + 0.8 * draws[:, step]
    assert mixing(draws)[0] == pytest.approx(80_000 * 0.4 / 1.6, rel=0.1)
    assert mixing(draws + np.arange(200)[:, None, None] % 2)[1] > 1.1


@pytest.mark.parametrize("seed", range(3))
def test_r_hat_is_arvizs_and_sees_a_narrow_chain_or_one_that_heavy_tails_hide(seed):
    rng = np.random.default_rng(seed)
    narrow = rng.normal(size=(4, 400)) * [[0.3], [1], [1], [1]]
    hidden = rng.standard_cauchy((4, 400)) + np.array([[2], [0], [0], [0]])
    for draws in (narrow, hidden):
        assert mixing(draws[..., None])[1] == pytest.approx(arviz.rhat(draws))
        assert mixing(draws[..., None])[1] > 1.02


def test_bulk_and_tail_effective_sizes_agree_with_arviz():
    shocks = np.random.default_rng(0).standard_t(2, size=(4, 4000))
    draws = lfilter([1], [1, -0.7], shocks)
    assert effective_draws(normal_scores(draws[..., None])) == pytest.approx(arviz.ess(draws), rel=0.05)
    tails = arviz.ess(draws, method="tail", prob=(0.05, 0.95))
    assert effective_in_tails(draws[..., None]) == pytest.approx(tails, rel=0.05)
