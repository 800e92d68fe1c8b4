"""Whether the runs' first readings can have been taken where `initial=` says that the states are."""

from collections.abc import Mapping

import numpy as np

from bhmopt.data.cells import logger_codes
from bhmopt.data.replicates import scatter
from bhmopt.dynamics.system import System
from bhmopt.errors import DataError
from bhmopt.filtering.initial import InitialStates
from bhmopt.filtering.timeline import Timeline
from bhmopt.inference.priors import Prior

#: A contradiction is over this many times the noise, and over this share of the sensor's range, by which
#: rough physics may miss. One stray reading is only 8 times the scatter that it causes among `_EARLY_TIMES`.
_LIMITS = (10.0, 0.25)
#: Less will do where the run's own clock says that it began before its first row.
_LIMITS_IF_LATE = (5.0, 0.02)
_EARLY_TIMES = 6
_ONE_SD = 0.68


def refuse_late_start(
    system: System, timeline: Timeline, starts: InitialStates, priors: Mapping[str, Prior]
) -> None:
    """Without `start=`, the given states are taken to hold at the first row. Refuse a log that denies it."""
    if starts.start is not None or not len(starts.of_kind("given", "column")):
        return
    log = timeline.log
    mean, sd = starts.of_runs(system, timeline, 0 * starts.sd)
    mean[:, starts.of_kind("learned")] = np.nan
    firsts = np.searchsorted(log.run, np.arange(timeline.runs))
    possible = [
        _possible_readings(system, mean[run], sd[run], timeline.rows.sensed[timeline.points[first]], priors)
        for run, first in enumerate(firsts)
    ]
    is_late = (log.clock > 0) & (log.clock <= np.maximum.reduceat(log.time, firsts))
    for sensor, name in enumerate(system.measurements):
        if name not in log.y or name in system.delays:
            continue
        column = log.y[name].mask(logger_codes(log.y[name].to_numpy()) | (log.sides[name].to_numpy() != 0))
        means = column.groupby([log.run, log.time]).mean().dropna()
        series = {run: part.droplevel(0) for run, part in means.groupby(level=0) if len(part) >= 3}
        differences = [scatter(readings) for readings in series.values()]
        for run, readings in ((run, each) for run, each in series.items() if each.index[0] == 0):
            nearest = np.clip(readings.iloc[0], *possible[run][:, sensor])
            # The noise may grow with the reading, so that of the first few counts beside the usual one.
            early = np.sqrt(np.mean(scatter(readings.iloc[:_EARLY_TIMES]) ** 2))
            noise = max(early, np.quantile(np.abs(np.concatenate(differences)), _ONE_SD))
            span = np.ptp([nearest, column.min(), column.max()])
            noises, share = _LIMITS_IF_LATE if is_late[run] else _LIMITS
            if abs(readings.iloc[0] - nearest) > max(noises * noise, share * span):
                raise DataError(
                    f"The first reading of {name!r}, in row {log.table.index[firsts[run]]} of log, is "
                    f"{readings.iloc[0]:.4g}, but initial= makes it about {nearest:.4g}. If initial= holds "
                    "before the first row, give that time as start=, such as start=0. If it does hold at "
                    "that row, give the row's time as start=. Otherwise correct initial= or the reading."
                )


def _possible_readings(
    system: System, mean: np.ndarray, sd: np.ndarray, known: np.ndarray, priors: Mapping[str, Prior]
) -> np.ndarray:
    """Each sensor's range over the starts and the priors. It is NaN for one that sees a state of NaN."""
    normals = np.random.default_rng(0).choice([-4.0, 0.0, 4.0], (100, len(system.names)))
    values = np.append(mean, known) + np.append(sd, 0 * known) * normals
    for name, prior in priors.items():
        column = system.names.index(name)
        values[:, column] = prior.value(normals[:, column])[0]
    unknown = np.isnan(values)
    with np.errstate(all="ignore"):
        readings, slopes = system.measure(np.where(unknown, system.typical, values))
    readings[:, (slopes[..., unknown[0]] != 0).any(axis=(0, 2))] = np.nan
    return np.array([readings.min(axis=0), readings.max(axis=0)])
