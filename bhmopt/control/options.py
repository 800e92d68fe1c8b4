"""From the controller's options to its treatment of the mismatch."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from numbers import Real
from typing import Any, Self

import numpy as np
from scipy.special import ndtri

from bhmopt.checks import by_name, finite_vector, real_number, whole_number
from bhmopt.control.estimation.estimator import build_estimator
from bhmopt.control.estimation.kalman import Estimator
from bhmopt.control.features import Features
from bhmopt.control.planning.learned import Embedded, Frozen, Linearized
from bhmopt.control.planning.treatments import ROOT_TOLERANCE, Fixed, Tightened
from bhmopt.control.reduction import reduced
from bhmopt.control.risk import RiskCalibration, calibrate_risk
from bhmopt.control.scenarios import FixedScenarios
from bhmopt.control.tracking import Tracker, Tuning
from bhmopt.dynamics.noise import NoiseModel
from bhmopt.dynamics.system import System
from bhmopt.errors import ModelError, listing
from bhmopt.predictors.base import Predictor
from bhmopt.scenarios.branches import Branches, corner_branches, sigma_branches
from bhmopt.scenarios.grid import ScenarioGrid

_ESTIMATION = ("estimator", "sensor_noise", "process_noise", "bias_gain", "offset_free", "widen")
_TREE = ("branches", "multiplier")
#: The options that each treatment of a predictor takes.
OPTIONS = {
    "linearized": (*_TREE, *_ESTIMATION, "noise", "risk", "update_every"),
    "embedded": (*_TREE, *_ESTIMATION, "noise", "risk"),
    "frozen": (*_TREE, "noise", "mismatch_bounds", "update_every"),
}
# A change in the plant that moves a state by two of its sensor's standard deviations does not show in the
# next reading. Three times this share of one leaves room for it.
_UNSEEN_CHANGE = 0.7


@dataclass(frozen=True)
class Options:
    """How a `ScenarioTreeMPC` treats uncertainty. Its docstring explains each."""

    # The paper's.
    branches: int | str = 3
    multiplier: Any = 3.0
    risk: float | RiskCalibration | None = None
    noise: bool = True
    mismatch_bounds: Mapping[str, Any] = field(default_factory=dict)
    bias_gain: float | None = None
    offset_free: bool | None = None
    widen: bool = True
    estimator: str = "ekf"
    sensor_noise: Mapping[str, float] | None = None
    process_noise: Mapping[str, float] | None = None
    update_every: int | None = None
    #: The names of those that the user gave.
    given: tuple[str, ...] = ()

    @classmethod
    def of(cls, **values: Any) -> Self:
        """None stands for an option that was left out."""
        stated = {name: value for name, value in values.items() if value is not None}
        return cls(**stated, given=tuple(stated))

    def refuse_all_but(self, known: Collection[str], subject: str) -> None:
        if unused := [name for name in self.given if name not in known]:
            raise ModelError(f"{subject} no option {listing(unused)}.")


def choose_treatment(
    system: System, noise: NoiseModel | None, mismatch: Any, treatment: str, options: Options
) -> tuple[Fixed, RiskCalibration | None]:
    """`noise` is a learned system's own."""
    if not isinstance(treatment, str) or treatment not in OPTIONS:
        raise ModelError(f"treatment must be one of {listing(OPTIONS)}, not {treatment!r}.")
    if mismatch is None or isinstance(mismatch, FixedScenarios):
        return _without_predictor(system, noise, mismatch, options), None
    if not isinstance(mismatch, Predictor):
        raise ModelError(
            f"The mismatch must be a predictor, FixedScenarios or None, not {type(mismatch).__name__}."
        )
    if noise is not None:
        raise ModelError("A HybridSystem has learned its own mismatch, so it takes no predictor.")
    if isinstance(mismatch, ScenarioGrid):
        if treatment != "frozen":
            raise ModelError(
                'A grid has no slopes. Use treatment="frozen", or the predictor that it was made from.'
            )
        options.refuse_all_but(["mismatch_bounds"], "A grid has its own branches, and takes")
    options.refuse_all_but(OPTIONS[treatment], f"The treatment {treatment!r} takes")
    mismatch = mismatch.for_control(system.states, system.inputs)
    return _learned(system, mismatch, treatment, options)


