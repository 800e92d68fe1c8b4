from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import bhmopt as bo
from bhmopt.predictors.prediction import mixture_quantile
from tests.mixtures import mixture

AT = pd.DataFrame({"x": [0.4]}, index=["here"])


@pytest.mark.parametrize("members", [1, 3, 500])
@pytest.mark.parametrize("noise", [True, False])
def test_summaries_match_sampling(members, noise):
    predictor = mixture(("a", "b"), members=members, log_outputs=("b",), scale=0.4)
    prediction, samples = predictor.predict(AT, noise=noise), predictor.sample(0.4, noise=noise)
    lower, upper = prediction.interval(0.9)
    observed = pd.DataFrame({"a": [0.3], "b": [1.1]}, index=AT.index)
    for name, values in samples.items():
        y = observed.loc["here", name]
        crps = (
            np.abs(values - y).mean()
            - np.abs(values - np.random.default_rng(0).permutation(values)).mean() / 2
        )
        assert prediction.mean.loc["here", name] == pytest.approx(values.mean(), abs=0.005)
        assert prediction.std.loc["here", name] == pytest.approx(values.std(), rel=0.01)
        assert (values < lower.loc["here", name]).mean() == pytest.approx(0.05, abs=0.002)
        assert (values > upper.loc["here", name]).mean() == pytest.approx(0.05, abs=0.002)
        assert prediction.cdf(observed).loc["here", name] == pytest.approx((values <= y).mean(), abs=0.003)
        assert prediction.crps(observed).loc["here", name] == pytest.approx(crps, rel=0.02)


def test_variance_splits_into_its_sources():
    predictor = mixture()
    variance = predictor.predict(AT).variance
    means = predictor.offsets[:, 0] + 0.4 * predictor.slopes[:, 0]
    assert variance["parameters"]["y"].item() == pytest.approx(
        np.cov(means, aweights=predictor.weights, ddof=0)
    )
    assert variance["discrepancy"]["y"].item() == pytest.approx(
        predictor.weights @ predictor.covariances[:, 0, 0]
    )
    assert variance["noise"]["y"].item() == pytest.approx(0.1)


def test_covariance_between_a_log_output_and_a_plain_one():
    predictor = mixture(("a", "b"), log_outputs=("b",), scale=0.4)
    moments = predictor.moments(np.array([[0.4]]))
    sampled = np.cov(list(predictor.sample(0.4).values()))
    np.testing.assert_allclose((moments.model_covariance + moments.noise)[0], sampled, rtol=0.02, atol=2e-3)


def test_linearization_has_the_mean_slope():
    predictor = mixture(("a", "b"))
    jacobian = predictor.linearize(np.array([[0.0], [3.0]])).jacobian
    np.testing.assert_allclose(jacobian[..., 0], [predictor.weights @ predictor.slopes] * 2, rtol=1e-8)


def test_a_level_in_percent_is_refused():
    with pytest.raises(bo.ModelError, match="between 0 and 1"):
        mixture().predict(AT).interval(90)


def test_names_stay_text_in_html():
    assert "<script>" not in mixture(("<script>",)).predict(AT)._repr_html_()


@pytest.mark.parametrize("members", [1, 2, 16, 17, 20, 33, 50, 90, 100, 150, 700])
@pytest.mark.parametrize("equal", [True, False])
def test_crps_is_the_integral_of_the_squared_gap_at_every_member_count(members, equal):
    grid = np.linspace(-8, 8, 4001)
    for seed in range(4):
        predictor = mixture(members=members, seed=seed)
        weights = np.full(members, 1 / members) if equal else predictor.weights
        # Narrow members, so that the pairs of different ones decide the score.
        predictor = replace(predictor, probabilities=weights, covariances=predictor.covariances / 100)
        mean, std = predictor.offsets + 0.4 * predictor.slopes, np.sqrt(predictor.covariances[:, 0])
        exact = ((weights @ stats.norm.cdf(grid, mean, std) - (grid > 0.402)) ** 2).sum() * 0.004
        found = predictor.predict(AT, noise=False).crps(AT.assign(y=0.402)).y.item()
        assert found == pytest.approx(exact, rel=2e-4 if members <= 90 else 0.003 if equal else 0.01)


def test_each_point_may_have_its_own_weights_and_level():
    rng = np.random.default_rng(0)
    weights, level = rng.dirichlet(np.ones(6), 40).T, rng.uniform(0.001, 0.999, 40)
    mean, std = rng.normal(0, 3, (6, 40)), rng.uniform(0.05, 2, (6, 40))
    found = mixture_quantile(weights, mean, std, level)
    assert (weights * stats.norm.cdf(found, mean, std)).sum(axis=0) == pytest.approx(level, abs=1e-7)


def test_a_given_input_is_no_longer_one():
    rng = np.random.default_rng(0)
    X = pd.DataFrame(rng.random((30, 3)), columns=["a", "b", "c"])
    whole = bo.fit_affine(X, {"y": X @ [1, 2, 3] + rng.normal(0, 0.1, 30)})
    part = whole.given({"b": 0.25})
    assert part.inputs == ("a", "c")
    assert part.predict(X).std.equals(whole.predict(X.assign(b=0.25)).std)
    assert part.linearize(np.zeros((1, 2))).jacobian[0, 0] == pytest.approx([1, 3], abs=0.2)
    with pytest.raises(bo.DataError, match="'d'"):
        whole.given({"d": 1})
