"""From the controller's options to its treatment of the mismatch."""

from collections.abc import Mapping
from numbers import Real
from typing import Any

import numpy as np
from scipy.special import ndtri

from bhmopt.checks import by_name, deviations, finite_vector, real_number, whole_number
from bhmopt.control.estimation.tracking import BIAS_GAIN, FILTERED_BIAS_GAIN, Tracker, Tuning
from bhmopt.control.features import Features
from bhmopt.control.planning.treatments import (
    ROOT_TOLERANCE,
    Embedded,
    Fixed,
    FixedScenarios,
    Frozen,
    Linearized,
)
from bhmopt.control.risk import RiskCalibration, calibrate_risk
from bhmopt.dynamics.system import System
from bhmopt.errors import ModelError
from bhmopt.predictors.base import Predictor
from bhmopt.scenarios.branches import Branches, corner_branches, sigma_branches
from bhmopt.scenarios.grid import ScenarioGrid
from bhmopt.tables import listing

#: The options that each treatment takes, with their defaults.
_COMMON: dict[str, Any] = {"branches": 3, "multiplier": 3.0, "noise": True}
_ADAPTIVE: dict[str, Any] = _COMMON | {
    "risk": None,
    "bias_gain": BIAS_GAIN,
    "widen": True,
    "sensor_noise": {},
}
OPTIONS = {
    "linearized": _ADAPTIVE | {"update_every": None},
    "embedded": _ADAPTIVE,
    "frozen": _COMMON | {"mismatch_bounds": {}, "update_every": None},
}
TREATMENT_OPTIONS = {name for options in OPTIONS.values() for name in options}


def choose_treatment(
    system: System, mismatch: Any, treatment: str, options: Mapping[str, Any]
) -> tuple[Fixed, RiskCalibration | None]:
    """`options` holds those of `OPTIONS`, with None for any that the user left out."""
    if treatment not in OPTIONS:
        raise ModelError(f"treatment must be one of {listing(OPTIONS)}, not {treatment!r}.")
    given = {name: value for name, value in options.items() if value is not None}
    if mismatch is None:
        mismatch = FixedScenarios({next(iter(system.states if system.B_d is None else system.B_d)): [0.0]})
    if isinstance(mismatch, FixedScenarios):
        _refuse_unused(given, {}, "Fixed scenarios take")
        return Fixed(system, mismatch), None
    if not isinstance(mismatch, Predictor):
        raise ModelError(
            f"The mismatch must be a predictor, FixedScenarios or None, not {type(mismatch).__name__}."
        )
    if isinstance(mismatch, ScenarioGrid):
        if treatment != "frozen":
            raise ModelError(
                'A grid has no slopes. Use treatment="frozen", or the predictor that it was made from.'
            )
        _refuse_unused(given, {"mismatch_bounds": None}, "A grid has its own branches, and takes")
    _refuse_unused(given, OPTIONS[treatment], f"The treatment {treatment!r} takes")
    return _learned(system, mismatch, treatment, given)


def _refuse_unused(given: Mapping[str, Any], known: Mapping[str, Any], subject: str) -> None:
    if unused := [name for name in given if name not in known]:
        raise ModelError(f"{subject} no option {listing(unused)}.")


