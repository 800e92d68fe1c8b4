"""The noise of a series of readings, with no model, and whether readings at one time differ by just that."""

import numpy as np
import pandas as pd
from numpy.lib.stride_tricks import sliding_window_view

from bhmopt.errors import DataError

#: Separate runs lie this many times the noise apart, and this share of the sensor's range.
_NOISES = 10.0
_SHARE = 0.05
#: With fewer times, the means' scatter is too often tiny by chance.
_LEAST_TIMES = 6


def scatter(readings: pd.Series) -> np.ndarray:
    """Divided differences over the index, which are blind to a smooth trend, with one reading's variance."""
    size = 4 if len(readings) > 4 else 3
    times, values = (sliding_window_view(part.to_numpy(), size) for part in (readings.index, readings))
    times = (times - times[:, :1]) / (times[:, -1:] - times[:, :1])
    weights = 1 / np.prod(times[:, :, None] - times[:, None, :] + np.eye(size), axis=2)
    return np.sum(weights * values, axis=1) / np.linalg.norm(weights, axis=1)


def refuse_mixed_runs(readings: pd.Series, time: np.ndarray, role: str) -> None:
    """The means of one run's replicates scatter as they do. Those of several runs make a smooth curve."""
    moments = readings.groupby(time).agg(["mean", "var", "count"]).dropna()
    if len(moments) < _LEAST_TIMES:
        return
    noise = np.sqrt(moments["count"].mean() * np.mean(scatter(moments["mean"]) ** 2))
    if np.sqrt(moments["var"].mean()) > max(_NOISES * noise, _SHARE * (readings.max() - readings.min())):
        raise DataError(
            f"The readings of {readings.name!r} that share a time in {role} differ by far more than their "
            "noise, as those of separate runs do. Name the runs with runs=, or keep one row for each time."
        )
