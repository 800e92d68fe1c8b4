"""The fit with a discrepancy, with its bands sized by how it predicts rows that it has not seen."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy.special import ndtri, stdtrit

from bhmopt.filtering.equations import Coefficients, Uncertainty
from bhmopt.filtering.timeline import Timeline
from bhmopt.identification.feedback import fed_back_inputs
from bhmopt.identification.laplace import Laplace
from bhmopt.identification.left_out import FOLDS, Refits, long_runs, short_runs
from bhmopt.identification.likelihood import Iterate, LogPosterior
from bhmopt.identification.noise_fit import fitted_noise
from bhmopt.identification.scales import follows, sensor_sizes
from bhmopt.identification.search import Mode
from bhmopt.identification.tempering import modest_offsets, stepwise_fit, tempered_fit

#: The next log differs from this one by more than its folds differ, so its errors are about this much larger.
_MARGIN = 1.4
#: The logarithms of the factors that are tried on the posterior's variance. Their prior is a unit normal.
_LOG_FACTORS = np.linspace(-3, 3, 121)


@dataclass(frozen=True, eq=False)
class DiscrepancyFit:
    #: The fit, whose noise was held.
    mode: Mode
    #: The same model with the noise that the readings really have, and its pass of the filter.
    stepwise: LogPosterior
    trial: Iterate
    #: The log as free runs, and the fits without each of them.
    free: Timeline
    refits: Refits
    #: The offsets' sizes in a free run, and for a controller.
    offset_sd: np.ndarray
    running_offset_sd: np.ndarray

    @cached_property
    def left_out_errors(self) -> np.ndarray:
        """Each sensor's root mean square error in free runs of left-out rows."""
        return self.refits.error_sizes(replace(self.stepwise, timeline=self.free), self._noise)

    def plain_errors(self, plain: Mode) -> np.ndarray:
        """The same for the `plain` fit."""
        free = replace(plain.posterior, timeline=self.free)
        return Refits.of(plain, self.free).error_sizes(free, plain.trial.vector[free.noise])

    def coefficients(self) -> Coefficients:
        fitted = self.trial.filtered.coefficients
        return replace(fitted, offset_sd=self.offset_sd, running_offset_sd=self.running_offset_sd)

    def uncertainty(self, posterior: Laplace) -> Uncertainty:
        held, real = (trial.filtered.innovations.log_variance for trial in (self.mode.trial, self.trial))
        tempering = max(float(np.exp((held - real)[self.stepwise.used].mean())), 1.0)
        long = replace(self.stepwise, timeline=self.free)
        # A controller tracks a lasting error itself, so only what is left of the posterior's effect counts.
        short = replace(self.stepwise, timeline=short_runs(self.stepwise.timeline))
        short = _with_offsets(short, short.medians.offset_sd + self.running_offset_sd * (self.free.runs == 1))
        factors = self._widening(long, _MARGIN, 1.0), self._widening(short, 1.0, tempering**-0.5)
        return replace(posterior.uncertainty(*factors), tempering=tempering)

    @property
    def _noise(self) -> np.ndarray:
        return self.trial.vector[self.stepwise.noise]

    @np.errstate(all="ignore")
    def _widening(self, free: LogPosterior, margin: float, median: float) -> float:
        """The most probable factor on the posterior's variance, given the left-out errors of `free` runs."""
        squares, variances = self.refits.misses(free, self._noise)
        total = 1 + median * np.exp(_LOG_FACTORS)[:, None] * variances
        losses = np.mean(np.log(total) + margin**2 * squares / total, axis=1)
        # A fold's errors all come from one fit, so together they count as two readings.
        losses = np.nan_to_num(2 * FOLDS * losses) + _LOG_FACTORS**2
        return median * float(np.exp(_LOG_FACTORS[np.argmin(losses)]))


def fit_discrepancy(
    posterior: LogPosterior, first: Mode, plain: Mode, progress: Callable[[], object]
) -> DiscrepancyFit:
    """It sets out from the `plain` fit, or from the `first`, which has disturbances, if free runs mislead."""
    fed_back = fed_back_inputs(posterior.equations.physics, posterior.timeline.log)
    earlier = plain if follows(plain.trial.filtered) and not fed_back else first
    vector = posterior.resumed(earlier.posterior, earlier.trial.vector)
    by_rates, runs = posterior.medians.offset_sd, posterior.timeline.runs
    by_effects = modest_offsets(posterior, vector, sensor_sizes(posterior.timeline)[0])
    # One run cannot tell its offset from the repeatable error.
    posterior = _with_offsets(posterior, by_effects * (runs > 1))
    fit = tempered_fit if earlier is plain else stepwise_fit
    mode = fit(posterior, vector, earlier.trial.filtered.errors, progress)
    free = long_runs(mode)

    # One-step errors alone would size a disturbance by what it does in a step, whatever that adds up to. Free
    # runs count as much, and must be explained by a disturbance that is smaller by the margin.
    smaller = replace(posterior.medians, disturbance_sd=posterior.medians.disturbance_sd / _MARGIN)
    vector = mode.trial.vector.copy()
    vector[posterior.at.sensor_sd] = 0
    vector[posterior.at.disturbance_sd] += 1
    trial = posterior.trial(
        fitted_noise([posterior, replace(posterior, timeline=free, medians=smaller)], vector)
    )
    offsets = (
        _widened(trial.filtered.coefficients.offset_sd, prior, runs) for prior in (by_effects, by_rates)
    )
    return DiscrepancyFit(mode, posterior, trial, free, Refits.of(mode, free), *offsets)


def _with_offsets(posterior: LogPosterior, sizes: np.ndarray) -> LogPosterior:
    return replace(posterior, medians=replace(posterior.medians, offset_sd=sizes))


def _widened(offset_sd: np.ndarray, prior: np.ndarray, runs: int) -> np.ndarray:
    """The offsets' sizes, widened for the few runs that they rest on."""
    # The prior counts as one more run: it draws a small size up, and adds a degree of freedom to Student's t.
    # Under three runs the size is mostly the prior's anyway.
    student = stdtrit(max(runs, 3) + 1, 0.95) / ndtri(0.95)
    return np.maximum(prior ** (1 / runs) * offset_sd ** (1 - 1 / runs), student * offset_sd)
