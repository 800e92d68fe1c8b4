import matplotlib
import numpy as np
import pandas as pd
import pytest
from matplotlib import pyplot

import bhmopt as bo
from models import ballistics
from tests.mixtures import mixture

matplotlib.use("Agg")


@pytest.fixture(autouse=True)
def close_figures():
    yield
    pyplot.close("all")


@pytest.fixture
def tank():
    system = bo.System(
        lambda level, flow: {"level": 0.9 * level + flow},
        states={"level": (0, 5)},
        inputs={"flow": (0, 1)},
        dt=1,
    )
    branches = bo.FixedScenarios(pd.DataFrame({"level": [0, -0.2, 0.2]}))
    return bo.ScenarioTreeMPC(
        system, branches, horizon=3, robust_horizon=2, stage_cost=lambda level: (level - 6) ** 2
    )


def plant(state, inputs):
    return {"level": 0.9 * state["level"] + inputs["flow"]}


def test_posterior_marks_the_median_on_the_given_axes():
    hybrid, ax = ballistics.published_model(500), pyplot.subplots()[1]
    assert bo.plots.posterior(hybrid, ax=ax) is ax
    assert ax.lines[0].get_xdata()[0] == pytest.approx(0.027957, rel=1e-3)
    with pytest.raises(bo.ModelError, match="'g' is none of the draws: 'inv_g'"):
        bo.plots.posterior(hybrid, "g")


def test_the_band_is_the_interval_in_order_and_names_stay_text():
    predictor, X = mixture((r"$\cost$",)), pd.DataFrame({"x": [1.0, -1, 0]})
    ax = bo.plots.prediction_band(predictor, X, along="x", observed=pd.DataFrame({r"$\cost$": [1, 2, 3]}))
    prediction = predictor.predict(X.sort_values("x"))
    np.testing.assert_allclose(ax.lines[0].get_ydata(), prediction.mean.squeeze())
    assert ax.collections[0].get_paths()[0].vertices[:, 1].max() == pytest.approx(
        prediction.interval(0.9)[1].max().item()
    )
    ax.figure.canvas.draw()


def test_an_over_confident_model_lies_below_the_diagonal():
    rng = np.random.default_rng(0)
    X, Y = pd.DataFrame({"x": rng.random(200)}), pd.DataFrame({"y": rng.normal(size=200)})

    def with_noise(variance):
        return lambda X, Y: bo.HybridModel(lambda x, a: a * x, draws={"a": [0.0]}, noise_variance=variance)

    ax = bo.plots.calibration_curve(
        bo.cross_validate(X, Y, models={"narrow": with_noise(0.25), "right": with_noise(1)})
    )
    assert [line.get_ydata()[90] for line in ax.lines[1:]] == pytest.approx([0.59, 0.9], abs=0.07)


def test_the_surface_is_drawn_flat_or_in_three_dimensions():
    m = ballistics.least_miss_model(ballistics.published_model(10))
    surface = bo.objective_surface(m, m.v0, m.psi, points=(4, 5))
    assert bo.plots.objective_surface(surface).get_xlim() == (40, 100)
    assert (
        bo.plots.objective_surface(surface, ax=pyplot.figure().add_subplot(projection="3d")).get_ylabel()
        == "psi"
    )


def test_the_tree_has_a_line_into_every_node(tank):
    tank.step({"level": 4.5})
    assert len(bo.plots.scenario_tree(tank).lines) == 3 + 9 + 9 + 1


def test_a_run_has_a_panel_for_each_state_and_input(tank):
    run = bo.simulate(tank, plant, {"level": 3}, steps=5)
    panels = bo.plots.closed_loop(run)
    assert [panel.get_ylabel() for panel in panels] == ["level", "flow"]
    np.testing.assert_allclose(panels[0].lines[0].get_ydata(), run["level"])


def test_a_study_shows_the_bound_on_violations(tank):
    study = bo.compare_controllers({"tree": tank}, plant, {"level": 3}, runs=3, steps=2)
    bar = bo.plots.time_against_violations(study).collections[0].get_segments()[0]
    np.testing.assert_allclose(bar, [[2, 0], [2, 1 - 0.05 ** (1 / 3)]])
