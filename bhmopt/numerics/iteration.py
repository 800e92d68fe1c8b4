"""The loop of Newton's method and its kin, on many independent problems at once."""

from collections.abc import Callable

import numpy as np


def iterate(step: Callable[..., tuple[np.ndarray, ...]], most: int, *state: np.ndarray) -> None:
    """Repeat `step`, at `most` so often, on the problems that are still open.

    Each array of the `state` has a row for each problem. `step(iteration, rows, *state)` gets the positions
    and the state of the open ones, and stores their results. It returns which go on, and their next state.
    """
    rows = np.arange(len(state[0]))
    for iteration in range(most if len(rows) else 0):
        going, *following = step(iteration, rows, *state)
        if not going.any():
            return
        rows = rows[going]
        state = tuple(following if len(rows) == len(going) else (part[going] for part in following))
