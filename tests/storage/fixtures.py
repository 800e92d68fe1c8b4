"""`python -m tests.storage.fixtures FOLDER` writes a release's files, which every later one must open."""

import json
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pyomo.environ as pyo

import bhmopt as bo
from tests.physics.test_parmest import Decay
from tests.storage.saved_models import POINTS, glass_box, predictors

LOG = pd.DataFrame({"q": [1.0, 1.0, 0.2, 0.2], "level": [1.0, np.nan, np.nan, np.nan]})


def calibrated():
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"x": rng.uniform(0.1, 1.4, 12)})
    Y = pd.DataFrame({"y": 1 + 1.5 * np.sin(X.x) + rng.normal(0, 0.03, 12)})
    options = {"priors": {"k": (0.5, 3)}, "draws": 100}
    simulator = bo.emulate(
        lambda x, k: 1 + k * np.sin(x), inputs={"x": (0.1, 1.4)}, parameters={"k": (0.5, 3)}
    )
    graded = X.assign(grade=["A", "B"] * 6)
    return {
        "fitted_gp": bo.fit_gp(X, Y),
        "runs": bo.calibrate(glass_box, X, Y, runs=list("ABC") * 4, varies=["k"], **options),
        "named": bo.calibrate(lambda x, k: 1 + k * pyo.sin(x), X, Y, discrepancy=["k"], **options),
        "text": bo.calibrate(glass_box, graded, Y, **options).given({"grade": "A"}),
        "emulated": bo.calibrate(simulator, X, Y, **options),
        "updated": bo.fit_affine(X[:10], Y[:10]).update(X[10:], Y[10:]),
        "profile": bo.HybridModel(bo.EquationModel.from_parmest([Decay(1.0)])[0], draws={"k": [0.4, 0.6]}),
    }


def with_shared_discrepancies():
    def both(x, w, k):
        return {"y": k * x, "z": k + w}

    rng = np.random.default_rng(1)
    X = pd.DataFrame({"x": rng.uniform(0.1, 1.4, 120), "w": rng.uniform(0, 1, 120)})
    Y = pd.DataFrame({"y": np.sin(2 * X.x), "z": 1 + X.w**2}) + rng.normal(0, 0.03, (120, 2))
    given = bo.GaussianProcess(X[["x"]][:9], Y[["z"]][:9], mean=1.2, variance=0.3, length_scales=0.1)
    drawn = {"draws": {"k": [0.9, 1.1, 1.3]}, "noise_variance": 0.02}
    options = {"priors": {"k": (0.1, 3)}, "method": "sequential", "sampler": "importance", "draws": 50}
    return {
        "low_rank": bo.calibrate(both, X, Y, **options),
        "first_stage": bo.calibrate(both, X[:9], Y[:9], discrepancy=False, **options),
        "given_discrepancy": bo.HybridModel(both, discrepancy=given, **drawn),
        "fitted_discrepancy": bo.HybridModel(both, discrepancy=bo.fit_gp(X[:9], Y[["y"]][:9]), **drawn),
    }


def identified():
    def tanks(upper, lower, q, k):
        return {"upper": (1 - k) * upper + 0.2 * q, "lower": 0.8 * lower + k * upper}

    system = bo.System(
        tanks,
        states={"upper": (None, 3), "lower": None},
        inputs={"q": (0, 2)},
        parameters={"k": 0.25},
        measurements=lambda lower: {"level": lower},
        dt=1,
    )
    rng = np.random.default_rng(0)
    log = pd.DataFrame({"q": rng.uniform(0, 2, 12).repeat(5)})
    log["level"] = system.simulate({"upper": 1, "lower": 1}, log)["lower"][:60] + rng.normal(0, 0.01, 60)
    return bo.identify(system, log, priors={"k": (0.05, 0.6)})


def controller(learned):
    return bo.ScenarioTreeMPC(
        learned, horizon=4, stage_cost=lambda lower: (lower - 1.2) ** 2, estimator="mhe"
    )


def predictions(model):
    if isinstance(model, bo.HybridSystem):
        prediction = model.predict(LOG)
    else:
        prediction = model.predict(POINTS if model.inputs == ("x",) else dict.fromkeys(model.inputs, 0.5))
    return [*prediction.mean.to_numpy().ravel(), *prediction.std.to_numpy().ravel()]


if __name__ == "__main__":
    folder, learned = Path(sys.argv[1]), identified()
    models = predictors() | calibrated() | with_shared_discrepancies()
    models |= {"system": learned, "batch": learned.batch(2, initial={"upper": 1, "lower": 1})}
    for name, model in models.items():
        model.save(folder / f"{name}.bhm")
    mpc = controller(learned)
    for level in (1.0, 1.02, 1.06):
        mpc.step({"level": level})
    mpc.save(folder / "controller.state")
    expected = {name: predictions(model) for name, model in models.items()}
    expected["controller"] = list(mpc.step({"level": 1.1}).state.values())
    (folder / "expected.json").write_text(json.dumps(expected, indent=1) + "\n")
