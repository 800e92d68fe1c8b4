"""The integrator, the filter and its gradient, against closed forms and brute force."""

from dataclasses import replace

import casadi as ca
import numpy as np
import pytest
from scipy import stats

import bhmopt as bo
from bhmopt.dynamics.rosenbrock import rosenbrock
from bhmopt.filtering.equations import Coefficients, HybridEquations, RateErrors, Uncertainty
from bhmopt.filtering.forecast import forecast
from bhmopt.filtering.initial import InitialStates
from bhmopt.filtering.passes import FilterPass
from bhmopt.filtering.timeline import read_timeline
from bhmopt.identification.search import Mode
from bhmopt.identification.stages import Stages
from bhmopt.inference.priors import read_prior
from tests.dynamic_plants import CSTR


def test_the_integrator_is_of_third_order_and_damps_stiff_modes():
    def error(substeps):
        found = rosenbrock(lambda x: ca.vertcat(-(x[0] ** 2), x[0] * x[1]), ca.SX([1, 1]), ca.SX(1), substeps)
        return np.abs(ca.evalf(found).full().ravel() - [0.5, 2]).max()

    assert error(8) / error(16) == pytest.approx(8, rel=0.25)
    assert abs(float(rosenbrock(lambda x: -1e6 * x, ca.SX(1), ca.SX(1), 1))) < 1e-5


class Linear:
    """Two states, two sensors with gaps, an uncertain bias, and a disturbance and an offset in one state."""

    rows, bias_sd, start_sd = 12, 0.3, np.array([0.5, 0.2])
    sensor_sd, disturbance_sd, time, offset_sd = np.array([0.1, 0.3]), 0.2, 3.0, 0.15

    def __init__(self):
        rng = np.random.default_rng(0)
        self.u, self.y = rng.normal(size=self.rows), rng.normal(size=(self.rows, 2))
        self.y[rng.random(self.y.shape) < 0.3] = np.nan
        system = bo.System(
            lambda a, b, u, bias: {"a": 0.9 * a + u, "b": 0.4 * a + 0.7 * b + bias},
            states={"a": None, "b": None},
            inputs={"u": None},
            parameters={"bias": 0},
            measurements=lambda a, b, bias: {"sum": a + b + bias, "second": b},
            dt=1,
        )
        log = {"u": self.u, "sum": self.y[:, 0], "second": self.y[:, 1]}
        timeline = read_timeline(system, log, time=None, runs=None, learned=["bias"])
        equations = HybridEquations(system, ("bias",), RateErrors.unrepeatable(("a",), (False,)), 0)
        noise = map(np.atleast_1d, (self.sensor_sd, self.disturbance_sd, self.time, self.offset_sd))
        found = Coefficients(np.zeros(1), np.zeros(0), *noise, np.ones(2), InitialStates.unknown(2))
        self.filtered = FilterPass.of(equations, timeline, found, (np.zeros((1, 2)), self.start_sd[None]))

    def joint(self, bias_sd):
        """The mean and covariance of (a, b, sum, second) at every row, from the independent causes."""
        lags = np.abs(np.arange(self.rows) - np.arange(self.rows)[:, None])
        lasting = np.linalg.cholesky(self.disturbance_sd**2 * np.exp(-lags / self.time) + self.offset_sd**2)
        one, bias, a, b, *_ = np.eye(4 + self.rows) * [1, bias_sd, *self.start_sd, *[0] * self.rows]
        path = []
        for u, error in zip(self.u, np.hstack([np.zeros((self.rows, 4)), lasting]), strict=True):
            path += [a, b, a + b + bias, b]
            a, b = 0.9 * a + u * one + error, 0.4 * a + 0.7 * b + bias
        path = np.array(path)
        return path[:, 0], path[:, 1:] @ path[:, 1:].T

    def readings(self, rows):
        """Their positions in `joint`, their values and their noise's covariance."""
        row, sensor = np.nonzero(np.isfinite(self.y[:rows]))
        return 4 * row + 2 + sensor, self.y[row, sensor], np.diag(self.sensor_sd[sensor] ** 2)


