"""The best decision under each of many beliefs, from the rows' values at one set of designs.

The best of the designs themselves would miss a limit by their spacing. So a small linear program also mixes
each winner with its neighbours, which puts the decision on the limit, with an error of second order.
"""

from dataclasses import dataclass

import numpy as np

#: The price of breaking a limit, where the cost and each row are in units of their spread over the designs.
PENALTY = 100.0
_TOLERANCE = 1e-9


@dataclass(frozen=True)
class Optima:
    """One for each belief."""

    #: With the penalty, if no design keeps the limits.
    cost: np.ndarray
    #: By how much the limits are broken, in all.
    excess: np.ndarray
    #: (beliefs, neighbours): the designs that are mixed, and their weights.
    designs: np.ndarray
    weights: np.ndarray
    #: (beliefs, limits): the cost of tightening each limit.
    multipliers: np.ndarray


def optima(rows: np.ndarray, is_equality: np.ndarray, neighbours: np.ndarray) -> Optima:
    """`rows` is (1 + limits, beliefs, designs), and each design is the first of its `neighbours`."""
    cost, limits, beliefs = rows[0], rows[1:], np.arange(rows.shape[1])[:, None]
    broken = _broken(limits, is_equality[:, None, None])
    matters = np.asarray(broken.any(axis=(1, 2)))
    limits, broken, is_equality = limits[matters], broken[matters], is_equality[matters]
    prices, found = np.full((len(limits), len(cost)), PENALTY), []
    # At the full penalty the winner keeps the limits, however dear. At their own prices, it is near them.
    for _ in range(2 if len(limits) else 1):
        near = neighbours[(cost + np.einsum("lb,lbd->bd", prices, broken)).argmin(axis=1)]
        own = limits[:, beliefs, near].swapaxes(0, 1)
        weights, multipliers = mixed(cost[beliefs, near], own, is_equality)
        excess = _broken((own @ weights[..., None])[..., 0], is_equality).sum(axis=1)
        total, every = np.sum(weights * cost[beliefs, near], axis=1), np.zeros((len(cost), len(matters)))
        every[:, matters] = multipliers
        found.append((total + PENALTY * excess, excess, near, weights, every))
        prices = np.where(multipliers > _TOLERANCE, 1.5 * multipliers, PENALTY).T
    winner = np.argmin([each[0] for each in found], axis=0)
    return Optima(*(np.array(parts)[winner, beliefs[:, 0]] for parts in zip(*found, strict=True)))


def cost_of_staying(rows: np.ndarray, is_equality: np.ndarray, now: Optima) -> np.ndarray:
    """Under each belief, the cost of the one decision `now`, with twice the present price on its limits.

    Bad news costs no more than this. A reading that shows the plan to be impossible did not make it so.
    """
    kept = rows[..., now.designs[0]] @ now.weights[0]
    prices = np.where(now.multipliers[0] > _TOLERANCE, 2 * now.multipliers[0], PENALTY)
    return kept[0] + prices @ _broken(kept[1:], is_equality[:, None])


def _broken(limits: np.ndarray, is_equality: np.ndarray) -> np.ndarray:
    return np.where(is_equality, np.abs(limits), np.maximum(limits, 0))


def mixed(cost: np.ndarray, limits: np.ndarray, is_equality: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The w ≥ 0, Σw = 1, that minimise cost · w plus the penalty on limits · w; and the multipliers.

    The simplex method, on all problems at once. `limits` is (problems, rows, columns).
    """
    count, size, columns = limits.shape
    problems, places = np.arange(count), np.arange(size)
    # Rows: the limits, Σw = 1, and the reduced costs. Columns: w, room, excess, and the right-hand side.
    tableau = np.zeros((count, size + 2, columns + 2 * size + 1))
    tableau[:, :size, :columns], tableau[:, size, :columns], tableau[:, size, -1] = limits, 1.0, 1.0
    tableau[:, places, columns + places], tableau[:, places, columns + size + places] = 1.0, -1.0
    slack_costs = np.r_[PENALTY * is_equality, np.full(size, PENALTY)]
    tableau[:, -1, :columns], tableau[:, -1, columns:-1] = cost, slack_costs
    basis = np.column_stack([columns + places + size * (limits[..., 0] > 0), np.zeros(count, dtype=int)])
    for row in (size, *places):
        _pivot(tableau, problems, np.full(count, row), basis[:, row])
    for _ in range(10 * (size + 1)):
        entering = tableau[problems, -1, :-1].argmin(axis=1)
        going = tableau[problems, -1, entering] < -_TOLERANCE
        problems, entering = problems[going], entering[going]
        if not len(problems):
            break
        column, room = tableau[problems, :-1, entering], tableau[problems, :-1, -1]
        leaving = np.where(column > _TOLERANCE, room / np.maximum(column, _TOLERANCE), np.inf).argmin(axis=1)
        _pivot(tableau, problems, leaving, entering)
        basis[problems, leaving] = entering
    solution = np.zeros((count, columns + 2 * size))
    np.put_along_axis(solution, basis, tableau[:, :-1, -1], axis=1)
    return solution[:, :columns], np.abs(tableau[:, -1, columns : columns + size] - slack_costs[:size])


def _pivot(tableau: np.ndarray, problems: np.ndarray, rows: np.ndarray, columns: np.ndarray) -> None:
    row = tableau[problems, rows] / tableau[problems, rows, columns][:, None]
    tableau[problems] -= tableau[problems, :, columns][..., None] * row[:, None]
    tableau[problems, rows] = row
