"""The user's tables and what is known of them, checked and put on the scales that the models use."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from bhmopt.calibration.posterior.likelihood import Observations
from bhmopt.data.cells import logger_codes
from bhmopt.data.dataset import Dataset
from bhmopt.data.tables import positive_outputs
from bhmopt.errors import DataError, ModelError, listing
from bhmopt.numerics.quadrature import spread_points
from bhmopt.predictors.signature import Signature

# Enough to tell sets of hyperparameters apart in a few inputs, at less cost than one step of their sampler.
_PROBES = 64


@dataclass(frozen=True, eq=False)
class Readings:
    """A `Dataset` as the GP and the glass box see it. Every array has a row for each row of `tables`."""

    tables: Dataset
    signature: Signature
    #: The inputs, with a column for each level of a categorical one, and the range of each such column.
    x: np.ndarray
    bounds: np.ndarray
    #: (rows, outputs): logarithms for positive outputs, and NaN where there is no reading to use.
    y: np.ndarray
    #: Whether wild values are to be left out.
    robust: bool = True
    #: For each of `y`, the share of a plain reading that it is worth for the response, and for the noise.
    weights: Any = 1.0
    freedom: Any = 1.0

    @classmethod
    def of(
        cls,
        X: Any,
        Y: Any,
        *,
        runs: Any = None,
        input_bounds: Mapping[str, Any] | None = None,
        needs_ranges: bool = True,
        noise_sd: Any = None,
        positive: bool | str | Sequence[str] = False,
        units: Mapping[str, Any] | None = None,
        robust: bool = True,
        detection_limits: Any = None,
    ) -> "Readings":
        tables = Dataset.of(
            X,
            Y,
            runs=runs,
            noise_sd=noise_sd,
            allow_missing_outputs=True,
            allow_censored=True,
            detection_limits=detection_limits,
        )
        x, y = tables.x, tables.y
        codes = np.apply_along_axis(logger_codes, 0, y) & (tables.censored == 0) & robust
        if len(unseen := y.columns[(y.isna() | codes | (tables.censored != 0)).all()]):
            raise DataError(
                f"Every reading of {listing(unseen)} is beyond a detection limit. Drop the column."
            )
        logged = positive_outputs(positive, y.mask(codes))
        signature = Signature.of(x, list(y), log_outputs=logged, units=units, levels=tables.levels)
        bounds = _ranges(x, signature, input_bounds, needs_ranges)
        return cls(
            tables,
            signature,
            signature.with_indicators(x.to_numpy()),
            bounds,
            signature.linked(y.mask(codes)),
            robust,
        )

    @property
    def runs(self) -> np.ndarray:
        return self.tables.run

    @property
    def times(self) -> np.ndarray:
        """In spans of the data, up to 0 at the latest row. With no times, all are 0."""
        elapsed = self.tables.time
        return np.zeros(len(self.x)) if elapsed is None else (elapsed - elapsed.max()) / time_span(elapsed)

    @property
    def run_labels(self) -> tuple[str, ...]:
        return self.tables.labels

    @property
    def noise_sd(self) -> np.ndarray:
        return self.tables.noise_sd

    @property
    def spans(self) -> np.ndarray:
        return self.bounds[1] - self.bounds[0]

    @property
    def known(self) -> list[float | None]:
        """Each output's typical noise, if it is known: the root mean square over its readings."""
        squares = [sd[~np.isnan(y)] ** 2 for sd, y in zip(self.noise_sd.T, self.y.T, strict=True)]
        return [None if np.isnan(own).any() else math.sqrt(own.mean()) for own in squares]

    @property
    def left_out(self) -> np.ndarray:
        """Which entries of Y hold a number, but no reading to use."""
        return self.tables.y.notna().to_numpy() & np.isnan(self.y)

    def without(self, left_out: np.ndarray) -> "Readings":
        return replace(self, y=np.where(left_out, np.nan, self.y))

    def merged(self) -> tuple[np.ndarray, np.ndarray, list[Observations]]:
        """A row for each distinct setting (inputs, run and time), each row's setting, and the data there."""
        _, first, setting = np.unique(np.column_stack([self.x, self.runs, self.times]), True, True, axis=0)
        data = []
        for j, typical in enumerate(self.known):
            weights = np.broadcast_to(self.weights, self.y.shape)[:, j]
            weights = weights * (typical / self.noise_sd[:, j]) ** 2 if typical else weights
            log = bool(self.signature.logarithmic[j])
            own = Observations.of(self.x[first], setting.ravel(), self.y[:, j], weights, log)
            seen = ~np.isnan(self.y[:, j])
            freedom = pd.Series(np.broadcast_to(self.freedom, self.y.shape)[seen, j])
            data.append(
                replace(own, readings=own.readings * freedom.groupby(setting.ravel()[seen]).mean().to_numpy())
            )
        return first, setting.ravel(), data

    def probes(self) -> np.ndarray:
        """Inputs where the model may be used: over their ranges, a little beyond, and among the data."""
        low, high = (
            np.minimum(self.bounds[0], self.x.min(axis=0)),
            np.maximum(self.bounds[1], self.x.max(axis=0)),
        )
        cube = spread_points(_PROBES, len(low))
        distinct = np.unique(self.x, axis=0)
        rows = distinct[(spread_points(_PROBES, 1)[:, 0] * len(distinct)).astype(int)]
        spread = low + (high - low) * (1.2 * cube - 0.1)
        near = rows + 0.1 * np.ptp(self.x, axis=0) * (cube - 0.5)
        numeric = np.array([level is None for *_, level in self.signature.indicator_columns])
        return np.where(numeric, np.where(np.arange(_PROBES)[:, None] % 3, spread, near), rows)


def time_span(times: np.ndarray) -> float:
    """How long the data last. A stray early or late row must not make the others look like one moment."""
    quartiles = np.quantile(np.unique(times), [0.25, 0.75])
    return float(min(np.ptp(times), 4 * np.ptp(quartiles))) or np.inf


def _ranges(x: pd.DataFrame, signature: Signature, input_bounds: Any, needed: bool) -> np.ndarray:
    """The low and high end of each input's declared bounds or, where it has none, of its data."""
    if not isinstance(input_bounds, Mapping | None):
        raise ModelError('input_bounds must give (low, high) by input name, such as {"T": (300, 400)}.')
    ranges = dict(signature.data_bounds)
    for name, bounds in (input_bounds or {}).items():
        if name not in ranges:
            raise ModelError(f"input_bounds names {name!r}, but X has the columns {listing(ranges)}.")
        if name in signature.levels:
            raise ModelError(f"input_bounds names {name!r}, which is categorical and has no range.")
        try:
            low, high = map(float, bounds)
        except (TypeError, ValueError):
            low = high = math.nan
        if not 0 < high - low < math.inf:
            raise ModelError(
                f"input_bounds of {name!r} must be finite (low, high), low first, not {bounds!r}."
            )
        ranges[name] = low, high
    ranges |= dict.fromkeys(signature.levels, (0.0, 1.0))
    constant = [name for name, (low, high) in ranges.items() if high - low <= 1e-12 * x[name].abs().max()]
    if constant and needed:
        raise DataError(
            f"Column {listing(constant)} of X is constant, so the data cannot show how far from that "
            "value the model holds. Give its range in input_bounds, or drop the column."
        )
    ranges |= {name: (ranges[name][0], ranges[name][0] + abs(ranges[name][0]) + 1) for name in constant}
    return np.array([ranges[signature.inputs[position]] for _, position, _ in signature.indicator_columns]).T
