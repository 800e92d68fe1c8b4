"""Rows that gather at operating points or along paths, found from their values and not from their order.

A row that is held out alone then has near neighbours that share its error, which a new row would not have.
"""

import numpy as np
from scipy.cluster.vq import kmeans, vq
from scipy.spatial import KDTree

from bhmopt.networks.holdout import BLOCK_MEMORIES, FOLDS

_SAMPLE = 300  # gives a median distance to a few per cent
_CHANCE_CROWDING = 2.0  # what independent inputs show
_SWITCH_LEVELS = 3  # an input with so few values is a switch or a category, and a new row repeats one of them
_MOST_NEIGHBOURHOODS = 200  # more would only slow the clustering: these leave gaps that are small already
_CLUSTERED_ROWS = 4000  # twenty to each of those


def neighbourhoods(z: np.ndarray) -> np.ndarray | None:
    """Each row's neighbourhood, numbered from 0, or None if the rows are spread as independent ones are."""
    z = z[:, [len(np.unique(column.round(9))) > _SWITCH_LEVELS for column in z.T]]
    crowding = _crowding(z) if z.size else 1.0
    if crowding <= _CHANCE_CROWDING:
        return None
    count = int(np.clip(len(z) / (BLOCK_MEMORIES * crowding), FOLDS, _MOST_NEIGHBOURHOODS))
    centres = kmeans(z[:: len(z) // _CLUSTERED_ROWS + 1], count, iter=1, rng=0)[0]
    labels = np.unique(vq(z, centres)[0], return_inverse=True)[1]
    return labels if labels.any() else None


def design_effect(errors: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """For each column of `errors`, how many rows count as one, since rows with one label share an error."""
    sums = np.transpose([np.bincount(labels, column) for column in errors.T])
    return np.maximum((sums**2).sum(axis=0) / ((errors**2).sum(axis=0) + 1e-24), 1)


def _crowding(z: np.ndarray) -> float:
    """How many rows lie nearer to a typical row than a new operating point does to any.

    New points are made by shuffling the inputs apart, or their principal components if that lands nearer.
    """
    tree, rng, inputs = KDTree(z), np.random.default_rng(0), z.shape[1]
    rows = np.resize(z[rng.permutation(len(z))[:_SAMPLE]], (_SAMPLE, inputs))
    principal = np.linalg.eigh(np.atleast_2d(np.cov(z, rowvar=False)))[1]
    new_points = (rng.permuted(rows @ axes, axis=0) @ axes.T for axes in (np.eye(inputs), principal))
    reach = min(np.median(tree.query(points)[0]) for points in new_points)
    # On a grid, a new row repeats an old one.
    return float(np.median(tree.query_ball_point(rows, reach, return_length=True))) if reach > 1e-9 else 1.0
