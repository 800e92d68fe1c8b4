"""Limits that the physics keeps by itself, such as the zero of a concentration or of a draining level.

A margin on such a limit would only fight the estimate's own uncertainty.
"""

from typing import NamedTuple

import numpy as np

from bhmopt.dynamics.system import System

_PROBES = 100  # enough to meet each combination of two or three limits
_ROUNDING = 1e-12
_MOST_REMEMBERED = 1000
#: An estimate that is this many standard deviations beyond a limit really is beyond it.
BEYOND_DOUBT = 3.0


class Verdict(NamedTuple):
    """For each lower and upper limit (2, states)."""

    natural: np.ndarray
    #: Whether it is natural and a flow can take the state away from it again, unlike a spent reactant.
    defensible: np.ndarray


class NaturalLimits:
    """A limit is natural if no input or other state can push the model across it, and a flow stops there.

    The second condition sets an empty tank apart from a hot day that the model merely cannot reach.
    """

    def __init__(self, system: System) -> None:
        self.system = system
        self._verdicts: dict[bytes, Verdict] = {}

    def at(self, parameters: np.ndarray) -> Verdict:
        """At one stage's `parameters`."""
        if len(self._verdicts) > _MOST_REMEMBERED:
            self._verdicts.clear()
        if (key := parameters.tobytes()) not in self._verdicts:
            self._verdicts[key] = self._judge(parameters)
        return self._verdicts[key]

    def overcome(self, chosen: np.ndarray, values: np.ndarray, covariance: np.ndarray) -> np.ndarray:
        """The states that learned errors would surely push across a `chosen` limit, were they on it.

        `values` (names,) is the present estimate, and `covariance` (names, names) its uncertainty.
        """
        system = self.system
        sides, states = np.nonzero(chosen)
        limits = system.bounds(system.states, values[system.input_columns.stop :])[sides, states]
        placed = states[:, None] == np.arange(len(values))
        rates, slopes = system.rates(np.where(placed, limits[:, None], values))
        rows = np.arange(len(states))
        outward = (2 * sides - 1) * (rates[rows, states] - (0.0 if system.continuous else limits))
        slopes = np.where(placed, 0.0, slopes[rows, states])
        doubt = np.sqrt(np.vecdot(slopes @ covariance, slopes))
        return states[outward > BEYOND_DOUBT * doubt + _ROUNDING * np.abs(limits)]

    @np.errstate(all="ignore")
    def _judge(self, parameters: np.ndarray) -> Verdict:
        system = self.system
        limits = system.bounds(system.states | system.inputs, parameters)
        # Each state and input is at its typical value or at either limit, where a missing limit is far away.
        typical = system.typical[: limits.shape[1]].clip(*limits)
        distant = typical + np.outer([-10, 10], np.abs(typical) + 1)
        levels = np.vstack([np.where(np.isfinite(limits), limits, distant), typical])
        chosen = np.random.default_rng(0).integers(3, size=(_PROBES, len(typical)))
        probes = np.hstack([np.choose(chosen, levels), np.tile(parameters, (_PROBES, 1))])
        felt = np.nan_to_num(system.compiled.rates.linearize(probes)[1]).any(axis=0)

        natural, supplied = np.zeros((2, 2, len(system.states)), dtype=bool)
        for side, state in np.argwhere(np.isfinite(limits[:, : len(system.states)])):
            limit = limits[side, state]
            on_limit = np.where(np.arange(probes.shape[1]) == state, limit, probes)
            rates, slopes = (part[:, state] for part in system.compiled.rates.linearize(on_limit))
            inward = (1, -1)[side] * (rates * system.dt if system.continuous else rates - limit)
            rounding = _ROUNDING * abs(limit)
            ceased = felt[state] & ~np.nan_to_num(slopes).any(axis=0)
            stops = ceased.any() or (np.abs(inward) <= rounding).any()
            natural[side, state] = stops and np.fmin.reduce(inward) >= -rounding
            supplied[side, state] = (inward > rounding).any()
        return Verdict(natural, natural & supplied)
