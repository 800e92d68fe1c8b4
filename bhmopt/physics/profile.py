"""A glass box whose outputs are read off the profiles that another one solves for."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from scipy.interpolate import CubicSpline

from bhmopt.data.tables import numeric_table
from bhmopt.display import Report
from bhmopt.expressions import NUMBERS, Algebra
from bhmopt.physics.base import GlassBox
from bhmopt.physics.ranges import InputRanges
from bhmopt.storage import stored


@stored("ProfileModel", "model axis grid outputs columns")
@dataclass(frozen=True, repr=False, eq=False)
class ProfileModel(GlassBox, Report):
    """An `EquationModel` with time, or another coordinate, as one more input.

    Rows that differ only in their time share one solve. A cubic spline joins the points of the grid.
    """

    model: GlassBox
    #: The last input's name, and its values at which `model` has the outputs.
    axis: str
    grid: np.ndarray
    outputs: tuple[str, ...]
    #: The position among the model's outputs of each output at each point: (outputs, grid).
    columns: np.ndarray
    needs_solve = True

    @property
    def inputs(self) -> tuple[str, ...]:
        return (*self.model.inputs, self.axis)

    @property
    def parameters(self) -> tuple[str, ...]:
        return self.model.parameters

    @property
    def units(self) -> dict[str, str]:
        stated = self.model.stated_units()
        firsts = zip(self.outputs, (self.model.outputs[i] for i in self.columns[:, 0]), strict=True)
        pairs = [*((name, name) for name in self.model.inputs), *firsts]
        return {name: stated[source] for name, source in pairs if source in stated}

    @property
    def is_code(self) -> bool:
        return self.model.is_code

    def stated_units(self) -> dict[str, str]:
        return self.units

    def solve(self, X: Any, parameters: Mapping[str, float] | None = None) -> pd.DataFrame:
        """The outputs at each row of `X`. Parameters that are not given keep the experiments' values."""
        table = numeric_table(X, "X", columns=self.inputs)
        self.check_inputs(table)
        equations: Any = self.model
        profiles = equations.solve(table, parameters).to_numpy()[:, self.columns]
        values = np.einsum("pog,pg->po", profiles, self._weights(table[self.axis].to_numpy()))
        return pd.DataFrame(values, index=table.index, columns=list(self.outputs))

    def check_inputs(self, X: pd.DataFrame) -> None:
        self.model.check_inputs(X)
        self._range.check(X, "the model was discretised")

    def explain(self, x: np.ndarray, theta: np.ndarray) -> str:
        return self._range.breach(x[-1:]) or self.model.explain(x[:-1], theta)

    def values(self, x: np.ndarray, theta: np.ndarray, xp: Algebra = NUMBERS) -> np.ndarray:
        if xp.symbolic:
            self._range.constrain(x[:, -1:], xp)
            profiles = self.model.values(x[:, :-1], theta, xp)[..., self.columns]
            return xp.matmul(profiles, self._weights(x[:, -1], xp)[None, :, :, None])[..., 0]
        settings, rows = np.unique(x[:, :-1], axis=0, return_inverse=True)
        return self._read(self.model.values(settings, theta), rows.ravel(), x[:, -1])

    def sensitivities(self, x: np.ndarray, theta: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        settings, rows = np.unique(x[:, :-1], axis=0, return_inverse=True)
        values, slopes = self.model.sensitivities(settings, theta)
        return self._read(values, rows.ravel(), x[:, -1]), self._read(slopes, rows.ravel(), x[:, -1])

    @cached_property
    def _range(self) -> InputRanges:
        return InputRanges((self.axis,), self.grid[:1], self.grid[-1:])

    def _read(self, solved: np.ndarray, rows: np.ndarray, times: np.ndarray) -> np.ndarray:
        """From (draws, settings, the model's outputs, ...) to (draws, points, outputs, ...)."""
        weights = np.where(self._range.outside(times[:, None]), np.nan, self._weights(times))
        result = np.empty((len(solved), len(rows), len(self.outputs), *solved.shape[3:]))
        for setting in range(solved.shape[1]):
            profiles, own = solved[:, setting][:, self.columns], rows == setting
            result[:, own] = np.moveaxis(np.tensordot(weights[own], profiles, (1, 2)), 0, 1)
        return result

    @cached_property
    def _spline(self) -> tuple[np.ndarray, np.ndarray]:
        """The knots on [0, 1], and the grid's weights as coefficients of 1, u, u² and each (u − knot)₊³."""
        knots = (self.grid - self.grid[0]) / np.ptp(self.grid)
        cubic, *lower = CubicSpline(knots, np.eye(len(knots))).c
        return knots[:-1], np.vstack([*(c[:1] for c in lower[::-1]), np.diff(cubic, axis=0, prepend=0)])

    def _weights(self, times: np.ndarray, xp: Algebra = NUMBERS) -> np.ndarray:
        """(points, grid)"""
        knots, coefficients = self._spline
        u = xp.named("profile_position", (times[:, None] - self.grid[0]) / np.ptp(self.grid))
        past = (u - knots + xp.abs(u - knots)) / 2
        powers = xp.named("profile_power", np.hstack([np.ones(u.shape), u, u**2, past**3]))
        return xp.named("profile_weight", xp.matmul(powers, coefficients))

    def _report(self) -> list[str | pd.DataFrame]:
        return [
            f"EquationModel: {', '.join(self.inputs)} → {', '.join(self.outputs)}",
            f"Profiles on {len(self.grid)} points of {self.axis}, with the parameters "
            f"{', '.join(self.parameters)}",
        ]
