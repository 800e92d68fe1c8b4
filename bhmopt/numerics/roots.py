"""The roots of many increasing functions of one variable."""

from collections.abc import Callable

import numpy as np

from bhmopt.numerics.iteration import iterate

_MOST_STEPS = 120
_TRUSTED_STEPS = 8  # after these, every other step halves the bracket, so that it must close

#: (x, positions of the functions) → their values there, and their slopes or None.
Gaps = Callable[[np.ndarray, np.ndarray], tuple[np.ndarray, np.ndarray | None]]


@np.errstate(all="ignore")
def bracketed_root(
    gaps: Gaps,
    guess: np.ndarray,
    *,
    tolerance: np.ndarray | float,
    resolution: np.ndarray | float,
    low: np.ndarray | float = -np.inf,
    high: np.ndarray | float = np.inf,
) -> np.ndarray:
    """By Newton's steps or, without slopes, by secants. NaN where the last value is not finite.

    A search ends at a value within `tolerance`, or in a bracket narrower than `resolution`. Where an end of
    the bracket is not known, x should be of about unit size. SciPy's `find_root` has no use for slopes, and
    takes 1.4 to 9 times as long on quantiles.
    """
    roots = np.array(guess, dtype=float)
    limits = (np.full(len(roots), limit) for limit in (low, high, tolerance, resolution))

    def step(iteration: int, rows: np.ndarray, *state: np.ndarray) -> tuple[np.ndarray, ...]:
        last_x, last_gap, low, high, tolerance, resolution = state
        x = roots[rows]
        gap, slope = gaps(x, rows)
        low = np.where(gap < 0, x, low)
        high = np.where(gap > 0, x, high)
        if slope is None:
            slope = (gap - last_gap) / (x - last_x) if iteration else np.maximum(np.abs(gap), 2)
        newton = x - gap / slope
        going = (np.abs(gap) > tolerance) & (high - low > resolution + np.abs(np.spacing(x)))
        bounded = np.isfinite(high - low)
        stride = 1 + np.abs(x)
        trusted = (low < newton) & (newton < high) & (bounded | (np.abs(newton - x) < stride))
        if iteration >= _TRUSTED_STEPS and iteration % 2 == 0:
            trusted &= ~going
        roots[rows] = newton
        if not trusted.all():
            cautious = np.where(bounded, (low + high) / 2, x - np.sign(gap) * stride)
            roots[rows] = np.select([trusted, going, np.isfinite(gap)], [newton, cautious, x], np.nan)
        return going, x, gap, low, high, tolerance, resolution

    iterate(step, _MOST_STEPS, roots, roots, *limits)
    return roots
