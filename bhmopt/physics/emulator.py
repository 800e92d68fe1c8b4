"""A glass box that stands in for a simulator, and knows how far off it may be."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import pandas as pd

from bhmopt.checks import by_name, finite_vector
from bhmopt.data.tables import numeric_table
from bhmopt.display import Report
from bhmopt.errors import DataError
from bhmopt.expressions import NUMBERS, Algebra
from bhmopt.physics.base import GlassBox
from bhmopt.physics.emulator_process import EmulatedOutput, EmulatorError
from bhmopt.physics.ranges import InputRanges
from bhmopt.storage import UNSAVED, Caching, Immutable, Saveable, stored

_BATCH_ENTRIES = 500_000  # of the draws' correlations with the runs: 4 MB
_FOCUS_DRAWS = 32  # average a variance to about a fifth, which is as well as it is known


@stored("Emulator", "input_ranges parameter_ranges outputs returned points results processes focus failure")
@dataclass(frozen=True, repr=False, eq=False)
class Emulator(GlassBox, Report, Saveable, Immutable, Caching):
    """A Gaussian process through a simulator's runs. `bo.emulate` makes one, and `bo.calibrate` takes it."""

    input_ranges: InputRanges
    parameter_ranges: InputRanges
    outputs: tuple[str, ...]
    #: Their names in the simulator's own result, where a bare number has the name "".
    returned: tuple[str, ...]
    #: Each run's inputs and parameters, and its outputs, which are NaN where it failed.
    points: np.ndarray
    results: np.ndarray
    processes: tuple[EmulatedOutput, ...]
    #: The parameter sets over which the error is averaged: after calibration, posterior draws.
    focus: np.ndarray
    #: Why the first failed run failed.
    failure: str
    #: What makes more runs.
    simulator: Any = field(default=None, metadata=UNSAVED)
    is_exact = False

    @property
    def inputs(self) -> tuple[str, ...]:
        return self.input_ranges.names

    @property
    def parameters(self) -> tuple[str, ...]:
        return self.parameter_ranges.names

    def parameter_limits(self) -> InputRanges:
        return self.parameter_ranges

    @property
    def runs(self) -> pd.DataFrame:
        """Every run so far: its inputs, parameters and outputs, with NaN where it failed."""
        columns = [*self.inputs, *self.parameters, *self.outputs]
        return pd.DataFrame(np.hstack([self.points, self.results]), columns=columns)

    def solve(self, X: Any, parameters: Mapping[str, float]) -> pd.DataFrame:
        """The emulated outputs at each row of `X`."""
        table = numeric_table(X, "X", columns=self.inputs)
        theta = finite_vector(
            by_name(parameters, "parameters", self.parameters), self.parameters, "parameters"
        )
        self.check_inputs(table)
        if breach := self.parameter_ranges.breach(theta):
            raise DataError(f"The parameter {breach}, the range over which the simulator was emulated.")
        return pd.DataFrame(self.values(table.to_numpy(), theta[None])[0], table.index, list(self.outputs))

    def called(self, name: str) -> Self:
        return replace(self, outputs=(name,)) if self.returned == ("",) and self.outputs != (name,) else self

    def focused(self, theta: np.ndarray) -> Self:
        return replace(self, focus=theta[np.unique(np.linspace(0, len(theta) - 1, _FOCUS_DRAWS, dtype=int))])

    def check_inputs(self, X: pd.DataFrame) -> None:
        self.input_ranges.check(X, "the simulator was emulated")

    def explain(self, x: np.ndarray, theta: np.ndarray) -> str:
        breach = self.input_ranges.breach(x) or self.parameter_ranges.breach(theta)
        return f"{breach}, the range over which the simulator was emulated" if breach else "it overflows"

    def values(self, x: np.ndarray, theta: np.ndarray, xp: Algebra = NUMBERS) -> np.ndarray:
        u, v = self.input_ranges.scaled(x), self.parameter_ranges.scaled(theta)
        if xp.symbolic:
            self.input_ranges.constrain(x, xp)
            return np.dstack([process.values(u, v, xp) for process in self.processes])
        parts = [
            np.dstack([process.values(u, own) for process in self.processes]) for own in self._batches(v)
        ]
        return np.where(self._outside(x, theta), np.nan, np.concatenate(parts))

    def sensitivities(self, x: np.ndarray, theta: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        ranges, u = self.parameter_ranges, self.input_ranges.scaled(x)
        parts = [
            [np.stack(each, axis=2) for each in zip(*(p.slopes(u, own) for p in self.processes), strict=True)]
            for own in self._batches(ranges.scaled(theta))
        ]
        values, slopes = map(np.concatenate, zip(*parts, strict=True))
        return np.where(self._outside(x, theta), np.nan, values), slopes / (ranges.upper - ranges.lower)

    def error_covariance(self, x: np.ndarray, output: str, *, relative: bool = False) -> np.ndarray:
        process = self.processes[self.outputs.index(output)]
        u = self.input_ranges.scaled(x)
        sizes = np.sqrt(np.mean(process.values(u, self.parameter_ranges.scaled(self.focus)) ** 2, axis=0))
        return self.error_in_groups(x[None], sizes[None], output, relative=relative)[0, 0]

    def error_in_groups(
        self, x: np.ndarray, values: np.ndarray, output: str, xp: Algebra = NUMBERS, *, relative: bool = False
    ) -> np.ndarray:
        error = self._errors[self.outputs.index(output)]
        covariance = xp.named("emulator_covariance", error.covariance(self.input_ranges.scaled(x), xp))
        if error.output.logarithmic == relative:
            return covariance[None]
        values = values.reshape(-1, *x.shape[:2])
        # A relative error levels off at 1, since the mean of a positive output grows as its exponential.
        scales = (values**2 + np.diagonal(covariance, axis1=1, axis2=2)) ** -0.5 if relative else values
        return covariance * scales[..., None] * scales[..., None, :]

    @cached_property
    def _errors(self) -> list[EmulatorError]:
        return [process.error(self.parameter_ranges.scaled(self.focus)) for process in self.processes]

    def _batches(self, theta: np.ndarray) -> list[np.ndarray]:
        return np.array_split(theta, 1 + len(theta) * len(self.points) // _BATCH_ENTRIES)

    def _outside(self, x: np.ndarray, theta: np.ndarray) -> np.ndarray:
        draws = self.parameter_ranges.outside(theta).any(axis=1)
        return np.logical_or.outer(draws, self.input_ranges.outside(x).any(axis=1))[..., None]

    def summary(self) -> str:
        failed = int(np.isnan(self.results).any(axis=1).sum())
        text = f"The emulator rests on {len(self.points):,} runs of the simulator"
        return f"{text}, of which {failed:,} failed ({self.failure})." if failed else f"{text}."

    def _report(self) -> list[str | pd.DataFrame]:
        settings = self.points[:: -(-len(self.points) // 50), : len(self.inputs)]
        x = (settings + np.roll(settings, 1, axis=0)) / 2
        errors = [np.sqrt(np.diag(self.error_covariance(x, name)).mean()) for name in self.outputs]
        table = {"sd of the runs": np.nanstd(self.results, axis=0), "typical error": errors}
        return [
            f"Emulator: {', '.join(self.inputs)} → {', '.join(self.outputs)}, with the parameters "
            f"{', '.join(self.parameters)}",
            self.summary(),
            pd.DataFrame(table, index=list(self.outputs)),
        ]
