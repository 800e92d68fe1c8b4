"""The density that both samplers share, their diagnostics, and their agreement."""

from itertools import count

import numpy as np
import pandas as pd
import pyomo.environ as pyo
import pytest
import scipy.stats as st

import bhmopt as bo
from bhmopt.calibration.posterior.conditional import Conditional
from bhmopt.calibration.problem import fit_glass_box
from bhmopt.calibration.readings import Readings
from bhmopt.calibration.sampling import nuts, weights
from bhmopt.calibration.sampling.mixture import Mixture
from bhmopt.calibration.sampling.nuts import pm, pytensor
from bhmopt.gp.whitening import Whitening
from bhmopt.inference.priors import read_prior
from bhmopt.inference.pymc_library import arviz
from bhmopt.physics.function import as_glass_box
from models.ballistics import INPUT_BOUNDS, X, Y, shot

LINE = pd.DataFrame({"x": np.linspace(0.1, 1, 10)})
SLOPE = pd.DataFrame({"y": 2 * LINE["x"] + 0.2 * np.random.default_rng(0).normal(size=10)})
TWO_MODES = (lambda x, a: a**2 * x, LINE, SLOPE)


@pytest.fixture(scope="module")
def fit():
    """Two outputs, one with replicates and one with a gap and a log link."""
    rng = np.random.default_rng(0)
    x = pd.DataFrame(rng.uniform(size=(5, 2))[[0, 1, 2, 3, 4, 0, 0, 3]], columns=["s", "t"])
    y = pd.DataFrame(rng.uniform(1, 2, (8, 2)), columns=["u", "v"])
    y.loc[1, "v"] = np.nan
    box = as_glass_box(
        lambda s, t, a, b: {"u": a * s + b, "v": pyo.exp(a * b * t)}, ["s", "t"], ["a", "b"], ""
    )
    priors = [read_prior("a", (-2, 3)), read_prior("b", st.gamma(2))]
    return fit_glass_box(box, Readings.of(x, y, positive="v"), priors, rng)


def test_gradients_match_differences_of_the_density(fit):
    posterior = fit.posterior
    z = np.random.default_rng(1).normal(0, 0.5, (3, 2))
    value, gradient, _ = posterior.derivatives(z)
    steps = 1e-6 * np.eye(2)
    differences = [(posterior.log_density(z + h) - posterior.log_density(z - h)) / 2e-6 for h in steps]
    np.testing.assert_allclose(value, posterior.log_density(z), rtol=1e-9)
    np.testing.assert_allclose(gradient, np.transpose(differences), rtol=1e-5, atol=1e-5)


def test_folding_modes_keeps_the_gradient_right(fit):
    rng = np.random.default_rng(2)
    whitening = Whitening((np.arange(9)[:, None],), (rng.uniform(0.5, 1, (2, 9, 1, 1)),))
    posterior = Conditional.of(fit.posterior, whitening, rng.uniform(size=(2, 2)), np.zeros(2))
    places = rng.normal(0, 0.3, (3, 2)), rng.normal(0, 0.3, (3, 2, 2))
    modes = Mixture(np.array([0.2, 0.5, 0.3]), *places, sets=np.array([0, 0, 1]))
    density = nuts.Folded(posterior, modes).log_density_and_gradient
    u = rng.normal(size=2)
    differences = [(density(u + h)[0] - density(u - h)[0]) / 2e-6 for h in 1e-6 * np.eye(2)]
    np.testing.assert_allclose(density(u)[1], differences, rtol=1e-5)


@pytest.mark.parametrize("shape", [0.2, 0.6, 1.0])
def test_pareto_smoothing_finds_the_tail_and_agrees_with_arviz(shape):
    logs = np.log(st.genpareto(shape).rvs(200_000, random_state=0))
    own, k = weights.smoothed(logs)
    assert k == pytest.approx(shape, abs=0.1)
    if hasattr(arviz, "psislw"):
        expected, expected_k = arviz.psislw(logs)
        assert k == pytest.approx(expected_k)
        assert np.ptp(own - expected) < 1e-6


def test_few_draws_must_have_a_lighter_tail():
    assert [weights.pareto_limit(count) for count in (100, 1000, 10_000)] == pytest.approx([0.5, 2 / 3, 0.7])


