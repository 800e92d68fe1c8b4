"""`bo.calibrate` against closed forms, brute force and reference values."""

import pickle

import numpy as np
import pandas as pd
import pyomo.environ as pyo
import pytest
import scipy.stats as st
from hypothesis import given, settings
from hypothesis import strategies as strategy
from scipy.special import softmax

import bhmopt as bo
from models.ballistics import INPUT_BOUNDS, X, Y, shot
from tests.calibration.brute_force import brute_force

PRIORS = {"inv_g": (0.001, 1)}
LINE = pd.DataFrame({"x": np.linspace(0.1, 1, 10)})
NOISE = np.random.default_rng(0).normal(size=10)
SLOPE = pd.DataFrame({"y": 2 * LINE["x"] + 0.02 * NOISE})


def calibrate_shots(x=X, y=Y, glass_box=shot, **options):
    return bo.calibrate(glass_box, x, y, **({"priors": PRIORS, "seed": 0} | options))


def assert_follows(draws, cdf, tolerance=0.04):
    assert st.kstest(draws, cdf).statistic < tolerance


def grid_cdf(grid, log_density):
    return lambda values: np.interp(values, grid, np.cumsum(softmax(log_density)))


def test_the_joint_posterior_matches_brute_force():
    new = np.array([[73.0, 72], [57, 22], [45, 80]])
    weights, inv_g, means, variances = brute_force(new)
    options = {"priors": {"inv_g": st.norm(0.05, 0.1)}, "input_bounds": INPUT_BOUNDS}
    mean = weights @ means
    sd = np.sqrt(weights @ (variances + (means - mean) ** 2))
    for changes, tolerance in (({}, 0.15), ({"hyperparameters": "sampled"}, 0.06)):
        hybrid = calibrate_shots(**options, **changes)
        order = np.argsort(inv_g)
        assert_follows(
            hybrid.draws["inv_g"], grid_cdf(inv_g[order], np.log(weights[order] + 1e-300)), tolerance / 1.5
        )
        prediction = hybrid.predict(pd.DataFrame(new, columns=X.columns), noise=False)
        for level in (0.05, 0.5, 0.95):
            own = prediction.quantile(level)["y"].to_numpy()
            expected = [
                np.sum(weights * st.norm.cdf(own[i], means[:, i], variances[:, i] ** 0.5)) for i in range(3)
            ]
            np.testing.assert_allclose(expected, level, atol=tolerance * np.sqrt(level * (1 - level)))
        np.testing.assert_allclose((prediction.mean["y"] - mean) / sd, 0, atol=tolerance)
        assert hybrid.diagnostics.effective_draws >= 2000


def test_the_sequential_scheme_gives_the_papers_student_t_and_interpolates_its_residuals():
    hybrid = calibrate_shots(method="sequential", sampler="importance", draws=40_000)
    assert_follows(hybrid.draws["inv_g"], st.t(5.5, 0.027957, 0.002629).cdf, 0.012)
    at_the_mean = shot(60, 25, hybrid.draws["inv_g"].mean())
    assert hybrid.shared_discrepancy.predict(X).mean.iloc[0, 0] == pytest.approx(
        118.18 - at_the_mean, abs=1e-3
    )


def test_sequential_kriging_finds_the_best_likelihood():
    inv_g = 1 / 36.305
    hybrid = calibrate_shots(
        method="sequential", sampler="importance", priors={"inv_g": (inv_g, inv_g + 1e-8)}
    )
    residuals = Y["y"] - X["v0"] ** 2 * np.sin(np.radians(2 * X["psi"])) * inv_g
    mean, variance, noise, *lengths = hybrid.shared_discrepancy.hyperparameters.iloc[0]
    standardised = [(mean - residuals.mean()) / residuals.std(ddof=0), variance / residuals.var(ddof=0)]
    weights = (np.ptp(X.to_numpy(), axis=0) / lengths) ** 2 / 2
    assert [*standardised, *weights] == pytest.approx([-0.254, 2.099, 1.388, 0.752], rel=0.005)
    assert noise / variance == pytest.approx(1e-6, rel=0.01)


