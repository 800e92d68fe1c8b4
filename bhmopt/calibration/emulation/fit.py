"""Choose the Gaussian process of one output by the marginal likelihood of its runs.

The candidates are a smooth and a rough kernel, on the output and, if it is positive, on its logarithm.
"""

from dataclasses import dataclass, replace
from itertools import product

import numpy as np
from scipy.optimize import minimize
from scipy.spatial.distance import cdist

from bhmopt.gp.conditioning import by_position, misfit
from bhmopt.gp.kernels import KERNELS, correlation_and_decay
from bhmopt.physics.emulator_process import EmulatedOutput, warped

#: The exact Gaussian process takes seconds at this size, and grows as its cube.
MOST_RUNS = 3000
#: A warp is divided by, so it stays above zero. The largest spreads nine decades evenly.
LEAST_WARP, _MOST_WARP = 0.01, 21.0
# The least nugget leaves a Cholesky factor four digits; the largest is a simulator that is all noise.
_LOG_NUGGETS = (np.log(1e-11), 2.0)
_LOG_LENGTHS = (np.log(0.02), np.log(200.0))
# Weak priors, on log length scales about 1 and on warps, which matter only with few runs.
_LENGTH_SD, _WARP_SD = 1.5, 2.0
_MOST_FITTED = 400  # runs that settle the hyperparameters; the cost grows as their cube
_FOLDS = 5  # each costs a fit, and leaves out a fifth of the runs
_FIRST_STEPS, _MOST_STEPS = 15, 80  # of L-BFGS: enough to rank the candidates, and to finish the best


@dataclass(frozen=True, eq=False)
class _Likelihood:
    """Of h: the log length scales, the warps, then two log nuggets. The variance is profiled."""

    kernel: str
    inputs: int
    shares: np.ndarray
    responses: np.ndarray
    logarithmic: bool
    remoteness: np.ndarray
    usual_warps: np.ndarray

    def taken(self, rows: np.ndarray) -> "_Likelihood":
        return replace(
            self, **{name: getattr(self, name)[rows] for name in ("shares", "responses", "remoteness")}
        )

    def process(self, h: np.ndarray) -> EmulatedOutput:
        (log_lengths, warps), nuggets = np.split(h[:-2], 2), self.nuggets(h)
        runs = self.kernel, self.inputs, self.shares, self.responses, self.logarithmic
        unit = EmulatedOutput(
            *runs, warps, np.exp(log_lengths), float(nuggets[0, 0]), nuggets.sum(axis=0), 1.0
        )
        # The likelihood's variance is right only if the kernel is. Runs left out show the error itself.
        # They too have had a say in the hyperparameters, which costs two degrees of freedom each.
        variance = np.mean(unit.standardised_errors() ** 2) * (1 + 2 * len(h) / len(self.shares))
        return replace(unit, variance=max(float(variance), 1e-200))

    def nuggets(self, h: np.ndarray) -> np.ndarray:
        """(2, runs): the simulator's numerical noise, and an allowance that grows away from the posterior."""
        return np.exp(h[-2:, None]) * np.array([np.ones(len(self.shares)), self.remoteness])

    def __call__(self, h: np.ndarray) -> tuple[float, np.ndarray]:
        """Minus the log posterior, and its gradient."""
        log_lengths, warps = np.split(h[:-2], 2)
        u = warped(self.shares, warps) / np.exp(log_lengths)
        x, theta = np.split(u, [self.inputs], axis=1)
        in_x, decay_x = correlation_and_decay(self.kernel, cdist(x, x, "sqeuclidean"))
        in_theta, decay_theta = correlation_and_decay(self.kernel, cdist(theta, theta, "sqeuclidean"))
        nuggets = self.nuggets(h)
        covariance = in_x * in_theta + np.diag(nuggets.sum(axis=0))
        try:
            value, _, by_entry = misfit(covariance, self.responses - self.responses.mean(), any_scale=True)
        except np.linalg.LinAlgError:
            return 1e12, np.zeros(len(h))
        by_x = by_position(by_entry * decay_x * in_theta, x)
        by_u = np.hstack([by_x, by_position(by_entry * decay_theta * in_x, theta)])
        bend = self.shares * np.exp(warps) / (1 + np.expm1(warps) * self.shares) / np.exp(log_lengths) - u
        scores = np.r_[log_lengths / _LENGTH_SD, (warps - self.usual_warps) / _WARP_SD]
        gradient = np.r_[-np.sum(by_u * u, axis=0), np.sum(by_u * bend, axis=0) / warps]
        gradient += scores / np.repeat([_LENGTH_SD, _WARP_SD], len(warps))
        return value + scores @ scores / 2, np.r_[gradient, nuggets @ np.diag(by_entry)]

    def fitted(self, start: np.ndarray, steps: int) -> tuple[float, np.ndarray]:
        size = len(self.usual_warps)
        bounds = [_LOG_LENGTHS] * size + [(LEAST_WARP, _MOST_WARP)] * size + [_LOG_NUGGETS] * 2
        options = {"maxiter": steps, "maxfun": 2 * steps, "maxls": 8, "ftol": 1e-5}
        result = minimize(self, start, jac=True, method="L-BFGS-B", bounds=bounds, options=options)
        return result.fun, result.x


