"""The chain rule of `chain`, for a small program whose shapes recur from level to level.

Terms of one shape are differentiated together whatever their level, and one matrix L holds the derivatives of
all rows by all positions. Each level then costs two calls, but also a copy of everything before it.
"""

from collections import defaultdict
from dataclasses import replace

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
from bhmopt.compile.derivatives.partials import Hessian, partials
from bhmopt.compile.translation.graph import Graph, spread
from bhmopt.compile.translation.operators import MX
from bhmopt.compile.translation.program import Group, Level

_FEWEST_SAVED = 20  # groups; with fewer, the time saved in building is soon lost in evaluating the Hessian


class JointChain:
    """The derivatives by x of a graph with inner levels, whose outputs are (objective, constraints)."""

    @staticmethod
    def suits(graph: Graph) -> bool:
        """Whether this is quicker than `Chain`."""
        levels = graph.program.levels
        shapes = [_shape(group) for level in levels for group in level.groups]
        return graph.small and len(levels) > 2 and len(shapes) - len(set(shapes)) >= _FEWEST_SAVED

    def __init__(self, graph: Graph, *, curvature: bool) -> None:
        self._graph, self._curvature, program = graph, curvature, graph.program
        *self._inner, objective, constraints = program.levels
        self._n, self._readable = program.argument_sizes[0], objective.start
        self._varies, self._in_branch = program.depends_on_first_argument(), in_branches(program)
        self._hessians: list[tuple[Group, Hessian]] = []
        # The objective is kept apart, so that its gradient need not evaluate the constraints' derivatives.
        self._objective_link, self._reads_rows = self._link([objective], objective.start, 1)
        first = self._inner[0].start
        link, _ = self._link([*self._inner, constraints], first, program.size - first)
        ends = [level.start - first for level in program.levels] + [program.size - first]
        *self._links, _, self._constraint_link = ca.horzsplit(link, ends)
        # A column for each position: the gradient of its value.
        columns = [MX(ca.Sparsity.diag(self._n, first), 1.0)]
        for level, link in zip(self._inner, self._links, strict=True):
            columns.append(ca.mtimes(ca.hcat([*columns, MX(self._n, self._readable - level.start)]), link))
        self._gradients = ca.hcat(columns)

    def _link(self, levels: list[Level], first: int, count: int) -> tuple[MX, bool]:
        """L's `count` columns from position `first` on, and whether they read any row that varies."""
        entries, alike = [], defaultdict(list)
        for level in levels:
            linear = level.linear
            entries.append(
                Entries(None, level.start + linear.rows, linear.positions[:, 0], linear.coefficients)
            )
            for group in level.groups:
                alike[_shape(group)].append((level, group))
        for members in alike.values():
            group = replace(
                members[0][1], rows=np.concatenate([level.start + g.rows for level, g in members])
            )
            values = self._graph.step_values[id(members[0][1])]
            if len(members) > 1:
                arrays = zip(*((g.coefficients, g.positions, g.numbers) for _, g in members), strict=True)
                group = Group(group.steps, group.rows, *map(np.concatenate, arrays))
                values = self._graph.evaluate(group)
            derivatives = partials(group, values, self._varies, curvature=self._curvature)
            gradient, hessian = finite_where(self._in_branch[group.rows], *derivatives)
            entries += slope_entries(group, gradient)
            self._hessians.append((group, hessian))
        rows, positions = indices(entries)
        positions = np.where(self._varies[positions], positions, -1)
        link = summed(entries, positions, rows - first, (self._readable, count))
        return link, bool((positions >= self._n).any())

    def gradient(self) -> MX:
        """The objective's gradient."""
        return (
            ca.mtimes(self._gradients, self._objective_link)
            if self._reads_rows
            else self._objective_link[: self._n, 0]
        )

    def jacobian(self, rows: np.ndarray) -> MX:
        """The Jacobian of some sorted `rows` of the constraints."""
        link = self._constraint_link
        return ca.mtimes(self._gradients, link if len(rows) == link.size2() else link[:, rows.tolist()]).T

    def hessian(self, output_weights: list[MX]) -> MX:
        """The upper triangle of the Hessian of Σ weights · outputs."""
        adjoint = MX.zeros(self._readable, 1)
        for link, weights in zip((self._objective_link, self._constraint_link), output_weights, strict=True):
            if link.nnz():
                adjoint = ca.mac(link, weights, adjoint)
        # The first level's rows read no others.
        for level, link in reversed([*zip(self._inner, self._links, strict=True)][1:]):
            own = adjoint.get_nz(False, ca.Slice(level.start, level.start + level.size))
            adjoint = ca.mac(link, own, adjoint)
        adjoint = ca.vcat([spread(adjoint, self._readable), *output_weights])
        entries = [e for group, hessian in self._hessians for e in curvature_entries(group, hessian, adjoint)]
        rows, columns = (np.where(self._varies[side], side, -1) for side in indices(entries))
        upper = summed(entries, rows, columns, (self._readable, self._readable))
        return ca.triu(ca.mtimes(ca.mtimes(self._gradients, ca.triu2symm(upper)), self._gradients.T))


def _shape(group: Group) -> tuple[object, ...]:
    return group.positions.shape[1], group.numbers.shape[1], *group.steps