def test_known_noise_and_normal_priors_give_bayesian_linear_regression():
    priors = {"a": st.norm(1, 0.05), "b": st.Normal(mu=0, sigma=2)}
    options = {"priors": priors, "discrepancy": False, "noise_sd": 0.1, "seed": 0}
    hybrid = bo.calibrate(lambda x, a, b: a * x + b, LINE, SLOPE, **options)
    design = np.column_stack([LINE["x"], np.ones(10)])
    covariance = np.linalg.inv(design.T @ design / 0.01 + np.diag([400, 0.25]))
    mean = covariance @ (design.T @ SLOPE["y"] / 0.01 + [400, 0])
    assert_follows(hybrid.draws["a"], st.norm(mean[0], covariance[0, 0] ** 0.5).cdf)
    prediction = hybrid.predict({"x": [3.0]})
    assert prediction.mean.iloc[0, 0] == pytest.approx(mean @ [3, 1], abs=0.01)
    assert prediction.std.iloc[0, 0] ** 2 == pytest.approx(covariance @ [3, 1] @ [3, 1] + 0.01, rel=0.06)


def test_replicates_reveal_the_noise_but_copied_rows_do_not():
    x = pd.concat([X] * 8, ignore_index=True)
    copied = pd.concat([Y] * 8, ignore_index=True)
    replicated = calibrate_shots(x, copied + np.random.default_rng(0).normal(0, 2, (48, 1)))
    assert replicated.draws["noise_sd[y]"].quantile([0.05, 0.95]).tolist() == pytest.approx(
        [1.6, 2.3], abs=0.3
    )
    pd.testing.assert_frame_equal(calibrate_shots(x, copied).draws, calibrate_shots().draws, rtol=1e-3)


def test_a_positive_output_is_the_plain_model_of_its_logarithm():
    options = {"priors": {"a": (1, 3)}, "discrepancy": False, "noise_sd": 0.05, "seed": 0}
    positive = bo.calibrate(lambda x, a: a * x, LINE, SLOPE, positive="y", **options)
    logs = bo.calibrate(lambda x, a: pyo.log(a * x), LINE, np.log(SLOPE), **options)
    new = {"x": [0.05, 1.5]}
    for own, other in zip(positive.predict(new).interval(0.9), logs.predict(new).interval(0.9), strict=True):
        np.testing.assert_allclose(np.log(own), other, atol=0.003)


def test_a_positive_outputs_mean_is_not_ruled_by_a_few_draws():
    poor = {"glass_box": lambda psi, inv_g: inv_g * psi, "priors": {"inv_g": (0, 50)}, "positive": True}
    predictions = [calibrate_shots(seed=seed, **poor).predict({"v0": [45], "psi": [70]}) for seed in (0, 1)]
    first, second = (prediction.mean.iloc[0, 0] for prediction in predictions)
    assert first == pytest.approx(second, rel=0.1)
    assert first < predictions[0].quantile(0.9).iloc[0, 0]


@settings(derandomize=True, max_examples=4, deadline=None)
@given(*[strategy.integers(-9, 9)] * 3)
def test_units_do_not_change_the_answer(a, b, c):
    speed, length, parameter = 10.0**a, 10.0**b, 10.0**c
    scaled = calibrate_shots(
        X * [speed, 1],
        Y * length,
        lambda v0, psi, inv_g: length * shot(v0 / speed, psi, inv_g / parameter),
        priors={"inv_g": (0.001 * parameter, parameter)},
    )
    expected = calibrate_shots().draws * [parameter, speed, 1, length, length]
    np.testing.assert_allclose(scaled.draws.mean(), expected.mean(), rtol=1e-3)


def test_two_modes_get_their_right_shares():
    prior = st.norm(0.5, 1.5)
    draws = bo.calibrate(lambda x, a: a**2 * x, LINE, SLOPE, priors={"a": prior}, seed=0).draws
    low, high = prior.pdf([-(2**0.5), 2**0.5])
    assert (draws["a"] < 0).mean() == pytest.approx(low / (low + high), abs=0.03)


@pytest.mark.parametrize("y", [SLOPE, 2 * LINE.set_axis(["y"], axis=1)], ids=["noisy", "perfect"])
def test_a_product_of_parameters_is_followed_to_the_ends_of_its_ridge(y):
    hybrid = bo.calibrate(lambda x, a, b: a * b * x, LINE, y, priors={"a": (0.1, 10), "b": (0.1, 10)}, seed=0)
    assert hybrid.diagnostics.sampler == "importance"
    assert_follows(hybrid.draws["a"], st.loguniform(0.2, 10).cdf)


