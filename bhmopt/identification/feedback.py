"""Inputs that a controller set from the readings, with no test signal added."""

import numpy as np
import pandas as pd

from bhmopt.data.logs import Log
from bhmopt.data.tables import standardised
from bhmopt.dynamics.system import System

#: An input follows the readings if they explain all but this share of what its own past leaves unexplained.
_FEEDBACK = 0.02
_LAGS = 3


def fed_back_inputs(system: System, log: Log) -> list[str]:
    table = log.table.groupby(log.run).ffill()
    readings = table[[name for name in system.measurements if name in table]].dropna(axis=1, how="all")
    return [name for name in system.inputs if _follows(table[name], readings, log.run)]


def _follows(moves: pd.Series, readings: pd.DataFrame, run: np.ndarray) -> bool:
    """Whether the latest readings all but determine an input that its own past does not."""
    own = pd.concat([moves.groupby(run).shift(lag) for lag in range(_LAGS + 1)], axis=1).to_numpy()
    others = np.hstack([readings.groupby(run).shift(lag).to_numpy() for lag in range(_LAGS + 1)])
    # At its limits a controller's output follows nothing.
    free = (moves.min() < own[:, 0]) & (own[:, 0] < moves.max())
    table = np.hstack([own, others])
    table = table[free & np.isfinite(table).all(axis=1)]
    if len(table) < 3 * table.shape[1]:
        return False
    table = standardised(table)[0]
    alone, with_readings = (
        np.var(table[:, 0] - table[:, 1:end] @ np.linalg.lstsq(table[:, 1:end], table[:, 0])[0])
        for end in (_LAGS + 1, None)
    )
    return bool(alone > 1e-12 and with_readings < _FEEDBACK * alone)
