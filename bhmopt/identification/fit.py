"""`identify`: from a system and its logs to a hybrid system."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from tqdm.auto import tqdm

from bhmopt.checks import by_name, whole_number
from bhmopt.dynamics.model import column_names
from bhmopt.dynamics.system import System
from bhmopt.errors import DataError, ModelError, listing
from bhmopt.filtering.initial import InitialStates
from bhmopt.filtering.timeline import Timeline, lay_out
from bhmopt.identification.dead_times import with_dead_times
from bhmopt.identification.discrepancy_fit import fit_discrepancy
from bhmopt.identification.findings import fit_report
from bhmopt.identification.first_readings import refuse_late_start
from bhmopt.identification.laplace import Laplace
from bhmopt.identification.past_log import PastLog
from bhmopt.identification.scales import input_ranges
from bhmopt.identification.search import checked
from bhmopt.identification.stages import Stages
from bhmopt.identification.structure import doubtful_states
from bhmopt.identification.system import HybridSystem, Relearning
from bhmopt.inference.priors import Prior, read_prior
from bhmopt.inference.saved_priors import plain_prior, restored_prior
from bhmopt.storage import Caching, stored


def identify(
    system: System,
    log: Any,
    *,
    priors: Mapping[str, Any] | None = None,
    initial: Mapping[str, Any] | None = None,
    start: Any = None,
    discrepancy: bool | str | Sequence[str] = True,
    time: Any = None,
    runs: Any = None,
    robust: bool = True,
    detection_limits: Mapping[str, tuple[float | None, float | None]] | None = None,
    seed: int = 0,
) -> HybridSystem:
    """Learn a system's parameters, the error in its rates, how its runs differ, and its noise, from a log.

    Args:
        log: A table with the inputs, which act until the next row; the measurements, NaN where not sampled;
            and any parameters that were recorded.
        priors: For each parameter to learn, `(low, high)` or a `scipy.stats` or PyMC distribution.
        initial: A state's start in each run: a number, `(low, high)`, a distribution or a column of `log`.
            By default a measured state starts near its first reading, and a hidden one is learned.
        start: The time on each run's clock at which `initial` holds. By default, that of its first row.
        discrepancy: By default every rate and every learned parameter may be wrong. A list of parameters or
            states confines the error to them, and `False` gives the plain fit with white sensor noise.
        time: The column of time stamps, which may be uneven or repeated. Numbers are in the unit of `dt`. By
            default dates, a column called time, or else a row every `dt`.
        runs: The column that tells runs apart, or a label for each row.
        robust: Whether wild readings and loggers' codes are ignored, in the fit and in its predictions.
        detection_limits: A sensor's `(low, high)`, with None for no limit. A reading at or beyond one says
            only that the value lies beyond it. A cell such as "<0.2" says the same.
    """
    if not isinstance(system, System):
        raise ModelError(f"identify needs a bo.System, not {type(system).__name__}.")
    seed = whole_number(seed, "seed", least=0)
    learned = _read_priors(system, priors)
    names, varying = _doubtful(system, discrepancy, learned)
    starts = _read_initial(system, initial, learned).updated(system, None, start)
    timeline = _read_timeline(
        system, log, learned, starts, time=time, runs=runs, detection_limits=detection_limits
    )
    saved = _saveable({} if priors is None else priors)
    limits = {name: tuple(ends) for name, ends in (detection_limits or {}).items()}
    recipe = Identification(
        PastLog.of(timeline.log), saved, starts, tuple(names), tuple(varying), seed, bool(robust), limits
    )
    given = (getattr(option, "name", option) for option in (time, runs))
    return recipe.fit(system, timeline, learned, *(name if isinstance(name, str) else None for name in given))


@stored("Identification", "log priors initial doubtful varying seed robust detection_limits")
@dataclass(frozen=True, eq=False)
class Identification(Relearning, Caching):
    """What `identify` was given."""

    log: PastLog
    #: As plain data, or None for a prior that a file cannot hold.
    priors: dict[str, Any]
    initial: InitialStates
    #: The states and parameters that get every kind of error, and those that get a repeatable one.
    doubtful: tuple[str, ...]
    varying: tuple[str, ...]
    seed: int
    robust: bool
    detection_limits: dict[str, Any]

    def limits_in(self, log: Any) -> dict[str, Any]:
        return {name: ends for name, ends in self.detection_limits.items() if name in column_names(log)}

    def fit(
        self, system: System, timeline: Timeline, priors: dict[str, Prior], time: str | None, runs: str | None
    ) -> HybridSystem:
        vars(self)["_read_priors"] = priors  # for `with_log`, until the model is saved
        if timeline.rows.used[timeline.points[timeline.log.time > 0]].sum() < 2:
            raise DataError(
                f"log has fewer than two readings of {listing(system.measurements)} after the first rows "
                "of its runs, so it shows nothing of the dynamics. Check runs=, or add data."
            )
        with tqdm(desc="Identifying", unit=" steps", disable=None, leave=False, delay=2) as bar:
            stages = Stages(system, timeline, priors, self.initial, bar.update, self.robust)
            if self.doubtful:
                stages.refuse_oversize(self.doubtful, self.varying)
            stages = with_dead_times(stages)
            first = stages.first()
            plain = stages.plain(first)
            if self.doubtful:
                hybrid = stages.following(first, self.doubtful, self.varying)
                posterior, coefficients, uncertainty, left_out = fit_discrepancy(
                    hybrid, first, plain, bar.update
                )
            else:
                posterior, left_out = Laplace(checked(plain)), None
                coefficients, uncertainty = plain.trial.filtered.coefficients, posterior.uncertainty()
            # An unstable plant may have no finite free run.
            best = (
                Laplace(stages.least_squares(plain)) if priors and np.isfinite(plain.objective) else posterior
            )
            draws = posterior.draws(self.seed)
            return HybridSystem(
                posterior.mode.posterior.equations,
                coefficients,
                uncertainty,
                draws,
                fit_report(posterior, left_out, plain, best, draws, stages.timeline),
                input_ranges(stages.system, stages.timeline),
                timeline.log.period,
                time,
                runs,
                self,
            )

    def with_log(
        self, model: HybridSystem, log: Any, time: Any, runs: Any, start: Any, priors: Any
    ) -> HybridSystem:
        system = model.physics.with_knots({})
        given = by_name({} if priors is None else priors, "priors", self.priors)
        learned = dict(vars(self).get("_read_priors", {}))
        for name, saved in self.priors.items():
            if name in given or (name not in learned and saved is not None):
                learned[name] = read_prior(name, given[name] if name in given else restored_prior(saved))
        if lost := [name for name in self.priors if name not in learned]:
            raise ModelError(
                f"This model was saved without the prior of {listing(lost)}, since a file holds only ranges "
                "and SciPy's named distributions. Give it again: update(log, priors=...)."
            )
        learned = {name: learned[name] for name in self.priors}
        starts = self.initial.updated(system, None, start)
        limits = self.limits_in(log)
        new = _read_timeline(system, log, learned, starts, time=time, runs=runs, detection_limits=limits)
        joined = self.log.joined(new.log, system)
        recipe = replace(self, log=PastLog.of(joined), priors=self.priors | _saveable(given))
        return recipe.fit(system, lay_out(system, joined, [*learned]), learned, model.time, model.runs)


def _saveable(priors: Mapping[str, Any]) -> dict[str, Any]:
    saved = {}
    for name, prior in by_name(priors, "priors").items():
        try:
            saved[name] = plain_prior(prior)
        except TypeError:
            saved[name] = None
    return saved


def _read_timeline(
    system: System, log: Any, priors: Mapping[str, Prior], starts: InitialStates, **options: Any
) -> Timeline:
    timeline = starts.read(system, log, learned=[*priors], **options)
    absent = [name for name in system.measurements if name not in column_names(log)]
    if absent and (system.measurements != tuple(system.states) or len(absent) == len(system.measurements)):
        raise DataError(f"log lacks the measurement {listing(absent)}. It has {listing(column_names(log))}.")
    refuse_late_start(system, timeline, starts, priors)
    return timeline


def _read_priors(system: System, priors: Mapping[str, Any] | None) -> dict[str, Prior]:
    given = by_name({} if priors is None else priors, "priors")
    if unknown := [name for name in given if name not in system.parameters]:
        raise ModelError(
            f"priors names {listing(unknown)}, but the system's parameters are {listing(system.parameters)}. "
            "Declare it in parameters=, or describe a state's start in initial=."
        )
    _refuse_idle(system, [name for name in given if name not in system.lags], "priors")
    return {name: read_prior(name, prior) for name, prior in given.items()}


def _refuse_idle(system: System, names: Sequence[str], role: str) -> None:
    formulas = (system.formula, system.equations, system.measurement_formula)
    used = {*system.states, *(name for formula in formulas for name in formula.arguments)}
    if idle := [name for name in names if name not in used]:
        raise ModelError(
            f"{role} names {listing(idle)}, which no equation or measurement of the system uses."
        )


def _doubtful(system: System, discrepancy: Any, learned: Mapping[str, Prior]) -> tuple[list[str], list[str]]:
    """The states and parameters that get every kind of error, and those that get a repeatable one."""
    if isinstance(discrepancy, bool | np.bool_):
        return (doubtful_states(system), list(learned)) if discrepancy else ([], [])
    names = [discrepancy] if isinstance(discrepancy, str) else discrepancy
    known = [*system.states, *system.parameters]
    if not isinstance(names, list | tuple | set) or any(str(name).strip() not in known for name in names):
        raise ModelError(
            f"discrepancy must be True, False or a list from {listing(known)}, not {discrepancy!r}."
        )
    names = [name for name in known if name in [str(each).strip() for each in names]]
    _refuse_idle(system, names, "discrepancy")
    if zero := [name for name in names if system.parameters.get(name) == 0 and name not in learned]:
        raise ModelError(f"discrepancy names {listing(zero)}, which is 0. Give it a prior, to set its size.")
    return names, []


def _read_initial(
    system: System, initial: Mapping[str, Any] | None, learned: Mapping[str, Prior]
) -> InitialStates:
    given = by_name({} if initial is None else initial, "initial")
    for name, start in given.items():
        if isinstance(start, str) and start.strip() in learned:
            raise ModelError(
                f"initial[{name!r}] is {start!r}, which has a prior. Give the distribution itself, or leave "
                f"{name!r} out of initial= to learn its start."
            )
    return InitialStates.unknown(len(system.states)).updated(system, given)
