"""What a calibrated model keeps of its calibration, and the report that is made from it."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from bhmopt.calibration.assessment.lack_of_fit import lack_of_fit
from bhmopt.calibration.assessment.least_squares import LeastSquares
from bhmopt.calibration.assessment.sensitivity import total_effects
from bhmopt.errors import ModelError
from bhmopt.numerics.matrices import ROUNDING
from bhmopt.predictors.estimates import Estimates, PriorRanges
from bhmopt.predictors.report import FitReport
from bhmopt.storage import stored

# Least squares keeps a wild value within this many of its typical errors, so that it agrees with other tools.
_RUINOUS = 10


@stored("CalibrationRecord", "x y wild noise_sd priors optima findings")
@dataclass(frozen=True, eq=False)
class CalibrationRecord:
    #: The predictor's inputs and outputs as numbers, with the user's row labels. NaN is not measured.
    x: pd.DataFrame
    y: pd.DataFrame
    #: Which entries of `y` the calibration took for wild values.
    wild: np.ndarray
    #: The known standard deviation of each entry of `y`, in its units; NaN where it is not known.
    noise_sd: np.ndarray
    priors: PriorRanges
    #: The parameter sets, one in each row, at which the calibration found the glass box to fit well.
    optima: np.ndarray
    #: What the calibration itself found that needs attention.
    findings: tuple[str, ...] = ()


def calibration_findings(hybrid: Any) -> tuple[str, ...]:
    return () if hybrid.record is None else _assessment(hybrid).findings


def calibration_report(hybrid: Any) -> FitReport:
    if hybrid.record is None:
        raise ModelError(
            "This model has no report, since it does not hold its data: it was made from draws, or saved by "
            "bhmopt 0.1. Calibrate it with bo.calibrate."
        )
    return replace(_assessment(hybrid), sensitivity=total_effects(hybrid, hybrid.record.x.to_numpy()))


def best_fit_values(hybrid: Any, x: pd.DataFrame) -> pd.DataFrame:
    """The outputs of the glass box alone, at its best fit."""
    box, best = hybrid.glass_box, _assessment(hybrid).best_fit.to_numpy()
    return pd.DataFrame(box.values(x[list(box.inputs)].to_numpy(), best[None])[0], x.index, list(box.outputs))


def _assessment(hybrid: Any) -> FitReport:
    """The report but for its sensitivity. The search for the best fit is made once, when first asked for."""
    if "_assessed" not in vars(hybrid):
        vars(hybrid)["_assessed"] = _assess(hybrid)
    return vars(hybrid)["_assessed"]


def _assess(hybrid: Any) -> FitReport:
    record, box = hybrid.record, hybrid.glass_box
    draws = hybrid.draws[list(box.parameters)].to_numpy()
    problem, first, _ = _least_squares(record, box).settled(record.optima[0])
    some = draws[:: -(-len(draws) // 8)]
    rivals = record.optima[1 : 2 if box.needs_solve else 4]
    best, *others = problem.optima(np.vstack([first, rivals, some[problem.sums_of_squares(some).argmin()]]))
    problem, best, settled = problem.settled(best)
    jacobian = problem.jacobian(best)
    estimates = Estimates(
        box.parameters, best, jacobian.T @ jacobian / problem.variance(best), draws, record.priors
    )
    plain = not (hybrid.has_discrepancy or hybrid.run_labels)
    return estimates.report(
        # Descents that an edge stopped at different places are no separate modes.
        other_fits=[fit for fit in others if not len(problem.blocked_moves(fit))],
        suspects=record.y.index[record.wild.any(axis=1)],
        findings=[
            *_stall_findings(problem, best, settled),
            *record.findings,
            *lack_of_fit(hybrid, record.x, record.y.mask(record.wild), independent=plain),
        ],
        notes=[f"{hybrid.diagnostics}."],
    )


def _stall_findings(problem: LeastSquares, best: np.ndarray, settled: bool) -> Iterator[str]:
    box = problem.box
    for beyond in best + problem.blocked_moves(best)[:1]:
        failed = ~np.isfinite(box.values(problem.x, beyond[None])[0]) & (problem.weights > 0)
        row = problem.x[failed.any(axis=1).argmax()]
        reason = box.explain(row, beyond)
        yield (
            "The data press the best fit against an edge, beyond which the glass box has no value "
            f"({reason}). Widen the model's bounds, if the physics allows. Unless the edge is a bound of one "
            "parameter, a better fit may lie along it."
        )
    if not settled:
        yield (
            "The search for the best fit was still improving when it stopped, so use the posterior in its "
            "place. Narrow the priors, or fix a parameter that the data leave open."
        )


def _least_squares(record: CalibrationRecord, box: Any) -> LeastSquares:
    """Each reading is weighed by its known noise or, to start with, by the spread of its output."""
    fitted = pd.DataFrame(
        box.values(record.x[list(box.inputs)].to_numpy(), record.optima[:1])[0], columns=box.outputs
    )
    misfit = (record.y - fitted[record.y.columns].to_numpy()).abs()
    typical = (misfit.mask(record.wild) ** 2).mean() ** 0.5
    used = record.y.notna().to_numpy() & (~record.wild | (misfit <= _RUINOUS * typical).to_numpy())
    readings = record.y.where(used)
    size = readings.abs().max().replace(0, 1)
    spread = readings.std().where(readings.std() > ROUNDING * size, size)
    known = ((record.noise_sd > 0) | ~used).all(axis=0)
    weights = pd.DataFrame(used / np.where(known & used, record.noise_sd, spread), columns=record.y.columns)
    y, weights = (
        table.reindex(columns=list(box.outputs)).fillna(0).to_numpy() for table in (record.y, weights)
    )
    known_noise = tuple(map(box.outputs.index, record.y.columns[known]))
    return LeastSquares(box, record.x[list(box.inputs)].to_numpy(), y, weights, record.priors, known_noise)
