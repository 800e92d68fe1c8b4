"""What `bo.identify` returns."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import compress
from typing import Any

import numpy as np
import pandas as pd

from bhmopt.checks import by_name, whole_number
from bhmopt.data.cells import label_text
from bhmopt.display import Report
from bhmopt.dynamics.model import column_names
from bhmopt.dynamics.noise import NoiseModel
from bhmopt.dynamics.system import System
from bhmopt.errors import DataError, FitError, LimitError, ModelError, listing
from bhmopt.filtering.equations import Coefficients, HybridEquations, Uncertainty
from bhmopt.filtering.forecast import as_prediction, forecast
from bhmopt.filtering.initial import InitialStates
from bhmopt.filtering.passes import FilterPass
from bhmopt.filtering.timeline import Timeline
from bhmopt.filtering.wild import GATE, without_wild
from bhmopt.identification.batch import build_batch
from bhmopt.identification.running import running_noise, running_system
from bhmopt.predictors.base import Predictor
from bhmopt.predictors.prediction import Prediction
from bhmopt.predictors.report import FitReport
from bhmopt.storage import Immutable, Saveable, stored

#: A batch's block holds a few dozen paths, and its covariance grows as the square of their length.
_MOST_STEPS = 500


class Relearning(ABC):
    """How a system was learned. The fitting code, which this package never imports, supplies the subclass."""

    robust: bool

    @abstractmethod
    def limits_in(self, log: Any) -> dict[str, Any]:
        """The detection limits of the sensors that `log` has."""

    @abstractmethod
    def with_log(self, model: Any, log: Any, time: Any, runs: Any, start: Any, priors: Any) -> "HybridSystem":
        """`model`, fitted to its own log and this one."""


@stored(
    "HybridSystem", "equations coefficients uncertainty samples findings input_ranges period time runs recipe"
)
@dataclass(frozen=True, repr=False, eq=False)
class HybridSystem(Report, Saveable, Immutable):
    """A system with its parameters, the error in its rates and its noise, as `bo.identify` learns them."""

    equations: HybridEquations
    #: The posterior's mode.
    coefficients: Coefficients
    uncertainty: Uncertainty
    samples: np.ndarray
    findings: FitReport
    #: The lowest and highest value that each input is expected to take.
    input_ranges: np.ndarray
    #: The usual interval of the log, and its columns of times and runs.
    period: float
    time: str | None
    runs: str | None
    recipe: Relearning | None = None

    @property
    def physics(self) -> System:
        """The system as it was given."""
        return self.equations.physics

    @cached_property
    def system(self) -> System:
        """The learned model. What a controller goes on estimating is a parameter, with the default 0."""
        return running_system(self.equations, self.coefficients, self.uncertainty.leading)

    @cached_property
    def noise(self) -> NoiseModel:
        """The sensors' noise, and how the estimated parameters of `system` vary."""
        noise = running_noise(self.equations, self.coefficients, self.uncertainty.leading, self.period)
        return replace(noise, readings=self.uncertainty.readings)

    def _for_limits(self, names: Iterable[str]) -> tuple[System, NoiseModel]:
        """`system` and `noise` for a controller that limits these `names`.

        Errors that no sensor sees leave the readings alone only to first order, and along the log. Elsewhere
        they would bend the model of the measured states, so they are kept only if a limit needs them.
        """
        physics, uncertainty = self.physics, self.uncertainty
        read = [
            physics.measured_states.get(name) for name in compress(physics.measurements, uncertainty.read)
        ]
        given = set(physics.parameters) - {*self.equations.learned, *self.equations.errors.targets}
        if uncertainty.leading_seen is None or set(names) - {*read, *physics.inputs, *given}:
            return self.system, self.noise
        seen = replace(self, uncertainty=replace(uncertainty, leading=uncertainty.leading_seen))
        hidden = [name not in read for name in physics.states]
        return seen.system, replace(seen.noise, unseen=np.where(hidden, uncertainty.unseen_variance, 0.0))

    @property
    def draws(self) -> pd.DataFrame:
        """One equally weighted posterior draw of the learned parameters a row."""
        return pd.DataFrame(self.samples, columns=list(self.equations.learned), copy=True)

    @property
    def suspect_rows(self) -> list[Any]:
        """The labels of the rows with a wild reading, which the fit ignored."""
        return self.findings.suspect_rows

    def report(self) -> FitReport:
        """What the log says about the model: findings, the plain least-squares fit, and the wild rows."""
        return self.findings

    def update(
        self,
        log: Any,
        *,
        time: Any = None,
        runs: Any = None,
        start: Any = None,
        priors: Mapping[str, Any] | None = None,
    ) -> "HybridSystem":
        """A new model, fitted to this one's runs and those of `log`. This one stays as it is.

        The runs of `log` are new ones. One that repeats an old run from its start, and goes on, replaces it.

        Args:
            time, runs, start: As for `bo.identify`. By default the fit's.
            priors: Priors to change.
        """
        if self.recipe is None:
            raise ModelError(
                "This model was saved by bhmopt 0.2, which kept neither its log nor its priors. Fit all runs "
                "with bo.identify, whose models can be updated."
            )
        time, runs = self._columns(log, time, runs)
        return self.recipe.with_log(self, log, time, runs, start, priors)

    def predict(
        self,
        log: Any,
        *,
        warm_up: int = 1,
        steps: int | None = None,
        states: bool = False,
        noise: bool = True,
        initial: Mapping[str, Any] | None = None,
        start: Any = None,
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
            initial, start: Other starts than those of the fit, given as to `bo.identify`.
            time, runs: As for `bo.identify`. By default its columns, where `log` has them.
        """
        warm_up = whole_number(warm_up, "warm_up", least=0)
        steps = None if steps is None else whole_number(steps, "steps", least=0)
        system, starts = self.physics, self.coefficients.initial.updated(self.physics, initial, start)
        timeline = self._read(log, starts, time=time, runs=runs)
        if (warm_up > 1 or steps is not None) and not timeline.rows.used.any():
            raise DataError(f"log has no reading of {listing(system.measurements)} to predict from.")
        rows = np.arange(len(timeline.points))
        first = np.searchsorted(timeline.log.run, timeline.log.run)
        if steps is None:
            later = np.zeros(timeline.rows.used.shape, dtype=bool)
            np.put_along_axis(later, timeline.sampled[rows - first >= warm_up], True, axis=0)
            timeline = timeline.without(later)
            origins = rows
        else:
            origins = np.minimum(np.maximum(rows - steps, first + max(warm_up - 1, 0)), rows)
        filtered = self._filtered(timeline, starts)
        n, order = len(system.states), timeline.log.order
        # A late sensor's column is predicted at the time of its sample.
        wanted = timeline.points[:, None].repeat(n, axis=1) if states else timeline.sampled
        targets, group = np.unique(wanted, axis=1, return_inverse=True)
        last = np.broadcast_to(targets.reshape(-1, 1), (targets.size, len(system.measurements)))
        if steps is not None:
            last = timeline.sampled[origins].repeat(targets.shape[1], axis=0)
        found = forecast(filtered, self.uncertainty.given(starts), last, targets.ravel())
        columns = np.arange(len(group)) + (0 if states else n)
        mean, learned, own = (part.reshape(*targets.shape, -1)[order][:, group, columns] for part in found)
        index = timeline.log.index
        for row in np.flatnonzero(~np.isfinite(mean + learned + own).all(axis=1))[:1]:
            raise FitError(
                f"The model has no finite prediction at row {index[row]} of log. If the plant is unstable, "
                "predict a few steps= ahead. Otherwise check the inputs and the start of that run."
            )
        table = pd.DataFrame(mean, index, list(system.states if states else system.measurements))
        sensors = np.zeros(n) if states else self.coefficients.sensor_sd**2
        read = timeline.log
        labels = np.array([label_text(label) for label in read.labels])[read.run]
        given = read.table.assign(run=labels, time=read.time).iloc[order].set_axis(index)
        return as_prediction(given, table, learned, own, sensors, noise and not states)

    def batch(
        self,
        steps: int,
        *,
        outputs: str | Sequence[str] | None = None,
        at: Iterable[int] | None = None,
        initial: Mapping[str, Any] | None = None,
        parameters: Mapping[str, float] | None = None,
    ) -> Predictor:
        """A new run of `steps` steps as a predictor, for `bo.UncertainBlock`.

        Its inputs are each input in each step, as "Q1[0]", and any column that a state starts from. Its
        outputs, as "TH[5]", are jointly normal.

        Args:
            outputs: States, or measurements with their noise. By default, every state.
            at: The steps after which they are wanted. By default, every step.
            initial: Other starts than those of the fit. A name that is no parameter becomes an input.
            parameters: Values of the parameters that are not learned.
        """
        steps, physics = whole_number(steps, "steps", least=1), self.physics
        if steps > _MOST_STEPS:
            raise LimitError(
                f"A batch has at most {_MOST_STEPS} steps. Identify with a longer dt, or take fewer."
            )
        known = dict.fromkeys([*physics.states, *physics.measurements])
        names = list(
            physics.states if outputs is None else [outputs] if isinstance(outputs, str) else outputs
        )
        if not names or any(name not in known for name in names):
            raise ModelError(f"outputs must be names from {listing(known)}, not {outputs!r}.")
        times = (
            range(1, steps + 1) if at is None else np.atleast_1d(at if np.isscalar(at) else list(at)).tolist()
        )
        times = sorted({whole_number(step, "Each step in at", least=1, most=steps) for step in times})
        if not times:
            raise ModelError("at must hold at least one step.")
        free = [
            name
            for name in physics.parameters
            if name not in (*self.equations.learned, *physics.paths, *physics.taps)
        ]
        physics = physics.with_parameters(
            by_name({} if parameters is None else parameters, "parameters", free)
        )
        starts = self.coefficients.initial.updated(physics, initial)
        equations = replace(self.equations, physics=physics)
        coefficients = replace(self.coefficients, initial=starts)
        wanted = [(name, step) for name in dict.fromkeys(names) for step in times]
        return build_batch(
            equations, coefficients, self.uncertainty.given(starts), self.input_ranges, wanted, steps
        )

    def _columns(self, log: Any, time: Any, runs: Any) -> list[Any]:
        """`time` and `runs`, which are by default the fit's columns where `log` has them."""
        present = [*column_names(log), *map(str, getattr(getattr(log, "index", None), "names", ()))]
        return [
            own if given is None and own is not None and own.strip() in present else given
            for given, own in ((time, self.time), (runs, self.runs))
        ]

    def _read(self, log: Any, starts: InitialStates, *, time: Any = None, runs: Any = None) -> Timeline:
        time, runs = self._columns(log, time, runs)
        limits = None if self.recipe is None else self.recipe.limits_in(log)
        learned = self.equations.learned
        return starts.read(self.physics, log, learned=learned, time=time, runs=runs, detection_limits=limits)

    def _filtered(self, timeline: Timeline, starts: InitialStates) -> FilterPass:
        """A pass without wild readings, and with as many integration steps as this log needs."""

        def filtered(rows: Timeline, gate: float = np.inf, equations: Any = self.equations) -> FilterPass:
            start = starts.of_runs(self.physics, rows, self.coefficients.spread)
            return FilterPass.of(equations, rows, self.coefficients, start, gate)

        if self.recipe is None or self.recipe.robust:
            timeline = without_wild(timeline, lambda rows: filtered(rows, GATE))
        coarse = filtered(timeline)
        equations = coarse.accurate_equations()[0]
        return coarse if equations is self.equations else filtered(timeline, equations=equations)

    def _report(self) -> list[str | pd.DataFrame]:
        system, errors, found = self.physics, self.equations.errors, self.coefficients
        parts: list[str | pd.DataFrame] = [
            "HybridSystem: "
            + " → ".join(
                ", ".join(names) for names in (system.inputs, system.states, system.measurements) if names
            )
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