def with_scenario_means(system: System, mismatch: Any) -> System:
    """`system`, with each parameter that has scenarios at their mean."""
    if not isinstance(mismatch, FixedScenarios):
        return system
    table = mismatch.table[[name for name in mismatch.table if name in system.parameters]]
    known = [*(system.states if system.B_d is None else system.B_d), *system.parameters]
    if unknown := [name for name in mismatch.table if name not in known]:
        raise ModelError(
            f"The scenarios have the column {listing(unknown)}, which is none of {listing(known)}."
        )
    if bounds := [bound for pair in system.inputs.values() for bound in pair if bound in list(table)]:
        raise ModelError(f"{listing(bounds)} limits an input, which all branches share, so it cannot vary.")
    if lags := [name for name in system.lags if name in table]:
        raise ModelError(f"{listing(lags)} is a dead time, which all branches share, so it cannot vary.")
    return system.with_parameters(dict(zip(table, mismatch.probabilities @ table.to_numpy(), strict=True)))


def move_penalties(system: System, given: Any) -> np.ndarray:
    """By input, and NaN where the default is wanted."""
    if isinstance(given, Real | str):
        return np.full(len(system.inputs), real_number(given, "move_penalty", least=0))
    # The default only smooths a plan. On a stepped input it would put a price on switching.
    penalties = {name: 0.0 if name in system.levels else np.nan for name in system.inputs}
    for name, value in by_name({} if given is None else given, "move_penalty", system.inputs).items():
        penalties[name] = real_number(value, f"move_penalty[{name!r}]", least=0)
    return np.array(list(penalties.values()))


def _estimator(system: System, predictor: Predictor | None, options: Options, **settings: Any) -> Estimator:
    return build_estimator(
        system,
        predictor,
        kind=options.estimator,
        sensor_noise=options.sensor_noise,
        process_noise=options.process_noise,
        bias_gain=options.bias_gain,
        offset_free=options.offset_free,
        widen=options.widen,
        **settings,
    )


def _without_predictor(
    system: System, noise: NoiseModel | None, scenarios: FixedScenarios | None, options: Options
) -> Fixed:
    # The errors that a table's scenarios stand for must not be counted again as a bias.
    if scenarios is not None and options.offset_free is None:
        options = replace(options, offset_free=False)
    estimator = _estimator(system, None, options, noise=noise)
    if scenarios is not None and (twice := [name for name in scenarios.table if name in estimator.estimated]):
        raise ModelError(f"{listing(twice)} is estimated, so it cannot have scenarios too.")
    known = [*_ESTIMATION, *([] if estimator.exact else _TREE if scenarios is None else ["multiplier"])]
    known += ["risk", "update_every"] if noise else []
    subject = "A controller with no noise" if estimator.exact else "A controller with no predictor"
    options.refuse_all_but(known, "Fixed scenarios take" if scenarios else f"{subject} takes")
    count = options.branches if "branches" in options.given else 1
    if count == "corners" or isinstance(options.multiplier, Mapping):
        raise ModelError('branches="corners" and multipliers by output need a predictor, which has outputs.')
    multiplier = options.multiplier if options.risk is None else _normal_multiplier(options)
    multipliers, branches = _branches(("",), count, multiplier, frozen=False)
    estimator.multipliers = float(multipliers[0])
    # A log shows well how far a reading errs, but poorly how much of that is the sensor's. A risk needs both.
    # Otherwise the margin takes what is in doubt: as many standard errors of the sensor's variance.
    learned = noise.readings if noise and options.sensor_noise is None else np.inf
    doubt = np.minimum(multipliers[0] * np.sqrt(2 / np.maximum(learned, 1)), 1)
    reserve = _sensor_variances(estimator, doubt if options.risk is None else 1.0)
    tuning = Tuning(multipliers.repeat(estimator.matrix.shape[1]), None, True, reserve, None)
    tracker = Tracker(estimator, tuning)
    return Fixed(tracker, scenarios) if estimator.exact else Tightened(tracker, scenarios, branches)


