"""Small systems and predictors whose answers are known."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

import bhmopt as bo
from bhmopt.expressions import NUMBERS
from bhmopt.predictors.base import Predictor
from bhmopt.predictors.gaussians import Gaussians
from bhmopt.predictors.signature import Signature
from models import plasma_jet_plant as jet

JET = bo.System(jet.nominal, states=jet.STATES, inputs=jet.INPUTS, dt=jet.DT)
JET_TREE = {"horizon": 5, "robust_horizon": 2, "terminal_cost": lambda dose: (dose - 1.5) ** 2}
JET_SCENARIOS = pd.DataFrame({"Ts": [0, 1, -1], "Tg": [0, 5, -5]})


def tank(x, u):
    return {"x": 0.5 * x + u}


def scalar_system(limits=(None, None), **options):
    return bo.System(tank, states={"x": limits}, inputs={"u": (-2, 2)}, dt=1, **options)


def tank_plant(state, inputs):
    return tank(state["x"], inputs["u"])


@dataclass(frozen=True, repr=False)
class Known(Predictor):
    """The mean `function(inputs)`, a list with one entry an output, and independent noise."""

    signature: Signature
    function: object
    std: np.ndarray

    @property
    def weights(self):
        return np.ones(1)

    def gaussians(self, x, members=None, xp=NUMBERS):
        mean = np.stack([value + 0 * x[:, 0] for value in self.function(*x.T)], axis=-1)[None]
        variance = self.std[None, None] ** 2
        return Gaussians.independent(mean, 0 * variance, variance)


def known(inputs, std, function=None, bounds=None):
    """A predictor of the outputs in the dict `std`; its mean is zero by default."""
    signature = Signature(tuple(inputs), tuple(std), bounds or {})
    return Known(
        signature, function or (lambda *_: [0.0] * len(std)), np.array(list(std.values()), dtype=float)
    )
