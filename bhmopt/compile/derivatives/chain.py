"""Assemble sparse derivatives from the partial derivatives of each group, by the chain rule.

With L the derivatives of a level's rows by the values that they read, and G the gradients of those
values by x, the rows' gradients are G L. The Lagrangian's Hessian is Σ G H Gᵀ, where H sums the terms'
own Hessians, each weighted by the adjoint of its row. Nothing is coloured or swept, so a dense row
costs no more than its entries.
"""

from collections import defaultdict
from functools import reduce
from typing import NamedTuple

import casadi as ca
import numpy as np

from bhmopt.compile.derivatives.partials import ONE, Gradient, Hessian, partials
from bhmopt.compile.translation.graph import Graph, accumulate, constant, pattern, spread, take
from bhmopt.compile.translation.operators import MX, OPERATORS, add, mask, mul
from bhmopt.compile.translation.program import Group, Level, Program

_HUGE = 1e30  # stands for infinity, and ten of them multiply without overflow


class _Entries(NamedTuple):
    """matrix[rows[i], columns[i]] += weights[i] · values[i]"""

    values: MX
    rows: np.ndarray
    columns: np.ndarray
    weights: np.ndarray


class Chain:
    """The derivatives by its first argument, x, of a graph whose outputs are (objective, constraints)."""

    def __init__(self, graph: Graph, *, curvature: bool) -> None:
        self._graph, program = graph, graph.program
        self._n = program.argument_sizes[0]
        self._varies = program.depends_on_first_argument()
        self._segments = graph.segment_of(np.arange(program.size))
        self._first_level = len(program.argument_sizes)
        self._partials: dict[int, tuple[Gradient, Hessian]] = {}
        in_branch = _in_branches(program)
        for level in program.levels:
            for group in level.groups:
                found = partials(group, graph.step_values[id(group)], self._varies, curvature=curvature)
                self._partials[id(group)] = _finite_where(in_branch[level.start + group.rows], *found)
        self._gradients: list[MX] = []  # of each inner level, a column for each row
        self._links: dict[int, tuple[np.ndarray, MX]] = {}  # the positions that a level reads, and L
        for level in program.levels[: -program.n_output_levels]:
            self._gradients.append(self.jacobian(level, np.arange(level.size), transposed=True))

    def jacobian(self, level: Level, rows: np.ndarray, *, transposed: bool = False) -> MX:
        """The derivatives of some sorted `rows` of a level."""
        entries = [
            _Entries(slope, group.rows, group.positions[:, column], group.coefficients)
            for group in (level.linear, *level.groups)
            for column, slope in ({0: ONE} if group is level.linear else self._partials[id(group)][0]).items()
        ]
        entry_rows, positions = _indices(entries)
        varies = self._varies[positions]
        if (varies & (positions >= self._n)).any():
            read = self._covering(positions[varies])
            places = np.where(varies, np.searchsorted(read, positions), -1)
            link = _summed(entries, places, entry_rows, (len(read), level.size))
            self._links[id(level)] = read, link
            through = ca.mtimes(self._gradients_at(read), _columns(link, rows))
            return through if transposed else through.T
        renumbered = np.full(level.size, -1)
        renumbered[rows] = np.arange(len(rows))
        in_x = np.where(varies, positions, -1)
        if transposed:
            return _summed(entries, in_x, renumbered[entry_rows], (self._n, len(rows)))
        return _summed(entries, renumbered[entry_rows], in_x, (len(rows), self._n))

    def _covering(self, positions: np.ndarray) -> np.ndarray:
        """Sorted positions that include these. In a small graph, a whole level is quicker than a part."""
        if not self._graph.small:
            return np.unique(positions)
        is_read = np.bincount(self._segments[positions], minlength=len(self._graph.starts))
        return np.flatnonzero(is_read[self._segments])

    def _gradients_at(self, positions: np.ndarray) -> MX:
        """A column for each of the sorted `positions`: the gradient of its value."""
        pieces = []
        for segment, local in self._by_segment(positions):
            if segment:
                pieces.append(_columns(self._gradients[segment - self._first_level], local))
            else:
                sparsity = ca.Sparsity(self._n, len(local), list(range(len(local) + 1)), local.tolist())
                pieces.append(MX.ones(sparsity))
        return pieces[0] if len(pieces) == 1 else ca.hcat(pieces)

    def _by_segment(self, positions: np.ndarray) -> list[tuple[int, np.ndarray]]:
        segments = self._segments[positions]
        return [(s, positions[segments == s] - self._graph.starts[s]) for s in sorted(set(segments.tolist()))]

    def hessian(self, output_weights: list[MX]) -> MX:
        """The upper triangle of the Hessian of Σ weights · outputs. Ask for the outputs' Jacobians before."""
        passed_back: dict[int, list[tuple[MX, np.ndarray]]] = defaultdict(list)  # by segment
        entries: list[_Entries] = []
        for index, level in reversed(list(enumerate(self._graph.program.levels))):
            if index >= len(self._gradients):
                adjoint = output_weights[index - len(self._gradients)]
            else:
                adjoint = _total(passed_back[index + self._first_level], level.size)
            for group in level.groups:
                entries += _curvatures(group, self._partials[id(group)][1], adjoint)
            if id(level) in self._links:
                read, link = self._links[id(level)]
                passed = spread(ca.mac(link, adjoint, MX.zeros(len(read), 1)), len(read))
                segments = self._by_segment(read)
                pieces = ca.vertsplit(passed, np.cumsum([0, *(len(local) for _, local in segments)]).tolist())
                for piece, (segment, local) in zip(pieces, segments, strict=True):
                    passed_back[segment].append((piece, local))

        rows, columns = _indices(entries)
        direct = columns < self._n
        total = _summed(entries, np.where(direct, rows, -1), columns, (self._n, self._n))
        inner = ~direct & self._varies[rows] & self._varies[columns]
        if not inner.any():
            return total
        read = self._covering(np.concatenate([rows[inner], columns[inner]]))
        rows, columns = (np.where(inner, np.searchsorted(read, side), -1) for side in (rows, columns))
        upper = _summed(entries, rows, columns, (len(read), len(read)))
        gradients = self._gradients_at(read)
        return add(total, ca.triu(ca.mtimes([gradients, ca.triu2symm(upper), gradients.T])))


