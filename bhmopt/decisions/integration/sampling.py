"""Risk measures of a sample of the outputs. No closed form, rule or scenario enters, so it can judge them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from bhmopt.decisions.integration.normals import Normals

#: A sound value is this many standard errors off about once in a million checks.
_STANDARD_ERRORS = 5.0
#: A standard error is only trusted if at least this many points make up the variance.
_FEWEST_EFFECTIVE = 30


def stratified(weights: np.ndarray, count: int) -> np.ndarray:
    """`count` positions, each as often as its weight says."""
    total = np.cumsum(weights)
    return np.searchsorted(total, total[-1] * (np.arange(count) + 0.5) / count)


def correlated_normals(covariance: np.ndarray, members: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """A row of N(0, covariance[member]) for each of `members`. A single covariance is shared by all."""
    used, position = np.unique(members if len(covariance) > 1 else 0, return_inverse=True)
    sizes = np.sqrt(np.abs(np.diagonal(covariance[used], axis1=1, axis2=2))) + 1e-150
    values, vectors = np.linalg.eigh(covariance[used] / sizes[:, :, None] / sizes[:, None])
    factor = sizes[:, :, None] * vectors * np.sqrt(values.clip(0))[:, None]
    scores = rng.standard_normal((len(members), factor.shape[-1]))
    if len(used) == 1:
        return scores @ factor[0].T
    return sum(factor[position, :, j] * scores[:, j, None] for j in range(factor.shape[-1]))  # type: ignore[return-value]


def weighted_quantile(values: np.ndarray, weights: np.ndarray, level: Any) -> Any:
    """The least of `values` with at least `level` of the weight at or below it."""
    order = np.argsort(values)
    return values[order[np.searchsorted(np.cumsum(weights[order]), level - 1e-12).clip(0, len(order) - 1)]]


def statistic(measure: Any, values: np.ndarray, weights: np.ndarray) -> tuple[float, np.ndarray]:
    """The measure of these `values` of its function, and terms whose mean has the same sampling error."""
    if measure.name in ("quantile", "cvar"):
        threshold = weighted_quantile(values, weights, measure.level)
        if measure.name == "quantile":
            return float(threshold), values
        values = threshold + np.maximum(values - threshold, 0) / (1 - measure.level)
    if measure.name == "std":
        squares = (values - weights @ values) ** 2
        std = np.sqrt(weights @ squares)
        return float(std), squares / (2 * std + 1e-300)
    return float(weights @ values), values


@dataclass(frozen=True)
class SampledValue:
    value: float
    #: The standard deviation of the measure's function.
    spread: float
    #: Whether the value that was claimed is within the sample's error of it.
    agrees: bool


@np.errstate(all="ignore")
def sampled(
    measure: Any, normals: Normals, leaves: Sequence[Any], claimed: float, slack: float, count: int
) -> SampledValue:
    """Draw `count` outputs from `normals` at its one point. `claimed` may be `slack` off the true value."""
    members, weights = stratified(normals.weights, count), np.full(count, 1 / count)
    y = normals.mean[members, 0] + correlated_normals(
        normals.covariance[:, 0], members, np.random.default_rng(0)
    )
    y[:, normals.logarithmic] = np.exp(y[:, normals.logarithmic])
    outputs = dict(zip(normals.outputs, y.T, strict=True))
    values = np.broadcast_to(measure.formula.evaluate(outputs, leaves=leaves)[""], count).astype(float)
    # A function may have no value in a tail too thin to matter, as a logarithm far below the mean.
    if np.isfinite(values).mean() > 0.999:
        values = np.where(np.isfinite(values), values, np.nanmedian(values))
    value, terms = statistic(measure, values, weights)
    if measure.name in ("probability", "quantile"):
        level = np.clip(getattr(measure, "level", claimed), 0, 1)
        error = _STANDARD_ERRORS * (np.sqrt(level * (1 - level) / count) + 1 / count)
        low, high = value - error, value + error
        if measure.name == "quantile":
            low = weighted_quantile(values, weights, level - error) if level > error else -np.inf
            high = weighted_quantile(values, weights, level + error) if level + error < 1 else np.inf
    else:
        squares = (terms - terms.mean()) ** 2
        trusted = squares.sum() ** 2 > _FEWEST_EFFECTIVE * (squares**2).sum()
        error = _STANDARD_ERRORS * terms.std() / np.sqrt(count) if trusted else np.inf
        low, high = value - error, value + error
    slack += 1e-9 * abs(claimed)
    return SampledValue(value, float(values.std()), not (claimed < low - slack or claimed > high + slack))
