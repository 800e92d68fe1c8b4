"""Evaluate a program on CasADi symbols, with one vector operation for each operator of each group."""

from bisect import bisect
from collections.abc import Sequence

import casadi as ca
import numpy as np

from bhmopt.compile.translation.operators import MX, OPERATORS, add, mul
from bhmopt.compile.translation.program import Group, Level, Program

# Up to this many positions × levels, copying all earlier levels is quicker than calls that pick from each.
_MOST_COPIED = 100_000
_LONG_SUM = 500  # from this length on, entries of a matrix cost more than another call


def constant(values: np.ndarray) -> MX:
    """A column of numbers, or one number if they are all the same."""
    if len(values) and (values == values[0]).all():
        return MX(float(values[0]))
    return MX(values.tolist())


def pattern(rows: np.ndarray, columns: np.ndarray, shape: tuple[int, int]) -> tuple[ca.Sparsity, np.ndarray]:
    """The sparsity that holds these entries, and each entry's place among its nonzeros."""
    height = max(shape[0], 1)
    keys = columns * height + rows
    if height * shape[1] <= 4 * len(keys):  # a mask of the whole matrix is then quicker than a sort
        present = np.bincount(keys) > 0
        keys, places = present.nonzero()[0], (present.cumsum() - 1)[keys]
    else:
        keys, places = np.unique(keys, return_inverse=True)
    column_starts = np.searchsorted(keys, np.arange(shape[1] + 1) * height)
    return ca.Sparsity(*shape, column_starts.tolist(), (keys % height).tolist()), places


def spread(column: MX, count: int) -> MX:
    """`column` with `count` stored entries, where CasADi may have left a scalar or a structural zero."""
    if column.nnz() == count:
        return column
    if column.nnz() == 1 == column.size1():
        return column.get_nz(False, [0] * count).T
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
        return MX(base.tolist()) if size else MX(0, 1)
    parts = [_one_per_row(*part) for part in parts]
    rows = np.concatenate([part[1] for part in parts])
    weights = np.concatenate([part[2] for part in parts])
    columns = [spread(values, len(part_rows)) for values, part_rows, _ in parts]
    total = columns[0] if len(columns) == 1 else ca.vcat(columns)
    if len(rows) == size and (rows == np.arange(size)).all():
        total = mul(constant(weights), total)
    elif len(rows) == size and (rows[order := rows.argsort()] == np.arange(size)).all():
        total = mul(constant(weights[order]), take(total, order))
    else:
        kept = rows >= 0
        sparsity = ca.Sparsity(size, len(rows), [0, *np.cumsum(kept).tolist()], rows[kept].tolist())
        total = ca.mac(MX(ca.DM(sparsity, weights[kept].tolist())), total, MX.zeros(size, 1))
    return spread(add(total, constant(base)) if base.any() else total, size)


def _one_per_row(values: MX, rows: np.ndarray, weights: np.ndarray) -> tuple[MX, np.ndarray, np.ndarray]:
    """Sum a long part that goes into one row at once, which needs no matrix of its length."""
    if len(rows) < _LONG_SUM or rows[0] < 0 or (rows != rows[0]).any():
        return values, rows, weights
    return ca.sum1(spread(mul(constant(weights), values), len(rows))), rows[:1], np.ones(1)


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
        #: Whether each level may work on a copy of all that comes before it.
        self.small = program.size * len(program.levels) < _MOST_COPIED
        self._joined: dict[int, MX] = {}  # by the number of segments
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
            elif self.small:
                count = bisect(self.starts, high)
                if count not in self._joined:
                    self._joined[count] = ca.vcat(self.segments[:count])
                values = take(self._joined[count], positions)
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
        self.step_values |= {id(group): self._evaluate(group) for group in level.groups}
        parts = [(self.step_values[id(group)][-1], group.rows, group.coefficients) for group in level.groups]
        linear = level.linear
        if len(linear.rows):
            parts.append((self.gather(linear.positions[:, 0]), linear.rows, linear.coefficients))
        return accumulate(parts, level.constants)

    def _evaluate(self, group: Group) -> list[MX]:
        """The values of each step of the group's terms."""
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
        return values
