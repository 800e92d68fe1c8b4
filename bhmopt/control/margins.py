"""The margin that a limit needs and the branches do not give it.

Branches on which all outputs move together never test a limit on a difference of states, whether the
difference is written in the limit or arises through B_d or the dynamics.
"""

import numpy as np

from bhmopt.control.block import TreeBlock
from bhmopt.control.survey import Survey


def missing_margins(
    block: TreeBlock,
    values: np.ndarray,
    scales: Survey,
    slopes: np.ndarray,
    matrix: np.ndarray,
    half_widths: np.ndarray,
    directions: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """For each row of `model.limit`, the margin to add, and the whole margin that the row needs.

    A mismatch j steps before a node moves its limit c by gⱼ = ∇c Aʲ B_d, with [A B] the model's `slopes`.
    It counts if the inputs that follow it are too weak to undo it. The worst corner then needs
    Σⱼ |gⱼ|·h, for `half_widths` h, and branches along `directions` d give max_d Σⱼ gⱼ·(d h).
    """
    goals, tree, size = block.goals, block.tree, len(scales.states)
    sides = [
        (limit, side, nodes)
        for limit, nodes in zip(goals.limits, block.limit_nodes, strict=True)
        for side in limit.sides
    ]
    if not sides:
        return np.zeros(0), np.zeros(0)
    nodes, steps = np.concatenate([at for *_, at in sides]), 1e-4 * scales.states
    gradients = [np.vstack([goals.gradient(limit, side, values[at], steps) for limit, side, at in sides])]
    for _ in range(1, tree.horizon):
        gradients.append(gradients[-1] @ slopes[:, :size])
    by_lag = np.array(gradients)
    effects = (by_lag @ matrix) * half_widths[tree.parent[nodes].clip(0)]
    worst = np.abs(effects).sum(axis=2)
    reach = np.abs(by_lag @ slopes[:, size:]) @ scales.inputs
    # From the middle of its range an input has half of its reach to either side.
    counts = ((reach.cumsum(axis=0) - reach) / 2 <= worst) & (
        np.arange(tree.horizon)[:, None] < tree.stage[nodes]
    )
    needed = (worst * counts).sum(axis=0)
    given = ((effects * counts[..., None]).sum(axis=0) @ directions.T).max(axis=1)
    return np.maximum(needed - given, 0.0), needed
