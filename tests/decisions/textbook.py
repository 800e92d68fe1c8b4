"""A one-output predictor's joint distribution at many points, by dense textbook formulas.

It reads the learned hyperparameters and weights, and calls none of the code that predicts.
"""

import numpy as np
from scipy.spatial.distance import cdist


def matern(a, b, lengths):
    s = np.sqrt(5) * cdist(a / lengths, b / lengths)
    return (1 + s + s**2 / 3) * np.exp(-s)


def conditioned(prior, noise, residuals):
    """Mean and covariance of the last points, given `residuals` at the first."""
    n = residuals.shape[-1]
    gain = np.linalg.solve(prior[:n, :n] + noise, prior[:n, n:])
    return residuals @ gain, prior[n:, n:] - prior[n:, :n] @ gain


def given_gp(X, y, x, *, variance, length, noise_variance):
    both = np.vstack([X, x])
    return [conditioned(variance * matern(both, both, length), noise_variance * np.eye(len(y)), y)]


def _by_set(model, X, y, x, physics):
    """The data's inputs and outputs in the model's order, then each set's prior and the data's noise."""
    (rows,) = model.rows
    order = cdist(model.centre + model.spans * rows.u, X).argmin(axis=1)
    both = np.vstack([X[order], x])
    u = (both - model.centre) / model.spans
    shape = 1.0 if rows.shape_scale is None else physics(both, model.reference) / rows.shape_scale
    h, sets = model.hyperparameters[:, 0], []
    for s, white in enumerate(rows.white_variance(h)):
        first, second = h.amplitudes[s, :, None] * np.exp(4 * np.tanh(h.tilts[s] @ u.T / 4))
        sizes = np.outer(first, first) + np.outer(second * shape, second * shape)
        drift = np.tensordot(h.noise_sd[s] ** 2 * h.drift_shares[s], rows.drift_correlations(), 1)
        sets.append((sizes * matern(u, u, h.lengths[s]) + h.mean_sd[s] ** 2, np.diag(white) + drift))
    return X[order], y[order], sets


def hybrid(predictor, X, y, x, physics):
    """A mean and a covariance for each draw."""
    model = predictor.residual_model
    X, y, sets = _by_set(model, X, y, x, physics)
    found = []
    for theta, own in zip(predictor.samples, model.sets, strict=True):
        offset, covariance = conditioned(*sets[own], y - physics(X, theta))
        found.append((physics(x, theta) + offset, covariance))
    return found


def learned_gp(predictor, X, y, x):
    """One Gaussian, with the moments of all the sets of hyperparameters."""
    X, y, sets = _by_set(predictor.residual_model, X, y, x, None)
    means, covariances = zip(*(conditioned(*own, y - predictor.means[0]) for own in sets), strict=True)
    between = np.cov(means, rowvar=False, bias=True)
    return [(predictor.means[0] + np.mean(means, axis=0), np.mean(covariances, axis=0) + between)]


def network(predictor, x):
    """Each member is linear in its last layer's weights, and in one error for lying outside the data."""
    z, beyond, found = (x - predictor.centre) / predictor.scale, predictor.extrapolation, []
    along = z if beyond.axes is None else np.hstack([z, z @ beyond.axes])
    outside = beyond.growth[0] * np.linalg.norm(along - along.clip(beyond.low, beyond.high), axis=1)
    for i, (mean, factor) in enumerate(zip(predictor.last.mean, predictor.last.factor, strict=True)):
        h = z
        for weight, bias in zip(predictor.hidden.weights, predictor.hidden.biases, strict=True):
            h = np.tanh(h @ weight[i] + bias[i])
        features = np.column_stack([h, z, np.ones(len(z))])
        root = np.column_stack([features @ factor[0], outside])
        found.append((features @ mean[0], root @ root.T))
    return found
