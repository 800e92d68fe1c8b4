"""Radau collocation: the same equations advance an ODE on numbers and inside the Pyomo block."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from bhmopt.dynamics.compiled import ModelFunction, solve_each
from bhmopt.expressions import Algebra
from bhmopt.numerics.iteration import iterate

# Where Newton's method needs more, a shorter element is the cheaper cure.
_ITERATIONS, _RETREATS = 15, 1
# The error after a step of this relative size is its square.
_LAST_STEP = 1e-7
_ROUNDING = 1e-14
_NOTHING = 1e-30  # a state this small is zero in any units, so a tank that runs dry needs no more digits
_CHUNK_ENTRIES = 2_000_000  # 16 MB of Newton matrices
# The usual limits on how fast a step size may change, and the usual safety factor.
_SHRINK, _GROW, _SAFETY = 0.2, 4.0, 0.8
_POINTS = 3  # of an adaptive element: the fifth order suits tolerances of 1e-3 to 1e-6


class Element(NamedTuple):
    """The `states` (rows, points, states) at the collocation points, NaN where Newton's method fails."""

    states: np.ndarray
    #: Of the last point, in the values at the element's start: (rows, states, values).
    jacobian: np.ndarray
    #: The error that rounding alone may leave in each state.
    rounding: np.ndarray


@functools.cache
def radau_matrix(points: int) -> np.ndarray:
    """A of Radau IIA: the states at the points solve Xᵢ = x + h Σⱼ Aᵢⱼ f(Xⱼ). The last ends the step."""
    legendre = np.polynomial.Legendre
    times = np.sort((legendre.basis(points) - legendre.basis(points - 1)).roots().real + 1) / 2
    powers = np.arange(1, points + 1)
    return (times[:, None] ** powers / powers) @ np.linalg.inv(times[:, None] ** (powers - 1))


def radau_residuals(
    rates: Callable[[np.ndarray], np.ndarray], values: np.ndarray, inner: np.ndarray, dt: float, xp: Algebra
) -> np.ndarray:
    """The equations of a block, for the states `inner` (..., elements, points, states) of a step.

    `values` (..., names) are those at its start. `rates` takes values at every point.
    """
    *_, elements, points, size = inner.shape
    held = np.broadcast_to(values[..., None, None, size:], (*inner.shape[:-1], values.shape[-1] - size))
    starts = np.concatenate([values[..., None, :size], inner[..., :-1, -1, :]], axis=-2)
    # In this form each equation holds one rate, which keeps the derivatives sparse.
    slopes = np.linalg.inv(radau_matrix(points))
    weights = np.hstack([-slopes.sum(axis=1, keepdims=True), slopes])
    change = xp.matmul(weights, np.concatenate([starts[..., None, :], inner], axis=-2))
    return change - dt / elements * rates(np.concatenate([inner, held], axis=-1))


