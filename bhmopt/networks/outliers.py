"""Telling a wild value from a response that really changes: its neighbours do not share its error."""

import numpy as np
import pandas as pd
from scipy.spatial import KDTree

from bhmopt.data.cells import is_code
from bhmopt.predictors.signature import Signature

# With one row in twenty wild, four of a row's eight neighbours are so by chance once in 2,700.
NEIGHBOURS, _WITNESSES = 8, 4
# Of eight normal errors the fourth largest is about 0.8 σ, so this seldom excuses an error of 5 σ.
_TIMES_LARGER = 3.5


def without_negative_codes(Y: pd.DataFrame) -> pd.DataFrame:
    return Y.mask((Y < 0) & is_code(Y.to_numpy()))


def linked_with_codes(signature: Signature, Y: pd.DataFrame) -> np.ndarray:
    """`Y` on the scale that is fitted. A negative code has no logarithm, so it stays, to be found wild."""
    readings = without_negative_codes(Y)
    return np.where(readings.isna(), Y, signature.linked(readings))


def unshared(size: np.ndarray, doubtful: np.ndarray, z: np.ndarray, sequential: bool) -> np.ndarray:
    """Which rows have a `doubtful` error whose `size` (rows, outputs) their neighbours do not come near.

    Neighbours are the nearest rows in `z` and, if the rows are `sequential`, those before and after.
    """
    wild = np.asarray(doubtful.any(axis=1))
    rows, count = np.flatnonzero(wild), min(NEIGHBOURS + 1, len(z))
    if count <= _WITNESSES or not len(rows):
        return wild
    groups = [KDTree(z).query(z[rows], count)[1]]
    if sequential:
        groups.append(np.clip(rows - count // 2, 0, len(z) - count)[:, None] + np.arange(count))
    others = [size[group] * (group != rows[:, None])[..., None] for group in groups]
    shared = np.sort(others, axis=2)[:, :, -_WITNESSES].max(axis=0)
    wild[rows] = (doubtful[rows] & (size[rows] > _TIMES_LARGER * shared)).any(axis=1)
    return wild
