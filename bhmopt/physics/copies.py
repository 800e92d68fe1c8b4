"""The copies of an equation model in a Pyomo block: their starting values, and solving them out of sight.

Ipopt leaves equations unsatisfied on its way, and can take hundreds of iterations to satisfy a flowsheet's
again. Newton's method can instead solve each copy inside an external function, so that Ipopt sees only the
outputs as functions of the inputs.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyomo.environ as pyo

from bhmopt.expressions import Algebra, objects
from bhmopt.expressions.algebra import assign, is_number
from bhmopt.solver.equations.implicit import ImplicitFunction
from bhmopt.solver.plugin.any_solver import SolverStatus

# With fewer unknowns in its nonlinear blocks, Ipopt solves a copy sooner than a call to Python returns.
_FEWEST_TO_NEST = 50
# Relative, for second derivatives as differences of exact first ones. Near zero it stops shrinking.
_STEP, _LEAST_SIZE = 1e-6, 1e-3
_MOST_LOSSES = 10  # points with no solution; a solver that meets more is creeping up to a bound
_NESTED = "bhmopt_nested_equations"


class _AgainstBoundError(Exception):
    """Ends a solve from inside its external function."""


@dataclass(eq=False)
class EquationCopies:
    """Calling it solves each copy at the inputs' current values."""

    #: The `EquationModel`.
    model: Any
    x: Sequence[Sequence[Any]]
    theta: Sequence[Sequence[Any]]
    #: By draw, point and unknown.
    variables: Sequence[Sequence[Sequence[Any]]]

    def __call__(self) -> None:
        x, theta = _current(self.x), _current(self.theta)
        ranges = self.model.input_ranges
        built = np.split(self.model.equations.start, np.cumsum([x.shape[1], theta.shape[1]]))
        # An input with no value yet counts as it was built, and one out of bounds as at its bound.
        x = np.clip(np.where(np.isnan(x), built[0], x), ranges.lower, ranges.upper)
        theta = np.where(np.isnan(theta), built[1], theta)
        solved = self.model._solve(x, theta, everything=True)[0]
        good = np.isfinite(solved).all(axis=2)
        for draw, point in np.ndindex(good.shape):
            # A copy with no solution here starts from another draw's, or else from the model's own.
            source = draw if good[draw, point] else good[:, point].argmax()
            values = solved[source, point] if good[source, point] else self.model._function.reference
            assign(self.variables[draw][point], values)

    def outputs(self, equations: Any, xp: Algebra) -> np.ndarray:
        """(draws, points, outputs). If `solve_nested` suits these `equations`, it can redefine each one."""
        draws, points = len(self.theta), len(self.x)
        chosen = objects(
            own[i] for row in self.variables for own in row for i in self.model.equations.outputs
        )
        if self.model._function.iterated >= _FEWEST_TO_NEST:
            named = xp.add(
                "glass_box_output", pyo.Expression(range(len(chosen)), initialize=dict(enumerate(chosen)))
            )
            chosen, equations.nesting = objects(named.values()), (self, named)
        return chosen.reshape(draws, points, -1)


def large_copies(model: Any) -> list[Any]:
    """The Constraints of `model` that `solve_nested` would set aside."""
    return [each for each in model.component_objects(pyo.Constraint, active=True) if "nesting" in vars(each)]


def solve_nested(model: Any, solve: Callable[[], SolverStatus]) -> SolverStatus | None:
    """`solve`, with the large copies in `model` as external functions.

    None if there are none, or if it failed after meeting a point with no solution. The model's own bounds may
    then be what limits the decision, and only the whole equations show them to a solver.
    """
    large = large_copies(model)
    copies = [
        _NestedCopy(own.model._function, own.model.equations.outputs, [*x, *theta], variables)
        for own, _ in (each.nesting for each in large)
        for theta, by_point in zip(own.theta, own.variables, strict=True)
        for x, variables in zip(own.x, by_point, strict=True)
    ]
    if not copies or not all(copy.move_to(copy.p) for copy in copies):
        return None
    try:
        with _replaced(model, large, copies):
            end = solve()
    except _AgainstBoundError:
        return None
    for copy in copies:
        copy.move_to(_current([copy.arguments])[0])
        assign(copy.variables, copy.z)
    return end if end.optimal or not any(copy.losses for copy in copies) else None


