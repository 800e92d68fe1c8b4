"""Where a predictor's inputs come from: states, inputs and parameters, now or some steps ago."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from bhmopt.dynamics.system import System
from bhmopt.errors import ModelError, listing


@dataclass(frozen=True, eq=False)
class Features:
    """For each input of a predictor, its position in `System.names` and its lag, with any dead time."""

    columns: np.ndarray
    #: The whole steps, and the share of the step before that which a fractional dead time adds.
    lags: np.ndarray
    shares: np.ndarray
    #: The position of the name that it is, among the values that act now; −1 if it has a lag of its own.
    present: np.ndarray

    @classmethod
    def of(cls, system: System, inputs: Sequence[str]) -> "Features":
        rows = []
        for name in inputs:
            lagged = None if name in system.names else re.fullmatch(r"(.+)_lag([1-9]\d*)", name)
            stem, lag = (lagged[1], int(lagged[2])) if lagged else (name, 0)
            if stem not in system.names:
                raise ModelError(
                    f"The predictor takes {name!r}, which is none of {listing(system.names)}, nor one of "
                    "them with a lag. Train it on system.mismatch(log), or declare it in parameters=."
                )
            source, steps = system.arrivals.get(stem, (stem, 0.0))
            rows.append((system.names.index(source), lag + steps, -1 if lag else system.names.index(stem)))
        columns, lags, present = np.reshape(rows, (-1, 3)).T
        return cls(columns.astype(int), lags.astype(int), lags % 1, present.astype(int))

    @classmethod
    def acting(cls, system: System) -> "Features":
        """The values that act on the plant, where a record holds the inputs that were commanded."""
        return cls.of(system, system.names)

    @property
    def depth(self) -> int:
        """How many earlier steps are needed."""
        return int(np.ceil(self.lags + self.shares).max(initial=0))

    def read(self, earlier: Callable[[np.ndarray, np.ndarray], np.ndarray]) -> np.ndarray:
        """The features (..., features), where `earlier(lags, columns)` gives values of whole steps ago."""
        values = earlier(self.lags, self.columns)
        if (between := self.shares > 0).any():
            before = earlier(self.lags[between] + 1, self.columns[between])
            values[..., between] += self.shares[between] * (before - values[..., between])
        return values

    def latest(self, record: np.ndarray) -> np.ndarray:
        """Those at the last step of `record` (..., steps, names). Its first stands for earlier ones."""
        last = record.shape[-2] - 1
        return self.read(lambda lags, columns: record[..., np.maximum(last - lags, 0), columns])


def roll_out(
    system: System,
    past: np.ndarray,
    start: np.ndarray,
    inputs: np.ndarray,
    parameters: np.ndarray,
    mismatch: Callable[[np.ndarray], np.ndarray],
    confine: Callable[[np.ndarray, np.ndarray], np.ndarray] = lambda following, _: following,
) -> np.ndarray:
    """The states (runs, steps + 1, states) under `inputs` (runs, steps, inputs).

    `parameters` has a row a step, for all runs or for each. `mismatch` takes the last len(past) + 1 steps.
    `confine(following, last)` may change each next state.
    """
    runs, steps, _ = inputs.shape
    depth, size, acting = len(past), len(start), Features.acting(system)
    record = np.empty((runs, depth + steps + 1, len(system.names)))
    record[:, :depth], record[:, depth, :size] = past, start
    record[:, depth:-1, system.input_columns] = inputs
    record[:, depth:-1, system.input_columns.stop :] = parameters[..., :steps, :]
    with np.errstate(all="ignore"):
        for now in range(depth, depth + steps):
            latest = record[:, now - depth : now + 1]
            following = system.advance(acting.latest(latest)) + mismatch(latest)
            record[:, now + 1, :size] = confine(following, record[:, now, :size])
    return record[:, depth:, :size]


def record_depth(system: System, features: Features) -> int:
    """How many earlier steps a step depends on."""
    return max(features.depth, Features.acting(system).depth)
