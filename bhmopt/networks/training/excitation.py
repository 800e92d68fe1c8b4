"""Where the inputs never went: along some directions, as under feedback."""

import re

import numpy as np

from bhmopt.networks.last_layer import UNSEEN_SLOPE
from bhmopt.predictors.signature import Signature

# A direction's variance, as a share of one input's. Two inputs with a correlation ρ have one of 1 − ρ.
_THIN = 0.05  # from here, the inputs' own ranges no longer say where the data end
_TOO_THIN = 0.02  # from here, a sensor's noise may be all that moves
_EXACT = 1e-12


def _directions(z: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The variances of `z` along its principal directions, and those as columns."""
    return np.linalg.eigh(np.atleast_2d(np.cov(z, rowvar=False, ddof=0)))


def without_idle_directions(z: np.ndarray, y: np.ndarray) -> np.ndarray:
    """`z` without movements so slight, as from rounding, that slopes along them would be noise alone."""
    variances, directions = _directions(z)
    moved = variances > _EXACT
    along = z @ directions[:, moved]
    slopes = along.T @ y / (len(z) * variances[moved, None])
    error = (y - along @ slopes).std(axis=0) / np.sqrt(len(z) * variances[moved, None])
    # Standardised slopes are seldom above 1, so an estimate that is less sure than that adds nothing.
    idle = (variances[moved] < _TOO_THIN) & (error > 1).any(axis=1) & (np.abs(slopes) < 4 * error).all(axis=1)
    return z - along[:, idle] @ directions[:, moved][:, idle].T


def thin_axes(z: np.ndarray, growth: np.ndarray) -> np.ndarray | None:
    """Axes (inputs, count) that measure the distance from the data along its thin directions.

    Their unit is the data's own spread there, but no slope grows less sure than one that was never seen.
    """
    variances, directions = _directions(z)
    thin = (variances > _EXACT) & (variances < _THIN)
    lengths = np.minimum(np.sqrt(1 / variances[thin] - 1 / _THIN), UNSEEN_SLOPE / max(growth.max(), _EXACT))
    return directions[:, thin] * lengths if thin.any() else None


def unexplored_directions(z: np.ndarray, signature: Signature) -> np.ndarray:
    """The directions (inputs, count) that a user should hear of."""
    columns = signature.indicator_columns
    # The indicators of one input add up to 1, and a slow signal is near its own past, in any data.
    distinct = np.array([level != 0 for _, _, level in columns])
    current = distinct & [not re.search(r"_lag\d+$", name) for name, _, _ in columns]
    for chosen, least in ((current, _TOO_THIN), (distinct, _EXACT)):
        if chosen.any():
            variances, directions = _directions(z[:, chosen])
            if variances[0] < least:
                return np.eye(len(columns))[:, chosen] @ directions[:, variances < least]
    return np.empty((len(columns), 0))
