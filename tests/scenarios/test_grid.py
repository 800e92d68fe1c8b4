import multiprocessing
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import numpy as np
import pandas as pd
import pyomo.environ as pyo
import pytest

import bhmopt as bo
from bhmopt.expressions import BlockAlgebra, objects
from tests.mixtures import mixture
from tests.physics.test_models import read


@pytest.fixture(scope="module")
def gp():
    rng = np.random.default_rng(0)
    X = pd.DataFrame(rng.random((12, 2)) * [1, 100], columns=["a", "b"])
    Y = pd.DataFrame({"y": np.sin(3 * X.a) + X.b / 50})
    return bo.GaussianProcess(X, Y, variance=1, length_scales={"a": 0.5, "b": 60}, noise_variance=0.01)


def test_a_lookup_gives_the_nearest_points_scenarios(gp):
    grid = bo.ScenarioGrid(gp, points={"b": 5, "a": 11}, bounds={"a": (0, 1), "b": (0, 100)})
    for asked, nearest in [((0.34, 63), (0.3, 75)), ((0.36, 62), (0.4, 50)), ((-5, 1e9), (0, 100))]:
        exact = gp.predict(dict(zip("ab", nearest, strict=True)))
        scenarios, probabilities = grid.lookup(asked)
        assert scenarios[:, 0] == pytest.approx(exact.mean.y[0] + exact.std.y[0] * np.array([0, 3, -3]))
        assert probabilities == pytest.approx(np.array([156, 3, 3]) / 162)
        assert grid.predict(dict(zip("ab", asked, strict=True))).std.y[0] == pytest.approx(exact.std.y[0])


@pytest.mark.parametrize("log_outputs", [(), ("u",)])
def test_probabilities_match_those_for_samples_of_a_skewed_mixture(log_outputs):
    predictor = mixture(("u", "v"), log_outputs=log_outputs, scale=0.3)
    grid = bo.ScenarioGrid(predictor, points=3, count=5, weights={"covariance": np.eye(2)})
    scenarios, probabilities = grid.lookup([1.0])
    points = pd.DataFrame(scenarios, columns=["u", "v"])
    match = bo.match_moments(points, predictor.sample(1.0), weights={"covariance": np.eye(2)})
    z = grid.branches.offsets
    for order, kind in ((3, "skewness"), (4, "kurtosis")):
        # With two outputs on one diagonal, any value between their two targets is optimal.
        targets = match.moments.loc[kind, "target"]
        assert targets.min() - 0.05 < probabilities @ z[:, 0] ** order < targets.max() + 0.05


@pytest.mark.parametrize("log_outputs", [(), ("y",)])
def test_one_outputs_probabilities_are_those_for_its_samples(log_outputs):
    predictor = mixture(log_outputs=log_outputs, scale=0.2)
    scenarios, probabilities = bo.ScenarioGrid(predictor, points=3, count=5).lookup([1.0])
    match = bo.match_moments({"y": scenarios[:, 0]}, predictor.sample(1.0))
    assert probabilities == pytest.approx(match.probabilities.to_numpy(), abs=4e-3)


def same_on(executor, gp):
    alone, shared = (bo.ScenarioGrid(gp, points=100, executor=each) for each in (None, executor))
    names = ("mean", "model_covariance", "noise_covariance", "probabilities")
    return all(np.array_equal(getattr(alone, name), getattr(shared, name)) for name in names)


def test_processes_give_the_identical_table(gp):
    with ProcessPoolExecutor(1, mp_context=multiprocessing.get_context("spawn")) as executor:
        assert same_on(executor, gp)


def test_a_dask_cluster_gives_the_identical_table(gp):
    distributed = pytest.importorskip("distributed")
    options = {"n_workers": 1, "processes": False, "protocol": "tcp", "dashboard_address": "127.0.0.1:0"}
    with distributed.LocalCluster(host="127.0.0.1", **options) as cluster, cluster.get_client() as client:
        assert same_on(client.get_executor(), gp)


def test_without_noise_or_spread_the_branches_coincide():
    certain = bo.HybridModel(lambda x, k: k * x, draws={"k": [2.0]}, noise_variance=4.0)
    grid = bo.ScenarioGrid(certain, points=1, bounds={"x": (0, 10)}, noise=False)
    assert grid.lookup([0])[0].ravel().tolist() == [10, 10, 10]


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"points": 100_000}, bo.LimitError, "10,000,000,000 points"),
        ({"points": {"a": 3}}, bo.ModelError, "'b'"),
        ({"points": 2.5}, bo.ModelError, "whole number"),
        ({"points": 3, "bounds": {"a": (1, 0)}}, bo.ModelError, "'a'"),
        ({"points": 3, "bounds": {"c": (0, 1)}}, bo.ModelError, "'c'"),
    ],
)
def test_bad_options_are_named(gp, options, error, words):
    with pytest.raises(error, match=words):
        bo.ScenarioGrid(gp, **options)


def test_a_grid_refuses_nan_and_pyomo(gp):
    grid, model = bo.ScenarioGrid(gp, points=2), pyo.ConcreteModel()
    with pytest.raises(bo.DataError, match="finite"):
        grid.lookup([np.nan, 0])
    with pytest.raises(bo.ModelError, match="table"):
        grid.gaussians(objects([1, 2])[None], xp=BlockAlgebra(model))


def test_a_fine_grid_steers_like_the_online_frozen_controller():
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"T": rng.uniform(0, 2, 30), "u": rng.uniform(0, 1, 30)})
    Y = pd.DataFrame({"T": 0.1 * np.sin(2 * X["T"]) + 0.05 * X.u})
    gp = bo.GaussianProcess(X, Y, variance=0.01, length_scales={"T": 1, "u": 1}, noise_variance=4e-4)
    tank = bo.System(
        lambda T, u: {"T": 0.7 * T + 0.6 * u}, states={"T": (0, 1.5)}, inputs={"u": (0, 1)}, dt=1
    )

    def plant(state, inputs):
        return {"T": 0.7 * state["T"] + 0.65 * inputs["u"] + 0.1 * np.sin(2 * state["T"])}

    def inputs(mismatch):
        options = {"horizon": 4, "robust_horizon": 2, "treatment": "frozen"}
        mpc = bo.ScenarioTreeMPC(tank, mismatch, stage_cost=lambda T: (T - 1.45) ** 2, **options)
        return bo.simulate(mpc, plant, {"T": 0.2}, steps=10)["u"].dropna().to_numpy()

    online = inputs(gp)
    coarse, fine = (abs(inputs(bo.ScenarioGrid(gp, points=n)) - online).max() for n in (4, 300))
    assert fine < 2e-3 < coarse / 10


def test_threads_give_the_identical_table_of_an_equation_model():
    hybrid = bo.HybridModel(read(), draws={"k": [0.7, 0.9]}, noise_variance=1e-4)
    options = {"points": 95, "bounds": {"feed": (1, 3), "tau": (1, 4)}}
    with ThreadPoolExecutor(3) as executor:
        alone, shared = (bo.ScenarioGrid(hybrid, executor=each, **options) for each in (None, executor))
    np.testing.assert_allclose(shared.mean, alone.mean, rtol=1e-8)
