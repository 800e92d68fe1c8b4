"""Trial runs of the model, which give the solver its start and tell the scales of states, limits and cost."""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
import pandas as pd

from bhmopt.control.features import Features, record_depth, roll_out
from bhmopt.control.goals import Goals
from bhmopt.dynamics.scales import first_positive, input_box
from bhmopt.dynamics.steady import steady_state
from bhmopt.dynamics.system import System
from bhmopt.errors import DataError, SolveError
from bhmopt.storage import stored

#: What a model or a predictor raises at values that it cannot take.
FAILURES = SolveError, DataError, np.linalg.LinAlgError
_RANDOM_TRIALS = 24  # enough to find each scale within a factor of two or so
# Over more steps, an unstable or integrating model would swamp the effect of a single move.
_LOOKAHEAD = 5
# The sizes at which an input is tried, as shares of its range, to find how much of the range it needs.
_RUNGS = np.append(0.0, np.logspace(-12, 12, 49))
# An input's scale is ten times what it needs, if its range is so much wider that it would cost accuracy.
_HEADROOM, _NEEDLESS_RANGE = 10.0, 300.0
# A cost is steep if its range over the inputs' limits is this many times what its shape near the best
# inputs, within this share of their range, would give. A quadratic's is at most once that.
_STEEP, _NEARBY = 10.0, 0.02


class Mismatch(Protocol):
    features: Features

    def expected(self, record: np.ndarray) -> np.ndarray:
        """The mean that is added to each state after the last step of `record` (..., steps, names)."""

    def spread(self, record: np.ndarray) -> np.ndarray:
        """The width of the branches in each state."""


@stored("Survey", "states inputs limits cost cost_by_input best steep")
@dataclass(frozen=True, eq=False)
class Survey:
    """How much the inputs can change each state, limit and the cost; and the best trial (stages, names)."""

    states: np.ndarray
    inputs: np.ndarray
    limits: np.ndarray
    cost: float
    cost_by_input: np.ndarray
    best: np.ndarray
    #: Whether the cost's scales are those near the plan, since it is far larger elsewhere.
    steep: bool


class Situation(NamedTuple):
    """The problem at one step: its `state`, the `parameters` of each stage, and the `past` steps."""

    goals: Goals
    system: System
    mismatch: Mismatch
    state: np.ndarray
    parameters: np.ndarray
    past: np.ndarray


class _Trials(NamedTuple):
    """Runs (trials, stages, …) whose `values` were kept within the states' limits by force."""

    values: np.ndarray
    #: Where each step led before that.
    free: np.ndarray
    #: Of stopping after each step.
    costs: np.ndarray

    def best(self, scales: np.ndarray) -> int:
        """The trial that needed the least force, and of those the cheapest."""
        excess = (np.abs(self.free - self.values[..., : len(scales)]) / scales).sum(axis=(1, 2))
        return int(np.lexsort([self.costs[:, -1], excess + 0 * self.costs[:, -1]])[0])


