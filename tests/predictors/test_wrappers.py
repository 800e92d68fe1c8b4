"""Every way to wrap or copy a predictor gives the same result in everything that takes one."""

import pickle
from functools import cache

import numpy as np
import pandas as pd
import pyomo.environ as pyo
import pytest

import bhmopt as bo
from bhmopt.predictors.base import Predictor, Wrapper

FEED = 1.1
POINT = {"T": 8.5, "u": 1.2}
SYSTEM = bo.System(
    lambda T, u: {"T": 0.9 * T + u},
    states={"T": (None, 10)},
    inputs={"u": (0, 2)},
    parameters={"feed": FEED},
    dt=1,
)


def tables(rows, seed=0):
    """The mismatch of a tank whose sensor is noisy."""
    rng = np.random.default_rng(seed)
    log = pd.DataFrame({"u": rng.uniform(0, 2, rows), "feed": rng.uniform(0.5, 1.5, rows), "T": 9.0})
    for k in range(rows - 1):
        log.loc[k + 1, "T"] = 0.9 * log["T"][k] + log.u[k] + 0.4 * (log.feed[k] ** 2 - 1)
    return SYSTEM.mismatch(log.assign(T=log["T"] + rng.normal(0, 0.1, rows)))


@cache
def fitted(kind):
    if kind == "affine":
        return bo.fit_affine(*tables(400))
    X, Y = tables(19)
    runs = np.repeat(list("ABC"), 6)
    Y = Y + np.repeat([-0.2, 0, 0.3], 6)[:, None]
    if kind == "gp":
        return bo.fit_gp(X, Y, runs=runs)
    physics = lambda feed, gain: {"T": gain * (feed - 1)}  # noqa: E731
    return bo.calibrate(physics, X, Y, priors={"gain": (0.1, 2)}, runs=runs, draws=300)


def plain(kind):
    return fitted(kind) if kind == "affine" else fitted(kind).for_run("C")


def held(kind):
    whole = fitted(kind).given({"feed": FEED})
    return whole if kind == "affine" else whole.for_run("C")


def saved(predictor, path):
    predictor.save(path / "model.bhm")
    return bo.load(path / "model.bhm")


#: Each makes its view afresh, as a rule that is called for each block would.
VIEWS = {
    "again": lambda kind, path: plain(kind),
    "given": lambda kind, path: plain(kind).given({"feed": FEED}),
    "given first": lambda kind, path: held(kind).given({}),
    "with_units": lambda kind, path: held(kind).with_units({"u": "dimensionless"}),
    "pickled": lambda kind, path: pickle.loads(pickle.dumps(plain(kind))),
    "loaded": lambda kind, path: saved(held(kind), path),
}


def inputs(predictor, **changes):
    values = POINT | {"feed": FEED} | changes
    return {name: values[name] for name in predictor.inputs}


def predicted(make):
    prediction = make().predict(inputs(make()))
    return prediction.mean.to_numpy(), prediction.std.to_numpy()


def in_a_block(make):
    m = pyo.ConcreteModel()
    m.unit = bo.UncertainBlock(make(), inputs(make()))
    return pyo.value(m.unit.quantile("T", level=0.9))


def joined(make):
    m = pyo.ConcreteModel()
    for hour in range(3):
        m.add_component(f"h{hour}", bo.UncertainBlock(make(), inputs(make(), u=1 + hour / 9), noise=False))
    m.day = bo.UncertainBlock.of(total=m.h0.output("T") + m.h1.output("T") + m.h2.output("T"))
    return pyo.value(m.day.std("total"))


def controlled(make):
    mpc = bo.ScenarioTreeMPC(SYSTEM, make(), horizon=3, stage_cost=lambda T: (T - 10) ** 2)
    step = [mpc.step({"T": reading}) for reading in (9.0, 9.4, 9.3)][-1]
    return step.inputs["u"], step.state_std["T"]


def suggested(make):
    return bo.suggest(make(), bounds={"feed": FEED})[["T", "u"]].to_numpy()


def suggested_for_two_blocks(make):
    m = pyo.ConcreteModel()
    m.u = pyo.Var(bounds=(0, 2))
    m.early = bo.UncertainBlock(make(), inputs(make(), u=m.u))
    m.late = bo.UncertainBlock(make(), inputs(make(), u=m.u, T=9.5))
    m.cost = pyo.Objective(expr=m.early.mean("T") + m.late.mean("T") + 0.05 * (m.u - 1) ** 2)
    return bo.suggest(m).attrs["expected_gain"]


def as_surrogate(make):
    block = pytest.importorskip("idaes.core.surrogate.surrogate_block").SurrogateBlock
    m = pyo.ConcreteModel()
    m.unit = block()
    m.x = pyo.Var(make().inputs, initialize=inputs(make()))
    m.y = pyo.Var(range(2))
    m.unit.build_model(bo.idaes.as_surrogate(make()), list(m.x.values()), list(m.y.values()))
    return [y.value for y in m.y.values()]


def tabulated(make):
    bounds = {name: (value, value + 1) for name, value in inputs(make()).items()}
    return predicted(lambda: bo.ScenarioGrid(make(), points=2, bounds=bounds))


