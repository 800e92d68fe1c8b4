"""The margin that a limit needs and the branches do not give it.

Branches on which all outputs move together never test a limit on a difference of states, whether the
difference is written in the limit or arises through B_d or the dynamics.
"""

from typing import NamedTuple

import numpy as np

from bhmopt.control.planning.block import TreeBlock
from bhmopt.control.planning.survey import Survey

_TOLERANCE = 0.03  # of a margin: 0.1σ in 3σ, as for the predictor's mean


class Margins(NamedTuple):
    """For each row of `model.limit`, the `shifts` of the states at which the limit must hold."""

    shifts: np.ndarray
    #: The limit's slopes along the states, and the whole margin that it needs, in its own units.
    gradients: np.ndarray
    needed: np.ndarray

    def met_by(self, used: "Margins") -> bool:
        shortfall = (self.gradients * (self.shifts - used.shifts)).sum(axis=1)
        return bool(np.all(shortfall <= _TOLERANCE * self.needed))


def missing_margins(
    block: TreeBlock,
    values: np.ndarray,
    scales: Survey,
    slopes: np.ndarray,
    matrix: np.ndarray,
    half_widths: np.ndarray,
    directions: np.ndarray,
) -> Margins:
    """The shifts that lead from each limit's worst branch to its worst corner.

    A mismatch j steps before a node moves its limit c by gⱼ = ∇c Aʲ B_d, with [A B] the model's `slopes`.
    It counts if the inputs that follow it are too weak to undo it. The worst corner then needs
    Σⱼ |gⱼ|·h, for `half_widths` h, and branches along `directions` d give max_d Σⱼ gⱼ·(d h).
    Shifting the states, rather than the limit, also counts the limit's curvature.
    """
    goals, tree, size = block.goals, block.tree, len(scales.states)
    pairs = zip(goals.limits, block.limit_nodes, strict=True)
    sides = [(side, nodes) for limit, nodes in pairs for side in limit.sides.values()]
    if not sides:
        return Margins(np.zeros((0, size)), np.zeros((0, size)), np.zeros(0))
    nodes = np.concatenate([at for _, at in sides])
    gradients = np.vstack([goals.gradient(side, values[at])[:, :size] for side, at in sides])
    powers = [np.eye(size)]
    for _ in range(1, tree.horizon):
        powers.append(powers[-1] @ slopes[:, :size])
    responses, widths = np.array(powers) @ matrix, half_widths[tree.parent[nodes].clip(0)]
    effects = (gradients @ responses) * widths
    worst = np.abs(effects).sum(axis=2)
    reach = np.abs(gradients @ (np.array(powers) @ slopes[:, size:])) @ scales.inputs
    # From the middle of its range an input has half of its reach to either side.
    counts = ((reach.cumsum(axis=0) - reach) / 2 <= worst) & (
        np.arange(tree.horizon)[:, None] < tree.stage[nodes]
    )
    effects *= counts[..., None]
    branch = directions[(effects.sum(axis=0) @ directions.T).argmax(axis=1)]
    remainder = np.where(effects != 0, np.sign(effects) - branch, 0.0) * widths
    shifts = (remainder @ responses.transpose(0, 2, 1)).sum(axis=0)
    return Margins(shifts, gradients, (worst * counts).sum(axis=0))
