"""Risk measures of a sample of the outputs. No closed form, rule or scenario enters, so it can judge them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.special import ndtri

from bhmopt.decisions.integration.normals import Normals
from bhmopt.numerics.compression import stratified
from bhmopt.numerics.matrices import scaled_spectrum


def correlated_normals(covariance: np.ndarray, members: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """A row of N(0, covariance[member]) for each of `members`. A single covariance is shared by all."""
    used, position = np.unique(members if len(covariance) > 1 else 0, return_inverse=True)
    sizes, values, vectors = scaled_spectrum(covariance[used])
    factor = sizes[:, :, None] * vectors * np.sqrt(values)[:, None]
    scores = rng.standard_normal((len(members), factor.shape[-1]))
    if len(used) == 1:
        return scores @ factor[0].T
    return sum(factor[position, :, j] * scores[:, j, None] for j in range(factor.shape[-1]))  # type: ignore[return-value]


def weighted_quantile(values: np.ndarray, weights: np.ndarray, level: Any) -> Any:
    """The least of `values` with at least `level` of the weight at or below it."""
    order = np.argsort(values)
    return values[order[np.searchsorted(np.cumsum(weights[order]), level - 1e-12).clip(0, len(order) - 1)]]


def normal_scores(values: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The standard normal score of the middle of each value's weight, and the values, in rising order."""
    order = np.argsort(values)
    return ndtri(np.cumsum(weights[order]) - weights[order] / 2), values[order]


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
    errors = correlated_normals(normals.covariance[:, 0], members, np.random.default_rng(0))
    y = normals.mean[members, 0] + errors
    y[:, normals.logarithmic] = np.exp(y[:, normals.logarithmic])
    outputs = dict(zip(normals.outputs, y.T, strict=True))
    values = np.broadcast_to(measure.formula.evaluate(outputs, leaves=leaves)[""], count).astype(float)
    # A function may have no value in a tail too thin to matter, as a logarithm far below the mean.
    if np.isfinite(values).mean() > 0.999:
        values = np.where(np.isfinite(values), values, np.nanmedian(values))
    value = measure.of_sample(values, weights)[0]
    low, high = measure.sampling_range(values, weights, claimed)
    slack += 1e-9 * abs(claimed)
    return SampledValue(value, float(values.std()), not (claimed < low - slack or claimed > high + slack))
