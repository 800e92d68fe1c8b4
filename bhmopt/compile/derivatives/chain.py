"""Assemble sparse derivatives from the partial derivatives of each group, by the chain rule.

With L the derivatives of a level's rows by the values that they read, and G the gradients of those
values by x, the rows' gradients are G L. The Lagrangian's Hessian is Σ G H Gᵀ, where H sums the terms'
own Hessians, each weighted by the adjoint of its row. Nothing is coloured or swept, so a dense row
costs no more than its entries.
"""

from collections import defaultdict

import casadi as ca
import numpy as np

from bhmopt.compile.derivatives.entries import (
    Entries,
    curvature_entries,
    finite_where,
    in_branches,
    indices,
    slope_entries,
    summed,
)
from bhmopt.compile.derivatives.partials import Gradient, Hessian, partials
from bhmopt.compile.translation.graph import Graph, accumulate, spread, take
from bhmopt.compile.translation.operators import MX
from bhmopt.compile.translation.program import Level


class Chain:
    """The derivatives by its first argument, x, of a graph whose outputs are (objective, constraints)."""

    def __init__(self, graph: Graph, *, curvature: bool) -> None:
        self._graph, program = graph, graph.program
        self._n = program.argument_sizes[0]
        self._varies = program.depends_on_first_argument()
        self._first_level = len(program.argument_sizes)
        self._partials: dict[int, tuple[Gradient, Hessian]] = {}
        in_branch = in_branches(program)
        for level in program.levels:
            for group in level.groups:
                found = partials(group, graph.step_values[id(group)], self._varies, curvature=curvature)
                self._partials[id(group)] = finite_where(in_branch[level.start + group.rows], *found)
        self._gradients: list[MX] = []  # of each inner level, a column for each row
        self._links: dict[int, tuple[np.ndarray, MX]] = {}  # the inner rows that a level reads, and L
        for level in program.levels[: -program.n_output_levels]:
            self._gradients.append(self._derivative(level, np.arange(level.size), transposed=True))

    def gradient(self) -> MX:
        """The objective's gradient."""
        return self._derivative(self._graph.program.levels[-2], np.arange(1), transposed=True)

    def jacobian(self, rows: np.ndarray) -> MX:
        """The Jacobian of some sorted `rows` of the constraints."""
        return self._derivative(self._graph.program.levels[-1], rows)

    def _derivative(self, level: Level, rows: np.ndarray, *, transposed: bool = False) -> MX:
        linear = level.linear
        entries = [Entries(None, linear.rows, linear.positions[:, 0], linear.coefficients)]
        for group in level.groups:
            entries += slope_entries(group, self._partials[id(group)][0])
        entry_rows, positions = indices(entries)
        renumbered = np.full(level.size, -1)
        renumbered[rows] = np.arange(len(rows))
        in_x = np.where(positions < self._n, positions, -1)
        if transposed:
            total = summed(entries, in_x, renumbered[entry_rows], (self._n, len(rows)))
        else:
            total = summed(entries, renumbered[entry_rows], in_x, (len(rows), self._n))
        inner = self._varies[positions] & (in_x < 0)
        if inner.any():
            read = np.unique(positions[inner])
            places = np.where(inner, np.searchsorted(read, positions), -1)
            link = summed(entries, places, entry_rows, (len(read), level.size))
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
        """The upper triangle of the Hessian of Σ weights · outputs. Ask for both first derivatives before."""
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
                entries += curvature_entries(group, self._partials[id(group)][1], adjoint)
            if id(level) in self._links:
                read, link = self._links[id(level)]
                passed, start = spread(ca.mac(link, adjoint, MX.zeros(len(read), 1)), len(read)), 0
                for segment, local in self._by_segment(read):
                    part = passed if len(local) == len(read) else take(passed, start + np.arange(len(local)))
                    adjoint_parts[segment].append((part, local, np.ones(len(local))))
                    start += len(local)

        rows, columns = indices(entries)
        direct = columns < self._n
        total = summed(entries, np.where(direct, rows, -1), columns, (self._n, self._n))
        inner = ~direct & self._varies[rows] & self._varies[columns]
        if inner.any():
            read = np.unique(np.concatenate([rows[inner], columns[inner]]))
            rows, columns = (np.where(inner, np.searchsorted(read, side), -1) for side in (rows, columns))
            upper = summed(entries, rows, columns, (len(read), len(read)))
            gradients = self._gradients_at(read)
            total = MX.binary(
                ca.OP_ADD, total, ca.triu(ca.mtimes([gradients, ca.triu2symm(upper), gradients.T]))
            )
        return total


def _columns(matrix: MX, columns: np.ndarray) -> MX:
    """Some sorted, distinct columns of `matrix`."""
    return matrix if len(columns) == matrix.size2() else matrix[:, columns.tolist()]
