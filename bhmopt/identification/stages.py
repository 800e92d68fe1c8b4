"""The fits that come before the discrepancy: the physics with disturbances, and then with no error at all."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from bhmopt.dynamics.system import System
from bhmopt.errors import FitError
from bhmopt.filtering.equations import Coefficients, HybridEquations
from bhmopt.filtering.initial import InitialStates
from bhmopt.filtering.passes import MOST_SUBSTEPS
from bhmopt.filtering.timeline import Timeline
from bhmopt.filtering.wild import GATE, spikes, without_wild
from bhmopt.identification.basis import Basis, ErrorPrior
from bhmopt.identification.likelihood import EARLY_POINTS, LogPosterior
from bhmopt.identification.scales import Scales, sensor_sizes
from bhmopt.identification.search import GAIN, Mode, find_mode, polished
from bhmopt.identification.starts import FirstGuess, first_guess, read_states, with_parameters
from bhmopt.identification.structure import doubtful_states
from bhmopt.inference.priors import Prior

#: A disturbance and a run's offset are expected to be this share of their error's natural size.
_NOISE_SHARE = 0.1
#: Runs are expected to start this share of a state's spread apart; and a recorded start, to be this far off.
_START_SHARE, _RECORDED_START_SHARE = 0.3, 0.03
_SENSOR_FLOOR = 1e-4  # of the signal
_TOLERANCE = 2e-7  # of a sum of squares
_REFITS = 2


@dataclass(frozen=True, eq=False)
class Stages:
    system: System
    #: With every reading, wild or not.
    timeline: Timeline
    priors: Mapping[str, Prior]
    #: The starts that the user gave.
    initial: InitialStates
    progress: Callable[[], object]
    robust: bool = True

    def refuse_oversize(self, names: Sequence[str], varying: Sequence[str]) -> None:
        """Before any search, from the scales at the priors' medians."""
        guess = first_guess(self.system, self._tame, self.priors, self.initial, search=False)
        Basis(self.system, guess.scales, names, varying, self.priors, self.timeline.rows.used.sum())

    def first_posterior(self) -> LogPosterior:
        """With a disturbance in every rate, and scales from the readings alone.

        A hidden state's rate has no lasting error yet. One would move the state's level, which no sensor
        confirms, to wherever a wrong term fits best. So the search starts where the balances close.
        """
        guess, names = self._guess, doubtful_states(self.system)
        errors = ErrorPrior.unrepeatable(self.system, guess.scales, names, self.priors)
        substeps = int(self.system.continuous)
        posterior = self._posterior(self._tame, guess.scales, errors, guess.initial, guess.widths, substeps)
        read = read_states(self.system, self._tame)
        hidden = np.array([self.system.names.index(name) not in read for name in names])
        posterior = posterior.with_medians(offset_sd=np.where(hidden, 0, posterior.medians.offset_sd))
        return replace(posterior, brief=np.flatnonzero(hidden).tolist())

    def first(self) -> Mode:
        """The fit with disturbances, in the valley that free runs have found."""
        posterior = self.first_posterior().early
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
        mode = self._settled(posterior, start, gain=0.3)
        # A fault that is no spike has swollen the noise of this fit, which would then hide lesser faults.
        for _ in range(_REFITS * self.robust):
            seen = mode.posterior.timeline
            kept = _screened(seen, mode)
            if (kept.rows.used == seen.rows.used).all():
                break
            mode = self._settled(mode.posterior.on(kept), mode.trial.vector, gain=0.3)
        return mode

    def _in_valley(self, posterior: LogPosterior) -> np.ndarray:
        start = np.zeros(posterior.size)
        start[posterior.at.parameters] = self._guess.parameters
        return start

    def plain(self, earlier: Mode) -> Mode:
        """The fit of the physics alone, with white sensor noise and no other error."""
        posterior, modes = self.following(earlier, (), ()), []
        for start in (posterior.resumed(earlier.posterior, earlier.trial.vector), self._in_valley(posterior)):
            start = posterior.early.with_matched_noise(start)
            modes.append(find_mode(posterior.early, start, iterations=20, gain=0.5, progress=self.progress))
        return self._settled(posterior, min(modes, key=lambda mode: mode.objective).trial.vector)

    def least_squares(self, plain: Mode) -> Mode:
        posterior = replace(plain.posterior, prior_weight=1e-4)
        gain = _TOLERANCE * posterior.used.sum()
        mode = find_mode(posterior, plain.trial.vector, iterations=6, gain=gain, progress=self.progress)
        return mode if mode.remaining < gain else polished(mode, plain.posterior, gain)

    def _settled(self, posterior: LogPosterior, vector: np.ndarray, gain: float = GAIN) -> Mode:
        """The mode, with as many integration steps as it turns out to need."""
        while True:
            mode = find_mode(posterior, vector, gain=gain, progress=self.progress)
            equations, _ = mode.trial.filtered.accurate_equations()
            if equations is posterior.equations or not np.isfinite(mode.objective):
                return mode
            posterior = replace(posterior, equations=equations)
            vector = mode.trial.vector

    def following(self, earlier: Mode, names: Sequence[str], varying: Sequence[str]) -> LogPosterior:
        """The posterior with other errors, scaled along the states that an `earlier` fit estimated."""
        before = earlier.posterior
        timeline = _screened(self.timeline, earlier) if self.robust else self.timeline
        filtered = before.on(timeline).trial(earlier.trial.vector).filtered
        slopes, rows = filtered.sample(EARLY_POINTS)
        states, after = (
            part[:, : len(self.system.states), 0] for part in (slopes.estimate, slopes.next_carry)
        )
        values = with_parameters(
            self.system, self.priors, states, rows.known, filtered.coefficients.parameters
        )
        changes = (after - states)[rows.length > 0] / rows.length[rows.length > 0, None]
        scales = Scales.along(self.system, timeline, values, 1e-3 * before.medians.spread, changes)
        errors = ErrorPrior.unrepeatable(self.system, scales, names, self.priors)
        if names:
            errors = errors.with_repeatable(
                self.system, scales, varying, self.priors, timeline.rows.used.sum()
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
        # What grows starts small, and its start is known and varies only in proportion.
        seeds = self._guess.seeds & (initial.mean > 0)
        spread = np.where(seeds, np.minimum(initial.mean, scales.spread), scales.spread)
        start_width = np.where(seeds, initial.mean, start_width)
        for kind, share in (
            ("learned", _START_SHARE * spread),
            ("column", recorded * spread),
            ("reading", scales.spread),
        ):
            sd[initial.of_kind(kind)] = share[initial.of_kind(kind)]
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

    @cached_property
    def _tame(self) -> Timeline:
        """The readings that the first fit sees."""
        return self.timeline.without(spikes(self.timeline)) if self.robust else self.timeline

    @cached_property
    def _guess(self) -> FirstGuess:
        return first_guess(self.system, self._tame, self.priors, self.initial, search=True)


def _screened(timeline: Timeline, mode: Mode) -> Timeline:
    """`timeline` without the readings that are wild under the fit `mode`."""
    return without_wild(
        timeline, lambda rows: mode.posterior.on(rows).trial(mode.trial.vector, GATE).filtered
    )
