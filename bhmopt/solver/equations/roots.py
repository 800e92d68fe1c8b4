"""One root of a square system at a time, by Ipopt and by Newton's method with a pivoted factorisation."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from types import SimpleNamespace
from typing import Any

import casadi as ca
import numpy as np
from scipy import sparse
from scipy.sparse.linalg import splu

from bhmopt.compile.derivatives.calls import BufferedFunction
from bhmopt.compile.derivatives.nlp import NlpFunctions
from bhmopt.compile.translation.operators import operators
from bhmopt.solver.equations.cancellation import Cancellation
from bhmopt.solver.ipopt.bundled import BundledIpopt
from bhmopt.solver.ipopt.options import QUIET

#: A residual is judged against the size of its terms, Σⱼ |∂r/∂zⱼ| (|zⱼ| + FLOOR · scaleⱼ).
FLOOR = 1e-3
_TOLERANCE = 1e-8  # Ipopt's; the Newton step that follows squares it
_BOUND_SLACK = 1e-7  # ten times Ipopt's relaxation of bounds
_WORST_CONDITION = 1e12  # leaves four digits of sixteen
_NEWTON_STEPS = 4  # enough near a root; from further away Ipopt is safer
_POLISHING_STEPS = 30  # Ipopt's tolerance is absolute, so it can leave a trace flow decades from its root

#: (unknowns, parameters, a namespace with NumPy's names) → residuals
Equations = Callable[[list[Any], list[Any], Any], Sequence[Any]]


@dataclass(frozen=True)
class Root:
    """A regular solution z of r(z, p) = 0."""

    z: np.ndarray
    p: np.ndarray
    jacobian: sparse.csc_array
    #: ∂z/∂p.
    slopes: np.ndarray
    #: The natural size of each unknown: |z| or, where that is small, the size of the terms that set it.
    scale: np.ndarray


class SquareSystem:
    """r(z, p) = 0 with lower ≤ z ≤ upper."""

    def __init__(self, equations: Equations, lower: np.ndarray, upper: np.ndarray, parameters: int) -> None:
        self.lower, self.upper = lower, upper
        self.z, self.p = ca.SX.sym("z", len(lower)), ca.SX.sym("p", parameters)
        xp = SimpleNamespace(**operators(ca.SX))
        self.residuals = ca.densify(ca.vcat(equations(ca.vertsplit(self.z), ca.vertsplit(self.p), xp)))
        self.jacobian = ca.jacobian(self.residuals, self.z)
        outputs = [self.residuals, self.jacobian, ca.densify(ca.jacobian(self.residuals, self.p))]
        self._linearize = BufferedFunction(ca.Function("linearize", [self.z, self.p], outputs))
        self._cancellation = Cancellation(ca.vertcat(self.z, self.p), self.residuals)
        self._pattern = np.array(self.jacobian.row()), np.array(self.jacobian.colind())
        self._signs = np.random.default_rng(0).uniform(-1, 1, (len(lower), 4))

    def limits(self, scale: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The bounds, widened by what rounding can explain."""
        return self.lower - _BOUND_SLACK * scale, self.upper + _BOUND_SLACK * scale

    def violations(self, root: Root) -> np.ndarray:
        """The positions of the unknowns that are out of bounds."""
        lower, upper = self.limits(root.scale)
        return np.flatnonzero((root.z < lower) | (root.z > upper))

    def find(self, start: np.ndarray, p: np.ndarray, *, by_ipopt: bool = True) -> Root | None:
        """A root within the bounds: the one at `start` if there is one, or else the one that Ipopt finds."""
        root = self.newton(start, p)
        if by_ipopt and (root is None or len(self.violations(root))):
            run = self._ipopt(start, p, self.lower, self.upper, 0.0, 0.0, 0.0, 0.0)
            root = self.newton(run.x, p, _POLISHING_STEPS if run.optimal else _NEWTON_STEPS)
        return None if root is None or len(self.violations(root)) else root

    def newton(self, z: np.ndarray, p: np.ndarray, steps: int = _NEWTON_STEPS) -> Root | None:
        """The root that a few full steps reach from `z`, whatever its bounds."""
        for _ in range(steps):
            residuals, entries, by_parameter = self._linearize(z, p)
            if not (np.isfinite(residuals).all() and np.isfinite(entries).all()):
                return None
            jacobian = sparse.csc_array((entries, *self._pattern), shape=(len(z), len(z)))
            try:
                factors = splu(jacobian)
            except RuntimeError:  # singular
                return None
            by_parameter, sizes = by_parameter.reshape(len(p), len(z)).T, abs(jacobian)
            with np.errstate(all="ignore"):
                terms = sizes @ np.abs(z) + np.nan_to_num(np.abs(by_parameter * p), posinf=0.0).sum(axis=1)
                terms = np.maximum(terms, self._cancellation(np.concatenate([z, p])))
                scale, condition = self._scale(z, terms, sizes, factors)
                solved = (np.abs(residuals) <= _TOLERANCE * (sizes @ (np.abs(z) + FLOOR * scale))).all()
                z = z - factors.solve(residuals)
            # Far out along an asymptote the residuals are small too, but the Jacobian is all but singular.
            if solved and condition < _WORST_CONDITION:
                return Root(z, p, jacobian, -factors.solve(by_parameter), scale)
        return None

    def _scale(self, z: np.ndarray, terms: np.ndarray, sizes: Any, factors: Any) -> tuple[np.ndarray, float]:
        """`Root.scale`, and a condition number that no choice of units changes: two steps of |J⁻¹||J|."""

        def response(change: np.ndarray) -> np.ndarray:
            return np.abs(factors.solve(self._signs * change[:, None])).max(axis=1)

        reach = np.maximum(response(terms), np.abs(z))
        growth = np.maximum(response(sizes @ reach) / np.where(reach > 0, reach, np.inf), 1.0)
        return np.where(reach > 0, np.maximum(reach / growth, np.abs(z)), 1.0), growth.max()

    @cached_property
    def _ipopt(self) -> BundledIpopt:
        functions = NlpFunctions.from_scalars(self.z, self.p, ca.SX(0), self.residuals)
        return BundledIpopt(functions, QUIET | {"max_iter": 300, "fixed_variable_treatment": "relax_bounds"})
