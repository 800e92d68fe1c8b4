"""Finding the wild rows of a table, before they can move a fit."""

import numpy as np
from scipy.spatial import KDTree
from scipy.special import stdtr
from scipy.stats import false_discovery_control

from bhmopt.data.cells import is_code
from bhmopt.data.tables import standardised
from bhmopt.networks.layers import HiddenLayers, Noise, mixture_at
from bhmopt.networks.outliers import unshared
from bhmopt.networks.training.last_layer import fit_last_layer

_FALSE_DISCOVERIES = 0.01  # so one clean table in a hundred has a row named
_TAIL = 0.15  # of the rows at either end of a column: three times the wild ones that a usable log has
_GAP = 4.0  # times the range of the values within it; even log-normal columns seldom have such a gap
# Shares of an output's spread, below which an error may be a fit's own: the pilot's, and a trained model's.
_LEAST_PILOT_ERROR, _LEAST_ERROR = 0.1, 0.02
_BEND = 9.0  # three standard deviations of an error that a line through few points understates threefold
_UNITS = 64  # enough for the few bends of a plant's response, and a fit takes milliseconds
_PILOT_ROWS = 4000  # sixty to a unit: more would not sharpen the pilot fit
_ROUNDS = 6  # each uncovers wild values about five times smaller than the last
_MISFIT = 6.0  # times its own variance: how wrong the pilot may be where it has few rows
_SCALE_PENALTY = 5.0  # in rows: it keeps the error's scale flat where few rows say otherwise


def screen(x: np.ndarray, y: np.ndarray, sequential: bool) -> tuple[np.ndarray, np.ndarray]:
    """The wild rows, and those of them that no better model of `y` could explain.

    A flexible pilot model is fitted without the rows that are in doubt, until those stay the same.
    """
    far_x, far_y = (np.column_stack([_beyond_a_gap(column) for column in table.T]) for table in (x, y))
    certain = _stuck(y, far_y) | np.any([_coded(column) for column in np.c_[x, y].T], axis=0)
    remote = far_x.any(axis=1)
    wild = certain | remote | far_y.any(axis=1)
    if 2 * wild.sum() > len(x):
        return np.zeros((2, len(x)), dtype=bool)  # type: ignore[return-value]
    z, y = (standardised(table, ~wild)[0].clip(-1e9, 1e9) for table in (x, y))
    if (remote & ~certain).any():
        certain |= remote & ~_real_excursions(z, y, far_x, ~wild)

    rng, judged = np.random.default_rng(0), ~(certain | remote)
    weights = rng.normal(0, z.shape[1] ** -0.5, (1, z.shape[1], _UNITS)) * np.geomspace(0.3, 2.5, _UNITS)
    pilot = HiddenLayers((weights,), (rng.normal(size=(1, 1, _UNITS)) * np.linalg.norm(weights, axis=1),))
    z, y, found = z[judged], y[judged], wild[judged]
    # In a small table a wild value bends the fit towards itself, so the worst rows start outside it.
    size = np.abs(_pilot_errors(pilot, z, y, ~found)[1])
    size = (size / (np.median(size, axis=0) + 1e-12)).max(axis=1)
    found = found | (size > max(np.quantile(size, 1 - _TAIL / 2), 3))
    for _ in range(_ROUNDS):
        before, found = (
            found,
            wild_errors(*_pilot_errors(pilot, z, y, ~found), z, y, sequential, _LEAST_PILOT_ERROR),
        )
        if (found == before).all():
            break
    wild = certain.copy()
    wild[judged] = found
    return wild, certain


def wild_errors(
    errors: np.ndarray,
    scores: np.ndarray,
    z: np.ndarray,
    y: np.ndarray,
    sequential: bool,
    least: float = _LEAST_ERROR,
) -> np.ndarray:
    """The rows whose held-out `errors` are wild. `scores` are those over their standard deviations."""
    size = np.abs(scores) + 1e-12
    # The noise may vary with the inputs, and a noisy region is not a wild one.
    features = Noise.features(z)
    features = features - features.mean(axis=0)
    typical = np.median(size, axis=0)
    logs = np.log(np.clip(size / typical, 0.3, 10))
    gram = features.T @ features + _SCALE_PENALTY * np.eye(features.shape[1])
    shape = np.exp(1.5 * features @ np.linalg.solve(gram, features.T @ logs))
    scale = np.maximum(_robust_scale(size / shape) * shape, _robust_scale(size))
    # Such a scale is about as sure as the standard deviation of half as many rows.
    chance = 2 * stdtr(len(z) / 2, -size / scale)
    doubtful = false_discovery_control(chance, axis=None).reshape(size.shape) < _FALSE_DISCOVERIES
    # One step of a coarse sensor is not wild, however seldom it takes one.
    step = [np.diff(np.unique(column), append=np.inf).min() for column in y.T]
    doubtful &= np.abs(errors) > 1.5 * np.array(step)
    if len(rows := np.flatnonzero(doubtful.any(axis=1))):
        doubtful[rows] &= np.abs(errors[rows]) > _own_error(errors, z, y, rows, least)
    wild = unshared(np.abs(errors), doubtful, z, sequential)
    return wild & ~_at_one_edge(wild, z)


