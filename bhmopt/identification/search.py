"""The posterior's mode by Levenberg–Marquardt, with the discrepancy's scales set by their evidence."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
from scipy.linalg import LinAlgError, cho_factor, cho_solve, lapack
from scipy.optimize import minimize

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
    refresh: float = _REFRESH,
    progress: Callable[[], object] = lambda: None,
) -> Mode:
    groups, differences = posterior.error_prior.groups, None
    scales = np.full(groups.max(initial=-1) + 1, _SCALE_MEDIAN) if scales is None else scales
    trial, damping, remaining = posterior.trial(vector), 1.0, np.inf
    for _ in range(iterations if np.isfinite(trial.filtered.loss) else 0):
        progress()
        fresh = (
            differences is None
            or np.abs(trial.vector - differences.vector)[posterior.differenced].max(initial=0) > refresh
        )
        curvature = posterior.curvature(trial, None if fresh else differences)
        differences = curvature.differences
        if not np.isfinite(curvature.fisher).all() or not np.isfinite(curvature.gradient).all():
            break
        # While the noise is too small, the Fisher information understates how fast it is corrected.
        excess = max(np.mean(posterior.errors(trial, trial) ** 2) - 1, 0)
        curvature.fisher[posterior.noise, posterior.noise] *= 1 + excess
        covariance, change, scales = _rescaled(posterior, trial, curvature, scales)
        step = _Step(posterior, trial, curvature, scales, posterior.restriction(curvature, covariance))
        remaining = step.gradient @ covariance @ step.gradient / 2
        if remaining < gain and change < _SCALE_CHANGE:
            break
        trial, damping, gained = step.taken(damping)
        if gained < gain / 5 and change < _SCALE_CHANGE and (damping > 1 or not gained):
            if fresh:
                remaining = gained
                break
            differences, damping = None, 1.0
    objective = trial.filtered.loss + posterior.prior(trial, scales)[0]
    return Mode(posterior, trial, scales, objective, remaining)


def polished(mode: Mode, weighted: LogPosterior) -> Mode:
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

    step = minimize(objective, 0 * origin, jac=True, method="BFGS", options={"gtol": 3e-3, "maxiter": 40}).x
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


class _Step:
    """One iteration's quadratic model. `tilt` is a constant slope that is added to the objective."""

    def __init__(
        self,
        posterior: LogPosterior,
        trial: Iterate,
        curvature: Curvature,
        scales: np.ndarray,
        tilt: np.ndarray,
    ) -> None:
        self.posterior, self.trial, self.curvature = posterior, trial, curvature
        self.scales, self.tilt = scales, tilt
        _, slope, self.precision = posterior.prior(trial, scales)
        self.gradient, self.start = curvature.gradient + slope + tilt, self._objective(trial)

    def _objective(self, trial: Iterate) -> float:
        return trial.filtered.loss + self.posterior.prior(trial, self.scales)[0] + self.tilt @ trial.vector

    def taken(self, damping: float) -> tuple[Iterate, float, float]:
        """The next trial, the next damping, and the fall in the objective, which is 0 if none was found."""
        posterior, fisher, vector = self.posterior, self.curvature.fisher, self.trial.vector
        limited, attempts = np.setdiff1d(np.arange(len(vector)), posterior.at.weights), 0
        while attempts < _ATTEMPTS:
            factor = _factor(fisher + np.diag((1 + damping) * self.precision))
            step = -cho_solve(factor, self.gradient)
            if (length := np.abs(step[limited]).max()) > _LONGEST_STEP:
                damping = (1 + damping) * max(length / _LONGEST_STEP, 2)
                continue
            expected = -step @ (self.gradient + (fisher @ step + self.precision * step) / 2)
            best = posterior.trial(vector + step)
            gained, attempts = self.start - self._objective(best), attempts + 1
            if gained < expected / 2 and np.isfinite(gained):
                # In a curved valley, undo the part of the errors' change that the linear model missed.
                jacobian = self.curvature.jacobian
                missed = posterior.errors(best, self.trial) - posterior.errors(self.trial, self.trial)
                correction = -cho_solve(factor, jacobian.T @ (missed - jacobian @ step))
                corrected = posterior.trial(vector + step + correction)
                if self.start - self._objective(corrected) > gained:
                    best, gained = corrected, self.start - self._objective(corrected)
            if gained > 0:
                # The damping falls while the quadratic model holds, and rises when it does not.
                if gained > 0.6 * expected:
                    return best, damping / 4, gained
                return best, damping if gained > 0.25 * expected else 2 * damping + 0.5, gained
            damping = 5 * damping + 2
        return self.trial, 1.0, 0.0
