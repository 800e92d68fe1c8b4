"""One step of Newton's method on the optimality conditions, as a single CasADi call.

NumPy's overhead would exceed a small problem's arithmetic. Each finite bound on [x, g] is a row, with the
inequalities first. An inequality has a slack s and a multiplier z, with s z = μ. Eliminating both leaves

    (H + Σ weight · a aᵀ) dx = right side,    where a is a row's gradient,

whose matrix is positive definite at a minimum. Rows and errors are scaled, and x is in its own units.
"""

from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple

import casadi as ca
import numpy as np

from bhmopt.compile.derivatives.calls import BufferedFunction
from bhmopt.compile.derivatives.nlp import NlpFunctions
from bhmopt.compile.translation.graph import pattern, spread, take

_TO_BOUNDARY = 0.995  # the usual fraction of an interior-point method
_DUAL_SHIFT = 1e-7  # lets the multiplier of an equality be eliminated too
_MOST_UNROLLED = 100_000  # operations, each of which takes a microsecond to write out
_ROUNDING = 1e-15  # of the diagonal, so that rounding cannot make the matrix indefinite


class PrimalDual(NamedTuple):
    """The parts of the vector that one step hands to the next, as symbols, sizes or slices."""

    x: Any
    #: Each inequality's slack, and each row's multiplier.
    slacks: Any
    duals: Any
    #: The multipliers by entry of [x, g], how far each row is from its bound, and the Lagrangian's gradient.
    multipliers: Any
    room: Any
    residual: Any
    jacobian: Any


