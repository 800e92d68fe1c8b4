"""From the controller's options to its estimator."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from bhmopt.checks import deviations, real_number
from bhmopt.control.estimation.horizon import MovingHorizonEstimator
from bhmopt.control.estimation.kalman import Estimator
from bhmopt.control.estimation.plant import LEAST_PROCESS_SHARE
from bhmopt.control.estimation.splitting import split_noise
from bhmopt.control.features import Features
from bhmopt.dynamics.noise import NoiseModel
from bhmopt.dynamics.system import System
from bhmopt.errors import ModelError, listing
from bhmopt.predictors.base import Predictor

#: A bias that drifts is followed within about ten steps, and adds only 5% to the variance of the errors.
BIAS_GAIN = 0.1
KINDS = {"ekf": Estimator, "mhe": MovingHorizonEstimator}


def build_estimator(
    system: System,
    predictor: Predictor | None = None,
    features: Features | None = None,
    *,
    noise: NoiseModel | None = None,
    kind: str = "ekf",
    sensor_noise: Mapping[str, float] | None = None,
    process_noise: Mapping[str, float] | None = None,
    bias_gain: float | None = None,
    offset_free: bool | None = None,
    widen: bool = True,
    split: bool = True,
    gate: bool = True,
) -> Estimator:
    """The estimator for a `system` with a `predictor` of its mismatch, with a learned `noise`, or alone.

    `split=False` takes all of a predictor's noise for process noise. `gate=False` believes every reading,
    and looks for no jumps. `bias_gain=0` leaves out the bias.
    """
    if not isinstance(kind, str) or kind not in KINDS:
        raise ModelError(f"estimator must be one of {listing(KINDS)}, not {kind!r}.")
    sensor = _sensor_variance(system, sensor_noise, noise)
    process = None if noise is None else noise.process
    if process_noise is not None:
        stated = np.diag(deviations(process_noise, list(system.states), "process_noise") ** 2)
        process = stated if process is None else process + stated
    exact = (
        predictor is None and not np.nansum(sensor) and (process is None or not process.any()) and not noise
    )
    if bias_gain is None:
        gain = BIAS_GAIN * (predictor is not None if offset_free is None else bool(offset_free))
        has_bias = gain > 0 or (offset_free is None and not exact)
    else:
        gain = real_number(bias_gain, "bias_gain", least=0, most=1)
        has_bias = gain > 0
    outputs = predictor.outputs if predictor else list(system.states if system.B_d is None else system.B_d)
    estimator = KINDS[kind](
        system=system,
        predictor=predictor,
        features=features or Features.of(system, predictor.inputs if predictor else []),
        matrix=system.mismatch_matrix(outputs),
        noise=noise,
        sensor_variance=np.nan_to_num(sensor),
        bias_gain=gain,
        other_variance=np.zeros(len(outputs)),
        process=None if exact else process,
        bias_noise=None,
        exact=exact,
        gate=gate and not exact,
        follow_jumps=gate and (has_bias or not exact),
        has_bias=has_bias,
        widen=widen,
    )
    if predictor is not None:
        _share_out(estimator, predictor, np.isnan(sensor), split)
    return estimator


def _sensor_variance(system: System, given: Any, noise: NoiseModel | None) -> np.ndarray:
    """By measurement, and NaN where nobody has said. A sensor may go by its state's name."""
    names = system.measurements
    named = system.by_sensor({} if given is None else given, "sensor_noise")
    default = np.nan if noise is None else noise.sensor
    return np.where([name in named for name in names], deviations(named, names, "sensor_noise"), default) ** 2


def _share_out(estimator: Estimator, predictor: Predictor, unstated: np.ndarray, split: bool) -> None:
    """Divide the predictor's noise among the sensors, the biases and the states, amid its training data."""
    system, features, matrix = estimator.system, estimator.features, estimator.matrix
    states, inverse, sensed = len(matrix), np.linalg.pinv(matrix), estimator.sensed
    values, bounds = system.typical, predictor.signature.data_bounds
    for name, column in zip(predictor.inputs, features.columns, strict=True):
        values[column] = np.mean(bounds.get(name, values[column]))
    record = np.tile(values, (features.depth + 1, 1))
    with np.errstate(all="ignore"):
        total = np.nan_to_num(predictor.linearize(features.latest(record)[None]).noise_covariance[0])
        mean = np.append(values[:states], estimator.resting[states:])
        step = estimator.step(mean, record, np.zeros((estimator.size, estimator.size)))
    slopes, variance = np.nan_to_num(step.slopes[:states, :states]), np.diagonal(total).clip(1e-300)
    scores = predictor.ordered_scores if split else ()
    shares = split_noise(np.asarray(scores), np.diagonal(inverse @ slopes @ matrix))

    direct = sensed >= 0
    if system.B_d is None:
        found = (matrix @ (shares.sensor * variance))[sensed]
        estimator.sensor_variance = np.where(unstated & direct, found, estimator.sensor_variance)
    by_state = np.zeros(states)
    by_state[sensed[direct]] = estimator.sensor_variance[direct]
    lasting = shares.disturbance * estimator.has_bias
    estimator.other_variance = (inverse**2 + (inverse @ slopes) ** 2) @ by_state + lasting * variance
    white = (1 - estimator.other_variance / variance).clip(LEAST_PROCESS_SHARE)
    # With exact readings, these make the bias a moving average of the errors, with that gain.
    gain = estimator.bias_gain
    first, walk = np.sqrt([gain * white + lasting, gain**2 * white + shares.drift * estimator.has_bias])
    estimator.bias_noise = np.outer(first, first) * total, np.outer(walk, walk) * total, white * variance
    if estimator.process is None:
        estimator.process = np.zeros((states, states))