def _current(rows: Sequence[Sequence[Any]]) -> np.ndarray:
    return np.array([[v if is_number(v) else v(exception=False) for v in row] for row in rows], dtype=float)


class _NestedCopy:
    """One copy's root, which follows the solver from each point to the next."""

    def __init__(
        self,
        function: ImplicitFunction,
        outputs: Sequence[int],
        arguments: list[Any],
        variables: Sequence[Any],
    ) -> None:
        self.function, self.outputs, self.variables = function, outputs, variables
        self.arguments = [float(each) if is_number(each) else each for each in arguments]
        self.p, self.z = _current([arguments])[0], _current([variables])[0]
        self.losses = 0
        self._visited: dict[bytes, bool] = {}
        self._derivatives: dict[int, np.ndarray] = {}

    def move_to(self, p: np.ndarray) -> bool:
        """Whether there is a root at `p`. If not, the last one stays."""
        if (key := p.tobytes()) not in self._visited:
            z = self.function.continued(self.z, self.p, p[None])[0]
            self._visited = {key: bool(np.isfinite(z).all())}
            if self._visited[key]:
                self.z, self.p, self._derivatives = z, p, {}
            else:
                self.losses += 1
        return self._visited[key]

    def evaluate(self, arguments: list[Any], order: int, fixed: list[bool]) -> tuple[Any, Any, Any]:
        """Pyomo's `fgh`. The first argument says which output."""
        output, p = arguments[0], np.array(arguments[1:], dtype=float)
        if not self.move_to(p):
            if self.losses > _MOST_LOSSES:
                raise _AgainstBoundError
            raise ValueError("the equations have no solution here")
        if order >= 1 and 1 not in self._derivatives:
            self._derivatives[1] = self.function.slopes(self.z[None], p[None])[0]
        if order == 2 and 2 not in self._derivatives:
            self._derivatives[2] = self._curvatures(np.flatnonzero(np.logical_not(fixed[1:])))
        gradient = np.r_[0.0, self._derivatives[1][output]] if order >= 1 else None
        hessian = self._derivatives[2][output] if order == 2 else None
        return self.z[self.outputs[output]], gradient, hessian

    def _curvatures(self, varying: np.ndarray) -> np.ndarray:
        """Each output's Hessian, as its upper triangle by columns."""
        size, steps = len(self.p), _STEP * np.maximum(np.abs(self.p), _LEAST_SIZE)
        points = self.p + np.diag(steps)[varying]
        changes = (
            self.function.slopes(self.function.continued(self.z, self.p, points), points)
            - self._derivatives[1]
        )
        whole = np.zeros((size + 1, len(self.outputs), size + 1))
        whole[varying + 1, :, 1:] = np.nan_to_num(changes / steps[varying, None, None])
        rows, columns = np.tril_indices(size + 1)
        return (whole[rows, :, columns] + whole[columns, :, rows]).T / 2


@contextmanager
def _replaced(model: Any, equations: Sequence[Any], copies: Sequence[_NestedCopy]) -> Iterator[None]:
    # The outputs get no variables: a solver would meet a chance constraint by pulling the scenarios apart.
    outputs = [(output, output.expr) for each in equations for output in each.nesting[1].values()]
    try:
        model.add_component(_NESTED, block := pyo.Block())
        calls = []
        for number, copy in enumerate(copies):
            block.add_component(f"copy_{number}", function := pyo.ExternalFunction(fgh=copy.evaluate))
            calls += [function(output, *copy.arguments) for output in range(len(copy.outputs))]
        for (output, _), call in zip(outputs, calls, strict=True):
            output.set_value(call)
        for each in equations:
            each.deactivate()
        yield
    finally:
        for output, variable in outputs:
            output.set_value(variable)
        for each in equations:
            each.activate()
        model.del_component(_NESTED)
