"""Narrow the bounds of variables by what the linear constraints imply."""

from typing import Any

import numpy as np
from scipy import sparse

#: By how much a computed bound may miss a whole number, or cross the other bound.
_ROUNDING = 1e-6
_MOST_PASSES = 20  # bounds that narrow each other in a circle never settle


class Propagation:
    """The constraints `lower` ≤ `matrix` x ≤ `upper`, where the entries `integers` of x are whole."""

    def __init__(self, matrix: Any, lower: np.ndarray, upper: np.ndarray, integers: np.ndarray) -> None:
        # Each finite side becomes a row of the form a x ≤ limit.
        limits = np.concatenate([upper, -lower])
        finite = np.isfinite(limits)
        entries = sparse.vstack([matrix, -matrix], format="csr")[finite].tocoo()
        self._limits = limits[finite]
        self._rows, self._columns, self._slopes = entries.row, entries.col, entries.data
        self._integers = integers

    def narrowed(self, box: np.ndarray) -> np.ndarray | None:
        """The (lower, upper) bounds that `box` implies, or None if it holds no solution."""
        rows, columns, slopes = self._rows, self._columns, self._slopes
        rising = slopes > 0
        for _ in range(_MOST_PASSES):
            least = slopes * np.where(rising, box[0, columns], box[1, columns])
            endless = np.isinf(least)
            least[endless] = 0.0
            slack = self._limits - np.bincount(rows, least, len(self._limits))
            # An entry is limited only if all the other entries of its row have a least value.
            limited = np.bincount(rows, endless, len(self._limits))[rows] == endless
            implied = (slack[rows] + least) / slopes
            lower, upper = new = box.copy()
            np.maximum.at(lower, columns[limited & ~rising], implied[limited & ~rising])
            np.minimum.at(upper, columns[limited & rising], implied[limited & rising])
            lower[self._integers] = np.ceil(lower[self._integers] - _ROUNDING)
            upper[self._integers] = np.floor(upper[self._integers] + _ROUNDING)
            allowed = _ROUNDING * np.where(self._integers, 1.0, np.maximum(np.abs(upper), 1.0))
            if (lower - upper > allowed).any():
                return None
            crossed = lower > upper
            new[:, crossed] = np.clip(upper[crossed], *box[:, crossed])
            if (new == box).all():
                break
            box = new
        return box + 0.0  # no −0