def _learned(
    system: System, predictor: Predictor, treatment: str, given: dict[str, Any]
) -> tuple[Fixed, RiskCalibration | None]:
    frozen, outputs = treatment == "frozen", predictor.outputs
    options: dict[str, Any] = (
        {"bias_gain": 0.0, "widen": False, "sensor_noise": {}, "update_every": None}
        | OPTIONS[treatment]
        | given
    )
    if "sensor_noise" in given and "bias_gain" not in given:
        options["bias_gain"] = FILTERED_BIAS_GAIN
    risk = _risk(predictor, given)
    multiplier = options["multiplier"]
    if risk is not None:
        multiplier = {name: value + ROOT_TOLERANCE for name, value in risk.multipliers.items()}
    multipliers, branches = _branches(outputs, options["branches"], multiplier, frozen)
    if options["update_every"] is not None:
        whole_number(options["update_every"], "update_every", least=1)
        if not hasattr(predictor, "update"):
            raise ModelError(
                f"update_every needs a network, and a {type(predictor).__name__} cannot be updated."
            )
    tuning = Tuning(
        multipliers=multipliers,
        gaussian_multiplier=3.0 if risk is None else -ndtri(risk.risk_per_step / (2 * len(outputs))),
        calibrated=risk is not None,
        noise=bool(options["noise"]),
        bias_gain=real_number(options["bias_gain"], "bias_gain", least=0, most=1),
        widen=bool(options["widen"]),
        sensor_variance=_sensor_variance(system, outputs, options["sensor_noise"]),
        update_every=options["update_every"],
    )
    tracker = Tracker(system, predictor, Features.of(system, predictor.inputs), tuning)
    if frozen:
        bounds = _mismatch_bounds(outputs, options["mismatch_bounds"])
        return Frozen(tracker, getattr(predictor, "branches", branches), bounds), None
    return (Embedded if treatment == "embedded" else Linearized)(tracker, branches), risk


def _risk(predictor: Predictor, given: Mapping[str, Any]) -> RiskCalibration | None:
    if "risk" not in given:
        return None
    if clash := [name for name in ("multiplier", "noise", "sensor_noise") if name in given]:
        raise ModelError(
            f"risk= calibrates the branches on the measured errors, and {listing(clash)} would change them, "
            "so the risk would not hold. Give one or the other."
        )
    risk = given["risk"]
    return risk if isinstance(risk, RiskCalibration) else calibrate_risk(predictor, risk)


def _branches(
    outputs: tuple[str, ...], count: Any, multiplier: Any, frozen: bool
) -> tuple[np.ndarray, Branches]:
    """Each output's outermost multiplier, and the branches as fractions of it."""
    if isinstance(multiplier, Real) and multiplier == 0:
        return np.zeros(len(outputs)), sigma_branches(len(outputs), count=1)
    each = None
    if isinstance(multiplier, Mapping):
        each = finite_vector(by_name(multiplier, "multiplier", outputs), outputs, "multiplier")
        if each.min() <= 0:
            raise ModelError(f"Multipliers must be positive, not {multiplier!r}.")
        multiplier = each.mean()
    # The paper matches the fourth moment too, which at 3σ leaves the tree a third of the variance.
    weights = None if frozen else {"kurtosis": 0.0}
    if count == "corners":
        branches = corner_branches(
            len(outputs), multiplier=real_number(multiplier, "multiplier"), weights=weights
        )
    else:
        branches = sigma_branches(len(outputs), count=count, multiplier=multiplier, weights=weights)
    outermost = float(np.max(multiplier))
    fractions = Branches(branches.offsets / outermost, branches.probabilities)
    return np.full(len(outputs), outermost) if each is None else each, fractions


def _sensor_variance(system: System, outputs: tuple[str, ...], sensor_noise: Any) -> np.ndarray:
    if system.B_d is not None and len(sensor_noise):
        raise ModelError(
            "sensor_noise needs a mismatch output for each noisy state, so it cannot go with B_d."
        )
    return deviations(sensor_noise, outputs, "sensor_noise") ** 2


def _mismatch_bounds(outputs: tuple[str, ...], given: Any) -> np.ndarray:
    bounds = np.tile([[-np.inf], [np.inf]], len(outputs))
    for name, bound in by_name(given, "mismatch_bounds", outputs).items():
        role = f"mismatch_bounds[{name!r}]"
        low, high = bound if np.shape(bound) == (2,) else (-real_number(bound, role, least=0), bound)
        bounds[:, outputs.index(name)] = real_number(low, role), real_number(high, role, least=low)
    return bounds
