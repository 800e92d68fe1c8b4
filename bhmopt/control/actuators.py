"""What the actuators can do: limits, levels, rate limits and constraints on the inputs alone."""

from collections.abc import Iterator, Mapping
from itertools import product
from typing import Any

import numpy as np
from scipy.optimize import minimize

from bhmopt.checks import by_name, finite_vector
from bhmopt.control.goals import Goals
from bhmopt.dynamics.system import System
from bhmopt.errors import ModelError, listing

# A solved plan meets a constraint to 1e-8 of its scale, and must pass unchanged.
_ROUNDING = 1e-7


def rate_limits(system: System) -> np.ndarray:
    return np.array([system.rate_limits.get(name, np.inf) for name in system.inputs])


def largest_moves(goals: Goals, previous: np.ndarray, schedule: np.ndarray, first: np.ndarray) -> np.ndarray:
    """The rate limits (steps, inputs), with at least `first` in the first step.

    An input that cannot reach its limits in time goes as far as it can, and then straight to them.
    """
    moves = np.tile(rate_limits(goals.system), (len(schedule) - 1, 1))
    moves[0] = np.maximum(moves[0], first)
    least = most = previous
    for move, parameters in zip(moves, schedule[: 1 if goals.has_constant_limits else None], strict=False):
        lower, upper = goals.input_limits(parameters)
        move[:] = np.maximum(move, (1 + 1e-6) * np.maximum(lower - most, least - upper))
        least = np.maximum(least - move, lower)
        most = np.minimum(most + move, upper)
    return moves


def stepped(system: System) -> list[int]:
    """The positions among the inputs of those that have levels."""
    return [k for k, name in enumerate(system.inputs) if name in system.levels]


def nearest_inputs(system: System, wanted: np.ndarray, lower: Any, upper: Any) -> np.ndarray:
    """Those nearest to `wanted` (..., inputs) that are within the bounds, and on their levels."""
    inputs = np.minimum(np.maximum(wanted, lower), upper)
    for name, values in system.levels.items():
        k, levels = list(system.inputs).index(name), np.array(values)
        low, high = (np.broadcast_to(bound, inputs.shape)[..., k, None] for bound in (lower, upper))
        outside = np.maximum(low - levels, levels - high) > _ROUNDING * np.ptp(levels)
        inputs[..., k] = levels[np.lexsort([np.abs(levels - inputs[..., k, None]), outside])[..., 0]]
    return inputs


def followed(
    system: System, plans: np.ndarray, parents: np.ndarray, previous: np.ndarray | None
) -> np.ndarray:
    """What rate limits and levels make of `plans` (..., nodes, inputs), whose root has the parent −1.

    What is lost by rounding to a level is added to the next input, so that the plant stays near the plan.
    """
    sent, owed, rates = plans.copy(), np.zeros(plans.shape), rate_limits(system)
    for node, parent in enumerate(parents if system.rate_limits or system.levels else ()):
        before = sent[..., parent, :] if node else previous
        box = (-np.inf, np.inf) if before is None else (before - rates, before + rates)
        wanted = plans[..., node, :] + owed[..., max(parent, 0), :]
        sent[..., node, :] = nearest_inputs(system, wanted, *box)
        owed[..., node, stepped(system)] = (wanted - sent[..., node, :])[..., stepped(system)]
    return sent


def checked_fallback(system: System, fallback: Mapping[str, float]) -> np.ndarray:
    inputs = finite_vector(by_name(fallback, "fallback", system.inputs), list(system.inputs), "fallback")
    lower, upper = system.bounds(system.inputs, system.defaults)
    beyond = nearest_inputs(system, inputs, lower, upper) != inputs
    if outside := [name for name, bad in zip(system.inputs, beyond, strict=True) if bad]:
        raise ModelError(f"The fallback value of {listing(outside)} is outside its limits or its levels.")
    return inputs


def reachable(goals: Goals, previous: np.ndarray | None, parameters: np.ndarray) -> np.ndarray:
    """The box (2, inputs) within a step of `previous`. From far outside, it is the nearest limit."""
    box = goals.input_limits(parameters)
    if previous is None or not goals.system.rate_limits:
        return box
    return (previous + np.outer([-1, 1], rate_limits(goals.system))).clip(*box)


