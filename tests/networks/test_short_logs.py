"""Logs whose rows repeat their neighbours, and so hold only a few operating points."""

import numpy as np
import pandas as pd
import pytest
from scipy.signal import lfilter

import bhmopt as bo
from bhmopt.networks.holdout import Blocks
from bhmopt.networks.training.autocorrelation import input_memory, memory
from bhmopt.networks.training.neighbourhoods import design_effect, neighbourhoods
from models.plasma_jet_plant import generate_log, mismatch_data


def timed(X):
    return X.set_axis(pd.to_timedelta(X.index, unit="s"))


def held_log(rows, seed, hold=60):
    """A linear plant whose inputs are held, with an unmeasured disturbance that changes when they do."""
    rng = np.random.default_rng(seed)
    u, v, disturbance = rng.normal(size=(3, rows // hold + 1)).repeat(hold, axis=1)[:, :rows]
    state = lfilter([0.05], [1, -0.95], u - v)
    y = state + u + 0.3 * disturbance + rng.normal(0, 0.1, rows)
    return timed(pd.DataFrame({"state": state, "u": u, "v": v})), timed(pd.DataFrame({"y": y}))


def heater_log(power, seed):
    """A heater read through a lagging sensor, which the table does not show."""
    lagged = lfilter([0, 0.5], [1, -0.5], lfilter([0.05], [1, -0.94], power))
    T = lagged + np.random.default_rng(seed).normal(0, 0.1, len(power))
    X = pd.DataFrame({"T": T, "Q": power, "previous Q": np.r_[0, power[:-1]]})
    return timed(X[:-1]), timed(pd.DataFrame({"rise": np.diff(T)}))


def error_ratio(network, line, X, Y):
    errors = [((fit.predict(X).mean - Y) ** 2).mean() for fit in (network, line)]
    return (errors[0] / errors[1]).max() ** 0.5


@pytest.mark.parametrize("rho", [-0.5, 0.0, 0.5, 0.9])
def test_memory_matches_the_closed_form_of_an_autoregression(rho):
    series = lfilter([1], [1, -rho], np.random.default_rng(0).normal(size=100_000))
    assert memory(series[:, None])[0] == pytest.approx(max((1 + rho) / (1 - rho), 1), rel=0.1)


def test_sort_keys_and_constants_are_no_memory_and_hide_none():
    idle = np.c_[np.linspace(0, 1, 600), np.zeros(600)]
    z = held_log(600, seed=0)[0].to_numpy()
    assert input_memory(idle) == 1
    assert input_memory(np.c_[z, idle]) == input_memory(z) > 30


@pytest.mark.parametrize("rows", [400, 1200])
def test_a_short_log_is_held_out_in_unbroken_stretches(rows):
    folds = Blocks.consecutive(rows, memory=100).folds
    assert (np.sum(folds, axis=0) == 1).all()
    assert all((np.diff(np.flatnonzero(fold)) == 1).all() for fold in folds)


@pytest.mark.parametrize("seed", range(3))
def test_the_disturbances_of_a_few_operating_points_are_not_learned_as_curvature(seed, coverage):
    X, Y = held_log(6000, seed)
    network = bo.fit_bnn(X[:480], Y[:480], epochs=25)
    assert error_ratio(network, bo.fit_affine(X[:480], Y[:480]), X[480:], Y[480:]) <= 1.1
    assert coverage(network, X[480:], Y[480:]).y >= 0.8


def test_the_affine_fit_covers_after_a_few_operating_points(coverage):
    logs = (held_log(3000, seed) for seed in range(20))
    covered = [coverage(bo.fit_affine(X[:400], Y[:400]), X[400:], Y[400:]).y for X, Y in logs]
    assert 0.88 <= np.mean(covered) <= 0.98
    # Seven points leave three degrees of freedom, where an exact interval's tenth percentile is 0.70.
    assert np.quantile(covered, 0.1) >= 0.7


def test_a_log_with_no_time_is_named_and_still_covers(coverage):
    covered = []
    for seed in range(10):
        X, Y = (table.reset_index(drop=True) for table in held_log(3000, seed))
        line = bo.fit_affine(X[:400], Y[:400])
        assert any("pass time=" in finding for finding in line.findings)
        covered.append(coverage(line, X[400:], Y[400:]).y)
    assert 0.88 <= np.mean(covered) <= 0.98
    assert np.quantile(covered, 0.1) >= 0.7


def test_shuffled_rows_of_a_log_do_not_pass_their_disturbances_off_as_curvature(coverage):
    X, Y = (table.reset_index(drop=True) for table in held_log(4000, seed=3))
    rows = np.random.default_rng(0).permutation(1200)
    assert coverage(bo.fit_bnn(X.iloc[rows], Y.iloc[rows], epochs=15), X[1200:], Y[1200:]).y >= 0.85


@pytest.mark.parametrize("rows", [30, 3000])
@pytest.mark.parametrize("kind", ["uniform", "correlated", "fractions", "grid", "category"])
def test_independent_rows_form_no_neighbourhoods(kind, rows):
    rng = np.random.default_rng(0)
    z = {
        "uniform": rng.random((rows, 5)),
        "correlated": rng.normal(size=(rows, 3)) @ rng.normal(size=(3, 3)),
        "fractions": rng.dirichlet(np.ones(4), rows),
        "grid": np.indices((5, 6)).reshape(2, -1).T.repeat(rows // 30, axis=0) * 1.0,
        "category": np.c_[rng.random((rows, 2)), np.eye(3)[rng.integers(3, size=rows)]],
    }[kind]
    assert neighbourhoods(z) is None


def test_the_design_effect_of_shared_errors_matches_its_closed_form():
    rng, labels = np.random.default_rng(0), np.arange(40_000) // 10
    errors = rng.normal(size=(4000, 1))[labels] + rng.normal(size=(40_000, 1))
    assert design_effect(errors, labels) == pytest.approx([1 + 9 * 0.5], rel=0.05)


def test_fifty_rows_of_the_jet_give_honest_intervals(coverage):
    X, Y = mismatch_data(generate_log(450, seed=2))
    assert coverage(bo.fit_bnn(X[:50], Y[:50], time=range(50), epochs=300), X[50:], Y[50:]).min() >= 0.8


@pytest.mark.parametrize("seed", [0, 10])
def test_a_step_test_does_not_mislead_about_a_sine_test(seed, coverage):
    step, sine = heater_log(np.full(90, 50.0), seed), heater_log(50 + 50 * np.sin(np.arange(90) / 5), seed)
    network = bo.fit_bnn(*step, epochs=150)
    assert error_ratio(network, bo.fit_affine(*step), *sine) <= 1.1
    assert coverage(network, *sine).rise >= 0.8
