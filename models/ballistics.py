"""Hit a target 100 m away after six test shots, with a model that ignores drag."""

import math

import numpy as np
import pandas as pd
import pyomo.environ as pyo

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
