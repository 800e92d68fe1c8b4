"""The jet's targets, on fewer runs than models/plasma_jet_risk.py makes."""

from functools import partial

import pytest

import bhmopt as bo
from models import plasma_jet_plant as jet
from models.plasma_jet import TARGET, controller, dose_delivered, training_data
from models.plasma_jet_risk import stepping_plant

pytestmark = pytest.mark.study


@pytest.fixture(scope="module")
def network():
    return bo.fit_bnn(*training_data()[0], seed=0)


@pytest.mark.parametrize(
    ("options", "start", "seconds"),
    [
        ({}, jet.START, 190),
        ({}, jet.random_start, 190),
        ({"sensor_noise": jet.NOISE}, jet.START, 190),
        ({"multiplier": 1.8}, jet.START, 160),
    ],
)
def test_the_dose_is_delivered_in_time_with_no_violation(network, options, start, seconds):
    controllers = {"tree": controller(network, **options)}
    runs = bo.compare_controllers(
        controllers, jet.plant, start, runs=10, steps=500, noise=jet.NOISE, until=dose_delivered, seed=1
    ).runs
    assert runs["recursively_feasible"].all()
    assert not runs["violated"].any()
    assert runs["time"].median() <= seconds
    assert runs["dose_final"].to_numpy() == pytest.approx(TARGET, rel=0.03)


@pytest.mark.parametrize("options", [{}, {"sensor_noise": jet.NOISE}])
def test_a_step_in_the_gap_breaks_no_limit(network, options):
    plant = partial(stepping_plant, gap=0.005)
    study = bo.compare_controllers(
        {"tree": controller(network, **options)}, plant, jet.START, runs=10, steps=60, noise=jet.NOISE
    )
    assert not study.runs["violated"].any()
