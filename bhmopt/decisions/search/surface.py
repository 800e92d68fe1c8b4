"""The objective over a grid of two decisions."""

from typing import Any

import numpy as np
import pandas as pd

from bhmopt.decisions.search.integrity import require_intact
from bhmopt.decisions.search.program import StochasticProgram
from bhmopt.decisions.source import variable_bounds
from bhmopt.errors import LimitError, ModelError

MAX_POINTS = 250_000


def objective_surface(model: Any, x: Any, y: Any, *, points: tuple[int, int] = (40, 40)) -> pd.DataFrame:
    """The objective on an even grid over the bounds of the variables `x` (columns) and `y` (rows).

    Nothing is solved: every other variable keeps its value. Points that break a constraint are NaN.
    Values come from the blocks' scenarios, and so are within about 1% of the whole posterior's.
    """
    program = StochasticProgram(model)
    require_intact(program)
    if program.objective is None:
        raise ModelError("The model has no active objective to map.")
    if tied := [constraint.name for constraint in program.own_constraints() if constraint.equality]:
        raise ModelError(
            f"'{tied[0]}' is an equality, which a grid cannot honour without a solve at each point."
        )
    if points[0] * points[1] > MAX_POINTS:
        raise LimitError(
            f"{points[0]:,} × {points[1]:,} points is over the limit of {MAX_POINTS:,}. Use fewer."
        )
    for variable in (x, y):
        if not np.isfinite(variable_bounds(variable)).all():
            raise ModelError(f"'{variable.name}' needs both bounds to span a grid.")
    columns, rows = (
        pd.Index(np.linspace(*variable_bounds(variable), count), name=variable.name)
        for variable, count in zip((x, y), points, strict=True)
    )
    surface, state = np.full((len(rows), len(columns)), np.nan), program.state()
    try:
        for i, j in np.ndindex(surface.shape):
            x.set_value(float(columns[j]))
            y.set_value(float(rows[i]))
            values = {risk: risk.value() for risk in program.risks}
            if not program.violations(values):
                surface[i, j] = program.objective_value(values)
    finally:
        program.recover(state)
    return pd.DataFrame(surface, index=rows, columns=columns)