def _columns(matrix: MX, columns: np.ndarray) -> MX:
    """Some sorted, distinct columns of `matrix`."""
    return matrix if len(columns) == matrix.size2() else matrix[:, columns.tolist()]


def _total(parts: list[tuple[MX, np.ndarray]], size: int) -> MX:
    """The sum of columns, each with values for some of `size` rows."""
    partial = [(values, rows, np.ones(len(rows))) for values, rows in parts if len(rows) < size]
    whole = (values for values, rows in parts if len(rows) == size)
    return spread(reduce(add, whole, accumulate(partial, np.zeros(size))), size)


def _summed(entries: list[_Entries], rows: np.ndarray, columns: np.ndarray, shape: tuple[int, int]) -> MX:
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
        if values is ONE:
            base += np.bincount(places[start:end][own], weights[own], len(base))
        elif own.any():
            parts.append((values, places[start:end], weights))
    return MX(sparsity, accumulate(parts, base)) if parts else MX(ca.DM(sparsity, base.tolist()))


def _indices(entries: list[_Entries]) -> np.ndarray:
    """The rows and the columns of all entries in turn."""
    return np.hstack([np.empty((2, 0), dtype=np.int64), *((each.rows, each.columns) for each in entries)])


def _curvatures(group: Group, hessian: Hessian, adjoint: MX) -> list[_Entries]:
    """The upper triangle, by position, of the terms' Hessians, each weighted by the `adjoint` of its row."""
    weight = take(adjoint, group.rows) if hessian and adjoint.size1() > 1 else adjoint
    entries = []
    for (i, j), derivative in hessian.items():
        a, b = group.positions[:, i], group.positions[:, j]
        # Two arguments that are the same value add to the diagonal twice.
        weights = group.coefficients if i == j else group.coefficients * (1 + (a == b))
        entries.append(_Entries(mul(weight, derivative), np.minimum(a, b), np.maximum(a, b), weights))
    return entries


def _in_branches(program: Program) -> np.ndarray:
    """Whether a branch of an if-else reads the value at each position, directly or through other rows."""
    inside = np.zeros(program.size, dtype=bool)
    for start, group in reversed(program.groups) if "where" in program.operators else ():
        branches = any(operator == "where" for operator, _ in group.steps)
        inside[group.positions[inside[start + group.rows] | branches]] = True
    return inside


def _finite_where(chosen: np.ndarray, gradient: Gradient, hessian: Hessian) -> tuple[Gradient, Hessian]:
    """Make the `chosen` terms' derivatives finite, as a branch that is not taken multiplies them by 0."""
    if not chosen.any():
        return gradient, hessian
    condition = constant(chosen.astype(float))

    def finite(derivative: MX) -> MX:
        clipped = OPERATORS["min"](OPERATORS["max"](derivative, MX(-_HUGE)), MX(_HUGE))
        clipped = mask(OPERATORS["less_equal"](derivative, MX(np.inf)), clipped)  # NaN becomes 0
        return clipped if chosen.all() else OPERATORS["where"](condition, clipped, derivative)

    return {k: finite(v) for k, v in gradient.items()}, {k: finite(v) for k, v in hessian.items()}
