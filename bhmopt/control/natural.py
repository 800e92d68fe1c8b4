"""Limits that the physics keeps by itself, such as the zero of a concentration or of a draining level.

A margin on such a limit would only fight the estimate's own uncertainty.
"""

import numpy as np

from bhmopt.dynamics.system import System

_PROBES = 100  # enough to meet each combination of two or three limits
_ROUNDING = 1e-12
_MOST_REMEMBERED = 1000


class NaturalLimits:
    """A limit is natural if no input or other state can push the model across it, and a flow stops there.

    The second condition sets an empty tank apart from a hot day that the model merely cannot reach.
    """

    def __init__(self, system: System) -> None:
        self.system = system
        self._verdicts: dict[bytes, np.ndarray] = {}

    def at(self, parameters: np.ndarray) -> np.ndarray:
        """Whether each lower and upper limit (2, states) is natural at one stage's `parameters`."""
        if len(self._verdicts) > _MOST_REMEMBERED:
            self._verdicts.clear()
        if (key := parameters.tobytes()) not in self._verdicts:
            self._verdicts[key] = self._judge(parameters)
        return self._verdicts[key]

    @np.errstate(all="ignore")
    def _judge(self, parameters: np.ndarray) -> np.ndarray:
        system = self.system
        limits = system.bounds(system.states | system.inputs, parameters)
        # Each state and input is at its typical value or at either limit, where a missing limit is far away.
        typical = system.typical[: limits.shape[1]].clip(*limits)
        distant = typical + np.outer([-10, 10], np.abs(typical) + 1)
        levels = np.vstack([np.where(np.isfinite(limits), limits, distant), typical])
        chosen = np.random.default_rng(0).integers(3, size=(_PROBES, len(typical)))
        probes = np.hstack([np.choose(chosen, levels), np.tile(parameters, (_PROBES, 1))])
        felt = np.nan_to_num(system.compiled.rates.linearize(probes)[1]).any(axis=0)

        natural = np.zeros((2, len(system.states)), dtype=bool)
        for side, state in np.argwhere(np.isfinite(limits[:, : len(system.states)])):
            limit = limits[side, state]
            on_limit = np.where(np.arange(probes.shape[1]) == state, limit, probes)
            rates, slopes = (part[:, state] for part in system.compiled.rates.linearize(on_limit))
            inward = (1, -1)[side] * (rates * system.dt if system.continuous else rates - limit)
            rounding = _ROUNDING * abs(limit)
            ceased = felt[state] & ~np.nan_to_num(slopes).any(axis=0)
            stops = ceased.any() or (np.abs(inward) <= rounding).any()
            natural[side, state] = stops and np.fmin.reduce(inward) >= -rounding
        return natural