def survey(situation: Situation, planned: np.ndarray | None) -> tuple[Survey, np.ndarray]:
    """Hold each of some trial inputs over the horizon, and measure what they change.

    `planned` (stages, inputs) is the likeliest path of the last plan. The trials' values come back too.
    """
    goals, system, mismatch, state, parameters, past = situation
    horizon, count = len(parameters) - 1, len(system.inputs)
    reach = _reach(situation)
    sweeps = 0.5 + np.multiply.outer([-0.5, 0.0, 0.5], np.eye(count)).reshape(-1, count)
    fractions = np.vstack([sweeps, np.random.default_rng(0).uniform(size=(_RANDOM_TRIALS, count))])
    boxes = np.array([input_box(system, stage, reach) for stage in parameters])
    values, free, costs = trials = _run(
        situation, boxes[:, 0] + fractions[:, None] * (boxes[:, 1] - boxes[:, 0])
    )
    near = min(horizon, _lookahead(system))
    spread = mismatch.spread(np.vstack([past, values[count, 0]]))

    motion = first_positive(_span(free[:, : near + 1], (0, 1)) + spread, _span(free, (0, 1)), np.abs(state))
    width = np.ptp(system.bounds(system.states, system.defaults), axis=0)
    state_scales = np.maximum(np.minimum(motion, width), 1e-6 * np.abs(state))
    input_scales = np.ptp(input_box(system, system.defaults, reach), axis=0)

    soon, in_all = _span(costs[:, near - 1], 0), _span(costs[:, -1], 0)
    cost = first_positive(np.minimum(in_all, 100 * soon), in_all, soon, np.abs(np.nan_to_num(costs[0, -1])))
    stage = near - 1 if soon else -1
    by_input = _span(costs[: len(sweeps), stage].reshape(3, count), 0)
    best = values[trials.best(state_scales)]
    centre = best[:, system.input_columns] if planned is None else planned
    nearby = _nearby_ranges(situation, centre, boxes)
    if steep := bool(cost > _STEEP * nearby[:, -1].sum() > 0):
        cost, by_input = nearby[:, -1].sum(), np.minimum(by_input, nearby[:, stage])
    scales = np.concatenate([state_scales, input_scales])
    # Where the inputs have little say in a large cost, its slopes in the states must stay within reason too.
    nudged = best[-1] + np.eye(len(scales), best.shape[1]) * 1e-3 * scales[:, None]
    steepness = _span(goals.costs(nudged), 0).sum()
    found = Survey(
        state_scales,
        input_scales,
        _limit_scales(goals, values, scales),
        float(max(cost, steepness)),
        np.maximum(by_input, 1e-6 * cost),
        best,
        steep,
    )
    return found, values.reshape(-1, values.shape[-1])


def _nearby_ranges(situation: Situation, centre: np.ndarray, boxes: np.ndarray) -> np.ndarray:
    """The costs' range (inputs, stages) over each input's limits, were they quadratics as at `centre`."""
    count, steps = centre.shape[1], _NEARBY * (boxes[:, 1] - boxes[:, 0])
    centre = centre.clip(boxes[:, 0] + steps, boxes[:, 1] - steps)
    moves = np.multiply.outer([-1.0, 0.0, 1.0], np.eye(count)).reshape(-1, 1, count)
    below, at, above = _run(situation, centre + moves * steps, confined=False).costs.reshape(3, count, -1)
    return np.nan_to_num(np.abs(above - below) / (2 * _NEARBY) + np.abs(above + below - 2 * at) / _NEARBY**2)


def _lookahead(system: System) -> int:
    return _LOOKAHEAD + Features.acting(system).depth


def _run(situation: Situation, inputs: np.ndarray, *, confined: bool = True) -> _Trials:
    goals, system, mismatch, state, parameters, past = situation
    limits = np.array([system.bounds(system.states, stage) for stage in parameters[1:]])
    reached: list[np.ndarray] = []

    def confine(following: np.ndarray, last: np.ndarray) -> np.ndarray:
        reached.append(np.where(np.isfinite(following), following, np.nan))
        held = np.where(np.isfinite(following), following, last)
        # A limit that no trial can meet gives way to the nearest trial.
        lower, upper = limits[len(reached) - 1]
        lower, upper = np.minimum(lower, held.max(axis=0)), np.maximum(upper, held.min(axis=0))
        return held.clip(lower, upper) if confined else held

    states = roll_out(system, past, state, inputs[:, :-1], parameters, mismatch.expected, confine)
    values = np.dstack([states, inputs, np.broadcast_to(parameters, (len(states), *parameters.shape))])
    both = goals.costs(values)
    costs = both[:, :-1, 0].cumsum(axis=1) + both[:, 1:, 1]
    return _Trials(values, np.stack([states[:, 0], *reached], axis=1), costs)


