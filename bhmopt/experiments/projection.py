"""The nearest designs that keep some limits, for many points at once."""

from collections.abc import Callable

import numpy as np

#: How far a limit may be broken, in units of its spread over the designs.
FEASIBLE = 1e-7
#: A limit outweighs any gap, and is aimed at from inside, so that a fraction does not round to below zero.
_LIMIT_WEIGHT, _INSIDE = 1e8, 1e-9
#: The finite-difference step, as a share of each range.
_STEP = 1e-5

#: Takes designs, as (..., points, decisions), to values, as (..., points, values).
OfDesigns = Callable[[np.ndarray], np.ndarray]


def slopes_of(function: OfDesigns, points: np.ndarray, spans: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Its values, and their change over each of the `spans` as (points, values, decisions)."""
    steps = np.vstack([0 * spans, np.diag(_STEP * spans)])
    values = function(points + steps[:, None])
    return values[0], np.nan_to_num(np.moveaxis(values[1:] - values[0], 0, -1) / _STEP)


def projected(
    points: np.ndarray, gaps: OfDesigns, limits: OfDesigns, box: np.ndarray, spans: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Move the points within `box` to where `gaps` are small and no limit is above zero. Also says which are.

    These are Gauss–Newton steps, in which a limit that was once broken is held as an equality. A decision
    whose span is zero stays as it is.
    """
    scales = np.where(spans > 0, spans, 1.0)

    def excess(designs: np.ndarray) -> np.ndarray:
        return np.concatenate([limits(designs), (box[0] - designs) / scales, (designs - box[1]) / scales], -1)

    is_held = np.zeros(excess(points).shape, dtype=bool)
    # A step can add a limit for each decision, and a curved one takes a few more.
    for _ in range(10 + len(spans)):
        gap, gap_slopes = slopes_of(gaps, points, spans)
        broken, limit_slopes = slopes_of(excess, points, spans)
        is_held |= broken > 0
        weights = _LIMIT_WEIGHT * is_held
        slopes = np.concatenate([gap_slopes, weights[..., None] * limit_slopes], axis=1)
        residuals = np.nan_to_num(np.hstack([gap, weights * (broken + _INSIDE)]))
        step = (np.linalg.pinv(slopes, 1e-13) @ residuals[..., None])[..., 0]
        length = np.abs(step).max(axis=1, keepdims=True, initial=0)
        if length.max() < _INSIDE / 10:
            break
        points = points - spans * step / np.maximum(length, 1.0)
    points = points.clip(*box)
    return points, np.asarray((limits(points) <= FEASIBLE).all(axis=1))
