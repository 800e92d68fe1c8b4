"""Learning from new rows with the posterior as the prior, on a plant that may have changed."""

from dataclasses import replace
from typing import Any

import numpy as np

from bhmopt.errors import ModelError
from bhmopt.learning.networks.data import linked
from bhmopt.learning.networks.holdout import calibrated_noise, held_out_folds
from bhmopt.learning.networks.last_layer import mixture_at, row_chunks, triangular
from bhmopt.predictors.networks.layers import LastLayer
from bhmopt.predictors.networks.network import Network
from bhmopt.tables import paired_tables

# How far each weight may have moved, in noise standard deviations, and what the noise may have become.
_DRIFTS = np.r_[0.0, 10.0 ** np.arange(-1.5, 7.1, 0.5)]
_NOISE_FACTORS = 1.1 ** np.arange(-30, 151)
# Either kind of change must gain this much log evidence to be believed.
_CLEAR_GAIN = 4.0
_ROWS_TO_RECALIBRATE = 20


def updated(network: Network, X: Any, Y: Any) -> Network:
    """See `Network.update`. The prior is w ~ N(m, LLᵀ + τ²I), and the noise is kσ(z).

    τ = 0 and k = 1, the plain conjugate update, hold unless the evidence clearly prefers others.
    """
    if network.last.factor.shape[-1] == 0:
        raise ModelError("These are draws of a network's weights. Update the network, then draw again.")
    X, Y = paired_tables(X, Y, inputs=network.inputs, outputs=network.outputs)
    z, y = (X.to_numpy() - network.centre) / network.scale, linked(Y, network.signature)
    std, (mean, variance) = network.noise.std(z), mixture_at(network.hidden, network.last, z)
    folds = held_out_folds(len(z), cross_fit=True)
    by_fold = [_weighted_sums(network, z[fold], y[fold], mean[fold], std[fold]) for fold in folds]
    sums = sum(by_fold[1:], by_fold[0])

    priors = [_widened(network, drift * std.mean(axis=0)) for drift in _DRIFTS]
    losses = np.array([_evidence_losses(prior, sums, len(z)) for prior in priors]) + _change_penalties()
    drift, factor = np.unravel_index(losses.reshape(-1, y.shape[1]).argmin(axis=0), losses.shape[:2])
    prior = np.stack([priors[choice][:, output] for output, choice in enumerate(drift)], axis=1)
    k = _NOISE_FACTORS[factor]

    def posterior(sums: np.ndarray) -> LastLayer:
        return _conjugate(network.last.mean, prior, sums / k[:, None, None] ** 2)

    last, noise = posterior(sums), replace(network.noise, level=network.noise.level * k)
    if drift.any() or (k != 1).any():
        # The old scores describe another plant, so the new rows are scored afresh, each fold held out.
        for fold, own in zip(folds, by_fold, strict=True):
            mean[fold], variance[fold] = mixture_at(network.hidden, posterior(sums - own), z[fold])
        scores = (y - mean) / np.sqrt(variance + (k * std) ** 2)
        if len(z) >= _ROWS_TO_RECALIBRATE:
            residuals = y - mixture_at(network.hidden, last, z)[0]
            # In units of the old noise, and with no inputs, only the level is fitted: the shape stays.
            found, scores = calibrated_noise(
                z[:, :0], (y - mean) / std, variance / std**2, folds, residuals / std
            )
            noise = replace(noise, level=network.noise.level * found.level, correlation=found.correlation)
    else:
        variance += network.extrapolation.variance(z)
        scores = np.concatenate([network.held_out_scores, (y - mean) / np.sqrt(variance + std**2)])

    bounds = {
        name: (min(low, float(X[name].min())), max(high, float(X[name].max())))
        for name, (low, high) in network.signature.data_bounds.items()
    }
    return replace(
        network,
        signature=replace(network.signature, data_bounds=bounds),
        last=last,
        extrapolation=network.extrapolation.covering(z),
        noise=noise,
        held_out_scores=scores,
    )


def _weighted_sums(
    network: Network, z: np.ndarray, y: np.ndarray, mean: np.ndarray, std: np.ndarray
) -> np.ndarray:
    """AᵀA for each member and output, where a row of A is (φ, y − φ·m, y − `mean`) / σ.

    A member learns from its own error, but only the error of all together is evidence of a change.
    """
    members, outputs, size = network.last.mean.shape
    sums = np.zeros((members, outputs, size + 2, size + 2))
    for rows in row_chunks(len(z)):
        features = network.hidden.features(z[rows])
        table = np.empty((members, outputs, features.shape[1], size + 2))
        table[..., :-2] = features[:, None]
        table[..., -2] = y[rows].T - network.last.mean @ features.mT
        table[..., -1] = (y[rows] - mean[rows]).T
        table /= std[rows].T[..., None]
        sums += table.mT @ table
    return sums


def _widened(network: Network, drift: np.ndarray) -> np.ndarray:
    """A factor of LLᵀ + τ²I. Weights that the network does not use stay out of it."""
    last = network.last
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
