"""The quantities that a risk measure leaves to the solver: variables in a block, numbers elsewhere.

A measure asks both for the same things in the same order, so the numbers initialise the variables.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pyomo.environ as pyo

from bhmopt.expressions import BlockAlgebra, objects
from bhmopt.expressions.algebra import assign
from bhmopt.expressions.shared import shortened
from bhmopt.numerics.roots import bracketed_root


class Variables:
    def __init__(self, xp: BlockAlgebra) -> None:
        self.xp = xp
        self.variables: list[Any] = []

    def define(self, label: str, values: np.ndarray) -> np.ndarray:
        """Stand-ins for `values`."""
        variables = self._declare(label, values.size)
        self._require(f"{label}_definition", variables - values.ravel())
        return variables.reshape(values.shape)

    def root(self, gap: Callable[[Any], Any], guess: float) -> np.ndarray:
        """The standard score, at each point, where the increasing function `gap` is zero."""
        # Block triangularisation gives a lone equation to Pyomo's own Newton method, which cannot
        # differentiate Expr_if. With a twin of the score, the pair goes to the solver.
        both = self._declare("threshold_score", 2)
        score, apart = both[:1], both[:1] - both[1:]
        self._require("quantile_equation", np.concatenate([gap(score) + apart, apart]))
        return score

    def fixed_point(self, label: str, function: Callable, start: Any, shape: tuple[int, ...]) -> None:
        values = self._declare(label, int(np.prod(shape))).reshape(shape)
        self._require(f"{label}_equation", (function(values) - values).ravel())

    def assign(self, values: Sequence[np.ndarray]) -> None:
        for variable, numbers in zip(self.variables, values, strict=True):
            assign(variable.values(), np.resize(np.nan_to_num(numbers), len(variable)))

    def _declare(self, label: str, count: int) -> np.ndarray:
        self.variables.append(self.xp.add(label, pyo.Var(range(count))))
        return objects(self.variables[-1].values())

    def _require(self, label: str, residuals: np.ndarray) -> None:
        shortened(residuals)
        equations = {position: residual == 0 for position, residual in enumerate(residuals)}
        self.xp.add(label, pyo.Constraint(range(len(residuals)), rule=equations))


class Numbers:
    def __init__(self) -> None:
        self.values: list[np.ndarray] = []

    def define(self, label: str, values: np.ndarray) -> np.ndarray:
        self.values.append(values)
        return values

    def root(self, gap: Callable[[Any], Any], guess: float) -> np.ndarray:
        at_guess = gap(guess)
        scores = np.full(len(at_guess), guess)

        def gaps(at: np.ndarray, points: np.ndarray) -> tuple[np.ndarray, None]:
            scores[points] = at
            return (at_guess if (scores == guess).all() else gap(scores.copy()))[points], None

        # One more secant step follows the value that meets the tolerance, and leaves far less.
        return self.define("score", bracketed_root(gaps, scores, tolerance=1e-6, resolution=1e-11))

    def fixed_point(self, label: str, function: Callable, start: Any, shape: tuple[int, ...]) -> None:
        """Solve v = function(v) along the last axis by Broyden's method, from `start()`.

        The last call is at v. It is NaN where there is no solution that the loop would settle on by itself.
        """
        axes = np.eye(shape[-1])
        values = np.where(np.isfinite(first := start()), first, 1.0)
        gap = function(values) - values
        sizes = np.abs(values) + np.nanmedian(np.abs(values + gap), axis=0) + 1e-300
        caution = np.ones(1)
        is_far = True
        # A loop that closes at all takes about five steps, and one more each time that its streams double.
        for _ in range(40):
            if is_far:
                sizes = np.fmax(sizes, np.abs(values))
                moved = [function(values + 1e-6 * sizes * axis) - values - gap for axis in axes]
                # Of −gap, in units of `sizes`.
                jacobian = axes - np.nan_to_num(np.stack(moved, axis=-1) / (1e-6 * sizes[..., None]))
            jacobian = np.nan_to_num(jacobian).clip(-1e12, 1e12)  # a runaway can overflow
            growth = 1e-9 - np.linalg.eigvals(jacobian).real.min(axis=-1)
            # While a loop is filling, Newton's step leads back to empty. This shift turns it round.
            slopes = jacobian + 2 * growth.clip(0)[..., None, None] * axes
            step = np.linalg.solve(slopes, (gap / sizes)[..., None])[..., 0]
            reach = np.maximum(np.maximum(np.abs(values), np.abs(gap)) / sizes, 1.0)
            length = np.max(np.abs(step) / reach, axis=-1, keepdims=True)
            step *= caution / np.maximum(length, 1.0)
            trial = values + step * sizes
            trial_gap = function(trial) - trial
            is_taken = np.isfinite(trial_gap).all(axis=-1, keepdims=True)
            caution = np.where(is_taken, 1.0, caution / 4)
            miss = (gap - trial_gap) / sizes - (jacobian @ step[..., None])[..., 0]
            values = np.where(is_taken, trial, values)
            gap = np.where(is_taken, trial_gap, gap)
            is_open = (np.abs(gap) > 1e-7 * sizes).any(axis=-1)
            if not is_open.any():
                break
            is_far = bool((is_open & ((growth > 0) | (length[..., 0] > 1))).any())
            direction = step / ((step**2).sum(axis=-1, keepdims=True) + 1e-300)
            jacobian += np.nan_to_num(miss[..., None] * direction[..., None, :]) * is_open[..., None, None]
        if (has_failed := is_open | (growth > 0) | ~is_taken[..., 0]).any():
            function(values := np.where(has_failed[..., None], np.nan, values))
        self.define(label, values)


Unknowns = Variables | Numbers
