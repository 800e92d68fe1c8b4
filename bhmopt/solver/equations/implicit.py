"""The solution z(x, θ) of a square system, and ∂z/∂θ, for many x and θ at once.

The root that is meant is the one connected to the *base* root, the one at the nominal x and θ. Newton's
method follows it by continuation. A solve counts only if its steps shrink, its residuals vanish, its
bounds hold and no block's determinant has changed sign, as it does between neighbouring roots.

Where a phase disappears, the branch turns a corner too sharp for any step, and runs on beside a bound. So
where Newton's method fails or leaves the bounds, it tries again with steps that stop short of them.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cached_property, lru_cache, partial
from itertools import product
from threading import Lock

import casadi as ca
import numpy as np
from scipy import sparse

from bhmopt.compile.derivatives.batched import BatchedFunction
from bhmopt.numerics.iteration import iterate
from bhmopt.solver.equations.elimination import Sweep, unrolled_sweep
from bhmopt.solver.equations.roots import FLOOR, Root, SquareSystem

_TOLERANCE = 1e-10  # far below any noise, so that likelihoods stay smooth
_MOST_SWEEPS = 12  # any slower, and a shorter continuation step is cheaper
_MOST_BOUNDED_SWEEPS = 20  # eight more take an unknown sixteen decades closer to its bound
# Fractions of a continuation path. A root out of bounds is believed only after a careful step.
_CAREFUL_STEP, _SHORTEST_STEP = 1 / 16, 1e-3
_MOST_CONTINUATION_STEPS = 200  # bounds the time spent creeping up to a fold
_BASE_ATTEMPTS = 8  # each costs two Ipopt solves
# Ipopt is slow to give up. After this many failures in a row, a chunk's other lost points have no root.
_MOST_MISSES = 16
_CHUNK_POINTS, _CHUNK_ENTRIES = 4096, 4_000_000  # rows that fit the cache, and 32 MB an array
_BY_IPOPT = ContextVar("by_ipopt", default=True)


@contextmanager
def without_ipopt() -> Iterator[None]:
    """Within this, a point that Newton's method loses has no root. Ipopt takes a thousand times as long."""
    token = _BY_IPOPT.set(False)
    try:
        yield
    finally:
        _BY_IPOPT.reset(token)


