"""The peaks of a log density from many starts: screen them, ascend from them, and drop the twins."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from bhmopt.numerics.ascent import Derivatives, ascend


class Modes(NamedTuple):
    """Distinct peaks, highest first."""

    points: np.ndarray
    values: np.ndarray
    curvatures: np.ndarray


def screened(candidates: np.ndarray, values: np.ndarray, count: int) -> np.ndarray:
    """At most `count` candidates of finite value: the highest, and as many of the first for variety."""
    valid = np.flatnonzero(np.isfinite(values))
    highest = valid[np.argsort(-values[valid])]
    return candidates[np.union1d(highest[: count // 2], valid[: count // 2])]


def find_modes(
    derivatives: Callable[[np.ndarray], Derivatives], starts: np.ndarray, *, tolerance: float = 1e-3
) -> Modes:
    """The distinct peaks that `starts` lead to."""
    z, (values, _, curvatures) = ascend(lambda z, _: derivatives(z), starts, tolerance=tolerance, steps=100)
    kept: list[int] = []
    for i in np.argsort(-values)[: np.isfinite(values).sum()]:
        if not are_twins(z[i], z[kept], curvatures[kept]).any():
            kept.append(i)
    return Modes(z[kept], values[kept], curvatures[kept])


def are_twins(points: np.ndarray, peaks: np.ndarray, curvatures: np.ndarray) -> np.ndarray:
    """Whether each point lies within one standard deviation of its peak."""
    gaps = points - peaks
    return np.einsum("ni,nij,nj->n", gaps, curvatures, gaps) <= 1
