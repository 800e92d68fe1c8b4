"""Nodes and weights for integrating against a standard normal, and points that fill a box evenly."""

import itertools
import math
from functools import cache

import numpy as np
from scipy.special import roots_hermitenorm

from bhmopt.errors import LimitError

MAX_NODES = 5_000


@cache
def gauss_hermite(count: int) -> tuple[np.ndarray, np.ndarray]:
    """The rule with `count` nodes that is exact for polynomials of degree below 2 · count."""
    nodes, weights = roots_hermitenorm(count)
    return nodes, weights / weights.sum()


def sparse_grid_size(dimension: int, order: int) -> int:
    """The number of nodes of `sparse_grid`, before equal ones are merged."""
    return sum(math.comb(extra + 2 * dimension - 1, extra) for extra in _extras(dimension, order))


@cache
def sparse_grid(dimension: int, order: int) -> tuple[np.ndarray, np.ndarray]:
    """Smolyak's combination of Gauss–Hermite rules, exact for total degree below 2 · order.

    Nodes have the shape (nodes, dimension). Above one dimension some weights are negative.
    """
    if dimension == 0:
        return np.zeros((1, 0)), np.ones(1)
    if (size := sparse_grid_size(dimension, order)) > MAX_NODES:
        raise LimitError(
            f"Integrating over {dimension} outputs needs {size:,} nodes, and the limit is {MAX_NODES:,}. "
            "Split the function into a sum of risk measures of fewer outputs."
        )
    nodes: list[tuple[float, ...]] = []
    weights = []
    for extra in _extras(dimension, order):
        gap = order - 1 - extra
        coefficient = (-1) ** gap * math.comb(dimension - 1, gap)
        for axes in itertools.combinations_with_replacement(range(dimension), extra):
            rules = [gauss_hermite(1 + axes.count(axis)) for axis in range(dimension)]
            nodes += itertools.product(*(rule[0] for rule in rules))
            weights += [
                coefficient * math.prod(row) for row in itertools.product(*(rule[1] for rule in rules))
            ]
    distinct, owner = np.unique(np.array(nodes).round(14) + 0.0, axis=0, return_inverse=True)
    merged = np.bincount(owner.ravel(), weights)
    kept = np.abs(merged) > 1e-18
    return distinct[kept], merged[kept]


def _extras(dimension: int, order: int) -> range:
    return range(max(0, order - dimension), order)


def spread_points(count: int, dimension: int, *, shift: np.ndarray | float = 0.5) -> np.ndarray:
    """Points in the unit cube of which every leading run is evenly spread: an additive recurrence."""
    # SciPy's qmc would do, but importing scipy.stats takes several times as long as a small solve.
    ratio = 2.0
    for _ in range(40):
        ratio = (1 + ratio) ** (1 / (dimension + 1))
    return (shift + np.arange(count)[:, None] * ratio ** -np.arange(1.0, dimension + 1)) % 1


def stretched_points(count: int, dimension: int, margin: float = 0.05) -> np.ndarray:
    """`spread_points` with the share `margin` of each coordinate on each bound, where decisions often end."""
    return np.clip((1 + 2 * margin) * spread_points(count, dimension) - margin, 0, 1)
