"""The margin that a limit needs and the branches do not give it.

Branches follow one direction of the uncertainty, and a single scenario follows none.
"""

from typing import NamedTuple

import numpy as np

from bhmopt.control.actuators import rate_limits
from bhmopt.control.planning.block import TreeBlock
from bhmopt.control.planning.growth import Growth, PredictorErrors, responses

_TOLERANCE = 0.03  # of a margin: 0.1σ in 3σ, as for the predictor's mean
_LEAST_SWAY = 1 / 3  # of a margin, over the inputs' whole range: less than 1σ in 3σ is lost in the noise
_OUT_OF_REACH = 1e3  # times a state's scale


class BranchPaths(NamedTuple):
    """How far each branch has strayed: its `shares` (branches, directions) of some `paths`."""

    #: (decisions, directions, states, ages from 1). One row stands for all decisions.
    paths: np.ndarray
    shares: np.ndarray

    def at(self, decisions: np.ndarray, ages: np.ndarray | int) -> np.ndarray:
        """(entries, branches, states), for an age of each of `decisions`, counted from 0 for one step."""
        return self.shares @ self.paths[decisions % len(self.paths), :, :, ages]


class Spread(NamedTuple):
    """The uncertainty of the steps from each node with an input. One row stands for all."""

    growth: Growth
    errors: PredictorErrors
    #: (decisions, states): how many standard deviations each state is given.
    multipliers: np.ndarray
    branches: BranchPaths
    #: Of each state. Margins are shared out in proportion to it.
    variances: np.ndarray


class Margins(NamedTuple):
    """For each row of `model.limit`, the `shifts` of the states at which the limit must hold."""

    shifts: np.ndarray
    #: The limit's slopes along the states, and the whole margin that it needs, in its own units.
    gradients: np.ndarray
    needed: np.ndarray
    #: (rows, ages): how much of a deviation of each age the plan's inputs have room to undo.
    undone: np.ndarray

    def without(self, rows: np.ndarray, scales: np.ndarray) -> "Margins":
        """With the limits of these `rows` moved out of any plan's way."""
        inward = -_OUT_OF_REACH * scales * np.sign(self.gradients)
        return self._replace(shifts=np.where(rows[:, None], inward, self.shifts))

    def share_in(self, used: "Margins", rows: np.ndarray) -> float:
        """The least share of these margins that those which were `used` make up, among some `rows`."""
        ours, theirs = (np.vecdot(self.gradients, each.shifts)[rows] for each in (self, used))
        return float(
            np.divide(theirs, ours, out=np.ones(len(ours)), where=(ours > 0) & (theirs > 0)).min(initial=1)
        )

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
    slopes = block.limit_gradients(plan)
    gradients = slopes[:, :size]
    parents = block.tree.parent[nodes].clip(0)

    def by_row(table: np.ndarray) -> np.ndarray:
        return table[parents % len(table)]

    needed = growth.reach(
        gradients * by_row(spread.multipliers), PredictorErrors(*map(by_row, spread.errors))
    )
    effects = responses(gradients, growth.by_inputs)
    box = block.goals.input_limits(plan[0, block.system.input_columns.stop :])
    undone = np.minimum(_undone(block, plan, effects, box, guessed), most_undone)
    missing, (paths, shares) = needed - undone, spread.branches
    strayed = np.einsum("rksj,rs->krj", by_row(paths), gradients)
    covered = np.tensordot(shares, strayed, 1).max(axis=0)
    missing[:, 1:] -= covered
    stages = block.tree.stage[nodes]
    missing[np.arange(needed.shape[1]) > stages[:, None]] = missing[stages > 0, 0] = -np.inf
    worst = np.arange(len(nodes)), missing.argmax(axis=1)
    margins = missing[worst].clip(0)
    if not guessed:
        # An earlier plan kept this margin while it could. To chase it now would throw the inputs about.
        own = np.arange(len(nodes)), stages - 1
        direct = slopes[:, block.system.input_columns].any(axis=1)
        margins = np.where(_too_soon(effects, box, needed)[own] & ~direct, -covered[own], margins)
    # Shifting the states, rather than the limit, also counts the limit's curvature.
    directions = gradients * spread.variances
    lengths = margins / (directions * gradients).sum(axis=1).clip(1e-300)
    return Margins(directions * lengths[:, None], gradients, needed[worst], undone)


def _too_soon(effects: np.ndarray, box: np.ndarray, needed: np.ndarray) -> np.ndarray:
    """The stages (rows, stages from 1) before the first at which the inputs have a say in each limit."""
    sway = (
        np.where(effects == 0, 0.0, np.abs(effects) * (box[1] - box[0])[:, None]).sum(axis=1).cumsum(axis=1)
    )
    early = np.logical_and.accumulate(sway < _LEAST_SWAY * needed[:, 1:], axis=1)
    return early & ~early[:, -1:]


def _undone(
    block: TreeBlock, plan: np.ndarray, effects: np.ndarray, box: np.ndarray, guessed: bool
) -> np.ndarray:
    """`effects` (rows, inputs, steps) are those of inputs sent one, two, … steps before each row."""
    system, horizon = block.system, effects.shape[2]
    undone = np.zeros((len(effects), horizon + 1))
    first = 1  # feedback starts a step after the deviation
    for k, rate in enumerate(rate_limits(system)):
        earlier = plan[:, system.input_columns.start + k][block.row_ancestors]
        effect, chosen = effects[:, k, : max(horizon - first, 0)], earlier[:, first:horizon]
        room = np.where(effect > 0, chosen - box[0, k], box[1, k] - chosen)
        room = np.where(effect == 0, 0.0, np.ptp(box[:, k]) / 2 if guessed else room.clip(0))
        if rate == np.inf:
            undone[:, first + 1 :] += (np.abs(effect) * room).cumsum(axis=1)
            continue
        sizes, signs = np.abs(effect), np.sign(effect)
        for age in range(first + 1, horizon + 1):
            count = age - first
            spare = signs[:, :count] * (chosen[:, :count] - earlier[:, age, None]) + rate * np.arange(
                count, 0, -1
            )
            undone[:, age] += np.vecdot(sizes[:, :count], np.minimum(room[:, :count], np.maximum(spare, 0)))
    return undone
