"""Dead times as ordinary parameters of a model's equations, so that they have slopes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import casadi as ca


class InputLag(NamedTuple):
    """The value in `column` lies between those that the input had at the dead times of its `knots`."""

    column: int
    parameter: int
    #: A dead time, and the column that holds the input as it was that long ago. In ascending order.
    knots: Sequence[tuple[float, int]]


class ReadingLag(NamedTuple):
    """A `sensor` whose readings are placed `anchor` steps early, and led to their own time by the rates."""

    sensor: int
    #: None for the whole number of steps that the dead time rounds up to.
    anchor: float | None
    #: The column of the dead time, or else its number of `steps`.
    parameter: int | None
    steps: float


@dataclass(frozen=True)
class Lags:
    inputs: Sequence[InputLag] = ()
    readings: Sequence[ReadingLag] = ()
    #: The length of a step, or None for a discrete model.
    dt: float | None = None

    def applied(
        self, advance: Callable[[ca.SX], ca.SX], measure: Callable[[ca.SX], ca.SX], values: ca.SX
    ) -> tuple[ca.SX, ca.SX]:
        """The rates (or next states) and the measurements, at the dead times that `values` holds."""
        acting = self._acting(values)
        rates = advance(acting)
        readings = measure(acting)
        states = slice(rates.numel())
        for lag in self.readings:
            steps = lag.steps if lag.parameter is None else values[lag.parameter]
            anchor = ca.ceil(steps) if lag.anchor is None else lag.anchor
            moved = ca.SX(acting)
            moved[states] += (anchor - steps) * (rates * self.dt if self.dt else rates - acting[states])
            readings[lag.sensor] = measure(moved)[lag.sensor]
        return rates, readings

    def _acting(self, values: ca.SX) -> ca.SX:
        acting = ca.SX(values)
        for lag in self.inputs:
            steps = values[lag.parameter]
            acting[lag.column] = values[lag.knots[0][1]]
            for (low, earlier), (high, later) in pairwise(lag.knots):
                share = ca.if_else(steps < high, (steps >= low) * (steps - low) / (high - low), 1)
                acting[lag.column] += share * (values[later] - values[earlier])
        return acting
