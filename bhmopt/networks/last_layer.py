"""Bayesian linear regression on a network's features, from sums that take any number of rows."""

import numpy as np

from bhmopt.networks.layers import HiddenLayers, LastLayer, row_chunks, triangular

_FREE = 1e-6  # a prior precision, relative to the noise's, that only keeps the matrix invertible
# The standard deviation of a standardised slope that the data say nothing about. Fitted ones are below 1.
UNSEEN_SLOPE = 3.0
_HIDDEN_PRECISIONS = 10.0 ** np.arange(-6, 4.5, 0.5)  # from noise-free data to units that add nothing


def fit_last_layer(hidden: HiddenLayers, z: np.ndarray, y: np.ndarray) -> LastLayer:
    """The posterior of y = φ·w + N(0, σ²) under the prior w ~ N(w₀, σ²Λ⁻¹), for each member and output.

    σ² and the hidden units' share of Λ maximise the evidence, −½ n log σ² − ½ log(|ΦᵀΦ + Λ| / |Λ|).
    With hidden units, w₀ is the affine fit. The units are bounded, so far from the data the slope is that
    fit's, and not some large one that only cancels them within the data.
    """
    affine, width = z.shape[1] + 1, hidden.widths[-1] if hidden.widths else 0
    line = fit_last_layer(HiddenLayers(), z, y).mean[0] if width else np.zeros((y.shape[1], affine))
    left, gram, cross = y - z @ line[:, :-1].T - line[:, -1], np.zeros(()), np.zeros(())
    for rows in row_chunks(len(z)):
        features = hidden.features(z[rows])
        gram, cross = gram + features.mT @ features, cross + left[rows].T @ features
    candidates = _HIDDEN_PRECISIONS if width else [_FREE]
    precisions = np.array([[each] * width + [_FREE] * affine for each in candidates])
    unseen = np.pad(unseen_directions(z), ((width, 1), (0, 0)))
    gram = gram + len(z) * unseen @ unseen.T
    if width:
        # The slopes' prior is worth one row, and so says as little as the rows do where they hardly move.
        gram[:, width:-1, width:-1] += np.cov(z, rowvar=False, ddof=0)
    # Axes: member, candidate, then features or outputs.
    root = np.linalg.cholesky(gram[:, None] + precisions[:, :, None] * np.eye(width + affine))
    inverse = np.linalg.inv(root)
    whitened = cross[:, None] @ inverse.mT
    freedom = max(len(z) - affine, 1)
    variance = ((left**2).sum(axis=0) - (whitened**2).sum(axis=-1)).clip(1e-12 * len(z)) / freedom
    volume = np.log(root.diagonal(axis1=-2, axis2=-1) ** 2 / precisions).sum(axis=-1)
    best = (freedom * np.log(variance) + volume[..., None]).argmin(axis=1)

    member, output = np.indices(best.shape)
    factor = inverse[member, best].mT
    mean = (factor @ whitened[member, best, output][..., None])[..., 0]
    mean[..., width:] += line
    factor = factor * np.sqrt(variance[member, best, output])[..., None, None]
    # Such a slope turns about the rows' centre, which therefore stays as certain as it was.
    unseen[-1] = -z.mean(axis=0) @ unseen[width:-1]
    unknown = np.broadcast_to(UNSEEN_SLOPE * unseen, (*best.shape, *unseen.shape))
    return LastLayer(mean, triangular(np.concatenate([factor, unknown], axis=-1)))


def unseen_directions(z: np.ndarray) -> np.ndarray:
    """Unit vectors (inputs, count) along which the rows never move: constant or dependent columns."""
    deviations = z - z.mean(axis=0)
    values, vectors = np.linalg.eigh(deviations.T @ deviations / len(z))
    return vectors[:, values < 1e-12]
