"""What the controller learns from each measurement: bias, coverage, the true state, a better model."""

from collections import deque
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy.special import chdtri

from bhmopt.control.features import Features
from bhmopt.dynamics.system import System
from bhmopt.errors import BhmoptError
from bhmopt.predictors.base import Predictor
from bhmopt.predictors.gaussians import Linearization

BIAS_GAIN, FILTERED_BIAS_GAIN = 0.1, 0.02
_WINDOW, _COVERAGE_WINDOW = 20, 50
_FALSE_ALARM = 1e-4
# One wild reading moves the estimates by no more than this many standard deviations would.
_LARGEST_SURPRISE = 8.0
# Process noise is a small difference of two estimates, so it is never taken below this share of the noise.
_LEAST_PROCESS_SHARE = 0.1


@dataclass(frozen=True, eq=False)
class Tuning:
    #: The outermost branch of each output, in standard deviations.
    multipliers: np.ndarray
    #: The multiplier that gives the intended coverage if the errors are Gaussian.
    gaussian_multiplier: float
    #: Whether the branches must contain the calibrated interval, wherever the bias moves them.
    calibrated: bool
    noise: bool
    bias_gain: float
    widen: bool
    #: Of each output's state; all zero for no filter.
    sensor_variance: np.ndarray
    update_every: int | None


