"""Where a fit should start: the best of many cheap runs of the physics, spread over the priors."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from bhmopt.dynamics.system import System
from bhmopt.filtering.initial import InitialStates
from bhmopt.filtering.timeline import Timeline
from bhmopt.identification.scales import sensor_sizes
from bhmopt.identification.shooting import shooting
from bhmopt.identification.sketch import sketch
from bhmopt.inference.priors import Prior
from bhmopt.numerics.ascent import Derivatives, ascend

#: Candidates are drawn from between these quantiles of each prior.
_CENTRAL = (0.02, 0.98)
#: A prior that keeps its density towards zero is searched this many decades further down.
_DECADES = 8
#: The log standard deviation of a positive start that nobody has given: it may be six decades from its guess.
_START_SPREAD = 7.0
#: The best of each so many candidates is improved. The worse half is dropped after each round of iterations.
_HEAT, _ROUND = 8, 4
#: The last two get this many iterations, or fewer if a step promises less log density than this.
_ITERATIONS, _GAIN = 30, 0.1
#: A prior is wide if it spans more e-folds than this.
_WIDE = 4.0
_DIFFERENCE = 1e-6
#: The share of a reading's error that corrects its state, in runs that are not free.
_PULL = 0.5
#: The error of a run that has no value, as the inverse hyperbolic sine of a multiple of the signal.
_LOST = 20.0


@np.errstate(all="ignore")
def find_valley(
    system: System, timeline: Timeline, priors: Mapping[str, Prior], initial: InitialStates
) -> tuple[np.ndarray, np.ndarray]:
    """The parameters and starts with which the physics alone best follows the log. Nothing in it is random.

    The parameters are in the priors' coordinates. `initial` has a first guess at each learned start.
    """
    starts = initial.of_runs(system, timeline, 0 * initial.mean, any_row=True)[0]
    centre = starts.mean(axis=0)
    steps = sketch(timeline, starts - centre, system.continuous)
    unknown = _start_priors(system, timeline, initial, centre)
    if not (priors or unknown) or not steps.used.any():
        return np.zeros(len(priors)), centre
    signal = sensor_sizes(timeline)[0]
    free = _Runs(shooting(system, priors, steps), steps.used > 0, signal, [*priors.values()], unknown, centre)
    candidates = _candidates(free.priors, len(priors))
    for column, (name, prior) in enumerate(priors.items()):
        if name in system.lags:
            # Its valley is too narrow for draws, and has been found already.
            candidates[:, column] = prior.coordinate(np.array(system.parameters[name]))
    # Runs that are pulled towards the readings have far fewer false valleys, but lean on the noise.
    guided, guided_loss = replace(free, pull=_PULL).best(candidates[::2])
    nearby = _one_at_a_time(guided, candidates, free.priors)
    best, loss = free.best(np.vstack([guided, candidates[1::2], nearby]))
    # No free run follows an unstable or chaotic plant, and a sluggish model would miss it least.
    if guided_loss < loss and np.mean(free.errors(guided[None])[0][free.used] ** 2) > np.arcsinh(1) ** 2:
        best = guided
    return best[: len(priors)], free.values(best[None])[1][0]


def _start_priors(
    system: System, timeline: Timeline, initial: InitialStates, centre: np.ndarray
) -> dict[int, Prior]:
    """For each state whose start is uncertain."""
    signal, noise = sensor_sizes(timeline)
    priors = {}
    for state, (kind, guess) in enumerate(zip(initial.kinds, centre, strict=True)):
        if kind == "given" and initial.sd[state]:
            priors[state] = Prior.normal(guess, initial.sd[state])
        elif kind == "learned":
            priors[state] = (
                _lognormal(guess, _START_SPREAD) if guess > 0 else Prior.normal(guess, -guess or signal.max())
            )
        elif kind == "reading":
            # A reading that is lost in its noise does not tell a few cells from a thousand times as many.
            sd = noise[system.measurements.index(initial.sources[state])]
            below_noise = _lognormal(sd / 30, _START_SPREAD / 2)
            priors[state] = below_noise if abs(guess) < 3 * sd else Prior.normal(guess, sd)
    return priors


def _lognormal(median: float, spread: float) -> Prior:
    def log_pdf(value: np.ndarray) -> np.ndarray:
        return -0.5 * (np.log(value / median) / spread) ** 2 - np.log(value)

    return Prior(0.0, np.inf, np.log(median), spread, log_pdf, Prior.normal(0, 1).quantiles)


def _unit(prior: Prior) -> float:
    """An e-fold in the prior's coordinate, or its standard deviation if that is less or it has no bound."""
    return 1 / max(prior.scale, 1) if np.isfinite([prior.low, prior.high]).any() else 1.0


def _depth(prior: Prior) -> float:
    """How far below its median a prior still has its density, in its coordinate; 0 if not beyond its bulk."""
    if prior.low < 0:
        return 0.0
    bulk = prior.value(np.quantile(prior.quantiles, _CENTRAL[:1]))[0][0]
    lowest = max(bulk / 10**_DECADES, 1.5 * prior.low)
    z = prior.coordinate(np.array([bulk, lowest]))
    density = prior.log_density(z) - np.log(prior.value(z)[1])
    return -z[1] if lowest < bulk / 3 and density[1] > density[0] - 1 else 0.0


