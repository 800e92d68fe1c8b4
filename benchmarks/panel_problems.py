"""Calibration problems whose truth is known, for judging intervals inside the data and beyond them.

The default priors were chosen on `PANEL`. `HELD_OUT` played no part in that choice.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import numpy as np
import pandas as pd
import pyomo.environ as pyo
import scipy.stats as st
from scipy.special import ellipk

import bhmopt as bo
from models import williams_otto

#: The share of each input's range that data in a corner span.
CORNER = 0.4


@dataclass(frozen=True)
class Case:
    glass_box: Callable
    priors: dict
    bounds: dict
    #: Takes an array for each input, and gives an array or a dict of them by output.
    plant: Callable
    noise: float
    noise_is_known: bool = False
    #: By default, the seed picks one of the corners.
    corner: dict | None = None
    #: The outputs, if `glass_box` builds a Pyomo model.
    solved_for: str = ""

    def truth(self, X):
        values = self.plant(**{name: X[name].to_numpy() for name in self.bounds})
        return pd.DataFrame(values if isinstance(values, dict) else {"y": values}, index=X.index)

    def region(self, design, seed=0):
        """The low and high ends of the inputs in the design "filled" or "corner"."""
        low, high = np.array(list(self.bounds.values()), dtype=float).T
        if design == "filled":
            return low, high
        if self.corner:
            return np.array(list(self.corner.values()), dtype=float).T
        upper = np.array([seed // 2**i % 2 for i in range(len(low))])
        start = np.where(upper, high - CORNER * (high - low), low)
        return start, start + CORNER * (high - low)

    def table(self, cube, design="filled", seed=0):
        return pd.DataFrame(st.qmc.scale(cube, *self.region(design, seed)), columns=list(self.bounds))

    def data(self, rows, design, seed):
        rng = np.random.default_rng([seed, rows])
        X = self.table(st.qmc.LatinHypercube(len(self.bounds), rng=rng).random(rows), design, seed)
        truth = self.truth(X)
        return X, truth + rng.normal(0, self.noise, truth.shape)

    def calibrate(self, X, Y, **options):
        box = self.glass_box
        if self.solved_for:
            box = _equations(box, tuple(self.bounds), tuple(self.priors), self.solved_for)
        known = {"noise_sd": self.noise} if self.noise_is_known else {}
        return bo.calibrate(box, X, Y, priors=self.priors, input_bounds=self.bounds, **known | options)


@cache
def _equations(build, inputs, parameters, outputs):
    paths = [{name: name for name in names} for names in (inputs, parameters, outputs)]
    return bo.EquationModel(build, inputs=paths[0], parameters=paths[1], outputs=paths[2])


def range_with_drag(v0, psi):
    terminal, angle = math.sqrt(980), np.radians(psi)
    rising = v0 * np.sin(angle) / terminal
    flight = terminal / 9.8 * (np.arctan(rising) + np.arcsinh(rising))
    return 100 * np.log1p(v0 * np.cos(angle) * flight / 100)


def yield_with_side_reaction(T, t):
    main, side = np.exp(-3.5 - 18 * (350 / T - 1)), np.exp(-6 - 34 * (350 / T - 1))
    return -np.expm1(-(main + side) * t) * main / (main + side)


def carbon_dioxide(T, rho):
    """Peng and Robinson's pressure in bar, at K and mol/L."""
    attraction, packed = 3.963 * (1.706 - 0.706 * np.sqrt(T / 304.13)) ** 2, 0.02667 * rho
    return 0.083145 * T * rho / (1 - packed) - attraction * rho**2 / (1 + 2 * packed - packed**2)


def inhibition(s, i, v, km, ki):
    return v * s / (s + km * (1 + i / ki))


PANEL = {
    "Williams-Otto": Case(
        williams_otto.two_reactions,
        williams_otto.PRIORS,
        williams_otto.BOUNDS,
        williams_otto.three_reactions,
        williams_otto.NOISE_SD,
        noise_is_known=True,
        corner=williams_otto.CORNER,
        solved_for="APEG",
    ),
    "ballistics": Case(
        lambda v0, psi, inv_g: inv_g * v0**2 * pyo.sin(psi * math.pi / 90),
        {"inv_g": (0.001, 1)},
        {"v0": (40, 100), "psi": (5.7, 85.5)},
        range_with_drag,
        5.0,
    ),
    "pendulum": Case(
        lambda L, g: 2 * math.pi * pyo.sqrt(L / g),
        {"g": st.norm(9.8, 2)},
        {"L": (0.2, 2), "swing": (5, 120)},
        lambda L, swing: 4 * np.sqrt(L / 9.81) * ellipk(np.sin(np.radians(swing / 2)) ** 2),
        0.005,
    ),
    "saturation": Case(
        lambda x, a, b: a + b * x,
        {"a": st.norm(0, 10), "b": st.norm(0, 10)},
        {"x": (0.2, 5)},
        lambda x: 10 * x / (1.5 + x),
        0.05,
    ),
    "side reaction": Case(
        lambda T, t, a, e: 1 - pyo.exp(-t * pyo.exp(a - e * (350 / T - 1))),
        {"a": st.norm(-3.5, 1.5), "e": st.norm(18, 8)},
        {"T": (320, 380), "t": (5, 60)},
        yield_with_side_reaction,
        0.005,
    ),
    # Heat transfer from a plate, whose boundary layer turns turbulent at Re = 5 (in units of 1e5).
    "regime change": Case(
        lambda Re, Pr, c, n: pyo.exp(c) * Re**n * Pr ** (1 / 3),
        {"c": st.norm(5, 2), "n": st.norm(0.7, 0.5)},
        {"Re": (1, 10), "Pr": (0.7, 7)},
        lambda Re, Pr: np.cbrt(Pr) * np.maximum(0.664 * np.sqrt(1e5 * Re), 370 * Re**0.8 - 871),
        10.0,
    ),
    "gas": Case(
        lambda T, rho, a, b: 0.083145 * T * rho / (1 - b * rho) - a * rho**2,
        {"a": st.norm(3.6, 1), "b": st.norm(0.043, 0.01)},
        {"T": (310, 450), "rho": (0.5, 10)},
        carbon_dioxide,
        0.2,
    ),
    "exact": Case(
        inhibition,
        {"v": st.lognorm(0.5, scale=8), "km": st.lognorm(0.7, scale=3), "ki": st.lognorm(0.7, scale=1)},
        {"s": (0.5, 10), "i": (0, 4)},
        lambda s, i: inhibition(s, i, 10, 2, 1.5),
        0.05,
    ),
}


def counterflow(area, hot, ratio):
    units = 0.9 * area * hot**-0.2
    decay = np.exp(-units * (1 - ratio))
    return (1 - decay) / (1 - ratio * decay)


HELD_OUT = {
    # An exchanger's effectiveness, modelled as if one stream kept its temperature.
    "exchanger": Case(
        lambda area, u: 1 - pyo.exp(-u * area),
        {"u": (0.05, 5)},
        {"area": (0.3, 3), "hot": (0.5, 2), "ratio": (0.1, 0.9)},
        counterflow,
        0.004,
    ),
    # A packed bed's pressure drop, by Darcy's law where Ergun's holds.
    "packed bed": Case(
        lambda speed, size, k: k * speed / size**2,
        {"k": st.lognorm(1.5, scale=10)},
        {"speed": (0.1, 1), "size": (1, 3)},
        lambda speed, size: 10 * speed / size**2 + 6 * speed**2 / size,
        0.03,
    ),
}
