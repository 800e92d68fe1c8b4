"""The least-squares fits of a glass box alone, as a tool that takes the physics as right would find them."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
from scipy.optimize import least_squares

from bhmopt.numerics.matrices import ROUNDING, leverages
from bhmopt.physics.base import GlassBox
from bhmopt.predictors.estimates import PriorRanges

# A fit is "about as good" while its χ² exceeds the best by less than this: a likelihood ratio of 90.
_AS_GOOD = 9.0
# Screening takes about a tenth of a second at this many Jacobian entries.
_SCREENED_ENTRIES = 3_000_000
# The share of the parameters that each round of the search draws anew. It ends early if two gain nothing.
_REDRAWN = (1.0, 0.3, 0.5, 0.3, 0.5, 0.3, 0.5)
# A fit has settled when a fresh descent lowers χ² by less than this: a hundredth of a standard error.
_SETTLED, _MOST_DESCENTS = 1e-4, 10
# The share of a parameter's Newton step at which to look for a value.
_NUDGE = 1e-3


@dataclass(frozen=True, eq=False)
class LeastSquares:
    box: GlassBox
    #: The glass box's inputs, and for each of its outputs the readings and their weights, 0 where not used.
    x: np.ndarray
    y: np.ndarray
    weights: np.ndarray
    priors: PriorRanges
    #: The outputs whose weights are the reciprocals of known standard deviations.
    known_noise: tuple[int, ...] = ()

    @cached_property
    def _used(self) -> np.ndarray:
        return self.weights > 0

    @np.errstate(all="ignore")
    def residuals(self, theta: np.ndarray) -> np.ndarray:
        """(parameter sets, readings)"""
        return ((self.box.values(self.x, theta) - self.y) * self.weights)[:, self._used]

    @np.errstate(all="ignore")
    def jacobian(self, theta: np.ndarray) -> np.ndarray:
        slopes = self.box.sensitivities(self.x, theta[None])[1][0] * self.weights[..., None]
        return np.nan_to_num(slopes[self._used], posinf=0, neginf=0)

    @np.errstate(all="ignore")
    def sums_of_squares(self, theta: np.ndarray) -> np.ndarray:
        return np.nan_to_num(np.sum(self.residuals(theta) ** 2, axis=1), nan=np.inf, posinf=np.inf)

    def variance(self, best: np.ndarray) -> float:
        """The residual variance. With no readings to spare it is unknown, and so infinite."""
        if self.known_noise:
            return 1.0
        freedom = self._used.sum() - round(leverages(self.jacobian(best)).sum())
        return self._mean_square(self.residuals(best[None])[0], self._used, freedom) if freedom else np.inf

    def _mean_square(self, residuals: np.ndarray, readings: np.ndarray, freedom: float) -> float:
        # Rounding sets a floor, so that a perfect fit has finite information.
        floor = np.mean((ROUNDING * self.y * self.weights)[readings] ** 2) or ROUNDING**2
        return max(residuals @ residuals / freedom, floor)

    def settled(self, theta: np.ndarray) -> tuple[Self, np.ndarray, bool]:
        """Descend from `theta`, and weigh each output by the noise that the fit leaves in it, in turn.

        Returns the problem with its last weights, the fit, and whether that has stopped moving.
        """
        problem = self
        for descent in range(_MOST_DESCENTS):
            # A descent stalls where the glass box ends, unless it is told of that edge as a bound.
            blocked = problem.blocked_moves(theta).sum(axis=0)
            low = np.where(blocked < 0, theta, self.priors.low)
            high = np.where(blocked > 0, theta, self.priors.high)
            within = replace(problem, priors=replace(self.priors, low=low, high=high))
            start, theta = theta, within._descend(theta, closely=True)
            before, after = problem.sums_of_squares(np.array([start, theta]))
            if descent and before - after <= _SETTLED * problem.variance(theta):
                return problem, theta, True
            problem = problem._reweighted(theta)
        return problem, theta, False

    def blocked_moves(self, theta: np.ndarray) -> np.ndarray:
        """Small moves of one parameter (rows) that the data ask for, but after which there is no value."""
        slopes = self.jacobian(theta)
        steps = -self.residuals(theta[None])[0] @ slopes / (np.sum(slopes**2, axis=0) + 1e-300)
        moves = np.diag(_NUDGE * np.clip(steps, self.priors.low - theta, self.priors.high - theta))
        return moves[np.isinf(self.sums_of_squares(theta + moves))]

    def _reweighted(self, theta: np.ndarray) -> Self:
        """Outputs share the parameters, so the degrees of freedom each loses are the sum of its leverages."""
        spare = 1 - leverages(self.jacobian(theta))
        residuals, weights = self.residuals(theta[None])[0], self.weights.copy()
        for output in np.setdiff1d(np.arange(weights.shape[1]), self.known_noise):
            readings = self._used & (np.arange(weights.shape[1]) == output)
            rows = readings[self._used]
            if (freedom := spare[rows].sum()) > 0.5:
                weights[:, output] /= np.sqrt(self._mean_square(residuals[rows], readings, freedom))
        return replace(self, weights=weights)

    def optima(self, starts: np.ndarray) -> list[np.ndarray]:
        """The best fit, sought from `starts` and all over the priors, then others about as good."""
        ends = np.array([self._descend(start) for start in starts])
        if not self.box.needs_solve:
            ends = self.searched(ends)
        best = self._descend(ends[self.sums_of_squares(ends).argmin()], closely=True)
        ends = np.vstack([best, ends])
        sums, variance = self.sums_of_squares(ends), self.variance(best)
        if np.isinf(variance):
            return [best]
        excess = (sums - sums[0]) / variance
        # Between fits that the data cannot tell apart, as in a symmetric model, the priors choose.
        below, median, above = self.priors.at(0.16, 0.5, 0.84)
        from_prior = np.sum(((ends - median) / (above - below)) ** 2, axis=1)
        from_prior[0] *= 1 - 1e-3
        order = np.lexsort((from_prior, np.where(excess < 1e-6, 0, excess)))
        kept = [ends[order[0]]]
        for end in ends[order[excess[order] < _AS_GOOD]]:
            if all(self._separate(end, other, variance) for other in kept):
                # It may only have stopped early in a long valley.
                end = self._descend(end, closely=True)
                kept += [end] * all(self._separate(end, other, variance) for other in kept)
        return kept

    def searched(self, ends: np.ndarray) -> np.ndarray:
        """`ends`, and the optima from the best of many prior draws and from redrawing part of the best."""
        rng, size = np.random.default_rng(0), ends.shape[1]
        count = int(np.clip(_SCREENED_ENTRIES // (self.y.size * size), 32, 2048))
        linear = self._linear_parameters(ends[self.sums_of_squares(ends).argmin()], rng)
        lowest: list[float] = []
        for redrawn in _REDRAWN * (not linear.all()):
            sums = self.sums_of_squares(ends)
            best, lowest = ends[sums.argmin()], [*lowest, sums.min()]
            if len(lowest) > 3 and lowest[-1] > 0.999 * lowest[-3]:
                break
            trials = rng.permuted(rng.choice(self.priors.quantiles, count), axis=0)
            # A range such as (0, 1e6) hides its plausible values near zero.
            trials[::2] *= 10 ** rng.uniform(-3, 0, trials[::2].shape)
            trials = np.where(rng.random(trials.shape) < redrawn, trials, best)
            trials = np.where((self.priors.low < trials) & (trials < self.priors.high), trials, best)
            trials = self._projected(trials[(trials != best)[:, ~linear].any(axis=1)], linear)
            starts = trials[np.argsort(self.sums_of_squares(trials))[:4]]
            ends = np.vstack([ends, *map(self._descend, starts)])
        return ends

    @np.errstate(all="ignore")
    def _linear_parameters(self, theta: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """A set of parameters in which the glass box is jointly linear, as a mask."""
        linear, slopes = np.zeros(len(theta), dtype=bool), self.jacobian(theta)
        moved = theta + rng.uniform(0.1, 0.2, len(theta)) * (np.abs(theta) + (theta == 0))
        for i in range(len(theta)):
            linear[i] = True
            other = self.jacobian(np.where(linear, moved, theta))
            linear[i] = np.allclose(other[:, linear], slopes[:, linear], rtol=1e-9, atol=0)
        return linear

    @np.errstate(all="ignore")
    def _projected(self, theta: np.ndarray, linear: np.ndarray) -> np.ndarray:
        """Each parameter set with its linear parameters at their best: variable projection."""
        values, slopes = self.box.sensitivities(self.x, theta)
        misfit = ((self.y - values) * self.weights)[:, self._used]
        slopes = (slopes[..., linear] * self.weights[..., None])[:, self._used]
        unit = np.linalg.norm(slopes, axis=1, keepdims=True) + 1e-300
        slopes = np.nan_to_num(slopes / unit, posinf=0, neginf=0)
        normal = slopes.mT @ slopes + 1e-12 * np.eye(linear.sum())
        theta[:, linear] += np.linalg.solve(normal, slopes.mT @ misfit[..., None])[..., 0] / unit[:, 0]
        return np.clip(theta, self.priors.low, self.priors.high)

    def _separate(self, one: np.ndarray, other: np.ndarray, variance: float) -> bool:
        """Whether a ridge of poor fits lies between two good ones. A valley that merely bends has none."""
        ends, middle = self.sums_of_squares(np.array([one, other])).max(), (one + other) / 2
        if self.sums_of_squares(middle[None])[0] < ends + _AS_GOOD * variance:
            return False
        reached = self._descend(middle)
        share = np.median(((reached - one) / np.where(other == one, np.nan, other - one))[other != one])
        return not (0.1 < share < 0.9 and self.sums_of_squares(reached[None])[0] < ends + variance)

    @np.errstate(all="ignore")
    def _descend(self, start: np.ndarray, *, closely: bool = False) -> np.ndarray:
        tolerance, evaluations = (1e-14, 1000) if closely else (1e-7, 60)
        if np.isinf(size := np.sqrt(self.sums_of_squares(start[None])[0])) or size == 0:
            return start
        # SciPy's tolerances are partly absolute, so the start and its residuals are scaled to about 1.
        unit = np.maximum(np.abs(start), 1e-12 * np.ptp(self.priors.at(0.16, 0.84), axis=0))
        low, high = self.priors.low / unit, self.priors.high / unit

        def unscaled(scaled: np.ndarray) -> np.ndarray:
            # Rounding must not take it past a bound, where the glass box may end.
            return np.clip(scaled * unit, self.priors.low, self.priors.high)

        found = least_squares(
            lambda scaled: self.residuals(unscaled(scaled)[None])[0] / size,
            np.clip(start / unit, low, high),
            lambda scaled: self.jacobian(unscaled(scaled)) * unit / size,
            bounds=(low, high),
            x_scale="jac",
            ftol=tolerance,
            xtol=tolerance,
            gtol=None,
            max_nfev=evaluations // (5 if self.box.needs_solve else 1),
        )
        return unscaled(found.x)
