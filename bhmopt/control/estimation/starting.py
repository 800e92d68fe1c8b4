"""What to believe before the first reading, and how noisy to take a plant whose noise nobody stated."""

import numpy as np
from scipy.linalg import qr

from bhmopt.control.estimation.plant import AugmentedPlant
from bhmopt.dynamics.system import System

# A hidden state may be as far from rest as the inputs can take it in this many steps: a short horizon.
_LOOKAHEAD = 10
#: A state that the user gives is trusted to this share of that distance.
GIVEN_SHARE = 0.03
# Unstated process noise as a share of a sensor's, which averages about three readings. With exact sensors
# only its proportions matter, and it is a share of the inputs' reach.
_SHARE_OF_SENSOR, _SHARE_OF_REACH = 0.3, 1e-3
# Against the residuals of being at rest: the readings must hold, and the typical values only break ties.
_READING_WEIGHT, _TYPICAL_WEIGHT = 100.0, 1e-5


def at_rest(system: System, values: np.ndarray, readings: np.ndarray) -> np.ndarray:
    """`values` with the states that are NaN set as near to a steady state as the `readings` allow.

    The inputs that held the plant there are unknown too.
    """
    size, stop = len(system.states), system.input_columns.stop
    unknown, start = np.isnan(values[:size]), np.where(np.isfinite(values), values, system.typical)
    if not unknown.any():
        return start
    from scipy.optimize import least_squares

    free, read = np.append(np.flatnonzero(unknown), np.arange(size, stop)), np.isfinite(readings)
    lower, upper = system.bounds(system.states | system.inputs, start[stop:])
    sizes = _first_positive(upper - lower, np.abs(start[:stop]))
    # A state may be outside an operating limit, though not far; zero is a physical limit.
    lower[:size], upper[:size] = (
        b[:size] + (b[:size] != 0) * s * sizes[:size] for b, s in ((lower, -1), (upper, 1))
    )
    weights = _READING_WEIGHT / _first_positive(
        np.abs(system.measure(start[None])[1][0, read, :stop]) @ sizes
    )

    def residuals(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        trial = start.copy()
        trial[free] = x
        (following, slopes), (measured, readout) = system.linearize(trial[None]), system.measure(trial[None])
        parts = [
            (following[0] - trial[:size], (slopes[0] - np.eye(size, len(trial)))[:, free], 1 / sizes[:size]),
            (measured[0, read] - readings[read], readout[0, read][:, free], weights),
            (x - start[free], np.eye(len(free)), _TYPICAL_WEIGHT / sizes[free]),
        ]
        return np.concatenate([r * w for r, _, w in parts]), np.vstack([j * w[:, None] for _, j, w in parts])

    guess = start[free].clip(lower[free], upper[free])
    if not all(np.isfinite(part).all() for part in residuals(guess)) or (lower >= upper).any():
        return start
    fit = least_squares(
        lambda x: residuals(x)[0],
        guess,
        lambda x: np.nan_to_num(residuals(x)[1]),
        bounds=(lower[free], upper[free]),
        x_scale=sizes[free],
        gtol=1e-14,
        max_nfev=40,
    )
    start[free] = fit.x
    return start


def reach(system: System, values: np.ndarray) -> np.ndarray:
    """How far the inputs can move each state from `values`; failing that, its own range or size."""
    size, inputs = len(system.states), system.input_columns
    widths = np.ptp(system.bounds(system.states | system.inputs, values[inputs.stop :]), axis=0)
    slopes = np.nan_to_num(system.linearize(values[None])[1][0], posinf=0, neginf=0)
    moves = slopes[:, inputs] * _first_positive(widths[inputs] / 2, np.abs(values[inputs]))
    uniform = widths[:size] / np.sqrt(12)
    moved = np.minimum(np.linalg.norm(_step_response(slopes[:, :size], moves), axis=1), uniform)
    return _first_positive(moved, uniform, np.abs(values[:size]))


def unstated_noise(plant: AugmentedPlant, readout: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Standard deviations of process noise in proportion to the states' `sizes`."""
    with np.errstate(all="ignore"):
        shares = _SHARE_OF_SENSOR * np.sqrt(plant.sensor_variance) / (np.abs(readout) @ sizes)
    shares = shares[np.isfinite(shares) & (shares > 0)]
    return sizes * (np.exp(np.log(shares).mean()) if len(shares) else _SHARE_OF_REACH)


def observable_biases(
    plant: AugmentedPlant, slopes: np.ndarray, readout: np.ndarray, sizes: np.ndarray
) -> np.ndarray:
    """Which biases, of these `sizes`, the sensors tell apart best. More would drift unseen for ever."""
    effects = np.nan_to_num(readout @ _step_response(slopes, plant.matrix * sizes), posinf=0, neginf=0)
    effects /= _first_positive(np.linalg.norm(effects, axis=1))[:, None]
    triangle, order = qr(effects, mode="r", pivoting=True)
    return np.isin(np.arange(len(sizes)), order[: np.sum(np.abs(np.diagonal(triangle)) > 1e-8)])


def _step_response(slopes: np.ndarray, moves: np.ndarray) -> np.ndarray:
    response = moves
    for _ in range(1, _LOOKAHEAD):
        response = slopes @ response + moves
    return response


def _first_positive(*candidates: np.ndarray) -> np.ndarray:
    return np.select([np.isfinite(c) & (c > 0) for c in candidates], candidates, 1.0)
