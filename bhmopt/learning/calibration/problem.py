"""From a user's tables and options to a posterior, with priors scaled by the best fit of the glass box."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from bhmopt.errors import DataError, FitError, ModelError
from bhmopt.learning.posterior.density import Posterior
from bhmopt.learning.posterior.likelihood import (
    Discrepancy,
    Likelihood,
    Observations,
    ProfiledNoise,
    WhiteNoise,
)
from bhmopt.learning.posterior.modes import Modes, find_modes
from bhmopt.learning.posterior.priors import Prior
from bhmopt.predictors.glass_boxes.function import GlassBox, SelfChecking
from bhmopt.predictors.gp import numbers_by_name
from bhmopt.tables import listing

# A fit closer than this share of an output's spread counts as perfect.
_RESOLUTION = 1e-6
_MOST_FITS = 8
ANCHORED_ABOVE = 50


@dataclass(frozen=True)
class GlassBoxFit:
    """The glass box fitted alone."""

    posterior: Posterior
    #: The parameters' coordinates at each distinct local optimum, best first.
    points: np.ndarray
    data: tuple[Observations, ...]
    #: s₀ of each output: sqrt(SSE / degrees of freedom) at the best one.
    scales: np.ndarray

    def with_likelihoods(self, likelihoods: Sequence[Likelihood]) -> Posterior:
        return replace(self.posterior, likelihoods=tuple(likelihoods))

    def anchored(self, posterior: Posterior) -> Posterior:
        """With many rows, add the prior belief that the discrepancy is no larger than it has to be.

        Without it, dense data let the parameters chase fine detail while a huge discrepancy absorbs the
        trend, and extrapolation becomes far worse than the glass box's own. The factor is
        exp(−λ · mean(r²) / 2s₀²), after the scaled Gaussian process of Gu and Wang (2018).
        """
        columns, likelihoods = list(posterior.columns), list(posterior.likelihoods)
        for column, data, scale in zip(posterior.columns, self.data, self.scales, strict=True):
            if strength := _anchoring(data):
                columns.append(column)
                likelihoods.append(
                    WhiteNoise(data, np.log([scale]) + np.log(data.counts.sum() / strength) / 2, np.zeros(1))
                )
        return replace(posterior, columns=tuple(columns), likelihoods=tuple(likelihoods))

    def noise(self, known: Sequence[float | None], kind: type[WhiteNoise] = WhiteNoise) -> list[WhiteNoise]:
        """Independent noise: log-normal around s₀."""
        priors = (_noise_prior(*one, 1.0) for one in zip(self.data, self.scales, known, strict=True))
        return [
            kind(data, np.log([median]), np.array([width]))
            for data, (median, width) in zip(self.data, priors, strict=True)
        ]

    def discrepancies(
        self, known: Sequence[float | None], kernel: str, spans: np.ndarray
    ) -> list[Discrepancy]:
        """Log-normal priors: length scales around half the span, sd around 1.5 s₀, noise around 0.3 s₀."""
        found = []
        for data, scale, given in zip(self.data, self.scales, known, strict=True):
            noise, width = _noise_prior(data, scale, given, 0.3)
            centre = np.log([*(spans / 2), 1.5 * max(scale, noise), noise])
            found.append(Discrepancy(data, centre, np.array([*[0.5] * len(spans), 1, width]), kernel))
        return found


def _anchoring(data: Observations) -> float:
    """λ: zero up to 50 rows, and never more than half the distinct rows."""
    return min(2 * math.sqrt(max(0, data.counts.sum() - ANCHORED_ABOVE)), len(data.y) / 2)


def _noise_prior(data: Observations, scale: float, known: float | None, share: float) -> tuple[float, float]:
    """The median of the noise's standard deviation, and the standard deviation of its logarithm."""
    if known is not None:
        return max(known, _RESOLUTION * data.spread), 0.0
    # After a perfect fit, the noise would shrink until rounding errors rule the likelihood.
    return (scale, 0.0) if scale <= _RESOLUTION * data.spread else (share * scale, 1.5)


def observations(
    x: pd.DataFrame, y: pd.DataFrame, positive: Sequence[str]
) -> tuple[pd.DataFrame, list[Observations]]:
    """The distinct rows of `x`, and each output's data on them."""
    settings, first, setting_of_row = np.unique(x.to_numpy(), True, True, axis=0)
    data = [
        Observations.of(settings, setting_of_row.ravel(), y[name].to_numpy(), name in positive) for name in y
    ]
    return x.iloc[first], data


