"""Where a predictor's inputs come from: states, inputs and parameters, now or some steps ago."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from bhmopt.dynamics.system import System
from bhmopt.errors import ModelError
from bhmopt.tables import listing


@dataclass(frozen=True, eq=False)
class Features:
    """For each input of a predictor, its position in `System.names` and its lag."""

    columns: np.ndarray
    lags: np.ndarray

    @classmethod
    def of(cls, system: System, inputs: Sequence[str]) -> "Features":
        found = []
        for name in inputs:
            lagged = None if name in system.names else re.fullmatch(r"(.+)_lag([1-9]\d*)", name)
            stem, lag = (lagged[1], int(lagged[2])) if lagged else (name, 0)
            if stem not in system.names:
                raise ModelError(
                    f"The predictor takes {name!r}, which is none of {listing(system.names)}, nor one of "
                    "them with a lag. Train it on system.mismatch(log), or declare it in parameters=."
                )
            found.append((system.names.index(stem), lag))
        return cls(*np.array(found, dtype=int).reshape(-1, 2).T)

    @property
    def depth(self) -> int:
        """How many earlier steps are needed."""
        return int(self.lags.max(initial=0))

    def latest(self, record: np.ndarray) -> np.ndarray:
        """The features (..., features) at the last step of `record` (..., steps, names)."""
        return record[..., -1 - self.lags, self.columns]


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

    `mismatch` takes the last len(past) + 1 steps. `confine(following, last)` may change each next state.
    """
    runs, steps, _ = inputs.shape
    depth, size = len(past), len(start)
    record = np.empty((runs, depth + steps + 1, len(system.names)))
    record[:, :depth], record[:, depth, :size] = past, start
    record[:, depth:-1, size:] = np.dstack(
        [inputs, np.broadcast_to(parameters[:steps], (runs, steps, parameters.shape[1]))]
    )
    with np.errstate(all="ignore"):
        for now in range(depth, depth + steps):
            following = system.advance(record[:, now]) + mismatch(record[:, now - depth : now + 1])
            record[:, now + 1, :size] = confine(following, record[:, now, :size])
    return record[:, depth:, :size]
