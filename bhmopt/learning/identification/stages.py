"""The sequence of fits, each of which starts the next: disturbances, then the discrepancy, then none."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from bhmopt.dynamics.hybrid.equations import Coefficients, HybridEquations
from bhmopt.dynamics.hybrid.filtering import MOST_SUBSTEPS
from bhmopt.dynamics.hybrid.initial import InitialStates, first_readings
from bhmopt.dynamics.hybrid.timeline import Timeline
from bhmopt.dynamics.hybrid.wild import GATE, lone_surprises, plainly_wild, spikes
from bhmopt.dynamics.system import System
from bhmopt.errors import FitError, LimitError
from bhmopt.learning.identification.basis import ErrorPrior
from bhmopt.learning.identification.likelihood import LogPosterior
from bhmopt.learning.identification.scales import Scales, sensor_sizes
from bhmopt.learning.identification.search import Mode, find_mode
from bhmopt.learning.identification.starts import guessed_start
from bhmopt.learning.identification.valley import Valley, find_valley
from bhmopt.learning.posterior.priors import Prior

#: The early stages see this many points of a long log. They only have to find the right valley.
_EARLY_POINTS = 2000
#: A disturbance and a run's offset are expected to be this share of their error's natural size.
_NOISE_SHARE = 0.1
#: Runs are expected to start this share of a state's spread apart; and a recorded start, to be this far off.
_START_SHARE, _RECORDED_START_SHARE = 0.3, 0.03
_SENSOR_FLOOR = 1e-4  # of the signal
_MOST_ENTRIES = 200_000_000  # of the Jacobian, which is then 1.6 GB


@dataclass(frozen=True, eq=False)
class Stages:
    system: System
    #: With every reading, wild or not.
    timeline: Timeline
    priors: Mapping[str, Prior]
    #: The starts that the user gave.
    initial: InitialStates
    progress: Callable[[], object]

    def first_posterior(self) -> LogPosterior:
        """With a disturbance in every rate, and scales from the readings alone.

        A hidden state's rate has no lasting error yet. One would move the state's level, which no sensor
        confirms, to wherever a wrong term fits best. So the search starts where the balances close.
        """
        timeline, initial, width, scales, _ = self._first_guess
        errors = ErrorPrior.unrepeatable(self.system, scales, list(self.system.states), self.priors)
        posterior = self._posterior(timeline, scales, errors, initial, width, int(self.system.continuous))
        hidden = ~np.isin(range(len(width)), list(self._read_states(timeline)))
        medians = replace(posterior.medians, offset_sd=np.where(hidden, 0, posterior.medians.offset_sd))
        return replace(posterior, medians=medians, brief=np.flatnonzero(hidden).tolist())

    def first(self) -> Mode:
        """The fit with disturbances, in the valley that free runs have found."""
        posterior = _early(self.first_posterior())
        start = self._in_valley(posterior)
        while not np.isfinite(posterior.trial(start).filtered.loss):
            if not 0 < posterior.equations.substeps < MOST_SUBSTEPS:
                raise FitError(
                    "The model has no finite value along the log, at the priors' medians or at draws from "
                    "them. Check the priors and the units of time, and give initial= for states that are "
                    "not measured."
                )
            posterior = replace(posterior, equations=posterior.equations.finer.finer)
        # With noise of the wrong size, the first steps would use the parameters to scale it.
        sized = (posterior.with_disturbances(start, level) for level in (1, 0, -1, -2))
        start = min(sized, key=lambda each: posterior.trial(each).filtered.loss)
        return self._settled(posterior, start, gain=0.3)

    def _in_valley(self, posterior: LogPosterior) -> np.ndarray:
        start = np.zeros(posterior.size)
        start[posterior.at.parameters] = self._first_guess[-1].parameters
        return start

    def with_errors(self, earlier: Mode, names: Sequence[str], varying: Sequence[str]) -> Mode:
        """The fit with every kind of error in `names`, and a repeatable one in the `varying` parameters."""
        posterior = self.following(earlier, names, varying)
        vector, scales = posterior.resumed(earlier.posterior, earlier.trial.vector), None
        if posterior.equations.errors.targets[: len(names)] != earlier.posterior.equations.errors.targets:
            vector[posterior.at.disturbance_sd], vector[posterior.at.disturbance_time] = 0, 0
        if len(posterior.timeline) > 2 * _EARLY_POINTS:
            mode = find_mode(_early(posterior), vector, gain=0.5, progress=self.progress)
            vector, scales = mode.trial.vector, mode.scales
        return self._screened(self._settled(posterior, vector, scales))

    def plain(self, earlier: Mode) -> Mode:
        """The fit of the physics alone, with white sensor noise and no other error."""
        posterior, modes = self.following(earlier, (), ()), []
        for start in (posterior.resumed(earlier.posterior, earlier.trial.vector), self._in_valley(posterior)):
            start = _early(posterior).with_matched_noise(start)
            modes.append(find_mode(_early(posterior), start, iterations=20, gain=0.5, progress=self.progress))
        return self._settled(posterior, min(modes, key=lambda mode: mode.objective).trial.vector)

    def least_squares(self, plain: Mode) -> Mode:
        posterior = replace(plain.posterior, prior_weight=1e-4)
        return find_mode(posterior, plain.trial.vector, iterations=20, gain=1e-5, progress=self.progress)

    def _settled(
        self, posterior: LogPosterior, vector: np.ndarray, scales: np.ndarray | None = None, **options: float
    ) -> Mode:
        """The mode, with as many integration steps as it turns out to need."""
        while True:
            mode = find_mode(posterior, vector, scales, progress=self.progress, **options)  # type: ignore[arg-type]
            equations, _ = mode.trial.filtered.accurate_equations()
            if equations is posterior.equations or not np.isfinite(mode.objective):
                return mode
            posterior = replace(posterior, equations=equations)
            vector, scales = mode.trial.vector, mode.scales

    def _screened(self, mode: Mode) -> Mode:
        """The same fit, once it agrees with itself on which readings are wild."""
        for _ in range(3):
            timeline = self._without_wild(mode)
            if np.array_equal(timeline.rows.used, mode.posterior.timeline.rows.used):
                break
            mode = self._settled(replace(mode.posterior, timeline=timeline), mode.trial.vector, mode.scales)
        return mode

    def _without_wild(self, mode: Mode) -> Timeline:
        whole = self.timeline.with_rows(used=self.timeline.rows.used * ~plainly_wild(self.timeline))
        gated = replace(mode.posterior, timeline=whole).trial(mode.trial.vector, GATE).filtered
        if not np.isfinite(gated.loss):
            return whole.with_rows(used=whole.rows.used * ~spikes(whole))
        return whole.with_rows(used=whole.rows.used * ~lone_surprises(gated))

    def following(self, earlier: Mode, names: Sequence[str], varying: Sequence[str]) -> LogPosterior:
        """The posterior with other errors, scaled along the states that an `earlier` fit estimated."""
        before = earlier.posterior
        timeline = self._without_wild(earlier)
        filtered = replace(before, timeline=timeline).trial(earlier.trial.vector).filtered
        slopes, rows = filtered.sample(_EARLY_POINTS)
        states, after = (
            part[:, : len(self.system.states), 0] for part in (slopes.estimate, slopes.next_carry)
        )
        values = self._values(states, rows.known, filtered.coefficients.parameters)
        changes = (after - states)[rows.length > 0] / rows.length[rows.length > 0, None]
        scales = Scales.along(self.system, timeline, values, 1e-3 * before.medians.spread, changes)
        errors = ErrorPrior.unrepeatable(self.system, scales, names, self.priors)
        if names:
            moving = [name for name in varying if scales.slopes[:, self.system.names.index(name)].any()]
            errors = errors.with_repeatable(
                self.system, scales, {name: self.priors[name] for name in moving}, [*self.priors]
            )
        if (entries := timeline.rows.used.sum() * len(errors.groups)) > _MOST_ENTRIES:
            raise LimitError(
                f"The log's readings times the discrepancy's weights are {entries:,.0f}, and the limit is "
                f"{_MOST_ENTRIES:,}. Thin the log, or name the doubtful terms, as in discrepancy=['k']."
            )
        # The prior of a learned start only says how large it is, which the fit now knows better.
        initial = replace(before.medians.initial, mean=filtered.coefficients.initial.mean)
        width = np.maximum(np.abs(initial.mean), 2 * scales.spread)
        return self._posterior(timeline, scales, errors, initial, width, before.equations.substeps)

    def _posterior(
        self,
        timeline: Timeline,
        scales: Scales,
        errors: ErrorPrior,
        initial: InitialStates,
        start_width: np.ndarray,
        substeps: int,
    ) -> LogPosterior:
        signal, noise = sensor_sizes(timeline)
        sd, sizes = initial.sd.copy(), _NOISE_SHARE * errors.sizes[: errors.errors.disturbed]
        # The plain fit takes a recorded start as exact, as it does the physics.
        recorded = _RECORDED_START_SHARE * bool(len(sizes))
        for kind, share in (("learned", _START_SHARE), ("column", recorded), ("reading", 1.0)):
            sd[initial.of_kind(kind)] = share * scales.spread[initial.of_kind(kind)]
        # A sensor with no readings is taken to be good to a hundredth of what it would have read.
        unread = 0.01 * np.nan_to_num(self.system.compiled.measurements(scales.values).std(axis=0))
        noise = np.where(signal > 0, noise, np.where(unread > 0, unread, 1.0))
        times = np.full(len(sizes), np.sqrt(scales.period * scales.duration))
        medians = Coefficients(
            np.zeros(0), np.zeros(0), noise, sizes, times, sizes, scales.spread, replace(initial, sd=sd)
        )
        equations = HybridEquations(self.system, tuple(self.priors), errors.errors, substeps)
        priors = list(self.priors.values())
        return LogPosterior(equations, timeline, priors, errors, medians, start_width, _SENSOR_FLOOR * signal)

    def _values(self, states: np.ndarray, known: np.ndarray, parameters: np.ndarray) -> np.ndarray:
        values = np.hstack([states, known])
        values[:, [self.system.names.index(name) for name in self.priors]] = parameters
        return values

    def _read_states(self, timeline: Timeline) -> dict[int, int]:
        """The position of each state that a sensor reads directly, and that of the sensor."""
        system, read = self.system, timeline.rows.used.any(axis=0)
        return {
            system.names.index(state): system.measurements.index(name)
            for name, state in system.measured_states.items()
            if read[system.measurements.index(name)]
        }

    @cached_property
    def _first_guess(self) -> tuple[Timeline, InitialStates, np.ndarray, Scales, Valley]:
        """The priors of the starts, the width of each learned one, and scales from the readings alone."""
        system, initial = self.system, self.initial
        timeline = self.timeline.with_rows(used=self.timeline.rows.used * ~spikes(self.timeline))
        kinds, sources, mean = list(initial.kinds), list(initial.sources), initial.mean.copy()
        signal, sensors = sensor_sizes(timeline)[0], range(len(system.measurements))
        earliest = np.ma.masked_invalid([first_readings(timeline, j, any_row=True) for j in sensors])
        readings = earliest.mean(axis=1).filled(np.nan)
        read = self._read_states(timeline)
        for i, j in read.items():
            if (
                kinds[i] == "learned"
                and np.isfinite(first_readings(timeline, j, any_row=False)).mean() >= 0.5
            ):
                kinds[i], sources[i], mean[i] = "reading", system.measurements[j], readings[j]
        initial = replace(initial, kinds=tuple(kinds), sources=tuple(sources), mean=mean)
        starts, learned = initial.of_runs(system, timeline, 0 * mean)[0], initial.of_kind("learned")
        mean[initial.of_kind("column")] = starts[:, initial.of_kind("column")].mean(axis=0)
        medians = np.array([prior.value(np.zeros(1))[0][0] for prior in self.priors.values()])
        values = self._values(
            np.repeat(starts, np.diff(timeline.bounds), axis=0), timeline.rows.known, medians
        )
        mean[learned] = guessed_start(system, timeline, values, learned, readings)[learned]
        valley = find_valley(system, timeline, self.priors, initial)
        mean[learned] = valley.starts[learned]
        values[:, learned] = mean[learned]
        for (name, prior), z in zip(self.priors.items(), valley.parameters, strict=True):
            values[:, system.names.index(name)] = prior.value(z)[0]

        lower, upper = system.bounds(system.states, system.defaults)
        size = np.maximum(np.abs(values[:, : len(mean)]).max(axis=0), initial.sd)
        size = np.where(
            size > 0, size, np.where(np.isfinite(upper - lower), (upper - lower) / 2, signal.max())
        )
        # Until there is a fit, a hidden state is taken to vary by a fifth of its size.
        least = 0.2 * size
        for i, j in read.items():
            (points,) = np.nonzero(timeline.rows.used[:, j])
            values[:, i] = np.interp(np.arange(len(values)), points, timeline.rows.readings[points, j])
            least[i] = signal[j]
        sample = values[:: 1 + len(values) // _EARLY_POINTS]
        scales = Scales.along(system, timeline, sample, least)
        return timeline, initial, np.maximum(size, 2 * least), scales, valley


def _early(posterior: LogPosterior) -> LogPosterior:
    if len(posterior.timeline) <= 2 * _EARLY_POINTS:
        return posterior
    return replace(posterior, timeline=posterior.timeline.head(_EARLY_POINTS))
