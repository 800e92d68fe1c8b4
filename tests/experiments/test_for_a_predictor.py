"""Designs for prediction and for the parameters, against brute force and Pyomo.DoE."""

import itertools
from pathlib import Path

import numpy as np
import pandas as pd
import pyomo.environ as pyo
import pytest
import scipy.stats as st

import bhmopt as bo
from bhmopt.compile.threads import paused_gc
from bhmopt.experiments.belief import JointBelief

VERSION_1 = Path(__file__).parents[1] / "storage" / "version_1"


def process(x):
    table = pd.DataFrame({"x": x})
    return bo.GaussianProcess(
        table, np.zeros(len(x)), variance=1, length_scales={"x": 3}, noise_variance=0.05
    )


def test_a_design_for_prediction_matches_brute_force():
    old, options, grid = [0.0, 1.0, 6.0], np.arange(0, 10.1, 1), np.linspace(0, 10, 200)[:, None]

    def removed(new):
        after, before = (process(x).gaussians(grid).model_covariance.mean() for x in ([*old, *new], old))
        return 1 - after / before

    best = max(itertools.combinations(options, 2), key=removed)
    runs = bo.suggest(process(old), 2, candidates=pd.DataFrame({"x": options}), region={"x": (0, 10)})
    assert sorted(runs["x"]) == list(best)
    assert runs.attrs["expected_gain"] == pytest.approx(removed(best), abs=0.01)
    assert removed(bo.suggest(process(old), 2, bounds={"x": (0, 10)})["x"]) >= removed(best) - 0.002


def test_runs_go_towards_the_region_of_use():
    runs = bo.suggest(process([0.0, 5.0]), bounds={"x": (0, 7)}, region=pd.DataFrame({"x": [9.0, 10.0]}))
    assert runs["x"].item() == 7


def test_a_quadratic_gets_the_textbook_design():
    draws = pd.DataFrame(np.random.default_rng(0).normal(size=(1000, 3)), columns=list("abc"))
    model = bo.HybridModel(
        lambda x, a, b, c: a + b * x + c * x**2, draws=draws, noise_variance=0.01, inputs=["x"]
    )
    runs = bo.suggest(model, 6, goal="parameters", bounds={"x": (-1, 1)})
    assert sorted(runs["x"]) == pytest.approx([-1, -1, 0, 0, 1, 1], abs=0.05)
    slopes = np.vander(runs["x"], 3, increasing=True)
    exact = np.linalg.slogdet(np.eye(3) + draws.cov().to_numpy() @ slopes.T @ slopes / 0.01)[1] / 2
    assert runs.attrs["expected_gain"] == pytest.approx(exact, rel=0.01)


def test_a_discrepancy_makes_a_repeated_run_worth_less():
    draws, bounds = pd.DataFrame({"a": st.norm.ppf((np.arange(200) + 0.5) / 200)}), {"x": (0, 1)}
    error = bo.GaussianProcess(
        pd.DataFrame({"x": [-99.0]}), np.zeros(1), variance=1, length_scales={"x": 0.1}, noise_variance=0.01
    )
    exact = bo.HybridModel(lambda x, a: a * x, draws=draws, noise_variance=0.01, inputs=["x"])
    assert bo.suggest(exact, 2, goal="parameters", bounds=bounds)["x"].tolist() == [1, 1]
    runs = bo.suggest(
        bo.HybridModel(lambda x, a: a * x, draws=draws, discrepancy=error),
        2,
        goal="parameters",
        bounds=bounds,
    )

    def information(x):
        noise = error.response_covariance(np.reshape(x, (1, 2, 1)))[0, 0, 0] + 0.01 * np.eye(2)
        return np.log1p(x @ np.linalg.solve(noise, x)) / 2

    best = max(information(np.array([1, x])) for x in np.linspace(0, 1, 101))
    assert information(runs["x"].to_numpy()) > 0.99 * best
    assert runs.attrs["expected_gain"] == pytest.approx(best, rel=0.03)


def intermediate(T, t, a, e):
    """B in A → B → C."""
    rate = pyo.exp(a - e * (350 / T - 1))
    return rate * t * pyo.exp(-rate * t)


# Pyomo.DoE deletes a copy of the model and goes on using its variables, which a collection would free.
@paused_gc()
def test_with_no_discrepancy_it_agrees_with_pyomo_doe():
    from pyomo.contrib.doe import DesignOfExperiments

    bounds, noise, rng = {"T": (320, 380), "t": (1, 10)}, 0.003, np.random.default_rng(0)
    X = pd.DataFrame({"T": [340.0, 345, 350, 355], "t": [2.0, 3, 2, 1]})
    y = [intermediate(T, t, -2, 12) + rng.normal(0, noise) for T, t in X.to_numpy()]
    priors = {"a": (-4, 0), "e": (5, 20)}
    hybrid = bo.calibrate(
        intermediate, X, pd.DataFrame({"y": y}), priors=priors, discrepancy=False, noise_sd=noise
    )
    theta = hybrid.report().best_fit

    class Batch:
        def __init__(self, T, t):
            self.start = {"T": T, "t": t}

        def get_labeled_model(self):
            m = pyo.ConcreteModel()
            m.x, m.theta = pyo.Var(list(bounds), bounds=bounds, initialize=self.start), pyo.Var(list(priors))
            m.y = pyo.Var(initialize=0.2)
            m.x.fix()
            m.law = pyo.Constraint(expr=m.y == intermediate(**m.x, **m.theta))
            for name in (
                "experiment_inputs",
                "experiment_outputs",
                "measurement_error",
                "unknown_parameters",
            ):
                m.add_component(name, pyo.Suffix(direction=pyo.Suffix.LOCAL))
            for name in priors:
                m.theta[name].fix(theta[name])
                m.unknown_parameters[m.theta[name]] = theta[name]
            m.experiment_inputs.update((each, None) for each in m.x.values())
            m.experiment_outputs[m.y], m.measurement_error[m.y] = None, noise
            return m

    def doe(T, t, **options):
        solver = pyo.SolverFactory("bhmopt_ipopt")
        return DesignOfExperiments(
            experiment=Batch(T, t), objective_option="determinant", solver=solver, **options
        )

    prior = sum(doe(*row).compute_FIM() for row in X.to_numpy())
    designs = [doe(*start, prior_FIM=prior) for start in [(325, 9), (375, 1.5), (375, 7)]]
    for each in designs:
        each.run_doe()
    best = max((each.results for each in designs), key=lambda results: results["log10 D-opt"])
    runs = bo.suggest(hybrid, goal="parameters", bounds=bounds)
    ours = prior + doe(*runs.iloc[0]).compute_FIM()
    efficiency = np.sqrt(np.linalg.det(ours) / 10 ** best["log10 D-opt"])
    information = np.log(np.linalg.det(ours) / np.linalg.det(prior)) / 2
    assert runs.attrs["expected_gain"] == pytest.approx(information, rel=0.05)
    assert efficiency > 0.99
    assert (np.abs(runs.iloc[0] - best["Experiment Design"]) < [2, 0.5]).all()


