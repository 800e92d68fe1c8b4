"""Newton's correction and the chains, on posteriors that quadrature can integrate."""

import numpy as np
import pyomo.environ as pyo
import pytest
import scipy.stats as st

import bhmopt as bo
from bhmopt.calibration.sampling import chains, laplace
from bhmopt.calibration.sampling.mixing import between_twins
from bhmopt.solver.equations.roots import SquareSystem

X, Y = np.array([0.3, 0.6, 1.0]), np.array([0.52, 0.87, 1.33])
KNOWN_NOISE = {"discrepancy": False, "noise_sd": 0.05, "robust": False}


def distance(draws, grid, mass):
    """Kolmogorov's, from a density on a grid."""
    return st.kstest(np.interp(draws, grid, mass.cumsum() / mass.sum()), "uniform").statistic


def rise(x, v, k):
    return v * (1 - pyo.exp(-k * x))


def ridge():
    """A grid of v, and its posterior when `rise` meets `X` and `Y`."""
    v, k = np.meshgrid(np.linspace(0, 8, 800), np.linspace(0, 3, 800))
    return v[0], st.norm.pdf(Y, v[..., None] * (1 - np.exp(-k[..., None] * X)), 0.05).prod(axis=2).sum(axis=0)


@pytest.mark.parametrize("way", ["newton", "jumps", "steps"])
def test_a_curved_ridge_matches_quadrature(monkeypatch, way):
    monkeypatch.setattr(laplace, "_ATTEMPTS", ((True, 0.05),) if way == "newton" else ())
    if way == "steps":
        monkeypatch.setattr(chains, "_FEW_PARAMETERS", 0)
        monkeypatch.setattr(chains._Chains, "_jump", lambda *_: 0)
    hybrid = bo.calibrate(rise, {"x": X}, {"y": Y}, priors={"v": (0, 8), "k": (0, 3)}, **KNOWN_NOISE)
    assert hybrid.diagnostics.sampler == ("importance" if way == "newton" else "chains")
    assert distance(hybrid.draws["v"], *ridge()) < 0.06


def test_five_curved_ridges_at_once_match_quadrature(monkeypatch):
    monkeypatch.setattr(laplace, "_ATTEMPTS", ())
    priors = {f"{name}{i}": (0, most) for i in range(5) for name, most in (("v", 8), ("k", 3))}

    def glass_box(x, **theta):
        return {f"y{i}": rise(x, theta[f"v{i}"], theta[f"k{i}"]) for i in range(5)}

    # Each output has rows of its own, so that they share no noise.
    outputs = {f"y{i}": np.where(np.arange(15) // 3 == i, np.tile(Y, 5), np.nan) for i in range(5)}
    inputs = {"x": np.tile(X, 5) + 1e-6 * np.arange(15)}
    draws = bo.calibrate(glass_box, inputs, outputs, priors=priors, **KNOWN_NOISE).draws
    assert distance(draws.filter(regex="^v").to_numpy().ravel(), *ridge()) < 0.04


@pytest.mark.parametrize("seed", range(2))
def test_chains_weigh_peaks_that_the_search_did_not_list(monkeypatch, seed):
    """Few, noisy readings of a wave leave its frequency with a peak at each of many aliases."""
    monkeypatch.setattr(laplace, "_ATTEMPTS", ())
    rng = np.random.default_rng(seed)
    x = rng.uniform(0, 10, 6)
    y = np.sin(3 * x) + rng.normal(0, 0.5, 6)
    options = KNOWN_NOISE | {"priors": {"a": (0, 2), "w": (0, 20)}, "noise_sd": 0.5}
    hybrid = bo.calibrate(lambda x, a, w: a * pyo.sin(w * x), {"x": x}, {"y": y}, **options)
    w, a = np.meshgrid(np.linspace(0, 20, 4000), np.linspace(0, 2, 100))
    mass = st.norm.pdf(y, a[..., None] * np.sin(w[..., None] * x), 0.5).prod(axis=2).sum(axis=0)
    assert hybrid.diagnostics.sampler == "chains"
    assert distance(hybrid.draws["w"], w[0], mass) < 0.05


def test_chains_weigh_the_sets_where_laplace_misjudges_them(monkeypatch):
    """More noise lets the ridge reach larger factors, where a uniform prior has most of its mass."""
    monkeypatch.setattr(laplace, "_ATTEMPTS", ())
    x = np.linspace(1, 1.1, 8)
    y = 1e3 * np.exp(-7 * x) + np.random.default_rng(0).normal(0, 0.02, 8)
    options = {"priors": {"a": (0, 1e4), "e": (4, 10)}, "discrepancy": False, "method": "sequential"}
    hybrid = bo.calibrate(lambda x, a, e: a * pyo.exp(-e * x), {"x": x}, {"y": y}, **options)
    a, e = np.meshgrid(np.linspace(0, 1e4, 1500), np.linspace(4, 10, 600))
    squares = np.sum((y - a[..., None] * np.exp(-e[..., None] * x)) ** 2, axis=2)
    mass = (0.002 * squares.min() / 6 + squares / 2) ** -4.25
    assert distance(hybrid.draws["a"], a[0], mass.sum(axis=0)) < 0.04


def test_twins_may_differ_from_other_chains_but_not_from_each_other():
    rng = np.random.default_rng(0)
    draws = rng.normal(size=(128, 20, 2))
    shares = np.full(128, 1 / 128)
    places = rng.normal(size=(128, 1, 2))
    assert between_twins(draws + np.tile(places[:64], (2, 1, 1)), shares).passed
    assert not between_twins(draws + places, shares).passed
    draws[:64, :, 1] *= 0.3
    assert not between_twins(draws, shares).passed


def test_chains_that_do_not_mix_raise(monkeypatch):
    monkeypatch.setattr(laplace, "_ATTEMPTS", ())
    monkeypatch.setattr(chains, "_STEPPING_ROUNDS", ())
    monkeypatch.setattr(chains, "accepted", lambda log_odds, rng: np.zeros(len(log_odds), dtype=bool))
    with pytest.raises(bo.FitError, match="could not be sampled reliably"):
        bo.calibrate(rise, {"x": X}, {"y": Y}, priors={"v": (0, 8), "k": (0, 3)}, **KNOWN_NOISE)


def test_proposals_beyond_the_end_of_a_branch_do_not_wait_for_ipopt(monkeypatch):
    def build():
        m = pyo.ConcreteModel()
        m.x = pyo.Var(initialize=1)
        m.k = pyo.Var(initialize=2)
        m.y = pyo.Var(initialize=1)
        m.balance = pyo.Constraint(expr=m.y**2 == (m.k - 1) * m.x**2)
        return m

    def counted(self, start, p, by_ipopt=True):
        asked.append(by_ipopt)
        return find(self, start, p, by_ipopt=by_ipopt)

    asked = []
    find = SquareSystem.find
    monkeypatch.setattr(SquareSystem, "find", counted)
    box = bo.EquationModel(build, inputs={"x": "x"}, parameters={"k": "k"}, outputs={"y": "y"})
    options = KNOWN_NOISE | {"priors": {"k": (0, 4)}, "noise_sd": 0.4}
    hybrid = bo.calibrate(box, {"x": X}, {"y": Y}, **options)
    k = np.linspace(1, 4, 3000)
    mass = st.norm.pdf(Y, np.sqrt(k - 1)[:, None] * X, 0.4).prod(axis=1)
    assert distance(hybrid.draws["k"], k, mass) < 0.05
    assert hybrid.diagnostics.failed_evaluations > 50
    assert sum(asked) < 10