def _learned(
    system: System, predictor: Predictor, treatment: str, options: Options
) -> tuple[Fixed, RiskCalibration | None]:
    frozen = treatment == "frozen"
    outputs = predictor.outputs
    noise = bool(options.noise)
    risk = _risk(predictor, options)
    multiplier = options.multiplier
    if risk is not None:
        multiplier = {name: value + ROOT_TOLERANCE for name, value in risk.multipliers.items()}
    multipliers, branches = _branches(outputs, options.branches, multiplier, frozen)
    if options.update_every is not None:
        whole_number(options.update_every, "update_every", least=1)
        if system.reading_delays.any():
            raise ModelError(
                "update_every needs the states as they are, so no measurement may have a dead time."
            )
        if not predictor.can_update:
            raise ModelError(
                f"update_every needs a model that was fitted to data, as by bo.fit_bnn, and this "
                f"{type(predictor).__name__} cannot be updated."
            )
    if frozen:
        estimator = _estimator(
            system, predictor, replace(options, bias_gain=0, widen=False), split=False, gate=False
        )
    else:
        estimator = _estimator(system, _few_members(system, predictor), options, split=noise and risk is None)
    reserve, direct = _UNSEEN_CHANGE**2 * _sensor_variances(estimator), estimator.sensed >= 0
    gaussian = None if risk is None else -ndtri(risk.risk_per_step / (2 * len(outputs)))
    tracker = Tracker(estimator, Tuning(multipliers, gaussian, noise, reserve, options.update_every))
    estimator.multipliers = np.where(
        direct, tracker.multipliers(None)[0, estimator.sensed], multipliers.max()
    )
    if frozen:
        bounds = _mismatch_bounds(outputs, options.mismatch_bounds)
        branches = predictor.branches if isinstance(predictor, ScenarioGrid) else branches
        return Frozen(tracker, branches, bounds), None
    return (Embedded if treatment == "embedded" else Linearized)(tracker, branches), risk


def _sensor_variances(estimator: Estimator, shares: np.ndarray | float = 1.0) -> np.ndarray:
    """These `shares` of them by state, and zero for one that no sensor reads directly."""
    variances, direct = np.zeros(len(estimator.matrix)), estimator.sensed >= 0
    variances[estimator.sensed[direct]] = (shares * estimator.sensor_variance)[direct]
    return variances


def _few_members(system: System, predictor: Predictor) -> Predictor:
    limits = system.states | system.inputs | dict.fromkeys(system.parameters, (None, None))
    return reduced(
        predictor, system.bounds(limits, system.defaults)[:, Features.of(system, predictor.inputs).columns]
    )


def _risk(predictor: Predictor, options: Options) -> RiskCalibration | None:
    if (risk := options.risk) is None:
        return None
    changing = ("multiplier", "noise", "sensor_noise", "process_noise")
    if clash := [name for name in changing if name in options.given]:
        raise ModelError(
            f"risk= calibrates the branches on the measured errors, and {listing(clash)} would change them, "
            "so the risk would not hold. Give one or the other."
        )
    return risk if isinstance(risk, RiskCalibration) else calibrate_risk(predictor, risk)


def _normal_multiplier(options: Options) -> float:
    """For a learned system, whose errors are normal. The plan may fall a little short of its margins."""
    if "multiplier" in options.given:
        raise ModelError("risk= chooses the multiplier. Give one or the other.")
    if not isinstance(options.risk, Real) or not 0 < options.risk < 0.5:
        raise ModelError(
            f"With a learned system, risk must be a number between 0 and 0.5, not {options.risk!r}."
        )
    return ROOT_TOLERANCE - float(ndtri(options.risk))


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


def _mismatch_bounds(outputs: tuple[str, ...], given: Any) -> np.ndarray:
    bounds = np.tile([[-np.inf], [np.inf]], len(outputs))
    for name, bound in by_name(given, "mismatch_bounds", outputs).items():
        role = f"mismatch_bounds[{name!r}]"
        low, high = bound if np.shape(bound) == (2,) else (-real_number(bound, role, least=0), bound)
        bounds[:, outputs.index(name)] = real_number(low, role), real_number(high, role, least=low)
    return bounds