def test_a_sum_of_parameters_is_followed_to_the_ends_of_its_ridge():
    priors = {"a": (-10, 10), "b": (-10, 10)}
    hybrid = bo.calibrate(lambda x, a, b: (a + b) * x, LINE, SLOPE, priors=priors, seed=0)
    assert_follows(hybrid.draws["a"], st.uniform(-8, 18).cdf)


def test_arrhenius_parameters_match_a_closed_form():
    T = np.linspace(300, 340, 10)
    k = 1e9 * np.exp(-7e4 / 8.314 / T + 0.05 * NOISE)
    hybrid = bo.calibrate(
        lambda T, A, E: A * pyo.exp(-E / 8.314 / T),
        {"T": T},
        {"k": k},
        priors={"A": st.loguniform(1, 1e15), "E": (1e4, 2e5)},
        discrepancy=False,
        positive=True,
        noise_sd=0.05,
        seed=0,
    )
    design = np.column_stack([np.ones(10), -1 / 8.314 / T])
    sd = 0.05 * np.linalg.inv(design.T @ design)[1, 1] ** 0.5
    assert_follows(hybrid.draws["E"], st.norm(np.linalg.lstsq(design, np.log(k))[0][1], sd).cdf)


def test_parameters_with_no_glass_box_value_are_excluded_and_counted():
    options = {"priors": {"a": (0, 2)}, "discrepancy": False, "noise_sd": 0.5, "seed": 0}
    hybrid = bo.calibrate(lambda x, a: (2 + pyo.sqrt(a - 1)) * x, LINE, SLOPE, **options)
    grid = np.linspace(1, 2, 20_001)
    misfit = SLOPE["y"].to_numpy() - np.outer(2 + np.sqrt(grid - 1), LINE["x"])
    assert_follows(hybrid.draws["a"], grid_cdf(grid, -2 * np.sum(misfit**2, axis=1)))
    assert "had no value for" in repr(hybrid)


@pytest.mark.parametrize("discrepancy", [True, False])
def test_a_perfect_fit_recovers_the_parameters(discrepancy):
    options = {"priors": {"a": (0, 10), "b": (-5, 5)}, "discrepancy": discrepancy, "seed": 0}
    hybrid = bo.calibrate(lambda x, a, b: a * x + b, LINE, {"y": 2 * LINE["x"] + 1}, **options)
    np.testing.assert_allclose(hybrid.draws[["a", "b"]], np.tile([2, 1], (4000, 1)), rtol=1e-3)


@pytest.mark.parametrize("rows", [1, 2])
def test_no_more_rows_than_parameters_leave_wide_intervals(rows):
    options = {"priors": {"a": (0, 10), "b": (-5, 5)}, "input_bounds": {"x": (0, 1)}, "seed": 0}
    hybrid = bo.calibrate(lambda x, a, b: a * x + b, LINE[::9][:rows], SLOPE[::9][:rows], **options)
    assert hybrid.predict({"x": [0.5]}, noise=False).std.iloc[0, 0] > 0.2


def test_shared_hyperparameters_give_generalised_least_squares():
    hybrid = calibrate_shots(hyperparameters="shared")
    whiten = hybrid.residual_model.whitening.factors[0][0, 0]
    order = np.argsort(X["v0"])
    design = whiten @ (X["v0"] ** 2 * np.sin(np.radians(2 * X["psi"])))[order]
    best = design @ whiten @ Y["y"][order] / (design @ design)
    assert_follows(hybrid.draws["inv_g"], st.norm(best, (design @ design) ** -0.5).cdf)
    assert hybrid.gaussians(X.to_numpy()).model_covariance.shape == (1, 6, 1, 1)


def test_a_seed_repeats_and_nothing_else_is_touched(capfd, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    state = np.random.get_state()[1].copy()
    first = calibrate_shots(units={"v0": pyo.units.m / pyo.units.s})
    pd.testing.assert_frame_equal(
        pickle.loads(pickle.dumps(first)).predict(X).std, calibrate_shots().predict(X).std
    )
    assert first.signature.units == {"v0": "meter/second"}
    assert (np.random.get_state()[1] == state).all()
    assert capfd.readouterr() == ("", "")
    assert not list(tmp_path.iterdir())
