"""The posterior of a hybrid system, as a function of one vector whose prior has about unit spread."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple, Self

import numpy as np

from bhmopt.filtering.equations import Coefficients, HybridEquations
from bhmopt.filtering.passes import FilterPass
from bhmopt.filtering.timeline import Timeline
from bhmopt.identification.basis import ErrorPrior
from bhmopt.inference.priors import Prior

#: Each run's start is solved for, up to this many numbers. Beyond it the filter integrates over them, which
#: is the same but for the point of linearisation.
_MOST_RUN_STARTS = 200
#: The log standard deviations of the priors on noise; and on the spread between runs, which may well be none.
NOISE_SPREAD, _RUN_SPREAD = 1.5, 2.0
#: That of a disturbance's time. Runs that differ would otherwise pass for one that never ends.
_TIME_SPREAD = 1.0
#: A prior precision that no log of a few thousand rows outweighs.
_HELD = 1e4
_STEP = 1e-5
#: What only needs to be roughly right is done on this many points of a log that has over twice as many.
EARLY_POINTS = 2000


class Parts(NamedTuple):
    """The pieces of the vector. The last five are logarithms of the noise's sizes and times."""

    parameters: Any
    #: Of the states whose start is learned, over all runs.
    start_means: Any
    #: Of the states that the user gave a distribution, run by run.
    run_starts: Any
    weights: Any
    sensor_sd: Any
    disturbance_sd: Any
    disturbance_time: Any
    offset_sd: Any
    start_sd: Any


@dataclass(frozen=True, eq=False)
class Iterate:
    vector: np.ndarray
    filtered: FilterPass
    priors: Sequence[Prior]

    @cached_property
    @np.errstate(all="ignore")
    def log_priors(self) -> np.ndarray:
        """Each parameter's log prior, its slope and its downward curvature: (3, parameters)."""
        found = [prior.derivatives(self.vector[[i]]) for i, prior in enumerate(self.priors)]
        return np.reshape(found, (len(found), 3)).T


@dataclass(frozen=True, eq=False)
class Curvature:
    """The data's part of the objective, to second order."""

    gradient: np.ndarray
    fisher: np.ndarray
    #: Slopes (readings, vector) of the prediction errors, in standard deviations.
    jacobian: np.ndarray
    #: How a unit normal in each run's offsets and starts would look to the vector: (sizes, runs, vector).
    run_effects: np.ndarray
    #: What a fixed gain misses in the slopes of the parameters and the noise (2, readings, columns): of the
    #: prediction errors, and of their log variances.
    differences: np.ndarray


