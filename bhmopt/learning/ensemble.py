"""The default network: a small ensemble with Bayesian last layers, which has to beat an affine fit."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from bhmopt.learning.holdout import time_blocks
from bhmopt.learning.last_layer import fit_last_layer, mixture_at
from bhmopt.learning.network_data import Fit, TrainingData
from bhmopt.learning.network_training import Schedule, hidden_layers, train_members
from bhmopt.predictors.layers import HiddenLayers, LastLayer
from bhmopt.predictors.network import Network

_CHECKPOINTS = 8
_CHECKPOINT_ROWS = 5000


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
    folds = data.folds()
    affine = data.affine_fit(folds)
    # The hidden layers learn what the affine fit leaves, so their effort goes to the curvature.
    lines = data.last_layers([HiddenLayers()] * len(folds), folds)
    left = np.array([data.y - mixture_at(*line, data.z)[0] for line in lines])
    training = train_members(
        data.z,
        left / (left.std(axis=1, keepdims=True) + 1e-6),
        [np.flatnonzero(~fold) for fold in folds],
        members=members,
        widths=widths,
        activation="tanh",
        schedule=Schedule.of(len(data.z), epochs, batch_size),
        rng=rng,
        checkpoints=_CHECKPOINTS,
    )
    stride = max(len(data.z) // _CHECKPOINT_ROWS, 1)

    def by_fold(hidden: HiddenLayers) -> list[HiddenLayers]:
        return [hidden.of_members(fold * members + np.arange(members)) for fold in range(len(folds))]

    def held_out_loss(hidden: HiddenLayers) -> float:
        models = zip(data.last_layers(by_fold(hidden), folds, stride), folds, strict=True)
        errors = [data.y[f][::stride] - mixture_at(*model, data.z[f][::stride])[0] for model, f in models]
        return np.log((np.concatenate(errors) ** 2).mean(axis=0) + 1e-12).sum()

    best = min((hidden_layers(layers, "tanh") for layers in training), key=held_out_loss)
    judged = data.judge(data.last_layers(by_fold(best), folds), folds)
    hidden = best.of_members(np.arange(members) % len(folds) * members + np.arange(members))
    curved = Fit(hidden, fit_last_layer(hidden, data.z, data.y), folds, *judged)

    wins = _clearly_beats(curved, affine)
    chosen = _by_output(wins, curved, affine) if wins.any() else affine
    network = data.network(chosen, method="ensemble", compared={"network": curved, "affine": affine})
    losers = tuple(name for name, won in zip(network.outputs, wins, strict=True) if not won)
    return replace(network, affine_outputs=losers)


def _clearly_beats(curved: Fit, affine: Fit) -> np.ndarray:
    """Whether each output's squared error is lower, by more than its standard error over blocks of time."""
    blocks = time_blocks(len(curved.errors))
    gain = affine.errors**2 - curved.errors**2
    gains = np.array([gain[blocks == block].mean(axis=0) for block in np.unique(blocks[curved.held])])
    return gains.mean(axis=0) > gains.std(axis=0, ddof=1) / np.sqrt(len(gains)) + 1e-10


def _by_output(wins: np.ndarray, curved: Fit, affine: Fit) -> Fit:
    """`curved` for the outputs that it `wins`; the others get `affine`, with no weight on hidden units."""
    width, same = curved.hidden.widths[-1], (0, 0)
    mean = np.pad(affine.last.mean, (same, same, (width, 0)))
    factor = np.pad(affine.last.factor, (same, same, (width, 0), (width, 0)))
    return replace(
        curved,
        last=LastLayer(
            np.where(wins[:, None], curved.last.mean, mean),
            np.where(wins[:, None, None], curved.last.factor, factor),
        ),
        errors=np.where(wins, curved.errors, affine.errors),
        variance=np.where(wins, curved.variance, affine.variance),
    )
