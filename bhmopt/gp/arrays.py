"""Arrays with a leading axis of members, or of sets of hyperparameters."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from scipy.linalg.lapack import dtrtri

from bhmopt.expressions import NUMBERS, Algebra

# Work arrays of this many numbers stay in the processor's cache.
_CACHE_ENTRIES = 40_000


def of_members(array: np.ndarray, members: Any) -> np.ndarray:
    """The rows of `array` for `members`, or its one row if they share it."""
    return array if members is None or len(array) == 1 else array[members]


def batches(count: int, entries_each: int) -> Iterator[slice]:
    """Slices of `count` items, each small enough to be worked on in the processor's cache."""
    size = max(1, _CACHE_ENTRIES // max(1, entries_each))
    return (slice(start, start + size) for start in range(0, count, size))


def invert_lower(factors: np.ndarray) -> np.ndarray:
    """Invert a stack of lower triangular matrices, in place."""
    for factor in factors:
        factor[...] = dtrtri(factor.T, lower=False, overwrite_c=True)[0].T
    return factors


def stacked(columns: Any, xp: Algebra = NUMBERS) -> np.ndarray:
    """One (members, points, outputs) array from a (members, points) array for each output."""
    return np.stack(np.broadcast_arrays(*columns), axis=-1, dtype=object if xp.symbolic else float)
