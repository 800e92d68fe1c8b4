"""Evaluates a predictor where each member has inputs of its own."""

import math
from collections.abc import Callable

import numpy as np

#: A call gives every member at every point, of which each needs only its own. At this many entries the
#: waste about equals the cost of one more call.
_ENTRIES = 4000
#: Bounds the memory that one call takes.
_MOST_POINTS = 8192

Evaluate = Callable[[np.ndarray, np.ndarray], list[np.ndarray]]


def at_own_points(
    evaluate: Evaluate, x: np.ndarray, members: np.ndarray, ranks: np.ndarray | None
) -> list[np.ndarray]:
    """`evaluate(points, members)`, whose arrays are (members, points, ...), for each of `members` in turn.

    `x` is (len(members), points, ...), or (1, points, ...) if they share the points. Members of
    neighbouring `ranks` are evaluated together; with no ranks, each is evaluated alone.
    """
    used, position = np.unique(members, return_inverse=True)
    if len(x) == 1:
        return [part if len(part) == 1 else part[position] for part in evaluate(x[0], used)]
    turn = position if ranks is None else np.argsort(np.argsort(ranks[used]))[position]
    order, points = np.argsort(turn, kind="stable"), x.shape[1]
    together = 1 if ranks is None else max(1, int(math.sqrt(_ENTRIES * len(used) / (len(x) * points))))
    starts = np.flatnonzero(np.diff(turn[order] // together, prepend=-1))
    cuts = np.union1d(starts, np.arange(0, len(x), max(1, _MOST_POINTS // points)))
    pieces = []
    for rows in np.split(order, cuts[1:]):
        own, local = np.unique(position[rows], return_inverse=True)
        parts = evaluate(x[rows].reshape(len(rows) * points, *x.shape[2:]), used[own])
        which, where = local.repeat(points), np.arange(len(rows) * points)
        picked = (part[which % part.shape[0], where % part.shape[1]] for part in parts)
        pieces.append([part.reshape(len(rows), points, *part.shape[1:]) for part in picked])
    back = np.argsort(order)
    return [np.concatenate(column)[back] for column in zip(*pieces, strict=True)]
