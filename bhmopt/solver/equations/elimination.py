"""Newton's step on a square system, unrolled into scalar operations.

The system is put in block triangular form, and a *sweep* takes one Newton step on each block in turn.
A block that is linear in its own unknowns is thereby solved, so an explicit equation, or a finite
element of a linear DAE, costs one pass.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import casadi as ca
import numpy as np
from casadi import SX
from scipy import sparse
from scipy.sparse.linalg import splu

from bhmopt.compile.errors import UnsupportedModelError

_subtract, _multiply, _divide = (partial(SX.binary, code) for code in (ca.OP_SUB, ca.OP_MUL, ca.OP_DIV))

_PIVOT_THRESHOLD = 0.1  # the usual threshold of sparse LU, as in UMFPACK
_SMALL_BLOCK, _MOST_MULTIPLICATIONS = 30, 5_000_000  # too small to fill in much; a minute to unroll

_KEPT_DISTANCE = 0.01  # to a bound, as in Ipopt's fraction-to-the-boundary rule

#: A row of a matrix: by column, the entry and its scaled value at the reference point.
_Row = dict[int, tuple[SX, float]]


@dataclass(frozen=True)
class Sweep:
    """The unknowns after one sweep, as expressions of the unknowns before it and the parameters."""

    unknowns: SX
    #: How many nonlinear blocks have a determinant of another sign than at the reference point.
    flips: SX
    #: Whether every block is linear, so that there is one root and `unknowns` is it.
    exact: bool
    #: The positions of the nonlinear blocks' unknowns. The others follow from these.
    iterated: list[int]
    #: How many steps were cut short at a bound.
    cuts: SX


def unrolled_sweep(
    residuals: SX, jacobian: SX, z: SX, reference: sparse.csr_array, bounds: tuple[np.ndarray, ...] = ()
) -> Sweep:
    """Build the sweep, with pivots that suit `reference`, the scaled Jacobian at a root.

    With lower and upper `bounds`, the nonlinear blocks' steps stop just short of them.
    """
    _check_work(jacobian.sparsity(), reference)
    symbols, equations, entries = z.nonzeros(), residuals.nonzeros(), jacobian.nonzeros()
    rows, columns = jacobian.sparsity().get_triplet()
    matrix: list[_Row] = [{} for _ in symbols]
    for row, column, entry, value in zip(rows, columns, entries, reference[rows, columns], strict=True):
        matrix[row][column] = SX(entry), float(value)
    updated = [SX(symbol) for symbol in symbols]
    flips, cuts = SX(0), SX(0)
    iterated: list[int] = []
    for block, own in _blocks(jacobian.sparsity()):
        places = [(row, column) for row in block for column in matrix[row] if column in own]
        slopes = ca.vcat([matrix[row][column][0] for row, column in places])
        linear = not ca.depends_on(slopes, z[list(own)])
        start = {column: SX(0) if linear else updated[column] for column in own}
        read = sorted({column for row in block for column in matrix[row]})
        before = ca.vertcat(*(SX(equations[row]) for row in block), slopes)
        present = ca.vcat([start.get(column, updated[column]) for column in read])
        values = ca.vertsplit(ca.substitute(before, z[read], present))
        part: dict[int, _Row] = {row: {} for row in block}
        for (row, column), entry in zip(places, values[len(block) :], strict=True):
            part[row][column] = entry, matrix[row][column][1]
        step, orientation = _solve(part, dict(zip(block, values, strict=False)))
        for column in own:
            updated[column] = _subtract(start[column], step[column])
        if not linear:
            flips, iterated = flips + (orientation < 0), iterated + sorted(own)
            for column in sorted(own) if bounds else ():
                updated[column], cut = _within(start[column], updated[column], *(b[column] for b in bounds))
                cuts += cut
    return Sweep(ca.vcat(updated), flips, not iterated, iterated, cuts)


def _within(old: SX, new: SX, lower: float, upper: float) -> tuple[SX, SX]:
    """`new`, or as far towards it as the bounds allow, and whether those differ."""
    kept = new
    for bound, nearer in ((lower, ca.fmax), (upper, ca.fmin)):
        if np.isfinite(bound):
            kept = nearer(kept, bound + _KEPT_DISTANCE * (nearer(old, bound) - bound))
    return (new, SX(0)) if kept is new else (kept, kept != new)


def _check_work(pattern: ca.Sparsity, jacobian: sparse.csr_array) -> None:
    """Refuse a system whose blocks fill in so much that unrolling their elimination would take minutes."""
    work = 0
    for block, own in _blocks(pattern):
        if len(block) > _SMALL_BLOCK:
            factors = splu(jacobian[block][:, sorted(own)].tocsc())
            work += int((np.diff(factors.L.indptr) - 1).astype(int) @ (np.diff(factors.U.tocsr().indptr) - 1))
    if work > _MOST_MULTIPLICATIONS:
        raise UnsupportedModelError(
            f"The equations are so tightly coupled that one Newton step takes {work:,} multiplications, and "
            f"the limit is {_MOST_MULTIPLICATIONS:,}. Use a coarser discretisation."
        )


def _blocks(sparsity: ca.Sparsity) -> Iterator[tuple[list[int], set[int]]]:
    """The equations and unknowns of each block, such that a block reads only those before it."""
    count, rows, columns, row_starts, column_starts, *_ = sparsity.btf()
    for i in range(count):
        yield rows[row_starts[i] : row_starts[i + 1]], set(columns[column_starts[i] : column_starts[i + 1]])


def _solve(matrix: dict[int, _Row], right: dict[int, SX]) -> tuple[dict[int, SX], SX]:
    """Gaussian elimination, in place: the solution, and the determinant's sign relative to the reference."""
    rows_of: dict[int, set[int]] = {}
    for row, entries in matrix.items():
        for column in entries:
            rows_of.setdefault(column, set()).add(row)
    order, orientation, zero = [], SX(1), (SX(0), 0.0)
    while rows_of:
        column = min(rows_of, key=lambda c: len(rows_of[c]))
        candidates = rows_of.pop(column)
        row = _pivot_row(matrix, candidates, column)
        pivot, pivot_value = matrix[row].pop(column)
        order.append((row, column, pivot))
        orientation = _multiply(orientation, ca.sign(pivot) * np.sign(pivot_value))
        candidates.remove(row)
        for other in matrix[row]:
            rows_of[other] = (rows_of[other] | candidates) - {row}
        for below in sorted(candidates):
            entry, value = matrix[below].pop(column)
            factor, ratio = _divide(entry, pivot), value / pivot_value if pivot_value else 0.0
            right[below] = _subtract(right[below], _multiply(factor, right[row]))
            for other, (entry, value) in matrix[row].items():
                old, old_value = matrix[below].get(other, zero)
                matrix[below][other] = _subtract(old, _multiply(factor, entry)), old_value - ratio * value
    solution: dict[int, SX] = {}
    for row, column, pivot in reversed(order):
        total = right[row]
        for other, (entry, _) in matrix[row].items():
            total = _subtract(total, _multiply(entry, solution[other]))
        solution[column] = _divide(total, pivot)
    return solution, orientation


def _pivot_row(matrix: dict[int, _Row], candidates: set[int], column: int) -> int:
    """A row with a large entry: if possible a constant, which cannot vanish elsewhere, in a short row."""
    size = {row: abs(matrix[row][column][1]) for row in candidates}
    least = _PIVOT_THRESHOLD * max(size.values())
    return min(
        (row for row in sorted(candidates) if size[row] >= least),
        key=lambda row: (not matrix[row][column][0].is_constant(), len(matrix[row]), -size[row]),
    )
