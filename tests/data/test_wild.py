"""The verdict on readings, from their held-out errors."""

import numpy as np
import pytest

from bhmopt.data.cells import logger_codes
from bhmopt.data.wild import Screen
from bhmopt.gp.smoother import Smoother

X = np.linspace(0, 1, 40)


def verdict(changes, x=X, seed=0, time=None):
    errors = np.random.default_rng(seed).normal(0, 0.1, len(x))
    errors[list(changes)] += list(changes.values())
    return Screen(5 * x + errors, x[:, None], np.zeros(len(x), dtype=int), time).verdict(
        errors, np.ones(len(x))
    )


def test_normal_errors_are_sound():
    assert not any(verdict({}, seed=seed).odd.any() for seed in range(50))


def test_a_lone_reading_is_wild_and_likelier_to_be_real_at_an_edge():
    inner, outer = verdict({20: 3}), verdict({39: 3})
    assert np.flatnonzero(inner.wild).tolist() == [20]
    assert np.flatnonzero(outer.wild).tolist() == [39]
    assert 0.005 < inner.real[20] < 0.2 < 0.5 < outer.real[39]


def test_a_repeat_settles_it_either_way():
    x = np.append(X, X[20])
    assert not verdict({20: 3, 40: 3}, x).wild.any()
    assert verdict({20: 3}, x).real[20] < 1e-6


def test_neighbours_in_time_bear_each_other_out():
    x, shift = np.random.default_rng(0).permutation(X), dict.fromkeys(range(35, 40), 3)
    assert verdict(shift, x).wild.sum() == 5
    assert not verdict(shift, x, time=np.arange(40.0)).wild.any()


@pytest.mark.parametrize(
    ("others", "code", "count", "is_code"),
    [
        (np.linspace(200, 500, 90), 999, 30, True),
        (np.append(np.linspace(200, 500, 90), 4000), 999, 1, True),
        (np.linspace(0, 5000, 90), -99, 1, True),
        (np.linspace(500, 1500, 90), 999, 1, False),
        (np.linspace(-200, 50, 90), -99, 2, False),
        (np.linspace(10, 20, 90), 99, 1, False),
    ],
)
def test_a_code_is_told_from_a_reading(others, code, count, is_code):
    assert logger_codes(np.r_[others, np.nan, [code] * count]).sum() == count * is_code


def test_a_worse_runaway_leaves_more_doubt_and_other_faults_leave_less():
    doubts = [size * verdict({39: size}).real[39] for size in (3, 30, 45, 300, 3000)]
    assert doubts == sorted(doubts)
    assert verdict({39: 3000, 10: 50, 25: -4}).real[39] < verdict({39: 3000}).real[39] / 2


@pytest.mark.parametrize(
    ("rows", "seed", "are_zeros"), [(60, 4, True), (60, 5, True), (24, 1, False), (24, 5, False)]
)
def test_many_gross_faults_neither_hide_nor_vouch_for_each_other(rows, seed, are_zeros):
    rng = np.random.default_rng([seed, rows])
    x = rng.uniform(0, 1, (rows, 1 + seed % 2))
    y = 5 + np.sin(4 * x[:, 0]) * (1 + x[:, -1]) / 2 + rng.normal(0, 0.05, rows)
    faults = np.arange(rows // 6)
    y[faults] = 0 if are_zeros else y[faults] + [6, -5, 4, -2]
    screen = Screen(y, x, np.zeros(rows, dtype=int))
    wild = screen.settled(Smoother(screen, y, np.empty((rows, 0)), np.ones(rows))).wild
    assert np.flatnonzero(wild).tolist() == faults.tolist()
