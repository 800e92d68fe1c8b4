"""Joint probabilities of many outputs, against SciPy's multivariate normal."""

from dataclasses import replace

import numpy as np
import pyomo.environ as pyo
import pytest
from scipy import stats

import bhmopt as bo
from tests.decisions.integration.test_measures import X, block_on
from tests.mixtures import mixture


def predictor(outputs, kind, members=2, **options):
    names = tuple(f"y{i}" for i in range(outputs))
    base, lags = mixture(names, members=members, seed=outputs, **options), np.arange(outputs)
    if kind == "random":
        return base
    correlation = {"independent": 0.0, "path": 0.9}[kind] ** np.abs(lags - lags[:, None])
    # The members' variances differ a hundredfold.
    sizes = np.geomspace(0.02, 2, members)[:, None, None]
    return replace(base, covariances=sizes * correlation, offsets=0.3 * base.offsets)


def exact(model, x, low, high):
    gaussians = model.gaussians(np.array([[x]]))
    members = zip(gaussians.mean[:, 0], gaussians.covariance(True)[:, 0], strict=True)
    limits = np.full(len(model.outputs), high), np.full(len(model.outputs), low)
    normals = (stats.multivariate_normal(*member, seed=0, abseps=1e-4) for member in members)
    return model.weights @ [normal.cdf(limits[0], lower_limit=limits[1]) for normal in normals]


@pytest.mark.parametrize(
    ("outputs", "kind", "form"),
    [
        (4, "random", "band"),
        (6, "path", "quantile"),
        (7, "random", "any"),
        (10, "independent", "band"),
        (10, "random", "all"),
        (16, "path", "all"),
    ],
)
def test_a_joint_limit_holds_within_two_percent_of_its_risk(outputs, kind, form):
    model, low = predictor(outputs, kind), -7 if form == "band" else -np.inf
    m = block_on(model)
    m.x.bounds = (-1, 6)
    m.gain = pyo.Objective(expr=-m.x)
    m.safe = pyo.Constraint(
        expr={
            "all": lambda: m.u.probability(lambda **y: pyo.land(*(v <= 5 for v in y.values()))) >= 0.95,
            "any": lambda: m.u.probability(lambda **y: pyo.lor(*(v >= 5 for v in y.values()))) <= 0.05,
            "band": lambda: (
                m.u.probability(lambda **y: pyo.land(*(abs(v + 1) <= 6 for v in y.values()))) >= 0.95
            ),
            "quantile": lambda: m.u.quantile(lambda **y: bo.maximum(*y.values()), level=0.95) <= 5,
        }[form]()
    )
    assert bo.solve(m, starts=2).risks["ok"].all()
    assert 1 - exact(model, m.x.value, low, 5) == pytest.approx(0.05, rel=0.02)


def test_a_small_joint_probability_of_positive_outputs():
    names = tuple("abcde")
    model = mixture(names, log_outputs=names, scale=0.5)
    found = block_on(model).u.probability(lambda **y: pyo.land(*(v <= 1.2 for v in y.values())))
    assert pyo.value(found) == pytest.approx(exact(model, X, -np.inf, np.log(1.2)), rel=0.02)


def test_an_integral_that_a_sample_contradicts_is_not_called_right():
    m = block_on(mixture(members=1))
    # The broken line's knots miss every one of these narrow dips.
    m.u.probability(lambda y: pyo.sin(y) * pyo.cos(300 * y) <= -0.5 + 0 * y**3)
    (risk,) = m.u.risks.values()
    found = risk.assess()
    truth = mixture(members=1).sample(X)["y"]
    share = (np.sin(truth) * np.cos(300 * truth) <= -0.5).mean()
    assert risk.selection.sampled(share, 0.0).agrees
    assert not risk.selection.sampled(1.1 * share, 0.0).agrees
    assert m.u.check()["ok"].item() <= (abs(found.whole_posterior - share) < 0.05 * share)