class ImplicitFunction:
    """z(x, θ), where the system's parameters are x followed by θ, of which there are `n_theta`.

    The base root is sought from `start`, at `nominal`. If there is none, the first point asked for that has a
    root takes its place. Derivatives are of the unknowns `outputs`.
    """

    def __init__(
        self,
        system: SquareSystem,
        start: np.ndarray,
        nominal: np.ndarray,
        n_theta: int,
        outputs: Sequence[int],
    ) -> None:
        self.system, self._start, self._n_theta, self._outputs = system, start, n_theta, list(outputs)
        self._branch: _Branch | None = None
        self._lock = Lock()  # the CasADi functions have one set of buffers
        self._find_base(nominal[None])

    def _find_base(self, points: np.ndarray) -> None:
        lower, upper = self.system.lower, self.system.upper
        # Ipopt can stall on a bound, where many models start their variables.
        margin = np.minimum((upper - lower) / 2, np.maximum(np.abs(self._start), 1.0))
        starts = self._start, np.clip(self._start, lower + margin, upper - margin)
        for p, start in product(points, starts):
            if np.isfinite(p).all() and (root := self.system.find(start, p)):
                self._branch = _Branch(self.system, root, self._n_theta, self._outputs)
                return

    @property
    def reference(self) -> np.ndarray:
        """The base root's z, or the start if there is none."""
        return self._start if self._branch is None else self._branch.base.z

    def solve(
        self, x: np.ndarray, theta: np.ndarray, *, everything: bool = False, slopes: bool = False
    ) -> tuple[np.ndarray, np.ndarray]:
        """The outputs, or all of z, as (draws, points, entries), and their `slopes` in θ if asked for.

        A point with no root in bounds gives NaN.
        """
        kept = list(range(len(self._start))) if everything else self._outputs
        values = np.full((len(theta), len(x), len(kept)), np.nan)
        jacobian = np.full((*values.shape, self._n_theta if slopes else 0), np.nan)
        size = max(1, min(_CHUNK_POINTS, _CHUNK_ENTRIES // max(len(self._start), 1)))
        with self._lock:
            if values.size and self._branch is None:
                spread = (np.linspace(0, len(a) - 1, _BASE_ATTEMPTS).astype(int) for a in (x, theta))
                rows, draws = np.unique(list(spread), axis=1)
                self._find_base(np.hstack([x[rows], theta[draws]]))
            if not values.size or self._branch is None:
                return values, jacobian
            count = max(1, size // len(x))
            for first_row, first in product(range(0, len(x), size), range(0, len(theta), count)):
                rows, draws = slice(first_row, first_row + size), slice(first, first + count)
                z, p = self._branch.solve(x[rows], theta[draws])
                chosen = np.clip(z[kept].T, self.system.lower[kept], self.system.upper[kept])
                values[draws, rows] = chosen.reshape(values[draws, rows].shape)
                if slopes:
                    in_theta = self._branch.output_slopes(z, p, x.shape[1])
                    jacobian[draws, rows] = in_theta.reshape(jacobian[draws, rows].shape)
        return values, jacobian

    @property
    def iterated(self) -> int:
        """How many unknowns are in nonlinear blocks."""
        return 0 if self._branch is None else len(self._branch.sweep.iterated)

    def continued(self, z: np.ndarray, origin: np.ndarray, points: np.ndarray) -> np.ndarray:
        """From the root `z` at `origin` to each row of `points`. NaN where there is none in bounds."""
        assert self._branch is not None
        z, origin = (np.repeat(a[:, None], len(points), axis=1) for a in (z, origin))
        with self._lock:
            z, followed = self._branch.follow(z, origin, points.T, z)
        return np.where(followed & self._branch.inside(z), z, np.nan).T

    def slopes(self, z: np.ndarray, points: np.ndarray) -> np.ndarray:
        """At the roots that are rows of `z`, outputs' derivatives in x and θ: (points, outputs, x and θ)."""
        assert self._branch is not None
        with self._lock:
            return self._branch.output_slopes(z.T, points.T, 0)

    def unbounded(self, p: np.ndarray) -> Root | None:
        """The root at `p` if the bounds are set aside, to tell which of them is in the way."""
        with self._lock:
            start = self._start if self._branch is None else self._branch.follow_base(p[:, None])[0][:, 0]
            return self.system.newton(start, p, steps=30)


class _Branch:
    """The roots connected to `base`. Arrays have a column for each point."""

    def __init__(self, system: SquareSystem, base: Root, n_theta: int, outputs: list[int]) -> None:
        self.system, self.base, self.outputs = system, base, outputs
        self.theta = slice(len(base.p) - n_theta, len(base.p))
        terms = abs(base.jacobian) @ base.scale
        scaled = sparse.diags_array(1 / terms) @ base.jacobian @ sparse.diags_array(base.scale)
        self._unroll = partial(unrolled_sweep, system.residuals, system.jacobian, system.z, scaled.tocsr())
        self._least_sizes = FLOOR * terms
        self.sweep = self._unroll()
        self._sweep = self._checked(self.sweep)
        self._bounded = np.flatnonzero(np.isfinite(system.lower) | np.isfinite(system.upper))
        self._limits = [limit[self._bounded, None] for limit in system.limits(base.scale)]
        self._output_slopes = lru_cache(self._build_output_slopes)
        self._central_roots = lru_cache(maxsize=16)(self._find_central_roots)

    def _checked(self, sweep: Sweep) -> BatchedFunction:
        """The sweep, with its error, the size of its step, its flips and its cuts."""
        system, z = self.system, self.system.z
        sizes = ca.mtimes(ca.fabs(system.jacobian), ca.fabs(z)) + self._least_sizes
        # Sums of squares, since a maximum would drop NaN.
        error = ca.substitute(ca.sumsqr(system.residuals / sizes), z, sweep.unknowns)
        step = ca.sumsqr(((sweep.unknowns - z) / self.base.scale)[sweep.iterated])
        return BatchedFunction(
            [z, system.p], [sweep.unknowns, ca.vertcat(error, step, sweep.flips, sweep.cuts)]
        )

    @cached_property
    def _bounded_sweep(self) -> BatchedFunction | None:
        if not np.isin(self.sweep.iterated, self._bounded).any():
            return None
        return self._checked(self._unroll((self.system.lower, self.system.upper)))

    def solve(self, x: np.ndarray, theta: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """z and p for each draw and, within it, each row. z is NaN where there is no root in bounds."""
        p = np.vstack([np.tile(x.T, len(theta)), np.repeat(theta.T, len(x), axis=1)])
        if self.sweep.exact or len(theta) == 1:
            z, followed = self.follow_base(p)
        else:
            # Each row is solved once at a central θ, and the draws start from the tangent there.
            # The median is rounded, so that similar calls share it.
            fraction, exponent = np.frexp(np.median(theta, axis=0))
            centre = np.ldexp(np.round(fraction * 64) / 64, exponent)
            central_z, central_p, tangent = self._central_roots(x.tobytes(), len(x), centre.tobytes())
            origin_z, origin_p = np.tile(central_z, len(theta)), np.tile(central_p, len(theta))
            change = (p - origin_p)[self.theta].reshape(-1, len(theta), len(x))
            guess = origin_z + np.einsum("knr,kdr->ndr", tangent, change).reshape(origin_z.shape)
            z, followed = self.follow(origin_z, origin_p, p, guess)
        usable = followed & self.inside(z)
        if len(lost := np.flatnonzero(~followed)):
            z[:, lost], usable[lost] = self._search(z[:, lost], p[:, lost])
        z[:, ~usable] = np.nan
        return z, p

    def _search(self, z: np.ndarray, p: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Look for a root where the branch has ended, as at ignition, or where the fixed pivots fail."""
        system, found = self.system, np.zeros(p.shape[1], dtype=bool)
        for bound in () if self.sweep.exact else (system.upper, system.lower):
            start = np.where(np.isfinite(bound), 0.99 * bound + 0.01 * self.base.z, self.base.z)
            trial, good, _ = self._newton(np.tile(start[:, None], len(found)), p)
            good &= self.inside(trial) & ~found
            z[:, good], found[good] = trial[:, good], True
        misses = 0
        find = partial(system.find, by_ipopt=_BY_IPOPT.get())
        for point in np.flatnonzero(~found):
            root = None if self.sweep.exact else find(z[:, point], p[:, point])
            root = root or find(self.base.z, p[:, point])
            if root and not self._sweep(root.z[:, None], root.p[:, None])[1][2, 0] > 0:
                z[:, point], found[point], misses = root.z, True, 0
            elif (misses := misses + 1) == _MOST_MISSES:
                break
        return z, found

    def output_slopes(self, z: np.ndarray, p: np.ndarray, first: int) -> np.ndarray:
        """At roots, the outputs' derivatives in p from its entry `first` on: (points, outputs, entries)."""
        flat, checks = self._output_slopes(first)(z, p)
        slopes = flat.reshape(-1, len(self.outputs), z.shape[1]).T
        inaccurate = ~(np.isfinite(flat).all(axis=0) & (checks[0] <= _TOLERANCE))
        for point in np.flatnonzero(inaccurate | np.isnan(z[0])):
            root = self.system.newton(z[:, point], p[:, point])
            slopes[point] = root.slopes[self.outputs, first:] if root else np.nan
        return slopes

    # At a root, the derivative of Newton's step in θ is the root's own: −(∂r/∂z)⁻¹ ∂r/∂θ.
    def _build_output_slopes(self, first: int) -> BatchedFunction:
        z, p, new = self.system.z, self.system.p, self.sweep.unknowns[self.outputs]
        drift = ca.sumsqr((new - z[self.outputs]) / (ca.fabs(new) + self.base.scale[self.outputs]))
        return BatchedFunction([z, p], [ca.jacobian(new, p[first:]), drift])

    @cached_property
    def _direct(self) -> BatchedFunction:
        """The sweep of a linear system, with an upper bound on its error that is cheaper than the error."""
        z, new = self.system.z, self.sweep.unknowns
        error = ca.substitute(ca.sumsqr(self.system.residuals * (1 / self._least_sizes)), z, new)
        return BatchedFunction([self.system.p], [new, error])

    @cached_property
    def _tangent(self) -> BatchedFunction:
        z, p = self.system.z, self.system.p
        return BatchedFunction([z, p], [ca.jacobian(self.sweep.unknowns, p[self.theta])])

    def _find_central_roots(self, x: bytes, rows: int, centre: bytes) -> tuple[np.ndarray, ...]:
        theta = np.tile(np.frombuffer(centre)[:, None], rows)
        p = np.vstack([np.frombuffer(x).reshape(rows, self.theta.start).T, theta])
        z, followed = self.follow_base(p)
        z[:, ~followed], p[:, ~followed] = self.base.z[:, None], self.base.p[:, None]
        tangent = np.nan_to_num(self._tangent(z, p)[0], posinf=0.0, neginf=0.0)
        return z, p, tangent.reshape(len(theta), len(z), rows)

    def follow_base(self, p: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The branch at `p`, whatever its bounds, and whether it reaches that far."""
        if self.sweep.exact:
            z, (error,) = self._direct(p)
            if len(unsure := np.flatnonzero(error > _TOLERANCE**2)):
                error[unsure] = self._sweep(z[:, unsure], p[:, unsure])[1][0]
            return z, error <= _TOLERANCE**2
        origin_z, origin_p = (np.repeat(a[:, None], p.shape[1], axis=1) for a in (self.base.z, self.base.p))
        return self.follow(origin_z, origin_p, p, origin_z)

    def follow(
        self, origin_z: np.ndarray, origin_p: np.ndarray, p: np.ndarray, guess: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Go from known roots to `p`, in steps if need be. A point that fails keeps its last root."""
        z, followed = self._correct(guess, origin_z, p)
        followed &= self.inside(z)
        active = np.flatnonzero(~followed)
        z[:, active] = origin_z[:, active]
        reached, step = np.zeros(len(active)), np.full(len(active), 0.5)
        for _ in range(_MOST_CONTINUATION_STEPS):
            if not len(active):
                break
            target = np.minimum(reached + step, 1.0)
            last = z[:, active]
            trial, good = self._correct(last, last, _between(origin_p[:, active], p[:, active], target))
            inside = self.inside(trial)
            good &= inside | (step <= _CAREFUL_STEP)
            z[:, active[good]] = trial[:, good]
            reached = np.where(good, target, reached)
            step = np.where(good, np.where(inside, 2 * step, np.minimum(2 * step, _CAREFUL_STEP)), step / 4)
            followed[active[reached == 1]] = True
            going = (reached < 1) & (step >= _SHORTEST_STEP)
            active, reached, step = active[going], reached[going], step[going]
        return z, followed

    def _correct(self, guess: np.ndarray, origin: np.ndarray, p: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Newton's method from `guess` and, if that gives no root in bounds, within them from `origin`."""
        z, converged, _ = self._newton(guess, p)
        missed = np.flatnonzero(~(converged & self.inside(z)))
        if len(missed) and self._bounded_sweep is not None:
            trial, good, held = self._newton(origin[:, missed], p[:, missed], self._bounded_sweep)
            good &= self.inside(trial) | ~converged[missed]
            # What comes to rest against a bound has its root just beyond.
            if (held := held & ~converged[missed]).any():
                trial[:, held], good[held], _ = self._newton(trial[:, held], p[:, missed[held]])
            z[:, missed[good]], converged[missed[good]] = trial[:, good], True
        return z, converged

    def _newton(
        self, z: np.ndarray, p: np.ndarray, bounded: BatchedFunction | None = None
    ) -> tuple[np.ndarray, ...]:
        """The last iterates, which of them are roots, and which are held by a bound.

        Steps that the `bounded` sweep has cut need not shrink, so no determinant may change sign on its way.
        """
        result = np.zeros(z.shape)
        converged, held = np.zeros((2, z.shape[1]), dtype=bool)

        def advance(_: int, active: np.ndarray, *state: np.ndarray) -> tuple[np.ndarray, ...]:
            last, points, last_step, last_error = state
            new, (error, step, flips, cuts) = (bounded or self._sweep)(last.T, points.T)
            done = (error <= _TOLERANCE**2) & (flips == 0)
            going = ~done & (step < last_step)
            if bounded:
                sound = (flips == 0) & np.isfinite(error)
                held[active] = sound & (cuts > 0) & np.isclose(error, last_error, rtol=1e-3, atol=0)
                going = sound & ~done & ~held[active] & (going | (cuts > 0))
                step = np.where(cuts > 0, np.inf, step)
            converged[active] = done
            result[:, active[~going]] = new[:, ~going]
            return going, new.T, points, step, error

        unknown = np.full(z.shape[1], np.inf)
        iterate(advance, _MOST_BOUNDED_SWEEPS if bounded else _MOST_SWEEPS, z.T, p.T, unknown, unknown)
        return result, converged, held

    def inside(self, z: np.ndarray) -> np.ndarray:
        bounded = z[self._bounded]
        return np.asarray(((bounded >= self._limits[0]) & (bounded <= self._limits[1])).all(axis=0))


def _between(start: np.ndarray, end: np.ndarray, fraction: np.ndarray) -> np.ndarray:
    """Points along the path, which is geometric where it can be, as rate constants span decades."""
    with np.errstate(all="ignore"):
        path = np.where(start * end > 0, start * (end / start) ** fraction, start + fraction * (end - start))
    return np.where(fraction == 1, end, path)
