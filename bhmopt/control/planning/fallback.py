"""The inputs to apply when a step has no plan of its own."""

import math
from contextlib import suppress
from itertools import product

import numpy as np

from bhmopt.control.actuators import followed, stepped
from bhmopt.control.features import roll_out
from bhmopt.control.memory import Plan
from bhmopt.control.planning.levels import MOST_ENUMERATED
from bhmopt.control.planning.planner import Planner
from bhmopt.control.planning.survey import FAILURES
from bhmopt.dynamics.scales import input_box

#: A plan that breaks a limit is tried with each input moved these shares of the way to its own limits.
_RETREATS = 0.03, 0.1, 0.3, 1.0


def blind_inputs(planner: Planner, plan: Plan, age: int) -> np.ndarray:
    """The inputs (horizon, inputs), from `age` steps on, of the path that is safest without feedback.

    Each path counts on its own branches, so the likeliest may lead right up to a limit. The one chosen comes
    closest to leaving every limit room for the spread, and is the likeliest of those that do.
    """
    tree, system = planner.tree, planner.block.system
    paths = plan.values[tree.paths()]
    inputs, best = paths[:, :-1, system.input_columns], 0
    if len(paths) > 1:
        parameters = paths[0, :, system.input_columns.stop :]
        excess, _ = _outcomes(planner, inputs, plan.values[0, : len(system.states)], parameters, plan.past)
        best = np.lexsort([-plan.probabilities[tree.decisions :], *excess.sum(axis=2)[::-1]])[0]
    return inputs[best, np.minimum(np.arange(tree.horizon) + age, (plan.steps or tree.horizon) - 1)]


def best_so_far(
    planner: Planner,
    candidates: list[np.ndarray],
    state: np.ndarray,
    schedule: np.ndarray,
    past: np.ndarray,
    previous: np.ndarray | None,
) -> tuple[np.ndarray, bool]:
    """The cheapest of the safest sequences of inputs (horizon, inputs), and whether it holds every limit.

    They are the solver's unfinished plans, and the `candidates`.
    """
    block, tree, system = planner.block, planner.tree, planner.block.system
    likeliest = tree.paths()[block.probabilities.read()[tree.decisions :].argmax(), :-1]
    plans = [plan[likeliest] for plan in (planner.optimizer.finished, block.read()) if plan is not None]
    inputs = np.array(
        [*(p[:, system.input_columns] for p in [*plans, planner.scales.best[:-1]]), *candidates]
    )
    moves = tree.horizon
    if 1 < (count := math.prod(map(len, system.levels.values()))) <= MOST_ENUMERATED:
        # A plan that is merely rounded may break a limit at once, so every choice of first moves is tried.
        moves = min(int(math.log(MOST_ENUMERATED, count)), block.steps)
        openings = np.reshape(list(product(*[*system.levels.values()] * moves)), (count**moves, moves, -1))
        varied = inputs[:1].repeat(len(openings), axis=0)
        varied[:, :moves, stepped(system)] = openings
        inputs = np.concatenate([inputs, varied])

    def safest(plans: np.ndarray) -> tuple[np.ndarray, bool]:
        plans = followed(system, plans, np.arange(tree.horizon) - 1, previous)
        excess, costs = _outcomes(planner, plans, state, schedule, past)
        soon = excess[..., : moves + planner.depth + 1].sum(axis=2)
        best = np.lexsort([costs, *excess.sum(axis=2)[::-1], *soon[::-1]])[0]
        return plans[best, np.arange(tree.horizon).clip(max=block.steps - 1)], not excess[:, best].any()

    plan, safe = safest(inputs)
    if safe or len(system.levels) == len(system.inputs):
        return plan, safe
    ends = np.stack([input_box(system, stage) for stage in schedule[:-1]], axis=1)
    shares = np.multiply.outer(_RETREATS, np.eye(len(system.inputs))).reshape(-1, 1, 1, len(system.inputs))
    return safest(np.concatenate([plan[None], *(plan + shares * (ends - plan))]))


def _outcomes(
    planner: Planner, inputs: np.ndarray, state: np.ndarray, schedule: np.ndarray, past: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The excess (ranks of limits, sequences of `inputs`, stages) and the cost, as means over the table.

    The limits that are never softened have a rank of their own, before the others.
    """
    block, goals, treatment = planner.block, planner.goals, planner.treatment
    system, table, count = block.system, treatment.table, len(inputs)
    table = table if table.size else table[:1]
    values = np.zeros((count * len(table), len(schedule), len(system.names)))
    values[..., system.input_columns] = np.concatenate([inputs, inputs[:, -1:]], axis=1).repeat(len(table), 0)
    values[..., system.input_columns.stop :] = schedule
    values[..., block.uncertain[: table.shape[1]]] = np.tile(table, (count, 1))[:, None]
    with suppress(*FAILURES):
        moves, parameters = np.dsplit(values[:, :-1, len(state) :], [len(system.inputs)])
        values[..., : len(state)] = roll_out(system, past, state, moves, parameters, treatment.expected)
        values[:, block.steps :, : len(state)] = values[:, block.steps, None, : len(state)]
        room = treatment.spread(np.vstack([past, values[0, 0]])) / 2
        excess = goals.excesses(values) + np.abs(goals.gradients(values)[..., : len(state)]) @ room
        excess = np.where(treatment.waived, 0.0, excess)
        totals = np.zeros((goals.ranks + 2, *values.shape[:2]))
        for k, (limit, *_) in enumerate(goals.sides):
            place = goals.limits.index(limit)
            scaled = excess[..., k] / planner.scales.limits[place] * block.in_force.read()[:, place]
            totals[0 if limit.hard else limit.rank + 1][:, limit.stages] += scaled[:, limit.stages].clip(0)
        costs = goals.costs(values)
        totals[-1, :, 0] = costs[:, : block.steps, 0].sum(axis=1) + costs[:, -1, 1]
        totals[np.isnan(totals)] = np.inf
        means = totals.reshape(len(totals), count, len(table), -1).mean(axis=2)
        return means[:-1].round(6), means[-1, :, 0]
    return np.full((1, count, 1), np.inf), np.zeros(count)
