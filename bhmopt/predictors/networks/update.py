"""Learning from new rows with the posterior as the prior, on a plant that may have changed."""

from dataclasses import replace

import numpy as np

from bhmopt.predictors.networks.holdout import calibrated_noise, held_out_folds
from bhmopt.predictors.networks.layers import (
    HiddenLayers,
    LastLayer,
    Noise,
    mixture_at,
    row_chunks,
    triangular,
)

# How far each weight may have moved, in noise standard deviations, and what the noise may have become.
_DRIFTS = np.r_[0.0, 10.0 ** np.arange(-1.5, 7.1, 0.5)]
_NOISE_FACTORS = 1.1 ** np.arange(-30, 151)
# Either kind of change must gain this much log evidence to be believed: odds of 55 to 1.
_CLEAR_GAIN = 4.0
_ROWS_TO_RECALIBRATE = 20  # four to a fold, which gives the noise to about a sixth


def updated(
    hidden: HiddenLayers, old: LastLayer, old_noise: Noise, z: np.ndarray, y: np.ndarray
) -> tuple[LastLayer, Noise, np.ndarray | None]:
    """The last layer and noise after the rows `z` and `y`, and their scores if the plant has changed.

    The prior is w ~ N(m, LLᵀ + τ²I), and the noise is kσ(z). τ = 0 and k = 1, the plain conjugate update,
    hold unless the evidence clearly prefers others.
    """
    std, (mean, variance) = old_noise.std(z), mixture_at(hidden, old, z)
    folds = held_out_folds(len(z), cross_fit=True)
    by_fold = [_weighted_sums(hidden, old, z[fold], y[fold], mean[fold], std[fold]) for fold in folds]
    sums = sum(by_fold[1:], by_fold[0])

    priors = [_widened(old, drift * std.mean(axis=0)) for drift in _DRIFTS]
    losses = np.array([_evidence_losses(prior, sums, len(z)) for prior in priors]) + _change_penalties()
    drift, factor = np.unravel_index(losses.reshape(-1, y.shape[1]).argmin(axis=0), losses.shape[:2])
    prior = np.stack([priors[choice][:, output] for output, choice in enumerate(drift)], axis=1)
    k = _NOISE_FACTORS[factor]

    def posterior(sums: np.ndarray) -> LastLayer:
        return _conjugate(old.mean, prior, sums / k[:, None, None] ** 2)

    last, noise = posterior(sums), replace(old_noise, level=old_noise.level * k)
    if not drift.any() and (k == 1).all():
        return last, noise, None
    # The old scores describe another plant, so the new rows are scored afresh, each fold held out.
    for fold, own in zip(folds, by_fold, strict=True):
        mean[fold], variance[fold] = mixture_at(hidden, posterior(sums - own), z[fold])
    if len(z) < _ROWS_TO_RECALIBRATE:
        return last, noise, (y - mean) / np.sqrt(variance + (k * std) ** 2)
    residuals = y - mixture_at(hidden, last, z)[0]
    # In units of the old noise, and with no inputs, only the level is fitted: the shape stays.
    found, scores = calibrated_noise(z[:, :0], (y - mean) / std, variance / std**2, folds, residuals / std)
    return last, replace(noise, level=old_noise.level * found.level, correlation=found.correlation), scores


def _weighted_sums(
    hidden: HiddenLayers, last: LastLayer, z: np.ndarray, y: np.ndarray, mean: np.ndarray, std: np.ndarray
) -> np.ndarray:
    """AᵀA for each member and output, where a row of A is (φ, y − φ·m, y − `mean`) / σ.

    A member learns from its own error, but only the error of all together is evidence of a change.
    """
    members, outputs, size = last.mean.shape
    sums = np.zeros((members, outputs, size + 2, size + 2))
    for rows in row_chunks(len(z)):
        features = hidden.features(z[rows])
        table = np.empty((members, outputs, features.shape[1], size + 2))
        table[..., :-2] = features[:, None]
        table[..., -2] = y[rows].T - last.mean @ features.mT
        table[..., -1] = (y[rows] - mean[rows]).T
        table /= std[rows].T[..., None]
        sums += table.mT @ table
    return sums


def _widened(last: LastLayer, drift: np.ndarray) -> np.ndarray:
    """A factor of LLᵀ + τ²I. Weights that the network does not use stay out of it."""
    used = last.factor.any(axis=-1) | (last.mean != 0)
    steps = (used * drift[:, None])[..., None] * np.eye(used.shape[-1])
    return triangular(np.concatenate([last.factor, steps], axis=-1))


def _whitened(prior: np.ndarray, sums: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Directions of w in which the prior is N(0, 1) and the data are independent, with their ΦᵀΦ and Φᵀr."""
    values, vectors = np.linalg.eigh(prior.mT @ sums[..., :-2, :-2] @ prior)
    directions = prior @ vectors
    return directions, values.clip(0), directions.mT @ sums[..., :-2, -2:]


def _evidence_losses(prior: np.ndarray, sums: np.ndarray, rows: int) -> np.ndarray:
    """−log p(y | τ, k), averaged over members, as (noise factors, outputs)."""
    _, values, cross = _whitened(prior, sums)
    k2 = _NOISE_FACTORS[:, None, None] ** 2
    total = values + k2[..., None]
    misfit = (sums[..., -1, -1] - (cross[..., 1] ** 2 / total).sum(axis=-1)).clip(
        1e-12 * sums[..., -1, -1]
    ) / k2
    return (misfit + np.log(total).sum(axis=-1) + (rows - values.shape[-1]) * np.log(k2)).mean(axis=1) / 2


def _change_penalties() -> np.ndarray:
    """−log p(τ, k). A few quiet rows must not shrink the noise, so a fall takes more proof than a rise."""
    log_k = np.log(_NOISE_FACTORS)
    noise = _CLEAR_GAIN * (log_k != 0) + np.where(log_k < 0, 10 * log_k**2, log_k)
    return (_CLEAR_GAIN * (_DRIFTS > 0)[:, None] + noise)[..., None]


def _conjugate(mean: np.ndarray, prior: np.ndarray, sums: np.ndarray) -> LastLayer:
    directions, values, cross = _whitened(prior, sums)
    shift = directions @ (cross[..., 0] / (1 + values))[..., None]
    return LastLayer(mean + shift[..., 0], triangular(directions / np.sqrt(1 + values)[..., None, :]))
