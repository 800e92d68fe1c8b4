"""What to believe before the first reading, and how noisy to take a plant whose noise nobody stated."""

import numpy as np
from scipy.linalg import qr

from bhmopt.control.estimation.hypotheses import GATE
from bhmopt.control.estimation.plant import AugmentedPlant
from bhmopt.dynamics.scales import first_positive, reach, step_response
from bhmopt.dynamics.steady import steady_state
from bhmopt.dynamics.system import System

# A state that the user gives is trusted to this share of its `reach`.
_GIVEN_SHARE = 0.03
# A first reading this share of its reach from the model's own start shows a plant that is running.
_RUNNING = 0.5
# The trial runs that show where a running plant may be: how many, and for how many steps.
_TRIALS, _TRIAL_STEPS = 24, 100
# A variance this many times a sensor's leaves the first reading as it is, to six digits.
_DIFFUSE = 1e6
# Unstated process noise as a share of a sensor's, which averages about three readings. With exact sensors
# only its proportions matter, and it is a share of the inputs' reach.
_SHARE_OF_SENSOR, _SHARE_OF_REACH = 0.3, 1e-3


def first_states(
    plant: AugmentedPlant,
    mean: np.ndarray,
    covariance: np.ndarray,
    given: np.ndarray,
    readings: np.ndarray,
    values: np.ndarray,
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """The mean and covariance that the first `readings` correct, the `values` there, and the inputs' reach.

    They are the model's own as far as the readings agree with its start, and else those of a running plant.
    `given` has the states that the user knows, and NaN for the others.
    """
    system, size, sensed = plant.system.undelayed, len(given), plant.sensed
    mean, covariance, values = mean.copy(), covariance.copy(), plant.values_at(mean, values)
    told, read = ~np.isnan(given), (sensed >= 0) & ~np.isnan(readings)
    hidden = ~told & ~np.isin(np.arange(size), sensed[read])
    stated = np.isin(list(system.states), system.known_starts) | (plant.noise is not None)

    # Only a reading that the model's start predicts can speak against it.
    predicted, slopes = plant.readout(mean, values)
    telling = ~np.isnan(readings - predicted) & ~slopes[:, :size][:, ~(stated | told)].any(axis=1)
    squares = (readings - predicted)[telling] ** 2
    slopes = slopes[telling]
    noise = plant.sensor_variance[telling]
    allowed = (GATE / 2) ** 2 * (np.diagonal(slopes @ covariance @ slopes.T) + noise)
    learned = ~told & (plant.noise is not None and not (squares > allowed).any())
    # A learned start may allow any first reading, though its hidden states are those of a plant switched off.
    distances = first_positive(_RUNNING * np.abs(slopes[:, :size]) @ reach(system, values))
    running = min(((squares - (GATE / 2) ** 2 * noise) / distances**2).max(initial=0.0), 1.0)
    if plant.noise is not None and not learned.any():
        running = 1.0

    def rested(kept: np.ndarray) -> np.ndarray:
        known = np.where(kept, mean[:size], np.nan)
        known[sensed[read]] = readings[read]
        return at_rest(plant, np.append(np.where(told, given, known), values[size:]), readings)

    values = rested(stated)
    values[:size] = np.where(learned, mean[:size], values[:size])
    shift, spread = np.zeros(size), None
    if running and (hidden & stated).any():
        states, spread = _while_running(plant, values, rested(told), readings)
        shift = (states - values[:size]) * hidden
    values[:size] += running * shift
    mean[:size], sizes = values[:size], reach(system, values)

    variances = np.where(told, _GIVEN_SHARE * sizes, sizes) ** 2
    if spread is not None:
        variances = np.where(hidden, spread, variances)
    variances *= np.where(learned, running * hidden, 1.0)
    diffuse = read & ~(learned | told)[sensed]
    variances[sensed[diffuse]] += _DIFFUSE * plant.sensor_variance[diffuse]
    replaced = np.flatnonzero(~learned)
    covariance[replaced], covariance[:, replaced] = 0.0, 0.0
    covariance[:size, :size] += np.diag(variances + running * (1 - running) * shift**2)
    return mean, covariance, values, sizes


def _while_running(
    plant: AugmentedPlant, start: np.ndarray, rest: np.ndarray, readings: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The states' mean and variance, if the plant is as likely to be on the move as to be near `rest`.

    On the move, the states follow from the `readings` as they do in trial runs from the model's `start`.
    """
    size, read = len(plant.system.states), np.isfinite(readings)
    settled = rest[:size], reach(plant.system.undelayed, rest) ** 2
    visited = _trial_runs(plant.system.undelayed, start)
    if len(visited) < _TRIAL_STEPS:
        return settled
    joint = np.hstack([visited[:, :size], plant.system.measure(visited)[0][:, read]])
    centre, covariance = joint.mean(axis=0), np.cov(joint.T)
    of_readings = covariance[size:, size:] + np.diag(plant.sensor_variance[read])
    if not np.isfinite(of_readings).all():
        return settled
    std = first_positive(np.sqrt(np.diagonal(of_readings)))
    inverse = np.linalg.pinv(of_readings / std / std[:, None], hermitian=True) / std / std[:, None]
    error, gain = readings[read] - centre[size:], covariance[:size, size:] @ inverse
    if error @ inverse @ error > GATE**2:
        return settled
    moving = centre[:size] + gain @ error
    unexplained = np.diagonal(covariance[:size, :size] - gain @ covariance[size:, :size]).clip(0)
    return (moving + settled[0]) / 2, (unexplained + settled[1]) / 2 + (moving - settled[0]) ** 2 / 4


def _trial_runs(system: System, start: np.ndarray) -> np.ndarray:
    """The values (samples, names) reached from `start` as the inputs step about within their limits."""
    size, inputs = len(system.states), system.input_columns
    box, rng = system.bounds(system.inputs, start[inputs.stop :]), np.random.default_rng(0)
    if not np.isfinite(box).all():
        return np.zeros((0, len(start)))
    values, visited = np.tile(start, (_TRIALS, 1)), []
    chances = np.geomspace(1 / _TRIAL_STEPS, 0.3, _TRIALS)
    for step in range(_TRIAL_STEPS):
        moved = rng.random(_TRIALS) < (chances if step else 1)
        values[moved, inputs] = rng.uniform(box[0], box[1], (moved.sum(), box.shape[1]))
        values[:, :size] = system.advance(values)
        # A run that the model cannot follow starts again.
        lost = ~np.isfinite(values).all(axis=1)
        visited.append(values[~lost])
        values[lost, :size] = start[:size]
    return np.vstack(visited)


def at_rest(plant: AugmentedPlant, values: np.ndarray, readings: np.ndarray) -> np.ndarray:
    """`values` with the states that are NaN set as near to a steady state as the `readings` allow.

    The inputs that held the plant there are unknown too.
    """
    system = plant.system
    size = len(system.states)
    stop = system.input_columns.stop
    unknown = np.flatnonzero(np.isnan(values[:size]))
    guess = np.where(np.isfinite(values), values, system.typical)
    if not len(unknown):
        return guess
    limits = system.bounds(system.states | system.inputs, guess[stop:])
    sizes = first_positive(limits[1] - limits[0], np.abs(guess[:stop]))
    # A state may be outside an operating limit, though not far.
    limits[:, :size] += ~plant.natural_limits(guess) * np.outer([-1, 1], sizes[:size])
    free = np.append(unknown, np.arange(size, stop))
    return steady_state(system, guess, free, limits=limits, sizes=sizes, readings=readings)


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
    effects = np.nan_to_num(readout @ step_response(slopes, plant.matrix * sizes), posinf=0, neginf=0)
    effects /= first_positive(np.linalg.norm(effects, axis=1))[:, None]
    triangle, order = qr(effects, mode="r", pivoting=True)
    return np.isin(np.arange(len(sizes)), order[: np.sum(np.abs(np.diagonal(triangle)) > 1e-8)])
