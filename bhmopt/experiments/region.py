"""Where experiments may go: a box, or a table of candidates."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pandas as pd
from scipy.spatial.distance import cdist

from bhmopt.checks import by_name, real_number
from bhmopt.data.cells import labelled
from bhmopt.data.columns import named_table
from bhmopt.data.tables import numeric_table
from bhmopt.errors import DataError, ModelError, listing
from bhmopt.numerics.quadrature import spread_points
from bhmopt.predictors.signature import Signature


@dataclass(frozen=True, eq=False)
class RunRegion:
    """Points are arrays of the predictor's inputs, with a level as its position."""

    signature: Signature
    low: np.ndarray
    high: np.ndarray
    #: The values that each discrete input may take, by the input's position.
    choices: dict[int, np.ndarray]
    #: If there is a table, its rows are the only points, and each can be used once.
    table: pd.DataFrame | None = None

    @classmethod
    def of(
        cls, signature: Signature, default: Any, bounds: Any, candidates: Any, role: str = "bounds"
    ) -> Self:
        """`default` has, by input, the pair of ends or the array of values that `bounds` may replace."""
        named = {} if bounds is None else by_name(bounds, role, signature.inputs)
        given = {name: _allowed(signature, name, value, role) for name, value in named.items()}
        allowed = {**default, **given}
        if candidates is not None:
            table = _candidate_rows(signature, candidates, allowed, given)
            return cls(signature, table.min().to_numpy(), table.max().to_numpy(), {}, table)
        if absent := [name for name in signature.inputs if name not in allowed]:
            raise ModelError(
                f"The predictor has no data that show the range of {listing(absent)}. Give it as "
                f"{role}={{{absent[0]!r}: (low, high)}}."
            )
        each = [allowed[name] for name in signature.inputs]
        choices = {i: values for i, values in enumerate(each) if isinstance(values, np.ndarray)}
        return cls(signature, np.array(list(map(min, each))), np.array(list(map(max, each))), choices)

    @property
    def spans(self) -> np.ndarray:
        return np.where(self.high > self.low, self.high - self.low, 1.0)

    def fill(self, count: int, rng: np.random.Generator, margin: float = 0.15) -> np.ndarray:
        """Evenly spread points, with the share `margin` of each input on each of its bounds."""
        if self.table is not None:
            return self.table.to_numpy()[rng.permutation(len(self.table))[:count]]
        cube = spread_points(count, len(self.low), shift=rng.random(len(self.low)))
        x = self.low + np.clip((cube - margin) / (1 - 2 * margin), 0, 1) * (self.high - self.low)
        for i, values in self.choices.items():
            x[:, i] = values[(cube[:, i] * len(values)).astype(int)]
        return x

    def nearest(self, x: np.ndarray) -> np.ndarray:
        """The allowed point that is nearest to each row of `x`."""
        if self.table is not None:
            rows = self.table.to_numpy()
            return rows[cdist(x / self.spans, rows / self.spans).argmin(axis=1)]
        x = np.clip(x, self.low, self.high)
        for i, values in self.choices.items():
            x[:, i] = values[np.abs(x[:, i, None] - values).argmin(axis=1)]
        return x

    def without(self, x: np.ndarray) -> Self:
        """What is left once the points `x` are used."""
        if self.table is None:
            return self
        return replace(self, table=self.table.iloc[np.setdiff1d(np.arange(len(self.table)), self._rows(x))])

    def frame(self, x: np.ndarray) -> pd.DataFrame:
        """The points as the user's table. Candidates keep their labels."""
        columns = list(self.signature.inputs)
        table = pd.DataFrame(x, columns=columns) if self.table is None else self.table.iloc[self._rows(x)]
        return labelled(table, self.signature.levels)

    def _rows(self, x: np.ndarray) -> list[int]:
        rows: list[int] = []
        for point in x:
            equal = np.flatnonzero((np.asarray(self.table) == point).all(axis=1))
            rows.append(next(row for row in equal.tolist() if row not in rows))
        return rows


def _allowed(signature: Signature, name: str, value: Any, role: str) -> Any:
    """A pair of ends, or an array of the only values."""
    role = f"{role}[{name!r}]"
    if name in signature.levels:
        levels = list(value) if pd.api.types.is_list_like(value) and len(value) else [value]
        return np.unique([signature.encode({name: level})[name] for level in levels])
    if not pd.api.types.is_list_like(value):
        return (real_number(value, role),) * 2
    if isinstance(value, range | set | frozenset) and len(value):
        return np.unique([real_number(each, f"Each value of {role}") for each in value])
    if len(value) != 2:
        raise ModelError(f"{role} must be (low, high), one number, or a set of numbers, not {value!r}.")
    low, high = (real_number(end, f"Each end of {role}") for end in value)
    if low > high:
        raise ModelError(f"{role} is ({low:g}, {high:g}), whose low end is above its high end.")
    return low, high


def _candidate_rows(
    signature: Signature, candidates: Any, allowed: Mapping[str, Any], given: Mapping[str, Any]
) -> pd.DataFrame:
    """The rows within the `given` bounds. A column may be left out if only one value is `allowed`."""
    present = named_table(candidates, "candidates").columns
    held = {name: min(own) for name, own in allowed.items() if min(own) == max(own) and name not in present}
    columns = [name for name in signature.inputs if name not in held]
    table = numeric_table(candidates, "candidates", columns=columns, levels=signature.levels)
    table = table.assign(**held)[list(signature.inputs)].astype(float)
    for name, own in given.items():
        table = table[table[name].isin(own) if isinstance(own, np.ndarray) else table[name].between(*own)]
        if table.empty:
            raise DataError(f"No row of candidates is within the bounds on {listing(given)}.")
    return table