@pytest.fixture(scope="module")
def grades():
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"x": [*np.linspace(1, 5, 8), 1, 1.5], "grade": ["A"] * 8 + ["B"] * 2})
    Y = pd.DataFrame({"y": np.sqrt(X["x"]) * (1 + 0.3 * (X["grade"] == "B")) + rng.normal(0, 0.01, 10)})
    return bo.calibrate(lambda x, a: a * x, X, Y, priors={"a": (0, 2)}, positive=True, draws=400)


def test_levels_are_chosen_and_named(grades):
    runs = bo.suggest(grades)
    assert runs["grade"].tolist() == ["B"]
    assert np.isfinite(grades.predict(runs).mean).all(axis=None)
    assert bo.suggest(grades, 2, bounds={"grade": "A"})["grade"].tolist() == ["A", "A"]
    assert bo.suggest(grades.given({"grade": "A"}))["grade"].tolist() == ["A"]
    with pytest.raises(bo.ModelError, match="'A', 'B', not 'C'"):
        bo.suggest(grades, bounds={"grade": ["A", "C"]})


def test_a_decision_for_one_level_can_be_tested_on_another(grades):
    m = pyo.ConcreteModel()
    m.x = pyo.Var(bounds=(1, 5))
    m.unit = bo.UncertainBlock(grades.given({"grade": "B"}), {"x": m.x})
    m.limit = pyo.Constraint(expr=m.unit.quantile("y", level=0.1) >= 1.7)
    m.cost = pyo.Objective(expr=m.x)
    own, other = bo.suggest(m), bo.suggest(m, bounds={"grade": "A"})
    assert [*own["grade"], *other["grade"]] == ["B", "A"]
    assert own.attrs["expected_gain"] > 3 * other.attrs["expected_gain"]


def test_an_experiment_cannot_show_what_a_later_run_will_add():
    rng = np.random.default_rng(0)
    runs, x = np.repeat(np.arange(8), 4), rng.uniform(1, 2, 32)
    Y = pd.DataFrame({"y": 2 * x + rng.normal(0, 0.3, 8)[runs] + rng.normal(0, 0.01, 32)})
    model = bo.calibrate(
        lambda x, a: a * x, pd.DataFrame({"x": x}), Y, priors={"a": (0, 4)}, runs=runs, draws=400
    )
    # Eight runs give the mean an eighth of a run's variance, and a ninth run takes off a ninth of that.
    assert bo.suggest(model).attrs["expected_gain"] < 0.05
    belief = JointBelief(model)
    here = belief.at(np.array([[1.5]]))
    assert 0.03 < belief.between(here, here).item() / here.covariance.item() < 0.3


@pytest.mark.parametrize("name", ["hybrid", "gp", "equations", "network", "affine"])
def test_a_model_from_a_version_1_file(name):
    model = bo.load(VERSION_1 / f"{name}.bhm")
    bounds = {each: model.signature.data_bounds.get(each, (1, 2)) for each in model.inputs}
    assert list(bo.suggest(model, 2, bounds=bounds)) == list(model.inputs)


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (lambda: bo.load(VERSION_1 / "grid.bhm"), {}, "teach a ScenarioGrid"),
        (lambda: pd.DataFrame(), {}, "not DataFrame"),
        (lambda: process([0.0, 1]), {"goal": "parameters"}, "needs a hybrid model"),
        (lambda: process([0.0, 1]), {"goal": "decision"}, "give suggest the Pyomo model"),
        (lambda: process([0.0, 1]), {"safe": 0.9}, "only when suggest is given a Pyomo model"),
        (
            lambda: bo.HybridModel(lambda x, a: a * x, draws=pd.DataFrame({"a": [1.0, 2]}), inputs=["x"]),
            {},
            "range of 'x'",
        ),
        (
            lambda: bo.HybridModel(
                lambda x, a: a * pyo.log(x), draws=pd.DataFrame({"a": [1.0, 2]}), inputs=["x"]
            ),
            {"bounds": {"x": (-2, -1)}},
            "no value at any point",
        ),
    ],
)
def test_bad_input_is_named(model, options, message):
    with pytest.raises(bo.BhmoptError, match=message):
        bo.suggest(model(), **options)
