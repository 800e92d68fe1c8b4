"""Inputs and outputs that span decades, whose small values a Gaussian process would take for one point."""

from dataclasses import replace

import numpy as np

from bhmopt.calibration.posterior.likelihood import Observations
from bhmopt.calibration.readings import Readings

# The log likelihood that a plainer scale may lack. Evenly scattered values exceed it one time in forty.
_EVIDENCE = 2.0
_TRIED = 64
# The usual priors allow for relative errors over this many decades.
_USUAL_DECADES = 1.5


def with_knees(readings: Readings) -> Readings:
    """These readings, with each input that spans decades on its own scale."""
    signature, table = readings.signature, readings.tables.x
    found = {name: knee(table[name].to_numpy()) for name in table if name not in signature.levels}
    signature = replace(signature, knees=tuple((name, size) for name, size in found.items() if size))
    bounds = readings.bounds.copy()
    for column, (name, *_) in enumerate(signature.indicator_columns):
        if size := found.get(name):
            bounds[:, column] = size * np.arcsinh(bounds[:, column] / size)
    return replace(
        readings, signature=signature, x=signature.with_indicators(table.to_numpy()), bounds=bounds
    )


def knee(values: np.ndarray) -> float | None:
    """The largest k for which the distinct `values` lie evenly on the scale asinh(x / k). None for x.

    That scale is linear below k and logarithmic above. People space their runs evenly on the scale on which
    they expect change. Evenness is the product of the gaps (Cheng and Amin, 1983).
    """
    values = np.unique(values)
    if len(values) < 3 or values[0] < 0:
        return None
    logs = np.linspace(np.log(10 * values[-1]), np.log(values[values > 0][0] / 10), _TRIED)
    gaps = np.diff(np.arcsinh(values / np.exp(logs)[:, None])) + 1e-300
    evenness = np.maximum.accumulate(np.log(gaps / gaps.sum(axis=1, keepdims=True)).sum(axis=1))
    enough = evenness[-1] - _EVIDENCE
    return None if evenness[0] >= enough else float(np.exp(np.interp(enough, evenness, logs)))


def relative_decades(data: Observations, residuals: np.ndarray, slopes: np.ndarray, misfit: float) -> float:
    """Over how many more decades than usual an output's errors are in proportion to it.

    The evidence is how much likelier each reading is if the glass box is fitted to the logarithms.
    `residuals`, `slopes` and `misfit` are those of its plain fit.
    """
    fitted = data.y - residuals
    freedom = len(fitted) - slopes.shape[1]
    if data.decades <= _USUAL_DECADES or freedom < 2 or fitted.min() <= 0:
        return 0.0
    errors = np.log(data.y / fitted)
    slopes = slopes / fitted[:, None]
    errors -= slopes @ np.linalg.lstsq(slopes, errors)[0]
    typical = np.sqrt(errors @ errors / freedom + 1e-300) * np.exp(np.log(data.y).mean())
    # A glass box that is wrong at its small values also fits somewhat better so. A factor of four is clear.
    return (data.decades - _USUAL_DECADES) * float(np.clip(np.log2(misfit / typical) - 1, 0, 1))
