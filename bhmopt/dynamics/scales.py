"""How large a model's states and inputs are, where no log says."""

import numpy as np

from bhmopt.dynamics.model import DynamicModel

# A hidden state may be as far from rest as the inputs can take it in this many steps: a short horizon.
_LOOKAHEAD = 10


def first_positive(*candidates: np.ndarray) -> np.ndarray:
    """For each entry, the first candidate that can serve as a scale, or else 1."""
    return np.select([np.isfinite(each) & (each > 0) for each in candidates], candidates, 1.0)


def input_box(system: DynamicModel, parameters: np.ndarray, reach: np.ndarray | float = np.inf) -> np.ndarray:
    """The inputs' limits (2, inputs), cut to `reach` either side of their value nearest zero.

    An input that still lacks a limit is given a range of 1.
    """
    lower, upper = system.bounds(system.inputs, parameters)
    least = np.clip(0.0, lower, upper)
    lower, upper = np.maximum(lower, least - reach), np.minimum(upper, least + reach)
    lower = np.where(np.isfinite(lower), lower, np.where(np.isfinite(upper), upper - 1, -0.5))
    return np.array([lower, np.where(np.isfinite(upper), upper, lower + 1)])


def reach(system: DynamicModel, values: np.ndarray) -> np.ndarray:
    """How far the inputs can move each state from `values`; failing that, its own range or size."""
    size, inputs = len(system.states), system.input_columns
    widths = np.ptp(system.bounds(system.states | system.inputs, values[inputs.stop :]), axis=0)
    slopes = np.nan_to_num(system.linearize(values[None])[1][0], posinf=0, neginf=0)
    moves = slopes[:, inputs] * first_positive(widths[inputs] / 2, np.abs(values[inputs]))
    uniform = widths[:size] / np.sqrt(12)
    moved = np.minimum(np.linalg.norm(step_response(slopes[:, :size], moves), axis=1), uniform)
    return first_positive(moved, uniform, np.abs(values[:size]))


def step_response(slopes: np.ndarray, moves: np.ndarray) -> np.ndarray:
    response = moves
    for _ in range(1, _LOOKAHEAD):
        response = slopes @ response + moves
    return response