def admissible(
    goals: Goals, wanted: np.ndarray, previous: np.ndarray | None, parameters: np.ndarray
) -> np.ndarray:
    """The inputs nearest to `wanted` that the actuators can give; failing that, the nearest to possible."""
    system, box = goals.system, reachable(goals, previous, parameters)
    inputs = nearest_inputs(system, wanted, box[0], box[1])
    if not goals.hard:
        return inputs
    ranges = np.ptp(goals.input_limits(parameters), axis=0)
    units = np.where(np.isfinite(ranges) & (ranges > 0), ranges, np.abs(inputs) + 1)
    tried = []
    for setting in _settings(system, inputs, box, units):
        box = np.where([name in system.levels for name in system.inputs], setting, box)
        tried.append(_projected(goals, setting, previous, parameters, box, units))
        if tried[-1][0] <= _ROUNDING:
            break
    return min(tried, key=lambda pair: pair[0])[1]


def conflict(goals: Goals, previous: np.ndarray | None, parameters: np.ndarray) -> str:
    """Why no inputs are admissible, or nothing if some are."""
    system = goals.system
    lower, upper = goals.input_limits(parameters)
    if crossed := [name for name, bad in zip(system.inputs, lower > upper, strict=True) if bad]:
        return f"The lower limit of {listing(crossed)} is above its upper limit."
    if not goals.hard:
        return ""
    row = np.append(system.typical[: system.input_columns.stop], parameters)
    row[system.input_columns] = admissible(goals, row[system.input_columns], previous, parameters)
    rounding = 10 * _ROUNDING * np.abs(goals.gradients(row)) @ (np.abs(row) + 1)
    missed = goals.excesses(row) > rounding
    names = [goals.sides[k].limit.name for k in goals.hard if missed[k]]
    return f"No inputs within their limits and rate limits meet {listing(names)}." if names else ""


def _settings(system: System, inputs: np.ndarray, box: np.ndarray, units: np.ndarray) -> Iterator[np.ndarray]:
    """`inputs`, and then the same at each other choice of levels in `box`, nearest first."""
    yield inputs
    choices = [
        [level for level in system.levels.get(name, ()) if low <= level <= high] or [value]
        for name, value, low, high in zip(system.inputs, inputs, *box, strict=True)
    ]
    settings = np.array(list(product(*choices)))
    yield from settings[np.argsort(np.linalg.norm((settings - inputs) / units, axis=1), kind="stable")[1:]]


def _projected(
    goals: Goals,
    inputs: np.ndarray,
    previous: np.ndarray | None,
    parameters: np.ndarray,
    box: np.ndarray,
    units: np.ndarray,
) -> tuple[float, np.ndarray]:
    """The least miss of the hard constraints within `box`, and the nearest inputs that have it."""
    system = goals.system
    states = system.typical[: len(system.states)]

    def row(move: np.ndarray) -> np.ndarray:
        return np.concatenate([states, inputs + units * move, parameters])

    def slopes(move: np.ndarray) -> np.ndarray:
        return goals.gradients(row(move))[goals.hard, system.input_columns] * units

    still = np.zeros(len(inputs))
    sizes = np.abs(slopes(still)).sum(axis=1)
    sizes[sizes == 0] = 1.0

    def room(move: np.ndarray) -> np.ndarray:
        return -goals.excesses(row(move))[goals.hard] / sizes

    def miss(move: np.ndarray) -> float:
        return float(np.nan_to_num(-room(move), nan=np.inf).max(initial=_ROUNDING))

    if miss(still) <= _ROUNDING or (box[0] == box[1]).all():
        return miss(still), inputs
    bounds = (box - inputs) / units
    starts = [still] if previous is None else [still, ((previous - inputs) / units).clip(*bounds)]
    constraint = {"type": "ineq", "fun": room, "jac": lambda move: -slopes(move) / sizes[:, None]}
    moves = [
        minimize(
            lambda m: (m @ m, 2 * m), start, jac=True, bounds=bounds.T, constraints=constraint, tol=1e-12
        ).x
        for start in starts
    ]
    best = min([*starts, *moves], key=lambda move: (miss(move), move @ move))
    return miss(best), (inputs + units * best).clip(*box)
