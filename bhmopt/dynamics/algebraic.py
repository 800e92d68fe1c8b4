"""A dynamic model's algebraic equations inside a Pyomo block."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import chain, cycle
from typing import Any

import numpy as np
import pyomo.environ as pyo

from bhmopt.expressions import Algebra, Formula, objects
from bhmopt.expressions.algebra import assign


def declare_algebraic(system: Any, values: np.ndarray, xp: Algebra) -> np.ndarray:
    """Vars (rows, algebraic) that the system's equations tie to each row of `values`."""
    rows, names = range(len(values)), list(system.algebraic)
    variables = xp.add("algebraic", pyo.Var(rows, names))
    limits: Mapping[str, tuple[float, float, float]] = system.algebraic_values
    for variable, name in zip(variables.values(), cycle(names)):
        # Only a sign is hard: a plant can pass any other bound, and must still get a plan.
        variable.value, *bounds = limits[name]
        variable.bounds = tuple(0.0 if bound == 0 else None for bound in bounds)
    z = objects(variables.values()).reshape(len(values), -1)
    equations: Formula = system.equations
    residuals = equations.evaluate(dict(zip([*names, *system.names], [*z.T, *values.T], strict=True)), xp)
    rule = {(row, name): column[row] == 0 for name, column in residuals.items() for row in rows}
    xp.add("algebraic_equations", pyo.Constraint(rows, list(residuals), rule=rule))
    xp.initializers.append(_AlgebraicStart(system, values.tolist(), z.tolist()))
    return z


@dataclass
class _AlgebraicStart:
    """Solves the equations at the present values of the states and inputs."""

    system: Any
    values: list[list[Any]]
    variables: list[list[Any]]

    def __call__(self) -> None:
        numbers = np.array([[pyo.value(v, exception=False) for v in row] for row in self.values], dtype=float)
        algebraic = self.system.compiled.algebraic
        solved = algebraic(numbers)
        solved = np.where(np.isnan(solved), algebraic.reference, solved)
        assign(chain(*self.variables), solved)
