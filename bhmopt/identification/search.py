"""The posterior's mode by Levenberg–Marquardt, with the discrepancy's scales set by their evidence."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
from scipy.linalg import LinAlgError, cho_factor, cho_solve, lapack
from scipy.optimize import minimize

from bhmopt.errors import FitError
from bhmopt.filtering.passes import MOST_SUBSTEPS
from bhmopt.identification.likelihood import Curvature, Iterate, LogPosterior

#: Each group of weights has a log-normal scale with this median. Above the largest, the discrepancy would
#: outweigh the physics, and evidence alone then overfits.
_SCALE_MEDIAN, _LARGEST_SCALE = 0.1, 1.0
#: The log standard deviations of a group's own factor, and of one that all share. They are wide because
#: physics is usually wrong in one place, and sometimes in none.
_OWN_SPREAD, _SHARED_SPREAD = 1.5, 2.0
#: A step that would gain less log density than this moves the mode by under a third of a standard deviation.
GAIN = 0.05
_SCALE_CHANGE = 0.05
#: No parameter or noise size moves by more than this many of its prior's standard deviations in a step.
_LONGEST_STEP = 1.5
_ATTEMPTS = 10
#: The noise's Fisher information takes a pass of the filter a column, and holds over a move of this size.
_REFRESH = 0.8


@dataclass(frozen=True, eq=False)
class Mode:
    """Where a search ended."""

    posterior: LogPosterior
    trial: Iterate
    scales: np.ndarray
    #: Minus the log posterior, and how much lower a further step was expected to take it.
    objective: float
    remaining: float


def checked(mode: Mode) -> Mode:
    """`mode`, if it can serve as the model."""
    if not np.isfinite(mode.objective):
        raise FitError(
            "The model has no finite value along the log with this choice of discrepancy. Try the default, "
            "narrow the priors, or give initial= for the states that are not measured."
        )
    if not mode.trial.filtered.accurate_equations()[1]:
        raise FitError(
            f"The model cannot be integrated accurately with {MOST_SUBSTEPS} steps in each dt. Give the "
            "system a shorter dt; the log can stay as it is."
        )
    return mode


def inverse(matrix: np.ndarray) -> np.ndarray:
    """Of a positive definite matrix, which rounding may have made slightly less than that."""
    lower = lapack.dpotri(_factor(matrix)[0], lower=True)[0]
    return np.tril(lower) + np.tril(lower, -1).T


def _factor(matrix: np.ndarray) -> tuple[np.ndarray, bool]:
    try:
        return cho_factor(matrix, lower=True, check_finite=False)
    except LinAlgError:
        return cho_factor(matrix + 1e-11 * np.diag(np.diag(matrix)), lower=True, check_finite=False)


def find_mode(
    posterior: LogPosterior,
    vector: np.ndarray,
    scales: np.ndarray | None = None,
    *,
    iterations: int = 100,
    gain: float = GAIN,
    progress: Callable[[], object] = lambda: None,
) -> Mode:
    groups, differences = posterior.error_prior.groups, None
    scales = np.full(groups.max(initial=-1) + 1, _SCALE_MEDIAN) if scales is None else scales
    taken_at = vector
    trial, damping, remaining = posterior.trial(vector), 1.0, np.inf
    for _ in range(iterations if np.isfinite(trial.filtered.loss) else 0):
        progress()
        fresh = (
            differences is None or (np.abs(trial.vector - taken_at)[posterior.differenced] > _REFRESH).any()
        )
        if fresh:
            differences, taken_at = None, trial.vector
        curvature = posterior.curvature(trial, differences)
        differences = curvature.differences
        if not np.isfinite(curvature.fisher).all() or not np.isfinite(curvature.gradient).all():
            break
        # While the noise is too small, the Fisher information understates how fast it is corrected.
        excess = max(np.mean(posterior.errors(trial, trial) ** 2) - 1, 0)
        curvature.fisher[posterior.noise, posterior.noise] *= 1 + excess
        covariance, change, scales = _rescaled(posterior, trial, curvature, scales)
        tilt = posterior.restriction(curvature, covariance)
        gradient = curvature.gradient + posterior.prior(trial, scales)[1] + tilt
        remaining = gradient @ covariance @ gradient / 2
        if remaining < gain and change < _SCALE_CHANGE:
            break
        trial, damping, gained = _step(posterior, trial, curvature, scales, tilt, damping)
        if gained < gain / 5 and change < _SCALE_CHANGE and (damping > 1 or not gained):
            if fresh:
                remaining = gained
                break
            differences, damping = None, 1.0
    objective = trial.filtered.loss + posterior.prior(trial, scales)[0]
    return Mode(posterior, trial, scales, objective, remaining)


def polished(mode: Mode, weighted: LogPosterior, gain: float) -> Mode:
    """`mode` by BFGS, in the units of the curvature that `weighted` has there.

    Where errors are large, the Fisher information misses their own curvature, and damping for that stalls
    the parameters that the log barely sees.
    """
    posterior, origin = mode.posterior, mode.trial.vector
    curvature = posterior.curvature(mode.trial)
    covariance = inverse(curvature.fisher + np.diag(weighted.prior(mode.trial, mode.scales)[2]))
    root, tilt = np.linalg.cholesky(covariance), posterior.restriction(curvature, covariance)

    def objective(step: np.ndarray) -> tuple[float, np.ndarray]:
        trial = posterior.trial(origin + root @ step)
        value, slope, _ = posterior.prior(trial, mode.scales)
        gradient = posterior.gradient(trial) + slope + tilt
        return trial.filtered.loss + value + tilt @ trial.vector, root.T @ gradient

    step = minimize(
        objective, 0 * origin, jac=True, method="BFGS", options={"gtol": gain**0.5, "maxiter": 40}
    ).x
    return replace(mode, trial=posterior.trial(origin + root @ step))


def _rescaled(
    posterior: LogPosterior, trial: Iterate, curvature: Curvature, scales: np.ndarray
) -> tuple[np.ndarray, float, np.ndarray]:
    """The covariance, the largest change in a log scale, and scales nearer the peak of their evidence."""
    _, slope, precision = posterior.prior(trial, scales)
    covariance = inverse(curvature.fisher + np.diag(precision))
    if not len(scales):
        return covariance, 0.0, scales
    at, groups = posterior.at.weights, posterior.error_prior.groups
    # Judged at the weights that these scales lead to, since the present ones lag and would oscillate.
    weights = (trial.vector - covariance @ (curvature.gradient + slope))[at]
    size = np.bincount(groups, weights**2 * precision[at])
    determined = np.bincount(groups, 1 - np.diag(covariance)[at] * precision[at])
    prior = np.linalg.inv(_OWN_SPREAD**2 * np.eye(len(scales)) + _SHARED_SPREAD**2)
    slope = size - determined - prior @ np.log(scales / _SCALE_MEDIAN)
    change = np.linalg.solve(np.diag(size + determined) + prior, slope)
    new = np.maximum(scales * np.exp(np.clip(change, -0.5, 0.5)), posterior.least_scales(trial))
    new = np.minimum(new, _LARGEST_SCALE)
    return covariance, float(np.abs(np.log(new / scales)).max()), new


def _step(
    posterior: LogPosterior,
    trial: Iterate,
    curvature: Curvature,
    scales: np.ndarray,
    tilt: np.ndarray,
    damping: float,
) -> tuple[Iterate, float, float]:
    """The next trial, the next damping, and the fall in the objective, which is 0 if none was found.

    `tilt` is a constant slope that is added to the objective.
    """
    prior, slope, precision = posterior.prior(trial, scales)
    gradient = curvature.gradient + slope + tilt

    def attempt(step: np.ndarray) -> tuple[Iterate, float]:
        moved = posterior.trial(trial.vector + step)
        loss = moved.filtered.loss + posterior.prior(moved, scales)[0] + tilt @ step
        return moved, trial.filtered.loss + prior - loss

    attempts = 0
    while attempts < _ATTEMPTS:
        factor = _factor(curvature.fisher + np.diag((1 + damping) * precision))
        step = -cho_solve(factor, gradient)
        if (length := np.abs(np.delete(step, posterior.at.weights)).max()) > _LONGEST_STEP:
            damping = (1 + damping) * max(length / _LONGEST_STEP, 2)
            continue
        attempts += 1
        expected = -step @ (gradient + (curvature.fisher @ step + precision * step) / 2)
        best, gained = attempt(step)
        if gained < expected / 2 and np.isfinite(gained):
            # In a curved valley, undo the part of the errors' change that the linear model missed.
            change = posterior.errors(best, trial) - posterior.errors(trial, trial)
            missed = change - curvature.jacobian @ step
            corrected = attempt(step - cho_solve(factor, curvature.jacobian.T @ missed))
            best, gained = max((best, gained), corrected, key=lambda pair: pair[1])
        if gained > 0:
            # The damping falls while the quadratic model holds, and rises when it does not.
            if gained > 0.6 * expected:
                return best, damping / 4, gained
            return best, damping if gained > 0.25 * expected else 2 * damping + 0.5, gained
        damping = 5 * damping + 2
    return trial, 1.0, 0.0