def collocate(rates: ModelFunction, values: np.ndarray, lengths: np.ndarray, points: int) -> Element:
    """One element from each row of `values`, whose first columns are the states."""
    size = rates.results.numel()
    chunk = max(1, _CHUNK_ENTRIES // (points**2 * size * values.shape[1]))
    with np.errstate(all="ignore"):
        parts = [
            _newton(rates, values[first : first + chunk], lengths[first : first + chunk], points, size)
            for first in range(0, max(len(values), 1), chunk)
        ]
    return parts[0] if len(parts) == 1 else Element(*map(np.concatenate, zip(*parts, strict=True)))


def _newton(rates: ModelFunction, values: np.ndarray, lengths: np.ndarray, points: int, size: int) -> Element:
    rows, names = values.shape
    element = Element(
        *(np.full((rows, *shape), np.nan) for shape in ((points, size), (size, names), (size,)))
    )
    identity = np.eye(points * size)

    def advance(iteration: int, active: np.ndarray, *state: np.ndarray) -> tuple[np.ndarray, ...]:
        weights, start, inner, previous, retreats = state
        slopes, jacobian = rates.linearize(inner.reshape(-1, names))
        jacobian = jacobian.reshape(-1, points, size, names)
        residual = inner[..., :size] - start - weights @ slopes.reshape(-1, points, size)
        coupling = weights[:, :, None, :, None] * jacobian[..., :size].transpose(0, 2, 1, 3)[:, None]
        matrix = identity - coupling.reshape(len(active), points * size, -1)
        change = solve_each(matrix, residual.reshape(len(active), -1, 1)).reshape(residual.shape)
        magnitude = np.maximum(np.abs(inner[..., :size]).max(axis=1, keepdims=True), np.abs(start)) + _NOTHING
        rounding = _ROUNDING * np.abs(weights) @ (np.abs(jacobian) @ np.abs(inner[..., None]))[..., 0]
        settled = (np.abs(change) <= _LAST_STEP * magnitude) | (np.abs(residual) <= rounding)
        lost = np.asarray(~np.isfinite(change).all(axis=(1, 2)))
        if (done := settled.all(axis=(1, 2)) & ~lost).any():
            element.states[active[done]] = inner[done, :, :size] - change[done]
            element.jacobian[active[done]] = _sensitivity(matrix[done], weights[done], jacobian[done])
            element.rounding[active[done]] = rounding[done, -1]
        retreats += lost
        going = ~done & (retreats <= min(iteration, _RETREATS))
        if iteration and going.any():
            # Halve a step that undoes the last one, as about a square root; and retreat from where f is NaN.
            now, before = change / magnitude, previous / magnitude
            undoing = (now * before).sum(axis=(1, 2)) < -0.5 * (before**2).sum(axis=(1, 2))
            change[undoing] /= 2
            change[lost] = -previous[lost] / 2
        inner[..., :size] -= change
        return going, weights, start, inner, np.where(lost[:, None, None], -change, change), retreats

    weights = lengths[:, None, None] * radau_matrix(points)
    inner = np.repeat(values[:, None], points, axis=1)
    previous = np.zeros((rows, points, size))
    iterate(advance, _ITERATIONS, weights, values[:, None, :size], inner, previous, np.zeros(rows, dtype=int))
    return element


def _sensitivity(matrix: np.ndarray, weights: np.ndarray, jacobian: np.ndarray) -> np.ndarray:
    """By the implicit function theorem, with Newton's own matrix."""
    rows, points, size, names = jacobian.shape
    right = (weights @ jacobian.reshape(rows, points, -1)).reshape(jacobian.shape)
    right[..., :size] = np.eye(size)
    return solve_each(matrix, right.reshape(rows, -1, names))[:, -size:]


def chained(later: np.ndarray, earlier: np.ndarray) -> np.ndarray:
    """The Jacobian of two elements in turn. Only the states change between them."""
    size = later.shape[1]
    total = later[..., :size] @ earlier
    total[..., size:] += later[..., size:]
    return total


def with_states(values: np.ndarray, states: np.ndarray) -> np.ndarray:
    return np.concatenate([states, values[:, states.shape[1] :]], axis=1)


def fixed_steps(
    rates: ModelFunction, values: np.ndarray, dt: float, elements: int, points: int
) -> tuple[np.ndarray, np.ndarray]:
    """The states (rows, elements, points, states) on equal elements, and the Jacobian of the last."""
    lengths = np.full(len(values), dt / elements)
    element = collocate(rates, values, lengths, points)
    states, jacobian = [element.states], element.jacobian
    for _ in range(1, elements):
        element = collocate(rates, with_states(values, states[-1][:, -1]), lengths, points)
        states.append(element.states)
        jacobian = chained(element.jacobian, jacobian)
    return np.stack(states, axis=1), jacobian


def adaptive_steps(
    rates: ModelFunction, values: np.ndarray, dt: float, tolerance: float, attempts: int, shortest: float
) -> tuple[np.ndarray, np.ndarray]:
    """The states `dt` later and their Jacobian, or NaN after too many `attempts` or too short an element.

    An element counts if it and its two halves agree to `tolerance`, as a share of each state's size.
    """
    size = rates.results.numel()
    states, sizes = values[:, :size].copy(), np.abs(values[:, :size])
    jacobian = np.tile(np.eye(size, values.shape[1]), (len(values), 1, 1))
    left, lengths = np.full(len(values), dt), np.full(len(values), dt)
    for _ in range(attempts):
        if not len(rows := np.flatnonzero((left > 0) & (lengths > shortest * dt))):
            break
        start, length = with_states(values[rows], states[rows]), np.minimum(lengths[rows], left[rows])
        both = collocate(rates, np.vstack([start, start]), np.append(length, length / 2), _POINTS)
        whole, half = np.split(both.states[:, -1], 2)
        second = collocate(rates, with_states(start, half), length / 2, _POINTS)
        end = second.states[:, -1]
        sizes[rows] = np.fmax(sizes[rows], np.minimum(np.abs(whole), np.abs(end)))
        allowed = tolerance * sizes[rows] + second.rounding + _NOTHING
        with np.errstate(all="ignore"):
            error = np.nan_to_num(np.abs(end - whole) / allowed, nan=np.inf).max(axis=1)
            lengths[rows] = length * np.clip(_SAFETY * error ** (-1 / (2 * _POINTS)), _SHRINK, _GROW)
        good = error <= 1
        halves = chained(second.jacobian[good], both.jacobian[len(rows) :][good])
        kept = rows[good]
        states[kept], jacobian[kept] = end[good], chained(halves, jacobian[kept])
        left[kept] -= length[good]
    states[left > 0], jacobian[left > 0] = np.nan, np.nan
    return states, jacobian
