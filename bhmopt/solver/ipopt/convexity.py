"""Look for evidence that a Lagrangian is not convex. Finding none is no proof that it is."""

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import splu

from bhmopt.solver.ipopt.diagnostics import FirstDerivatives, OptimalityCheck

_NOISE = 1e-7  # what the multipliers of inactive constraints, which are not quite zero, can contribute


def seems_convex(
    check: OptimalityCheck, p: np.ndarray, points: list[np.ndarray], weight: float, multipliers: np.ndarray
) -> bool:
    """Test weight · f + multipliers · g, of order 1, at `points`, and from the first to each."""
    x, *others = points
    here = FirstDerivatives(check, x, p)
    for y in others:
        # A kink has no curvature to show, but the function can still fall below its tangent.
        there = FirstDerivatives(check, y, p)
        with np.errstate(all="ignore"):
            rises = np.nan_to_num(here.entries * (y - x)[check.columns])
            above_g = there.g - here.g - np.bincount(check.rows, rises, len(here.g))
            above_f = there.f - here.f - np.nansum(here.gradient * (y - x))
            if weight * above_f + multipliers @ above_g < -_NOISE:
                return False
    rows, columns = check.hessian_entries
    spans = np.where(x == others[0], 0.0, np.abs(x) + np.abs(others[0]))
    diagonal = np.arange(len(x))
    for at in points:
        entries = np.nan_to_num(check.hessian(at, p, weight, multipliers)[0], posinf=0.0, neginf=0.0)
        # The diagonal is added twice, with a little extra so that rounding does not sink a singular matrix.
        entries *= spans[rows] * spans[columns] * np.where(rows == columns, 0.5 + 1e-9, 1.0)
        if not entries.any():
            continue
        if not weight:
            # With no objective there is no scale, and the far tail of a bump is as concave as its flank.
            entries /= min(np.abs(entries).max(), 1.0)
        values = np.concatenate([entries, entries, np.full(len(x), _NOISE)])
        places = np.concatenate([rows, columns, diagonal]), np.concatenate([columns, rows, diagonal])
        try:
            # With pivots from the diagonal alone, their signs are those of the eigenvalues.
            factors = splu(sparse.csc_array((values, places)), "MMD_AT_PLUS_A", diag_pivot_thresh=0.0)
        except RuntimeError:  # a pivot of zero
            return False
        if (factors.U.diagonal() <= 0).any():
            return False
    return True