@dataclass(frozen=True, eq=False)
class LogPosterior:
    equations: HybridEquations
    timeline: Timeline
    priors: Sequence[Prior]
    error_prior: ErrorPrior
    #: The priors' medians, and the prior standard deviation of each state's learned start.
    medians: Coefficients
    start_width: np.ndarray
    #: Noise-free data would otherwise drive a sensor's noise below the filter's rounding error.
    sensor_floor: np.ndarray
    #: Near 0, the mode is the least-squares fit.
    prior_weight: float = 1.0
    #: The disturbances whose time is held at the prior's median.
    brief: Sequence[int] = ()
    #: Whether the sensors' noise is held at its floor, and the disturbances are held as they are.
    held: bool = False

    def on(self, timeline: Timeline) -> Self:
        return replace(self, timeline=timeline)

    def with_medians(self, **sizes: Any) -> Self:
        return replace(self, medians=replace(self.medians, **sizes))

    @property
    def tempering(self) -> float:
        """How many times its errors' variance a sensor's is held at."""
        return 1 / self.prior_weight if self.held else 1.0

    @property
    def early(self) -> Self:
        return self.on(self.timeline.head(EARLY_POINTS)) if len(self.timeline) > 2 * EARLY_POINTS else self

    @cached_property
    def _states(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The states whose starts have a learned mean, a value for each run, and a learned spread."""
        initial = self.medians.initial
        given = np.intersect1d(initial.of_kind("given"), np.flatnonzero(initial.sd))
        given = given[: len(given) * (len(given) * self.timeline.runs <= _MOST_RUN_STARTS)]
        return initial.of_kind("learned"), given, initial.of_kind("learned", "column")

    @cached_property
    def at(self) -> Parts:
        """The positions of each piece."""
        (learned, given, varied), noisy = self._states, self.equations.errors.disturbed
        sizes = [len(self.priors), len(learned), len(given) * self.timeline.runs]
        sizes += [len(self.error_prior.groups), len(self.sensor_floor), noisy, noisy, noisy, len(varied)]
        return Parts(*np.split(np.arange(sum(sizes)), np.cumsum(sizes)[:-1]))

    @property
    def size(self) -> int:
        return sum(map(len, self.at))

    @cached_property
    def noise(self) -> np.ndarray:
        return np.concatenate(self.at[4:])

    @cached_property
    def used(self) -> np.ndarray:
        return self.timeline.rows.used.astype(bool)

    @cached_property
    def _starts(self) -> tuple[np.ndarray, np.ndarray]:
        medians = self.medians
        return medians.initial.of_runs(self.equations.physics, self.timeline, medians.spread, any_row=True)

    def parameters(self, z: np.ndarray) -> np.ndarray:
        """The learned parameters and their slopes (2, ..., parameters) at the priors' coordinates `z`."""
        pairs = [prior.value(z[..., i]) for i, prior in enumerate(self.priors)]
        return np.moveaxis(np.reshape(pairs, (len(pairs), 2, *z.shape[:-1])), 0, -1)

    def coefficients(self, vector: np.ndarray) -> Coefficients:
        parts = Parts(*(vector[at] for at in self.at))
        medians = self.medians
        learned, _, varied = self._states
        sensor_sd = (not self.held) * medians.sensor_sd * np.exp(NOISE_SPREAD * parts.sensor_sd)
        mean, sd = medians.initial.mean.copy(), medians.initial.sd.copy()
        mean[learned] += self.start_width[learned] * parts.start_means
        sd[varied] *= np.exp(_RUN_SPREAD * parts.start_sd)
        return Coefficients(
            self.parameters(parts.parameters)[0],
            self.error_prior.amplitudes * parts.weights,
            np.hypot(sensor_sd, self.sensor_floor),
            medians.disturbance_sd * np.exp(NOISE_SPREAD * parts.disturbance_sd),
            medians.disturbance_time * np.exp(_TIME_SPREAD * parts.disturbance_time),
            medians.offset_sd * np.exp(_RUN_SPREAD * parts.offset_sd),
            medians.spread,
            replace(medians.initial, mean=mean, sd=sd),
        )

    def resumed(self, earlier: "LogPosterior", vector: np.ndarray) -> np.ndarray:
        """The vector nearest to that of an `earlier` stage, whose priors or errors may differ."""
        found, start, medians = earlier.coefficients(vector), np.zeros(self.size), self.medians
        learned = self._states[0]
        start[self.at.parameters] = vector[earlier.at.parameters]
        start[self.at.run_starts] = vector[earlier.at.run_starts]
        shifts = found.initial.mean - medians.initial.mean
        start[self.at.start_means] = shifts[learned] / self.start_width[learned]
        start[self.at.sensor_sd] = np.log(found.sensor_sd / medians.sensor_sd) / NOISE_SPREAD
        if earlier.equations.errors.targets == self.equations.errors.targets[: len(self.at.offset_sd)]:
            start[self.at.disturbance_sd] = (
                np.log(found.disturbance_sd / medians.disturbance_sd) / NOISE_SPREAD
            )
            start[self.at.disturbance_time] = (
                np.log(found.disturbance_time / medians.disturbance_time) / _TIME_SPREAD
            )
            # Without the offsets that kept it near the readings, the search would start far outside them.
            start[self.at.weights[self.error_prior.constants]] = self._as_constants(earlier.trial(vector))
        return start

    def _as_constants(self, trial: Iterate) -> np.ndarray:
        """The weights of the errors' constants that would stand for what the runs' offsets share."""
        prior = self.error_prior
        shared = trial.filtered.offsets.mean(axis=0)
        return shared[prior.errors.weight_errors[prior.constants]] / prior.amplitudes[prior.constants]

    def with_disturbances(self, vector: np.ndarray, level: float) -> np.ndarray:
        """`vector` with every disturbance and offset this many prior standard deviations from its median."""
        changed = vector.copy()
        changed[self.at.disturbance_sd] = level
        changed[self.at.offset_sd] = min(level, 0) * NOISE_SPREAD / _RUN_SPREAD
        return changed

    @np.errstate(all="ignore")
    def with_matched_noise(self, vector: np.ndarray) -> np.ndarray:
        """`vector` with each sensor's noise scaled to its prediction errors."""
        exact = self.timeline.exact
        errors = self.trial(vector).filtered.innovations.standardized
        squares = np.sum(errors**2 * exact, axis=0) / exact.sum(axis=0)
        matched = vector.copy()
        matched[self.at.sensor_sd] += np.nan_to_num(np.log(squares), posinf=0, neginf=0) / (2 * NOISE_SPREAD)
        return matched

    def starts(self, vector: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The mean and standard deviation (runs, states) of the filter's start."""
        initial, (learned, given, varied) = self.coefficients(vector).initial, self._states
        mean, sd = (part.copy() for part in self._starts)
        mean[:, learned] = initial.mean[learned]
        sd[:, varied] = initial.sd[varied]
        mean[:, given] += sd[:, given] * vector[self.at.run_starts].reshape(len(mean), len(given))
        sd[:, given] = 0
        return mean, sd

    @np.errstate(all="ignore")
    def trial(self, vector: np.ndarray, gate: float = np.inf) -> Iterate:
        coefficients, starts = self.coefficients(vector), self.starts(vector)
        filtered = FilterPass.of(self.equations, self.timeline, coefficients, starts, gate, self.tempering)
        return Iterate(vector, filtered, self.priors)

    def errors(self, trial: Iterate, reference: Iterate) -> np.ndarray:
        """The prediction errors of `trial`, in the standard deviations of `reference`."""
        own, other = trial.filtered.innovations, reference.filtered.innovations
        return (own.standardized * np.exp((own.log_variance - other.log_variance) / 2))[self.used]

    @cached_property
    def differenced(self) -> np.ndarray:
        at = self.at
        columns = np.concatenate([at.parameters, at.sensor_sd, at.disturbance_sd, at.disturbance_time])
        # Held noise is so large that the gain is small, and a fixed gain then misses little.
        return columns[:0] if self.held else columns

    def _differences(self, trial: Iterate, frozen: np.ndarray) -> np.ndarray:
        errors, log_variances = differences = np.zeros((2, self.used.sum(), len(self.differenced)))
        base = self.errors(trial, trial), trial.filtered.innovations.log_variance[self.used]
        for i, column in enumerate(self.differenced):
            moved = self.trial(trial.vector + _STEP * (np.arange(self.size) == column))
            if np.isfinite(moved.filtered.loss):
                errors[:, i] = (self.errors(moved, trial) - base[0]) / _STEP - frozen[:, column]
                log_variances[:, i] = (moved.filtered.innovations.log_variance[self.used] - base[1]) / _STEP
        log_variances *= self.timeline.exact[self.used, None]
        return differences

    @np.errstate(all="ignore")
    def curvature(self, trial: Iterate, differences: np.ndarray | None = None) -> Curvature:
        """The exact gradient, and the Fisher information. `differences` from nearby save a pass each."""
        at, varied, states = self.at, self._states[2], len(self.start_width)
        jacobian, initial = self.jacobian(trial)
        edges = np.append(0, self.used.sum(axis=1).cumsum())[self.timeline.bounds]
        runs = [slice(first, end) for first, end in pairwise(edges)]
        differences = self._differences(trial, jacobian) if differences is None else differences
        jacobian[:, self.differenced] += differences[0]
        fisher, variances = jacobian.T @ jacobian, differences[1]
        fisher[np.ix_(self.differenced, self.differenced)] += variances.T @ variances / 2

        # Offsets and starts are variance components, whose information follows from each run's slopes.
        found, sizes = trial.filtered.coefficients, np.append(at.offset_sd, at.start_sd)
        offsets = initial[:, states + len(at.offset_sd) :] * found.offset_sd
        effects = np.hstack([offsets, initial[:, varied] * found.initial.sd[varied]])
        overlaps = sum((effects[rows].T @ effects[rows]) ** 2 for rows in runs)
        fisher[np.ix_(sizes, sizes)] += 2 * _RUN_SPREAD**2 * overlaps
        run_effects = np.stack([effects[rows].T @ jacobian[rows] for rows in runs], axis=1)
        run_effects[..., self.noise] = 0
        if self.held:
            held = np.setdiff1d(self.noise, sizes)
            fisher[held, held] += _HELD**2
        return Curvature(self.gradient(trial), fisher, jacobian, run_effects, differences)

    def jacobian(self, trial: Iterate) -> tuple[np.ndarray, np.ndarray]:
        """Of the standardized errors with the gain held fixed: in the vector, and in the filter's start."""
        at, (learned, given, _), size = self.at, self._states, self.equations.filter.size
        jacobian, initial = np.zeros((self.used.sum(), self.size)), np.zeros((self.used.sum(), size))
        units = self.parameters(trial.vector[at.parameters])[1]
        first, weights = 0, slice(self.noise[0] - len(at.weights), self.noise[0])
        for points, found, _ in trial.filtered.sensitivities():
            slopes = -(found.slopes.whitening @ found.predicted)[self.used[points]]
            rows, first = slice(first, first + len(slopes)), first + len(slopes)
            jacobian[rows, : len(units)] = slopes[:, : len(units)] * units
            jacobian[rows, weights] = slopes[:, len(units) : -size] * self.error_prior.amplitudes
            initial[rows] = slopes[:, -size:]
        jacobian[:, at.start_means] = initial[:, learned] * self.start_width[learned]
        run = self.timeline.run[np.nonzero(self.used)[0]]
        columns = at.run_starts.reshape(self.timeline.runs, len(given))[run]
        np.put_along_axis(jacobian, columns, initial[:, given] * self.medians.initial.sd[given], axis=1)
        return jacobian, initial

    def gradient(self, trial: Iterate) -> np.ndarray:
        filtered, (learned, given, varied), states = trial.filtered, self._states, len(self.start_width)
        found, timeline = filtered.coefficients, self.timeline
        constants, mean, variance = self.equations.filter.gradient(
            filtered.carries, timeline.bounds, timeline.rows, filtered.constants
        )
        disturbance, offset = np.split(variance[:, states:].sum(axis=0), 2)
        parts = Parts(
            constants.parameters * self.parameters(trial.vector[self.at.parameters])[1],
            (mean[:, :states].sum(axis=0) * self.start_width)[learned],
            (mean[:, given] * self.medians.initial.sd[given]).ravel(),
            constants.weights * self.error_prior.amplitudes,
            2 * NOISE_SPREAD * constants.sensor_variance * (found.sensor_sd**2 - self.sensor_floor**2),
            2 * NOISE_SPREAD * (constants.disturbance_variance + disturbance) * found.disturbance_sd**2,
            -_TIME_SPREAD * constants.disturbance_rate / found.disturbance_time,
            2 * _RUN_SPREAD * offset * found.offset_sd**2,
            2 * _RUN_SPREAD * variance[:, varied].sum(axis=0) * found.initial.sd[varied] ** 2,
        )
        return np.concatenate(parts)

    def prior(self, trial: Iterate, scales: np.ndarray) -> tuple[float, np.ndarray, np.ndarray]:
        """Minus the log prior, its gradient and its curvature, given the scale of each group of weights."""
        precision = np.ones(self.size)
        precision[self.at.weights] = scales[self.error_prior.groups] ** -2.0
        precision[self.at.disturbance_time[list(self.brief)]] = _HELD
        gradient, own = precision * trial.vector, self.at.parameters
        values = gradient * trial.vector / 2
        density, slope, precision[own] = self.prior_weight * trial.log_priors
        values[own], gradient[own] = -density, -slope
        return float(np.nan_to_num(values.sum(), nan=np.inf)), gradient, precision

    def least_scales(self, trial: Iterate) -> np.ndarray:
        """For each group of weights. An error's constant must be free to take what all runs' offsets share.

        Evidence alone has a local peak at which the offsets keep it, and a new run then loses it.
        """
        prior = self.error_prior
        least = np.zeros(prior.groups.max() + 1)
        least[prior.groups[prior.constants]] = np.abs(self._as_constants(trial))
        return least

    def restriction(self, curvature: Curvature, covariance: np.ndarray) -> np.ndarray:
        """The slope that restricted maximum likelihood adds for the noise's sizes.

        The parameters and weights fit some of the noise and of the runs' offsets, which would look too small.
        """
        slope, effects, jacobian = np.zeros(self.size), curvature.run_effects, curvature.jacobian
        fitted = slice(self.noise[0])
        leverage = np.vecdot(jacobian[:, fitted] @ covariance[fitted, fitted], jacobian[:, fitted])
        slope[self.differenced] = np.minimum(leverage, 1) @ curvature.differences[1] / 2
        slope[fitted] = 0
        absorbed = np.sum(effects @ covariance * effects, axis=(1, 2))
        slope[np.append(self.at.offset_sd, self.at.start_sd)] = _RUN_SPREAD * absorbed
        return -slope
