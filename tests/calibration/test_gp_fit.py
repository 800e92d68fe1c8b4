"""`bo.fit_gp`, and kriging models from PySMO."""

import io

import numpy as np
import pandas as pd
import pytest
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import ConstantKernel, Matern, WhiteKernel

import bhmopt as bo
from bhmopt.idaes import from_pysmo
from models.ballistics import X, Y

NEW = pd.DataFrame({"v0": [45.0, 60, 77], "psi": [10.0, 25, 50]})


def wavy(rows, seed=0):
    rng = np.random.default_rng(seed)
    x = pd.DataFrame(rng.uniform(size=(rows, 3)), columns=["a", "b", "idle"])
    truth = (np.sin(5 * x["a"]) + x["b"] ** 2).to_frame("y")
    return x, truth + rng.normal(0, 0.05, (rows, 1)), truth


def test_many_rows_predict_as_well_as_scikit_learn():
    (x, y, _), (new, _, truth) = wavy(80), wavy(400, 1)
    kernel = ConstantKernel() * Matern(np.ones(3), (1e-2, 1e9), nu=2.5) + WhiteKernel(0.01)
    peer = GaussianProcessRegressor(kernel, normalize_y=True).fit(x, y["y"])
    gp = bo.fit_gp(x, y, seed=0)
    assert np.std(gp.predict(new).mean["y"] - truth["y"]) < 1.1 * np.std(peer.predict(new) - truth["y"])
    assert gp.hyperparameters.loc["y", "noise_variance"] ** 0.5 == pytest.approx(0.05, rel=0.25)


def test_few_rows_are_not_over_confident():
    new, _, truth = wavy(100, 99)
    levels = [
        bo.fit_gp(*wavy(6, seed)[:2], seed=0).predict(new, noise=False).cdf(truth) for seed in range(36)
    ]
    covered = np.mean(np.abs(np.array(levels) - 0.5) < 0.45, axis=(1, 2))
    assert 0.85 <= covered.mean() <= 0.99
    assert np.quantile(covered, 0.1) >= 0.6


def test_units_and_offsets_do_not_change_the_answer():
    # Readings that come near zero would make relative noise likelier, so both sets stay well above it.
    y = Y + 100
    plain, moved = bo.fit_gp(X, y, seed=0), bo.fit_gp(X * [1e-6, 1e4] + [0, 1e7], y * 1e8 + 1e11, seed=0)
    expected, found = plain.predict(NEW), moved.predict(NEW * [1e-6, 1e4] + [0, 1e7])
    np.testing.assert_allclose((found.mean - 1e11) / 1e8, expected.mean, rtol=1e-4)
    np.testing.assert_allclose(found.std / 1e8, expected.std, rtol=1e-4)


def test_known_noise_gaps_constants_and_positive_outputs():
    y = Y.assign(level=7.0, share=[0.1, np.nan, 0.001, 0.3, 0.02, 0.0001])
    gp = bo.fit_gp(X, y, noise_sd={"y": 5}, positive="share", seed=0)
    prediction = gp.predict(NEW)
    np.testing.assert_allclose(prediction.variance["noise"]["y"], 25, rtol=1e-5)
    np.testing.assert_allclose(prediction.mean["level"], 7, rtol=0.01)
    assert (prediction.interval(0.99)[0]["share"] > 0).all()


@pytest.fixture
def in_empty_folder(tmp_path, monkeypatch):
    """PySMO writes files, and draws from NumPy's global state."""
    monkeypatch.chdir(tmp_path)
    state = np.random.get_state()
    np.random.seed(0)
    yield
    np.random.set_state(state)


def test_from_pysmo_has_its_mean_and_the_authors_variance(in_empty_folder):
    from idaes.core.surrogate.pysmo.kriging import KrigingModel

    kriging = KrigingModel(X.join(Y), overwrite=True)
    with pytest.raises(bo.ModelError, match="not trained"):
        from_pysmo(kriging)
    prediction = from_pysmo(kriging.training()).predict(NEW)
    np.testing.assert_allclose(prediction.mean, kriging.predict_output(NEW.to_numpy()), rtol=1e-8)
    scaled = ((NEW - X.min()) / (X.max() - X.min())).to_numpy()
    r = np.exp(-((scaled[:, None] - kriging.x_data_scaled) ** 2) @ kriging.optimal_weights.ravel())
    explained = np.sum(r * np.linalg.solve(kriging.optimal_covariance_matrix, r.T).T, axis=1)
    variance = kriging.optimal_variance.item() * (1 + kriging.regularization_parameter - explained)
    np.testing.assert_allclose(prediction.std["y"] ** 2, variance, rtol=1e-6)

    nameless = KrigingModel(X.join(Y).to_numpy(), overwrite=True).training()
    with pytest.raises(bo.ModelError, match="inputs="):
        from_pysmo(nameless)
    assert from_pysmo(nameless, inputs=["a", "b"], output="c").signature.data_bounds["b"] == (25, 85)
    with pytest.raises(bo.ModelError, match="not DataFrame"):
        from_pysmo(X)


def test_from_pysmo_reads_a_saved_surrogate_with_several_outputs(in_empty_folder):
    from idaes.core.surrogate.pysmo_surrogate import PysmoKrigingTrainer, PysmoSurrogate

    labels = {"input_labels": ["psi", "v0"], "output_labels": ["y", "root"]}
    table = X.join(Y).assign(root=Y["y"] ** 0.5)
    surrogate = PysmoSurrogate(
        PysmoKrigingTrainer(training_dataframe=table, **labels).train_surrogate(), **labels
    )
    stream = io.StringIO()
    surrogate.save(stream)
    stream.seek(0)
    gp = from_pysmo(PysmoSurrogate.load(stream))
    pd.testing.assert_frame_equal(gp.predict(NEW).mean, surrogate.evaluate_surrogate(NEW), rtol=1e-6)


def test_errors_far_above_a_stated_noise_are_named():
    x = np.tile(np.linspace(0, 1, 10), 3)
    y = np.sin(3 * x) + np.random.default_rng(0).normal(0, 0.1, 30)
    assert "times what the model allows" in repr(bo.fit_gp({"x": x}, {"y": y}, noise_sd=0.01, robust=False))
    assert "times what the model allows" not in repr(bo.fit_gp({"x": x}, {"y": y}))
