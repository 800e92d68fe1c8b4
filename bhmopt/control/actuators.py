"""What the actuators can do: limits, rate limits and constraints on the inputs alone, all of them hard."""

from collections.abc import Mapping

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


def checked_fallback(system: System, fallback: Mapping[str, float]) -> np.ndarray:
    inputs = finite_vector(by_name(fallback, "fallback", system.inputs), list(system.inputs), "fallback")
    lower, upper = system.bounds(system.inputs, system.defaults)
    beyond = (inputs < lower) | (inputs > upper)
    if outside := [name for name, bad in zip(system.inputs, beyond, strict=True) if bad]:
        raise ModelError(f"The fallback value of {listing(outside)} is outside its limits.")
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
    lower, upper = box[0], box[1]
    inputs = np.minimum(np.maximum(wanted, lower), upper)
    if not goals.hard:
        return inputs
    ranges = np.ptp(goals.input_limits(parameters), axis=0)
    units = np.where(np.isfinite(ranges) & (ranges > 0), ranges, np.abs(inputs) + 1)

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

    if room(still).min() >= -_ROUNDING:
        return inputs
    box = np.array([lower - inputs, upper - inputs]) / units
    starts = [still] if previous is None else [still, ((previous - inputs) / units).clip(*box)]
    constraint = {"type": "ineq", "fun": room, "jac": lambda move: -slopes(move) / sizes[:, None]}
    moves = [
        minimize(lambda m: (m @ m, 2 * m), start, jac=True, bounds=box.T, constraints=constraint, tol=1e-12).x
        for start in starts
    ]
    best = min(
        [*starts, *moves], key=lambda m: (np.nan_to_num(-room(m), nan=np.inf).max(initial=_ROUNDING), m @ m)
    )
    return (inputs + units * best).clip(lower, upper)
