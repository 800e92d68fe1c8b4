"""What `bo.identify` returns."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
import pandas as pd

from bhmopt.checks import whole_number
from bhmopt.display import Report
from bhmopt.dynamics.hybrid.equations import Coefficients, HybridEquations
from bhmopt.dynamics.hybrid.filtering import FilterPass
from bhmopt.dynamics.hybrid.forecast import as_prediction, forecast
from bhmopt.dynamics.hybrid.initial import InitialStates
from bhmopt.dynamics.hybrid.running import running_noise, running_system
from bhmopt.dynamics.hybrid.timeline import Timeline, read_timeline
from bhmopt.dynamics.hybrid.wild import GATE, lone_surprises, wild_starts
from bhmopt.dynamics.model import column_names
from bhmopt.dynamics.noise import NoiseModel
from bhmopt.dynamics.system import System
from bhmopt.errors import DataError, FitError
from bhmopt.predictors.assessment.report import FitReport
from bhmopt.predictors.prediction import Prediction
from bhmopt.storage import Saveable, stored
from bhmopt.tables import listing


@stored("HybridSystem", "equations coefficients factor leading samples findings period time runs")
@dataclass(frozen=True, repr=False, eq=False)
class HybridSystem(Report, Saveable):
    """A system with its parameters, the error in its rates and its noise, as `bo.identify` learns them."""

    equations: HybridEquations
    #: The posterior's mode.
    coefficients: Coefficients
    #: A square root of the posterior covariance of the parameters, the weights and the mean start, with its
    #: columns in the order of their effect. The first few, times `leading`, stand for all in a controller.
    factor: np.ndarray
    leading: np.ndarray
    samples: np.ndarray
    findings: FitReport
    #: The usual interval of the log, and its columns of times and runs.
    period: float
    time: str | None
    runs: str | None

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self

    @property
    def physics(self) -> System:
        """The system as it was given."""
        return self.equations.physics

    @cached_property
    def system(self) -> System:
        """The learned model. What a controller goes on estimating is a parameter, with the default 0."""
        directions = self.factor[:, : len(self.leading)] * self.leading
        return running_system(self.equations, self.coefficients, directions)

    @cached_property
    def noise(self) -> NoiseModel:
        """The sensors' noise, and how the estimated parameters of `system` vary."""
        return running_noise(self.equations, self.coefficients, self.factor, len(self.leading), self.period)

    @property
    def draws(self) -> pd.DataFrame:
        """One equally weighted posterior draw of the learned parameters a row."""
        return pd.DataFrame(self.samples, columns=list(self.equations.learned), copy=True)

    def report(self) -> FitReport:
        """What the log says about the model: findings, the plain least-squares fit, and the wild rows."""
        return self.findings

    def predict(
        self,
        log: Any,
        *,
        warm_up: int = 1,
        steps: int | None = None,
        states: bool = False,
        noise: bool = True,
        initial: Mapping[str, Any] | None = None,
        time: Any = None,
        runs: Any = None,
    ) -> Prediction:
        """The measurements at each row of `log`, in a free run after each run's first `warm_up` rows.

        Every run is taken to be a new one. The warm-up's rows hold the estimate given the readings so far.

        Args:
            steps: Predict each row from the readings up to this many rows before it. 0 gives the filter's
                estimates.
            states: Predict the states, measured or not, which have no sensor noise.
            noise: Whether the bands are those of a reading, or of the true value.
            initial: Other starts than those of the fit, given as to `bo.identify`.
            time, runs: As for `bo.identify`. By default its columns, where `log` has them.
        """
        warm_up = whole_number(warm_up, "warm_up", least=0)
        steps = None if steps is None else whole_number(steps, "steps", least=0)
        system, starts = self.physics, self.coefficients.initial.updated(self.physics, initial)
        timeline = self.read(log, starts, time=time, runs=runs)
        if (warm_up > 1 or steps is not None) and not timeline.rows.used.any():
            raise DataError(f"log has no reading of {listing(system.measurements)} to predict from.")
        rows = np.arange(len(timeline.points))
        first = np.searchsorted(timeline.log.run, timeline.log.run)
        if steps is None:
            timeline, origins = _without(timeline, timeline.points[rows - first >= warm_up]), rows
        else:
            origins = np.minimum(np.maximum(rows - steps, first + max(warm_up - 1, 0)), rows)
        filtered = self._filtered(timeline, starts)
        found = forecast(filtered, self._factor_for(starts), timeline.points[origins], timeline.points)

        n, order = len(system.states), np.argsort(timeline.log.rows)
        mean, learned, own = (part[order, :n] if states else part[order, n:] for part in found)
        index = timeline.log.table.index[order]
        for row in np.flatnonzero(~np.isfinite(mean + learned + own).all(axis=1))[:1]:
            raise FitError(
                f"The model has no finite prediction at row {index[row]} of log. If the plant is unstable, "
                "predict a few steps= ahead. Otherwise check the inputs and the start of that run."
            )
        table = pd.DataFrame(mean, index, list(system.states if states else system.measurements))
        sensors = np.zeros(n) if states else self.coefficients.sensor_sd**2
        return as_prediction(table, learned, own, sensors, noise and not states)

    def read(self, log: Any, starts: InitialStates, *, time: Any = None, runs: Any = None) -> Timeline:
        present = [*column_names(log), *map(str, getattr(getattr(log, "index", None), "names", ()))]
        time, runs = (
            own if given is None and own is not None and own.strip() in present else given
            for given, own in ((time, self.time), (runs, self.runs))
        )
        extra = starts.columns(self.physics, log)
        return read_timeline(
            self.physics, log, time=time, runs=runs, learned=self.equations.learned, extra=extra
        )

    def _factor_for(self, starts: InitialStates) -> np.ndarray:
        """The posterior's factor, without the learned starts that `starts` replaces."""
        factor = self.factor.copy()
        factor[-len(starts.kinds) :] *= np.array([[kind == "learned"] for kind in starts.kinds])
        return factor

    def _filtered(self, timeline: Timeline, starts: InitialStates) -> FilterPass:
        """A pass without wild readings, and with as many integration steps as this log needs."""
        timeline = timeline.with_rows(used=timeline.rows.used * ~wild_starts(timeline))
        start = starts.of_runs(self.physics, timeline, self.coefficients.spread)
        gated = FilterPass.of(self.equations, timeline, self.coefficients, start, GATE)
        timeline = timeline.with_rows(used=timeline.rows.used * ~lone_surprises(gated))
        return FilterPass.of(gated.accurate_equations()[0], timeline, self.coefficients, start)

    def _report(self) -> list[str | pd.DataFrame]:
        system, errors, found = self.physics, self.equations.errors, self.coefficients
        parts: list[str | pd.DataFrame] = [
            f"HybridSystem: {', '.join(system.inputs)} → {', '.join(system.states)} → "
            f"{', '.join(system.measurements)}"
        ]
        if self.equations.learned:
            parts.append(self.findings.parameters[["5%", "median", "95%"]])
        parts.append(pd.DataFrame({"sensor noise": found.sensor_sd}, list(system.measurements)))
        if errors.disturbed:
            columns = {"run offset": found.offset_sd, "disturbance": found.disturbance_sd}
            names = [
                f"log {name}" if relative else f"rate of {name}" if name in system.states else name
                for name, relative in zip(errors.targets[: errors.disturbed], errors.relative, strict=False)
            ]
            parts.append(pd.DataFrame(columns | {"lasting": found.disturbance_time}, names))
        return [*parts, *self.findings.findings]


def _without(timeline: Timeline, points: np.ndarray) -> Timeline:
    used = timeline.rows.used.copy()
    used[points] = 0
    return timeline.with_rows(used=used)
