"""One pass of the Kalman filter over a log, and how its estimates depend on what is learned."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from bhmopt.filtering.equations import Coefficients, HybridEquations
from bhmopt.filtering.kalman import FilterConstants, FilterRows, FilterSlopes, Innovations
from bhmopt.filtering.timeline import Timeline

#: Sensitivities are held for this many numbers at a time, which fit the processor's cache.
_CHUNK_ENTRIES = 500_000
#: More integration steps than this make the filter's expressions too large to be practical.
MOST_SUBSTEPS = 32


class Sensitivities(NamedTuple):
    """Slopes at some points, with the gain held fixed.

    Their columns are the learned parameters, the weights, and the filter's state at the start of the run.
    """

    slopes: FilterSlopes
    #: Of the predicted measurements, before the point's readings are used.
    predicted: np.ndarray
    #: Of the filter's state, after they are used.
    filtered: np.ndarray

    def of_estimates(self, states: int) -> np.ndarray:
        """Of `slopes.estimate`."""
        measured = self.predicted - self.slopes.readout @ self.slopes.gain @ self.predicted
        return np.concatenate([self.filtered[:, :states], measured], axis=1)


@dataclass(frozen=True, eq=False)
class FilterPass:
    equations: HybridEquations
    timeline: Timeline
    coefficients: Coefficients
    constants: FilterConstants
    #: The filter's mean and covariance on arriving at each point.
    carries: np.ndarray
    innovations: Innovations

    @classmethod
    def of(
        cls,
        equations: HybridEquations,
        timeline: Timeline,
        coefficients: Coefficients,
        start: tuple[np.ndarray, np.ndarray],
        gate: float = np.inf,
        tempering: float = 1.0,
    ) -> Self:
        """Filter each run from the mean and standard deviation (runs, states) in `start`."""
        lasting = np.tile([*coefficients.disturbance_sd, *coefficients.offset_sd], (timeline.runs, 1))
        mean, sd = np.hstack([start[0], 0 * lasting]), np.hstack([start[1], lasting])
        kalman, constants = equations.filter, coefficients.constants(gate, tempering)
        found = kalman.run(kalman.carries(mean, sd**2), timeline.bounds, timeline.rows, constants)
        return cls(equations, timeline, coefficients, constants, *found)

    @cached_property
    def loss(self) -> float:
        """Minus the log likelihood, up to a constant. It is infinite where the model has no value."""
        with np.errstate(all="ignore"):
            loss = self.innovations.losses(self.timeline.rows.side).sum()
        return float(loss) if np.isfinite(loss) else np.inf

    @property
    @np.errstate(all="ignore")
    def errors(self) -> np.ndarray:
        """Each reading less its prediction (points, sensors), or 0."""
        return self.innovations.standardized * np.exp(self.innovations.log_variance / 2)

    @property
    def columns(self) -> int:
        return len(self.constants.parameters) + len(self.constants.weights) + self.equations.filter.size

    @property
    def offsets(self) -> np.ndarray:
        """Each run's offsets (runs, errors), as estimated at its end."""
        kalman = self.equations.filter
        return self.carries[self.timeline.bounds[1:] - 1, kalman.size - kalman.disturbed : kalman.size]

    def slopes_at(self, points: np.ndarray | slice) -> FilterSlopes:
        return self.equations.filter.slopes(self.carries[points], self.timeline.at(points), self.constants)

    def sample(self, count: int) -> tuple[FilterSlopes, FilterRows]:
        """Up to `count` points, evenly spread."""
        points = np.unique(np.linspace(0, len(self.timeline) - 1, count).astype(int))
        return self.slopes_at(points), self.timeline.at(points)

    def sensitivities(self) -> Iterator[tuple[slice, Sensitivities, np.ndarray]]:
        """For consecutive slices of the points, also with the state's slopes on arriving at each."""
        size, columns = self.equations.filter.size, self.columns
        initial = np.eye(size, columns, columns - size)
        last, step = initial, max(_CHUNK_ENTRIES // (size * columns), 16)
        firsts = set(self.timeline.bounds.tolist())
        for first in range(0, len(self.timeline), step):
            points = slice(first, first + step)
            slopes = self.slopes_at(points)
            readout, forcing = self._direct(slopes)
            through_gain = slopes.transition @ slopes.gain
            closed_loop = slopes.transition - through_gain @ slopes.readout
            arriving = np.zeros((len(forcing) + 1, size, columns))
            arriving[0], arriving[1:, : forcing.shape[1]] = last, forcing
            if readout.any():
                arriving[1:] -= through_gain @ readout
            for k, matrix in enumerate(closed_loop):
                if first + k + 1 in firsts:
                    arriving[k + 1] = initial
                else:
                    arriving[k + 1] += matrix @ arriving[k]
            last, arriving = arriving[-1], arriving[:-1]
            predicted = slopes.readout @ arriving + readout
            yield points, Sensitivities(slopes, predicted, arriving - slopes.gain @ predicted), arriving

    def stepped(
        self, carries: np.ndarray, arriving: np.ndarray, rows: FilterRows
    ) -> tuple[Sensitivities, np.ndarray]:
        """One step from each of many carries, side by side. Also returns the next `arriving` slopes."""
        slopes = self.equations.filter.slopes(carries, rows, self.constants)
        readout, forcing = self._direct(slopes)
        predicted = slopes.readout @ arriving + readout
        filtered = arriving - slopes.gain @ predicted
        after = slopes.transition @ filtered
        after[:, : forcing.shape[1]] += forcing
        return Sensitivities(slopes, predicted, filtered), after

    def _direct(self, slopes: FilterSlopes) -> list[np.ndarray]:
        """The slopes of the measurements and of the next states, with the filter's state held."""
        errors, learned = self.equations.errors, len(self.equations.learned)
        weights, found = slice(learned, learned + len(errors.weight_errors)), []
        for direct, features in (
            (slopes.readout_direct, slopes.readout_features),
            (slopes.transition_direct, slopes.transition_features),
        ):
            found.append(np.zeros((*direct.shape[:2], self.columns)))
            found[-1][..., :learned] = direct[..., :learned]
            if direct[..., learned:].any():
                own = features[:, errors.weight_features, 0]
                found[-1][..., weights] = direct[..., learned + errors.weight_errors] * own[:, None]
        return found

    @np.errstate(all="ignore")
    def accurate_equations(self) -> tuple[HybridEquations, bool]:
        """The equations with enough integration steps along this pass, and whether that was reached."""
        equations, coefficients = self.equations, self.coefficients
        if not equations.substeps:
            return equations, True
        slopes, rows = self.sample(400)
        states, errors = slopes.estimate[:, : equations.filter.states, 0], slopes.errors[..., 0]
        direct = np.hstack([np.tile(coefficients.parameters, (len(states), 1)), errors])
        finite = np.isfinite(np.hstack([states, errors])).all(axis=1)
        if not finite.any():
            return equations, False
        # A step's error must be small beside the best sensor's noise, taken as a share of its signal.
        tolerance = np.clip(0.1 / max(np.max(self.timeline.signals / coefficients.sensor_sd), 1), 1e-5, 2e-3)
        while True:
            coarse = equations.filter.advance(states, direct, rows)
            fine = equations.finer.filter.advance(states, direct, rows)
            error = np.sqrt(np.mean(((coarse - fine)[finite] / coefficients.spread) ** 2, axis=0)).max()
            if error <= tolerance or equations.substeps >= MOST_SUBSTEPS:
                return equations, bool(error <= 10 * tolerance)
            equations = equations.finer
