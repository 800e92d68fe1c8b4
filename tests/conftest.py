import shutil

import pytest

# Looked up before any test imports IDAES, which puts its own folder first on PATH.
_IPOPT = shutil.which("ipopt")


def pytest_configure(config):
    config.addinivalue_line("markers", "solver: set by the tests that are imported from Pyomo")


@pytest.fixture(scope="session")
def ipopt_executable():
    """The path of the stock Ipopt, for `SolverFactory("ipopt", executable=...)`."""
    if _IPOPT is None:
        pytest.skip("needs an ipopt executable on PATH")
    return _IPOPT