def _reach(situation: Situation) -> np.ndarray:
    """How far each input needs to go, if its limits say nothing of that; infinite if they do.

    Limits such as ±1e6 often stand for none, and scales drawn from them would drown the real problem in the
    solver's tolerance. So an input is tried at sizes from tiny to huge. It needs the size that does best, and
    no less than moves a state by that state's own size.
    """
    _, system, mismatch, state, parameters, past = situation
    lower, upper = system.bounds(system.inputs, parameters[0])
    least, ranges = np.clip(0.0, lower, upper), np.ptp(input_box(system, parameters[0]), axis=0)
    limits = np.abs(system.bounds(system.states, parameters[0]))
    reach, unlimited = np.full(len(least), np.inf), np.isinf(upper - lower)
    for k in np.flatnonzero(unlimited | (np.abs(least) < ranges / _NEEDLESS_RANGE)):
        tried = (least[k] + np.outer(_RUNGS, [ranges[k], -ranges[k]]).ravel()).clip(lower[k], upper[k])
        tried = pd.unique(tried)
        inputs = np.tile(least, (len(tried), len(parameters), 1))
        inputs[..., k] = tried[:, None]
        try:
            trials, moves = _run(situation, inputs), np.abs(tried - least[k])
        except FAILURES:
            continue
        # A state that is near zero for now has no size of its own, unless a spread or a limit gives it one.
        spread = mismatch.spread(np.vstack([past, trials.values[0, 0]]))
        sizes = np.where(spread > 0, spread, limits.min(axis=0, where=limits > 0, initial=np.inf))
        sizes = np.maximum(sizes, np.abs(state))
        felt = (np.abs(trials.free - trials.free[0])[:, : _lookahead(system) + 1] >= sizes).any(axis=(1, 2))
        best = moves[trials.best(np.where(np.isfinite(sizes), sizes, 1.0))]
        needed = _HEADROOM * max(best, moves.min(where=felt, initial=np.inf))
        if needed < ranges[k] / _NEEDLESS_RANGE:
            reach[k] = needed
        elif unlimited[k] and best > _HEADROOM * ranges[k]:
            reach[k] = _HEADROOM * best
    return reach


def holding_inputs(
    system: System, mismatch: Mismatch, state: np.ndarray, parameters: np.ndarray
) -> np.ndarray:
    """The inputs that come closest to keeping the states with lags at `state`: a guess at an unknown past."""
    box = input_box(system, parameters)
    inputs = system.input_columns
    guess = np.concatenate([state, box.mean(axis=0), parameters])
    if not (depth := record_depth(system, mismatch.features)):
        return guess[inputs]

    def added(values: np.ndarray) -> np.ndarray:
        return np.ravel(mismatch.expected(np.tile(values, (1, depth + 1, 1))))

    free = np.arange(inputs.start, inputs.stop)
    widths = box[1] - box[0]
    # Each state's drift counts as a share of what the inputs can do to it.
    trials = np.tile(guess, (1 + len(free), 1))
    trials[1:, inputs] += np.diag(widths / 2)
    following = system.undelayed.advance(trials) + np.array([added(values) for values in trials])
    sizes = np.append(first_positive(np.abs(following[1:] - following[0]).sum(axis=0)), widths)
    lagged = np.isin(np.arange(len(state)), mismatch.features.columns)
    resting = np.flatnonzero(lagged | ~lagged.any())
    limits = np.hstack([system.bounds(system.states, parameters), box])
    return steady_state(system, guess, free, limits=limits, sizes=sizes, resting=resting, mismatch=added)[
        inputs
    ]


def _limit_scales(goals: Goals, values: np.ndarray, scales: np.ndarray) -> np.ndarray:
    """How far each limit moves when each state and input moves by its own scale."""
    by_side = np.median(np.abs(goals.gradients(values[:, 1])[..., : len(scales)]) @ scales, axis=0)
    names = [side.limit.name for side in goals.sides]
    return first_positive(by_side[[names.index(limit.name) for limit in goals.limits]])


def _span(values: np.ndarray, axis: int | tuple[int, ...]) -> np.ndarray:
    """The range of the finite values, or zero if it is only rounding."""
    finite = np.isfinite(values)
    high = values.max(axis=axis, where=finite, initial=-np.inf)
    span = high - values.min(axis=axis, where=finite, initial=np.inf)
    return np.where(span > 1e-13 * np.abs(high), span, 0.0)
