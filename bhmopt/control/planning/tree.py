"""The shape of a scenario tree."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from bhmopt.errors import LimitError

MAX_NODES = 5_000


@dataclass(frozen=True, eq=False)
class Tree:
    """Nodes in order of stage, so that the root is 0 and the leaves come last.

    Each node has a `parent`, a `stage`, and the `branch` that led to it (−1, 0 and −1 for the root).
    After the robust horizon a node has one child, on the same branch.
    """

    parent: np.ndarray
    stage: np.ndarray
    branch: np.ndarray
    robust_horizon: int

    @classmethod
    def grow(cls, branches: int, horizon: int, robust_horizon: int) -> "Tree":
        rows = [(-1, 0, -1)]
        for node, (_, stage, branch) in enumerate(rows):
            if stage < horizon:
                followed = range(branches) if stage < robust_horizon else [max(branch, 0)]
                rows += [(node, stage + 1, child) for child in followed]
            if len(rows) > MAX_NODES:
                raise LimitError(
                    f"A tree of {branches} branches, horizon {horizon} and robust horizon {robust_horizon} "
                    f"passes the limit of {MAX_NODES:,} nodes at stage {stage + 1}. Lower "
                    "robust_horizon (1 or 2 is usual), the number of branches or the horizon."
                )
        parents, stages, arrivals = np.array(rows).T
        return cls(parents, stages, arrivals, robust_horizon)

    def __len__(self) -> int:
        return len(self.parent)

    @property
    def horizon(self) -> int:
        return int(self.stage[-1])

    @cached_property
    def decisions(self) -> int:
        """How many nodes have an input: all but the leaves."""
        return int(np.sum(self.stage < self.horizon))

    def probabilities(self, branches: np.ndarray) -> np.ndarray:
        """The probability of reaching each node, from those of the `branches`."""
        chances = np.where((self.stage > 0) & (self.stage <= self.robust_horizon), branches[self.branch], 1.0)
        return chances[self.ancestors(np.arange(self.horizon)).clip(0)].prod(axis=1)

    def paths(self) -> np.ndarray:
        """The nodes (leaves, horizon + 1) on the way from the root to each leaf."""
        return self.ancestors(np.arange(self.horizon, -1, -1))[self.decisions :]

    def ancestors(self, lags: np.ndarray) -> np.ndarray:
        """For each node, the node `lags` steps earlier; −1, −2, … are times before now."""
        levels = [np.arange(len(self))]
        for _ in range(lags.max(initial=0)):
            levels.append(np.where(levels[-1] > 0, self.parent[levels[-1].clip(0)], levels[-1] - 1))
        return np.array(levels)[lags].T
