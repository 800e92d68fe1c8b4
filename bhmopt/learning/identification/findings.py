"""The fit report of an identified system."""

from collections.abc import Iterable, Iterator

import numpy as np
import pandas as pd

from bhmopt.dynamics.hybrid.timeline import Timeline
from bhmopt.learning.identification.laplace import Laplace
from bhmopt.learning.identification.search import Mode
from bhmopt.predictors.assessment.parameters import Estimates, PriorRanges, suspect_finding
from bhmopt.predictors.assessment.report import FitReport
from bhmopt.tables import listing

#: An input follows the readings if they explain all but this share of what its own past leaves unexplained.
_FEEDBACK = 0.02
_LAGS = 3
#: Three runs are the fewest from which their spread can be told from the model's own error.
_FEW_RUNS = 3
#: A search that could still gain this much log density may be two standard deviations from the mode.
_UNSETTLED = 2.0


def fit_report(
    mode: Mode, best: Laplace, draws: np.ndarray, whole: Timeline, more: Iterable[str]
) -> FitReport:
    """`mode` is the model's own fit, and `best` the least-squares fit of the physics alone."""
    posterior = mode.posterior
    wild = whole.rows.used != posterior.timeline.rows.used
    wild = np.take_along_axis(wild, whole.sampled, axis=0).any(axis=1)
    suspects = whole.log.table.index[wild]
    findings = [*more, *_excitation(mode), *_convergence(mode)]
    notes = list(_notes(mode))
    if not posterior.priors:
        table = pd.DataFrame(columns=["best fit", "standard error", "5%", "median", "95%"], dtype=float)
        found = (*suspect_finding(suspects), *findings)
        return FitReport(
            table, pd.DataFrame(), _sensitivity(mode), pd.DataFrame(), suspects, found, tuple(notes)
        )
    fitted, ranges = best.mode.trial.filtered.coefficients.parameters, PriorRanges.of(posterior.priors)
    estimates = Estimates(posterior.equations.learned, fitted, best.information(), draws, ranges)
    return estimates.report(suspects=suspects, sensitivity=_sensitivity(mode), findings=findings, notes=notes)


def _excitation(mode: Mode) -> Iterator[str]:
    timeline, system = mode.posterior.timeline, mode.posterior.equations.physics
    table = timeline.log.table.groupby(timeline.log.run).ffill()
    readings = table[[name for name in system.measurements if name in table]].dropna(axis=1, how="all")
    if constant := [name for name in system.inputs if table[name].nunique() == 1]:
        yield (
            f"The log never moves {listing(constant)}, so it cannot identify the effect of other values: "
            "that rests on the physics and the priors. Add a run with a step."
        )
    for name in (name for name in system.inputs if name not in constant):
        if _follows(table[name], readings, timeline.log.run):
            yield (
                f"The log cannot identify the effect of {name!r}, which follows the readings, as under "
                "feedback with no dither. That effect rests on the physics and the priors, so predictions "
                f"for any other policy are wide. Add dither to {name!r}, or move its set point."
            )


def _follows(moves: pd.Series, readings: pd.DataFrame, run: np.ndarray) -> bool:
    """Whether the latest readings all but determine an input that its own past does not."""
    own = pd.concat([moves.groupby(run).shift(lag) for lag in range(_LAGS + 1)], axis=1).to_numpy()
    others = np.hstack([readings.groupby(run).shift(lag).to_numpy() for lag in range(_LAGS + 1)])
    # At its limits a controller's output follows nothing.
    free = (moves.min() < own[:, 0]) & (own[:, 0] < moves.max())
    table = np.hstack([own, others])
    table = table[free & np.isfinite(table).all(axis=1)]
    if len(table) < 3 * table.shape[1]:
        return False
    table = (table - table.mean(axis=0)) / np.where(table.std(axis=0) > 0, table.std(axis=0), 1)
    alone, with_readings = (
        np.var(table[:, 0] - table[:, 1:end] @ np.linalg.lstsq(table[:, 1:end], table[:, 0])[0])
        for end in (_LAGS + 1, None)
    )
    return bool(alone > 1e-12 and with_readings < _FEEDBACK * alone)


def _convergence(mode: Mode) -> Iterator[str]:
    if mode.remaining > _UNSETTLED:
        yield (
            "The search ended before the fit had settled, so the estimates may be off. Narrow the priors, "
            "give initial=, or name the doubtful terms with discrepancy=."
        )


def _notes(mode: Mode) -> Iterator[str]:
    equations, runs = mode.posterior.equations, mode.posterior.timeline.runs
    if not equations.errors.targets:
        yield "With discrepancy=False the bands take the physics as right, and are too narrow if it is not."
    elif runs < _FEW_RUNS:
        count = "One run" if runs == 1 else "Two runs"
        yield f"{count} cannot show how runs differ, so that part of the bands rests on its prior."


@np.errstate(all="ignore")
def _sensitivity(mode: Mode) -> pd.DataFrame:
    """How much of each measurement's free run changes when one input is held at its mean."""
    filtered = mode.trial.filtered
    system, timeline = filtered.equations.physics, filtered.timeline.head(2000)
    starts = filtered.carries[filtered.timeline.bounds[:-1]]

    def free_run(known: np.ndarray) -> np.ndarray:
        rows, kalman = timeline.rows._replace(known=known, sensed=known), filtered.equations.filter
        rows = rows._replace(used=0 * rows.used)
        carries, _ = kalman.run(starts, timeline.bounds, rows, filtered.constants)
        return kalman.slopes(carries, rows, filtered.constants).estimate[:, kalman.states :, 0]

    known = timeline.rows.known
    actual, held = free_run(known), system.arrivals | system.taps
    sources = np.array([held.get(name, ("",))[0] for name in system.names[len(system.states) :]])
    shares = [
        np.var(actual - free_run(np.where(sources == name, known.mean(axis=0), known)), axis=0)
        / actual.var(axis=0)
        for name in system.inputs
    ]
    table = np.reshape(shares, (len(system.inputs), len(system.measurements)))
    return pd.DataFrame(np.minimum(table, 1), list(system.inputs), list(system.measurements))
