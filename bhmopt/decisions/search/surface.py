"""The objective over a grid of two decisions."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
from pyomo.core.base.var import VarData
from tqdm.auto import tqdm

from bhmopt.checks import whole_number
from bhmopt.decisions.search.integrity import require_intact
from bhmopt.decisions.search.program import StochasticProgram
from bhmopt.decisions.source import variable_bounds
from bhmopt.errors import LimitError, ModelError
from bhmopt.expressions.algebra import assign, is_number, leaves_of

MAX_POINTS = 250_000


def objective_surface(model: Any, x: Any, y: Any, *, points: tuple[int, int] = (40, 40)) -> pd.DataFrame:
    """The objective on an even grid over the bounds of the variables `x` (columns) and `y` (rows).

    Every other decision keeps its value. Points that break a constraint, or have no value, are NaN.
    Each measure is taken on the whole posterior, and not on a block's scenarios. Joined blocks and equation
    models use at most 4,096 members, which give a probability to about 0.01.
    """
    program = StochasticProgram(model)
    require_intact(program)
    program.require_algebraic("objective_surface")
    if program.objective is None:
        raise ModelError("The model has no active objective to map.")
    if tied := [constraint.name for constraint in program.own_constraints() if constraint.equality]:
        raise ModelError(
            f"'{tied[0]}' is an equality, which a grid cannot honour without a solve at each point."
        )
    if np.shape(points) != (2,):
        raise ModelError(f"points must be the numbers along x and along y, such as (40, 40), not {points!r}.")
    for count in points:
        whole_number(count, "Each of points", least=1)
    if points[0] * points[1] > MAX_POINTS:
        raise LimitError(
            f"{points[0]:,} × {points[1]:,} points is over the limit of {MAX_POINTS:,}. Use fewer."
        )
    if x is y:
        raise ModelError("x and y must be two different variables.")
    for variable in (x, y):
        if not (isinstance(variable, VarData) and variable.model() is model.model()):
            raise ModelError(f"x and y must each be one Var of this model, and '{variable}' is not.")
        if not np.isfinite(variable_bounds(variable)).all():
            raise ModelError(f"'{variable.name}' needs both bounds to span a grid.")
    bodies = [program.objective.expr, *(constraint.body for constraint in program.own_constraints())]
    for risk in program.risks:
        bodies += [*risk.owner.source.inputs, *risk.measure.formula.leaves]
    for leaf in leaves_of(*bodies):
        is_other = not (is_number(leaf) or leaf is x or leaf is y) and leaf.is_variable_type()
        if is_other and leaf.value is None:
            raise ModelError(f"'{leaf.name}' has no value, and the grid gives it none. Set or fix it.")
    columns, rows = (
        pd.Index(np.linspace(*variable_bounds(variable), count), name=variable.name)
        for variable, count in zip((x, y), points, strict=True)
    )
    surface, state = np.full((len(rows), len(columns)), np.nan), program.state()

    def visits(i: int) -> Iterator[int]:
        for j, column in enumerate(columns):
            assign((x, y), [column, rows[i]])
            yield j

    try:
        for i in tqdm(range(len(rows)), desc="Rows", disable=None, leave=False, delay=2):
            along = {risk: risk.true_values(visits(i)) for risk in program.risks}
            for j in visits(i):
                values = {risk: float(row[j]) for risk, row in along.items()}
                if np.isfinite([*values.values()]).all() and not program.violations(values):
                    surface[i, j] = program.objective_value(values)
    finally:
        program.recover(state)
    return pd.DataFrame(surface, index=rows, columns=columns)
