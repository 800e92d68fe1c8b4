"""The network of Bao et al.: weights transferred from a plain network, then DenseVariational layers."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from bhmopt.checks import numbers_by_name
from bhmopt.errors import ModelError
from bhmopt.networks.layers import LastLayer, Noise
from bhmopt.networks.network import Network
from bhmopt.networks.training.data import NetworkFit, TrainingData
from bhmopt.networks.training.optimiser import (
    ScaleMixture,
    Schedule,
    hidden_layers,
    train_members,
    train_variational,
)


def fit_variational(
    data: TrainingData,
    *,
    widths: Sequence[int],
    members: int,
    epochs: int | None,
    batch_size: int | None,
    layers: Sequence[int] | None,
    prior: tuple[float, float, float] | None,
    noise_sd: float | Mapping[str, float] | None,
    rng: np.random.Generator,
) -> Network:
    """Variational hidden layers are sampled `members` times. The last layer's moments stay exact."""
    variational = _positions((-1,) if layers is None else layers, len(widths) + 1)
    mixture = _prior((0.5, 1.5, 0.1) if prior is None else prior)
    given = (
        None if noise_sd is None else numbers_by_name(noise_sd, data.signature.outputs, "noise_sd", above=0)
    )
    folds = data.blocks().folds[:1]
    blocks = replace(data.blocks(), folds=folds)
    rows = np.flatnonzero(~folds[0])
    schedule = Schedule.of(len(data.z), epochs, batch_size)
    shared: dict[str, Any] = {"activation": "elu", "schedule": schedule, "rng": rng}

    (plain,) = train_members(data.z, data.y[None], [rows], members=1, widths=widths, **shared)
    means, stds = train_variational(
        *(data.z[rows], data.y[rows], plain),
        variational=variational,
        prior=mixture,
        likelihood_std=None if given is None else given / data.y_scale,
        **shared,
    )
    drawn = [
        mean + std * rng.standard_normal((members, *std.shape[1:])) if std.any() else mean
        for mean, std in zip(means[:-1], stds[:-1], strict=True)
    ]
    hidden = hidden_layers([*drawn, means[-1]], "elu")
    # The features hold the inputs between the last units and the constant; this network skips them.
    gaps = [-1] * data.z.shape[1] if widths else []
    count = max((len(layer) for layer in drawn), default=1)
    mean, std = (np.insert(part[-1], gaps, 0.0, axis=1).mT.repeat(count, axis=0) for part in (means, stds))
    last = LastLayer(mean, std[..., None] * np.eye(std.shape[-1]))

    fit = NetworkFit(hidden, last, blocks, *data.judge([(hidden, last)], folds))
    network = data.network("variational", fit, affine=data.affine_fit(blocks), curved=fit)
    if given is None:
        return network
    scores = (fit.errors / np.sqrt(fit.variance + (given / data.y_scale) ** 2))[blocks.held]
    noise = Noise(given, 0 * network.noise.slopes, np.eye(len(given)))
    return replace(network, noise=noise, held_out_scores=scores)


def _positions(layers: Sequence[int], depth: int) -> list[int]:
    if np.ndim(layers) != 1 or not len(layers) or not all(k in range(-depth, depth) for k in layers):
        raise ModelError(
            f"variational_layers must list positions from 0 to {depth - 1} (-1 is the last), not {layers!r}."
        )
    return sorted({int(k) % depth for k in layers})


def _prior(prior: tuple[float, float, float]) -> ScaleMixture:
    if np.shape(prior) != (3,) or not (0 <= prior[0] <= 1 and all(0 < std < np.inf for std in prior[1:])):
        raise ModelError(f"prior must be a fraction from 0 to 1 and two positive widths, not {prior!r}.")
    return ScaleMixture(*prior)
