"""The fit report of an identified system."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import pandas as pd

from bhmopt.errors import listing
from bhmopt.filtering.timeline import Timeline
from bhmopt.identification.feedback import fed_back_inputs
from bhmopt.identification.laplace import Laplace
from bhmopt.identification.missing_delays import missing_dead_times
from bhmopt.identification.scales import follows
from bhmopt.identification.search import Mode
from bhmopt.identification.starts import read_states
from bhmopt.predictors.estimates import Estimates, PriorRanges, suspect_finding
from bhmopt.predictors.report import FitReport

#: Three runs are the fewest from which their spread can be told from the model's own error.
_FEW_RUNS = 3
#: A search that could still gain this much log density may be two standard deviations from the mode.
_UNSETTLED = 2.0


def fit_report(
    posterior: Laplace,
    left_out: pd.DataFrame | None,
    plain: Mode,
    best: Laplace,
    draws: np.ndarray,
    whole: Timeline,
) -> FitReport:
    """`posterior` is the model's own fit, and `best` the least-squares fit of the physics alone."""
    mode = posterior.mode
    priors = mode.posterior.priors
    wild = whole.rows.used != mode.posterior.timeline.rows.used
    suspects = whole.log.table.index[np.take_along_axis(wild, whole.sampled, axis=0).any(axis=1)]
    findings = [
        *missing_dead_times(plain),
        *_excitation(mode),
        *_convergence(plain, mode),
        *_hidden_limits(posterior),
    ]
    notes = list(_notes(mode))
    if priors:
        fitted = best.mode.trial.filtered.coefficients.parameters
        estimates = Estimates(
            mode.posterior.equations.learned, fitted, best.information(), draws, PriorRanges.of(priors)
        )
        report = estimates.report(
            suspects=suspects, sensitivity=_sensitivity(mode), findings=findings, notes=notes
        )
    else:
        table = pd.DataFrame(columns=["best fit", "standard error", "5%", "median", "95%"], dtype=float)
        found = (*suspect_finding(suspects), *findings)
        report = FitReport(
            table, pd.DataFrame(), _sensitivity(mode), pd.DataFrame(), suspects, found, tuple(notes)
        )
    return report if left_out is None else replace(report, left_out=left_out)


def _hidden_limits(posterior: Laplace) -> Iterator[str]:
    system = posterior.mode.posterior.equations.physics
    read = read_states(system, posterior.mode.posterior.timeline)
    shares = posterior.unseen_shares()
    limited = [i for i, limits in enumerate(system.states.values()) if limits != (None, None)]
    if names := [system.names[i] for i in limited if i not in read and shares[i] > 0.5]:
        yield (
            f"The band of {listing(names)}, which has a limit and no sensor, comes mostly from the prior. So "
            "does a controller's margin on it, and a longer log would narrow it little. To narrow it, add a "
            "few spot readings of it as a measurement, or name the doubtful terms with discrepancy=[...]."
        )


def _excitation(mode: Mode) -> Iterator[str]:
    log, system = mode.posterior.timeline.log, mode.posterior.equations.physics
    if constant := [name for name in system.inputs if log.table[name].nunique() == 1]:
        yield (
            f"The log never moves {listing(constant)}, so it cannot identify the effect of other values: "
            "that rests on the physics and the priors. Add a run with a step."
        )
    if stuck := [name for name, readings in log.y.mask(log.censored != 0).items() if readings.std() == 0]:
        yield (
            f"The readings of {listing(stuck)} never change. The fit takes them as written, so if the sensor "
            "is stuck, make them NaN."
        )
    for name in fed_back_inputs(system, log):
        yield (
            f"The log cannot identify the effect of {name!r}, which follows the readings, as under feedback "
            "with no dither. That effect rests on the physics and the priors, so predictions for any other "
            f"policy are wide. Add dither to {name!r}, or move its set point."
        )


def _convergence(plain: Mode, mode: Mode) -> Iterator[str]:
    if not follows(mode.trial.filtered):
        yield (
            "The fit predicts the log no better than a constant, so its estimates mean little. Check the "
            "priors, initial=, the sensors and the unit of time. No plain fit can follow an unstable plant."
        )
    elif plain.remaining > _UNSETTLED and follows(plain.trial.filtered):
        yield (
            "The search ended before the fit had settled, so the estimates may be off. Narrow the priors, "
            "or give initial=."
        )


def _notes(mode: Mode) -> Iterator[str]:
    equations, runs = mode.posterior.equations, mode.posterior.timeline.runs
    if equations.learned and mode.posterior.used.any(axis=0).sum() > 1:
        yield (
            "The best fit divides each sensor's errors by their own root mean square, so units do not matter "
            "and a sensor that fits closely counts for more. An unweighted sum of squares gives other values."
        )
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
