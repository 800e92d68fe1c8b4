"""A few weighted members for many: chosen to have the same averages, or as a plain subsample."""

from collections.abc import Callable, Sequence

import numpy as np
from scipy.optimize import nnls

#: Makes an exact feature's error 10⁵ times as costly as a loose one's, and leaves NNLS well conditioned.
_EXACT_WEIGHT = 300.0


def compress(
    loose: np.ndarray, exact: np.ndarray, *, enough: Callable[[int, float], bool], limit: int
) -> tuple[np.ndarray, np.ndarray]:
    """Choose members and positive weights under which every feature averages to zero.

    Both arrays are (members, features), centred on their targets and scaled to relative errors.
    Members are added greedily, with non-negative least squares for the weights, until the `exact`
    features hold and `enough(members, worst loose error)`, or there are `limit` members.
    """
    count, (features, target) = len(loose), _least_squares(loose, exact)
    # A member's reach is judged on the loose features: the few exact ones are met by any mixture.
    sizes = np.linalg.norm(loose, axis=1) + np.linalg.norm(exact, axis=1)
    sizes += np.median(sizes) * 0.1 + 1e-300
    chosen, weights, residual = np.zeros(0, dtype=int), np.zeros(0), target
    for _ in range(4 * limit):
        gain = features @ residual / sizes
        gain[chosen] = -np.inf
        batch = min(1 + len(chosen) // 12, limit - len(chosen))
        chosen = np.concatenate([chosen, np.argpartition(-gain, min(batch, count - 1))[:batch]])
        weights, distance = nnls(features[chosen].T, target, maxiter=50 * len(chosen))
        chosen, weights = chosen[weights > 0], weights[weights > 0]
        stalled = distance > np.linalg.norm(residual) * (1 - 1e-9)
        residual = target - weights @ features[chosen]
        holds, error = _fit(residual, loose.shape[1])
        if stalled or len(chosen) >= limit or (holds and enough(len(chosen), error)):
            break
    order = np.argsort(chosen)
    return chosen[order], weights[order] / weights.sum()


def keeping_moments(
    means: np.ndarray, covariances: Sequence[np.ndarray], weights: np.ndarray, *, tolerance: float, limit: int
) -> tuple[np.ndarray, np.ndarray] | None:
    """`compress` a mixture, keeping its mean and covariance at some points. None if it has no value at any.

    `means` is (members, points, outputs). Each of `covariances` is one way to count the members' own spread,
    the narrowest last. The mean may err by `tolerance` of a standard deviation, and so may that deviation.
    """
    gaps = means - np.tensordot(weights, means, 1)
    rows, columns = np.triu_indices(means.shape[-1])
    parts = []
    with np.errstate(all="ignore"):
        for covariance in covariances:
            second = gaps[..., None] * gaps[..., None, :] + covariance
            average = np.tensordot(weights, second, 1)
            std = np.sqrt(np.diagonal(average, axis1=1, axis2=2))
            parts.append((second - average)[..., rows, columns] / (2 * std[:, rows] * std[:, columns]))
        errors = np.hstack([part.reshape(len(weights), -1) for part in (gaps / std, *parts)])
    errors = errors[:, np.isfinite(errors).all(axis=0)]
    if not errors.size:
        return None
    return compress(errors, errors[:, :0], enough=lambda _, error: error < tolerance, limit=limit)


def rebalance(loose: np.ndarray, exact: np.ndarray, tolerance: float) -> np.ndarray | None:
    """Weights as `compress` gives, for all of these members, if the `loose` features keep to `tolerance`."""
    features, target = _least_squares(loose, exact)
    weights = nnls(features.T, target, maxiter=50 * len(features))[0]
    holds, error = _fit(target - weights @ features, loose.shape[1])
    # A solver that fails with a parameter of exactly zero would translate the model again without it.
    return weights.clip(1e-15) / weights.sum() if holds and error <= tolerance else None


def _least_squares(loose: np.ndarray, exact: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each member's features, and the target for their weighted sum. The last makes the weights sum to 1."""
    features = np.column_stack([loose, _EXACT_WEIGHT * exact, np.full(len(loose), _EXACT_WEIGHT)])
    return features, np.append(np.zeros(features.shape[1] - 1), _EXACT_WEIGHT)


def _fit(residual: np.ndarray, loose: int) -> tuple[bool, float]:
    """Whether the exact features hold, and the worst error of the first `loose` ones."""
    return np.abs(residual[loose:]).max() < _EXACT_WEIGHT * 1e-5, np.abs(residual[:loose]).max(initial=0)


def even_subsample(weights: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """The positions of at most `count` members, evenly spaced, and their weights among themselves."""
    kept = np.linspace(0, len(weights) - 1, min(count, len(weights))).astype(int)
    return kept, weights[kept] / weights[kept].sum()


def stratified(weights: np.ndarray, count: int, offset: float = 0.5) -> np.ndarray:
    """`count` positions, each as often as its weight says. A uniform `offset` makes them a random sample."""
    total = np.cumsum(weights)
    return np.searchsorted(total, (offset + np.arange(count)) / count * total[-1])


def thin(responses: np.ndarray, weights: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """A weighted subsample of about `count` members, stratified on (members, probes) `responses`.

    Outlying members are kept more often, at lower weight, because they decide the tails.
    """
    centred = (responses - weights @ responses).T
    centred = centred[np.isfinite(centred).all(axis=1)]
    squares = centred**2
    precision = 1 / (squares @ weights + 1e-300)
    correlation = centred @ centred.T * np.sqrt(precision) * np.sqrt(precision)[:, None]
    order = np.argsort((np.sqrt(precision) * np.linalg.eigh(correlation)[1][:, -1:].sum(axis=1)) @ centred)
    importance = weights * (1 + precision @ squares / max(len(centred), 1))
    chance = np.minimum(importance * count / importance.sum(), 1)
    kept = np.sort(order[np.diff(np.floor(np.cumsum(chance[order]) + 0.5), prepend=0) > 0])
    kept_weights = weights[kept] / chance[kept]
    return kept, kept_weights / kept_weights.sum()


def reweight(weights: np.ndarray, features: np.ndarray) -> np.ndarray:
    """The nearest weights under which the (members, features) `features` average to zero."""
    mean = weights @ features
    centred = features - mean
    tilt = np.linalg.lstsq(centred.T * weights @ centred, -mean, rcond=1e-10)[0]
    return weights * (1 + centred @ tilt)