def test_the_likelihood_is_that_of_the_joint_normal():
    plant = Linear()
    (mean, covariance), (at, y, noise) = plant.joint(0), plant.readings(plant.rows)
    exact = stats.multivariate_normal(mean[at], covariance[np.ix_(at, at)] + noise).logpdf(y)
    assert -plant.filtered.loss - len(y) * np.log(2 * np.pi) / 2 == pytest.approx(exact, rel=1e-9)


@pytest.mark.parametrize("steps", [0, 1, 4])
def test_forecasts_condition_the_joint_normal_and_its_parameters(steps):
    plant, factor = Linear(), np.array([[Linear.bias_sd], [0], [0]])
    targets = np.arange(steps, plant.rows)
    uncertainty = Uncertainty(factor, factor[:, :0], factor, np.ones(2, bool))
    found, learned, own = forecast(plant.filtered, uncertainty, (targets - steps)[:, None], targets)
    mean, covariance = plant.joint(plant.bias_sd)
    for i, target in enumerate(targets):
        (at, y, noise), wanted = plant.readings(target - steps + 1), 4 * target + np.arange(4)
        gain = covariance[np.ix_(wanted, at)] @ np.linalg.inv(covariance[np.ix_(at, at)] + noise)
        variance = np.diag(covariance[np.ix_(wanted, wanted)] - gain @ covariance[np.ix_(at, wanted)])
        assert found[i] == pytest.approx(mean[wanted] + gain @ (y - mean[at]), abs=1e-8)
        assert learned[i] + own[i] == pytest.approx(variance, abs=1e-8)


@pytest.mark.parametrize("margin", [-30, -6.5, -2, 0, 1.5, 9])
@pytest.mark.parametrize("sign", "<>")
def test_a_reading_beyond_a_limit_gives_the_moments_of_a_truncated_normal(sign, margin):
    system = bo.System(lambda x: x, states={"x": None}, dt=1)
    sd, way = np.hypot(2, 0.5), 1 if sign == "<" else -1
    timeline = read_timeline(system, {"x": [f"{sign}{3 + way * margin * sd}", None]}, learned=[])
    equations = HybridEquations(system, (), RateErrors.unrepeatable(), 0)
    none = np.zeros(0)
    found = Coefficients(none, none, np.array([0.5]), none, none, none, np.ones(1), InitialStates.unknown(1))
    filtered = FilterPass.of(equations, timeline, found, (np.array([[3.0]]), np.array([[2.0]])))
    mean, variance = stats.truncnorm(-np.inf, margin).stats()
    assert filtered.loss == pytest.approx(-stats.norm.logcdf(margin), rel=1e-5, abs=1e-8)
    expected = 3 + way * mean * 4 / sd, 4 - (1 - variance) * (4 / sd) ** 2
    assert filtered.carries[1, :2] == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize("limits", [None, {"T": (343.5, 345)}])
@pytest.mark.parametrize("initial", [{}, CSTR.initial])
def test_the_gradient_is_exact(initial, limits):
    log, rng = replace(CSTR, rows=15).runs(2, seed=0)[0], np.random.default_rng(0)
    timeline = read_timeline(
        CSTR.model, log.drop(index=[4, 5]), time="time", runs="run", learned=[], detection_limits=limits
    )
    assert timeline.rows.side.any() == bool(limits)
    priors = {name: read_prior(name, prior) for name, prior in CSTR.priors.items()}
    starts = InitialStates.unknown(2).updated(CSTR.model, initial)
    stages = Stages(CSTR.model, timeline, priors, starts, lambda: None)
    first = stages.first_posterior()
    earlier = Mode(first, first.trial(np.zeros(first.size)), np.zeros(0), 0, 0)
    posterior = stages.following(earlier, ["c", "T"], ["k"])
    vector = rng.normal(0, 0.03, posterior.size)
    gradient = posterior.curvature(posterior.trial(vector)).gradient
    for part in (part for part in posterior.at if len(part)):
        step = np.zeros(posterior.size)
        step[part] = rng.normal(0, 1e-6, len(part))
        above, below = (posterior.trial(vector + side * step).filtered.loss for side in (1, -1))
        assert (above - below) / 2 == pytest.approx(gradient @ step, rel=1e-4)
