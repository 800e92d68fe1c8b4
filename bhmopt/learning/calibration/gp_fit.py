"""A Gaussian process learned from data alone."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from bhmopt.learning.calibration import problem
from bhmopt.learning.posterior.density import Posterior
from bhmopt.learning.posterior.likelihood import Discrepancy, Observations
from bhmopt.learning.posterior.priors import Prior
from bhmopt.learning.sampling.importance import Weighted
from bhmopt.learning.sampling.weights import resample
from bhmopt.predictors.glass_boxes.function import as_glass_box
from bhmopt.predictors.gp import GaussianProcess
from bhmopt.predictors.kernels import check_kernel
from bhmopt.predictors.process import Process, check_rows
from bhmopt.predictors.signature import Signature
from bhmopt.tables import paired_tables

#: Up to this many rows an input, or 30 in all, hyperparameters are too uncertain to fix at their mode.
_FEW_ROWS_AN_INPUT = 10
_PROPOSALS, _CANDIDATES, _PROBES = 400, 48, 64


def fit_gp(
    X: Any,
    Y: Any,
    *,
    input_bounds: Mapping[str, tuple[float, float]] | None = None,
    kernel: str = "matern52",
    noise_sd: float | Mapping[str, float] | None = None,
    positive: bool | str | Sequence[str] = False,
    units: Mapping[str, Any] | None = None,
    seed: int | None = 0,
) -> GaussianProcess:
    """Learn an independent Gaussian process, with a constant mean, for each column of `Y`.

    Hyperparameters have priors scaled by the data. With many rows they take their most probable values. With
    few, where that would be over-confident, the result is the GP closest to the average over their posterior.

    The options are those of `bo.calibrate`.
    """
    check_kernel(kernel)
    x, y = paired_tables(X, Y, allow_missing_outputs=True)
    signature = Signature.of(x, list(y), log_outputs=problem.positive_outputs(positive, y), units=units)
    spans, known = problem.input_spans(x, input_bounds), problem.known_noise(noise_sd, list(y))
    _, data = problem.observations(x, y, signature.log_outputs)
    check_rows(max(len(own.y) for own in data))
    rng = np.random.default_rng(seed)
    processes = [_fit(own, spans, kernel, noise, rng) for own, noise in zip(data, known, strict=True)]
    return GaussianProcess.of(signature, processes)


def _fit(
    data: Observations, spans: np.ndarray, kernel: str, noise: float | None, rng: np.random.Generator
) -> Process:
    """The GP is the discrepancy of a glass box that is a constant."""
    rows, inputs = data.x.shape
    # The constant is on the scale of the logarithm already.
    data = replace(data, rows=np.zeros(rows, dtype=int), logarithmic=False)
    constant = as_glass_box(lambda mean: mean, [], ["mean"], "y")
    fit = problem.GlassBoxFit(
        Posterior(constant, np.empty((1, 0)), (Prior.normal(data.y.mean(), data.spread),), (0,), ()),
        np.zeros((1, 1)),
        (data,),
        np.array([data.spread]),
    )
    # Distances grow with the root of the number of inputs, and so must length scales.
    (likelihood,) = fit.discrepancies([noise], kernel, spans * np.sqrt(max(1, inputs / 2)))
    # More rows can afford vaguer priors, which let an input that does not matter drop out.
    vagueness = np.clip(rows / 12, 1, 12)
    likelihood = replace(likelihood, width=likelihood.width * [*[vagueness] * inputs, vagueness**0.8, 1])
    posterior = fit.with_likelihoods([likelihood])
    few = rows <= max(30, _FEW_ROWS_AN_INPUT * inputs)
    modes = problem.joint_modes(posterior, fit, thorough=few)
    z, inflation = modes.points[0], 1.0
    if few:
        sample = Weighted.draw(posterior, modes.mixture(), _PROPOSALS, rng)
        middle = (data.x.min(axis=0) + data.x.max(axis=0)) / 2
        probes = middle + spans * rng.uniform(-0.5, 0.5, (_PROBES, inputs))
        candidates = np.vstack([z, sample.z[resample(sample.log_weights, _CANDIDATES, rng)[0]]])
        z, inflation = _closest_member(posterior, likelihood, candidates, probes)
    process = likelihood.error(data.y[None], z[None, 1:])
    return replace(
        process,
        prior_mean=posterior.parameters(z[None])[0].item(),
        variance=inflation * process.variance,
        noise_variance=(inflation if noise is None else 1) * process.noise_variance,
    ).with_low_rank()


def _closest_member(
    posterior: Posterior, likelihood: Discrepancy, z: np.ndarray, probes: np.ndarray
) -> tuple[np.ndarray, float]:
    """The draw, and the factor on its variances, with the least KL divergence from the mixture of all draws.

    The divergence is averaged over `probes`, for the response and for the next observation.
    """
    levels = posterior.parameters(z)[0]
    mean, variance, noise = likelihood.error(likelihood.data.y - levels, z[:, 1:]).predict(probes)
    mean += levels
    error = variance.mean(axis=0) + mean.var(axis=0) + (mean - mean.mean(axis=0)) ** 2
    needed, claimed = np.hstack([error, error + noise.mean()]), np.hstack([variance, variance + noise])
    inflation = np.mean(needed / claimed, axis=1)
    best = np.argmin(np.log(inflation) + np.log(claimed).mean(axis=1))
    return z[best], float(inflation[best])
