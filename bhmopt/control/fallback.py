"""The inputs to apply when a step has no plan of its own."""

from collections.abc import Mapping
from contextlib import suppress

import numpy as np

from bhmopt.checks import by_name, finite_vector
from bhmopt.control.features import roll_out
from bhmopt.control.memory import Plan
from bhmopt.control.planning.block import TreeBlock
from bhmopt.control.planning.survey import FAILURES, Mismatch
from bhmopt.dynamics.system import System
from bhmopt.errors import ModelError
from bhmopt.tables import listing


def checked_fallback(system: System, fallback: Mapping[str, float]) -> np.ndarray:
    inputs = finite_vector(by_name(fallback, "fallback", system.inputs), list(system.inputs), "fallback")
    lower, upper = system.bounds(system.inputs, system.defaults)
    beyond = (inputs < lower) | (inputs > upper)
    if outside := [name for name, bad in zip(system.inputs, beyond, strict=True) if bad]:
        raise ModelError(f"The fallback value of {listing(outside)} is outside its limits.")
    return inputs


def blind_inputs(block: TreeBlock, mismatch: Mismatch, plan: Plan) -> np.ndarray:
    """The inputs (horizon, inputs) of the path through `plan` that is safest to follow without feedback.

    Each path counts on its own branches, so the likeliest may lead right up to a limit. The one chosen comes
    closest to leaving every limit room for the spread, and is the likeliest of those that do.
    """
    paths = plan.values[block.tree.paths()]
    excess = np.zeros(len(paths))
    with suppress(*FAILURES):
        excess = np.nan_to_num(_excess(block, mismatch, paths, plan.past), nan=np.inf).round(6)
    best = np.lexsort([-plan.probabilities[block.tree.decisions :], excess])[0]
    return paths[best, :-1, block.system.input_columns]


def predicted_state(system: System, mismatch: Mismatch, record: np.ndarray) -> np.ndarray:
    """What stands for a lost reading in later steps' lags: the model's prediction, or the last state."""
    last = state = record[-1, : len(system.states)]
    with suppress(*FAILURES):
        state = (system.advance(record[-1:]) + mismatch.expected(record[None]))[0]
    return np.where(np.isfinite(state), state, last)


def _excess(block: TreeBlock, mismatch: Mismatch, paths: np.ndarray, past: np.ndarray) -> np.ndarray:
    """How far the inputs of `paths` (paths, stages, names) would pass the limits, with the mean mismatch."""
    system, goals = block.system, block.goals
    states, inputs, parameters = np.dsplit(paths, [len(system.states), system.input_columns.stop])
    reached = roll_out(system, past, states[0, 0], inputs[:, :-1], parameters[0], mismatch.expected)
    values = np.dstack([reached, inputs, parameters])
    room = mismatch.spread(np.vstack([past, paths[0, 0]])) / 2
    total = np.zeros(len(paths))
    for limit, scale in zip(goals.limits, block.limit_scales.read(), strict=True):
        at = values[:, limit.stages].reshape(-1, len(system.names))
        for side in limit.sides.values():
            excess = goals.evaluate(side, at) + np.abs(goals.gradient(side, at)[:, : len(room)]) @ room
            total += excess.clip(0).reshape(len(paths), -1).sum(axis=1) / scale
    return total