@pytest.mark.parametrize(
    ("given", "peer"),
    [
        (lambda: pm.Normal.dist(1, 2), st.norm(1, 2)),
        (lambda: pm.Gamma.dist(3, 2), st.gamma(3, scale=0.5)),
        (lambda: pm.Beta.dist(2, 5), st.beta(2, 5)),
        (lambda: pm.TruncatedNormal.dist(0, 1, upper=0.5), st.truncnorm(-np.inf, 0.5)),
        (lambda: (2, 7), st.uniform(2, 5)),
    ],
)
def test_the_coordinate_of_a_prior_has_its_distribution(given, peer):
    z = np.linspace(-12, 12, 24_001)
    prior = read_prior("a", given())
    with np.errstate(all="ignore"):
        mass = np.cumsum(np.nan_to_num(np.exp(prior.log_density(z))))
    np.testing.assert_allclose(mass / mass[-1], peer.cdf(prior.value(z)[0]), atol=0.002)


def test_a_discrete_pymc_prior_is_refused():
    with pytest.raises(bo.ModelError, match="continuous scalar"):
        read_prior("a", pm.Poisson.dist(2))


@pytest.mark.filterwarnings("error")
def test_nuts_needs_no_compiler_and_agrees_on_two_modes(capfd):
    options = {"priors": {"a": st.norm(0.5, 1.5)}, "discrepancy": False, "seed": 0}
    expected = bo.calibrate(*TWO_MODES, **options).draws
    with pytensor.config.change_flags(cxx=""):
        hybrid = bo.calibrate(*TWO_MODES, draws=1000, sampler="nuts", **options)
    assert hybrid.diagnostics.sampler == "nuts"
    assert 0.2 < (expected["a"] < 0).mean() < 0.5
    for name in expected:
        assert st.ks_2samp(hybrid.draws[name], expected[name]).statistic < 0.08
    assert float(arviz.rhat(hybrid.to_arviz()["posterior"]["a"].values)) < 1.02
    assert hybrid.diagnostics.r_hat <= 1.01
    assert capfd.readouterr() == ("", "")


def test_a_time_limit_that_ends_nuts_gives_its_plain_message(monkeypatch):
    calls = count()

    def density(self, u):
        if next(calls) > 20:
            raise bo.LimitError("Time is up.")
        return -u @ u / 2, -u

    monkeypatch.setattr(nuts.Folded, "log_density_and_gradient", density)
    with pytest.raises(bo.LimitError, match=r"^Time is up\.$"):
        bo.calibrate(*TWO_MODES, priors={"a": (-3, 3)}, sampler="nuts")


def slightly_apart(u):
    """R̂ is about 1.015."""
    return u + 0.145 * np.arange(4)[:, None, None]


def stuck_in_a_tail(u):
    """Each half of each chain spends its share of time in the lower tail, but in one visit."""
    halves = u.reshape(8, -1, 1)
    halves[:, : halves.shape[1] // 20] = halves[:, : halves.shape[1] // 20] / 100 - 1.7
    halves[halves < -1.6] *= np.where(np.nonzero(halves < -1.6)[1] < halves.shape[1] // 20, 1, 0.5)
    return u


@pytest.mark.parametrize("fault", [slightly_apart, stuck_in_a_tail])
def test_chains_that_fail_their_checks_raise(monkeypatch, fault):
    monkeypatch.setattr(nuts.Folded, "unfold", lambda self, u, rng: (u, np.zeros(len(u), dtype=int)))
    monkeypatch.setattr(nuts, "_ATTEMPTS", nuts._ATTEMPTS[:1])
    monkeypatch.setattr(
        nuts, "_run_chains", lambda *given: (fault(given[4].normal(size=(4, given[3], 1))), 0)
    )
    with pytest.raises(bo.FitError, match="could not be sampled reliably"):
        bo.calibrate(shot, X, Y, priors={"inv_g": (0.001, 1)}, method="sequential", sampler="nuts")


@pytest.mark.study
@pytest.mark.parametrize(
    ("problem", "options"),
    [
        ((shot, X, Y), {"priors": {"inv_g": (0.001, 1)}, "input_bounds": INPUT_BOUNDS}),
        ((shot, X, Y), {"priors": {"inv_g": (0.001, 1)}, "method": "sequential"}),
        (TWO_MODES, {"priors": {"a": st.norm(0.5, 1.5)}}),
    ],
    ids=["joint", "sequential", "two modes"],
)
def test_the_samplers_agree(problem, options):
    first, second = (
        bo.calibrate(*problem, sampler=sampler, draws=2000, seed=0, **options).draws
        for sampler in ("importance", "nuts")
    )
    for name in first:
        assert st.ks_2samp(first[name], second[name]).statistic < 0.08
