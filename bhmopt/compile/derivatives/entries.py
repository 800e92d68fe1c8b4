"""The derivatives of groups of terms, as entries of sparse matrices."""

from typing import NamedTuple

import casadi as ca
import numpy as np

from bhmopt.compile.derivatives.partials import ONE, Gradient, Hessian
from bhmopt.compile.translation.graph import accumulate, constant, pattern, take
from bhmopt.compile.translation.operators import MX, OPERATORS, mask, mul
from bhmopt.compile.translation.program import Group, Program

_HUGE = 1e30  # stands for infinity, and ten of them multiply without overflow


class Entries(NamedTuple):
    """matrix[rows[i], columns[i]] += weights[i] · values[i], with values of 1 if there are none."""

    values: MX | None
    rows: np.ndarray
    columns: np.ndarray
    weights: np.ndarray


def summed(entries: list[Entries], rows: np.ndarray, columns: np.ndarray, shape: tuple[int, int]) -> MX:
    """Sum `entries` at new `rows` and `columns`, given for all of them in turn; −1 drops an entry."""
    kept = (rows >= 0) & (columns >= 0)
    if not kept.any():
        return MX(*shape)
    places = np.full(len(rows), -1)
    sparsity, places[kept] = pattern(rows[kept], columns[kept], shape)
    base, parts, end = np.zeros(sparsity.nnz()), [], 0
    for values, _, _, weights in entries:
        start, end = end, end + len(weights)
        own = kept[start:end]
        if values is None:
            base += np.bincount(places[start:end][own], weights[own], len(base))
        elif own.any():
            parts.append((values, places[start:end], weights))
    if not parts:
        return MX(ca.DM(sparsity, base.tolist()))
    return MX(sparsity, accumulate(parts, base))


def indices(entries: list[Entries]) -> tuple[np.ndarray, np.ndarray]:
    """The rows and the columns of all entries in turn."""
    none = np.empty(0, dtype=np.int64)
    return np.concatenate([none, *(e.rows for e in entries)]), np.concatenate(
        [none, *(e.columns for e in entries)]
    )


def slope_entries(group: Group, gradient: Gradient) -> list[Entries]:
    """The derivatives of the group's rows by the positions that they read."""
    return [
        Entries(None if slope is ONE else slope, group.rows, group.positions[:, column], group.coefficients)
        for column, slope in gradient.items()
    ]


def curvature_entries(group: Group, hessian: Hessian, adjoint: MX) -> list[Entries]:
    """The upper triangle, by position, of the terms' Hessians, each weighted by the `adjoint` of its row."""
    if not hessian:
        return []
    weight = adjoint if adjoint.size1() == 1 else take(adjoint, group.rows)
    entries = []
    for (i, j), derivative in hessian.items():
        a, b = group.positions[:, i], group.positions[:, j]
        # Two arguments that are the same value add to the diagonal twice.
        weights = group.coefficients if i == j else group.coefficients * (1 + (a == b))
        entries.append(Entries(mul(weight, derivative), np.minimum(a, b), np.maximum(a, b), weights))
    return entries


def in_branches(program: Program) -> np.ndarray:
    """Whether a branch of an if-else reads the value at each position, directly or through other rows."""
    inside = np.zeros(program.size, dtype=bool)
    for level in reversed(program.levels) if program.has_branches() else ():
        for group in (level.linear, *level.groups):
            branches = any(operator == "where" for operator, _ in group.steps)
            inside[group.positions[inside[level.start + group.rows] | branches]] = True
    return inside


def finite_where(chosen: np.ndarray, gradient: Gradient, hessian: Hessian) -> tuple[Gradient, Hessian]:
    """Make the `chosen` terms' derivatives finite, as a branch that is not taken multiplies them by 0."""
    if not chosen.any():
        return gradient, hessian
    condition = constant(chosen.astype(float))

    def finite(derivative: MX) -> MX:
        clipped = OPERATORS["min"](OPERATORS["max"](derivative, MX(-_HUGE)), MX(_HUGE))
        clipped = mask(OPERATORS["less_equal"](derivative, MX(np.inf)), clipped)  # NaN becomes 0
        return clipped if chosen.all() else OPERATORS["where"](condition, clipped, derivative)

    return {k: finite(v) for k, v in gradient.items()}, {k: finite(v) for k, v in hessian.items()}
