"""Runs for a model whose plain constraints tie inputs together, as a sum ties the fractions of a mixture."""

from collections.abc import Collection
from dataclasses import dataclass, replace

import numpy as np
from scipy.sparse.csgraph import connected_components
from scipy.spatial.distance import cdist

from bhmopt.errors import SolveError, listing
from bhmopt.experiments.designs import Designs
from bhmopt.experiments.projection import FEASIBLE, slopes_of
from bhmopt.experiments.region import RunRegion

#: An input that the user has bounded is matched before the others.
_BOUNDED_WEIGHT = 1e4
#: A slope, in ranges, that is above the noise of solved equalities.
_LEAST_SLOPE = 1e-4


@dataclass(frozen=True, eq=False, kw_only=True)
class TiedRegion(RunRegion):
    """The tied inputs of each point are those of a design that keeps the plain constraints."""

    designs: Designs
    #: (uses of the predictor, inputs)
    is_tied: np.ndarray
    #: Whether the user's `bounds` name each input.
    is_bounded: np.ndarray
    #: Allowed points, to stand in for any that cannot be moved into the region.
    spares: np.ndarray

    def nearest(self, x: np.ndarray) -> np.ndarray:
        moved, is_allowed = self.moved(x)
        spares = self.spares[cdist(x / self.spans, self.spares / self.spans).argmin(axis=1)]
        return np.where(is_allowed[:, None], moved, spares)

    def moved(self, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each point with the tied inputs of a design near it, and whether that is in the region."""
        designs, rows = self.designs, np.arange(len(x))
        x = super().nearest(x)
        possible = np.flatnonzero(designs.is_possible())
        known = designs.inputs()[:, possible]
        weights = np.where(self.is_bounded, _BOUNDED_WEIGHT, 1.0) / self.spans
        nearness = weights * self.is_tied.any(axis=0)
        closest = cdist(x * nearness, known.reshape(-1, x.shape[1]) * nearness).argmin(axis=1)
        use, start = np.unravel_index(closest, known.shape[:2])

        def fed(points: np.ndarray) -> np.ndarray:
            return np.where(self.is_tied[use], designs.set_inputs(points)[..., rows, use, :], x)

        starts = designs.points[possible[start]]
        points, is_possible = designs.projected(starts, lambda points: (fed(points) - x) * weights)
        moved = fed(points)
        bounded = np.where(self.is_bounded, super().nearest(moved), moved)
        return bounded, is_possible & (np.abs(bounded - moved) <= FEASIBLE * self.spans).all(axis=1)


def with_ties(region: RunRegion, designs: Designs, bounded: Collection[str], x: np.ndarray) -> RunRegion:
    """`region`, kept to the model's plain constraints. `x` are points that are spread over it."""
    is_bounded = np.isin(region.signature.inputs, list(bounded))
    if not (is_tied := _tied_inputs(designs, is_bounded)).any():
        return region
    tied = TiedRegion(**vars(region), designs=designs, is_tied=is_tied, is_bounded=is_bounded, spares=x[:0])
    moved, is_allowed = tied.moved(x)
    if not is_allowed.any():
        names = np.compress(is_tied.any(axis=0), region.signature.inputs).tolist()
        raise SolveError(
            f"The model ties {listing(names)} together, and no run within the bounds on {listing(bounded)} "
            "keeps its constraints and its variables' bounds. Widen either, or list the runs as candidates=."
        )
    return replace(tied, spares=moved[is_allowed])


def _tied_inputs(designs: Designs, is_bounded: np.ndarray) -> np.ndarray:
    """Those that share a decision or a limit, and those not in `bounds` that a limit or integer confines."""
    points = designs.points[:: 1 + len(designs.points) // 16]
    sizes = np.abs(designs.inputs()).max(axis=(0, 1)) * FEASIBLE + np.ptp(designs.inputs(), axis=(0, 1))

    def inputs(points: np.ndarray) -> np.ndarray:
        return (designs.set_inputs(points) / np.where(sizes > 0, sizes, 1.0)).reshape(*points.shape[:-1], -1)

    feeds, limits = (
        (np.abs(slopes_of(function, points, designs.spans)[1]) > _LEAST_SLOPE).any(axis=0)
        for function in (inputs, designs.plain_limits)
    )
    limits = limits[(designs.plain_limits(designs.points) > FEASIBLE).any(axis=0)]
    groups = connected_components(limits.T @ limits, directed=False)[1]
    reached = (feeds @ (groups[:, None] == groups)).reshape(-1, len(is_bounded), len(groups))
    is_shared = (reached & (reached.sum(axis=1, keepdims=True) > 1)).any(axis=2)
    is_confined = (reached & (limits.any(axis=0) | designs.rows.is_integer)).any(axis=2)
    return is_shared | (is_confined & ~is_bounded)
