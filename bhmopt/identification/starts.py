"""Where the fits set out from: the states' starts, the parameters, and scales from the readings alone."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from bhmopt.dynamics.scales import first_positive
from bhmopt.dynamics.steady import steady_state
from bhmopt.dynamics.system import System
from bhmopt.filtering.initial import InitialStates, first_readings
from bhmopt.filtering.timeline import Timeline
from bhmopt.identification.scales import Scales, sensor_sizes
from bhmopt.identification.structure import growing_states
from bhmopt.identification.valley import find_valley
from bhmopt.inference.priors import Prior

#: Scales are taken from about this many points, or from far fewer if they only serve to size the problem.
_POINTS, _FEW_POINTS = 2000, 20


@dataclass(frozen=True, eq=False)
class FirstGuess:
    #: The priors of the starts, and the width of each learned one.
    initial: InitialStates
    widths: np.ndarray
    #: In the priors' coordinates.
    parameters: np.ndarray
    scales: Scales
    #: Whether each state multiplies itself from its start, as cells and cases do.
    seeds: np.ndarray


def first_guess(
    system: System, timeline: Timeline, priors: Mapping[str, Prior], given: InitialStates, *, search: bool
) -> FirstGuess:
    """Without a `search` of the priors, the parameters are their medians."""
    kinds, sources, mean = list(given.kinds), list(given.sources), given.mean.copy()
    signal, noise = sensor_sizes(timeline)
    earliest = np.ma.masked_invalid([first_readings(timeline, j, any_row=True) for j in range(len(signal))])
    readings = earliest.mean(axis=1).filled(np.nan)
    read = read_states(system, timeline)
    for i, j in read.items():
        if kinds[i] == "learned" and np.isfinite(first_readings(timeline, j, any_row=False)).mean() >= 0.5:
            kinds[i], sources[i], mean[i] = "reading", system.measurements[j], readings[j]
    initial = replace(given, kinds=tuple(kinds), sources=tuple(sources), mean=mean)
    starts = initial.of_runs(system, timeline, 0 * mean)[0]
    learned, recorded = initial.of_kind("learned"), initial.of_kind("column")
    mean[recorded] = starts[:, recorded].mean(axis=0)

    def trajectory(coordinates: np.ndarray) -> np.ndarray:
        parameters = [prior.value(z)[0] for prior, z in zip(priors.values(), coordinates, strict=True)]
        states = np.repeat(starts, np.diff(timeline.bounds), axis=0)
        return with_parameters(system, priors, states, timeline.rows.known, np.array(parameters))

    parameters = np.zeros(len(priors))
    mean[learned] = guessed_start(system, timeline, trajectory(parameters), learned, readings)[learned]
    best_starts = mean
    if search:
        parameters, best_starts = find_valley(system, timeline, priors, initial)
    starts[:, learned] = mean[learned] = best_starts[learned]
    values = trajectory(parameters)

    lower, upper = system.bounds(system.states, system.defaults)
    size = np.maximum(np.abs(starts).max(axis=0), initial.sd)
    size = np.where(size > 0, size, np.where(np.isfinite(upper - lower), (upper - lower) / 2, signal.max()))
    # Until there is a fit, a hidden state is taken to vary by a fifth of its size.
    least = 0.2 * size
    for i, j in read.items():
        (points,) = np.nonzero(timeline.rows.used[:, j])
        values[:, i] = np.interp(np.arange(len(values)), points, timeline.rows.readings[points, j])
        least[i] = signal[j]
    stride = 1 + len(values) // (_POINTS if search else _FEW_POINTS)
    scales = Scales.along(system, timeline, values[::stride], least)

    seeds = np.isin(range(len(mean)), growing_states(system, scales) if search else ())
    for i, j in read.items():
        # A first reading that is lost in its noise says nothing of a few cells. The growth that follows does.
        if seeds[i] and kinds[i] == "reading" and abs(mean[i]) < 3 * noise[j]:
            kinds[i], sources[i], mean[i] = "learned", "", best_starts[i]
    initial = replace(initial, kinds=tuple(kinds), sources=tuple(sources))
    return FirstGuess(initial, np.maximum(size, 2 * least), parameters, scales, seeds)


def with_parameters(
    system: System, learned: Iterable[str], states: np.ndarray, known: np.ndarray, parameters: np.ndarray
) -> np.ndarray:
    """The system's values (points, names), with the `learned` ones set to `parameters`."""
    values = np.hstack([states, known])
    values[:, [system.names.index(name) for name in learned]] = parameters
    return values


def read_states(system: System, timeline: Timeline) -> dict[int, int]:
    """The position of each state that a sensor reads directly, and that of the sensor."""
    sampled = timeline.rows.used.any(axis=0)
    return {
        system.names.index(state): system.measurements.index(name)
        for name, state in system.measured_states.items()
        if sampled[system.measurements.index(name)]
    }


@np.errstate(all="ignore")
def guessed_start(
    system: System, timeline: Timeline, values: np.ndarray, unknown: np.ndarray, readings: np.ndarray
) -> np.ndarray:
    """The first row of `values` (points, names), with its `unknown` states set.

    They match the first `readings` if a sensor sees them. The others have the model's own start, or else
    are steady, or else have the readings' size.
    """
    start, present = values[0].copy(), np.isfinite(readings)
    lower, upper = system.bounds(system.states, system.defaults)
    own = np.array([name in system.initial for name in system.states])
    size = np.abs(timeline.rows.readings * timeline.rows.used).max() or 1.0
    start[unknown] = np.where(own | np.isfinite(upper - lower), system.typical[: len(own)], size)[unknown]

    def solved(guess: np.ndarray, free: np.ndarray, least: float, **goal: Any) -> np.ndarray:
        """States that are positive stay above `least`."""
        states = guess[: len(lower)]
        limits = np.array([np.where(states > 0, least, -np.inf), np.full(len(states), np.inf)])
        sizes = first_positive(np.abs(states))
        return steady_state(system, guess, free, limits=limits, sizes=sizes, frozen=True, **goal)

    seen = np.nan_to_num(system.measure(start[None])[1][0, present][:, unknown]).any(axis=0)
    start = solved(start, unknown[seen], -np.inf, resting=unknown[:0], readings=readings)

    hidden = unknown[~seen & ~own[unknown]]
    steady = solved(start, hidden, 0.0, resting=hidden)
    # A batch is steady only once it is used up, and each search for that goes on towards zero.
    settled = np.abs(np.log(solved(steady, hidden, 0.0, resting=hidden) / steady)[hidden]) < 0.5
    settled &= steady[hidden] != start[hidden]
    start[hidden[settled]] = steady[hidden[settled]]
    return start