def fit_glass_box(
    box: GlassBox,
    settings: pd.DataFrame,
    data: Mapping[str, Observations],
    priors: Sequence[Prior],
    rng: np.random.Generator,
) -> GlassBoxFit:
    """Least squares within the priors, from many starts."""
    floors = [_RESOLUTION * own.spread for own in data.values()]
    likelihoods = [
        ProfiledNoise(own, np.log([floor]), np.zeros(1))
        for own, floor in zip(data.values(), floors, strict=True)
    ]
    columns = tuple(map(box.outputs.index, data))
    posterior = Posterior(
        box, settings[list(box.inputs)].to_numpy(), tuple(priors), columns, tuple(likelihoods)
    )
    screened, starts = (128, 12) if box.needs_solve else (1024, 48)
    candidates = np.column_stack([rng.choice(prior.quantiles, screened) for prior in priors])
    # A range such as (0, 1e12) hides its plausible values in a corner.
    candidates[1::2] *= rng.uniform(1, 6, candidates[1::2].shape)
    candidates[0] = 0
    values = posterior.log_density(candidates)
    valid = np.flatnonzero(np.isfinite(values))
    if not len(valid):
        raise _no_value(posterior, settings, list(data))
    chosen = np.union1d(valid[np.argsort(-values[valid])[: starts // 2]], valid[: starts // 2])
    modes = find_modes(posterior, candidates[chosen])
    if not len(modes.points):
        raise FitError("The glass box has no finite derivative in its parameters at any start.")
    # A discrepancy can make up for a poorer fit, but not for one with errors many times as large.
    near = modes.values[0] - modes.values < 15 + 1.5 * sum(own.counts.sum() for own in data.values())
    scales = np.maximum(_scales(posterior, modes), floors)
    return GlassBoxFit(posterior, modes.points[near][:_MOST_FITS], tuple(data.values()), scales)


def _scales(posterior: Posterior, modes: Modes) -> list[float]:
    """Outputs share the parameters, so the degrees of freedom each loses are the sum of its leverages."""
    data = [likelihood.data for likelihood in posterior.likelihoods]
    residuals, jacobians = zip(
        *((r[0], j[0]) for r, j in posterior.linearized(modes.points[:1])), strict=True
    )
    stack = np.vstack(
        [j * np.sqrt(own.counts)[:, None] / own.spread for j, own in zip(jacobians, data, strict=True)]
    )
    left, singular, _ = np.linalg.svd(stack / (np.linalg.norm(stack, axis=0) + 1e-300), full_matrices=False)
    leverages = np.sum(left[:, singular > 1e-8] ** 2, axis=1)
    lost = [part.sum() for part in np.split(leverages, np.cumsum([len(own.y) for own in data])[:-1])]
    return [
        math.sqrt(own.sum_of_squares(r) / freedom)
        if (freedom := own.counts.sum() - used) > 0.5
        else own.spread
        for own, r, used in zip(data, residuals, lost, strict=True)
    ]


def _no_value(posterior: Posterior, settings: pd.DataFrame, outputs: list[str]) -> FitError:
    box = posterior.glass_box
    theta, where = posterior.parameters(np.zeros((1, len(posterior.priors))))[0], ""
    for name, one, residuals in zip(outputs, posterior.likelihoods, posterior.residuals(theta), strict=True):
        for row in one.data.rows[~np.isfinite(residuals[0])][:1]:
            kind = "positive" if one.data.logarithmic else "finite"
            why = f": {box.explain(posterior.x[row], theta[0])}" if isinstance(box, SelfChecking) else ""
            where = f" At the priors' medians, {name!r} is not {kind} in row {settings.index[row]} of X{why}."
    return FitError(f"The glass box fails on the data for every parameter set tried.{where}")


def joint_modes(posterior: Posterior, fit: GlassBoxFit, *, thorough: bool = True) -> Modes:
    """Climb from each fit, taking its residuals for discrepancy and, if `thorough`, also for noise."""
    points = fit.points if thorough else fit.points[:2]
    starts = np.pad(points, ((0, 0), (0, posterior.dimension - points.shape[1])))
    noisy = np.zeros(posterior.dimension)
    for likelihood, block in zip(posterior.likelihoods, posterior.blocks, strict=True):
        if isinstance(likelihood, Discrepancy) and likelihood.width[-1]:
            noisy[block[-2:]] = -1.5, 0.8
    if thorough and noisy.any():
        starts = np.concatenate([starts, starts + noisy])
    return find_modes(posterior, starts, tolerance=0.02)


def input_spans(x: pd.DataFrame, input_bounds: Mapping[str, Any] | None) -> np.ndarray:
    """The width of each input's declared bounds or, where it has none, of its data."""
    if not isinstance(input_bounds, Mapping | None):
        raise ModelError('input_bounds must give (low, high) by input name, such as {"T": (300, 400)}.')
    spans = {name: float(np.ptp(x[name])) for name in x}
    for name, bounds in (input_bounds or {}).items():
        if name not in spans:
            raise ModelError(f"input_bounds names {name!r}, but X has the columns {listing(spans)}.")
        try:
            low, high = map(float, bounds)
        except (TypeError, ValueError):
            low = high = math.nan
        if not 0 < high - low < math.inf:
            raise ModelError(
                f"input_bounds of {name!r} must be finite (low, high), low first, not {bounds!r}."
            )
        spans[name] = high - low
    if constant := [name for name, span in spans.items() if span <= 1e-12 * x[name].abs().max()]:
        raise DataError(
            f"Column {listing(constant)} of X is constant, so the data cannot show how far from that "
            "value the model holds. Give its range in input_bounds, or drop the column."
        )
    return np.array(list(spans.values()))


def known_noise(noise_sd: float | Mapping[str, float] | None, outputs: Sequence[str]) -> list[float | None]:
    if noise_sd is None:
        return [None] * len(outputs)
    names = [name for name in outputs if name in noise_sd] if isinstance(noise_sd, Mapping) else outputs
    known = dict(
        zip(names, numbers_by_name(noise_sd, names or outputs, "noise_sd", at_least=0), strict=False)
    )
    return [known.get(name) for name in outputs]


def positive_outputs(positive: bool | str | Sequence[str], y: pd.DataFrame) -> tuple[str, ...]:
    if isinstance(positive, bool):
        positive = list(y) if positive else []
    names = (positive,) if isinstance(positive, str) else tuple(positive)
    if unknown := [name for name in names if name not in y]:
        raise ModelError(f"positive names {listing(unknown)}, but Y has the columns {listing(y)}.")
    for name in names:
        if len(bad := y[name][y[name] <= 0]):
            raise DataError(
                f"Column {name!r} of Y is declared positive, but is {bad.iloc[0]} in row {bad.index[0]}."
            )
    return names
