"""Equality constraints, solved for some of their variables, so that a search need only move the others."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from scipy.optimize import linear_sum_assignment

from bhmopt.compile.translation.components import variable_bounds
from bhmopt.errors import ModelError
from bhmopt.expressions import Formula
from bhmopt.expressions.rewriting import positional
from bhmopt.solver.equations.implicit import ImplicitFunction
from bhmopt.solver.equations.roots import SquareSystem


def matching(
    rows: Mapping[str, set[str]], costs: Mapping[str, float], measures: set[str], feeding: set[str]
) -> tuple[dict[str, str], set[str]]:
    """The variable that each row is solved for, and the variables that then follow from the `measures`.

    `rows` gives the names in each equality, and `costs` the reluctance to solve for each variable. No
    variable that is `feeding` a measure may follow from one, so some rows can be left without a variable.
    """
    names, rows = list(costs), dict(rows)
    while True:
        table = np.array([[costs[name] if name in row else 1e9 for name in names] for row in rows.values()])
        pairs = zip(*linear_sum_assignment(table.reshape(len(rows), len(names))), strict=True)
        keys = list(rows)
        solved = {keys[i]: names[j] for i, j in pairs if table[i, j] < 1e9}
        following = {key: _reached({solved[key]}, solved, rows) for key in solved if rows[key] & measures}
        circular = [key for key, reached in following.items() if reached & feeding]
        if not circular:
            return solved, set().union(*following.values())
        del rows[circular[0]]


def _reached(names: set[str], solved: Mapping[str, str], rows: Mapping[str, set[str]]) -> set[str]:
    while more := {name for key, name in solved.items() if name not in names and rows[key] & names}:
        names = names | more
    return names


class SolvedEqualities:
    """`residuals` = 0, solved for `unknowns` at many points. Bounds only choose the branch."""

    def __init__(self, residuals: Formula, unknowns: Sequence[str], variables: Mapping[str, Any]) -> None:
        self.residuals, self.unknowns = residuals, list(unknowns)
        self.given = [name for name in residuals.arguments if name not in unknowns]
        self.variables = [variables[name] for name in unknowns]
        self._function: ImplicitFunction | None = None

    def completed(self, values: dict[str, Any], *, exact: bool = True) -> dict[str, Any]:
        """`values`, which broadcast against each other, with the unknowns. NaN where there is no solution.

        Unless `exact`, values are (beliefs, designs), and dear equations are solved for a few beliefs only.
        """
        if not self.unknowns:
            return values
        columns = np.broadcast_arrays(np.zeros(1), *(values[name] for name in self.given))
        points = np.stack(columns, axis=-1)[..., 1:]
        is_dear = not exact and points.ndim == 3 and self._function and self._function.iterated
        found = self._interpolated(points) if is_dear else self._solved(points)
        return values | dict(zip(self.unknowns, np.moveaxis(found, -1, 0), strict=True))

    def _solved(self, points: np.ndarray) -> np.ndarray:
        usable = np.isfinite(points).all(axis=-1)
        found = np.full((*usable.shape, len(self.unknowns)), np.nan)
        if usable.any():
            self._function = self._function or self._built(points[usable])
            found[usable] = self._function.solve(points[usable], np.zeros((1, 0)))[0][0]
        return found

    def _interpolated(self, points: np.ndarray) -> np.ndarray:
        """At each design, a quadratic in whatever differs between the beliefs."""
        moving = np.flatnonzero(np.ptp(points, axis=0).any(axis=0))
        axes, pairs = np.eye(len(moving)), np.triu_indices(len(moving))
        nodes = np.vstack([0 * axes[:1], -axes, (axes[pairs[0]] + axes[pairs[1]]).clip(max=1)])
        if len(points) <= len(nodes) or not len(moving):
            return self._solved(points if len(moving) else points[:1])

        def terms(z: np.ndarray) -> np.ndarray:
            return np.concatenate([np.ones_like(z[..., :1]), z, z[..., pairs[0]] * z[..., pairs[1]]], axis=-1)

        centre, std = points.mean(axis=0), points[..., moving].std(axis=0)
        stencil = np.repeat(centre[None], len(nodes), axis=0)
        stencil[..., moving] += nodes[:, None] * std
        weights = terms((points - centre)[..., moving] / (std + 1e-300)) @ np.linalg.inv(terms(nodes))
        return (weights.swapaxes(0, 1) @ self._solved(stencil).swapaxes(0, 1)).swapaxes(0, 1)

    def _built(self, points: np.ndarray) -> ImplicitFunction:
        equations = positional(self.residuals, self.unknowns, self.given)
        low, high = variable_bounds(self.variables)
        start = np.clip([1.0 if v.value is None else v.value for v in self.variables], low, high)
        wide = np.full(len(start), np.inf)
        free = SquareSystem(equations, -wide, wide, len(self.given))
        for system in (SquareSystem(equations, low, high, len(self.given)), free):
            for point in points[:6]:
                if root := system.find(start, point):
                    return ImplicitFunction(free, root.z, point, 0, range(len(start)))
        raise ModelError(
            f"suggest could not solve the model's equalities for '{self.variables[0].name}' and the other "
            "variables that they define. Call bo.solve first, so that those have good values, and remove any "
            "equality that repeats others."
        )
