"""Linear combinations of one predictor's outputs at many inputs, such as a total over hours."""

from collections.abc import Hashable

import numpy as np

from bhmopt.decisions.integration.normals import VARIANCE_FLOOR, Normals
from bhmopt.expressions import Algebra
from bhmopt.expressions.algebra import is_number, is_zero, plus
from bhmopt.gp.kernels import diagonal
from bhmopt.predictors.base import Predictor

#: A covariance between this many inputs costs about as much as one more call.
_FEW_INPUTS = 64


def added_up(
    predictor: Predictor,
    members: np.ndarray,
    x: np.ndarray,
    slopes: np.ndarray,
    noisy: np.ndarray,
    xp: Algebra,
) -> tuple[np.ndarray, np.ndarray]:
    """Means (members, points, results) and covariances of Σ slopes · outputs, over some units.

    `x` is (points, units, inputs), `slopes` is (points, units, outputs, results), and `noisy` says which
    units have noise.
    """
    points, units = x.shape[:2]
    distinct, places = x.reshape(points * units, x.shape[2]), np.arange(points * units)
    if not xp.symbolic:
        # Points that differ in one decision share nearly all their units' inputs.
        distinct, places = np.unique(distinct, axis=0, return_inverse=True)
    if points == 1 or len(distinct) <= max(3 * units, _FEW_INPUTS):
        found = _at_inputs(predictor, members, distinct, places.reshape(points, units), slopes, noisy, xp)
        # An input with no value spoils every point that is worked out with it.
        if points == 1 or xp.symbolic or all(np.isfinite(part).all() for part in found):
            return found
    halves = (slice(points // 2), slice(points // 2, None))
    parts = [added_up(predictor, members, x[half], slopes[half], noisy, xp) for half in halves]
    mean, covariance = (np.concatenate(pair, axis=1) for pair in zip(*parts, strict=True))
    return mean, covariance


def _at_inputs(
    predictor: Predictor,
    members: np.ndarray,
    x: np.ndarray,
    places: np.ndarray,
    slopes: np.ndarray,
    noisy: np.ndarray,
    xp: Algebra,
) -> tuple[np.ndarray, np.ndarray]:
    """`places` are the rows of `x` that each point's units take."""
    points, units, outputs, results = slopes.shape

    def by_input(values: np.ndarray) -> np.ndarray:
        """From (points, units, ...) to (inputs, points, ...)."""
        summed = np.zeros((len(x), points, *values.shape[2:]), dtype=values.dtype)
        np.add.at(summed, (places, np.arange(points)[:, None]), values)
        return summed

    def combined(values: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """(members, inputs, ...) times (inputs, points, ..., n), summed over the axes that they share."""
        flat = np.broadcast_to(values, (len(values), len(x), *values.shape[2:])).reshape(len(values), -1)
        return xp.matmul(flat, np.moveaxis(weights, 1, -2).reshape(flat.shape[1], -1))

    own, weights = predictor.gaussians(x, members, xp), by_input(slopes)
    mean = combined(own.mean, weights).reshape(-1, points, results)
    flat = slopes.reshape(points, units, outputs * results, 1)
    pairs = xp.matmul(flat * noisy[:, None, None], flat.mT).reshape(points, units, *(outputs, results) * 2)
    pairs = pairs.swapaxes(3, 4).reshape(points, units, outputs, outputs, -1)
    noise = combined(own.noise_covariance, by_input(pairs)).reshape(-1, points, results, results)

    first, kinds = _alike(own.model_covariance)
    model = np.broadcast_to(own.model_covariance[first], (len(first), len(x), outputs, outputs))
    normals = Normals(predictor.outputs, predictor.signature.logarithmic, np.ones(1), own.mean, model, xp)
    between = np.eye(len(x))[None, None].repeat(outputs, axis=1)
    if units > 1 and not all(is_zero(normals.entry(k, k)) for k in range(outputs)):
        between = predictor.response_covariance(x[None], members[first], xp)[:, 0]
    parts = []
    for k in range(outputs):
        # The k-th independent part of the outputs is correlated between inputs as the k-th output is.
        variance = xp.abs(np.diagonal(between[:, k], axis1=1, axis2=2)) + VARIANCE_FLOOR
        variance = xp.named("response_variance", variance)
        column = np.broadcast_arrays(variance, *(row[k] for row in normals.cholesky[k:]))[1:]
        ratios = xp.named("loading", np.stack(column, axis=-1) / xp.sqrt(variance)[..., None])
        loads = xp.matmul(ratios[:, :, None, None], weights[:, :, k:])[..., 0, :]
        loads = xp.named("result_loading", np.moveaxis(loads, 1, -1))
        # One triangle halves what a solver has to compute.
        spread = np.triu(between[:, k], 1)
        diagonal(spread)[...] = variance / 2
        half = xp.matmul(loads.reshape(len(loads), -1, len(x)), spread).reshape(loads.shape)
        parts.append(xp.matmul(xp.named("shared_loading", half), loads.mT))
    triangle = xp.named("half_covariance", plus(*parts))
    shared = xp.named("shared_covariance", triangle + triangle.mT)
    shape = (len(members), points, results)
    covariance = noise + shared[kinds % len(shared)]
    return np.broadcast_to(mean, shape), np.broadcast_to(covariance, (*shape, results))


def _alike(covariances: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """One member of each kind, and each member's kind. Those of a kind share their hyperparameters."""
    rows = covariances.reshape(len(covariances), -1)
    if rows.dtype == object:
        seen: dict[Hashable, int] = {}
        names = (tuple(entry if is_number(entry) else id(entry) for entry in row) for row in rows)
        keys = np.array([seen.setdefault(name, len(seen)) for name in names])
    else:
        keys = (rows * np.linspace(1, 2, rows.shape[1])).sum(axis=1)
    return np.unique(keys, return_index=True, return_inverse=True)[1:]
