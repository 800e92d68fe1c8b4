"""A plant at rest."""

from collections.abc import Callable

import numpy as np
from scipy.optimize import approx_fprime, least_squares

from bhmopt.dynamics.model import DynamicModel
from bhmopt.dynamics.scales import first_positive

# Against the residuals of being at rest: the readings must hold, and the guess only breaks ties.
_READING_WEIGHT = 100.0
_GUESS_WEIGHT = 1e-5


def steady_state(
    system: DynamicModel,
    guess: np.ndarray,
    free: np.ndarray,
    *,
    limits: np.ndarray,
    sizes: np.ndarray,
    resting: np.ndarray | None = None,
    readings: np.ndarray | None = None,
    mismatch: Callable[[np.ndarray], np.ndarray] | None = None,
    frozen: bool = False,
) -> np.ndarray:
    """`guess` (names,) with its `free` columns as near to a steady state as the `readings` allow.

    `limits` (2, columns) and `sizes` cover the states, and the inputs if any is free. Only the `resting`
    states need be steady: by default, all. `mismatch(values)` is added to each step. A reading may be NaN.
    Steady means unchanged by a step or, if the other states are `frozen`, that the rates vanish.
    The `guess` comes back if the model has no value there.
    """
    system = system.undelayed
    resting = np.arange(len(system.states)) if resting is None else resting
    readings = np.full(len(system.measurements), np.nan) if readings is None else readings
    read = np.isfinite(readings)
    identity = np.eye(len(guess))

    def placed(x: np.ndarray) -> np.ndarray:
        values = guess.copy()
        values[free] = x
        return values

    def drift(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        (change,), (slopes,) = (system.rates if frozen else system.linearize)(values[None])
        if mismatch is not None:
            change += mismatch(values)
            slopes[:, free] += approx_fprime(values[free], lambda x: mismatch(placed(x)), 1e-7 * sizes[free])
        if frozen and system.continuous:
            return change[resting], slopes[resting]
        return change[resting] - values[resting], slopes[resting] - identity[resting]

    # A rate has no natural size but the one that it starts with.
    drift_sizes = first_positive(np.abs(drift(guess)[0])) if frozen else sizes[resting]
    reading_sizes = first_positive(np.abs(system.measure(guess[None])[1][0, read, : len(sizes)]) @ sizes)
    weights = np.concatenate([1 / drift_sizes, _READING_WEIGHT / reading_sizes, _GUESS_WEIGHT / sizes[free]])

    def residuals(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        change, slopes = drift(placed(x))
        (measured,), (readout,) = system.measure(placed(x)[None])
        errors = np.concatenate([change, (measured - readings)[read], x - guess[free]])
        jacobian = np.vstack([slopes, readout[read], identity[free]])
        return errors * weights, jacobian[:, free] * weights[:, None]

    lower, upper = limits[:, free]
    first = guess[free].clip(lower, upper)
    if (
        not len(free)
        or (lower >= upper).any()
        or not all(np.isfinite(part).all() for part in residuals(first))
    ):
        return guess
    fit = least_squares(
        lambda x: residuals(x)[0],
        first,
        lambda x: np.nan_to_num(residuals(x)[1]),
        bounds=(lower, upper),
        x_scale=sizes[free],
        gtol=1e-14,
        max_nfev=40,
    )
    return placed(fit.x)
