"""Quadrature and posterior compression."""

import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

import bhmopt as bo
from bhmopt.scenarios.compression import compress, reweight, thin
from bhmopt.scenarios.quadrature import sparse_grid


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
