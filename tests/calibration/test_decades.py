"""Inputs and outputs that span decades, and how far a noisy table trusts its physics."""

import numpy as np
import pyomo.environ as pyo
import pytest
from scipy.stats import norm

import bhmopt as bo

STEPS = np.linspace(0, 1, 20)


def dose_response(dose):
    return 1 / (1 + (0.01 / dose) ** 0.7)


def test_a_gp_resolves_the_small_values_of_an_input(tmp_path):
    rng = np.random.default_rng(0)
    dose, new = 10 ** rng.uniform(-6, 2, (2, 30))
    gp = bo.fit_gp({"dose": dose}, {"y": dose_response(dose) + rng.normal(0, 0.01, 30)})
    gp.save(tmp_path / "gp.bhm")
    mean = bo.load(tmp_path / "gp.bhm").predict({"dose": new}).mean["y"]
    np.testing.assert_allclose(mean, dose_response(new), atol=0.03)

    m = pyo.ConcreteModel()
    m.dose = pyo.Var(bounds=(1e-4, 1), initialize=0.1)
    m.unit = bo.UncertainBlock(gp, inputs={"dose": m.dose})
    m.half = pyo.Constraint(expr=m.unit.quantile("y", level=0.5) >= 0.5)
    m.cost = pyo.Objective(expr=m.dose)
    bo.solve(m)
    assert m.dose.value == pytest.approx(0.01, rel=0.15)


def test_evenly_spaced_inputs_keep_their_scale():
    assert not bo.fit_gp({"x": STEPS}, {"y": np.sin(3 * STEPS)}).signature.knees


@pytest.mark.parametrize(("rate", "relative", "absolute"), [(12, 0.05, 0), (6, 0, 1.2)])
def test_noise_over_decades_is_covered_at_both_ends(rate, relative, absolute):
    truth = np.exp(rate * STEPS)
    sd = relative * truth + absolute
    ends, covered = [1, -1], []
    for seed in range(20, 26):
        hybrid = bo.calibrate(
            lambda x, a, b: a * pyo.exp(b * x),
            {"x": STEPS},
            {"y": np.abs(np.random.default_rng(seed).normal(truth, sd))},
            priors={"a": (0.1, 10), "b": (1, 30)},
            draws=100,
        )
        low, high = (side["y"].to_numpy() for side in hybrid.predict({"x": STEPS[ends]}).interval(0.9))
        covered.append(np.diff(norm.cdf([low, high], truth[ends], sd[ends]), axis=0)[0])
        assert (high - low < 25 * sd[ends]).all()
    assert np.mean(covered, axis=0).min() > 0.8


def test_a_narrow_peak_is_not_lost_to_the_discrepancy():
    def band(x, height, place, width):
        return 3 + height / (1 + ((x - place) / width) ** 2)

    x = np.linspace(0, 20, 70)
    y = band(x, 400, 6.3, 0.25) + np.random.default_rng(0).normal(0, 2, len(x))
    priors = {"height": (0, 2000), "place": (0, 20), "width": (0.02, 2)}
    hybrid = bo.calibrate(band, {"x": x}, {"y": y}, priors=priors, draws=200)
    assert (hybrid.draws["place"] - 6.3).abs().max() < 0.05


def test_coarse_noise_is_not_taken_to_hide_an_error_as_large_as_the_output():
    x = np.linspace(0.1, 0.4, 30)
    y = 2 + 5 * x + np.random.default_rng(0).normal(0, 0.3, len(x))
    hybrid = bo.calibrate(
        lambda x, a, b: a + b * x,
        {"x": x},
        {"y": y},
        priors={"a": (-20, 20), "b": (-50, 50)},
        input_bounds={"x": (0, 1)},
        draws=400,
    )
    low, high = (side["y"].item() for side in hybrid.predict({"x": 1}, noise=False).interval(0.9))
    plain = 2 * norm.ppf(0.95) * 0.3 * np.sqrt(1 / len(x) + (1 - x.mean()) ** 2 / (len(x) * x.var()))
    assert low < 7 < high
    # Were any smooth error allowed that the noise can hide, it would be 30 times as wide.
    assert plain < high - low < 8 * plain


def test_the_seed_does_not_decide_how_much_each_set_counts():
    x = np.geomspace(0.05, 3, 12)
    y = 2 * x**0.8 / (2 + x**0.8) + np.random.default_rng(0).normal(0, 0.01, len(x))
    priors = {"top": (0.5, 10), "k": (0.1, 30)}
    fits = [
        bo.calibrate(lambda x, top, k: top * x / (k + x), {"x": x}, {"y": y}, priors=priors, seed=seed)
        for seed in (0, 1)
    ]
    first, second = (np.bincount(fit.residual_model.sets) for fit in fits)
    assert np.abs(first - second).max() <= 3
    assert not fits[0].draws.equals(fits[1].draws)