CONSUMERS = [
    *(predicted, in_a_block, joined, controlled),
    *(suggested, suggested_for_two_blocks, as_surrogate, tabulated),
]


@cache
def expected(kind, consumer):
    one = plain(kind)
    return consumer(lambda: one)


@pytest.mark.parametrize("consumer", CONSUMERS)
@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("kind", ["affine", "gp", "hybrid"])
def test_every_view_behaves_alike_in_every_consumer(kind, view, consumer, tmp_path):
    found = consumer(lambda: VIEWS[view](kind, tmp_path))
    # The controller sizes its noise, and chooses a few draws, over the inputs that are left.
    tolerance = 0.02 if consumer is controlled and kind != "affine" else 1e-5
    np.testing.assert_allclose(found, expected(kind, consumer), rtol=tolerance, atol=1e-9)


def test_the_matrix_tells_shared_errors_and_sensor_noise():
    single = plain("gp").predict(inputs(plain("gp"), u=1.1), noise=False).std["T"].item()
    assert expected("gp", joined) == pytest.approx(3 * single, rel=0.05)
    assert expected("affine", controlled)[1] > 0.03


def test_a_wrapper_passes_on_all_that_has_a_default():
    derived = "inputs outputs given with_units some_members moments moments_of linearize unwrapped"
    declared = {name for name in vars(Predictor) if not name.startswith("_")}
    assert declared - set(vars(Wrapper)) == set(derived.split())


def test_a_doubted_reading_is_found_at_the_inputs_that_are_left_free():
    rng = np.random.default_rng(0)
    X = pd.DataFrame(rng.uniform(0, 1, (30, 2)), columns=["held", "free"])
    y = X.held + X.free + rng.normal(0, 0.01, 30)
    y[7] += 3
    doubted = bo.fit_gp(X, {"y": y}).given({"held": 0.5}).doubted_inputs
    assert doubted == pytest.approx(np.array([[X.free[7]]]))


def test_a_held_level_stays_itself_through_an_update():
    X = pd.DataFrame({"x": np.tile(np.linspace(0, 1, 8), 2), "grade": np.repeat(["B", "C"], 8)})
    Y = pd.DataFrame({"y": X.x + 3 * (X.grade == "C") + np.random.default_rng(0).normal(0, 0.02, 16)})
    grade = bo.fit_gp(X, Y).given({"grade": "C"}).update({"x": [0.5, 2.0]}, {"y": [3.5, 5.0]})
    grade = grade.update({"x": [0.2, 0.7], "grade": ["A", "A"]}, {"y": [-1.8, -1.3]})
    assert grade.predict({"x": [0.5, 2]}).mean.y.tolist() == pytest.approx([3.5, 5], abs=0.1)


def test_a_controller_updates_a_wrapped_model_and_refuses_one_that_cannot_be():
    options = {"horizon": 2, "stage_cost": lambda T: (T - 9) ** 2, "update_every": 6}
    X, Y = tables(19)
    physics = lambda feed, gain: {"T": gain * (feed - 1)}  # noqa: E731
    for model in (fitted("affine"), bo.calibrate(physics, X, Y, priors={"gain": (0.1, 2)}, draws=200)):
        mpc = bo.ScenarioTreeMPC(SYSTEM, model.given({"feed": FEED}), **options)
        tracker = mpc._planner.treatment.tracker
        bo.simulate(mpc, lambda x, u: {"T": 0.9 * x["T"] + u["u"] + 0.1}, {"T": 8.0}, steps=9)
        assert tracker.predictor is not tracker.trained
    drawn = bo.HybridModel(physics, draws={"gain": [0.5, 1, 1.5]}, noise_variance=0.01)
    with pytest.raises(bo.ModelError, match="cannot be updated"):
        bo.ScenarioTreeMPC(SYSTEM, drawn, **options)


def test_part_of_a_grid_is_a_grid():
    grid = bo.ScenarioGrid(fitted("affine"), points=4)
    part = grid.given({"feed": FEED})
    whole = np.array(list(inputs(grid).values()))
    np.testing.assert_equal(part.lookup(np.array(list(inputs(part).values()))), grid.lookup(whole))


@pytest.mark.parametrize("kind", ["gp", "hybrid"])
def test_blocks_for_different_runs_are_not_joined_as_if_independent(kind):
    m = pyo.ConcreteModel()
    m.old = bo.UncertainBlock(plain(kind), inputs(plain(kind)))
    m.new = bo.UncertainBlock(fitted(kind), inputs(plain(kind)))
    with pytest.raises(bo.ModelError, match="the run 'C' and a new run of one model"):
        bo.UncertainBlock.of(total=m.old.output("T") + m.new.output("T"))


def test_two_models_made_from_one_table_of_draws_are_two_things():
    draws, m = {"c": np.random.default_rng(0).normal(1, 0.1, 100)}, pyo.ConcreteModel()
    m.a, m.b = (bo.UncertainBlock(bo.HybridModel(lambda c: c, draws=draws), {}) for _ in range(2))
    m.both = bo.UncertainBlock.of(total=m.a.output("y") + m.b.output("y"))
    assert pyo.value(m.both.std("total")) == pytest.approx(np.sqrt(2) * draws["c"].std(), rel=1e-3)
