"""The estimator as the planner sees it: what to add to the model, and how uncertain each step is."""

from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from bhmopt.control.estimation.belief import Belief
from bhmopt.control.estimation.kalman import Estimator
from bhmopt.control.features import Features
from bhmopt.control.planning.evidence import Evidence
from bhmopt.control.planning.growth import Growth, PredictorErrors
from bhmopt.errors import BhmoptError
from bhmopt.predictors.base import Predictor
from bhmopt.predictors.gaussians import Linearization


@dataclass(frozen=True, eq=False)
class Tuning:
    #: The outermost branch of each output, in standard deviations.
    multipliers: np.ndarray
    #: If they are calibrated to a risk: the multiplier that would give that risk for Gaussian errors.
    gaussian_multiplier: float | None
    #: Whether the predictor's noise counts.
    noise: bool
    #: By state: the variance that is kept in reserve for a change in the plant that no reading has yet shown.
    reserve: np.ndarray
    update_every: int | None


class Tracker:
    """Records hold the inputs that were commanded. `belief` is that of the step being planned."""

    def __init__(self, estimator: Estimator, tuning: Tuning) -> None:
        self.estimator, self.tuning, self.trained = estimator, tuning, estimator.predictor
        self.system, self.matrix, self.estimated = estimator.system, estimator.matrix, estimator.estimated
        self.features, self.inverse = estimator.features, np.linalg.pinv(self.matrix)
        self.biased_states = self.matrix.any(axis=1) & estimator.has_bias
        self.belief = estimator.start()
        self._acting = Features.acting(self.system)
        bounds = self.trained.signature.data_bounds if self.trained else {}
        inputs = self.trained.inputs if self.trained else ()
        self._data = np.reshape([bounds.get(name, (np.nan, np.nan)) for name in inputs], (-1, 2)).T

    @property
    def predictor(self) -> Predictor:
        return self.estimator.predictor  # type: ignore[return-value]

    @property
    def bias(self) -> np.ndarray:
        """What is added to the states at every step."""
        return self.matrix @ self.belief.bias

    def with_estimates(self, schedule: np.ndarray) -> np.ndarray:
        """The parameters (stages, parameters), with what is expected of the estimated ones."""
        if not self.estimated:
            return schedule
        estimator, own, filled = self.estimator, slice(-len(self.estimated), None), schedule.copy()
        decay = estimator.persistence[own] ** np.arange(len(schedule))[:, None]
        columns = [list(self.system.parameters).index(name) for name in self.estimated]
        filled[:, columns] = estimator.resting[own] + decay * (self.belief.mean - estimator.resting)[own]
        return filled

    def distance(self, record: np.ndarray) -> float:
        """How far the predictor's inputs lie outside the training data's box, as a share of its width."""
        (low, high), features = self._data, self.features.latest(record)
        outside = np.maximum(low - features, features - high) / np.where(high > low, high - low, 1.0)
        return float(outside.max(initial=0.0, where=~np.isnan(outside)))

    def growth(self, record: np.ndarray, horizon: int) -> Growth:
        """From the slopes at the last step of `record`."""
        step, size = self.estimator.transition(self.belief, record), len(self.matrix)
        slopes, by_input = (
            np.where(np.isfinite(part), part, 0.0) for part in (step.slopes, step.input_slopes)
        )
        covariance, noise = self.belief.covariance, step.noise
        if self.tuning.gaussian_multiplier is not None or not self.tuning.noise:
            # The bias is a part of the predictor's noise, which here counts as a whole or not at all.
            of_states = np.arange(len(noise)) < size
            covariance, noise = covariance * np.outer(of_states, of_states), 0 * noise
        growth = Growth.of(horizon, slopes, covariance, noise, self.matrix, by_input)
        return replace(
            growth,
            base=growth.base + np.diag(self.tuning.reserve),
            by_inputs=self._as_commanded(growth.by_inputs),
        )

    def _as_commanded(self, effects: np.ndarray) -> np.ndarray:
        """The effects of inputs when they are sent, from those (ages, states, arrivals) when they act."""
        inputs, ages = list(self.system.inputs), np.arange(len(effects))
        total = np.zeros((*effects.shape[:2], len(inputs)))
        for column, (source, steps) in enumerate(self.system.arrivals.values()):
            shares = np.maximum(1 - np.abs(ages[:, None] - steps - ages), 0)
            total[..., inputs.index(source)] += shares @ effects[..., column]
        return total

    def errors(self, model: Linearization) -> PredictorErrors:
        if self.tuning.gaussian_multiplier is not None:
            # A calibrated risk is that of leaving a box, whatever the correlation.
            diagonal = np.eye(len(self.inverse))
            return PredictorErrors(model.noise_covariance * diagonal, model.model_covariance * diagonal)
        return PredictorErrors(
            self.estimator.process_covariance(model) * self.tuning.noise, model.model_covariance
        )

    def half_widths(self, model: Linearization) -> np.ndarray:
        """The distance (points, outputs) from the predictor's mean to its outermost branch."""
        tuning, std = self.tuning, self._std(model)
        if tuning.gaussian_multiplier is None:
            return tuning.multipliers * std
        # The branches must contain the calibrated interval, wherever the bias moves them.
        widened = np.minimum(tuning.multipliers, tuning.gaussian_multiplier) * self.belief.widening
        return np.maximum(tuning.multipliers, widened) * std + np.abs(self.belief.bias)

    def multipliers(self, model: Linearization | None) -> np.ndarray:
        """By point and state: the largest of the outputs that move the state, or else of all."""
        by_output = self.tuning.multipliers[None]
        if model is not None and self.tuning.gaussian_multiplier is not None:
            by_output = self.half_widths(model) / self._std(model).clip(1e-300)
        moved_by = (self.matrix != 0) | ~self.matrix.any(axis=1, keepdims=True)
        return (by_output[:, None] * moved_by).max(axis=2)

    def retrained(self, belief: Belief, samples: np.ndarray, depth: int) -> tuple[Belief, Predictor]:
        """Update the predictor from `samples` (steps, names), whose states are as they were read."""
        windows = np.array([samples[first : first + depth + 1] for first in range(len(samples) - depth - 1)])
        predictor, (x, y) = self.predictor, self._mismatch(windows, samples[depth + 1 :, : len(self.matrix)])
        whole = np.isfinite(np.hstack([x, y])).all(axis=1)
        # Rows that cannot be learned from leave the predictor as it was.
        with suppress(BhmoptError):
            tables = (
                pd.DataFrame(x[whole], columns=predictor.inputs),
                pd.DataFrame(y[whole], columns=predictor.outputs),
            )
            predictor, mean = predictor.update(*tables), belief.mean.copy()
            # The predictor now holds what the bias stood for.
            left = (y[whole] - predictor.moments(x[whole]).mean).mean(axis=0)
            mean[self.estimator.biases] = left * self.estimator.has_bias
            belief = replace(belief, mean=mean, watched=())
        return belief, predictor

    def evidence(self) -> Evidence | None:
        """What the run has shown of the predictor's lasting error, if the margins may follow it."""
        # Without a bias nothing takes that error up, and a calibrated risk is for the predictor's own spread.
        adapts = self.estimator.has_bias and self.tuning.noise and self.tuning.gaussian_multiplier is None
        if not (adapts and self.belief.watched and np.isfinite(self._data).all()):
            return None
        x, y = self._mismatch(*map(np.array, zip(*self.belief.watched, strict=True)))
        model = self.predictor.linearize(x)
        errors = y - model.mean - self.belief.bias
        # Where the predictor is unsure the estimate follows the readings, so their noise counts in full.
        covariances = model.noise_covariance, model.model_covariance
        fresh, lasting = (np.diagonal(part, axis1=1, axis2=2).clip(0) for part in covariances)
        if not np.isfinite(errors + fresh + lasting).all():
            return None
        return Evidence(x, errors, lasting, fresh, np.ptp(self._data, axis=0))

    def _mismatch(self, records: np.ndarray, ends: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The predictor's inputs and outputs in the steps that led from `records` to the states `ends`."""
        errors, moved = ends - self.system.advance(self._acting.latest(records)), self.matrix.any(axis=1)
        return self.features.latest(records), errors[:, moved] @ self.inverse[:, moved].T

    def _std(self, model: Linearization) -> np.ndarray:
        covariance = model.model_covariance + model.noise_covariance * self.tuning.noise
        return np.sqrt(np.diagonal(covariance, axis1=1, axis2=2).clip(0))
