import pickle

import numpy as np
import pandas as pd
import pyomo.environ as pyo
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pyomo.core.expr.calculus.derivatives import differentiate
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import RBF, ConstantKernel, Matern

import bhmopt as bo
from bhmopt.expressions import BlockAlgebra, objects
from bhmopt.gp.given import GivenOutput, given_model
from bhmopt.gp.limits import MAX_ROWS
from bhmopt.physics.function import as_glass_box
from models.ballistics import X, Y, shot

LENGTHS = {"v0": 17.15, "psi": 117.7}
NEW = pd.DataFrame({"v0": [45.0, 60, 99], "psi": [10.0, 25, 80]})
DRAWS = pd.DataFrame({"sigma": [1.0, 2, 3], "inv_g": [0.02, 0.03, 0.04]})
KERNELS = {"squared_exponential": RBF([17.15, 117.7]), "matern52": Matern([17.15, 117.7], nu=2.5)}


def make_gp(y=Y, **changes):
    options = {"mean": -6.0, "variance": 1826.0, "length_scales": LENGTHS, "noise_variance": 31.0}
    return bo.GaussianProcess(X, y, **(options | changes))


def on_block(values):
    m = pyo.ConcreteModel()
    m.x = pyo.Var(range(len(values)), initialize=dict(enumerate(values)))
    return m, objects(m.x.values())[None], BlockAlgebra(m)


def numbers(expressions):
    return np.vectorize(pyo.value, otypes=[float])(expressions)


@pytest.mark.parametrize("kernel", KERNELS)
def test_gp_matches_scikit_learn(kernel):
    peer = GaussianProcessRegressor(ConstantKernel(1826.0) * KERNELS[kernel], alpha=31.0, optimizer=None)
    mean, std = peer.fit(X, Y["y"] + 6).predict(NEW, return_std=True)
    gp = make_gp(kernel=kernel)
    np.testing.assert_allclose(gp.predict(NEW).mean["y"], mean - 6, rtol=1e-9)
    np.testing.assert_allclose(gp.predict(NEW, noise=False).std["y"], std, rtol=1e-9)
    np.testing.assert_allclose(gp.predict(NEW).std["y"] ** 2, std**2 + 31, rtol=1e-9)


def test_each_output_has_its_own_rows_and_hyperparameters():
    both = Y.assign(z=[1.0, np.nan, 2, 3, np.nan, 5])
    lengths = {"y": LENGTHS, "z": {"v0": 5.0, "psi": 9.0}}
    gp = make_gp(both, variance={"y": 1826.0, "z": 4.0}, length_scales=lengths)
    z = both[["z"]].dropna()
    alone = bo.GaussianProcess(
        X.loc[z.index], z, mean=-6.0, variance=4.0, length_scales=lengths["z"], noise_variance=31.0
    )
    np.testing.assert_allclose(gp.predict(NEW).mean["z"], alone.predict(NEW).mean["z"])
    np.testing.assert_allclose(gp.predict(NEW).std["y"], make_gp().predict(NEW).std["y"])


@settings(derandomize=True, max_examples=25, deadline=None)
@given(st.sampled_from(list(KERNELS)), st.integers(2, 150), st.floats(-2, 3), st.integers(0, 99))
def test_noise_free_variance_is_positive_at_repeated_training_points(kernel, rows, log_length, seed):
    x = pd.DataFrame({"a": np.random.default_rng(seed).uniform(size=rows).round(2)})
    gp = bo.GaussianProcess(
        x, np.sin(x["a"].to_numpy()), kernel=kernel, variance=1, length_scales=10**log_length
    )
    variance = gp.gaussians(x.to_numpy()).model_covariance
    assert 0 < variance.min() <= variance.max() < 1e-8


@pytest.mark.parametrize("sets", [1, 5])
@pytest.mark.parametrize("kernel", KERNELS)
def test_members_agree_as_numbers_expressions_and_separate_gps(kernel, sets):
    rng = np.random.default_rng(0)
    residuals, lengths = rng.normal(size=(5, 6)), rng.uniform(10, 50, (sets, 2))
    variance, noise = rng.uniform(1, 2, (2, sets))
    model = given_model(
        ["y"], [GivenOutput(kernel, X.to_numpy(), np.ones(6), residuals, lengths, variance, noise)]
    )
    members = np.array([4, 1])
    gaussians = model.gaussians(NEW.to_numpy(), 0, None, members)
    mean = gaussians.mean[..., 0]
    spread = gaussians.model_covariance[..., 0, 0]
    _, x, xp = on_block(NEW.iloc[1])
    symbolic = model.gaussians(x, 0, None, members, xp)
    np.testing.assert_allclose(numbers(symbolic.mean[..., 0]), mean[:, [1]])
    np.testing.assert_allclose(numbers(symbolic.model_covariance[..., 0, 0]), spread[:, [1]])
    assert len(symbolic.model_covariance) == min(sets, 2)
    own = {"variance": variance[-1], "noise_variance": noise[-1]}
    gp = bo.GaussianProcess(
        X, residuals[4], kernel=kernel, length_scales=pd.Series(lengths[-1], X.columns), **own
    )
    np.testing.assert_allclose(gp.predict(NEW).mean["y"], mean[0])
    np.testing.assert_allclose(gp.predict(NEW, noise=False).std["y"] ** 2, spread[0])


