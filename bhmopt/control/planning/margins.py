"""The margin that a limit needs and the branches do not give it.

Branches follow one direction of the uncertainty, and a single scenario follows none.
"""

from typing import NamedTuple

import numpy as np

from bhmopt.control.actuators import rate_limits
from bhmopt.control.planning.block import TreeBlock
from bhmopt.control.planning.growth import Growth, PredictorErrors

_TOLERANCE = 0.03  # of a margin: 0.1σ in 3σ, as for the predictor's mean


class Spread(NamedTuple):
    """The uncertainty of the steps from each node with an input. One row stands for all."""

    growth: Growth
    errors: PredictorErrors
    #: (decisions, states): how many standard deviations each state is given.
    multipliers: np.ndarray
    #: (decisions, ages from 1, branches, states): how far each branch has strayed.
    branches: np.ndarray
    #: Of each state. Margins are shared out in proportion to it.
    variances: np.ndarray


class Margins(NamedTuple):
    """For each row of `model.limit`, the `shifts` of the states at which the limit must hold."""

    shifts: np.ndarray
    #: The limit's slopes along the states, and the whole margin that it needs, in its own units.
    gradients: np.ndarray
    needed: np.ndarray
    #: (ages, rows): how much of a deviation of each age the plan's inputs have room to undo.
    undone: np.ndarray

    def met_by(self, used: "Margins") -> bool:
        shortfall = (self.gradients * (self.shifts - used.shifts)).sum(axis=1)
        return bool(np.all(shortfall <= _TOLERANCE * self.needed))


def missing_margins(
    block: TreeBlock, plan: np.ndarray, spread: Spread, *, most_undone: np.ndarray | float, guessed: bool
) -> Margins:
    """The shifts that let each limit survive a deviation that began any number of steps before its node.

    Such a deviation needs the growth of its age, less what the worst branch covers, less what the inputs
    could undo in the meantime. They have only the room that `plan` leaves them, so a plan that brakes at full
    force gets the whole margin. A plan that is only `guessed` is taken to leave half of each input's range.
    """
    size, nodes, growth = len(block.system.states), block.row_nodes, spread.growth
    gradients = block.limit_gradients(plan)[:, :size]
    parents = block.tree.parent[nodes].clip(0)

    def by_row(table: np.ndarray) -> np.ndarray:
        return table[parents % len(table)]

    needed = growth.reach(
        gradients * by_row(spread.multipliers), PredictorErrors(*map(by_row, spread.errors))
    )
    undone = np.minimum(_undone(block, plan, gradients @ growth.by_inputs, guessed), most_undone)
    missing = needed - undone
    missing[1:] -= np.einsum("rjbs,rs->jrb", by_row(spread.branches), gradients).max(axis=2)
    ages, stages = np.arange(len(needed))[:, None], block.tree.stage[nodes]
    missing[(ages > stages) | ((ages == 0) & (stages > 0))] = -np.inf
    worst = missing.argmax(axis=0), np.arange(len(nodes))
    # Shifting the states, rather than the limit, also counts the limit's curvature.
    directions = gradients * spread.variances
    lengths = missing[worst].clip(0) / (directions * gradients).sum(axis=1).clip(1e-300)
    return Margins(directions * lengths[:, None], gradients, needed[worst], undone)


def _undone(block: TreeBlock, plan: np.ndarray, effects: np.ndarray, guessed: bool) -> np.ndarray:
    """`effects` (steps, rows, inputs) are those of the inputs that act one, two, … steps before each row."""
    system, horizon = block.system, len(effects)
    box = system.bounds(system.inputs, plan[0, system.input_columns.stop :])
    earlier = plan[block.row_ancestors, system.input_columns]
    undone = np.zeros((horizon + 1, effects.shape[1]))
    for k, (name, rate) in enumerate(zip(system.inputs, rate_limits(system), strict=True)):
        # Feedback starts a step after the deviation, and acts after the dead time.
        first = system.delays.get(name, 0) + 1
        effect, chosen = effects[: max(horizon - first, 0), :, k], earlier[first:horizon, :, k]
        room = np.where(effect > 0, chosen - box[0, k], box[1, k] - chosen)
        room = np.where(effect == 0, 0.0, np.ptp(box[:, k]) / 2 if guessed else room.clip(0))
        if rate == np.inf:
            undone[first + 1 :] += (np.abs(effect) * room).cumsum(axis=0)
            continue
        moves = (np.arange(horizon + 1)[:, None] - np.arange(first, horizon))[..., None]
        spare = moves * rate + np.sign(effect) * (chosen - earlier[:, None, :, k])
        undone += (np.abs(effect) * np.minimum(room, spare.clip(0)) * (moves > 0)).sum(axis=1)
    return undone
