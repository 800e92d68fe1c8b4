"""Where the dead times that have a prior lie.

A fit follows a dead time only over a step or two, so many are tried, with the other parameters refitted.
"""

import math
from dataclasses import replace

import numpy as np

from bhmopt.data.logs import Log
from bhmopt.dynamics.system import System
from bhmopt.filtering.timeline import Timeline, lay_out
from bhmopt.identification.search import Mode, find_mode
from bhmopt.identification.stages import Stages
from bhmopt.inference.priors import Prior

#: Dead times are tried between these quantiles of the prior: in whole steps, up to this many.
_ENDS, _MOST_TRIED = (0.001, 0.999), 40
#: The best is then bracketed down to this share of a step, from which the fit takes over.
_FINEST = 0.1
#: Each round fits the other parameters afresh, which a wrong dead time may have led astray.
_ROUNDS = 4
#: The iterations of each refit, and the points that it sees.
_ITERATIONS, _POINTS = 3, 2000


def with_dead_times(stages: Stages) -> Stages:
    """`stages`, with each dead time that has a prior near its likeliest value, and free to leave it."""
    system, learned = stages.system.with_knots({}), list(stages.priors)
    priors = {name: prior for name, prior in stages.priors.items() if name in system.lags}
    if not priors:
        return stages
    others = {name: prior for name, prior in stages.priors.items() if name not in priors}
    ends = {name: _ends(prior, stages.timeline.log) for name, prior in priors.items()}
    strides = {name: math.ceil((high - low) / _MOST_TRIED) or 1 for name, (low, high) in ends.items()}
    lags = {name: float(np.clip(system.parameters[name], *ends[name])) for name in priors}
    longest = system.with_parameters({name: high for name, (_, high) in ends.items()})
    log = _always_in_the_run(longest, stages.timeline.log)

    def best(mode: Mode, name: str, tried: np.ndarray) -> tuple[float, Mode]:
        tried = np.unique(tried.clip(*ends[name]))
        systems = (system.with_parameters(lags | {name: lag}) for lag in tried)
        modes = [_refitted(mode, lay_out(each, log, learned)) for each in systems]
        z = priors[name].coordinate(tried)
        density = priors[name].log_density(z) - np.log(priors[name].value(z)[1])
        chosen = int(np.argmin([each.objective for each in modes] - density))
        return float(tried[chosen]), modes[chosen]

    for _ in range(_ROUNDS):
        fixed, before = system.with_parameters(lags), dict(lags)
        mode = replace(stages, system=fixed, timeline=lay_out(fixed, log, learned), priors=others).first()
        for name, (low, high) in ends.items():
            tried = np.arange(math.floor(low), high + strides[name], strides[name])
            lags[name], mode = best(mode, name, tried)
        if all(abs(lags[name] - before[name]) <= strides[name] for name in lags):
            break
    for name, stride in strides.items():
        distance = stride / 2
        while distance > _FINEST:
            lags[name], mode = best(mode, name, lags[name] + np.array([-distance, 0, distance]))
            distance /= 2

    system = system.with_parameters(lags).with_knots({name: _knots(lags[name], *ends[name]) for name in lags})
    return replace(stages, system=system, timeline=lay_out(system, stages.timeline.log, learned))


def _ends(prior: Prior, log: Log) -> tuple[float, float]:
    """The range that is searched. Beyond half a run, a dead time leaves too little to fit."""
    low, high = prior.value(np.quantile(prior.quantiles, _ENDS))[0].clip(0)
    return low, max(min(high, log.time.max() / log.dt / 2), low)


def _always_in_the_run(longest: System, log: Log) -> Log:
    """Without the readings that the `longest` dead times put before their run, so that all fits compare."""
    anchors = zip(longest.measurements, longest.reading_anchors, strict=True)
    kept = {
        name: log.table[name].where(log.time >= steps * log.dt)
        for name, steps in anchors
        if name in log.table
    }
    return log.with_table(log.table.assign(**kept))


def _knots(lag: float, low: float, high: float) -> list[int]:
    """Whole steps that lie ever further apart from `lag`, up to the ends of its range."""
    distances = np.append(0, 2 ** np.arange(math.log2(high - low + 1) + 1))
    knots = np.append(math.floor(lag) - distances, math.ceil(lag) + distances)
    return np.unique(knots.clip(math.floor(low), math.ceil(high)).astype(int)).tolist()


def _refitted(mode: Mode, timeline: Timeline) -> Mode:
    early = mode.posterior.on(timeline.head(_POINTS))
    return find_mode(early, mode.trial.vector, iterations=_ITERATIONS, gain=0.3)