def test_matern_has_the_right_derivatives_at_a_training_point():
    gp = bo.GaussianProcess({"a": [2.0]}, {"y": [1.0]}, variance=1.0, length_scales={"a": 3.0})
    m, x, xp = on_block([2.0])
    slope = differentiate(gp.gaussians(x, xp=xp).mean.item(), wrt=m.x[0], mode="reverse_symbolic")
    assert pyo.value(slope) == 0
    assert differentiate(slope, wrt=m.x[0]) == pytest.approx(-5 / 27, rel=1e-5)


def test_hybrid_adds_the_gp_to_each_draw_and_pickles():
    gp = make_gp()
    hybrid = pickle.loads(
        pickle.dumps(bo.HybridModel(lambda v0, inv_g: v0**2 * inv_g, draws=DRAWS, discrepancy=gp))
    )
    own, offset = hybrid.predict(NEW), gp.predict(NEW)
    np.testing.assert_allclose(own.mean["y"], NEW["v0"] ** 2 * 0.03 + offset.mean["y"])
    np.testing.assert_allclose(own.std["y"] ** 2, NEW["v0"] ** 4 * 2e-4 / 3 + offset.std["y"] ** 2)
    np.testing.assert_allclose(hybrid.shared_discrepancy.predict(NEW).std, offset.std)
    _, x, xp = on_block(NEW.iloc[0])
    np.testing.assert_allclose(
        numbers(hybrid.gaussians(x, xp=xp).mean), hybrid.gaussians(NEW.to_numpy()[:1]).mean
    )


def test_the_shared_discrepancy_has_the_hybrids_units_and_only_its_own_inputs():
    units = {"v0": pyo.units.m / pyo.units.s, "wind": pyo.units.m / pyo.units.s}
    hybrid = bo.HybridModel(lambda wind, inv_g: wind * inv_g, draws=DRAWS, discrepancy=make_gp(), units=units)
    assert hybrid.shared_discrepancy.inputs == ("v0", "psi")
    assert list(hybrid.shared_discrepancy.signature.units) == ["v0"]


def test_hybrid_without_a_discrepancy_has_only_noise():
    hybrid = bo.HybridModel(lambda a, inv_g: {"u": a * inv_g, "w": 2.0}, draws=DRAWS, noise_variance=4.0)
    prediction = hybrid.predict({"a": [100.0]})
    np.testing.assert_allclose(prediction.mean, [[3, 2]])
    np.testing.assert_allclose(prediction.std**2, [[4 + 2 / 3, 4]])
    assert hybrid.shared_discrepancy is None


def test_a_trace_round_trips():
    hybrid = bo.HybridModel(shot, draws=DRAWS)
    pd.testing.assert_frame_equal(bo.HybridModel(shot, draws=hybrid.to_arviz()).draws, hybrid.draws)


UNARY = "exp log log10 sqrt sin cos tan sinh cosh tanh asin acos atan asinh atanh".split()  # noqa: SIM905


def test_sensitivities_match_differences():
    def everything(t, a, b):
        results = {name: getattr(pyo, name)(a * b / (1 + t)) for name in UNARY}
        return results | {
            "acosh": pyo.acosh(2 + a),
            "power": t**a + b**a - a**2,
            "root": pyo.sqrt(a * t),
            "kinks": abs(a - b) / b + bo.maximum(a * t, b) + pyo.floor(a),
            "untaken": pyo.Expr_if(a >= 1, pyo.log(a - 1), b),
        }

    box = as_glass_box(everything, ["t"], ["a", "b"], "y")
    x, theta = np.array([[0.0], [2.0]]), np.array([[0.3, 0.5], [0.7, 0.2]])
    differences = [(box.values(x, theta + h) - box.values(x, theta - h)) / 2e-6 for h in 1e-6 * np.eye(2)]
    np.testing.assert_allclose(box.sensitivities(x, theta)[1], np.stack(differences, axis=-1), atol=1e-7)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: make_gp(kernel="rbf"), "'rbf'"),
        (lambda: make_gp(length_scales={"v0": 1.0}), "lacks 'psi'"),
        (lambda: make_gp(length_scales=LENGTHS | {"w": 1.0}), "names 'w'"),
        (lambda: make_gp(variance=0.0), "above 0"),
        (lambda: make_gp(noise_variance=np.nan), "finite"),
        (lambda: bo.HybridModel(shot, draws=DRAWS[["sigma"]]), "none of the columns"),
        (lambda: bo.HybridModel(shot, draws=DRAWS, discrepancy=X), "GaussianProcess"),
        (
            lambda: bo.HybridModel(lambda inv_g: {"z": inv_g}, draws=DRAWS, discrepancy=make_gp()),
            "output 'y'",
        ),
    ],
)
def test_bad_pieces_are_named(build, message):
    with pytest.raises(bo.ModelError, match=message):
        build()


def test_too_many_rows_are_refused():
    a = np.arange(MAX_ROWS + 1.0)
    with pytest.raises(bo.LimitError, match="4,001"):
        bo.GaussianProcess({"a": a}, {"y": a}, variance=1.0, length_scales=1.0)
