import shutil

import pytest

# Looked up before any test imports IDAES, which puts its own folder first on PATH.
_IPOPT = shutil.which("ipopt")


@pytest.fixture(scope="session")
def ipopt_executable():
    """The path of the stock Ipopt, for `SolverFactory("ipopt", executable=...)`."""
    if _IPOPT is None:
        pytest.skip("needs an ipopt executable on PATH")
    return _IPOPT