def fit_output(
    shares: np.ndarray,
    results: np.ndarray,
    inputs: int,
    usual_warps: np.ndarray,
    focus: np.ndarray | None = None,
    earlier: EmulatedOutput | None = None,
) -> EmulatedOutput:
    """`focus` holds parameter sets, as shares too, near which the emulator should be best."""
    shares, results = shares[np.isfinite(results)], results[np.isfinite(results)]
    remoteness = np.zeros(len(shares))
    if focus is not None:
        own, wanted = (warped(theta, usual_warps[inputs:]) for theta in (shares[:, inputs:], focus))
        # The variance of what a straight line misses grows as the fourth power of the distance.
        remoteness = cdist(own, wanted).min(axis=1) ** 4
    start = np.r_[np.zeros(len(usual_warps)), usual_warps.clip(0.5), np.log([1e-6, 1e-4])]
    if earlier is not None:
        start = np.r_[np.log(earlier.lengths), earlier.warps, np.log([10 * earlier.nugget, 1e-4])]
    some, found = np.random.default_rng(0).permutation(len(shares))[:_MOST_FITTED], []
    for kernel, logarithmic in product(KERNELS, (False, True)[: 1 + int(results.min() > 0)]):
        responses = np.log(results) if logarithmic else results
        runs = _Likelihood(kernel, inputs, shares, responses, logarithmic, remoteness, usual_warps)
        value, h = runs.taken(some).fitted(start, _FIRST_STEPS)
        found.append((value + logarithmic * responses[some].sum(), h, runs))
    _, h, runs = min(found, key=lambda candidate: candidate[0])
    process = runs.process(runs.taken(some).fitted(h, _MOST_STEPS)[1])
    if focus is not None:
        return process
    return replace(process, variance=process.variance * _overconfidence(runs.taken(some), start))


def _overconfidence(runs: _Likelihood, start: np.ndarray) -> float:
    """How many times its stated variance the error is, at runs that had no say in the hyperparameters."""
    groups = np.unique(runs.shares[:, runs.inputs :], axis=0, return_inverse=True)[1].ravel()
    folds, squares = (groups if groups.max() > 1 else np.arange(len(groups))) % _FOLDS, []
    for fold in np.unique(folds):
        known, held = runs.taken(folds != fold), runs.taken(folds == fold)
        process = replace(known.process(known.fitted(start, _MOST_STEPS // 2)[1]), logarithmic=False)
        errors = np.diag(process.values(*np.split(held.shares, [runs.inputs], axis=1))) - held.responses
        variances = np.abs(np.diag(process.covariance(held.shares))) + process.variance * process.nugget
        squares.append(errors**2 / variances)
    return max(1.0, float(np.concatenate(squares).mean()))
