"""The default network: a small ensemble with Bayesian last layers, which has to beat an affine fit."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from bhmopt.networks.last_layer import fit_last_layer
from bhmopt.networks.layers import HiddenLayers, LastLayer, mixture_at, triangular
from bhmopt.networks.network import Network
from bhmopt.networks.training.data import NetworkFit, TrainingData
from bhmopt.networks.training.optimiser import Schedule, hidden_layers, train_members

_BLENDS = np.r_[0.0, np.arange(2, 9) / 10, 1.0]  # within 0.1 of either end, a blend is not worth its terms
# The F statistic that choosing the best of many checkpoints and blends can show by chance.
_CHANCE_F = 6.0
# Beyond this many rows members differ little, so a fold's error is judged by fewer of them, down to two.
_FULL_ENSEMBLE_ROWS = 600
_CHECKPOINTS = 8  # each at half the steps of the next, back to when the networks have learned next to nothing
_CHECKPOINT_ROWS = 5000  # enough to rank checkpoints whose errors differ by 2%


def fit_ensemble(
    data: TrainingData,
    *,
    widths: Sequence[int],
    members: int,
    epochs: int | None,
    batch_size: int | None,
    rng: np.random.Generator,
) -> Network:
    """Train an ensemble for each fold, stop where the folds are predicted best, and calibrate there.

    The result takes its hidden layers from the folds' ensembles in turn, and its last layers from all rows.
    """
    blocks = data.blocks()
    folds, affine = blocks.folds, data.affine_fit(blocks)
    least = max(-(-members // len(folds)), min(members, 2))
    trained = int(np.clip(members * _FULL_ENSEMBLE_ROWS // len(data.z), least, members))
    # The hidden layers learn what the affine fit leaves, so their effort goes to the curvature.
    lines = data.last_layers([HiddenLayers()] * len(folds), folds)
    left = np.array([data.y - mixture_at(*line, data.z)[0] for line in lines])
    training = train_members(
        data.z,
        left / (left.std(axis=1, keepdims=True) + 1e-6),
        [np.flatnonzero(~fold) for fold in folds],
        members=trained,
        widths=widths,
        activation="tanh",
        schedule=Schedule.of(len(data.z), epochs, batch_size),
        rng=rng,
        checkpoints=_CHECKPOINTS,
    )
    stride = max(len(data.z) // _CHECKPOINT_ROWS, 1)

    def by_fold(hidden: HiddenLayers) -> list[HiddenLayers]:
        return [hidden.of_members(fold * trained + np.arange(trained)) for fold in range(len(folds))]

    def held_out_loss(hidden: HiddenLayers) -> float:
        models = zip(data.last_layers(by_fold(hidden), folds, stride), folds, strict=True)
        errors = [data.y[f][::stride] - mixture_at(*model, data.z[f][::stride])[0] for model, f in models]
        return np.log((np.concatenate(errors) ** 2).mean(axis=0) + 1e-12).sum()

    best = min((hidden_layers(layers, "tanh") for layers in training), key=held_out_loss)
    judged = data.judge(data.last_layers(by_fold(best), folds), folds)
    hidden = best.of_members(np.arange(members) % len(folds) * trained + np.arange(members) // len(folds))
    curved = NetworkFit(hidden, fit_last_layer(hidden, data.z, data.y), blocks, *judged)

    weights = _supported_weights(curved, affine, data)
    chosen = _blend(weights, curved, affine) if weights.any() else affine
    network = data.network("ensemble", chosen, affine=affine, curved=curved)
    fallen_back = tuple(name for name, weight in zip(network.outputs, weights, strict=True) if weight == 0)
    return replace(network, affine_outputs=fallen_back)


def _supported_weights(curved: NetworkFit, affine: NetworkFit, data: TrainingData) -> np.ndarray:
    """For each output, the best weight λ in affine + λ (networks − affine), up to 1 − F₀ / F.

    F = n (affine's MSE / best blend's − 1), where n is the affine fit's degrees of freedom. They count
    operating points and not rows, since a gain on a few of those does not carry over to the next.
    """
    errors = (affine.errors + weight * (curved.errors - affine.errors) for weight in _BLENDS)
    losses = np.array([(each**2).mean(axis=0) for each in errors]) + 1e-12
    points = len(data.z) / np.maximum(data.memory, data.rows_per_error(curved.errors))
    evidence = np.maximum(points - data.z.shape[1] - 1, 1) * (losses[0] / losses.min(axis=0) - 1)
    most = 1 - _CHANCE_F / np.maximum(evidence, _CHANCE_F)
    return _BLENDS[np.minimum(losses.argmin(axis=0), np.abs(_BLENDS[:, None] - most).argmin(axis=0))]


def _blend(weights: np.ndarray, curved: NetworkFit, affine: NetworkFit) -> NetworkFit:
    """(1 − λ) affine + λ curved for each output's weight λ, uncertain by its distance from the nearer one."""
    width, same = curved.hidden.widths[-1], (0, 0)
    line = np.pad(affine.last.mean, (same, same, (width, 0)))
    line_factor = np.pad(affine.last.factor, (same, same, (width, 0), (0, 0))).repeat(
        len(curved.last.mean), 0
    )
    bend, gap = curved.last.mean - line, curved.errors - affine.errors
    parts = (weights, 1 - weights, np.minimum(weights, 1 - weights))
    factors = zip(parts, (curved.last.factor, line_factor, bend[..., None]), strict=True)
    variances = zip(parts, (curved.variance, affine.variance, gap**2), strict=True)
    factor = np.concatenate([part[:, None, None] * each for part, each in factors], axis=-1)
    return replace(
        curved,
        last=LastLayer(line + weights[:, None] * bend, triangular(factor)),
        errors=affine.errors + weights * gap,
        variance=np.sum([part**2 * each for part, each in variances], axis=0),
    )