def _candidates(priors: Sequence[Prior], parameters: int) -> np.ndarray:
    """The medians, then an even design (candidates, priors) whose size follows from the priors' widths."""
    depths = np.array([_depth(prior) for prior in priors])
    low, high = np.array([np.quantile(prior.quantiles, _CENTRAL) for prior in priors]).T
    low = np.where(depths > 0, -depths, low)
    widths = (high - low) / [_unit(prior) for prior in priors]
    # Runs are nearly linear in their starts, so several unknown ones are little harder than one.
    width = widths[:parameters].sum() + widths[parameters:].max(initial=0)
    count = 2 * _HEAT * int(np.clip(width**2 / 256, 3, 48))
    # Multiples of the roots of primes fill a cube evenly, however many are taken.
    primes = [n for n in range(2, 20 * len(priors) + 20) if all(n % k for k in range(2, int(n**0.5) + 1))]
    levels = (0.5 + np.outer(np.arange(count), np.sqrt(primes[: len(priors)]))) % 1
    share = np.arange(count)[:, None] / count
    central = np.interp(levels, [0, 1], _CENTRAL)
    drawn = np.column_stack([np.quantile(prior.quantiles, central[:, i]) for i, prior in enumerate(priors)])
    # Rates that are all too large, as in the wrong unit of time, must come down together.
    together = drawn - np.maximum(2.5 * share - 0.25, 0) * depths
    candidates = np.where((depths > 0) & (share > 0.5), low + levels * (high - low), together)
    candidates[::3, parameters:] = 0
    candidates[0] = 0
    return candidates


def _one_at_a_time(point: np.ndarray, candidates: np.ndarray, priors: Sequence[Prior]) -> np.ndarray:
    """A heat along each wide prior through `point`, of which one value alone may be stranded on a plateau."""
    levels = np.quantile(candidates, (np.arange(_HEAT) + 0.5) / _HEAT, axis=0)
    wide = np.ptp(levels, axis=0) > [_WIDE * _unit(prior) for prior in priors]
    return np.where(np.eye(len(point), dtype=bool)[wide, None], levels, point).reshape(-1, len(point))


@dataclass(frozen=True, eq=False)
class _Runs:
    """The posterior of the physics with white noise, at many points (sets, priors) at once."""

    shooting: Callable[[np.ndarray], np.ndarray]
    used: np.ndarray
    signal: np.ndarray
    parameters: Sequence[Prior]
    starts: Mapping[int, Prior]
    centre: np.ndarray
    pull: float = 0.0

    @cached_property
    def priors(self) -> list[Prior]:
        return [*self.parameters, *self.starts.values()]

    def values(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The parameters, and every state's start."""
        values = np.column_stack([prior.value(z)[0] for prior, z in zip(self.priors, points.T, strict=True)])
        starts = np.tile(self.centre, (len(points), 1))
        starts[:, list(self.starts)] = values[:, len(self.parameters) :]
        return values[:, : len(self.parameters)], starts

    def errors(self, points: np.ndarray) -> np.ndarray:
        """In units of each signal, and compressed, so that a run that blows up still shows the way back."""
        sets = np.column_stack([*self.values(points), np.full(len(points), self.pull)])
        errors = self.shooting(sets) / np.where(self.signal, self.signal, 1)
        return np.clip(np.nan_to_num(np.arcsinh(errors), nan=_LOST), -_LOST, _LOST)

    def variances(self, errors: np.ndarray) -> np.ndarray:
        """Of each sensor (sets, sensors), with a share of all, lest one be fitted at the others' cost."""
        squares = np.sum(errors**2, axis=1)
        pooled = squares.sum(axis=1, keepdims=True) / self.used.sum()
        return squares / np.maximum(self.used.sum(axis=0), 1) + 0.1 * pooled + 1e-10

    def best(self, candidates: np.ndarray) -> tuple[np.ndarray, float]:
        """The least loss that Levenberg–Marquardt reaches from the first candidate and the better others."""
        # Heats, since the best overall would share one plateau. A wide prior would favour that plateau too.
        heats = np.array_split(np.arange(1, len(candidates)), len(candidates) // _HEAT)
        misfit = np.log(self.variances(self.errors(candidates))) @ self.used.sum(axis=0)
        units = np.array([_unit(prior) for prior in self.priors])
        points = candidates[[0, *(heat[misfit[heat].argmin()] for heat in heats)]] / units
        while True:
            steps = _ROUND if len(points) > 2 else _ITERATIONS
            points, at = ascend(
                lambda z, _: self._derivatives(z * units, units), points, tolerance=_GAIN, steps=steps
            )
            if len(points) <= 2:
                return points[at.value.argmax()] * units, -at.value.max()
            points = points[np.argsort(-at.value)[: (len(points) + 1) // 2]]

    def _derivatives(self, points: np.ndarray, units: np.ndarray) -> Derivatives:
        """The log posterior, with slopes in these `units`."""
        errors = self.errors(points)
        variances = self.variances(errors)
        moved = self.errors(np.vstack(points[:, None] + _DIFFERENCE * np.diag(units)))
        slopes = (moved.reshape(*points.shape, *errors.shape[1:]) - errors[:, None]) / _DIFFERENCE
        slopes = (slopes / np.sqrt(variances)[:, None, None])[..., self.used]
        residuals = (errors / np.sqrt(variances)[:, None])[:, self.used, None]
        priors = [prior.derivatives(z) for prior, z in zip(self.priors, points.T, strict=True)]
        density, slope, curvature = np.transpose(priors, (1, 2, 0))
        return Derivatives.checked(
            density.sum(axis=1) - np.log(variances) @ self.used.sum(axis=0) / 2,
            slope * units - (slopes @ residuals)[..., 0],
            slopes @ slopes.mT + np.eye(len(units)) * (curvature * units**2)[:, None],
        )
