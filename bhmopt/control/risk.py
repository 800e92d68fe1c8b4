"""Multipliers that hold the mismatch inside the branches at a stated risk, by conformal calibration."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from bhmopt.checks import real_number, whole_number
from bhmopt.data.tables import paired_tables
from bhmopt.display import Report
from bhmopt.errors import DataError, ModelError
from bhmopt.predictors.base import Predictor


@dataclass(frozen=True, repr=False, eq=False)
class RiskCalibration(Report):
    """With probability 1 − `risk_per_step`, every output lies within its multiplier's standard deviations.

    That holds for a step drawn like the held-out `rows`, on average over such steps.
    """

    multipliers: dict[str, float]
    risk_per_step: float
    rows: int

    def risk_per_run(self, steps: int) -> float:
        """A bound on the chance of any miss in `steps` steps, however the steps depend on each other."""
        return min(1.0, steps * self.risk_per_step)

    def _report(self) -> list[str | pd.DataFrame]:
        return [
            f"Risk {self.risk_per_step:.3g} per step, calibrated on {self.rows:,} held-out rows. "
            f"The bound for a run of 100 steps is {self.risk_per_run(100):.3g}.",
            pd.DataFrame({"multiplier": self.multipliers}),
        ]


def calibrate_risk(
    predictor: Predictor, risk: float, X: Any = None, Y: Any = None, *, steps: int = 1
) -> RiskCalibration:
    """Choose each output's multiplier so that the chance of any miss in `steps` steps is at most `risk`.

    `X` and `Y` are rows that the predictor has not seen; `fit_bnn` reserves its own. Each of m
    outputs gets the risk δ = risk / (steps · m), and its multiplier is the ⌈(n + 1)(1 − δ)⌉-th smallest of
    its n scores `|y − mean| / std`. Fewer than 1/δ − 1 rows cannot support that, and are refused.
    """
    if not 0 < real_number(risk, "risk") < 1:
        raise ModelError(f"risk must lie between 0 and 1, not {risk!r}.")
    events = whole_number(steps, "steps", least=1) * len(predictor.outputs)
    scores = np.abs(_scores(predictor, X, Y))
    rows = len(scores)
    rank = math.ceil((rows + 1) * (1 - risk / events) - 1e-9)
    if rank > rows:
        raise DataError(
            f"A risk of {risk:g} over {steps} step(s) and {len(predictor.outputs)} output(s) needs "
            f"{math.ceil(events / risk - 1):,} held-out rows, and there are {rows:,}, which support "
            f"{events / (rows + 1):.3g} at best. Accept more risk, or give bo.calibrate_risk more rows."
        )
    multipliers = np.sort(scores, axis=0)[rank - 1].tolist()
    return RiskCalibration(dict(zip(predictor.outputs, multipliers, strict=True)), risk / steps, rows)


def _scores(predictor: Predictor, X: Any, Y: Any) -> np.ndarray:
    if X is None and Y is None:
        if (scores := predictor.conformal_scores) is None:
            raise ModelError(
                f"A {type(predictor).__name__} keeps no held-out rows. "
                "Pass risk=bo.calibrate_risk(predictor, risk, X, Y), with rows that it has not seen."
            )
        return scores
    x, y = paired_tables(
        X, Y, inputs=predictor.inputs, outputs=predictor.outputs, levels=predictor.signature.levels
    )
    moments = predictor.moments(x.to_numpy())
    variances = np.diagonal(moments.model_covariance + moments.noise, axis1=1, axis2=2)
    if not np.all(variances > 0):
        raise ModelError(
            "The predictor has no spread at some held-out rows, so no multiplier can cover them."
        )
    return (y.to_numpy() - moments.mean) / np.sqrt(variances)
