"""The inputs to apply when a step has no plan of its own."""

from contextlib import suppress

import numpy as np

from bhmopt.control.actuators import rate_limits
from bhmopt.control.features import roll_out
from bhmopt.control.memory import Plan
from bhmopt.control.planning.planner import Planner
from bhmopt.control.planning.survey import FAILURES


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
        best = np.lexsort([-plan.probabilities[tree.decisions :], excess])[0]
    return inputs[best, np.minimum(np.arange(tree.horizon) + age, tree.horizon - 1)]


def best_so_far(
    planner: Planner,
    candidates: list[np.ndarray],
    state: np.ndarray,
    schedule: np.ndarray,
    past: np.ndarray,
    previous: np.ndarray | None,
) -> tuple[np.ndarray, bool]:
    """The first inputs of the cheapest of the safest `candidates`, and whether it holds every limit.

    They are the solver's unfinished plans, and any that are given, as (horizon, inputs).
    """
    block, tree, system = planner.block, planner.tree, planner.block.system
    likeliest = tree.paths()[block.probabilities.read()[tree.decisions :].argmax(), :-1]
    plans = [plan[likeliest] for plan in (planner.optimizer.finished, block.read()) if plan is not None]
    inputs = np.array(
        [*(p[:, system.input_columns] for p in [*plans, planner.scales.best[:-1]]), *candidates]
    )
    rates = rate_limits(system)
    for stage in range(tree.horizon if system.rate_limits else 0):
        if (before := inputs[:, stage - 1] if stage else previous) is not None:
            inputs[:, stage] = inputs[:, stage].clip(before - rates, before + rates)
    excess, costs = _outcomes(planner, inputs, state, schedule, past)
    best = np.lexsort([costs, excess])[0]
    return inputs[best, 0], not excess[best]


def _outcomes(
    planner: Planner, inputs: np.ndarray, state: np.ndarray, schedule: np.ndarray, past: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """How far each sequence of `inputs` would pass the limits, over the table's parameters, and its cost."""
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
        room = treatment.spread(np.vstack([past, values[0, 0]])) / 2
        excess = goals.excesses(values) + np.abs(goals.gradients(values)[..., : len(state)]) @ room
        excess = np.where(treatment.waived, 0.0, excess)
        scales = dict(zip((limit.name for limit in goals.limits), planner.scales.limits, strict=True))
        total = np.zeros(len(values))
        for k, (limit, *_) in enumerate(goals.sides):
            total += excess[:, limit.stages, k].clip(0).sum(axis=1) / scales[limit.name]
        costs = goals.costs(values)
        both = np.nan_to_num(
            [total, costs[:, :-1, 0].sum(axis=1) + costs[:, -1, 1]], nan=np.inf, posinf=np.inf
        )
        total, cost = both.reshape(2, count, -1).mean(axis=2)
        return total.round(6), cost
    return np.full(count, np.inf), np.zeros(count)