class NewtonSteps:
    """For the rows on the entries `at` of [x, g], of which the first `count` are inequalities.

    Every function takes the parameters p and the `data` that `row_data` gives, and returns a `PrimalDual` as
    one vector. A step also returns its largest error, its length, the mean of s z and the sum of its errors.
    """

    def __init__(self, functions: NlpFunctions, at: np.ndarray, count: int) -> None:
        self._functions, self._at, self._count = functions, at, count
        self._pattern = functions.jacobian.sparsity_out(1)
        size, rows, entries = self._pattern.size2(), len(at), sum(self._pattern.shape)
        sizes = PrimalDual(size, count, rows, entries, rows, size, self._pattern.nnz())
        self.parts = PrimalDual(
            *(slice(end - own, end) for own, end in zip(sizes, np.cumsum(sizes), strict=True))
        )
        self._vector, parts = _stacked("iterate", *sizes)
        self._iterate, self._p = PrimalDual(*parts), ca.MX.sym("p", functions.g.nnz_in(1))
        self._data, (self._edges, self._factors, self._units) = _stacked("data", rows, rows, size)
        self._settings, (self._mu, self._least, self._shift) = _stacked("settings", 1, 1, 1)
        self._matrix = _NewtonMatrix(functions.hessian.sparsity_out(0), self._pattern)
        #: By whether slacks and multipliers may cross zero: (iterate, p, data, [μ, least length, shift]) →
        #: a step, and its linear system. It raises RuntimeError if the matrix is not positive definite.
        self.step: Callable[[bool], BufferedFunction] = cache(
            lambda crossing: self._function([], [self._settings], self._newton(self._iterate, crossing, 1))
        )

        x, mu = ca.MX.sym("x", size), ca.MX.sym("mu")
        slacks, duals = self._iterate.slacks, self._iterate.duals
        z, y = ca.vertsplit(duals, [0, count, rows])
        s, z = _centred(z - slacks, mu)
        #: (x, iterate, p, data, μ) → the iterate at x, with that one's multipliers moved to s z = μ.
        self.start = self._function([x], [mu], [ca.vcat(self._evaluated(x, s, ca.vertcat(z, y)))])

        kept, (factors, jacobian, weights) = _stacked(
            "system", self._matrix.factor_size, sizes.jacobian, rows
        )
        here = self._evaluated(x, slacks, duals, jacobian)
        ahead, length = self._stepped(here, weights, partial(self._matrix.solve, factors), None)
        #: (x, iterate, p, data, [μ, 0, shift], linear system) → two steps from x, of which the first takes an
        #: earlier system and so needs no new derivatives.
        self.resume = self._function([x], [self._settings, kept], self._newton(ahead, False, length))

    def row_data(self, edges: np.ndarray, signs: np.ndarray, factors: np.ndarray) -> np.ndarray:
        """For rows sign · entry ≤ sign · edge, and the `factors` that scale [x, g]."""
        own = signs * factors[self._at]
        return np.concatenate([own * edges, own, 1 / factors[: self._pattern.size2()]])

    def _function(self, first: list[ca.MX], last: list[ca.MX], results: list[ca.MX]) -> BufferedFunction:
        arguments = [*first, self._vector, self._p, self._data, *last]
        return BufferedFunction(ca.Function("newton", arguments, list(map(ca.densify, results))))

    def _by_entry(self, by_row: ca.MX) -> tuple[ca.MX, ca.MX]:
        """The sums over the rows of each entry of x, and of g."""
        size, entries = self._pattern.size2(), sum(self._pattern.shape)
        return ca.vertsplit(_summed(by_row, self._at, entries), [0, size, entries])

    def _on_rows(self, x: ca.MX, g: ca.MX) -> ca.MX:
        return self._factors * take(ca.densify(ca.vertcat(x, g)), self._at)

    def _evaluated(self, x: ca.MX, slacks: ca.MX, duals: ca.MX, jacobian: ca.MX | None = None) -> PrimalDual:
        """Given the nonzeros of a `jacobian`, it computes none."""
        functions, at = self._functions, [x, self._p]
        if jacobian is None:
            g, J = functions.jacobian(*at)
        else:
            g, J = functions.g(*at), ca.sparsity_cast(jacobian, self._pattern)
        of_x, of_g = self._by_entry(self._factors * duals)
        residual = functions.gradient(*at)[1] + of_x + (of_g.T @ J).T
        room = self._edges - self._on_rows(x, g)
        return PrimalDual(x, slacks, duals, ca.vertcat(of_x, of_g), room, residual, _nonzeros(J))

    def _newton(self, now: PrimalDual, crossing: bool, length_so_far: Any) -> list[ca.MX]:
        size, count, rows = self._pattern.size2(), self._count, len(self._at)
        weights = ca.vertcat(
            1 / (now.slacks / now.duals[:count, 0] + _DUAL_SHIFT), ca.DM.ones(rows - count, 1) / _DUAL_SHIFT
        )
        of_x, of_g = self._by_entry(weights * self._factors**2)
        hessian = self._functions.hessian(now.x, self._p, 1, now.multipliers[size:, 0])
        diagonal = of_x + self._shift / self._units**2
        factors = self._matrix.factors(_nonzeros(hessian), diagonal, now.jacobian, of_g)
        solve = partial(self._matrix.solve, factors)
        new, length = self._stepped(now, weights, solve, self._least if crossing else None)
        (room, gap), z = ca.vertsplit(new.room, [0, count, rows]), new.duals[:count, 0]
        errors = ca.densify(ca.vertcat(new.residual * self._units, gap, room * z, ca.fmin(room, 0)))
        # The largest error ignores a NaN, and the sum does not.
        figures = [ca.norm_inf(errors), ca.fmin(length, length_so_far), ca.dot(new.slacks, z) / max(count, 1)]
        system = ca.vertcat(factors, now.jacobian, weights)
        return [ca.vcat(new), ca.vertcat(*figures, ca.norm_1(errors)), system]

    def _stepped(
        self, now: PrimalDual, weights: ca.MX, solve: Callable[[ca.MX], ca.MX], least: ca.MX | None
    ) -> tuple[PrimalDual, ca.MX]:
        """The next iterate, and the longest step that keeps slacks and multipliers positive.

        A step is at least `least` long. A slack or multiplier that then crosses zero changes sides.
        """
        split, mu = [0, self._count, len(self._at)], self._mu
        s, (z, y), (room, gap) = now.slacks, ca.vertsplit(now.duals, split), ca.vertsplit(now.room, split)
        J, excess = ca.sparsity_cast(now.jacobian, self._pattern), ca.vertcat(room - mu / z, gap)
        of_x, of_g = self._by_entry(self._factors * weights * excess)
        dx = solve(of_x + (of_g.T @ J).T - now.residual)
        change = self._on_rows(dx, J @ dx)
        dz, dy = ca.vertsplit(weights * (change - excess), split)
        ds = room - s - change[: self._count, 0] + _DUAL_SHIFT * dz
        primal, dual = (
            -_TO_BOUNDARY / ca.mmin(ca.vertcat(-_TO_BOUNDARY, d / v)) for v, d in ((s, ds), (z, dz))
        )
        length = ca.fmin(primal, dual)
        if least is not None:
            primal, dual = ca.fmax(primal, least), ca.fmax(dual, least)
        moved = s + primal * ds, z + dual * dz
        if least is not None:
            crossed = ca.fmin(moved[0] / s, moved[1] / z) < 0.99 * (1 - _TO_BOUNDARY)
            centred = _centred(moved[1] - moved[0], mu)
            moved = tuple(ca.if_else(crossed, *both) for both in zip(centred, moved, strict=True))
        return self._evaluated(now.x + primal * dx, moved[0], ca.vertcat(moved[1], y + primal * dy)), length


