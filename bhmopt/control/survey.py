"""Trial runs of the model, which give the solver its start and tell the scales of states, limits and cost."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np

from bhmopt.control.features import Features, roll_out
from bhmopt.control.goals import Goals, Limit
from bhmopt.control.system import System

_RANDOM_TRIALS = 24
# Over more steps, an unstable or integrating model would swamp the effect of a single move.
_LOOKAHEAD = 5


class Mismatch(Protocol):
    features: Features

    def expected(self, record: np.ndarray) -> np.ndarray:
        """The mean that is added to each state after the last step of `record` (..., steps, names)."""

    def spread(self, record: np.ndarray) -> np.ndarray:
        """The width of the branches in each state."""


@dataclass(frozen=True, eq=False)
class Survey:
    """How much the inputs can change each state, limit and the cost; and the best trial (stages, names)."""

    states: np.ndarray
    inputs: np.ndarray
    limits: np.ndarray
    cost: float
    cost_by_input: np.ndarray
    best: np.ndarray


def input_box(system: System, parameters: np.ndarray) -> np.ndarray:
    """The inputs' limits (2, inputs). An input that lacks one is given a range of 1."""
    lower, upper = system.bounds(system.inputs, parameters)
    lower = np.where(np.isfinite(lower), lower, np.where(np.isfinite(upper), upper - 1, -0.5))
    return np.array([lower, np.where(np.isfinite(upper), upper, lower + 1)])


def survey(
    goals: Goals,
    system: System,
    mismatch: Mismatch,
    state: np.ndarray,
    parameters: np.ndarray,
    past: np.ndarray,
) -> Survey:
    """Hold each of some trial inputs over the horizon, keeping the states within their limits by force."""
    horizon, count = len(parameters) - 1, len(system.inputs)
    sweeps = 0.5 + np.multiply.outer([-0.5, 0.0, 0.5], np.eye(count)).reshape(-1, count)
    fractions = np.vstack([sweeps, np.random.default_rng(0).uniform(size=(_RANDOM_TRIALS, count))])
    boxes = np.array([input_box(system, stage) for stage in parameters])
    inputs = boxes[:, 0] + fractions[:, None] * (boxes[:, 1] - boxes[:, 0])
    limits = np.array([system.bounds(system.states, stage) for stage in parameters[1:]])
    reached: list[np.ndarray] = []

    def confine(nominal: np.ndarray, record: np.ndarray) -> np.ndarray:
        following = nominal + mismatch.expected(record)
        reached.append(np.where(np.isfinite(following), following, np.nan))
        held = np.where(np.isfinite(following), following, record[:, -1, : len(state)])
        # A limit that no trial can meet gives way to the nearest trial.
        lower, upper = limits[len(reached) - 1]
        return held.clip(np.minimum(lower, held.max(axis=0)), np.maximum(upper, held.min(axis=0)))

    states = roll_out(system, past, state, inputs[:, :-1], parameters, confine)
    values = np.dstack([states, inputs, np.broadcast_to(parameters, (len(states), *parameters.shape))])
    free = np.stack([states[:, 0], *reached], axis=1)
    near = min(horizon, _LOOKAHEAD)
    spread = mismatch.spread(np.vstack([past, values[count, 0]]))

    motion = _first_positive(_span(free[:, : near + 1], (0, 1)) + spread, _span(free, (0, 1)), np.abs(state))
    width = np.ptp(system.bounds(system.states, np.array(list(system.parameters.values()))), axis=0)
    state_scales = np.maximum(np.minimum(motion, width), 1e-6 * np.abs(state))
    input_scales = np.ptp(input_box(system, np.array(list(system.parameters.values()))), axis=0)

    with np.errstate(all="ignore"):
        stage_costs = goals.evaluate(goals.stage_cost, values[:, :-1]).cumsum(axis=1)
        costs = stage_costs + goals.evaluate(goals.terminal_cost, values[:, 1:])
        excess = (np.abs(free - states) / state_scales).sum(axis=(1, 2))
    soon, in_all = _span(costs[:, near - 1], 0), _span(costs[:, -1], 0)
    cost = _first_positive(np.minimum(in_all, 100 * soon), in_all, soon, np.abs(np.nan_to_num(costs[0, -1])))
    by_input = _span(costs[: len(sweeps), near - 1 if soon else -1].reshape(3, count), 0)
    best = values[np.lexsort([costs[:, -1], excess + 0 * costs[:, -1]])[0]]
    scales = np.concatenate([state_scales, input_scales])
    # Where the inputs have little say in a large cost, its slopes in the states must stay within reason too.
    steepness = sum(
        _span(
            goals.evaluate(formula, best[-1] + np.eye(len(scales), best.shape[1]) * 1e-3 * scales[:, None]), 0
        )
        for formula in (goals.stage_cost, goals.terminal_cost)
    )
    return Survey(
        state_scales,
        input_scales,
        np.array([_limit_scale(goals, limit, values, scales) for limit in goals.limits]),
        float(max(cost, steepness)),
        np.maximum(by_input, 1e-6 * cost),
        best,
    )


def holding_inputs(
    system: System, mismatch: Mismatch, state: np.ndarray, parameters: np.ndarray
) -> np.ndarray:
    """The inputs that come closest to keeping the states with lags at `state`: a guess at an unknown past."""
    lower, upper = input_box(system, parameters)
    features = mismatch.features
    lagged = np.isin(np.arange(len(state)), features.columns)
    if not features.depth or not np.all(lower < upper):
        return (lower + upper) / 2
    from scipy.optimize import least_squares

    def drift(fraction: np.ndarray) -> np.ndarray:
        record = np.tile(
            np.concatenate([state, lower + fraction * (upper - lower), parameters]),
            (1, features.depth + 1, 1),
        )
        change = system.advance(record[:, -1]) + mismatch.expected(record) - state
        return np.nan_to_num(change[0, lagged | ~lagged.any()], posinf=0, neginf=0)

    centre = np.full(len(lower), 0.5)
    units = _first_positive(
        np.abs([drift(corner) - drift(centre) for corner in centre + np.diag(centre)]).sum(axis=0)
    )
    return lower + (upper - lower) * least_squares(lambda u: drift(u) / units, centre, bounds=(0, 1)).x


def _limit_scale(goals: Goals, limit: Limit, values: np.ndarray, scales: np.ndarray) -> float:
    """How far the limit moves when each state and input moves by its own scale."""
    slopes = goals.gradient(limit, next(iter(limit.sides)), values[:, 1], 1e-4 * scales)
    return float(_first_positive(np.median(np.abs(slopes) @ scales)))


def _span(values: np.ndarray, axis: int | tuple[int, ...]) -> np.ndarray:
    """The range of the finite values, or zero if it is only rounding."""
    finite = np.isfinite(values)
    high = values.max(axis=axis, where=finite, initial=-np.inf)
    span = high - values.min(axis=axis, where=finite, initial=np.inf)
    return np.where(span > 1e-13 * np.abs(high), span, 0.0)


def _first_positive(*candidates: np.ndarray) -> np.ndarray:
    return np.select([candidate > 0 for candidate in candidates], candidates, 1.0)
