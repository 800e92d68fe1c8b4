"""Hit a target 100 m away after six test shots, with a model that ignores drag."""

import math

import numpy as np
import pandas as pd
import pyomo.environ as pyo
import scipy.stats as st

import bhmopt as bo

TARGET = 100.0
NOISE_SD = 5.0
INPUT_BOUNDS = {"v0": (40.0, 100.0), "psi": (5.7, 85.5)}
X = pd.DataFrame({"v0": [60.0, 70, 80, 90, 75, 71], "psi": [25.0, 30, 36, 45, 60, 85]})
Y = pd.DataFrame({"y": [118.18, 159.79, 174.14, 181.67, 143.21, 43.239]})


def true_range(v0: np.ndarray, psi: np.ndarray) -> np.ndarray:
    """The range in m with quadratic drag on each axis, for a speed in m/s and an angle in degrees."""
    drag, gravity, angle = 0.01, 9.8, np.radians(psi)
    terminal_speed = math.sqrt(gravity / drag)
    climb = v0 * np.sin(angle) / terminal_speed
    flight_time = terminal_speed / gravity * (np.arctan(climb) + np.arcsinh(climb))
    return np.log1p(drag * v0 * np.cos(angle) * flight_time) / drag


def shot(v0: float, psi: float, inv_g: float) -> float:
    """The glass box: a parabola, with no drag."""
    return v0**2 * pyo.sin(2 * psi * math.pi / 180) * inv_g


def published_model(draws: int = 2000, *, consistent_units: bool = True) -> bo.HybridModel:
    """The paper's sequential posterior, with its printed kriging hyperparameters.

    They fit standardised residuals. `consistent_units=False` takes them as metres, as the paper seems to.
    """
    # The paper's priors make 1/g a Student t, cut to its prior's range. Mid-quantiles stand for a trace.
    inv_g = st.t(5.5, 0.027957, 0.002629)
    low, high = inv_g.cdf([0.001, 1])
    trace = pd.DataFrame({"inv_g": inv_g.ppf(low + (high - low) * (np.arange(draws) + 0.5) / draws)})
    residuals = Y.sub(X.v0**2 * np.sin(np.radians(2 * X.psi)) / (1 / trace.inv_g).mean(), axis=0)
    mean, variance, noise = (-6.17, 1826.0, 31.0) if consistent_units else (-0.68, 2.28, 0.03876)
    kriging = bo.GaussianProcess(
        X,
        residuals,
        kernel="squared_exponential",
        mean=mean,
        variance=variance,
        length_scales={"v0": 17.15, "psi": 117.7},
        noise_variance=noise,
    )
    return bo.HybridModel(shot, draws=trace, discrepancy=kriging)


def firing_model(predictor: bo.Predictor, **options: object) -> pyo.ConcreteModel:
    """The two decisions and the uncertain range that they give, with no objective yet."""
    m = pyo.ConcreteModel()
    m.v0, m.psi = pyo.Var(bounds=INPUT_BOUNDS["v0"]), pyo.Var(bounds=INPUT_BOUNDS["psi"])
    m.shot = bo.UncertainBlock(predictor, inputs={"v0": m.v0, "psi": m.psi}, **options)
    return m


def least_miss_model(predictor: bo.Predictor, **options: object) -> pyo.ConcreteModel:
    m = firing_model(predictor, **options)
    m.miss = pyo.Objective(expr=m.shot.expectation(lambda y: abs(y - TARGET)))
    return m
