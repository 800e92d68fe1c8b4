"""Ways to split many rows, so that the work on them grows only in proportion, and how they lie."""

import math
from collections.abc import Sequence

import numpy as np
from scipy.spatial import KDTree

from bhmopt.gp.covariance import OutputRows

# Up to this many rows, one matrix costs little more than its blocks would.
_EXACT_ROWS = 225
# Matrices of twice this size are the largest whose cost is still mostly in their entries, not their factors.
_BLOCK = 45
# Further neighbourhoods would narrow the hyperparameters by less than changes a prediction.
_MOST_BLOCKS = 8
# The fewest rows of a run that show how its neighbouring rows go together.
_STRETCH = 5
_IN_LINE = 0.98  # the cosine of 11°, which one in eight of scattered points passes


def neighbourhoods(points: np.ndarray, runs: np.ndarray, count: int) -> list[np.ndarray]:
    """The positions of `points` in `count` compact groups of equal size.

    Each has a stretch of several similar runs, and so shows both how a run goes and how runs differ.
    """

    def split(positions: np.ndarray, count: int) -> list[np.ndarray]:
        if count == 1 or not len(positions):
            return [positions] * count
        _, run, sizes = np.unique(runs[positions], return_inverse=True, return_counts=True)
        own = points[positions]
        centres = np.column_stack([np.bincount(run, column) / sizes for column in own.T])[run]
        along = own[:, np.ptp(own - centres, axis=0).argmax()]
        if sizes.mean() >= 2 * _STRETCH:
            keys = [run, along]
        else:
            keys = [along, run, centres[:, np.ptp(centres, axis=0).argmax()]]
        order, cut = positions[np.lexsort(keys)], len(own) * (count // 2) // count
        return split(order[:cut], count // 2) + split(order[cut:], count - count // 2)

    return split(np.arange(len(points)), count)


def spread_out(points: np.ndarray, runs: np.ndarray, count: int) -> np.ndarray:
    """The positions of at most `count` of the distinct `points`, each as far as can be from those before."""
    chosen, nearest = [0], np.full(len(points), np.inf)
    while len(chosen) < min(count, len(points)):
        # Another run counts as half the inputs' range away.
        gaps = np.sum((points - points[chosen[-1]]) ** 2, axis=1) + (runs != runs[chosen[-1]]) / 4
        nearest = np.minimum(nearest, gaps)
        nearest[chosen[-1]] = -1
        chosen.append(int(nearest.argmax()))
    return np.array(chosen)


def sweep_share(points: np.ndarray, runs: np.ndarray) -> float:
    """The share of the distinct `points` in line with their two nearest in the run, as along a sweep."""
    if len(points) < 3:
        return 0.0
    points = np.column_stack([points / (np.ptp(points, axis=0) + 1e-300), 10 * runs])
    distances, nearest = KDTree(points).query(points, [2, 3])
    first, second = (points[nearest] - points[:, None]).swapaxes(0, 1)
    return float(np.mean(np.abs(np.sum(first * second, axis=1)) > _IN_LINE * distances.prod(axis=1)))


def independent_pieces(rows: OutputRows, residuals: np.ndarray) -> float:
    """Roughly how many independent values the `residuals` are worth.

    That is n (1 − ρ) / 2 for n rows spread over the data, whose neighbours have the correlation ρ.
    """
    points = rows.u / (np.ptp(rows.u, axis=0) + 1e-300)
    chosen = spread_out(points, rows.runs, _BLOCK)
    points, own = np.column_stack([points, 10 * rows.runs])[chosen], residuals[chosen]
    nearest = KDTree(points).query(points, [min(2, len(own))])[1][:, 0]
    return float(np.sum((own - own[nearest]) ** 2) / (4 * np.mean(own**2) + 1e-300))


def in_one_block(rows: Sequence[OutputRows]) -> np.ndarray:
    """The positions of each output's rows, padded with −1: (outputs, 1, rows)."""
    return _padded([np.arange(len(own.u)) for own in rows])[:, None]


def _padded(lists: Sequence[np.ndarray]) -> np.ndarray:
    size = max(map(len, lists))
    return np.array([np.pad(own, (0, size - len(own)), constant_values=-1) for own in lists])


def in_blocks(rows: Sequence[OutputRows]) -> tuple[np.ndarray, int]:
    """Each output's rows in each block, with −1 for none, and how many lead every block alike."""
    most = max(len(own.u) for own in rows)
    if most <= _EXACT_ROWS:
        return in_one_block(rows), 0
    count = min(math.ceil(most / _BLOCK) - 1, _MOST_BLOCKS)
    leading, local = [], []
    for own in rows:
        # Sorted by what they hold, so that the table's order of columns cannot matter.
        points = own.places.round(9)
        points = points[:, np.lexsort(np.sort(points, axis=0))]
        order = np.lexsort(points.T)
        leading.append(order[spread_out(points[order], own.runs[order], _BLOCK)])
        rest = order[~np.isin(order, leading[-1])]
        groups = neighbourhoods(points[rest], own.runs[rest], max(count, math.ceil(len(rest) / _BLOCK)))
        local += [rest[groups[i]] for i in np.linspace(0, len(groups) - 1, count).round().astype(int)]
    parts = np.repeat(_padded(leading), count, axis=0), _padded(local)
    return np.hstack(parts).reshape(len(rows), count, -1), _BLOCK
