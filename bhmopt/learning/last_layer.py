"""Bayesian linear regression on a network's features, from sums that take any number of rows."""

from dataclasses import dataclass

import numpy as np

from bhmopt.predictors.layers import HiddenLayers, LastLayer

_CHUNK = 2048
# Prior precisions, relative to the noise's. The affine weights are all but free.
_AFFINE_PRECISION = 1e-6
_HIDDEN_PRECISIONS = 10.0 ** np.arange(-6, 4.5, 0.5)


@dataclass(frozen=True)
class Sums:
    """ΦᵀΦ (members, 1, features, features), Φᵀy (members, outputs, features) and yᵀy (outputs,)."""

    gram: np.ndarray
    cross: np.ndarray
    square: np.ndarray
    rows: int

    @classmethod
    def of(cls, hidden: HiddenLayers, z: np.ndarray, y: np.ndarray) -> "Sums":
        gram = cross = np.zeros(())
        for rows in row_chunks(len(z)):
            features = hidden.features(z[rows])
            gram, cross = gram + features.mT @ features, cross + y[rows].T @ features
        return cls(gram[:, None], cross, (y**2).sum(axis=0), len(z))


def row_chunks(rows: int) -> list[slice]:
    return [slice(start, start + _CHUNK) for start in range(0, rows, _CHUNK)]


def fit_last_layer(hidden: HiddenLayers, z: np.ndarray, y: np.ndarray) -> LastLayer:
    """The posterior of y = φ·w + N(0, σ²) under the prior w ~ N(0, σ²Λ⁻¹), for each member and output.

    σ² and the hidden units' share of Λ maximise the evidence, −½ n log σ² − ½ log(|ΦᵀΦ + Λ| / |Λ|).
    """
    sums = Sums.of(hidden, z, y)
    affine = z.shape[1] + 1
    width = sums.gram.shape[-1] - affine
    candidates = _HIDDEN_PRECISIONS if width else _HIDDEN_PRECISIONS[:1]
    precisions = np.array([[each] * width + [_AFFINE_PRECISION] * affine for each in candidates])
    # Axes: member, candidate, then features or outputs.
    root = np.linalg.cholesky(sums.gram + precisions[:, :, None] * np.eye(width + affine))
    inverse = np.linalg.inv(root)
    whitened = sums.cross[:, None] @ inverse.mT
    freedom = max(sums.rows - affine, 1)
    variance = (sums.square - (whitened**2).sum(axis=-1)).clip(1e-12 * sums.rows) / freedom
    volume = np.log(root.diagonal(axis1=-2, axis2=-1) ** 2 / precisions).sum(axis=-1)
    best = (freedom * np.log(variance) + volume[..., None]).argmin(axis=1)

    member, output = np.indices(best.shape)
    factor = inverse[member, best].mT
    mean = (factor @ whitened[member, best, output][..., None])[..., 0]
    return LastLayer(mean, factor * np.sqrt(variance[member, best, output])[..., None, None])


def triangular(factor: np.ndarray) -> np.ndarray:
    """A triangular factor of the same covariance, which halves the terms in a Pyomo block."""
    return np.linalg.qr(factor.mT, mode="r").mT


def mixture_at(hidden: HiddenLayers, last: LastLayer, z: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The mean and the model variance at `z`, both (rows, outputs)."""
    means, variances = zip(*(last.mixture(hidden.features(z[r])) for r in row_chunks(len(z))), strict=True)
    return np.concatenate(means), np.concatenate(variances)
