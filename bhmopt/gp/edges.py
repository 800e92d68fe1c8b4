"""Odd readings that may yet be real, and the doubt that they leave in a prediction."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from bhmopt.errors import listing
from bhmopt.expressions import NUMBERS, Algebra
from bhmopt.storage import stored

# Each factor is 95% at its row.
_AT_ROW = 1.5
#: A doubt below this share of a prediction's standard deviation would widen it by about a tenth at most.
NOTICED = 0.5
# Each shape adds terms to a block, so only the largest are kept.
_MOST = 8


@stored("EdgeReadings", "labels outputs sizes slopes intercepts inputs")
@dataclass(frozen=True, eq=False)
class EdgeReadings:
    """Each adds to its output an unknown multiple of a shape that is 1 at its row and 0 at the others:

        shape(x) = Π (1 + tanh(slope · x + intercept)) / 2,

    with a factor for each neighbouring row, which is ½ about midway to it. The multiple has the sd `sizes`:
    the reading's error times the probability that it is real.
    """

    #: The rows, as a message lists them.
    labels: str
    outputs: np.ndarray
    sizes: np.ndarray
    #: (readings, neighbours, inputs) and (readings, neighbours)
    slopes: np.ndarray
    intercepts: np.ndarray
    #: Where the readings were taken, as a predictor's inputs. Files of release 0.2 do not say.
    inputs: np.ndarray | None = None

    @classmethod
    def of(
        cls, x: np.ndarray, sound: np.ndarray, sizes: np.ndarray, sds: np.ndarray, table: pd.DataFrame
    ) -> "EdgeReadings | None":
        """For the `sizes` (rows, outputs) that show against a prediction's `sds`, between the `sound` rows.

        `table` holds the rows' labels and inputs, and `x` the coordinates in which the shapes are drawn.
        """
        rows, outputs = np.nonzero(sizes > NOTICED * sds)
        largest = np.argsort(-(sizes / sds)[rows, outputs], kind="stable")
        # Repeats share one shape.
        first = np.unique(np.column_stack([x[rows], outputs])[largest], return_index=True, axis=0)[1]
        chosen = largest[np.sort(first)[:_MOST]]
        if not len(chosen):
            return None
        rows, outputs = rows[chosen], outputs[chosen]
        spans = np.ptp(x, axis=0) + 1e-300
        walls = [_walls((x[row] - x[sound[:, j]]) / spans) for row, j in zip(rows, outputs, strict=True)]
        # The larger a feature, the sooner it must have faded, for the neighbours not to show it.
        steepness = _AT_ROW + np.log(10 * sizes[rows, outputs] / sds[rows, outputs])
        slopes = np.zeros((len(rows), max(map(len, walls)), x.shape[1]))
        for k, directions in enumerate(walls):
            slopes[k, : len(directions)] = steepness[k] * directions / spans
        intercepts = np.where(
            slopes.any(axis=2), _AT_ROW - np.sum(slopes * x[rows, None], axis=2), 10 * _AT_ROW
        )
        labels = listing(table.index[np.unique(rows)].tolist())
        return cls(labels, outputs, sizes[rows, outputs], slopes, intercepts, table.to_numpy()[rows])

    @property
    def finding(self) -> str:
        return (
            f"The odd reading in row {self.labels} may be real, so the intervals near it are wider. If it "
            "is a mistake, drop it. If not, measure there again."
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


def _walls(gaps: np.ndarray) -> np.ndarray:
    """Directions that fence a row off from others at these `gaps` from it, scaled so that each gap is 1."""
    walls = np.empty((0, gaps.shape[1]))
    gaps = gaps[gaps.any(axis=1)]
    while len(gaps):
        nearest = gaps[np.sum(gaps**2, axis=1).argmin()]
        walls = np.vstack([walls, nearest / (nearest @ nearest)])
        gaps = gaps[gaps @ walls[-1] < 0.5]
    return walls
