"""Metropolis chains whose proposals bend with a thin, curved ridge.

A step is drawn in the coordinates of the chain's own `Tangent`, so that no one linearisation has to
reach the whole posterior. A jump is drawn in those of the chain's mode, and crosses the ridge's narrow parts.
"""

from dataclasses import dataclass

import numpy as np
from tqdm.auto import tqdm

from bhmopt.calibration.sampling.tangent import Tangent

# A step, and a jump, that needs more iterations of Newton's method has gone too far to be accepted.
_STEP_ITERATIONS, _JUMP_ITERATIONS = 6, 12
_ACCEPTANCE, _WARM_UP = 0.55, 12
# The share of its momentum that a chain keeps from step to step.
_PERSISTENCE = 0.8
# A ridge's ends reach further than its curvature at the mode says.
_JUMP_SD = 1.05


@dataclass
class RidgeWalk:
    """Every array has a row for each chain."""

    modes: Tangent
    here: Tangent
    value: np.ndarray
    #: Where the linear model puts the posterior's mean, in the coordinates of `here`.
    centre: np.ndarray
    momentum: np.ndarray
    #: The typical standard deviation of a step. One of 1 forgets where the chain was.
    steps: np.ndarray
    rng: np.random.Generator

    @classmethod
    def warmed_up(cls, modes: Tangent, rng: np.random.Generator) -> "RidgeWalk":
        here, momentum = modes[np.arange(len(modes.sets))], rng.standard_normal(modes.points.shape)
        walk = cls(modes, here, *_value_and_centre(here), momentum, np.full(len(momentum), 0.7), rng)
        for _ in range(_WARM_UP):
            walk.steps = np.minimum(walk.steps * np.exp(0.4 * (walk._step() - _ACCEPTANCE)), 1.5)
        return walk

    def draws(self, length: int) -> np.ndarray:
        """(chains, length, parameters)"""
        found = np.empty((len(self.steps), length, self.centre.shape[1]))
        for position in tqdm(range(length), "Sampling", disable=None, leave=False, delay=2):
            (self._step if position % 2 else self._jump)()
            found[:, position] = self.here.points
        return found

    @np.errstate(all="ignore")
    def _step(self) -> np.ndarray:
        """A Crank–Nicolson step of every chain, and whether each moved."""
        # Short steps now and then get a chain out of a narrow place.
        sd = np.minimum(self.steps * np.exp(self.rng.uniform(-1, 0.7, len(self.steps))), 1)[:, None]
        pull, fresh = 1 - np.sqrt(1 - sd**2), self.rng.standard_normal(self.centre.shape)
        noise = _PERSISTENCE * self.momentum + np.sqrt(1 - _PERSISTENCE**2) * fresh
        move = _Move.of(self, self.here, pull * self.centre + sd * noise, _STEP_ITERATIONS)
        back, volume = move.way_back(move.there)
        onward = (pull * move.centre - back) / sd
        moved = self._finish(move, move.there, back, volume + np.sum(noise**2 - onward**2, axis=1) / 2)
        self.momentum = np.where(moved[:, None], onward, -noise)
        return moved

    @np.errstate(all="ignore")
    def _jump(self) -> np.ndarray:
        u = _JUMP_SD * self.rng.standard_normal(self.centre.shape)
        move = _Move.of(self, self.modes, u, _JUMP_ITERATIONS)
        back, volume = move.way_back(self.modes)
        return self._finish(move, self.modes, back, volume + np.sum(u**2 - back**2, axis=1) / 2 / _JUMP_SD**2)

    def _finish(self, move: "_Move", frame: Tangent, back: np.ndarray, odds: np.ndarray) -> np.ndarray:
        """Accept or refuse `move`, whose reverse has the coordinates `back` in `frame` and log `odds`."""
        gain = move.value - self.value - move.volume + odds
        rows = np.flatnonzero(np.log(self.rng.random(len(gain))) < gain)
        # A move is reversible only if Newton's method finds the way back.
        returned, volume = frame.solve(back[rows], rows, move.iterations)
        miss = self.here.roots[rows] @ (returned - self.here.points[rows])[..., None]
        rows = rows[np.isfinite(volume) & (np.abs(miss).max(axis=(1, 2)) < 0.1)]
        self.here[rows], self.value[rows], self.centre[rows] = (
            move.there[rows],
            move.value[rows],
            move.centre[rows],
        )
        return np.isin(np.arange(len(gain)), rows)


@dataclass(frozen=True)
class _Move:
    here: Tangent
    there: Tangent
    value: np.ndarray
    centre: np.ndarray
    #: log |det du/dz| at its end, or NaN where Newton's method found none in so many `iterations`.
    volume: np.ndarray
    iterations: int

    @classmethod
    def of(cls, walk: RidgeWalk, frame: Tangent, u: np.ndarray, iterations: int) -> "_Move":
        """To the points that have the coordinates `u` in `frame`."""
        z, volume = frame.solve(u, np.arange(len(u)), iterations)
        z = np.where(np.isfinite(volume)[:, None], z, walk.here.points)
        there = Tangent.at(frame.posterior, z, frame.sets)
        return cls(walk.here, there, *_value_and_centre(there), volume, iterations)

    def way_back(self, frame: Tangent) -> tuple[np.ndarray, np.ndarray]:
        """The coordinates of its start in `frame`, and log |det du/dz| there."""
        u, jacobian = frame.coordinates(self.here.points, self.here.columns, slice(None))
        return u, np.linalg.slogdet(jacobian)[1]


def _value_and_centre(at: Tangent) -> tuple[np.ndarray, np.ndarray]:
    value, gradient = at.posterior.gradient_in(at.points, at.sets, at.columns)
    return value, np.linalg.solve(at.roots.mT, gradient[..., None])[..., 0]
