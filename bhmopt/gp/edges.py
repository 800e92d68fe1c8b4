"""Wild values at the edge of the data, which may yet be the start of something real."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from bhmopt.errors import listing
from bhmopt.expressions import NUMBERS, Algebra
from bhmopt.storage import stored

# Enough neighbours to enclose a row on its inner side, in a few inputs.
_NEIGHBOURS = 6
# At a neighbour, 5% of the reading's error is left.
_STEEPNESS = 3.0


@stored("EdgeReadings", "labels outputs sizes slopes intercepts")
@dataclass(frozen=True, eq=False)
class EdgeReadings:
    """Each adds to its output an unknown multiple of a shape that is 1 beyond its row and 0 among the others:

        shape(x) = Π (1 + tanh(slope · x + intercept)) / 2,

    with a factor for each neighbouring row, which is ½ midway to it. The multiple has the sd `sizes`.
    """

    #: The rows, as a message lists them.
    labels: str
    outputs: np.ndarray
    sizes: np.ndarray
    #: (readings, neighbours, inputs) and (readings, neighbours)
    slopes: np.ndarray
    intercepts: np.ndarray

    @classmethod
    def of(cls, x: np.ndarray, kept: np.ndarray, errors: np.ndarray, index: pd.Index) -> "EdgeReadings":
        """`errors` (rows, outputs) is zero but at these readings, which lie beyond the `kept` ones."""
        rows, outputs = np.nonzero(errors)
        spans, slopes, intercepts = np.ptp(x, axis=0) + 1e-300, [], []
        for row, output in zip(rows, outputs, strict=True):
            gaps = (x[row] - np.unique(x[kept[:, output]], axis=0)) / spans
            gaps = gaps[gaps.any(axis=1)]
            gaps = gaps[np.resize(np.argsort(np.sum(gaps**2, axis=1)), _NEIGHBOURS)]
            slopes.append(_STEEPNESS * gaps / np.sum(gaps**2, axis=1, keepdims=True) / spans)
            intercepts.append(_STEEPNESS / 2 - slopes[-1] @ x[row])
        # The shape is less than 1 at the row itself, where the sd is to be the reading's error.
        at_row = ((1 + np.tanh(_STEEPNESS / 2)) / 2) ** _NEIGHBOURS
        labels, sizes = listing(index[np.unique(rows)].tolist()), np.abs(errors[rows, outputs]) / at_row
        return cls(labels, outputs, sizes, np.array(slopes), np.array(intercepts))

    @property
    def finding(self) -> str:
        return (
            f"Row {self.labels} has none beyond it to check it by, so the intervals there still reach its "
            "value. If it is a mistake, drop it; if not, measure more there."
        )

    def covariance(self, x: np.ndarray, count: int, xp: Algebra = NUMBERS) -> np.ndarray:
        """For `x` (groups, points, inputs) and `count` outputs: (groups, outputs, points, points)."""
        flat = x.reshape(-1, x.shape[2])
        covariance = np.zeros((len(x), count, x.shape[1], x.shape[1]), dtype=object if xp.symbolic else float)
        for j, size, slopes, intercepts in zip(
            self.outputs, self.sizes, self.slopes, self.intercepts, strict=True
        ):
            factors = (1 + xp.tanh(xp.matmul(flat, slopes.T) + intercepts)) / 2
            sd = xp.named("edge_sd", size * np.prod(factors, axis=1)).reshape(x.shape[:2])
            covariance[:, j] += sd[:, :, None] * sd[:, None, :]
        return covariance
