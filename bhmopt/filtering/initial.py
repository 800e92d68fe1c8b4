"""Where the states start in each run."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from datetime import timedelta
from numbers import Real
from typing import Any, Self

import numpy as np
import pandas as pd

from bhmopt.checks import by_name, real_number
from bhmopt.dynamics.model import column_names
from bhmopt.dynamics.system import System
from bhmopt.errors import DataError, ModelError
from bhmopt.expressions.algebra import is_number
from bhmopt.filtering.timeline import Timeline, read_timeline
from bhmopt.inference.priors import read_prior
from bhmopt.storage import stored

#: A state that starts near its first reading gets a prior this many times its spread, so the reading decides.
_DIFFUSE = 3.0


@stored("InitialStates", "kinds sources mean sd start")
@dataclass(frozen=True, eq=False)
class InitialStates:
    """A normal distribution for each state's start."""

    #: "given" by the user, from a "column" of the log, near a first "reading", or "learned".
    kinds: tuple[str, ...]
    #: The column or the measurement, for those two kinds.
    sources: tuple[str, ...]
    #: For those two kinds, `mean` is the average over the fitted runs.
    mean: np.ndarray
    sd: np.ndarray
    #: The time on each run's clock at which they hold, as a number or as text. None is the run's first row.
    start: float | str | None = None

    @classmethod
    def unknown(cls, size: int) -> Self:
        return cls(("learned",) * size, ("",) * size, np.zeros(size), np.zeros(size))

    def of_kind(self, *kinds: str) -> np.ndarray:
        return np.flatnonzero([kind in kinds for kind in self.kinds])

    def read(self, system: System, log: Any, **options: Any) -> Timeline:
        """`read_timeline`, from these starts. A parameter that `log` does not record has its default."""
        names = [self.sources[i] for i in self.of_kind("column")]
        extra = [name for name in names if name in column_names(log) or name not in system.parameters]
        return read_timeline(system, log, extra=extra, start=self.start, **options)

    def updated(self, system: System, initial: Mapping[str, Any] | None, start: Any = None) -> Self:
        """These starts, but for what the user's `initial` and `start` say."""
        kinds, sources, mean, sd = list(self.kinds), list(self.sources), self.mean.copy(), self.sd.copy()
        for name, given in by_name({} if initial is None else initial, "initial", system.states).items():
            i = list(system.states).index(name)
            if isinstance(given, str):
                sd[i] *= kinds[i] == "column"
                kinds[i], sources[i] = "column", given.strip()
            else:
                kinds[i], sources[i] = "given", ""
                mean[i], sd[i] = _moments(name, given)
        start = self.start if start is None else _storable(start)
        return replace(self, kinds=tuple(kinds), sources=tuple(sources), mean=mean, sd=sd, start=start)

    def of_runs(
        self, system: System, timeline: Timeline, spread: np.ndarray, *, any_row: bool = False
    ) -> tuple[np.ndarray, np.ndarray]:
        """The mean and standard deviation (runs, states). With `any_row`, a later reading may stand in."""
        mean, sd = (np.tile(part, (timeline.runs, 1)) for part in (self.mean, self.sd))
        for i in self.of_kind("column"):
            if self.sources[i] in timeline.log.table:
                mean[:, i] = timeline.log.table[self.sources[i]].groupby(timeline.log.run).first()
            else:
                mean[:, i] = system.parameters[self.sources[i]]
            for run in np.flatnonzero(np.isnan(mean[:, i]))[:1]:
                raise DataError(
                    f"{list(system.states)[i]!r} starts at the column {self.sources[i]!r}, which has no "
                    f"value in the run {timeline.log.labels[run]!r} of log."
                )
        for i in self.of_kind("reading"):
            first = first_readings(timeline, system.measurements.index(self.sources[i]), any_row=any_row)
            found = np.isfinite(first)
            mean[found, i], sd[found, i] = first[found], _DIFFUSE * spread[i]
        return mean, sd


def first_readings(timeline: Timeline, sensor: int, *, any_row: bool) -> np.ndarray:
    """Each run's reading in its first row or, with `any_row`, the first that it has. NaN if there is none."""
    starts = timeline.bounds[:-1]
    used = np.append(np.flatnonzero(timeline.exact[:, sensor]), len(timeline))
    first = used[np.searchsorted(used, starts)]
    found = first < (timeline.bounds[1:] if any_row else starts + 1)
    return np.where(found, timeline.rows.readings[np.where(found, first, 0), sensor], np.nan)


def _storable(start: Any) -> float | str:
    """A number, or a date or a duration as text."""
    if isinstance(start, timedelta | np.timedelta64):
        return str(pd.Timedelta(start))
    return real_number(start, "start") if isinstance(start, Real) else str(start)


def _moments(name: str, given: Any) -> tuple[float, float]:
    role = f"initial[{name!r}]"
    if is_number(given):
        return real_number(given, role), 0.0
    if isinstance(given, tuple | list | np.ndarray) and len(given) == 2:
        low, high = (real_number(end, f"Each end of {role}") for end in given)
        if low <= high:
            return (low + high) / 2, (high - low) / math.sqrt(12)
    elif type(given).__module__.startswith("pytensor"):
        prior = read_prior(name, given)
        values = prior.value(prior.quantiles)[0]
        return float(values.mean()), float(values.std())
    elif quantile := getattr(given, "ppf", None) or getattr(given, "icdf", None):
        values = quantile((np.arange(1000) + 0.5) / 1000)
        if np.isfinite(values).all():
            return float(values.mean()), float(values.std())
    raise ModelError(
        f"{role} must be a number, (low, high), a scipy.stats distribution or the name of a column of the "
        f"log, not {given!r}."
    )
