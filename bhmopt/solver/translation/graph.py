"""Evaluate a program on CasADi symbols, with one vector operation for each operator of each group."""

from bisect import bisect
from collections.abc import Sequence

import casadi as ca
import numpy as np

from bhmopt.solver.translation.operators import MX, OPERATORS, add, mul
from bhmopt.solver.translation.program import Group, Level, Program


def constant(values: np.ndarray) -> MX:
    """A column of numbers, or one number if they are all the same."""
    if len(values) and (values == values[0]).all():
        return MX(float(values[0]))
    return MX(ca.DM(values.tolist()))


def pattern(rows: np.ndarray, columns: np.ndarray, shape: tuple[int, int]) -> tuple[ca.Sparsity, np.ndarray]:
    """The sparsity that holds these entries, and each entry's place among its nonzeros."""
    height = max(shape[0], 1)
    keys, places = np.unique(columns * height + rows, return_inverse=True)
    column_starts = np.searchsorted(keys, np.arange(shape[1] + 1) * height)
    return ca.Sparsity(*shape, column_starts.tolist(), (keys % height).tolist()), places


def spread(column: MX, count: int) -> MX:
    """`column` with `count` stored entries, where CasADi may have left a scalar or a structural zero."""
    if column.nnz() == count:
        return column
    column = ca.densify(column)
    return column if column.size1() == count else ca.repmat(column, count, 1)


def take(column: MX, indices: np.ndarray) -> MX:
    """Some entries of a dense column, as a column."""
    if not len(indices):
        return MX(0, 1)
    return column.get_nz(False, indices.tolist()) if column.size1() > 1 else spread(column, len(indices))


def at_each_row(function: ca.Function, columns: Sequence[MX]) -> list[MX]:
    """A column for each output of `function`, which takes one vector: here each row of `columns`."""
    count = max(column.size1() for column in columns)
    return list(ca.horzsplit(function.map(count)(ca.hcat([spread(each, count) for each in columns]).T).T))


def accumulate(parts: Sequence[tuple[MX, np.ndarray, np.ndarray]], base: np.ndarray) -> MX:
    """The column `base`, with out[rows[i]] += weights[i] · values[i] for each (values, rows, weights).

    A row of −1 drops that value.
    """
    size = len(base)
    if not parts:
        return MX(ca.DM(base.tolist())) if size else MX(0, 1)
    rows = np.concatenate([part[1] for part in parts])
    weights = np.concatenate([part[2] for part in parts])
    columns = [spread(values, len(part_rows)) for values, part_rows, _ in parts]
    total = columns[0] if len(columns) == 1 else ca.vcat(columns)
    if len(rows) == size and (rows == np.arange(size)).all():
        total = mul(constant(weights), total)
    else:
        kept = rows >= 0
        sparsity = ca.Sparsity(size, len(rows), [0, *np.cumsum(kept).tolist()], rows[kept].tolist())
        total = ca.mac(MX(ca.DM(sparsity, ca.DM(weights[kept].tolist()))), total, MX.zeros(size, 1))
    return spread(add(total, constant(base)) if base.any() else total, size)


class Graph:
    """The symbolic values of a program: its `arguments`, its `outputs`, and every step between."""

    def __init__(self, program: Program) -> None:
        self.program = program
        self.arguments = [MX.sym(f"argument{i}", size) for i, size in enumerate(program.argument_sizes)]
        self.starts = [sum(program.argument_sizes[:i]) for i in range(len(self.arguments))]
        self.starts += [level.start for level in program.levels]
        self.segments = list(self.arguments)
        self.step_values: dict[int, list[MX]] = {}  # by id of the group
        self._gathered: dict[bytes, MX] = {}
        for level in program.levels:
            self.segments.append(self._evaluate_level(level))
        self.outputs = self.segments[-program.n_output_levels :]

    def segment_of(self, positions: np.ndarray) -> np.ndarray:
        """The argument or level that holds each position."""
        return np.searchsorted(self.starts, positions, side="right") - 1

    def gather(self, positions: np.ndarray) -> MX:
        """The values at `positions`, or one value if they are all the same."""
        key = positions.tobytes()
        if key not in self._gathered:
            low, high = int(positions.min()), int(positions.max())
            segment = bisect(self.starts, low) - 1
            if low == high and len(positions) > 1:
                values = self.gather(positions[:1])
            elif segment == bisect(self.starts, high) - 1:
                values = take(self.segments[segment], positions - self.starts[segment])
            else:
                segments = self.segment_of(positions)
                order = np.argsort(segments, kind="stable")
                pieces = [
                    take(self.segments[s], positions[segments == s] - self.starts[s])
                    for s in np.unique(segments)
                ]
                values = take(ca.vcat(pieces), np.argsort(order))
            self._gathered[key] = values
        return self._gathered[key]

    def _evaluate_level(self, level: Level) -> MX:
        parts = [(self._evaluate_group(group), group.rows, group.coefficients) for group in level.groups]
        linear = level.linear
        if not len(linear.rows):
            return accumulate(parts, level.constants)
        read, columns = np.unique(linear.positions[:, 0], return_inverse=True)
        sparsity, places = pattern(linear.rows, columns, (level.size, len(read)))
        matrix = ca.DM(sparsity, ca.DM(np.bincount(places, linear.coefficients).tolist()))
        return spread(ca.mac(MX(matrix), self.gather(read), accumulate(parts, level.constants)), level.size)

    def _evaluate_group(self, group: Group) -> MX:
        values: list[MX] = []
        for operator, arguments in group.steps:
            if operator == "slot":
                values.append(self.gather(group.positions[:, arguments[0]]))
            elif operator == "number":
                values.append(constant(group.numbers[:, arguments[0]]))
            elif isinstance(operator, str):
                values.append(OPERATORS[operator](*[values[i] for i in arguments]))
            else:
                callback = operator.callback((False,) * operator.arity)
                values.append(at_each_row(callback, [values[i] for i in arguments])[0])
        self.step_values[id(group)] = values
        return values[-1]
