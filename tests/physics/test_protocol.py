"""What a new kind of glass box gets from the base class."""

import numpy as np
import pandas as pd
import pyomo.environ as pyo
import pytest

import bhmopt as bo
from bhmopt.physics.base import GlassBox
from tests.physics.test_parmest import Decay


class Tabulated(GlassBox):
    """k·x, read from a table whose errors have the sd 0.3 and are independent."""

    inputs = ("x",)
    parameters = ("k",)
    outputs = ("y",)
    is_exact = False

    def values(self, x, theta, xp=None):
        return theta[:, None] * x

    def sensitivities(self, x, theta):
        return self.values(x, theta), (x + 0 * theta[:, None])[..., None]

    def error_in_groups(self, x, values, output, xp=None, *, relative=False):
        return np.tile(0.09 * np.eye(x.shape[1]), (1, len(x), 1, 1))

    def error_covariance(self, x, output, *, relative=False):
        return 0.09 * np.eye(len(x))


def test_a_stated_error_widens_the_posterior_and_the_predictions():
    X = pd.DataFrame({"x": np.linspace(1, 2, 8)})
    Y = pd.DataFrame({"y": 2 * X.x})
    hybrid = bo.calibrate(Tabulated(), X, Y, priors={"k": (0, 4)}, discrepancy=False, noise_sd=0.4)
    slope_sd = np.hypot(0.3, 0.4) / np.linalg.norm(X.x)
    assert hybrid.draws.k.std() == pytest.approx(slope_sd, rel=0.05)
    std = hybrid.predict({"x": [1.0]}, noise=False).std.y.item()
    assert std == pytest.approx(np.hypot(slope_sd, 0.3), rel=0.02)


class DecayWithCode(Decay):
    def get_labeled_model(self):
        m = super().get_labeled_model()
        m.double = pyo.ExternalFunction(fgh=lambda arguments, *_: (2 * arguments[0], [2.0], [0.0]))
        m.rate = pyo.Var(initialize=1)
        m.doubled = pyo.Constraint(expr=m.rate == m.double(m.k))
        return m


def test_profiles_that_call_code_are_passed_to_load_whole(tmp_path):
    box, X, _ = bo.EquationModel.from_parmest([DecayWithCode(1.0)])
    hybrid = bo.HybridModel(box, draws={"k": [0.4, 0.6]})
    hybrid.save(tmp_path / "model")
    assert bo.load(tmp_path / "model", glass_box=box).predict(X).mean.equals(hybrid.predict(X).mean)
