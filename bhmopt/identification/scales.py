"""The natural size of each state, rate and sensor, so that no prior depends on the user's units."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from bhmopt.dynamics.system import System
from bhmopt.errors import FitError
from bhmopt.filtering.passes import FilterPass
from bhmopt.filtering.timeline import Timeline

#: Limits this many times wider than an input's data say "unbounded", not where the plant will run.
_WIDEST_LIMITS = 5.0
#: A constant error of a rate's natural size may move a state by this many of its standard deviations.
_LARGEST_RESPONSE = 5.0
#: A variable whose effect on a rate is below this share is not in its equation, but for rounding.
NEGLIGIBLE = 1e-9


@dataclass(frozen=True, eq=False)
class Scales:
    """Sizes along one trajectory. For a discrete model, a rate is the change in one step."""

    #: The trajectory, as (points, names).
    values: np.ndarray
    #: Whether each state affects the readings. Those that do not must leave the rest of the fit unchanged.
    observable: np.ndarray
    #: Each state's standard deviation, and the size of its rate.
    spread: np.ndarray
    rates: np.ndarray
    #: The root mean square slope (states, names) of each rate.
    slopes: np.ndarray
    #: The middle and the width of the range of each of the system's names. A constant's width is 0.
    centre: np.ndarray
    width: np.ndarray
    #: The usual interval between points, and the usual length of a run.
    period: float
    duration: float

    @classmethod
    @np.errstate(all="ignore")
    def along(
        cls,
        system: System,
        timeline: Timeline,
        values: np.ndarray,
        least_spread: np.ndarray,
        changes: np.ndarray | None = None,
    ) -> Self:
        """`changes` are the states' changes over whole steps, per unit of time, if a fit has shown them."""
        n, lengths = len(system.states), timeline.rows.length
        rates, jacobian = system.compiled.rates.linearize(values)
        if not system.continuous:
            rates, jacobian = rates - values[:, :n], jacobian - np.eye(*jacobian.shape[1:])
        if not (finite := np.isfinite(rates).all(axis=1)).any():
            raise FitError(
                "The model has no finite rates at the log's readings and the priors' medians. Check the "
                "priors, and give initial= for the states that are not measured."
            )
        values, jacobian = values[finite], np.nan_to_num(jacobian[finite], posinf=0, neginf=0)
        spread, slopes = np.maximum(values[:, :n].std(axis=0), least_spread), _size(jacobian)
        period, duration = float(np.median(lengths[lengths > 0])), float(lengths.sum() / timeline.runs)
        unit = 1.0 if system.continuous else system.dt
        net = np.minimum(
            _size(rates[finite]), unit * (spread / period if changes is None else _size(changes))
        )

        # A state that settles quickly has a small net rate, but its terms are as large as its relaxation.
        # In a fast equilibrium they cancel between equations, and an error of their size would be absurd.
        relaxation = np.diagonal(slopes) * spread
        mean = np.mean(jacobian[:, :, :n] * spread / spread[:, None], axis=0)
        seen = _observable(system, timeline, values, slopes[:, :n] * spread)
        responses = np.abs(np.linalg.pinv(unit / duration * np.eye(n) - mean))
        response = responses.max(axis=0, where=seen[:, None] | ~seen, initial=0)
        slopes = slopes * np.fmin(1, _LARGEST_RESPONSE * spread / response / relaxation)[:, None]
        sizes = np.maximum(np.hypot(net, np.diagonal(slopes) * spread), unit * spread / duration)
        centre, width = _ranges(system, timeline, values, spread, sizes[seen], slopes[seen])
        return cls(values, seen, spread, sizes, slopes, centre, width, period, duration)


def _size(values: np.ndarray) -> np.ndarray:
    """The root mean square over the rows, but for a brief transient."""
    sizes = np.abs(values)
    cap = np.quantile(sizes, 0.95, axis=0)
    return np.sqrt(np.mean(np.minimum(sizes, np.where(cap > 0, cap, np.inf)) ** 2, axis=0))


