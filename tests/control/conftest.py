import pytest

import bhmopt as bo
from models import plasma_jet_plant as jet
from tests.control.helpers import JET


@pytest.fixture(scope="session")
def jet_data():
    return JET.mismatch(jet.generate_log(2000), states=["Ts", "Tg"])


@pytest.fixture(scope="session")
def jet_network(jet_data):
    return bo.fit_bnn(*jet_data, seed=0)
