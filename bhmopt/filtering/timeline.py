"""A log as the filter sees it: points in time, with the inputs that act from each to the next."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, Self

import numpy as np
import pandas as pd

from bhmopt.data.clocks import JITTER
from bhmopt.data.logs import Log
from bhmopt.dynamics.delays import held_means, refuse_varying
from bhmopt.dynamics.logs import model_log, refuse_impossible_inputs
from bhmopt.dynamics.model import column_names
from bhmopt.dynamics.system import System
from bhmopt.errors import DataError, LimitError
from bhmopt.filtering.kalman import FilterRows

#: A gap this many times the usual interval may be an outage, in which the inputs moved unseen.
_OUTAGE = 5
#: An arrival or a sample that is within this share of a step of a point gets no point of its own.
_SAME_TIME = 0.005
MOST_POINTS = 2_000_000


@dataclass(frozen=True, eq=False)
class Timeline:
    """Every row of the log is a point, and replicates are no time apart.

    A start before the first row, long intervals, inputs that arrive late and late readings add points.
    """

    log: Log
    rows: FilterRows
    #: Run r has the points bounds[r]:bounds[r + 1].
    bounds: np.ndarray
    #: The point of each row of `log.table`.
    points: np.ndarray
    #: The point (rows, sensors) at which each row's readings were sampled, or else the run's first.
    sampled: np.ndarray

    @property
    def runs(self) -> int:
        return len(self.bounds) - 1

    def __len__(self) -> int:
        return int(self.bounds[-1])

    @property
    def run(self) -> np.ndarray:
        """The run of each point."""
        return np.repeat(np.arange(self.runs), np.diff(self.bounds))

    @property
    def exact(self) -> np.ndarray:
        """The readings (points, sensors) that are used, and are not beyond a limit."""
        return (self.rows.used != 0) & (self.rows.side == 0)

    @property
    def signals(self) -> np.ndarray:
        """The standard deviation of each sensor's readings, or 0."""
        return np.ma.masked_array(self.rows.readings, self.rows.used == 0).std(axis=0).filled(0)

    def at(self, points: Any) -> FilterRows:
        return FilterRows(*(part[points] for part in self.rows))

    def with_rows(self, **parts: np.ndarray) -> Self:
        return replace(self, rows=self.rows._replace(**parts))

    def without(self, readings: np.ndarray) -> Self:
        return self.with_rows(used=self.rows.used * ~readings)

    def in_head(self, count: int) -> np.ndarray:
        """At most about `count` points, from the start of each run."""
        length = len(self) if len(self) <= count else max(count // self.runs, 2)
        return np.arange(len(self)) - self.bounds[self.run] < length

    def head(self, count: int) -> Self:
        """Those points alone. What refers to the log stays whole."""
        kept = self.in_head(count)
        return replace(self, rows=self.at(kept), bounds=np.append(0, np.bincount(self.run[kept]).cumsum()))


def read_timeline(
    system: System, log: Any, *, learned: Sequence[str], extra: Sequence[str] = (), **options: Any
) -> Timeline:
    """Read the inputs, the recorded parameters, whichever measurements `log` has, and its `extra` columns.

    The `options` are those of `read_log`.
    """
    given = [*system.inputs, *(name for name in system.logged_parameters(log) if name not in learned)]
    measured = [name for name in system.measurements if name in column_names(log)]
    readings = [name for name in measured if name not in given]
    read = model_log(
        system,
        log,
        [*given, *measured, *extra],
        readings=readings,
        unwanted=learned,
        allow_censored=True,
        **options,
    )
    refuse_impossible_inputs(system, read)
    return lay_out(system, read, learned)


def lay_out(system: System, read: Log, learned: Sequence[str]) -> Timeline:
    """The timeline of a log that has been read, with the dead times of `system`."""
    given = [*system.inputs, *(name for name in system.logged_parameters(read.table) if name not in learned)]
    held = read.table[given].groupby(read.run).ffill().groupby(read.run).bfill()
    for row, column in np.argwhere(held.isna().to_numpy())[:1]:
        raise DataError(
            f"Column {given[column]!r} of log has no value in the run that has row {held.index[row]}."
        )
    known = system.values(held)[:, len(system.states) :]
    refuse_varying(system, known[:, len(system.inputs) :], "log")
    readings = read.table.reindex(columns=list(system.measurements)).to_numpy()
    sides = read.sides.reindex(columns=list(system.measurements), fill_value=0).to_numpy()
    times = read.time if system.continuous else _whole_steps(read, system.dt)

    edges = np.searchsorted(read.run, np.arange(read.run[-1] + 2))
    pieces = [
        _run_points(system, times[first:end], known[first:end], readings[first:end], sides[first:end])
        for first, end in pairwise(edges)
    ]
    bounds = np.cumsum([0, *(len(rows.length) for rows, _ in pieces)])
    rows = FilterRows(*map(np.concatenate, zip(*(rows for rows, _ in pieces), strict=True)))
    points = np.concatenate([first + own for first, (_, own) in zip(bounds, pieces, strict=False)])
    return Timeline(read, rows, bounds, points[:, 0], points[:, 1:])


def _whole_steps(log: Log, dt: float) -> np.ndarray:
    """The times of a discrete model's rows, which must be whole steps apart."""
    first = np.diff(log.run, prepend=-1) != 0
    intervals = np.where(first, log.time, np.diff(log.time, prepend=0)) / dt
    steps = np.rint(intervals)
    too_close = (steps == 0) & (intervals > 0) & ~first
    for row in np.flatnonzero(too_close | (np.abs(intervals - steps) > JITTER))[:1]:
        raise DataError(
            f"Row {log.table.index[row]} of log is {intervals[row]:.3g} steps of dt = {dt:g} after "
            f"{'start' if first[row] else 'the row before'}, but a discrete model takes whole steps. Check "
            "that the times are in the unit of dt. Resample the log, or write the model's rates and give "
            "continuous=True."
        )
    return dt * pd.Series(steps).groupby(log.run).cumsum().to_numpy()


def _run_points(
    system: System, times: np.ndarray, known: np.ndarray, readings: np.ndarray, sides: np.ndarray
) -> tuple[FilterRows, np.ndarray]:
    """One run's points, and those (rows, 1 + sensors) of each row and of its readings.

    The `times` count from the run's start.
    """
    dt, inputs, intervals = system.dt, list(system.inputs), np.diff(times)
    usual = float(np.median(intervals[intervals > 0])) if intervals.any() else dt
    moved = np.diff(known[:, : len(inputs)], axis=0) != 0

    grid, slack = np.union1d(0, times), _SAME_TIME * min(usual, dt)
    for source, steps in system.arrivals.values() if system.continuous else ():
        arrivals = _snapped(times[1:][moved[:, inputs.index(source)]] + steps * dt, grid, slack)
        grid = np.union1d(grid, arrivals[arrivals < times[-1]])
    samples = [times]
    for steps in system.reading_anchors:
        samples.append(_snapped(times - steps * dt, grid, slack))
        grid = np.union1d(grid, samples[-1].clip(0))
    parts = np.maximum(np.ceil(np.diff(grid) / dt - JITTER), 1)
    if parts.sum() > MOST_POINTS:
        raise LimitError(
            f"A run of log spans {parts.sum():,.0f} steps of dt = {dt:g}, and the limit is {MOST_POINTS:,}. "
            "Check that its times are in the units of dt."
        )
    grid = np.interp(np.arange(parts.sum() + 1), np.append(0, parts.cumsum()), grid)
    # Replicates get a point each.
    ranks = [(np.arange(len(times)) - np.searchsorted(each, each)) * (each >= 0) for each in samples]
    copies = np.ones(len(grid), int)
    np.maximum.at(copies, np.searchsorted(grid, samples), np.add(ranks, 1))
    grid = grid.repeat(copies)
    places = (np.searchsorted(grid, samples) + ranks).T
    points = places[:, 0]

    values, lost = np.full((len(grid), readings.shape[1]), np.nan), np.zeros(len(grid))
    # The model says nothing of a sample from before the run.
    rows, sensors = np.nonzero(np.transpose(samples[1:]) >= 0)
    values[places[rows, 1 + sensors], sensors] = readings[rows, sensors]
    side = np.zeros(values.shape)
    side[places[rows, 1 + sensors], sensors] = sides[rows, sensors]
    outage = (intervals > _OUTAGE * max(usual, dt)) & moved.any(axis=1)
    sampled = points[pd.notna(readings).any(axis=1)]
    following = np.searchsorted(sampled, points[1:][outage])
    lost[sampled[following[following < len(sampled)]]] = 1
    lengths = np.append(np.diff(grid), 0.0)
    acting, sensed = _inputs_at(system, times, known, grid)
    return FilterRows(
        lengths, lost, acting, sensed, np.nan_to_num(values), 1.0 * pd.notna(values), side
    ), places


def _snapped(times: np.ndarray, grid: np.ndarray, slack: float) -> np.ndarray:
    """`times`, moved to any point of `grid` within `slack`."""
    nearest = grid[np.searchsorted((grid[1:] + grid[:-1]) / 2, times)]
    return np.where(np.abs(nearest - times) <= slack, nearest, times)


def _inputs_at(
    system: System, times: np.ndarray, known: np.ndarray, grid: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """What is `known` as it acts from each point of `grid` on, and as the sensors see it there."""
    names = system.names[len(system.states) :]
    # Before its first row, an input is taken to have had its first value.
    acting = known[np.maximum(np.searchsorted(times, grid, side="right") - 1, 0)]
    following = np.searchsorted(grid, grid, side="right")
    ends = np.append(grid, grid[-1] + system.dt * (not system.continuous))[following]
    columns = system.arrivals | system.taps
    for name, (source, steps) in columns.items():
        if steps or name != source:
            shift = steps * system.dt
            acting[:, names.index(name)] = held_means(
                times, known[:, names.index(source)], grid - shift, ends - shift
            )
    # A reading is taken before its row's inputs act. One between a discrete model's steps needs the next.
    felt = {*system.measurement_formula.arguments, *system.equations.arguments}
    between = not system.continuous and not system.delays.keys().isdisjoint(system.measurements)
    earlier = [names.index(name) for name, (source, _) in columns.items() if source in felt or not between]
    sensed = acting.copy()
    sensed[:, earlier] = acting[np.maximum(np.searchsorted(grid, grid) - 1, 0)][:, earlier]
    return acting, sensed
