"""Assemble sparse derivatives from the partial derivatives of each group, by the chain rule.

With L the derivatives of a level's rows by the values that they read, and G the gradients of those
values by x, the rows' gradients are G L. The Lagrangian's Hessian is Σ G H Gᵀ, where H sums the terms'
own Hessians, each weighted by the adjoint of its row. Nothing is coloured or swept, so a dense row
costs no more than its entries.
"""

from collections import defaultdict
from typing import NamedTuple

import casadi as ca
import numpy as np

from bhmopt.solver.derivatives.partials import Gradient, Hessian, partials
from bhmopt.solver.translation.graph import Graph, accumulate, pattern, spread, take
from bhmopt.solver.translation.operators import MX, OPERATORS, mask, mul
from bhmopt.solver.translation.program import Group, Level

_HUGE = 1e30  # stands for infinity, and ten of them multiply without overflow


class Entries(NamedTuple):
    """matrix[rows[i], columns[i]] += weights[i] · values[i], with values of 1 if there are none."""

    values: MX | None
    rows: np.ndarray
    columns: np.ndarray
    weights: np.ndarray


def _matrix(entries: list[Entries], rows: np.ndarray, columns: np.ndarray, shape: tuple[int, int]) -> MX:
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
    return ca.sparsity_cast(accumulate(parts, base), sparsity)


def _indices(entries: list[Entries]) -> tuple[np.ndarray, np.ndarray]:
    none = np.empty(0, dtype=np.int64)
    return np.concatenate([none, *(e.rows for e in entries)]), np.concatenate(
        [none, *(e.columns for e in entries)]
    )


def _finite(derivative: MX) -> MX:
    """NaN becomes 0, and infinity a huge number."""
    clipped = OPERATORS["min"](OPERATORS["max"](derivative, MX(-_HUGE)), MX(_HUGE))
    return mask(OPERATORS["less_equal"](derivative, MX(np.inf)), clipped)


class Chain:
    """The derivatives of a graph's outputs by its first argument, x."""

    def __init__(self, graph: Graph) -> None:
        self._graph, program = graph, graph.program
        self._n = program.argument_sizes[0]
        self._varies = program.depends_on_first_argument()
        self._first_level = len(program.argument_sizes)
        self._partials: dict[int, tuple[Gradient, Hessian]] = {}
        self._differentiate_groups()
        self._gradients: list[MX] = []  # of each inner level, a column for each row
        self._links: dict[int, tuple[np.ndarray, MX]] = {}  # the inner rows that a level reads, and L
        for level in program.levels[: -program.n_output_levels]:
            self._gradients.append(self.derivative(level, np.arange(level.size), transposed=True))

    def _differentiate_groups(self) -> None:
        # A row in a branch that is not taken enters as 0 × its derivative, which must then be finite.
        in_branch = np.zeros(len(self._varies), dtype=bool)
        for level in reversed(self._graph.program.levels):
            in_branch[level.linear.positions[in_branch[level.start + level.linear.rows]]] = True
            for group in level.groups:
                gradient, hessian = partials(group, self._graph.step_values[id(group)], self._varies)
                guarded = in_branch[level.start + group.rows]
                if guarded.any():
                    gradient = {key: _finite(value) for key, value in gradient.items()}
                    hessian = {key: _finite(value) for key, value in hessian.items()}
                branches = any(operator == "where" for operator, _ in group.steps)
                in_branch[group.positions[guarded | branches]] = True
                self._partials[id(group)] = gradient, hessian

    def derivative(self, level: Level, rows: np.ndarray, *, transposed: bool = False) -> MX:
        """The Jacobian of some `rows` of a level. Ask for each output level's before the Hessian."""
        linear = level.linear
        entries = [Entries(None, linear.rows, linear.positions[:, 0], linear.coefficients)] + [
            Entries(derivative, group.rows, group.positions[:, column], group.coefficients)
            for group in level.groups
            for column, derivative in self._partials[id(group)][0].items()
        ]
        entry_rows, positions = _indices(entries)
        renumbered = np.full(level.size, -1)
        renumbered[rows] = np.arange(len(rows))
        in_x = np.where(positions < self._n, positions, -1)
        if transposed:
            total = _matrix(entries, in_x, renumbered[entry_rows], (self._n, len(rows)))
        else:
            total = _matrix(entries, renumbered[entry_rows], in_x, (len(rows), self._n))
        inner = self._varies[positions] & (in_x < 0)
        if inner.any():
            read = np.unique(positions[inner])
            places = np.where(inner, np.searchsorted(read, positions), -1)
            link = _matrix(entries, places, entry_rows, (len(read), level.size))
            self._links[id(level)] = read, link
            through = ca.mtimes(self._gradients_at(read), _columns(link, rows))
            total = MX.binary(ca.OP_ADD, total, through if transposed else through.T)
        return total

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
        segments = self._graph.segment_of(positions)
        return [(s, positions[segments == s] - self._graph.starts[s]) for s in sorted(set(segments.tolist()))]

    def hessian(self, output_weights: list[MX]) -> MX:
        """The upper triangle of the Hessian of Σ weights · outputs."""
        levels = self._graph.program.levels
        adjoint_parts: dict[int, list[tuple[MX, np.ndarray, np.ndarray]]] = defaultdict(list)
        entries: list[Entries] = []
        for index in reversed(range(len(levels))):
            level = levels[index]
            if index >= len(self._gradients):
                adjoint = output_weights[index - len(self._gradients)]
            else:
                adjoint = accumulate(adjoint_parts[index + self._first_level], np.zeros(level.size))
            for group in level.groups:
                entries += self._weighted_hessians(group, adjoint)
            if id(level) in self._links:
                read, link = self._links[id(level)]
                passed, start = spread(ca.mac(link, adjoint, MX.zeros(len(read), 1)), len(read)), 0
                for segment, local in self._by_segment(read):
                    part = passed if len(local) == len(read) else take(passed, start + np.arange(len(local)))
                    adjoint_parts[segment].append((part, local, np.ones(len(local))))
                    start += len(local)

        rows, columns = _indices(entries)
        direct = columns < self._n
        total = _matrix(entries, np.where(direct, rows, -1), columns, (self._n, self._n))
        inner = ~direct & self._varies[rows] & self._varies[columns]
        if inner.any():
            read = np.unique(np.concatenate([rows[inner], columns[inner]]))
            rows, columns = (np.where(inner, np.searchsorted(read, side), -1) for side in (rows, columns))
            upper = _matrix(entries, rows, columns, (len(read), len(read)))
            gradients = self._gradients_at(read)
            total = MX.binary(
                ca.OP_ADD, total, ca.triu(ca.mtimes([gradients, ca.triu2symm(upper), gradients.T]))
            )
        return total

    def _weighted_hessians(self, group: Group, adjoint: MX) -> list[Entries]:
        hessian = self._partials[id(group)][1]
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


def _columns(matrix: MX, columns: np.ndarray) -> MX:
    """Some sorted, distinct columns of `matrix`."""
    return matrix if len(columns) == matrix.size2() else matrix[:, columns.tolist()]
