"""The functions of a dynamic model, compiled with their Jacobians, with its algebraic variables solved."""

from collections.abc import Callable, Sequence
from functools import cached_property
from threading import Lock
from types import SimpleNamespace
from typing import Any

import casadi as ca
import numpy as np
from scipy import sparse

from bhmopt.compile.derivatives.batched import BatchedFunction
from bhmopt.compile.errors import SolveError
from bhmopt.compile.translation.operators import operators
from bhmopt.solver.equations.elimination import unrolled_sweep
from bhmopt.solver.equations.implicit import ImplicitFunction
from bhmopt.solver.equations.roots import Equations, SquareSystem

# Newton's method squares the error, so this many sweeps reach rounding from well outside its fast region.
_SWEEPS = 8
_LAST_STEP = 1e-6  # of a variable's scale; the error after it is its square


def symbolic(function: Equations, z: ca.SX, values: ca.SX) -> ca.SX:
    """The results of `function` as a column."""
    results = function(ca.vertsplit(z), ca.vertsplit(values), SimpleNamespace(**operators(ca.SX)))
    return ca.vertcat(ca.SX(0, 1), *results)


class _ContinuousRoot(ImplicitFunction):
    def follow(self, values: np.ndarray) -> np.ndarray:
        """The root that the bounds chose, even beyond them; NaN where it ends, as a plant does not leap."""
        if (branch := self._branch) is None or not len(values):
            return self.solve(values, np.empty((1, 0)))[0][0]
        with self._lock:
            z, followed = branch.follow_base(np.ascontiguousarray(values.T))
        return np.where(followed, z, np.nan).T


class AlgebraicVariables:
    """z(values) from g(z, values) = 0: the root connected to the one found from `start` at `typical`."""

    def __init__(
        self, equations: Equations, start: np.ndarray, bounds: np.ndarray, typical: np.ndarray
    ) -> None:
        self.system = SquareSystem(equations, bounds[0], bounds[1], len(typical))
        self._function = _ContinuousRoot(self.system, start, typical, 0, range(len(start)))
        #: Where the unrolled sweeps may start: `typical`, or else the first values that had a root.
        self._starts = [(self.reference, typical)]

    def __call__(self, values: np.ndarray) -> np.ndarray:
        """z (rows, variables), with NaN where there is no such root."""
        z, finite = np.full((len(values), len(self.system.lower)), np.nan), np.isfinite(values).all(axis=1)
        z[finite] = self._function.follow(values[finite])
        if len(self._starts) == 1:
            self._starts += [(z[k].copy(), values[k].copy()) for k in np.flatnonzero(~np.isnan(z[:, 0]))[:1]]
        return z

    @property
    def reference(self) -> np.ndarray:
        return self._function.reference

    def unrolled(self) -> ca.SX:
        """z as an expression of `system.p`, by Newton's method from the typical root; NaN if unconverged."""
        system = self.system
        if (root := next(filter(None, (system.find(*start) for start in self._starts)), None)) is None:
            raise SolveError(
                "The algebraic equations have no solution at the typical states and inputs. Initialise the "
                "Pyomo model in build, or give better guesses and tighter limits."
            )
        rows, columns = (sparse.diags_array(a) for a in (1 / (abs(root.jacobian) @ root.scale), root.scale))
        scaled = sparse.csr_array(rows @ root.jacobian @ columns)
        sweep = unrolled_sweep(system.residuals, system.jacobian, system.z, scaled)
        if sweep.exact:
            return sweep.unknowns
        step = ca.Function("sweep", [system.z, system.p], [sweep.unknowns, sweep.flips])
        z = ca.SX(root.z)
        for _ in range(_SWEEPS):
            last, (z, flips) = z, step(z, system.p)
        settled = ca.logic_and(ca.sumsqr((z - last) / (ca.fabs(z) + root.scale)) < _LAST_STEP**2, flips == 0)
        return z + ca.if_else(settled, 0, np.nan)


class ModelFunction:
    """f(z(values), values) on rows of numbers."""

    def __init__(self, function: Equations, size: int, algebraic: AlgebraicVariables | None) -> None:
        self.z = ca.SX.sym("z", 0) if algebraic is None else algebraic.system.z
        self.values = ca.SX.sym("values", size) if algebraic is None else algebraic.system.p
        self.results = symbolic(function, self.z, self.values)
        self.algebraic = algebraic if ca.depends_on(self.results, self.z) else None
        self._lock = Lock()  # each CasADi function has one set of buffers

    def __call__(self, values: np.ndarray) -> np.ndarray:
        """The results (rows, results)."""
        return self._call(lambda: self._plain, values)[0].T

    def linearize(self, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The results, and their Jacobian (rows, results, values)."""
        results, *flat = self._call(lambda: self._sloped, values)
        shapes = [(len(results), values.shape[1])]
        if self.algebraic is not None:
            count = self.z.numel()
            shapes += [(len(results), count), (count, count), (count, values.shape[1])]
        direct, *rest = (part.reshape(*shape[::-1], -1).T for part, shape in zip(flat, shapes, strict=True))
        return results.T, direct - rest[0] @ solve_each(rest[1], rest[2]) if rest else direct

    def _call(self, function: Callable[[], BatchedFunction], values: np.ndarray) -> Sequence[np.ndarray]:
        arguments = [values.T] if self.algebraic is None else [values.T, self.algebraic(values).T]
        with self._lock:
            return function()(*arguments)

    @property
    def _arguments(self) -> list[ca.SX]:
        return [self.values] if self.algebraic is None else [self.values, self.z]

    @cached_property
    def _plain(self) -> BatchedFunction:
        return BatchedFunction(self._arguments, [self.results])

    @cached_property
    def _sloped(self) -> BatchedFunction:
        outputs = [self.results, *(ca.jacobian(self.results, argument) for argument in self._arguments)]
        if self.algebraic is not None:
            system = self.algebraic.system
            outputs += [system.jacobian, ca.jacobian(system.residuals, self.values)]
        return BatchedFunction(self._arguments, outputs)


class CompiledDynamics:
    """A model's `rates` (or next states), its `measurements`, and the parameters `held` over a step."""

    def __init__(
        self, functions: Sequence[Equations], size: int, algebraic: AlgebraicVariables | None
    ) -> None:
        self.algebraic = algebraic
        self.rates, self.measurements, self.held = (ModelFunction(f, size, algebraic) for f in functions)

    @cached_property
    def explicit(self) -> ca.Function:
        """The rates and the measurements as expressions of a column of values."""
        z = ca.SX(0, 1) if self.algebraic is None else self.algebraic.unrolled()
        values = self.rates.values
        results = [
            self.rates.results,
            ca.substitute(self.measurements.results, self.measurements.values, values),
        ]
        return ca.Function("explicit", [values], [ca.substitute(each, self.rates.z, z) for each in results])


def solve_each(matrices: np.ndarray, right: Any) -> np.ndarray:
    """`np.linalg.solve` on a stack, with NaN for a singular member in place of an error for all."""
    try:
        return np.linalg.solve(matrices, right)
    except np.linalg.LinAlgError:
        with np.errstate(all="ignore"):
            singular = ~np.isfinite(np.linalg.slogdet(matrices).logabsdet)[:, None, None]
        regular = np.where(singular, np.eye(matrices.shape[-1]), matrices)
        return np.where(singular, np.nan, np.linalg.solve(regular, right))