def _ranges(
    system: System,
    timeline: Timeline,
    values: np.ndarray,
    spread: np.ndarray,
    rates: np.ndarray,
    slopes: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    low, high, inputs = values.min(axis=0), values.max(axis=0), system.input_columns
    low[inputs], high[inputs] = input_ranges(system, timeline).T
    width = high - low
    width[: len(spread)] = np.maximum(width[: len(spread)], 2 * spread)
    # A recorded parameter is measured by what it takes to move a rate. One that moves by less than that, and
    # only between runs, would just come to label them.
    recorded = slice(inputs.stop, None)
    telling = np.min(rates[:, None] / slopes[:, recorded], axis=0, initial=np.inf)
    steps = np.diff(timeline.rows.known[:, len(system.inputs) :], axis=0)
    moves = np.delete(steps, timeline.bounds[1:-1] - 1, axis=0).any(axis=0) & (telling < np.inf)
    width[recorded] = np.where(moves | (width[recorded] >= telling), np.maximum(width[recorded], telling), 0)
    return (low + high) / 2, width


def input_ranges(system: System, timeline: Timeline) -> np.ndarray:
    """Where each input may be expected (inputs, 2): its limits, or around its data if those are far wider."""
    data = timeline.rows.known[:, : len(system.inputs)]
    low, high = data.min(axis=0), data.max(axis=0)
    lower, upper = system.bounds(system.inputs, system.defaults)
    size = np.where(high > low, high - low, np.where(low == 0, np.minimum(upper - lower, 1e300), np.abs(low)))
    size = np.where(size < 1e300, size, 1.0)
    reach = size * np.where(np.isfinite(upper - lower), _WIDEST_LIMITS / 2, 0.25)
    return np.column_stack([np.clip(lower, low - reach, low), np.clip(upper, high, high + reach)])


def _observable(system: System, timeline: Timeline, values: np.ndarray, coupling: np.ndarray) -> np.ndarray:
    """Whether each state reaches a sensor with readings. `coupling` is each state's effect on each rate."""
    slopes = system.measure(values[:: 1 + len(values) // 20])[1][:, timeline.rows.used.any(axis=0)]
    seen = np.nan_to_num(slopes[..., : len(coupling)]).any(axis=(0, 1))
    for _ in coupling:
        strongest = coupling[seen].max(axis=1, keepdims=True, initial=0)
        seen = seen | (coupling[seen] > NEGLIGIBLE * strongest).any(axis=0)
    return seen


@np.errstate(all="ignore")
def follows(filtered: FilterPass) -> bool:
    """Whether a pass predicts the readings better than a constant would, of the sensors that move."""
    rows = filtered.timeline.rows
    spread = filtered.timeline.signals
    judged = (rows.used != 0) & (spread > NEGLIGIBLE * np.abs(rows.readings).max(axis=0))
    return bool(np.sum((filtered.errors / spread)[judged] ** 2) <= judged.sum())


def sensor_sizes(timeline: Timeline) -> tuple[np.ndarray, np.ndarray]:
    """Each sensor's standard deviation, and a first guess at its noise. Both are 0 with no readings."""
    signal, noise = np.zeros((2, timeline.rows.used.shape[1]))
    for sensor, used in enumerate(timeline.rows.used.T.astype(bool)):
        if len(readings := timeline.rows.readings[used, sensor]):
            exact = readings[timeline.exact[used, sensor]]
            # What was never detected may be anywhere below its limit.
            least = abs(readings[0]) * (1e-3 if len(exact) else 1)
            signal[sensor] = (readings.std() if len(exact) else 0) or least or 1.0
            # Second differences of white noise have six times its variance. Sparse readings show only signal.
            rough = _size(np.diff(exact, 2)) / np.sqrt(6) if len(exact) > 2 else np.inf
            noise[sensor] = np.clip(rough, 1e-3 * signal[sensor], 0.3 * signal[sensor])
    return signal, noise
