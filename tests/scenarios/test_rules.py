"""Quadrature and posterior compression."""

import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

import bhmopt as bo
from bhmopt.numerics.compression import compress, even_subsample, keeping_moments, reweight, stratified, thin
from bhmopt.numerics.quadrature import sparse_grid


@settings(derandomize=True, max_examples=40, deadline=None)
@given(st.lists(st.integers(0, 4), min_size=1, max_size=3))
def test_a_sparse_grid_is_exact_up_to_its_degree(powers):
    nodes, weights = sparse_grid(len(powers), sum(powers) // 2 + 1)
    exact = math.prod(stats.norm.moment(power) for power in powers)
    assert weights @ np.prod(nodes**powers, axis=1) == pytest.approx(exact, abs=1e-9)


def test_too_large_a_grid_is_refused():
    with pytest.raises(bo.LimitError, match="80 outputs"):
        sparse_grid(80, 3)


def test_few_members_keep_the_moments_of_many():
    draws = np.random.default_rng(0).lognormal(0, 0.3, 5000)
    features = draws[:, None] ** np.arange(1, 6)
    features = features / features.mean(axis=0) - 1
    rows, weights = compress(features[:, 1:], features[:, :1], enough=lambda _, error: error < 1e-8, limit=50)
    assert len(rows) <= 6
    assert (weights > 0).all()
    np.testing.assert_allclose(weights @ features[rows], 0, atol=1e-7)


def test_thinning_keeps_the_tails_and_ignores_probes_with_no_value():
    draws = np.random.default_rng(0).standard_t(5, 100_000)
    responses = np.column_stack([draws, np.where(draws > 0, np.nan, draws), np.ones_like(draws)])
    kept, weights = thin(responses, np.full(len(draws), 1e-5), 2000)
    excess = np.maximum(draws - 4, 0)
    assert len(kept) <= 2001
    assert weights @ excess[kept] == pytest.approx(excess.mean(), rel=0.02)
    assert reweight(weights, draws[kept, None] - 0.1) @ draws[kept] == pytest.approx(0.1)


def test_a_few_members_keep_a_mixtures_moments():
    rng = np.random.default_rng(3)
    means = rng.normal(size=(2000, 3, 2)) * [1.0, 50.0]
    weights = rng.dirichlet(np.ones(2000))
    kept, shares = keeping_moments(means, [np.zeros((2, 2))], weights, tolerance=1e-3, limit=40)
    for point in range(3):
        whole = np.cov(means[:, point].T, aweights=weights, ddof=0)
        few = np.cov(means[kept, point].T, aweights=shares, ddof=0)
        assert np.diag(few) == pytest.approx(np.diag(whole), rel=3e-3)
    assert keeping_moments(means * np.nan, [np.zeros((2, 2))], weights, tolerance=1e-3, limit=40) is None


def test_plain_subsamples():
    weights = np.array([1.0, 2.0, 0.0, 4.0, 3.0])
    assert np.bincount(stratified(weights, 10)).tolist() == weights.tolist()
    kept, shares = even_subsample(weights, 3)
    assert (kept.tolist(), shares.tolist()) == ([0, 2, 4], [0.25, 0.0, 0.75])
    assert even_subsample(weights, 99)[0].tolist() == [0, 1, 2, 3, 4]
