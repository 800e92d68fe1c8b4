"""The plant as the estimator sees it: states, biases and estimated parameters, one step at a time."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from bhmopt.control.features import Features
from bhmopt.control.natural import BEYOND_DOUBT, NaturalLimits, Verdict
from bhmopt.dynamics.noise import NoiseModel
from bhmopt.dynamics.system import System
from bhmopt.predictors.base import Predictor
from bhmopt.predictors.gaussians import Linearization

#: Process noise is a small difference of two estimates, so it is never taken below this share of the noise.
LEAST_PROCESS_SHARE = 0.1


class Transition(NamedTuple):
    """One step of [states, biases, estimated parameters]."""

    mean: np.ndarray
    #: In those, and in the `arrivals` of the inputs. Both hold the predictor's slopes.
    slopes: np.ndarray
    input_slopes: np.ndarray
    #: The covariance that the step adds, and apart from it the predictor's own.
    noise: np.ndarray
    learned_noise: np.ndarray


@dataclass(eq=False)
class AugmentedPlant:
    """x⁺ = f(x, u, p) + matrix · (μ + bias) + w, where μ is the predictor's mean and the bias walks."""

    system: System
    predictor: Predictor | None
    features: Features
    matrix: np.ndarray
    #: What a learned system knows of its own noise.
    noise: NoiseModel | None
    sensor_variance: np.ndarray
    #: The share of each prediction error that goes to the bias, if readings are exact.
    bias_gain: float
    #: The part of each output's noise variance that is no white noise on the state.
    other_variance: np.ndarray

    @cached_property
    def estimated(self) -> tuple[str, ...]:
        return () if self.noise is None else self.noise.estimated

    @cached_property
    def size(self) -> int:
        return sum(self.matrix.shape) + len(self.estimated)

    @cached_property
    def biases(self) -> slice:
        return slice(len(self.matrix), sum(self.matrix.shape))

    @cached_property
    def persistence(self) -> np.ndarray:
        return np.append(np.ones(self.biases.stop), [] if self.noise is None else self.noise.persistence)

    @cached_property
    def resting(self) -> np.ndarray:
        """What the biases and parameters are before any reading."""
        return np.append(np.zeros(self.biases.stop), [self.system.parameters[n] for n in self.estimated])

    @cached_property
    def _places(self) -> tuple[np.ndarray, np.ndarray]:
        """Where the states and estimated parameters stand here, and among the system's names."""
        states, names = np.arange(len(self.matrix)), self.system.names
        columns = np.array([names.index(name) for name in self.estimated], dtype=int)
        return np.append(states, np.arange(self.biases.stop, self.size)), np.append(states, columns)

    @cached_property
    def _acting(self) -> Features:
        return Features.acting(self.system)

    def acting(self, record: np.ndarray) -> np.ndarray:
        """The last step of `record` (steps, names), with the inputs that act after their dead time."""
        return self._acting.latest(record)

    @cached_property
    def _natural(self) -> NaturalLimits:
        return NaturalLimits(self.system.undelayed)

    def natural_limits(self, values: np.ndarray, crossed: Sequence[str] = ()) -> np.ndarray:
        """Which limits (2, states) the physics keeps at `values` (names,), but for states that `crossed`."""
        return self._verdict(values).natural & [name not in crossed for name in self.system.states]

    def _verdict(self, values: np.ndarray) -> Verdict:
        return self._natural.at(self.values_at(self.resting, values)[self.system.input_columns.stop :])

    def overcome_limits(self, mean: np.ndarray, covariance: np.ndarray, values: np.ndarray) -> np.ndarray:
        """The states that a disturbance or a learned error takes across a natural limit, by this estimate."""
        system = self.system
        disturbance = self.matrix @ mean[self.biases]
        if not (self.estimated or disturbance.any()):
            return np.zeros(0, dtype=int)
        defensible = self._verdict(values).defensible
        if not defensible.any():
            return np.zeros(0, dtype=int)
        values = self.values_at(mean, values)
        size = len(system.states)
        outward = np.array([[-1.0], [1.0]])
        beyond = outward * (mean[:size] - system.bounds(system.states, values[system.input_columns.stop :]))
        # Of a state that no sensor reads, the estimate may never be sure.
        doubt = np.sqrt(np.diagonal(covariance)[:size].clip(0)) * np.isin(np.arange(size), self.sensed)
        # With no disturbance to explain it, an estimate beyond a limit is the filter's own fault.
        carried = np.nonzero(defensible & (beyond > BEYOND_DOUBT * doubt) & (outward * disturbance > 0))[1]
        if not self.estimated:
            return carried
        entries, columns = self._places
        of_values = np.zeros((len(values), len(values)))
        of_values[np.ix_(columns, columns)] = covariance[np.ix_(entries, entries)]
        return np.append(carried, self._natural.overcome(defensible, values, of_values))

    def values_at(self, mean: np.ndarray, values: np.ndarray) -> np.ndarray:
        """`values` (names,) with the states and estimated parameters of `mean`."""
        (own, columns), filled = self._places, np.array(values, dtype=float)
        filled[columns] = mean[own]
        return filled

    def process_covariance(self, model: Linearization) -> np.ndarray:
        """The part (points, outputs, outputs) of the predictor's noise that is white and moves the state."""
        total = np.diagonal(model.noise_covariance, axis1=1, axis2=2).clip(1e-300)
        root = np.sqrt((1 - self.bias_gain) * (1 - self.other_variance / total).clip(LEAST_PROCESS_SHARE))
        return root[:, :, None] * model.noise_covariance * root[:, None, :]

    def step(self, mean: np.ndarray, record: np.ndarray, noise: np.ndarray) -> Transition:
        """From `mean`, under the parameters and commanded inputs of `record` (steps, names)."""
        after, slopes, by_input, learned = (part[0] for part in self.steps(mean[None], [record]))
        return Transition(after, slopes, by_input, noise, learned)

    def steps(self, means: np.ndarray, records: Sequence[np.ndarray]) -> tuple[np.ndarray, ...]:
        """Several at once: the fields of `Transition` but for `noise`, each with a first axis."""
        states, (own, columns), count = len(self.matrix), self._places, len(means)
        pairs = list(zip(means, records, strict=True))
        values = np.array([self.values_at(mean, self.acting(record)) for mean, record in pairs])
        following, jacobian = self.system.linearize(values)
        added, learned = means[:, self.biases], np.zeros((count, self.size, self.size))
        if self.predictor is not None:
            features = self.features
            filled = (np.vstack([record[:-1], self.values_at(mean, record[-1])]) for mean, record in pairs)
            model = self.predictor.linearize(np.array([features.latest(record) for record in filled]))
            present = features.present[:, None] == np.arange(values.shape[1])
            added, jacobian = added + model.mean, jacobian + self.matrix @ model.jacobian @ present
            errors = self.process_covariance(model) + model.model_covariance
            learned[:, :states, :states] = self.matrix @ errors @ self.matrix.T
        after = self.resting + self.persistence * (means - self.resting)
        after[:, :states] = following + added @ self.matrix.T
        slopes = np.tile(np.diag(self.persistence), (count, 1, 1))
        slopes[:, :states, own], slopes[:, :states, self.biases] = jacobian[..., columns], self.matrix
        by_input = jacobian[..., [self.system.names.index(name) for name in self.system.arrivals]]
        return after, slopes, by_input, learned

    def readout(self, mean: np.ndarray, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The measurements at `mean`, and their slopes (measurements, size)."""
        own, columns = self._places
        predicted, jacobian = self.system.measure(self.values_at(mean, values)[None])
        slopes = np.zeros((predicted.shape[1], self.size))
        slopes[:, own] = jacobian[0][:, columns]
        return predicted[0], slopes

    @cached_property
    def sensed(self) -> np.ndarray:
        """The position of the state that each measurement is, or −1."""
        system = self.system
        states = system.measured_states
        return np.array([system.names.index(states[n]) if n in states else -1 for n in system.measurements])
