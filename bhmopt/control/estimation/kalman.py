"""An extended Kalman filter: it linearises the plant, and `hypotheses` weighs what the readings mean."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import compress

import numpy as np

from bhmopt.checks import by_name, finite_vector
from bhmopt.control.estimation.belief import Belief, Unchanged
from bhmopt.control.estimation.hypotheses import GATE, Outcome, Rivals, Sample, weighed
from bhmopt.control.estimation.monitor import Monitor
from bhmopt.control.estimation.plant import AugmentedPlant, Transition
from bhmopt.control.estimation.starting import first_states, observable_biases, unstated_noise
from bhmopt.control.estimation.watched import with_watched_step

# Of an innovation's variance, and of a reading's square: exact sensors that repeat each other stay solvable.
_JITTER, _ROUNDING = 1e-12, 1e-28
# After this many wild readings in a row the next is believed, whatever it says: the filter may be lost.
_MOST_HELD = 2
# A sensor that returns within this many steps to where the plant was heading, and makes that prediction
# this much likelier than the filter's, was at fault. A longer free run says little.
_LONGEST_FAULT, _LOG_ODDS = 30, np.log(100)
# What is learned of a `partial` parameter lasts about twenty steps, which is a controller's horizon. On three
# plants with wrong physics, 0.8 gave much the same errors and coverage, and 1 gave worse of both.
_RETAINED = 0.95
# Of the unstated noise's variance: what a state with no noise of its own is given, so that it can jump.
_LEAST_NOISE = 0.01
# A new load often comes with a knock to the states, of this share of its size.
_KNOCK = 0.3


@dataclass(eq=False)
class Estimator(AugmentedPlant):
    """Turns one `Belief` into the next. It keeps nothing of a run itself."""

    #: The covariance of white noise on the states, beside the predictor's; None if nobody stated any.
    process: np.ndarray | None
    #: With a predictor: the biases' covariance at the start, that of their walk, and each output's variance.
    bias_noise: tuple[np.ndarray, np.ndarray, np.ndarray] | None
    #: Whether no noise was stated or learned, so that the variances are only proportions.
    exact: bool
    #: Whether to hold back wild readings, to look for jumps, to let biases jump, and to widen.
    gate: bool
    follow_jumps: bool
    has_bias: bool
    widen: bool
    #: By measurement: the half-width, in standard deviations, of the interval whose coverage is reported.
    multipliers: np.ndarray | float = 3.0

    def start(self, state: Mapping[str, float] | None = None) -> Belief:
        """The belief before any reading, with the states that the user knows."""
        system, size = self.system, self.size
        states, sensors = len(system.states), len(system.measurements)
        named = by_name({} if state is None else state, "state", system.states)
        given = np.full(states, np.nan)
        given[[system.names.index(name) for name in named]] = finite_vector(named, list(named), "state")
        prior = system.typical[:states] if self.noise is None else self.noise.start
        return Belief(
            states=states,
            estimated=self.estimated,
            mean=np.append(np.where(np.isnan(given), prior, given), self.resting[states:]),
            error_covariance=np.zeros((size, size)),
            noise=np.zeros((size, size)),
            caution=np.zeros(size),
            given=given,
            started=False,
            record=np.zeros((0, len(system.names))),
            rivals=Rivals.none(len(self._kinds), size),
            monitor=Monitor.empty(sensors, states),
        )

    def transition(self, belief: Belief, record: np.ndarray) -> Transition:
        """The step that `record` (steps, names) ends on, linearised at the belief."""
        return self.step(belief.mean, record, self.step_noise(belief))

    def step_noise(self, belief: Belief) -> np.ndarray:
        """The covariance that a step adds, with any widening, and without the predictor's own."""
        noise = belief.noise.copy()
        noise[: belief.states, : belief.states] += belief.monitor.excess
        return noise

    def update(self, belief: Belief, record: np.ndarray, readings: np.ndarray, values: np.ndarray) -> Belief:
        """`predict` and then `correct`."""
        if belief.started and self.only_reads and np.isfinite(readings).all():
            return self.as_read(belief, readings)
        after = self.correct(self.predict(belief, record), readings, values)
        return with_watched_step(self, belief, after, record, readings)

    def as_read(self, belief: Belief, readings: np.ndarray) -> Belief:
        """`update` at no cost, where the estimator `only_reads` and every reading is there."""
        mean, certain = belief.mean.copy(), np.zeros(belief.noise.shape)
        mean[: belief.states] = readings
        return replace(belief, mean=mean, error_covariance=certain, window=())

    def predict(self, belief: Belief, record: np.ndarray) -> Belief:
        """The belief one step later. `record` (steps, names) has the inputs as they were commanded."""
        if not belief.started:
            return belief
        noise, unchanged = self.step_noise(belief), belief.unchanged
        mean, covariance, slopes = self._propagated(belief.mean, belief.error_covariance, record, noise)
        if not (np.isfinite(mean).all() and np.isfinite(covariance).all()):
            return self._lost(belief)
        if self.noise is not None and self.noise.partial:
            kept, prior = self._fading
            mean, slopes = self.resting + kept * (mean - self.resting), kept[:, None] * slopes
            covariance = np.outer(kept, kept) * covariance + np.diag((1 - kept**2) * prior)
        if unchanged is not None and unchanged.age < _LONGEST_FAULT:
            ahead, spread, _ = self._propagated(unchanged.mean, unchanged.covariance, record, belief.noise)
            unchanged = Unchanged(ahead, spread, unchanged.age + 1, unchanged.scale)
        else:
            unchanged = None
        return replace(
            belief,
            mean=mean,
            error_covariance=covariance,
            rivals=belief.rivals.carried(slopes),
            record=record,
            rejected=(),
            unchanged=unchanged,
        )

    def correct(self, belief: Belief, readings: np.ndarray, values: np.ndarray) -> Belief:
        """The belief after `readings`, NaN where not sampled, under the inputs and parameters in `values`."""
        readings = np.where(np.isfinite(readings), readings, np.nan)
        if np.isnan(readings).all() and not belief.started and np.isnan(belief.given).all():
            return belief
        with np.errstate(all="ignore"):
            if belief.started:
                belief = self._undone(belief, readings, values)
                corrected = self._corrected(belief, readings, values, first=False)
                # A mean whose square overflows is as good as lost.
                if np.isfinite(corrected.mean @ corrected.mean + corrected.error_covariance.sum()):
                    return corrected
                belief = self._lost(belief)
            values = np.where(np.isfinite(values), values, self.system.typical)
            return self._corrected(self._prior(belief, readings, values), readings, values, first=True)

    def refine(
        self, prior: Belief, after: Belief, readings: np.ndarray, values: np.ndarray, jumped: bool
    ) -> Belief:
        """A better belief than the filter's, for an estimator that has one."""
        return after

    def _propagated(
        self, mean: np.ndarray, covariance: np.ndarray, record: np.ndarray, noise: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        with np.errstate(all="ignore"):
            step = self.step(mean, record, noise)
            covariance = step.slopes @ covariance @ step.slopes.T + noise + step.learned_noise
        return step.mean, covariance, step.slopes

    def _undone(self, belief: Belief, readings: np.ndarray, values: np.ndarray) -> Belief:
        """The belief without the change that it accepted, if the readings are back where they would be."""
        read = ~np.isnan(readings) & ~self._taken_as_read
        if (unchanged := belief.unchanged) is None or not read.any():
            return belief
        misfits = []
        for mean, covariance, scale in (
            (belief.mean, belief.error_covariance, belief.monitor.scale),
            (unchanged.mean, unchanged.covariance, unchanged.scale),
        ):
            predicted, slopes = self.readout(mean, values)
            variance = scale**2 * (np.vecdot(slopes @ covariance, slopes) + self.sensor_variance)[read]
            squares = (readings - predicted)[read] ** 2 / variance
            misfits.append((squares + np.log(variance)).sum() / 2)
        if not (misfits[0] - misfits[1] > _LOG_ODDS and squares.max() < GATE**2):
            return belief
        monitor = replace(Monitor.empty(len(readings), belief.states), hits=belief.monitor.hits, scale=scale)
        belief = replace(belief, rivals=self.start().rivals, monitor=monitor, window=(), unchanged=None)
        return replace(belief, mean=unchanged.mean, error_covariance=unchanged.covariance)

    def _corrected(self, belief: Belief, readings: np.ndarray, values: np.ndarray, *, first: bool) -> Belief:
        prior = self._with_exact_states(belief, readings)
        monitor = prior.monitor
        readings = np.where(self._taken_as_read, np.nan, readings)
        sample = self._sample(prior, readings, values, doubted=self.gate and not first)
        bad = sample.contradicted & (self.gate and not first)
        sample.surprise[bad] = np.nan
        # The first readings only say where the plant is.
        kinds = self._kinds[:0] if first else self._kinds
        shapes = (kinds * prior.caution / GATE**2) @ kinds.mT
        outcome = weighed(prior.error_covariance, prior.rivals, shapes, sample)
        held = outcome.wild & sample.doubted
        believed = np.where(held | np.isnan(sample.surprise), np.nan, readings)

        mean = prior.mean + monitor.scale * outcome.shift
        exact = self._exact_sensors & ~np.isnan(believed)
        mean, covariance = _pinned(mean, outcome.covariance, self.sensed[exact], readings[exact])
        if not (first or np.isnan(sample.surprise).all()):
            monitor = self._monitored(prior, sample, outcome, held)
        unchanged = prior.unchanged
        if outcome.jumped and unchanged is None and sample.sudden:
            unchanged = Unchanged(prior.mean, prior.error_covariance, 0, prior.monitor.scale)
        after = replace(
            prior,
            mean=mean,
            error_covariance=covariance,
            rivals=outcome.rivals,
            monitor=monitor,
            rejected=tuple(compress(self.system.measurements, held | bad)),
            unchanged=unchanged,
        )
        after = self._with_crossings(after, believed, values)
        return self.refine(prior, after, believed, values, outcome.jumped)

    def _sample(self, prior: Belief, readings: np.ndarray, values: np.ndarray, doubted: bool) -> Sample:
        monitor = prior.monitor
        predicted, slopes = self.readout(prior.mean, values)
        signal = np.maximum(np.vecdot(slopes @ prior.error_covariance, slopes), 0)
        noise = self.sensor_variance + _JITTER * signal + _ROUNDING * predicted**2 + 1e-300
        std = np.sqrt(signal + noise)
        return Sample(
            surprise=((readings - predicted) / std).clip(-1e100, 1e100) / monitor.scale,
            std=std,
            slopes=_finite(slopes / std[:, None], 0.0),
            noise=_finite(noise / std**2, 1.0),
            doubted=(monitor.suspect < _MOST_HELD) & doubted,
            last_wild=monitor.latest * (monitor.suspect > 0),
        )

    def _monitored(self, prior: Belief, sample: Sample, outcome: Outcome, held: np.ndarray) -> Monitor:
        if self.exact:
            return prior.monitor.rescaled(prior.monitor.scale * sample.surprise)
        monitor = prior.monitor.counted(sample.surprise, self.multipliers, outcome.rivals.in_question)
        if not self.widen:
            return replace(monitor, suspicion=float(held.any()))
        cross = prior.error_covariance @ sample.slopes.T
        regression = _finite(cross[: prior.states] / np.vecdot(sample.slopes, cross.T) / sample.std, 0.0)
        used = np.where(held, np.nan, sample.surprise)
        return monitor.widened(used, sample.std, regression, calm=not prior.rivals.settling)

    def _with_crossings(self, belief: Belief, readings: np.ndarray, values: np.ndarray) -> Belief:
        """Note each state that is seen beyond a limit, or that a learned error would take there."""
        system = self.system
        lower, upper = system.bounds(system.states, values[system.input_columns.stop :])
        excess = np.maximum(lower[self.sensed] - readings, readings - upper[self.sensed])
        shown = (excess > GATE * np.sqrt(self.sensor_variance)) & (self.sensed >= 0)
        overcome = self.overcome_limits(belief.mean, belief.error_covariance, values)
        crossed = {system.names[k] for k in (*self.sensed[shown], *overcome)}
        return replace(belief, crossed=tuple(sorted({*belief.crossed, *crossed}))) if crossed else belief

    def _prior(self, belief: Belief, readings: np.ndarray, values: np.ndarray) -> Belief:
        """The belief that the first readings correct."""
        system, size, states, biases = self.system, self.size, belief.states, self.biases
        mean, covariance, noise = belief.mean, np.zeros((size, size)), np.zeros((size, size))
        if self.noise is not None:
            own = np.r_[:states, biases.stop : size]
            covariance[np.ix_(own, own)] = self.noise.covariance
            noise[own[states:], own[states:]] = self.noise.drift
        mean, covariance, values, sizes = first_states(self, mean, covariance, belief.given, readings, values)

        readout = np.nan_to_num(self.readout(mean, values)[1][:, :states])
        default = unstated_noise(self, readout, sizes) ** 2
        white = np.diag(default) if self.process is None else self.process
        if self.bias_noise is None:
            # A disturbance is likeliest where the noise is, but may have to go elsewhere to be seen.
            stated = np.diagonal(white)
            variance = self._inverse_squares @ np.where(stated > 0, stated, _LEAST_NOISE * default)
            slopes = np.nan_to_num(system.undelayed.linearize(values[None])[1][0])
            variance = variance * observable_biases(self, slopes[:, :states], readout, np.sqrt(variance))
            first, walk = self.bias_gain * np.diag(variance), self.bias_gain**2 * np.diag(variance)
            white = (1 - self.bias_gain * self.exact) * white
            own_noise = np.maximum(stated, _LEAST_NOISE * default)
            variance = self._inverse_squares @ own_noise
            # A state whose learned error is uncertain may be knocked that far. The parameters already stand
            # for what lasts of that error, so it adds nothing to the biases.
            by_parameters = slopes[:, self._places[1][states:]]
            learned = np.vecdot(by_parameters @ covariance[biases.stop :, biases.stop :], by_parameters)
            moving = own_noise + learned / GATE**2
        else:
            first, walk, variance = self.bias_noise
            moving = np.diagonal(white) + self.matrix**2 @ variance
        covariance[biases, biases], noise[biases, biases], noise[:states, :states] = first, walk, white
        caution = GATE**2 * np.concatenate([moving, variance * self.has_bias, np.zeros(len(self.estimated))])
        return replace(
            belief, mean=mean, error_covariance=covariance, noise=noise, caution=caution, started=True
        )

    def _lost(self, belief: Belief) -> Belief:
        """The model has no value here, so the next reading starts afresh."""
        fresh = self.start()
        return replace(fresh, mean=np.append(belief.state, fresh.mean[belief.states :]))

    @cached_property
    def _fading(self) -> tuple[np.ndarray, np.ndarray]:
        """The share of each entry that a step retains, and the variance that the rest returns to."""
        kept, prior = np.ones(self.size), np.zeros(self.size)
        if self.noise is not None:
            kept[self.biases.stop :] = np.where(np.isin(self.estimated, self.noise.partial), _RETAINED, 1.0)
            prior[self.biases.stop :] = np.diagonal(self.noise.covariance)[self.biases.start :]
        return kept, prior

    @cached_property
    def only_reads(self) -> bool:
        """Whether a full set of readings is the state, and nothing else is to be learned from it."""
        prompt = not self.system.reading_delays.any()
        return (
            prompt
            and self.exact
            and not self.has_bias
            and np.array_equal(self.sensed, np.arange(len(self.matrix)))
        )

    @cached_property
    def _taken_as_read(self) -> np.ndarray:
        """The exact readings of states, such as a running total, of whose errors a predictor says nothing."""
        if self.predictor is None or self.process is None:
            return np.zeros(len(self.sensed), dtype=bool)
        quiet = ~self.matrix.any(axis=1) & (np.diagonal(self.process) == 0)
        return self._exact_sensors & quiet[self.sensed]

    @cached_property
    def _exact_sensors(self) -> np.ndarray:
        return (self.sensed >= 0) & (self.sensor_variance == 0)

    def _with_exact_states(self, belief: Belief, readings: np.ndarray) -> Belief:
        if not (read := self._taken_as_read & ~np.isnan(readings)).any():
            return belief
        mean, covariance = _pinned(belief.mean, belief.error_covariance, self.sensed[read], readings[read])
        rivals = belief.rivals.carried(np.diag(~np.isin(np.arange(self.size), self.sensed[read])))
        return replace(belief, mean=mean, error_covariance=covariance, rivals=rivals)

    @cached_property
    def _kinds(self) -> np.ndarray:
        """(kinds, size, size): what the step of a jump in the states, or in the biases, leaves of it."""
        states, biases = slice(len(self.matrix)), self.biases
        effects = np.zeros((2, self.size, self.size))
        effects[0, states, states] = np.eye(len(self.matrix))
        effects[1, states, states] = _KNOCK * np.eye(len(self.matrix))
        effects[1, states, biases] = self.matrix
        effects[1, biases, biases] = np.eye(self.matrix.shape[1])
        return effects[: self.follow_jumps * (1 + self.has_bias)]

    @cached_property
    def _inverse_squares(self) -> np.ndarray:
        return np.linalg.pinv(self.matrix) ** 2


def _finite(values: np.ndarray, otherwise: float) -> np.ndarray:
    return np.where(np.isfinite(values), values, otherwise)


def _pinned(
    mean: np.ndarray, covariance: np.ndarray, entries: np.ndarray, values: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """With some `entries` known exactly."""
    if not len(entries):
        return mean, covariance
    mean, covariance = mean.copy(), covariance.copy()
    mean[entries], covariance[entries], covariance[:, entries] = values, 0.0, 0.0
    return mean, covariance