def _own_error(
    errors: np.ndarray, z: np.ndarray, y: np.ndarray, rows: np.ndarray, least: float
) -> np.ndarray:
    """How large an error at each of `rows` may be the fit's own, since few other rows are near."""
    tree, ranks = KDTree(z), [2, min(5, len(z))]
    distance = tree.query(z[rows], ranks)[0]
    typical = np.median(tree.query(z[:: len(z) // 200 + 1], ranks)[0], axis=0)
    # Between rows, the error grows about as the cube of their spacing.
    share = np.clip(least * (distance[:, 1:] / (typical[1] + 1e-12)) ** 3, least, 1)
    # Away from them, it grows with the distance and with how far the response is from a straight line.
    design, fitted = np.delete(np.c_[z, np.ones(len(z))], rows, 0), np.delete(y - errors, rows, 0)
    curvature = _robust_scale(np.abs(fitted - design @ np.linalg.lstsq(design, fitted)[0]))
    away = _BEND * curvature * (distance[:, :1] - typical[0])
    return np.maximum(share * _robust_scale(np.abs(y - np.median(y, axis=0))), away)


def _at_one_edge(wild: np.ndarray, z: np.ndarray) -> np.ndarray:
    """The `wild` rows that lie side by side at the edge of the data, if most do: the response turns there."""
    radius = (z**2).sum(axis=1)
    outer, paired = wild & (radius > np.quantile(radius, 0.75)), np.zeros(len(z), dtype=bool)
    if outer.sum() > 1:
        paired[outer] = outer[KDTree(z).query(z[outer], 3)[1]].sum(axis=1) > 1
    return paired & (2 * paired.sum() > wild.sum())


def _robust_scale(size: np.ndarray) -> np.ndarray:
    """Each column's root mean square, without what lies beyond five medians: 3.4 σ, if it is normal."""
    inside = size <= 5 * np.median(size, axis=0)
    return np.sqrt((size**2 * inside).sum(axis=0) / inside.sum(axis=0))


def _pilot_errors(
    pilot: HiddenLayers, z: np.ndarray, y: np.ndarray, kept: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Each row's leave-one-out error, and that over its standard deviation, up to a factor."""
    rows = np.flatnonzero(kept)[:: kept.sum() // _PILOT_ROWS + 1]
    mean, variance = mixture_at(pilot, fit_last_layer(pilot, z[rows], y[rows]), z)
    errors = y - mean
    # The fitted rows' variances and squared residuals add up to n σ².
    leverage = variance / ((errors[rows] ** 2 + variance[rows]).mean(axis=0) + 1e-24)
    left = np.maximum(1 - leverage[rows], 0.01)
    errors[rows] /= left
    leverage[rows] /= left
    return errors, errors / np.sqrt(1 + _MISFIT * leverage)


def _beyond_a_gap(column: np.ndarray) -> np.ndarray:
    """The values that a wide gap parts from the bulk of the column."""
    values, tail = np.sort(column), max(int(_TAIL * len(column)), 1)
    far = np.zeros(len(column), dtype=bool)
    for sign, outward in ((1, values), (-1, -values[::-1])):
        within = outward[-tail - 1 : -1] - outward[tail]
        gaps = np.flatnonzero((np.diff(outward[-tail - 1 :]) > _GAP * within) & (within > 0))
        if len(gaps):
            far |= sign * column > outward[gaps[0] - tail - 1]
    return far


def _coded(column: np.ndarray) -> np.ndarray:
    """The codes for a missing reading that lie clearly outside the range of the readings."""
    codes = is_code(column)
    if codes.all() or not codes.any():
        return np.zeros(len(column), dtype=bool)
    low, high = column[~codes].min(), column[~codes].max()
    return codes & (np.abs(column - (low + high) / 2) > 0.75 * (high - low))


def _stuck(y: np.ndarray, far: np.ndarray) -> np.ndarray:
    """The rows with a far value that recurs exactly, as a failed sensor's does."""
    stuck = np.zeros(len(y), dtype=bool)
    for column, rows in zip(y.T, far.T, strict=True):
        values, counts = np.unique(column[rows], return_counts=True)
        # In a table of few distinct values, every value recurs.
        if 2 * len(np.unique(column)) > min(len(column), 100):
            stuck |= np.isin(column, values[counts > 1])
    return stuck


def _real_excursions(z: np.ndarray, y: np.ndarray, far: np.ndarray, bulk: np.ndarray) -> np.ndarray:
    """Rows with `far` inputs that the bulk's own slopes do not contradict, and that either moved an output
    or gather at one setting, as those of a step test do."""
    line = HiddenLayers()
    mean, variance = mixture_at(line, fit_last_layer(line, z[bulk], y[bulk]), z)
    consistent = ((y - mean) ** 2 <= 25 * (variance + (y - mean)[bulk].var(axis=0))).all(axis=1)
    gathered = np.ones(len(z), dtype=bool)
    for column, rows in zip(z.T, far.T, strict=True):
        values, reach = np.sort(column[rows]), np.ptp(column[bulk])
        near = np.searchsorted(values, column[rows] + reach) - np.searchsorted(values, column[rows] - reach)
        gathered[rows] &= near >= max(4, len(values) / 3)
    return consistent & (gathered | (np.abs(y) > 4).any(axis=1))
