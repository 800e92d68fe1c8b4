"""Simulated plants like real ones: a very quiet sensor, one short run, and a lag the model lacks."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pandas as pd
import pyomo.environ as pyo
from scipy import stats
from scipy.integrate import solve_ivp

import bhmopt as bo


@dataclass(frozen=True)
class RoughPlant:
    model: bo.System
    #: The plant's rates, of its states and the input `u`. Its last state is the sensor `y`.
    truth: Callable
    start: tuple
    noise: float
    initial: dict

    def log(self, seed, rows=360):
        rng = np.random.default_rng(seed)
        inputs = rng.uniform(*self.model.inputs["u"], rows // 30).repeat(30)
        state, readings = np.array(self.start, float), []
        for level in inputs[::30]:
            times = self.model.dt * np.arange(31)
            path = solve_ivp(
                lambda _, x, u=level: self.truth(*x, u), times[[0, -1]], state, t_eval=times, rtol=1e-8
            ).y
            state = path[:, -1]
            readings.extend(path[-1, :-1])
        return pd.DataFrame({"u": inputs, "y": rng.normal(readings, self.noise)})

    def identify(self, log, **options):
        priors = {name: stats.lognorm(1, scale=guess) for name, guess in self.model.parameters.items()}
        return bo.identify(self.model, log, **{"priors": priors, "initial": self.initial} | options)


#: The oven also radiates, its element takes time to warm, and its thermocouple sits in a sheath.
OVEN = RoughPlant(
    bo.System(
        lambda T, u, gain, loss: {"T": gain * u - loss * (T - 20)},
        states={"T": None},
        inputs={"u": (10, 100)},
        parameters={"gain": 0.1, "loss": 0.04},
        measurements=lambda T: {"y": T},
        dt=1,
        continuous=True,
    ),
    lambda heat, T, sheath, u: [
        (u - heat) / 1.5,
        0.2 * heat - 0.02 * (T - 20) - 1e-10 * ((T + 273) ** 4 - 293**4),
        (T - sheath) / 1.2,
    ],
    start=(50, 220, 220),
    noise=0.02,
    initial={},
)
#: The pump is slow and not linear, the lower tank is a cone, and its gauge is damped.
CONE = RoughPlant(
    bo.System(
        lambda upper, lower, u, pump, first, second: {
            "upper": pump * u - first * pyo.sqrt(upper),
            "lower": first * pyo.sqrt(upper) - second * pyo.sqrt(lower),
        },
        states={"upper": None, "lower": None},
        inputs={"u": (0.4, 1)},
        parameters={"pump": 0.3, "first": 0.2, "second": 0.15},
        measurements=lambda lower: {"y": lower},
        dt=2,
        continuous=True,
    ),
    lambda flow, upper, lower, gauge, u: [
        (0.35 * u**1.6 - flow) / 2,
        flow - 0.2 * upper**0.5,
        (0.2 * upper**0.5 - 0.15 * lower**0.5) / (0.3 + 0.4 * lower),
        (lower - gauge) / 2,
    ],
    start=(0.2, 1, 1.8, 1.8),
    noise=0.001,
    initial={"upper": (0.5, 1.5)},
)


def scores(learned, log, warm_up):
    """The free run's root mean square error, and the coverage and interval score of its 90% band."""
    prediction, readings = learned.predict(log, warm_up=warm_up), log["y"][warm_up:]
    low, high = (side["y"][warm_up:] for side in prediction.interval(0.9))
    miss = (low - readings).clip(0) + (readings - high).clip(0)
    error = np.sqrt(np.mean((prediction.mean["y"][warm_up:] - readings) ** 2))
    return pd.Series(
        {"error": error, "covered": (miss == 0).mean(), "score": (high - low + 20 * miss).mean()}
    )
