import pytest

from tests.dynamic_plants import CSTR


@pytest.fixture(scope="session")
def reactor():
    """The CSTR with the wrong rate law, learned from three runs."""
    return CSTR.identify(CSTR.runs(3, seed=0)[0])
