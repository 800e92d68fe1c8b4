"""Where the inputs never went: along some directions, as under feedback, or between operating points."""

import re
from dataclasses import replace

import numpy as np
from scipy.spatial import KDTree

from bhmopt.learning.networks.last_layer import UNSEEN_SLOPE
from bhmopt.predictors.networks.layers import Clusters
from bhmopt.predictors.signature import Signature

# A direction's variance, as a share of one input's. Two inputs with a correlation ρ have one of 1 − ρ.
_THIN = 0.05  # from here, the inputs' own ranges no longer say where the data end
_TOO_THIN = 0.02  # from here, a sensor's noise may be all that moves
_EXACT = 1e-12
_SAMPLE = 1000  # gives the empty share to 1.5%
_EMPTY = (0.2, 0.5)  # independent inputs leave less than the first empty, and slow logs more than the second
_GAP_WEIGHT = 3.0  # an affine fit to a few operating points absorbs most of their errors, and so understates


def _directions(z: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The variances of `z` along its principal directions, and those as columns."""
    return np.linalg.eigh(np.atleast_2d(np.cov(z, rowvar=False, ddof=0)))


def without_idle_directions(z: np.ndarray, y: np.ndarray) -> np.ndarray:
    """`z` without movements so slight, as from rounding, that slopes along them would be noise alone."""
    variances, directions = _directions(z)
    moved = variances > _EXACT
    along = z @ directions[:, moved]
    slopes = along.T @ y / (len(z) * variances[moved, None])
    error = (y - along @ slopes).std(axis=0) / np.sqrt(len(z) * variances[moved, None])
    # Standardised slopes are seldom above 1, so an estimate that is less sure than that adds nothing.
    idle = (variances[moved] < _TOO_THIN) & (error > 1).any(axis=1) & (np.abs(slopes) < 4 * error).all(axis=1)
    return z - along[:, idle] @ directions[:, moved][:, idle].T


def thin_axes(z: np.ndarray, growth: np.ndarray) -> np.ndarray | None:
    """Axes (inputs, count) that measure the distance from the data along its thin directions.

    Their unit is the data's own spread there, but no slope grows less sure than one that was never seen.
    """
    variances, directions = _directions(z)
    thin = (variances > _EXACT) & (variances < _THIN)
    lengths = np.minimum(np.sqrt(1 / variances[thin] - 1 / _THIN), UNSEEN_SLOPE / max(growth.max(), _EXACT))
    return directions[:, thin] * lengths if thin.any() else None


def clusters_of(z: np.ndarray) -> Clusters | None:
    """Balls around the rows, if those leave much of their inputs' ranges empty, as a slow log's do.

    Rows that are held out at random have near neighbours, and so say nothing of the error in those gaps.
    """
    clusters, sample = Clusters.around(z, 1.0), z[:: len(z) // _SAMPLE + 1]
    # With few rows the centres are most of them, and a new row lies as far off as one does from the rest.
    spacing = np.quantile(KDTree(z).query(sample, 2)[0][:, 1], 0.9)
    clusters = replace(clusters, radius=max(clusters.radius, float(spacing)))
    mixed = np.random.default_rng(0).permuted(np.resize(sample, (_SAMPLE, z.shape[1])), axis=0)
    empty = np.mean(clusters.distance(mixed) > clusters.radius)
    weight = float(np.interp(empty, _EMPTY, (0, _GAP_WEIGHT)))
    return replace(clusters, weight=weight) if weight else None


def unexplored_directions(z: np.ndarray, signature: Signature) -> np.ndarray:
    """The directions (inputs, count) that a user should hear of."""
    columns = signature.indicator_columns
    # The indicators of one input add up to 1, and a slow signal is near its own past, in any data.
    distinct = np.array([level != 0 for _, _, level in columns])
    current = distinct & [not re.search(r"_lag\d+$", name) for name, _, _ in columns]
    for chosen, least in ((current, _TOO_THIN), (distinct, _EXACT)):
        if chosen.any():
            variances, directions = _directions(z[:, chosen])
            if variances[0] < least:
                return np.eye(len(columns))[:, chosen] @ directions[:, variances < least]
    return np.empty((len(columns), 0))