class Tracker:
    """Compares each measurement with its prediction, by the error e = B_d⁺(x − x̂).

    Bias: b ← b + gain · e. Widening: if the last 20 errors fail a χ² test, σ grows to match them,
    and a slow bias estimate speeds up.
    Filter: the predictor's noise holds the sensor's twice, N = Q + R + A R Aᵀ. A Kalman filter with that Q
    estimates the true state, and the branches span its prediction's variance, Q + A P Aᵀ.
    """

    def __init__(self, system: System, predictor: Predictor, features: Features, tuning: Tuning) -> None:
        self.system, self.features, self.tuning = system, features, tuning
        self.trained = predictor
        self.matrix = system.mismatch_matrix(predictor.outputs)
        self.inverse = np.linalg.pinv(self.matrix)
        bounds = predictor.signature.data_bounds
        self._data = np.array([bounds.get(name, (np.nan, np.nan)) for name in predictor.inputs]).T
        self.reset()

    def reset(self) -> None:
        count = len(self.trained.outputs)
        self.predictor = self.trained
        self.bias, self.widening = np.zeros(count), np.ones(count)
        self._scores: deque[np.ndarray] = deque(maxlen=_WINDOW)
        self._hits: deque[bool] = deque(maxlen=_COVERAGE_WINDOW)
        self._new_rows: list[np.ndarray] = []
        self._transition = np.zeros((count, count))
        self.lose_track()

    def lose_track(self) -> None:
        """The state is known no better than the next measurement will tell."""
        self._covariance = np.diag(self.tuning.sensor_variance)

    @property
    def coverage(self) -> float:
        return sum(self._hits) / len(self._hits) if self._hits else 1.0

    def distance(self, features: np.ndarray) -> float:
        """How far `features` lie outside the training data's box, as a share of its width."""
        low, high = self._data
        outside = np.maximum(low - features, features - high) / np.where(high > low, high - low, 1.0)
        return float(outside.max(initial=0.0, where=~np.isnan(outside)))

    def set_slopes(self, slopes: np.ndarray) -> None:
        """Give the filter the model's ∂x⁺/∂x."""
        self._transition = self.inverse @ slopes @ self.matrix

    def variances(self, model: Linearization) -> np.ndarray:
        """The variances (points, outputs) of the true next state about its prediction."""
        noise = np.diagonal(model.noise_covariance, axis1=1, axis2=2) * self.tuning.noise
        uncertainty = np.diagonal(model.model_covariance, axis1=1, axis2=2).clip(1e-200)
        sensor, A = self.tuning.sensor_variance, self._transition
        process = np.maximum(noise - sensor - A**2 @ sensor, _LEAST_PROCESS_SHARE * noise)
        # Sensor noise also reaches a filtered state through the bias.
        gain = self.tuning.bias_gain
        return uncertainty + process + gain / (2 - gain) * sensor + np.diagonal(A @ self._covariance @ A.T)

    def half_widths(self, variances: np.ndarray) -> np.ndarray:
        """The distance from the mean to the outermost branch."""
        tuning = self.tuning
        widened = np.minimum(tuning.multipliers, tuning.gaussian_multiplier) * np.sqrt(
            variances + self._excess(variances)
        )
        return np.maximum(tuning.multipliers * np.sqrt(variances), widened) + tuning.calibrated * np.abs(
            self.bias
        )

    def observe(self, record: np.ndarray, measured: np.ndarray) -> np.ndarray:
        """Learn from the step that `record` (steps, names) ends on, and return the estimate of the state."""
        tuning, features = self.tuning, self.features.latest(record)
        model = self.predictor.linearize(features[None])
        mismatch = self.inverse @ (measured - self.system.advance(record[-1:])[0])
        error, variance = mismatch - model.mean[0] - self.bias, self.variances(model)[0]
        if not np.isfinite(error + variance).all():
            self.lose_track()
            return measured
        std = np.sqrt(variance + tuning.sensor_variance)
        self._hits.append(bool(np.all(np.abs(error) <= self.half_widths(variance) * std / np.sqrt(variance))))
        score = self._score(error / std)
        alarmed = (self.widening > 1) & (tuning.bias_gain > 0)
        self.bias = self.bias + np.maximum(tuning.bias_gain, BIAS_GAIN * alarmed) * score * std
        if tuning.sensor_variance.any():
            # After a wild error the prediction is worth nothing, and the filter must not lean on it.
            wild = np.abs(error) > _LARGEST_SURPRISE * std
            measured = self._filter(
                measured, error, np.where(wild, error**2, variance + self._excess(variance))
            )
        if tuning.update_every:
            self._learn(np.concatenate([features, mismatch]))
        return measured

    def _excess(self, variances: np.ndarray) -> np.ndarray:
        return (self.widening**2 - 1) * (variances + self.tuning.sensor_variance)

    def _score(self, score: np.ndarray) -> np.ndarray:
        # A surprise that repeats in the same direction is real, and soon counts in full.
        repeated = np.sign(score) * self._scores[-1] if self._scores else 0.0
        largest = _LARGEST_SURPRISE * np.maximum(self.widening, repeated)
        self._scores.append(score.clip(-largest, largest))
        if self.tuning.widen:
            total, count = np.square(self._scores).sum(axis=0), len(self._scores)
            self.widening = np.where(total > chdtri(count, _FALSE_ALARM), np.sqrt(total / count), 1.0)
        return self._scores[-1]

    def _filter(self, measured: np.ndarray, error: np.ndarray, variance: np.ndarray) -> np.ndarray:
        prior = self._transition @ self._covariance @ self._transition.T
        np.fill_diagonal(prior, variance)
        sensor = np.diag(self.tuning.sensor_variance)
        distrust = sensor @ np.linalg.inv(prior + sensor)
        self._covariance = distrust @ prior
        return measured - self.matrix @ distrust @ error

    def _learn(self, row: np.ndarray) -> None:
        self._new_rows.append(row)
        if len(self._new_rows) != self.tuning.update_every:
            return
        x, y = np.hsplit(np.array(self._new_rows), [len(self.trained.inputs)])
        self._new_rows = []
        # Rows that cannot be learned from leave the predictor as it was.
        with suppress(BhmoptError):
            tables = (
                pd.DataFrame(x, columns=self.trained.inputs),
                pd.DataFrame(y, columns=self.trained.outputs),
            )
            self.predictor = self.predictor.update(*tables)  # type: ignore[attr-defined]
            # The predictor now holds what the bias stood for.
            self.bias = (y - self.predictor.moments(x).mean).mean(axis=0) * (self.tuning.bias_gain > 0)