class _NewtonMatrix:
    """H + diagonal + Jᵀ weights J, as the nonzeros of its `upper` triangle in an order with little fill-in.

    Each product is summed straight into its place, at half the cost of multiplying sparse matrices.
    """

    def __init__(self, hessian: ca.Sparsity, jacobian: ca.Sparsity) -> None:
        size, (self._rows, columns) = jacobian.size2(), _triplet(jacobian)
        # Each nonzero of J is paired with itself and with those before it in its row.
        by_row = np.argsort(self._rows, kind="stable")
        starts = np.searchsorted(self._rows[by_row], self._rows[by_row])
        counts = np.arange(len(by_row)) - starts + 1
        partners = np.arange(counts.sum()) + np.repeat(starts + counts - counts.cumsum(), counts)
        self._pairs = np.repeat(by_row, counts), by_row[partners]
        entries = np.hstack([columns[np.array(self._pairs)], _triplet(hessian), [np.arange(size)] * 2])

        unordered = pattern(entries[0], entries[1], (size, size))[0]
        self._order = np.array((unordered + unordered.T).amd())
        self._inverse = np.argsort(self._order)
        above, right = np.sort(self._inverse[entries], axis=0)
        self.upper, self._places = pattern(above, right, (size, size))
        self._triangle = (self.upper + self.upper.T).ldl(False)[0] + ca.Sparsity.diag(size)
        # A small matrix is factorised by code that is written out for its pattern, whose factors can be kept.
        lengths = np.bincount(self._triangle.row())
        self._unrolled = _unrolled_ldl(self.upper) if lengths @ lengths <= _MOST_UNROLLED else None
        self.factor_size = self.upper.nnz() if self._unrolled is None else size + self._triangle.nnz()

    def factors(self, hessian: ca.MX, diagonal: ca.MX, jacobian: ca.MX, weights: ca.MX) -> ca.MX:
        """What `solve` takes. One of the two raises RuntimeError if the matrix is not positive definite."""
        products = take(jacobian * take(weights, self._rows), self._pairs[0]) * take(jacobian, self._pairs[1])
        total = _summed(ca.vertcat(products, hessian, diagonal), self._places, self.upper.nnz())
        total *= ca.DM((1 + _ROUNDING * np.equal(*_triplet(self.upper))).tolist())
        if self._unrolled is None:
            return total
        pivots, triangle = self._unrolled(total)
        return ca.vertcat(pivots.attachAssert(ca.mmin(pivots) > 0, "not positive definite"), triangle)

    def solve(self, factors: ca.MX, right: ca.MX) -> ca.MX:
        right = take(ca.densify(right), self._order)
        if self._unrolled is None:
            return take(
                ca.solve(ca.sparsity_cast(factors, self.upper), right, "csparsecholesky"), self._inverse
            )
        pivots, triangle = ca.vertsplit(factors, [0, len(self._order), self.factor_size])
        upper = ca.sparsity_cast(triangle, self._triangle)
        return take(ca.solve(upper, ca.solve(upper.T, right) / pivots), self._inverse)


def _unrolled_ldl(upper: ca.Sparsity) -> ca.Function:
    """From the nonzeros of a symmetric matrix's `upper` triangle to those of D and U in Uᵀ D U."""
    values = ca.SX.sym("values", upper.nnz())
    pivots, triangle, _ = ca.ldl(ca.triu2symm(ca.SX(upper, values)), False)
    return ca.Function("ldl", [values], [pivots, _nonzeros(triangle + ca.SX.eye(upper.size1()))])


def _triplet(sparsity: ca.Sparsity) -> np.ndarray:
    return np.array(sparsity.get_triplet(), dtype=int)


def _nonzeros(matrix: ca.MX) -> ca.MX:
    return ca.sparsity_cast(matrix, ca.Sparsity.dense(matrix.nnz(), 1))


def _summed(values: ca.MX, places: np.ndarray, size: int) -> ca.MX:
    """out[places[i]] += values[i]. CasADi has this operation only as the adjoint of taking entries."""
    if not len(places):
        return ca.MX.zeros(size, 1)
    out = ca.MX.sym("out", size)
    return ca.densify(ca.reverse([take(out, places)], [out], [[spread(values, len(places))]])[0][0])


def _stacked(name: str, *sizes: int) -> tuple[ca.MX, list[ca.MX]]:
    whole = ca.MX.sym(name, sum(sizes))
    return whole, ca.vertsplit(whole, np.cumsum([0, *sizes]).tolist())


def _centred(gaps: ca.MX, mu: ca.MX) -> tuple[ca.MX, ca.MX]:
    """The positive s and z with z − s = `gaps` and s z = `mu`."""
    smaller = 2 * mu / (ca.fabs(gaps) + ca.sqrt(gaps * gaps + 4 * mu))
    return smaller + ca.fmax(-gaps, 0), smaller + ca.fmax(gaps, 0)
